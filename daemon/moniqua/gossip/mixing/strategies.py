"""Which strategy a job's settings ask for."""

from moniqua.gossip.mixing.lockstep import Lockstep
from moniqua.gossip.mixing.pairwise import Pairwise
from moniqua.gossip.mixing.strategy import Strategy
from moniqua.gossip.parts import Parts


def strategy_for(parts: Parts) -> Strategy:
    return Lockstep(parts) if parts.settings.lockstep else Pairwise(parts)
