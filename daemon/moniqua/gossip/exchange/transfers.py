"""What an exchange trades, round by round, and what it does with each gap.

A plan is a generator that both sides run: it yields a Round and is sent the gap, server minus opener.
Lane i of LANES takes every LANES-th window, so that one lane's reply crosses the other's request.
"""

from collections.abc import Generator
from dataclasses import dataclass, field
from math import prod

import numpy as np

from moniqua._util.arrays import Array, Floats, Layout, Tensor
from moniqua.codec import projection
from moniqua.codec.cut import Piece, cut
from moniqua.codec.generator import derive
from moniqua.codec.rounds import Round
from moniqua.codec.scheme import Scheme
from moniqua.codec.sketch import SKETCH_SIZE, norm, sketch
from moniqua.errors import PeerError
from moniqua.gossip.weights import Model
from moniqua.v1.peer_pb2 import Terms

Plan = Generator[Round, Floats, None]
Bases = dict[str, Floats]

LANES = 2
FLOAT32_BITS = 32
MIN_WINDOW, MAX_WINDOW = 1 << 12, 1 << 17  # values; the larger is 512 KiB as float32
MIN_PASS_WINDOW = 1 << 15  # each further group of tensors costs a pass two more round trips


@dataclass
class Trade:
    """One side's part in one exchange."""

    model: Model
    terms: Terms
    seed: int
    share: float  # of the gap that this side adds to `target`: +1/2 opening, -1/2 serving, any in a copy
    target: Floats
    bases: Bases = field(default_factory=dict)  # what the last pass with this neighbour left
    scheme: Scheme = field(default_factory=Scheme)
    sink: Array | None = None  # takes a sweep's moves in place of `target`
    momentum: Floats | None = None  # a pass compares weights + lead * momentum: where they soon will be
    lead: float = 0
    values: int = 0  # exchanged so far
    moves: int = 0
    mismatches: int = 0  # blocks that were farther apart than a fixed theta
    removed: float = 0.0  # squared gap
    direction: Floats = field(default_factory=lambda: np.zeros(SKETCH_SIZE, np.float32))  # of whole tensors

    def plan(self, lane: int) -> Plan:
        return _quick_pass(self, lane) if self.terms.kind == Terms.PASS else _sweep(self, lane)

    def round(self, values: Floats, pieces: tuple[Piece, ...]) -> Round:
        terms = self.terms
        self.values += values.size
        if terms.bits == FLOAT32_BITS:
            pieces = (Piece(values.size, False),)
        scheme = Scheme() if terms.measured else self.scheme
        return Round(
            values, cut(pieces), min(terms.bits, 8), terms.negligible, terms.kind == Terms.COPY, scheme
        )


def _sweep(trade: Trade, lane: int) -> Plan:
    model, sink = trade.model, trade.target if trade.sink is None else trade.sink
    for start, end, pieces in model.windows(trade.terms.window)[lane::LANES]:
        gap = yield trade.round(trade.target[start:end], pieces)
        if trade.terms.kind != Terms.COPY:
            trade.removed += model.check(gap, statistics=max(end - max(start, model.trained), 0))
        elif not np.isfinite(norm(gap)):
            raise PeerError("sent weights that are not finite")
        gap *= np.float32(trade.share)
        with model.lock:
            sink[start:end] += gap
        trade.moves += 1


def _sides(tensor: Tensor) -> tuple[int, int]:
    rows = next((side for side in tensor.shape if side > 1), 1)
    return rows, tensor.size // rows


