"""What `init` makes of a user's model: what its output means, its units, and agreement with `check`."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import moniqua
from autodiff.checker import floats, make_model, run
from moniqua._util.arrays import Batch
from moniqua.autodiff import final_activation
from moniqua.data.given import as_source
from moniqua.errors import MoniquaError
from moniqua.job.checking import check_new_model
from moniqua.job.evaluation import evaluate, measure
from moniqua.job.job import Job
from moniqua.job.settings import Settings
from moniqua.training.inference import Predictor
from moniqua.training.trainer import Trainer
from moniqua.training.weights import with_weights

X = floats(400, 4, seed=7)


def network(tail, width, shape=None):
    """Two layers give `z`. Each line of `tail` is an operator, its inputs and its output."""
    nodes = [make_node("Gemm", ["x", "v", "a"], ["h"]), make_node("Tanh", ["h"], ["t"])]
    nodes.append(make_node("Gemm", ["t", "w", "b"], ["z"]))
    for line in tail.split(";"):
        op, *inputs, output = line.split()
        nodes.append(make_node(op, inputs, [output], **({"axis": 1} if op == "Concat" else {})))
    tensors = {
        "v": floats(4, 16) / 2,
        "a": floats(16) / 9,
        "w": floats(16, width) / 9,
        "b": floats(width) / 9,
    }
    tensors |= {"one": np.float32(1), "half": np.float32(0.5), "low": np.float32(1e-7), "axes": [1]}
    model = make_model(nodes, {"x": ["n", 4]}, tensors)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, ["n", *(shape or [width])]))
    return model


@pytest.fixture
def init(tmp_path):
    def make(model, data=None, **options):
        moniqua.init(tmp_path / "job", model, data, **options)
        return Job.load(tmp_path / "job")

    return make


def trainer_of(job):
    options = {"provider": "cpu", "threads": 1, "label_std": job.settings.data.label_std}
    return Trainer(job.model, job.settings.training, seed=0, **options)


def trained(job, data, steps=600):
    trainer, batches = trainer_of(job), job.open_data(as_source(data)).batches(64, np.random.default_rng(0))
    for step in range(steps):
        trainer.gradient(next(batches))
        trainer.update(job.settings.training.peak_rate * (1 - step / steps))
    return with_weights(job.model, trainer.layout, trainer.weights)


PROBABILITIES = {
    "by hand": ("Exp z e; ReduceSum e axes s; Div e s y", 3, 3),
    "clipped": ("Softmax z p; Clip p low one y", 3, 3),
    "from logs": ("LogSoftmax z l; Exp l y", 3, 3),
    "an ensemble": ("Softmax z p; Mul z half n; Softmax n q; Add p q s; Mul s half y", 3, 3),
    "a yes and its no": ("Sigmoid z p; Sub one p q; Concat q p y", 1, 2),
    "a sigmoid by hand": ("Neg z n; Exp n e; Add e one s; Reciprocal s y", 1, 1),
    "a shifted tanh": ("Tanh z u; Add u one s; Mul s half y", 1, 1),
    "a hard sigmoid": ("HardSigmoid z y", 1, 1),
}


@pytest.mark.parametrize("kind", PROBABILITIES)
def test_probabilities_are_not_squashed_again(kind, init):
    tail, width, outputs = PROBABILITIES[kind]
    model, y = network(tail, width, [outputs]), X[:, : max(outputs, 2)].argmax(1)
    job, chances = init(model, (X, y)), run(model, {"x": X})[0]
    chances = np.hstack([1 - chances, chances]) if outputs == 1 else chances
    expected = pytest.approx(-np.log(chances[np.arange(len(y)), y]).mean(), rel=1e-4)
    assert trainer_of(job).gradient(next(job.open_data(as_source((X, y))).each(len(y)))) == expected
    assert moniqua.evaluate(model, (X, y)).loss == moniqua.evaluate(job.model, (X, y)).loss == expected
    assert moniqua.evaluate(trained(job, (X, y), 200), (X, y)).loss < 0.15


def test_probabilities_are_found_without_data(init):
    job = init(network(PROBABILITIES["by hand"][0], 3))
    assert final_activation(job.model) == "Softmax"


def test_a_softmax_gets_no_sigmoid_from_a_binary_loss(init):
    model, y = network("Softmax z y", 3), np.eye(3, dtype="f")[X[:, :3].argmax(1)]
    job, p = init(model, (X, y), settings={"training.loss": "bce"}), run(model, {"x": X})[0]
    expected = pytest.approx(-np.log(np.where(y, p, 1 - p)).mean(), rel=1e-4)
    assert (trainer_of(job).gradient(Batch({"x": X}, y)), moniqua.evaluate(job.model, (X, y)).loss) == (
        expected,
        expected,
    )


@pytest.mark.parametrize("tail", ["Mul z small s; Add s half y", "Mul z z s; Mul s half y"])
def test_logits_that_start_between_0_and_1_are_still_logits(tail, init):
    model = network(tail, 1)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.05), "small"))
    assert 0 <= run(model, {"x": X})[0].min() < run(model, {"x": X})[0].max() < 1
    assert final_activation(init(model, (X, X[:, 0] > 0)).model) is None


UNITS, ORIGINS = np.float32([1e-3, 1, 5e4]), np.float32([0, -40, 3e5])
AMOUNTS = X[:, :3] * UNITS + ORIGINS


@pytest.mark.parametrize("model", ["mlp:16", network("Identity z y", 3)], ids=["built-in", "own"])
def test_labels_in_unlike_units_are_each_learned_and_scored(model, init):
    job = init(model, (X, AMOUNTS), settings={"training.learning_rate": 0.03})
    export = trained(job, (X, AMOUNTS))
    errors = np.square(run(export, {"x": X})[0] - AMOUNTS, dtype="d").mean(0)
    assert (errors < 0.02 * UNITS**2).all()
    score, sums = measure(Predictor(export).run, None, job.open_data(as_source((X, AMOUNTS))), job.spec)
    assert [one.loss for one in score.outputs] == pytest.approx(errors, rel=1e-3)
    assert [one.baseline_loss for one in score.outputs] == pytest.approx(AMOUNTS.var(0, "d"))
    assert score.loss == pytest.approx(np.mean(errors / AMOUNTS.var(0, "d")), rel=1e-2)
    assert sums.spread / sums.samples == score.baseline_loss == pytest.approx(1, rel=1e-2)
    assert sums.means == pytest.approx(AMOUNTS.mean(0, "d") / AMOUNTS.std(0, "d"), rel=1e-2)


@pytest.mark.parametrize("tail", ["Identity z y", "Softplus z y"])
def test_one_large_label_is_learned_and_its_loss_keeps_its_unit(tail, init):
    data = X, AMOUNTS[:, 2]
    export = trained(init(network(tail, 1), data), data)
    error = np.square(run(export, {"x": X})[0][:, 0] - data[1], dtype="d").mean()
    assert moniqua.evaluate(export, data).loss == pytest.approx(error, rel=1e-3)
    assert error < 0.01 * UNITS[2] ** 2


def test_a_model_that_knows_the_units_is_left_alone(init):
    tensors = {"w": np.eye(4, 3, dtype="f") * UNITS * np.float32(0.9), "b": ORIGINS}
    model = make_model([make_node("Gemm", ["x", "w", "b"], ["y"])], {"x": ["n", 4]}, tensors)
    np.testing.assert_equal(run(init(model, (X, AMOUNTS)).model, {"x": X}), run(model, {"x": X}))


def test_perplexity_weighs_every_token_alike(init):
    words, random = 5000, np.random.default_rng(0)
    nodes = [make_node("Gather", ["table", "x"], ["h"]), make_node("MatMul", ["h", "w"], ["y"])]
    x, y = random.integers(words, size=(2, 6, 5))
    y[0, 1:] = -1
    model = make_model(nodes, {"x": x}, {"table": floats(words, 4), "w": floats(4, words)})
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [6, 5, words]))
    job, logits = init(model, (x, y)), run(model, {"x": x})[0].astype("d")
    logs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    loss = -np.take_along_axis(logs, y[..., None], -1)[y >= 0].mean()
    assert evaluate(job.model, job.open_data(as_source((x, y)))).perplexity == pytest.approx(
        np.exp(loss), rel=1e-4
    )
    trainer = trainer_of(job)
    assert trainer.gradient(Batch({"x": x}, y)) == pytest.approx(loss, rel=1e-4)
    slopes = (np.exp(logs) - (y[..., None] == np.arange(words)))[y >= 0] / (y >= 0).sum()
    expected = floats(words, 4)[x[y >= 0]].T @ slopes
    np.testing.assert_allclose(trainer.layout[1].view(trainer.gradients), expected, atol=1e-5)


def test_a_model_at_the_default_opset_trains_and_scores(init):
    model, data = network("Identity z y", 3), (X, X[:, :3].argmax(1))
    model = onnx.helper.make_model(model.graph)
    assert check_new_model(model, Settings()).trainable
    assert moniqua.evaluate(model, data).loss == moniqua.evaluate(init(model, data).model, data).loss


def test_the_data_settles_an_open_size(init):
    nodes = [make_node("Reshape", ["x", "shape"], ["r"]), make_node("MatMul", ["r", "w"], ["y"])]
    model = make_model(nodes, {"x": ["n", "length"]}, {"shape": [0, 7], "w": floats(7, 2)})
    assert check_new_model(model, Settings()).trainable
    with pytest.raises(MoniquaError):
        init(model, (floats(8, 6), np.arange(8) % 2))
    assert (
        trainer_of(init(model, (floats(8, 7), np.arange(8) % 2))).gradient(
            Batch({"x": floats(2, 7)}, np.arange(2))
        )
        > 0
    )


@pytest.mark.parametrize("fault", ["state", "output"])
def test_check_refuses_what_init_refuses(fault, init):
    model, inputs = network("Add z state y" if fault == "state" else "Transpose z y", 3), {"x": X}
    if fault == "state":
        model.graph.input.append(onnx.helper.make_tensor_value_info("state", 1, [1, 3]))
        inputs["state"] = X[:, :3]
    else:
        model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, ["classes", 3]))
    assert "batch" in " ".join(check_new_model(model, Settings()).problems)
    with pytest.raises(MoniquaError, match="batch"):
        init(model, (inputs, X[:, :3].argmax(1)))


@pytest.mark.parametrize("size", [1, 2])
def test_batchnorm_learns_from_tiny_batches(size, init):
    nodes = [make_node("BatchNormalization", ["x", "scale", "shift", "mean", "var"], ["h"])]
    tensors = {name: np.full(4, name in ("scale", "var"), "f") for name in nodes[0].input[1:]}
    nodes.append(make_node("Gemm", ["h", "w", "b"], ["y"]))
    model = make_model(nodes, {"x": ["n", 4]}, tensors | {"w": floats(4, 3) / 2, "b": floats(3) / 9})
    data = 30 * X + 100, X[:, :3].argmax(1)
    job = init(model, data)
    trainer, batches = trainer_of(job), job.open_data(as_source(data)).batches(size, np.random.default_rng(0))
    for step in range(1000):
        trainer.gradient(next(batches), step / 1000)
        trainer.update(0.03 * (1 - step / 1000))
    assert moniqua.evaluate(with_weights(job.model, trainer.layout, trainer.weights), data).accuracy > 0.92


def test_running_out_of_memory_is_called_that(init):
    """No machine can grant this one array."""
    model = network("Identity z y", 3)
    del model.graph.node[-1]
    model.graph.node.extend(
        [
            make_node("Expand", ["z", "sizes"], ["wide"]),
            make_node("ReduceMean", ["wide", "first"], ["y"], keepdims=0),
        ]
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(v), k)
        for k, v in {"sizes": [1 << 50, 1, 1], "first": [0]}.items()
    )
    trainer = Trainer(model, Settings().training, seed=0, provider="cpu", threads=1)
    for work in (
        lambda: trainer.gradient(Batch({"x": X[:2]}, np.arange(2))),
        lambda: Predictor(model).run({"x": X[:2]}),
    ):
        with pytest.raises(MoniquaError, match=r"ran out of memory.*batch_size"):
            work()


@pytest.mark.parametrize("constants", [False, True])
def test_trained_weights_get_a_lower_rate_wherever_they_are_stored(init, constants):
    model = make_model(
        [make_node("MatMul", ["x", "w"], ["y"])],
        {"x": ["n", 100]},
        {"w": np.random.default_rng(0).laplace(size=(100, 100)).astype(np.float32)},
    )
    if constants:
        model.graph.node.insert(0, make_node("Constant", [], ["w"], value=model.graph.initializer.pop()))
    assert init(model).settings.training.learning_rate == 0.01


def test_only_the_weights_that_the_job_names_train(init):
    model, data = network("Identity z y", 3), (X, X[:, :3].argmax(1))
    job = init(model, data, settings={"training.train": "w"})
    after = {tensor.name: tensor.raw_data for tensor in trained(job, data, 5).graph.initializer}
    assert [one.name for one in job.model.graph.initializer if one.raw_data != after[one.name]] == ["w"]
