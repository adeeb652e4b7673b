"""`/status` as a table, with a note in plain words under each target that needs one."""

from collections.abc import Iterator

from rich.text import Text

from probed import __version__
from probed.cli.terminal import columns, plain
from probed.cli.when import until
from probed.model import Json
from probed.model.status import State
from probed.model.units import Hold
from probed.text import clip, duration, quote

_HEADS = ("TARGET", "STATE", "MODEL", "LAST PROBE", "FIRST TOKEN", "TOK/S", "RESTARTS")
_STYLES: dict[str, str] = {
    State.HEALTHY: "green",
    State.SUSPECT: "yellow",
    State.RESTARTING: "yellow",
    State.MISCONFIGURED: "yellow",
    State.UNHEALTHY: "bold red",
    State.GAVE_UP: "bold red",
}


def lines(status: Json, token_advice: str) -> Iterator[Text]:
    for problem in status["problems"]:
        for line in f"Problem: {problem}".split("\n"):
            yield plain(line, "bold red")
    if notice := _version_notice(status):
        yield plain(notice, "yellow")
    targets = status["targets"]
    head, *rows = columns(_HEADS, [_row(name, target) for name, target in targets.items()])
    yield head
    for row, target in zip(rows, targets.values(), strict=True):
        yield row
        for note, style in _notes(target, status["time"]):
            yield plain(f"  {note}", style)
    if status["dry_run"]:
        yield plain("Dry run: probed watches and restarts nothing.", "yellow")
    if status["text_hidden"]:
        yield plain(f"Reasons and replies are hidden: {token_advice}.", "dim")


def silence(message: str) -> list[Text]:
    return [plain(message, "bold red")]


def _version_notice(status: Json) -> str:
    running, fix = status["version"], "`systemctl restart probed` starts the installed one"
    if running != __version__:
        return f"The running probed is {running}, and this command is {__version__}; {fix}."
    return f"The running probed is older than its files; {fix}." if status.get("outdated") else ""


def _row(name: str, target: Json) -> list[Text]:
    probe = target["last_probe"] or {}
    first_token_s, speed = probe.get("first_token_s"), probe.get("tokens_per_s")
    age = duration(round(probe.get("age_s") or 0))
    style = "bold red" if target.get("unexplained") else _STYLES.get(target["state"], "cyan")
    return [
        plain(name, "bold"),
        plain(target["state"], style),
        plain(clip(target["model"] or "-", 32)),
        plain(f"{target['cause'] or target['verdict']}, {age} ago" if probe else "-"),
        plain("-" if first_token_s is None else duration(first_token_s)),
        plain("-" if speed is None else f"{speed:.{0 if speed >= 10 else 1}f}"),
        plain(str(target["restarts"])),
    ]


def _notes(target: Json, now: str) -> Iterator[tuple[str, str]]:
    probe, hold = target["last_probe"] or {}, target["hold"]
    # Without the token, the sentences are hidden and only the hold's name is left.
    reason, held = target["state_reason"] or "", target["hold_reason"] or hold
    if reason and target["state"] != State.HEALTHY:
        yield reason, ""
    if target.get("unexplained"):  # an older probed has no such key
        yield "needs attention: nobody was seen to ask for this stop", "bold red"
    if target["cause"] and probe.get("text") and quote(probe["text"], 20)[:-2] not in reason:
        yield f"reply: {quote(probe['text'], 60)}", ""
    if hold:
        end = f" {until(target['hold_until'], now)}" if target["hold_until"] else ""
        yield f"restart held{end}: {held}", "yellow"
    if target["paused_until"] and not (hold == Hold.PAUSED and target["hold_until"]):
        yield f"paused {until(target['paused_until'], now)}", "yellow"
    if target.get("muted"):
        yield "alerts are muted until the pause ends", "yellow"
    if (proxy := target.get("proxy")) and (proxy["waiting"] or not proxy["connected"]):
        held = f"holds {proxy['waiting']} requests" if proxy["connected"] else "is not connected"
        yield f"the proxy on {proxy['address']} {held}", "yellow"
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
    if advice := target.get("advice") or probe.get("advice"):
        yield f"advice: {advice}", ""
