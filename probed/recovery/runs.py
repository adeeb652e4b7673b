"""When a new run of a server begins, and the grace that it gets.

A run is one life of the server's process. Evidence is dropped with the run, except in a crash loop.
"""

from dataclasses import replace

from probed.model.gpus import GpuFacts
from probed.model.probes import SERVER
from probed.model.units import DOWN_ON_PURPOSE, Outcome, Phase, Policy, Run, UnitStatus
from probed.recovery.events import Joined
from probed.recovery.evidence import ModelEvidence, grace_from
from probed.recovery.state import Member, Unit


def next_run(run: Run, unit: Unit, now: float, *, went_down: bool = False) -> Run:
    """The run that follows `run`, or the same one if nothing shows a new process.

    The service manager's invocation id names a run. Without one, a run ends whenever the server
    `went_down`.
    """
    if invocation := unit.status.invocation:
        return run if invocation == run.id else Run(invocation)
    return Run(f"after {now}") if went_down else run


def current_run(unit: Unit, target: str) -> Run:
    """The target's run, with whether probed began it, as the ledger now has it."""
    run = unit.members[target].run
    if invocation := unit.status.invocation:
        by_probed = any(attempt.successor == invocation for attempt in unit.attempts)
    else:
        by_probed = unit.last_uncured is not None
    return replace(run, by_probed=True) if by_probed else run


def passed_before(run: Run, status: UnitStatus) -> bool:
    """Whether it has given a good reply, and the unit's status agrees that this is the same run."""
    return run.passed and run.id == status.invocation


def join(unit: Unit, joined: Joined, now: float) -> Unit:
    target, policy = joined.target, joined.policy
    if target in unit.members:
        unit = unit.with_member(target, policy=policy)
    else:
        stored = Run(joined.passed_run or "", passed=joined.passed_run is not None)
        run = next_run(stored, unit, now)
        longest = replace(policy, grace_s=max(policy.grace_s, unit.grace_s))
        models = {SERVER: _first_evidence(run, unit.status, longest, now)}
        member = Member(policy=policy, run=run, models=models)
        unit = replace(unit, members={**unit.members, target: member})
    return unit if policy.grace_s == unit.grace_s else with_longest_grace(unit)


def leave(unit: Unit, target: str) -> Unit:
    members = {name: member for name, member in unit.members.items() if name != target}
    return with_longest_grace(replace(unit, members=members))


def with_longest_grace(unit: Unit) -> Unit:
    """Give every member the longest grace of any, since a restart would end all their loads."""
    grace_s = max((member.policy.grace_s for member in unit.members.values()), default=0)

    def longer(evidence: ModelEvidence) -> ModelEvidence:
        if (grace := evidence.grace) is None:
            return evidence
        until = max(grace.until, grace.began + grace_s)
        return replace(evidence, grace=replace(grace, until=until))

    members = unit.members
    if grace_s > unit.grace_s:
        members = {
            name: replace(member, models={model: longer(e) for model, e in member.models.items()})
            for name, member in members.items()
        }
    return replace(unit, members=members, grace_s=grace_s)


def unit_seen(unit: Unit, status: UnitStatus, now: float) -> Unit:
    """Take in what the service manager says: a stop, a crash, or a new process."""
    old = unit.status
    if status.phase is Phase.UNKNOWN:
        status = replace(old, phase=status.phase, detail=status.detail, fix=status.fix)
        return replace(unit, status=status)
    status = _stop_or_crash(unit, status)
    unit = _with_status(unit, status, now)

    if status.phase in DOWN_ON_PURPOSE:
        if status.phase is old.phase:
            return unit
        if status.phase is Phase.STOPPING:
            return replace(unit, epoch=unit.epoch + 1, stopping_since=now)
        return begin_anew(replace(unit, crashes=0, was_stopped=True), None, now)

    revived = unit.was_stopped and status.phase is Phase.RUNNING
    unit = replace(unit, was_stopped=unit.was_stopped and not revived)
    if unit.status.invocation == old.invocation and not revived:
        return unit
    crashed = max(status.auto_restarts - old.auto_restarts, 0) if old.invocation else 0
    unit = replace(unit, crashes=unit.crashes + crashed if status.auto_restarts else 0)
    if unit.crash_looping:
        return unit  # the loop is the fault, so its evidence outlives each process
    return begin_anew(unit, now if status.started is None else status.started, now)


def begin_anew(unit: Unit, started: float | None, now: float) -> Unit:
    """Drop the evidence about a process that is gone. `started` is when the next began, if any."""
    status, members = replace(unit.status, started=started), {}
    for name, member in unit.members.items():
        run = next_run(member.run, unit, now, went_down=True)
        if started is None:
            run, evidence = replace(run, passed=False), ModelEvidence()
        else:
            evidence = _first_evidence(run, status, unit.policy(name), now)
        member = replace(member, run=run, models={SERVER: evidence}, unloaded={})
        members[name] = replace(member, leak="", gpus=GpuFacts(), drill=False)
    return replace(unit, members=members, epoch=unit.epoch + 1, waiting=None, turn_since=None)


def _with_status(unit: Unit, status: UnitStatus, now: float) -> Unit:
    invocation = status.invocation or unit.status.invocation  # systemd forgets it at a stop
    stopped_run = unit.stopped_run
    if status.phase is Phase.STOPPED and not status.unasked:
        stopped_run = invocation or stopped_run
    elif status.phase in {Phase.STOPPED, Phase.RUNNING} or status.exited:
        stopped_run = ""
    unit = replace(unit, status=replace(status, invocation=invocation), stopped_run=stopped_run)
    members = {name: replace(m, run=next_run(m.run, unit, now)) for name, m in unit.members.items()}
    return replace(unit, members=members)


def _stop_or_crash(unit: Unit, status: UnitStatus) -> UnitStatus:
    """Correct the phase by what came before: a stop can end as `failed`, and a crash as a stop.

    An exit that nobody asked the manager for is a crash, whatever its code. vLLM exits with 0 when
    its worker dies.
    """
    if status.phase is Phase.CRASHED and status.invocation == (unit.stopped_run or None):
        return replace(status, phase=Phase.STOPPED)
    if status.phase is not Phase.STOPPED or not status.unasked or status.on_demand:
        return status
    # A whole run may lie between two readings, and a stop that was seen explains only its own run.
    ran_again = unit.status.started and status.started and status.started > unit.status.started
    if unit.stopped_run and status.invocation in {"", unit.stopped_run} and not ran_again:
        return replace(status, unasked=False, exited=False, detail="", fix="")
    # probed's own attempt left it down, if a service manager is there to rule out an operator.
    last = unit.last_uncured
    no_new_run = last and last.outcome is Outcome.PENDING and not last.successor
    failed = last and last.outcome is Outcome.FAILED
    left_down = status.name and status.invocation and (no_new_run or failed)
    return replace(status, phase=Phase.CRASHED) if left_down or status.exited else status


def _first_evidence(run: Run, status: UnitStatus, policy: Policy, now: float) -> ModelEvidence:
    """A run begins in grace, unless it has already given a good reply."""
    began = now if status.started is None else status.started
    if not passed_before(run, status):
        grace = grace_from(began, policy)
    elif status.invocation:
        return ModelEvidence()
    else:  # nothing shows whether it was started again while probed was down
        grace = grace_from(began, policy, load=True)
    return ModelEvidence(grace=grace if now < grace.until else None)
