"""The kernels against the plain statement, part by part."""

import re
import zlib
from pathlib import Path

import numpy as np
import pytest

from codec import plain
from moniqua.codec import generator, huffman, lattice, packing, projection
from moniqua.codec.cut import Piece, cut
from moniqua.codec.rounds import Round
from moniqua.codec.scheme import GAIN
from moniqua.codec.sides import Opener, Server
from moniqua.codec.sketch import norm, sketch
from moniqua.errors import PeerError

BITS = range(1, 9)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def drawn(seed, count):
    words = np.empty(count, np.uint32)
    generator.draw(seed, words)
    return words.tolist()


def test_the_generator_gives_the_documented_vectors():
    text = (Path(__file__).parents[2] / "docs/protocol.md").read_text()
    vectors = re.findall(r"(derive|word)\((\w+), (\d+)\) += (0x\w+)", text)
    assert len(vectors) >= 8
    for name, *numbers in vectors:
        seed, index, expected = (int(number, 0) for number in numbers)
        ours = generator.derive(seed, index) if name == "derive" else drawn(seed, index + 1)[-1]
        assert ours == getattr(plain, name)(seed, index) == expected


@pytest.mark.parametrize("seed", [0, 1, 2**32 - 1, 2**32, 2**63 - 1])
def test_the_generator(seed):
    assert drawn(seed, 300) == plain.words(seed, 300).tolist()
    assert all(generator.derive(seed, i) == plain.derive(seed, i) for i in (0, 1, 77, 2**40))


@pytest.mark.parametrize("size", [64, 128, 512, 4096])
@pytest.mark.parametrize("bits", BITS)
def test_a_round_follows_the_formulas(bits, size):
    own = normal(size, seed=bits)
    peer, shape, seed = own + 0.1 * normal(size, seed=99), cut((Piece(size, True),)), 1234 + bits
    opener = Opener(Round(own, shape, bits), seed)
    server = Server(Round(peer, shape, bits), seed, opener.probes)
    gap, reply = opener.decode(server.codes)

    words = plain.words(plain.derive(seed, 0), size)
    near, far = (plain.hadamard(plain.signs(words) * values) for values in (own, peer))
    probed = plain.probe_positions(words)
    np.testing.assert_allclose(np.frombuffer(opener.probes, "<f4"), near[probed], atol=1e-5)

    step = float(np.frombuffer(server.codes[:4], "<f4")[0])
    sigma = np.sqrt(np.mean((far - near)[probed] ** 2))
    assert step == pytest.approx(sigma * lattice.RANGE[bits] / 2**bits, rel=1e-4)

    near, far = near / step + plain.dither(words), far / step + plain.dither(words)
    # Float32 may round a value on the edge of a cell either way.
    clear = (np.abs(2 * near - np.round(2 * near)) > 2e-3) & (np.abs(far - np.round(far)) > 1e-3)
    assert clear.mean() > 0.95
    codes = plain.unpack_codes(server.codes[4:], bits)
    assert len(codes) == size and (codes == np.floor(far) % 2**bits)[clear].all()

    differences = plain.read_reply(reply, bits, size, huffman.FREQUENCIES[bits])
    assert (differences == plain.differences(near, codes, bits))[clear].all()
    within = clear & (np.abs(far - near) < (2**bits - 1) / 2 - (bits == 8))  # the paper's theta, in steps
    assert within.mean() > 0.9 and (differences == np.floor(far) - np.floor(near))[within].all()

    expected = GAIN[bits] * step * plain.signs(words) * plain.hadamard(differences)
    np.testing.assert_allclose(gap, expected, atol=1e-6)
    assert (server.finish(reply) == gap).all()


@pytest.mark.parametrize("bits", BITS)
def test_codes_pack_into_exactly_their_bits(bits):
    codes = np.random.default_rng(bits).integers(0, 256, 192, np.uint8)
    packed, unpacked = np.empty(24 * bits, np.uint8), np.empty_like(codes)
    packing.pack_bits(codes, bits, packed)
    packing.unpack_bits(packed, bits, unpacked)
    assert packed.tobytes() == plain.pack_codes(codes, bits)
    assert (unpacked == codes.astype(int) % 2**bits).all()


@pytest.mark.parametrize("size", [0, 1, 64, 1001])
@pytest.mark.parametrize("bits", BITS)
def test_differences_survive_packing(bits, size):
    reach = plain.reach(bits)
    differences = np.resize(np.random.default_rng(0).permutation(np.arange(-reach, reach + 1)), size)
    data = packing.pack_differences(differences.astype(np.int8), bits)
    assert (plain.unpack_differences(data, bits, size) == differences).all()
    assert (packing.unpack_differences(data, bits, size) == differences).all()


@pytest.mark.parametrize("content", [bytes(63), bytes(65), bytes(10**7), b"\xff" * 64, None], ids=range(5))
def test_malformed_differences_are_refused(content):
    with pytest.raises(PeerError):
        packing.unpack_differences(zlib.compress(content, wbits=-15) if content else b"\xff\xff", 4, 64)