def _rank(tensor: Tensor, rank: int) -> int:
    """The rank at which a pass projects this tensor, or 0 where sending it whole costs little more."""
    rows, columns = _sides(tensor)
    rank = min(rank, MAX_WINDOW * 8 // max(rows, columns))
    return rank if tensor.trained and tensor.size > 2 * rank * (rows + columns) else 0


def values_a_rank(layout: Layout) -> int:
    """What each further rank adds to a pass."""
    return sum(sum(_sides(tensor)) for tensor in layout if _rank(tensor, 1))


def _groups(model: Model, terms: Terms) -> list[list[Tensor]]:
    groups: list[list[Tensor]] = []
    room = 0
    for tensor in model.layout:
        rank = _rank(tensor, terms.rank)
        size = rank * max(_sides(tensor)) or tensor.size
        if not rank and size > MAX_WINDOW:
            continue  # too long to project and too large to go whole: left to sweeps
        if size > room:
            groups.append([])
            room = max(terms.window, MIN_PASS_WINDOW)
        groups[-1].append(tensor)
        room -= size
    return groups


def _quick_pass(trade: Trade, lane: int) -> Plan:
    for group in _groups(trade.model, trade.terms)[lane::LANES]:
        yield from _pass_over(trade, group)


def _carve(buffer: Floats, shapes: list[tuple[int, ...]]) -> list[Floats]:
    arrays, start = [], 0
    for shape in shapes:
        size = prod(shape)
        arrays.append(buffer[start : start + size].reshape(shape))
        start += size
    return arrays


def _pass_over(trade: Trade, group: list[Tensor]) -> Plan:
    """One step of power iteration on each matrix's gap. The first round finds where the gap is largest,
    and the second measures it there, along with the tensors that go whole."""
    ranks = {tensor.name: _rank(tensor, trade.terms.rank) for tensor in group}
    wide = [tensor for tensor in group if ranks[tensor.name]]
    whole = [tensor for tensor in group if not ranks[tensor.name]]
    matrices = [tensor.view(trade.target).reshape(_sides(tensor)) for tensor in wide]
    small = [tensor.view(trade.target).reshape(-1) for tensor in whole]

    def basis(tensor: Tensor, vectors: Floats, side: int) -> Floats:
        return projection.orthonormalize(
            vectors, ranks[tensor.name], derive(trade.seed, 2 * tensor.offset + side)
        )

    lefts = []
    if wide:
        shapes: list[tuple[int, ...]] = [(ranks[tensor.name], _sides(tensor)[0]) for tensor in wide]
        pieces = tuple(Piece(rank * rows, True) for rank, rows in shapes)
        values = np.empty(sum(piece.size for piece in pieces), np.float32)
        for tensor, matrix, out in zip(wide, matrices, _carve(values, shapes), strict=True):
            known = trade.bases.get(tensor.name, np.empty((0, matrix.shape[1]), np.float32))
            projection.project_rows(matrix, basis(tensor, known, 0), out)
        gap = yield trade.round(values, pieces)
        trade.model.check(gap, statistics=0)
        lefts = [basis(tensor, part, 1) for tensor, part in zip(wide, _carve(gap, shapes), strict=True)]

    shapes = [(ranks[tensor.name], _sides(tensor)[1]) for tensor in wide]
    pieces = (*(Piece(r * n, True) for r, n in shapes), *(Piece(t.size, t.trained) for t in whole))
    shapes += [(tensor.size,) for tensor in whole]

    def measure(buffer: Floats) -> Floats:
        values = np.zeros(sum(piece.size for piece in pieces), np.float32)
        outs = _carve(values, shapes)
        for tensor, left, out in zip(wide, lefts, outs, strict=False):
            projection.project_columns(tensor.view(buffer).reshape(_sides(tensor)), left, out)
        for tensor, out in zip(whole, outs[len(wide) :], strict=True):
            if tensor.offset < buffer.size:  # statistics have no momentum
                out[:] = tensor.view(buffer).reshape(-1)
        return values

    values = measure(trade.target)
    if trade.momentum is not None:
        values += np.float32(trade.lead) * measure(trade.momentum)
    gap = yield trade.round(values, pieces)

    statistics = sum(tensor.size for tensor in whole if not tensor.trained)
    trade.removed += trade.model.check(gap, statistics)
    trade.direction += sketch(gap[gap.size - sum(tensor.size for tensor in whole) : gap.size - statistics])
    parts, share = _carve(gap, shapes), np.float32(trade.share)
    with trade.model.lock:
        for matrix, left, part in zip(matrices, lefts, parts, strict=False):
            projection.add_product(matrix, np.ascontiguousarray(left.T) * share, part)
        for source, part in zip(small, parts[len(wide) :], strict=True):
            source += share * part
    trade.bases.update((tensor.name, part.copy()) for tensor, part in zip(wide, parts, strict=False))
    trade.moves += 1
