import gzip
import os
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

from data.builders import everything, save, spec
from moniqua.data import Shard, arrayfiles, open_data, split_indices
from moniqua.data.digits import write_digits
from moniqua.data.spool import FileRows
from moniqua.errors import DataChangedError, MoniquaError

X = np.random.default_rng(0).integers(0, 256, (60, 6, 5), np.uint8)
Y = np.arange(60) % 3
SPEC = spec((6, 5), (3,), normalize="none")


def idx(folder, end):
    for name, array in (("images-idx3", X), ("labels-idx1", Y.astype(np.uint8))):
        data = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
        (folder / f"a-{name}-ubyte{end}").write_bytes(gzip.compress(data) if end else data)
    return folder / f"a-images-idx3-ubyte{end}"


def npy(folder, x=X, y=Y):
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", y)
    return folder


def compressed(folder, x=X):
    np.savez_compressed(folder / "d.npz", x=x, y=Y)
    return folder / "d.npz"


FORMATS = {
    "npz": lambda folder: save(folder / "d.npz", x=X, y=Y),
    "compressed": compressed,
    "compressed column-major": lambda folder: compressed(folder, np.asfortranarray(X)),
    "npy": npy,
    "column-major": lambda folder: npy(folder, np.asfortranarray(X)),
    "big-endian": lambda folder: npy(folder, X.astype(">f8"), Y.astype(">i2")),
    "idx": lambda folder: idx(folder, ""),
    "idx.gz": lambda folder: idx(folder, ".gz"),
}


@pytest.mark.parametrize("memory", [1 << 20, 1], ids=["in memory", "on disk"])
@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_same_shard(tmp_path, monkeypatch, form, memory):
    monkeypatch.setattr(arrayfiles, "MEMORY_BYTES", memory)
    monkeypatch.setattr(arrayfiles, "CHUNK_BYTES", 200)
    x, y = everything(open_data(FORMATS[form](tmp_path), SPEC, Shard(1, 4), seed=5))
    rows = split_indices(Y, 4, "iid", 5)[1]
    assert x.dtype == np.float32 and y.dtype == np.int64
    assert np.array_equal(x, X[rows]) and np.array_equal(y, Y[rows])


def test_a_file_that_is_cut_short_in_mid_read_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(arrayfiles, "MEMORY_BYTES", 1)
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    data, stretch = open_data(tmp_path, SPEC), FileRows.stretch

    def cut_and_read(*arguments):
        os.truncate(tmp_path / "x.npy", 200)
        return stretch(*arguments)

    monkeypatch.setattr(FileRows, "stretch", cut_and_read)
    with pytest.raises(DataChangedError):
        everything(data)


def test_a_large_file_that_is_saved_over_is_never_paired_with_old_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(arrayfiles, "MEMORY_BYTES", 1)
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    os.utime(tmp_path / "x.npy", (0, 0))
    data = open_data(tmp_path, SPEC)
    np.save(tmp_path / "x.npy", X[::-1])
    with pytest.raises(DataChangedError):
        everything(data)


