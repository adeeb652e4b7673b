"""The reader of GPUs: NVIDIA's real bindings on a stand-in library, and a made-up sysfs."""

import asyncio
import os
import shutil
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from probed.host import cgroups, command, gpus
from probed.host.command import Completed
from probed.host.gpus import GpuReader, cards, holders, kernel
from probed.host.gpus.child import QueryProcess
from probed.model.gpus import Gpu, GpuCure, GpuReading
from tests.support import nvml as codes
from tests.support.nvml import FIRST, GB, NAME, SECOND, Card, StandInNvml

ME, AMD, CONTAINER = os.getpid(), "0000:0c:00.0", "ab" * 32
NOBODY = 2**22 + 1  # above the highest pid
sees_all_processes = holders.sees_all_processes


class Sysfs:
    def __init__(self, root):
        self.root = root

    def write(self, folder, files):
        for name, text in files.items():
            (path := self.root / folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    def card(self, address, driver=None, files=()):
        """Plug a card in, or bind it to another driver."""
        folder = self.root / "bus/pci/devices" / address
        vendor = "0x1002" if driver == "amdgpu" else "0x10de"
        self.write(folder, {"vendor": vendor, "class": "0x030200", **dict(files)})
        for link in (folder / "driver", *self.root.glob(f"bus/pci/drivers/*/{address}")):
            link.unlink(missing_ok=True)
        if driver:
            (bound := self.root / "bus/pci/drivers" / driver).mkdir(parents=True, exist_ok=True)
            (bound / address).symlink_to(folder)
            (folder / "driver").symlink_to(bound)
        return folder


@pytest.fixture(autouse=True)
def sysfs(tmp_path, monkeypatch):
    """Also hides this machine's own GPUs."""
    monkeypatch.setattr(cards, "SYSFS", tmp_path / "sys")
    monkeypatch.setattr(cards, "LIBRARY_CACHE", tmp_path / "ld.so.cache")
    monkeypatch.setattr(cards, "LIBRARY_FOLDERS", ())
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    monkeypatch.setattr(holders, "sees_all_processes", lambda: True)
    monkeypatch.setattr(gpus, "BOOT_S", 0)
    return Sysfs(tmp_path / "sys")


@pytest.fixture(autouse=True)
def logged(monkeypatch):
    """The kernel's journal."""
    lines = []

    async def run(argv, timeout_s):
        return Completed(0, "\n".join(lines))

    monkeypatch.setattr(command, "run", run)
    return lines


@pytest.fixture
def children(monkeypatch):
    started, popen = [], subprocess.Popen

    def start(argv, **options):
        process = popen(argv, **options)
        if argv[0] == sys.executable:
            started.append(process)
        return process

    monkeypatch.setattr(subprocess, "Popen", start)
    return started


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "nvml"))
    return StandInNvml(tmp_path / "nvml")


@pytest.fixture
async def reader():
    yield (reader := GpuReader())
    await reader.release()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(gpus, "DEADLINE_S", 1.5)
    monkeypatch.setattr(gpus, "REAP_S", 0.1)


def faults(reading):
    return [(each.kind, each.gpu, each.cure) for each in reading.faults]


async def until_started(children):
    while not children:
        await asyncio.sleep(0.01)


async def test_without_a_gpu_nothing_is_started(reader, children, monkeypatch):
    monkeypatch.setattr(command, "run", None)
    assert await reader.read() == GpuReading()
    assert not children


async def test_sound_gpus_are_read_by_a_child_that_is_gone_afterwards(reader, nvml, children):
    nvml.set(Card(processes={ME: 4 * GB}, graphics={ME: 4 * GB, os.getppid(): -1}), Card(bus=0xAB))
    reading = await reader.read()
    first, second = reading.gpus
    assert (reading.faults, reading.problem) == ((), "")
    assert second == Gpu(
        id="0000:ab:00.0",
        name=NAME,
        memory_used_bytes=5 * GB,
        memory_total_bytes=24 * GB,
        temperature_c=55,
        busy_share=0.3,
        processes=(),
    )
    assert {p.pid: p.memory_bytes for p in first.processes} == {ME: 4 * GB, os.getppid(): None}
    assert first.processes[0].name == Path("/proc/self/comm").read_text().strip()
    assert [child.returncode is not None for child in children] == [True]
    assert "pynvml" not in sys.modules


