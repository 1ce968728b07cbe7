"""Deciding once, from the sample tables, what a job does with each column."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from moniqua.data import cells
from moniqua.data.names import class_key, fold, listing, quoted
from moniqua.data.settings import Column
from moniqua.data.sheets import Block, Sheet
from moniqua.data.tables import labelled, no_labels
from moniqua.errors import MoniquaError

MAX_CATEGORIES = 64
_MAX_SPELLINGS = 4 * MAX_CATEGORIES  # several spellings may be one category
_USUAL_LABELS = ("label", "class", "target", "y")
_ID_NAME = re.compile(r"(.* )?(id|uuid|guid)|index|idx|row|serial( no| number)?|#|unnamed: \d+")
_TIME_NAME = re.compile(r"(.* )?(time|epoch|ts)( .*)?|t")  # which may also name a duration
_DATE_NAME = re.compile(r"(.* )?(time ?stamp|date|datetime)( .*)?")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIME = re.compile(
    rf"\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d\d?:\d\d|\d\d?[- ]{_MONTH}[- ,]+\d\d|{_MONTH}\.? \d\d?,? \d{{4}}"
)
_EPOCH_SECONDS = 1e9  # the year 2001
_MIN_RUN = 20  # a column with fewer rows could be in rising order by chance


def survey_columns(
    paths: Sequence[Path],
    label: Sequence[str],
    ignore: Collection[str] = (),
    keep: Collection[str] = (),
    width: int | None = None,
) -> tuple[list[str], list[Column]]:
    """The label columns, and a plan for each other one. `width` is how many inputs the model takes."""
    sheets = [Sheet(path, [*(label or _USUAL_LABELS), *ignore, *keep]) for path in paths]
    first = sheets[0]
    labels = [first.header[first.place(name)] for name in label or [_usual_label(first)]]
    ignored, kept = ({first.place(name) for name in names} for names in (ignore, keep))
    profiles = {
        name: _Profile(name, at in kept)
        for at, name in enumerate(first.header)
        if name not in labels and at not in ignored
    }
    rows = 0
    for sheet in sheets:
        label_places = [sheet.place(name) for name in labels]
        present = [p for p in profiles.values() if sheet.has(p.name)]
        places = [sheet.place(profile.name) for profile in present]
        for whole in sheet.blocks():
            block = labelled(whole, label_places)
            rows += len(block.rows)
            for profile, place in zip(present, places, strict=True):
                profile.add(sheet, block, place)
    if not rows:
        raise no_labels(first.path, labels[0])
    plans = {name: profile.plan() for name, profile in profiles.items()}
    if width is not None and width != sum(plan.width for plan in plans.values()):
        # The user's model may have inputs for the constant columns too.
        wider = {
            name: profiles[name].as_number() if plan.reason == "constant" else plan
            for name, plan in plans.items()
        }
        plans = wider if width == sum(plan.width for plan in wider.values()) else plans
    columns = [
        plans.get(name) or Column(name=name, use="ignore", reason="--ignore")
        for at, name in enumerate(first.header)
        # Spreadsheets save empty columns past the table's edge.
        if name not in labels
        and not (name == f"column {at + 1}" and name in plans and not profiles[name].filled)
    ]
    if not any(column.width for column in columns):
        raise MoniquaError(
            f"{first.path} has no column to learn from: {left_out(columns)}. Name one with --keep to use it."
        )
    return labels, columns


def left_out(columns: Sequence[Column]) -> str:
    return listing([f"{column.name} ({column.reason})" for column in columns if not column.width])


def _usual_label(sheet: Sheet) -> str:
    for name in _USUAL_LABELS:
        if sheet.has(name) and not (name == "y" and sheet.has("x")):  # beside x, y is a coordinate
            return name
    raise MoniquaError(
        f"Which column of {sheet.path} is the label? Name it with --label. It has {listing(sheet.header)}."
    )


class _Profile:
    """What one column holds, gathered a block at a time."""

    def __init__(self, name: str, wanted: bool) -> None:
        self.name, self._wanted = name, wanted
        self._numbers = self._words = self._times = 0
        self._mean = self._squares = 0.0
        self._low, self._high = np.inf, -np.inf
        self._rising = self._counting = True
        self._values: Counter[str] = Counter()
        self._first_word: MoniquaError | None = None
        self._digits = False

    @property
    def filled(self) -> int:
        return self._numbers + self._words

    def add(self, sheet: Sheet, block: Block, place: int) -> None:
        texts = block.columns[place]
        if len(self._values) <= _MAX_SPELLINGS:
            self._values.update(texts)
        elif self._words > _MAX_SPELLINGS and not self._numbers and not self._digits:
            return  # it is free text whatever follows, and parsing each cell is slow
        values = cells.numbers(texts, sheet.marks[place])
        words = np.flatnonzero(np.isinf(values))
        if len(words):
            self._words += len(words)
            example = texts[words[0]]
            error = sheet.bad_cell(block.rows[words[0]], place, example)
            self._first_word = self._first_word or error
            self._digits |= cells.is_number(example)  # a number, but ambiguous or too large
            self._times += len(words) * bool(_TIME.match(example.strip().lower()))
        if len(values := values[np.isfinite(values)]):
            steps = np.diff(values)
            self._rising &= bool((steps >= 0).all())
            self._counting &= bool((steps == 1).all())
            self._low, self._high = min(self._low, values.min()), max(self._high, values.max())
            # Merging means and squared deviations stays exact where the spread is tiny beside the mean.
            total, shift = self._numbers + len(values), values.mean() - self._mean
            self._squares += len(values) * (values.var() + shift**2 * self._numbers / total)
            self._mean += shift * len(values) / total
            self._numbers = total

    def plan(self) -> Column:
        if not self._wanted and (reason := self._useless()):
            return Column(name=self.name, use="ignore", reason=reason)
        codes = self._wanted and self._words  # in a kept column, 1, 2 and 2b are categories
        if (self._numbers >= self._words or self._digits) and not codes:
            return self.as_number()
        values = self._categories()
        if len(values) > MAX_CATEGORIES:
            raise MoniquaError(
                f"The column {quoted(self.name)} holds over {MAX_CATEGORIES} different texts, too many for "
                "a category. Turn it into numbers, or leave it out of --keep."
            )
        return Column(name=self.name, use="category", values=values)

    def as_number(self) -> Column:
        if self._first_word and (self._numbers or self._digits):
            raise self._first_word
        if self._first_word:
            return Column(name=self.name, use="category", values=self._categories())
        std = (self._squares / self._numbers) ** 0.5 if self._low < self._high else 1.0
        # Rounding to float32's nine digits makes the mean independent of the order of the sums.
        return Column(name=self.name, use="number", mean=float(f"{self._mean:.9g}"), std=float(f"{std:.6g}"))

    def _categories(self) -> list[str]:
        spellings = {
            class_key(cell): cell.strip()
            for cell, _ in reversed(self._values.most_common())
            if not cells.is_blank(cell)
        }
        return [spellings[key] for key in sorted(spellings)]

    def _useless(self) -> str:
        words = re.sub(r"[-.(\[]", " ", fold(re.sub(r"(?<=[a-z])(?=I[Dd]\b)", " ", self.name)))
        if not self.filled:
            return "empty"
        if 2 * self._times > self.filled:
            return "timestamp"
        if _ID_NAME.fullmatch(words):
            return "id"
        if self._words > self._numbers and not self._digits:
            distinct = len(self._categories())
            if distinct > MAX_CATEGORIES or (self.filled >= _MIN_RUN and 2 * distinct > self.filled):
                return "free text"
            return "constant" if distinct == 1 and self._words == self._values.total() else ""
        if self._words:
            return ""
        if self._low == self._high:
            return "constant"
        clocklike = _TIME_NAME.fullmatch(words), self._low >= _EPOCH_SECONDS
        rising = self._rising and self._numbers >= _MIN_RUN
        if _DATE_NAME.fullmatch(words) or all(clocklike) or (any(clocklike) and rising):
            return "timestamp"
        return "id" if self._counting and self._numbers >= _MIN_RUN else ""
