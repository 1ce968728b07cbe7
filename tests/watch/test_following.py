"""What a daemon tells those who watch it: any node's past, its speed, and why it exits."""

import pytest

from moniqua.errors import MoniquaError
from moniqua.node.speed import Speedometer


def test_a_history_crosses_the_links_and_each_exit_gives_its_reason(lab):
    lab.make_job()
    first = lab.start("a")
    second = lab.start("b", peers=[first], step_seconds=0.05)
    other = second.wait(lambda status: status.steps_per_second)
    assert other.steps_per_second <= 25
    with first.client() as client, second.client() as direct:
        fetched = client.history(other.id)
        assert fetched[:-1] == direct.history()[: len(fetched) - 1] != []
        assert fetched[0] != client.history()[0]
        since = fetched[-1].seconds
        assert min(row.seconds for row in client.history(other.id, since)) >= since > 0
        for node, text in (("f" * 16, "does not answer"), ("b", "not a node's id")):
            with pytest.raises(MoniquaError, match=text):
                client.history(node)

        exits = client.await_exit(), direct.await_exit()
        direct.stop()
        last = exits[1].result(60)
        assert (last.reason, [peer.alive for peer in last.node.peers]) == ("stopped", [True])
        assert last.history[-1].bytes_sent == last.node.lifetime_bytes_sent > 0
        client.stop(everyone=True)
        assert exits[0].result(60).reason == "fleet_stopped"

    second.process.wait(60)
    second.launch()
    again = second.status()
    assert again.lifetime_bytes_sent - again.bytes_sent >= last.node.bytes_sent
    with second.client() as client:
        killed = client.await_exit()
        second.kill()
        assert killed.result(60) is None


@pytest.mark.parametrize("rate", [0.01, 3, 500])
def test_speed_is_that_of_late_and_starts_afresh_after_a_pause_or_a_rollback(rate):
    meter = Speedometer()
    for now in range(3001):
        steps = min(now, 1000) * 1000 + int(max(now - 1000, 0) * rate)
        meter.note(steps, True, now)
    assert meter.steps_per_second(steps, now) == pytest.approx(rate)
    meter.note(steps - 1, True, now + 1)
    assert meter.steps_per_second(steps - 1, now + 1) is None
    meter.note(steps + 9, False, now + 2)
    assert meter.steps_per_second(steps + 9, now + 2) is None
