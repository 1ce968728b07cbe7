"""Thin products with a weight matrix, for quick passes. A basis holds one vector a row.

BLAS repacks the whole matrix for each product, which costs more than these few multiplications do. The
kernels work four rows at a time; past the end they repeat the last row with a weight of zero.
"""

import numpy as np

from moniqua._util.arrays import Floats
from moniqua._util.jit import fast_kernel, kernel
from moniqua.codec.generator import derive, dither, draw

ZERO = np.float32(0)


@fast_kernel
def _four_rows(matrix: Floats, first: int) -> tuple[Floats, Floats, Floats, Floats]:
    last = len(matrix) - 1
    return (
        matrix[first],
        matrix[min(first + 1, last)],
        matrix[min(first + 2, last)],
        matrix[min(first + 3, last)],
    )


@fast_kernel
def _add_four(target: Floats, matrix: Floats, weights: Floats, first: int) -> None:
    """target += weights[first:first + 4] @ matrix[first:first + 4]"""
    a, b, c, d = _four_rows(matrix, first)
    left = len(matrix) - first
    p = weights[first]
    q = weights[first + 1] if left > 1 else ZERO
    r = weights[first + 2] if left > 2 else ZERO
    s = weights[first + 3] if left > 3 else ZERO
    for j in range(target.size):
        target[j] += p * a[j] + q * b[j] + r * c[j] + s * d[j]


@fast_kernel
def project_rows(matrix: Floats, basis: Floats, out: Floats, start: int) -> None:
    """Write basis @ matrix.T to the columns of `out` from `start` on."""
    for first in range(0, len(matrix), 4):
        a, b, c, d = _four_rows(matrix, first)
        for k in range(len(basis)):
            vector = basis[k]
            p = q = r = s = ZERO
            for j in range(vector.size):
                p += a[j] * vector[j]
                q += b[j] * vector[j]
                r += c[j] * vector[j]
                s += d[j] * vector[j]
            sums = (p, q, r, s)
            for i in range(min(4, len(matrix) - first)):
                out[k, start + first + i] = sums[i]


@fast_kernel
def project_columns(matrix: Floats, basis: Floats, out: Floats, start: int) -> None:
    """Add basis @ matrix to `out`, with the columns of `basis` from `start` on."""
    for first in range(0, len(matrix), 4):
        for k in range(len(basis)):
            _add_four(out[k], matrix, basis[k, start:], first)


@fast_kernel
def add_product(matrix: Floats, left: Floats, right: Floats) -> None:
    """matrix += left @ right"""
    for i in range(len(matrix)):
        for first in range(0, len(right), 4):
            _add_four(matrix[i], right, left[i], first)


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
