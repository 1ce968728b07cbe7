"""Runs `moniqua` as a device whose gradients take FACTOR times as long, whatever their batch size.

    python -m benchmarks.race.slow FACTOR start ...

The extra time is spent computing. A node that slept would leave its share of the cores to the other nodes,
and that gain would hide what they lose by waiting for it.
"""

import hashlib
import sys
import time
from typing import Any

from moniqua.training.trainer import Trainer
from moniqua_cli.main import main

# Hashing this much releases the interpreter's lock, as a real gradient does, so gossip goes on meanwhile.
_BUSYWORK = bytes(2**16)


def slow_down(factor: float) -> None:
    gradient = Trainer.gradient

    def slowed(*arguments: Any, **options: Any) -> Any:
        start = time.thread_time()
        result = gradient(*arguments, **options)
        end = start + factor * (time.thread_time() - start)
        while time.thread_time() < end:
            hashlib.sha256(_BUSYWORK)
        return result

    Trainer.gradient = slowed


if __name__ == "__main__":
    slow_down(float(sys.argv.pop(1)))
    main()
