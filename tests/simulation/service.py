"""A server under a unit or a restart command: its starts, its stops and its fault."""

import asyncio
import time
from collections import Counter
from dataclasses import replace

from probed.config import Address, Target
from tests.simulation.fronts import FRONTS, Published
from tests.simulation.gpu_referee import GpuReferee
from tests.simulation.probe_referee import ProbeReferee
from tests.simulation.proxy_referee import ProxyReferee
from tests.simulation.referee import Referee
from tests.simulation.report_referee import ReportReferee
from tests.simulation.scenario import HOUR
from tests.simulation.servers import KINDS, STUCK, Fault

BYSTANDER = "bystander.service"  # a healthy unit that has nothing to do with any port
STOP_MAX_S = 60
RESET_S = 40  # of a GPU, while its server is stopped
PROXY_PORT_OFFSET = 200
SPARE_PORT_OFFSET = 400
PASSES_STORED = 3  # after so many, no crash of probed has lost them all
CRASH_AFTER_S, RESTART_SEC = 35, 5
MEMORY_LIMIT, MEMORY_FULL_S = 256 << 20, 2 * HOUR
CACHE_SHARE = 0.45  # of the limit
RELAPSE_INTERVALS = (3, 10)
# No unit shows such a load's progress, so `grace` must cover it.
UNSEEN_LOAD_MAX = 0.6


