import asyncio
import logging
import re

from moniqua.node import daemon as node
from moniqua.node.options import NodeOptions
from watch.samples import get


def test_a_blocked_event_loop_fails_the_probe(lab, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    options = NodeOptions(
        data=None, job=lab.make_job(), state=lab.folder / "a", listen="127.0.0.1:0", metrics="127.0.0.1:0"
    )

    async def probe():
        daemon = node.Node(options)
        running = asyncio.create_task(daemon.run())
        await daemon.switchboard()
        port = int(re.search(r":(\d+)/metrics", caplog.text)[1])
        monkeypatch.setattr(node, "_PROBE_SECONDS", 0.1)
        blocked = get(port, "/healthz")[0]  # from the loop's own thread
        monkeypatch.setattr(node, "_PROBE_SECONDS", 100)
        free = (await asyncio.to_thread(get, port, "/healthz"))[0]
        daemon.stop()
        await running
        return blocked, free

    assert asyncio.run(probe()) == (503, 200)
