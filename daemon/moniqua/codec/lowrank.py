"""Kernels that take a whole model to a short vector of projections, and back, in one pass over memory.

A `table` has a row for each tensor: its offset in the model, its rows, its columns, its rank, and its offset
in the vector. A matrix E of rank r has two orthonormal bases, U (r x rows) and Q (r x columns). The vector
holds R = U E and then P, which is Q E' less the part that R carries already. Together they stand for
U'R + P'Q. `bases` has the vector's layout, with Q in R's place and U in P's. A tensor of rank 0 goes whole.

Whatever every node must get alike is computed with strict arithmetic.
"""

import numpy as np

from moniqua._util.arrays import Array, Floats
from moniqua._util.jit import kernel
from moniqua.codec.generator import derive
from moniqua.codec.projection import add_product, orthonormalize, project_rows

STRIP = 16  # So many rows are worked on together, while they are in the cache.


@kernel
def _factors(entry: Array, vector: Floats) -> tuple[Floats, Floats]:
    rows, columns, rank, start = entry[1], entry[2], entry[3], entry[4]
    middle = start + rank * columns
    return vector[start:middle].reshape(rank, columns), vector[middle : middle + rank * rows].reshape(
        rank, rows
    )


@kernel
def strip_of(entry: Array, buffer: Floats, first: int) -> Floats:
    """The tensor's rows from `first` on, STRIP at most, as one run of a model-sized buffer."""
    return buffer[entry[0] + first * entry[2] : entry[0] + min(first + STRIP, entry[1]) * entry[2]]


@kernel
def expand_strip(entry: Array, bases: Floats, vector: Floats, first: int, scratch: Floats) -> Floats:
    """The same rows of the tensor that `vector` stands for. They may lie in `scratch`."""
    last, columns = min(first + STRIP, entry[1]), entry[2]
    if not entry[3]:
        return vector[entry[4] + first * columns : entry[4] + last * columns]
    (q, u), (r, p), out = _factors(entry, bases), _factors(entry, vector), scratch[: (last - first) * columns]
    for j in range(out.size):
        out[j] = 0
    add_product(out.reshape(last - first, columns), u[:, first:last].T, r)
    add_product(out.reshape(last - first, columns), p[:, first:last].T, q)
    return out


@kernel
def new_scratch(table: Array) -> Floats:
    return np.zeros(STRIP * table[:, 2].max(), np.float32)


@kernel
def add_expansion(table: Array, bases: Floats, vector: Floats, target: Floats) -> None:
    scratch = new_scratch(table)
    for entry in table:
        for first in range(0, entry[1], STRIP):
            strip, change = strip_of(entry, target, first), expand_strip(entry, bases, vector, first, scratch)
            for j in range(strip.size):
                strip[j] += change[j]


@kernel
def _project_strip(entry: Array, bases: Floats, strip: Floats, first: int, vector: Floats) -> None:
    if not entry[3]:
        out = vector[entry[4] + first * entry[2] :]
        for j in range(strip.size):
            out[j] = strip[j]
        return
    (q, u), (r, p), rows = _factors(entry, bases), _factors(entry, vector), strip.reshape(-1, entry[2])
    project_rows(rows, q, p[:, first:])
    add_product(r, u[:, first : first + len(rows)], rows)


@kernel
def _add_overlap(entry: Array, bases: Floats, vector: Floats, sign: float) -> None:
    """Add `sign` times (Q R') U to P, which is the part of the matrix that both projections see."""
    (q, u), (r, p) = _factors(entry, bases), _factors(entry, vector)
    lanes = np.empty(64, np.float32)
    for a in range(entry[3]):
        for b in range(entry[3]):
            lanes[:] = 0  # Separate sums vectorize, and still give the same bits on every CPU.
            for start in range(0, entry[2], lanes.size):
                left, right = q[a, start : start + lanes.size], r[b, start:]
                for j in range(left.size):
                    lanes[j] += left[j] * right[j]
            overlap, line, direction = np.float32(sign * lanes.sum()), p[a], u[b]
            for i in range(entry[1]):
                line[i] += overlap * direction[i]


@kernel
def accumulate(
    pending: Floats,
    sent_table: Array,
    sent_bases: Floats,
    sent: Floats,
    keep: float,
    addition: Floats,
    weight: float,
    table: Array,
    bases: Floats,
    vector: Floats,
) -> None:
    """Set pending to keep * (pending - sent) + weight * addition, and add its projections to `vector`.

    An empty `sent` or `addition` counts as zero.
    """
    scratch, kept, added = new_scratch(table), np.float32(keep), np.float32(weight if addition.size else 0)
    for t in range(len(table)):
        for first in range(0, table[t, 1], STRIP):
            strip = strip_of(table[t], pending, first)
            gone = expand_strip(sent_table[t], sent_bases, sent, first, scratch) if sent.size else scratch
            more = strip_of(table[t], addition, first) if addition.size else gone
            for j in range(strip.size):
                strip[j] = kept * (strip[j] - gone[j]) + added * more[j]
            _project_strip(table[t], bases, strip, first, vector)
        _add_overlap(table[t], bases, vector, -1.0)


@kernel
def next_bases(table: Array, bases: Floats, mean: Floats, seed: int, new_table: Array, out: Floats) -> None:
    """One step of power iteration on both sides of each matrix.

    Missing directions are drawn from the seed.
    """
    vector = mean.copy()
    for t in range(len(table)):
        _add_overlap(table[t], bases, vector, 1.0)
        found, fresh = _factors(table[t], vector), _factors(new_table[t], out)
        for side in range(2):
            fresh[side][:] = orthonormalize(found[side], new_table[t, 3], derive(seed, 2 * t + side))
