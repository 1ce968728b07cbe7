import asyncio
import inspect
import subprocess
import sys
import threading
import time
from dataclasses import fields
from itertools import islice, repeat

import numpy as np
import onnxruntime
import pytest

import moniqua
from moniqua import Batches, MoniquaError, NotRunningError
from moniqua.node.options import NodeOptions

ENDLESS = 10**9


def python(code, cwd=None):
    done = subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_nodes_on_arrays_and_on_batches_learn_each_others_classes(job, start, blobs, tmp_path):
    (x, y), folder = blobs, job(nodes=2, steps=600)
    ants = y == "ant"

    def rest():
        order = np.random.default_rng().permutation(np.flatnonzero(~ants))
        return ((x[rows], y[rows]) for rows in np.array_split(order, 29))

    first = start(folder, data=(x[ants], y[ants]), eval_data=blobs)
    second = start(token_file=folder / "token", peers=[first.address], data=Batches(rest, samples=200))
    one, two = first.wait(), second.wait()
    assert (one.state, one.samples, two.state, two.samples) == ("done", 90, "done", 200)
    assert one.accuracy > 0.9  # its own data has one class in three
    assert {node.name for node in second.fleet()} == {"node0", "node1"}
    model = second.export(tmp_path / "out.onnx")
    assert moniqua.evaluate(tmp_path / "out.onnx", blobs).accuracy > 0.9
    scores = onnxruntime.InferenceSession(model).run(None, {"x": x.astype(np.float32)})[0]
    assert np.mean(scores.argmax(1) == np.arange(300) % 3) > 0.9


def test_a_stopped_node_still_exports_and_a_new_one_resumes_from_it(job, start, blobs, tmp_path):
    node = start(job(), data=blobs)
    done, model = node.wait(), node.export()
    assert moniqua.export(state=tmp_path / "node0") == model
    assert [last.fleet_steps for last in node.stop()] == [done.fleet_steps]
    assert not node.running and "stopped" in repr(node)
    assert node.export() == moniqua.export(state=tmp_path / "node0") == model
    with pytest.raises(NotRunningError):
        node.pause()
    again = start(data=blobs, state=tmp_path / "node0")
    again.extend(50)
    assert again.wait().fleet_steps >= done.fleet_steps + 50


def test_it_works_inside_a_running_event_loop(job, start, blobs):
    async def cell():
        node = start(job(), data=blobs)
        return node.wait().state, (await asyncio.to_thread(node.wait)).state, node.fleet()[0].state

    assert asyncio.run(cell()) == ("done",) * 3


def test_a_wait_that_times_out_says_why_and_a_stop_ends_a_wait(job, start, blobs):
    node = start(job(nodes=2), data=blobs)
    with pytest.raises(TimeoutError, match="Waiting for peers"):
        node.wait(0.05)
    threading.Thread(target=node.stop).start()
    with pytest.raises(NotRunningError, match="stopped before"):
        node.wait()


def test_one_node_stops_the_fleet(job, start, blobs):
    folder = job(nodes=2, steps=ENDLESS)
    first = start(folder, data=blobs)
    second = start(folder, data=blobs, peers=first.address)
    while first.status().state != "training":
        time.sleep(0.01)
    assert first.stop(everyone=True)[0].name == "node0"
    with pytest.raises(NotRunningError):
        second.wait()


def test_mistakes_at_the_start_raise_there_and_leave_the_folder_free(job, start, blobs, tmp_path):
    folder, state = job(nodes=2), tmp_path / "state"
    with pytest.raises(MoniquaError, match=r"`data`, row 0 .*'dog' is not one of the job's classes"):
        start(folder, data=(blobs[0][:1], ["dog"]), state=state)
    with pytest.raises(MoniquaError, match="cannot be sharded"):
        start(folder, data=Batches([blobs], samples=300), shard="0/2", state=state)
    with pytest.raises(MoniquaError, match="threads"):
        start(folder, data=blobs, threads=0, state=state)
    node = start(folder, data=blobs, state=state)
    with pytest.raises(MoniquaError, match="already using"):
        start(folder, data=blobs, state=state)
    with pytest.raises(MoniquaError, match="port is in use"):
        start(folder, data=blobs, listen=node.address)
    assert node.fleet()[0].state == "joining"


def test_a_mistake_that_shows_only_with_the_fetched_job_reaches_the_caller(job, start, blobs):
    folder = job(nodes=2)
    first = start(folder, data=blobs)
    with pytest.raises(MoniquaError, match=r"have shape \(3\), but the model takes \(4\)"):
        start(token_file=folder / "token", peers=first.address, data=(blobs[0][:, :3], blobs[1])).wait()


@pytest.mark.parametrize("waits", [True, False])
def test_the_sources_own_error_reaches_the_caller_once(job, start, blobs, waits):
    def breaking():
        yield from repeat(blobs, 3)
        raise ConnectionError("the camera is gone")

    node = start(job(steps=ENDLESS), data=Batches(breaking, samples=900))
    while node.status().state != "failed":
        time.sleep(0.01)
    with pytest.raises(MoniquaError, match="raised ConnectionError: the camera is gone") as caught:
        node.wait() if waits else node.stop()
    assert isinstance(caught.value.__cause__, ConnectionError)
    node.stop()


def test_a_generator_that_runs_dry_says_to_give_its_function(job, start, blobs):
    node = start(job(steps=ENDLESS), data=Batches(islice(repeat(blobs), 3), samples=900))
    with pytest.raises(MoniquaError, match="give Batches the function"):
        node.wait()


def test_a_program_that_just_ends_saves_its_node(job, tmp_path):
    job(steps=ENDLESS)
    done = python(
        "import time, numpy, moniqua\n"
        "data = numpy.full((9, 4), 500), ['ant'] * 9\n"
        "node = moniqua.start('job', data=data, state='state', listen='127.0.0.1:0')\n"
        "while node.status().steps < 5: time.sleep(0.01)",
        tmp_path,
    )
    assert "Traceback" not in done.stderr
    assert moniqua.export(state=tmp_path / "state") != (tmp_path / "job" / "model.onnx").read_bytes()


def test_start_takes_every_option_of_a_daemon():
    options = {field.name for field in fields(NodeOptions)}
    assert options - set(inspect.signature(moniqua.start).parameters) == {"exit_when_done"}  # `wait` does it


def test_every_public_name_loads_and_the_client_alone_is_light():
    assert all(getattr(moniqua, name).__name__ == name for name in moniqua.__all__)
    assert set(moniqua.__all__) == {name for names in moniqua._HOMES.values() for name in names}
    loaded = python("import sys, moniqua; moniqua.Client, moniqua.__version__; print(*sys.modules)").stdout
    assert not {"onnxruntime", "numba", "numpy", "onnx"} & set(loaded.split())


def test_a_refused_start_command_leaves_a_program_with_other_threads_running():
    done = python(
        "import threading, click.testing, moniqua_cli.main as cli\n"
        "threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
        "print(click.testing.CliRunner().invoke(cli.main, ['start', '--no-data', '--name=\\t']).exit_code)"
    )
    assert done.stdout.strip() == "1"
