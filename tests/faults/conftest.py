import os
import sys

import pytest


@pytest.fixture(autouse=True)
def _needs_root():
    if sys.platform != "linux" or os.geteuid():
        pytest.skip("test hosts and mounts need root on Linux")
