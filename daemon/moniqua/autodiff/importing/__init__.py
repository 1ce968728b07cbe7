"""Makes a user's model fit to train, once, when its job is made.

`repair` runs on every node and must keep the layouts of stored jobs, so any change to what trains goes here.
The result computes what the original did, and importing it again changes nothing.
"""

from typing import NamedTuple

from onnx import ModelProto

from moniqua.autodiff.importing import hidden, keras, precision, scikit_learn
from moniqua.autodiff.importing.editor import Editor
from moniqua.autodiff.repair import require_whole, store_constants
from moniqua.autodiff.standard import flattened, relabel


class Imported(NamedTuple):
    model: ModelProto
    classes: list[str]  # what the model calls its classes, if it says
    notes: list[str]


def imported(model: ModelProto) -> Imported:
    require_whole(model)
    model = flattened(model)
    relabel(model)
    store_constants(model.graph)
    editor = Editor(model)
    precision.narrow(editor)
    classes = scikit_learn.convert(editor)
    keras.restore(editor)
    hidden.uncover(editor)
    return Imported(model, classes, editor.notes)
