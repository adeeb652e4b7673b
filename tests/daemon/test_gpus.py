"""What the daemon does about GPUs, at its default timings. The reader has tests of its own."""

import asyncio
import time
from dataclasses import replace

import pytest

from probed.control.kinds import SystemdControl
from probed.control.systemd.manager import Manager
from probed.host.gpus import GpuReader
from probed.model.gpus import Gpu, GpuCure, GpuFault, GpuFaultKind, GpuProcess, GpuReading, GpuUse
from probed.model.probes import Warn
from probed.model.status import State
from probed.model.units import Hold, Method, Outcome, Phase, PortFacts
from probed.notify.wording import next_step
from probed.setup.doctor.gpus import since_escalation
from probed.web import views
from tests.support.daemon import probed
from tests.support.fake_servers import FakeLlama, FakeOllama, FakeVllm
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time

GB, GARBAGE = 10**9, "G" * 64
FIRST, SECOND = "0000:01:00.0", "0000:02:00.0"
SERVER = GpuProcess(pid=10, memory_bytes=8 * GB, name="server", unit="llm.service")
TRAINER = GpuProcess(pid=20, memory_bytes=15 * GB, name="python", unit="train.service")
LOST = GpuFault(kind=GpuFaultKind.LOST, detail="GPU 1 is lost", gpu=FIRST, cure=GpuCure.REBOOT)
MISMATCH = GpuFault(kind=GpuFaultKind.MISMATCH, detail="a mismatch", cure=GpuCure.RELOAD)
STUCK = GpuFault(kind=GpuFaultKind.NO_ANSWER, detail="the driver does not answer")


def xid(cure):
    words = {"kind": GpuFaultKind.KERNEL, "detail": "an Xid", "gpu": FIRST}
    return GpuFault(**words, cure=cure, logged_at=time.monotonic())


class Cards:
    """Two GPUs. `processes` are on the first."""

    def __init__(self):
        self.processes, self.faults, self.ids = (SERVER,), (), [FIRST, SECOND]
        self.on_second = ()
        self.read_s, self.open = 0.1, False

    def lose(self):
        self.processes, self.faults = None, (LOST,)

    def restore(self):
        self.processes, self.faults = (SERVER,), ()

    async def read(self):
        self.open = True
        await asyncio.sleep(self.read_s)
        self.open = False
        held = {FIRST: self.processes, SECOND: self.on_second}
        gpus = (Gpu(id=id, memory_total_bytes=24 * GB, processes=held[id]) for id in self.ids)
        return GpuReading(gpus=tuple(gpus), faults=self.faults)

    async def release(self):
        self.open = False


@pytest.fixture
def cards(monkeypatch, systemd):
    async def describe(_manager, name):
        return {"Id": name}

    cards = Cards()
    monkeypatch.setattr(Manager, "describe", describe)
    monkeypatch.setattr(GpuReader, "read", cards.read)
    monkeypatch.setattr(GpuReader, "release", cards.release)
    return cards


@pytest.fixture
def watch(tmp_path, unit, hook, cards):
    top = {"defaults": {}, "notify": [{"type": "webhook", "url": hook.url}]}
    return lambda server, **settings: probed(
        tmp_path, top, chat={"url": server.url, "unit": unit.name, **settings}
    )


def alerts(hook):
    return [request.json["kind"] for request in hook.requests]


async def settle(daemon):
    await daemon.reaches("healthy")
    await asyncio.sleep(100)


async def attempts(daemon):
    return [(each.method, each.outcome) for each in reversed(await daemon.incidents())]


