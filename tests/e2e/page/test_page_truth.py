"""The page says what is so, what to do about it, and what it does not know."""

import re
import time
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from probed.model.causes import Cause
from probed.model.status import State
from probed.model.units import Hold
from tests.support.page import amend_status, contrasts, garbling, poll
from tests.unit.web.fake_backend import healthy, incident, serving


@pytest.mark.parametrize("trouble", [{"state": State.GAVE_UP}, {"hold": Hold.BUDGET}])
def test_the_next_step_shows_without_opening_the_row(page, url, backend, trouble):
    backend.targets["chat"] = garbling("chat", **trouble)
    step = "Mend it, then run `probed resume chat --refill`."
    amend_status(page, "chat", advice=step, state_advice=step)
    page.goto(url)
    advice = page.locator(".target summary .advice")
    expect(advice).to_have_text("Next step: Mend it, then run probed resume chat --refill.")
    advice.locator("code").click()
    assert page.evaluate("getSelection().toString()") == "probed resume chat --refill"
    expect(page.locator(".target")).to_have_attribute("open", "")


def test_a_drill_and_muted_alerts_are_named(page, url, backend):
    backend.change("chat", state=State.RESTARTING, paused_until=time.time() + 600)
    amend_status(page, "chat", drill=True, muted=True)
    page.goto(url)
    expect(page.locator("h1")).to_have_text("chat is in a planned drill")
    expect(page.locator(".target .flag")).to_contain_text(["drill", "Paused until", "muted"])


def test_garbage_within_grace_is_not_all_well(page, url, backend):
    backend.change("chat", state=State.STARTING)
    backend.samples = [
        replace(each, state=State.STARTING, cause=Cause.CHAR_RUN) for each in backend.samples
    ]
    page.goto(url)
    expect(page.locator("h1")).to_have_text("chat is starting")
    expect(page.locator(".timeline .bad").first).to_be_visible()
    expect(page.locator(".timeline .calm")).to_have_count(0)
    for state, words in [
        (State.STARTING, "chat gave a bad reply"),
        (State.UNHEALTHY, "chat needs attention"),
    ]:
        backend.targets["chat"] = garbling("chat", state=state, hold=Hold.GRACE)
        expect(page.locator("h1")).to_have_text(words)


def test_one_fault_reads_as_plain_words_and_one_finding(page, url, backend):
    backend.targets["chat"] = garbling("chat", "ab" * 5 + "@" * 90)
    assert len(backend.targets["chat"].last_probe.findings) > 1
    backend.records = [incident(reason="degenerate (char_run), 3 probes in a row")]
    page.goto(url)
    expect(page.locator(".target .reason")).to_have_text(
        "the reply is one character over and over (3 probes in a row)"
    )
    expect(page.locator(".incident .reason")).to_have_text("one character over and over")
    expect(page.locator(".target dd[data-key=Finding]")).to_contain_text("'@' repeated 90 times")
    text = page.locator(".target").inner_text()
    assert (text.count("threshold"), text.count("repeated")) == (0, 1)
    assert "degenerate" not in page.locator("main").inner_text()


def test_without_sentences_there_are_still_plain_words(page, backend):
    backend.targets["chat"] = garbling("chat", hold=Hold.BUDGET)
    amend_status(page, "chat", advice=None)
    with serving(backend, "0.0.0.0") as url:
        page.goto(url)
        for words in ("one character over and over", "budget used up", "Enter the token"):
            expect(page.locator(".target summary")).to_contain_text(words)
        page.click(".incident summary")
        expect(page.locator(".incident")).to_contain_text("needs the token")
        assert not re.search("null|undefined|NaN", page.locator("main").inner_text())


def test_unread_incidents_are_not_none_on_record(page, url):
    page.route("**/incidents?*", lambda route: route.fulfill(status=500))
    page.goto(url)
    expect(page.locator("#incidents-note")).to_contain_text("could not be read (HTTP 500)")
    expect(page.locator("#incidents")).to_have_text("Not known.")
    page.unroute("**/incidents?*")
    expect(page.locator(".incident")).to_contain_text("cured")
    expect(page.locator("#incidents-note")).to_be_empty()


def test_evidence_is_retried_and_a_withheld_journal_names_the_command(page, url):
    page.route("**/incidents/*", lambda route: route.abort())
    page.goto(url)
    page.click(".incident summary")
    expect(page.locator(".incident")).to_contain_text("The evidence could not be read")
    page.unroute("**/incidents/*")
    expect(page.locator("dd[data-key=Journal] code")).to_have_text("sudo probed incidents a1b2c3")


def test_unread_history_is_not_the_old_range(page, url):
    page.goto(url)
    target = page.locator(".target")
    expect(target.locator(".timeline")).to_be_visible()
    page.route("**/history/**", lambda route: route.fulfill(status=503))
    page.click("#spans >> text=24h")
    expect(target).to_contain_text("History could not be read (HTTP 503)")
    expect(target.locator(".plot")).to_have_count(0)
    page.unroute("**/history/**")
    expect(target.locator(".timeline")).to_be_visible()
    expect(target).not_to_contain_text("could not be read")


def test_when_probed_is_down_the_page_is_legible_and_ages_are_true(page, url, backend):
    backend.change("chat", last_probe_age_s=0.1)
    backend.targets["code"] = garbling("code", hold=Hold.PAUSED)
    backend.targets["batch"] = healthy("batch", state=State.ASLEEP)
    backend.problems = ("the disk is full",)
    page.clock.install()
    page.goto(url)
    page.click(".record summary")
    expect(page.locator(".target .chart")).to_have_count(6)

    def assert_legible():
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            found = contrasts(page)
            assert len(found) > 100
            assert [each for each in found if each[0] < 4.5] == []

    assert_legible()
    page.route("**/status", lambda route: route.abort())
    poll(page)
    expect(page.locator("h1")).to_have_text("State unknown")
    page.clock.fast_forward("02:00:30")
    chat = page.locator(".target[data-name=chat]")
    expect(chat.locator(".age")).to_have_text("probed 2h ago")
    expect(chat.locator(".state")).to_have_text(re.compile("was .healthy"))
    assert not re.search(r"\bnow\b", page.locator("main").inner_text())
    assert_legible()


def test_the_headline_names_trouble_here_and_on_another_box(page, url, backend):
    row = {"host": "gpu2", "url": "http://gpu2", "state": "no_answer", "level": "attention"}
    table = {"time": "2026-01-01T00:00:00Z", "rows": [row | {"why": "it timed out"}]}
    page.route("**/peers?*", lambda route: route.fulfill(json=table))
    page.route("**/status", lambda route: route.fulfill(json=route.fetch().json() | {"peers": 1}))
    page.goto(url)
    expect(page.locator("h1")).to_have_text("gpu2 does not answer")
    backend.targets["chat"] = garbling("chat")
    expect(page.locator("h1")).to_have_text("chat needs attention, and gpu2 does not answer")
