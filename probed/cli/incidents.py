"""`probed incidents`: a list, or one incident in full, for a terminal or for a bug report.

Any part of an incident may come from a model or its server. In Markdown, each part therefore goes
in a code span or block whose fence it cannot close.
"""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import click
from rich.text import Text

from probed.cli import Problem, gpus
from probed.cli.options import follow_up
from probed.cli.remote import Remote, Unreachable, complete_target, daemon_options
from probed.cli.terminal import clock, columns, plain, show
from probed.client.api import route
from probed.model import Json
from probed.model.causes import cause_named
from probed.model.server_errors import error_in_words
from probed.text import duration, printable, quote, scrub
from probed.web import views
from probed.web.access import Caller

_HEADS = ("ID", "TIME", "TARGET", "CAUSE", "ACTION", "OUTCOME", "RESTART TOOK")
_STYLES = {"cured": "green", "pending": "yellow", "asleep": "cyan", "stopped": "cyan"}
_OUTCOMES = {  # those whose names do not explain themselves
    "not_cured": "did not help",
    "asleep": "not confirmed",
    "failed": "could not restart",
    "stopped": "stopped meanwhile",
    "denied": "not permitted",
}


@click.command()
@click.argument("id", required=False)
@click.option("--markdown", is_flag=True, help="To post, with no logs. Without ID, the latest.")
@click.option("--json", "as_json", is_flag=True, help="Print what GET /incidents gives.")
@click.option(
    "--target", metavar="NAME", shell_complete=complete_target, help="Only this target's."
)
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(1, views.INCIDENTS_MAX),
    default=20,
    show_default=True,
    help="How many to list.",
)
@daemon_options
def incidents(
    id: str | None,
    markdown: bool,
    as_json: bool,
    target: str | None,
    limit: int,
    config: Path | None,
    url: str | None,
) -> None:
    """List probed's restarts, or show the evidence for one.

    The first characters of its ID are enough. This works while probed is stopped, too. For outages
    and their length, see `probed report`.
    """
    if markdown and as_json:
        raise Problem("choose one of --markdown and --json")
    remote = Remote(config, url)
    limit, evidence = 1 if markdown else limit, markdown or as_json
    listing = route("incidents", limit=limit, evidence=int(evidence), target=target or None)
    try:
        answer = remote.ask("GET", route("incidents", id) if id else listing)
    except Unreachable as error:
        with remote.offline_store(error) as state_dir:
            answer = _from_store(state_dir, id, target, limit, evidence=evidence)

    records = [answer] if id else answer["incidents"]
    if answer["text_hidden"]:
        click.echo(f"Reasons and evidence are hidden: {remote.token_advice()}.", err=True)
    elif answer["journal_hidden"] and (id or evidence):
        click.echo(f"The journal and command line are hidden: {remote.token_advice()}.", err=True)
    if as_json:
        click.echo(json.dumps(answer, indent=2))
    elif not records:
        click.echo(f"No restarts on record. For outages, run `{follow_up('report')}`.")
    elif markdown:
        click.echo(_as_markdown(records[0]))
    else:
        show(_for_terminal(answer) if id else _table(records))


def _from_store(
    state_dir: Path, id: str | None, target: str | None, limit: int, *, evidence: bool
) -> Json:
    """What the daemon would have answered. A reader of the store could read the token too."""
    from probed.store import read_incident, read_incidents

    caller = Caller(trusted=True, has_token=True)
    if not id:
        found = read_incidents(state_dir, target, limit, evidence=evidence)
        records = [views.incident(each, caller, evidence=evidence) for each in found]
        return {"schema": views.SCHEMA, **views.hidden(caller), "incidents": records}
    if record := read_incident(state_dir, id):
        return views.incident(record, caller) | views.hidden(caller)
    listing = follow_up("incidents")
    raise Problem(f"no single incident has an id that starts with {quote(id)}; see `{listing}`")


def _table(incidents: list[Json]) -> list[Text]:
    rows = [
        [
            plain(incident["id"], "bold"),
            plain(clock(incident["time"])),
            plain(incident["target"]),
            plain("drill" if incident["drill"] else _cause(incident) or "-"),
            plain(incident["method"]),
            plain(_outcome(incident), _STYLES.get(incident["outcome"], "red")),
            plain("-" if incident["recover_s"] is None else duration(incident["recover_s"])),
        ]
        for incident in incidents
    ]
    return columns(_HEADS, rows)


def _cause(incident: Json) -> str | None:
    cause = cause_named(incident["cause"])
    return cause.in_words if cause else incident["cause"]


