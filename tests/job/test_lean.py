"""A job whose large tensors stay in its file is the same job, and trains and exports the same."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from autodiff.checker import floats, make_model
from moniqua._util.arrays import Batch
from moniqua.autodiff.lean import place_of
from moniqua.errors import MoniquaError
from moniqua.job.exporting import export_model
from moniqua.job.job import Job
from moniqua.job.model_files import read_model
from moniqua.job.settings import Settings
from moniqua.store.folder import StateFolder
from moniqua.store.jobs import keep_job
from moniqua.training.inference import WeightsPredictor
from moniqua.training.trainer import Trainer

BATCH = Batch({"x": floats(4, 512)}, np.arange(4))


@pytest.fixture(params=["n", 4], ids=["open batch", "fixed batch"])
def job(request, tmp_path):
    nodes = [make_node("MatMul", ["x", "w"], ["a"]), make_node("Add", ["a", "b"], ["h"])]
    nodes += [make_node("Transpose", ["table"], ["head"]), make_node("MatMul", ["h", "head"], ["y"])]
    tensors = {"w": floats(512, 512) / 20, "b": floats(512), "table": floats(600, 512) / 20}
    model = make_model(nodes, {"x": [request.param, 512]}, tensors)
    model.graph.initializer[
        0
    ].data_location = onnx.TensorProto.DEFAULT  # `onnx.load` can leave it spelled out.
    made = Job(Settings().with_changes(["training.freeze=table"]), model)
    made.save(tmp_path / "job")
    return made


def outcome(job):
    trainer = Trainer(job.model, job.settings.training, seed=0, provider="cpu", threads=1)
    trainer.gradient(BATCH)
    scores = WeightsPredictor(job.model, trainer.layout, 1).run(trainer.weights, BATCH.inputs)
    return trainer.gradients, scores, b"".join(export_model(job, trainer.layout, trainer.weights + 1, None))


def test_a_lean_job_is_the_same_job(job, tmp_path):
    *numbers, export = outcome(job)
    for lean in (Job.load(tmp_path / "job", lean=True), Job.from_bytes(job.to_bytes(), tmp_path / "spill")):
        assert lean.model.ByteSize() < 10_000
        assert (lean.identity, lean.to_bytes()) == (job.identity, job.to_bytes())
        *lean_numbers, lean_export = outcome(lean)
        for found, expected in zip(lean_numbers, numbers, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4)
        assert lean_export == export


def test_a_kept_job_needs_only_the_state_folder_and_notices_damage_there(job, tmp_path):
    lean, state = Job.load(tmp_path / "job", lean=True), StateFolder(tmp_path / "state")
    keep_job(state, lean)
    (tmp_path / "job" / "model.onnx").write_bytes(b"")
    assert lean.to_bytes() == job.to_bytes()
    with (state.job / "model.onnx").open("r+b") as file:
        file.seek(5000)
        file.write(b"damage")
    with pytest.raises(MoniquaError, match="changed while it was in use"):
        lean.to_bytes()


@pytest.mark.filterwarnings("ignore:Ignoring unknown external data")
def test_no_file_can_pass_for_a_lean_model(job, tmp_path):
    model = Job.load(tmp_path / "job", lean=True).model
    assert place_of(model.graph.initializer[0])
    (tmp_path / "forged.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(MoniquaError, match="another file"):
        read_model(tmp_path / "forged.onnx", lean=True)
    whole = job.to_bytes()
    forged = whole[: -job.model.ByteSize()] + model.SerializeToString()
    with pytest.raises(MoniquaError, match="outside itself"):
        Job.from_bytes(forged)


def test_a_damaged_file_is_refused_or_read_as_a_whole_one_is(job, tmp_path):
    data, path, random = job.model.SerializeToString(), tmp_path / "m.onnx", np.random.default_rng(0)

    def read(lean):
        try:
            return len(read_model(path, lean).graph.initializer)
        except MoniquaError:
            return None

    cuts = [data[:size] for size in (0, 1, 100, len(data) // 2, len(data) - 1)]
    for damaged in cuts + [data[:at] + random.bytes(1) + data[at + 1 :] for at in range(0, 160, 8)]:
        path.write_bytes(damaged)
        assert read(True) in (read(False), None)
