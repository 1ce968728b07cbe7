"""`predict` and the standalone export, on a job's starting model, whose answers vary enough to compare."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from click.testing import CliRunner
from onnx import TensorProto, helper
from PIL import Image

import moniqua
from data.builders import linear, model_of
from moniqua.job.standalone import standalone
from moniqua_cli.main import main

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "time": pd.date_range("2024-01-01", periods=120, freq="s"),
        "x": np.where(np.arange(120) % 11 == 3, -200, RANDOM.normal(20, 3, 120).round(2)),
        "load": np.where(np.arange(120) % 7 == 2, np.nan, RANDOM.normal(900, 200, 120).round(1)),
        "site": RANDOM.choice(["north", "NORTH", "Köln, West", ""], 120),
        "on": RANDOM.choice(["yes", "No"], 120),
        "state": np.repeat(["ok", 'worn, "badly"', "new"], 40),
        "level": RANDOM.normal(size=120).cumsum().round(3),
        "hot": RANDOM.integers(2, size=120),
        "loud": RANDOM.integers(2, size=120),
    }
)
INPUTS = ["x", "load", "site", "on"]
STANDARD = {"settings": {"data.normalize": "standard"}}
JOBS = {
    "classes": ("mlp:8", {"label": "state"}),
    "own model": (linear(RANDOM.normal(size=(5, 3)), final="Softmax"), {"label": "state", **STANDARD}),
    "fixed batch": (linear(RANDOM.normal(size=(5, 3)), batch=120), {"label": "state", **STANDARD}),
    "yes or no": (linear(RANDOM.normal(size=(5, 1)), final="Sigmoid"), {"label": "hot", **STANDARD}),
    "amount": ("mlp:8", {"label": "level"}),
    "windows": ("cnn", {"label": "state", "window": 8}),
    "columns first": (
        linear(RANDOM.normal(size=(40, 3)), [5, 8]),
        {"label": "state", "window": 8, **STANDARD},
    ),
    "forecast": ("mlp:8", {"label": "level", "window": 8, "ahead": 2}),
    "anomalies": ("autoencoder", {"reconstruct": True}),
    "square windows": ("autoencoder", {"reconstruct": True, "window": 5}),
    "anomalous windows": ("mlp:16", {"reconstruct": True, "window": 8}),
}


def made(tmp_path, model, **options):
    FRAME.to_csv(tmp_path / "t.csv", index=False)
    unused = set(FRAME) - {"time", *INPUTS, *options.get("label", "").split(",")}
    moniqua.init(tmp_path / "job", model, tmp_path / "t.csv", ignore=unused, **options)
    return onnx.load(tmp_path / "job" / "model.onnx")


def with_threshold(model, threshold):
    model.metadata_props.add(key="moniqua.threshold", value=str(threshold))


def run_alone(model, feed):
    alone = standalone(model)[0]
    onnx.checker.check_model(alone, full_check=True)
    session = onnxruntime.InferenceSession(alone.SerializeToString())
    outputs = session.run(None, {wanted.name: feed(wanted) for wanted in session.get_inputs()})
    return dict(zip((output.name for output in session.get_outputs()), outputs, strict=True))


def raw_columns(rows):
    return lambda wanted: FRAME[wanted.name].to_numpy(object if "string" in wanted.type else np.float32)[rows]


def assert_same(alone, predicted):
    if "probabilities" in alone:
        chances = alone["probabilities"]
        confidence = chances.max(axis=1) if chances.ndim > 1 else np.maximum(chances, 1 - chances)
        assert np.allclose(confidence, predicted["confidence"], atol=2e-3) and np.ptp(confidence) > 0.01
    shared = alone.keys() & predicted.keys()
    assert shared
    for name in shared:
        if alone[name].dtype.kind == "f":
            assert np.allclose(alone[name], predicted[name], rtol=1e-4, atol=1e-4)
        else:
            assert alone[name].tolist() == predicted[name].tolist()


@pytest.mark.parametrize("kind", JOBS)
def test_a_standalone_export_answers_as_predict_does(tmp_path, kind):
    source, options = JOBS[kind]
    model = made(tmp_path, source, **options)
    FRAME.drop(columns=["state", "hot"]).to_csv(tmp_path / "new.csv", index=False)
    with_threshold(model, 1.0)
    predicted, window = moniqua.predict(model, tmp_path / "new.csv"), options.get("window", 0)
    assert predicted["row"].tolist() == list(range(1 + max(window, 1), 122))
    rows = predicted["row"] - 2
    assert_same(
        run_alone(model, raw_columns(rows[:, None] + np.arange(1 - window, 1) if window else rows)), predicted
    )


@pytest.mark.parametrize(
    "kind", ["classes", "yes or no", "amount", "windows", "anomalies", "anomalous windows", "square windows"]
)
def test_predictions_come_to_the_score_that_eval_gives(tmp_path, kind):
    source, options = JOBS[kind]
    model = made(tmp_path, source, **options)
    predicted, score = moniqua.predict(model, tmp_path / "t.csv"), moniqua.evaluate(model, tmp_path / "t.csv")
    assert len(predicted["row"]) == score.samples
    if "score" in predicted:
        assert predicted["score"].mean() == pytest.approx(score.loss, rel=1e-4)
        return
    truth = FRAME[options["label"]].to_numpy()[predicted["row"] - 2]
    if score.accuracy is None:
        assert np.mean((predicted["prediction"] - truth) ** 2) == pytest.approx(score.loss, rel=1e-4)
    else:
        assert np.mean(predicted["prediction"] == truth.astype(str)) == pytest.approx(score.accuracy)


def test_a_standalone_export_keeps_the_weights_that_a_branch_reads(tmp_path):
    def branch(weight):
        result = helper.make_tensor_value_info(f"by_{weight}", TensorProto.FLOAT, ["n", 3])
        node = helper.make_node("MatMul", ["x", weight], [result.name])
        return helper.make_graph([node], weight, [], [result])

    nodes = [
        helper.make_node("ReduceMax", ["x"], ["most"], keepdims=0),
        helper.make_node("Cast", ["most"], ["any"], to=TensorProto.BOOL),
        helper.make_node("If", ["any"], ["out"], then_branch=branch("v"), else_branch=branch("w")),
    ]
    weights = dict(zip("vw", np.random.default_rng(0).normal(size=(2, 5, 3)), strict=True))
    source = model_of(nodes, {"x": (TensorProto.FLOAT, ["n", 5])}, ["n", 3], weights)
    model = made(tmp_path, source, label="state", **STANDARD)
    assert_same(run_alone(model, raw_columns(slice(None))), moniqua.predict(model, tmp_path / "t.csv"))


@pytest.mark.parametrize("window", [None, 4])
def test_a_model_with_an_input_for_each_column_gets_them_by_name(tmp_path, window):
    def source(*names):
        nodes = [helper.make_node("Concat", names, ["row"], axis=1)]
        nodes.append(helper.make_node("MatMul", ["row", "w"], ["out"]))
        return model_of(
            nodes, dict.fromkeys(names, (TensorProto.FLOAT, ["n", rows])), ["n", 3], {"w": weight}
        )

    rows = window or 1
    weight = np.random.default_rng(0).normal(size=(2 * rows, 3))
    FRAME.drop(columns="hot").rename(columns={"level": "Level (m)"}).to_csv(tmp_path / "t.csv", index=False)
    options = {"label": "state", "window": window, **STANDARD}
    with pytest.raises(moniqua.MoniquaError, match="'depth' has none"):
        moniqua.init(tmp_path / "job", source("depth", "load"), tmp_path / "t.csv", **options)
    moniqua.init(tmp_path / "job", source("level__m_", "load"), tmp_path / "t.csv", **options)
    model = onnx.load(tmp_path / "job" / "model.onnx")
    predicted = moniqua.predict(model, tmp_path / "t.csv")
    places = predicted["row"][:, None] - 2 + np.arange(1 - rows, 1)
    raw = {"Level (m)": FRAME.level, "load": FRAME.load}
    x = np.hstack(
        [((one - one.mean()) / one.std(ddof=0)).fillna(0).to_numpy()[places] for one in raw.values()]
    )
    assert predicted["prediction"].tolist() == np.unique(FRAME.state)[(x @ weight).argmax(1)].tolist()
    places = places if window else places[:, 0]
    assert_same(run_alone(model, lambda wanted: np.float32(raw[wanted.name])[places]), predicted)


def test_several_labels_are_each_answered(tmp_path):
    model = made(tmp_path, "mlp:8", label="hot,loud")
    predicted, alone = moniqua.predict(model, tmp_path / "t.csv"), run_alone(model, raw_columns(slice(None)))
    assert np.allclose(
        alone["probabilities"].T, [predicted["chance_hot"], predicted["chance_loud"]], atol=1e-5
    )
    assert [";".join(filter(None, row)) for row in alone["prediction"]] == predicted["prediction"].tolist()


@pytest.mark.parametrize("kind", ["colour", "grey", "thermal", "own model"])
def test_a_standalone_export_takes_photos_of_any_size(tmp_path, kind):
    shape = (6, 45, 70, 3) if kind in ("colour", "own model") else (6, 45, 70)
    pixels = (RANDOM.integers(128, size=shape).T + 25 * np.arange(6)).T
    pixels = (pixels + 29_000).astype(np.uint16) if kind == "thermal" else pixels.astype(np.uint8)
    for at, one in enumerate(pixels):
        (folder := tmp_path / "photos" / ("cat", "dog")[at // 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(one).save(folder / f"{at}.png")
    source, settings = "cnn", {"data.image_size": [12, 16]}
    if kind == "own model":
        source, settings = linear(RANDOM.normal(size=(192, 2)) / 9, [3, 8, 8]), {"data.normalize": "imagenet"}
    moniqua.init(tmp_path / "job", source, tmp_path / "photos", settings=settings)
    model = onnx.load(tmp_path / "job" / "model.onnx")
    predicted = moniqua.predict(model, tmp_path / "photos")
    assert_same(run_alone(model, lambda _: pixels.astype("f") if kind == "thermal" else pixels), predicted)
    for part, first in (("dog", 3), ("dog/4.png", 4)):
        some = moniqua.predict(model, tmp_path / "photos" / part)
        assert some["confidence"][0] == pytest.approx(predicted["confidence"][first], abs=1e-5)


def test_arrays_need_no_labels_to_predict_or_to_reconstruct(tmp_path):
    x = RANDOM.normal(size=(50, 6)).astype(np.float32)
    np.savez(tmp_path / "x.npz", x=x)
    moniqua.init(tmp_path / "job", "autoencoder", x, reconstruct=True)
    model = onnx.load(tmp_path / "job" / "model.onnx")
    scores = run_alone(model, lambda _: x)["score"]
    for data in (x, tmp_path / "x.npz", moniqua.Batches(lambda: iter([x[:20], x[20:]]), samples=50)):
        predicted = moniqua.predict(model, data, threshold=1)
        assert np.allclose(predicted["score"], scores) and predicted["row"].tolist() == list(range(50))
        assert (predicted["anomaly"] == (scores > 1)).all()
        assert moniqua.check(tmp_path / "job", data).samples == 50


def test_the_command_writes_csv_and_says_what_is_lacking(tmp_path):
    def predict(*more):
        model = tmp_path / "job" / "model.onnx"
        return CliRunner().invoke(main, ["predict", str(model), "--data", str(tmp_path / "t.csv"), *more])

    model = made(tmp_path, "mlp:8", label="state", window=4)
    assert predict("-o", str(tmp_path / "out.csv")).exit_code == 0
    written, wanted = pd.read_csv(tmp_path / "out.csv"), moniqua.predict(model, tmp_path / "t.csv")
    assert written.prediction.tolist() == wanted["prediction"].tolist() and written.time[0] == str(
        FRAME.time[3]
    )
    assert predict().stdout == (tmp_path / "out.csv").read_text()
    assert "the data itself" in predict("-o", str(tmp_path / "t.csv")).stderr
    onnx.save(standalone(model)[0], tmp_path / "job" / "model.onnx")
    assert "without --standalone" in predict().stderr
    (other := tmp_path / "other").mkdir()
    onnx.save(made(other, "autoencoder", reconstruct=True), tmp_path / "job" / "model.onnx")
    assert "no threshold" in predict().stderr and predict().stdout.startswith("row,score\n")


def test_a_plain_export_says_what_its_inputs_need(tmp_path):
    source, options = JOBS["columns first"]
    said = {entry.key: entry.value for entry in made(tmp_path, source, **options).metadata_props}[
        "moniqua.inputs"
    ]
    assert all(part in said for part in ("8 rows", "'x', 'load', 'site', 'on'", "(value - mean) / std"))