class Service:
    def __init__(self, world, name, port, settings):
        self.world, self.name, self.port = world, name, port
        self.rng = rng = world.rng(name)
        self._relapses = world.rng(f"relapses {name}")
        scenario = world.scenario
        kind = rng.choice(scenario.servers)
        self.kind = KINDS[kind]
        self.control = rng.choice(scenario.controls)
        self.has_unit = self.control != "command"  # a container shows as much as one
        self.unit = f"{name}.service" if self.control == "unit" else None
        front = rng.choice(scenario.fronts)
        self.front = (Published if self.control == "container" and not front else FRONTS[front])(
            self
        )
        self.quirk = rng.choice([q for q in scenario.quirks if q in (None, *self.kind.quirks)])
        self.counters = self.kind.counters and self.quirk not in {"broken metrics", "slow metrics"}
        self.slots = 1 if self.kind.on_demand else rng.choice(scenario.slots)
        behind_proxy = world.rng(f"proxy of {name}")
        self.starts_anew = behind_proxy.random() < scenario.anew_share
        self.spare = behind_proxy.choice(scenario.spares)
        if self.spare:
            settings = {**settings, "fallback": f"http://127.0.0.1:{port + SPARE_PORT_OFFSET}"}
        self.card, escalate_unit = world.driver.plug_in(self)
        self.targets = self._configure({**settings, "escalate_unit": escalate_unit})
        self.settings = self.targets[0]
        self.referee, self.proxy_referee = Referee(self), ProxyReferee(self)
        self.probe_referee, self.gpu_referee = ProbeReferee(self), GpuReferee(self)
        self.report_referee = ReportReferee(self)

        self.server = None  # while no process runs
        self.fault = None
        self.stopped = False  # on purpose
        self.frozen = False  # stopped, with its process kept
        self.stop_failed = False  # stopped, and left `failed` by that
        self.job = None  # a stop or a restart that is under way
        self.invocation = self.auto_restarts = 0
        self.started = self.ready = 0.0
        self.disturbed_at = 0.0  # when it last started, thawed, failed a probe or lost a fault
        self.greetings = Counter()  # by target
        self.blip_at = None  # the number of the greeting that fails
        self.cures_s = []  # how long each fault lasted before probed did something about it
        self._crashes, self._waited_s = None, 0.0
        for trait in filter(None, [kind, self.control, front, self.quirk]):
            self.note(trait)
        self.note(f"{len(self.targets)} on one server")

    def note(self, what, detail=""):
        self.world.note(what, f"{self.name} {detail}")

    @property
    def up(self):
        return self.server is not None and not self.server.loading and not self.frozen

    @property
    def listening(self):
        return self.server is not None and (self.kind.listens_early or not self.server.loading)

    @property
    def calm(self):
        """It is up, and nothing is amiss."""
        return self.up and not self.fault and not self.server.engine.stuck_at

    @property
    def exited(self):
        """With 0, and nobody asked for that."""
        return bool(self.fault and self.fault.kind == "exit" and not (self.stopped or self.job))

    @property
    def waited_s(self):
        """For a processor, by all its processes so far."""
        return self._waited_s + (self.server.engine.waited_s() if self.server else 0)

    @property
    def memory_share(self):
        """Of its limit."""
        if not (self.server and (memory := self.world.scenario.memory)):
            return 0
        share = (time.monotonic() - self.server.started) / MEMORY_FULL_S
        return share if memory == "leak" else min(share, CACHE_SHARE)

    def start(self):
        if self.fault and time.monotonic() >= self.fault.incurable_until:
            self._cure()
        self.stopped, self.stop_failed, self.auto_restarts = False, False, 0
        self._spawn()
        self.referee.started()
        if self.fault:
            self._take_effect()

    async def stop(self):
        self.stopped = True
        self.referee.stopped()
        await asyncio.wait([self._begin_job(then_start=False)])

    async def freeze(self, for_s):
        self.stopped = self.frozen = True
        self.referee.stopped()
        self.server.engine.stick()
        await asyncio.sleep(for_s)
        self.stopped = self.frozen = False
        self.disturbed_at = time.monotonic()
        self.server.engine.resume()

    async def restart_by_hand(self):
        """A `status_command` says running all through this."""
        await asyncio.wait([self._begin_job(then_start=True)])
        self.referee.start_unseen = not self.has_unit

    async def restart(self):
        """By probed. False if an operator's stop displaced it."""
        referee = self.referee
        if referee.is_drill():
            allowed, what = referee.drill_restart(), "for a drill"
        elif self.memory_share and not self.fault:
            allowed, what = referee.leak_restart(), "for its memory"
        elif self.card and self.card.on_cpu and not self.fault:
            allowed, what = self.gpu_referee.fallback_restart(), "for its GPU"
        else:
            allowed, what = self._attempt(), f"of {self.fault and self.fault.kind}"
        if not allowed:
            return False
        self.note(f"restart {what}")
        job = self._begin_job(then_start=True)
        self.world.restart_began()
        await asyncio.wait([job])
        return not job.cancelled()

    async def escalate(self):
        """Its `escalate_unit` stops it, resets its GPU and starts it."""
        if self.gpu_referee.escalation():
            self.note("escalation")
            job = self._begin_job(then_start=True, extra_s=RESET_S)
            self.world.driver.referee.escalating(job)
            self.card.reset()
            self.world.restart_began()
            await asyncio.wait([job])

    def unload_asked(self, model):
        self._attempt(model)
        self.note("unload by probed", model)

    def strike(self, fault):
        self.fault = fault
        passed = self.referee.passes(fault) >= PASSES_STORED * len(self.targets)
        fault.certain = not (passed or self.world.scenario.loops_before_passing)
        self.note(f"fault {fault.kind}", fault.model or "")
        self.referee.struck()
        self._take_effect()

    def model_left(self, model):
        if self.fault and self.fault.model == model:
            self._cure()

    def greet(self, model, target):
        """What becomes of a greeting that the engine has served."""
        self.greetings[target] += 1
        if self.greetings.total() == self.blip_at:
            self.note("fault blip")
            self.referee.blipped()
            self.disturbed_at = time.monotonic()
            return "reset"
        if self.fault and self.fault.kind == "flaky" and self.greetings[target] % 2:
            return "garbage"
        self.server.greeted = True
        self.referee.greeted(model)
        self.gpu_referee.greeted(target)
        return "ok"

    def _attempt(self, model=None):
        if self.fault:
            self.cures_s.append(time.monotonic() - self.fault.since)
        return self.referee.attempt(model)

    def _configure(self, settings):
        scenario, name = self.world.scenario, self.name
        control = {
            "unit": {"unit": BYSTANDER if scenario.mistake == "wrong unit" else self.unit},
            "container": {"container": name},
            "command": {"restart_command": ("restart", name), "status_command": ("status", name)},
        }[self.control]
        url = f"http://127.0.0.1:{self.port + 100 * (scenario.mistake == 'wrong port')}"
        names = [f"{name}-{n}" for n in range(self.rng.choice(scenario.target_counts))]
        first, *others = (
            Target(name=each, url=url, extra_body={"user": each}, **control, **settings)
            for each in names
        )
        grace = first.grace * self.rng.choice(scenario.second_graces)
        if scenario.proxied:
            first = replace(first, proxy=Address("127.0.0.1", self.port + PROXY_PORT_OFFSET))
        return [first, *(replace(other, grace=grace) for other in others)]

    def _cure(self):
        self.note("fault over", self.fault.kind)
        kind, self.fault, self.disturbed_at = self.fault.kind, None, time.monotonic()
        relapses = self._relapses.random() < self.world.scenario.relapse_share
        if relapses and kind in {"garbage", "errors", "hang"} and not self.kind.on_demand:
            self.world.spawn(self._relapse(kind))

    async def _relapse(self, kind):
        after_s = self._relapses.uniform(*RELAPSE_INTERVALS) * self.settings.interval
        await asyncio.sleep(0)  # the new process starts
        await asyncio.sleep(self.ready + after_s - time.monotonic())
        if self.calm:
            self.note("relapse")
            self.strike(Fault(kind, time.monotonic()))

    def _take_effect(self):
        if self.fault.kind in STUCK:
            self.server.engine.stick()
        elif self.fault.kind in {"dead", "exit"}:
            self._kill()
        elif self.fault.kind == "crash_loop":
            self._crashes = self.world.spawn(self._keep_crashing())

    async def _keep_crashing(self):
        while True:
            self._kill()
            await asyncio.sleep(RESTART_SEC)
            self.auto_restarts += 1
            self.invocation, self.started = self.invocation + 1, time.monotonic()
            await asyncio.sleep(CRASH_AFTER_S)  # before it opens its port

    def _spawn(self):
        share = self.rng.choice(self.world.scenario.loads)
        share = share if self.has_unit else min(share, UNSEEN_LOAD_MAX)
        self.server = self.kind(self, share * self.settings.grace)
        if self.card:
            self.card.server_started()
        self.invocation += 1
        self.started, self.ready = self.server.started, self.server.ready
        self.disturbed_at = self.ready
        self.proxy_referee.loads.append((self.started, self.ready))
        slow = self.ready - self.started > self.settings.grace
        self.note("slow load" if slow else "load", f"{self.ready - self.started:.0f}s")

    def _kill(self):
        server, self.server = self.server, None
        if server:
            server.engine.kill()
            self._waited_s += server.engine.waited_s()

    def _begin_job(self, *, then_start, extra_s=0):
        async def run():
            await asyncio.sleep(self.rng.uniform(1, STOP_MAX_S) + extra_s)
            self.job = None
            if then_start:
                self.start()

        for task in filter(None, [self.job, self._crashes]):
            task.cancel()
        self._kill()
        self.job = self.world.spawn(run())
        return self.job
