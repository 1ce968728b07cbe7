"""The demo's data: 1,797 handwritten digits of 8 x 8 pixels. DIGITS-NOTICE gives their credit and licence."""

from importlib.resources import files
from io import BytesIO
from pathlib import Path

import numpy as np

from moniqua._util.files import write_atomically

NAMES = "digits-train.npz", "digits-test.npz"
_HELD_OUT_EVERY = 5


def write_digits(folder: Path) -> tuple[Path, Path]:
    """Write the training digits and the held-out fifth into an existing folder."""
    with files(__package__).joinpath("digits.npz").open("rb") as file, np.load(file) as digits:
        x, y = digits["x"], digits["y"]
    held_out = np.arange(len(y)) % _HELD_OUT_EVERY == 0
    paths = folder / NAMES[0], folder / NAMES[1]
    for path, rows in zip(paths, (~held_out, held_out), strict=True):
        content = BytesIO()
        np.savez(content, x=x[rows], y=y[rows])
        write_atomically(path, content.getvalue())
    return paths
