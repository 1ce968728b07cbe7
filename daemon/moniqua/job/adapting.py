"""What `init` does to the model and its training settings, in the order that `create_job` calls it."""

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from moniqua._util.arrays import Array
from moniqua.data import Dataset
from moniqua.errors import MoniquaError
from moniqua.job.checking import check_model
from moniqua.job.job import Job
from moniqua.job.settings import Settings
from moniqua.training.head import fine_tuning_rate

Adapted = tuple[ModelProto, Settings, list[str]]  # The list holds notes for the user.


def adopt_model(net: ModelProto, settings: Settings) -> Adapted:
    """Take in a user's model, before any data is read."""
    return net, settings, []


def suit_data(net: ModelProto, settings: Settings, sets: Sequence[Dataset], built_in: bool) -> Adapted:
    """Suit a model to the sample. `settings` must name the loss already."""
    notes = []
    if built_in and settings.training.loss == "squared-error":
        _scale_outputs(net, np.concatenate([piece for one in sets for piece in one.targets()]))
        if "optimizer" not in settings.training.model_fields_set:
            settings = settings.updated("training", optimizer="adamw")
            notes.append("The optimizer is adamw, whose steps do not depend on the labels' unit.")
    return net, settings, notes


def ready_to_train(job: Job) -> tuple[Job, list[str]]:
    """The job with a learning rate that suits its model. A model that cannot train is refused."""
    notes = []
    if rate := fine_tuning_rate(job.model, job.settings.training):
        job = Job(job.settings.updated("training", learning_rate=rate), job.model)
        notes.append(f"The model looks trained already, so the learning rate is {rate:g}, for fine-tuning.")
    report = check_model(job.model, job.settings.training)
    if report.problems:
        raise MoniquaError(" ".join(report.problems))
    return job, [*notes, *report.notes]


def _scale_outputs(net: ModelProto, targets: Array) -> None:
    """Append a fixed scaling, so that the layers learn standardized targets and the output has their unit."""
    std, mean = targets.std(0, np.float64), targets.mean(0, np.float64)
    last = net.graph.node[-1]
    output, last.output[0] = last.output[0], "standard_scores"
    for name, value in (("label_std", np.where(std > 0, std, 1)), ("label_mean", mean)):
        tensor = numpy_helper.from_array(value.astype(np.float32))
        net.graph.node.append(helper.make_node("Constant", [], [name], value=tensor))
    net.graph.node.append(helper.make_node("Mul", ["standard_scores", "label_std"], ["centred_scores"]))
    net.graph.node.append(helper.make_node("Add", ["centred_scores", "label_mean"], [output]))
