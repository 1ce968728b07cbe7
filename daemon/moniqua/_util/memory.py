"""Returns freed memory to the system. glibc would keep the pages of a node's temporary model copies."""

import ctypes
import sys
from contextlib import suppress

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for them


def _call_glibc(function: str, *arguments: int) -> None:
    if sys.platform == "linux":
        with suppress(AttributeError):  # musl has no such calls, and needs none
            getattr(ctypes.CDLL(None), function)(*arguments)


def trim() -> None:
    _call_glibc("malloc_trim", 0)


def keep_little() -> None:
    """For the whole process: large arrays get pages of their own, which go back when they are freed."""
    _call_glibc("mallopt", _MMAP_THRESHOLD, 2 << 20)
    _call_glibc("mallopt", _TRIM_THRESHOLD, 4 << 20)
