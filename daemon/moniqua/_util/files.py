"""Users' paths, and writing a file so that a power cut leaves either the old one or the new one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from moniqua.errors import MoniquaError

Location: TypeAlias = str | os.PathLike[str]


def as_path(location: Location) -> Path:
    """Expands a leading ~, which no shell has done for a default or for a path from Python."""
    try:
        return Path(location).expanduser()
    except RuntimeError:
        raise MoniquaError(f"Cannot find the home folder that {location} is in. Give a full path.") from None


def require_absent(path: Path, fix: str) -> None:
    if os.path.lexists(path):
        raise MoniquaError(f"{path} already exists. {fix}")


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yields an empty draft to fill, which then takes the place of `path`."""
    real = Path(os.path.realpath(path))  # write through a symbolic link, and do not replace it
    draft = real.parent / f".{real.name}.part"
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):  # root could replace even /dev/null
            raise MoniquaError(f"{path} is a pipe or a device. Give the path of a file.")
        draft.unlink(missing_ok=True)
        draft.touch(mode, exist_ok=False)
        yield draft
        _sync(draft, os.O_RDWR)
        draft.replace(real)
        if os.name == "posix":  # the rename is only safe once the folder is synced too
            _sync(real.parent, os.O_RDONLY)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise MoniquaError(
            f"Cannot write {path}: {error.strerror}. Check that the folder exists, is writable and has room."
        ) from None


def write_atomically(path: Path, data: bytes | memoryview, mode: int = 0o666) -> None:
    with replacing(path, mode) as draft:
        draft.write_bytes(data)
