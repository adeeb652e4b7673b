"""A box with servers, users and operators, and the real daemon watching it on a virtual clock."""

import asyncio
import logging
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from random import Random
from unittest.mock import patch

from probed.config import Address, Receiver, Settings
from tests.simulation import mishaps
from tests.simulation.daemon import Probed
from tests.simulation.gpus import Driver
from tests.simulation.host import SimulatedSystem
from tests.simulation.network import WEBHOOK_PORT
from tests.simulation.proxy import SimulatedProxy
from tests.simulation.referee import Violation
from tests.simulation.report_referee import audit_report
from tests.simulation.scenario import DAY, HOUR, MINUTE, choose_settings
from tests.simulation.service import STOP_MAX_S, Service
from tests.simulation.users import Users
from tests.support.virtual_time import virtual_time

AUDIT_EVERY_S = MINUTE
FIRST_PORT = 8001
STORY_LINES = 60
TIMER_MIN_S = 1e-5
MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None  # spares the store's fsyncs


def simulate(scenario, seed, hours):
    """The world after that long. Raises Violation."""
    with ExitStack() as stack:
        clock = stack.enter_context(virtual_time())
        state_dir = stack.enter_context(tempfile.TemporaryDirectory(dir=MEMORY))
        world = World(scenario, seed, clock, Path(state_dir))
        log = logging.getLogger("probed")
        stack.enter_context(patch.multiple(log, handlers=[_Log(world)], propagate=False))
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.INFO)
        with asyncio.Runner(loop_factory=partial(_new_loop, clock)) as runner:
            runner.run(world.run(hours * HOUR))
        try:
            world.report = None if world.failure else audit_report(world)
        except Violation as violation:
            world.failure = violation
    if world.failure:
        world.failure.add_note("\n".join(world.story[-STORY_LINES:]))
        world.failure.add_note(f"To replay it: simulate({scenario}, seed={seed}, hours={hours})")
        raise world.failure
    return world


def _new_loop(clock):
    """Every timer takes some time, or one that keeps waiting a microsecond would stop the clock."""
    loop = clock.new_loop()
    call_later = loop.call_later
    loop.call_later = lambda delay_s, *args, **options: call_later(
        max(delay_s, TIMER_MIN_S), *args, **options
    )
    return loop


