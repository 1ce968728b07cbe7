"""Packs modulo codes and differences of indices into bytes, and unpacks them."""

import zlib
from functools import cache

import numpy as np

from moniqua._util.arrays import Array
from moniqua._util.jit import kernel
from moniqua.errors import PeerError

U8 = np.uint8


@kernel
def pack_bits(codes: Array, bits: int, packed: Array) -> None:
    """Keep the low `bits` of each byte, as bit planes: one vectorized loop then serves every width."""
    strip = codes.size // 8
    packed[:] = 0
    for plane in range(bits):
        target, mask = packed[plane * strip : (plane + 1) * strip], U8(1 << plane)
        for place in range(8):
            source, bit = codes[place * strip : (place + 1) * strip], U8(1 << place)
            for i in range(strip):
                target[i] |= bit if U8(source[i] & mask) else U8(0)


@kernel
def unpack_bits(packed: Array, bits: int, codes: Array) -> None:
    strip = codes.size // 8
    codes[:] = 0
    for plane in range(bits):
        source, bit = packed[plane * strip : (plane + 1) * strip], U8(1 << plane)
        for place in range(8):
            target, mask = codes[place * strip : (place + 1) * strip], U8(1 << place)
            for i in range(strip):
                target[i] |= bit if U8(source[i] & mask) else U8(0)


@kernel
def reach(bits: int) -> int:
    """The largest difference of indices that is sent. At 8 bits it is 127 and not 128, to fit a byte."""
    return min(1 << (bits - 1), 127)


@cache
def _digits(bits: int) -> Array:
    """Row j gives the j-th difference that each valid byte holds, in base 2 * reach + 1."""
    base, count = 2 * reach(bits) + 1, 1
    while base ** (count + 1) <= 256:
        count += 1
    places = base ** np.arange(count)[:, None]
    table: Array = (np.arange(base**count) // places % base - reach(bits)).astype(np.int8)
    return table


def pack_differences(differences: Array, bits: int) -> bytes:
    """Put several in a byte and compress that. Unlike `huffman`, this adapts to any distribution."""
    count = len(_digits(bits))
    digits = np.zeros((count, -(-differences.size // count)), U8)
    np.add(differences.view(U8), U8(reach(bits)), out=digits.reshape(-1)[: differences.size])
    packed = digits[-1]
    for row in digits[-2::-1]:
        packed = packed * U8(2 * reach(bits) + 1) + row
    deflater = zlib.compressobj(wbits=-15, strategy=zlib.Z_HUFFMAN_ONLY)
    return deflater.compress(packed.data) + deflater.flush()


def unpack_differences(data: bytes, bits: int, size: int) -> Array:
    table = _digits(bits)
    length = -(-size // len(table))
    try:
        packed = np.frombuffer(zlib.decompressobj(wbits=-15).decompress(data, length + 1), U8)
        if packed.size == length:
            return table.take(packed, axis=1).reshape(-1)[:size]
    except (zlib.error, IndexError):
        pass
    raise PeerError("sent malformed differences")
