"""Frees a model from the batch size that its exporter wrote into Reshapes and constants.

The batch axis is followed by building the graph at the recorded size and at another. Where a Reshape
leaves room for doubt about where the axis went, the result is checked by running both models.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from math import prod

import numpy as np
from onnx import ModelProto, helper

from moniqua._util.arrays import Array
from moniqua.autodiff.builder import Builder, Unsupported
from moniqua.autodiff.lean import for_session
from moniqua.autodiff.node import Node, needed
from moniqua.autodiff.shapes import ShapeClash, shape_in
from moniqua.autodiff.standard import add_data_inputs, constant_in, data_inputs, opset_of

_JOINS = ("Add", "Sub", "Mul", "Div", "Where", "Concat")


def recorded_batch(model: ModelProto) -> int | None:
    """The batch size that the model's inputs fix, if they do."""
    sizes = {shape[0] for value in data_inputs(model.graph) if (shape := shape_in(value.type))}
    return sizes.pop() if len(sizes) == 1 else None


def unbake(model: ModelProto, trained: Collection[str], shapes: Mapping[str, Sequence[int]]) -> ModelProto:
    """The same function of each sample, for any number of samples. Raises ShapeClash if that fails."""
    batch = recorded_batch(model)
    if not batch:
        return model
    b = Builder(
        opset_of(model), batch_sizes=(batch, 2 * batch + 1), other_sizes=(32, 64), prefix="moniqua/batch"
    )
    add_data_inputs(b, model, shapes)
    for tensor in model.graph.initializer:
        b.store(tensor)
    output, follower = model.graph.output[0].name, _Follower(b, batch, trained)
    for node in needed([Node(proto) for proto in model.graph.node], [output]):
        follower.add(node)
    if b.has_shape(output) and b.shape(output)[:1] != (None,) and None not in b.shape(output):
        raise ShapeClash("its output does not grow with the batch")
    freed = b.model([output], model.opset_import)
    if follower.doubtful:
        _compare(model, freed, b)
    return freed


