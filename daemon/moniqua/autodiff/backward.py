"""The backward pass. It applies each node's rule, adds up a value's gradients and undoes broadcasting."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce

from moniqua.autodiff.builder import Builder, Unsupported
from moniqua.autodiff.node import Node
from moniqua.autodiff.table import RULES, Gradients, downstream, sources
from moniqua.errors import MoniquaError


@contextmanager
def blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except Unsupported as reason:
        raise MoniquaError(
            f"Cannot train through {node.op} `{node.label}`: it {reason}. "
            "Freeze the weights that come before it with `training.freeze`, or export the model without it."
        ) from None


def backpropagate(b: Builder, seeds: Mapping[str, str], wanted: Sequence[str]) -> list[str]:
    """Given the gradients of some values, add the nodes for the gradients of `wanted`."""
    forward, kept = list(b.nodes), set(wanted)
    b.vary(downstream(forward, kept))
    parts: defaultdict[str, list[str]] = defaultdict(list, {name: [grad] for name, grad in seeds.items()})

    def total(name: str) -> str | None:
        return b.same_shape(reduce(b.add, parts[name]), name) if parts.get(name) else None

    for node in reversed(forward):
        outputs, inputs, pullback = b.pullbacks.get(node.output, (node.outputs, node.inputs, None))
        grads = [total(name) for name in outputs]
        for name in set(outputs) - kept:
            parts.pop(name, None)
        if any(grads) and not b.varying.isdisjoint(inputs if pullback else sources(node)):
            with blaming(node):
                found = pullback(*grads) if pullback else _apply_rule(b, node, grads)
            for name, grad in zip(inputs, found, strict=False):
                if grad and name in b.varying:
                    parts[name].append(grad)
    return [total(name) or b.zeros_like(name) for name in wanted]


def _apply_rule(b: Builder, node: Node, grads: Gradients) -> Gradients:
    rule = RULES.get(node.op)
    if rule is None:
        raise Unsupported("has no gradient rule")
    if any(grads[1:]) and not rule.every_output:
        raise Unsupported("has a gradient for its first output only")
    found = rule.apply(b, node, grads if rule.every_output else grads[0])
    if not rule.broadcasts:
        return found
    return [
        unbroadcast(b, grad, node.output, name) if grad and name in b.varying else None
        for name, grad in zip(node.inputs, found, strict=False)
    ]


def unbroadcast(b: Builder, grad: str, wide: str, narrow: str) -> str:
    """Sum `grad`, which is shaped as `wide`, to the shape of `narrow`."""
    if not (b.has_shape(wide) and b.has_shape(narrow)):  # A frozen custom operator hides the shapes.
        dims = b.op("Shape", narrow)
        added_axes = b.sub(b.op("Shape", b.op("Shape", wide)), b.op("Shape", dims))
        aligned = b.op("Concat", b.op("Expand", 1, added_axes), dims, axis=0)
        axes = b.reshape(b.op("NonZero", b.op("Equal", aligned, 1)), [-1])
        return b.op("Reshape", b.op("ReduceSum", grad, axes, noop_with_empty_axes=1), dims)
    full, shape = b.shape(wide), b.shape(narrow)
    added = len(full) - len(shape)
    stretched = [axis for axis, size in enumerate(shape, added) if size == 1 and full[axis] != 1]
    if not added and not stretched:
        return grad
    return b.reshape_like(b.sum(grad, [*range(added), *stretched], keepdims=True), narrow)
