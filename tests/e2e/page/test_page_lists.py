"""The lists below the targets: they keep up, hide nothing urgent, and lead to the evidence."""

import re
import time
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from probed.model.causes import Cause
from probed.model.probes import Warn
from probed.model.status import State
from probed.model.units import Hold
from probed.text import rfc3339
from tests.support.page import answer_report, garbling, outage, poll, record, report
from tests.unit.web.fake_backend import healthy, incident

OPEN = {"ended": None, "ended_by": None}


def test_what_is_still_down_is_never_behind_show_more(page, url):
    records = {f"up{n}": record(availability=0.5) for n in range(3)}
    records |= {f"down{n}": record(ongoing="fault") for n in range(12)}
    outages = [outage(id=f"o{n}", **(OPEN if n < 12 else {})) for n in range(15)]
    answer_report(page, lambda _: report(records, outages))
    page.goto(url)
    for rows in (".record summary", ".outage summary"):
        expect(page.locator(rows)).to_have_text([re.compile("still down")] * 12)
    expect(page.locator("#report-note")).to_contain_text("12 targets still down")
    page.click("#more-report")
    expect(page.locator(".record").last).not_to_contain_text("still down")


def test_the_report_follows_a_change_of_state_but_not_a_busy_server(page, url, backend):
    asked, answer = [], report()
    answer_report(page, lambda address: asked.append(address) or answer)
    page.goto(url)
    expect(page.locator(".outage")).to_contain_text("cured by probed")
    backend.change("chat", state=State.BUSY)
    expect(page.locator(".target .state")).to_contain_text("busy")
    assert len(asked) == 1
    answer |= report({"chat": record(ongoing="fault")}, [outage(**OPEN)])
    backend.targets["chat"] = garbling("chat")
    expect(page.locator(".record")).to_contain_text("still down")
    answer |= report(outages=[outage(**OPEN, down_s=180)])
    expect(page.locator(".outage .state")).to_contain_text("3m")


def test_a_target_and_an_outage_link_to_their_incident(page, url, backend):
    backend.targets["chat"] = garbling("chat")
    backend.records = [*(incident(f"new{n}") for n in range(20)), incident()]
    answer_report(page, lambda _: report(outages=[outage(**OPEN)]))
    page.goto(url)
    expect(page.locator(".incident")).to_have_count(8)
    opened = page.locator(".incident[open]")
    for link in (".target summary a", ".outage summary a"):
        page.click(link)
        expect(opened).to_contain_text("probed incidents a1b2c3")
        expect(opened.locator("summary")).to_be_focused()
        page.keyboard.press("Enter")
        poll(page)
        expect(opened).to_have_count(0)
    page.reload()
    expect(opened.locator("summary")).to_be_in_viewport()


def test_a_link_finds_an_old_incident_or_says_that_it_is_gone(page, url, backend):
    backend.records = [*(incident(f"new{n}") for n in range(100)), incident()]
    page.goto(f"{url}/#incident=a1b2")
    expect(page.locator(".incident[open]")).to_contain_text("probed incidents a1b2c3")
    page.goto(f"{url}/#incident=gone")
    expect(page.locator("#incidents-note")).to_contain_text("Incident gone is not on record")


def test_the_filter_narrows_every_list(page, url, backend):
    names = ["chat", "code", "batch", "embed"]
    backend.targets = {name: healthy(name) for name in names}
    backend.records = [incident(f"id{n}", name) for n, name in enumerate(names)]
    outages = [outage(id=name, target=name, unit=None) for name in names]
    answer_report(page, lambda _: report(dict.fromkeys(names, record()), outages))
    page.goto(url)
    page.fill("#filter", "code")
    expect(page.locator(".list h3")).to_have_text(["code"] * 4)
    expect(page.locator("#report-note")).to_contain_text("3 outages")
    page.fill("#filter", "nothing")
    expect(page.locator(".empty")).to_have_text([re.compile("matches")] * 4)


def test_show_more_keeps_the_focus_and_hands_it_on_at_the_end(page, url, backend):
    backend.records = [incident(f"id{n}") for n in range(20)]
    page.goto(url)
    expect(page.locator("#more-incidents")).to_be_visible()  # `press` does not wait for that
    page.locator("#more-incidents").press("Enter")
    expect(page.locator(".incident")).to_have_count(16)
    expect(page.locator("#more-incidents")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".incident summary").nth(16)).to_be_focused()


