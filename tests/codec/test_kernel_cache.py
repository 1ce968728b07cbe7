"""A damaged or stale kernel cache costs one recompilation. Each start of the program is a process."""

import os
import subprocess
import sys

import pytest

from moniqua._util.jit import kernel

SOURCES = {
    "__init__": "",
    "constants": "import numpy as np\nSCALE = 2\nTABLE = np.array([100, 200])\nUNUSED = 0",
    "inner": """
from moniqua._util.jit import kernel
from toy.constants import SCALE
@kernel
def scaled(x):
    return x * SCALE
""",
    "__main__": """
from moniqua._util.jit import kernel
from toy import constants
from toy.inner import scaled
@kernel
def outer(x):
    return scaled(x) + constants.TABLE[1]
print(outer(3), "compiled" if outer.stats.cache_misses else "cached")
""",
}


@pytest.fixture
def toy(tmp_path):
    (tmp_path / "toy").mkdir()
    for name, text in SOURCES.items():
        (tmp_path / "toy" / f"{name}.py").write_text(text)
    return tmp_path / "toy"


def start(toy, copies=1, **variables):
    """What each of several processes that start together prints."""
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | variables
    command = [sys.executable, "-B", "-c", "import toy.__main__"]
    options = {"cwd": toy.parent, "env": environment, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, **options) for _ in range(copies)]
    return {process.communicate()[0].strip() for process in processes}


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_a_change_to_anything_that_a_kernel_uses_recompiles_it_and_nothing_else_does(toy):
    assert start(toy) == {"206 compiled"}
    edit(toy / "inner.py", "x * SCALE", "x + SCALE")
    assert start(toy) == {"205 compiled"}
    edit(toy / "constants.py", "SCALE = 2", "SCALE = 4")
    assert start(toy) == {"207 compiled"}
    edit(toy / "constants.py", "200", "300")
    assert start(toy) == {"307 compiled"}
    edit(toy / "constants.py", "UNUSED = 0", "UNUSED = 1")
    edit(toy / "inner.py", "@kernel", "# A new comment.\n@kernel")
    assert start(toy) == {"307 cached"}
    assert len(list(toy.glob("__pycache__/*"))) == 2


def test_processes_that_start_together_mend_a_cache_that_was_cut_short(toy):
    start(toy)
    for path in toy.glob("__pycache__/*"):
        os.truncate(path, path.stat().st_size // 2)
    assert "206 compiled" in start(toy, copies=3) <= {"206 compiled", "206 cached"}
    assert start(toy) == {"206 cached"}


def test_an_install_with_no_writable_folder_still_runs(toy):
    (toy / "__pycache__").touch()  # A file in the folder's place stops root too.
    assert start(toy, XDG_CACHE_HOME=str(toy / "inner.py"), HOME=str(toy / "inner.py")) == {"206 compiled"}


def double(x):
    return 2 * x


DAMAGE = {
    "empty": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "zeroed tail": lambda data: data[:-2000] + bytes(2000),
    "flipped bit": lambda data: data[:1000] + bytes([data[1000] ^ 1]) + data[1001:],
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_replaced(damage, tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    kernel(double)(1)
    [path] = tmp_path.glob("*/*")
    path.write_bytes(damage(path.read_bytes()))
    for misses in (1, 0):
        compiled = kernel(double)
        assert (compiled(4), len(compiled.stats.cache_misses)) == (8, misses)


def test_a_file_that_cannot_be_read_or_written_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    kernel(double)(1)
    [path] = tmp_path.glob("*/*")
    path.unlink()
    path.mkdir()
    assert kernel(double)(4) == 8
    assert list(tmp_path.glob("*/*")) == [path]
