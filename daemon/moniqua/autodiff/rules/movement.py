"""Operators that move, copy or select values without changing them.

No rule may use ScatterND with indices that can repeat: ONNX Runtime splits its updates between threads,
which then race to add to the same row. ScatterElements gives each thread its own outputs, so it is safe,
but it is about twenty times slower.
"""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from moniqua.autodiff.builder import Builder, Operand, Unsupported
from moniqua.autodiff.node import Node
from moniqua.autodiff.table import Gradients, lowering, rule

_EXACT_IN_FLOAT32 = 2**24


def positions(b: Builder, size: int | str) -> str:
    """0, 1, ... up to a dimension."""
    if isinstance(size, int):
        return b.constant(np.arange(size))
    return b.op("Range", 0, b.op("Squeeze", size), 1)


def _int64(b: Builder, name: str) -> str:
    return b.op("Cast", name, to=TensorProto.INT64)


def _to_front(axis: int, rank: int) -> list[int]:
    return [axis, *range(axis), *range(axis + 1, rank)]


def _undo(b: Builder, x: str, order: Sequence[int]) -> str:
    return b.transpose(x, *np.argsort(order).tolist())


def _scatter_distinct(b: Builder, grad: str, indices: str, axis: int, dims: Sequence[int | str]) -> str:
    """The gradient of taking a vector of distinct `indices` along `axis` of a tensor shaped as `dims`."""
    order = _to_front(axis, len(dims))
    zeros = b.op("ConstantOfShape", b.vector([dims[index] for index in order]))
    rows = b.reshape(_int64(b, indices), [-1, 1])
    return _undo(b, b.op("ScatterND", zeros, rows, b.transpose(grad, *order)), order)


def _add_at(b: Builder, x: str, indices: str, updates: str, axis: int, rank: int) -> str:
    """Add the slices of `updates` to those of `x` that a vector of `indices` names along `axis`."""
    column = b.reshape(_int64(b, indices), [-1] + [1] * (rank - axis - 1))
    places = b.op("Expand", column, b.op("Shape", updates))
    return b.op("ScatterElements", x, places, updates, axis=axis, reduction="add")


def _add_at_nd(b: Builder, x: str, indices: str, updates: str, dims: Sequence[int | str]) -> str:
    """What ScatterND with reduction="add" computes, for an `x` shaped as `dims`."""
    [depth] = b.sizes(indices, -1)
    outer, flat = b.vector(dims[:depth]), [-1, *dims[depth:]]
    numbers = b.op("Reshape", b.op("Range", 0, b.op("ReduceProd", outer, keepdims=0), 1), outer)
    rows = b.op("GatherND", numbers, indices)
    return b.reshape(_add_at(b, b.reshape(x, flat), rows, b.reshape(updates, flat), 0, len(flat)), dims)


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(b: Builder, node: Node, grad: str) -> Gradients:
    return [b.reshape_like(grad, node.inputs[0])]


@lowering("Squeeze")
def name_squeezed_axes(b: Builder, node: Node) -> list[str] | None:
    """Without axes, Squeeze would also remove a batch of one."""
    if node.input(1):
        return None
    axes = [axis for axis, size in enumerate(b.shape(node.inputs[0])) if size == 1]
    return [b.op("Squeeze", node.inputs[0], axes) if axes else node.inputs[0]]


@rule("Transpose")
def transpose(b: Builder, node: Node, grad: str) -> Gradients:
    return [_undo(b, grad, node.get("perm")) if node.get("perm") else b.op("Transpose", grad)]


@rule("ReverseSequence")
def reverse_sequence(b: Builder, node: Node, grad: str) -> Gradients:
    return [b.op(node.op, grad, node.inputs[1], **node.attributes)]


@rule("Expand", broadcasts=True)
def expand(b: Builder, node: Node, grad: str) -> Gradients:
    return [grad]


@rule("Tile")
def tile(b: Builder, node: Node, grad: str) -> Gradients:
    x, repeats = node.inputs
    pairs = [
        part for axis, dim in enumerate(b.dims(x)) for part in (b.slice(repeats, 0, axis, axis + 1), dim)
    ]
    return [b.sum(b.reshape(grad, pairs), range(0, len(pairs), 2))]


@rule("Concat")
def concat(b: Builder, node: Node, grad: str) -> Gradients:
    axis = node.get("axis")
    return b.ops(len(node.inputs), "Split", grad, b.vector([b.dim(x, axis) for x in node.inputs]), axis=axis)


@rule("Split", every_output=True)
def split(b: Builder, node: Node, grads: Gradients) -> Gradients:
    parts = [grad or b.zeros_like(name) for grad, name in zip(grads, node.outputs, strict=True)]
    return [b.op("Concat", *parts, axis=node.get("axis", 0))]


