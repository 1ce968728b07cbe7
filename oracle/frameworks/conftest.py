import gzip
import os
from contextlib import ExitStack
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", TF_CPP_MIN_LOG_LEVEL="3", KERAS_BACKEND="tensorflow")

import numpy as np
import pytest

import moniqua

FASHION = Path("/usr/share/datasets/fashion-mnist")


def read(part):
    """The photos at 14 by 14 pixels, from 0 to 1."""
    images = np.frombuffer(
        gzip.decompress((FASHION / f"{part}-images-idx3-ubyte.gz").read_bytes())[16:], "u1"
    )
    labels = np.frombuffer(gzip.decompress((FASHION / f"{part}-labels-idx1-ubyte.gz").read_bytes())[8:], "u1")
    return np.float32(images.reshape(-1, 14, 2, 14, 2).mean((2, 4)) / 255), labels.astype(int)


@pytest.fixture(scope="session")
def fashion():
    """12,000 samples to train on, and 10,000 to test on."""
    x, y = read("train")
    return (x[:12000], y[:12000]), read("t10k")


@pytest.fixture
def fleet(tmp_path):
    """Train a model on two nodes that each hold half of the labels' range. Returns the export."""

    def train(model, x, y, steps, settings=()):
        parts = [(x[rows], y[rows]) for rows in np.array_split(np.argsort(y, kind="stable"), 2)]
        moniqua.init(tmp_path / "job", model, parts, steps=steps, settings=dict(settings))
        with ExitStack() as stack:
            nodes = []
            for index, part in enumerate(parts):
                options = {"state": tmp_path / str(index), "listen": "127.0.0.1:0", "threads": 1}
                options |= {"peers": nodes[0].address} if nodes else {}
                nodes.append(stack.enter_context(moniqua.start(tmp_path / "job", data=part, **options)))
            nodes[0].wait(timeout=600)
            return nodes[0].export()

    return train
