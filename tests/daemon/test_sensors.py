"""From each device's raw logs to answers, by the commands alone."""

import json
import subprocess

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from testbed.lab import MONIQUA

pytestmark = pytest.mark.slow

WINDOW = 20


def wave(path, period, rows=3000, seed=0, **columns):
    angles = 2 * np.pi * np.arange(rows) / period + seed
    noise = np.random.default_rng(seed).normal(0, 0.05, (2, rows))
    frame = pd.DataFrame({"time": pd.date_range("2024-01-01", periods=rows, freq="s")})
    frame = frame.assign(volts=230 + 9 * (np.sin(angles) + noise[0]), amps=(np.cos(angles) + noise[1]) / 50)
    frame.assign(**columns).to_csv(path, index=False)
    return path


@pytest.fixture
def train(lab, cli):
    def run(files, *options):
        data, out = [word for file in files for word in ("--data", file)], lab.folder / "out"
        cli("init", lab.folder / "logs", *data, "--window", WINDOW, "--steps", 600, *options)
        command = [*MONIQUA, "local", lab.folder / "logs", *data, "--out", out, "--json"]
        result = json.loads(lab.spawn(command, stdout=subprocess.PIPE).communicate()[0])
        assert [node["state"] for node in result["nodes"]] == ["done"] * len(files)
        return out

    return run


def predicted(cli, out, data):
    cli("predict", out / "model.onnx", "--data", data, "-o", out / "answers.csv")
    return pd.read_csv(out / "answers.csv")


def standalone(cli, out, data):
    """Its outputs for every window of the file."""
    cli("export", "--state", out / "node1", "--standalone", "-o", out / "alone.onnx")
    frame, windows = pd.read_csv(data), np.lib.stride_tricks.sliding_window_view
    feed = {name: windows(np.float32(frame[name]), WINDOW).copy() for name in ("volts", "amps")}
    return onnxruntime.InferenceSession(out / "alone.onnx").run(None, feed)


def test_devices_that_each_log_one_class_learn_both(tmp_path, train, cli):
    periods = {"slow": 31, "fast": 7}
    files = [wave(tmp_path / f"{name}.csv", period, state=name) for name, period in periods.items()]
    out = train(files, "--model", "mlp:32", "--label", "state")
    for name, period in periods.items():
        answers = predicted(cli, out, new := wave(tmp_path / "new.csv", period, 300, seed=1)).prediction
        assert len(answers) == 301 - WINDOW and (answers == name).mean() > 0.98
    assert standalone(cli, out, new)[0].tolist() == answers.tolist()


def test_each_forecast_is_in_its_own_unit(tmp_path, train, cli):
    files = [wave(tmp_path / f"{seed}.csv", 17, seed=seed) for seed in (1, 2)]
    out = train(files, "--model", "mlp:32", "--label", "volts,amps", "--ahead", 4)
    truth = pd.read_csv(new := wave(tmp_path / "new.csv", 17, 300, seed=3))[WINDOW + 3 :]
    answers = predicted(cli, out, new)[:-4]
    for name in ("volts", "amps"):
        errors = answers[f"prediction_{name}"].to_numpy() - truth[name].to_numpy()
        assert np.mean(errors**2) < 0.05 * truth[name].var()


def test_the_fleets_threshold_passes_normal_windows_and_flags_others(tmp_path, train, cli):
    out = train([wave(tmp_path / f"{seed}.csv", 17, 9000, seed) for seed in (1, 2)], "--reconstruct")
    assert predicted(cli, out, wave(tmp_path / "odd.csv", 6, 300)).anomaly.all()
    answers = predicted(cli, out, normal := wave(tmp_path / "normal.csv", 17, 9000, seed=3))
    assert 0 < answers.anomaly.mean() < 0.1
    scores, anomalies = standalone(cli, out, normal)
    assert np.allclose(scores, answers.score, rtol=1e-3) and np.mean(anomalies == answers.anomaly) > 0.999
