import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from data.builders import linear
from moniqua.errors import MoniquaError
from moniqua.job.job import Job
from moniqua.job.model_files import read_model
from moniqua.job.settings import Settings


def job_with(*changes, weight=1.0):
    return Job(Settings().with_changes(changes), linear(np.full((4, 3), weight)))


def test_identity_survives_files_bytes_and_editors(tmp_path):
    job = job_with("training.learning_rate=1", "data.classes=a,b,c")
    job.save(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.toml", "model.onnx"]
    lines = (tmp_path / "job.toml").read_text().splitlines()
    edited = [line for line in lines if not line.startswith(("#", "momentum", "holdout"))]
    (tmp_path / "job.toml").write_bytes("\r\n".join(edited).encode("utf-8-sig"))
    assert Job.load(tmp_path).identity == Job.from_bytes(job.to_bytes()).identity == job.identity


def test_identity_covers_all_but_steps():
    others = [
        job_with(change) for change in ("seed=1", "gossip.bits=2", "training.momentum=0", "data.holdout=0.1")
    ]
    assert len({job.identity for job in [job_with(), job_with(weight=2), *others]}) == 6
    assert job_with("training.steps=5").identity == job_with().identity


def test_an_edit_reaches_the_metadata_of_the_new_job_only():
    job = job_with("data.classes=a,b,c")
    changed = job.with_changes(["data.classes=x,y,z"])
    classes = [
        {p.key: p.value for p in one.model.metadata_props}["moniqua.classes"] for one in (job, changed)
    ]
    assert classes == ['["a", "b", "c"]', '["x", "y", "z"]']
    with pytest.raises(MoniquaError, match=r"3 output.*, but there are 2 classes"):
        job.with_changes(["data.classes=x,y"])


def test_damaged_bytes_are_refused():
    whole = job_with("seed=5").to_bytes()
    nested = b"MQJ1" + (100_000).to_bytes(4, "little") + b"[" * 100_000
    for data in [*(whole[:cut] for cut in range(0, 200, 3)), b"X" + whole[1:], nested]:
        with pytest.raises(MoniquaError):
            Job.from_bytes(data)


def plant_initializer(model, tensor):
    model.graph.initializer.append(tensor)


def plant_sparse(model, tensor):
    model.graph.sparse_initializer.add().values.CopyFrom(tensor)


def plant_subgraph(model, tensor):
    branch = helper.make_graph([], "branch", [], [], [tensor])
    model.graph.node.append(helper.make_node("If", ["c"], ["d"], then_branch=branch))


def plant_function(model, tensor):
    model.functions.add().node.append(helper.make_node("Constant", [], ["c"], value=tensor))


@pytest.mark.parametrize("plant", [plant_initializer, plant_sparse, plant_subgraph, plant_function])
def test_a_peers_model_may_not_point_at_files(plant):
    job, tensor = job_with(), TensorProto(name="t", data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="token")
    plant(job.model, tensor)
    with pytest.raises(MoniquaError, match="points at files"):
        Job.from_bytes(job.to_bytes())


def test_a_users_external_data_is_taken_in(tmp_path):
    weight = np.arange(12, dtype=np.float32).reshape(4, 3)
    onnx.save(linear(weight), tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    job = Job.from_bytes(Job(Settings(), read_model(tmp_path / "m.onnx")).to_bytes())
    assert np.array_equal(onnx.numpy_helper.to_array(job.model.graph.initializer[0]), weight)
    (tmp_path / "w").unlink()
    with pytest.raises(MoniquaError, match="keeps its weights in another file"):
        read_model(tmp_path / "m.onnx")


def test_class_weights_come_from_the_recorded_counts():
    assert job_with().class_weights() is None
    balanced = "training.class_weights=balanced"
    assert np.allclose(job_with(balanced, "data.class_counts=[90, 10, 0]").class_weights(), [5 / 9, 5, 5])
    flags = job_with(balanced, "training.loss=bce", "data.class_counts=[50, 20, 10]", "data.samples=100")
    assert flags.class_weights().tolist() == [1, 4, 9]
    with pytest.raises(MoniquaError, match=r"needs data\.class_counts"):
        job_with(balanced)
    with pytest.raises(MoniquaError, match="2 numbers for 3 classes"):
        job_with("training.class_weights=[1, 2]", "data.classes=a,b,c")


def test_a_job_loads_without_the_runtime():
    code = "import sys, moniqua.job.job; print(sorted({'onnxruntime', 'numba', 'PIL'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
