"""A real llama-server on two stand-in GPUs, watched by the service that `probed install` makes.

The tests share one server. Each begins with it sound and on its GPUs.
"""

import json
from dataclasses import dataclass

import pytest

from tests.support.box import QUICK, UNITS, Box, LlamaUnit, Probed
from tests.support.nvml import BLOCKED, FIRST, GB, LOST, NAME, SECOND, Card, StandInNvml
from tests.support.own_network import lone_box
from tests.support.receiver import Listener
from tests.support.waiting import wait_for

FALLEN_OFF = f"GPU {SECOND} has fallen off the bus"
FIND_HOLDERS = "grep -ls libnvidia-ml /proc/[0-9]*/maps"
# The shipped `gpu-reset.service` runs it. It notes who is in the way, and mends the GPUs.
MODPROBE = f"""
    #!/bin/sh
    {FIND_HOLDERS} >>/share/holders
    cp /share/mended/state /share/nvml/state
"""


@dataclass
class Site:
    box: Box
    llama: LlamaUnit
    probed: Probed
    nvml: StandInNvml
    hook: Listener

    def card(self):
        """One that the server's present process is on."""
        return Card(processes={int(self.llama.show("MainPID")): 4 * GB})

    def put_on_gpus(self):
        self.nvml.set(self.card(), self.card())
        wait_for(lambda: len(self.probed.status("chat").get("gpus", ())) == 2, what="its GPUs")
        self.probed.wait_state("chat", "healthy")

    def lose_second_gpu(self):
        self.nvml.set(self.card(), Card(error=LOST))
        wait_for(lambda: "gpu" in self.probed.status("chat")["warnings"], what="the warning")

    def attempts(self):
        """Oldest first."""
        incidents = self.probed.get("/incidents")[1]["incidents"]
        return [(each["method"], each["outcome"]) for each in reversed(incidents)]

    def alerts(self, kind):
        return [body["message"] for body in self.hook.bodies if body and body["kind"] == kind]

    def says(self, *command):
        """The exit status, and the output on one line."""
        done = self.probed.cli(*command, check=False)
        return done.returncode, " ".join(done.stdout.split())


@pytest.fixture(scope="module")
def installed():
    with lone_box() as box, Listener() as hook:
        nvml = StandInNvml(box.share / "nvml")
        StandInNvml(box.share / "mended").set(Card(), Card())
        box.write("/etc/ld.so.conf.d/nvidia.conf", "/share/nvml\n")
        box.run("ldconfig")
        box.write("/usr/local/sbin/modprobe", MODPROBE, 0o755)
        box.add_unit("gpu-reset.service", (UNITS / "gpu-reset.service").read_text(), start=False)
        llama = box.llama()
        config = {
            "defaults": QUICK | {"cooldown": 0},
            "notify": [{"type": "webhook", "url": hook.url}],
            "targets": {"chat": llama.target(escalate_unit="gpu-reset")},
        }
        box.write("/etc/probed/config.yaml", json.dumps(config))
        box.run("probed", "install")
        probed = Probed(box, None)
        probed.url = "http://127.0.0.1:9741"
        yield Site(box, llama, probed, nvml, hook)


@pytest.fixture
def site(installed):
    installed.put_on_gpus()
    return installed


def test_the_status_shows_the_servers_gpu_memory(site):
    used = site.probed.status("chat")["gpus"]
    assert [(each["gpu"], each["memory_bytes"]) for each in used] == [
        (FIRST, 4 * GB),
        (SECOND, 4 * GB),
    ]
    _, status = site.says("status")
    assert NAME in status and "4.0 GB" in status
    assert site.says("doctor")[0] == 0


def test_a_lost_gpu_under_a_server_that_answers_alerts_and_restarts_nothing(site):
    starts, attempts = site.llama.starts, site.attempts()
    site.lose_second_gpu()
    wait_for(lambda: site.alerts("gpu"), what="the alert")
    code, report = site.says("doctor")
    assert code and FALLEN_OFF in report and "Reboot the machine" in report

    site.probed.wait_probes("chat", 4)
    [alert] = site.alerts("gpu")
    assert FALLEN_OFF in alert and "Reboot the machine" in alert
    assert (site.llama.starts, site.attempts()) == (starts, attempts)


def test_a_server_that_left_its_gpus_gets_one_restart_and_no_second(site):
    starts, before = site.llama.starts, len(site.attempts())
    site.probed.wait_probes("chat", 6)  # a reading must follow its first good reply
    site.nvml.set(Card(), Card())
    tried = [("restart", "not_cured")]
    wait_for(lambda: site.attempts()[before:] == tried, what="the restart's outcome", timeout=90)

    site.probed.wait_probes("chat", 4)
    assert (site.llama.starts, site.attempts()[before:]) == (starts + 1, tried)
    assert "a restart did not help" in site.says("status")[1]
    assert site.alerts("cpu_fallback")


def test_a_lost_gpu_under_a_failing_server_is_escalated_first_with_the_driver_let_go(site):
    starts, before = site.llama.starts, len(site.attempts())
    site.lose_second_gpu()
    # From now on the reader hangs in the driver, so it is in the way unless probed ends it.
    site.nvml.set(Card(figures_error=BLOCKED), Card(error=LOST))
    wait_for(lambda: site.box.run("sh", "-c", FIND_HOLDERS, check=False).stdout, what="a reader")
    site.llama.systemctl("kill", "--signal=KILL")

    wait_for(lambda: "cured" in dict(site.attempts()[before:]).values(), what="a cure", timeout=60)
    assert site.attempts()[before:] == [("escalate", "cured")]
    assert site.llama.starts == starts + 1
    assert (site.box.share / "holders").read_text() == ""
    incident = site.probed.get("/incidents")[1]["incidents"][0]["id"]
    assert FALLEN_OFF in site.says("incidents", incident)[1]