class _Follower:
    """Copies nodes into a Builder, and rewrites each constant in which it finds the batch size."""

    def __init__(self, b: Builder, batch: int, trained: Collection[str]) -> None:
        self.b, self.batch, self.trained = b, batch, trained
        self.doubtful = False

    def add(self, node: Node) -> None:
        b = self.b
        if (value := constant_in(node)) is not None:
            b.constant(value, name=node.output)
            return
        try:
            node = node.reading(self._inputs(node))
        except Unsupported:  # a shape is unknown, so the node stays as it is
            self.doubtful |= node.op == "Reshape"
        b.append(node)

    def _inputs(self, node: Node) -> list[str]:
        b, inputs = self.b, node.inputs
        leader = next((x for x in inputs if x and None in b.shape(x)), None)
        if leader is None:
            return [self._one_sample(*inputs), inputs[1]] if node.op == "Expand" else inputs
        shape = b.shape(leader)
        axis = shape.index(None)
        if node.op in ("Reshape", "Expand", "Resize") and leader == inputs[0]:
            target = b.value(inputs[-1]) if len(inputs) == 2 or node.input(3) else None
            if target is None or node.get("axes") or shape.count(None) > 1:
                return inputs
            dims: list[int | str] = target.tolist()
            if node.op == "Reshape":
                return [leader, b.constant(self._reshape_target(leader, axis, target.tolist()))]
            if len(shape) - axis <= len(dims):
                dims[axis - len(shape)] = b.dim(leader, axis)
            return [*inputs[:-1], b.vector(dims)]
        if node.op in ("LSTM", "GRU", "RNN") and axis == 1 - node.get("layout", 0):
            return [*inputs[:5], *(x and self._stretch(x, leader, axis) for x in inputs[5:7]), *inputs[7:]]
        if node.op in _JOINS and (node.op != "Concat" or node.get("axis") % len(shape) != axis):
            return [self._stretch(x, leader, axis, node.op != "Concat") for x in inputs]
        if node.op == "Squeeze" and not node.input(1):
            return [leader, b.constant([index for index, size in enumerate(shape) if size == 1])]
        if node.op == "Slice" and leader == inputs[0]:  # `x[:]` can be recorded as `x[:batch]`
            axes = b.integers(node.input(3)) if node.input(3) else [0]
            self.doubtful |= axis in [index % len(shape) for index in axes]
        return inputs

    def _one_sample(self, x: str, target: str) -> str:
        """Cut a constant down to one sample on the axes where it is expanded to the batch."""
        first, second = (probe.value(target) for probe in self.b.probes)
        if first is not None and second is not None:
            for axis in (np.flatnonzero(first != second) - len(first)).tolist():
                x = self._first_row(x, axis) if -axis <= self.b.rank(x) else x
        return x

    def _first_row(self, x: str, axis: int) -> str:
        if self.b.shape(x)[axis] == 1:
            return x
        if x in self.trained:
            raise ShapeClash(f"the weights `{x}` are stored once for each sample")
        value = self.b.value(x)
        self.doubtful |= value is None or bool((value != value.take([0], axis)).any())
        return self.b.slice(x, axis, 0, 1)

    def _stretch(self, x: str, leader: str, axis: int, broadcasts: bool = False) -> str:
        """Repeat the first sample's part of a constant, such as an LSTM's start, for every sample."""
        b = self.b
        dims, axis = b.dims(x), axis - b.rank(leader)
        if -axis > len(dims) or isinstance(dims[axis], str) or (broadcasts and dims[axis] == 1):
            return x
        dims[axis] = b.dim(leader, axis)
        return b.op("Expand", self._first_row(x, axis), b.vector(dims))

    def _reshape_target(self, x: str, axis: int, target: list[int]) -> list[int]:
        """The target with -1 on the axis that holds the batch."""
        before = [size or 0 for size in self.b.probes[0].shape(x) or ()]
        after = [size or before[index] for index, size in enumerate(target)]
        after = [prod(before) // -prod(after) if size < 0 else size for size in after]
        low, high = prod(before[:axis]), prod(before[: axis + 1])
        fits = [
            index
            for index, size in enumerate(after)
            if size % self.batch == 0
            and max(low, prod(after[:index])) * self.batch <= min(high, prod(after[: index + 1]))
        ]
        if not fits:
            raise ShapeClash(f"the Reshape of `{x}` spreads the batch over several axes")
        exact = [index for index in fits if after[index] == self.batch]
        self.doubtful |= len(fits) > 1 and not (axis == 0 and before[0] == self.batch and 0 in exact)
        # Attention merges the batch with the heads that follow it, but never with the last axis.
        chosen = exact[0] if exact else max(fits, key=lambda index: (index < len(after) - 1, index))
        return [-1 if index == chosen else size for index, size in enumerate(after)]


def _compare(model: ModelProto, freed: ModelProto, b: Builder) -> None:
    """Check that `freed` on two batches joined gives what `model` gives on each of them."""
    from onnx.reference import ReferenceEvaluator  # slow to import

    rng = np.random.default_rng(0)

    def evaluator(lean: ModelProto) -> Callable[[Mapping[str, Array]], Array]:
        data, fed = for_session(lean)
        run = ReferenceEvaluator(data).run
        return lambda inputs: np.atleast_1d(next(iter(run(None, {**inputs, **fed}))))

    def draw(name: str) -> object:
        dtype = helper.tensor_dtype_to_np_dtype(b.element_type(name))
        shape = [size or 1 for size in b.probes[0].shape(name) or ()]
        return (rng.standard_normal(shape) if dtype.kind == "f" else rng.random(shape) < 0.7).astype(dtype)

    halves = [{name: np.asarray(draw(name)) for name in b.inputs} for _ in range(2)]
    joined = {name: np.concatenate([half[name] for half in halves]) for name in b.inputs}
    try:
        with np.errstate(all="ignore"):
            apart = np.concatenate(list(map(evaluator(model), halves)))
            together = evaluator(freed)(joined)
    except (NotImplementedError, RuntimeError, TypeError, ValueError, IndexError) as error:
        raise ShapeClash("its Reshapes could not be checked at another batch size") from error
    if np.shape(together) != apart.shape or not np.allclose(together, apart, 1e-3, 1e-4, equal_nan=True):
        raise ShapeClash("its samples mix at another batch size")
