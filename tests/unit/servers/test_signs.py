"""What the core decides on: statuses, counters, failed children and llama-swap's limit."""

import asyncio
from dataclasses import replace

import pytest

from probed.model.causes import Cause
from probed.model.servers import Residence
from probed.servers.base import Ask
from probed.servers.llamacpp import SlotCounters
from tests.support.fake_servers import (
    FakeLlama,
    FakeLlamaRouter,
    FakeLlamaSwap,
    FakeOllama,
    FakeSglang,
    FakeTgi,
    FakeVllm,
    Response,
)
from tests.unit.servers.test_every_kind import only_model

pytestmark = pytest.mark.virtual_time

HELLO = Ask(prompt="Say hello in one word", max_tokens=32)
FAKES = [FakeLlama, FakeLlamaRouter, FakeLlamaSwap, FakeOllama, FakeSglang, FakeTgi, FakeVllm]


async def greet(server, ask=HELLO):
    return await server.chat(await only_model(server), ask, 30)


@pytest.mark.parametrize("where", ["error", "stream_error"])
@pytest.mark.parametrize(
    "error",
    [
        (500, "Context size has been exceeded."),
        (500, "The output does not match the expected format"),
        (500, "the current context does not support logits computation"),
        (401, "Invalid API Key"),
        (429, "slow down"),
        (502, "oops"),
    ],
)
async def test_a_fault_keeps_its_status(reach, where, error):
    async with FakeLlama(**{where: error}) as fake:
        assert (await greet(await reach(fake))).fault.status == error[0]


@pytest.mark.parametrize("status", [200, 302, 404, 503])
async def test_a_web_page_keeps_its_status(reach, status):
    async with FakeLlama() as fake:
        fake.routes[fake.chat_path] = Response("<html>Sorry</html>", status)
        assert (await greet(await reach(fake))).fault.status == status


def slot(task, decoded, prompt=0, running=True, **token):
    return {
        "id_task": task,
        "is_processing": running,
        "n_prompt_tokens_processed": prompt,
        "next_token": [{"n_decoded": decoded, **token}],
    }


@pytest.mark.parametrize(
    ("then", "now", "rises"),
    [
        (slot(1, 0), slot(2, 0), False),
        (slot(1, 7, 30), slot(2, 7, 30), False),
        (slot(1, 7, 30), slot(2, 0, 0), False),
        (slot(1, 7), slot(2, 7, running=False, has_next_token=True), False),
        (slot(1, 7, running=False), slot(1, 7, running=False), False),
        (slot(1, 7), slot(1, 8), True),
        (slot(1, 7), slot(2, 3), True),
        (slot(1, 0, 30), slot(2, 0, 20), True),
        (slot(1, 7), slot(2, 7, running=False, has_next_token=False), True),
    ],
)
def test_a_new_task_is_progress_only_if_it_did_work(then, now, rises):
    counters = SlotCounters()
    old, new = counters.read([then]).counters, counters.read([now]).counters
    assert any(new[name] > old[name] for name in new) == rises


async def test_vllms_engines_are_told_apart_if_there_are_several(reach):
    async with FakeVllm() as fake:
        server = await reach(fake)
        model = await only_model(server)
        assert (await server.progress(model, 30)).engines == {}
        fake.neighbour = True
        progress = await server.progress(model, 30)
    assert {name: each.running for name, each in progress.engines.items()} == {"0": 0, "1": 1}
    assert progress.running == 1


async def test_sglangs_ranks_are_told_apart_even_before_a_first_step(reach):
    async with FakeSglang() as fake:
        fake.routes["/metrics"] = Response(
            'sglang:realtime_tokens_total{dp_rank="0",mode="decode"} 5\n'
            'sglang:realtime_tokens_total{dp_rank="0",mode="prefill"} 2\n'
            'sglang:num_running_reqs{dp_rank="1"} 3\n'
        )
        server = await reach(fake)
        engines = (await server.progress(await only_model(server), 30)).engines
    assert [(*e.counters.values(), e.running) for e in engines.values()] == [(7, None), (0, 3)]


async def failures(server):
    return {model.name: model.failure for model in (await server.survey(30)).models}


@pytest.mark.parametrize(("wanted", "others"), [("auto", 0), ("dead", 1)])
async def test_a_routers_failed_child_is_listed(reach, wanted, others):
    async with FakeLlamaRouter() as fake:
        fake.install("dead", exit_code=134)
        survey = await (await reach(fake, model=wanted)).survey(30)
        assert (await (await reach(fake, model="smol")).survey(30)).others == 0
    dead = survey.models[-1]
    assert (dead.name, dead.residence, survey.others) == ("dead", Residence.ASLEEP, others)
    assert dead.failure.endswith("failed with exit code 134")


@pytest.mark.parametrize("exit_code", [0, 10])
async def test_a_child_that_left_cleanly_or_never_ran_is_no_failure(reach, exit_code):
    async with FakeLlamaRouter() as fake:
        fake.install("spare", exit_code=exit_code)
        assert await failures(await reach(fake)) == {"smol": ""}


async def test_a_child_killed_by_probeds_unload_is_no_failure_until_it_fails_anew(reach):
    async with FakeLlamaRouter() as fake:
        server = await reach(fake)
        model = await only_model(server)
        fake.model.exit_code = 1
        await server.unload(model, 30)
        assert await failures(server) == {}
        await server.chat(model, replace(HELLO, may_load=True), 30)
        fake.model.state = "unloaded"
        assert (await failures(server))["smol"]


