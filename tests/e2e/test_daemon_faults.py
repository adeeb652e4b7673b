"""The shipped unit under real systemd, while its disk, its bus, its journal or its own loop fails.

The model server is a fake in this process. It stands behind a real unit, whose restart heals it.
"""

import pytest

from tests.support.fake_servers import FakeVllm, in_thread
from tests.support.process import CURES_NEVER_HOLD
from tests.support.waiting import wait_for

QUICK = {"interval": "200ms", "retry_interval": "100ms", "cooldown": 0, "max_restarts": 2}
SLEEPER = """
    [Service]
    ExecStartPre=sh -c 'echo >>/share/%s.starts'
    ExecStart=sleep infinity
"""


class Server:
    """A fake, and the unit whose next start cures it."""

    def __init__(self, box, fake):
        self.box, self.fake = box, fake
        self._broken_start = None
        fake.text = lambda _: "GGGGGGGG" if self.starts == self._broken_start else "Hello"

    @property
    def starts(self):
        return starts(self.box, "llm")

    def corrupt(self):
        self._broken_start = self.starts

    def is_probed(self, times=10):
        goal = len(self.fake.chats) + times
        wait_for(lambda: len(self.fake.chats) >= goal, what=f"{times} more probes")


def starts(box, name):
    return len((box.share / f"{name}.starts").read_text())


@pytest.fixture
def server(box):
    with in_thread(FakeVllm()) as fake:
        yield Server(box, fake)


def watch(box, server, service="", prelude="", **settings):
    box.write("/opt/prelude/sitecustomize.py", f"{prelude}\n{CURES_NEVER_HOLD}")
    service += "\nEnvironment=PYTHONPATH=/opt/prelude"
    box.add_unit("llm.service", SLEEPER % "llm")
    chat = {"url": server.fake.url, "unit": "llm.service", "grace": 0, **QUICK, **settings}
    probed = box.probed({"targets": {"chat": chat}}, service=f"RestartSec=0\n{service}")
    probed.wait_state("chat", "healthy", verdict="ok")
    return probed


def is_healed(probed, server, restarts):
    probed.wait_state("chat", "healthy", verdict="ok", restarts=restarts)
    assert server.starts == 1 + restarts


def is_held(probed, server, hold):
    before = server.starts
    server.corrupt()
    probed.wait_state("chat", "unhealthy", "gave_up", hold=hold)
    server.is_probed()
    assert server.starts == before


def problems(probed):
    return "\n".join(probed.status()["problems"])


def said(probed, words):
    return [message for message in probed.messages() if words in message]


def has_not_crashed(probed):
    return probed.show("NRestarts") == "0" and not said(probed, "Traceback")


def send(box, unit, name):
    """By process id: systemctl needs the very bus and manager that these tests stop."""
    pid = box.show(unit, "MainPID") if unit.endswith(".service") else unit
    assert int(pid) > 0
    box.run("kill", f"-{name}", pid)
    return pid


def revived(probed, restarts):
    wait_for(lambda: probed.show("NRestarts") == str(restarts) and probed.status())


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_broken_disk(box, server, fault):
    def set_broken(broken):
        if fault == "read-only":
            box.run("mount", "-o", f"remount,{'ro' if broken else 'rw'}", "/srv/disk")
        elif broken:
            filled = box.run("cp", "/dev/zero", "/srv/disk/filler", check=False)
            assert "No space left" in filled.stderr
        else:
            box.run("rm", "/srv/disk/filler")

    box.run("mount", "--mkdir", "-t", "tmpfs", "-o", "size=2m", "tmpfs", "/srv/disk")
    box.run("mount", "--mkdir", "--bind", "/srv/disk", "/var/lib/probed")
    probed = watch(box, server)
    server.corrupt()
    is_healed(probed, server, restarts=1)

    if fault == "read-only":  # a file system with a file open for writing cannot be remounted
        probed.systemctl("stop")
    set_broken(True)
    probed.systemctl("start")
    server.corrupt()
    is_healed(probed, server, restarts=2)
    assert "cannot write" in problems(probed)
    assert [e["PRIORITY"] for e in probed.journal() if "cannot write" in e["MESSAGE"]] == ["3"]

    send(box, probed.unit, "KILL")
    revived(probed, 1)
    is_held(probed, server, "budget")

    set_broken(False)
    if fault == "read-only":  # the sandbox has a mount of its own, made while it was read-only
        probed.systemctl("restart")
    wait_for(lambda: not problems(probed), what="the store to work again")
    probed.systemctl("stop")  # which removes the spare ledger, as a reboot would
    probed.systemctl("start")
    is_held(probed, server, "budget")
    assert probed.status("chat")["restarts"] == 2


