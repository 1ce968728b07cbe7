"""Compiles this package's kernels with numba, and caches them so that a bad cache costs one recompilation.

numba's own cache crashes on a damaged file, and does not notice when a kernel in another module changes.
Here each compiled kernel is one file, which starts with a checksum over its content and its source.
"""

import inspect
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast
from uuid import uuid4

import numba
import numpy as np
from numba.core import caching, serialize

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile with strict IEEE arithmetic, which gives the same bits on every CPU."""
    return _compile(function, fastmath=False)


def fast_kernel(function: F) -> F:
    """Compile with sums reordered and multiply-adds fused. NaN and infinity still behave."""
    return _compile(function, fastmath={"reassoc", "contract", "nsz", "arcp"})


def _compile(function: F, fastmath: bool | set[str]) -> F:
    compiled = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath)(function)
    with suppress(RuntimeError):  # No folder is writable, so every start compiles.
        compiled._cache = caching.FunctionCache(function)
        compiled._cache._cache_file = _CacheFiles(compiled, Path(compiled._cache.cache_path))
    return cast(F, compiled)


class _CacheFiles:
    """Replaces numba's index and data files. With no index, processes that start together cannot clash."""

    def __init__(self, compiled: Any, folder: Path) -> None:
        self._compiled, self._folder = compiled, folder

    def load(self, key: tuple[object, ...]) -> object:
        with suppress(OSError):
            checksum, _, content = self._path(key).read_bytes().partition(b"\n")
            if checksum == self._checksum(key, content):
                return pickle.loads(content)
        return None

    def save(self, key: tuple[object, ...], code: object) -> None:
        content, draft = serialize.dumps(code), self._folder / f"{uuid4().hex}.part"
        with suppress(OSError):  # A full disk must not stop training.
            try:
                draft.write_bytes(self._checksum(key, content) + b"\n" + content)
                draft.replace(self._path(key))
            finally:
                draft.unlink(missing_ok=True)

    def _path(self, key: tuple[object, ...]) -> Path:
        """The key starts with the argument types and the CPU. A new build overwrites the stale one."""
        fast = bool(self._compiled.targetoptions["fastmath"])
        variant = sha256(repr((key[:2], fast, sys.implementation.cache_tag)).encode()).hexdigest()[:16]
        return self._folder / f"{self._compiled.__module__}.{self._compiled.__name__}-{variant}.kernel"

    def _checksum(self, key: tuple[object, ...], content: bytes) -> bytes:
        sources = _sources(self._compiled, self._compiled.__module__.partition(".")[0], set())
        origin = repr((key[:2], numba.__version__, np.__version__, *sources))
        return sha256(origin.encode() + content).hexdigest().encode()


def _sources(value: Any, package: str, seen: set[object]) -> Iterator[object]:
    """Everything that numba compiles into a kernel: its bytecode, its constants and the kernels it calls.

    They are read from memory, because an upgrade may have replaced the files under a running daemon.
    """
    function = inspect.unwrap(value) if callable(value) else None
    if isinstance(function, FunctionType) and function.__module__.startswith(package):
        if function not in seen:
            seen.add(function)
            options = sorted(getattr(value, "targetoptions", {}).items())
            yield [(name, sorted(option) if isinstance(option, set) else option) for name, option in options]
            codes = list(_nested(function.__code__))
            names = [name for code in codes for name in code.co_names]
            used = [function.__globals__.get(name) for name in names]
            modules = [m for m in used if isinstance(m, ModuleType) and m.__name__.startswith(package)]
            used += [vars(module).get(name) for module in modules for name in names]
            used += [function.__defaults__, *(cell.cell_contents for cell in function.__closure__ or ())]
            yield from _sources((*names, *codes, *used), package, seen)
    elif isinstance(value, tuple):
        yield [list(_sources(item, package, seen)) for item in value]
    elif isinstance(value, CodeType):
        yield value.co_code, [item for item in value.co_consts if not isinstance(item, CodeType)]
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.tolist()
    else:
        yield getattr(value, "__name__", value)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for item in code.co_consts:
        if isinstance(item, CodeType):
            yield from _nested(item)
