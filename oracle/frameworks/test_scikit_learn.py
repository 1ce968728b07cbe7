"""A barely fitted estimator trains on a fleet with sorted data to within 2 points of a whole fit."""

import numpy as np
import onnxruntime
import pytest
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import r2_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

STEPS = 6000
ESTIMATORS = {
    "mlp": lambda rounds: MLPClassifier((64,), max_iter=rounds, random_state=0),
    "logistic": lambda rounds: make_pipeline(StandardScaler(), LogisticRegression(max_iter=rounds)),
}


def answer(export, name, x):
    session = onnxruntime.InferenceSession(export)
    return session.run([name], {"X": x})[0]


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("form", ["zipmap", "no zipmap, float64", "two names"])
def test_a_fleet_keeps_up_with_a_classifier(kind, form, fashion, fleet):
    (x, y), (test, answers) = ((x.reshape(len(x), -1), y) for x, y in fashion)
    if form == "two names":
        y, answers = (np.where(np.isin(labels, (0, 2, 3, 5, 8)), "yes", "no") for labels in (y, answers))
    plain = form.startswith("no")
    given = x[:200].astype(np.float64 if plain else np.float32)
    start = ESTIMATORS[kind](1).fit(given, y[:200])
    model = to_onnx(start, given[:1], options={"zipmap": not plain})
    ours = np.mean(answer(fleet(model, x, y, STEPS), model.graph.output[0].name, test) == answers)
    theirs = ESTIMATORS[kind](200).fit(x, y).score(test, answers)
    print(f"{kind}, {form}: {ours:.1%} against {theirs:.1%}")
    assert ours > theirs - 0.02


def test_a_fleet_keeps_up_with_a_regressor(fashion, fleet):
    """It tells the brightness of a photo's lower half from the upper half."""
    (x, y), (test, answers) = ((x[:, :7].reshape(len(x), -1), x[:, 7:].sum((1, 2))) for x, _ in fashion)
    start, whole = (MLPRegressor(hidden_layer_sizes=(64,), max_iter=n, random_state=0) for n in (1, 200))
    model = to_onnx(start.fit(x[:200], y[:200]), x[:1])
    ours = r2_score(answers, answer(fleet(model, x, y, STEPS), "variable", test))
    theirs = whole.fit(x, y).score(test, answers)
    print(f"regressor: R squared {ours:.1%} against {theirs:.1%}")
    assert ours > theirs - 0.02