@pytest.mark.parametrize("size", [0, 64, 32768 + 320])
@pytest.mark.parametrize("bits", BITS)
def test_every_difference_survives_the_reply(bits, size):
    reach = plain.reach(bits)
    for differences in (np.random.default_rng(0).integers(-reach, reach + 1, size), np.full(size, reach)):
        data = huffman.encode(differences.astype(np.int8), bits)
        assert (plain.read_reply(data, bits, size, huffman.FREQUENCIES[bits]) == differences).all()
        assert (huffman.decode(data, bits, size) == differences).all()


@pytest.mark.parametrize("bits", BITS)
def test_a_reply_is_within_3_percent_of_a_code_made_for_it(bits):
    rng, shape = np.random.default_rng(bits), cut((Piece(1 << 18, True),))
    own, gap = rng.standard_normal(1 << 18, np.float32), np.float32(0.01 * rng.standard_t(3, 1 << 18))
    opener = Opener(Round(own, shape, bits), 1)
    _, reply = opener.decode(Server(Round(own + gap, shape, bits), 1, opener.probes).codes)
    assert len(reply) < 1.03 * len(packing.pack_differences(huffman.decode(reply, bits, own.size), bits))


@pytest.mark.parametrize("bits", [1, 4, 8])
def test_a_malformed_reply_is_refused(bits):
    size, rng = 32768 + 64, np.random.default_rng(0)
    good, header = huffman.encode(rng.integers(-1, 2, size, np.int8), bits), 4096 * max(bits - 4, 0)
    lengths = [good[:header] + bytes([byte]) * 8 + good[header + 8 :] for byte in (0, 1, 255)]
    streams = good[: header + 8] + b"\xff" * (len(good) - header - 8)
    for bad in (b"", good[:-1], good[: header + 4], good + b"\0", streams, *lengths, b"\xff" * 10**6):
        with pytest.raises(PeerError):
            huffman.decode(bad, bits, size)


@pytest.mark.parametrize("largest", [7, 8, 127])
def test_the_estimate_is_exact_on_both_sides_of_the_16_bit_limit(largest):
    differences, gap = np.full(4096, largest, np.int8), np.empty(4096, np.float32)
    lattice.estimate(differences, np.array([[0, 4096]]), 0, np.ones(1, np.float32), 1.0, True, gap)
    assert abs(gap[0]) == 64 * largest and not gap[1:].any()


def test_no_block_spans_two_pieces():
    shape = cut((Piece(4096 + 128 + 64 + 5, True), Piece(63, True), Piece(100, False), Piece(64, True)))
    assert shape.blocks.tolist() == [[0, 4096], [4096, 128], [4224, 64], [4456, 64]]
    assert shape.exact.tolist() == list(range(4288, 4456))


@pytest.mark.parametrize("rank", [1, 3, 4, 9])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (2, 9), (7, 33), (64, 50)])
def test_projections_match_numpy(rows, columns, rank):
    matrix, right, left = normal(rows, columns), normal(rank, columns, seed=1), normal(rank, rows, seed=2)
    by_rows, by_columns = np.full_like(left, np.nan), np.zeros_like(right)
    projection.project_rows(matrix, right, by_rows)
    projection.project_columns(matrix, left, by_columns)
    np.testing.assert_allclose(by_rows, right @ matrix.T, atol=1e-4)
    np.testing.assert_allclose(by_columns, left @ matrix, atol=1e-4)
    expected = matrix + left.T @ right
    projection.add_product(matrix, left.T.copy(), right)
    np.testing.assert_allclose(matrix, expected, atol=1e-4)


def test_orthonormalize_is_qr():
    vectors = normal(4, 40)
    q, r = np.linalg.qr(vectors.T.astype(np.float64))
    np.testing.assert_allclose(
        projection.orthonormalize(vectors, 4, 1), (q * np.sign(np.diag(r))).T, atol=1e-6
    )


@pytest.mark.parametrize("scales", [[], [0, 0], [1, 2, -1], [1e-30, 1e30]], ids=str)
def test_missing_and_dependent_vectors_come_from_the_seed(scales):
    vectors = np.array(scales, np.float32)[:, None] * normal(40)
    basis = projection.orthonormalize(vectors, 4, 1)
    np.testing.assert_allclose(basis @ basis.T, np.eye(4), atol=1e-6)
    assert (basis == projection.orthonormalize(vectors, 4, 1)).all()
    assert (basis[3] != projection.orthonormalize(vectors, 4, 2)[3]).all()


def test_the_sketch_follows_its_formula():
    values, expected = normal(2500), np.zeros(64)
    for index, value in enumerate(values.tolist()):
        place = index % 1021
        expected[place % 64] += plain.signs(plain.word(plain.derive(0, index - place), place)) * value
    np.testing.assert_allclose(sketch(values), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "values", [normal(50_000), np.ones(50_000, np.float32), np.eye(200, dtype=np.float32)]
)
def test_a_sketch_keeps_a_length(values):
    assert norm(sketch(values.ravel())) == pytest.approx(np.linalg.norm(values), rel=0.3)
