"""What a person should do about an alert or a state. The status, the log and alerts all say this.

Commands stand between backticks, and `Commands.spell` writes them as they must be typed. Kinds,
holds and verdicts share some names, so each has a table of its own.
"""

from collections.abc import Mapping

from probed.model.causes import Verdict
from probed.model.commands import Commands
from probed.model.status import SpareState, State, TargetStatus
from probed.model.units import Hold
from probed.notify.alert import Kind
from probed.notify.error_wording import error_advice, with_holders
from probed.notify.gpu_wording import gpu_advice
from probed.notify.rules import OUTAGE, alerts_for

FROM_ERRORS = {*OUTAGE, Kind.LOAD_FAILED}  # the server's error, where one is known, explains these
NOT_FROM_PROBES = {
    Kind.PROXY_DOWN,
    Kind.PROXY_UNRESPONSIVE,
    Kind.PROXY_FAILING,
    Kind.SPIKE,
    Kind.CANNOT_RESTART,
    Kind.NEVER_PASSED,
    Kind.RECURRING,
    Kind.CORRUPTED_REQUESTS,
}

_DRILL = "This is a drill, and nothing is wrong."
_PENALTIES = "If replies loop, raise the temperature or add a frequency or presence penalty."
_BY_KIND: Mapping[Kind, str] = {
    Kind.GAVE_UP: "Check the model file, the GPU and {log}.",
    Kind.MISCONFIGURED: "A restart cannot cure this. Check the target's URL, model, API key and "
    "unit. To see what is wrong: `probed doctor`",
    Kind.STOPPED: "probed leaves it down, in case that was meant. For the cause, see {log}.",
    Kind.CRASHED: "For the cause, see {log}.",
    Kind.DRIFT: "If you changed the model or the server on purpose, run `probed rebaseline "
    "{name}`. If not, check the model file and the GPU.",
    Kind.SLOW: "Check the GPU for throttling, and for other programs that use it. If this speed "
    "is expected, run `probed rebaseline {name}`",
    Kind.CPU_FALLBACK: "Check the GPU's driver and free memory. If the model is meant to run as it "
    "does now, run `probed rebaseline {name}`",
    Kind.SAMPLING_LOOP: _PENALTIES,
    Kind.STARVED: "Give the server more parallel slots, or less load.",
    Kind.SPIKE: "While probes pass, suspect the prompts or the sampling settings. If one "
    f"conversation keeps causing it, start that one afresh. {_PENALTIES}",
    Kind.TEMPLATE: "Check the model's chat template and stop tokens. No restart cures this.",
    Kind.PROBE_RELOADS: "Give the target's `extra_body` the load options that your clients send, "
    "such as `num_thread`. If they send none, run `probed rebaseline {name}`",
    Kind.LOAD_FAILED: "Check free memory and the model's file, and see {log}.",
    Kind.PROXY_DOWN: "If the proxy is not running, clients cannot reach the server. {proxy} If "
    "that does not help, run `probed doctor`",
    Kind.PROXY_UNRESPONSIVE: "{proxy} If that does not help, run `probed doctor`",
    Kind.PROXY_FAILING: "The proxy passes on the client's Host header. If `url` names a gateway "
    "that routes by name, point it at the server itself. Otherwise it may be one client's "
    "mistake: see {log}.",
    Kind.CONFIG: "Run `probed validate` to see the mistake. Correct it, or free the port that it "
    "names, and run `probed reload`",
    Kind.MEMORY: "probed will restart it between two requests once memory is short.",
    Kind.DEEP: "It has never been seen to pass this, so a restart may not help. Check the server's "
    "flags: context size, KV cache type, flash attention, parallel slots.",
    Kind.TOOLS: "Check the chat template and the server's flags for tools, such as --jinja or "
    "--tool-call-parser. If the change is intended, run `probed rebaseline {name}`",
    Kind.NEVER_PASSED: "probed restarts nothing for this. If it is meant to chat, check its chat "
    "template and its file's checksum. Otherwise set a `prompt` that it can complete.",
    Kind.RECURRING: "probed goes on restarting it for as long as that helps. To look for the "
    "cause: `probed incidents --target {name}`",
    Kind.CORRUPTED_REQUESTS: "probed restarts it only if its own probes fail too. Check the GPU's "
    "error counts and {log}.",
    Kind.CANNOT_RESTART: "Until this is fixed, probed only watches it. To see the fix: "
    "`probed doctor`",
    Kind.FLEET: "Check etcd, and `fleet` in the config. To test them: `probed doctor`",
    Kind.DEGENERATE_REPORT: f"One bad reply can come from its prompt. {_PENALTIES}",
}
# A hold that is not here needs no more words than its reason.
_BY_HOLD: Mapping[Hold, str] = {
    Hold.NO_UNIT: "For probed to restart it, the config must name its `unit`, `container` or "
    "`restart_command`.",
    Hold.DRY_RUN: "For probed to restart it, take `dry_run` out of the config.",
    Hold.DENIED: "To see why probed cannot restart it, run `probed doctor`.",
    Hold.PROOF: "First make sure that nobody is being served.",
}
_BY_VERDICT: Mapping[Verdict, str] = {
    Verdict.DEGENERATE: "If this comes back, check the model file's checksum and the GPU's memory.",
    Verdict.HTTPERROR: "For the cause, see {log}.",
    Verdict.UNREACHABLE: "For the cause, see {log}.",
}
_ENDS_SOON = {Hold.TURN, Hold.FLEET}  # and a restart by hand would harm somebody


