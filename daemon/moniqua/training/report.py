"""What training would do with a model, for `moniqua check`."""

from dataclasses import dataclass

from onnx import ModelProto

from moniqua.autodiff import PORTABLE, Builder, SizeError, differentiate, final_activation, parameters
from moniqua.autodiff.marks import Mark, marked
from moniqua.autodiff.shapes import shape_in
from moniqua.autodiff.standard import data_inputs
from moniqua.errors import MoniquaError
from moniqua.training.head import fine_tuning_rate
from moniqua.training.inference import Predictor
from moniqua.training.losses import OBJECTIVES
from moniqua.training.settings import TrainingSettings

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class ModelReport:
    trained: Shapes
    statistics: Shapes  # BatchNorm's running means and variances, which follow the data
    frozen: Shapes
    constants: list[str]
    blockers: list[str]  # the operators in the way, each with its node's name
    problems: list[str]  # why the model cannot train, each with its fix; empty if it can
    notes: list[str]

    @property
    def trainable(self) -> bool:
        return not self.problems


def describe(
    model: ModelProto, settings: TrainingSettings, sample_shapes: Shapes | None = None
) -> ModelReport:
    """Without the shapes of a sample's inputs, a few sizes are tried for those that the model leaves open."""
    found = parameters(model, settings.freeze, settings.train)
    stored = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    notes = list(found.notes)
    if marked(model.graph, Mark.ACTIVATION) and settings.loss != "squared-error":
        notes.append("The output holds probabilities already, and the loss takes them as they are.")
    elif (activation := final_activation(model)) in OBJECTIVES[settings.loss].absorbs:
        notes.append(f"The loss is taken before the final {activation}, which stays in the export.")
    problems = []
    try:
        require_one_batch(model)
        _load_step(model, settings, sample_shapes)
    except MoniquaError as error:
        if isinstance(error, SizeError) and not sample_shapes and has_open_sizes(model):
            notes.append("The model runs at only some of the sizes that it leaves open. The data must fit.")
        else:
            problems.append(str(error))
    if rate := fine_tuning_rate(model, settings):
        notes.append(f"The model looks trained already. A learning rate near {rate:g} suits fine-tuning.")
    return ModelReport(
        {name: array.shape for name, array in found.trained.items()},
        {name: array.shape for name, array in found.statistics.items()},
        {name: stored.get(name, ()) for name in found.frozen},
        found.constants,
        [str(blocker) for blocker in found.blockers],
        problems,
        notes,
    )


def has_open_sizes(model: ModelProto) -> bool:
    return any(None in (shape_in(value.type) or ())[1:] for value in data_inputs(model.graph))


def require_one_batch(model: ModelProto) -> None:
    """Every input must have the same first axis, which counts the samples."""
    shapes = {v.name: shape for v in data_inputs(model.graph) if (shape := shape_in(v.type)) is not None}
    first = next(iter(shapes.values()), ())
    for name, shape in shapes.items():
        if not shape or (shape[0] and shape[:1] != first[:1]):
            raise MoniquaError(
                f"The first axis of the input `{name}` is not the batch, as that of every input must be. "
                "Export the model with an open batch size there, or with that value inside it, such as a "
                "state of zeros."
            )


def _load_step(model: ModelProto, settings: TrainingSettings, sample_shapes: Shapes | None) -> None:
    """Some forms of an operator only show as a problem once the training graph is built and loaded."""

    def any_loss(b: Builder, output: str) -> tuple[str, str]:
        return b.op("ReduceSum", output, keepdims=0), output

    strip = OBJECTIVES[settings.loss].absorbs
    Predictor(
        differentiate(model, any_loss, settings.freeze, PORTABLE, strip, sample_shapes, settings.train).model,
        1,
    )
