"""Makes the ONNX file that a user takes away."""

import json
from collections.abc import Iterator

from onnx import ModelProto, StringStringEntryProto

from moniqua._util.arrays import Floats, Layout
from moniqua.gossip.scoring.sums import loss_quantile
from moniqua.job.job import Job
from moniqua.training.weights import export_pieces
from moniqua.v1.record_pb2 import Judged

_USUAL = 0.99  # This share of the fleet's held-out samples have a loss below the threshold.


def export_model(job: Job, layout: Layout, weights: Floats, judged: Judged | None) -> Iterator[bytes]:
    """The file, in pieces. `judged` is what the fleet knows of these weights."""
    model, facts = ModelProto(), {}
    model.CopyFrom(job.model)
    if judged and judged.lacks:
        facts["moniqua.lacks"] = json.dumps([*judged.lacks])
    if judged and (threshold := loss_quantile(judged.sums, _USUAL)):
        facts["moniqua.threshold"] = f"{threshold:.4g}"
    model.metadata_props.extend(StringStringEntryProto(key=key, value=value) for key, value in facts.items())
    return iter(export_pieces(model, layout, weights))
