"""Running a model as its users will: unchanged, on the CPU."""

from collections.abc import Mapping

import numpy as np
from onnx import ModelProto

from moniqua._util.arrays import Array, Floats, Layout
from moniqua.autodiff import with_weights_as_inputs
from moniqua.autodiff.lean import for_session
from moniqua.training.runtime import misfit, open_session, session_options, unloadable


class Predictor:
    def __init__(self, model: ModelProto, threads: int | None = None) -> None:
        options = session_options(threads)
        options.enable_cpu_mem_arena = False  # scoring is rare, so give its memory back
        data, self._fed = for_session(model)
        try:
            self._session = open_session(data, options)
        except Exception as error:  # the runtime's errors share no base class
            raise unloadable(error) from None
        self._output = self._session.get_outputs()[0].name

    def run(self, inputs: Mapping[str, Array], weights: Mapping[str, Array] | None = None) -> Array:
        """The model's first output."""
        try:
            output: Array = self._session.run([self._output], {**inputs, **self._fed, **(weights or {})})[0]
        except Exception as error:
            raise misfit(inputs, error) from None
        return output


class WeightsPredictor:
    """Runs one graph on any weights. It reads them in place, so scoring costs no copy and no new session."""

    def __init__(self, model: ModelProto, layout: Layout, threads: int | None = None) -> None:
        graph, self._variances = with_weights_as_inputs(model, [tensor.name for tensor in layout])
        self._predictor, self._layout = Predictor(graph, threads), layout

    def run(self, weights: Floats, inputs: Mapping[str, Array]) -> Array:
        views = {tensor.name: tensor.view(weights) for tensor in self._layout}
        return self._predictor.run(inputs, views | {name: np.abs(views[name]) for name in self._variances})
