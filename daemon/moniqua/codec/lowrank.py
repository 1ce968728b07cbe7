"""Kernels that take a whole model to a short vector of projections, and back, in one pass over memory.

A `table` has a row for each tensor: its offset in the model, its rows, its columns, its rank, and its offset
in the vector. A matrix E of rank r has two orthonormal bases, U (r x rows) and Q (r x columns). The vector
holds R = U E and then P, which is Q E' less the part that R carries already. Together they stand for
U'R + P'Q. `bases` has the vector's layout, with Q in R's place and U in P's. A tensor of rank 0 goes whole.

Whatever every node must get alike is computed with strict arithmetic.
"""

import numpy as np

from moniqua._util.arrays import Array, Floats
from moniqua._util.jit import fast_kernel, kernel
from moniqua.codec.generator import derive
from moniqua.codec.projection import orthonormalize, project_columns, project_rows

_STRIP = 8  # So many rows are worked on together, while they are in the cache.


@kernel
def _factors(entry: Array, vector: Floats) -> tuple[Floats, Floats]:
    rows, columns, rank, start = entry[1], entry[2], entry[3], entry[4]
    middle = start + rank * columns
    return vector[start:middle].reshape(rank, columns), vector[middle : middle + rank * rows].reshape(
        rank, rows
    )


@kernel
def expand_row(entry: Array, bases: Floats, vector: Floats, row: int, out: Floats) -> None:
    """Write one row of the tensor that `vector` stands for."""
    rows, columns, rank, start = entry[1], entry[2], entry[3], entry[4]
    if not rank:
        source = vector[start + row * columns : start + (row + 1) * columns]
        for j in range(columns):
            out[j] = source[j]
        return
    for j in range(columns):
        out[j] = 0
    for k in range(0, rank, 2):
        after = min(k + 1, rank - 1)
        one, two = start + k * columns, start + after * columns
        r1, q1, r2, q2 = vector[one:], bases[one:], vector[two:], bases[two:]
        one, two = start + rank * columns + k * rows + row, start + rank * columns + after * rows + row
        second = np.float32(after > k)  # An odd rank repeats its last vector, with a weight of zero.
        u1, p1, u2, p2 = bases[one], vector[one], second * bases[two], second * vector[two]
        for j in range(columns):
            out[j] += (u1 * r1[j] + p1 * q1[j]) + (u2 * r2[j] + p2 * q2[j])


@kernel
def add_expansion(table: Array, bases: Floats, vector: Floats, target: Floats) -> None:
    change = np.empty(table[:, 2].max(), np.float32)
    for entry in table:
        for row in range(entry[1]):
            expand_row(entry, bases, vector, row, change)
            line = target[entry[0] + row * entry[2] :]
            for j in range(entry[2]):
                line[j] += change[j]


@fast_kernel
def _project_strip(entry: Array, bases: Floats, strip: Floats, first: int, vector: Floats) -> None:
    if not entry[3]:
        flat, out = strip.reshape(-1), vector[entry[4] + first * entry[2] :]
        for j in range(flat.size):
            out[j] = flat[j]
        return
    (q, u), (r, p) = _factors(entry, bases), _factors(entry, vector)
    project_rows(strip, q, p, first)
    project_columns(strip, u, r, first)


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


@fast_kernel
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
    change = np.zeros(table[:, 2].max(), np.float32)
    for t in range(len(table)):
        offset, rows, columns = table[t, 0], table[t, 1], table[t, 2]
        for first in range(0, rows, _STRIP):
            last = min(first + _STRIP, rows)
            for row in range(first, last):
                if sent.size:
                    expand_row(sent_table[t], sent_bases, sent, row, change)
                line = pending[offset + row * columns :]
                more = addition[offset + row * columns :] if addition.size else change
                kept, added = np.float32(keep), np.float32(weight if addition.size else 0)
                for j in range(columns):
                    line[j] = kept * (line[j] - change[j]) + added * more[j]
            strip = pending[offset + first * columns : offset + last * columns].reshape(last - first, columns)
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
