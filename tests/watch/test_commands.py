"""`status`, `dashboard` and `certificates`, against a real daemon."""

import json
import os
import signal
import socket
import subprocess
from urllib.parse import urlsplit

from testbed.lab import MONIQUA, until

from moniqua.tokens import Token
from watch.samples import get, start_dashboard


def read_until(process, text):
    assert any(text in line for line in process.stdout)


def test_watchers_outlast_a_restart_and_the_curves_carry_on(lab, cli):
    lab.make_job()
    daemon = lab.start("a")
    lab.start("b", peers=[daemon])
    before = daemon.advance()
    fleet = json.loads(cli("status", "--all", "--json", "--state", daemon.state).stdout)
    assert (fleet["format"], fleet["nodes"][0]["id"]) == (1, before.id)
    dashboard, url = start_dashboard(lab, daemon)
    command = [*MONIQUA, "status", "--watch", "--state", daemon.state]
    watch = lab.spawn(command, stdout=subprocess.PIPE, text=True)
    read_until(watch, "training, step")

    def feed():
        return json.loads(get(urlsplit(url).port, "/fleet.json")[1])

    assert daemon.stop() == 0
    read_until(watch, "a was stopped at step")
    assert until(lambda: feed()["trouble"])["reason"] == "stopped"  # No page was open as it exited.
    daemon.launch()  # on another port
    read_until(watch, "a at ")
    until(lambda: (document := feed())["trouble"] is None and document["fleet"]["job"]["total_steps"])
    history = json.loads(get(urlsplit(url).port, f"/history/{before.id}.json")[1])["rows"]
    sent = [row["bytes_sent"] for row in history]
    assert sent == sorted(sent)
    assert sent[-1] >= before.bytes_sent > 0
    daemon.kill()
    read_until(watch, "Waiting for the daemon")
    assert until(lambda: feed()["trouble"])["reason"] == "lost"
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as in a shell's background job
        for process in (watch, dashboard):
            process.send_signal(signal.SIGINT)
            assert process.wait() == 0


def test_not_running_unreachable_and_wrong_token_are_told_apart(lab, cli):
    lab.make_job()
    daemon = lab.start("a", data=False)
    Token.new().write(other := lab.folder / "other")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{closed.getsockname()[1]}"
        mistakes = {
            "is not running": ["--state", lab.folder / "none"],
            "is unreachable": ["--address", nobody, "--token-file", lab.job / "token"],
            "Wrong token": ["--address", daemon.address, "--token-file", other],
        }
        for command in (["status", "--json"], ["status", "--watch"], ["dashboard", "--port", 0]):
            for text, arguments in mistakes.items():
                result = cli(*command, *arguments, code=1)
                assert ([known for known in mistakes if known in result.stderr], result.stdout) == (
                    [text],
                    "",
                )
    port = daemon.address.split(":")[1]
    assert "--port" in cli("dashboard", "--port", port, "--state", daemon.state, code=1).stderr


def test_certificates_keep_the_key_private_and_replace_nothing(tmp_path, cli):
    Token.new().write(tmp_path / "token")
    cli("certificates", tmp_path / "certs", "--state", tmp_path)
    key = tmp_path / "certs" / "key.pem"
    assert key.stat().st_mode & 0o777 == 0o600 or os.name != "posix"
    before = key.read_bytes()
    assert "already exists" in cli("certificates", key.parent, "--state", tmp_path, code=1).stderr
    assert key.read_bytes() == before
    assert "--token-file" in cli("certificates", tmp_path / "more", "--state", key.parent, code=1).stderr
