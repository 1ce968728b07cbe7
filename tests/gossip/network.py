"""A seeded network in memory. It drives real Members as the daemon does, on a virtual clock."""

import heapq
from collections import Counter, deque
from itertools import count
from random import Random

import numpy as np

from moniqua._util.arrays import Tensor
from moniqua.gossip.core import Card, Member
from moniqua.gossip.link import Link
from moniqua.gossip.membership.census import Standing
from moniqua.gossip.membership.roster import Phase
from moniqua.gossip.progress import Progress, Weighting
from moniqua.gossip.settings import GossipSettings
from moniqua.gossip.weights import Model
from moniqua.v1.control_pb2 import Action, NodeStatus
from moniqua.v1.peer_pb2 import Frame, Terms

PORT = 7450
RETRANSMIT = 0.2  # seconds that a lost packet holds its stream up


def layout(rows=24, columns=32):
    size = rows * columns
    return (
        Tensor("matrix", (rows, columns), 0),
        Tensor("bias", (rows,), size),
        Tensor("mean", (8,), size + rows, trained=False),
    )


def address(name):
    return f"{name}:{PORT}"


class End:
    """One end of an ordered, reliable stream."""

    def __init__(self, node, link, far_node):
        self.node, self.link, self.far_node, self.far = node, link, far_node, None
        self.free = self.arrives = 0.0
        self.inbox = deque()  # sent to this end and not yet read; None is a hang-up


class Node:
    """A device. Training is descent on a noisy quadratic whose optimum stands for its data."""

    def __init__(self, net, name, peers, samples=100, dial_only=False, clock=0.0, step=None, job="job"):
        self.net, self.name, self.peers, self.job = net, name, peers, job
        self.samples, self.dial_only, self.clock, self.step = samples, dial_only, clock, step or net.step
        self.id = net.rng.randrange(1, 1 << 64)
        self.noise = np.random.default_rng(net.rng.getrandbits(32))
        self.optimum = net.optimum + net.skew * self.noise.standard_normal(net.first.size, np.float32)
        self.curvature = np.float32(1)
        self.member = self.checkpoint = None
        self.up = self.frozen = False
        self.side = 0  # of a partition
        self.ends = {}
        self.taken = self.rollbacks = 0  # over all its lives
        self.sent = Counter()  # bytes, by kind of frame

    now = property(lambda self: self.net.now + self.clock)
    phase = property(lambda self: self.member.standing.phase)
    progress = property(lambda self: self.member.progress)
    weights = property(lambda self: self.member.model.weights)
    neighbours = property(lambda self: {link.name for link in self.member.links if link.id})

    def start(self):
        net, rng = self.net, Random(self.net.rng.getrandbits(64))
        progress = Progress(net.total, net.schedule, samples=self.samples, step_seconds=self.step)
        standing = Standing(self.id, rng.getrandbits(32), net.settings.min_nodes, progress)
        model = Model(net.layout, net.first.copy())
        self.member = Member(Card(self.job, self.name, PORT), net.settings, model, standing, rng, self._act)
        self._seen = deque(maxlen=net.staleness + 1)
        self._restore()
        for peer in self.peers:
            self.member.overlay.resolve(peer, [address(peer)])
        self.up, self.frozen, self._weighting = True, False, Weighting()
        self._every(lambda: net.tick, self._tick, self.member)
        if self.samples:
            self._every(lambda: self.step, self._step, self.member)
        return self

    def save(self):
        self.id = self.member.standing.roster.id
        self.checkpoint = self.weights.copy(), self.member.standing.news(self.now)

    def kill(self):
        """As kill -9 does: the sockets close, and nothing is said."""
        self.up = False
        for end in list(self.ends.values()):
            self.net.send(end, None)
        self.ends.clear()

    def leave(self):
        for link in list(self.member.links):
            self.member.close(link, "stopping", self.now, leaving=True)
        self.flush()
        self.kill()

    def thaw(self):
        self.frozen = False
        self.net.resume([self])

    def flush(self):
        if self.member.torn:
            self.rollbacks += 1
            self._restore()
            self.member.restart(self.now)
        for link, end in list(self.ends.items()):
            for frame in link.outbox:
                frame.steps = self.progress.steps
                data = frame.SerializeToString()
                self.sent[frame.WhichOneof("body")] += len(data)
                self.net.send(end, data)
            link.outbox.clear()
            if link.closed:
                self.net.send(self.ends.pop(link), None)
        # Each of these may move a value by half its gap.
        assert len(self.member.mixer.running(Terms.PASS, Terms.SWEEP)) <= 2

    def _restore(self):
        if self.checkpoint:
            self.weights[:], news = self.checkpoint
            self.member.standing.reset(news.roster, news.total, news.start)
        else:
            self.weights[:] = self.net.first
            self.member.standing.reset(b"", 0, 0)
        self.member.model.measure()

    def _every(self, seconds, work, member):
        def run():
            if self.up and self.member is member:
                if not self.frozen:
                    work()
                self.net.after(seconds() * self.net.rng.uniform(0.9, 1.1), run)

        self.net.after(seconds() * self.net.rng.random(), run)

    def _tick(self):
        for target in self.member.tick(self.now):
            self.net.dial(self, target)
        self.flush()

    def _step(self):
        progress = self.progress
        if progress.may_step:
            rate = progress.learning_rate * self._weighting.scale(progress)
            noise = self.net.noise * self.noise.standard_normal(self.weights.size, np.float32)
            self._seen.append(self.weights.copy())
            gradient = self.curvature * (self._seen[0] - self.optimum) - noise
            self.net.on_step(self, gradient)
            self.weights[:] -= np.float32(rate) * gradient
            progress.count_step(self.weights, rate)
            self.taken += 1
            self.member.advance(self.now)
            self.flush()

    def _act(self, action):
        if action in (Action.PAUSE, Action.RESUME):
            self.member.standing.paused = action == Action.PAUSE
        return NodeStatus(id=self.member.standing.roster.id, name=self.name)


