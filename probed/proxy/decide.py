"""What happens next to a request: forward it, wait, release its reply, resend it or refuse it.

No I/O and no clock. `exchange.py` asks again after every change, and carries the decision out.
"""

from dataclasses import dataclass
from math import inf

from probed.activity.proxy_protocol import AdmissionUpdate
from probed.model.causes import Cause, Verdict
from probed.model.traffic import Admission, Admit, Suspicion
from probed.text import duration

WAITING_MAX = 256  # requests, for each target
SENDS_MAX = 2  # of one request, beside one to the spare
CONNECTS_MAX = 3  # for each send; a connection that fails has sent nothing
HOLD_S = 10.0  # of a reply that fails a rule, unless a probe has failed
CRASHES_MAX = 2  # a request that was in flight at this many is refused

SERVER_FAILED = "the server failed while handling this request"
SIDE_EFFECTS = "it may have had side effects, such as a tool call. Check before you send it again."
NO_RESTART = "it is not being restarted automatically. Tell whoever runs the server."
CRASHED_TWICE = (
    "the server crashed twice while handling this request, so it is not sent again. "
    "Change the request, for example by making it shorter."
)
BLOCKING = frozenset({Admit.WAIT, Admit.REFUSE})


@dataclass(frozen=True, slots=True, kw_only=True)
class TargetView:
    """What the proxy knows of the server and the model that a request is for."""

    update: AdmissionUpdate  # the daemon's latest
    model: str  # as `update` names it
    suspicion: Suspicion | None = None  # the gravest that no probe or sound reply has followed
    sound_after: int = 0  # a sound reply has followed the rechecks up to this number
    next_retry_at: float = -inf  # when another request that met a crash may be sent
    waiting: int = 0  # requests that wait for this target
    spare_rests: bool = False  # it has just failed a request
    proxy_wait_s: float
    probe_timeout_s: float

    @property
    def admission(self) -> Admission:
        return self.update.admission(self.model)

    @property
    def probe_failed(self) -> bool:
        return self.admission.admit is Admit.CHECK or self.admission.admit in BLOCKING

    @property
    def fails_with_garbage(self) -> bool:
        cause = self.admission.cause
        return cause is not None and cause.verdict is Verdict.DEGENERATE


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
    suspicion: Suspicion = Suspicion.DOWN


@dataclass(frozen=True, slots=True)
class Withheld:
    """The server's reply is suspect or cut short. The client has had none of it, or not its end."""

    recheck: Recheck
    cut: bool = False  # a stream that broke off, which even a sound server has yet to finish
    has_end: bool = False  # before that came the server's own error frame, or a finish reason


@dataclass(frozen=True, slots=True)
class Dropped:
    """The proxy has hung up on a stream that looks like garbage."""

    recheck: Recheck | None = None  # None: no verdict is awaited


@dataclass(frozen=True, slots=True)
class Runaway:
    """The reply had no end. Even from a sound server it is of no use."""

    recheck: Recheck | None  # None: probes have just refuted such replies
    how: str


@dataclass(frozen=True, slots=True)
class ConnectFailed:
    """The server did not take the connection."""

    cause: Cause
    recheck: Recheck | None  # None for a health check, which wants the truth at once


@dataclass(frozen=True, slots=True)
class LocalFailure:
    """This machine could not make a connection, which says nothing about the server."""

    reason: str


Stage = Queued | Withheld | Dropped | Runaway | ConnectFailed | LocalFailure


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestState:
    stage: Stage
    since: float  # when it entered that stage
    waited: bool = False  # in that stage
    wait_left_s: float  # of `proxy_wait`, which all its waits share
    sends: int = 0
    failed_connects: int = 0  # since the last send
    why_not_again: str = ""  # why it must not be sent a second time
    mid_stream: bool = False  # the client has had part of a reply, so a resend would continue it
    may_use_spare: bool = False
    crashes: int = 0  # at which this request, or an equal one, was in flight


# The decisions.


@dataclass(frozen=True, slots=True)
class Forward:
    """Send the request to the server."""

    spare: bool = False  # to the spare; if that fails it, the request is where it was


@dataclass(frozen=True, slots=True)
class Wait:
    """Decide again when anything changes, and at the latest after this long."""

    seconds: float
    counts: bool = True  # towards `proxy_wait`


