"""`probed status`: a table of the targets, with notes under each one that needs them."""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import starmap
from pathlib import Path

import click
from rich.text import Text

from probed.cli import Problem, gpus
from probed.cli.remote import STATUS, Remote, Unusable, complete_target, daemon_options
from probed.cli.status_notes import notes, proxy_unresponsive
from probed.cli.terminal import columns, plain, show, show_live
from probed.model import Json
from probed.model.server_errors import error_in_words
from probed.model.status import State
from probed.text import clip, duration, quote

WATCH_S = 2.0

_HEADS = ("TARGET", "STATE", "MODEL", "LAST PROBE", "FIRST TOKEN", "TOK/S", "RESTARTS")
_STYLES: dict[str, str] = {
    State.HEALTHY: "green",
    State.SUSPECT: "yellow",
    State.RESTARTING: "yellow",
    State.MISCONFIGURED: "yellow",
    State.UNHEALTHY: "bold red",
    State.GAVE_UP: "bold red",
}


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=complete_target)
@click.option("--json", "as_json", is_flag=True, help="Print what GET /status gives.")
@click.option("-w", "--watch", is_flag=True, help="Refresh every 2s until Ctrl-C.")
@daemon_options
def status(
    names: tuple[str, ...], as_json: bool, watch: bool, config: Path | None, url: str | None
) -> None:
    """Show each target's state, and why a restart is held.

    Exits 0 whatever the states, and 2 if probed does not answer. With --json --watch, prints one
    object a line.
    """
    remote = Remote(config, url)
    # The JSON is passed on as it is, so monitoring goes on working during an upgrade.
    fetch = partial(remote.ask_any_version, "GET", STATUS) if as_json else remote.status

    def read() -> Json:
        return _only(names, fetch())

    if not watch and as_json:
        click.echo(json.dumps(read(), indent=2))
    elif not watch:
        show(_table(read(), remote.token_advice()))
    elif as_json:
        for answer in _poll(read):
            failed = isinstance(answer, Unusable)
            click.echo(json.dumps({"ok": False, "error": str(answer)} if failed else answer))
    else:
        show_live(
            [plain(str(answer), "bold red")]
            if isinstance(answer, Unusable)
            else _table(answer, remote.token_advice())
            for answer in _poll(read)
        )


def _only(names: tuple[str, ...], status: Json) -> Json:
    """The status with only the named targets, or with all if none is named."""
    targets = status["targets"]
    for name in names:
        if name not in targets:
            raise Problem(f"unknown target {quote(name)}")
    return status | {"targets": {name: targets[name] for name in names or targets}}


def _poll(read: Callable[[], Json]) -> Iterator[Json | Unusable]:
    while True:
        try:
            yield read()
        except Unusable as error:
            yield error
        time.sleep(WATCH_S)


def _table(status: Json, token_advice: str) -> Iterator[Text]:
    yield from starmap(plain, gpus.fault_lines(status))
    for problem in status["problems"]:
        for line in f"Problem: {problem}".split("\n"):
            yield plain(line, "bold red")
    if status["outdated"]:
        fix = "`systemctl restart probed` starts the installed one"
        yield plain(f"The running probed is older than its files; {fix}.", "yellow")
    targets = status["targets"]
    head, *rows = columns(_HEADS, [_row(name, target) for name, target in targets.items()])
    yield head
    for row, target in zip(rows, targets.values(), strict=True):
        yield row
        if error := target["server_error"]:
            yield plain(f"  {error_in_words(error)}", "bold red")
        for note, style in notes(target, status["time"], status["gpu_advice"]):
            yield plain(f"  {note}", style)
    yield from starmap(plain, gpus.gpu_lines(status))
    if status["dry_run"]:
        yield plain("Dry run: probed watches and restarts nothing.", "yellow")
    if status["text_hidden"]:
        yield plain(f"Reasons and replies are hidden: {token_advice}.", "dim")


def _row(name: str, target: Json) -> list[Text]:
    probe = target["last_probe"] or {}
    first_token_s, speed = probe.get("first_token_s"), probe.get("tokens_per_s")
    age = duration(round(probe.get("age_s") or 0))
    style = (
        "bold red"
        if target["unexplained"] or proxy_unresponsive(target)
        else _STYLES.get(target["state"], "cyan")
    )
    return [
        plain(name, "bold"),
        plain(target["state"], style),
        plain(clip(target["model"] or "-", 32)),
        plain(f"{target['cause'] or target['verdict']}, {age} ago" if probe else "-"),
        plain("-" if first_token_s is None else duration(first_token_s)),
        plain("-" if speed is None else f"{speed:.{0 if speed >= 10 else 1}f}"),
        plain(str(target["restarts"])),
    ]
