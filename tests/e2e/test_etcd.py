"""Restart slots, against real etcd."""

import asyncio
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest

from probed.config import Address, Fleet, Settings
from probed.fleet import FleetGate
from probed.setup.doctor import Doctor
from probed.setup.doctor.checks import Grade
from tests.support.daemon import Restarter, probed, write_config
from tests.support.etcd import PASSWORD, USER, EtcdServer
from tests.support.fake_servers import FakeLlama
from tests.support.ports import free_port
from tests.support.rig import http
from tests.support.waiting import until

UNIT = "llama.service"


@pytest.fixture
def etcd(tmp_path):
    with EtcdServer(tmp_path / "etcd") as server:
        yield server


@pytest.fixture
async def gate():
    gates = []

    def make(server, member, **settings):
        settings = {"endpoints": (server.url,), "group": "chat", **settings}
        gates.append(FleetGate(Fleet(**settings), member))
        return gates[-1]

    yield make
    for each in gates:
        await each.close()


async def granted(gate):
    async with asyncio.timeout(60):
        while await gate.acquire(UNIT):
            await asyncio.sleep(0.1)


async def outlive_a_lease(etcd, ttl_s):
    """Wait until etcd has expired a lease that is younger than the test's own."""
    lease = etcd.grant(ttl_s)
    await until(lambda: lease not in etcd.leases())


@pytest.mark.parametrize("limit", [1, 3])
async def test_a_crowd_gets_exactly_the_slots_there_are(etcd, gate, limit):
    gates = [gate(etcd, f"box{n}", max_restarting=limit) for n in range(10)]
    refusals = await asyncio.gather(*(each.acquire(UNIT) for each in gates))
    winners = [f"{UNIT} on box{n}" for n, refusal in enumerate(refusals) if refusal is None]
    assert len(winners) == limit
    assert etcd.holders() == winners
    for refusal in filter(None, refusals):
        assert all(winner in refusal for winner in winners)


async def test_a_released_slot_is_free_at_once_and_acquiring_twice_takes_one(etcd, gate):
    first, second = gate(etcd, "a"), gate(etcd, "b")
    assert await asyncio.gather(first.acquire(UNIT), first.acquire(UNIT)) == [None, None]
    assert await second.acquire(UNIT) == (
        'group chat restarts 1 at a time, and is waiting for "llama.service on a"'
    )
    assert len(etcd.leases()) == 1
    await second.release(UNIT)
    assert etcd.holders() == [f"{UNIT} on a"]
    await first.release(UNIT)
    assert await second.acquire(UNIT) is None


async def test_groups_are_apart_and_each_unit_needs_a_slot(etcd, gate):
    member = gate(etcd, "a")
    assert await member.acquire(UNIT) is None
    assert await gate(etcd, "b", group="chat2").acquire(UNIT) is None
    assert "waiting for" in await member.acquire("other.service")


async def test_a_lowered_limit_counts_holders_of_higher_slots(etcd, gate):
    first, second = gate(etcd, "a", max_restarting=2), gate(etcd, "b", max_restarting=2)
    await granted(first)
    await granted(second)
    await first.release(UNIT)
    assert "on b" in await gate(etcd, "c", max_restarting=1).acquire(UNIT)


async def test_a_live_holder_keeps_its_slot_and_a_dead_one_loses_it(etcd, gate):
    holder, waiter = gate(etcd, "a", lease_ttl=3), gate(etcd, "b")
    await granted(holder)
    leases = etcd.leases()
    await outlive_a_lease(etcd, 4)
    assert etcd.leases() == leases
    assert await waiter.acquire(UNIT)
    await holder.close()
    await granted(waiter)
    assert etcd.holders() == [f"{UNIT} on b"]


async def test_a_member_that_restarts_takes_its_own_slot_back(etcd, gate):
    before = gate(etcd, "a", lease_ttl=600)
    await granted(before)
    await before.close()
    [old_lease] = etcd.leases()
    assert await gate(etcd, "b").acquire(UNIT)
    after = gate(etcd, "a", lease_ttl=600)
    assert await after.acquire(UNIT) is None
    etcd.revoke(old_lease)
    assert etcd.holders() == [f"{UNIT} on a"]
    await after.release(UNIT)
    assert etcd.holders() == []


async def test_a_lost_lease_is_regained_but_never_from_another_holder(etcd, gate, caplog):
    holder = gate(etcd, "a", lease_ttl=3)
    await granted(holder)
    etcd.revoke(*etcd.leases())
    await until(lambda: etcd.holders() == [f"{UNIT} on a"])

    etcd.put("/probed/chat/slots/0", "a stranger")
    await until(lambda: "cannot keep the restart slot" in caplog.text)
    assert "a stranger" in await holder.acquire(UNIT)
    etcd.delete("/probed/chat/slots/0")
    await until(lambda: etcd.holders() == [f"{UNIT} on a"])


async def test_dead_and_silent_endpoints_are_passed_over(etcd, gate):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        ports = (free_port(), silent.getsockname()[1])
        endpoints = (*(f"http://127.0.0.1:{port}" for port in ports), etcd.url)
        assert await gate(etcd, "a", endpoints=endpoints).acquire(UNIT) is None
    assert etcd.holders() == [f"{UNIT} on a"]


