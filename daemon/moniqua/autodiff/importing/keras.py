"""Gives a Keras model back the weights that tf2onnx optimized away.

That converter drops every addition of zeros, and so each bias that has not trained yet. It also folds a
BatchNorm into a product, and stores equal tensors once.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import NodeProto

from moniqua.autodiff.importing.editor import Editor
from moniqua.autodiff.lean import array_of
from moniqua.autodiff.marks import Mark
from moniqua.autodiff.node import Node
from moniqua.autodiff.roles import Use, uses_in
from moniqua.autodiff.table import upstream

_EPSILON = 1e-3  # Keras's default for BatchNorm
_FRESH_GAIN = (1 + _EPSILON) ** -0.5  # A fresh BatchNorm multiplies by this, and does nothing else.
_RESHAPES = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "BatchToSpace", "DepthToSpace")
_RECURRENT = ("LSTM", "GRU", "RNN", "Loop")


def restore(editor: Editor) -> None:
    if editor.model.producer_name != "tf2onnx":
        return
    for node in editor.nodes():
        if node.op == "Erfc":  # Keras's GELU is exported with this operator, which ONNX does not have.
            erf = editor.op("Erf", *node.inputs)
            editor.replace(node, [erf, editor.op("Sub", editor.store("one", 1), erf.output[0])])
    _split_recurrent_biases(editor)
    restored = [*_batch_norms(editor), *_shifts(editor), *_group_scales(editor), *_biases(editor)]
    editor.mark(Mark.WEIGHTS, restored)
    editor.drop_unused()
    if restored:
        editor.notes.append(
            f"Keras leaves out biases that are all zeros, so {len(restored)} tensor(s) are put back as "
            "`*/bias`, `*/beta` or `*/gamma`. If a layer should have none, name it in `training.freeze`."
        )


def _layer(node: Node) -> str:
    return node.label.rpartition("/")[0] or node.label


def _readers(name: str, uses: Mapping[str, Sequence[Use]]) -> Iterator[Node]:
    """The nodes that compute with a value, whatever changes its shape on the way."""
    for node, _ in uses.get(name, ()):
        if node.op in _RESHAPES:
            yield from _readers(node.output, uses)
        elif node.op != "Shape":
            yield node


def _is_shifted(editor: Editor, node: Node, uses: Mapping[str, Sequence[Use]]) -> bool:
    return any(
        reader.op == "BatchNormalization"
        or (reader.op == "Add" and not editor.tensors.keys().isdisjoint(reader.inputs))
        for reader in _readers(node.output, uses)
    )


def _split_recurrent_biases(editor: Editor) -> None:
    """Fresh biases hold only zeros and ones. Layers that share one, but no kernel, each get a copy."""
    for name, uses in uses_in(editor.nodes()).items():
        value = editor.floats(name)
        if value is None or value.size < 2 or not np.isin(value, (0, 1)).all():
            continue
        layers: dict[frozenset[str], list[Use]] = defaultdict(list)
        for node, index in uses:
            if node.op in _RECURRENT and index < len(node.inputs):
                kernels = frozenset(x for x in node.inputs if x != name and editor.floats(x) is not None)
                layers[kernels].append((node, index))
        for group in list(layers.values())[1:]:
            copy = editor.store(f"{_layer(group[0][0])}/bias", value)
            for node, index in group:
                node.proto.input[index] = copy


def _batch_norms(editor: Editor) -> Iterator[str]:
    """Only a fresh one can be put back, since a trained one's statistics are lost in the product."""
    nodes = editor.nodes()
    uses, folded = uses_in(nodes), [node for node in nodes if "/batchnorm/mul" in node.output]
    shapes = editor.shapes() if folded else {}
    for node in folded:
        factor, shape = editor.floats(node.input(1)), shapes.get(node.output)
        if factor is None or not shape or node.input(2) or _is_shifted(editor, node, uses):
            continue
        if node.op == "Conv":
            axis, channels, plain = 1, len(factor), factor / _FRESH_GAIN
        elif node.op == "Mul" and factor.ndim and np.allclose(factor, _FRESH_GAIN, rtol=1e-6):
            axis, channels, plain = len(shape) - factor.ndim + int(np.argmax(factor.shape)), factor.size, None
        else:
            continue
        layer = node.output.partition("/batchnorm/")[0]
        parts = {"gamma": 1, "beta": 0, "moving_mean": 0, "moving_variance": 1}
        stored = [editor.store(f"{layer}/{part}", np.full(channels, value)) for part, value in parts.items()]
        new = _normalized(editor, node.inputs[0], stored, axis, len(shape))
        if plain is None:
            editor.replace(node, new)
        else:
            node.proto.input[1] = editor.store(f"{node.inputs[1].partition('/convolution')[0]}/kernel", plain)
            editor.follow(node, new)
        yield from stored[:2]


