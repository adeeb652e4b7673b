"""`probed status`: a table of the targets, with notes under each one that needs them."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import starmap
from pathlib import Path

import click
from rich.text import Text

from probed.cli import Problem, boxes, gpus
from probed.cli.remote import NO_ANSWER, STATUS, Remote, Unusable, complete_target, daemon_options
from probed.cli.status_notes import notes, proxy_unresponsive
from probed.cli.terminal import columns, plain, show, show_live
from probed.model import Json
from probed.model.server_errors import error_in_words
from probed.model.status import State
from probed.peers.reading import read_box
from probed.peers.table import Level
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


_CHECK_CODES: dict[str, int] = {Level.ATTENTION: 1, Level.UNKNOWN: 1, Level.WATCH: 4, Level.WELL: 0}


@dataclass(frozen=True, slots=True)
class _Look:
    """What one asking found."""

    document: Json
    lines: Callable[[], Iterator[Text]]
    level: Callable[[], str]
    answered: bool = True

    def exit_code(self, check: bool) -> int:
        if not self.answered:
            return NO_ANSWER
        return _CHECK_CODES.get(self.level(), 1) if check else 0


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=complete_target)
@click.option("--all", "every_box", is_flag=True, help="One table of this box and its `peers`.")
@click.option("--check", is_flag=True, help="Exit with 0 only if all is well.")
@click.option("--json", "as_json", is_flag=True, help="Print what GET /status or /peers gives.")
@click.option("-w", "--watch", is_flag=True, help="Refresh every 2s until Ctrl-C.")
@partial(daemon_options, several=True)
def status(
    names: tuple[str, ...],
    every_box: bool,
    check: bool,
    as_json: bool,
    watch: bool,
    config: Path | None,
    url: tuple[str, ...],
) -> None:
    """Show each target's state, and why a restart is held.

    Exits 0 whatever the states, and 2 if probed does not answer. With --check, exits 1 if
    anything needs attention, a silent box included, and 4 if a target is only suspect, starting,
    in a drill or has a warning.

    With --json --watch, prints one object a line. With --check --watch, ends as soon as not all
    is well.
    """
    if every_box and len(url) > 1:
        raise Problem("--all shows one box and its peers; give it one --url, or leave out --all")
    with ExitStack() as stack:
        if len(url) > 1:
            asked = stack.enter_context(boxes.SideBySide(url))
            look = partial(_of_boxes, names, partial(boxes.of_urls, asked))
        elif every_box:
            remote = Remote(config, next(iter(url), None))
            own = None if url else remote.location.settings
            peers = boxes.SideBySide(own.peers, own.listen.port) if own else boxes.SideBySide(())
            ask = partial(boxes.of_daemon, remote, stack.enter_context(peers))
            look = partial(_of_boxes, names, ask)
        else:
            look = partial(_of_one_box, names, Remote(config, next(iter(url), None)), as_json)
        code = _watch(look, as_json, check) if watch else _once(look(), as_json, check)
    click.get_current_context().exit(code)


def _of_one_box(names: tuple[str, ...], remote: Remote, as_json: bool) -> _Look:
    # The JSON is passed on as it is, so monitoring goes on working during an upgrade.
    status = _only(names, remote.ask_any_version("GET", STATUS) if as_json else remote.status())

    def level() -> str:
        known = {"probing": status["probing"] if "probing" in status else remote.probing()}
        if names:  # the box's `ok` speaks of the other targets too
            known["ok"] = True
        # By its own clock, since this table has no line that would explain a difference.
        now = datetime.fromisoformat(status["time"]).timestamp()
        return read_box(status | known, now).rows[0].level

    return _Look(
        status, lambda: _table(status, remote.token_advice(), remote.restart_advice()), level
    )


def _of_boxes(names: tuple[str, ...], ask: Callable[[], tuple[Json, bool]]) -> _Look:
    whole, answered = ask()
    table = boxes.only(names, whole)
    return _Look(table, lambda: boxes.lines(table), lambda: table["level"], answered)


def _once(found: _Look, as_json: bool, check: bool) -> int:
    if as_json:
        click.echo(json.dumps(found.document, indent=2))
    else:
        show(found.lines())
    return found.exit_code(check)


def _watch(look: Callable[[], _Look], as_json: bool, check: bool) -> int:
    code = 0

    def looks() -> Iterator[_Look]:
        nonlocal code
        while True:
            try:
                found = look()
            except Unusable as error:
                found = _failure(str(error))
            yield found
            if check and (code := found.exit_code(check)):
                return
            time.sleep(WATCH_S)

    if as_json:
        for found in looks():
            click.echo(json.dumps(found.document))
    else:
        show_live(found.lines() for found in looks())
    return code


def _failure(why: str) -> _Look:
    document, lines = {"ok": False, "error": why}, [plain(why, "bold red")]
    return _Look(document, lambda: iter(lines), lambda: Level.UNKNOWN, answered=False)


def _only(names: tuple[str, ...], status: Json) -> Json:
    """The status with only the named targets, or with all if none is named."""
    targets = status["targets"]
    for name in names:
        if name not in targets:
            raise Problem(f"unknown target {quote(name)}")
    return status | {"targets": {name: targets[name] for name in names or targets}}


def _table(status: Json, token_advice: str, restart: str = "Restart probed") -> Iterator[Text]:
    if not status.get("probing", True):
        fix = f"{restart} if this lasts"
        yield plain(f"probed has stopped probing, so these states may be old. {fix}.", "bold red")
    yield from starmap(plain, gpus.fault_lines(status))
    for problem in status["problems"]:
        for line in f"Problem: {problem}".split("\n"):
            yield plain(line, "bold red")
    if status["outdated"]:
        fix = f"{restart} to start the installed one"
        yield plain(f"The running probed is older than its files. {fix}.", "yellow")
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
