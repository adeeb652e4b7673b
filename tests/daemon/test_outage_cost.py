"""An outage in `/report` has exactly the figures that the users of the real proxy met."""

import asyncio
from dataclasses import asdict

import pytest

from probed.model.traffic import Cost
from probed.model.units import Phase
from tests.daemon.test_outages import outages
from tests.daemon.test_proxy_continuing import TOKEN_S, crash
from tests.support.fake_servers import FakeLlama
from tests.support.proxy import by_prompt
from tests.support.speaker import HELLO, STORY, TOKENS, speaks, starts_anew

pytestmark = pytest.mark.virtual_time

GARBAGE, SPARE = ["."] * 16, "Greetings from the spare."


async def ask(user, count, *, every_s=2):
    """Streams and whole replies by turns, none waiting for the one before."""
    asking = []
    for number in range(count):
        asking.append(asyncio.create_task(user.ask(stream=bool(number % 2))))
        await asyncio.sleep(every_s)
    return await asyncio.gather(*asking)


async def only_outage_cost(daemon, user, **figures):
    """Sound requests after it add nothing."""
    await daemon.reaches("healthy")
    await asyncio.sleep(1)
    await ask(user, 3)
    await asyncio.sleep(120)
    assert await outages(daemon, "cost") == [(asdict(Cost(**figures)) | {"partial": False},)]


async def test_those_who_wait_for_a_restart(behind, server, unit):
    async with behind(server) as (daemon, user):
        server.text = by_prompt(STORY, HELLO)
        await ask(user, 40, every_s=5)  # these stand in for probes
        server.text, unit.restart_s = GARBAGE, 20
        answers = await ask(user, 5)
        assert all(each.text == HELLO and each.took_s > 10 for each in answers)
        await only_outage_cost(daemon, user, requests=5, waited=5)


async def test_those_who_go_to_the_spare(behind, server, unit):
    async with FakeLlama(text=SPARE) as spare, behind(server, fallback=spare.url) as (daemon, user):
        await ask(user, 3)
        server.text, unit.restart_s = GARBAGE, 20
        assert [each.text for each in await ask(user, 5)] == [SPARE] * 5
        # Garbage alone sends nobody to the spare, so the first waits for a probe.
        await only_outage_cost(daemon, user, requests=5, waited=1, spared=5)


async def test_those_who_get_garbage_in_a_pause(behind, server):
    async with behind(server) as (daemon, user):
        await daemon.core.pause("chat", 3600)
        await ask(user, 3)
        server.text = GARBAGE
        assert [each.text for each in await ask(user, 6)] == ["".join(GARBAGE)] * 6
        await daemon.reaches("unhealthy")
        server.heal()
        daemon.core.probe("chat")
        await only_outage_cost(daemon, user, requests=6, garbage=6)


async def test_one_who_meets_several_things_is_one_request(behind, server, unit):
    async with behind(server) as (daemon, user):
        await ask(user, 3)
        loop = [" and so it goes"] * 30
        server.text, server.drip_s = by_prompt([*TOKENS, *loop], loop), 0.02
        answer = await user.ask(stream=True)
        assert answer.error and "".join(loop[:8]) in answer.text
        await only_outage_cost(daemon, user, requests=1, garbage=1, waited=1, refused=1)


async def test_those_who_are_refused(behind, server, unit):
    async with behind(server) as (daemon, user):
        await server.stop()
        unit.phase = Phase.STOPPED
        daemon.core.probe("chat")
        await daemon.reaches("stopped")
        await asyncio.sleep(2)
        assert [each.status for each in await ask(user, 4)] == [503] * 4
        await server.start()
        unit.phase = Phase.RUNNING
        daemon.core.probe("chat")
        await only_outage_cost(daemon, user, requests=4, refused=4)


@pytest.mark.parametrize("model", [speaks, starts_anew])
async def test_a_stream_from_before_the_last_good_probe_that_a_crash_cuts(behind, unit, model):
    async with FakeLlama(text=model) as server, behind(server) as (daemon, user):
        server.drip_s = TOKEN_S
        asking = asyncio.create_task(user.ask(stream=True))
        await asyncio.sleep(0.5)
        daemon.core.probe("chat")
        await crash(server, unit, after_tokens=20, down_s=8)
        answer, goes_on = await asking, model is speaks
        assert (answer.text == STORY, answer.error is None) == (goes_on, goes_on)
        await only_outage_cost(daemon, user, requests=1, waited=1, refused=int(not goes_on))


async def test_a_later_user_s_error_is_not_the_outage_s(behind, server):
    async with behind(server) as (daemon, user):
        await server.stop()
        daemon.core.probe("chat")
        await asyncio.sleep(2)
        asking = asyncio.create_task(user.ask())
        await asyncio.sleep(2)
        await server.start()
        assert (await asking).text == HELLO
        await daemon.reaches("healthy")
        await asyncio.sleep(60)
        server.error = by_prompt((500, "your template is odd"), None)
        assert (await user.ask()).status == 500
        server.error = None
        await only_outage_cost(daemon, user, requests=1, waited=1)
