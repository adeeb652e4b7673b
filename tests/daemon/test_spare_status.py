"""What an operator sees of the spare and of runaway replies, from the proxy's updates alone."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from probed.activity.proxy_protocol import ProxiedReply, TrafficUpdate, decode_message
from probed.cli import status_notes
from probed.config import Address, Target
from probed.model.causes import Cause
from probed.model.probes import Warn
from probed.setup.doctor.spare import check_spare
from probed.transport import Transport
from probed.web import metrics, views
from tests.support.daemon import probed, write_config
from tests.support.fake_servers import FakeLlama
from tests.support.ports import free_port

pytestmark = pytest.mark.virtual_time

RUNAWAY = ProxiedReply(model="smol", judged=True, cause=Cause.CHAR_RUN, runaway=True, status=200)
SOUND = ProxiedReply(model="smol", judged=True, sound=True, status=200)


@pytest.fixture
def watched(tmp_path, server, unit, hook):
    @asynccontextmanager
    async def watched(**keys):
        top = {"defaults": {}, "notify": [{"type": "webhook", "url": hook.url}]}
        chat = {"url": server.url, "unit": unit.name, "proxy": free_port(), **keys}
        async with probed(tmp_path, top, chat=chat) as daemon:

            async def tell(for_s=1, instance="a", replies=(), **fields):
                """As a proxy does: the replies once, and the rest every second."""
                for second in range(for_s):
                    fields["replies"] = () if second else tuple(replies)
                    update = TrafficUpdate(instance=instance, url=server.url, **fields)
                    daemon.core.proxy_update("chat", update)
                    await asyncio.sleep(1)

            async def reload(**more):
                write_config(tmp_path, {"chat": chat | more}, **top)
                await daemon.core.reload()

            await daemon.reaches("healthy")
            await tell()
            yield daemon, tell, reload

    return watched


def alerts(hook):
    return {each.json["kind"]: each.json["details"] for each in hook.requests}


def notes(daemon, *, trusted=True):
    return "\n".join(
        text for text, _ in status_notes.notes(views.target(daemon.status(), trusted), "")
    )


@pytest.mark.parametrize("each", [1, 2], ids=["streamed", "asked-twice"])
async def test_five_runaway_requests_alert_and_one_does_not(watched, hook, unit, each):
    async with watched() as (daemon, tell, _):
        await tell(60, replies=[RUNAWAY] * each)
        assert not alerts(hook)
        for _ in range(4):
            await tell(35, replies=[SOUND] * 10 + [RUNAWAY] * each)
        [(kind, details)] = alerts(hook).items()
        assert kind == "spike"
        assert "runaway replies" in details["warning"]
        assert "start that one afresh" in details["advice"]
        assert daemon.status().ok
        await tell(2, replies=[SOUND] * 200)
        assert Warn.SPIKE not in daemon.status().warnings
    assert not unit.restarts


async def test_runaways_of_a_broken_server_are_left_to_its_outage(watched, server, hook, unit):
    async with watched() as (_, tell, _):
        server.text = "G" * 40
        await tell(90, replies=[RUNAWAY] * 8)
    assert unit.restarts
    assert "spike" not in alerts(hook)


async def test_a_spare_is_seen_to_stand_in_until_the_server_is_back(watched, server, hook):
    async with watched(fallback=free_port(), unit=None) as (daemon, tell, _):
        assert "the spare is not in use" in notes(daemon)
        server.error = (500, "boom")
        await daemon.reaches("suspect")
        await tell(30, spared=3, continued=1)
        assert "the spare is standing in; requests it has answered: 3" in notes(daemon)
        assert alerts(hook)["unhealthy"]["spare"] == "standing in"
        shown = b"".join(metrics.render(await daemon.core.snapshot())).decode()
        assert 'probed_spare_state{state="standing_in",target="chat"} 1' in shown
        assert 'probed_proxy_spared_total{target="chat"} 3' in shown
        assert 'probed_proxy_continued_total{target="chat"} 1' in shown

        await tell(spared=3, spare_problem="no connection")
        assert "failed its latest request: no connection" in notes(daemon)
        assert "failed its latest request" in notes(daemon, trusted=False)
        server.heal()
        await tell(60, spared=4)
        assert "not in use; requests it has answered: 4" in notes(daemon)


async def test_the_counts_outlast_a_restart_of_the_proxy(watched):
    async with watched(fallback=free_port()) as (daemon, tell, _):
        await tell(2, spared=5, continued=2)
        await tell(instance="b", spared=1)
        await tell(2, spared=6, continued=3, draining=True, spare_problem="long ago")
        proxy = daemon.status().proxy
        assert (proxy.spared, proxy.continued, proxy.spare_problem) == (7, 3, "")


async def test_a_reload_applies_the_keys_and_keeps_the_evidence(watched, server):
    async with watched(unit=None) as (daemon, tell, reload):
        assert "spare" not in notes(daemon)
        server.error = (500, "boom")
        await tell(60)
        await reload(fallback=free_port(), end_loops=True, tool_probe=True)
        assert (daemon.status().state, daemon.status().proxy.spare) == ("unhealthy", "idle")


async def test_doctor_takes_another_probed_s_proxy_for_a_spare(behind, server):
    async with FakeLlama() as own, behind(server) as (_, user), Transport() as transport:
        spare = Address(port=user.port).url
        target = Target(name="chat", url=own.url, proxy=Address(port=free_port()), fallback=spare)
        sound = await check_spare(target, None, {}, transport, ask=True)
        assert not any(each.grade for each in sound)
        assert "Hello" in sound[-1].detail
        server.text = "G" * 40
        broken = await check_spare(target, None, {}, transport, ask=True)
        assert broken[-1].grade


def test_the_spare_s_problem_is_one_short_line():
    update = {"instance": "a", "url": "", "spare_problem": "\x1b\n" + "x" * 10_000}
    problem = decode_message({"targets": {"chat": update}}).targets["chat"].spare_problem
    assert problem.isprintable()
    assert len(problem) < 300
