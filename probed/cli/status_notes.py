"""The notes under a target's row in `probed status`."""

from collections.abc import Iterator

from probed.cli.terminal import until
from probed.model import Json
from probed.model.probes import Warn
from probed.model.status import SpareState, State
from probed.model.units import Hold
from probed.text import quote


def proxy_unresponsive(target: Json) -> bool:
    return Warn.PROXY_UNRESPONSIVE in target["warnings"]


def _proxy_note(target: Json) -> tuple[str, str]:
    proxy = target["proxy"]
    name = f"the proxy on {proxy['address']}"
    if proxy_unresponsive(target):
        return f"needs attention: {name} is down, so clients cannot reach the server", "bold red"
    if not proxy["connected"]:
        return f"{name} is not connected to probed", "yellow"
    if proxy["waiting"]:
        return f"{name} holds {proxy['waiting']} requests until the server is ready", "yellow"
    return f"{name} is up", "dim"


def _rescue_notes(proxy: Json) -> Iterator[tuple[str, str]]:
    answered = f"requests it has answered: {proxy['spared']}"
    if proxy["spare"] == SpareState.FAILED:
        why = f": {proxy['spare_problem']}" if proxy["spare_problem"] else ""
        yield f"the spare failed its latest request{why}", "yellow"
    elif proxy["spare"] == SpareState.STANDING_IN:
        yield f"the spare is standing in; {answered}", "yellow"
    elif proxy["spare"]:
        yield f"the spare is not in use; {answered}", "dim"
    if proxy["continued"]:
        yield f"cut streams that the proxy finished: {proxy['continued']}", "dim"


def notes(target: Json, now: str, said: str = "") -> Iterator[tuple[str, str]]:
    """Each note under a target's row, with its style. `said` is advice that stands above."""
    probe, hold = target["last_probe"] or {}, target["hold"]
    # Without the token, the sentences are hidden and only the hold's name is left.
    reason, held = target["state_reason"] or "", target["hold_reason"] or hold
    if reason and target["state"] != State.HEALTHY:
        yield reason, ""
    if target["unexplained"]:
        yield "needs attention: it is down, and probed saw nobody stop it", "bold red"
    # The bad reply, unless the reason above already quotes its start.
    if target["cause"] and probe.get("text") and quote(probe["text"], 20)[:-2] not in reason:
        yield f"reply: {quote(probe['text'], 60)}", ""
    if hold:
        end = f" {until(target['hold_until'], now)}" if target["hold_until"] else ""
        end += " at most" if end and hold == Hold.TURN else ""
        yield f"restart held{end}: {held}", "yellow"
    if target["paused_until"] and target["paused_until"] != target["hold_until"]:
        yield f"paused {until(target['paused_until'], now)}", "yellow"
    if target["muted"]:
        yield "alerts are muted until the pause ends", "yellow"
    if target["proxy"]:
        yield _proxy_note(target)
        yield from _rescue_notes(target["proxy"])
    if target["turns"]:
        yield f"users' turns under way: {target['turns']}", ""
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