def _normalized(editor: Editor, x: str, stored: Sequence[str], axis: int, rank: int) -> list[NodeProto]:
    """A BatchNorm of the channels on `axis`."""
    order = list(range(rank))
    order[1], order[axis] = axis, 1
    new = [] if axis == 1 else [editor.op("Transpose", x, perm=order)]
    new.append(editor.op("BatchNormalization", new[0].output[0] if new else x, *stored, epsilon=_EPSILON))
    return new if axis == 1 else [*new, editor.op("Transpose", new[-1].output[0], perm=order)]


def _shifts(editor: Editor) -> Iterator[str]:
    """A fresh layer or group normalization shows as a product with ones."""
    nodes = editor.nodes()
    uses, inverses = uses_in(nodes), {node.output for node in nodes if node.op == "Reciprocal"}
    for node in nodes:
        gamma = editor.floats(node.input(1)) if node.op == "Mul" else None
        if gamma is None or not gamma.ndim or (gamma != 1).any():
            continue
        editor.mark(Mark.WEIGHTS, node.inputs[1:])
        # Keras scales the inverse deviation, and then multiplies the values by that.
        products = [n for n, _ in uses[node.output] if n.op == "Mul" and n.inputs[0] not in inverses]
        last = products[0] if node.inputs[0] in inverses and products else node
        if "rms" not in node.label.lower() and not _is_shifted(editor, last, uses):
            beta = editor.store(f"{_layer(node)}/beta", np.zeros_like(gamma))
            editor.follow(last, [editor.op("Add", last.output, beta)])
            yield beta


def _group_scales(editor: Editor) -> Iterator[str]:
    """A fresh group normalization may have lost its product with ones as well."""
    nodes = editor.nodes()
    labelled = {node.label: node for node in nodes}
    inverses = {node.output for node in nodes if node.op == "Reciprocal"}
    for node in nodes:
        layer = _layer(node)
        mean, grouping = labelled.get(f"{layer}/moments/mean"), labelled.get(f"{layer}/Reshape")
        unscaled = node.op == "Mul" and node.inputs[1] in inverses and f"{layer}/gamma" not in editor.tensors
        if not (mean and grouping and unscaled):
            continue
        stored = editor.tensors.get(mean.input(1))
        axes, shape = mean.get("axes", array_of(stored) if stored else ()), editor.shapes().get(node.output)
        if not shape or len(groups := set(range(1, len(shape))) - {at % len(shape) for at in axes}) != 1:
            continue
        first = groups.pop()  # The groups lie along this axis, and their channels along the next.
        sides = [side or 1 if at in (first, first + 1) else 1 for at, side in enumerate(shape)]
        gamma = editor.store(f"{layer}/gamma", np.ones(sides))
        beta = editor.store(f"{layer}/beta", np.zeros(sides))
        scaled = editor.op("Mul", node.output, gamma)
        editor.follow(node, [scaled, editor.op("Add", scaled.output[0], beta)])
        yield from (gamma, beta)


def _biases(editor: Editor) -> Iterator[str]:
    nodes = editor.nodes()
    uses, reaching = uses_in(nodes), upstream(nodes, editor.graph.output[0].name)
    biases: dict[str, str] = {}  # by kernel, since a layer can be called several times
    for node in nodes:
        kernel = editor.tensors.get(node.input(1))
        if node.op not in ("MatMul", "Gemm", "Conv", "ConvTranspose") or not kernel or node.input(2):
            continue
        first_half = node.op == "Conv" and "separable" in node.label and node.label.endswith("depthwise")
        if (
            len(kernel.dims) < 2
            or first_half
            or node.output not in reaching
            or _is_shifted(editor, node, uses)
        ):
            continue
        if kernel.name not in biases:
            by_op = {"Conv": kernel.dims[0], "ConvTranspose": kernel.dims[1] * node.get("group", 1)}
            width = by_op.get(node.op, kernel.dims[0 if node.get("transB") else -1])
            biases[kernel.name] = editor.store(f"{_layer(node)}/bias", np.zeros(width))
            yield biases[kernel.name]
        if node.op == "MatMul":
            editor.follow(node, [editor.op("Add", node.output, biases[kernel.name])])
        else:
            node.proto.input[2:] = [biases[kernel.name]]
