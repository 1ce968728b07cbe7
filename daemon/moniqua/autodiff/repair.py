"""Undoes what exporters do to a model's weights. The result is still the user's graph.

Repairing twice changes nothing, so a model that was written back keeps its tensors' names.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import count

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, external_data_helper, helper, numpy_helper

from moniqua._util.arrays import Array
from moniqua.autodiff.inference import set_inference_mode
from moniqua.autodiff.lean import Serialized, array_of, embed, fill, place_of
from moniqua.autodiff.node import Node
from moniqua.autodiff.provenance import Provenance, is_invented, module_of
from moniqua.autodiff.roles import Use, is_statistic, uses_in
from moniqua.autodiff.standard import constant_in, flattened, opset_of, relabel
from moniqua.errors import MoniquaError


def require_whole(model: ModelProto) -> None:
    if any(external_data_helper.uses_external_data(tensor) for tensor in model.graph.initializer):
        raise MoniquaError("The model's weights are in another file. Keep its `.onnx.data` file beside it.")
    if not model.graph.output:
        raise MoniquaError("The model has no output. Export it again.")


def repaired(model: ModelProto) -> ModelProto:
    """A copy in inference mode, with one initializer for each parameter and each running statistic."""
    require_whole(model)
    model = flattened(model)
    relabel(model)
    graph = model.graph
    for step in (store_constants, _split_aliases, _split_merged, _restore_biases, _tie, _spell_out_padding):
        step(graph)
    set_inference_mode(graph, opset_of(model))
    return model


def write_back(model: ModelProto, values: Mapping[str, Array]) -> ModelProto:
    """The user's graph, in inference mode, holding `values` under the names that `parameters` gives."""
    model, large = _holding_small(model, values)
    tensors = _floats(model.graph)
    for name, value in large.items():
        fill(tensors[name], value)
    return embed(model)


def written_back(model: ModelProto, values: Mapping[str, Array]) -> Serialized:
    """The bytes of `write_back`, in pieces. Those of a lean model are never all in memory."""
    return Serialized(*_holding_small(model, values))


def _holding_small(model: ModelProto, values: Mapping[str, Array]) -> tuple[ModelProto, dict[str, Array]]:
    """The repaired model with the values of all but its lean tensors, and the values of those."""
    model, large = repaired(model), {}
    tensors, variances = _floats(model.graph), _variances(model.graph)
    for name, value in values.items():
        # Quantized averaging can push a small running variance below zero for a moment.
        stored = np.abs(value) if name in variances else value
        if place_of(tensors[name]):
            large[name] = stored
        else:
            fill(tensors[name], stored)
    return model, large


def with_weights_as_inputs(model: ModelProto, names: Collection[str]) -> tuple[ModelProto, set[str]]:
    """The user's graph, in inference mode, that is fed these weights. Also which of them are variances."""
    model = repaired(model)
    graph, tensors = model.graph, _floats(model.graph)
    declared = {value.name for value in graph.input}
    for name in names:
        if name not in declared:
            graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, tensors[name].dims))
        graph.initializer.remove(tensors[name])
    return model, _variances(graph) & set(names)


def _variances(graph: GraphProto) -> set[str]:
    return {node.input[4] for node in graph.node if node.op_type == "BatchNormalization"}


def _floats(graph: GraphProto) -> dict[str, TensorProto]:
    return {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}


def _nodes(graph: GraphProto) -> list[Node]:
    return [Node(proto) for proto in graph.node]


def _store(graph: GraphProto, name: str, array: Array) -> None:
    graph.initializer.append(numpy_helper.from_array(array, name))


def store_copy(graph: GraphProto, name: str, tensor: TensorProto) -> None:
    graph.initializer.append(tensor)
    graph.initializer[-1].MergeFrom(TensorProto(name=name))


def _is_uniform(array: Array) -> bool:
    return bool((array == array.flat[0]).all()) if array.size else False


def store_constants(graph: GraphProto) -> None:
    """Some converters keep all weights in Constant nodes."""
    if _floats(graph):
        return
    for node in _nodes(graph):
        if (array := constant_in(node)) is not None and array.dtype == np.float32 and array.ndim:
            _store(graph, node.output, array)
            graph.node.remove(node.proto)


def _split_aliases(graph: GraphProto) -> None:
    """The TorchScript exporter stores equal tensors once, and makes the others by Identity nodes."""
    tensors, nodes = _floats(graph), _nodes(graph)
    uses = uses_in(nodes)

    def layers(name: str) -> set[tuple[str, str]]:
        """The second call of module `fc` is named `fc_1`."""
        scoped = [node for node, _ in uses[name] if module_of(node)]
        return {(re.sub(r"_\d+(?=\.|$)", "", module_of(n)), n.label.rpartition("/")[2]) for n in scoped}

    copies = {name: [name] for name in tensors}
    for node in nodes:
        if (
            node.op != "Identity"
            or node.inputs[0] not in tensors
            or not re.search(r"Identity_\d+$", node.label)
        ):
            continue
        source, name = node.inputs[0], node.output
        twins = [copy for copy in copies[source] if is_invented(name) and layers(copy) & layers(name)]
        if twins:  # one layer called twice, whose weights were transposed once for each call
            for user, index in uses[name]:
                user.proto.input[index] = twins[0]
        else:
            store_copy(graph, name, tensors[source])
            copies[source].append(name)
        graph.node.remove(node.proto)


