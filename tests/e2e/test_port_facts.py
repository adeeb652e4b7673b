"""A port's facts and the wait for a CPU, asked from inside the shipped unit's sandbox."""

import json
import os
import re

import pytest

from probed.model.units import PortFacts
from tests.support import small_units
from tests.support.box import UNITS
from tests.support.ports import free_port
from tests.support.small_units import PROGRAM, serve, url, wait_answering
from tests.support.waiting import wait_for

FACTS = """
    import asyncio, dataclasses, json, sys
    from probed.control import port_owner
    from probed.control.system import LocalSystem
    port_owner.FACTS_WAIT_S = 30  # the machine may be busy
    url, scope, unit = sys.argv[1:]
    facts = asyncio.run(LocalSystem().ports.facts(url, unit or None, scope))
    print(json.dumps(dataclasses.asdict(facts)))
"""
WAITED = """
    import asyncio, json, sys
    from probed.control.systemd.manager import Manager
    from probed.host import scanner
    scanner.SIGNAL_WAIT_S, scanner.REUSE_FACTOR = 30, 0
    async def main(url, unit):
        manager, shared, found = Manager("system"), scanner.Scanner(), []
        for _ in range(2):
            found.append([await manager.cpu_wait_s(unit), await shared.cpu_wait_s(url)])
            await asyncio.sleep(0.5)
        print(json.dumps([after - before for before, after in zip(*found)]))
    asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def box(shared_box):
    shared_box.write("/opt/facts.py", FACTS)
    shared_box.write("/opt/waited.py", WAITED)
    shared_box.allow_restarts()
    shared_box.add_unit("idle.service", "[Service]\nExecStart=sleep infinity")
    return shared_box


def sandboxed(box, *arguments):
    sandbox = (UNITS / "probed.service").read_text().partition("User=probed")[2]
    settings = [f"--property={line}" for line in re.findall(r"(?m)^[A-Z]\w+=.*", sandbox)[:-1]]
    assert "--property=ProtectProc=invisible" in settings
    run = ["systemd-run", "--quiet", "--pipe", "--uid=probed", *settings]
    return json.loads(box.run(*run, box.python, *arguments).stdout)


def facts(box, port, unit="", user=None):
    if user:
        done = box.run(box.python, "/opt/facts.py", url(port), "user", unit, user=user)
        found = json.loads(done.stdout)
    else:
        found = sandboxed(box, "/opt/facts.py", url(port), "system", unit)
    return PortFacts(**found | {"unit_ports": tuple(found["unit_ports"])})


def test_our_port_another_and_none(box):
    box.run("cp", "/usr/bin/python3", "/opt/llama-server")
    port = serve(box, "a", program=PROGRAM.replace("/usr/bin/python3", "/opt/llama-server"))
    other = serve(box, "b")
    assert facts(box, port, "a.service") == PortFacts(
        holder="a.service", ours=True, model_server=True
    )
    assert facts(box, other, "a.service") == PortFacts(
        holder="b.service", foreign=True, unit_ports=(port,)
    )
    assert facts(box, free_port(), "a.service") == PortFacts(unit_ports=(port,))
    assert facts(box, other) == PortFacts(holder="b.service")


def test_a_dependency_either_way_ties_two_units(box):
    back = serve(box, "back")
    front = serve(box, "front", "Wants=back.service")
    assert facts(box, front, "back.service") == PortFacts(
        holder="front.service", unit_ports=(back,)
    )
    assert not facts(box, back, "front.service").foreign
    assert not facts(box, back, "basic.target").foreign


def test_a_proxy_forwards(box):
    port = serve(box, "behind")
    found = facts(box, small_units.haproxy(box, "balancer", port), "behind.service")
    assert found == PortFacts(holder="balancer.service", forwards=True, unit_ports=(port,))


def test_a_session_host_is_neither_foreign_nor_a_forwarder(box):
    assert facts(box, serve(box, "cron"), "idle.service") == PortFacts(holder="cron.service")


@pytest.mark.parametrize("user", [None, "alice"])
def test_a_socket_unit(box, user):
    port = small_units.on_demand(box, "lazy", user and box.add_user(user))
    held = {"holder": "lazy.service", "socket": True}
    assert facts(box, port, user=user) == PortFacts(**held, dormant=True)
    assert facts(box, port, "lazy.service", user) == PortFacts(**held, ours=True, dormant=True)
    wait_answering(port)
    assert facts(box, port, "lazy.service", user) == PortFacts(**held, ours=True)
    if not user:
        assert facts(box, free_port(), "lazy.service") == PortFacts(unit_ports=(port,))
        box.systemctl("freeze", "lazy.service")
        assert not facts(box, port).dormant
        box.systemctl("thaw", "lazy.service")
    box.systemctl("kill", "--signal=KILL", "lazy.service", user=user)
    wait_for(lambda: box.show("lazy.service", "ActiveState", user) == "failed")
    assert facts(box, port, user=user) == PortFacts(**held)


def test_systemds_own_proxy(box):
    port = small_units.behind_proxyd(box, "far", idle="1h")
    held = {"holder": "far-proxy.service", "socket": True, "forwards": True, "idle_exit": True}
    assert facts(box, port) == facts(box, port, "far.service") == PortFacts(**held, dormant=True)
    wait_answering(port)
    assert facts(box, port) == PortFacts(**held)
    box.systemctl("kill", "--signal=KILL", "far.service")
    wait_for(lambda: box.show("far.service", "ActiveState") == "failed")
    box.systemctl("stop", "far-proxy.service")
    assert facts(box, port, "far.service") == PortFacts(**held)


def test_the_wait_for_a_cpu_rises_only_while_it_is_wanted(box):
    port, core = free_port(), min(os.sched_getaffinity(0))
    # Two threads that spin on one core, so one of them always waits.
    spin = (
        f"import hashlib, socket, threading; s = socket.create_server(('127.0.0.1', {port})); "
        "[threading.Thread(target=hashlib.pbkdf2_hmac, args=('sha1', b'', b'', 2**30)).start() "
        "for _ in 'ab']; open('/share/spins', 'w'); threading.Event().wait()"
    )
    box.add_unit("spin.service", f'[Service]\nCPUAffinity={core}\nExecStart=python3 -c "{spin}"')
    wait_for((box.share / "spins").exists)
    arguments = "/opt/waited.py", url(port), "spin.service"

    def rises():
        """By the cgroup, where the sandbox hides the threads, and as root by the threads."""
        return sandboxed(box, *arguments) + json.loads(box.run(box.python, *arguments).stdout)

    assert min(rises()) > 0
    box.systemctl("kill", "--signal=STOP", "spin.service")
    wait_for(lambda: rises() == [0, 0, 0, 0])