@pytest.mark.parametrize(
    ("card", "kind", "cure"),
    [
        (Card(error=codes.LOST), "lost", "reboot"),
        (Card(figures_error=codes.LOST), "lost", "reboot"),
        (Card(error=codes.UNKNOWN), "lost", None),
        (Card(figures_error=codes.RESET_REQUIRED), "needs_reset", "reset"),
        (Card(advice_error=codes.RESET_REQUIRED), "needs_reset", "reset"),
        (Card(advice=1), "needs_reset", "reset"),
        (Card(advice=2), "needs_reset", "reboot"),
        (Card(advice=3), "needs_reset", None),
        (Card(uncorrected=2), "memory_errors", None),
        (Card(error=codes.BLOCKED), "no_answer", None),
        (Card(figures_error=codes.BLOCKED), "no_answer", None),
    ],
)
async def test_a_gpu_with_a_fault_keeps_its_id_and_hides_no_other(
    reader, nvml, impatient, card, kind, cure
):
    nvml.set(Card(), Card())
    await reader.read()
    nvml.set(card, Card())
    reading = await reader.read()
    assert faults(reading) == [(kind, FIRST, cure)] and FIRST in reading.faults[0].detail
    assert [(gpu.id, gpu.name) for gpu in reading.gpus] == [(FIRST, NAME), (SECOND, NAME)]
    assert reading.gpus[1].processes == ()
    nvml.set(Card(), Card())
    assert not (await reader.read()).faults


async def test_a_gpu_that_was_lost_before_the_start_is_named_by_the_bus_or_its_count(nvml, sysfs):
    nvml.set(Card(), Card(error=codes.LOST))
    assert faults(await (reader := GpuReader()).read()) == [("lost", "1", "reboot")]
    sysfs.card(FIRST, "nvidia"), sysfs.card(SECOND, "nvidia")
    assert faults(await reader.read()) == [("lost", SECOND, "reboot")]


@pytest.mark.parametrize(
    ("init", "expected"),
    [
        (codes.MISMATCH, [("mismatch", "", "reload")]),
        (codes.LOST, [("lost", "", "reboot")]),
        (codes.BLOCKED, [("no_answer", "", None)]),
        (codes.NO_PERMISSION, []),
        (codes.UNKNOWN, []),
        (codes.CRASH, []),
    ],
)
async def test_a_driver_that_fails_keeps_the_names(reader, nvml, impatient, init, expected):
    await reader.read()
    nvml.set(init=init)
    reading = await reader.read()
    assert (faults(reading), bool(reading.problem)) == (expected, not expected)
    assert reading.gpus == (Gpu(id=FIRST, name=NAME),)


async def test_what_a_card_does_not_support_or_allow_is_no_fault(reader, nvml):
    nvml.set(
        Card(figures_error=codes.NOT_SUPPORTED),
        Card(figures_error=codes.NO_PERMISSION),
        Card(advice=1, advice_error=codes.NOT_SUPPORTED),
        Card(error=codes.NO_PERMISSION),
    )
    reading = await reader.read()
    assert reading.gpus[:2] == (Gpu(id=FIRST, name=NAME), Gpu(id=SECOND, name=NAME))
    assert not reading.faults and "may not open" in reading.problem


async def test_an_old_driver_gives_what_it_has(reader, nvml):
    lists = [f"{kind}RunningProcesses_v3" for kind in ("Compute", "Graphics", "MPSCompute")]
    missing = [f"nvmlDeviceGet{name}" for name in ("FieldValues", "Temperature", *lists)]
    StandInNvml(nvml.folder, without=missing).set(Card(processes={ME: GB}, advice=1))
    reading = await reader.read()
    assert (reading.faults, reading.problem, reading.gpus[0].temperature_c) == ((), "", None)
    assert [each.pid for each in reading.gpus[0].processes] == [ME]