class World:
    def __init__(self, scenario, seed, clock, state_dir):
        self.scenario, self.clock, self._seed = scenario, clock, seed
        self.seen = Counter()
        self.history = []  # what happened in the world
        self.story = []  # the same, with probed's log in between
        self.failure = None
        self.report = None  # once it is over
        self.chats_s = []  # how long each short request took
        self.tasks = {}  # the world's own, in order; any other is the daemon's or the proxy's
        self._began = time.monotonic()
        self._over = asyncio.Event()
        self._rng = rng = self.rng("world")

        settings = choose_settings(scenario, rng)
        self.note("settings", settings or "default")
        self.driver = Driver(self)
        self.services = {
            f"s{n}": Service(self, f"s{n}", FIRST_PORT + n, settings)
            for n in range(rng.choice(scenario.server_counts))
        }
        self.system = SimulatedSystem(self)
        self.proxy = SimulatedProxy(self)
        self.probed = Probed(
            self,
            Settings(
                targets={t.name: t for s in self.services.values() for t in s.targets},
                state_dir=state_dir,
                retention=3650 * DAY,  # or a step of the clock would expire the report
                listen=Address(port=0),
                notify=(Receiver(type="webhook", url=f"http://127.0.0.1:{WEBHOOK_PORT}"),),
            ),
        )

    async def run(self, for_s):
        self.tasks[asyncio.current_task()] = None
        scenario = self.scenario
        for service in self.services.values():
            service.start()
            users, name = Users(self, service), service.name
            self._repeat(f"visits {name}", scenario.visit_every_s, lambda _, u=users: u.visit())
            self._repeat(f"chats {name}", scenario.chat_every_s, users.chat)
            self._repeat(f"poison {name}", scenario.poison_every_s, users.poison)
            faults = partial(mishaps.fault, self, service, users)
            self._repeat(f"faults {name}", scenario.fault_every_s, faults)
            self.spawn(self._at(f"set faults {name}", scenario.faults_at_s, faults))
            self.spawn(self._at(f"replies {name}", scenario.long_replies_at_s, users.ask_at_length))
            if scenario.steady_user:
                self.spawn(users.ask_steadily())
            self._repeat(f"stops {name}", scenario.stop_every_s, partial(mishaps.stop, service))
            restarts = partial(mishaps.restart, service)
            self._repeat(f"restarts {name}", scenario.restart_every_s, restarts)
            if service.front.on_demand:
                self._repeat(f"exits {name}", MINUTE, partial(mishaps.idle_exit, service))
            pauses = partial(mishaps.pause, self, service)
            self._repeat(f"pauses {name}", scenario.pause_every_s, pauses)
            drills = partial(mishaps.drill, self, service)
            self._repeat(f"drills {name}", scenario.drill_every_s, drills)
        if self.driver.cards:
            self._repeat("GPU faults", scenario.gpu_fault_every_s, self.driver.mishap)
            self.spawn(self._at("set GPU faults", scenario.gpu_faults_at_s, self.driver.mishap))
        self._repeat("reloads", scenario.reload_every_s, partial(mishaps.reload, self))
        self._repeat("crashes", scenario.crash_every_s, partial(mishaps.crash, self))
        self._repeat("steps", scenario.clock_step_every_s, partial(mishaps.clock_step, self))
        self.spawn(self.probed.keep_running())
        if scenario.proxied:
            self.spawn(self.proxy.keep_running())
        self.spawn(self._audit())

        asyncio.get_running_loop().call_later(for_s, self._over.set)
        await self._over.wait()
        others = list(self.tasks)[1:]
        for task in others:
            task.cancel()
        await asyncio.wait(others, timeout=HOUR)

    def rng(self, purpose):
        """One for each purpose, so that a change in probed moves as little else as it can."""
        return Random(f"{self._seed} {purpose}")

    def spawn(self, work):
        task = asyncio.create_task(work)
        self.tasks[task] = None
        task.add_done_callback(self._ended)
        return task

    def service_at(self, port):
        return self.services.get(f"s{port - FIRST_PORT}")

    def alert(self, alert):
        self.note(f"alert {alert['kind']}", alert["target"])
        if "gpu" in (alert["kind"], *alert["resolves"]):
            self.driver.referee.alerted(alert)
        else:
            self.services[alert["target"].partition("-")[0]].referee.alerted(alert)

    def restart_began(self):
        if self._rng.random() < self.scenario.crash_in_restart_share:
            after_s = self._rng.choice([0, self._rng.uniform(0, STOP_MAX_S)])
            asyncio.get_running_loop().call_later(after_s, self.probed.crash)

    def note(self, what, detail=""):
        self.seen[what] += 1
        if line := self.tell(f"{what}: {detail}"):
            self.history.append(line)

    def tell(self, text):
        if self._over.is_set():
            return None
        self.story.append(f"{time.monotonic() - self._began:10.2f} {text}")
        return self.story[-1]

    def fail(self, error):
        """Not raised here, where probed could catch it."""
        if not self._over.is_set():
            self.failure = error
            self._over.set()

    def _repeat(self, purpose, every_s, happen):
        async def repeat(rng):
            while True:
                await asyncio.sleep(rng.expovariate(1 / every_s))
                await happen(rng)

        if every_s:
            self.spawn(repeat(self.rng(purpose)))

    async def _at(self, purpose, moments_s, happen):
        rng = self.rng(purpose)
        for at_s in moments_s:
            await asyncio.sleep(self._began + at_s - time.monotonic())
            await happen(rng)

    async def _audit(self):
        while True:
            await asyncio.sleep(AUDIT_EVERY_S)
            for service in self.services.values():
                service.referee.audit()
                service.gpu_referee.audit()
            self.driver.referee.audit()

    def _ended(self, task):
        del self.tasks[task]
        if not task.cancelled() and task.exception():
            self.fail(task.exception())


class _Log(logging.Handler):
    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        if self._world.probed.connected or record.name.startswith("probed.proxy."):
            self._world.tell(f"    probed: {record.getMessage()[:200]}")
            if record.exc_info or record.funcName == "log_bug":
                violation = Violation("bug", record.getMessage())
                violation.__cause__ = record.exc_info and record.exc_info[1]
                self._world.fail(violation)
