import pytest

from moniqua.data.digits import write_digits
from moniqua.job.create import create_job


@pytest.fixture
def digits(tmp_path):
    return write_digits(tmp_path)[0]


@pytest.fixture
def make_job(tmp_path, digits):
    """Writes `job` in the test's folder."""
    return lambda *changes, model="mlp": create_job(tmp_path / "job", model, [digits], changes=changes)[0]