@dataclass(frozen=True, slots=True)
class Release:
    """Give the client the reply that was withheld."""


@dataclass(frozen=True, slots=True)
class Resend:
    """Drop any withheld reply, and queue the request again."""

    may_wait: bool = True
    cleared: bool = False  # the server is sound, so the same reply is to pass next time
    after_runaway: bool = False  # of a sound server


@dataclass(frozen=True, slots=True)
class Refuse:
    """Answer with an error of the proxy's own."""

    status: int
    message: str
    due_s: int = 0  # until the server's restart may begin
    recheck: bool = False  # ask for a probe, as the server may have recovered by itself
    report: Cause | None = None  # count a failed reply with this cause
    servers_fault: bool = True
    final: bool = False  # a retry would be of no use, or do harm


ProxyDecision = Forward | Wait | Release | Resend | Refuse


def decide(target: TargetView, request: RequestState, now: float) -> ProxyDecision:
    match request.stage:
        case Queued(exempt=True):
            return Forward()
        case Queued() | Withheld() if request.crashes >= CRASHES_MAX and target.update.shield:
            return Refuse(422, CRASHED_TWICE, servers_fault=False, final=True)
        case _ if _turns_to_spare(target, request):
            return Forward(spare=True)
        case Queued():
            return _admit(target, request, now)
        case Withheld() as withheld:
            return _after_withholding(target, request, withheld, now)
        case Dropped(recheck):
            return _after_dropping(target, request, recheck, now)
        case Runaway() as runaway:
            return _after_runaway(target, request, runaway, now)
        case ConnectFailed() as failure:
            return _after_failed_connect(target, request, failure, now)
        case LocalFailure(reason):
            message = f"the proxy cannot open a connection to the server ({reason})"
            return Refuse(503, message, servers_fault=False)


def wants_probe(target: TargetView, suspicion: Suspicion | None) -> bool:
    """Whether a reply brings a probe forward."""
    return suspicion is not None and (target.probe_failed or suspicion not in target.update.muted)


def withholds(target: TargetView, suspicion: Suspicion | None) -> bool:
    """Whether a whole reply waits for that probe. An odd one does only once a probe has failed."""
    if not (target.update.shield and wants_probe(target, suspicion)):
        return False
    return suspicion is not Suspicion.ODD or target.probe_failed


def is_answered(target: TargetView, recheck: Recheck) -> bool:
    """Whether a probe or another user's sound reply has followed it."""
    # After a crash, a sound reply may come from the next process.
    sound_reply = target.sound_after >= recheck.number and recheck.suspicion < Suspicion.DOWN
    return target.update.checked >= recheck.number or sound_reply


def confirmed_fault(target: TargetView) -> Admission | None:
    """The fault that probes have confirmed, if any. It ends a suspect stream with an error."""
    admission = target.admission
    return admission if admission.admit in BLOCKING and admission.cause else None


def _turns_to_spare(target: TargetView, request: RequestState) -> bool:
    """Garbage alone is not enough, since a user can ask a sound server for it."""
    if not request.may_use_spare or target.spare_rests or request.why_not_again:
        return False
    match request.stage:
        case Queued():
            return target.admission.admit is not Admit.PASS
        case ConnectFailed():
            return True
        case Withheld(Recheck(suspicion=Suspicion.DOWN)):
            return True
        case LocalFailure():
            return False
        case _:
            return target.probe_failed


def _admit(target: TargetView, request: RequestState, now: float) -> ProxyDecision:
    admission, full = target.admission, target.waiting >= WAITING_MAX
    if admission.admit not in BLOCKING:
        wait = _courtesy_wait(target, request, now)
        return wait if wait.seconds > 0 and not full else Forward()
    if admission.admit is Admit.REFUSE:
        why = NO_RESTART
    elif full:
        why = f"{WAITING_MAX} requests are waiting already"
    elif admission.due_s >= request.wait_left_s:
        due = f"it will not be restarted for another {duration(admission.due_s)}"
        why = due if admission.due_s else "it did not come back in time for this request"
    else:
        return Wait(request.wait_left_s, counts=not admission.loading)  # for as long as its grace
    message, final = _joined(admission.why, why), admission.admit is Admit.REFUSE
    return Refuse(503, message, admission.due_s, recheck=True, final=final)


