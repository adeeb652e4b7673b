"""What the installed service may do, and how it finds that out, on polkit 122 and on 0.105."""

import asyncio
import json
from contextlib import closing

import pytest

from probed.control.systemd import manager
from tests.support import small_units
from tests.support.box import QUICK, Probed, old_polkit
from tests.support.own_network import lone_box
from tests.support.waiting import wait_for

CONFIG = "/etc/probed/config.yaml"
SLEEPER = "[Service]\nExecStart=sleep infinity\n"
NOWHERE = "http://127.0.0.1:1"
POOLED = r"pool@qwen2.5\x2d7b:q4.service"
# Each argument is METHOD:UNIT. Prints what came of them.
ASK = """
    import asyncio, json, sys
    from probed.control.errors import RecoveryError
    from probed.control.systemd.manager import Manager

    async def ask(manager, method, unit):
        try:
            if method == "restart":
                await manager.restart(unit, (await manager.status(unit)).invocation)
            elif method == "start":
                await manager.start(unit)
            else:
                return await manager.refusal(unit, start=method == "may-start")
        except RecoveryError as error:
            return f"{error.outcome}: {error}"
        return ""

    async def main():
        manager = Manager("system")
        print(json.dumps([await ask(manager, *each.split(":", 1)) for each in sys.argv[1:]]))

    asyncio.run(main())
"""
SEND = """
    import socket, sys
    for request in sys.argv[1:]:
        with socket.socket(socket.AF_UNIX) as helper:
            helper.connect("/run/probed-restart.socket")
            helper.sendall(request.encode())
            helper.shutdown(socket.SHUT_WR)
            print(helper.makefile().readline(), end="")
"""


@pytest.fixture(scope="module", params=["122", "0.105"])
def box(request):
    old_polkit()
    with lone_box() as box:
        box.old = request.param == "0.105"
        if box.old:
            box.use_old_polkit()
        assert box.run("pkcheck", "--version").stdout.split()[-1] == request.param
        box.write("/opt/ask.py", ASK)
        port = small_units.serve(box, "chat")
        faulty = "Environment=BROKEN_WHILE=/run/broken\nExecStartPre=rm -f /run/broken\n"
        box.add_unit("chat.service.d/faults.conf", f"[Service]\n{faulty}", start=False)
        for name in ("a", "other", "pool@", "xpool@"):
            box.write(f"/etc/systemd/system/{name}.service", SLEEPER)
        box.run("ln", "-s", "a.service", "/etc/systemd/system/alias.service")
        # As reboot.target does, it allows the job mode that would stop everything else.
        rescue = "[Unit]\nAllowIsolate=yes\n[Service]\nType=oneshot\nExecStart=touch /share/ran\n"
        box.add_unit("rescue.service", rescue, start=False)
        box.systemctl("restart", "chat", "a", "other", POOLED)
        box.targets = {
            "chat": {"url": small_units.url(port), "unit": "chat", "escalate_unit": "rescue"},
            "aliased": {"url": NOWHERE, "unit": "alias"},
            "pooled": {"url": NOWHERE, "unit": "pool@{model}"},
        }
        install(box, box.targets)
        yield box


def install(box, targets):
    box.write(CONFIG, json.dumps({"defaults": QUICK, "targets": targets}))
    return box.run("probed", "install")


def ask(box, *questions):
    """As the service's user, among the service's mounts, and with no way to gain privileges."""
    enter = ("nsenter", "--mount", "--target", box.show("probed", "MainPID"))
    drop = ("setpriv", "--reuid=probed", "--regid=probed", "--clear-groups", "--no-new-privs")
    return json.loads(box.run(*enter, *drop, box.python, "/opt/ask.py", *questions).stdout)


def test_asking_gives_the_truth_and_touches_nothing(box):
    box.systemctl("kill", "--signal=KILL", POOLED)
    wait_for(lambda: box.show(POOLED, "ActiveState") == "failed")
    show = ("show", "--property=InvocationID,ActiveState", "a", "other", "rescue", POOLED)
    before = box.systemctl(*show)
    allowed = ("a.service", "alias.service", POOLED, "pool@{model}.service")
    assert set(ask(box, *(f"may:{unit}" for unit in allowed), "may-start:rescue.service")) == {""}
    assert ask(box, "may:other.service", "may:rescue.service", "may-start:a.service") == [
        f"polkit does not let probed {what}; run `sudo probed install` again"
        for what in ("restart other.service", "restart rescue.service", "start a.service")
    ]
    assert box.systemctl(*show) == before and not (box.share / "ran").exists()


