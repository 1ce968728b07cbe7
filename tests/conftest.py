import pytest
from click.testing import CliRunner
from testbed.lab import Lab

from moniqua_cli.main import main


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        yield lab
    logs = {path.name: path.read_text() for path in sorted(tmp_path.glob("*.log"))}
    for name, text in logs.items():  # shown if the test fails
        print(f"--- {name}\n{text[-4000:]}")
    assert not [name for name, text in logs.items() if "Traceback" in text]


@pytest.fixture(scope="session")
def cli():
    """Runs a command other than `start` in this process, which saves the imports."""

    def run(*arguments, code=0, env=None):
        result = CliRunner().invoke(main, [*map(str, arguments)], env=env, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run
