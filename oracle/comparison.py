"""Runs one model in both systems. PyTorch works in float64, so that the rounding error is ours alone."""

import copy

import numpy as np
import torch
from architectures import batch
from torch.nn.functional import cross_entropy

from moniqua._util.arrays import Batch
from moniqua.autodiff import FROZEN, PORTABLE, differentiate, parameters, write_back
from moniqua.training.losses import OBJECTIVES
from moniqua.training.runtime import open_session, session_options
from moniqua.training.settings import TrainingSettings
from moniqua.training.trainer import Trainer

torch.set_num_threads(1)


def wide(x):
    return x.double() if x.is_floating_point() else x


def run(model, feeds):
    session = open_session(model.SerializeToString(), session_options(1))
    return dict(zip((value.name for value in model.graph.output), session.run(None, feeds), strict=True))


def torch_gradients(module, x, y):
    module = copy.deepcopy(module).double().train()
    cross_entropy(module(wide(x)), y).backward()
    return {name: parameter.grad.numpy() for name, parameter in module.named_parameters()}


def moniqua_gradients(model, x, y, forms=PORTABLE):
    found = parameters(model)
    classes = model.graph.output[0].type.tensor_type.shape.dim[1].dim_value
    objective = OBJECTIVES["cross-entropy"]((classes, *y.shape[1:]), y.shape[1:], None)
    step = differentiate(model, objective.build, forms=forms)
    feeds = {name: array.astype(np.float32) for name, array in objective.feed(y.numpy()).items()}
    feeds |= {step.seed: np.array(0)} if step.seed else {}
    feeds |= {FROZEN: np.zeros((), np.float32)} if step.norms else {}
    results = run(step.model, {"x": x.numpy()} | feeds | found.trained | found.statistics)
    return {name: results[output] for name, output in step.gradients.items()}


def assert_close(found, expected, tolerance=1e-4):
    """Each tensor is within `tolerance` of its own length. The floor serves gradients that are truly zero."""
    assert found.keys() == expected.keys()
    floor = 1e-3 * np.sqrt(sum((array**2).sum() for array in expected.values()))
    errors = {
        name: np.linalg.norm(found[name] - array) / max(np.linalg.norm(array), floor)
        for name, array in expected.items()
    }
    print(f"worst relative error {max(errors.values()):.1e}")
    assert max(errors.values()) <= tolerance, errors


def follow(name, module, model, optimizer, steps=50):
    """Both train on the same batches. The losses must agree, and so must the models that come out."""
    rate = {"sgd": 0.01, "adamw": 0.0005}[optimizer]
    settings = TrainingSettings(optimizer=optimizer, weight_decay=0.01, clip_norm=2.0)
    trainer = Trainer(model, settings, seed=0, provider="cpu", threads=1)
    module = copy.deepcopy(module).double().train()
    # Tracing in training mode moves the running statistics, so start from those in the file.
    stored = {key: torch.tensor(array) for key, array in parameters(model).statistics.items()}
    module.load_state_dict(stored, strict=False)
    nesterov = {"momentum": 0.9, "nesterov": True}
    kind, options = (torch.optim.SGD, nesterov) if optimizer == "sgd" else (torch.optim.AdamW, {})
    reference = kind(module.parameters(), rate, weight_decay=0.01, **options)
    torch.manual_seed(1)
    batches = [batch(name, size) for size in (8, 8, 8, 5)]
    losses = []
    for step in range(steps):
        x, y = batches[step % len(batches)]
        reference.zero_grad()
        loss = cross_entropy(module(wide(x)), y)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 2.0)
        reference.step()
        losses.append((trainer.gradient(Batch({"x": x.numpy()}, y.numpy())), loss.item()))
        trainer.update(rate)
    assert not trainer.warnings
    ours, theirs = np.transpose(losses)
    print(f"worst difference in loss {np.abs(ours - theirs).max():.1e}")
    assert theirs[-4:].sum() < theirs[:4].sum()
    np.testing.assert_allclose(ours, theirs, atol=5e-4)
    trained = write_back(model, {tensor.name: tensor.view(trainer.weights) for tensor in trainer.layout})
    x = x[: trained.graph.input[0].type.tensor_type.shape.dim[0].dim_value or None]
    [output] = run(trained, {"x": x.numpy()}).values()
    np.testing.assert_allclose(output, module.eval()(wide(x)).detach(), atol=5e-3)