async def test_a_gpu_that_is_no_longer_listed_is_lost_until_it_is_back(reader, nvml):
    nvml.set(Card(), Card())
    await reader.read()
    nvml.set(Card(bus=2))
    assert faults(await reader.read()) == [("lost", FIRST, None)]
    nvml.set(init=codes.UNKNOWN)  # a driver that lists nothing has not found it
    assert faults(await reader.read()) == [("lost", FIRST, None)]
    nvml.set(Card(), Card())
    assert (faults(await reader.read()), reader.missing) == ([], {})


async def test_a_missing_gpu_can_be_handed_to_a_new_reader_and_forgotten(reader, nvml):
    reader.missing = {FIRST: NAME}
    nvml.set(Card(bus=2))
    reading = await reader.read()
    assert (faults(reading), reading.gpus[0].name) == ([("lost", FIRST, None)], NAME)
    reader.missing = {}
    reading = await reader.read()
    assert ([gpu.id for gpu in reading.gpus], reading.faults) == ([SECOND], ())


async def test_a_gpu_that_was_given_to_a_virtual_machine_is_not_lost(reader, nvml, sysfs):
    await reader.read()
    sysfs.card(FIRST, "vfio-pci")
    nvml.set(init=codes.NOT_LOADED)
    assert await reader.read() == GpuReading()


async def test_a_library_alone_is_asked_seldom_until_a_driver_comes(reader, nvml, sysfs, children):
    nvml.set(init=codes.NOT_LOADED)
    assert [await reader.read() for _ in range(3)] == [GpuReading()] * 3
    assert len(children) == 1
    nvml.set(Card())
    sysfs.card(FIRST, "nvidia")
    assert (await reader.read()).gpus[0].name == NAME


@pytest.mark.parametrize("driver", [None, "nouveau", "vfio-pci", "nvidia"])
async def test_only_a_card_that_is_bound_to_nothing_lacks_its_driver(reader, nvml, sysfs, driver):
    nvml.set(init=codes.NOT_LOADED)
    sysfs.card(FIRST, driver)
    sysfs.card("0000:01:00.1", None, {"class": "0x040300"})  # its sound
    reading = await reader.read()
    assert faults(reading) == ([] if driver else [("no_driver", FIRST, None)])
    assert bool(reading.problem) == (driver == "nvidia")


async def test_a_driver_may_come_late_at_boot(reader, nvml, sysfs, monkeypatch):
    monkeypatch.setattr(gpus, "BOOT_S", float("inf"))
    nvml.set(init=codes.NOT_LOADED)
    sysfs.card(FIRST)
    assert await reader.read() == GpuReading()


async def test_a_driver_without_its_library_is_a_problem(reader, sysfs, children):
    sysfs.card(FIRST, "nvidia")
    reading = await reader.read()
    assert "libnvidia-ml.so.1" in reading.problem and not reading.faults and not children


def test_the_library_is_found_in_the_loaders_cache():
    cards.LIBRARY_CACHE.write_bytes(b"\0libc.so.6\0")
    assert not cards.Cards.find().library
    cards.LIBRARY_CACHE.write_bytes(b"\0libc.so.6\0libnvidia-ml.so.1\0")
    assert cards.Cards.find().library


async def test_a_child_that_outlives_sigkill_gets_no_company(
    reader, nvml, impatient, children, monkeypatch
):
    await reader.read()
    nvml.set(init=codes.BLOCKED)
    with monkeypatch.context() as patch:
        patch.setattr(QueryProcess, "kill", lambda _: None)
        first = await reader.read()
        nvml.set(Card())
        assert await reader.read() == first and faults(first) == [("no_answer", "", None)]
    assert len(children) == 2
    await reader.release()
    assert not (await reader.read()).faults


@pytest.mark.parametrize("cancel", [False, True])
async def test_release_ends_the_child_and_is_no_fault(reader, nvml, children, cancel, monkeypatch):
    monkeypatch.setenv("API_KEY", "hunter2")
    nvml.set(init=codes.BLOCKED)
    reading = asyncio.ensure_future(reader.read())
    await until_started(children)
    assert b"hunter2" not in Path(f"/proc/{children[0].pid}/environ").read_bytes()
    if cancel:
        reading.cancel()
    await reader.release()
    assert children[0].returncode is not None
    assert cancel or await reading == GpuReading()
    nvml.set(Card())
    assert not (await reader.read()).faults


