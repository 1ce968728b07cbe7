"""What training would do with a model, for `moniqua check`."""

from dataclasses import dataclass

from onnx import ModelProto

from moniqua.autodiff import Builder, differentiate, final_activation, parameters
from moniqua.errors import MoniquaError
from moniqua.training.head import fine_tuning_rate
from moniqua.training.losses import OBJECTIVES
from moniqua.training.runtime import open_session, session_options, unloadable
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


def describe(model: ModelProto, settings: TrainingSettings) -> ModelReport:
    found = parameters(model, settings.freeze)
    stored = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    notes = list(found.notes)
    if (activation := final_activation(model)) in OBJECTIVES[settings.loss].absorbs:
        notes.append(f"The loss is taken before the final {activation}, which stays in the export.")
    if rate := fine_tuning_rate(model, settings):
        notes.append(f"The model looks trained already. A learning rate near {rate:g} suits fine-tuning.")
    return ModelReport(
        {name: array.shape for name, array in found.trained.items()},
        {name: array.shape for name, array in found.statistics.items()},
        {name: stored.get(name, ()) for name in found.frozen},
        found.constants,
        [str(blocker) for blocker in found.blockers],
        _problems(model, settings),
        notes,
    )


def _problems(model: ModelProto, settings: TrainingSettings) -> list[str]:
    """Some forms of an operator only show as a problem once the training graph is built and loaded."""

    def any_loss(b: Builder, output: str) -> tuple[str, str]:
        return b.op("ReduceSum", output, keepdims=0), output

    try:
        graph = differentiate(model, any_loss, settings.freeze, strip=OBJECTIVES[settings.loss].absorbs)
    except MoniquaError as error:
        return [str(error)]
    try:
        open_session(graph.model.SerializeToString(), session_options(1))
    except Exception as error:  # the runtime's errors share no base class
        return [str(unloadable(error))]
    return []