async def test_a_frozen_etcd_holds_restarts_until_it_thaws(etcd, gate):
    member = gate(etcd, "a")
    etcd.process.send_signal(signal.SIGSTOP)
    assert "etcd cannot be asked" in await member.acquire(UNIT)
    etcd.process.send_signal(signal.SIGCONT)
    await granted(member)


async def test_one_that_went_ahead_without_etcd_takes_a_slot_when_it_returns(etcd, gate):
    etcd.stop()
    assert await gate(etcd, "a", when_unreachable="restart", lease_ttl=3).acquire(UNIT) is None
    etcd.start()
    await until(lambda: etcd.holders() == [f"{UNIT} on a"])


async def test_tls_with_client_certificates_and_a_login(tmp_path, gate, monkeypatch, caplog):
    with EtcdServer(tmp_path / "etcd", tls=True) as etcd:
        files = etcd.certificates
        tls = {"ca_file": files.ca, "cert_file": files.client[0], "key_file": files.client[1]}
        login = {"username": USER, "password_env": "ETCD_PASSWORD"}
        assert "certificate" in await gate(etcd, "a").acquire(UNIT)
        assert "etcd cannot be asked" in await gate(etcd, "a", ca_file=files.ca).acquire(UNIT)
        assert await gate(etcd, "a", group="open", **tls).acquire(UNIT) is None

        etcd.require_login()
        assert "etcd cannot be asked" in await gate(etcd, "b", **tls).acquire(UNIT)
        member = gate(etcd, "b", lease_ttl=3, **tls, **login)
        assert "ETCD_PASSWORD is not set" in await member.acquire(UNIT)
        monkeypatch.setenv("ETCD_PASSWORD", "not-the-password")
        assert "authentication failed" in await member.acquire(UNIT)
        monkeypatch.setenv("ETCD_PASSWORD", PASSWORD)
        assert await member.acquire(UNIT) is None
        await outlive_a_lease(etcd, 4)
        assert f"{UNIT} on b" in etcd.holders()
        await member.release(UNIT)
        assert f"{UNIT} on b" not in etcd.holders()

        cert, key = files.issue("named", "client.example.org", common_name=USER)
        named = gate(etcd, "c", ca_file=files.ca, cert_file=cert, key_file=key, **login)
        assert "CommonName" in await named.acquire(UNIT)
    assert PASSWORD not in caplog.text


async def test_an_expired_token_is_replaced(tmp_path, gate, monkeypatch):
    with EtcdServer(tmp_path / "etcd", flags=["--auth-token-ttl=1"]) as etcd:
        etcd.require_login()
        monkeypatch.setenv("ETCD_PASSWORD", PASSWORD)
        member = gate(etcd, "a", username=USER, password_env="ETCD_PASSWORD", lease_ttl=600)
        await granted(member)
        first_token = member._etcd._token
        await outlive_a_lease(etcd, 3)
        await member.release(UNIT)
        assert etcd.holders() == []
        assert member._etcd._token != first_token


@asynccontextmanager
async def replica(folder, etcd):
    """A model server whose restart cures nothing until the test heals it, and its own probed."""
    folder.mkdir()
    listen = f"127.0.0.1:{free_port()}"
    fleet = {"endpoints": [etcd.url], "group": "chat", "lease_ttl": 5}

    def shows(**fields):
        code, status = http(f"http://{listen}/status/chat")
        return code == 200 and fields.items() <= status.items() and status

    async with FakeLlama() as server, Restarter() as restarter:
        target = {"url": server.url, "interval": 0.2, "retry_interval": 0.2, "cooldown": 600}
        config = write_config(
            folder, {"chat": target | restarter.config}, listen=listen, fleet=fleet
        )
        daemon = subprocess.Popen([sys.executable, "-m", "probed", "run", "-c", config])
        try:
            yield SimpleNamespace(server=server, restarter=restarter, daemon=daemon, shows=shows)
        finally:
            daemon.kill()
            daemon.wait()


async def test_three_daemons_restart_one_at_a_time(tmp_path, etcd):
    async def next_to_restart(waiting):
        [first] = await until(lambda: [each for each in waiting if each.restarter.count])
        waiting.remove(first)
        await outlive_a_lease(etcd, 6)
        for other in waiting:
            status = await until(lambda other=other: other.shows(state="unhealthy", hold="fleet"))
            assert etcd.holders()[0] in status["reason"]
            assert other.restarter.count == 0
        return first

    async with AsyncExitStack() as stack:
        replicas = [await stack.enter_async_context(replica(tmp_path / n, etcd)) for n in "abc"]
        await until(lambda: all(each.shows(verdict="ok") for each in replicas), timeout=90)
        for each in replicas:
            each.server.text = "G" * 64  # one bad rollout
        waiting = list(replicas)

        cured = await next_to_restart(waiting)
        cured.server.heal()
        dying = await next_to_restart(waiting)
        assert cured.shows(state="healthy")
        dying.daemon.kill()
        [last] = waiting
        await until(lambda: last.restarter.count)
        last.server.heal()
        await until(lambda: last.shows(state="healthy") and not etcd.holders())
        assert [each.restarter.count for each in replicas] == [1, 1, 1]


