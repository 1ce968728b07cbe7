"""Runs each kind of exchange once, in memory, so that no kernel compiles while a neighbour waits."""

import numpy as np

from moniqua._util.arrays import Tensor
from moniqua.codec.scheme import Scheme
from moniqua.gossip.exchange.exchange import Exchange
from moniqua.gossip.exchange.transfers import MIN_WINDOW, Transfer
from moniqua.gossip.mixing.group.pending import HeldBack, LocalSteps, Projection
from moniqua.gossip.mixing.group.shape import Shape
from moniqua.gossip.weights import Weights
from moniqua.training.optimizers import Optimizer
from moniqua.training.settings import TrainingSettings
from moniqua.v1.peer_pb2 import Terms


def run_exchange(opener: Transfer, server: Transfer) -> int:
    """Returns the bytes of payload that would have crossed the link."""
    near, far = Exchange(opener, opened=True, now=0), Exchange(server, opened=False, now=0)
    turns = near.open()
    while turns:
        turns = [answer for turn in turns if (answer := far.receive(turn, 0))]
        turns = [answer for turn in turns if (answer := near.receive(turn, 0))]
    return near.bytes


def rehearse(*schemes: Scheme) -> None:
    """Runs the default codec, and any others that are given."""
    rng, layout = np.random.default_rng(0), (Tensor("matrix", (64, 64), 0),)
    optimizer = Optimizer(TrainingSettings.model_validate({}), layout[0].size)
    near, far = (Weights(layout, rng.random(layout[0].size, np.float32), optimizer) for _ in range(2))
    exchanges = [(Terms.PASS, Scheme()), (Terms.EXACT, Scheme())]
    for kind, codec in (*exchanges, *((Terms.SWEEP, scheme) for scheme in {Scheme(), *schemes})):
        terms = Terms(kind=kind, bits=4, rank=2, window=MIN_WINDOW)
        run_exchange(Transfer(near, terms, 1, 0.5, scheme=codec), Transfer(far, terms, 1, -0.5, scheme=codec))
    projection = Projection(Shape(layout, 2), 1)
    sums = projection.shape.slices(4, 1)[0].codec
    for pending in (HeldBack(near), LocalSteps(far)):
        pending.add(projection, far.values, 1)
        mean = sums.decode(*sums.encode(pending.project(projection, 1) + 1, 1), 1)
        pending.commit(projection, mean, mean, 0.1)
