"""Translations between the layers: settings to policy, and a target's parts to what is shown."""

import time

from probed.config import Target
from probed.daemon.dossier import Dossier
from probed.daemon.supervisor import Supervisor
from probed.model import Incident, Json, ProbeResult, Sample, State, TargetStatus, Warn
from probed.probe.prober import Prober
from probed.recovery import Policy, describe, restraint
from probed.recovery.events import Recover
from probed.recovery.state import SERVER
from probed.traffic import TrafficLog


def policy_of(target: Target, *, dry_run: bool) -> Policy:
    return Policy(
        interval_s=target.interval,
        retry_interval_s=target.retry_interval,
        failure_threshold=target.failure_threshold,
        flaky_threshold=target.flaky_threshold,
        grace_s=target.grace,
        cooldown_s=target.cooldown,
        max_restarts=target.max_restarts,
        restart_window_s=target.restart_window,
        turn_wait_s=target.turn_wait,
        busy_limit_s=target.busy_limit,
        restart_starved=Warn.STARVED in target.restart_on,
        dry_run=dry_run,
    )


def status_of(
    name: str,
    supervisor: Supervisor,
    prober: Prober,
    dossier: Dossier,
    traffic: TrafficLog,
    turns: int,
) -> TargetStatus:
    unit, now = supervisor.unit, time.monotonic()
    view = describe(unit, name, now)

    def on_the_wall(until: float | None) -> float | None:
        return time.time() + until - now if until is not None and until > now else None

    warnings = dossier.warnings()
    if view.starved:
        warnings[Warn.STARVED] = "the server has been too busy for a probe for over `busy_limit`"
    if spike := traffic.spike:
        warnings[Warn.SPIKE] = spike
    shown = dossier.shown
    running = prober.residents.last_running
    model = shown.model if shown and shown.model in dossier.models else None
    model = model or (running[0].name if running else None)
    baseline = prober.examiner.baseline(model) if model else None
    return TargetStatus(
        name=name,
        state=view.state,
        reason=view.reason,
        hold=view.held.hold if view.held else None,
        hold_until=on_the_wall(view.held.until) if view.held else None,
        warnings=warnings,
        paused_until=on_the_wall(unit.members[name].paused_until),
        turns=turns,
        unit=supervisor.handle.unit,
        model=model,
        models={model: result for model, result in dossier.models.items() if model != SERVER},
        server=prober.server.kind if prober.server else None,
        server_version=prober.version or None,
        restarts=len(restraint.spent(unit, now)),
        last_probe=shown,
        last_probe_age_s=now - dossier.shown_at if shown else None,
        baseline_first_token_s=baseline.first_token_s if baseline else None,
        baseline_tokens_per_s=baseline.tokens_per_s if baseline else None,
        traffic=traffic.summary(),
        tally=dossier.tally,
    )


def sample_of(result: ProbeResult, state: State) -> Sample:
    return Sample(
        at=time.time(),
        state=state,
        cause=result.cause,
        first_token_s=result.first_token_s,
        tokens_per_s=result.tokens_per_s,
    )


def incident_of(
    action: Recover, status: TargetStatus, prober: Prober, dossier: Dossier
) -> Incident:
    attempt = action.attempt
    evidence: Json = {"probes": dossier.failures(), "signals": prober.lookout.evidence()}
    if baseline := prober.examiner.baseline(attempt.model):
        evidence["baseline"] = baseline.to_json()
    return Incident(
        id=attempt.id,
        at=time.time(),
        target=attempt.target,
        unit=status.unit or "restart_command",
        model=attempt.model,
        server=status.server or "",
        server_version=prober.version,
        method=attempt.method,
        cause=action.cause,
        reason=action.reason,
        evidence=evidence,
    )
