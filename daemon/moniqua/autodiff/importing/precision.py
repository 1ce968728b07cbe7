"""Narrows a float64 model, which is what scikit-learn makes of NumPy's default arrays."""

import numpy as np
from onnx import TensorProto, numpy_helper

from moniqua.autodiff.importing.editor import Editor
from moniqua.autodiff.node import every_graph
from moniqua.autodiff.standard import data_inputs


def narrow(editor: Editor) -> None:
    if not any(v.type.tensor_type.elem_type == TensorProto.DOUBLE for v in data_inputs(editor.graph)):
        return
    if any(tensor.data_type == TensorProto.FLOAT and tensor.dims[1:] for tensor in editor.tensors.values()):
        return  # It casts its input, and has weights that train as they are.
    for graph in every_graph(editor.graph):
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
            if tensor.data_type == TensorProto.DOUBLE:
                values = numpy_helper.to_array(tensor).astype(np.float32)
                tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
        for attribute in attributes:
            if attribute.name in ("to", "dtype") and attribute.i == TensorProto.DOUBLE:
                attribute.i = TensorProto.FLOAT
        for value in (*graph.input, *graph.value_info, *graph.output):
            in_map = value.type.sequence_type.elem_type.map_type.value_type
            for kind in (value.type.tensor_type, in_map.tensor_type):
                if kind.elem_type == TensorProto.DOUBLE:
                    kind.elem_type = TensorProto.FLOAT
    editor.notes.append("The model is in float64. It trains in float32, and its export takes float32 inputs.")
