"""Puts a node's status together, with warnings that say what to do."""

from moniqua.gossip.core import OTHER_JOB, Member
from moniqua.gossip.link import Link
from moniqua.gossip.membership.roster import Phase
from moniqua.node.replica import Replica
from moniqua.transport.channels import WRONG_TOKEN
from moniqua.transport.switchboard import Switchboard
from moniqua.v1.control_pb2 import NodeStatus, PeerStatus

MAX_PROBLEMS = 5  # with peers, in one status
_SHORT_HOLD, _LONG_HOLD = 1.0, 5.0  # seconds


def describe(status: NodeStatus, replica: Replica, board: Switchboard, now: float) -> None:
    member, progress, worker = replica.member, replica.progress, replica.worker
    status.id, status.state = member.standing.roster.id, member.standing.phase.label
    status.steps, status.fleet_steps = progress.steps, progress.fleet_steps
    status.total_steps = progress.total
    status.samples, status.exchanges = progress.samples, member.mixer.completed
    status.bytes_sent, status.bytes_received = board.bytes_sent, board.bytes_received
    status.float32_bytes = 4 * member.mixer.values
    status.provider = worker.trainer.provider if worker else "none"
    optional = {
        "loss": worker and worker.vitals.loss,
        "accuracy": replica.accuracy,
        "transfer_share": worker and worker.trainer.transfer_share,
        "seconds_left": member.standing.seconds_left(),
    }
    for name, value in optional.items():
        if value is not None:
            setattr(status, name, value)
    links = [link for link in (*member.links, *member.lost.values()) if link.id]
    links.sort(key=lambda link: (link.name, link.address))
    status.peers.extend(_peer(link, now) for link in links)
    status.warnings.extend(warnings(replica, board, now))


def _peer(link: Link, now: float) -> PeerStatus:
    return PeerStatus(
        id=link.id,
        name=link.name,
        address=link.address,
        alive=not link.closed,
        exchanges=link.completed,
        state="down" if link.closed else link.phase.label,
        bytes_sent=link.bytes_sent,
        bytes_received=link.bytes_received,
        gap=None if link.closed else link.gap,
        seconds_since_exchange=None if link.exchanged is None else now - link.exchanged,
    )


def warnings(replica: Replica, board: Switchboard, now: float) -> list[str]:
    member, worker = replica.member, replica.worker
    found = [*replica.notes.values(), _waiting(replica, now), *member.warnings()]
    if worker:
        found += [worker.error or "", worker.stale_data, *worker.trainer.warnings, *worker.data.warnings]
        if worker.vitals.skipped:
            found.append("Skipped steps whose loss or gradient was not finite. Check this device's data.")
    problems = [] if member.donor else _peer_problems(member, board)
    if member.standing.phase is Phase.DONE:  # peers may leave now, but one that refuses is still a mistake
        problems = [text for text in problems if OTHER_JOB in text or WRONG_TOKEN in text]
    return [text for text in (*found, *problems[:MAX_PROBLEMS]) if text]


def _peer_problems(member: Member, board: Switchboard) -> list[str]:
    """One for each listed name that leads to no living node."""
    problems = []
    for name, addresses in board.names.items():
        if board.reaches(name):
            continue
        targets = member.overlay.targets
        tried = {a: targets[a].problem for a in addresses if a in targets and targets[a].problem}
        texts = [text if address in text else f"{address}: {text}." for address, text in tried.items()]
        problems += [board.unresolved[name]] if name in board.unresolved else texts[:1]
    return problems


def _waiting(replica: Replica, now: float) -> str:
    """Why the node is not moving on, if it is not."""
    member, standing, progress = replica.member, replica.member.standing, replica.progress
    if standing.phase is Phase.JOINING and not member.donor:
        if standing.trainers >= standing.min_nodes:
            return "Enough nodes have met. Training begins once this one has linked to its neighbours."
        return (
            f"Waiting for peers: {standing.trainers} of {standing.min_nodes} nodes with data have met. "
            "Start more and give them --peers, or lower gossip.min_nodes."
        )
    if progress.running and not progress.patience and now - replica.free_at > _SHORT_HOLD:
        return "Holding: no other node with data is in reach. Bring one back, or name one to `moniqua join`."
    if now - replica.free_at > _LONG_HOLD:
        if replica.job.settings.gossip.lockstep:
            return (
                "Holding for this round: a neighbour is slow or busy. Look for it in `moniqua status --all`."
            )
        return "Holding for an exchange, so that this node's data does not dominate. Check the link."
    if standing.phase is Phase.DONE and standing.finished_alone:
        return "No peer was in reach at the end, so this model may not be the fleet's average. Reconnect it."
    if standing.phase is Phase.DONE and progress.samples and not progress.steps:
        return (
            "The job ended before this node took a step, so the model lacks its data. Run `moniqua extend`."
        )
    if progress.running and standing.trainers > 1 and progress.data_share == 1:
        return "All other nodes with data are paused, so only this one's is learned. Run `resume --all`."
    return ""
