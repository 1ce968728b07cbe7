"""What every exchange keeps true, whatever the weights."""

from itertools import accumulate
from math import prod

import numpy as np
import pytest

from moniqua._util.arrays import Tensor
from moniqua.codec.cut import Piece, cut
from moniqua.codec.rounds import Round
from moniqua.codec.sides import Opener, Server
from moniqua.gossip.exchange.exchange import Exchange
from moniqua.gossip.exchange.transfers import FLOAT32_BITS, LANES, MIN_WINDOW, Transfer
from moniqua.gossip.rehearsal import run_exchange
from moniqua.gossip.weights import Weights
from moniqua.training.optimizers import Optimizer
from moniqua.training.settings import TrainingSettings
from moniqua.v1.peer_pb2 import Terms

BITS = [*range(1, 9), FLOAT32_BITS]
# The most of the squared gap that a sweep may leave.
LEFT = {1: 0.85, 2: 0.48, 3: 0.22, 4: 0.08, 5: 0.03, 6: 0.012, 7: 0.004, 8: 0.002, FLOAT32_BITS: 1e-3}
GAPS = {
    "normal": lambda rng, size: rng.standard_normal(size),
    "heavy tails": lambda rng, size: rng.standard_t(1.5, size),
    "sparse": lambda rng, size: rng.standard_normal(size) * (np.arange(size) % 997 == 0),
    "constant": lambda rng, size: np.ones(size),
}


def pair(*shapes, gap=GAPS["normal"], scale=0.01, statistics=0, seed=0):
    """Two models with weights near 1 in size. The last `statistics` tensors are not trained."""
    offsets, rng = [0, *accumulate(map(prod, shapes))], np.random.default_rng(seed)
    layout = tuple(Tensor(f"t{i}", s, offsets[i], i < len(shapes) - statistics) for i, s in enumerate(shapes))
    near = rng.standard_normal(offsets[-1], np.float32)
    far, optimizer = (near + scale * gap(rng, near.size)).astype(np.float32), Optimizer(TrainingSettings(), 0)
    return Weights(layout, near, optimizer), Weights(layout, far, optimizer)


def transfers(near, far, bits, kind=Terms.SWEEP, seed=1, rank=2):
    terms = Terms(kind=kind, bits=bits, rank=rank, window=MIN_WINDOW)
    shares = (1, 0) if kind == Terms.COPY else (0.5, -0.5)
    return [Transfer(m, terms, seed, share) for m, share in zip((near, far), shares, strict=True)]


def gap_of(near, far):
    return far.values.astype(np.float64) - near.values


def exchange(near, far, *terms, **options):
    """Runs one, checks that the sum is kept, and returns the gap before and after."""
    before, total = gap_of(near, far), near.values.astype(np.float64) + far.values
    largest = np.abs([near.values, far.values]).max()
    run_exchange(*transfers(near, far, *terms, **options))
    assert np.abs(near.values.astype(np.float64) + far.values - total).max() <= 4e-7 * largest
    return before, gap_of(near, far)


def left(before, after):
    return (after @ after) / (before @ before)


@pytest.mark.parametrize("gap", GAPS)
@pytest.mark.parametrize("bits", BITS)
def test_a_sweep_keeps_the_sum_and_closes_its_share_of_any_gap(bits, gap):
    shares = [left(*exchange(*pair((40_000,), gap=GAPS[gap], seed=s), bits, seed=s + 1)) for s in range(5)]
    assert np.median(shares) < LEFT[bits] and max(shares) < 1


@pytest.mark.parametrize("bits", BITS)
def test_weights_may_be_100_000_times_their_gap(bits):
    # Here the step is at its floor, so past 5 bits more do not help.
    assert left(*exchange(*pair((40_000,), scale=1e-5), bits)) < LEFT[min(bits, 5)]


@pytest.mark.parametrize("bits", [1, 2, 8, FLOAT32_BITS])
@pytest.mark.parametrize("size", [1, 63, 64, 65, 127, 4095, 4096, 4097, 12_345])
def test_repeated_sweeps_agree_at_any_length(size, bits):
    near, far = pair((size,))
    first = gap_of(near, far)
    for seed in range(1, 50 if bits == 1 else 15):
        exchange(near, far, bits, seed=seed)
    assert left(first, gap_of(near, far)) < 1e-3


@pytest.mark.parametrize("kind", [Terms.SWEEP, Terms.PASS])
@pytest.mark.parametrize("zeros", [False, True])
def test_models_that_agree_do_not_move_and_send_no_codes(kind, zeros):
    near, far = pair((256, 256), scale=0)
    if zeros:
        near.values[:] = far.values[:] = 0
    before = near.values.copy()
    sent = run_exchange(*transfers(near, far, 8, kind))
    assert (near.values == before).all() and (far.values == before).all()
    assert sent < (0.04 * before.size if kind == Terms.SWEEP else 2 * 256 * 2)


