import json
from math import exp, log

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from data.builders import linear, save, write
from moniqua.errors import MoniquaError
from moniqua_cli import check, evaluate, init


def run(module, *arguments):
    return CliRunner().invoke(module.command, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.mark.parametrize("options", [{}, {"final": "Softmax"}, {"batch": 3}, {"batch": 1}], ids=str)
def test_eval_of_a_model_without_metadata_matches_a_count_by_hand(tmp_path, options):
    onnx.save(linear(np.eye(3), **options), tmp_path / "m.onnx")
    data = save(tmp_path / "d.npz", x=np.eye(3)[[0, 0, 2, 2, 1]], y=[0, 0, 0, 2, 2])
    score = json.loads(run(evaluate, tmp_path / "m.onnx", "--data", data, "--json"))
    assert score["loss"] == pytest.approx(log(exp(1) + 2) - 3 / 5)
    assert (score["accuracy"], score["samples"], score["baseline"]) == (0.6, 5, 0.6)
    assert score["recall"] == [2 / 3, None, 0.5]
    assert score["confusion"] == [[2, 0, 1], [0, 0, 0], [0, 1, 1]]


def test_eval_gives_each_class_a_column_though_their_names_begin_alike(tmp_path):
    classes = ["temperature high", "temperature low"]
    onnx.save(linear(np.eye(2)), model := tmp_path / "m.onnx")
    data = save(tmp_path / "d.npz", x=np.eye(2)[[0, 1, 1]], y=np.array(classes)[[0, 0, 1]])
    assert run(evaluate, model, "--data", data, "--set", f"data.classes={classes}").splitlines()[-3:] == [
        "class             recall  predicted:  temperatur  temperatur",
        "temperature high   50.0%                       1           1",
        "temperature low   100.0%                       0           1",
    ]


def test_eval_of_a_diverged_model_says_so(tmp_path):
    onnx.save(linear(np.full((2, 2), np.nan)), tmp_path / "m.onnx")
    with pytest.raises(MoniquaError, match="diverged"):
        run(evaluate, tmp_path / "m.onnx", "--data", save(tmp_path / "d.npz", x=np.eye(2), y=[0, 1]))


def test_init_check_and_eval_show_a_users_text_as_text(tmp_path):
    rows = "".join(f"{at % 7},{at},{label}\n" for at, label in enumerate(["[red]a", "b\x1b[2J"] * 10))
    data, job = write(tmp_path / "t.csv", "heat,row_id,state\n" + rows), tmp_path / "job"
    made = run(init, job, "--model", "mlp:4", "--data", data, "--label", "state", "--set", "data.holdout=0.2")
    assert "'heat': a number" in made and "'row_id': ignored (id)" in made
    for text in (made, run(check, job, "--data", data), run(evaluate, job / "model.onnx", "--data", data)):
        assert "[red]a" in text and "b\\x1b[2J" in text and "\x1b" not in text


def test_check_says_how_a_device_fits_the_job(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(40, 2)), np.arange(40) % 2
    data, job = save(tmp_path / "d.npz", x=x, y=y), tmp_path / "job"
    run(init, job, "--model", "mlp:4", "--data", data, "--classes", "a,b,c", "--set", "data.holdout=0.25")
    report = json.loads(run(check, job, "--data", data, "--json"))
    assert (report["samples"], report["held_out"], report["classes"]) == (40, 10, {"a": 20, "b": 20, "c": 0})
    assert "no sample of 'c'" in report["warnings"][0]


def test_check_says_what_trains_and_what_is_in_the_way(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(linear(np.ones((4, 3))), path)
    report = json.loads(run(check, path, "--set", "training.freeze=b", "--json"))
    assert (report["trainable"], report["trained"], report["frozen"]) == (True, {"w": [4, 3]}, {"b": [3]})
    onnx.save(linear(np.ones((4, 3)), final="Mystery"), path)
    for arguments in ((check, path), (init, tmp_path / "job", "--model", path)):
        with pytest.raises(MoniquaError, match="Mystery"):
            run(*arguments)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"\x08\x08:\xff\xff\x01"])
def test_a_file_that_is_no_model_is_named(tmp_path, content):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(MoniquaError, match="not an ONNX model"):
        run(check, tmp_path / "m.onnx")


def test_a_damaged_model_is_named(tmp_path):
    path, model = tmp_path / "m.onnx", linear(np.eye(2))
    path.write_bytes(model.SerializeToString().replace(b"flat", b"fl\xfft"))
    with pytest.raises(MoniquaError, match="is damaged"):
        run(check, path)
    model.graph.initializer[0].dims[0] = 3
    onnx.save(model, path)
    with pytest.raises(MoniquaError, match="cannot load"):
        run(check, path)
