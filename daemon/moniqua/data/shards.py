"""Splits one data set among several nodes, in the same way on every device."""

import math
import re
from dataclasses import dataclass

import numpy as np

from moniqua._util.arrays import Array
from moniqua.errors import MoniquaError

MAX_PARTS = 10_000
_BINS = 10  # Dirichlet splits treat real-valued labels as this many classes


@dataclass(frozen=True)
class Shard:
    index: int
    parts: int
    split: str = "iid"

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.parts <= MAX_PARTS:
            raise MoniquaError(
                f"There is no shard {self.index}/{self.parts}. In I/N, I runs from 0 to N - 1, "
                f"and N from 1 to {MAX_PARTS:,}."
            )
        _alpha(self.split)

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})(?::(.+))?", text.strip().lower())
        if not match:
            raise MoniquaError(f"Cannot read the shard {text!r}. Write it like 0/4 or 0/4:dirichlet:0.3.")
        return cls(int(match[1]), int(match[2]), match[3] or "iid")


def split_indices(labels: Array, parts: int, split: str, seed: int) -> list[Array]:
    """Each part's rows, in file order. Every row is in exactly one part, and no part is empty."""
    alpha = _alpha(split)
    if len(labels) < parts:
        raise MoniquaError(f"{len(labels)} samples are too few for {parts} shards. Use fewer shards.")
    # Unlike Generator's, RandomState's streams are frozen, so every NumPy version gives the same split.
    random = np.random.RandomState(np.random.MT19937(seed))
    if alpha is not None:
        shares = _dirichlet(labels, parts, alpha, random)
    elif split == "sorted":
        shares = np.array_split(np.argsort(labels, kind="stable"), parts)
    else:
        shares = np.array_split(random.permutation(len(labels)), parts)
    return [np.sort(rows) for rows in shares]


def group_rows(labels: Array) -> list[Array]:
    """The rows of each distinct label, in file order."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.unique(labels[order], return_index=True)[1][1:])


def _alpha(split: str) -> float | None:
    if split in ("iid", "sorted"):
        return None
    match = re.fullmatch(r"dirichlet:((\d+\.?\d*|\.\d+)(e[-+]?\d+)?)", split)
    if not match or not 0 < float(match[1]) < math.inf:
        raise MoniquaError(f"There is no split {split!r}. Use iid, sorted or dirichlet:ALPHA, above 0.")
    return float(match[1])


def _dirichlet(labels: Array, parts: int, alpha: float, random: np.random.RandomState) -> list[Array]:
    if labels.dtype.kind == "f" and len(np.unique(labels)) > _BINS:
        labels = np.searchsorted(np.sort(labels), labels) * _BINS // len(labels)
    owner = np.empty(len(labels), np.int64)
    for rows in group_rows(labels):
        # Gamma(a) is Gamma(a + 1) * U^(1/a). In logarithms, a tiny alpha cannot underflow to all zeros.
        logs = np.log(random.standard_gamma(alpha + 1, parts)) - random.standard_exponential(parts) / alpha
        edges = np.cumsum(np.exp(logs - logs.max()))
        places = (np.arange(len(rows)) + 0.5) / len(rows) * edges[-1]
        owner[random.permutation(rows)] = np.searchsorted(edges, places)
    sizes = np.bincount(owner, minlength=parts)
    for empty in np.flatnonzero(sizes == 0):  # a node with no samples could not start
        largest = sizes.argmax()
        given = np.flatnonzero(owner == largest)[: max(1, sizes[largest] // parts)]
        owner[given] = empty
        sizes[largest], sizes[empty] = sizes[largest] - len(given), len(given)
    return group_rows(owner)
