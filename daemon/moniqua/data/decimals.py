"""A kernel for the plain numbers that make up nearly all of a large log. cells.py reads every other form."""

import numpy as np

from moniqua._util.arrays import Array
from moniqua._util.jit import kernel

_PLUS, _MINUS, _ZERO, _SPACE, _SMALL_E, _LARGE_E = b"+-0 eE"
_FULL = 10**17  # Another digit would overflow the mantissa, and lies far below what float32 holds.
_POWERS = 10.0 ** np.arange(64)


@kernel
def read_decimals(codes: Array, starts: Array, ends: Array, mark: int, values: Array) -> None:
    """Fills in the cells that are empty, or like -12.5 or 1e-3. The other `values` are left as they are."""
    for row in range(len(values)):
        at, end = starts[row], ends[row]
        while at < end and codes[at] == _SPACE:
            at += 1
        if at == end:
            values[row] = np.nan
            continue
        sign = 1 - 2 * (codes[at] == _MINUS)
        at += (codes[at] == _MINUS) | (codes[at] == _PLUS)
        mantissa = digits = power = fraction = 0
        while at < end:
            digit = np.int64(codes[at]) - _ZERO
            if 0 <= digit <= 9:
                digits += 1
                if mantissa < _FULL:
                    mantissa, power = 10 * mantissa + int(digit), power - fraction
                else:
                    power += 1 - fraction
            elif codes[at] == mark and not fraction:
                fraction = 1
            else:
                break
            at += 1
        if at + 1 < end and (codes[at] == _SMALL_E or codes[at] == _LARGE_E):
            direction = 1 - 2 * (codes[at + 1] == _MINUS)
            at += 1 + ((codes[at + 1] == _MINUS or codes[at + 1] == _PLUS) and at + 2 < end)
            exponent = 0
            while at < end and _ZERO <= codes[at] <= _ZERO + 9 and exponent < len(_POWERS):
                exponent, at = 10 * exponent + codes[at] - _ZERO, at + 1
            power += direction * exponent
        if at == end and digits and abs(power) < len(_POWERS):
            values[row] = sign * (mantissa / _POWERS[-power] if power < 0 else mantissa * _POWERS[power])
