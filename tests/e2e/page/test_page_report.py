"""The report and the outages, on the page."""

import re

from playwright.sync_api import expect

from tests.support.page import MARKUP, answer_report, outage, poll, record, report

REPORT = "**/report?*"


def test_it_accounts_for_a_target_and_is_not_read_at_every_poll(page, url):
    asked = []
    answer_report(page, lambda address: asked.append(address) or report())
    page.clock.install()
    page.goto(url)
    row = page.locator(".record")
    expect(row.locator(".stat")).to_have_text(
        [
            "99.93%available",
            "6m 24stime down",
            "3outages",
            "12s to 42smedian to notice",
            "1m 56smedian to cure",
            "17bad replies",
        ]
    )
    expect(row).to_contain_text("2 × one character over and over, 1 × a crash")
    expect(row.locator(".trends p")).to_have_text(
        [
            "First token steady at 81ms",
            "Speed 42 tok/s → 34 tok/s, worse",
            "Memory 4.5 GiB → 6.5 GiB, worse",
        ]
    )
    row.locator("summary").click()
    row.get_by_role("slider", name="Memory").press("Home")
    expect(row.locator(".readout")).to_contain_text("(UTC): 4 GiB")
    for _ in range(3):
        with page.expect_response("**/status"):
            poll(page)
    assert len(asked) == 1
    with page.expect_response(REPORT):
        page.clock.fast_forward("01:01")


def test_an_incident_gives_its_outages_length_apart_from_the_restarts(page, url):
    page.goto(url)
    expect(page.locator(".incident .past p")).to_have_text(
        ["outage of 2m 8s", "good reply 41s after the restart"]
    )
    expect(page.locator(".outage summary")).to_contain_text(re.compile("2m 8s.*cured by probed"))


def test_unknowns_and_markup_stay_what_they_are(page, url):
    unknown = dict.fromkeys(("availability", "notice_s", "cure_s", "longest_s", "bad_replies"))
    no_trend = dict.fromkeys(record()["trend"])
    lasting = outage(ended=None, ended_by=None, reason=None, notice_s=None, holds=["dry_run"])
    marked = outage(id="o2", cause="crash", reason=MARKUP, model=MARKUP, unit=None, incidents=[])
    targets = {MARKUP: record(**unknown, trend=no_trend)}
    answer_report(page, lambda _: report(targets, [lasting, marked], outages_total=340))
    page.goto(url)
    expect(page.locator(".record h3")).to_have_text(MARKUP)
    expect(page.locator(".record")).to_contain_text("unknownbad replies")
    expect(page.locator(".outage").first).to_contain_text(re.compile("would have.*still down"))
    expect(page.locator(".outage").last).to_contain_text(MARKUP)
    expect(page.locator("#outages-note")).to_have_text("The latest 2 of 340 outages.")
    assert page.locator("main img, main script").count() == 0
    assert not re.search("null|undefined|NaN", page.locator("main").text_content())


def test_an_unread_report_is_not_the_old_range(page, url):
    page.goto(url)
    expect(page.locator(".record")).to_have_count(1)
    page.route(REPORT, lambda route: route.fulfill(status=500))
    page.click("#ranges >> text=30d")
    expect(page.locator("#report-note")).to_contain_text("could not be read (HTTP 500)")
    expect(page.locator("#report, #outages")).to_have_text(["Not known."] * 2)
    answer_report(page, lambda address: report(outages=[]) if "since=30d" in address else None)
    expect(page.locator("#outages")).to_have_text("None in the last 30d.")
    expect(page.locator("#report-note")).not_to_contain_text("could not be read")


def test_of_many_targets_the_worst_is_first_and_asks_for_its_days(page, url):
    many = {f"gpu{n}": record(days=[]) for n in range(1000)}
    many["gpu700"]["availability"] = 0.5
    answer_report(page, lambda a: report({"gpu700": record()} if "target=gpu700" in a else many))
    page.goto(url)
    expect(page.locator(".record")).to_have_count(10)
    expect(page.locator(".record h3").first).to_have_text("gpu700")
    page.locator(".record summary").first.click()
    expect(page.locator(".record .chart")).to_have_count(4)
