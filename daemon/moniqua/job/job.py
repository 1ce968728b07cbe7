"""A job: the settings and starting model that every device of a fleet must share."""

import hashlib
import json
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
from onnx import ModelProto

from moniqua._util.arrays import Array, Floats, Layout
from moniqua._util.files import replacing, write_atomically
from moniqua.autodiff.lean import LARGE, Serialized
from moniqua.data import Dataset, Shard, Source, Spec, open_data
from moniqua.data.spec import write_metadata
from moniqua.errors import MoniquaError
from moniqua.job import model_files
from moniqua.job.settings import MAX_BYTES as MAX_SETTINGS_BYTES
from moniqua.job.settings import Settings
from moniqua.training.weights import read_weights

SETTINGS_FILE = "job.toml"
MODEL_FILE = "model.onnx"
TOKEN_FILE = "token"

# As bytes, a job is this header, its settings as JSON, and its model.
_HEADER = struct.Struct("<4sI")  # magic, length of the settings
_MAGIC = b"MQJ1"
MAX_BYTES = _HEADER.size + MAX_SETTINGS_BYTES + model_files.MAX_BYTES
_ADJUSTABLE = ("steps", "min_nodes")  # users may change these settings while a fleet runs


@dataclass(frozen=True, eq=False)
class Job:
    """The settings and the starting model. Nodes train together only if their jobs have one `identity`.

    A job is checked when it is made, and never changes. It owns the `model` that it is given, and records the
    data settings in its metadata, so that an export can be scored without the job.
    """

    settings: Settings
    model: ModelProto

    def __post_init__(self) -> None:
        write_metadata(self.model, self.settings.training.loss, self.settings.data)
        self.spec.check()
        self.class_weights()

    @classmethod
    def load(cls, folder: Path, lean: bool = False) -> "Job":
        """A `lean` job leaves its large tensors in the folder, which must then outlast it."""
        path = folder / SETTINGS_FILE
        try:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(MAX_SETTINGS_BYTES + 1)
        except OSError as error:
            raise MoniquaError(
                f"Cannot read {path}: {error.strerror}. Give the folder that `moniqua init` made."
            ) from None
        except UnicodeError:
            raise MoniquaError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        if not text.strip():
            raise MoniquaError(f"{path} is empty. Copy it again from the device that made the job.")
        settings = Settings.from_toml(text, str(path))
        return cls(settings, model_files.read_model(folder / MODEL_FILE, lean))

    def save(self, folder: Path) -> None:
        """job.toml is written last, so a folder that has it has a whole job."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise MoniquaError(f"Cannot make {folder}: {error.strerror}. Choose another folder.") from None
        with replacing(folder / MODEL_FILE) as draft, draft.open("wb") as file:
            file.writelines(Serialized(self.model))
        write_atomically(folder / SETTINGS_FILE, self.settings.to_toml().encode())

    def to_bytes(self) -> bytes:
        return b"".join(chain(*self.in_pieces()))

    def in_pieces(self) -> list[Iterable[bytes]]:
        """The bytes that a peer gets: the settings and then the model. Each part can be read many times."""
        # Defaults are left out, so that a release which lacks a setting can still take the job.
        settings = json.dumps(self.settings.stored(), ensure_ascii=False, separators=(",", ":")).encode()
        return [[_HEADER.pack(_MAGIC, len(settings)) + settings], Serialized(self.model)]

    @classmethod
    def from_bytes(cls, data: bytes, spill: Path | None = None) -> "Job":
        """With a path to `spill` a large model to, the job is lean, and needs that file."""
        source = "The job that a peer sent"
        try:
            magic, length = _HEADER.unpack_from(data)
            if magic != _MAGIC or length > MAX_SETTINGS_BYTES or len(data) > MAX_BYTES:
                raise ValueError
            end = _HEADER.size + length
            values = dict(json.loads(data[_HEADER.size : end]))
        except (struct.error, ValueError, TypeError, RecursionError):
            raise MoniquaError(
                f"{source} is damaged or too large. Run the same release of Moniqua on every device."
            ) from None
        settings = Settings.from_stored(values, source)
        if spill and len(data) > LARGE:
            write_atomically(spill, memoryview(data)[end:])
            return cls(settings, model_files.parse_model(spill, source))
        return cls(settings, model_files.parse_model(data[end:], source))

    @cached_property
    def identity(self) -> str:
        """A digest of all that devices must agree on. No later release may change it for a stored job."""
        values = self.settings.stored(without=_ADJUSTABLE)
        digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode())
        graph = hashlib.sha256()
        for piece in Serialized(self.model.graph):
            graph.update(piece)
        digest.update(graph.digest())
        for part in (*self.model.functions, *self.model.opset_import):
            digest.update(hashlib.sha256(part.SerializeToString(deterministic=True)).digest())
        return digest.hexdigest()

    @cached_property
    def spec(self) -> Spec:
        return Spec.of(self.model, self.settings.training.loss, self.settings.data)

    def with_changes(self, changes: Iterable[str]) -> "Job":
        model = ModelProto()
        model.CopyFrom(self.model)
        return Job(self.settings.with_changes(changes), model)

    def first_weights(self) -> tuple[Layout, Floats]:
        """What trains, and its values before the first step."""
        return read_weights(self.model, self.settings.training.freeze, self.settings.training.train)

    def open_data(self, source: Source, shard: Shard | None = None) -> Dataset:
        return open_data(source, self.spec, shard, self.settings.seed)

    def class_weights(self) -> Array | None:
        """One weight for each class. They come from the counts that `init` recorded, so devices agree."""
        wanted, data = self.settings.training.class_weights, self.settings.data
        if wanted == "none":
            return None
        if self.spec.loss == "squared-error":
            raise MoniquaError('Squared error has no classes. Set training.class_weights = "none".')
        counts = np.array(data.class_counts, np.float64)
        if wanted != "balanced":
            weights = np.array(wanted)
        elif self.spec.loss != "cross-entropy" and len(output := self.spec.output or ()) > 1 and 2 in output:
            # Training would take the weights of no and yes for those of the two masks.
            raise MoniquaError("With two masks a sample, list training.class_weights: one number for each.")
        elif not counts.any():
            raise MoniquaError(
                'class_weights = "balanced" needs data.class_counts. Make the job with --data, or list '
                "one weight for each class."
            )
        else:
            seen = np.maximum(counts, counts[counts > 0].min())  # an unseen class counts as the rarest
            if self.spec.multi_label:
                weights = np.maximum(data.samples - seen, 1) / seen
            else:
                weights = counts.sum() / (np.count_nonzero(counts) * seen)
        if len(weights) != (classes := len(data.classes) or len(counts) or len(weights)):
            key = "data.class_counts" if wanted == "balanced" else "training.class_weights"
            raise MoniquaError(f"{key} has {len(weights)} numbers for {classes} classes. Give one for each.")
        return weights.astype(np.float32)
