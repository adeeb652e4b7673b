"""The status page, in real Chromium."""

import re

import pytest
from playwright.sync_api import expect

from probed.model.probes import Warn
from probed.model.status import ProxyStatus, SpareState, State
from tests.support.page import MARKUP
from tests.support.ports import free_port
from tests.unit.web.fake_backend import TOKEN, broken, healthy, incident, serving


def test_it_shows_a_target_and_its_past_and_fetches_nothing_else(page, url):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(url)
    target = page.locator(".target")
    for words in (
        "healthy",
        "Hello",
        "chat.service",
        "baseline 70ms",
        "baseline 44 tok/s",
        "99.93",
    ):
        expect(target).to_contain_text(words)
    expect(target.locator(".timeline .restart")).to_have_count(1)
    expect(target.locator(".timeline .bad").first).to_be_visible()
    expect(target.locator(".chart .trace")).to_have_count(2)
    page.locator(".incident summary").click()
    for words in ("cured", "good reply 41s after the restart", "Last reply"):
        expect(page.locator(".incident")).to_contain_text(words)
    assert all(address.startswith(url) for address in fetched)


def test_it_updates_live_and_says_why_a_restart_is_held(page, url, backend):
    page.goto(url)
    expect(page.locator("h1")).to_have_text("Nothing needs attention")
    backend.targets["chat"] = broken("chat", reason="3 probes in a row", hold_reason="too soon")
    expect(page.locator("h1")).to_have_text("chat needs attention")
    expect(page.locator(".target")).to_contain_text("3 probes in a row")
    expect(page.locator(".flag").first).to_have_text(re.compile("Restart held until .*: too soon"))


def test_a_stop_needs_attention_only_if_unexplained(page, url, backend):
    backend.change("chat", state=State.STOPPED)
    page.goto(url)
    expect(page.locator("h1")).to_have_text("Nothing needs attention")
    backend.change("chat", unexplained=True)
    expect(page.locator("h1")).to_have_text("chat needs attention")
    expect(page.locator(".target")).to_have_attribute("data-tone", "bad")


def test_a_proxy_is_shown_and_one_that_is_down_needs_attention(page, url, backend):
    backend.change("chat", proxy=ProxyStatus(address="127.0.0.1:8080", connected=True))
    page.goto(url)
    expect(page.locator(".target")).to_contain_text("127.0.0.1:8080, up")
    backend.change("chat", warnings={Warn.PROXY_UNRESPONSIVE: "it hangs"})
    expect(page.locator("h1")).to_have_text("chat needs attention")
    expect(page.locator(".target")).to_have_attribute("data-tone", "bad")
    expect(page.locator(".target")).to_contain_text("127.0.0.1:8080, not responding")


def test_a_spare_is_shown_as_it_stands_in_and_fails(page, url, backend):
    def show(**spare):
        proxy = ProxyStatus(address="127.0.0.1:8080", connected=True, spared=3, **spare)
        backend.change("chat", proxy=proxy)

    flag = page.locator('.flag[data-key="spare"]')
    show(spare=SpareState.IDLE, continued=2)
    page.goto(url)
    expect(page.locator(".target")).to_contain_text("not in use, has answered 3")
    expect(page.locator(".target")).to_contain_text("2 finished")
    expect(flag).to_have_count(0)
    show(spare=SpareState.STANDING_IN)
    expect(flag).to_have_text("Spare: standing in, has answered 3 requests")
    show(spare=SpareState.FAILED, spare_problem="<b>no connection</b>")
    expect(flag).to_contain_text("failed its latest request (<b>no connection</b>)")


def test_markup_stays_text(page, url, backend):
    backend.targets["chat"] = broken("chat", MARKUP + "\u202e", model=MARKUP, server_version=MARKUP)
    backend.records = [incident(said=MARKUP, model=MARKUP)]
    backend.problems = (MARKUP,)
    page.add_init_script(f"sessionStorage.setItem('probed-token', '{TOKEN}')")  # for the journal
    page.goto(url)
    page.locator(".incident summary").click()
    expect(page.locator(".target dd samp").first).to_have_text(MARKUP + "\\u202e")
    expect(page.locator(".incident pre")).to_contain_text(MARKUP)
    expect(page.locator("#notices")).to_contain_text(MARKUP)
    assert page.locator("main img, main script, #targets h1, #incidents h1").count() == 0
    assert page.evaluate("window.ran") is None


def test_it_says_when_probed_stops_and_carries_on_when_it_is_back(page, backend):
    port = free_port()
    with serving(backend, port=port) as url:
        page.goto(url)
        expect(page.locator(".target")).to_contain_text("healthy")
    expect(page.get_by_role("alert")).to_contain_text("probed is not answering")
    expect(page.locator("h1")).to_have_text("State unknown")
    assert "not answering" in page.title()
    with serving(backend, port=port):
        expect(page.locator("h1")).to_have_text("Nothing needs attention")
        expect(page.locator("#silence")).to_be_hidden()


def test_it_says_when_probed_hangs(page, url):
    page.goto(url)
    expect(page.locator(".target")).to_contain_text("healthy")
    page.route("**/status", lambda route: None)
    expect(page.get_by_role("alert")).to_contain_text("it timed out")


def test_it_says_when_probes_have_stalled(page, url, backend):
    backend.is_alive = False
    page.goto(url)
    expect(page.locator("h1")).to_have_text("probed has stopped probing")


def test_off_loopback_it_asks_for_the_token(page, backend):
    backend.targets["chat"] = broken("chat", "PRIVATE")
    with serving(backend, "0.0.0.0") as url:
        page.goto(url)
        expect(page.locator(".target")).to_contain_text("unhealthy")
        assert "PRIVATE" not in page.content()
        page.fill("#token", "wrong é")
        page.press("#token", "Enter")
        expect(page.locator("#unlock")).to_contain_text("That token is wrong")
        page.fill("#token", TOKEN)
        page.press("#token", "Enter")
        expect(page.locator(".target")).to_contain_text("PRIVATE")
        expect(page.locator("#unlock")).to_be_hidden()
        assert TOKEN not in page.url


def test_among_many_targets_the_broken_one_is_first(page, url, backend):
    backend.targets = {f"gpu{n}": healthy(f"gpu{n}") for n in range(1000)}
    backend.targets["gpu700"] = broken("gpu700")
    page.goto(url)
    expect(page.locator(".target h3").first).to_have_text("gpu700")
    expect(page.locator(".target")).to_have_count(25)
    page.click("#more-targets")
    expect(page.locator(".target")).to_have_count(50)
    page.fill("#filter", "gpu999")
    expect(page.locator(".target h3")).to_have_text(["gpu999"])


@pytest.mark.parametrize("width", [320, 700, 1280])
def test_long_text_never_widens_the_page(page, url, backend, width):
    backend.targets["chat"] = broken("chat", "G" * 3000, model="m" * 300)
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(url)
    expect(page.locator(".chart").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate(
        "[...document.querySelectorAll('.list')].every(l => l.scrollWidth <= l.clientWidth)"
    )


def test_it_follows_the_colour_scheme(page, url):
    page.goto(url)
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 246, 243)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 23)")
