"""Reading a log's times, to find its usual step and its gaps."""

import re
import warnings
from collections.abc import Sequence

import numpy as np

from moniqua._util.arrays import Array
from moniqua.data import cells
from moniqua.data.faults import Fault
from moniqua.data.sheets import Block, Sheet

_SLACK = 1.5  # A step may be this many times the longest routine one, but a dropped row is a gap.
_ROUTINE_SHARE, _ROUTINE_STEPS = 0.9, 4  # Weekends and jitter are routine: they are common, and short.
_EPOCH_UNITS = ((1e17, 1e-9), (1e14, 1e-6), (1e11, 1e-3))  # Counts since 1970 of ns, of us and of ms.
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d([0-2]\d[0-5]\d([0-5]\d)?)?")
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d")
_DOTTED_TIME = re.compile(r"([01]?\d|2[0-3])\.[0-5]\d\.[0-5]\d")
_EITHER_ORDER = re.compile(r"\d\d?[-/.]\d\d?[-/.]\d")
_SPELLINGS = 4  # One column may mix this many, such as times with and without a fraction.


def pace(steps: Array) -> tuple[float, float]:
    """The usual one of these steps, and the longest that is no gap. Both are 0 if time never advances."""
    forward = steps[steps > 0]
    if not len(forward):
        return 0.0, 0.0
    usual = float(np.quantile(forward, 0.5, method="lower"))
    routine = np.quantile(forward[forward <= _ROUTINE_STEPS * usual], _ROUTINE_SHARE, method="lower")
    return float(f"{usual:.6g}"), float(f"{_SLACK * routine:.6g}")


def is_time_of_day(cell: str) -> bool:
    return bool(_TIME_OF_DAY.match(cell) or _DOTTED_TIME.fullmatch(cell))


class Clock:
    """The time of one file's rows: a column of numbers or of dates, or a date and a time side by side."""

    def __init__(self, sheet: Sheet, names: Sequence[str]) -> None:
        self._sheet, self.places = sheet, [sheet.place(name) for name in names]
        first = sheet.first_cells(self.places[0])
        compact = all(map(_COMPACT_DATE.fullmatch, first))
        self.numeric = len(self.places) == 1 and sheet.looks_numeric(self.places[0]) and not compact
        self._orders = [False, True] if first and _EITHER_ORDER.match(first[0]) else [False]  # day first?
        self._previous: Array = np.array(
            [np.nan] if self.numeric else [""], float if self.numeric else object
        )

    def written(self, block: Block) -> Array:
        """Each row's time as text."""
        texts: Array = block.texts[self.places[0]]
        for place in self.places[1:]:
            more = block.texts[place]
            if _DOTTED_TIME.fullmatch(more[0].strip()):
                more = np.array([cell.replace(".", ":") for cell in more], object)
            texts = texts + " " + more
        return texts

    def steps(self, block: Block) -> tuple[Array, Array]:
        """How long after the row before each row came, and whether its time can be read at all."""
        values = np.concatenate(
            [self._previous, block.numbers[self.places[0]] if self.numeric else self.written(block)]
        )
        self._previous = values[-1:].copy()
        times = _counted(values) if self.numeric else self._dated(values)
        return np.diff(times), ~np.isnan(times[1:])

    def bad_time(self, block: Block, at: int) -> Fault:
        place = self.places[0]
        cell = self.written(block)[at] if place in block.texts else ""
        fix = "Write it like 2024-03-01 14:05:00 or as a number, or name another column with --time"
        return Fault(
            self._sheet.path, int(block.rows[at]), "is not a time", fix, self._sheet.header[place], str(cell)
        )

    def _dated(self, texts: Array) -> Array:
        """01/02/2024 is read both ways. The right one is that in which the log runs on more evenly."""
        readings = {day_first: _seconds(texts, day_first) for day_first in self._orders}
        best = min(readings, key=lambda day_first: _unevenness(readings[day_first]))
        if len(readings) > 1:
            days = readings[best][np.isfinite(readings[best])].astype("datetime64[s]").astype("datetime64[D]")
            shown = (days - days.astype("datetime64[M]")).astype(int) >= 12  # No month has such a number.
            if shown.any() and len({_unevenness(times) for times in readings.values()}) > 1:
                self._orders = [best]
        return readings[best]


def _counted(values: Array) -> Array:
    values = np.where(np.isfinite(values), values, np.nan)
    size = np.nanmax(np.abs(values), initial=0)
    return values * next((unit for least, unit in _EPOCH_UNITS if size >= least), 1)


def _unevenness(times: Array) -> tuple[int, float]:
    steps = np.diff(times)
    usual, longest = pace(steps)
    return int(np.count_nonzero(~((steps >= 0) & (steps <= longest)))), usual


def _seconds(texts: Array, day_first: bool) -> Array:
    """Seconds since 1970, and NaN for a cell that is no time."""
    import pandas  # It is large, and only tables need it.

    seconds = np.full(len(texts), np.nan)
    left = np.flatnonzero(texts != "")
    for _ in range(_SPELLINGS):
        example = next((cell.strip() for cell in texts[left[:50]] if _is_dated(cell)), None)
        if example is None:
            break
        chosen, day = texts[left], "1970-01-01 " if _TIME_OF_DAY.match(example) else ""
        if day or chosen[0] != chosen[0].strip():
            chosen = np.array([day + cell.strip() for cell in chosen], object)
        with warnings.catch_warnings(action="ignore"):  # pandas warns of each guess that it makes.
            day_first &= bool(_EITHER_ORDER.match(example))
            form = pandas.tseries.api.guess_datetime_format(day + example, dayfirst=day_first) or "mixed"
            form = "ISO8601" if form.startswith("%Y-%m-%d") and "%p" not in form else form
            times = pandas.to_datetime(
                chosen, format=form, dayfirst=day_first, utc=True, errors="coerce", cache=False
            )
        seconds[left] = (times.tz_localize(None).to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        left = left[np.isnan(seconds[left])]
    return seconds


def _is_dated(cell: str) -> bool:
    return cells.is_time(cell) or bool(_COMPACT_DATE.fullmatch(cell.strip()))
