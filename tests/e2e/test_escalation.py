"""The shipped `escalate_unit`, started through real polkit after restarts that do not help."""

import json
import time

import pytest

from tests.support.box import QUICK, UNITS, Probed
from tests.support.own_network import lone_box
from tests.support.small_units import PROGRAM, serve, url
from tests.support.waiting import wait_for

XID = "NVRM: Xid (PCI:0000:01:00): 79, pid=1, GPU has fallen off the bus."


@pytest.fixture
def box():
    with lone_box() as box:
        yield box


def log_as_kernel(box, *lines):
    """Into a journal file of the box's own, since it cannot reach the kernel's log."""
    boot = box.run("cat", "/proc/sys/kernel/random/boot_id").stdout.strip().replace("-", "")
    machine = box.run("cat", "/etc/machine-id").stdout.strip()
    head = f"__REALTIME_TIMESTAMP={int(time.time() * 1e6)}\n__MONOTONIC_TIMESTAMP=1\n"
    head += f"_BOOT_ID={boot}\n_TRANSPORT=kernel\nSYSLOG_IDENTIFIER=kernel\n"
    entries = "".join(f"{head}MESSAGE={line}\n\n" for line in lines)
    file = f"/run/log/journal/{machine}/kernel.journal"
    box.run("/usr/lib/systemd/systemd-journal-remote", "--output", file, "-", input=entries)


def test_reloading_the_driver_cures_what_restarts_did_not(box):
    log_as_kernel(box, "usb 1-1: new device", XID)
    port = serve(box, "llama", program=f"env BROKEN_WHILE=/run/gpu-lost {PROGRAM}")
    box.write("/usr/local/sbin/modprobe", "#!/bin/sh\nrm -f /run/gpu-lost\n", 0o755)
    box.add_unit("gpu-reset.service", (UNITS / "gpu-reset.service").read_text(), start=False)
    target = {"url": url(port), "unit": "llama", "escalate_unit": "gpu-reset"}
    defaults = QUICK | {"max_restarts": 2, "grace": "2s", "cooldown": 0}
    config = {"defaults": defaults, "targets": {"chat": target}}
    box.write("/etc/probed/config.yaml", json.dumps(config))
    box.run("probed", "install")
    assert "probed may start gpu-reset.service" in box.run("probed", "doctor", check=False).stdout
    for verb, unit in (("restart", "gpu-reset"), ("start", "llama")):
        command = ("systemctl", "--no-ask-password", verb, unit)
        assert box.run(*command, user="probed", check=False).returncode

    probed = Probed(box, None)
    probed.url = "http://127.0.0.1:9741"
    probed.wait_state("chat", "healthy")
    box.run("touch", "/run/gpu-lost")

    def attempts():
        return [(i["method"], i["outcome"]) for i in probed.get("/incidents")[1]["incidents"]]

    wait_for(lambda: ("escalate", "cured") in attempts(), what="the escalation", timeout=90)
    assert attempts()[1:] == [("restart", "not_cured")] * 2
    probed.wait_state("chat", "healthy", restarts=2)
    report = probed.cli("incidents", probed.get("/incidents")[1]["incidents"][-1]["id"]).stdout
    assert XID in report and "usb" not in report
    # This server was never seen on a GPU, so the kernel's line leads to no advice.
    assert "Reboot the machine" not in " ".join(report.split())
