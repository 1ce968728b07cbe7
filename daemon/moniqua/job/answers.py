"""What a model's outputs mean: classes, yes-or-no labels, amounts or anomaly scores."""

import math
from collections.abc import Mapping
from dataclasses import replace
from enum import Enum, auto

import numpy as np
from onnx import ModelProto

from moniqua._util.arrays import Array
from moniqua.autodiff import final_activation
from moniqua.data import Spec
from moniqua.data.spec import THRESHOLD_KEY, read_metadata
from moniqua.data.targets import reproduced
from moniqua.errors import MoniquaError
from moniqua.job.settings import Settings
from moniqua.training.axes import likely_axes, squeezed
from moniqua.training.losses import label_scales, to_logits


class Kind(Enum):
    CLASS = auto()  # one class a sample, or one at each position
    YES_OR_NO = auto()  # one output that chooses between two classes
    CHANCES = auto()  # one probability for each output
    AMOUNTS = auto()
    ANOMALY = auto()


class Answers:
    """`predict` and a standalone export both follow this."""

    def __init__(self, model: ModelProto, threshold: float | None = None) -> None:
        if not (stored := read_metadata(model)):
            raise MoniquaError(
                "The model does not say how its inputs are prepared. Give one that `moniqua export` wrote, "
                "or make a job from it with `moniqua init` and give that job's model.onnx."
            )
        settings = Settings.from_values(stored, "The model's metadata")
        self.spec = spec = replace(Spec.of(model, settings.training.loss, settings.data), predicting=True)
        self.activation = final_activation(model)
        if spec.loss == "binary-cross-entropy" and self.activation == "Softmax":
            self.activation = "Sigmoid"  # That loss takes each probability for the chance of a yes.
        self.kind = _kind(spec)
        self.threshold = _stored_threshold(model) if threshold is None else threshold
        if threshold is not None and not (self.kind is Kind.ANOMALY and 0 <= threshold < math.inf):
            raise MoniquaError(
                "A threshold is a score from 0 up, for a job that was made with --reconstruct."
            )
        self.warnings: list[str] = []
        if self.kind is Kind.ANOMALY and self.threshold is None:
            self.warnings.append(
                "The model has no threshold, because the fleet scored no held-out data for it. So it gives a "
                "score, but no `anomaly`. Export it when the job is done, with data.holdout above 0, or "
                "give `predict` a --threshold."
            )

    def class_axis(self, output: tuple[int | None, ...]) -> int:
        """Among the axes of one sample's output."""
        axes = [axis for axis in (*likely_axes(output), *range(len(output))) if output[axis] != 1]
        return next((axis for axis in axes if output[axis] == len(self.spec.data.classes)), axes[0])

    def spreads(self) -> Array:
        """What the error of each output is divided by, as in the job's loss."""
        stated, sides = self.spec.data.label_std, [side or 1 for side in self.spec.output or ()]
        scales = label_scales(stated, sides).astype(np.float32)
        return np.broadcast_to(scales, sides).ravel() if scales.ndim else scales

    def of(self, outputs: Array, inputs: Mapping[str, Array]) -> dict[str, Array]:
        flat, data = outputs.reshape(len(outputs), -1), self.spec.data
        if self.kind is Kind.ANOMALY:
            errors = (flat - reproduced(inputs, self.spec).reshape(flat.shape)) / self.spreads()
            scores = np.square(errors, dtype=np.float64).mean(axis=1).astype(np.float32)
            # A score that overflowed to NaN is an anomaly too.
            return {"score": scores} | (
                {} if self.threshold is None else {"anomaly": ~(scores <= self.threshold)}
            )
        if self.kind is Kind.AMOUNTS:
            return _named("prediction", flat, data.label)
        if self.kind is Kind.CLASS:
            return self._classes(outputs)
        chances = 0.5 + 0.5 * np.tanh(
            to_logits(flat, self.activation if self.activation == "Sigmoid" else None) / 2
        )
        names = np.array(data.classes, object)
        if self.kind is Kind.YES_OR_NO:
            yes = chances[:, 0]
            return {"prediction": names[(yes > 0.5).astype(int)], "confidence": np.maximum(yes, 1 - yes)}
        if len(names) != flat.shape[1]:
            return _named("prediction", chances, [])
        chosen = np.array([";".join(names[row]) for row in chances > 0.5], object)
        return {"prediction": chosen} | _named("chance", chances, data.classes)

    def _classes(self, outputs: Array) -> dict[str, Array]:
        outputs = np.moveaxis(outputs, 1 + self.class_axis(outputs.shape[1:]), -1)
        best, names = outputs.argmax(axis=-1).reshape(len(outputs), -1), self.spec.data.classes
        chosen = np.array(names, object)[best] if names else best
        if best.shape[1] > 1:
            return {"prediction": np.array([" ".join(map(str, row)) for row in chosen.tolist()], object)}
        logits = np.ascontiguousarray(to_logits(outputs.reshape(len(outputs), -1), self.activation).T)
        return {"prediction": chosen[:, 0], "confidence": 1 / np.exp(logits - logits.max(axis=0)).sum(axis=0)}


def _kind(spec: Spec) -> Kind:
    if spec.loss == "squared-error":
        return Kind.ANOMALY if spec.data.reconstruct else Kind.AMOUNTS
    if spec.loss == "cross-entropy":
        return Kind.CLASS
    return Kind.YES_OR_NO if len(spec.data.classes) == 2 and not squeezed(spec.output or ()) else Kind.CHANCES


def _named(stem: str, values: Array, names: list[str]) -> dict[str, Array]:
    if values.shape[1] == 1:
        return {stem: values[:, 0]}
    ends = names if len(names) == values.shape[1] else range(values.shape[1])
    return {f"{stem}_{end}": values[:, at] for at, end in enumerate(ends)}


def _stored_threshold(model: ModelProto) -> float | None:
    text = next((entry.value for entry in model.metadata_props if entry.key == THRESHOLD_KEY), None)
    try:
        return None if text is None else float(text)
    except ValueError:
        raise MoniquaError(f"The model's {THRESHOLD_KEY} is no number. Export the model again.") from None
