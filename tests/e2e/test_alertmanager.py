"""The daemon's alerts, in Debian's real Alertmanager."""

import socket
import time
from datetime import datetime

import pytest

from probed.config import Receiver
from probed.notify import check_receiver
from tests.support.alertmanager import Alertmanager
from tests.support.daemon import Restarter, probed
from tests.support.fake_servers import FakeLlama
from tests.support.receiver import Listener
from tests.support.waiting import until

GARBAGE = "G" * 64


@pytest.fixture
def pager():
    with Listener() as listener:
        yield listener


@pytest.fixture
def alertmanager(tmp_path, pager):
    with Alertmanager(tmp_path / "alertmanager", webhook=pager.url) as server:
        yield server


def notify(alertmanager):
    return {"notify": [{"type": "alertmanager", "url": alertmanager.url, "interval": 0.2}]}


def paged(pager, name):
    return [body["status"] for body in pager.bodies if body["commonLabels"]["alertname"] == name]


async def test_an_episode_fires_is_resent_and_resolves(tmp_path, alertmanager, pager):
    async with (
        FakeLlama() as server,
        Restarter() as restarter,
        probed(
            tmp_path, notify(alertmanager), chat={"url": server.url, **restarter.config}
        ) as daemon,
    ):
        await daemon.reaches("healthy")
        server.text = GARBAGE
        await until(lambda: alertmanager.firing().keys() == {"ProbedUnhealthy", "ProbedRestarted"})
        alert = alertmanager.firing()["ProbedUnhealthy"]
        assert alert["labels"] == {
            "alertname": "ProbedUnhealthy",
            "instance": socket.gethostname(),
            "target": "chat",
            "severity": "critical",
        }
        assert GARBAGE in alert["annotations"]["description"]
        await until(lambda: alertmanager.firing()["ProbedUnhealthy"]["endsAt"] > alert["endsAt"])
        await until(lambda: paged(pager, "ProbedUnhealthy"))

        server.heal()
        await until(lambda: alertmanager.firing().keys() == {"ProbedRestarted"})
        await until(lambda: paged(pager, "ProbedUnhealthy") == ["firing", "resolved"])


async def test_an_alert_outlasts_restarts_of_both_sides(tmp_path, alertmanager):
    async with FakeLlama() as server:
        target = {"url": server.url, "grace": 0}
        server.text = GARBAGE
        alertmanager.stop()
        async with probed(tmp_path, notify(alertmanager), chat=target) as daemon:
            await daemon.reaches("unhealthy")
        alertmanager.start()
        async with probed(tmp_path, notify(alertmanager), chat=target):
            began = (await until(alertmanager.firing))["ProbedUnhealthy"]["startsAt"]
            alertmanager.stop()
            alertmanager.start()  # with no memory of it
            assert (await until(alertmanager.firing))["ProbedUnhealthy"]["startsAt"] == began
        server.heal()
        async with probed(tmp_path, notify(alertmanager), chat=target):
            await until(lambda: alertmanager.firing().keys() == {"ProbedRecovered"})


async def test_each_quick_cure_is_delivered_at_default_timings(tmp_path, pager):
    with Alertmanager(tmp_path / "am", webhook=pager.url, default_timings=True) as alertmanager:
        async with FakeLlama() as server, Restarter(server.heal) as restarter:
            target = {"url": server.url, "max_restarts": 5, **restarter.config}
            async with probed(tmp_path, notify(alertmanager), chat=target) as daemon:
                for count in (1, 2, 3):
                    await daemon.reaches("healthy")
                    server.text = GARBAGE
                    await until(lambda count=count: restarter.count == count)
                await daemon.reaches("healthy")
                ids = {each.id for each in await daemon.incidents()}
                [body] = await until(lambda: pager.bodies, timeout=60)
    told = [each for each in body["alerts"] if each["status"] == "firing"]
    assert len(ids) == 3 and {each["labels"]["id"] for each in told} == ids
    assert all("was restarted" in each["annotations"]["summary"] for each in told)


async def test_a_restart_fires_until_the_next_group_interval(tmp_path, alertmanager):
    async with FakeLlama() as server, Restarter(server.heal) as restarter:
        target = {"url": server.url, **restarter.config}
        async with probed(tmp_path, notify(alertmanager), chat=target) as daemon:
            await daemon.reaches("healthy")
            server.text, broken_at = GARBAGE, time.time()
            await until(lambda: alertmanager.firing().keys() == {"ProbedRestarted"})
    ends = datetime.fromisoformat(alertmanager.firing()["ProbedRestarted"]["endsAt"])
    assert ends.timestamp() > broken_at + 330


async def test_a_test_alert_arrives(alertmanager):
    receiver = Receiver(type="alertmanager", url=alertmanager.url)
    assert await check_receiver(receiver, send=False) is None
    assert not alertmanager.firing()
    assert await check_receiver(receiver, send=True) is None
    assert alertmanager.firing().keys() == {"ProbedTest"}
