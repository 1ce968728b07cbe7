"""docs/watching.md against the tools that it names. `.ci/watch` installs them and runs this."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from testbed.lab import ROOT, until

from moniqua.metrics import NODE_METRICS, PEER_METRICS, serve_metrics
from watch.samples import HOSTILE, get, metrics_port, node, peer

MANUAL = (ROOT / "docs" / "watching.md").read_text()


def block(heading, language):
    section = MANUAL.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return textwrap.dedent(re.search(f"```{language}\n(.*?)```", section, re.DOTALL)[1])


def promtool(*arguments, text=""):
    return subprocess.run(["promtool", "check", *arguments], input=text, text=True).returncode


@pytest.fixture
def daemon(lab):
    lab.make_job()
    first = lab.start("a", "--metrics", "127.0.0.1:0", "--eval-data", lab.test)
    lab.start("b", peers=[first])
    first.advance()
    return first


def test_the_grpcurl_recipe(lab, daemon):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "NODE": daemon.address}
    script = ["bash", "-eu", "-c", block("grpcurl", "sh")]
    output = subprocess.check_output(script, cwd=lab.folder, env=environment, text=True)
    fleet, history, health = map(json.loads, re.findall(r"^\{.*?^\}", output, re.DOTALL | re.MULTILINE))
    assert "moniqua.v1.Control.Status" in output
    assert fleet["nodes"][0]["name"] == "a"
    assert int(fleet["nodes"][0]["steps"]) > 0
    assert len(fleet["nodes"]) == 2 or "did not answer" in output
    assert int(history["rows"][-1]["bytes_sent"]) > 0
    assert health == {"status": "SERVING"}
    anonymous = ["grpcurl", "-cacert", "certs/ca.pem", "-authority", "moniqua", "-connect-timeout", "5"]
    assert subprocess.run([*anonymous, daemon.address, "list"], cwd=lab.folder).returncode


def test_promtool_accepts_a_daemon_s_metrics(daemon):
    text = until(
        lambda: "\nmoniqua_accuracy_ratio" in (text := get(metrics_port(daemon), "/metrics")[1]) and text
    )
    assert 'moniqua_peer_up{peer="b"' in text
    assert promtool("metrics", text=text) == 0
    assert promtool("metrics", text=text.replace("_total", "")) != 0


def test_promtool_accepts_any_name():
    with serve_metrics("127.0.0.1", 0, lambda: node(peers=[peer(name=HOSTILE)]), lambda: True) as port:
        text = get(port, "/metrics")[1]
    assert "window.hurt" in text
    assert promtool("metrics", text=text) == 0


def test_the_manual_lists_every_metric_and_its_scrape_job_is_valid(tmp_path):
    assert not [name for name, *_ in (*NODE_METRICS, *PEER_METRICS) if f"`{name}`" not in MANUAL]
    (tmp_path / "prometheus.yml").write_text(block("Metrics", "yaml"))
    assert promtool("config", tmp_path / "prometheus.yml") == 0
