"""Arrays and batch sources give what the same samples give from a file."""

from itertools import islice, repeat

import numpy as np
import onnx
import pytest

import moniqua
from data.builders import everything, linear, save, spec, tagger, write
from moniqua import Batches, MoniquaError
from moniqua.data import given, open_data
from moniqua.data.given import as_source
from moniqua.job.job import Job

PIXELS = np.random.default_rng(0).integers(0, 256, (50, 6, 5, 3), np.uint8)
NAMES = np.array(["Cat", "dog ", "emu"])[np.arange(50) % 3]
SPEC = spec((3, 6, 5), (3,), normalize="imagenet", classes=["emu", "dog", "cat"])


def pieces(x=PIXELS, y=NAMES, size=7):
    return ([x[at : at + size], y[at : at + size]] for at in range(0, len(y), size))


def reusing():
    """As a camera's driver does, it writes each batch over the last."""
    x, y = PIXELS[:5].copy(), NAMES[:5].copy()
    for x[:], y[:] in pieces(size=5):
        yield x, y


FORMS = {
    "pair": lambda: (PIXELS, NAMES),
    "dict": lambda: {"X": PIXELS, "Y": NAMES},
    "named": lambda: ({"x": PIXELS}, NAMES.tolist()),
    "objects": lambda: (PIXELS, NAMES.astype(object)),
    "list": lambda: Batches(list(pieces()), samples=50),
    "function": lambda: Batches(pieces, samples=50),
    "generator": lambda: Batches(pieces(), samples=50),
    "reused buffers": lambda: Batches(reusing, samples=50),
    "an empty batch": lambda: Batches([(PIXELS[:0], NAMES[:0]), *pieces()], samples=50),
    "endless": lambda: Batches(repeat({"x": PIXELS, "y": NAMES}), samples=50),
}


@pytest.mark.parametrize("form", FORMS)
def test_classes_layout_and_scaling_are_those_of_a_file(tmp_path, form):
    wanted = everything(open_data(save(tmp_path / "d.npz", x=PIXELS, y=NAMES), SPEC))
    data = open_data(as_source(FORMS[form]()), SPEC)
    assert len(data) == 50 and next(data.each(1)).targets.tolist() == [2]
    for got, want in zip(everything(data), wanted, strict=True):
        assert got.dtype == want.dtype and np.array_equal(got, want)


@pytest.mark.parametrize("form", FORMS)
def test_a_job_and_a_score_are_those_of_a_file(tmp_path, form):
    path = save(tmp_path / "d.npz", x=PIXELS, y=NAMES)
    moniqua.init(tmp_path / "a", "mlp:4", path)
    moniqua.init(tmp_path / "b", "mlp:4", FORMS[form]())
    one, other = Job.load(tmp_path / "a"), Job.load(tmp_path / "b")
    assert one.identity != other.identity  # Each init makes a job of its own.
    assert one.with_changes(["id=x"]).identity == other.with_changes(["id=x"]).identity
    model = tmp_path / "a" / "model.onnx"
    assert moniqua.evaluate(model, FORMS[form]()) == moniqua.evaluate(model, path)
    assert moniqua.check(tmp_path / "a", FORMS[form]()).classes == {"Cat": 17, "dog": 17, "emu": 16}


def test_batches_are_cut_to_the_jobs_size_in_the_sources_order_across_passes():
    data = open_data(Batches(reusing, samples=50), SPEC)
    batches = list(islice(data.batches(16, np.random.default_rng(0)), 5))
    assert [len(batch.targets) for batch in batches] == [16] * 5
    x = everything(open_data(as_source((PIXELS, NAMES)), SPEC))[0]
    assert np.array_equal(np.concatenate([batch.inputs["x"] for batch in batches]), x[np.arange(80) % 50])


def test_arrays_for_a_job_made_from_a_table_get_its_scaling(tmp_path):
    rows = [(100 + 7 * at % 13, "ab"[at % 2], at % 3) for at in range(30)]
    table = write(tmp_path / "t.csv", "heat,kind,y\n" + "".join("{},{},{}\n".format(*row) for row in rows))
    moniqua.init(tmp_path / "job", linear(np.eye(3)), table, settings={"data.normalize": "standard"})
    job, x = Job.load(tmp_path / "job"), [(heat, kind == "a", kind == "b") for heat, kind, _ in rows]
    arrays = job.open_data(as_source((x, [row[2] for row in rows])))
    got, wanted = (next(data.each(30)).inputs["input"] for data in (arrays, job.open_data(table)))
    assert np.allclose(got, wanted, atol=1e-5) and abs(got[:, 0].mean()) < 0.01


