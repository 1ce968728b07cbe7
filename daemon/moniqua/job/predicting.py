"""An export's answers for data that need have no labels, as `moniqua predict` writes them."""

import csv
import io
import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
from onnx import ModelProto

from moniqua._util.arrays import Array
from moniqua._util.files import replacing
from moniqua.data import Source
from moniqua.data.given import Batches
from moniqua.data.opening import each_input
from moniqua.data.samples import Samples, row_bytes
from moniqua.data.sources import read_samples
from moniqua.errors import MoniquaError
from moniqua.job.answers import Answers
from moniqua.training.inference import Predictor

Columns = dict[str, Array]

_BATCH_BYTES = 1 << 18  # of inputs
_MOST_IN_A_BATCH = 4096
_TOKEN_BATCH = 8  # A token becomes far more than its own few bytes.
_CONFIDENCE_STEPS = 10_000


class Predictions:
    """The answers for every readable sample, in order, a batch at a time. `warnings` is whole at the end."""

    def __init__(self, model: ModelProto, source: Source, threshold: float | None = None) -> None:
        self._answers = Answers(model, threshold)
        self._spec, self._predictor = self._answers.spec, Predictor(model)
        self._parts = (
            source.read(False) if isinstance(source, Batches) else [read_samples(source, self._spec)]
        )
        self._path = source if isinstance(source, Path) else None
        self._most = source.samples if isinstance(source, Batches) else math.inf
        self.warnings, self.count = list(self._answers.warnings), 0

    def __iter__(self) -> Iterator[Columns]:
        before = 0
        for samples in self._parts:
            for rows, inputs in each_input(samples, self._spec, self._batch_size(samples)):
                columns = _places(samples, rows + before, self._spec.data.window)
                columns |= self._answers.of(self._outputs(inputs, len(rows)), inputs)
                wanted = int(min(len(rows), self._most - self.count))
                self.count += wanted
                yield {name: values[:wanted] for name, values in columns.items()}
                if self.count >= self._most:
                    return
            before += len(samples)
            self.warnings += samples.warnings
        if not self.count:
            raise MoniquaError(" ".join(["No sample can be read.", *self.warnings]))

    def write(self, file: IO[str]) -> Iterator[Columns]:
        """Writes each batch to a CSV file, and passes it on."""
        for number, columns in enumerate(self):
            if not number:
                file.write(",".join(map(_cell, columns)) + "\n")
            cells = [_cells(values, name == "confidence") for name, values in columns.items()]
            file.write("\n".join(map(",".join, zip(*cells, strict=True))) + "\n")
            yield columns

    def save(self, path: Path) -> Iterator[Columns]:
        """Like `write`. The file appears only once it is whole."""
        if self._path and path.exists() and path.samefile(self._path):
            raise MoniquaError(f"{path} is the data itself. Write the predictions to another file.")
        with (
            replacing(path) as draft,
            draft.open("w", encoding="utf-8", errors="replace", newline="") as file,
        ):
            yield from self.write(file)

    def _batch_size(self, samples: Samples) -> int:
        if self._spec.batch_size:
            return self._spec.batch_size
        if any(wanted.table_rows for wanted in self._spec.inputs):
            return _TOKEN_BATCH
        size = sum(map(row_bytes, samples.inputs.values())) * (
            max(self._spec.data.window, 1) if samples.table else 1
        )
        return min(max(_BATCH_BYTES // size, 4), _MOST_IN_A_BATCH)

    def _outputs(self, inputs: Columns, count: int) -> Array:
        size = self._spec.batch_size or count
        if size > count:  # The export fixed it, so a short batch is filled up with repeats.
            inputs = {name: np.resize(x, (size, *x.shape[1:])) for name, x in inputs.items()}
        outputs = self._predictor.run(inputs)
        return (outputs if outputs.shape[:1] == (size,) else outputs[None])[:count]


def _places(samples: Samples, rows: Array, window: int) -> Columns:
    """The columns that say which sample an answer is for. A window stands at its last row."""
    if samples.photos:
        return {"file": np.array([str(Path(samples.photos[row])) for row in rows.tolist()], object)}
    if not (log := samples.table):
        return {"row": rows}
    places = {"file": np.array(log.files, object)[log.file_of(rows)]} if log.files != [""] else {}
    places["row"] = log.lines[rows].astype(np.int64)
    if log.times:
        places["time"] = np.array(
            [time.decode(errors="replace").strip() for time in log.times[rows].tolist()], object
        )
    return places


def _cells(values: Array, share: bool) -> list[str]:
    """Numbers are written with the seven digits that float32 holds."""
    if share:
        found: list[str] = _shares()[np.rint(np.nan_to_num(values) * _CONFIDENCE_STEPS).astype(int)].tolist()
        return found
    if values.dtype.kind == "f":
        return ("%.7g\n" * len(values) % tuple(values.tolist())).split()
    if values.dtype.kind != "O":
        return list(map(str, values.astype(np.int64).tolist()))
    texts: list[str] = values.tolist()
    joined = "".join(texts)
    return list(map(cache(_cell), texts)) if any(mark in joined for mark in ',"\r\n') else texts


@cache
def _shares() -> Array:
    return np.array([f"{step / _CONFIDENCE_STEPS:.4f}" for step in range(_CONFIDENCE_STEPS + 1)], object)


def _cell(text: str) -> str:
    csv.writer(line := io.StringIO()).writerow([text, ""])
    return line.getvalue().removesuffix(",\r\n")
