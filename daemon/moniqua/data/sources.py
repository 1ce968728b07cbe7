"""The data formats, and how each is recognised and read.

To add a format, write a reader that returns `Samples` and give it a row in FORMATS. The checks, scaling,
shards and batches are the same for every format.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from moniqua.data.arrayfiles import is_idx, npy_files, read_idx, read_npy_folder, read_npz
from moniqua.data.folders import IMAGE_SUFFIXES, files_below
from moniqua.data.given import Batches, Source, require_labels
from moniqua.data.inputs import picture_shape
from moniqua.data.samples import Samples
from moniqua.data.sheets import SUFFIXES
from moniqua.data.spec import Spec
from moniqua.data.tables import read_table
from moniqua.errors import MoniquaError

_SAMPLED_FILES = 1000


class Format(NamedTuple):
    description: str
    matches: Callable[[Path], object]
    read: Callable[[Path, Spec], Samples]


def _read_photos(path: Path, spec: Spec) -> Samples:
    from moniqua.data.images import read_images  # Pillow is loaded only for photos

    return read_images(path, picture_shape(spec), spec.data.pixel_range, spec.needs_labels)


def _is_table(path: Path) -> bool:
    """A folder of photos may have a few tables beside them, so the commoner kind of file decides."""
    if not path.is_dir():
        return path.suffix.lower() in SUFFIXES
    names = [name.lower() for name in islice(files_below(path), _SAMPLED_FILES)]
    photos = sum(name.endswith(IMAGE_SUFFIXES) for name in names)
    return sum(name.endswith(SUFFIXES[:-1] if photos else SUFFIXES) for name in names) > photos


# The first format that matches a path reads it.
FORMATS = {
    "npy": Format("a folder of .npy files", lambda path: path.is_dir() and npy_files(path), read_npy_folder),
    "table": Format("a CSV or TSV table, or a folder of them", _is_table, read_table),
    "images": Format(
        "a folder of class folders",
        lambda path: path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES,
        _read_photos,
    ),
    "npz": Format("an .npz file", lambda path: path.suffix.lower() == ".npz", read_npz),
    "idx": Format("an IDX file", is_idx, read_idx),
}


def kind_of(path: Path) -> str:
    """The key in FORMATS of the data at `path`."""
    with reading(path):
        path.stat()
        if not (path.is_dir() or path.is_file()):
            raise MoniquaError(f"{path} is a pipe or a device. Save the data to a file first.")
        if path.is_file() and path.suffix.lower() == ".npy":
            raise MoniquaError(f"{path} is one array. Give the folder that holds x.npy and y.npy.")
        for kind, known in FORMATS.items():
            if known.matches(path):
                return kind
    *others, last = (known.description for known in FORMATS.values())
    raise MoniquaError(f"{path} is not data that Moniqua reads. Give {', '.join(others)} or {last}.")


def read_samples(source: Source, spec: Spec) -> Samples:
    if isinstance(source, Batches):
        return source.gathered(spec.needs_labels)
    if isinstance(source, Samples):
        require_labels(source, spec.needs_labels)
        return replace(source, warnings=[])  # each reading gathers its own warnings
    with reading(source):
        return FORMATS[kind_of(Path(source))].read(Path(source), spec)


@contextmanager
def reading(path: Source) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MoniquaError(
            f"Cannot read {error.filename or path}: {error.strerror}. Check the path and its permissions."
        ) from None
