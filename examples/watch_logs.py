"""Writes the smartwatch recordings that seglearn ships as the CSV logs that docs/sensors.md trains on.

pip install --no-deps seglearn==1.2.5
python examples/watch_logs.py

Ten people each did seven shoulder exercises with either arm, wearing a watch that sampled at 50 Hz. The data
is David Burns's, under seglearn's BSD licence, and https://arxiv.org/abs/1802.01489 describes the study.
"""

import csv
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

RATE = 50
FOLDERS = {"watch1": range(1, 5), "watch2": range(5, 9), "new": range(9, 11)}  # by their people


def recordings():
    """Each one's folder, file name, readings and exercise, and the names of the readings."""
    # The file is a pickle, so load it only from that package.
    data = np.load(
        distribution("seglearn").locate_file("seglearn/data/watch_dataset.npy"), allow_pickle=True
    ).item()
    for x, y, person, side in zip(data["X"], data["y"], data["subject"], data["side"], strict=True):
        folder, exercise = (
            next(name for name, people in FOLDERS.items() if person in people),
            data["y_labels"][y],
        )
        yield (
            folder,
            f"person{person}-{exercise}-{'right' if side else 'left'}.csv",
            x,
            exercise,
            data["X_labels"],
        )


def main():
    for folder, name, x, exercise, channels in recordings():
        Path(folder).mkdir(exist_ok=True)
        with Path(folder, name).open("w", newline="") as file:
            rows = ([at / RATE, *readings, exercise] for at, readings in enumerate(x.tolist()))
            csv.writer(file).writerows([["time", *channels, "exercise"], *rows])
    print(f"Wrote {', '.join(FOLDERS)}.")


if __name__ == "__main__":
    main()
