"""What `init` found out about a model, kept in its graph's metadata.

A job's identity covers these marks. A graph without them trains as it did in release 0.1.0, so a stored job
keeps its layout of weights.
"""

import json
from collections.abc import Iterable
from enum import StrEnum

from onnx import GraphProto

from moniqua.errors import MoniquaError


class Mark(StrEnum):
    WEIGHTS = "moniqua.weights"  # tensors that train, though their use in the main graph does not show it
    FIXED = "moniqua.fixed"  # tensors that look like weights, but only prepare the input
    ACTIVATION = "moniqua.activation"  # the operator that the graph's last nodes amount to


def marked(graph: GraphProto, mark: Mark) -> list[str]:
    text = next((entry.value for entry in graph.metadata_props if entry.key == mark), "[]")
    try:
        return [str(name) for name in json.loads(text)]
    except (ValueError, TypeError, RecursionError):
        raise MoniquaError(f"The model's metadata {mark} is damaged. Export the model again.") from None


def set_mark(graph: GraphProto, mark: Mark, names: Iterable[str]) -> None:
    for entry in [entry for entry in graph.metadata_props if entry.key == mark]:
        graph.metadata_props.remove(entry)
    if distinct := sorted(set(names)):
        graph.metadata_props.add(key=mark, value=json.dumps(distinct))
