"""A failed rule counts only against a model that has passed before."""

import asyncio

import pytest

from tests.support.daemon import probed
from tests.support.fake_servers import FakeLlama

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


async def test_a_pass_outlives_an_upgrade_and_a_new_name_but_not_a_new_model_or_prompt(tmp_path):
    async with FakeLlama() as server:
        await first_result(tmp_path, server)
        server.text, server.version = LOOP, "2.0.0"
        assert not (await first_result(tmp_path, server)).never_passed
        assert not (await first_result(tmp_path, server, "renamed")).never_passed
        assert (await first_result(tmp_path, server, prompt="Go on")).never_passed
        server.model.digest = "another"
        assert (await first_result(tmp_path, server)).never_passed


async def test_rebaseline_forgets_a_pass(tmp_path):
    async with FakeLlama() as server, probed(tmp_path, chat={"url": server.url}) as daemon:
        await daemon.reaches("healthy")
        server.text = LOOP
        await daemon.core.rebaseline("chat")
        await asyncio.sleep(1)
        assert daemon.status().last_probe.never_passed
