"""The shapes of a graph's values, found by trying sizes.

Symbolic inference loses track as soon as a graph computes a shape, as every exported transformer
does. A `Probe` instead gives each open input dimension a size and works out concrete shapes, running
the few operators that compute shapes. A dimension on which two probes differ is dynamic.
"""

from collections.abc import Mapping
from math import prod

import numpy as np
from onnx import TypeProto, checker, defs, helper, numpy_helper, shape_inference

from moniqua._util.arrays import Array
from moniqua.autodiff.node import Node

Shape = tuple[int | None, ...]  # None is a dimension that is only known at run time

_LONGEST_ARGUMENT = 64  # a shape depends on short vectors only: axes, sizes, pads
_NOT_FOLDED = ("Random", "Bernoulli", "Multinomial", "Dropout", "If", "Loop", "Scan")


class ShapeClash(Exception):
    """An operator cannot take its inputs at the sizes tried."""


def shape_in(kind: TypeProto) -> Shape | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    return tuple(dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in dims)


def type_of(array: Array) -> TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


class Probe:
    """Types and constant values at one choice of input sizes, worked out when asked for."""

    def __init__(self, opset: int, producers: Mapping[str, Node], declared: Mapping[str, TypeProto]) -> None:
        self.types: dict[str, TypeProto] = {}
        self.values: dict[str, Array | None] = {}
        self.foldable: set[str] = set()  # names that depend on constants and shapes alone
        self._opset = opset
        self._producers = producers
        self._declared = declared

    def set_constant(self, name: str, array: Array) -> None:
        self.types[name], self.values[name] = type_of(array), array
        self.foldable.add(name)

    def notice(self, node: Node) -> None:
        constant = self.foldable.issuperset(node.reads) and not node.op.startswith(_NOT_FOLDED)
        if constant or node.op in ("Shape", "Size"):
            self.foldable.update(node.outputs)

    def type(self, name: str) -> TypeProto:
        pending = [name]  # a stack, as graphs run deeper than Python's recursion limit
        while pending:
            if pending[-1] in self.types:
                pending.pop()
                continue
            node = self._producers[pending[-1]]
            missing = [source for source in node.reads if source not in self.types]
            pending += missing
            if not missing:
                self._infer(node)
        return self.types[name]

    def shape(self, name: str) -> Shape | None:
        return shape_in(self.type(name))

    def value(self, name: str) -> Array | None:
        if name in self.foldable and name not in self.values:
            node = self._producers[name]
            self.values.update(dict.fromkeys(node.outputs))
            self.values.update(zip(node.outputs, self._fold(node) or [], strict=False))
        return self.values.get(name)

    def _infer(self, node: Node) -> None:
        found: dict[str, TypeProto] = {}
        types = {name: self.types[name] for name in node.reads}
        if defs.has(node.op, self._opset) and all(kind.WhichOneof("value") for kind in types.values()):
            arguments = {
                name: numpy_helper.from_array(value)
                for name in node.reads
                if self._is_short(name) and (value := self.value(name)) is not None
            }
            schema, opsets = defs.get_schema(node.op, self._opset), [helper.make_opsetid("", self._opset)]
            try:
                found = shape_inference.infer_node_outputs(schema, node.proto, types, arguments, None, opsets)
            except shape_inference.InferenceError as error:
                raise ShapeClash(f"{node.op} `{node.label}`: {error}") from None
            except checker.ValidationError:
                pass  # the runtime judges whether a node is valid; here its shape just stays unknown
        for name in node.outputs:
            kind = found.get(name, TypeProto())
            self.types[name] = kind if shape_in(kind) is not None else self._declared.get(name, kind)
        if node.op == "Reshape":  # ONNX's inference does not count the elements
            sizes = {self._size(node.inputs[0]), self._size(node.output)}
            if None not in sizes and len(sizes) > 1:
                raise ShapeClash(f"Reshape `{node.label}` has a fixed size")

    def _size(self, name: str) -> int | None:
        shape = self.shape(name)
        return None if shape is None or None in shape else prod(dim or 0 for dim in shape)

    def _is_short(self, name: str) -> bool:
        size = self._size(name) if name in self.foldable else None
        return size is not None and size <= _LONGEST_ARGUMENT

    def _fold(self, node: Node) -> list[Array] | None:
        if node.op in ("Shape", "Size"):
            shape = self.shape(node.inputs[0])
            part = None if shape is None else shape[node.get("start") : node.get("end")]
            if part is None or None in part:
                return None
            dims = np.array(part, np.int64)
            return [dims if node.op == "Shape" else np.array(dims.prod())]
        feeds = {name: self.value(name) for name in node.reads}
        if not defs.has(node.op, self._opset) or any(value is None for value in feeds.values()):
            return None
        from onnx.reference import ReferenceEvaluator  # slow to import, and most graphs never get here

        try:
            results = ReferenceEvaluator(node.proto, opsets={"": self._opset}).run(None, feeds)
        except (NotImplementedError, RuntimeError, TypeError):
            return None
        except (ValueError, IndexError) as error:
            raise ShapeClash(f"{node.op} `{node.label}`: {error}") from None
        arrays = [result for result in results if isinstance(result, np.ndarray | np.generic)]
        return [np.asarray(array) for array in arrays] if len(arrays) == len(results) else None
