"""A failed rule counts only against a model that has passed before."""

import asyncio

import pytest

from tests.support.daemon import probed
from tests.support.fake_servers import FakeLlama, FakeLlamaSwap, FakeOllama
from tests.support.pretend import Watch, says

pytestmark = pytest.mark.virtual_time

LOOP, FLOOD = "and so it goes " * 30, "G" * 30


async def first_result(folder, server, name="chat", **settings):
    async with probed(folder, **{name: {"url": server.url, **settings}}) as daemon:
        return (await daemon.shows(lambda status: status.last_probe)).last_probe


@pytest.mark.parametrize(
    ("fault", "certain"),
    [
        ({"text": LOOP}, False),
        ({"text": FLOOD}, True),
        ({"text": LOOP, "logprob": None}, True),
        ({"error": (500, "oops")}, False),
        ({"loading": True}, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("passed", [False, True])
async def test_every_failure_says_whether_the_model_has_passed(tmp_path, fault, certain, passed):
    async with FakeLlama() as server:
        if passed:
            await first_result(tmp_path, server)
        for name, value in fault.items():
            setattr(server, name, value)
        result = await first_result(tmp_path, server)
    assert result.cause
    assert (result.never_passed, result.certain) == (not passed, certain)


async def test_a_pass_outlives_an_upgrade_and_a_new_name_or_request_but_not_a_new_model(tmp_path):
    async with FakeLlama() as server:
        await first_result(tmp_path, server)
        server.text, server.version = LOOP, "2.0.0"
        assert not (await first_result(tmp_path, server)).never_passed
        assert not (await first_result(tmp_path, server, "renamed")).never_passed
        assert not (await first_result(tmp_path, server, max_tokens=20)).never_passed
        server.model.digest = "another"
        assert (await first_result(tmp_path, server)).never_passed


async def test_a_pass_follows_its_target_to_a_new_port_and_no_other_target(tmp_path):
    async with FakeLlama() as server, FakeLlama(text=LOOP) as moved:
        await first_result(tmp_path, server)
        assert not (await first_result(tmp_path, moved)).never_passed
        assert (await first_result(tmp_path, moved, "other")).never_passed


async def test_new_weights_that_loop_too_do_not_close_an_outage(watch, server, hook):
    async with watch(server, unit=None) as daemon:
        await daemon.reaches("healthy")
        server.text = LOOP
        await asyncio.sleep(120)
    server.model.digest = "another"
    async with watch(server, unit=None):
        await asyncio.sleep(600)
        assert alerts(hook) == ["unhealthy", "never_passed"]
        server.text = "Hello!"
        await asyncio.sleep(60)
        assert "recovered" in alerts(hook)


async def test_rebaseline_does_not_close_an_outage(watch, server, hook):
    async with watch(server, unit=None) as daemon:
        await daemon.reaches("healthy")
        server.text = LOOP
        await asyncio.sleep(120)
        await daemon.core.rebaseline("chat")
        await asyncio.sleep(600)
        assert not daemon.status().takes_traffic
        assert alerts(hook) == ["unhealthy"]


def alerts(hook):
    return [request.json["kind"] for request in hook.requests]


@pytest.fixture
def watch(tmp_path, unit, hook):
    top = {"defaults": {}, "notify": [{"type": "webhook", "url": hook.url}]}
    return lambda server, **more: probed(
        tmp_path, top, chat={"url": server.url, "unit": unit.name, **more}
    )


@pytest.mark.parametrize("kind", [FakeLlama, FakeOllama])
@pytest.mark.parametrize("text", [LOOP, "", " ", "\n"], ids=repr)
async def test_a_completion_model_or_a_tidier_that_answers_a_blank_is_told_of_and_left_alone(
    watch, unit, hook, kind, text
):
    async with kind(text=text) as server, watch(server) as daemon:
        await asyncio.sleep(120)
        status = daemon.status()
        assert (status.state, status.ok, status.takes_traffic) == ("misconfigured", False, True)
        assert "may not be a chat model" in status.reason
        assert (unit.restarts, alerts(hook)) == (0, ["never_passed"])


@pytest.mark.parametrize("kind", [FakeLlama, FakeOllama])
@pytest.mark.parametrize(
    "text",
    [
        "<0x0A><0x0A>Hello<0x0A><0x0A><0x0A><0x0A>",
        "[UNK_BYTE_0xe29681▁Hello]Hello[UNK_BYTE_0xe29681▁!]![UNK_BYTE_0x0a]",
        "ĊĊĊĊHelloĠthereĊĊĊĊĊĊĊĊĊĊĊĊ",
        "\ufffd\ufffd\ufffd\ufffdHello\ufffd\ufffd\ufffd\ufffd",
    ],
    ids=ascii,
)
async def test_byte_markers_around_a_greeting_restart_nothing(watch, unit, kind, text):
    async with kind(text=text) as server, watch(server) as daemon:
        await asyncio.sleep(700)
        status = daemon.status()
        assert (unit.restarts, status.takes_traffic) == (0, True)
        assert status.state == "healthy" or "may not be a chat model" in status.reason


async def test_certain_garbage_restarts_a_model_that_has_never_passed(watch, server, unit):
    server.text = FLOOD
    async with watch(server) as daemon:
        await daemon.reaches("healthy", restarts=1)


async def test_a_failed_rule_restarts_a_model_that_passed_for_an_earlier_probed(watch, server):
    async with watch(server) as daemon:
        await daemon.reaches("healthy")
    server.text = LOOP
    async with watch(server) as daemon:
        await daemon.reaches("healthy", restarts=1)


async def test_a_completion_server_that_fails_is_healed_each_time(watch, server, unit, hook):
    server.text, unit.on_restart = LOOP, lambda: setattr(server, "error", None)
    async with watch(server, max_restarts=1, restart_window=400) as daemon:
        for restarts in range(1, 4):
            await asyncio.sleep(500)  # for the last cure to hold
            assert daemon.status().state == "misconfigured"
            server.error = (500, "oops")
            await asyncio.sleep(60)
            assert unit.restarts == restarts
    assert alerts(hook).count("unhealthy") == 3  # so each was closed


async def test_another_model_of_its_target_is_healed_as_ever(watch, unit, hook):
    async with FakeLlamaSwap("base", "chat") as server:
        chat = server.models["chat"]
        server.models["base"].text, unit.on_restart = LOOP, chat.heal
        chat.heals_on_unload = True
        async with watch(server) as daemon:
            status = await daemon.reaches("healthy")
            assert '"base": it has never passed' in status.warnings["never_passed"]
            chat.text = LOOP
            await asyncio.sleep(45)
            [incident] = await daemon.incidents()
            assert incident.model == "chat"
            server.use("chat")
            await asyncio.sleep(60)
            assert daemon.status().state == "healthy"
    assert alerts(hook) == ["never_passed", "unhealthy", "restarted", "recovered"]


WORDY = "Certainly, there are many ways in which one could open a friendly talk, and among"


@pytest.mark.parametrize("sampled", [False, True])
async def test_a_wordy_reply_is_a_pass_unless_it_needed_sampling(sampled):
    def wordy(ask):
        return says(LOOP if sampled and not ask.temperature else WORDY, finish_reason="length")

    watch = Watch()
    watch.send.quirk = wordy
    assert [result.cause for result in await watch.probes(3)] == ["loop" if sampled else None] * 3
    assert watch.models.never_passed("smol") == sampled
