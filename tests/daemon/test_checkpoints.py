from random import Random

import numpy as np
import pytest
from safetensors import SafetensorError

from moniqua.errors import MoniquaError
from moniqua.gossip.checkpoint import Checkpoint, Metadata
from moniqua.store import checkpoints as module
from moniqua.store.checkpoints import Checkpoints

METADATA = Metadata(
    job="job",
    total=9,
    start=0,
    paused=False,
    finished=False,
    finished_alone=False,
    listed=["a:1"],
    known={"b:2": 3},
)


def make(value):
    return Checkpoint(
        np.full(20, value, np.float32), {"velocity": np.ones(20, np.float32)}, b"roster", METADATA
    )


@pytest.fixture
def store(tmp_path):
    store = Checkpoints(tmp_path)
    for value in (1, 2, 3):
        store.save(make(value))
    return store


def test_the_last_two_are_kept_private(store, tmp_path):
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600, 0o600]
    loaded = Checkpoints(tmp_path).load("job")
    assert (loaded.weights[0], loaded.roster, loaded.metadata) == (3, b"roster", METADATA)
    assert loaded.optimizer["velocity"].sum() == 20


def test_no_flipped_bit_or_cut_gives_wrong_weights_or_an_error(store, tmp_path):
    newest, rng = max(tmp_path.iterdir()), Random(0)
    whole = newest.read_bytes()
    for at in range(len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
        for damaged in (flipped, whole[:at]):
            newest.write_bytes(damaged)
            loaded = store.load("job")
            assert (loaded.weights == (2 if store.damaged else 3)).all()
            assert (loaded.metadata, loaded.roster) == (METADATA, b"roster")


def test_saving_after_a_fallback_keeps_the_good_one(store, tmp_path):
    max(tmp_path.iterdir()).write_bytes(b"")
    store.load("job")
    store.save(make(4))
    max(tmp_path.iterdir()).write_bytes(b"")
    assert store.load("job").weights[0] == 2


def test_a_failed_write_leaves_the_folder_as_it_was(store, tmp_path, monkeypatch):
    def fill_disk(arrays, path, metadata):
        path.with_name(".tmp123").write_bytes(b"half")
        raise SafetensorError("I/O error: No space left on device")

    before = set(tmp_path.iterdir())
    monkeypatch.setattr(module, "save_file", fill_disk)
    with pytest.raises(MoniquaError, match="No space left"):
        store.save(make(4))
    assert set(tmp_path.iterdir()) == before


def test_a_newer_format_is_named_and_not_passed_over(store, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(module, "FORMAT", module.FORMAT + 1)
        store.save(make(4))
    with pytest.raises(MoniquaError, match="newer release"):
        store.load("job")
