"""Query and control a running daemon from Python."""

import logging
import re
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Self

from google.protobuf.message import Message

from moniqua._util.addresses import address_list, clean_address
from moniqua._util.files import Location, as_path, write_atomically
from moniqua.errors import MoniquaError, NotRunningError
from moniqua.status import Evaluation, Exit, HistoryRow, NodeStatus, step_of_total
from moniqua.store.folder import DEFAULT_STATE, StateFolder, require_not_a_jobs_model
from moniqua.tokens import Token
from moniqua.transport.calling import Caller
from moniqua.v1 import control_pb2 as pb

_TIMEOUT = 10.0  # seconds


class Client:
    """A connection to one daemon. Commands return the status of each node that obeyed, that one first."""

    def __init__(self, address: str, token_file: Location) -> None:
        self._caller = Caller(clean_address(address), Token.read(as_path(token_file)))

    @classmethod
    def of_state(cls, state: Location = DEFAULT_STATE) -> Self:
        """The daemon on this device that uses a state folder."""
        folder = StateFolder(state)
        return cls(folder.address(), folder.token)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._caller.close()

    def status(self) -> NodeStatus:
        return self._call("Status", pb.Scope())[0]

    def fleet(self) -> list[NodeStatus]:
        return self._call("Status", pb.Scope(all=True))

    def pause(self, everyone: bool = False) -> list[NodeStatus]:
        return self._call("Pause", pb.Scope(all=everyone))

    def resume(self, everyone: bool = False) -> list[NodeStatus]:
        return self._call("Resume", pb.Scope(all=everyone))

    def stop(self, everyone: bool = False) -> list[NodeStatus]:
        return self._call("Stop", pb.Scope(all=everyone))

    def join(self, peers: str | Iterable[str]) -> NodeStatus:
        return self._call("Join", pb.JoinRequest(peers=address_list(peers)))[0]

    def extend(self, steps: int) -> NodeStatus:
        if not 0 < steps < 1 << 63:
            raise MoniquaError(f"Cannot add {steps} steps. Give a number from 1 up.")
        return self._call("Extend", pb.ExtendRequest(steps=steps))[0]

    def forget(self, name: str) -> NodeStatus:
        """Have the fleet stop counting on a device that is missing. Its id may stand for its name."""
        return self._call("Forget", pb.ForgetRequest(name=name))[0]

    def finish(self) -> NodeStatus:
        """End the job after a few closing steps, without whatever is missing."""
        return self._call("Finish", pb.FinishRequest())[0]

    def evaluate(self, model: Location | bytes) -> Evaluation:
        """Score an ONNX file on every device's held-out data. The file travels, and no sample does."""
        if not isinstance(model, bytes):
            from moniqua.job.model_files import read_model  # It loads onnx, which most calls do not need.

            model = read_model(as_path(model)).SerializeToString()
        return Evaluation.of(self._line().evaluate(model))

    def history(self, node: str | None = None, since: float = 0) -> list[HistoryRow]:
        """A node's past, over all its runs, thinned to a few hundred rows. The last row is the present.

        `node` is the id of another node in the fleet. Rows whose `seconds` are under `since` are left out.
        """
        if node is not None and not re.fullmatch("[0-9a-fA-F]{16}", node):
            raise MoniquaError(f"{node!r} is not a node's id. Give the 16 hex digits of its status.")
        request = pb.HistoryRequest(node=int(node or "0", 16), since=since)
        return [HistoryRow.of(row) for row in self._line().call("History", request, _TIMEOUT).rows]

    def await_exit(self) -> Future[Exit | None]:
        """The daemon's last word as it exits. That is None if it is killed or the connection closes."""
        future = Future[Exit | None]()
        future.set_running_or_notify_cancel()
        self._line().await_exit(lambda last: future.set_result(Exit.of(last) if last else None))
        return future

    def export(self, output: Location | None = None, *, own: bool = False, standalone: bool = False) -> bytes:
        """An ONNX file's bytes, also written to `output` if that is given.

        It is the fleet's best model. `own` asks for this node's present weights instead. A
        `standalone` model takes raw columns or pixels, and answers with the names of classes.
        """
        path = None if output is None else as_path(output)
        if path:
            require_not_a_jobs_model(path)
        model = self._model(own)
        model = made_standalone(model) if standalone else model
        if path:
            write_atomically(path, model)
        return model

    def _model(self, own: bool) -> bytes:
        return self._line().export(pb.ExportRequest(own=own))

    def _call(self, method: str, request: Message) -> list[NodeStatus]:
        return [NodeStatus.of(node) for node in self._line().call(method, request, _TIMEOUT).nodes]

    def _line(self) -> Caller:
        return self._caller


def made_standalone(export: bytes) -> bytes:
    from moniqua.job.standalone import standalone_file  # loads ONNX Runtime, which no other call needs

    model, _, warnings = standalone_file(export)
    for warning in warnings:
        logging.getLogger(__name__).warning("%s", warning)
    return model


def exported(connect: Callable[[], Client], state: Path, own: bool) -> tuple[bytes, list[str]]:
    """A running daemon's model, or else the last checkpoint in `state`, and any warnings about it."""
    try:
        with connect() as client:
            node, model = client.status(), client.export(own=own)
    except NotRunningError:
        from moniqua.store.jobs import export_stored  # loads onnx, which no other call needs

        return export_stored(state, own)
    where = f"The node is {node.state}, at {step_of_total(node)}."
    return model, node.warnings if node.state in ("done", "failed") else [f"The job is not done. {where}"]
