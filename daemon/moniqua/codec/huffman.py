"""A fast Huffman code for the differences that the default codec replies with.

That codec scales each block's step to its gap, so the differences have a known distribution and the code can
be fixed. Several differences make one symbol. Symbols go in four streams, which a CPU decodes in parallel.
docs/protocol.md specifies the format.
"""

import heapq
from functools import cache
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from moniqua._util.arrays import Array
from moniqua._util.jit import kernel
from moniqua.codec.packing import pack_bits, unpack_bits
from moniqua.errors import PeerError

U8, U16, U32, U64 = np.uint8, np.uint16, np.uint32, np.uint64

# For each number of bits, how often each digit occurs in 1,000 differences of normally distributed gaps.
FREQUENCIES = {
    1: (90, 820, 90),
    2: (9, 202, 578, 202, 9),
    3: (1, 9, 65, 238, 374, 238, 65, 9, 1),
    4: (0, 0, 2, 6, 21, 56, 118, 188, 218, 188, 118, 56, 21, 6, 2, 0, 0),
    5: (0, 0, 1, 6, 22, 63, 136, 211, 232, 177, 97, 39, 12, 3, 1, 0, 0),
    6: (0, 0, 1, 6, 22, 66, 147, 226, 238, 170, 84, 30, 8, 2, 0, 0, 0),
    7: (0, 0, 1, 5, 21, 67, 152, 237, 245, 165, 75, 25, 6, 1, 0, 0, 0),
    8: (0, 0, 1, 4, 19, 65, 155, 247, 251, 162, 69, 21, 5, 1, 0, 0, 0),
}
_CHUNK = 32768  # This many differences are coded at a time, so that they stay in the cache.
_LONGEST = 13  # No code is longer, so that four of them fit one 64-bit load.


class _Code(NamedTuple):
    plain_bits: int  # The low bits of a wide difference are nearly uniform, so they are sent as they are.
    base: int  # The other bits make a digit below this.
    digits: int  # in one symbol
    words: Array  # for each symbol, its code times 16 plus the code's length
    table: Array  # for any next 13 bits, the symbol times 16 plus its code's length


@cache
def _code(bits: int) -> _Code:
    frequencies, digits = FREQUENCIES[bits], {1: 5, 2: 3}.get(bits, 2)
    least = 1000**digits // 5000  # This floor under the weights keeps every code within _LONGEST.
    weights = [max(prod(group), least) for group in product(frequencies, repeat=digits)]
    lengths = np.zeros(len(weights), np.int64)
    trees = sorted((weight, [symbol]) for symbol, weight in enumerate(weights))
    while len(trees) > 1:
        (left, first), (right, second) = heapq.heappop(trees), heapq.heappop(trees)
        lengths[first + second] += 1
        heapq.heappush(trees, (left + right, sorted(first + second)))
    words, table, used = np.zeros(len(weights), U32), np.zeros(1 << _LONGEST, U16), 0
    for length, symbol in sorted(zip(lengths.tolist(), range(len(weights)), strict=True)):
        word = int(f"{used:0{_LONGEST}b}"[:length][::-1], 2)  # A stream is read from its lowest bit.
        words[symbol], table[word :: 1 << length] = word << 4 | length, symbol << 4 | length
        used += 1 << (_LONGEST - length)
    return _Code(max(bits - 4, 0), len(frequencies), digits, words, table)


