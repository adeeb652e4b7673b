"""No silent outage: the whole daemon on real systemd, as a webhook's receiver hears it."""

import pytest

from tests.support.box import QUICK
from tests.support.ports import free_port
from tests.support.receiver import Listener
from tests.support.small_units import PROGRAM, url, wait_answering
from tests.support.waiting import wait_for

# It serves unless /share/UNIT.hang is there, and exits 0 on SIGUSR1 as on SIGTERM.
# On SIGUSR2 it runs on, with its port closed.
SERVER = f"""\
#!/bin/bash
echo >>/share/$1.starts
trap 'exit 0' USR1 TERM
trap 'kill $!; sleep infinity & wait $!' USR2
if rm /share/$1.hang 2>/dev/null; then sleep infinity & wait; fi
{PROGRAM} $2 &
systemd-notify --ready
wait $!
"""


class SmallServer:
    def __init__(self, box, name="small", service="", unit=""):
        self.box, self.unit, self.port = box, f"{name}.service", free_port()
        box.write("/usr/local/bin/serve", SERVER, mode=0o755)
        program = f"Type=notify\nNotifyAccess=all\nExecStart=/usr/local/bin/serve %n {self.port}"
        box.add_unit(self.unit, f"[Unit]\n{unit}\n[Service]\n{program}\n{service}\n")
        wait_answering(self.port)

    def __call__(self, *args):
        self.box.systemctl(*args, self.unit)

    def kill(self, signal):
        self("kill", "--kill-whom=main", f"--signal={signal}")

    def target(self, **settings):
        return {"url": url(self.port), "unit": self.unit, **settings}

    @property
    def starts(self):
        return len((self.box.share / f"{self.unit}.starts").read_text())


class Webhook(Listener):
    @property
    def kinds(self):
        return [body["kind"] for body in self.bodies]

    @property
    def resolved(self):
        return [kind for body in self.bodies for kind in body["resolves"]]

    def wait(self, kind):
        wait_for(lambda: kind in self.kinds, what=f"the alert {kind}", timeout=30)
        return self.bodies[self.kinds.index(kind)]


@pytest.fixture
def webhook():
    with Webhook() as webhook:
        yield webhook


@pytest.fixture
def watch(box, webhook):
    def watch(**targets):
        notify = [{"type": "webhook", "url": webhook.url}]
        config = {"defaults": QUICK, "targets": targets, "notify": notify}
        probed = box.probed(config, service="SupplementaryGroups=systemd-journal")
        for name in targets:
            probed.wait_state(name, "healthy")
        return probed

    return watch


def test_a_stop_after_an_exit_is_respected_also_by_the_next_probed(box, watch):
    server, other = SmallServer(box), SmallServer(box, "other")
    probed = watch(chat=server.target(retry_interval="2s"), other=other.target())
    server.kill("USR1")
    wait_for(lambda: box.show(server.unit, "SubState") == "dead", what="the exit")
    server("stop")
    for _ in ("this daemon", "a fresh one"):
        probed.wait_state("chat", "stopped", ok=True)
        probed.wait_probes("other", 6)
        probed.systemctl("restart")
    assert server.starts == 1


@pytest.mark.parametrize("seen", [True, False], ids=["seen", "unseen"])
def test_an_exit_with_0_is_cured(box, watch, webhook, seen):
    server = SmallServer(box)
    probed = watch(chat=server.target())
    if not seen:
        probed.systemctl("stop")
    server.kill("USR1")
    probed.systemctl("start")
    webhook.wait("restarted")
    probed.wait_state("chat", "healthy", restarts=1)
    assert server.starts == 2


def test_the_crash_of_a_unit_that_it_is_bound_to_is_told(box, watch, webhook):
    box.add_unit("gpu.service", "[Service]\nExecStart=sleep infinity")
    server = SmallServer(box, unit="BindsTo=gpu.service\nAfter=gpu.service")
    probed = watch(chat=server.target())
    box.systemctl("kill", "--signal=KILL", "gpu.service")
    assert "gpu.service" in webhook.wait("stopped")["message"]
    probed.wait_state("chat", "stopped", ok=False, restarts=0)


def test_an_operators_stop_is_not_told_and_not_undone(box, watch, webhook):
    server, other = SmallServer(box), SmallServer(box, "other")
    probed = watch(chat=server.target(), other=other.target())
    server("stop")
    for _ in ("this daemon", "a fresh one"):
        probed.wait_state("chat", "stopped", ok=True)
        probed.wait_probes("other", 6)
        probed.systemctl("restart")
    assert (webhook.kinds, server.starts) == ([], 1)


def test_a_restart_with_a_failed_dependency_is_tried_again(box, watch, webhook):
    box.add_unit("disk.service", "[Service]\nType=oneshot\nExecStart=test ! -e /share/bad")
    server = SmallServer(box, unit="Requires=disk.service\nAfter=disk.service")
    probed = watch(chat=server.target(cooldown="2s", max_restarts=6))
    (box.share / "bad").touch()
    server.kill("USR2")
    wait_for(lambda: probed.status("chat")["restarts"] >= 2, what="a second attempt")
    webhook.wait("unhealthy")
    assert not probed.status("chat")["ok"]
    assert "unhealthy" not in webhook.resolved

    (box.share / "bad").unlink()
    assert "unhealthy" in webhook.wait("recovered")["resolves"]
    probed.wait_state("chat", "healthy")
    assert server.starts == 2


def test_try_restart_does_not_excuse_a_crash(box, watch):
    server = SmallServer(box)
    probed = watch(chat=server.target())
    probed.cli("pause", "chat")
    server.kill("KILL")
    wait_for(lambda: box.show(server.unit, "ActiveState") == "failed")
    server("try-restart")
    probed.wait_state("chat", "unhealthy")
    probed.cli("resume", "chat")
    probed.wait_state("chat", "healthy", restarts=1)


def test_a_crash_that_systemd_heals_is_told_and_counted(box, watch, webhook):
    server = SmallServer(box, service="Restart=always\nRestartSec=100ms")
    probed = watch(chat=server.target())
    server.kill("KILL")
    webhook.wait("crashed")
    probed.wait_state("chat", "healthy", crashes=1, restarts=0)
    assert 'probed_crashes_total{target="chat"} 1' in probed.get("/metrics")[1]


def test_a_start_that_never_finishes_is_restarted_and_blocks_nobody(box, watch):
    server = SmallServer(box, service="TimeoutStartSec=infinity")
    other = SmallServer(box, "other")
    probed = watch(chat=server.target(grace="8s"), other=other.target())
    hang = box.share / f"{server.unit}.hang"
    hang.touch()
    server.kill("KILL")
    wait_for(lambda: not hang.exists(), what="probed's restart")
    other.kill("KILL")
    probed.wait_state("other", "healthy", restarts=1)
    probed.wait_state("chat", "healthy", restarts=2)
    assert server.starts == 3
