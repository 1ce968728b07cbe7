"""A barely fitted estimator trains on a fleet with sorted data to within 2 points of a whole fit."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import r2_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import moniqua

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


@pytest.mark.parametrize("wrap", [OneVsRestClassifier, lambda estimator: estimator], ids=["ovr", "plain"])
def test_an_estimator_of_named_columns_answers_from_a_table_as_it_did(wrap, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["a", "b (cm)", "c"])
    frame["count"], names = np.arange(200) % 7, np.array(["cat", "dog", "emu"])[frame.to_numpy().argmax(1)]
    scaler = ColumnTransformer([("scaled", StandardScaler(), list(frame))])
    estimator = make_pipeline(scaler, wrap(LogisticRegression())).fit(frame, names)
    frame.assign(label=names).iloc[:, ::-1].to_csv(table := tmp_path / "t.csv", index=False)
    moniqua.init(tmp_path / "job", to_onnx(estimator, frame[:1]), table)
    answers = moniqua.predict(tmp_path / "job" / "model.onnx", table)["prediction"]
    assert answers.tolist() == estimator.predict(frame).tolist()


def test_a_fleet_keeps_up_with_a_regressor(fashion, fleet):
    """It tells the brightness of a photo's lower half from the upper half."""
    (x, y), (test, answers) = ((x[:, :7].reshape(len(x), -1), x[:, 7:].sum((1, 2))) for x, _ in fashion)
    start, whole = (MLPRegressor(hidden_layer_sizes=(64,), max_iter=n, random_state=0) for n in (1, 200))
    model = to_onnx(start.fit(x[:200], y[:200]), x[:1])
    ours = r2_score(answers, answer(fleet(model, x, y, STEPS), "variable", test))
    theirs = whole.fit(x, y).score(test, answers)
    print(f"regressor: R squared {ours:.1%} against {theirs:.1%}")
    assert ours > theirs - 0.02