@pytest.mark.parametrize("bits", range(1, 9))
def test_both_sides_get_one_estimate_where_values_wrap(bits):
    near, far = pair((4096,), scale=1)
    own, peer = (Round(model.values, cut((Piece(4096, True),)), bits) for model in (near, far))
    # Probes from close by make the range far too narrow.
    close = Round((far.values + 0.01 * gap_of(near, far)).astype(np.float32), own.cut, bits)
    server = Server(peer, 5, Opener(close, 5).probes)
    gap, reply = Opener(own, 5).decode(server.codes)
    assert left(gap_of(near, far), gap_of(near, far) - gap) > 0.95
    assert gap.any() and (gap == server.finish(reply)).all()


def test_signs_and_dither_are_fresh_for_every_block_and_exchange():
    probes = set()
    for seed in (1, 2):
        near, far = pair((6 * 4096,))
        near.values[:] = np.tile(near.values[:4096], 6)
        opener, server = (Exchange(t, t.share > 0, 0) for t in transfers(near, far, 2, seed=seed))
        turns = opener.open()
        while turns:
            probes.update(turn.probes for turn in turns if turn.probes)
            turns = [opener.receive(answer, 0) for turn in turns if (answer := server.receive(turn, 0))]
    both = Opener(Round(np.tile(near.values[:4096], 2), cut((Piece(8192, True),)), 2), 1).probes
    assert len(probes | {both[:128], both[128:]}) == 14


@pytest.mark.parametrize("messages", range(1, 14))
def test_a_cut_leaves_the_opener_ahead_by_one_window_a_lane(messages):
    near, far = pair((8 * MIN_WINDOW,))
    starts, gap = (near.values.copy(), far.values.copy()), gap_of(near, far)
    opener, server = (Exchange(transfer, transfer.share > 0, 0) for transfer in transfers(near, far, 4))
    queue = [(server, turn) for turn in opener.open()]
    for _ in range(messages):
        receiver, turn = queue.pop(0)
        queue.append((opener if receiver is server else server, receiver.receive(turn, 0)))
    drift = (near.values - starts[0]) + (far.values - starts[1])
    ahead = np.abs(drift).reshape(8, -1).max(axis=1) > 1e-5
    assert ahead.sum() == opener.transfer.moves - server.transfer.moves <= LANES
    for part, wanted in zip(drift.reshape(8, -1)[ahead], gap.reshape(8, -1)[ahead], strict=True):
        assert 0.4 < part @ wanted / (wanted @ wanted) < 0.55


@pytest.mark.parametrize("kind", [Terms.SWEEP, Terms.PASS])
def test_steps_taken_during_an_exchange_are_kept(kind):
    near, far = pair((100, 200), (100,))
    total, steps = near.values.astype(np.float64) + far.values, 0
    opener, server = (Exchange(transfer, transfer.share > 0, 0) for transfer in transfers(near, far, 4, kind))
    turns = opener.open()
    while turns:
        for side in (server, opener):
            near.values[:] += np.float32(0.001)
            far.values[:] += np.float32(0.002)
            steps += 1
            turns = [answer for turn in turns if (answer := side.receive(turn, 0))]
    assert opener.finished and server.finished and opener.transfer.moves
    np.testing.assert_allclose(near.values + far.values, total + 0.003 * steps, atol=1e-5)


def test_tensors_of_unlike_scale_do_not_disturb_each_other():
    scales = np.repeat([1, 1e-6, 1], 1000).astype(np.float32)
    near, far = pair((1000,), (1000,), (1000,))
    near.values[:] *= scales
    far.values[:] *= scales
    before, after = exchange(near, far, 6)
    assert left(before[1000:2000], after[1000:2000]) < 0.05


@pytest.mark.parametrize("kind", [Terms.SWEEP, Terms.PASS])
def test_statistics_and_short_arrays_travel_exactly(kind):
    near, far = pair((64, 64), (63,), (200,), statistics=1)
    far.values[-200:] *= 1e6  # a variance has no set scale
    mean = (near.values[4096:].astype(np.float64) + far.values[4096:]) / 2
    exchange(near, far, 1, kind)
    for model in (near, far):
        np.testing.assert_allclose(model.values[4096:], mean, rtol=3e-7, atol=2e-7)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("shape", [(90, 130), (32, 8, 3, 3), (1, 300, 40), (3, 2000), (7,)], ids=str)
def test_a_pass_keeps_the_sum_and_narrows_the_gap(shape, bits):
    assert left(*exchange(*pair(shape, (70,)), bits, Terms.PASS)) < 1


def test_passes_remove_a_low_rank_gap_and_leave_both_ends_one_basis():
    def low_rank(rng, _):
        return (rng.standard_normal((200, 2)) @ rng.standard_normal((2, 300))).ravel()

    near, far = pair((200, 300), gap=low_rank)
    before, (opener, server) = gap_of(near, far), transfers(near, far, 8, Terms.PASS)
    assert run_exchange(opener, server) < before.size / 10
    assert left(before, gap_of(near, far)) < 0.02
    assert (opener.bases["t0"] == server.bases["t0"]).all()


@pytest.mark.parametrize("bits", [8, FLOAT32_BITS])
def test_a_copy_moves_only_the_opener(bits):
    near, far = pair((20_000,), (10,), scale=1)
    before, donor = gap_of(near, far), far.values.copy()
    run_exchange(*transfers(near, far, bits, Terms.COPY))
    assert (far.values == donor).all() and left(before, gap_of(near, far)) < LEFT[bits]
