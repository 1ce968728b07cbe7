"""Chooses how a node computes its gradients, on its first batch.

The portable graph on the CPU is the reference. Anything else, a GPU or the CPU's blocked kernels, must
reproduce its loss and every tensor's gradient before it may train.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from math import inf, isclose, isfinite
from timeit import repeat

import numpy as np
from onnx import helper

from moniqua._util.arrays import Array, Floats, Layout
from moniqua.autodiff import Forms, StepGraph
from moniqua.errors import MoniquaError
from moniqua.training.optimizers import length
from moniqua.training.products import reorder_products
from moniqua.training.providers import short_name
from moniqua.training.runtime import (
    CPU,
    Provider,
    misfit,
    open_session,
    reason,
    session_options,
    small_model,
    unloadable,
)
from moniqua.training.step import Step

_NCHWC = "com.microsoft.nchwc"
# Rounding flips a few ReLUs and pooling ties, which moves a deep network's gradients by far more than
# float32's precision. A wrong kernel is off by tens of percent.
_TOLERANCE = 0.03
_FLOOR = 1e-4  # An error below this share of the whole gradient's length counts as rounding noise.
_SHORT_STEP_SECONDS = 3e-4
_SHORT_STEP_PRODUCTS = 5_000_000  # weights times samples; with more, a step cannot be that short


class CheckFailedError(Exception):
    """A provider or a fast form disagrees with the reference. The message says how."""


class NotFiniteError(Exception):
    """The batch gives no finite gradient, so it cannot tell a right provider from a wrong one."""


@dataclass(frozen=True)
class Choice:
    step: Step
    warnings: list[str]
    transfer_share: float | None = None


class Selection:
    """Builds and compares the candidate steps on one batch. It never changes the live weights."""

    def __init__(
        self,
        graph: Callable[[Forms], StepGraph],
        layout: Layout,
        weights: Floats,
        feed: Mapping[str, Array],
        batch_size: int,
        threads: int | None,
        repeatable: bool = False,
    ) -> None:
        self._graph, self._repeatable = graph, repeatable
        self._portable = Forms(batch_size=batch_size)
        self._layout, self._live, self._feed, self._threads = layout, weights, feed, threads

    def choose(self, accelerators: Sequence[Provider], required: bool) -> Choice:
        """The first accelerator that passes, or else the CPU unless an accelerator is `required`."""
        warnings: list[str] = []
        for provider in accelerators:
            try:
                return self._accelerated(provider, required, warnings)
            except CheckFailedError as error:
                problem = f"The provider {short_name(provider.name)} failed its start-up check: {error}."
                if required:
                    raise MoniquaError(f"{problem} Check its driver, or use --provider cpu.") from None
                warnings.append(f"{problem} It is not used.")
        return Choice(self._on_cpu(warnings), warnings)

    def _on_cpu(self, warnings: list[str]) -> Step:
        graph = self._graph(Forms(nchwc_block(), self._portable.batch_size, sparse_tables=True))
        reorder_products(graph, self._layout, self._portable.batch_size)
        if not any(node.domain == _NCHWC for node in graph.model.graph.node):
            return self._on_useful_threads(graph)
        try:
            return self._checked(graph, CPU)
        except CheckFailedError as error:
            warnings.append(f"Convolutions run slowly: their fast form failed its check ({error}).")
            return self._plain(self._graph(self._portable))

    def _accelerated(self, provider: Provider, required: bool, warnings: list[str]) -> Choice:
        step = self._checked(self._graph(self._portable), provider)
        seconds = _seconds(lambda: step.run(self._feed, 0))
        if not required:
            on_cpu = self._on_cpu([])
            self._run_on_cpu(on_cpu)
            slowdown = seconds / _seconds(lambda: on_cpu.run(self._feed, 0))
            # Where the GPU has no driver, WebGPU can land on a software adapter without saying so.
            if slowdown > 1 and provider.device is not None:
                raise CheckFailedError(f"a step takes {slowdown:.1f} times as long as on the CPU")
            if slowdown > 1:
                warnings.append(f"A step takes {slowdown:.1f} times as long as it would with --provider cpu.")
        return Choice(step, warnings, min(self._transfer_seconds(provider) / seconds, 1.0))

    def _on_useful_threads(self, graph: StepGraph) -> Step:
        """Run a very short step on one thread, because waking a worker would cost more than it saves."""
        small = self._live.size * self._portable.batch_size < _SHORT_STEP_PRODUCTS
        # Rounding depends on the threads, so a run that must repeat cannot let a timing choose them.
        if self._threads != 1 and small and not self._repeatable:
            step = self._plain(graph, threads=1)
            self._run_on_cpu(step)
            if _seconds(lambda: step.run(self._feed, 0)) < _SHORT_STEP_SECONDS:
                return step
        return self._plain(graph)

    def _plain(self, graph: StepGraph, threads: int | None = None) -> Step:
        try:
            return Step(graph, self._layout, CPU, threads or self._threads)
        except Exception as error:  # the runtime's errors share no base class
            raise unloadable(error) from None

    @cached_property
    def _weights(self) -> Floats:
        return self._live.copy()  # gossip may change the live ones between two runs

    @cached_property
    def _reference(self) -> tuple[float, Floats]:
        return self._run_on_cpu(self._plain(self._graph(self._portable)))

    def _run_on_cpu(self, step: Step) -> tuple[float, Floats]:
        try:
            return self._run(step)
        except Exception as error:
            raise misfit(self._feed, error) from None

    def _run(self, step: Step) -> tuple[float, Floats]:
        out = np.zeros_like(self._weights)
        step.bind(self._weights, out)
        return step.run(self._feed, 0), out

    def _checked(self, graph: StepGraph, provider: Provider) -> Step:
        expected_loss, expected = self._reference
        if not isfinite(expected_loss + length(expected)):
            raise NotFiniteError
        try:
            step = Step(graph, self._layout, provider, self._threads)
            loss, found = self._run(step)
        except Exception as error:
            raise CheckFailedError(reason(error)) from None
        if not isclose(loss, expected_loss, rel_tol=_TOLERANCE / 10, abs_tol=_FLOOR):
            raise CheckFailedError(f"its loss is {loss:.6g}, not {expected_loss:.6g}")
        trained = sum(tensor.size for tensor in self._layout if tensor.trained)
        floors = {True: _FLOOR * length(expected[:trained]), False: _FLOOR * length(self._weights[trained:])}
        found -= expected
        for tensor in self._layout:
            error_size, size = (length(tensor.view(values).reshape(-1)) for values in (found, expected))
            if not error_size <= _TOLERANCE * size + floors[tensor.trained]:
                raise CheckFailedError(f"`{tensor.name}` is off by {error_size / size if size else inf:.0%}")
        return step

    def _transfer_seconds(self, provider: Provider) -> float:
        """The time of a graph that takes every tensor to the device, negates it, and brings it back."""
        feed = {f"in{i}": tensor.view(self._weights).reshape(-1) for i, tensor in enumerate(self._layout)}
        model = small_model([helper.make_node("Neg", [name], [f"{name}/out"]) for name in feed])
        session = open_session(model, session_options(self._threads), provider)
        return _seconds(lambda: session.run(None, feed))


def _seconds(work: Callable[[], object]) -> float:
    return min(repeat(work, number=1, repeat=3))


@cache
def nchwc_block() -> int:
    """The channels in a block of the CPU's blocked kernels, or 0 where the runtime has none."""
    model = small_model([helper.make_node("ReorderInput", ["x"], ["blocked"], domain=_NCHWC)])
    try:  # the operator pads its input's channels to a whole block
        (blocked,) = open_session(model, session_options(1)).run(None, {"x": np.zeros((1, 4, 1, 1), "f")})
    except Exception:
        return 0
    return int(blocked.shape[1]) if blocked.shape[1] > 4 else 0
