"""A sound server's users lose nothing to the proxy, at default settings."""

import asyncio
import time

import pytest

from tests.support.fake_servers import FakeLlama, FakeOllama
from tests.support.proxy import PROMPT, by_prompt, greetings, proxied, sent_by_users

pytestmark = pytest.mark.virtual_time

HELLO, GARBAGE, ODD = "Hello there!", "G" * 64, "?!"
LOOP = "and so it goes " * 30
PROSE = ["The", " harbour", " is", " calm", "."]


@pytest.mark.parametrize("text", ["4", '{"score": 4}', "rate(stars=4)"])
async def test_an_ordinary_reply_waits_for_nothing_and_brings_no_probe(behind, text):
    async with FakeOllama(idle_s=300) as server, behind(server) as (_, user):
        server.text, before = by_prompt(text, HELLO), len(greetings(server))
        for _ in range(6):
            answer = await user.ask()
            assert (answer.text, answer.took_s) == (text, 0)
            await asyncio.sleep(1)
        assert len(greetings(server)) == before


@pytest.mark.parametrize(("kind", "most"), [(FakeLlama, 5), (FakeOllama, 2)])
async def test_odd_replies_pass_at_once_and_bring_ever_fewer_probes(behind, kind, most):
    rarely = {"interval": 3600, "max_verdict_age": 3600}
    async with kind() as server, behind(server, **rarely) as (daemon, user):
        server.text, before = by_prompt(ODD, HELLO), daemon.probe_count()
        for _ in range(50):
            answer = await user.ask()
            assert (answer.text, answer.took_s) == (ODD, 0)
            await asyncio.sleep(5)
        assert daemon.probe_count() - before == most


async def test_an_odd_reply_of_a_broken_server_still_brings_the_cure(behind, unit):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.text = by_prompt(ODD, GARBAGE)
        assert (await user.ask()).text == ODD
        await asyncio.sleep(1)
        assert ((await user.ask()).text, unit.restarts) == (HELLO, 1)


async def test_garbage_is_withheld_while_odd_replies_are_muted(behind, unit):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.text = by_prompt(ODD, HELLO)
        await user.ask()
        await asyncio.sleep(1)
        server.text = GARBAGE
        assert ((await user.ask()).text, unit.restarts) == (HELLO, 1)


async def test_a_failed_rule_is_held_alone_and_for_10_s_if_no_probe_gets_through(behind):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.text, server.error = LOOP, by_prompt(None, (429, "busy"))
        held = asyncio.create_task(user.ask())
        await asyncio.sleep(1)
        assert (await user.ask("Something else")).took_s == 0
        assert ((await held).text, round(held.result().took_s)) == (LOOP, 10)


@pytest.mark.parametrize(("others_get", "held_s"), [(HELLO, 1), ("G", 120)])
async def test_only_a_reply_of_a_few_words_clears_garbage(behind, others_get, held_s):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.text = by_prompt(GARBAGE, others_get)
        server.error = lambda request: (429, "busy") if "Say hello" in request.prompt else None
        held = asyncio.create_task(user.ask())
        await asyncio.sleep(1)
        await user.ask("Something else")
        assert round((await held).took_s) == held_s


@pytest.mark.parametrize(("text", "probes"), [(PROSE, 1), ("4", 11)])
async def test_sound_replies_of_a_few_words_stand_in_for_probes_for_a_while(behind, text, probes):
    async with FakeLlama() as server, behind(server) as (daemon, user):
        server.text, before = by_prompt(text, HELLO), daemon.probe_count()
        for _ in range(33):
            await user.ask()
            await asyncio.sleep(10)
        assert daemon.probe_count() - before == probes


async def test_a_sound_stream_loses_one_token_s_time_after_another_s_loop(behind):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.text = by_prompt(LOOP, PROSE)
        server.error = lambda request: (429, "busy") if "Say hello" in request.prompt else None
        await user.ask(stream=True)
        server.drip_s = 1
        other = await user.ask("Something else", stream=True)
        assert (other.text, round(other.first_frame_s)) == ("".join(PROSE), 2)


@pytest.mark.parametrize(("text", "most"), [(LOOP, 2), (GARBAGE, 5)])
async def test_a_user_who_keeps_asking_for_repetition_soon_waits_no_more(behind, unit, text, most):
    async with FakeLlama() as server, behind(server, interval=3600) as (daemon, user):
        server.text, before, waited_s = by_prompt(text, HELLO), daemon.probe_count(), 0
        for _ in range(60):
            waited_s += (await user.ask()).took_s
            await asyncio.sleep(1)
        assert (daemon.probe_count() - before, unit.restarts) == (most, 0)
        assert waited_s < 1


async def test_a_model_that_has_never_passed_serves_its_users(tmp_path, unit):
    async with FakeOllama() as server:
        server.text, unit.on_restart = by_prompt("return x", LOOP), server.heal
        async with proxied(tmp_path, chat={"url": server.url, "unit": unit.name}) as (_, user):
            user.path, user.model = server.chat_path, server.model.name
            for _ in range(12):
                await asyncio.sleep(10)
                answer = await user.ask()
                assert (answer.text, answer.took_s) == ("return x", 0)
            assert unit.restarts == 0


@pytest.mark.parametrize(
    ("probes_get", "status"), [({"error": (500, "no template")}, 200), ({"text": GARBAGE}, 503)]
)
async def test_only_certain_garbage_blocks_such_a_model(tmp_path, probes_get, status):
    async with FakeLlama() as server:
        for name, value in probes_get.items():
            setattr(server, name, by_prompt(getattr(server.model, name), value))
        async with proxied(tmp_path, chat={"url": server.url}) as (daemon, user):
            await daemon.reaches("unhealthy")
            await asyncio.sleep(2)
            assert (await user.ask()).status == status


async def test_during_a_pause_everything_passes(behind):
    async with FakeLlama() as server, behind(server, unit=None) as (daemon, user):
        server.text = GARBAGE
        assert (await user.ask()).status == 503
        await daemon.core.pause("chat", 60)
        await asyncio.sleep(2)
        assert (await user.ask()).text == GARBAGE
        await asyncio.sleep(60)
        assert (await user.ask()).status == 503


async def test_a_request_waits_for_as_long_as_a_load_goes_on(behind, unit):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.loading, unit.started = True, time.monotonic()
        asking = asyncio.create_task(user.ask())
        await asyncio.sleep(150)
        server.loading = False
        assert ((await asking).text, unit.restarts) == (HELLO, 0)
        assert len(sent_by_users(server)) <= 2


async def test_a_drill_finds_its_gap_among_turns_that_overlap(behind, unit):
    async with FakeLlama() as server, behind(server) as (daemon, user):
        server.text, server.drip_s = by_prompt(PROSE * 2, HELLO), 0.5
        unit.on_restart, asking = lambda: None, []
        for second in range(20):
            asking.append(asyncio.create_task(user.ask(PROMPT, stream=True)))
            if second == 3:
                daemon.core.begin_drill("chat", dry_run=False)
            if second >= 3:
                daemon.core.drill("chat", call_off=False)
            await asyncio.sleep(1)
        assert unit.restarts == 1
        assert {(await each).text for each in asking} == {"".join(PROSE * 2)}
