"""What `init` does to the model and its training settings, in the order that `create_job` calls it."""

from collections.abc import Sequence

from onnx import ModelProto

from moniqua.autodiff import imported
from moniqua.data import Dataset, Spec
from moniqua.data.names import listing
from moniqua.errors import MoniquaError
from moniqua.job.checking import check_model, mark_without_data
from moniqua.job.evaluation import mark_output, stored_settings
from moniqua.job.job import Job
from moniqua.job.settings import Settings
from moniqua.job.units import suit_units
from moniqua.training.head import fine_tuning_rate
from moniqua.training.report import require_one_batch

Adapted = tuple[ModelProto, Settings, list[str]]  # The list holds notes for the user.


def adopt_model(net: ModelProto, settings: Settings, new_head: bool) -> Adapted:
    """Take in a user's model, before any data is read."""
    if settings.data.label_std == stored_settings(net).data.label_std:  # They were those of an earlier job.
        settings = settings.updated("data", label_std=[])
    net, classes, notes = imported(net)
    if classes and not new_head:
        if settings.data.classes and settings.data.classes != classes:
            notes.append(f"The model's own label output still calls the classes {listing(classes)}.")
        settings = settings.updated("data", classes=settings.data.classes or classes)
    return net, settings, notes


def suit_data(net: ModelProto, settings: Settings, sets: Sequence[Dataset], built_in: bool) -> Adapted:
    """Suit a model to the sample, in place. `settings` must name the loss already."""
    require_one_batch(net)
    mark_output(net, sets[0], Spec.of(net, settings.training.loss, settings.data))
    if settings.training.loss != "squared-error":
        return net, settings, []
    settings, notes = suit_units(net, settings, sets, built_in)
    if built_in and "optimizer" not in settings.training.model_fields_set:
        settings = settings.updated("training", optimizer="adamw")
        notes.append("The optimizer is adamw, whose steps do not depend on the labels' unit.")
    return net, settings, notes


def ready_to_train(job: Job) -> tuple[Job, list[str]]:
    """The job with a learning rate that suits its model. A model that cannot train is refused."""
    notes = []
    if not job.settings.data.samples:
        mark_without_data(job.model, job.spec)
    if rate := fine_tuning_rate(job.model, job.settings.training):
        job = Job(job.settings.updated("training", learning_rate=rate), job.model)
        notes.append(f"The model looks trained already, so the learning rate is {rate:g}, for fine-tuning.")
    report = check_model(job.model, job.settings.training)
    if report.problems:
        raise MoniquaError(" ".join(report.problems))
    return job, [*notes, *report.notes]