def test_only_the_configured_units_are_restarted_and_a_stop_stands(box):
    before = [box.show(unit, "InvocationID") for unit in ("a", POOLED, "other")]
    done = ask(box, "restart:alias.service", f"restart:{POOLED}", "start:rescue.service")
    assert done == ["", "", ""] and (box.share / "ran").exists()
    box.systemctl("start", "xpool@x")
    for refusal in ask(box, "restart:other.service", "restart:xpool@x.service"):
        assert refusal.startswith("denied: polkit does not let")
    after = [box.show(unit, "InvocationID") for unit in ("a", POOLED, "other")]
    assert [old == new for old, new in zip(before, after, strict=True)] == [False, False, True]
    box.systemctl("stop", "a")
    assert ask(box, "restart:a.service")[0].startswith("stopped:")
    assert box.show("a", "ActiveState") == "inactive"


def test_a_counter_that_systemd_lacks_costs_no_other(box, monkeypatch):
    async def work_done():
        with closing(manager.Manager("system", box.bus_address)) as systemd:
            return await systemd.work_done("chat.service")

    monkeypatch.setitem(manager._COUNTERS, "read_bytes", ("NotInThisVersion", 1))
    done = asyncio.run(work_done())
    assert done["cpu_s"] > 0 and "read_bytes" not in done


def test_the_service_heals_its_server(box):
    probed = Probed(box)
    probed.url = "http://127.0.0.1:9741"
    probed.wait_state("chat", "healthy")
    box.run("touch", "/run/broken")
    probed.wait_state("chat", "healthy", restarts=1)
    logged = [entry["MESSAGE"] for entry in box.journal("SYSLOG_IDENTIFIER=probed-restart")]
    assert ("TryRestartUnit chat.service" in logged) == box.old


def test_the_helper_exists_only_for_old_polkit_and_takes_only_its_list(box):
    assert box.path("/run/probed-restart.socket").exists() == box.old
    assert box.path("/etc/polkit-1/rules.d/50-probed.rules").exists() != box.old
    if not box.old:
        return
    box.write("/opt/send.py", SEND)
    unlisted = (
        *("", "StopUnit chat.service fail", "RestartUnit chat.service replace"),
        *("StartUnit rescue.service isolate", "RestartUnit chat.service fail more"),
        *("RestartUnit * fail", "RestartUnit pool@.service fail", "RestartUnit pool@a/b.service"),
        "RestartUnit other.service\nchat.service fail",
    )
    answers = box.run("python3", "/opt/send.py", *unlisted, user="probed").stdout.splitlines()
    assert len(answers) == len(unlisted) and all("not listed" in each for each in answers)
    other = box.run("python3", "/opt/send.py", "", user=box.add_user(), check=False)
    assert "PermissionError" in other.stderr


def test_a_new_unit_is_missed_by_doctor_until_the_next_install_and_uninstall_ends_it_all(box):
    def permissions():
        told = box.run("probed", "doctor", check=False).stdout.splitlines()
        return [line.split()[0] for line in told if line[8:18] in {"permission", "escalation"}]

    targets = {"chat": box.targets["chat"], "new": {"url": NOWHERE, "unit": "other"}}
    box.write(CONFIG, json.dumps({"targets": targets}))
    assert permissions() == ["ok", "ok", "FAIL"]
    install(box, targets)
    assert permissions() == ["ok", "ok", "ok"]
    assert "Nothing to do" in box.run("probed", "install").stdout
    now, dropped = ask(box, "may:other.service", "may:a.service")
    assert now == "" and "does not let" in dropped

    box.run("probed", "uninstall", "--purge")
    assert box.run("find", "/etc", "/run", "-name", "*probed*", "-not", "-type", "d").stdout == ""
    assert box.systemctl("list-units", "--all", "--no-legend", "probed*") == ""