async def test_waiting_for_a_cpu_stretches_the_deadline_but_not_for_ever(nvml, monkeypatch):
    child = QueryProcess(True, [], 100)
    await child.answers()
    for starved_s, left_s in (0, 100), (50, 150), (1000, 300):
        monkeypatch.setattr(child, "_starved_s", lambda starved_s=starved_s: starved_s)
        assert left_s - 40 < child.left_s() < left_s
    assert await child.ended(30)


@pytest.mark.parametrize("card", [Card(processes={ME: GB, NOBODY: GB}), Card(mps={ME: GB})])
async def test_a_list_that_cannot_be_trusted_is_none(reader, nvml, card):
    nvml.set(card)
    assert (await reader.read()).gpus[0].processes is None


async def test_in_a_container_even_an_empty_list_is_none(reader, nvml, monkeypatch):
    monkeypatch.setattr(holders, "sees_all_processes", sees_all_processes)
    monkeypatch.setattr(holders, "_FIRST_PID_NAMESPACE", "another")
    monkeypatch.setattr(Path, "is_dir", lambda _: False)
    assert (await reader.read()).gpus[0].processes is None


@pytest.mark.parametrize(
    ("cgroup", "asked", "unit", "container"),
    [
        ("system.slice/a.service", "a.service", "a.service", ""),
        (
            "user.slice/user@7.service/app.slice/a.service",
            "user@7.service",
            "a.service of uid 7",
            "",
        ),
        (f"a.service/libpod-payload-{CONTAINER}", "a.service", "a.service", CONTAINER),
        (f"docker/{CONTAINER}", "-.slice", "", CONTAINER),
    ],
)
async def test_a_hidden_process_is_found_by_its_cgroup_and_named_by_systemd(
    nvml, sysfs, monkeypatch, cgroup, asked, unit, container
):
    async def unit_processes(name):
        return {NOBODY: "/opt/bin/llama-server --api-key hunter2"} if name == asked else {}

    sysfs.write("cgroup", {"cgroup.controllers": "", f"{cgroup}/cgroup.procs": NOBODY})
    monkeypatch.setattr(cgroups, "_MOUNTS", [str(sysfs.root / "cgroup")])
    nvml.set(Card(processes={NOBODY: GB}))
    [found] = (await GpuReader(unit_processes).read()).gpus[0].processes
    assert (found.name, found.unit, found.container) == ("llama-server", unit, container)


@pytest.fixture
def amd(sysfs):
    node = {"1/gpu_id": 77, "1/properties": f"location_id {0x0C00}\ndomain 0"}
    sysfs.write("class/kfd/kfd/topology/nodes", {**node, "0/gpu_id": 0, "0/properties": ""})
    sysfs.write("class/kfd/kfd/proc", {f"{ME}/vram_77": 4 * GB, f"{os.getppid()}/vram_77": 0})
    files = {
        "product_name": "Radeon",
        "mem_info_vram_used": 4 * GB + 30_000_000,
        "mem_info_vram_total": 16 * GB,
        "gpu_busy_percent": 12,
        "hwmon/hwmon3/temp1_input": 61000,
        "ras/umc_err_count": "ue: 0\nce: 9",
        "power/runtime_status": "active",
    }
    return sysfs.card(AMD, "amdgpu", files)


async def test_an_amd_card_is_read_beside_nvidias(reader, nvml, amd):
    reading = await reader.read()
    _, gpu = reading.gpus
    assert (gpu.id, gpu.name, gpu.temperature_c, gpu.busy_share) == (AMD, "Radeon", 61, 0.12)
    assert [(each.pid, each.memory_bytes) for each in gpu.processes] == [(ME, 4 * GB)]
    assert (gpu.memory_total_bytes, reading.faults) == (16 * GB, ())


@pytest.mark.parametrize("file", ["mem_info_vram_used", "mem_info_gtt_used"])
async def test_amd_memory_that_no_listed_process_holds_voids_the_list(reader, amd, file):
    (amd / file).write_text(str(5 * GB))
    assert (await reader.read()).gpus[0].processes is None


