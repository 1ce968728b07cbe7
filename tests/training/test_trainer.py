import tracemalloc

import numpy as np
import onnx
import pytest

from moniqua._util.arrays import Batch
from moniqua.errors import MoniquaError
from moniqua.training import selection
from moniqua.training.builtin import build
from moniqua.training.inference import Predictor
from moniqua.training.losses import sample_losses
from moniqua.training.report import describe
from moniqua.training.settings import TrainingSettings
from moniqua.training.trainer import Trainer
from moniqua.training.weights import with_weights


def trainer_of(model, seed=0, **settings):
    return Trainer(model, TrainingSettings(**settings), seed=seed, provider="cpu", threads=1)


def train(trainer, batch, steps, rate=0.03):
    for _ in range(steps):
        loss = trainer.gradient(batch)
        trainer.update(rate)
    return loss


@pytest.fixture
def normalized(make_model):
    rows = [("Gemm", "x w", "h"), ("BatchNormalization", "h n.scale n.bias n.mean n.var", "n")]
    tensors = {
        "w": (4, 5),
        "n.scale": (5,),
        "n.bias": (5,),
        "n.mean": (5,),
        "n.var": np.ones(5, "f"),
        "v": (5, 3),
    }
    return make_model([*rows, ("Gemm", "n v", "y")], {"x": [4]}, [3], tensors)


@pytest.mark.parametrize(
    ("name", "shape"), [("mlp", (20,)), ("cnn", (9, 7, 3)), ("cnn", (40, 2)), ("resnet20", (8, 8))]
)
def test_a_builtin_model_learns_and_its_export_knows_it(draw_batch, name, shape):
    model, batch = build(name, shape, 3, seed=0, mean=0.5, std=2), draw_batch((12, *shape))
    trainer = trainer_of(model)
    train(trainer, batch, 60)
    exported = with_weights(model, trainer.layout, trainer.weights)
    onnx.checker.check_model(exported, full_check=True)
    assert sample_losses("cross-entropy", Predictor(exported).run(batch.inputs), batch.targets).mean() < 0.1
    assert trainer.warnings == []


def test_scaling_is_inside_the_graph_and_does_not_train(draw_batch):
    x, mean, std = draw_batch((2, 3)).inputs["x"], np.array([1, 2, 3]), np.array([2, 0, 4])
    scaled, plain = build("mlp:4", (3,), 2, 0, mean, std), build("mlp:4", (3,), 2, 0)
    expected = Predictor(plain).run({"x": ((x - mean) / [2, 1, 4]).astype("f")})
    np.testing.assert_allclose(Predictor(scaled).run({"x": x}), expected, atol=1e-6)
    assert trainer_of(scaled).layout == trainer_of(plain).layout


@pytest.mark.parametrize("name", ["mlp:", "mlp:0", "mlp:8,x", "mlp:99999,99999", "vgg"])
def test_a_bad_model_name_is_refused(name):
    with pytest.raises(MoniquaError, match=name):
        build(name, (4,), 2, 0)


def test_a_correction_made_during_a_step_survives_it(normalized, draw_batch, random):
    batch, calm, corrected = draw_batch((8, 4)), trainer_of(normalized), trainer_of(normalized)
    train(calm, batch, 1)
    before = corrected.weights.copy()
    corrected.gradient(batch)
    np.testing.assert_array_equal(corrected.weights, before)
    correction = random.standard_normal(before.size, np.float32)
    corrected.weights += correction
    corrected.update(0.03)
    np.testing.assert_allclose(corrected.weights, calm.weights + correction, atol=1e-6)


def test_scale_multiplies_the_step_but_not_the_statistics(normalized, draw_batch):
    batch, moves = draw_batch((8, 4)), []
    for scale in (1, 3):
        trainer = trainer_of(normalized, optimizer="adamw")
        before = trainer.weights.copy()
        trainer.gradient(batch)
        trainer.update(0.1, scale)
        moves.append(trainer.weights - before)
    for tensor in trainer.layout:
        once, thrice = (tensor.view(move) for move in moves)
        np.testing.assert_allclose(thrice, once * (3 if tensor.trained else 1), atol=1e-6)


def test_running_statistics_follow_the_data(normalized, draw_batch):
    trainer, batch = trainer_of(normalized), draw_batch((8, 4))
    train(trainer, batch, 100, rate=0)
    tensors = {tensor.name: tensor.view(trainer.weights) for tensor in trainer.layout}
    hidden = batch.inputs["x"] @ tensors["w"]
    np.testing.assert_allclose(tensors["n.mean"], hidden.mean(0), atol=1e-3)
    np.testing.assert_allclose(tensors["n.var"], hidden.var(0, ddof=1), atol=1e-3)


def test_frozen_tensors_stay_out_of_the_buffer_and_unchanged(normalized, draw_batch):
    trainer = trainer_of(normalized, freeze=["w", "n.*"])
    train(trainer, draw_batch((8, 4)), 3)
    exported = with_weights(normalized, trainer.layout, trainer.weights)
    changed = [new.name for new in exported.graph.initializer if new not in normalized.graph.initializer]
    assert changed == [tensor.name for tensor in trainer.layout] == ["v"]


