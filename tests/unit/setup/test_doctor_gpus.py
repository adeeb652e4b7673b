"""What `doctor` says of the GPUs, and `require_gpu` in a single probe."""

from dataclasses import replace

import pytest

from probed.config import Address, Settings, Target
from probed.model.gpus import GpuReading
from probed.model.probes import Warn
from probed.probe.once import check_once
from probed.probe.placement import DriverView
from probed.setup.doctor import Doctor
from probed.setup.doctor.checks import Grade
from probed.setup.doctor.gpus import diagnose
from probed.transport import Transport
from probed.web import gpu_views
from tests.support import nvml
from tests.support.fake_servers import FakeLlama
from tests.support.gpu_readings import CARD, FELL_OFF, ONE_LOST, SOUND
from tests.support.ports import free_port


async def examine(tmp_path):
    settings = Settings(targets={}, state_dir=tmp_path, listen=Address(port=free_port()))
    return {title: found async for title, found in Doctor(settings, None).examine(send=False)}


@pytest.fixture
def library(tmp_path, monkeypatch):
    library = nvml.StandInNvml(tmp_path / "nvml")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.folder))
    return library


async def test_a_sound_gpu_passes_in_one_line(library, tmp_path):
    [found] = (await examine(tmp_path))["GPU"]
    assert found.grade is Grade.OK
    assert found.detail == f"{nvml.FIRST} {nvml.NAME}, 5.0 GB of 24.0 GB used, 55 C"


@pytest.mark.parametrize(
    ("card", "init", "fix"),
    [
        (nvml.Card(error=nvml.LOST), 0, "eboot"),
        (nvml.Card(advice=1), 0, "--gpu-reset"),
        (nvml.Card(uncorrected=2), 0, "bad memory"),
        (nvml.Card(), nvml.MISMATCH, "reload its driver"),
    ],
)
async def test_a_fault_fails_with_what_to_do(library, tmp_path, card, init, fix):
    library.set(card, init=init)
    [found] = (await examine(tmp_path))["GPU"]
    assert found.grade is Grade.FAIL
    assert fix in found.fix


async def test_a_blocked_driver_fails_at_the_readers_deadline(library, tmp_path, monkeypatch):
    monkeypatch.setattr("probed.host.gpus.DEADLINE_S", 3.0)
    library.set(init=nvml.BLOCKED)
    [found] = (await examine(tmp_path))["GPU"]
    assert found.grade is Grade.FAIL
    assert "stays stuck" in found.fix


def grades(own, daemons):
    return [(each.name, each.grade) for each in diagnose(own, gpu_views.gpus(daemons), str)]


def test_nothing_is_said_without_a_gpu():
    assert grades(GpuReading(), GpuReading()) == []


def test_a_fault_that_only_the_daemon_remembers_fails_and_one_that_both_see_is_told_once():
    assert grades(SOUND, ONE_LOST) == [("gpu", Grade.FAIL), ("gpu", Grade.OK)]
    assert grades(ONE_LOST, ONE_LOST) == grades(SOUND, ONE_LOST)
    assert next(diagnose(SOUND, gpu_views.gpus(ONE_LOST), str)).detail == FELL_OFF.detail


def test_a_daemon_that_is_shut_out_fails_and_one_that_has_yet_to_read_does_not():
    shut_out = GpuReading(problem="probed cannot open /dev/nvidiactl")
    assert grades(SOUND, shut_out) == [("gpu", Grade.OK), ("service", Grade.FAIL)]
    assert grades(SOUND, GpuReading()) == [("gpu", Grade.OK)]
    assert grades(shut_out, shut_out) == [("gpu", Grade.WARN)]


@pytest.mark.parametrize(
    ("reading", "owners", "says"),
    [
        (SOUND, {"chat.service"}, ""),
        (SOUND, {"other.service"}, "cpu"),
        (GpuReading(), {"chat.service"}, "cpu"),
        (SOUND, set(), "unknown"),
        (GpuReading(gpus=(replace(CARD, processes=None),)), {"chat.service"}, "unknown"),
    ],
)
@pytest.mark.parametrize("required", [True, False])
async def test_require_gpu_in_a_single_probe(reading, owners, says, required):
    async def driver(*_):
        return DriverView(reading, owners)

    async with FakeLlama() as server, Transport() as transport:
        target = Target(name="chat", url=server.url, require_gpu=required)
        [result] = (await check_once(target, transport, read_driver=driver))[1].values()
    assert (Warn.CPU_FALLBACK in result.warnings) == (required and says == "cpu")
    assert ("cannot be checked" in result.advice) == (required and says == "unknown")


@pytest.mark.parametrize(("warning", "found"), [("cpu_fallback", [Grade.WARN]), ("drift", [])])
def test_a_fall_to_the_cpu_that_only_the_daemon_knows_of_is_told(warning, found):
    status = {"targets": {"chat": {"warnings": [warning]}}}
    assert [each.grade for each in diagnose(GpuReading(), status, str)] == found


def test_a_gpu_that_was_lost_before_doctor_could_name_it_is_one_fault():
    by_index = GpuReading(faults=(replace(FELL_OFF, gpu="1", detail="GPU 1 has fallen off"),))
    told = {"kind": FELL_OFF.kind, "gpu": FELL_OFF.gpu, "detail": FELL_OFF.detail, "advice": ""}
    found = diagnose(by_index, {"gpu_faults": [told]}, str)
    assert [each.detail for each in found] == [FELL_OFF.detail]
