"""Codec speed on one core, beside textbook NumPy. Run: python -m benchmarks.codec"""

import time
import timeit
from collections.abc import Callable

import numpy as np

from moniqua._util.arrays import Array, Floats
from moniqua.codec.cut import Piece, cut
from moniqua.codec.rounds import Round
from moniqua.codec.sides import Opener, Server

TURNS = 5


def textbook_encode(values: Floats, step: float, bits: int) -> Array:
    """The paper's formula, with no rotation and a given step."""
    dither = np.random.default_rng(0).random(values.size, np.float32)
    codes = (np.floor(values / np.float32(step) + dither).astype(np.int32) % 2**bits).astype(np.uint8)
    return np.packbits(np.unpackbits(codes[:, None], axis=1, count=bits, bitorder="little"))


def measure(size: int, bits: int) -> None:
    rng = np.random.default_rng(0)
    own = rng.standard_normal(size, np.float32)
    other = own + 0.01 * rng.standard_normal(size, np.float32)
    mine, theirs = (Round(values, cut((Piece(size, True),)), bits) for values in (own, other))
    probes = Opener(mine, 1).probes

    def whole_round() -> None:
        opener = Opener(mine, 1)
        server = Server(theirs, 1, opener.probes)
        server.finish(opener.decode(server.codes)[1])

    works = (lambda: Server(theirs, 1, probes), lambda: textbook_encode(other, 0.02, bits), whole_round)
    turns = [[_seconds(work) for work in works] for _ in range(TURNS)]
    encode, textbook, whole = size / 1e6 / np.median(turns, axis=0)
    print(f"| {size:,} | {bits} | {encode:.0f} | {textbook:.0f} | {whole:.0f} | {whole / encode:.2f} |")


def _seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, timer=time.thread_time, number=1, repeat=3))


if __name__ == "__main__":
    print("Million values a second of CPU time.\n")
    print("| values | bits | encode | textbook NumPy | whole round, both sides | round / encode |")
    print("|---" * 6 + "|")
    for size in (100_000, 4_000_000):
        for bits in (1, 2, 4, 8):
            measure(size, bits)