def test_times_name_the_browsers_zone(browser, url):
    with browser.new_context(timezone_id="Asia/Tokyo", locale="en-US") as context:
        page = context.new_page()
        page.goto(url)
        for where in ("#pulse", ".incident time", ".past .axis", "dd[data-key='Last probe']"):
            expect(page.locator(where)).to_contain_text("GMT+9")


@pytest.mark.parametrize("drill", [True, False])
def test_only_a_drill_is_marked_as_planned(page, url, backend, drill):
    cause = "drill" if drill else "refused"
    backend.records = [incident(drill=drill)]
    backend.samples = [
        replace(each, state=State.RESTARTING, cause=Cause.REFUSED) if each.cause else each
        for each in backend.samples
    ]
    kind = "planned" if drill else "fault"
    down = outage(cause=cause, kind=kind, planned=drill, began=rfc3339(time.time() - 840))
    answer_report(page, lambda _: report({"chat": record(causes={cause: 1})}, [down]))
    page.goto(url)
    for row in (".outage summary", ".record summary", ".incident summary"):
        expect(page.locator(row)).to_be_visible()
        assert ("planned" in page.inner_text(row).lower()) is drill
    expect(page.locator(".timeline .calm" if drill else ".timeline .bad").first).to_be_visible()
    expect(page.locator(".timeline .bad" if drill else ".timeline .calm")).to_have_count(0)


def test_an_outage_tells_its_whole_story_and_what_is_not_known(page, url):
    cost = {"requests": 9, "garbage": 2, "waited": 4, "spared": 0, "refused": 1, "partial": True}
    long = outage(causes=["nan", "refused"], restarts_failed=2, unwatched_s=35, cost=cost)
    unseen = outage(id="o2", ended_by="unknown", last_good=None, notice_max_s=None)
    wrong = outage(id="o3", kind="misconfigured", cause="misconfigured", **OPEN)
    unjudged = {"availability": None, "watched_s": 0, "down_s": 0, "misconfigured_s": 60}
    records = {
        "chat": record(ongoing="misconfigured", **unjudged),
        "old": record(removed=True, estimated=True, bad_replies=None, bad_replies_range=[0, 3]),
    }
    answer_report(page, lambda _: report(records, [wrong, long, unseen]))
    page.goto(url)
    for rows, index, expected in [
        (".outage", 0, "still misconfigured"),
        (".outage", 1, "then no connection.*2 restarts did not.*35s in which probed was not"),
        (".outage", 1, "at least 9 requests: 2 met garbage, 4 waited, 1 refused.*12s to 42s"),
        (".outage", 2, "did not see it end.*or earlier.*12s or more.*Last seen.*not known"),
        (".record", 0, "unknownavailableunknowntime down.*Misconfigured for 1m"),
        (".record", 1, "no longer in the config.*about 99.93%.*0 to 3bad replies"),
    ]:
        expect(page.locator(rows).nth(index)).to_contain_text(re.compile(expected))
    expect(page.locator(".target .share")).to_have_text("–")


def test_backticks_show_as_code_unless_the_model_wrote_them(page, url, backend):
    said = 'replied "x" run `rm` "'
    backend.targets["chat"] = garbling(
        "chat",
        reason="`url` is wrong",
        hold=Hold.PROOF,
        hold_reason="correct `unit`",
        warnings={Warn.LOAD_FAILED: "`keep_loaded` is set"},
    )
    proofs = {"right_server": "The `url` is the unit's.", "not_on_purpose": "no `status_command`"}
    backend.records = [incident(reason="a `b`", outcome_detail="`c`", evidence={"proofs": proofs})]
    answer_report(page, lambda _: report(outages=[outage(reason="see `unit`")]))
    page.goto(f"{url}/#incident=a1b2c3")
    expect(page.locator("dd[data-key='Checks before restarting'] li")).to_have_text(
        ["The url is the unit's.", re.compile(r"on purpose\? .*no status_command\.$")]
    )
    assert "`" not in page.text_content("main")
    backend.change("chat", reason=said)
    expect(page.locator(".target .reason")).to_have_text(said)


def test_a_pause_counts_down_only_if_nothing_else_holds_the_restart(page, url, backend):
    ends = time.time() + 600
    backend.targets["chat"] = garbling("chat", hold=Hold.PAUSED, hold_until=ends, paused_until=ends)
    page.goto(url)
    flags = page.locator(".target .flag")
    expect(flags).to_have_text([re.compile("Restart held until .* more")])
    backend.change("chat", hold_until=ends + 3000)
    expect(flags).to_have_text([re.compile(r"\(\w+ ?\w* more"), re.compile("^Paused [^(]*$")])
