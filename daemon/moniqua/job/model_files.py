"""Reading ONNX models that come from a user's disk or from a peer."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto

from moniqua.autodiff.lean import Place, attach, read_lean
from moniqua.errors import MoniquaError

MAX_BYTES = (2 << 30) - (16 << 20)  # protobuf's limit, less room for metadata


def read_model(path: Path, lean: bool = False) -> ModelProto:
    """Read a model, and embed any external data in it. A `lean` one needs its file while it is in use."""
    try:
        if not path.is_file():
            path.stat()
            raise MoniquaError(f"{path} is not a file. Give the path of an .onnx file.")
        _check_size(path.stat().st_size, str(path))
        model, places = _parse_lean(path, str(path)) if lean else (_parse(path.read_bytes(), str(path)), {})
    except OSError as error:
        raise MoniquaError(f"Cannot read {path}: {error.strerror}. Give the path of an .onnx file.") from None
    size = path.stat().st_size
    for tensor in _external_tensors(model):
        try:
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise MoniquaError(
                f"{path} keeps its weights in another file, which cannot be read: {error}. "
                "Copy that file into the model's folder."
            ) from None
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
        _check_size(size := size + len(tensor.raw_data), str(path))
    return _attached(model, places)


def parse_model(data: bytes | Path, source: str) -> ModelProto:
    """Parse untrusted bytes, or a file of them as a lean model. One that opens other files is refused."""
    model, places = _parse_lean(data, source) if isinstance(data, Path) else (_parse(data, source), {})
    if _external_tensors(model) or any(_opens_files(part) for part in _parts(model)):
        raise MoniquaError(
            f"{source} points at files outside itself. Make the job with `moniqua init`, from a plain model."
        )
    return _attached(model, places)


def _parse_lean(path: Path, source: str) -> tuple[ModelProto, dict[int, Place]]:
    try:
        data, places = read_lean(path)
    except ValueError:
        data, places = b"", {}
    return _parse(data, source), places


def _attached(model: ModelProto, places: dict[int, Place]) -> ModelProto:
    for index, tensor in enumerate(model.graph.initializer):
        if index in places:
            attach(tensor, places[index])
    return model


def _check_size(size: int, source: str) -> None:
    if size > MAX_BYTES:
        raise MoniquaError(f"{source} is over 2 GB, the most that one ONNX file holds. Use a smaller model.")


def _parse(data: bytes, source: str) -> ModelProto:
    try:
        model = ModelProto.FromString(data)
    except DecodeError:
        model = ModelProto()
    if not model.graph.node or not model.opset_import or any(map(_garbled, _parts(model))):
        raise MoniquaError(f"{source} is not an ONNX model, or is damaged. Export or copy it again.")
    return model


def _garbled(part: Message) -> bool:
    """Protobuf hands over a name that is not UTF-8 as bytes, which no code after this expects."""
    names = [getattr(part, field, "") for field in ("name", "key", "op_type", "domain")]
    if isinstance(part, onnx.NodeProto):
        names += [*part.input, *part.output]
    return bytes in map(type, names)


def _external_tensors(model: ModelProto) -> list[TensorProto]:
    tensors = (part for part in _parts(model) if isinstance(part, TensorProto))
    return [one for one in tensors if one.data_location == TensorProto.EXTERNAL or one.external_data]


def _opens_files(part: Message) -> bool:
    """These operators name a compiled model by its path."""
    return isinstance(part, onnx.NodeProto) and part.op_type in ("EPContext", "Snpe")


def _parts(model: ModelProto) -> Iterator[Message]:
    """Every message at any depth, so that no place where ONNX allows a tensor is missed."""
    waiting: list[Message] = [model]
    while waiting:
        yield (part := waiting.pop())
        if isinstance(part, TensorProto | onnx.ValueInfoProto):  # listing a tensor's fields copies its data
            continue
        for field, value in part.ListFields():
            if field.message_type:
                waiting += [value] if isinstance(value, Message) else value
