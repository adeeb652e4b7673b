"""A bug in probed is no all-clear, and one in its reporting stops no restart."""

import pytest

from tests.support.daemon import Restarter, probed
from tests.support.fake_servers import FakeLlama, HttpServer, Response
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time


def bug(*_, **__):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    "where",
    [
        "probed.probe.round.Prober.round",
        "probed.daemon.target.judge",
        "probed.control.kinds.CommandControl.status",
    ],
)
async def test_a_target_whose_every_round_raises_is_not_ok(tmp_path, monkeypatch, caplog, where):
    async with FakeLlama() as server, HttpServer({"*": Response()}) as hook, Restarter() as never:
        top = {"notify": [{"type": "webhook", "url": hook.url}]}
        async with probed(tmp_path, top, chat={"url": server.url, **never.config}) as daemon:
            await daemon.probes(1)
            with monkeypatch.context() as patch:
                patch.setattr(where, bug)
                await until(lambda: hook.requests)
                snapshot = await daemon.core.snapshot()
                assert (snapshot.ok, daemon.core.alive()) == (False, False)
            await daemon.reaches("healthy")
            assert daemon.core.alive()
    assert "a bug in probed" in snapshot.problems[0]
    assert "a bug in probed" in str(hook.requests[0].json)
    assert (caplog.text.count("Traceback"), never.count) == (1, 0)


@pytest.mark.parametrize(
    "where",
    [
        "probed.daemon.report.log.status_changed",
        "probed.daemon.report.log.attempt_began",
        "probed.notify.Notifier.observe",
        "probed.probe.round.Prober.evidence",
    ],
)
async def test_a_bug_in_reporting_stops_no_restart(tmp_path, monkeypatch, caplog, where):
    monkeypatch.setattr(where, bug)
    async with FakeLlama(text="G" * 30) as server, Restarter(server.heal) as restarter:
        chat = {"url": server.url, "grace": 0, **restarter.config}
        async with probed(tmp_path, chat=chat) as daemon:
            await daemon.reaches("healthy", restarts=1)
            await daemon.probes(1)
            [incident] = await daemon.incidents()
    assert (incident.outcome, restarter.count) == ("cured", 1)
    assert "a bug in probed" in caplog.text
