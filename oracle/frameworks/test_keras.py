"""A fresh Keras model trains on a fleet with sorted data to within 2 points of Keras on one machine."""

import keras
import numpy as np
import onnx
import pytest
from keras import layers

import moniqua
from moniqua.autodiff import imported, parameters
from moniqua.training.inference import Predictor

STEPS, BATCH = 1500, 64
BODIES = {
    "dense": lambda: [layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(32, "relu")],
    "conv": lambda: [
        *(layers.Reshape((14, 14, 1)), layers.Conv2D(8, 3, activation="relu"), layers.MaxPool2D()),
        *(layers.Conv2D(16, 3, activation="relu"), layers.Flatten()),
    ],
    "layernorm": lambda: [layers.Flatten(), layers.Dense(64), layers.LayerNormalization(), layers.ReLU()],
    "batchnorm": lambda: [
        *(layers.Conv1D(16, 3, use_bias=False), layers.BatchNormalization(), layers.ReLU(), layers.Flatten()),
        *(layers.Dense(32, use_bias=False), layers.BatchNormalization(), layers.ReLU()),
    ],
    "gru": lambda: [layers.GRU(32)],
    "lstm": lambda: [layers.LSTM(32)],
    "stacked": lambda: [layers.Bidirectional(layers.GRU(12, return_sequences=True)), layers.GRU(16)],
}
OTHERS = {
    "groups": lambda: [layers.Conv2D(6, 3), layers.GroupNormalization(2), layers.GroupNormalization(-1)],
    "separable": lambda: [layers.SeparableConv2D(4, 3), layers.PReLU(), layers.DepthwiseConv2D(3)],
    "transposed": lambda: [layers.Conv2DTranspose(2, 3), layers.GroupNormalization(2)],
}


@pytest.mark.parametrize("body", OTHERS)
def test_every_weight_trains_and_the_answers_stay(body, tmp_path):
    x, path = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32), tmp_path / "net.onnx"
    net = keras.Sequential([keras.Input(x.shape[1:]), *OTHERS[body](), layers.Flatten(), layers.Dense(3)])
    wanted = net(x)
    net.export(path, format="onnx", verbose=False)
    model = imported(imported(onnx.load(path)).model).model
    trained = sum(array.size for array in parameters(model).trained.values())
    assert trained == sum(weight.numpy().size for weight in net.trainable_weights)
    assert np.allclose(Predictor(model).run({model.graph.input[0].name: x}), wanted, atol=1e-4)


@pytest.mark.parametrize("body", BODIES)
def test_a_fleet_keeps_up_with_keras(body, fashion, fleet, tmp_path):
    (x, y), test = fashion
    keras.utils.set_random_seed(0)
    net, path = (
        keras.Sequential([keras.Input((14, 14)), *BODIES[body](), layers.Dense(10, "softmax")]),
        tmp_path / "net.onnx",
    )
    net(x[:2])
    net.export(path, format="onnx", verbose=False)
    trained = sum(array.size for array in parameters(imported(onnx.load(path)).model).trained.values())
    doubled = 4 * 32 * (body == "lstm")  # ONNX's LSTM has two biases where Keras has one.
    assert trained == sum(weight.numpy().size for weight in net.trainable_weights) + doubled

    ours = moniqua.evaluate(fleet(path, x, y, 2 * STEPS, {"training.batch_size": BATCH // 2}), test).accuracy
    rate = keras.optimizers.schedules.PolynomialDecay(0.1, STEPS, 0)  # These are Moniqua's defaults.
    optimizer = keras.optimizers.SGD(rate, 0.9, nesterov=True, global_clipnorm=2)
    net.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], steps_per_execution=32)
    net.fit(x, y, BATCH, epochs=STEPS * BATCH // len(x), verbose=0)
    theirs = net.evaluate(*test, batch_size=1000, verbose=0)[1]
    print(f"{body}: {ours:.1%} against {theirs:.1%}")
    assert ours > theirs - 0.02