async def test_a_new_probed_takes_back_the_slot_of_a_restart_that_is_not_confirmed(tmp_path, etcd):
    fleet = {"endpoints": [etcd.url], "group": "chat", "lease_ttl": 5}
    top = {"listen": f"127.0.0.1:{free_port()}", "fleet": fleet}
    async with FakeLlama() as server, Restarter() as restarter:
        target = {"url": server.url, "cooldown": 600, **restarter.config}
        async with probed(tmp_path, top, chat=target) as daemon:
            await daemon.reaches("healthy")
            server.text = "G" * 30
            await until(lambda: restarter.count)
        await until(lambda: not etcd.holders())
        async with probed(tmp_path, top, chat=target) as daemon:
            await until(etcd.holders)
            server.heal()
            await until(lambda: not etcd.holders())


async def test_clones_take_turns_and_a_restarted_one_keeps_its_slot(tmp_path, etcd):
    """They share the host name, the port, the machine's id, the unit's name and a state folder."""
    fleet, port = {"endpoints": [etcd.url], "group": "chat", "lease_ttl": 600}, free_port()
    first, clone = tmp_path / "first", tmp_path / "clone"
    first.mkdir()
    async with FakeLlama() as server, Restarter() as restarter:
        target = {"url": server.url, "grace": 600, **restarter.config}

        def box(folder, host):
            return probed(folder, {"listen": f"{host}:{port}", "fleet": fleet}, chat=target)

        async with box(first, "127.0.0.1") as daemon:
            await daemon.reaches("healthy")
        shutil.copytree(first, clone)
        restarter.effect = lambda: setattr(server, "loading", True)
        async with box(first, "127.0.0.1") as daemon:
            server.text = "G" * 30
            await until(lambda: restarter.count)
        holders, leases = etcd.holders(), etcd.leases()

        server.loading = False
        async with box(clone, "127.0.0.2") as daemon:
            await daemon.shows(lambda status: status.hold == "fleet")
            assert (etcd.holders(), restarter.count) == (holders, 1)

        server.loading = True
        async with box(first, "127.0.0.1"):
            await until(lambda: etcd.leases() != leases)
            assert etcd.holders() == holders
            server.heal()
            server.loading = False
            await until(lambda: not etcd.holders())


async def test_without_etcd_only_a_replica_that_serves_nobody_goes_ahead(etcd, gate):
    broken, leaking = gate(etcd, "a", lease_ttl=3), gate(etcd, "b")
    await granted(leaking)
    assert "waiting for" in await broken.acquire(UNIT, serves_nobody=True)
    await leaking.release(UNIT)
    etcd.stop()
    assert "etcd cannot be asked" in await leaking.acquire(UNIT)
    assert await broken.acquire(UNIT, serves_nobody=True) is None
    etcd.start()
    await until(lambda: etcd.holders() == [f"{UNIT} on a"])


async def test_a_usable_etcd_has_no_problem_and_asking_takes_no_slot(etcd, gate):
    member = gate(etcd, "a")
    assert await member.problem() == ""
    assert (etcd.holders(), etcd.leases()) == ([], [])
    await granted(gate(etcd, "b"))
    assert await member.problem() == ""
    assert etcd.holders() == [f"{UNIT} on b"]
    etcd.stop()
    assert "etcd cannot be used" in await member.problem()


async def test_a_missing_login_a_wrong_password_and_a_read_only_role_are_problems(
    etcd, gate, monkeypatch
):
    etcd.require_login("READ")
    assert "user name is empty" in await gate(etcd, "a").problem()
    for password, why in (("wrong-password", "authentication failed"), (PASSWORD, "denied")):
        monkeypatch.setenv("ETCD_PASSWORD", password)
        problem = await gate(etcd, "a", username=USER, password_env="ETCD_PASSWORD").problem()
        assert why in problem and password not in problem


async def test_an_unknown_authority_is_a_problem(tmp_path, gate):
    with EtcdServer(tmp_path / "etcd", tls=True) as etcd:
        assert "certificate" in await gate(etcd, "a").problem()
        cert, key = etcd.certificates.client
        files = {"ca_file": etcd.certificates.ca, "cert_file": cert, "key_file": key}
        assert await gate(etcd, "a", **files).problem() == ""


async def test_doctor_checks_etcd(etcd, tmp_path):
    async def link():
        fleet = Fleet(endpoints=(etcd.url,), group="chat")
        settings = Settings(
            targets={}, state_dir=tmp_path, fleet=fleet, listen=Address(port=free_port())
        )
        sections = {
            title: links async for title, links in Doctor(settings, None).examine(send=False)
        }
        return sections["fleet"][0]

    assert (await link()).grade is Grade.OK and etcd.holders() == []
    etcd.require_login()
    refused = await link()
    assert refused.grade is Grade.FAIL and "user name is empty" in refused.detail and refused.fix
