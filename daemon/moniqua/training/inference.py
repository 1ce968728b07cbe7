"""Running a model as its users will: unchanged, on the CPU."""

from collections.abc import Mapping

from onnx import ModelProto

from moniqua._util.arrays import Array
from moniqua.training.runtime import misfit, open_session, session_options, unloadable


class Predictor:
    def __init__(self, model: ModelProto, threads: int | None = None) -> None:
        options = session_options(threads)
        options.enable_cpu_mem_arena = False  # scoring is rare, so give its memory back
        try:
            self._session = open_session(model.SerializeToString(), options)
        except Exception as error:  # the runtime's errors share no base class
            raise unloadable(error) from None
        self._output = self._session.get_outputs()[0].name

    def run(self, inputs: Mapping[str, Array]) -> Array:
        """The model's first output."""
        try:
            output: Array = self._session.run([self._output], dict(inputs))[0]
        except Exception as error:
            raise misfit(inputs, error) from None
        return output