async def test_amds_faults(reader, amd, sysfs, impatient):
    (amd / "ras/umc_err_count").write_text("ue: 1\nce: 0\n")
    assert faults(await reader.read()) == [("memory_errors", AMD, None)]
    shutil.rmtree(amd / "ras")
    (amd / "gpu_busy_percent").unlink()
    os.mkfifo(amd / "gpu_busy_percent")  # whose read blocks
    assert faults(await reader.read()) == [("no_answer", AMD, None)]
    sysfs.card(AMD, None)
    assert faults(await reader.read()) == [("lost", AMD, None)]


async def test_sleeping_cards_are_not_woken(reader, nvml, amd, sysfs, children):
    sysfs.card(FIRST, "nvidia")
    await reader.read()
    for card in (FIRST, AMD):
        sysfs.write(f"bus/pci/devices/{card}", {"power/runtime_status": "suspended"})
    expected = Gpu(id=FIRST, name=NAME), Gpu(id=AMD, name="Radeon")
    assert await reader.read() == GpuReading(gpus=expected)
    assert len(children) == 1


async def test_a_fault_does_not_end_because_its_card_sleeps(reader, amd):
    (amd / "ras/umc_err_count").write_text("ue: 1\nce: 0\n")
    await reader.read()
    (amd / "power/runtime_status").write_text("suspended")
    assert faults(await reader.read()) == [("memory_errors", AMD, None)]


def line(message, age_s=5):
    return f"{datetime.fromtimestamp(time.time() - age_s, UTC):%FT%T.%f%z} box kernel: {message}"


def xid(number, name="python"):
    return f"NVRM: Xid (PCI:0000:01:00): {number}, pid=7, name={name}, Ch 00000008"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (xid(79), [(FIRST, GpuCure.REBOOT)]),
        (xid(119), [(FIRST, GpuCure.RESET)]),
        (xid(31, xid(79)), [(FIRST, None)]),
        (xid(431), [(FIRST, None)]),
        *((xid(number), []) for number in (43, 45, 63)),
        (xid(43, xid(79)), []),
        (xid(43, f"\n      {line(xid(79))}"), []),
        (f"audit: comm={xid(79)}", []),
        (f"amdgpu {AMD}: amdgpu: GPU reset begin!", [(AMD, None)]),
        (f"amdgpu {AMD}: amdgpu: ring gfx_0.0.0 timeout, signaled seq=1", [(AMD, None)]),
        (f"amdgpu {AMD}: amdgpu: ring gfx_0.0.0 timeout, but soft recovered", []),
        (f"amdgpu {AMD}: amdgpu: ring gfx_0.0.0 uses VM inv eng 0 on hub 0", []),
    ],
)
async def test_which_of_the_kernels_lines_are_faults(logged, message, expected):
    logged.append(line(message))
    found = await kernel.KernelFaults().read()
    assert [(each.gpu, each.cure) for each in found] == expected
    assert "python" not in str(found)


async def test_a_card_that_its_driver_cannot_start_is_no_box_without_a_gpu(
    reader, nvml, sysfs, logged
):
    nvml.set()
    sysfs.card(FIRST, "nvidia")
    assert not (await reader.read()).faults
    logged.append(line(f"NVRM: GPU {FIRST}: RmInitAdapter failed! (0x26:0x56:1474)"))
    assert faults(await reader.read()) == [("lost", FIRST, None)]


async def test_an_xid_is_one_fault_that_stands_for_an_hour(reader, nvml, logged, monkeypatch):
    logged += [line(xid(79), 3700), line(xid(31), 900), line(xid(31), 600)]
    [fault] = (await reader.read()).faults
    assert fault.detail == f"GPU {FIRST} reported Xid 31"
    assert 600 <= time.monotonic() - fault.logged_at < 800
    assert (await reader.read()).faults == (fault,)
    logged.clear()
    assert (await reader.read()).faults == (fault,)
    monkeypatch.setattr(kernel, "STANDS_S", 600)
    assert not (await reader.read()).faults


async def test_a_flood_of_xids_hides_no_grave_one(monkeypatch):
    async def run(argv, timeout_s):
        lines = [line(xid(13))] * 300 if "amdgpu" in argv[-1] else [line(xid(79))]
        return Completed(0, "\n".join(lines))

    monkeypatch.setattr(command, "run", run)
    assert [each.cure for each in await kernel.KernelFaults().read()] == ["reboot", None]