class Network:
    def __init__(
        self, seed=0, total=200, delay=0.005, rate=1e6, loss=0.0, tick=0.25, step=0.1, shape=(), **settings
    ):
        self.rng, self.total, self.settings = Random(seed), total, GossipSettings(**settings)
        self.delay, self.rate, self.loss, self.tick, self.step = delay, rate, loss, tick, step
        self.learning_rate, self.skew, self.noise = 0.02, 0.5, 0.3
        self.schedule = lambda step, start, total: self.learning_rate
        self.staleness = 0  # a gradient is taken at the weights of this many steps ago
        self.on_step = lambda node, gradient: None  # is called before the weights move
        self.layout = layout(*shape)
        size = sum(tensor.size for tensor in self.layout)
        self.first, self.optimum = np.random.default_rng(seed).standard_normal((2, size), np.float32)
        self.now, self.nodes, self.dials = 0.0, {}, 0
        self.tap = lambda end, data: data  # sees each frame as it arrives, and may change it
        self._events, self._order = [], count()

    @property
    def living(self):
        return [node for node in self.nodes.values() if node.up and not node.frozen]

    def add(self, name, *peers, **options):
        self.nodes[name] = Node(self, name, peers, **options)
        return self.nodes[name]

    def fleet(self, size, **options):
        """Nodes that all list the first."""
        return [self.add(f"n{i}", "n0", **options).start() for i in range(size)]

    def ring(self, size, **options):
        """Nodes that each list the one before, in order of id. They are not started."""
        nodes = [self.add(f"n{i}", f"n{(i - 1) % size}", **options) for i in range(size)]
        for index, node in enumerate(nodes):
            node.id = index + 1
        return nodes

    def start(self):
        return [node.start() for node in self.nodes.values()]

    def after(self, seconds, work, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), work, arguments))

    def run(self, seconds, until=lambda: False):
        """Returns whether `until` came true."""
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, work, arguments = heapq.heappop(self._events)
            work(*arguments)
            if until():
                return True
        self.now = end
        return False

    def wait(self, until, within=60):
        state = lambda: [(n.name, n.phase.name, n.progress.fleet_steps, n.neighbours) for n in self.living]  # noqa: E731
        assert until() or self.run(within, until), state()

    def reach(self, steps, within=60):
        self.wait(lambda: all(node.progress.fleet_steps >= steps for node in self.living), within)

    def finish(self, within=60):
        self.wait(lambda: all(node.phase is Phase.DONE for node in self.living), within)

    def spread(self, nodes=None):
        """The farthest node's distance from the mean, as a share of the distance that the mean has moved."""
        weights = np.array([node.weights for node in nodes or self.living], np.float64)
        mean = weights.mean(axis=0)
        return np.linalg.norm(weights - mean, axis=1).max() / np.linalg.norm(mean - self.first)

    def hops(self):
        """From the first living node to each one that it can reach."""
        names = {node.name for node in self.living}
        found = {self.living[0].name: 0}
        for name in (queue := list(found)):
            for other in sorted(self.nodes[name].neighbours & names - found.keys()):
                if name in self.nodes[other].neighbours:
                    found[other] = found[name] + 1
                    queue.append(other)
        return found

    def connected(self):
        return len(self.hops()) == len(self.living)

    def split(self, nodes):
        """Silently cut these nodes off from the rest."""
        for node in nodes:
            node.side = 1

    def heal(self):
        for node in self.nodes.values():
            node.side = 0
        self.resume(self.living)

    def resume(self, nodes):
        """Deliver what was held up."""
        for node in nodes:
            for end in node.ends.values():
                for _ in end.inbox:
                    self.after(max(end.far.arrives - self.now, 0), self._deliver, end)

    def cut(self, node, link):
        """Reset one connection, losing whatever was on its way."""
        for end in (node.ends[link], node.ends[link].far):
            if end and end.link in end.node.ends:
                self._hang_up(end)

    def dial(self, node, target):
        self.dials += 1
        name = target.split(":")[0]
        far = self.nodes.get(name)
        link = Link(name, dialled=target)
        near = node.ends[link] = End(node, link, far)
        node.member.connected(link, node.now)
        if far is None or not far.up:
            self.after(2 * self.delay, self._hang_up, near)
        elif not (far.dial_only or far.frozen or far.side != node.side or self.rng.random() < self.loss):
            near.far = End(far, Link(node.name), node)
            near.far.far = near
            self.after(self.delay, self._accept, near.far, far.member)

    def send(self, end, data):
        if end.far:
            end.free = max(end.free, self.now) + len(data or b"") / self.rate
            lost = RETRANSMIT if self.loss and self.rng.random() < self.loss else 0
            end.arrives = max(end.arrives, end.free + self.delay + lost)
            end.far.inbox.append(data)
            self.after(end.arrives - self.now + 1e-9, self._deliver, end.far)

    def _accept(self, end, member):
        node = end.node
        if node.up and node.member is member and not node.frozen:
            node.ends[end.link] = end
            member.connected(end.link, node.now)
            node.flush()

    def _deliver(self, end):
        node = end.node
        if end.link not in node.ends or not end.inbox or node.frozen or node.side != end.far_node.side:
            return
        if (data := end.inbox.popleft()) is None:
            self._hang_up(end)
        else:
            node.member.receive(end.link, Frame.FromString(self.tap(end, data)), node.now)
            node.flush()

    def _hang_up(self, end):
        if end.link in end.node.ends:
            end.node.member.close(end.link, "connection lost", end.node.now, down=True)
            end.link.outbox.clear()
            end.node.flush()
