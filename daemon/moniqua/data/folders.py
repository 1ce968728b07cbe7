"""Listing the files in a folder of data."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".jfif")
_CLUTTER = ("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir")


def files_below(folder: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        yield from (f"{parent}{os.sep}{name}" for name in sorted(names) if not is_clutter(name))


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def natural_order(path: str) -> list[str | int]:
    """A key that sorts day2.csv before day10.csv."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", path))]
