"""The dashboard in headless Chromium. `.ci/browser` installs what it needs and runs this."""

import shutil
from dataclasses import replace
from itertools import combinations

import pytest
from playwright.sync_api import expect, sync_playwright

from moniqua.dashboard.server import serve_dashboard
from watch.samples import HOSTILE, Daemon, fleet, node, peer, start_dashboard

PATIENCE = 120_000  # milliseconds
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    """Fails the test if a script fails, the policy blocks something, or anything comes from elsewhere."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.set_default_timeout(PATIENCE)
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: "net::ERR_" in line.text or faults.append(line.text))
    page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent.url))
    yield page
    page.close()
    assert faults == []


def scrolls_sideways(page):
    return page.locator("html").evaluate("page => page.scrollWidth > page.clientWidth")


def test_a_real_fleet_is_drawn_and_followed_through_losses(lab, page):
    lab.make_job()
    first = lab.start("n0", "--eval-data", lab.test, step_seconds=0.05)
    others = [lab.start(f"n{i}", peers=[first], step_seconds=0.05) for i in (1, 2, 3)]
    first.wait(lambda status: sum(peer.alive for peer in status.peers) == 3)
    dashboard, url = start_dashboard(lab, first)
    page.goto(url)
    expect(page.locator('.node[data-state="training"]')).to_have_count(4)
    expect(page.locator(".link:not(.lost)")).to_have_count(6)
    expect(page.locator(".plot polyline")).to_have_count(5)
    loss = page.locator(".plot polyline").first
    expect(loss).not_to_have_attribute("points", loss.get_attribute("points"))
    expect(page.locator("#totals")).to_contain_text("bit/s")

    others[0].kill()
    expect(page.locator('.node[data-state="down"] text')).to_have_text("n1")
    expect(page.locator("#totals")).to_contain_text("3 of 4")

    first.stop()
    expect(page.get_by_role("alert")).to_contain_text("is not running")
    expect(page.locator("main")).to_be_visible()
    first.launch()
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator('.node[data-state="training"]')).to_have_count(3)

    dashboard.kill()
    expect(page.get_by_role("alert")).to_contain_text("The dashboard has stopped")


def test_a_hundred_nodes_each_have_a_place_and_a_name(page):
    nodes = [replace(one, name=f"warehouse-{one.name}", warnings=["Make room."]) for one in fleet(100)]
    with serve_dashboard(Daemon(nodes).connect) as url:
        page.goto(url)
        expect(page.locator(".node text")).to_have_count(100)
        assert len(set(page.locator(".node text").all_text_contents())) == 100
        dots = page.locator(".dot").evaluate_all(
            "all => all.map(dot => dot.getBoundingClientRect().toJSON())"
        )
        for a, b in combinations(dots, 2):
            assert abs(complex(a["x"] - b["x"], a["y"] - b["y"])) > 9
        expect(page.locator("#warnings li")).to_have_count(1)

        page.locator(".dot").nth(42).hover()
        expect(page.locator(".link.near")).to_have_count(len(nodes[42].peers))
        page.get_by_role("button", name="warehouse-pi7", exact=True).click()
        expect(page.locator("#chosen b")).to_have_text("warehouse-pi7")
        page.get_by_role("button", name="Loss").click()
        expect(page.locator("tbody th").first).to_have_text(max(nodes, key=lambda one: one.loss).name)

        page.set_viewport_size({"width": 360, "height": 700})
        expect(page.locator(".node text")).to_have_count(1 + len(nodes[7].peers))
        assert not scrolls_sideways(page)


def test_names_and_warnings_stay_text(page):
    odd = node(name=HOSTILE, address=HOSTILE, warnings=[HOSTILE + "x" * 500], peers=[peer(name=HOSTILE)])
    with serve_dashboard(Daemon([odd, node(2, state=HOSTILE)]).connect) as url:
        page.goto(url)
        expect(page.locator("#warnings")).to_contain_text('<img src=x onerror="window.hurt=1">')
        assert page.locator("img").count() == 1  # the logo
        assert not scrolls_sideways(page)


def test_a_node_with_no_job_yet_is_drawn_in_light_and_dark(page):
    daemon = Daemon([node(state="joining", total_steps=0, loss=None, accuracy=None, seconds_left=None)])
    daemon.history = list
    with serve_dashboard(daemon.connect) as url:
        page.goto(url)
        expect(page.locator("#progress")).to_contain_text("Getting the job ready")
        assert "NaN" not in page.content()
        expect(page.locator("#fleet")).to_have_css("background-color", "rgb(255, 255, 255)")
        page.emulate_media(color_scheme="dark")
        expect(page.locator("#fleet")).not_to_have_css("background-color", "rgb(255, 255, 255)")
