"""The codec as docs/protocol.md states it, in plain Python and NumPy. It shares no code with the kernels."""

import io
import math
import struct
import zlib
from functools import cache

import numpy as np


def derive(seed, index):
    z = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return (z ^ z >> 31) >> 1


def word(seed, index):
    z = (seed + index * 0x9E3779B9) % 2**32
    z = (z ^ z >> 16) * 0x7FEB352D % 2**32
    z = (z ^ z >> 15) * 0x846CA68B % 2**32
    return z ^ z >> 16


def words(seed, count):
    return np.array([word(seed, index) for index in range(count)])


def signs(drawn):
    return 1 - 2 * (drawn % 2)


def dither(drawn):
    return (drawn >> 8) / 2**24


@cache
def _sylvester(size):
    return np.ones((1, 1)) if size == 1 else np.kron([[1, 1], [1, -1]], _sylvester(size // 2))


def hadamard(values):
    """Orthonormal. The matrix is a Kronecker product of two small ones."""
    grid = np.reshape(values, (-1, 64)).astype(np.float64)
    return (_sylvester(len(grid)) @ grid @ _sylvester(64)).ravel() / np.sqrt(grid.size)


def probe_positions(drawn):
    strip = len(drawn) // 32
    return np.arange(32) * strip + (drawn[:32] >> 1) % strip


def pack_codes(codes, bits):
    planes = [(np.reshape(codes, (8, -1)) >> plane) & 1 for plane in range(bits)]
    return b"".join(np.packbits(plane, axis=0, bitorder="little").tobytes() for plane in planes)


def unpack_codes(data, bits):
    planes = np.frombuffer(data, np.uint8).reshape(bits, 1, -1)
    return sum(
        np.unpackbits(p, axis=0, bitorder="little").ravel().astype(int) << i for i, p in enumerate(planes)
    )


def reach(bits):
    return min(2 ** (bits - 1), 127)


def unpack_differences(data, bits, count):
    base, rows = 2 * reach(bits) + 1, {1: 5, 2: 3, 3: 2}.get(bits, 1)
    packed = np.frombuffer(zlib.decompress(data, wbits=-15), np.uint8).astype(int)
    return np.concatenate([packed // base**row % base for row in range(rows)])[:count] - reach(bits)


def huffman_code(frequencies, digits):
    """Each symbol by its code, which is a string of bits."""
    base = len(frequencies)
    weights = [
        math.prod(frequencies[s // base**j % base] for j in range(digits)) for s in range(base**digits)
    ]
    trees, lengths = [(max(w, 1000**digits // 5000), {s}) for s, w in enumerate(weights)], [0] * len(weights)
    while len(trees) > 1:
        left, right, *trees = sorted(trees, key=lambda tree: (tree[0], min(tree[1])))
        trees.append((left[0] + right[0], left[1] | right[1]))
        lengths = [length + (s in trees[-1][1]) for s, length in enumerate(lengths)]
    symbols, value, last = {}, -1, 0
    for length, symbol in sorted((length, s) for s, length in enumerate(lengths)):
        value, last = (value + 1) << (length - last), length
        symbols[format(value, f"0{length}b")] = symbol
    return symbols


def read_reply(data, bits, count, frequencies):
    """The default codec's differences."""
    base, digits, low_bits = len(frequencies), {1: 5, 2: 3}.get(bits, 2), max(bits - 4, 0)
    code, data, found = huffman_code(frequencies, digits), io.BytesIO(data), []
    for start in range(0, count, 32768):
        size, symbols = min(count - start, 32768), []
        low = unpack_codes(data.read(size * low_bits // 8), low_bits) if low_bits else 0
        for index, length in enumerate(struct.unpack("<4H", data.read(8)), 1):
            word = ""
            for bit in np.unpackbits(np.frombuffer(data.read(length), np.uint8), bitorder="little"):
                word += str(bit)
                if word in code and len(symbols) < index * 4 * math.ceil(size / (16 * digits)):
                    symbols.append(code[word])
                    word = ""
            assert len(word) < 8
        high = np.concatenate([np.array(symbols) // base**j % base for j in range(digits)])[:size]
        found.extend((high - base // 2) * 2**low_bits + low)
    assert not data.read()
    return np.array(found)


def differences(place, codes, bits):
    """Of the cells with each code, the one whose middle is nearest to `place`, less the cell of `place`."""
    levels = 2**bits
    nearest = codes + levels * np.round((place - (codes + 0.5)) / levels)
    return np.clip(nearest - np.floor(place), -reach(bits), reach(bits))
