"""A device with only the token, against a peer that serves a bad job."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import onnx
from grpc_health.v1 import health, health_pb2_grpc

from moniqua.job.job import Job
from moniqua.tokens import Token
from moniqua.transport import channels, tls
from moniqua.v1.control_pb2 import Chunk


@contextmanager
def serving(lab, data, then_die=False):
    def fetch(_, context):
        yield Chunk(data=data).SerializeToString()
        if then_die:
            context.abort(grpc.StatusCode.UNAVAILABLE, "power cut")

    methods = {"FetchJob": grpc.unary_stream_rpc_method_handler(fetch)}
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("moniqua.v1.Peer", methods)]
    )
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    credentials = channels.server_credentials(tls.issue(Token.read(lab.job / "token")))
    port = server.add_secure_port("127.0.0.1:0", credentials)
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0)


def test_bad_jobs_are_refused_and_another_peer_is_used(lab, cli):
    job = Job.load(lab.make_job())
    good = job.to_bytes()
    tensor = job.model.graph.initializer[0]
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=str(lab.train))
    with (
        serving(lab, job.to_bytes()) as pointing,
        serving(lab, b"nonsense") as garbled,
        serving(lab, good[:1000], then_die=True) as dying,
        serving(lab, good) as sound,
    ):
        node = lab.start("node", job=False, data=False, peers=[pointing, garbled, dying])
        causes = ("points at files", "damaged", "power cut")
        told = node.wait(lambda status: all(cause in " ".join(status.warnings) for cause in causes))
        assert len(told.warnings) == 3
        assert not (node.state / "job").exists()
        cli("join", sound, "--state", node.state)
        node.wait(lambda status: status.total_steps)
    assert Job.load(node.state / "job").identity == Job.load(lab.job).identity
