"""On a clock that only judging and waiting move."""

import time
from collections import Counter

import pytest

from probed.web.backend import Rejected
from probed.web.routes import REPORT_BURST_S, REPORT_SHARE, ReportLimit


def flood(costs, every):
    """For 10 s, each target reports at every nth tick. Gives the shares let in, and of time."""
    now, sent, taken, tick = 0.0, Counter(), Counter(), 0
    limit = ReportLimit(lambda: now)
    while now < 10:
        tick, now = tick + 1, now + 0.0004
        for name in [name for name in costs if tick % every.get(name, 1) == 0]:
            sent[name] += 1
            try:
                with limit.charged_to(name):
                    now += costs[name]
                taken[name] += 1
            except Rejected as error:
                assert error.status == 429 and error.retry_after_s >= 1
    spent_s = sum(costs[name] * count for name, count in taken.items())
    return {name: taken[name] / sent[name] for name in costs}, spent_s / now


@pytest.mark.parametrize("targets", [1, 5])
def test_a_flood_takes_its_share_and_no_more(targets):
    _, share = flood(dict.fromkeys(map(str, range(targets)), 0.03), {})
    assert share == pytest.approx(REPORT_SHARE, abs=3 * REPORT_BURST_S / 10)


def test_two_thousand_small_reports_a_second_pass():
    assert flood({"chat": 0.0001}, {})[0] == {"chat": 1}


def test_a_noisy_target_silences_no_other():
    taken, _ = flood({"noisy": 0.03, "quiet": 0.0001}, {"quiet": 5})
    assert taken["quiet"] > 0.99 and taken["noisy"] < 0.05


async def test_a_refused_report_is_not_even_parsed(backend, call, monkeypatch):
    def slowly(name, report):
        late.append(100)

    late = []
    limit = ReportLimit(lambda: time.monotonic() + sum(late))
    monkeypatch.setattr(ReportLimit, "charged_to", staticmethod(limit.charged_to))
    monkeypatch.setattr(backend, "report", slowly)
    assert (await call("POST", "/targets/chat/replies", json={"text": "Hi"}))[0] == 200
    code, body = await call("POST", "/targets/chat/replies", data="not JSON")
    assert (code, body["error"][:16]) == (429, "too many reports")
    assert int(call.headers["Retry-After"]) > 1
    assert (await call("POST", "/targets/chat/turns"))[0] == 200
