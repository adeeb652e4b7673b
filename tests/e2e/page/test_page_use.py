"""The page in the hand: by keyboard, by touch and on a small screen."""

import re

from playwright.sync_api import expect

from probed.model.status import State
from tests.support.page import garbling, poll
from tests.unit.web.fake_backend import healthy

SELECTION = "getSelection().toString()"
TIME = r"\d\d:\d\d( \S+)?"


def select(locator, length):
    locator.evaluate(
        "(p, length) => getSelection().setBaseAndExtent(p.firstChild, 0, p.firstChild, length)",
        length,
    )


def test_focus_and_selection_survive_moves_and_updates(page, url, backend):
    backend.targets = {f"gpu{n}": healthy(f"gpu{n}") for n in range(40)}
    backend.targets["gpu39"] = garbling("gpu39")
    page.goto(url)
    names = page.locator(".target h3")
    focused = page.locator("[data-name=gpu9].target summary")
    focused.focus()
    select(page.locator("[data-name=gpu39] .reason"), 26)

    backend.targets["gpu9"] = garbling("gpu9", state=State.GAVE_UP)
    backend.targets["gpu39"] = garbling("gpu39", count=10)
    expect(names.first).to_have_text("gpu9")
    expect(page.locator("[data-name=gpu39] .reason")).to_contain_text("10 probes")
    expect(focused).to_be_focused()
    assert page.evaluate(SELECTION) == "the reply is one character"

    # It sinks below the 25 rows that are shown.
    select(page.locator("[data-name=gpu39] h3"), 5)
    backend.targets["gpu39"] = healthy("gpu39")
    expect(names.last).to_have_text("gpu39")
    expect(focused).to_be_focused()
    assert page.evaluate(SELECTION) == "gpu39"


def test_at_360_px_the_reply_comes_first_and_whole(page, url, backend):
    said = "Hello there" + "!" * 80
    backend.targets = {f"gpu{n}": healthy(f"gpu{n}") for n in range(5)}
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(url)
    expect(page.locator(".target")).to_have_count(5)
    backend.targets["gpu3"] = garbling("gpu3", said)
    reply = page.locator(".target summary .garbage")
    expect(reply).to_have_text(said)
    expect(reply).to_be_in_viewport(ratio=1)
    assert reply.evaluate("p => p.scrollWidth <= p.clientWidth && p.scrollHeight <= p.clientHeight")
    assert reply.bounding_box()["y"] < page.locator(".target .reason").bounding_box()["y"]


def test_charts_have_scales_and_are_read_by_keyboard(page, url):
    page.goto(url)
    speed = page.get_by_role("slider", name="Speed")
    expect(speed.locator(".level text")).to_have_text(["0", "30/s", "60/s"])
    timeline = page.get_by_role("slider", name="Verdicts")
    expect(timeline.locator(".axis span")).to_have_text([re.compile(TIME)] * 3)
    page.focus(".target summary")
    page.keyboard.press("Tab")
    expect(timeline.locator(".readout")).to_have_text(re.compile(f"{TIME}: good reply"))
    for key in ("PageDown", *["ArrowLeft"] * 7):
        page.keyboard.press(key)
    fault = re.compile(f"{TIME}: one character over and over")
    expect(timeline.locator(".readout")).to_have_text(fault)
    expect(timeline).to_have_attribute("aria-valuetext", fault)
    with page.expect_response("**/status"):
        poll(page)
    page.keyboard.press("Tab")
    expect(page.locator(".target dd a")).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.locator(".readout")).to_have_text(re.compile(f"{TIME}: 80ms"))


def test_charts_are_read_by_touch(browser, url):
    with browser.new_context(has_touch=True, viewport={"width": 360, "height": 900}) as context:
        page = context.new_page()
        page.goto(url)
        timeline = page.get_by_role("slider", name="Verdicts")
        timeline.tap(position={"x": timeline.bounding_box()["width"] * 0.805, "y": 20})
        expect(page.locator(".readout")).to_contain_text("one character over and over")
        expect(page.locator(".target")).to_have_attribute("open", "")
        page.get_by_role("slider", name="Speed").tap()
        expect(page.locator(".readout")).to_have_text(re.compile(f"{TIME}: 42 tok/s"))


def test_a_state_in_the_filter_means_that_state(page, url, backend):
    backend.targets |= {
        "code": garbling("code"),
        "healthy-eating": garbling("healthy-eating", state=State.GAVE_UP),
        "batch": healthy("batch"),
    }
    page.goto(url)
    for words, names in [
        ("healthy", ["chat", "batch"]),
        ("unhealthy", ["code"]),
        ("HEALTHY bat", ["batch"]),
        ("gave up", ["healthy-eating"]),
        ("healt", ["healthy-eating", "chat", "batch"]),
    ]:
        page.fill("#filter", words)
        expect(page.locator(".target h3")).to_have_text(names)
