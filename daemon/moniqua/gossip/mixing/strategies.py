"""Which strategy a job's settings ask for."""

from moniqua.gossip.mixing.group.strategy import Group
from moniqua.gossip.mixing.lockstep import Lockstep
from moniqua.gossip.mixing.pairwise import Pairwise
from moniqua.gossip.mixing.strategy import Strategy
from moniqua.gossip.parts import Parts
from moniqua.gossip.scoring.scoring import Scoring


def strategy_for(parts: Parts, scoring: Scoring) -> Strategy:
    if parts.settings.lockstep:
        return Lockstep(parts)
    return Group(parts, scoring) if parts.settings.groups else Pairwise(parts)
