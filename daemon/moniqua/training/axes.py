"""Which axis of a model's output holds the classes. Shapes here are one sample's, without the batch."""

from collections.abc import Sequence
from typing import TypeVar

Side = TypeVar("Side", bound=int | None)  # None stands for an axis of any length


def class_axis(output: Sequence[int | None], target: Sequence[int]) -> int | None:
    """The axis of the output that class numbers of the shape `target` index, or None if they fit none."""
    for axis in likely_axes(output):
        if fits(squeezed(target), squeezed([*output[:axis], *output[axis + 1 :]])):
            return axis
    return None


def likely_axes(output: Sequence[int | None]) -> list[int]:
    """Where shapes leave a doubt, images have their classes first and sequences have them last."""
    axes = [0, len(output) - 1] if len(output) > 2 else [len(output) - 1, 0]
    return axes if output else []


def fits(have: Sequence[int], want: Sequence[int | None]) -> bool:
    return len(have) == len(want) and all(b in (a, None) for a, b in zip(have, want, strict=True))


def squeezed(shape: Sequence[Side]) -> tuple[Side, ...]:
    return tuple(side for side in shape if side != 1)
