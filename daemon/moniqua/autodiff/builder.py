"""Builds an ONNX graph node by node, and knows the shape of what it has built."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import (
    GraphProto,
    ModelProto,
    OperatorSetIdProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from moniqua._util.arrays import Array
from moniqua.autodiff.lean import array_of, place_of
from moniqua.autodiff.node import Node, needed
from moniqua.autodiff.shapes import Probe, Shape

OPSET = 18  # The oldest opset that the rules can use: from it on, axes are inputs and scatters can add.
END = np.iinfo(np.int64).max  # "to the end" in a Slice

# A value's name, or a constant: a float becomes float32, an int or a list of ints int64.
Operand = str | float | Sequence[int] | Array
Pullback = Callable[..., Sequence[str | None]]  # from the gradients of outputs to those of inputs


@dataclass(frozen=True)
class Forms:
    """What the runtime offers beyond standard operators. The default runs on any provider."""

    nchwc_block: int = 0  # channels in a block of the CPU provider's `com.microsoft.nchwc` kernels; 0: none
    batch_size: int = 0  # the usual batch size, if known; other sizes still work
    sparse_tables: bool = False  # whether the caller adds up the rows of embedding gradients itself


PORTABLE = Forms()


class Unsupported(Exception):
    """This form of an operator has no gradient. The message is a phrase that follows "it", as "it crops"."""


class Builder:
    """A graph under construction, which the forward pass and the gradient rules add nodes to.

    Values are referred to by name. Equal operations are built once, and unused ones are dropped. Shapes come
    from two probes with different input sizes: a dimension is fixed if both agree on it.
    """

    def __init__(
        self,
        opset: int = OPSET,
        forms: Forms = PORTABLE,
        declared: Mapping[str, TypeProto] | None = None,
        batch_sizes: tuple[int, int] = (3, 5),
        other_sizes: tuple[int, int] = (96, 256),
        prefix: str = "moniqua",
    ) -> None:
        self.opset = opset
        self.forms = forms
        self.nodes: list[Node] = []
        self.producers: dict[str, Node] = {}
        self.inputs: dict[str, ValueInfoProto] = {}
        self.constants: dict[str, Array] = {}
        self.lean: dict[str, TensorProto] = {}  # the constants that stay in their file
        self.pullbacks: dict[str, tuple[Sequence[str], Sequence[str], Pullback]] = {}
        self.lookups: list[tuple[str, str, str]] = []  # see `StepGraph.lookups`
        self.varying: set[str] = set()  # values that a gradient is wanted for
        self.probes = [Probe(opset, self.producers, declared or {}) for _ in batch_sizes]
        self._sizes = list(zip(batch_sizes, other_sizes, strict=True))
        self._built: dict[object, list[str]] = {}
        self._stored: dict[object, str] = {}
        self._prefix, self._numbers = prefix, count()

    def vary(self, names: set[str]) -> None:
        """Say which values a gradient is wanted for."""
        self.varying = names

    @contextmanager
    def inside_subgraph(self) -> Iterator[None]:
        """For a backward pass of its own. The caller cannot read a subgraph's values, so tables are dense."""
        outer = self.varying, self.forms
        self.forms = replace(self.forms, sparse_tables=False)
        yield
        self.varying, self.forms = outer

    def fresh(self, hint: str) -> str:
        return f"{self._prefix}/{hint}_{next(self._numbers)}"

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str | None] | None) -> str:
        """Add a graph input. An open first dimension is the batch; a shape of None is left unchecked."""
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs[name] = helper.make_tensor_value_info(name, element, shape)
        for probe, (batch, other) in zip(self.probes, self._sizes, strict=True):
            dims = [d if isinstance(d, int) else other if i else batch for i, d in enumerate(shape or ())]
            probe.types[name] = helper.make_tensor_type_proto(element, None if shape is None else dims)
        return name

    def constant(self, value: Any, dtype: DTypeLike | None = None, name: str = "") -> str:
        if dtype is None and not isinstance(value, np.ndarray | np.generic):
            dtype = np.float32 if np.size(value) and np.asarray(value).dtype.kind == "f" else np.int64
        array = np.asarray(value, dtype)
        if not name:
            key = (array.dtype, array.shape, array.tobytes())
            name = self._stored.setdefault(key, self.fresh("constant"))
        if name not in self.constants:
            self.constants[name] = array
            for probe in self.probes:
                probe.set_constant(name, array)
        return name

    def store(self, tensor: TensorProto) -> None:
        """Add one of a model's initializers as a constant."""
        self.constant(array_of(tensor), name=tensor.name)
        if place_of(tensor):
            self.lean[tensor.name] = tensor

    def append(self, node: Node) -> None:
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(node.outputs, node))
        for probe in self.probes:
            probe.notice(node)

    def ops(self, outputs: int, op: str, /, *operands: Operand, **attributes: Any) -> list[str]:
        """Add an operator, named with its domain if it has one. Attributes that are None are left out."""
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        key = (outputs, op, *inputs, repr(attributes))
        if key not in self._built:
            domain, _, op_type = op.rpartition(".")
            names = self._built[key] = [self.fresh(op_type) for _ in range(outputs)]
            self.append(Node(helper.make_node(op_type, inputs, names, names[0], None, domain, **attributes)))
        return self._built[key]

    def op(self, op: str, /, *operands: Operand, **attributes: Any) -> str:
        return self.ops(1, op, *operands, **attributes)[0]

    def with_gradients(self, results: Sequence[str], inputs: Sequence[str], pullback: Pullback) -> list[str]:
        """Differentiate `results` by `pullback`, and not by the rules of the nodes that computed them."""
        names = [self.same_shape(self.fresh("fused"), result) for result in results]
        self.pullbacks[names[-1]] = (names, inputs, pullback)
        for name, result in zip(names, results, strict=True):
            self.append(Node(helper.make_node("Identity", [result], [name])))
        return names

    def with_gradient(self, result: str, inputs: Sequence[str], pullback: Pullback) -> str:
        return self.with_gradients([result], inputs, pullback)[0]

    def subgraph(self, build: Callable[..., Sequence[str]], ranks: Sequence[int] = ()) -> GraphProto:
        """The body of a Scan or If, from a function of its float inputs. It may read outer values."""
        inputs = [
            helper.make_tensor_value_info(self.fresh("step"), TensorProto.FLOAT, [None] * rank)
            for rank in ranks
        ]
        return self._subgraph(build, inputs, lambda _: TensorProto.FLOAT)

    def typed_subgraph(
        self, build: Callable[..., Sequence[str]], like: Sequence[str] = (), rows_of: Sequence[str] = ()
    ) -> GraphProto:
        """A body whose inputs are typed as the values in `like`, and then as rows of those in `rows_of`."""
        inputs = []
        for at, outer in enumerate([*like, *rows_of]):
            name, element, start = self.fresh("step"), self.element_type(outer), int(at >= len(like))
            inputs.append(helper.make_tensor_value_info(name, element, [None] * (self.rank(outer) - start)))
            for probe in self.probes:
                probe.types[name] = helper.make_tensor_type_proto(element, (probe.shape(outer) or ())[start:])
        return self._subgraph(build, inputs, lambda name: self.element_type(name) or TensorProto.FLOAT)

    def _subgraph(
        self, build: Callable[..., Sequence[str]], inputs: list[ValueInfoProto], element: Callable[[str], int]
    ) -> GraphProto:
        outer = self.nodes, self._built
        self.nodes, self._built = [], {}  # A node shared with the outer graph would run in either branch.
        outputs = self.distinct(build(*(value.name for value in inputs)))
        nodes = [node.proto for node in needed(self.nodes, outputs)]
        self.nodes, self._built = outer
        results = [helper.make_tensor_value_info(name, element(name), None) for name in outputs]
        return helper.make_graph(nodes, self.fresh("body"), inputs, results)

    def distinct(self, names: Iterable[str]) -> list[str]:
        """Rename values so that they can be a graph's outputs, which must be distinct outputs of nodes."""
        free = {name for node in self.nodes for name in node.outputs}
        outputs = []
        for name in names:
            outputs.append(name if name in free else self.fresh("output"))
            if name not in free:
                self.append(Node(helper.make_node("Identity", [name], outputs[-1:])))
            free.discard(name)
        return outputs

    def model(self, outputs: Sequence[str], imports: Iterable[OperatorSetIdProto] = ()) -> ModelProto:
        """The graph that computes the float values `outputs`. `imports` gives other domains' versions."""
        nodes = needed(self.nodes, outputs)
        read = {name for node in nodes for name in node.reads}
        graph = helper.make_graph(
            [node.proto for node in nodes],
            "step",
            list(self.inputs.values()),
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
            [
                self.lean.get(name) or numpy_helper.from_array(array, name)
                for name, array in self.constants.items()
                if name in read
            ],
        )
        versions = {node.proto.domain: 1 for node in self.producers.values()}
        versions |= {entry.domain: entry.version for entry in imports} | {"": self.opset}
        opsets = [helper.make_opsetid(*item) for item in versions.items() if item[0] != "ai.onnx"]
        oldest = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
        return helper.make_model(graph, opset_imports=opsets, ir_version=oldest)

    # What is known about a value.

    def has_shape(self, name: str) -> bool:
        return self.probes[0].shape(name) is not None

    def shape(self, name: str) -> Shape:
        first, second = (probe.shape(name) for probe in self.probes)
        if first is None or second is None or len(first) != len(second):
            raise Unsupported(f"needs the shape of `{name}`, which the file does not record")
        return tuple(a if a == b else None for a, b in zip(first, second, strict=True))

    def rank(self, name: str) -> int:
        return len(self.shape(name))

    def sizes(self, name: str, start: int = 0) -> list[int]:
        """The dimensions from `start` on, which must be fixed."""
        shape = self.shape(name)[start:]
        if None in shape:
            raise Unsupported(f"needs `{name}` to have a fixed size")
        return [dim or 0 for dim in shape]

    def element_type(self, name: str) -> int:
        return self.probes[0].type(name).tensor_type.elem_type

    def value(self, name: str) -> Array | None:
        """The value, if it is the same for every batch."""
        first, second = (probe.value(name) for probe in self.probes)
        return first if first is not None and second is not None and np.array_equal(first, second) else None

    def integers(self, name: str) -> list[int]:
        value = self.value(name)
        if value is None:
            raise Unsupported(f"needs `{name}` to be a constant")
        return [int(item) for item in value.ravel()]

    def same_shape(self, name: str, like: str) -> str:
        """Record that `name` is shaped as `like`, which saves working it out."""
        for probe in self.probes:
            if name not in probe.types:
                probe.types[name] = probe.type(like)
        return name

    def declare(self, name: str, dims: Sequence[int | tuple[str, int] | None]) -> str:
        """Record a float value's shape, as sizes or (value, axis) pairs, where ONNX cannot work it out."""
        for probe in self.probes:
            sizes = [(probe.shape(dim[0]) or ())[dim[1]] if isinstance(dim, tuple) else dim for dim in dims]
            probe.types[name] = helper.make_tensor_type_proto(TensorProto.FLOAT, sizes)
        return name

    # Short forms.

    def add(self, left: Operand, right: Operand) -> str:
        return self.op("Add", left, right)

    def sub(self, left: Operand, right: Operand) -> str:
        return self.op("Sub", left, right)

    def mul(self, left: Operand, right: Operand) -> str:
        return self.op("Mul", left, right)

    def div(self, left: Operand, right: Operand) -> str:
        return self.op("Div", left, right)

    def to_float(self, name: str) -> str:
        return self.op("Cast", name, to=TensorProto.FLOAT)

    def sum(self, name: str, axes: Iterable[int], keepdims: bool = False) -> str:
        axes = list(axes)
        return self.op("ReduceSum", name, axes, keepdims=int(keepdims)) if axes else name

    def transpose(self, name: str, *order: int) -> str:
        return name if list(order) == sorted(order) else self.op("Transpose", name, perm=list(order))

    def slice(self, name: str, axis: int, start: int, end: int = END) -> str:
        return self.op("Slice", name, [start], [end], [axis])

    def concat(self, parts: Sequence[str], axis: int) -> str:
        return self.op("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]

    def dim(self, name: str, axis: int) -> int | str:
        """One dimension: a number if it is fixed, and otherwise the name of a vector that holds it."""
        shape = self.shape(name)
        size, axis = shape[axis], axis % len(shape)
        return self.op("Shape", name, start=axis, end=axis + 1) if size is None else size

    def dims(self, name: str) -> list[int | str]:
        return [self.dim(name, axis) for axis in range(self.rank(name))]

    def vector(self, dims: Sequence[int | str]) -> str:
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(dims)
        parts = [dim if isinstance(dim, str) else [dim] for dim in dims]
        return self.op("Concat", *parts, axis=0)

    def reshape(self, name: str, dims: Sequence[int | str]) -> str:
        if sum(isinstance(dim, str) for dim in dims) == 1 and -1 not in dims:
            dims = [-1 if isinstance(dim, str) else dim for dim in dims]
        return self.op("Reshape", name, self.vector(dims))

    def reshape_like(self, name: str, like: str) -> str:
        if not self.has_shape(like):
            return self.op("Reshape", name, self.op("Shape", like))
        return self.reshape(name, self.dims(like))

    def zeros_like(self, name: str) -> str:
        return self.op("ConstantOfShape", self.op("Shape", name))

    def count(self, name: str, axes: Iterable[int]) -> str:
        """The number of values along `axes`, as a float scalar."""
        if not self.has_shape(name):
            return self.to_float(
                self.op("ReduceProd", self.op("Gather", self.op("Shape", name), list(axes)), keepdims=0)
            )
        dims = [self.dim(name, axis) for axis in axes]
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(float(prod(map(int, dims))))
        return self.to_float(self.op("ReduceProd", self.vector(dims), keepdims=0))
