import numpy as np
import pytest

from moniqua._util.arrays import Batch
from moniqua.training.settings import TrainingSettings
from moniqua.training.trainer import Trainer

ROWS, WIDTH, TOKENS = 2000, 128, 128


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("tied", [False, True])
def test_an_embedding_gets_the_sum_over_repeated_tokens(make_model, random, threads, tied):
    rows = [
        ("Gather", "table x", "first"),
        ("Gather", "table z", "second"),
        ("ReduceMean", "first", "mean", {"axes": [1], "keepdims": 0}),
        ("Add", "mean second", "h"),
        *([("Gemm", "h table", "y", {"transB": 1})] if tied else []),
    ]
    outputs = ROWS if tied else WIDTH
    model = make_model(rows, {"x": [TOKENS], "z": []}, [outputs], {"table": (ROWS, WIDTH)}, integers="xz")
    trainer = Trainer(model, TrainingSettings(loss="squared-error"), seed=0, provider="cpu", threads=threads)
    table = trainer.weights.reshape(ROWS, WIDTH).astype(np.float64)
    for size in (64, 64, 64, 9, 64):
        x, z = random.zipf(1.3, (size, TOKENS)) % ROWS, random.integers(-3, 3, size)
        trainer.gradient(Batch({"x": x, "z": z}, np.zeros((size, outputs), np.float32)))
        h = table[x].mean(1) + table[z]
        to_y = 2 * (h @ table.T if tied else h) / (size * outputs)
        expected, to_h = (to_y.T @ h, to_y @ table) if tied else (np.zeros_like(table), to_y)
        np.add.at(expected, x, to_h[:, None] / TOKENS)
        np.add.at(expected, z, to_h)
        assert np.linalg.norm(trainer.gradients - expected.ravel()) <= 1e-5 * np.linalg.norm(expected)
