"""What happens next to a request: forward it, wait, release its reply, resend it or refuse it.

No I/O and no clock. `exchange.py` asks again after every change, and carries the decision out.
"""

from dataclasses import dataclass

from probed.activity.proxy_protocol import AdmissionUpdate
from probed.model.causes import Cause, Verdict
from probed.model.traffic import Admission, Admit
from probed.text import duration

WAITING_MAX = 256  # requests, for each target
SENDS_MAX = 2  # of one request
CONNECTS_MAX = 3  # for each send; a connection that fails has sent nothing
# A busy server may have no room for a probe. After this long, another sound reply will do instead.
PROBE_WAIT_S = 5.0

SERVER_FAILED = "the server failed while it had this request"
BLOCKING = frozenset({Admit.WAIT, Admit.REFUSE})


@dataclass(frozen=True, slots=True, kw_only=True)
class TargetView:
    """What the proxy knows of the server and the model that a request is for."""

    update: AdmissionUpdate  # the daemon's latest
    model: str  # as `update` names it
    bad_text: bool = False  # it wrote a suspect reply, and no probe or sound reply has followed
    waiting: int = 0  # requests that wait for this target
    proxy_wait_s: float
    probe_timeout_s: float

    @property
    def admission(self) -> Admission:
        return self.update.admission(self.model)


# The stages of a request that need a decision.


@dataclass(frozen=True, slots=True)
class Queued:
    """It is ready to be sent, for the first time or again."""

    exempt: bool = False  # it runs no model, or it unloads one, which may be the cure


@dataclass(frozen=True, slots=True)
class Recheck:
    """A probe that the proxy has asked for, to learn whether a failure was the server's fault."""

    number: int  # answered once `AdmissionUpdate.checked` reaches it
    epoch: int | None  # the server's when it failed, if the daemon had sent one
    after_bad_text: bool = False  # `TargetView.bad_text`, when the wait began


@dataclass(frozen=True, slots=True)
class Withheld:
    """The server's reply is suspect or cut short, and the client has seen none of it."""

    recheck: Recheck


@dataclass(frozen=True, slots=True)
class ConnectFailed:
    """The server did not take the connection."""

    cause: Cause
    recheck: Recheck | None  # None for a health check, which wants the truth at once


@dataclass(frozen=True, slots=True)
class LocalFailure:
    """This machine could not make a connection, which says nothing about the server."""

    reason: str


Stage = Queued | Withheld | ConnectFailed | LocalFailure


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestState:
    stage: Stage
    since: float  # when it entered that stage
    waited: bool = False  # in that stage
    wait_left_s: float  # of `proxy_wait`, which all its waits share
    sends: int = 0
    failed_connects: int = 0  # since the last send
    repeatable: bool = True  # the proxy has a copy of all that it has sent


# The decisions.


@dataclass(frozen=True, slots=True)
class Forward:
    """Send the request to the server."""


@dataclass(frozen=True, slots=True)
class Wait:
    """Decide again when anything changes, and at the latest after this long."""

    seconds: float


@dataclass(frozen=True, slots=True)
class Release:
    """Give the client the reply that was withheld."""


@dataclass(frozen=True, slots=True)
class Resend:
    """Drop any withheld reply, and queue the request again."""

    may_wait: bool = True


@dataclass(frozen=True, slots=True)
class Refuse:
    """Answer with an error of the proxy's own."""

    status: int
    message: str
    due_s: int = 0  # until the server's restart may begin
    recheck: bool = False  # ask for a probe, as the server may have recovered by itself
    report: Cause | None = None  # count a failed reply with this cause
    servers_fault: bool = True


ProxyDecision = Forward | Wait | Release | Resend | Refuse


def decide(target: TargetView, request: RequestState, now: float) -> ProxyDecision:
    match request.stage:
        case Queued(exempt=True):
            return Forward()
        case Queued():
            return _admit(target, request, now)
        case Withheld(recheck):
            return _after_bad_reply(target, request, recheck, now)
        case ConnectFailed() as failure:
            return _after_failed_connect(target, request, failure, now)
        case LocalFailure(reason):
            message = f"the proxy cannot open a connection to the server ({reason})"
            return Refuse(503, message, servers_fault=False)