def _courtesy_wait(target: TargetView, request: RequestState, now: float) -> Wait:
    """A wait after which the request is sent anyway. It may be of no length."""
    if target.admission.admit is Admit.DRILL and request.wait_left_s > 0:
        # All of `proxy_wait` is kept for the restart that follows.
        return Wait(request.since + target.proxy_wait_s - now, counts=False)
    if target.admission.admit is Admit.CHECK:
        return Wait(min(request.wait_left_s, request.since + target.probe_timeout_s - now))
    if request.sends and target.update.unprobed:  # its last send must not meet a load
        return Wait(request.wait_left_s)
    # Those that met a crash go one by one, so that a second crash finds only its cause in flight.
    until = target.next_retry_at if request.crashes and target.update.shield else now
    return Wait(min(request.wait_left_s, until - now))


def _may_resend(request: RequestState) -> bool:
    return not request.why_not_again and request.sends < SENDS_MAX


def _resend(target: TargetView, request: RequestState, *, cleared: bool = False) -> ProxyDecision:
    if _may_resend(request):
        return Resend(cleared=cleared)
    why = request.why_not_again or "it has been sent twice already"
    fault = confirmed_fault(target) or Admission(why=SERVER_FAILED)
    message = _joined(fault.why, f"the request was not retried, because {why}")
    return Refuse(503, message, fault.due_s, final=request.why_not_again == SIDE_EFFECTS)


def _after_withholding(
    target: TargetView, request: RequestState, withheld: Withheld, now: float
) -> ProxyDecision:
    hopeless = withheld.cut and request.mid_stream and request.why_not_again
    broken = False if hopeless else _is_broken(target, request, withheld.recheck, now)
    if broken is None:
        return Wait(_verdict_wait_s(target, request, withheld.recheck, now))
    if broken or (withheld.cut and (_may_resend(request) or not withheld.has_end)):
        return _resend(target, request)
    return Release()


def _after_dropping(
    target: TargetView, request: RequestState, recheck: Recheck | None, now: float
) -> ProxyDecision:
    if recheck is None:
        return _resend(target, request)
    broken = _is_broken(target, request, recheck, now)
    if broken is None:
        return Wait(_verdict_wait_s(target, request, recheck, now))
    return _resend(target, request, cleared=not broken)


def _after_runaway(
    target: TargetView, request: RequestState, runaway: Runaway, now: float
) -> ProxyDecision:
    if _may_resend(request):
        recheck = runaway.recheck
        broken = _is_broken(target, request, recheck, now) if recheck else target.probe_failed
        if recheck and broken is None:
            return Wait(_verdict_wait_s(target, request, recheck, now))
        if broken or not request.mid_stream:
            return Resend(after_runaway=not broken)
    message = f"the reply was stopped, because the model {runaway.how}"
    if not target.probe_failed:
        message += ". Try another prompt, or other sampling settings."
    return Refuse(502, message, final=not target.probe_failed)


def _after_failed_connect(
    target: TargetView, request: RequestState, failure: ConnectFailed, now: float
) -> ProxyDecision:
    admission = target.admission
    bad_gateway = Refuse(
        502, f"the server cannot be reached ({failure.cause.in_words})", report=failure.cause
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
        return Wait(request.wait_left_s)
    # If probes find the server up, no cure is coming that would be worth a wait.
    return Resend(may_wait=broken)


def _is_broken(
    target: TargetView, request: RequestState, recheck: Recheck, now: float
) -> bool | None:
    """Whether the server was broken when it failed this request. None: not known yet."""
    update, admit = target.update, target.admission.admit
    if not update.shield:
        return False
    if admit in BLOCKING:
        return True
    if admit is Admit.CHECK:
        return True if request.wait_left_s <= 0 else None
    if not is_answered(target, recheck) and _verdict_wait_s(target, request, recheck, now) > 0:
        return None
    return recheck.epoch not in (None, update.epoch)  # a probe of the next process proves nothing


def _verdict_wait_s(
    target: TargetView, request: RequestState, recheck: Recheck, now: float
) -> float:
    """A user may have asked for a reply that fails a rule, so that is held only briefly."""
    brief = recheck.suspicion <= Suspicion.FAILED and not target.probe_failed
    return min(request.wait_left_s, request.since + HOLD_S - now if brief else inf)


def _joined(*reasons: str) -> str:
    return "; ".join(filter(None, reasons))
