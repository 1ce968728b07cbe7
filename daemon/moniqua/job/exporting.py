"""Makes the ONNX file that a user takes away."""

import json

from onnx import StringStringEntryProto

from moniqua._util.arrays import Floats, Layout
from moniqua.gossip.scoring.sums import loss_quantile
from moniqua.job.job import Job
from moniqua.training.weights import with_weights
from moniqua.v1.record_pb2 import Judged

_USUAL = 0.99  # This share of the fleet's held-out samples have a loss below the threshold.


def export_model(job: Job, layout: Layout, weights: Floats, judged: Judged | None) -> bytes:
    """`judged` is what the fleet knows of these weights."""
    model, facts = with_weights(job.model, layout, weights), {}
    if judged and judged.lacks:
        facts["moniqua.lacks"] = json.dumps([*judged.lacks])
    if judged and (threshold := loss_quantile(judged.sums, _USUAL)):
        facts["moniqua.threshold"] = f"{threshold:.4g}"
    model.metadata_props.extend(StringStringEntryProto(key=key, value=value) for key, value in facts.items())
    return model.SerializeToString()