@pytest.mark.parametrize("form", ["npz", "compressed", "idx", "idx.gz"])
def test_a_damaged_file_is_refused_or_read_rightly(tmp_path, form):
    path = FORMATS[form](tmp_path)
    whole, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    damaged = [whole[:cut] for cut in range(0, len(whole), 97)]
    for at in random.integers(len(whole), size=60) if form != "idx" else ():  # plain IDX has no checksum
        damaged.append(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
    for data in damaged:
        path.write_bytes(data)
        try:
            assert np.array_equal(everything(open_data(path, SPEC))[0], X)
        except MoniquaError:
            refused += 1
    assert refused > len(damaged) / 2


def test_a_large_array_trains_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(arrayfiles, "MEMORY_BYTES", 1 << 20)
    npy(tmp_path, np.ones((4000, 2000), np.float32), np.arange(4000) % 3)
    tracemalloc.start()
    batch = next(open_data(tmp_path, spec((2000,), (3,))).batches(32, np.random.default_rng(0)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.inputs["x"].sum() == 32 * 2000
    assert peak < 8 << 20  # of 32 MB


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    path = save(tmp_path / "d.npz", x=X, y=np.array([Trap()] * 60))
    with pytest.raises(MoniquaError, match="Python objects"):
        open_data(path, SPEC)
    assert not (tmp_path / "sprung").exists()


def test_an_array_that_the_model_does_not_take_is_left_alone(tmp_path):
    assert len(open_data(save(tmp_path / "d.npz", x=X, y=Y, about={"a": 1}), SPEC)) == 60


def test_a_header_that_claims_too_much_is_refused_before_reading(tmp_path):
    with zipfile.ZipFile(tmp_path / "d.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("x.npy", "y.npy"):
            with archive.open(name, "w") as file:
                header = {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
                np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(MoniquaError, match="cut short"):
        open_data(tmp_path / "d.npz", SPEC)


def with_value(value):
    x = X.astype(np.float64)
    x[41, 2, 3] = value
    return x


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "labels as y"),
        ({"a": X, "b": X, "y": Y}, "no array for the model's input 'x'"),
        ({"x": X[:50], "y": Y}, "number 50, but there are 60 labels"),
        ({"x": X[:0], "y": Y[:0]}, "one sample or more"),
        ({"x": X.transpose(0, 2, 1), "y": Y}, r"shape \(5, 6\), but the model takes \(6, 5\)"),
        ({"x": X.astype(str), "y": Y}, "are text"),
        ({"x": with_value(np.nan), "y": Y}, "row 41 .* holds nan"),
        ({"x": with_value(1e60), "y": Y}, "row 41 .* holds 1e"),
        ({"x": X, "y": Y + 1}, "row 2 .* '3' is not a class number from 0 to 2"),
        ({"x": X, "y": Y - 1}, "row 0 .* '-1'"),
        ({"x": X, "y": Y / 2}, "row 1 .* '0.5'"),
        ({"x": X, "y": np.ones((60, 3))}, "exactly one class"),
        ({"x": X, "y": np.ones((60, 7))}, "does not fit the model's output"),
    ],
)
def test_data_that_does_not_fit_is_named(tmp_path, arrays, message):
    with pytest.raises(MoniquaError, match=message):
        open_data(save(tmp_path / "d.npz", **arrays), SPEC)


def test_paths_that_are_not_data_are_named(tmp_path):
    images = idx(tmp_path, "")
    (tmp_path / "a-labels-idx1-ubyte").unlink()
    (tmp_path / "d.xlsx").write_bytes(b"PK")
    for path, message in [
        (images, "a-labels-idx1-ubyte.gz beside it"),
        (tmp_path / "absent.npz", "No such file"),
        (tmp_path / "d.xlsx", "not data that Moniqua reads"),
        (tmp_path, "no .npy files and no class folders"),
    ]:
        with pytest.raises(MoniquaError, match=message):
            open_data(path, SPEC)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (np.array([10, 20, 30])[Y], ["10", "20", "30"]),
        (np.array([1.0, 2.0, 3.0])[Y, None], ["1", "2", "3"]),
        (np.array(["Cat ", "dog", "EMU"])[Y], ["cat", "dog", "emu"]),
        (np.array([b"a", b"A", b"b"])[Y], ["a", "A", "b"]),
        (Y, ["cat", "dog", "emu"]),
        (np.eye(3)[Y], []),
    ],
)
def test_labels_become_the_jobs_class_numbers(tmp_path, labels, classes):
    path = save(tmp_path / "d.npz", x=X, y=labels)
    assert np.array_equal(
        everything(open_data(path, spec(None, (3,), normalize="none", classes=classes)))[1], Y
    )


def test_colour_pixels_are_moved_and_scaled_for_the_model(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (60, 6, 5, 3), np.uint8)
    path = save(tmp_path / "d.npz", x=pixels, y=Y)
    x, _ = everything(open_data(path, spec((3, 6, 5), (3,), normalize="imagenet")))
    expected = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert np.allclose(x, expected.transpose(0, 3, 1, 2), atol=1e-6)
    with pytest.raises(MoniquaError, match=r"State data\.normalize"):
        open_data(path, spec((3, 6, 5), (3,)))
    with pytest.raises(MoniquaError, match="Save them as uint8"):
        open_data(save(path, x=pixels / 255, y=Y), spec((3, 6, 5), (3,), normalize="unit"))


def test_an_integer_input_refuses_fractions(tmp_path):
    wanted = spec((6, 5), (3,), dtype=np.int64)
    assert everything(open_data(save(tmp_path / "d.npz", x=X * 1.0, y=Y), wanted))[0].dtype == np.int64
    with pytest.raises(MoniquaError, match=r"holds 0\.5"):
        open_data(save(tmp_path / "d.npz", x=with_value(0.5), y=Y), wanted)


def test_the_digits_are_whole_and_split(tmp_path):
    parts = [
        everything(open_data(path, spec((8, 8), (10,), normalize="none"))) for path in write_digits(tmp_path)
    ]
    assert [len(y) for _, y in parts] == [1437, 360]
    assert all(set(y) == set(range(10)) and x.max() == 16 for x, y in parts)


def test_values_in_another_unit_get_a_warning(tmp_path):
    wanted = spec((6, 5), (3,), normalize="none", magnitude=150)
    assert not open_data(save(tmp_path / "d.npz", x=X, y=Y), wanted).warnings
    assert "same unit" in open_data(save(tmp_path / "d.npz", x=X / 255, y=Y), wanted).warnings[0]
