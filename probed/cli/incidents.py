"""`probed incidents`."""

import json
from pathlib import Path
from urllib.parse import urlencode

import click

from probed.cli.errors import Problem
from probed.cli.offline import store_in_place_of
from probed.cli.remote import Remote, Unreachable, complete_target, daemon_options
from probed.model import Json
from probed.text import quote
from probed.web import views
from probed.web.access import Caller


@click.command()
@click.argument("id", required=False)
@click.option("--markdown", is_flag=True, help="For a bug report; without ID, the latest incident.")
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
    """List probed's restarts, or show the evidence for one. `probed report` has the outages.

    The first characters of an ID are enough. While probed is not running, this reads its store.
    """
    from probed.cli import incident_report, terminal

    if markdown and as_json:
        raise Problem("choose one of --markdown and --json")
    remote = Remote(config, url)
    limit, evidence = 1 if markdown else limit, markdown or as_json
    try:
        answer = _ask(remote, id, target, limit, evidence=evidence)
    except Unreachable as silence:
        with store_in_place_of(silence, remote.where, url) as state_dir:
            answer = _read(state_dir, id, target, limit, evidence=evidence)

    records = [answer] if id else answer["incidents"]
    if answer["text_hidden"]:
        click.echo(f"Reasons and evidence are hidden: {remote.token_advice()}.", err=True)
    elif answer.get("journal_hidden") and (id or evidence):
        click.echo(f"The journal and command line are hidden: {remote.token_advice()}.", err=True)
    if as_json:
        click.echo(json.dumps(answer, indent=2))
    elif not records:
        click.echo("No incidents on record.")
    elif markdown:
        click.echo(incident_report.markdown(records[0]))
    else:
        terminal.show(
            incident_report.for_terminal(answer) if id else incident_report.table(records)
        )


def _ask(remote: Remote, id: str | None, target: str | None, limit: int, *, evidence: bool) -> Json:
    if id:
        return remote.ask("GET", "incidents", id)
    query = {"limit": limit, "evidence": int(evidence), **({"target": target} if target else {})}
    return remote.ask("GET", "incidents", query=f"?{urlencode(query, errors='replace')}")


def _read(
    state_dir: Path, id: str | None, target: str | None, limit: int, *, evidence: bool
) -> Json:
    """What the daemon would have answered. Whoever can read the store can read the token."""
    from probed.store import read_incident, read_incidents

    caller = Caller(trusted=True, has_token=True)
    if not id:
        found = read_incidents(state_dir, target, limit, evidence=evidence)
        records = [views.incident(each, caller, evidence=evidence) for each in found]
        return {"schema": views.SCHEMA, **views.hidden(caller), "incidents": records}
    if record := read_incident(state_dir, id):
        return views.incident(record, caller) | views.hidden(caller)
    raise Problem(f"no single incident has an id that starts with {quote(id)}")