def worst_advice(status: TargetStatus, own: str) -> str:
    """The advice of the target's worst alert. `own` is that of its last probe."""
    restarting = status.state is State.RESTARTING
    kinds = [kind for kind in alerts_for(status) if not (restarting and kind in OUTAGE)]
    if status.server_error and not (kinds and kinds[0] in FROM_ERRORS):
        return error_advice(status)
    if kinds:
        return advice_for(kinds[0], status, own)
    if status.proxy and status.proxy.spare is SpareState.FAILED:
        return status.commands.spell("To test the spare: `probed doctor`")
    return own


def advice_for(kind: Kind, status: TargetStatus, own: str = "") -> str:
    if kind is Kind.GPU or Hold.GPU in _holds(status):
        return gpu_advice(status.gpu_faults)
    if kind in OUTAGE and status.drill:
        return _DRILL
    if status.server_error and kind in FROM_ERRORS:
        return _joined(error_advice(status), *_way_out(kind, status))
    general = general_advice(kind, status.commands, status.name)
    if kind is Kind.LOAD_FAILED:
        return with_holders(status, general)
    if kind in {Kind.MEMORY, Kind.CORRUPTED_REQUESTS}:
        return _joined(general, restart_by_hand(status.commands))
    if kind is Kind.STOPPED:
        return _joined(general, *_way_out(kind, status))
    note = "" if kind in NOT_FROM_PROBES or not own else f"Note: {own}."
    if kind not in OUTAGE:
        return _joined(note, general)
    if not general and status.last_probe:
        general = _written(_BY_VERDICT.get(status.last_probe.verdict, ""), status.commands)
    return _joined(gpu_advice(status.gpu_faults), note, general, *_way_out(kind, status))


def general_advice(kind: Kind, commands: Commands, name: str = "") -> str:
    """The advice that every alert of this kind gets. A target's name needs no quotes in a shell."""
    return _written(_BY_KIND.get(kind, ""), commands, name)


def restart_by_hand(commands: Commands, lead: str = "To restart it now") -> str:
    return f"{lead}: `{commands.restart}`" if commands.restart else "You can restart it by hand."


def _way_out(kind: Kind, status: TargetStatus) -> list[str]:
    """How to get the restart that probed will not make soon. The command comes last."""
    holds, commands = _holds(status), status.commands
    if kind is Kind.STOPPED:
        meant = f"If it was meant, say so with `{commands.stop}`." if commands.stop else ""
        return [meant, restart_by_hand(commands, "To start it")]
    if holds <= _ENDS_SOON:
        return []
    if Hold.PROOF in holds and status.hold_until is None and len(holds) == 1:
        return ["probed restarts it once the other instance is out of the way."]
    notes = [_written(words, commands) for hold, words in _BY_HOLD.items() if hold in holds]
    cause_first = status.server_error or kind is Kind.GAVE_UP
    lead = "Then, to restart it" if cause_first else "To restart it now"
    if status.resume:
        return [*notes, commands.spell(f"{lead}: `probed resume {' '.join(status.resume)}`")]
    if Hold.NO_UNIT in holds or not commands.restart:  # a unit that is missing cannot be restarted
        return [*notes, "You can restart it by hand."]
    return [*notes, restart_by_hand(commands, lead)]


def _holds(status: TargetStatus) -> frozenset[Hold]:
    return status.other_holds | {status.hold} if status.hold else frozenset()


def _written(template: str, commands: Commands, name: str = "") -> str:
    restart = commands.restart_proxy
    proxy = f"Run `{restart}`." if restart else "Start it anew with `probed proxy`."
    return commands.spell(template.format(name=name, log=commands.servers_log, proxy=proxy))


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
