"""Dates and times of day as seconds, a column at a time.

Cells that differ only in their digits have one layout. Each layout is worked out once, and then its cells'
digits are summed by one matrix product.
"""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from moniqua._util.arrays import Array
from moniqua.data.grid import distinct

ORDERS = ("mdY", "dmY", "Ymd")  # how three short numbers may make a date
_FIELDS = "YmdHMSfzy"  # As in strftime. The last two are the hours and minutes of the time zone.
_MONTHS = re.compile(r"\b(?:(jan)|(feb)|(mar)|(apr)|(may)|(jun)|(jul)|(aug)|(sep)|(oct)|(nov)|(dec))")
_COMPACT = re.compile(
    r" *(?P<Y>0000)(?P<m>00)(?P<d>00)([t _]?(?P<H>00):?(?P<M>00)(:?(?P<S>00)(\.(?P<f>0+))?)?z?)? *"
)
_CLOCK = re.compile(
    r"((?<=0[ t_])(?=00?[.-]00[.-]00)|(?=00?:))(?P<H>00?).(?P<M>00)([:.-](?P<S>00)([.,:](?P<f>0+))?)?"
    r" *(?P<half>[ap](?=\.?m))?(\.?m\.?)? *(utc|gmt)?((?P<sign>[-+])(?P<z>00):?(?P<y>00)?)?"
)
_MOST_LAYOUTS = 5000  # A column with more is no column of times.


class _Layout(NamedTuple):
    weights: Array  # from a cell's digits to its fields
    given: Array  # what is added to those, such as a month that is written as a word
    half: str  # "a" or "p" on a 12-hour clock


def seconds(texts: Array, order: str) -> Array:
    """Since 1970, with NaN for a cell that is no time. `order` applies where the cell leaves it open."""
    codes = texts.view(np.uint8).reshape(len(texts), -1)
    digits = codes - np.uint8(ord("0"))
    digits *= digits < 10
    positions, shapes = distinct((codes - digits).view(texts.dtype)[:, 0])
    times = np.full(len(texts), np.nan)
    groups = np.split(np.argsort(positions, kind="stable"), np.cumsum(np.bincount(positions))[:-1])
    for shape, rows in zip(shapes[:_MOST_LAYOUTS], groups, strict=False):
        if layout := _layout(_bytewise(shape), order):
            chosen = digits.take(rows, axis=0)[:, : len(layout.weights)]
            times[rows] = _combined(
                layout.weights.T @ chosen.T.astype(np.float32) + layout.given, layout.half
            )
    return times


def _bytewise(shape: str) -> str:
    """One character for each byte. Some systems put a narrow space before AM."""
    return "".join(chr(code) if code < 128 else " " for code in shape.encode()).lower()


@lru_cache(_MOST_LAYOUTS)
def _layout(shape: str, order: str) -> _Layout | None:
    """`shape` is a cell in lower case, with each digit turned into 0."""
    found = _COMPACT.fullmatch(shape) or _CLOCK.search(shape)
    groups = found.groupdict() if found else {}
    spans = {name: found.span(name) for name in _FIELDS if found and groups.get(name)}
    given = dict.fromkeys(_FIELDS, 0)
    if "Y" not in spans:
        rest = shape[: found.start()].ljust(found.end()) + shape[found.end() :] if found else shape
        numbers = [number.span() for number in re.finditer("0+", rest)]
        lengths = [end - start for start, end in numbers]
        if month := _MONTHS.search(rest):
            names, given["m"] = (
                "Yd" if lengths[:1] == [4] else "dY"[: max(1, len(numbers))],
                month.lastindex or 0,
            )
        elif lengths[:1] == [4]:
            names = "Ymd"[: max(2, len(numbers))]
        else:
            names = "" if found and not numbers else "dmY" if lengths[2:] == [4] and order == "Ymd" else order
        if len(names) != len(numbers) or max(lengths, default=0) > 4:
            return None
        spans |= dict(zip(names, numbers, strict=True))
        given["Y"] = 1972 if "Y" not in spans else 2000 if spans["Y"][1] - spans["Y"][0] < 4 else 0
        given |= {name: given[name] or 1 for name in "md" if name not in spans}
    weights = np.zeros((len(shape), len(_FIELDS)), np.float32)
    for name, (start, end) in spans.items():
        powers = -np.arange(1, end - start + 1) if name == "f" else np.arange(end - start)[::-1]
        weights[start:end, _FIELDS.index(name)] = 10.0**powers
    weights[:, -2:] *= -1 if groups.get("sign") == "-" else 1
    return _Layout(weights, np.array([*given.values()], np.float32)[:, None], groups.get("half") or "")


def _combined(fields: Array, half: str) -> Array:
    year, month, day, hour, minute, second, fraction, zone_hours, zone_minutes = fields
    hour = hour % 12 + 12 * (half == "p") if half else hour
    months = (12 * (year - 1970) + month - 1).astype(np.int64)
    firsts = np.arange(low := months.min(), months.max() + 2).astype("datetime64[M]").astype("datetime64[D]")
    days = firsts.astype(np.int64)[months - low] + day.astype(np.int64) - 1
    real = (month >= 1) & (month <= 12) & (day >= 1) & (days < firsts.astype(np.int64)[months - low + 1])
    real &= (hour <= 24) & (minute < 60) & (second <= 60)
    within = 3600 * (hour - zone_hours) + 60 * (minute - zone_minutes) + second
    return np.where(real, 86400.0 * days + within + fraction, np.nan)
