"""`probed incidents`."""

import json
from pathlib import Path
from urllib.parse import urlencode

import click

from probed.cli.errors import Problem
from probed.cli.locate import Whereabouts
from probed.cli.remote import NO_ANSWER, Remote, Unreachable, complete_target, daemon_options
from probed.config import unreadable_secrets
from probed.model import Json
from probed.text import quote
from probed.web import views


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
    """List restarts, or show the evidence for one.

    The first characters of an ID are enough. While probed is not running, this reads its store.
    """
    from probed.cli import incident_report, terminal

    if markdown and as_json:
        raise Problem("choose one of --markdown and --json")
    remote = Remote(config, url)
    limit, evidence = 1 if markdown else limit, markdown or as_json
    try:
        answer = _ask(remote, id, target, limit, evidence=evidence)
    except Unreachable:
        state_dir = _store_folder(remote.where, url)
        if state_dir is None:
            raise
        click.echo(f"probed is not answering; reading {state_dir}", err=True)
        answer = _read(remote.where, state_dir, id, target, limit, evidence=evidence)

    records = [answer] if id else answer["incidents"]
    if answer["text_hidden"]:
        click.echo(f"Reasons and evidence are hidden: {remote.token_advice()}.", err=True)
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


def _store_folder(where: Whereabouts, url: str | None) -> Path | None:
    from probed.store.database import FILE_NAME

    for state_dir in where.state_dirs_of(where.urls[0]) if url else where.state_dirs:
        try:
            (state_dir / FILE_NAME).stat()
        except PermissionError:
            pass  # reading it will say to use sudo
        except OSError:
            continue
        return state_dir
    return None


def _read(
    where: Whereabouts,
    state_dir: Path,
    id: str | None,
    target: str | None,
    limit: int,
    *,
    evidence: bool,
) -> Json:
    """What the daemon would have answered."""
    from probed.store import StoreError, read_incident, read_incidents

    if where.settings:
        unreadable_secrets(where.settings)  # reads the others, so that they are redacted
    try:
        if not id:
            found = read_incidents(state_dir, target, limit, evidence=evidence)
            records = [views.incident(each, True, evidence=evidence) for each in found]
            return {"schema": views.SCHEMA, "text_hidden": False, "incidents": records}
        if record := read_incident(state_dir, id):
            return {**views.incident(record, True), "text_hidden": False}
    except StoreError as error:
        raise Problem(str(error), NO_ANSWER) from None
    raise Problem(f"no single incident has an id that starts with {quote(id)}")