@pytest.mark.parametrize(("exit_code", "failed"), [(1, False), (134, True)])
async def test_a_child_killed_to_make_room_is_no_failure(reach, exit_code, failed):
    async with FakeLlamaRouter() as fake:
        server = await reach(fake)
        await server.survey(30)
        fake.model.state, fake.model.exit_code = "unloaded", exit_code
        fake.install("next", state="loading")
        assert ["smol" in await failures(server) for _ in range(2)] == [failed] * 2


@pytest.fixture
async def swap():
    async with FakeLlama() as upstream, FakeLlamaSwap(upstreams={"smol": upstream.url}) as fake:
        fake.upstream = upstream
        yield fake


async def test_llama_swaps_429_is_the_fault_of_a_good_direct_reply(reach, swap):
    server = await reach(swap)
    assert (await greet(server)).fault is None
    swap.at_limit = True
    reply = await greet(server)
    assert (reply.fault.cause, reply.fault.status) == (Cause.OVERLOADED, 429)
    assert (reply.text, swap.chats) == ("Hello there!", [])
    assert (await server.embed(await only_model(server), HELLO, 30)).fault.status == 429
    swap.at_limit = False
    assert (await greet(server)).fault is None


async def test_the_limit_is_checked_once_a_round(reach, swap):
    server = await reach(swap)
    model = await only_model(server)
    for _ in range(3):
        await server.chat(model, HELLO, 30)
    assert swap.paths.count(swap.chat_path) == 1


@pytest.mark.parametrize("change", ["left", "another starts"])
async def test_the_check_swaps_nothing_in(reach, swap, change):
    server = await reach(swap)
    model = await only_model(server)
    if change == "left":
        swap.model.state = "unloaded"
    else:
        swap.install("next", state="loading")
    assert (await server.chat(model, HELLO, 30)).fault is None
    assert swap.chat_path not in swap.paths


@pytest.mark.parametrize(("used_s", "checks"), [(0, 0), (50, 1)])
async def test_the_checks_of_two_targets_let_a_ttl_run_out(reach, swap, used_s, checks):
    swap.model.idle_s = 60
    servers = [await reach(swap), await reach(swap)]
    for second in range(0, 300, 10):
        if second == used_s:
            swap.use()
        server = servers[second // 10 % 2]
        for model in (await server.survey(30)).models:
            await server.chat(model, HELLO, 30)
        await asyncio.sleep(10)
    assert (swap.loaded, swap.paths.count(swap.chat_path)) == ([], checks)


async def test_a_model_with_a_ttl_is_checked_when_a_user_has_just_loaded_it(reach, swap):
    swap.model.idle_s, swap.model.state = 60, "unloaded"
    server = await reach(swap)
    await server.survey(30)
    swap.use()
    swap.at_limit = True
    assert [(await greet(server)).fault.status for _ in range(2)] == [429, 429]


@pytest.mark.parametrize("kind", FAKES)
async def test_overtime_keeps_a_request_in_the_queue(reach, kind):
    async with kind(busy="moving") as fake:
        server = await reach(fake)
        asyncio.get_running_loop().call_later(70, fake.heal)
        reply = await greet(server, replace(HELLO, overtime=lambda: 30))
    assert (reply.fault, reply.text, len(fake.chats)) == (None, "Hello there!", 1)


@pytest.mark.parametrize("kind", FAKES)
async def test_enough_ends_a_reply_without_a_fault(reach, kind):
    async with kind(text=["G"] * 20, drip_s=1) as fake:
        server = await reach(fake)
        reply = await greet(server, replace(HELLO, enough=lambda so_far: len(so_far.text) >= 3))
    assert server.hang_up_is_harmless
    assert (reply.fault, reply.finish_reason, reply.text) == (None, None, "GGG")


async def test_overtime_and_enough_reach_llama_swaps_upstream(reach, swap):
    swap.upstream.busy, swap.upstream.drip_s = "moving", 1
    asyncio.get_running_loop().call_later(70, setattr, swap.upstream, "busy", None)
    ask = replace(HELLO, overtime=lambda: 30, enough=lambda so_far: bool(so_far.text))
    reply = await greet(await reach(swap), ask)
    assert (reply.fault, reply.text, len(swap.upstream.chats)) == (None, "Hello", 1)


async def test_ollamas_list_is_read_seldom_while_a_probe_is_queued(reach):
    async with FakeOllama(busy="moving") as fake:
        server = await reach(fake)
        asyncio.get_running_loop().call_later(1800, fake.heal)
        reply = await greet(server, replace(HELLO, overtime=lambda: 30))
    assert (reply.fault, reply.reloaded) == (None, False)
    assert fake.paths.count("/api/ps") < 300


async def test_only_tokens_are_progress_while_an_idle_llama_says_that_it_is_full(reach):
    async with FakeLlama(error=(500, "Context size has been exceeded.")) as fake:
        fake.routes["/metrics"] = Response(
            "llamacpp:n_decode_total 9\n"
            "llamacpp:tokens_predicted_total 4\n"
            "llamacpp:requests_processing 0\n"
        )
        server = await reach(fake)
        model = await only_model(server)
        await greet(server)
        assert (await server.progress(model, 30)).counters == {"llamacpp:tokens_predicted_total": 4}
        fake.heal()
        await greet(server)
        assert (await server.progress(model, 30)).counters["llamacpp:n_decode_total"] == 9


@pytest.mark.parametrize("busy", [None, "moving"])
async def test_probeds_own_work_is_no_progress_behind_a_refusing_llama_swap(reach, swap, busy):
    server = await reach(swap)
    swap.at_limit = True
    await greet(server)
    swap.upstream.busy = busy
    assert bool((await server.progress(await only_model(server), 30)).counters) == bool(busy)