def confirmed_fault(target: TargetView) -> Admission | None:
    """The fault that probes have confirmed, if any. It ends a suspect stream with an error."""
    admission = target.admission
    return admission if admission.admit in BLOCKING and admission.cause else None


def withholds_stream(target: TargetView, *, repeatable: bool) -> bool:
    """Whether to drop a stream before its first byte, and send the request again after the cure.

    That is so where the request was queued at the server while probes confirmed garbage.
    """
    fault = confirmed_fault(target)
    if not (repeatable and fault and fault.cause):
        return False
    restart_is_near = fault.admit is Admit.WAIT and not fault.due_s
    return restart_is_near and fault.cause.verdict is Verdict.DEGENERATE


def _admit(target: TargetView, request: RequestState, now: float) -> ProxyDecision:
    admission, full = target.admission, target.waiting >= WAITING_MAX
    if _probe_is_pending(target):
        wait_s = min(request.wait_left_s, request.since + target.probe_timeout_s - now)
        return Wait(wait_s) if wait_s > 0 and not full else Forward()
    if admission.admit not in BLOCKING:
        return Forward()
    if admission.admit is Admit.REFUSE:
        why = "no restart is coming"
    elif full:
        why = f"{WAITING_MAX} requests are waiting already"
    elif admission.due_s >= request.wait_left_s:
        why = f"it will not be back within {duration(target.proxy_wait_s)}"
    else:
        return Wait(request.wait_left_s)
    return Refuse(503, _joined(admission.why, why), admission.due_s, recheck=True)


def _probe_is_pending(target: TargetView) -> bool:
    """Whether new requests should wait for a probe that is about to settle a suspicion."""
    update, admit = target.update, target.admission.admit
    # After garbage the next stream would be the same, and could not be taken back.
    after_bad_text = target.bad_text and update.shield and not update.deferred
    return admit is Admit.CHECK or (admit is Admit.PASS and after_bad_text)


def _after_bad_reply(
    target: TargetView, request: RequestState, recheck: Recheck, now: float
) -> ProxyDecision:
    broken = _is_broken(target, request, recheck, now)
    if broken is None:
        return Wait(min(request.wait_left_s, PROBE_WAIT_S))
    if not broken:
        return Release()
    if request.repeatable and request.sends < SENDS_MAX:
        return Resend()
    why = "it failed again after the cure" if request.repeatable else "it is too large"
    fault = confirmed_fault(target) or Admission(why=SERVER_FAILED)
    return Refuse(503, _joined(fault.why, f"the request is not resent: {why}"), fault.due_s)


def _after_failed_connect(
    target: TargetView, request: RequestState, failure: ConnectFailed, now: float
) -> ProxyDecision:
    admission = target.admission
    bad_gateway = Refuse(
        502, f"the server cannot be reached ({failure.cause})", report=failure.cause
    )
    if failure.recheck is None:
        return bad_gateway
    if not request.waited:  # after a wait the server may be back, so it gets another try
        if admission.admit is Admit.TRY:
            return Refuse(503, admission.why, admission.due_s)
        if request.failed_connects >= CONNECTS_MAX or not target.update.shield:
            return bad_gateway
    broken = _is_broken(target, request, failure.recheck, now)
    if broken is None:
        return Wait(min(request.wait_left_s, PROBE_WAIT_S))
    # If probes find the server up, no cure is coming that would be worth a wait.
    return Resend(may_wait=broken)


def _is_broken(
    target: TargetView, request: RequestState, recheck: Recheck, now: float
) -> bool | None:
    """Whether the server was broken when it failed this request. None: not known yet."""
    update, admit = target.update, target.admission.admit
    if not update.shield:
        return False
    if admit in BLOCKING or recheck.epoch not in (None, update.epoch):
        return True
    if request.wait_left_s <= 0:
        return admit is Admit.CHECK
    sound_reply_followed = recheck.after_bad_text and not target.bad_text
    probe_is_late = now >= request.since + PROBE_WAIT_S
    cleared = update.checked >= recheck.number or (sound_reply_followed and probe_is_late)
    return False if cleared and admit is not Admit.CHECK else None


def _joined(*reasons: str) -> str:
    return "; ".join(filter(None, reasons))