def test_the_bus_restarts(box, server):
    probed = watch(box, server)
    for restarts in (1, 2):
        box.systemctl("restart", "dbus.service")
        server.is_probed()
        assert server.starts == restarts
        server.corrupt()
        is_healed(probed, server, restarts)
    assert has_not_crashed(probed)


@pytest.mark.parametrize("stalled", ["dbus.service", "polkit.service"])
def test_a_restart_waits_out_a_stall(box, server, stalled):
    probed = watch(box, server, "WatchdogSec=10")
    pid = send(box, stalled, "STOP")
    server.corrupt()
    if stalled == "dbus.service":
        probed.wait_state("chat", "unhealthy", hold="denied")
        assert "does not answer" in problems(probed)
        server.is_probed()
    else:
        probed.wait_state("chat", "restarting")
    assert server.starts == 1
    assert probed.get("/health")[0] == 200

    send(box, pid, "CONT")
    is_healed(probed, server, restarts=1)
    assert not problems(probed) and has_not_crashed(probed)


def test_a_unit_stopped_while_the_bus_was_stalled_stays_stopped(box, server):
    probed = watch(box, server)
    pid = send(box, "dbus.service", "STOP")
    box.systemctl("stop", "llm.service")  # root's systemctl has a socket of its own
    server.corrupt()
    probed.wait_state("chat", "unhealthy", hold="denied")
    send(box, pid, "CONT")
    probed.wait_state("chat", "stopped", restarts=0)
    server.is_probed()
    assert (server.starts, box.show("llm.service", "ActiveState")) == (1, "inactive")


@pytest.mark.parametrize("fault", ["stalls", "restarts"])
def test_journald_fails(box, server, fault):
    probed = watch(box, server)
    if fault == "stalls":
        pid = send(box, "systemd-journald.service", "STOP")
        for _ in range(700):  # more lines than the socket holds
            assert probed.post("/targets/chat/resume")[0] < 300
    else:
        box.systemctl("restart", "systemd-journald.service")
    server.corrupt()
    is_healed(probed, server, restarts=1)

    if fault == "stalls":
        send(box, pid, "CONT")
    wait_for(lambda: said(probed, "ok again"), what="the story to reach the journal")
    assert len(said(probed, "restarting llm.service")) == 1
    assert len(said(probed, "resumed")) == (700 if fault == "stalls" else 0)
    assert has_not_crashed(probed)


def test_the_watchdog_revives_a_frozen_loop(box, server):
    # Only the loop's thread hangs: the process lives, and so does the store's thread.
    freeze = "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: time.sleep(3600))"
    probed = watch(box, server, "WatchdogSec=5", prelude=freeze)
    server.corrupt()
    is_healed(probed, server, restarts=1)
    server.is_probed(40)  # longer than WatchdogSec
    assert has_not_crashed(probed)

    send(box, probed.unit, "USR1")
    server.corrupt()
    revived(probed, 1)
    is_healed(probed, server, restarts=2)
    is_held(probed, server, "budget")
    assert box.journal("UNIT=probed.service", "UNIT_RESULT=watchdog")
    assert any("sitecustomize.py" in line for line in box.log(1000).splitlines())  # where it hung


@pytest.mark.parametrize(
    "name", ["../victim", "*", r"\x76ictim", "x.service victim@%i;$(systemctl restart victim)"]
)
def test_a_model_name_cannot_leave_its_template(box, server, name):
    """polkit would allow the victims too, so only probed's escaping protects them."""
    server.fake.models = {name: server.fake.model}
    server.fake.model.name = name
    own = box.run("systemd-escape", "--template=llm@.service", "--", name).stdout.strip()
    victims = ["victim.service", "llm@victim.service", "llm@x.service"]
    for unit in victims:
        box.add_unit(unit, SLEEPER % "victims")
    box.add_unit("llm@.service", SLEEPER % "llm", start=False)
    box.systemctl("start", own)
    chat = {"url": server.fake.url, "unit": "llm@{model}.service", "grace": 0, **QUICK}
    probed = box.probed({"targets": {"chat": chat}}, allow=[own, *victims])
    probed.wait_state("chat", "healthy", verdict="ok")

    server.corrupt()
    is_healed(probed, server, restarts=1)
    assert probed.status("chat")["unit"] == own
    assert starts(box, "victims") == len(victims)