def encode(differences: Array, bits: int) -> bytes:
    """The number of differences must be a multiple of 8."""
    code = _code(bits)
    room = differences.size * (code.plain_bits * code.digits + _LONGEST) // (8 * code.digits)
    room += 64 * (differences.size // _CHUNK + 1)  # for lengths, padding, and stores that overshoot
    out = np.empty(room, U8)
    return out[: _encode(differences, code.plain_bits, code.base, code.digits, code.words, out)].tobytes()


def decode(data: bytes, bits: int, size: int) -> Array:
    code, differences = _code(bits), np.empty(size, np.int8)
    if not _decode(np.frombuffer(data, U8), code.plain_bits, code.base, code.digits, code.table, differences):
        raise PeerError("sent malformed differences")
    return differences


@kernel
def _encode(differences: Array, plain_bits: int, base: int, digits: int, words: Array, out: Array) -> int:
    all_symbols, used = np.empty(_CHUNK, U16), 0
    for start in range(0, differences.size, _CHUNK):
        chunk = differences[start : start + _CHUNK]
        plain = out[used : used + chunk.size * plain_bits // 8]
        pack_bits(chunk.view(U8), plain_bits, plain)
        symbols = all_symbols[: _symbol_count(chunk.size, digits)]
        # Every digit starts in the middle, which stands for a difference of 0.
        symbols[:] = base**digits // 2
        for digit in range(digits):
            source, place = chunk[digit * symbols.size : (digit + 1) * symbols.size], U16(base**digit)
            for i in range(source.size):
                symbols[i] += np.multiply(
                    U16(np.right_shift(np.int16(source[i]), np.int16(plain_bits))), place
                )
        header, used = used + plain.size, used + plain.size + 8
        for index, stream in enumerate(symbols.reshape(4, -1)):
            length = _write_stream(stream, words, out[used:])
            out[header + 2 * index], out[header + 2 * index + 1] = length & 255, length >> 8
            used += length
    return used


@kernel
def _write_stream(symbols: Array, words: Array, out: Array) -> int:
    pending, filled, used = U64(0), U64(0), U64(0)
    for i in range(symbols.size // 4):
        for j in range(4):
            word = U64(words[symbols[4 * i + j]])
            pending |= (word >> U64(4)) << filled
            filled += word & U64(15)
        for byte in range(8):  # This compiles to one store.
            out[used + U64(byte)] = U8(pending >> U64(8 * byte))
        used, pending, filled = used + (filled >> U64(3)), pending >> (filled & U64(56)), filled & U64(7)
    return int(np.int64(used) + (filled > 0))


@kernel
def _decode(data: Array, plain_bits: int, base: int, digits: int, table: Array, differences: Array) -> bool:
    all_symbols, low, used = np.empty(_CHUNK, U16), np.zeros(_CHUNK, U8), 0
    # Streams are read from this copy. However a chunk is damaged, no read can run off its end.
    copy, ends = np.empty(2 * _CHUNK, U8), np.empty(4, np.int64)
    inverse = U16(65536 // base + 1)  # Multiplying by this and shifting divides any symbol by the base.
    for start in range(0, differences.size, _CHUNK):
        chunk = differences[start : start + _CHUNK]
        header = used + chunk.size * plain_bits // 8
        if header + 8 > data.size:
            return False
        for i in range(4):
            length = np.int64(data[header + 2 * i]) + 256 * np.int64(data[header + 2 * i + 1])
            ends[i] = length + (ends[i - 1] if i else 0)
        streams = data[header + 8 :][: ends[3]]
        if streams.size != ends[3] or streams.size > _CHUNK:
            return False
        for i in range(streams.size):
            copy[i] = streams[i]
        symbols = all_symbols[: _symbol_count(chunk.size, digits)]
        if not _read_streams(copy, ends, table, symbols.reshape(4, -1)):
            return False
        if plain_bits:
            unpack_bits(data[used:header], plain_bits, low[: chunk.size])
        scale = U16(1 << plain_bits)
        for digit in range(digits):
            first = digit * symbols.size
            target, rest = chunk[first : first + symbols.size], low[first:]
            for i in range(target.size):
                higher = U16(U32(U32(symbols[i]) * U32(inverse)) >> U32(16))
                target[i] = np.int8((symbols[i] - higher * base - base // 2) * scale + rest[i])
                symbols[i] = higher
        used = header + 8 + streams.size
    return used == data.size


@kernel
def _read_streams(data: Array, ends: Array, table: Array, symbols: Array) -> bool:
    """Fill the four rows of `symbols`. Returns whether each stream ended in its last byte."""
    a, b, c, d = U64(0), U64(8 * ends[0]), U64(8 * ends[1]), U64(8 * ends[2])
    for i in range(symbols.shape[1] // 4):
        a = _read_four(data, a, table, symbols, 0, i)
        b = _read_four(data, b, table, symbols, 1, i)
        c = _read_four(data, c, table, symbols, 2, i)
        d = _read_four(data, d, table, symbols, 3, i)
    for row, position in enumerate((a, b, c, d)):  # noqa: SIM110
        if (np.int64(position) + 7) // 8 != ends[row]:
            return False
    return True


@kernel
def _read_four(data: Array, position: np.uint64, table: Array, symbols: Array, row: int, i: int) -> np.uint64:
    """Read four symbols at a position in bits, and return the position after them."""
    window = U64(0)
    for byte in range(8):  # This compiles to one load.
        window |= U64(data[(position >> U64(3)) + U64(byte)]) << U64(8 * byte)
    window >>= position & U64(7)
    for j in range(4):
        entry = U64(table[window & U64((1 << _LONGEST) - 1)])
        symbols[row, U64(4 * i + j)] = entry >> U64(4)
        window, position = window >> (entry & U64(15)), position + (entry & U64(15))
    return position


@kernel
def _symbol_count(size: int, digits: int) -> int:
    """Rounded up to four streams of whole groups of four."""
    return -(-size // (16 * digits)) * 16
