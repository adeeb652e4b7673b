"""The page shows a GPU's fault first, a sound GPU in a line, and nothing without one."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from tests.support.gpu_readings import (
    CARD,
    FELL_OFF,
    MISMATCH,
    ONE_LOST,
    RIVAL,
    SOUND,
    USE,
    evidence,
)
from tests.support.page import MARKUP, amend_status, contrasts, poll
from tests.unit.web.fake_backend import incident


def test_a_gpu_shows_only_where_there_is_one(page, url, backend):
    page.goto(url)
    expect(page.locator("h1")).to_have_text("Nothing needs attention")
    assert "GPU" not in page.locator("body").inner_text()
    backend.gpus = SOUND
    backend.change("chat", gpus=(USE,))
    poll(page)
    expect(page.locator("#gpus")).to_contain_text(
        "21.0 GB of 24.0 GB used, 61 °C; chat holds 9.0 GB"
    )
    expect(page.locator(".target dd[data-key=GPU]")).to_have_text("9.0 GB of 0000:01:00.0")
    expect(page.locator("h1")).to_have_text("Nothing needs attention")
    backend.gpus = MISMATCH
    poll(page)
    expect(page.locator("h1")).to_have_text("A GPU needs attention")
    expect(page.locator("#notices")).to_contain_text("no longer matches its library")


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (360, "dark")])
def test_a_fault_leads_the_page_and_the_incident(page, url, backend, tmp_path, width, scheme):
    backend.gpus = ONE_LOST
    backend.change("chat", gpus=(USE,))
    amend_status(page, "chat", warnings=["gpu"], warning_details={"gpu": FELL_OFF.detail})
    backend.records = [incident(evidence=incident().evidence | evidence(ONE_LOST))]
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    page.goto(url)
    expect(page.locator("h1")).to_have_text("A GPU needs attention")
    expect(page.locator("#notices")).to_contain_text(f"{FELL_OFF.detail} Next step: Reboot")
    expect(page.locator(".target .flag")).to_have_text(f"GPU fault: {FELL_OFF.detail}")
    expect(page.locator("#gpus .faulty")).to_have_count(1)
    page.locator(".incident summary").click()
    expect(page.locator(".incident dd").first).to_have_text(FELL_OFF.detail)
    expect(page.locator(".incident .gpu").first).to_contain_text("97% busy; this server holds 9.0")
    expect(page.locator(".holder").last).to_contain_text(
        "train.py (pid 77, container c0ffeec0ffee)"
    )
    page.screenshot(path=tmp_path / "page.png", full_page=True)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert min(contrasts(page))[0] >= 4.5


def test_a_name_stays_text_and_an_earlier_releases_evidence_shows(page, url, backend):
    card = replace(CARD, name=MARKUP, processes=(replace(RIVAL, name=MARKUP),))
    backend.records = [
        incident(evidence=evidence(replace(SOUND, gpus=(card,)))),
        incident("old", evidence={"gpu": "GPU is lost"}),
    ]
    page.goto(url)
    for index, words in enumerate([f"{MARKUP} (pid 77", "GPU is lost"]):
        row = page.locator(".incident").nth(index)
        row.locator("summary").click()
        expect(row.locator("dd[data-key=GPU]")).to_contain_text(words)
    expect(page.locator(".faulty")).to_have_count(0)
