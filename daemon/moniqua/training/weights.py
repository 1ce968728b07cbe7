"""A model's weights as one flat buffer, and back."""

from collections.abc import Iterable, Sequence

from onnx import ModelProto

from moniqua._util.arrays import Floats, Layout, Tensor, aligned_zeros
from moniqua.autodiff import parameters, write_back, written_back


def read_weights(
    model: ModelProto, freeze: Sequence[str] = (), train: Sequence[str] = ()
) -> tuple[Layout, Floats]:
    found = parameters(model, freeze, train)
    found.require_trainable()
    arrays = found.trained | found.statistics
    weights = aligned_zeros(sum(array.size for array in arrays.values()))
    layout, offset = [], 0
    for name, array in arrays.items():
        layout.append(Tensor(name, array.shape, offset, trained=name in found.trained))
        layout[-1].view(weights)[...] = array
        offset += array.size
    return tuple(layout), weights


def with_weights(model: ModelProto, layout: Layout, weights: Floats) -> ModelProto:
    """A copy of the model, in inference mode, that holds `weights`."""
    return write_back(model, {tensor.name: tensor.view(weights) for tensor in layout})


def export_pieces(model: ModelProto, layout: Layout, weights: Floats) -> Iterable[bytes]:
    """The file of `with_weights`, in pieces. `weights` must not change until the last has been taken."""
    return written_back(model, {tensor.name: tensor.view(weights) for tensor in layout})
