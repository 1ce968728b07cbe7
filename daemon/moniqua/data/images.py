"""Folders of class folders of images. A picture is decoded when a batch first needs it."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from moniqua._util.arrays import Array
from moniqua.data.samples import MEMORY_BYTES, Loaded, Samples, row_bytes
from moniqua.errors import MoniquaError

MAX_PIXELS = 120_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".jfif")
_CLUTTER = ("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir")
_SURVEYED = 200  # how many pictures are read to choose a new job's size and colours
_DEFAULT_SIDE = 64
_DECODERS = min(4, os.cpu_count() or 1)
_SLOW_PIXELS = 50_000
_CACHE_OVERHEAD = 400  # bytes that Python spends on keeping one picture


def read_images(path: Path, shape: tuple[int, ...]) -> Samples:
    """`shape` is (height, width) for grey, or (height, width, channels)."""
    classes, files, labels, others = _listing(path)
    notes = []
    if others:
        notes.append(
            f"Skipped {len(others):,} file(s) that are not in a class folder or not of a known image type, "
            f"such as {others[0]}."
        )
    pictures = Pictures(files, shape, notes)
    return Samples(
        path,
        {"x": pictures},
        Loaded(np.array(labels)),
        classes,
        lambda row: f"folder {classes[labels[row]]!r}",
        notes,
        photos=True,
    )


def usual_shape(paths: list[Path]) -> tuple[int, ...]:
    """The pictures' own size if they all share a small one, with colour if any of them has it."""
    files = [file for path in paths for file in _listing(path)[1]]
    sizes, colour = set(), False
    for file in files[:: max(1, len(files) // _SURVEYED)]:
        try:
            with _open(file) as image:
                sizes.add(ImageOps.exif_transpose(image).size if max(image.size) <= _DEFAULT_SIDE else None)
                colour |= Image.getmodebase(image.mode) != "L"
        except Exception:  # Pillow's decoders raise many types. The reader counts this file later.
            continue
    width, height = (sizes.pop() if len(sizes) == 1 else None) or (_DEFAULT_SIDE, _DEFAULT_SIDE)
    return (height, width, 3) if colour else (height, width)


class Pictures:
    """Image files as rows of uint8. A row that cannot be decoded is black, and is marked in `broken`."""

    dtype = np.dtype(np.uint8)

    def __init__(self, files: list[str], shape: tuple[int, ...], notes: list[str]) -> None:
        self.shape = (len(files), *shape)
        self.broken = np.zeros(len(files), bool)
        self._files, self._notes, self._note = files, notes, ""
        self._cache: dict[int, Array] = {}
        self._slow = False
        self._lock = threading.Lock()

    def keep(self, rows: Array) -> "Pictures":
        return Pictures([self._files[row] for row in rows], self.shape[1:], self._notes)

    def __getitem__(self, rows: Array) -> Array:
        batch = np.zeros((len(rows), *self.shape[1:]), np.uint8)
        missing: dict[int, list[int]] = {}  # each row's places in the batch
        for at, row in enumerate(rows.tolist()):
            if row in self._cache:
                batch[at] = self._cache[row]
            else:
                missing.setdefault(row, []).append(at)
        # Pillow releases the GIL while it decodes, but threads pay off only for large photos.
        with ThreadPoolExecutor(_DECODERS) as pool:
            decoded = (pool.map if self._slow else map)(self._load, missing)
            for places, pixels in zip(missing.values(), decoded, strict=True):
                batch[places] = pixels
        return batch

    def _load(self, row: int) -> Array | int:
        try:
            with _open(self._files[row]) as image:
                self._slow = image.width * image.height > _SLOW_PIXELS
                pixels = _decode(image, self.shape[1:])
        except Exception as error:  # Pillow's decoders raise many types
            self._mark(row, error)
            return 0
        self._mark(row, None)  # a half-written file counts again once it is whole
        if len(self._cache) * (row_bytes(self) + _CACHE_OVERHEAD) < MEMORY_BYTES:
            self._cache[row] = pixels
        return pixels

    def _mark(self, row: int, error: Exception | None) -> None:
        if self.broken[row] == (error is not None):
            return
        with self._lock:
            self.broken[row] = error is not None
            if self._note in self._notes:
                self._notes.remove(self._note)
            if count := np.count_nonzero(self.broken):
                example = f"{self._files[row]} ({error})" if error else self._files[self.broken.argmax()]
                self._note = f"Skipped {count:,} image(s) that cannot be read, such as {example}."
                self._notes.append(self._note)


def _open(file: str) -> Image.Image:
    image = Image.open(file, formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise ValueError(f"over {MAX_PIXELS:,} pixels")
    return image


def _decode(image: Image.Image, shape: tuple[int, ...]) -> Array:
    height, width = shape[:2]
    # JPEG can decode at 1/2 to 1/8 of its size. Twice the target leaves the filter enough to work on.
    image.draft(None, (2 * max(height, width),) * 2)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # as a viewer shows it: the colour under a clear pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB" if shape[2:] == (3,) else "L")
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)).reshape(shape)


def _listing(path: Path) -> tuple[list[str], list[str], list[int], list[str]]:
    """Class names, image files, each file's class, and the files passed over."""
    classes: list[str] = []
    files, labels, others = [], [], []
    for entry in sorted(path.iterdir()):
        if _is_clutter(entry.name):
            continue
        if not entry.is_dir():
            others.append(str(entry))
            continue
        for file in _files_below(entry):
            if file.lower().endswith(_SUFFIXES):
                files.append(file)
                labels.append(len(classes))
            else:
                others.append(file)
        if labels and labels[-1] == len(classes):
            classes.append(entry.name)
    if not files:
        raise MoniquaError(
            f"{path} holds no .npy files and no class folders of images. Lay images out like "
            f"{path / 'cat' / '1.jpg'}, or give the path of one data file."
        )
    if "train" in classes and {"val", "valid", "validation", "test"} & set(classes):
        raise MoniquaError(f"{path} holds splits, not classes. Give one of them, like {path / 'train'}.")
    return classes, files, labels, others


def _files_below(folder: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not _is_clutter(name))
        yield from (f"{parent}{os.sep}{name}" for name in sorted(names) if not _is_clutter(name))


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER
