"""Each loss is trained on a model whose output is its one weight, and held to a formula written out here."""

import numpy as np
import pytest

from moniqua._util.arrays import Batch
from moniqua.autodiff import final_activation
from moniqua.errors import MoniquaError
from moniqua.training.axes import class_axis
from moniqua.training.inference import Predictor
from moniqua.training.losses import sample_losses
from moniqua.training.settings import TrainingSettings
from moniqua.training.trainer import Trainer

CE, BCE, SE = "cross-entropy", "binary-cross-entropy", "squared-error"


def surprise(scores, label):
    return np.log(np.exp(scores).sum()) - scores[label]


def binary(z, y, no=1, yes=1):
    return yes * y * np.log1p(np.exp(-z)) + no * (1 - y) * np.log1p(np.exp(z))


# loss, a sample's output shape, two samples' targets, class weights, the loss of two outputs
CASES = {
    "classes": (CE, (3,), [2, 0], None, lambda z: (surprise(z[0], 2) + surprise(z[1], 0)) / 2),
    "a column of classes": (CE, (3,), [[2.0], [-1.0]], None, lambda z: surprise(z[0], 2)),
    "weighted": (CE, (3,), [2, 2], [1, 1, 5], lambda z: 2.5 * (surprise(z[0], 2) + surprise(z[1], 2))),
    "soft": (
        *(CE, (2,), [[0.25, 0.75], [1, 0]], None),
        lambda z: (0.25 * surprise(z[0], 0) + 0.75 * surprise(z[0], 1) + surprise(z[1], 0)) / 2,
    ),
    "tokens": (
        *(CE, (2, 2), [[1, -100], [-1, 0]], None),
        lambda z: (surprise(z[0, 0], 1) + surprise(z[1, 1], 0)) / 2,
    ),
    "pixels": (
        *(CE, (3, 1, 2), [[[2, -1]], [[-1, 1]]], [1, 2, 3]),
        lambda z: (3 * surprise(z[0, :, 0, 0], 2) + 2 * surprise(z[1, :, 0, 1], 1)) / 2,
    ),
    "all ignored": (CE, (3,), [-1, -1], None, lambda z: 0),
    "binary": (BCE, (1,), [1, 0], [2, 7], lambda z: binary(z[:, 0], np.array([1, 0]), 2, 7).mean()),
    "squeezed": (BCE, (), [1, 0], None, lambda z: binary(z, np.array([1, 0])).mean()),
    "labels": (
        *(BCE, (3,), [[1, 0, 0.5], [0, 1, 1]], [2, 3, 4]),
        lambda z: binary(z, np.array([[1, 0, 0.5], [0, 1, 1]]), 1, np.array([2, 3, 4])).mean(),
    ),
    "numbers": (
        SE,
        (2,),
        [[1, np.nan], [3, -4]],
        None,
        lambda z: ((z.flat[[0, 2, 3]] - [1, 3, -4]) ** 2).mean(),
    ),
}


@pytest.fixture
def linear(make_model):
    """On the 2 x 2 identity, the output is the weight."""

    def make(shape, *activation):
        rows = [("MatMul", "x w", "flat"), *[(op, "flat", "last") for op in activation]]
        rows.append(("Reshape", f"{rows[-1][2]} shape", "y"))
        return make_model(rows, {"x": [2]}, shape, {"w": (2, int(np.prod(shape))), "shape": [-1, *shape]})

    return make


def identity_batch(targets):
    return Batch({"x": np.eye(2, dtype=np.float32)}, np.array(targets))


def trainer_of(model, loss, weights=None):
    return Trainer(
        model, TrainingSettings(loss=loss, class_weights=weights or "none"), seed=0, provider="cpu"
    )


@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_its_gradient_match_the_formula(linear, case):
    loss, shape, targets, weights, formula = CASES[case]
    trainer = trainer_of(linear(shape), loss, weights)
    z = trainer.weights.astype(float).reshape(2, *shape)
    assert trainer.gradient(identity_batch(targets)) == pytest.approx(formula(z), rel=1e-5)
    nudges = 1e-6 * np.eye(z.size).reshape(-1, *z.shape)
    slopes = [(formula(z + nudge) - formula(z - nudge)) / 2e-6 for nudge in nudges]
    np.testing.assert_allclose(trainer.gradients, slopes, atol=1e-5)


@pytest.mark.parametrize("case", ["classes", "soft", "tokens", "all ignored", "squeezed"])
def test_scoring_matches_the_formula(random, case):
    loss, shape, targets, _, formula = CASES[case]
    z = random.standard_normal((2, *shape))
    assert sample_losses(loss, z, np.array(targets)).mean() == pytest.approx(formula(z))


@pytest.mark.parametrize(
    ("loss", "activation", "targets"),
    [
        (CE, "Softmax", [2, 0]),
        (CE, "LogSoftmax", [2, 0]),
        (BCE, "Sigmoid", [[1, 0, 1], [0, 0, 1]]),
        (SE, "Sigmoid", [[1, 0, 0.5], [0, 0, 1]]),
    ],
)
def test_a_final_activation_is_applied_once(linear, loss, activation, targets):
    model, batch = linear((3,), activation), identity_batch(targets)
    trainer = trainer_of(model, loss)
    outputs = Predictor(model).run(batch.inputs)
    expected = sample_losses(loss, outputs if loss == SE else trainer.weights.reshape(2, 3), batch.targets)
    assert sample_losses(loss, outputs, batch.targets, final_activation(model)) == pytest.approx(
        expected, 1e-5
    )
    assert trainer.gradient(batch) == pytest.approx(expected.mean(), 1e-5)


@pytest.mark.parametrize(("loss", "targets"), [(CE, [0, 1]), (BCE, [[0, 1], [1, 0]])])
def test_huge_logits_give_a_finite_loss(linear, loss, targets):
    trainer = trainer_of(linear((2,)), loss)
    trainer.weights[:] = [-1e4, 1e4, -1e4, 1e4]
    assert trainer.gradient(identity_batch(targets)) == pytest.approx(1e4 if loss == CE else 5e3)


def test_outputs_that_are_nan_do_not_score_as_perfect():
    assert np.isnan(sample_losses(CE, np.full((2, 3), np.nan), np.array([0, 1]))).all()


def test_the_class_axis_follows_from_the_shapes():
    assert class_axis((5, 9), (9,)) == class_axis((4, 4, 4), (4, 4)) == 0
    assert class_axis((9, 5), (9,)) == class_axis((4, 4), (4,)) == 1
    assert class_axis((9, 5), (7,)) is None


@pytest.mark.parametrize(
    ("loss", "shape", "targets", "weights", "message"),
    [
        (CE, (3,), [0, 3], None, "label 3 is not one of the model's 3 classes"),
        (CE, (3,), [0, 1.5], None, "label 1.5"),
        (CE, (1,), [0, 0], None, "binary-cross-entropy"),
        (CE, (3,), [[0, 1], [1, 0]], None, r"shape \(2,\)"),
        (CE, (3,), [0, 1], [1, 2], "has 2 numbers"),
        (BCE, (1,), [0, 2], None, "from 0 to 1"),
        (SE, (3,), [0, 1], None, "one target for each output"),
        (SE, (1,), [0, 1], [1, 2], "no classes"),
    ],
)
def test_targets_that_do_not_fit_are_named(linear, loss, shape, targets, weights, message):
    with pytest.raises(MoniquaError, match=message):
        trainer_of(linear(shape), loss, weights).gradient(identity_batch(targets))