def test_several_inputs_go_by_name_and_a_model_is_not_changed(tmp_path):
    ids, model = np.arange(40).reshape(8, 5) % 11, tagger(11, 3)
    data = {"mask": np.ones_like(ids), "ids": ids}, ids % 3
    settings = {"training.class_weights": np.array([1, 2, 3.0]), "training.freeze": ("table",)}
    moniqua.init(tmp_path / "job", model, [data, Batches([data], samples=8)], settings=settings)
    training = Job.load(tmp_path / "job").settings.training
    assert (training.class_weights, training.freeze, model) == ([1, 2, 3], ["table"], tagger(11, 3))
    assert moniqua.evaluate(model.SerializeToString(), Batches([data], samples=8)).samples == 8


def test_settings_take_tables_and_classes_take_numbers(tmp_path):
    onnx.save(linear(np.ones((90, 4)), (6, 5, 3)), tmp_path / "m.onnx")
    scale = {"mean": [0.5], "std": [0.25]}
    data = PIXELS, np.arange(50) % 3
    moniqua.init(
        tmp_path / "j", tmp_path / "m.onnx", data, classes=range(4), settings={"data": {"normalize": scale}}
    )
    kept = Job.load(tmp_path / "j").settings.data
    assert (kept.normalize.model_dump(), kept.classes) == (scale, ["0", "1", "2", "3"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PIXELS, "`data` holds 'x', and no labels. Give"),
        (pieces(), "is a generator. Give a path, moniqua.Batches"),
        ((PIXELS, NAMES, NAMES), "a tuple of 3 items"),
        ({"x": PIXELS, "labels": NAMES}, "holds 'x', 'labels'"),
        ((PIXELS, NAMES[1:]), "'x' has 50 samples, but there are 49 labels"),
        ((PIXELS[:0], NAMES[:0]), "holds no samples"),
        (([[1, 2], [3]], [0, 1]), "'x' is no array of numbers"),
        ((PIXELS[:2], ["cat", None]), "'y' is no array of numbers or of class names"),
        ((np.ma.masked_less(PIXELS, 9), NAMES), "masked values"),
        ((PIXELS * 1j, NAMES), "holds complex128"),
        ((PIXELS / 255, NAMES), "scales whole pixels"),
    ],
)
def test_bad_arrays_are_named(data, message):
    with pytest.raises(MoniquaError, match=message):
        open_data(as_source(data), SPEC)


X, Y = np.ones((4, 2)), np.arange(4) % 2


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (X, "Batch 1 of the source holds 'x', and no labels"),
        (None, "Batch 1 of the source is a NoneType"),
        ((X[0], 1), r"Batch 1 of the source: 'y' has shape \(\)"),
        ((X, Y[1:]), "Batch 1 .* 4 samples, but there are 3 labels"),
        ((np.ones((4, 3)), Y), r"Batch 1 .* x \(3\) float64, y \(\), but the first had x \(2\)"),
        ((X.astype(np.uint8), Y), "uint8.*same shape and type"),
        ((X * [[1], [1], [np.nan], [1]], Y), "Batch 1 of the source, row 2 .* holds nan"),
        ((X, Y + 1), "Batch 1 of the source, row 1 .* the label '2'"),
    ],
)
def test_a_bad_batch_is_named(second, message):
    data = open_data(Batches([(X, Y), second], samples=8), spec((2,), (2,)))
    with pytest.raises(MoniquaError, match=message):
        everything(data)


@pytest.mark.parametrize(
    ("source", "samples", "message"),
    [
        ([], 4, "gave no samples"),
        ([(X, Y)], 0, "samples cannot be 0"),
        ([(X, Y)], 2.5, "samples cannot be 2.5"),
        ("d.npz", 4, "cannot read a str"),
        (7, 4, "cannot read an int"),
        (lambda: None, 4, "raised TypeError"),
    ],
)
def test_a_bad_source_is_named(source, samples, message):
    with pytest.raises(MoniquaError, match=message):
        open_data(Batches(source, samples=samples), spec((2,), (2,)))


def test_a_source_warns_of_another_unit_and_of_a_holdout_it_cannot_give():
    data = open_data(Batches([(np.ones((16, 2)), [0] * 16)], samples=16), spec((2,), (2,), magnitude=255))
    assert data.split_holdout(0.1) == (data, None)
    assert "same unit" in data.warnings[0] and "eval_data" in data.warnings[1]


def test_init_reads_no_more_of_a_source_than_memory_should_hold(tmp_path, monkeypatch):
    monkeypatch.setattr(given, "MEMORY_BYTES", 3 * PIXELS.nbytes)
    notes = moniqua.init(tmp_path / "job", "mlp:4", Batches(repeat((PIXELS, NAMES)), samples=10**9))
    assert "Only the first 150 samples of the source were read." in notes
