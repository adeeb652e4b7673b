"""The reader of GPUs inside the shipped unit, with a stand-in for NVIDIA's library."""

import json
import time

import pytest

from tests.support.box import UNITS
from tests.support.nvml import FIRST, GB, Card, StandInNvml
from tests.support.waiting import wait_for

# It takes the daemon's place in the unit, and reads whenever /share/go appears.
READER = """
    import asyncio, dataclasses, errno, json, os, sdnotify, time
    from probed.control.kinds import SystemdControl
    from probed.control.system import LocalSystem

    def opening(path):
        try:
            os.close(os.open(path, os.O_RDWR))
        except OSError as error:
            return errno.errorcode[error.errno]

    async def main():
        system = LocalSystem()
        before = await system.gpus.read()
        sdnotify.SystemdNotifier().notify("READY=1")
        while not os.path.exists("/share/go"):
            await asyncio.sleep(0.05)
        found = dataclasses.asdict(await system.gpus.read())
        found["before"] = len(before.gpus)
        found["opening"] = [opening(path) for path in ("/dev/nvidiactl", "/dev/other")]
        found["owners"] = [
            sorted(await SystemdControl(system, system.managers["system"], unit).gpu_owners())
            for unit in ("llm.service", "wrapper.service")
        ]
        with open("/run/probed/new", "w") as file:
            json.dump(found, file)
        os.rename("/run/probed/new", "/run/probed/found")
        time.sleep(600)

    asyncio.run(main())
"""


def log_as_kernel(box, *messages):
    boot = box.run("cat", "/proc/sys/kernel/random/boot_id").stdout.strip().replace("-", "")
    machine = box.run("cat", "/etc/machine-id").stdout.strip()
    entries = "".join(
        f"__REALTIME_TIMESTAMP={time.time_ns() // 1000}\n"
        f"__MONOTONIC_TIMESTAMP={time.monotonic_ns() // 1000}\n_BOOT_ID={boot}\n"
        f"_TRANSPORT=kernel\n_HOSTNAME=box\nSYSLOG_IDENTIFIER=kernel\nMESSAGE={message}\n\n"
        for message in messages
    )
    file = f"/run/log/journal/{machine}/gpu.journal"
    box.run("/lib/systemd/systemd-journal-remote", f"--output={file}", "-", input=entries)
    box.run("chmod", "644", file)


@pytest.fixture(scope="module")
def found(shared_box):
    """A reading, of a driver that was installed after the unit had started."""
    box, server = shared_box, "[Service]\nExecStart=/usr/bin/sleep infinity"
    box.add_unit("llm.service", server)
    box.add_unit("llm.service", server, user=(alice := box.add_user()))
    box.add_unit("wrapper.service", "[Service]\nExecStart=/usr/bin/podman run x", start=False)
    box.run("systemd-sysusers", "/opt/checkout/units/probed.sysusers")
    box.write("/opt/reader.py", READER)
    settings = f"""
        [Service]
        ExecStart=
        ExecStart={box.python} /opt/reader.py
        Environment=LD_LIBRARY_PATH=/share/nvml
        SupplementaryGroups=systemd-journal
    """
    box.add_unit("probed.service.d/test.conf", settings, start=False)
    box.add_unit("probed.service", (UNITS / "probed.service").read_text())

    pids = [int(box.show("llm.service", "MainPID", user)) for user in (None, alice)]
    StandInNvml(box.share / "nvml").set(Card(processes=dict.fromkeys(pids, GB)))
    box.run("mknod", "--mode=666", "/dev/nvidiactl", "c", "195", "255")
    box.run("mknod", "--mode=666", "/dev/other", "c", "60", "0")  # a number that no driver has
    xids = [f"NVRM: Xid (PCI:0000:01:00): {n}, pid=7, name=a\x01b, Ch 8" for n in (43, 119)]
    log_as_kernel(box, *xids)
    (box.share / "go").touch()
    wait_for(box.path("/run/probed/found").exists, what="a reading", timeout=30)
    return json.loads(box.path("/run/probed/found").read_text())


def test_other_users_processes_have_their_name_and_unit(found):
    [gpu] = found["gpus"]
    assert (found["before"], gpu["id"], found["problem"]) == (0, FIRST, "")
    assert [(each["name"], each["unit"]) for each in gpu["processes"]] == [
        ("sleep", "llm.service"),
        ("sleep", "llm.service of uid 4242"),
    ]


def test_a_unit_owns_its_processes_unless_it_wraps_an_unknown_container(found):
    assert found["owners"] == [["llm.service"], []]


def test_nvidias_devices_are_open_to_it_and_no_others(found):
    assert found["opening"] in (["ENXIO", "EPERM"], [None, "EPERM"])  # ENXIO: there is no driver


def test_the_kernels_xids_are_read_from_the_real_journal(found):
    assert [each["detail"] for each in found["faults"]] == [f"GPU {FIRST} reported Xid 119"]