@lowering("SplitToSequence")
def split_to_sequence(b: Builder, node: Node) -> None:
    """The node is kept. It needs no gradient, because each SequenceAt is rewritten to read its input."""


@lowering("SequenceAt")
def sequence_at(b: Builder, node: Node) -> list[str]:
    source, [index] = b.producers[node.inputs[0]], b.integers(node.inputs[1])
    if source.op != "SplitToSequence":
        raise Unsupported("reads a sequence that SplitToSequence did not make")
    x, axis, sizes = source.inputs[0], source.get("axis", 0), source.input(1)
    if not sizes:
        return [b.op("Gather", x, [index] if source.get("keepdims", 1) else index, axis=axis)]
    if b.rank(sizes):
        return [b.ops(b.sizes(sizes)[0], "Split", x, sizes, axis=axis)[index]]
    if index < 0:
        raise Unsupported("counts equal chunks from the end")
    return [b.op("Slice", x, b.mul(sizes, [index]), b.mul(sizes, [index + 1]), [axis])]


def _pad_axis(b: Builder, grad: str, axis: int, before: int, dims: Sequence[int | str], size: int) -> str:
    """Pad a slice of `size` values with zeros, so that it starts at `before` on an axis of fixed length."""
    pads = [0] * 2 * len(dims)
    pads[axis], pads[axis + len(dims)] = before, int(dims[axis]) - before - size
    return b.op("Pad", grad, pads) if any(pads) else grad


@lowering("Slice")
def skip_whole_slice(b: Builder, node: Node) -> list[str] | None:
    """`x[:, i]` is exported with a Slice for the colon."""
    starts, ends, steps = (b.value(name) if name else np.array(1) for name in map(node.input, (1, 2, 4)))
    if starts is None or ends is None or steps is None:
        return None
    return (
        node.inputs[:1] if ((starts == 0) & (ends >= np.iinfo(np.int32).max) & (steps == 1)).all() else None
    )


@rule("Slice")
def slice_(b: Builder, node: Node, grad: str) -> Gradients:
    x, starts, ends, steps = *node.inputs[:3], node.input(4)
    axes = b.integers(node.input(3)) if node.input(3) else range(b.sizes(starts)[0])
    dims, whole = b.dims(node.output), b.dims(x)
    for index, axis in enumerate(axis % len(dims) for axis in axes):
        dims[axis] = whole[axis]
        start, end = (_int64(b, b.slice(bounds, 0, index, index + 1)) for bounds in (starts, ends))
        step: Operand = _int64(b, b.slice(steps, 0, index, index + 1)) if steps else [1]
        taken = b.op("Slice", positions(b, whole[axis]), start, end, [0], step)
        fixed = b.value(taken) if isinstance(whole[axis], int) else None
        if fixed is not None and len(fixed) and (np.diff(fixed) == 1).all():
            grad = _pad_axis(b, grad, axis, int(fixed[0]), dims, len(fixed))
        else:
            grad = _scatter_distinct(b, grad, taken, axis, dims)
    return [grad]


@rule("Gather")
def gather(b: Builder, node: Node, grad: str) -> Gradients:
    x, indices = node.inputs
    dims = b.dims(x)
    axis = node.get("axis", 0) % len(dims)
    fixed, length = b.value(indices), dims[axis]
    if fixed is not None and fixed.size == 1 and isinstance(length, int):
        grad = b.reshape(grad, [*dims[:axis], 1, *dims[axis + 1 :]])
        return [_pad_axis(b, grad, axis, fixed.item() % length, dims, 1)]
    if b.forms.sparse_tables and x in b.inputs and axis == 0 and int(length) < _EXACT_IN_FLOAT32:
        b.lookups.append((x, b.to_float(indices), grad))  # A step graph's outputs are all float32.
        return []
    grad = b.reshape(grad, [*dims[:axis], -1, *dims[axis + 1 :]])
    if fixed is not None and isinstance(length, int) and np.unique(fixed % length).size == fixed.size:
        return [_scatter_distinct(b, grad, indices, axis, dims)]
    return [_add_at(b, b.zeros_like(x), indices, grad, axis, len(dims))]


@rule("GatherElements", "TopK")
def gather_elements(b: Builder, node: Node, grad: str) -> Gradients:
    indices, axis = (node.outputs[1], -1) if node.op == "TopK" else (node.inputs[1], 0)
    zeros = b.zeros_like(node.inputs[0])
    return [b.op("ScatterElements", zeros, indices, grad, axis=node.get("axis", axis), reduction="add")]


@rule("GatherND")
def gather_nd(b: Builder, node: Node, grad: str) -> Gradients:
    if node.get("batch_dims"):
        raise Unsupported("has batch_dims")
    x, indices = node.inputs
    return [_add_at_nd(b, b.zeros_like(x), indices, grad, b.dims(x))]