def _outcome(incident: Json) -> str:
    return _OUTCOMES.get(incident["outcome"], str(incident["outcome"]))


def _for_terminal(incident: Json) -> Iterator[Text]:
    yield plain(f"Incident {incident['id']}", "bold")
    for label, value in _facts(incident):
        yield plain(f"  {label:<10}", "dim") + plain(value)
    for title, lines in _sections(incident):
        yield Text()
        yield plain(title, "bold")
        yield from (plain(f"  {line}") for line in lines)


def _as_markdown(incident: Json) -> str:
    incident = _without_logs(incident)
    parts = [
        f"## probed incident {_code_span(incident['id'])}",
        "\n".join(f"- **{label}:** {_code_span(value)}" for label, value in _facts(incident)),
    ]
    for title, lines in _sections(incident):
        text = "\n".join(scrub(printable(line)) for line in lines)
        fence = _fence(text, at_least=3)
        parts += [f"### {title}", f"{fence}text\n{text}\n{fence}"]
    return "\n\n".join([*parts, "Logs are left out, since they can hold users' text."])


def _without_logs(incident: Json) -> Json:
    """Earlier releases stored logs, and the output of a `restart_command`, as they came."""
    error = incident["server_error"]
    has_output = incident["unit"] == "restart_command" and incident["outcome"] == "failed"
    return incident | {
        "server_error": error and error | {"line": error["line"] and None},
        "evidence": (incident["evidence"] or {}) | {"journal": None, "kernel": None},
        "outcome_detail": None if has_output else incident["outcome_detail"],
    }


def _code_span(text: str) -> str:
    text = scrub(printable(text))
    fence, pad = _fence(text, at_least=1), " " * ("`" in text)
    return f"{fence}{pad}{text}{pad}{fence}"


def _fence(text: str, at_least: int) -> str:
    """A run of backticks that is longer than any in `text`."""
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def _facts(incident: Json) -> Iterator[tuple[str, str]]:
    recover_s, evidence = incident["recover_s"], incident["evidence"] or {}
    error = incident["server_error"] or {}
    own, for_gpu = error.get("advice") or "", evidence.get("advice") or ""
    where = f"`sudo probed incidents {incident['id']}` shows the line from its log"
    facts = {
        "Error": error and error_in_words(error, where),
        "GPU fault": gpus.incident_fault(evidence),
        "Advice": own if for_gpu in own else _joined(" ", own, for_gpu),
        "Time": f"{datetime.fromisoformat(incident['time']).astimezone():%Y-%m-%d %H:%M:%S %Z}",
        "Target": incident["target"],
        "Unit": incident["unit"],
        "Server": _joined(" ", incident["server"], incident["server_version"]),
        "Model": incident["model"],
        "Fault": _joined(": ", incident["verdict"], incident["cause"]),
        "Reason": incident["reason"] or _cause(incident),
        "Action": incident["method"],
        "Outcome": _joined("; ", _outcome(incident), incident["outcome_detail"]),
        "Took": recover_s is not None and f"{duration(recover_s)}, from the action to a good reply",
    }
    return ((label, value) for label, value in facts.items() if value)


def _sections(incident: Json) -> Iterator[tuple[str, list[str]]]:
    """Each section's title and lines. Only the lines can hold a model's text."""
    evidence = incident["evidence"] or {}
    if checks := [_sentence(each) for each in (evidence.get("proofs") or {}).values() if each]:
        yield "Checks before restarting", checks
    probes = evidence.get("probes", [])
    for number, probe in enumerate(probes, 1):
        yield f"Probe {number} of {len(probes)}", list(_probe_lines(probe))
    requests = list(dict.fromkeys(_json(p["request"]) for p in probes if p.get("request")))
    sections = {
        "Request": requests,
        "Baseline": _pairs(evidence.get("baseline")),
        "Progress signals": _pairs(evidence.get("signals")),
        "Unit": _pairs(evidence.get("unit")),
        "Journal": evidence.get("journal"),
        "Kernel": evidence.get("kernel"),
        "GPU": list(gpus.incident_lines(evidence)),
    }
    yield from ((title, lines) for title, lines in sections.items() if lines)


def _sentence(check: str) -> str:
    """Earlier releases stored a clause, which may begin with a unit's name."""
    if check.endswith("."):
        return check
    return f"{check[0].upper() + check[1:] if check.split()[0].rstrip(',').isalpha() else check}."


def _probe_lines(probe: Json) -> Iterator[str]:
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
