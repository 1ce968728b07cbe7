"""Codes that name a lattice point: a group's sums, exact copies, and the low-rank kernels around them."""

import numpy as np
import pytest

from moniqua._util.arrays import Tensor
from moniqua.codec import sides
from moniqua.codec.cut import Piece, cut
from moniqua.codec.exact import snap
from moniqua.codec.rounds import Lattice, Round
from moniqua.codec.sums import SumCodec
from moniqua.errors import PeerError
from moniqua.gossip.mixing.group.pending import Projection
from moniqua.gossip.mixing.group.shape import Shape

# These are the least squared errors of a uniform quantizer with dither, on a Gaussian of unit scale.
ERRORS = {1: 0.445, 2: 0.13, 3: 0.039, 4: 0.012, 6: 0.001, 8: 0.0001}
GRID = Lattice(seed=5, step=0.002)


def normal(size, seed=0):
    return np.random.default_rng(seed).standard_normal(size, np.float32)


@pytest.mark.parametrize("bits", ERRORS)
def test_each_piece_of_a_sum_has_a_small_error_whatever_its_scale(bits):
    sizes = np.array([3000, 10, 5000, 2001])
    values = normal(sizes.sum() + 7)
    values[:-7] *= np.repeat([1e-9, 1, 1e4, 1], sizes).astype(np.float32)
    codec = SumCodec(sizes, 7, bits)
    codes, floats = codec.encode(values, 1)
    decoded = codec.decode(codes, floats, 1)
    assert len(codes) < (sizes.sum() + 64) * bits / 8 + 4 and (decoded[-7:] == values[-7:]).all()
    for piece in (slice(0, 3000), slice(3010, 8010), slice(8010, -7)):
        assert np.sum((decoded - values)[piece] ** 2) < 1.4 * ERRORS[bits] * np.sum(values[piece] ** 2)


def test_the_errors_of_different_seeds_cancel_and_zeros_cost_nothing():
    values, codec = normal(4096), SumCodec(np.array([4096]), 0, 3)
    mean = np.mean([codec.decode(*codec.encode(values, seed), seed) for seed in range(100)], axis=0)
    assert np.mean((mean - values) ** 2) < ERRORS[3] / 10
    assert codec.encode(0 * values, 1) == (b"", b"") and not codec.decode(b"", b"", 1).any()


@pytest.mark.parametrize(("codes", "floats"), [(b"x", b""), (b"", b"x"), (b"", np.float32("nan").tobytes())])
def test_a_malformed_sum_is_refused(codes, floats):
    with pytest.raises(PeerError):
        SumCodec(np.array([100]), 1, 3).decode(codes, floats, 1)


def exact_copy(own, wanted, bits=8):
    blocks = cut((Piece(own.size, True),))
    opener = sides.opener(Round(own, blocks, bits, lattice=GRID), 9)
    server = sides.server(Round(wanted, blocks, bits, lattice=GRID), 9, opener.probes)
    return opener.decode(server.codes)[0], 8 * len(server.codes) / own.size


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("gap", "most_bits"), [(0, 0.2), (0.002, 4.5), (0.02, 8), (1, 32.1)])
def test_an_exact_copy_takes_bits_by_the_gap(seed, gap, most_bits):
    wanted = normal(12_345, seed)
    before = wanted.copy()
    snap(wanted, cut((Piece(wanted.size, True),)), GRID)
    assert np.std(wanted - before) < GRID.step / 3
    again = wanted.copy()
    snap(again, cut((Piece(wanted.size, True),)), GRID)
    copied, bits = exact_copy(wanted + np.float32(gap) * normal(wanted.size, seed + 99), wanted)
    assert again.tobytes() == wanted.tobytes() == copied.tobytes() and bits < most_bits


@pytest.mark.parametrize("gap", [1e-6, 1e-5, 1e-4])
def test_a_nearby_point_of_the_same_lattice_is_told_apart(gap):
    wanted = normal(12_345)
    own = wanted + np.float32(gap) * normal(wanted.size, 1)
    for values in (wanted, own):
        snap(values, cut((Piece(wanted.size, True),)), GRID)
    assert (own != wanted).any() and exact_copy(own, wanted)[0].tobytes() == wanted.tobytes()


def test_values_off_the_lattice_are_copied_exactly_too():
    wanted = normal(5000)
    assert exact_copy(wanted + np.float32(1e-3), wanted)[0].tobytes() == wanted.tobytes()


@pytest.mark.parametrize("rank", [1, 3, 4, 9])
@pytest.mark.parametrize("sides", [(77, 131), (130, 64)])
def test_a_projection_is_the_part_of_a_matrix_that_either_basis_sees(rank, sides):
    rows, columns = sides
    layout = Tensor("matrix", sides, 0), Tensor("bias", (5,), rows * columns)
    buffer, projection = normal(rows * columns + 5), Projection(Shape(layout, rank), 1)
    q, u = (part.reshape(rank, -1) for part in np.split(projection.bases[:-5], [rank * columns]))
    matrix, expanded = buffer[:-5].reshape(sides).astype(np.float64), np.zeros_like(buffer)
    vector = projection.of(buffer)
    projection.expand_into(expanded, vector)
    unseen = (np.eye(rows) - u.T @ u) @ matrix @ (np.eye(columns) - q.T @ q)
    np.testing.assert_allclose(expanded[:-5].reshape(sides), matrix - unseen, atol=1e-5)
    assert np.abs(projection.of(buffer, (projection, vector))).max() < 1e-4  # What was sent is gone.


def test_the_bases_find_a_low_rank_matrix_in_one_pass():
    matrix = (normal((90, 2)) @ normal((2, 120), 1)).ravel()
    shape = Shape((Tensor("matrix", (90, 120), 0),), 2)
    first, expanded = Projection(shape, 1), np.zeros_like(matrix)
    second = Projection(shape, 2, first, first.of(matrix))
    second.expand_into(expanded, second.of(matrix))
    np.testing.assert_allclose(expanded, matrix, atol=1e-3)
