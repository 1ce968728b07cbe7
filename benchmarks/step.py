"""Time one training step against PyTorch on the same model, weights and batch. Needs torch and onnxscript.

A step is the forward pass, the backward pass and SGD with momentum. Moniqua also clips its gradient, as it
does by default, and PyTorch is spared that work. "Tuned" is PyTorch with the fused optimizer, flushed
denormals and the faster of its two memory formats; --compile lets it use torch.compile as well.
The contenders take turns, and each figure is the median step. On one thread that is CPU time, which other
programs disturb less.
"""

import argparse
import copy
import logging
import math
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch

from moniqua._util.arrays import Batch
from moniqua.training import builtin
from moniqua.training.settings import TrainingSettings
from moniqua.training.trainer import Trainer
from step_models import CASES, CLASSES, VOCABULARY, Case

RATE = 1e-4  # so small that no side fits the batch and moves on to other arithmetic
TURNS = 5

Step = Callable[[], float]


def onnx_twin(case: Case, module: torch.nn.Module, x: torch.Tensor, path: Path) -> onnx.ModelProto:
    """An ONNX model that computes what `module` does."""
    if case.builtin:
        model = builtin.build(case.builtin, case.batch[1:], CLASSES, seed=0)
        tensors = [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
        for tensor, stored in zip(tensors, model.graph.initializer, strict=True):
            tensor.copy_(torch.tensor(onnx.numpy_helper.to_array(stored)))
        return model
    if not path.exists():
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                copy.deepcopy(module).eval(),
                (x,),
                path,
                input_names=["x"],
                dynamic_shapes=[{0: "batch"}],
                optimize=False,
                verbose=False,
            )
    return onnx.load(path)


def moniqua_step(model: onnx.ModelProto, batch: Batch, threads: int, provider: str) -> Step:
    trainer = Trainer(model, TrainingSettings(), seed=0, provider=provider, threads=threads)

    def step() -> float:
        loss = trainer.gradient(batch)
        trainer.update(RATE)
        return loss

    trainer.prepare(batch)
    for warning in trainer.warnings:
        print(warning)
    return step


def torch_step(
    module: torch.nn.Module,
    x: torch.Tensor,
    y: torch.Tensor,
    tuned: bool = False,
    channels_last: bool = False,
    compiled: bool = False,
) -> Step:
    module = copy.deepcopy(module)
    if channels_last:
        module, x = module.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(module.parameters(), RATE, momentum=0.9, fused=tuned or None)
    forward = torch.compile(module) if compiled else module

    def step() -> float:
        torch.set_flush_denormal(tuned)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(forward(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def median_seconds(steps: list[Step], seconds: float, clock: Callable[[], float]) -> list[float]:
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(TURNS):
        for step, taken in zip(steps, times, strict=True):
            time.sleep(0.02)  # the last contender's workers stop spinning
            end = clock() + seconds / TURNS
            while (start := clock()) < end:
                step()
                taken.append(clock() - start)
    return [statistics.median(taken) for taken in times]


def measure(name: str, threads: int, exports: Path, options: argparse.Namespace) -> str:
    case = CASES[name]
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    module = case.module()
    x = torch.randint(VOCABULARY, case.batch) if case.tokens else torch.randn(case.batch)
    y = torch.randint(CLASSES, case.batch[:1])
    model = onnx_twin(case, module, x, exports / f"{name}.onnx")
    formats = [False, True] if x.ndim == 4 else [False]
    steps = [
        moniqua_step(model, Batch({"x": x.numpy()}, y.numpy()), threads, options.provider),
        torch_step(module, x, y),
        *(torch_step(module, x, y, True, last) for last in formats),
        *([torch_step(module, x, y, True, formats[-1], compiled=True)] if options.compile else []),
    ]
    losses = np.array([step() for step in steps])
    if not math.isclose(losses.min(), losses.max(), rel_tol=1e-4):
        raise SystemExit(f"{name}: the contenders do not compute the same loss: {losses}")
    clock = time.thread_time if threads == 1 and options.provider == "cpu" else time.perf_counter
    ours, eager, *others = (1000 * seconds for seconds in median_seconds(steps, options.seconds, clock))
    tuned = min(eager, *others)
    verdict = "met" if ours <= min(tuned, case.target * eager) else "missed"
    return (
        f"| {name} | {threads} | {ours:.3g} | {eager:.3g} | {tuned:.3g} "
        f"| {ours / eager:.2f} | {ours / tuned:.2f} | {case.target} and 1: {verdict} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=1.0, help="of timing for each contender")
    parser.add_argument("--provider", default="cpu", help="Moniqua's; PyTorch stays on the CPU")
    parser.add_argument("--compile", action="store_true", help="needs a C++ compiler and some minutes")
    parser.add_argument("--exports", type=Path, help="a folder that keeps the exported models between runs")
    options = parser.parse_args()
    print("| model | threads | Moniqua ms | eager ms | tuned ms | / eager | / tuned | targets |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        exports = options.exports or Path(scratch)
        exports.mkdir(parents=True, exist_ok=True)
        for name in options.models:
            for threads in options.threads:
                print(measure(name, threads, exports, options), flush=True)


if __name__ == "__main__":
    main()
