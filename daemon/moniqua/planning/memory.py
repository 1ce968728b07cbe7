"""A daemon's peak memory. docs/planning.md compares the sum with real ones."""

import tracemalloc
from math import prod

import numpy as np
from onnx import ValueInfoProto, helper, shape_inference

from moniqua._util.arrays import Layout, Tensor
from moniqua.autodiff.lean import LARGE
from moniqua.autodiff.standard import without_weights
from moniqua.job.job import Job
from moniqua.job.settings import Settings
from moniqua.simulation.device import Device, Setup
from moniqua.simulation.learners import Quadratic
from moniqua.simulation.network import Network

_PROGRAM = 243 << 20  # Python, ONNX Runtime, numba and gRPC, measured on x86-64 Linux
_FROZEN_COPIES = 4  # of a tensor that is not lean: the job's, and those of the runtime's sessions


def node_memory(job: Job, layout: Layout, shapes: dict[str, tuple[int, ...]]) -> tuple[int, int]:
    """Bytes in training, and while exporting. `shapes` gives a sample's inputs, where data shows them."""
    size, trained = 4 * sum(tensor.size for tensor in layout), {tensor.name for tensor in layout}
    tensors = [(4 * prod(t.dims), len(t.dims)) for t in job.model.graph.initializer if t.name not in trained]
    frozen = sum(each * (1 if each >= LARGE and rank == 2 else _FROZEN_COPIES) for each, rank in tensors)
    usual = _PROGRAM + _copies(job.settings) * size + frozen + _activations(job, shapes)
    return usual, usual + size


def _copies(settings: Settings) -> int:
    """The copies of the weights that a simulated device allocates, with its optimizer and a checkpoint."""
    first, rng = np.zeros(1 << 18, np.float32), np.random.default_rng(0)
    layout = (Tensor("matrix", (512, 512), 0),)
    setup = Setup(
        settings.gossip, 1, lambda *_: 0, lambda: Quadratic(layout, first, settings.training, first, 0, rng)
    )
    Device(Network(), "compiler", setup).start()  # Loading a kernel allocates memory too.
    tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    before, device = tracemalloc.get_traced_memory()[0], Device(Network(), "probe", setup).start()
    held = tracemalloc.get_traced_memory()[0] - before + device.gossip.snapshot(0).checkpoint_bytes
    if not tracing:
        tracemalloc.stop()
    return round(held / first.nbytes)


def _activations(job: Job, shapes: dict[str, tuple[int, ...]]) -> int:
    """A step holds about as much as all the forward graph's results. An open length counts as 1."""
    batch = job.settings.training.batch_size
    rows, inputs = job.spec.batch_size or batch, []
    for each in job.spec.inputs:
        shape = [rows, *(side or 1 for side in shapes.get(each.name, each.shape or ()))]
        inputs.append(
            helper.make_tensor_value_info(each.name, helper.np_dtype_to_tensor_dtype(each.dtype), shape)
        )
    bare = without_weights(job.model, inputs)
    results = shape_inference.infer_shapes(bare, data_prop=True).graph.value_info
    return 4 * sum(map(_size, results)) * batch // rows


def _size(value: ValueInfoProto) -> int:
    return prod(int(side.dim_value) or 1 for side in value.type.tensor_type.shape.dim)
