import os

import pytest
from click.testing import CliRunner

import moniqua
from moniqua._util.files import write_atomically
from moniqua.errors import MoniquaError
from moniqua_cli.main import main

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs named pipes and ~user")

HOMELESS = "~no-such-user/folder"


def test_a_home_folder_that_does_not_exist_is_named():
    result = CliRunner().invoke(main, ["status", "--state", HOMELESS], catch_exceptions=False)
    assert result.exit_code == 1 and f"home folder that {HOMELESS}" in result.stderr
    with pytest.raises(MoniquaError, match="home folder"):
        moniqua.init("job", "mlp", HOMELESS)


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "model.onnx")
    with pytest.raises(MoniquaError, match="is a pipe or a device"):
        write_atomically(pipe, b"weights")
    assert pipe.is_fifo() and list(tmp_path.iterdir()) == [pipe]


def test_a_link_is_written_through(tmp_path):
    (link := tmp_path / "latest.onnx").symlink_to(real := tmp_path / "model.onnx")
    write_atomically(link, b"weights")
    assert link.is_symlink() and real.read_bytes() == b"weights"
