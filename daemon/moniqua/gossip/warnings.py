"""Says why a node is not moving on, and what the user can do about it."""

from collections.abc import Iterator

from moniqua.errors import REFUSALS, Code, Problem
from moniqua.gossip.mixing.strategy import Strategy
from moniqua.gossip.parts import Parts
from moniqua.gossip.phases import Phase

MAX_PEER_PROBLEMS = 5  # One status names at most this many.
_SHORT_HOLD, _LONG_HOLD = 1.0, 5.0  # Holds that are shorter than these many seconds are not worth a warning.


def warnings(parts: Parts, strategy: Strategy, held_seconds: float) -> Iterator[Problem]:
    if waiting := _waiting(parts, strategy, held_seconds):
        yield waiting
    if parts.broker.mismatches:
        yield Problem(
            Code.PAST_THETA,
            "Some weights were farther from a neighbour's than gossip.theta, and did not mix. "
            'Raise it, or set it to "auto", in a new job.',
        )
    listed = parts.overlay.listed(parts.census.alive_ids).values()
    problems = [peer.problem for peer in listed if peer.problem and not peer.reached]
    if parts.lifecycle.phase is Phase.DONE:  # Peers may leave now, but one that refuses is still a mistake.
        problems = [problem for problem in problems if problem.code in REFUSALS]
    yield from problems[:MAX_PEER_PROBLEMS]


def _waiting(parts: Parts, strategy: Strategy, held_seconds: float) -> Problem | None:
    census, lifecycle, min_nodes = parts.census, parts.lifecycle, parts.settings.min_nodes
    joining, done = lifecycle.phase is Phase.JOINING, lifecycle.phase is Phase.DONE
    cases = (
        (
            joining and census.trainers >= min_nodes,
            Code.WAITING,
            "Enough nodes have met. Training begins once this one has linked to its neighbours.",
        ),
        (
            joining,
            Code.WAITING,
            f"Waiting for peers: {census.trainers} of {min_nodes} nodes with data have met. "
            "Start more and give them --peers, or lower gossip.min_nodes.",
        ),
        (
            held_seconds > _SHORT_HOLD and strategy.stranded,
            Code.HOLDING,
            "Holding: no other node with data is in reach. Bring one back, or name one to `moniqua join`.",
        ),
        (held_seconds > _LONG_HOLD, Code.HOLDING, strategy.hold_advice),
        (
            done and lifecycle.finished_alone,
            Code.FINISHED_ALONE,
            "No peer was in reach at the end, so this model may not be the fleet's average. Reconnect it.",
        ),
        (
            done and census.samples and not census.steps,
            Code.DATA_UNUSED,
            "The job ended before this node took a step, so the model lacks its data. Run `moniqua extend`.",
        ),
        (
            lifecycle.training and census.samples and census.trainers > 1 and not census.others_stepping,
            Code.OTHERS_PAUSED,
            "All other nodes with data are paused, so only this one's is learned. Run `resume --all`.",
        ),
    )
    return next((Problem(code, text) for holds, code, text in cases if holds), None)
