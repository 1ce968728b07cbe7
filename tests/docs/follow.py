"""Follows the manual from a fresh clone, as a new user would. It needs root, so only .ci/docs runs it."""

import os
import shutil
import subprocess
from contextlib import ExitStack, closing

import pytest
from testbed.network import Network

from docs.devices import NAMES, Device, on_network
from docs.pages import ROOT, USER_PAGES, Block, blocks

pytestmark = pytest.mark.timeout(1200)

_RUN = {page: run for page in USER_PAGES if (run := [block for block in blocks(page) if not block.skip])}
_ASSUMED = {"planning.md": [Block("the reader's job", "sh", "moniqua init job --model mlp --data mine.npz")]}
_ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("MONIQUA_")}


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """That of a user who has installed Moniqua as the README says, in a copy of the tracked files."""
    clone = tmp_path_factory.mktemp("install") / "moniqua"
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    with closing(Device(clone, _ENVIRONMENT)) as machine:
        for block in (block for run in _RUN.values() for block in run if block.on == "clone"):
            machine.follow(block)
    assert (clone / ".venv/bin/moniqua").exists()
    return _ENVIRONMENT | {"PATH": f"{clone}/.venv/bin{os.pathsep}{os.environ['PATH']}"}


def follow(run, folder, environment):
    with ExitStack() as stack:
        network = stack.enter_context(Network(len(NAMES)))
        devices = {
            name: stack.enter_context(closing(on_network(network, name, folder / name, environment)))
            for name in NAMES
        }
        for block in run:
            if block.on != "clone":
                devices[block.on].follow(block)
        for device in devices.values():
            device.finish()


@pytest.mark.parametrize("page", _RUN, ids=lambda page: page.name)
def test_the_page_can_be_followed(page, tmp_path, environment):
    follow([*_ASSUMED.get(page.name, ()), *_RUN[page]], tmp_path, environment)


@pytest.mark.parametrize(
    "block",
    [
        Block("early failure", "sh", "moniqua no-such-command\ntrue"),
        Block("other output", "sh", "echo one", shows="two"),
        Block("early end", "sh", "true", until="ready"),
        Block("exception", "python", "1 / 0"),
    ],
    ids=lambda block: block.place,
)
def test_a_wrong_block_fails(block, tmp_path, environment):
    with pytest.raises(AssertionError):
        follow([block], tmp_path, environment)
