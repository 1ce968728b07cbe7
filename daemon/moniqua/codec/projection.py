"""Thin products with a weight matrix, for passes. A basis holds one vector a row.

BLAS repacks the whole matrix for each product, which costs more than these few multiplications do. The
kernels combine two rows with four at a time, so that each value that they load is used several times.
"""

import numpy as np

from moniqua._util.arrays import Floats
from moniqua._util.jit import fast_kernel, kernel
from moniqua.codec.generator import derive, dither, draw

ZERO = np.float32(0)


@kernel
def _four_rows(matrix: Floats, first: int) -> tuple[Floats, Floats, Floats, Floats]:
    """Past the end it repeats the last row."""
    last = len(matrix) - 1
    return (
        matrix[first],
        matrix[min(first + 1, last)],
        matrix[min(first + 2, last)],
        matrix[min(first + 3, last)],
    )


@kernel
def _four_factors(row: Floats, first: int) -> tuple[np.float32, np.float32, np.float32, np.float32]:
    """Past the end they are zero."""
    left = row.size - first
    return (
        row[first],
        row[first + 1] if left > 1 else ZERO,
        row[first + 2] if left > 2 else ZERO,
        row[first + 3] if left > 3 else ZERO,
    )


@kernel
def add_product(target: Floats, left: Floats, right: Floats) -> None:
    """Add left @ right to `target`. The arithmetic is strict, so the result is the same on every CPU."""
    for i in range(0, len(target), 2):
        for first in range(0, len(right), 4):
            (a, b, c, d), (p, q, r, s), one = (
                _four_rows(right, first),
                _four_factors(left[i], first),
                target[i],
            )
            if i + 1 == len(target):
                for j in range(one.size):
                    one[j] += (p * a[j] + q * b[j]) + (r * c[j] + s * d[j])
                continue
            (t, u, v, w), two = _four_factors(left[i + 1], first), target[i + 1]
            for j in range(one.size):
                e, f, g, h = a[j], b[j], c[j], d[j]
                one[j] += (p * e + q * f) + (r * g + s * h)
                two[j] += (t * e + u * f) + (v * g + w * h)


@fast_kernel
def project_rows(matrix: Floats, basis: Floats, out: Floats) -> None:
    """Write basis @ matrix.T to `out`."""
    for first in range(0, len(matrix), 4):
        a, b, c, d = _four_rows(matrix, first)
        for k in range(0, len(basis), 2):
            after = min(k + 1, len(basis) - 1)
            one, two = basis[k], basis[after]
            p = q = r = s = t = u = v = w = ZERO
            for j in range(one.size):
                p, q, r, s = p + a[j] * one[j], q + b[j] * one[j], r + c[j] * one[j], s + d[j] * one[j]
                t, u, v, w = t + a[j] * two[j], u + b[j] * two[j], v + c[j] * two[j], w + d[j] * two[j]
            for i in range(min(4, len(matrix) - first)):
                out[k, first + i], out[after, first + i] = (p, q, r, s)[i], (t, u, v, w)[i]


@kernel
def project_columns(matrix: Floats, basis: Floats, out: Floats) -> None:
    """Add basis @ matrix to `out`. It goes through the matrix once, a few rows at a time."""
    for first in range(0, len(matrix), 4):
        add_product(out, basis[:, first : first + 4], matrix[first : first + 4])


@kernel
def orthonormalize(vectors: Floats, rank: int, seed: int) -> Floats:
    """`rank` orthonormal rows that span `vectors`; missing or dependent ones are drawn from the seed.

    Gram-Schmidt in float64 with sums in index order, so that both ends get the same bits on any CPU.
    """
    size = vectors.shape[1]
    basis, words = np.empty((rank, size)), np.empty(size, np.uint32)
    for k in range(rank):
        row = basis[k]
        for attempt in range(64):
            if attempt == 0 and k < len(vectors):
                for j in range(size):
                    row[j] = vectors[k, j]
            else:
                draw(derive(seed, 64 * k + attempt), words)
                for j in range(size):
                    row[j] = dither(words[j]) - 0.5
            removed = 0.0
            for earlier in basis[:k]:
                overlap = 0.0
                for j in range(size):
                    overlap += row[j] * earlier[j]
                for j in range(size):
                    row[j] -= overlap * earlier[j]
                removed += overlap * overlap
            kept = 0.0
            for j in range(size):
                kept += row[j] * row[j]
            if kept > 1e-8 * removed:
                scale = 1 / np.sqrt(kept)
                for j in range(size):
                    row[j] *= scale
                break
    return basis.astype(np.float32)
