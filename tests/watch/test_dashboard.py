import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import count
from urllib.parse import urlsplit

import pytest

from moniqua.dashboard.feed import Feed
from moniqua.dashboard.server import serve_dashboard
from watch.samples import Daemon, fleet, get, member, node


@pytest.fixture(scope="module")
def port():
    with serve_dashboard(Daemon([node(name="a\u202eb")]).connect) as url:
        assert urlsplit(url).hostname == "127.0.0.1"
        yield urlsplit(url).port


def test_the_page_and_all_that_it_names_are_served_from_here(port):
    code, page, headers = get(port, "/")
    assert code == 200
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    names = {*re.findall(r'(?:src|href)="(.*?)"', page), *re.findall(r'"\./(.*?)"', get(port, "/main.js")[1])}
    assert {"style.css", "graph.js"} < names
    assert {get(port, f"/{name}")[0] for name in names} == {200}


@pytest.mark.parametrize(
    ("host", "code"),
    [
        ("localhost:9", 200),
        ("[::1]", 200),
        ("other.test", 403),
        ("localhost.other.test:7452", 403),
        ("", 403),
    ],
)
def test_only_loopback_s_own_names_are_answered(port, host, code):
    assert get(port, "/fleet.json", Host=host)[0] == code


def test_nothing_else_can_be_read_or_changed(port):
    assert {get(port, path)[0] for path in ("/../server.py", "/page/index.html", "/%2e%2e/feed.py")} == {404}
    assert get(port, "/fleet.json", "POST")[0] == 501


def test_names_cannot_turn_the_text_around(port):
    assert json.loads(get(port, "/fleet.json")[1])["fleet"]["devices"][0]["name"] == r"a\u202eb"


@pytest.mark.parametrize(("size", "seconds"), [(4, 2), (100, 10)])
def test_many_tabs_make_one_call_and_large_fleets_are_asked_less_often(size, seconds):
    daemon, now = Daemon(fleet(size)), [0.0]
    feed = Feed(daemon.connect, lambda: now[0])
    assert daemon.calls == 0
    for now[0], calls in [(0, 1), (seconds - 0.1, 1), (seconds, 2)]:
        with ThreadPoolExecutor(8) as tabs:
            assert len(set(tabs.map(lambda _: feed.document(), range(40)))) == 1
        assert daemon.calls == calls


def test_the_last_sight_of_the_fleet_outlasts_the_daemon():
    daemon, clock = Daemon(fleet(3)), iter(range(0, 1000, 10))
    feed, seen = Feed(daemon.connect, lambda: next(clock)), []
    for daemon.nodes in (fleet(3), [], fleet(2)):
        document = json.loads(feed.document())
        seen.append((bool(document["trouble"]), len(document["fleet"]["devices"])))
    assert seen == [(False, 3), (True, 3), (False, 2)]


def test_a_history_is_fetched_once_a_poll_and_then_only_its_new_rows():
    daemon, clock, asked = Daemon(fleet(3)), count(0, 10), []
    whole, other = daemon.history, daemon.nodes[2].id
    daemon.history = lambda node, since=0: asked.append(since) or whole(node, since) or whole(node)[-1:]
    feed = Feed(daemon.connect, lambda: next(clock))
    for daemon.rows in (300, 310, 5):  # At the last, the node has lost its history.
        feed.document()
        for _ in range(2):
            assert json.loads(feed.history(other))["rows"] == [*map(asdict, whole(other))]
    assert asked == [0, 298, 308, 0]
    assert json.loads(feed.history("f" * 16)) == {"rows": []}


def test_a_node_that_goes_down_keeps_its_bytes_and_its_curves():
    daemon, clock = Daemon(fleet(2)), count(0, 10)
    feed, other = Feed(daemon.connect, lambda: next(clock)), daemon.nodes[1]
    feed.document()
    before = feed.history(other.id)
    daemon.nodes = [node(state="joining", total_steps=0)]  # The daemon that is asked has started again.
    feed.document()
    daemon.nodes, daemon.rows = [node(members=[member(0), member(1, "down")])], 0
    for _ in range(2):
        down = json.loads(feed.document())["fleet"]["devices"][1]
    assert (down["state"], down["last"]["lifetime_bytes_sent"]) == ("down", other.lifetime_bytes_sent)
    assert feed.history(other.id) == before
