"""Real Chromium, and the real web server before a backend that holds what a test puts in it."""

import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from probed.model.causes import Cause
from probed.model.status import Sample, State
from tests.support.page import report
from tests.support.waiting import require
from tests.unit.web.fake_backend import FakeBackend, healthy, incident, serving


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    require(program, "needs chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Policy" in line.text and errors.append(line.text))
        page.route("**/report?*", lambda route: route.fulfill(json=report()))
        yield page
    assert not errors


@pytest.fixture
def backend():
    """An hour of good probes, with an outage and a restart ten minutes ago."""
    backend = FakeBackend(healthy("chat"))
    backend.records = [incident()]
    backend.samples = [
        Sample(
            at=time.time() - age,
            state=State.UNHEALTHY if 600 < age <= 780 else State.HEALTHY,
            cause=Cause.CHAR_RUN if 600 < age <= 780 else None,
            first_token_s=0.08,
            tokens_per_s=42,
        )
        for age in range(3570, 0, -30)
    ]
    return backend


@pytest.fixture
def url(backend):
    with serving(backend) as url:
        yield url
