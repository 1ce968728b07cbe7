"""Deciding once, from the sample's labels, what a job predicts: its loss and its classes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from moniqua.data.cells import is_blank, is_number
from moniqua.data.labels import has_label
from moniqua.data.names import class_key, listing, quoted
from moniqua.data.samples import Samples, chunks, whole
from moniqua.data.spec import Shape, show_shape
from moniqua.data.targets import label_number, label_text, label_values
from moniqua.errors import MoniquaError
from moniqua.training.axes import squeezed
from moniqua.training.settings import LossName

MAX_CLASSES = 100_000
_MAX_SCATTERED_CLASSES = 50  # with more distinct, scattered whole numbers than this, the task is regression
_QUICK_TEST_LABELS = 1000
AMOUNTS_NOTE = "The labels are taken as amounts. If they are classes, add --set training.loss=cross-entropy."


@dataclass(frozen=True)
class Task:
    loss: LossName
    outputs: int | None  # how many the model needs, or None if the labels do not tell
    classes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def survey_labels(
    sets: Sequence[Samples], loss: LossName | None, classes: list[str], output: Shape | None
) -> Task:
    """`loss` and `classes` are what the user stated. `output` is None if the model gets a new head."""
    if prod(sets[0].labels.shape[1:]) == 1:
        return _single(sets, loss, classes, output)
    return _several(sets[0], loss, classes, output)


def _single(sets: Sequence[Samples], loss: LossName | None, classes: list[str], output: Shape | None) -> Task:
    if loss == "squared-error":
        return Task(loss, 1)
    amounts = Task("squared-error", 1, notes=[AMOUNTS_NOTE])
    if loss is None and not classes and _begins_with_fractions(sets[0]):
        return amounts
    counts: Counter[str] = Counter()
    for samples in sets:
        for _, raw in chunks(whole(samples.labels)):
            values, times = np.unique(raw, return_counts=True)
            for value, count in zip(values.tolist(), times.tolist(), strict=True):
                counts[label_text(value, samples)] += count
    if sets[0].table:
        del counts[""]  # A row with no label can still be part of a window.
    one_output = output is not None and not squeezed(output)
    if loss is None and not classes and _are_amounts(counts, output, one_output):
        return amounts
    loss = loss or ("binary-cross-entropy" if one_output else "cross-entropy")
    soft = loss == "binary-cross-entropy" and not classes and all(0 <= label_number(t) <= 1 for t in counts)
    if soft and len(counts) > 2:
        return Task(loss, 1)
    notes: list[str] = []
    classes = classes or _classes(counts, sets[0], notes)
    if loss == "cross-entropy":
        return Task(loss, len(classes), classes, notes)
    if len(classes) > 2 and not one_output:
        raise MoniquaError(
            f"binary-cross-entropy takes two classes, but the labels have {listing(classes)}. "
            "Use cross-entropy, or give one label column of 0 and 1 for each class."
        )
    return Task(loss, 1 if len(classes) == 2 else len(classes), classes, notes)


def _begins_with_fractions(samples: Samples) -> bool:
    """A quick test for regression, since counting the labels is slow where every one differs."""
    if samples.labels.dtype.kind != "f":
        return False
    rows = np.arange(min(len(samples), _QUICK_TEST_LABELS))
    values = np.unique(samples.labels.keep(rows)[rows])
    return bool(np.count_nonzero(values[np.isfinite(values)] % 1) > 3)


def _are_amounts(counts: Counter[str], output: Shape | None, one_output: bool) -> bool:
    values = np.array([label_number(text) for text in counts])
    values = values[np.isfinite(values)]
    if 2 * len(values) <= len(counts) or len({class_key(text) for text in counts}) == 2:
        return False
    if (values % 1).any():
        return True
    if output is not None:
        return one_output and len(counts) > 2
    dense = values.min() in (0, 1) and values.max() < 2 * len(values) and counts.total() >= 2 * len(values)
    return len(values) > _MAX_SCATTERED_CLASSES and not dense


def _classes(counts: Counter[str], samples: Samples, notes: list[str]) -> list[str]:
    spellings: dict[str, str] = {}
    for text, _ in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        if (usual := spellings.setdefault(class_key(text), text)) != text and len(notes) < 3:
            notes.append(f"The label {quoted(text)} is taken as {quoted(usual)}.")
    # A missing label is not a class. It is left out here, so that the later check reports its row.
    missing = {key for key in spellings if is_blank(key) or key in ("inf", "-inf")}
    if not all(is_number(key) for key in spellings.keys() - missing):
        missing &= {"", "nan"}  # among names, "none" is a name too
    spellings = {key: text for key, text in spellings.items() if key not in missing}
    if len(spellings) > MAX_CLASSES:
        raise MoniquaError(
            f"{samples.origin} has over {MAX_CLASSES:,} different labels. Check the label column."
        )
    if not all(key.isascii() and key.removeprefix("-").isdigit() and len(key) < 19 for key in spellings):
        return [spellings[key] for key in sorted(spellings)]
    numbers = sorted(map(int, spellings))
    if numbers[:1] == [0] and len(numbers) <= numbers[-1] < 1.5 * len(numbers):
        # The labels count from 0 with a few gaps. Filling the gaps keeps output i as class i.
        gaps = sorted(set(range(numbers[-1])) - set(numbers))
        notes.append(f"The sample lacks the label {listing([str(gap) for gap in gaps])}, kept as a class.")
        numbers = list(range(numbers[-1] + 1))
    return [str(number) for number in numbers]


def _several(samples: Samples, loss: LossName | None, classes: list[str], output: Shape | None) -> Task:
    shape = squeezed(samples.labels.shape[1:])
    binary = one_hot = mask = True
    for _, raw in chunks(whole(samples.labels)):
        values = label_values(raw, samples).reshape(len(raw), -1)
        values = values[has_label(raw).all(axis=1)] if samples.table else values
        binary &= bool(np.isin(values, (0, 1)).all())
        one_hot &= binary and len(shape) == 1 and bool((values.sum(axis=1) == 1).all())
        mask &= len(shape) > 1 and bool(np.isin(values, (0, 255)).all())
    if output is not None and len(squeezed(output)) == len(shape) + 1:
        return Task(loss or "cross-entropy", len(classes) or None, classes)  # one class at each position
    if output is None and len(shape) > 1:
        raise MoniquaError(
            f"{samples.origin}: each label has shape {show_shape(shape)}, but a built-in model or a new head "
            "gives one row of outputs a sample. Use your own model, with --classes if its head is new."
        )
    if loss is None:
        loss = "cross-entropy" if one_hot else "binary-cross-entropy" if binary or mask else "squared-error"
    return Task(loss, shape[0] if len(shape) == 1 else None, classes)