def test_a_bad_batch_changes_nothing(normalized, draw_batch):
    trainer, batch = trainer_of(normalized), draw_batch((8, 4))
    before = trainer.weights.copy()
    batch.inputs["x"][0, 0] = np.inf
    assert np.isnan(train(trainer, batch, 1))
    np.testing.assert_array_equal(trainer.weights, before)
    assert np.isfinite(train(trainer, draw_batch((8, 4)), 2))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_restored_trainer_continues_exactly_and_a_reset_one_starts_afresh(
    normalized, draw_batch, optimizer
):
    batch = draw_batch((8, 4))
    first, resumed, fresh = (trainer_of(normalized, optimizer=optimizer) for _ in range(3))
    train(first, batch, 3)
    resumed.restore(first.state())
    for other in (resumed, fresh):
        other.weights[:] = first.weights
        train(first, batch, 3)
        train(other, batch, 3)
        np.testing.assert_array_equal(other.weights, first.weights)
        first.reset()


def test_several_inputs_of_any_batch_size_and_length(make_model, random):
    rows = [
        ("Gather", "table ids", "embedded"),
        ("ReduceMean", "embedded", "pooled", {"axes": [1], "keepdims": 0}),
        ("Concat", "pooled extra", "both", {"axis": 1}),
        ("Gemm", "both w", "y"),
    ]
    model = make_model(rows, {"ids": ["t"], "extra": [2]}, [3], {"table": (9, 4), "w": (6, 3)}, ["ids"])
    trainer, predictor = trainer_of(model), Predictor(model)
    assert [tensor.name for tensor in trainer.layout] == ["table", "w"]
    for size, tokens in [(4, 5), (1, 5), (3, 7)]:
        inputs = {
            "ids": random.integers(9, size=(size, tokens)),
            "extra": random.random((size, 2), np.float32),
        }
        targets = random.integers(3, size=size)
        expected = sample_losses("cross-entropy", predictor.run(inputs), targets).mean()
        assert trainer.gradient(Batch(inputs, targets)) == pytest.approx(expected, 1e-5)
    inputs["ids"][0, 0] = 9
    with pytest.raises(MoniquaError, match=r"ids int64\[3, 7\]"):
        trainer.gradient(Batch(inputs, targets))


def test_dropout_differs_by_step_and_by_node_but_repeats_by_seed(make_model, draw_batch):
    rows = [("Gemm", "x w", "h"), ("Dropout", "h ratio on", "d"), ("Gemm", "d v", "y")]
    model = make_model(
        rows, {"x": [4]}, [3], {"w": (4, 32), "v": (32, 3), "ratio": np.float32(0.5), "on": True}
    )
    batch, trainers = draw_batch((8, 4)), [trainer_of(model, seed) for seed in (0, 0, 1)]
    first, again, other = ([trainer.gradient(batch) for _ in range(3)] for trainer in trainers)
    assert first == again
    assert len({*first, *other}) == 6


def test_reordered_products_give_the_same_gradient(draw_batch, monkeypatch):
    model, batch = build("mlp:256,300", (260,), 3, 0), draw_batch((5, 260))
    reorder, gradients, transposes = selection.reorder_products, [], []

    def counting(graph, *rest):
        if not gradients:
            reorder(graph, *rest)
        transposes.append(sum(node.op_type == "Transpose" for node in graph.model.graph.node))

    monkeypatch.setattr(selection, "reorder_products", counting)
    for _ in range(2):
        trainer = trainer_of(model)
        trainer.weights += 0.01  # the biases start at zero
        trainer.gradient(batch)
        gradients.append(trainer.gradients)
    assert transposes == [4, 0]
    np.testing.assert_allclose(*gradients, atol=1e-5)


def test_a_step_allocates_no_array_of_the_models_size(draw_batch):
    trainer, batch = trainer_of(build("mlp:512,512", (64,), 3, 0)), draw_batch((8, 64))
    train(trainer, batch, 1)
    tracemalloc.start()
    train(trainer, batch, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < trainer.weights.nbytes / 20


def test_the_report_names_what_trains_and_what_is_in_the_way(make_model):
    rows = [
        ("MatMul", "x w", "h"),
        ("Det", "h", "d", {"name": "volume"}),
        ("Gemm", "d v", "z"),
        ("Softmax", "z", "y"),
    ]
    model = make_model(rows, {"x": [4, 2, 2]}, [3], {"w": (2, 2), "v": (4, 3)})
    blocked = describe(model, TrainingSettings())
    assert (blocked.trainable, blocked.blockers) == (False, ["Det `volume`"])
    freed = describe(model, TrainingSettings(freeze=["w"]))
    assert (freed.trainable, freed.trained, freed.frozen) == (True, {"v": (4, 3)}, {"w": (2, 2)})
    assert any("Softmax" in note for note in freed.notes)
