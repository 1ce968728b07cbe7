"""Recognising the numbers that loggers write for "no reading", such as -200, -999 and 65535.

A value is taken for a code only if it has one of the usual forms and lies apart from the column's readings.
"""

import re

import numpy as np

from moniqua._util.arrays import Array

_USUAL = re.compile(
    r"-?99+(\.9+)?|-9|-1|-[1-9]00+|-?(32767|65535|2147483647|4294967295)|-(127|128|32768|2147483648)"
    r"|-(777+|888+|273\.15)|-?(7777+|8888+|[67]999)|-?[\d.]+e\+[23]\d"
)
_APART = 3  # standard deviations from the nearest reading


def is_usual(value: float) -> bool:
    return bool(_USUAL.fullmatch(repr(float(value)).removesuffix(".0")))


def peeled(values: Array) -> tuple[Array, dict[float, int]]:
    """The values less those at either end that have a code's form, and how many there were of each."""
    found = {}
    for end in (np.min, np.max):
        while len(values) and is_usual(code := float(end(values))):
            rest = values[values != code]
            values, found[code] = rest, len(values) - len(rest)
    return values, found


def lies_apart(code: float, low: float, high: float, std: float, known: bool) -> bool:
    """Whether readings from `low` to `high` could not take this value. A `known` one is a code elsewhere."""
    gap = max(low - code, code - high)
    if code < -1 and low >= 0:  # The quantity is never negative.
        return known or gap > std / 2
    return gap > _APART * std and (known or gap > (high - low) / (2 if code < 0 else 1))
