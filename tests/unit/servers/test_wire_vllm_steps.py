"""The answers of vLLM 0.32.0 on CPU, as it pauses, sleeps and works, replayed byte for byte."""

from probed.model.causes import Cause
from probed.model.servers import Model, Residence
from probed.servers.base import Ask
from tests.support.recordings import look, replay

MODEL = Model(name="smollm2")
HELLO = Ask(prompt="Say hello in one word", max_tokens=8)


async def test_it_is_probed_and_has_no_corrupted_requests():
    async with replay("vllm-0.32.0-chat") as fake:
        kind, replies = await look(fake.url)
    [(model, reply)] = replies.items()
    assert (kind, model.corrupted, reply.fault) == ("vllm", 0, None)
    assert reply.text.startswith("Hello")


async def test_a_pause_is_a_sleep_with_no_timer(reach):
    async with replay("vllm-0.32.0-paused") as fake:
        [model] = (await (await reach(fake)).survey(30)).models
    assert (model.residence, model.cannot_wake, model.expires) == (Residence.ASLEEP, True, False)


async def test_a_sleep_aborts_a_reply(reach):
    async with replay("vllm-0.32.0-aborted") as fake:
        server = await reach(fake, server="vllm")
        reply = await server.chat(MODEL, HELLO, 30)
        assert (reply.finish_reason, await server.paused_during(reply, 30)) == ("abort", True)


async def test_a_first_step_reads_as_idle(reach):
    async with replay("vllm-0.32.0-long-step") as fake:
        server = await reach(fake, server="vllm")
        first, second = await server.progress(MODEL, 30), await server.progress(MODEL, 30)
    assert first == second
    assert (second.running, second.waiting, second.between_steps) == (0, 0, True)


async def test_a_killed_worker_is_a_failure_and_no_pause(reach):
    async with replay("vllm-0.32.0-worker-killed") as fake:
        server = await reach(fake, server="vllm")
        reply = await server.chat(MODEL, HELLO, 30)
        assert (reply.fault.cause, reply.fault.status) == (Cause.SERVER_ERROR, 500)
        assert not await server.paused_during(reply, 30)