async def used_for(server, seconds, *names):
    """Ollama is probed only while it is in use."""
    for _ in range(seconds // 20):
        for name in names or [None]:
            server.use(name)
        await asyncio.sleep(20)


# Telling of it.


async def test_a_sound_gpu_is_shown_and_raises_nothing(watch, server, hook):
    async with watch(server, require_gpu=True) as daemon:
        await settle(daemon)
        status = daemon.status()
        assert (status.gpus, status.warnings) == ((GpuUse(FIRST, 8 * GB),), {})
        assert (status.last_probe.advice, alerts(hook)) == ("", [])


@pytest.mark.parametrize("fault", [LOST, MISMATCH, STUCK])
async def test_a_fault_alerts_once_and_restarts_no_sound_server(
    watch, server, unit, cards, hook, fault
):
    async with watch(server) as daemon:
        await settle(daemon)
        cards.processes, cards.faults = None, (fault,)
        await asyncio.sleep(600)
        status = daemon.status()
        assert (status.state, status.warnings) == (State.HEALTHY, {Warn.GPU: fault.detail})
        assert "reboot" in next_step(status).lower()
        assert alerts(hook) == ["gpu"]
        cards.restore()
        await asyncio.sleep(400)
        assert (alerts(hook), unit.restarts) == (["gpu", "cleared"], 0)


async def test_only_a_new_fault_is_told_again(watch, server, cards, hook):
    async with watch(server) as daemon:
        await settle(daemon)
        for faults in [(STUCK,), (), (STUCK,), (), (LOST,)]:
            cards.faults = faults
            await asyncio.sleep(70)
    async with watch(server):
        await asyncio.sleep(70)
    assert alerts(hook) == ["gpu", "gpu"]


async def test_a_fault_that_returns_is_told_though_another_has_stood(watch, server, cards, hook):
    async with watch(server) as daemon:
        await settle(daemon)
        for faults in [(STUCK, LOST), (STUCK,), (STUCK, LOST)]:
            cards.faults = faults
            await asyncio.sleep(400)
    assert alerts(hook) == ["gpu", "gpu"]


async def test_a_fault_that_shows_late_after_a_reboot_gives_no_all_clear(
    watch, server, cards, hook
):
    for faults in [(), (LOST,)], [(), (LOST,)], [(), (), ()]:
        assert "cleared" not in alerts(hook)
        async with watch(server):
            for cards.faults in faults:
                await asyncio.sleep(130)
    assert alerts(hook) == ["gpu", "cleared"]


@pytest.mark.parametrize("removed", [False, True], ids=["it comes back", "rebaseline"])
async def test_a_gpu_that_is_no_longer_listed_stays_a_fault(
    watch, server, cards, hook, monkeypatch, removed
):
    async def read(reader):
        gpus, lost = reader._with_missing(list((await cards.read()).gpus), all_nvidia=True)
        return GpuReading(gpus=tuple(gpus), faults=tuple(lost))

    monkeypatch.setattr(GpuReader, "read", read)
    monkeypatch.setattr("probed.host.gpus.cards.driver_of", lambda _: "")
    async with watch(server, interval=300) as daemon:
        await settle(daemon)
        cards.ids = [FIRST]
        await asyncio.sleep(4200)
    async with watch(server, interval=300) as daemon:
        await asyncio.sleep(400)
        assert alerts(hook) == ["gpu"]
        if removed:
            await daemon.core.rebaseline("chat")
        else:
            cards.ids = [FIRST, SECOND]
        await asyncio.sleep(400)
    async with watch(server, interval=300):
        await asyncio.sleep(60)
    assert alerts(hook) == ["gpu", "cleared"]


@pytest.mark.parametrize("phase", [Phase.RUNNING, Phase.CRASHED])
async def test_a_dead_server_has_rivals_even_if_its_processes_are_unknown(
    watch, server, unit, cards, monkeypatch, phase
):
    async def unknown(_control):
        return frozenset()

    monkeypatch.setattr(SystemdControl, "gpu_owners", unknown)
    cards.processes, unit.phase = (TRAINER,), phase
    async with watch(server) as daemon:
        await asyncio.sleep(60)
        assert daemon.status().gpu_rivals == (TRAINER,) * (phase is Phase.CRASHED)


async def test_a_stuck_driver_delays_no_restart(watch, server, unit, cards):
    async with watch(server) as daemon:
        await settle(daemon)
        cards.read_s, server.text = 9999, GARBAGE
        await asyncio.sleep(45)
        assert (unit.restarts, daemon.status().state) == (1, State.HEALTHY)


# Choosing the cure.


async def test_it_gives_up_at_once_where_only_a_reboot_helps(watch, server, unit, cards, hook):
    async with watch(server) as daemon:
        await settle(daemon)
        cards.lose()
        server.text = GARBAGE
        await asyncio.sleep(100)
    async with watch(server) as daemon:  # which GPU it used outlives probed
        await asyncio.sleep(600)
        status = daemon.status()
        assert (status.state, status.hold, unit.restarts) == (State.GAVE_UP, Hold.GPU, 0)
        assert status.hold_reason == "GPU 1 is lost, and only a reboot will help"
        assert sorted(alerts(hook)) == ["gave_up", "gpu"]
        cards.restore()
        await asyncio.sleep(100)
        assert (daemon.status().state, unit.restarts) == (State.HEALTHY, 1)


@pytest.mark.parametrize("cures", [True, False])
async def test_it_lets_go_and_escalates_first(watch, server, unit, systemd, cards, cures):
    held = []

    def reset():
        held.append(cards.open)
        cards.read_s = 0.1
        if cures:
            cards.restore()
            server.heal()

    systemd.add("gpu-reset.service", reset).restart_s = 60
    async with watch(server, escalate_unit="gpu-reset", grace=30) as daemon:
        await settle(daemon)
        cards.lose()
        await asyncio.sleep(31)
        cards.read_s = 200  # so that it has the device open when the escalation falls due
        server.text = GARBAGE
        await asyncio.sleep(900)
        outcome = Outcome.CURED if cures else Outcome.NOT_CURED
        assert await attempts(daemon) == [(Method.ESCALATE, outcome)]
        assert held == [False]
        assert daemon.status().state == (State.HEALTHY if cures else State.GAVE_UP)
        assert daemon.status().reason.startswith("the escalation did not help") is not cures
        incident = (await daemon.incidents())[-1]
        assert incident.evidence["gpus"]["reading"]["faults"][0]["detail"] == LOST.detail
        assert "Reboot" in incident.evidence["advice"]


@pytest.mark.parametrize(
    "case", ["another GPU", "no GPU used", "a restart cures it", "it has answered since"]
)
async def test_other_faults_hold_no_restart(watch, server, unit, cards, case):
    if case == "no GPU used":
        cards.processes = ()
    async with watch(server) as daemon:
        await settle(daemon)
        cards.faults = {
            "another GPU": (GpuFault(kind=LOST.kind, detail="x", gpu=SECOND, cure=LOST.cure),),
            "no GPU used": (MISMATCH,),
            "a restart cures it": (xid(None),),
            "it has answered since": (xid(GpuCure.RESET),),
        }[case]
        await asyncio.sleep(60 if case == "it has answered since" else 0)
        server.text = GARBAGE
        await asyncio.sleep(100)
        assert (daemon.status().state, unit.restarts) == (State.HEALTHY, 1)


async def test_resume_says_that_a_logged_fault_is_over(watch, server, unit, cards):
    async with watch(server) as daemon:
        await settle(daemon)
        await asyncio.sleep(5)
        cards.faults, server.text = (xid(GpuCure.RESET),), GARBAGE
        await asyncio.sleep(200)
        assert (daemon.status().hold, unit.restarts) == (Hold.GPU, 0)
        await daemon.core.resume("chat")
        await asyncio.sleep(60)
        assert (daemon.status().state, unit.restarts) == (State.HEALTHY, 1)


async def test_a_run_that_does_without_the_lost_gpu_is_healed(watch, server, unit, cards):
    async with watch(server) as daemon:
        await settle(daemon)
        cards.lose()
        unit.started = time.monotonic()
        await asyncio.sleep(200)
        warnings = daemon.status().warnings
        assert warnings[Warn.GPU] == LOST.detail
        assert warnings[Warn.CPU_FALLBACK].endswith("its GPU has a fault")
        assert unit.restarts == 0
        server.text = GARBAGE
        await asyncio.sleep(100)
        assert (daemon.status().state, unit.restarts) == (State.HEALTHY, 1)


async def test_one_lost_gpu_of_two_is_the_servers_too(watch, server, unit, cards):
    cards.on_second = (SERVER,)
    async with watch(server) as daemon:
        await settle(daemon)
        cards.lose()
        await asyncio.sleep(100)
        server.text = GARBAGE
        await asyncio.sleep(100)
        assert (daemon.status().hold, unit.restarts) == (Hold.GPU, 0)


async def test_an_escalation_ends_a_logged_fault(watch, server, systemd, cards):
    systemd.add("gpu-reset.service", server.heal)
    async with watch(server, escalate_unit="gpu-reset") as daemon:
        await settle(daemon)
        await asyncio.sleep(5)
        cards.faults, server.text = (xid(GpuCure.RESET),), GARBAGE
        await asyncio.sleep(100)
        assert await attempts(daemon) == [(Method.ESCALATE, Outcome.CURED)]
        assert daemon.status().warnings == {}
    async with watch(server) as daemon:
        await asyncio.sleep(60)
        status = views.overview(await daemon.core.snapshot(), trusted=True)
        assert status["gpu_faults"] == []
        doctors = GpuReading(faults=(*cards.faults, later := xid(None)))
        assert since_escalation(doctors, status, time.monotonic()).faults == (later,)


# Falling back to the CPU.


@pytest.mark.parametrize(("left", "restarts"), [(0.3, 1), (3, 0)])
async def test_a_server_that_only_opens_the_gpu_is_on_the_cpu(
    watch, server, unit, cards, left, restarts
):
    async with watch(server) as daemon:
        await settle(daemon)
        cards.processes = (replace(SERVER, memory_bytes=int(left * GB)),)
        await asyncio.sleep(300)
        assert unit.restarts == restarts


async def test_several_models_fall_together(watch, unit, cards):
    unit.on_restart = cards.restore
    async with FakeOllama("a", "b") as server, watch(server) as daemon:
        await used_for(server, 200, "a", "b")
        cards.processes = ()
        await used_for(server, 400, "a", "b")
        assert (unit.restarts, daemon.status().warnings) == (1, {})


async def test_models_that_load_on_demand_share_the_one_restart(watch, unit, cards):
    async with FakeOllama("a", "b") as server, watch(server) as daemon:
        await used_for(server, 200, "a", "b")
        cards.processes = ()
        for name, other in ("ab", "ba"):
            server.models[name].vram_share = 0
            server.unload(server.models[other])
            await used_for(server, 700, name)
            assert daemon.status().warnings[Warn.CPU_FALLBACK].endswith("did not help")
        assert unit.restarts == 1


async def test_ollamas_word_waits_for_a_reading_of_who_holds_the_gpu(watch, unit, cards):
    async with FakeOllama() as server, watch(server):
        await used_for(server, 200)
        server.unload(server.model)
        await asyncio.sleep(60)
        cards.processes, cards.read_s, server.model.vram_share = (TRAINER,), 14, 0
        await used_for(server, 300)
        assert unit.restarts == 0


@pytest.mark.parametrize("kind", [FakeLlama, FakeVllm, FakeOllama])
async def test_a_server_that_left_its_gpu_is_restarted(watch, unit, cards, kind):
    """This Ollama goes on claiming the GPU."""
    unit.on_restart = cards.restore
    async with kind() as server, watch(server) as daemon:
        await used_for(server, 100)
        for restarts in (1, 2):
            cards.processes = ()
            await used_for(server, 700)
            assert (unit.restarts, daemon.status().warnings) == (restarts, {})
        assert await attempts(daemon) == [(Method.RESTART, Outcome.CURED)] * 2


async def test_if_that_does_not_help_it_keeps_serving(watch, server, unit, cards, hook):
    async with watch(server) as daemon:
        await settle(daemon)
        cards.processes = ()
        await asyncio.sleep(600)
    async with watch(server) as daemon:
        await asyncio.sleep(900)
        status = daemon.status()
        assert (status.state, unit.restarts) == (State.HEALTHY, 1)
        assert status.warnings[Warn.CPU_FALLBACK].endswith("a restart did not help")
        assert await attempts(daemon) == [(Method.RESTART, Outcome.NOT_CURED)]
        assert alerts(hook) == ["cpu_fallback", "restarted", "recovered"]
        assert "CPU" in hook.requests[-1].json["details"]["warning"]
        await daemon.core.rebaseline("chat")
        await asyncio.sleep(200)
        assert (daemon.status().warnings, unit.restarts) == ({}, 1)


async def test_that_restart_waits_for_a_gap(watch, server, unit, cards):
    async with watch(server) as daemon:
        await settle(daemon)
        turn, cards.processes = daemon.core.begin_turn("chat", 3000), ()
        await asyncio.sleep(900)
        assert unit.restarts == 0
        daemon.core.end_turn("chat", turn)
        await until(lambda: unit.restarts, timeout=60)


async def test_ollamas_own_word_is_enough(watch, unit, cards):
    cards.ids = []
    async with FakeOllama() as server, watch(server) as daemon:
        await used_for(server, 100)
        server.model.vram_share = 0
        await used_for(server, 900)
        assert (unit.restarts, daemon.status().state) == (1, State.HEALTHY)


@pytest.mark.parametrize("restart_on", [[], ["cpu_fallback"]])
@pytest.mark.parametrize("share", [0, 0.4])
async def test_a_larger_context_that_spills_restarts_nothing(watch, unit, share, restart_on):
    async with FakeOllama() as server, watch(server, restart_on=restart_on) as daemon:
        await used_for(server, 600)
        server.model.vram_share, server.model.context_length = share, 131072
        await used_for(server, 600)
        assert (unit.restarts, Warn.CPU_FALLBACK in daemon.status().warnings) == (0, True)


async def test_nor_does_a_model_that_another_has_pushed_out(watch, unit):
    async with FakeOllama("a", "b") as server, watch(server) as daemon:
        await used_for(server, 100, "a", "b")
        server.models["b"].vram_share = 0
        await used_for(server, 600, "a", "b")
        assert "other models hold the GPU" in daemon.status().warnings[Warn.CPU_FALLBACK]
        assert unit.restarts == 0


async def test_nor_does_a_gpu_that_is_gone(watch, server, unit, cards):
    async with watch(server) as daemon:
        await settle(daemon)
        cards.ids = []
        await asyncio.sleep(600)
        assert daemon.status().warnings[Warn.CPU_FALLBACK].endswith("its GPU is gone")
        assert unit.restarts == 0


async def test_the_restart_waits_until_another_program_has_left_the_gpu(watch, server, unit, cards):
    async with watch(server) as daemon:
        await settle(daemon)
        cards.processes = (TRAINER,)
        await asyncio.sleep(600)
        warning = daemon.status().warnings[Warn.CPU_FALLBACK]
        assert "python (pid 20, train.service) holds 15.0 GB" in warning
        assert unit.restarts == 0
        cards.processes = ()
        await until(lambda: unit.restarts, timeout=100)


async def test_a_neighbour_that_was_always_there_is_no_obstacle(watch, server, unit, cards):
    cards.processes = (SERVER, TRAINER)
    async with watch(server) as daemon:
        await settle(daemon)
        cards.processes = (TRAINER,)
        await until(lambda: unit.restarts, timeout=300)


@pytest.mark.parametrize("processes", [(), None])
async def test_a_brief_absence_or_an_unreadable_list_is_no_fallback(
    watch, server, unit, cards, hook, processes
):
    async with watch(server) as daemon:
        await settle(daemon)
        for _ in range(5):
            cards.processes = processes
            await asyncio.sleep(200 if processes is None else 20)
            cards.restore()
            await asyncio.sleep(70)
        assert (unit.restarts, alerts(hook)) == (0, [])


async def test_a_model_on_the_cpu_takes_no_credit_for_anothers_gpu(watch, unit, cards, hook):
    async with FakeOllama("big", "small") as server, watch(server):
        server.models["small"].vram_share = 0
        await used_for(server, 200, "big", "small")
        server.unload(server.models["big"])
        cards.processes = ()
        await used_for(server, 600, "small")
        assert (unit.restarts, alerts(hook)) == (0, [])


@pytest.mark.parametrize("required", [False, True])
@pytest.mark.parametrize("ids", [[FIRST], []])
async def test_one_that_never_had_the_gpu_warns_only_under_require_gpu(
    watch, server, unit, cards, required, ids
):
    cards.processes, cards.ids = (), ids
    async with watch(server, require_gpu=required) as daemon:
        await asyncio.sleep(400)
        assert (Warn.CPU_FALLBACK in daemon.status().warnings, unit.restarts) == (required, 0)


@pytest.mark.parametrize("unit_name", ["llm.service", "llm.service of uid 1000"])
async def test_without_a_unit_the_ports_holder_stands_for_it(
    watch, server, systemd, cards, hook, unit_name
):
    systemd.port = PortFacts(holder="llm.service")
    cards.processes = (replace(SERVER, unit=unit_name),)
    async with watch(server, unit=None, require_gpu=True) as daemon:
        await settle(daemon)
        assert (daemon.status().gpus, alerts(hook)) == ((GpuUse(FIRST, 8 * GB),), [])


async def test_require_gpu_says_where_it_cannot_be_checked(watch, server, cards):
    cards.processes = None
    async with watch(server, require_gpu=True) as daemon:
        await settle(daemon)
        status = daemon.status()
        assert (status.warnings, "`min_tokens_per_s`" in status.last_probe.advice) == ({}, True)


@pytest.mark.parametrize("shared", [False, True])
async def test_a_server_that_another_program_slows_is_not_at_fault(
    watch, server, unit, cards, shared
):
    server.text = "Hello there, my dear friend, and how are you on this fine day?"
    async with watch(server, restart_on=["slow"]) as daemon:
        await settle(daemon)
        cards.processes = (SERVER, TRAINER) if shared else (SERVER,)
        server.tokens_per_s = 2
        await asyncio.sleep(300)
        assert bool(unit.restarts) is not shared
        assert ("train.service" in daemon.status().warnings.get(Warn.SLOW, "")) is shared
