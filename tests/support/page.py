"""What the tests of the status page put before it, and how they look at it."""

import time

from probed.detect import judge_probe
from probed.model.causes import Cause
from probed.model.probes import ProbeResult
from probed.model.status import State
from probed.text import quote, rfc3339
from tests.unit.web.fake_backend import healthy

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script></samp><h1>big</h1>'
GIB = 2**30

# Each visible text's contrast with what lies behind it, by WCAG's formula.
_CONTRASTS = """() => {
  const rgba = (colour) => [...colour.match(/[\\d.]+/g).map(Number), 1].slice(0, 4);
  const linear = (c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
  const light = (rgb) =>
    [0.2126, 0.7152, 0.0722].reduce((sum, share, i) => sum + share * linear(rgb[i] / 255), 0);
  return [...document.body.querySelectorAll("*")]
    .filter((node) => node.checkVisibility())
    .filter((node) => [...node.childNodes].some((child) => child.data?.trim()))
    .map((node) => {
      const style = getComputedStyle(node);
      const ink = rgba(node instanceof SVGElement ? style.fill : style.color);
      let [paper, opacity] = [null, ink[3]];
      for (let each = node; each; each = each.parentElement) {
        const behind = rgba(getComputedStyle(each).backgroundColor);
        if (behind[3]) paper ??= behind;
        opacity *= getComputedStyle(each).opacity;
      }
      const seen = paper.map((c, i) => c + (ink[i] - c) * opacity);
      const [low, high] = [light(seen), light(paper)].sort((a, b) => a - b);
      return [(high + 0.05) / (low + 0.05), node.textContent];
    });
}"""


def contrasts(page):
    return page.evaluate(_CONTRASTS)


def poll(page):
    """Have the page ask now, as it does when its tab comes into view."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def amend_status(page, name, **keys):
    def answer(route):
        status = route.fetch().json()
        status["targets"][name] |= keys
        route.fulfill(json=status)

    page.route("**/status", answer)


def garbling(name, said="@" * 32, count=3, **changes):
    """With the real detectors' findings."""
    findings = judge_probe(said).findings
    probe = ProbeResult(
        at=time.time(),
        model="qwen",
        cause=Cause(findings[0].cause),
        detail=f"{findings[0]}: {quote(said)}",
        text=said,
        findings=findings,
        total_s=0.5,
    )
    reason = f"the reply is one character over and over: {quote(said)} ({count} probes in a row)"
    usual = {"state": State.UNHEALTHY, "reason": reason, "last_probe": probe}
    return healthy(name, models={"qwen": probe}, **(usual | changes))


def days(count=7):
    return [
        {
            "date": rfc3339(time.time() - (count - 1 - day) * 86400)[:10],
            "availability": 1 - day % 2 * 128 / 86400,
            "down_s": day % 2 * 128,
            "outages": day % 2,
            "bad_replies": None,
            "first_token_s": 0.08,
            "tokens_per_s": 44 - 2 * day,
            "memory_bytes": (4 + day / 2) * GIB,
        }
        for day in range(count)
    ]


def record(**changes):
    return {
        "availability": 0.9993,
        "watched_s": 7 * 86400,
        "down_s": 384,
        "outages": 3,
        "causes": {"crash": 1, "char_run": 2},
        "notice_s": 12,
        "notice_max_s": 42,
        "cure_s": 116,
        "cure_max_s": 116,
        "ongoing": None,
        "removed": False,
        "estimated": False,
        "misconfigured_s": 0,
        "bad_replies_range": None,
        "longest_s": 128,
        "bad_replies": 17,
        "trend": {
            "first_token_s": {"before": 0.08, "after": 0.081},
            "tokens_per_s": {"before": 42, "after": 34},
            "memory_bytes": {"before": 4.5 * GIB, "after": 6.5 * GIB},
            "outages": None,
        },
        "days": days(),
    } | changes


def outage(**changes):
    return {
        "id": "o1",
        "target": "chat",
        "unit": "chat.service",
        "model": "qwen",
        "cause": "char_run",
        "reason": 'the reply is one character over and over: "GGGG"',
        "began": rfc3339(time.time() - 687),
        "ended": rfc3339(time.time() - 559),
        "down_s": 128,
        "notice_s": 12,
        "notice_max_s": 42,
        "last_good": rfc3339(time.time() - 717),
        "kind": "fault",
        "planned": False,
        "causes": [changes.get("cause", "char_run")],
        "restarts_failed": 0,
        "unwatched_s": 0,
        "cost": None,
        "ended_by": "probed",
        "holds": [],
        "incidents": ["a1b2c3"],
        "bad_replies": None,
    } | changes


def report(targets=None, outages=None, **changes):
    outages = [outage()] if outages is None else outages
    return {
        "schema": 1,
        "since": rfc3339(time.time() - 7 * 86400),
        "until": rfc3339(time.time()),
        "text_hidden": False,
        "targets": {"chat": record()} if targets is None else targets,
        "outages_total": len(outages),
        "outages": outages,
    } | changes


def answer_report(page, make):
    """Answer /report with what `make` gives for the address that was asked for."""
    page.route("**/report?*", lambda route: route.fulfill(json=make(route.request.url)))
