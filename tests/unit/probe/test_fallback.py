"""How often a fall to the CPU calls for a restart, over several runs of a server."""

from probed.model.gpus import Gpu, GpuProcess, GpuReading
from probed.model.servers import Model
from probed.probe.fallback import SIGHTINGS, FallbackTracker, GpuHistory, SoundRound
from probed.probe.placement import DriverView

ON, OFF, UNKNOWN = (GpuProcess(pid=1, memory_bytes=8 << 30, unit="llm.service"),), (), None
A, B = Model(name="a", vram_share=1.0), Model(name="b", vram_share=1.0)
B_ON_CPU = Model(name="b", vram_share=0.0)


def after(history, run, models, *lists):
    """Where the last model is, after the driver has given each list of processes often enough."""
    tracker = FallbackTracker()
    for processes in lists:
        gpu = Gpu(id="0000:01:00.0", memory_total_bytes=24 << 30, processes=processes)
        driver = DriverView(GpuReading(gpus=(gpu,)), {"llm.service"})
        seen = SoundRound(
            run=run, models=models, driver=driver, settled=True, new_reading=True, all_its_own=True
        )
        for _ in range(SIGHTINGS):
            found = tracker.follow(history, seen)
    return found[models[-1].name]


def test_models_that_claim_a_lost_gpu_get_one_restart_until_it_is_back():
    history = GpuHistory()
    for runs in ("123", "456"):
        after(history, "sound", [A, B], ON)
        assert [after(history, run, [A, B], OFF).restart for run in runs] == [True, False, False]


def test_another_models_return_to_the_gpu_earns_no_second_restart():
    history, restarts = GpuHistory(), []
    after(history, "0", [B], ON)
    for run in "123":
        after(history, run, [A], ON)
        restarts.append(after(history, run, [B_ON_CPU], OFF).restart)
    assert restarts == [True, False, False]


def test_a_driver_that_stops_answering_neither_clears_the_warning_nor_restarts():
    history = GpuHistory()
    where = after(history, "1", [Model(name="m")], ON, OFF, UNKNOWN)
    assert (where.on_gpu, where.restart) == (False, False)
    assert "now runs on the CPU" in where.warning


def test_nor_does_it_earn_a_second_restart():
    history = GpuHistory()
    assert after(history, "1", [A], ON, OFF).restart
    assert not after(history, "2", [A], UNKNOWN, OFF).restart