@lowering("ScatterND")
def add_without_races(b: Builder, node: Node) -> list[str] | None:
    x, indices, updates = node.inputs
    return [_add_at_nd(b, x, indices, updates, b.dims(x))] if node.get("reduction") == "add" else None


@rule("ScatterND", "ScatterElements")
def scatter(b: Builder, node: Node, grad: str) -> Gradients:
    _, indices, updates = node.inputs
    reduction, axis = node.get("reduction", "none"), node.get("axis")
    if reduction not in ("none", "add"):
        raise Unsupported(f"has reduction={reduction}")
    kept = grad if reduction == "add" else b.op(node.op, grad, indices, b.zeros_like(updates), axis=axis)
    return [kept, None, b.op(node.op.replace("Scatter", "Gather"), grad, indices, axis=axis)]


@rule("Pad")
def pad(b: Builder, node: Node, grad: str) -> Gradients:
    x, mode, pads = node.inputs[0], node.get("mode", "constant"), node.inputs[1]
    if mode == "constant":
        inner = b.op("Pad", grad, b.op("Neg", pads), "", node.input(3))
        fill = b.sub(*(b.op("ReduceSum", part, keepdims=0) for part in (grad, inner)))
        return [inner, None, node.input(2) and b.reshape_like(fill, node.input(2))]
    widths, rank = b.integers(pads), b.rank(x)
    axes = b.integers(node.input(3)) if node.input(3) else range(rank)
    for axis, before, after in zip(axes, widths, widths[len(axes) :], strict=False):
        if before or after:  # Padding the positions shows where each value of the border came from.
            origins = b.op("Pad", b.to_float(positions(b, b.dim(x, axis))), [before, after], mode=mode)
            inner = b.op("Pad", grad, [-before, -after], "", [axis])
            border = [*range(before), *range(-after, 0)]
            copies = b.op("Gather", grad, border, axis=axis)
            grad = _add_at(b, inner, b.op("Gather", origins, border), copies, axis % rank, rank)
    return [grad]


@rule("Trilu")
def triangle(b: Builder, node: Node, grad: str) -> Gradients:
    return [b.op("Trilu", grad, *node.inputs[1:], **node.attributes)]


@lowering("DepthToSpace", "SpaceToDepth")
def shuffle_pixels(b: Builder, node: Node) -> list[str]:
    x, block = node.inputs[0], node.get("blocksize")
    order = [0, 3, 4, 1, 5, 2] if node.get("mode", "DCR") == "DCR" else [0, 1, 4, 2, 5, 3]
    result = b.op(node.op, x, **node.attributes)
    deep, wide = (x, result) if node.op == "DepthToSpace" else (result, x)
    spread = [*b.dims(wide)[:2], b.dim(deep, 2), block, b.dim(deep, 3), block]

    def pullback(grad: str) -> Gradients:
        if node.op == "DepthToSpace":
            return [b.reshape_like(_undo(b, b.reshape(grad, spread), order), x)]
        stacked = [spread[index] for index in np.argsort(order)]
        return [b.reshape_like(b.transpose(b.reshape(grad, stacked), *order), x)]

    return [b.with_gradient(result, [x], pullback)]


@rule("Resize")
def resize(b: Builder, node: Node, grad: str) -> Gradients:
    """Every mode is linear along each axis, so resizing an identity matrix gives that axis's weights."""
    x, scales, sizes = node.inputs[0], node.input(2), node.input(3)
    settings = node.attributes
    if settings.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Unsupported("crops")
    if settings.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unsupported("has a keep_aspect_ratio_policy")
    rank, factors = b.rank(x), None if sizes else b.value(scales)
    for index, axis in enumerate(axis % rank for axis in settings.pop("axes", range(rank))):
        before, after = ([(probe.shape(name) or ())[axis] for probe in b.probes] for name in (x, node.output))
        if before == after and None not in before and (factors is None or factors[index] == 1):
            continue
        size = b.dim(x, axis)
        eye = b.op("EyeLike", b.op("ConstantOfShape", b.vector([size, size])))
        if sizes:
            weights = b.op("Resize", eye, "", "", b.vector([size, b.dim(node.output, axis)]), **settings)
        else:
            scale = b.op("Concat", np.ones(1, np.float32), b.slice(scales, 0, index, index + 1), axis=0)
            weights = b.op("Resize", eye, "", scale, **settings)
        if axis == rank - 1:
            grad = b.op("MatMul", grad, b.transpose(weights, 1, 0))
        else:
            order = [*range(axis), *range(axis + 1, rank - 1), axis, rank - 1]
            grad = _undo(b, b.op("MatMul", weights, b.transpose(grad, *order)), order)
    return [grad]
