"""Incidents as a list, and one in full for a terminal or for a bug report.

Any part of it may come from a model or its server. In Markdown each such part therefore stands in a
code span or block whose fence it cannot close.
"""

import json
import re
from collections.abc import Iterator

from rich.text import Text

from probed.cli.terminal import columns, plain
from probed.cli.when import clock
from probed.model import Json
from probed.text import duration, printable, scrub

_HEADS = ("ID", "TIME", "TARGET", "CAUSE", "ACTION", "OUTCOME", "RESTART TOOK")
_STYLES = {"cured": "green", "pending": "yellow", "asleep": "cyan", "stopped": "cyan"}


def table(incidents: list[Json]) -> list[Text]:
    rows = [
        [
            plain(incident["id"], "bold"),
            plain(clock(incident["time"])),
            plain(incident["target"]),
            plain("drill" if incident.get("drill") else incident["cause"] or "-"),
            plain(incident["method"]),
            plain(incident["outcome"], _STYLES.get(incident["outcome"], "red")),
            plain("-" if incident["recover_s"] is None else duration(incident["recover_s"])),
        ]
        for incident in incidents
    ]
    return columns(_HEADS, rows)


def for_terminal(incident: Json) -> Iterator[Text]:
    yield plain(f"Incident {incident['id']}", "bold")
    for label, value in _facts(incident):
        yield plain(f"  {label:<10}", "dim") + plain(value)
    for title, lines in _sections(incident):
        yield Text()
        yield plain(title, "bold")
        yield from (plain(f"  {line}") for line in lines)


def markdown(incident: Json) -> str:
    parts = [
        f"## probed incident {_span(incident['id'])}",
        "\n".join(f"- **{label}:** {_span(value)}" for label, value in _facts(incident)),
    ]
    for title, lines in _sections(incident):
        text = "\n".join(scrub(printable(line)) for line in lines)
        fence = _fence(text, at_least=3)
        parts += [f"### {title}", f"{fence}text\n{text}\n{fence}"]
    return "\n\n".join(parts)


def _span(text: str) -> str:
    text = scrub(printable(text))
    fence, pad = _fence(text, at_least=1), " " * ("`" in text)
    return f"{fence}{pad}{text}{pad}{fence}"


def _fence(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def _facts(incident: Json) -> Iterator[tuple[str, str]]:
    recover_s = incident["recover_s"]
    facts = {
        "Time": incident["time"],
        "Target": incident["target"],
        "Unit": incident["unit"],
        "Server": _joined(" ", incident["server"], incident["server_version"]),
        "Model": incident["model"],
        "Fault": _joined(": ", incident["verdict"], incident["cause"]),
        "Reason": incident["reason"],
        "Action": incident["method"],
        "Outcome": _joined(": ", incident["outcome"], incident["outcome_detail"]),
        "Advice": (incident["evidence"] or {}).get("advice"),
        "Took": recover_s is not None and f"{duration(recover_s)}, from the action to a good reply",
    }
    return ((label, value) for label, value in facts.items() if value)


def _sections(incident: Json) -> Iterator[tuple[str, list[str]]]:
    """The titles are probed's own words."""
    evidence = incident["evidence"] or {}
    probes = evidence.get("probes", [])
    for number, probe in enumerate(probes, 1):
        yield f"Probe {number} of {len(probes)}", list(_probe(probe))
    requests = list(dict.fromkeys(_json(p["request"]) for p in probes if p.get("request")))
    sections = {
        "Proofs": _pairs(evidence.get("proofs")),
        "Request": requests,
        "Baseline": _pairs(evidence.get("baseline")),
        "Progress signals": _pairs(evidence.get("signals")),
        "Unit": _pairs(evidence.get("unit")),
        "Journal": evidence.get("journal"),
        "Kernel": evidence.get("kernel"),
        "GPU": (evidence.get("gpu") or "").splitlines(),
    }
    yield from ((title, lines) for title, lines in sections.items() if lines)


def _probe(probe: Json) -> Iterator[str]:
    yield _joined("  ", probe.get("time"), _joined(": ", probe.get("verdict"), probe.get("cause")))
    if probe.get("detail") and not probe.get("findings"):
        yield f"detail: {probe['detail']}"
    for finding in probe.get("findings", []):
        figures = f"{_figure(finding['measured'])}, threshold {_figure(finding['threshold'])}"
        yield f"finding: {finding['detail']} ({finding['rule']}: {figures})"
    if probe.get("text") or probe.get("verdict") == "degenerate":
        yield f"reply: {_json(probe.get('text', ''))}"
    if probe.get("reasoning"):
        yield f"reasoning: {_json(probe['reasoning'])}"
    yield from _pairs({key: probe.get(key) for key in ("finish_reason", "drift", "advice")})
    yield from (f"warning {line}" for line in _pairs(probe.get("warnings")))
    timings = {"first token": probe.get("first_token_s"), "total": probe.get("total_s")}
    if known := [f"{name} {duration(value)}" for name, value in timings.items() if value]:
        yield f"timings: {', '.join(known)}"


def _pairs(values: Json | None) -> list[str]:
    return [
        f"{key}: {value if isinstance(value, str) else _json(value)}"
        for key, value in (values or {}).items()
        if value not in (None, "")
    ]


def _figure(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, int | float) else "not finite"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _joined(separator: str, *parts: str | None) -> str:
    return separator.join(filter(None, parts))
