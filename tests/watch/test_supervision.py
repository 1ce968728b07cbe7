"""A real daemon, as systemd, a probe and a log collector see it."""

import json
import socket
import tempfile
from pathlib import Path

import pytest
from testbed.lab import until

from moniqua.transport.systemd import Notifier
from watch.samples import get, metrics_port

pytestmark = pytest.mark.skipif(not hasattr(socket, "AF_UNIX"), reason="needs Unix sockets")


class Systemd:
    def __init__(self, line):
        self._line, self._heard = line, []
        self.env = {"NOTIFY_SOCKET": line.getsockname(), "WATCHDOG_USEC": "2000000"}

    def heard(self):
        while True:
            try:
                lines = self._line.recv(4096).decode().splitlines()
            except BlockingIOError:
                return self._heard
            self._heard.append(dict(line.split("=", 1) for line in lines))

    def wait(self, key, text=""):
        return until(lambda: [m for m in self.heard() if key in m and text in m["STATUS"]])


@pytest.fixture
def systemd():
    # A socket's path must be short, and pytest's are not.
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
        line.bind(str(Path(folder) / "notify"))
        line.setblocking(False)
        yield Systemd(line)


def test_messages_come_at_each_change_and_well_within_the_watchdog_s_time(systemd, monkeypatch):
    for name, value in systemd.env.items():
        monkeypatch.setenv(name, value)
    notifier = Notifier()
    for now, ready, stopping in [(0, 0, 0), (0.1, 0, 0), (0.2, 1, 0), (0.3, 1, 0), (0.8, 0, 0), (0.9, 0, 1)]:
        notifier.tell(now, "joining", f"at {now}", bool(ready), bool(stopping))
    assert [(next(iter(message)), message["STATUS"]) for message in systemd.heard()] == [
        ("EXTEND_TIMEOUT_USEC", "at 0"),
        ("READY", "at 0.2"),
        ("READY", "at 0.8"),
        ("STOPPING", "at 0.9"),
    ]


def test_a_daemon_that_waits_for_peers_is_ready_and_logs_json(lab, systemd):
    lab.make_job()
    daemon = lab.start("a", "--metrics", "127.0.0.1:0", "--log-format", "json", env=systemd.env)
    assert systemd.wait("READY", "Waiting for peers")[0]["WATCHDOG"] == "1"
    port = metrics_port(daemon)
    until(lambda: get(port, "/readyz")[:2] == (200, "joining\n"))
    until(lambda: 'moniqua_state{state="joining"} 1' in get(port, "/metrics")[1])
    until(lambda: "Waiting for peers" in daemon.log)
    systemd.heard()  # the socket's queue is short
    daemon.process.terminate()
    systemd.wait("STOPPING")
    assert daemon.process.wait() == 0
    lines = [json.loads(line) for line in daemon.log.splitlines()]
    assert {(line["format"], line["node"]) for line in lines} == {(1, "a")}
    assert any(line["level"] == "warning" and "Waiting for peers" in line["message"] for line in lines)


def test_a_daemon_that_waits_for_its_job_is_ready(lab, systemd):
    lab.make_job()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{closed.getsockname()[1]}"
        daemon = lab.start("a", "--metrics", "127.0.0.1:0", job=False, peers=[nobody], env=systemd.env)
        systemd.wait("READY", "Waiting for a peer with the job")
        until(lambda: get(metrics_port(daemon), "/readyz")[0] == 200)


def test_a_daemon_with_bad_data_is_never_ready_and_says_why_in_json(lab, systemd):
    lab.make_job()
    (bad := lab.folder / "bad.npz").write_text("not arrays")
    daemon = lab.start("a", "--data", bad, "--log-format", "json", env=systemd.env)
    until(lambda: (systemd.heard(), daemon.process.poll() is not None)[1])
    assert daemon.process.returncode == 1
    assert systemd.heard()
    assert not [message for message in systemd.heard() if "READY" in message]
    last = json.loads(daemon.log.splitlines()[-1])
    assert last["level"] == "error"
    assert "bad.npz" in last["message"]
