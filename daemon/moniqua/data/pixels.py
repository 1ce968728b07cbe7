"""Decoding one image to the size and the levels that a model takes."""

import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from moniqua._util.arrays import Array

MAX_PIXELS = 120_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_FULL_SCALES = (1, 255, 1023, 4095, 16383, 65535)
_NO_DATA = 1e30  # Float images mark a pixel that has no reading with NaN, or with a value past this.
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # Pillow's own weights for grey.


def open_image(file: str) -> Image.Image:
    image = Image.open(file, formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise ValueError(f"over {MAX_PIXELS:,} pixels")
    return image


def decode(image: Image.Image, shape: tuple[int, ...], levels: Sequence[float]) -> Array:
    """Pixels from 0 to 255. A deep image is mapped from `levels`, its black and white, and is not rounded."""
    height, width = shape[:2]
    if levels and (values := deep_values(image)) is not None:
        return _resized(np.nan_to_num((values - levels[0]) * (255 / (levels[1] - levels[0]))), shape)
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError("it has 32-bit pixels, and data.pixel_range does not say which are black and white")
    # JPEG can decode at 1/2 to 1/8 of its size. Twice the target leaves the filter enough to work on.
    image.draft(None, (2 * max(height, width),) * 2)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # as a viewer shows it: the colour under a clear pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB" if shape[2:] == (3,) else "L")
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)).reshape(shape)


def deep_values(image: Any) -> Array | None:
    """An image of over 8 bits as (height, width, channels), with NaN for no reading. Otherwise None."""
    if image.mode == "F" or image.mode.startswith("I"):
        values = _upright(image)[..., None]
        return np.where(np.abs(values) < _NO_DATA, values, np.nan)
    if not image.tile or not _DEEP_COLOUR.fullmatch(layout := _raw_mode(image.tile[0].args)):
        return None
    # Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it keeps the low one.
    other = layout[:-1] + (
        "L" if layout[-1] == "B" or (layout[-1] == "N" and sys.byteorder == "big") else "B"
    )
    low: Any = open_image(image.filename)
    with low:
        low.tile = [
            tile._replace(args=other if isinstance(tile.args, str) else (other, *tile.args[1:]))
            for tile in low.tile
        ]
        both: Array = 256 * _upright(image) + _upright(low)
    return both[..., :3]


def full_range(low: float, high: float) -> list[float]:
    """The range of a whole number of bits, if the values cover most of one. Otherwise it is their own."""
    for scale in _FULL_SCALES:
        if low >= 0 and high <= scale < 2 * (high - low):
            return [0, scale]
    return [low, high if high > low else low + max(1, abs(low))]


def _raw_mode(args: Any) -> str:
    return str(args[0] if isinstance(args, tuple) and args else args)


def _upright(image: Image.Image) -> Array:
    return np.asarray(ImageOps.exif_transpose(image), np.float64)


def _resized(values: Array, shape: tuple[int, ...]) -> Array:
    if values.shape[2] == 3 and shape[2:] != (3,):
        values = values @ _LUMA[:, None]
    planes = [
        Image.fromarray(plane).resize((shape[1], shape[0]), Image.Resampling.BILINEAR)
        for plane in np.moveaxis(values.astype(np.float32), 2, 0)
    ]
    pixels = np.stack([np.asarray(plane) for plane in planes], axis=2)
    return np.broadcast_to(pixels, (*shape[:2], 3)) if shape[2:] == (3,) else pixels.reshape(shape)
