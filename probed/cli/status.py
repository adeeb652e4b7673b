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
from probed.cli.terminal import columns, plain, show, show_live, until
from probed.model import Json
from probed.model.probes import Warn
from probed.model.server_errors import error_in_words
from probed.model.status import SpareState, State
from probed.model.units import Hold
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
        for note, style in _notes(target, status["time"], status["gpu_advice"]):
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
        if target["unexplained"] or _proxy_unresponsive(target)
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


def _proxy_unresponsive(target: Json) -> bool:
    return Warn.PROXY_UNRESPONSIVE in target["warnings"]


def _proxy_note(target: Json) -> tuple[str, str]:
    proxy = target["proxy"]
    name = f"the proxy on {proxy['address']}"
    if _proxy_unresponsive(target):
        return f"needs attention: {name} is down", "bold red"
    if not proxy["connected"]:
        return f"{name} is not connected", "yellow"
    if proxy["waiting"]:
        return f"{name} holds {proxy['waiting']} requests", "yellow"
    return f"{name} is up", "dim"


def _rescue_notes(proxy: Json) -> Iterator[tuple[str, str]]:
    answered = f"requests it has answered: {proxy['spared']}"
    if proxy["spare"] == SpareState.FAILED:
        why = f": {proxy['spare_problem']}" if proxy["spare_problem"] else ""
        yield f"the spare failed its latest request{why}; check it with `probed doctor`", "yellow"
    elif proxy["spare"] == SpareState.STANDING_IN:
        yield f"the spare is standing in; {answered}", "yellow"
    elif proxy["spare"]:
        yield f"the spare is not in use; {answered}", "dim"
    if proxy["continued"]:
        yield f"cut streams that the proxy finished: {proxy['continued']}", "dim"


def _notes(target: Json, now: str, said: str = "") -> Iterator[tuple[str, str]]:
    """Each note under a target's row, with its style. `said` is advice that stands above."""
    probe, hold = target["last_probe"] or {}, target["hold"]
    # Without the token, the sentences are hidden and only the hold's name is left.
    reason, held = target["state_reason"] or "", target["hold_reason"] or hold
    if reason and target["state"] != State.HEALTHY:
        yield reason, ""
    if target["unexplained"]:
        yield "needs attention: nobody was seen to ask for this stop", "bold red"
    # The bad reply, unless the reason above already quotes its start.
    if target["cause"] and probe.get("text") and quote(probe["text"], 20)[:-2] not in reason:
        yield f"reply: {quote(probe['text'], 60)}", ""
    if hold:
        end = f" {until(target['hold_until'], now)}" if target["hold_until"] else ""
        yield f"restart held{end}: {held}", "yellow"
    if target["paused_until"] and not (hold == Hold.PAUSED and target["hold_until"]):
        yield f"paused {until(target['paused_until'], now)}", "yellow"
    if target["muted"]:
        yield "alerts are muted until the pause ends", "yellow"
    if target["proxy"]:
        yield _proxy_note(target)
        yield from _rescue_notes(target["proxy"])
    if target["turns"]:
        yield f"open turns: {target['turns']}", ""
    if len(target["models"]) > 1:
        verdicts = (
            f"{name} {model['cause'] or model['verdict'] or 'not yet probed'}"
            for name, model in target["models"].items()
        )
        yield f"models: {', '.join(verdicts)}", ""
    for warning, detail in target["warning_details"].items():
        yield f"warning {warning}{f': {detail}' if detail else ''}", "yellow"
    if (advice := target["advice"] or probe.get("advice")) and advice != said:
        yield f"advice: {advice}", ""
