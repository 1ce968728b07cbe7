"""Scores the three commands of docs/sensors.md against the same windows cut by hand, on people never seen.

python -m benchmarks.windows [SEED...]

Both train one job, so they start from the same weights. It needs seglearn, as examples/watch_logs.py does.
"""

import csv
import statistics
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
from examples import watch_logs

WINDOW, STRIDE = 100, 25


def cut_by_hand():
    """Writes an .npz file for each folder. Returns the exercise of each file, and of each new window."""
    parts, truth = {folder: ([], []) for folder in watch_logs.FOLDERS}, {}
    for folder, name, x, truth[name], _ in watch_logs.recordings():
        for start in range(0, len(x) - WINDOW + 1, STRIDE):
            parts[folder][0].append(x[start : start + WINDOW])
            parts[folder][1].append(truth[name])
    for folder, (x, y) in parts.items():
        np.savez(f"{folder}.npz", x=np.float32(x), y=y)
    return truth, parts["new"][1]


def moniqua(line):
    subprocess.run([sys.executable, "-m", "moniqua_cli", *line.split()], check=True, capture_output=True)


def predicted(job, name, end):
    moniqua(f"local {job} --data watch1{end} --data watch2{end} --out {name}")
    moniqua(f"predict {name}/model.onnx --data new{end} -o {name}.csv")
    with Path(f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def main():
    scores = []
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        watch_logs.main()
        files, windows = cut_by_hand()
        for seed in sys.argv[1:] or "123":
            options = f"--label exercise --window {WINDOW} --stride {STRIDE} --set seed={seed}"
            moniqua(f"init {seed} --model cnn --data watch1 --data watch2 {options}")
            logs, arrays = predicted(seed, f"logs{seed}", ""), predicted(seed, f"arrays{seed}", ".npz")
            assert len(logs) == len(arrays)
            right = [row["prediction"] == files[row["file"]] for row in logs]
            by_hand = [row["prediction"] == truth for row, truth in zip(arrays, windows, strict=True)]
            scores.append((statistics.mean(right), statistics.mean(by_hand)))
            print("seed {}: {:.1%} from the logs, {:.1%} cut by hand".format(seed, *scores[-1]), flush=True)
    print("mean: {:.1%} from the logs, {:.1%} cut by hand".format(*np.mean(scores, axis=0)))


if __name__ == "__main__":
    main()