def _split_merged(graph: GraphProto) -> None:
    """Graph optimizers point every reader of equal tensors at one of them, and leave no alias."""
    tensors, nodes, origin = _floats(graph), _nodes(graph), Provenance(graph)
    uses = uses_in(nodes)
    producers = {name: node for node in nodes for name in node.outputs}
    taken = {tensor.name for tensor in graph.initializer} | set(producers)
    for name, tensor in tensors.items():
        if len(uses[name]) < 2:
            continue
        array = array_of(tensor)
        groups: dict[Hashable, list[Use]] = defaultdict(list)
        for node, index in uses[name]:
            groups[_owner(name, array, (node, index), origin, producers)].append((node, index))
        first = name if name in groups else next(iter(groups))
        for owner, group in groups.items():
            if owner == first or any(node.captured for node, _ in group):
                continue
            known = [owner] if isinstance(owner, str) and owner not in taken else []
            copy = known[0] if known else next(c for n in count(1) if (c := f"{name}/{n}") not in taken)
            taken.add(copy)
            store_copy(graph, copy, tensor)
            for node, index in group:
                node.proto.input[index] = copy


def _owner(name: str, array: Array, use: Use, origin: Provenance, producers: Mapping[str, Node]) -> Hashable:
    """A key that is equal for the uses of what was one tensor before the export."""
    node, index = use
    if traced := origin.tensor(node, index):
        return traced
    if origin.is_traced(node):
        if not is_invented(name) or array.size == 1:
            return name
        return (module_of(node), node.op, index, *origin.tensors(node), _is_uniform(array) and node.label)
    if node.proto.name.startswith("/") or not _is_uniform(array) or not array.ndim:
        return name if not is_statistic(node, index) else (index,)
    # An unknown tool stored ones or zeros. Uses next to the same weights are steps of one unrolled loop.
    layer = [node, *(producers[x] for x in node.inputs if x in producers and node.op == "Add")]
    others = _stored_inputs(layer, producers, name) if "Normalization" not in node.op else []
    return (node.op, index, *(others or [node.label]))


def _stored_inputs(nodes: Sequence[Node], producers: Mapping[str, Node], besides: str) -> list[str]:
    return [x for node in nodes for x in node.inputs[1:] if x not in producers and x != besides]


def _restore_biases(graph: GraphProto) -> None:
    """The dynamo exporter's optimizer removes a bias that is still all zeros."""
    tensors, origin = _floats(graph), Provenance(graph)
    for node in _nodes(graph):
        if node.op not in ("Conv", "Gemm") or node.input(2) or node.inputs[1] not in tensors:
            continue
        biases = [
            name for name in origin.tensors(node) if name.endswith("bias") and name in origin.parameters
        ]
        if biases:
            axis = 0 if node.op == "Conv" or node.get("transB") else 1
            if biases[0] not in _floats(graph):
                _store(graph, biases[0], np.zeros(tensors[node.inputs[1]].dims[axis], np.float32))
            node.proto.input[2:] = biases[:1]


def _tie(graph: GraphProto) -> None:
    """Folding a Transpose leaves a tied weight as two tensors, which would drift apart."""
    matrices = {name: tensor for name, tensor in _floats(graph).items() if len(tensor.dims) == 2}
    by_corner: dict[Hashable, list[str]] = defaultdict(list)
    folded = {tuple(sorted(tensor.dims)) for name, tensor in matrices.items() if is_invented(name)}
    for name in sorted(matrices, key=is_invented):
        if tuple(sorted(matrices[name].dims)) not in folded:
            continue
        array = array_of(matrices[name])
        if min(array.shape) < 2 or np.ptp(array) == 0 or np.array_equal(array, array.T):
            continue
        candidates = by_corner[array.shape[::-1], array[0, 0]] if is_invented(name) else []
        twins = [c for c in candidates if np.array_equal(array_of(matrices[c]), array.T)]
        if twins:
            graph.initializer.remove(matrices[name])
            for value in [value for value in graph.input if value.name == name]:
                graph.input.remove(value)
            graph.node.insert(0, helper.make_node("Transpose", twins[:1], [name], perm=[1, 0]))
        else:
            by_corner[array.shape, array[0, 0]].append(name)


def _spell_out_padding(graph: GraphProto) -> None:
    """The TorchScript exporter writes a dilated `padding="same"` in a form that the runtime refuses."""
    for node in _nodes(graph):
        mode, dilations = node.get("auto_pad", ""), node.get("dilations", [1])
        refused = node.op == "Conv" and mode.startswith("SAME") and max(dilations) > 1
        if refused and max(node.get("strides", [1])) == 1 and node.get("kernel_shape"):
            totals = (np.array(node.get("kernel_shape")) - 1) * dilations
            before = totals // 2 if mode == "SAME_UPPER" else totals - totals // 2
            settings = node.attributes | {
                "auto_pad": "NOTSET",
                "pads": [*before.tolist(), *(totals - before).tolist()],
            }
            del node.proto.attribute[:]
            node.proto.attribute.extend(helper.make_attribute(*item) for item in settings.items())
