import json
from dataclasses import replace

from probed.model.gpus import GpuFaultKind, GpuReading, GpuUse
from tests.support.gpu_readings import (
    FELL_OFF,
    FIRST,
    MISMATCH,
    ONE_LOST,
    RIVAL,
    SECOND,
    SOUND,
    USE,
    evidence,
)
from tests.unit.web.fake_backend import AUTH, incident
from tests.unit.web.test_metrics import scrape


async def test_a_box_without_a_gpu_shows_none(call):
    _, status = await call("GET", "/status")
    assert status["gpus"] == status["gpu_faults"] == status["targets"]["chat"]["gpus"] == []
    assert "gpu" not in (await scrape(call))[0]


async def test_a_fault_stands_with_its_own_gpu_only(backend, call):
    backend.gpus = ONE_LOST
    backend.change("chat", gpus=(USE,))
    _, status = await call("GET", "/status")
    sound, lost = status["gpus"]
    assert sound == {
        "id": FIRST,
        "name": "NVIDIA RTX 4090",
        "memory_used_bytes": 21e9,
        "memory_total_bytes": 24e9,
        "temperature_c": 61,
        "faults": [],
    }
    [fault] = lost["faults"]
    assert status["gpu_faults"] == [fault]
    assert (fault["gpu"], fault["kind"], fault["cure"]) == (SECOND, "lost", "reboot")
    assert fault["advice"].startswith("Reboot the machine")
    assert status["targets"]["chat"]["gpus"] == [{"gpu": FIRST, "memory_bytes": 9e9}]


async def test_a_driver_that_lists_no_gpu_still_shows_its_fault(backend, call):
    backend.gpus = MISMATCH
    _, status = await call("GET", "/status")
    assert [(each["gpu"], each["kind"]) for each in status["gpu_faults"]] == [(None, "mismatch")]
    assert (await scrape(call))[1]["gpu_fault", "", "mismatch"] == 1


async def test_an_open_route_tells_of_a_fault_and_names_no_process(backend, serve):
    backend.gpus = ONE_LOST
    backend.change("chat", gpus=(USE,), gpu_rivals=(RIVAL,))
    backend.records = [incident(evidence=evidence(ONE_LOST))]
    call = await serve("0.0.0.0")
    _, status = await call("GET", "/status")
    assert status["text_hidden"]
    assert status["gpu_faults"][0]["detail"] == FELL_OFF.detail
    for path in ("/status", "/status/chat", "/metrics", "/incidents", "/incidents/a1"):
        assert RIVAL.name not in json.dumps(await call("GET", path))
    assert RIVAL.name in json.dumps(await call("GET", "/incidents/a1", headers=AUTH))


async def test_metrics_leave_out_what_a_card_does_not_give(backend, call):
    backend.gpus = ONE_LOST
    backend.change("chat", gpus=(USE, GpuUse(SECOND, None)))
    _, values = await scrape(call)
    assert {key: value for key, value in values.items() if "gpu" in key[0]} == {
        ("gpu_memory_used_bytes", FIRST): 21e9,
        ("gpu_memory_total_bytes", FIRST): 24e9,
        ("gpu_temperature_celsius", FIRST): 61,
        ("gpu_fault", SECOND, "lost"): 1,
        ("target_gpu_memory_bytes", FIRST, "chat"): 9e9,
    }


async def test_two_faults_of_a_kind_are_one_series_and_a_sound_gpu_has_none(backend, call):
    xids = [replace(FELL_OFF, kind=GpuFaultKind.KERNEL, detail=f"Xid {n}") for n in (13, 31)]
    backend.gpus = GpuReading(faults=tuple(xids))
    assert (await scrape(call))[0].count("probed_gpu_fault{") == 1
    backend.gpus = SOUND
    assert "probed_gpu_fault" not in (await scrape(call))[0]
