"""A daemon that only holds what a test puts in it, behind the real web server."""

import asyncio
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

from probed.config import Address
from probed.detect import Finding, judge_text
from probed.history import upgrade
from probed.model.causes import Cause
from probed.model.gpus import GpuReading
from probed.model.probes import ProbeResult, Warn
from probed.model.status import Histogram, Snapshot, State, Tally, TargetStatus
from probed.model.traffic import Traffic
from probed.model.units import Hold, Incident, Method, Outcome
from probed.peers.asking import Peers
from probed.store.database import read_summary
from probed.store.memory import Backlog
from probed.store.records import to_text
from probed.web.backend import Rejected, UnknownTarget
from probed.web.server import WebServer

TOKEN = "the-operators-token-0123456789"
AUTH = {"Authorization": f"Bearer {TOKEN}"}
TURNS_MAX = 3


def healthy(name, **changes):
    probe = ProbeResult(
        at=time.time(), model="qwen", text="Hello", first_token_s=0.08, total_s=0.2, tokens_per_s=42
    )
    latency = Histogram((0, 9, 1, 0, 0, 0, 0, 0, 0, 0), 0.9)
    status = TargetStatus(
        name=name,
        state=State.HEALTHY,
        unit=f"{name}.service",
        model="qwen",
        models={"qwen": probe},
        server="llamacpp",
        last_probe=probe,
        last_probe_age_s=3.0,
        baseline_first_token_s=0.07,
        baseline_tokens_per_s=44.0,
        tally=Tally(probes={None: 10}, first_token=latency, total=latency),
    )
    return replace(status, **changes)


def bad_probe(said):
    """With `said` in every place that can quote a model."""
    return ProbeResult(
        at=time.time(),
        model="qwen",
        cause=Cause.CHAR_RUN,
        detail=f"said {said}",
        text=said,
        reasoning=said,
        finish_reason=said,
        findings=(Finding("char_run", "char_run", float("nan"), 16, f"found {said}"),),
        request={"messages": [{"role": "user", "content": "Say hello in one word"}]},
        total_s=0.5,
        tokens_per_s=float("inf"),
        drift=float("inf"),
        advice=f"penalise {said}",
    )


def broken(name, said="GGGGGGGGGGGGGGGG", **changes):
    probe = bad_probe(said)
    status = healthy(
        name,
        state=State.UNHEALTHY,
        reason=f"degenerate, 3 probes in a row: {said}",
        hold=Hold.COOLDOWN,
        hold_until=time.time() + 90,
        warnings={Warn.DRIFT: f"first token is now {said}"},
        models={"qwen": probe, "other": None},
        restarts=1,
        last_probe=probe,
        traffic=Traffic(ok=7, causes={Cause.LOOP: 2}, window=9, window_degenerate=2),
        tally=Tally(
            probes={None: 10, Cause.CHAR_RUN: 3},
            attempts={Method.RESTART: 1},
            holds={Hold.COOLDOWN: 1},
        ),
    )
    return replace(status, **changes)


def incident(id="a1b2c3", target="chat", said="GGGGGGGGGGGGGGGG", **changes):
    record = Incident(
        id=id,
        at=time.time() - 600,
        target=target,
        unit=f"system:{target}.service",
        model="qwen",
        server="llamacpp",
        server_version="b6000",
        method=Method.RESTART,
        cause=Cause.CHAR_RUN,
        reason=f"degenerate, 3 probes in a row: {said}",
        outcome=Outcome.CURED,
        outcome_detail=f"no longer {said}",
        recover_s=41.0,
        evidence={
            "probes": [json.loads(to_text(bad_probe(said))) | {"verdict": "degenerate"}],
            "baseline": {"tokens_per_s": 44.0},
            "unit": {"ActiveState": "active"},
            "journal": ["slot released", said],
        },
    )
    return replace(record, **changes)


class FakeBackend:
    def __init__(self, *targets):
        self.targets = {target.name: target for target in targets}
        self.is_alive = True
        self.host = "gpu1"
        self.peers = Peers()
        self.peer_count = 0
        self.problems = ()
        self.gpus = GpuReading()
        self.samples = []
        self.records = []
        self.held = Backlog()  # outages and days
        self.turns = {}
        self.calls = []
        self.snapshots = 0

    def change(self, name, **changes):
        self.targets[name] = replace(self.target(name), **changes)

    def alive(self):
        return self.is_alive

    async def snapshot(self):
        self.snapshots += 1
        return Snapshot(
            at=time.time(),
            targets=dict(self.targets),
            host=self.host,
            probing=self.is_alive,
            peers=self.peer_count,
            problems=self.problems,
            gpus=self.gpus,
        )

    def target(self, name):
        if name not in self.targets:
            raise UnknownTarget(name)
        return self.targets[name]

    async def history(self, name, since):
        self.target(name)
        return [sample for sample in self.samples if sample.at >= since]

    async def incidents(self, target, limit):
        return [record for record in self.records if target in (None, record.target)][:limit]

    async def incident(self, id):
        return next((record for record in self.records if record.id.startswith(id)), None)

    async def past(self, target, since, until):
        """What `held` holds, or else what the samples show."""
        held = self.held
        if target:
            self.target(target)
        if target and self.samples and not held.days:
            held, samples = Backlog(), [*self.samples, replace(self.samples[-1], at=until)]
            for day in upgrade.days_from_samples(samples):
                held.add_day(target, day)
            for outage in upgrade.outages_from_samples(target, samples, []):
                held.add_outage(outage)
        return read_summary(None, held, self.targets, since, until, target)

    def begin_turn(self, name, ttl_s):
        self._note("begin_turn", name, ttl_s)
        if len(self.turns) >= TURNS_MAX:
            raise Rejected(429, "too many open turns")
        id = f"turn{len(self.calls)}"
        self.turns[id] = ttl_s
        return id

    def renew_turn(self, name, id, ttl_s):
        self._note("renew_turn", name, ttl_s)
        return id in self.turns

    def end_turn(self, name, id):
        self._note("end_turn", name)
        return self.turns.pop(id, None) is not None

    def report(self, name, report):
        self._note("report", name, report)
        cause = judge_text(report.text).cause if report.text is not None else "server_error"
        return cause and Cause(cause)

    async def pause(self, name, for_s, *, mute):
        self._note("pause", name, for_s)
        self.change(name, paused_until=time.time() + for_s, muted=mute)

    async def resume(self, name, *, refill):
        self._note("refill" if refill else "resume", name)
        self.change(name, paused_until=None)

    def probe(self, name):
        self._note("probe", name)

    async def rebaseline(self, name):
        self._note("rebaseline", name)

    def _note(self, action, name, *details):
        self.target(name)
        self.calls.append((action, name, *details))


@contextmanager
def serving(backend, host="127.0.0.1", port=0):
    """For tests that block: serves from a thread, and yields the URL."""
    loop = asyncio.new_event_loop()
    server = WebServer(backend, Address(host, port), TOKEN)
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(server.start(), loop).result()
        yield f"http://127.0.0.1:{server.port}"
    finally:
        asyncio.run_coroutine_threadsafe(server.close(), loop).result()
        asyncio.run_coroutine_threadsafe(backend.peers.close(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
