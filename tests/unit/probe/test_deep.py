import asyncio
import json

import pytest

from probed.model.causes import Cause
from probed.model.probes import Warn
from probed.model.servers import Model
from probed.model.traffic import RequestShape
from probed.model.units import Run
from probed.probe.followups.deep import SHAPED_GAP_S, SHAPED_WAIT_S, shaped_trials
from probed.probe.request import SwappedOut
from tests.support.pretend import LOOP, Watch, fails, on_follow_ups, says

HOUR = 3600
SLASHES = says("/" * 32)
SETTINGS = [{"recall_tokens": 8000}, {"long_reply_tokens": 600}, {"parallel_probes": 4}]


class Faulty:
    """In front of a pretend model: `bad` comes only for a long prompt or reply, or in company."""

    def __init__(self, watch):
        self.bad, self.swaps, self._open = None, False, []
        self._model, self._answer = watch.send, type(watch.send).__call__
        watch.send.__class__ = type("Wrapped", (type(watch.send),), {"__call__": self._call})

    async def _call(self, ask):
        self._open.append(ask)
        await asyncio.sleep(0)
        others = [each for each in self._open if each is not ask]
        await asyncio.sleep(0)
        self._open.remove(ask)
        reply = await self._answer(self._model, others[0] if others and self.swaps else ask)
        deep = others or len(ask.prompt) > 2000 or ask.max_tokens > 300
        return self.bad if deep and self.bad else reply


def deep(watch):
    return [ask for ask in watch.asks if ask.deep]


def follow(watch, **shape):
    watch.models.deep("smol").schedule_shaped(
        RequestShape(**shape), watch.model.context_length, watch.now
    )


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("bad", [SLASHES, says(LOOP), fails(Cause.SERVER_ERROR)])
async def test_a_deep_probe_that_used_to_pass_fails_until_it_passes_again(settings, bad):
    watch = await Watch(**settings).settle()
    fault = Faulty(watch)
    fault.bad = bad
    assert (await watch.probe()).cause is None
    assert (await watch.probe(HOUR)).cause is Cause.WRONG_ANSWER
    watch.idle = False  # confirming waits for nobody
    assert (await watch.probe(1)).cause is Cause.WRONG_ANSWER

    watch.run, fault.bad = Run("second", by_probed=True), fails(Cause.TIMEOUT)
    assert (await watch.probe()).cause is Cause.OVERLOADED
    fault.bad = None
    assert (await watch.probe()).cause is None


@pytest.mark.parametrize("settings", SETTINGS)
async def test_garbage_that_has_never_passed_warns_and_is_asked_for_hourly(settings):
    watch = Watch(**settings)
    fault = Faulty(watch)
    fault.bad = SLASHES
    for result in await watch.probes(12):
        assert (result.cause, list(result.warnings)) == (None, [Warn.DEEP])
    assert "////" in result.warnings[Warn.DEEP]
    assert not deep(watch)
    fault.bad = None
    assert (await watch.probe(HOUR)).warnings == {}


async def test_swapped_answers_are_a_fault():
    watch = await Watch(parallel_probes=2).settle()
    Faulty(watch).swaps = True
    result = await watch.probe(HOUR)
    assert result.cause is Cause.WRONG_ANSWER
    assert "2 requests at once" in result.detail


@pytest.mark.parametrize("reply", [says("I do not know."), says(LOOP)])
async def test_a_question_that_does_no_better_alone_says_nothing_about_company(reply):
    watch = await Watch(parallel_probes=4).settle()
    watch.send.quirk = lambda ask: reply if ask.deep else None
    result = await watch.probe(HOUR)
    assert (result.cause, result.warnings) == (None, {})


async def test_an_essay_that_loops_only_at_temperature_0_is_sound():
    watch = await Watch(long_reply_tokens=600).settle()
    watch.send.quirk = lambda ask: says(LOOP) if ask.deep and not ask.temperature else None
    result = await watch.probe(HOUR)
    assert (result.cause, result.warnings, len(deep(watch))) == (None, {}, 2)


@pytest.mark.parametrize("settings", SETTINGS)
async def test_a_deep_probe_waits_for_an_idle_server(settings):
    watch = Watch(**settings)
    watch.idle = False
    await watch.probe()
    assert not deep(watch)
    watch.idle = True
    await watch.probe()
    assert deep(watch)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("cause", [Cause.RESET, Cause.TIMEOUT])
async def test_what_crashes_or_hangs_the_server_is_not_sent_at_every_start(settings, cause):
    watch = await Watch(**settings).settle()
    Faulty(watch).bad = fails(cause)
    result = await watch.probe(HOUR)
    assert (result.cause, Warn.DEEP in result.warnings) == (None, cause is Cause.RESET)
    for watch.run in (Run("second"), Run("third", by_probed=True)):
        await watch.probe()
        assert not deep(watch)


@pytest.mark.parametrize("shape", [{"prompt_tokens": 3000}, {"reply_tokens": 500}, {"parallel": 3}])
@pytest.mark.parametrize("afterwards", [Cause.SERVER_ERROR, Cause.REFUSED, Cause.LOADING])
async def test_an_error_that_may_have_killed_the_engine_is_not_risked_again(shape, afterwards):
    watch = await Watch().settle()
    causes = [Cause.SERVER_ERROR]
    watch.send.quirk = lambda ask: (
        fails(causes.pop() if causes else afterwards) if ask.deep else None
    )
    follow(watch, **shape)
    assert Warn.DEEP in (await watch.probe()).warnings
    watch.run = Run("second", by_probed=True)
    for after in (1, HOUR, 1):
        follow(watch, **shape)
        await watch.probe(after)
        assert not deep(watch)


async def test_a_confirmation_that_keeps_hanging_becomes_a_warning():
    watch = await Watch(recall_tokens=8000).settle()
    fault = Faulty(watch)
    fault.bad = SLASHES
    await watch.probe(HOUR)
    fault.bad = fails(Cause.TIMEOUT)
    results = await watch.probes(3)
    assert [each.cause for each in results] == [Cause.OVERLOADED, None, None]
    assert (list(results[-1].warnings), deep(watch)) == ([Warn.DEEP], [])


async def test_parallel_requests_raise_what_one_would():
    def swapped_out(ask):
        if ask.deep:
            raise SwappedOut

    watch = Watch(parallel_probes=3)
    watch.send.quirk = swapped_out
    with pytest.raises(SwappedOut):
        await watch.probe()


@pytest.mark.parametrize("passes", [0, 2])
async def test_a_wrong_answer_counts_only_once_the_model_has_passed_reliably(passes):
    watch = Watch(recall_tokens=8000)
    await watch.probes(passes)
    watch.send.knows.remove("recall")
    for after in (1, 1, HOUR):
        result = await watch.probe(after)
        assert (result.cause, result.warnings) == (None, {})
        assert "does not pass with a prompt of 8,000 tokens" in result.advice


async def test_no_two_long_prompts_share_a_cached_prefix():
    watch = await Watch(recall_tokens=8000).settle()
    watch.send.knows.remove("recall")
    assert (await watch.probe(HOUR)).cause is Cause.WRONG_ANSWER
    first, second = deep(watch)
    assert first.prompt[:12] != second.prompt[:12]


async def test_recall_must_be_passed_anew_after_a_foreign_start():
    watch = await Watch(recall_tokens=8000).settle()
    watch.run, watch.send.knows = Run("second"), set()
    assert (await watch.probe()).cause is None


async def test_the_passes_that_the_first_release_stored_still_count():
    watch = await Watch(recall_tokens=8000).settle()
    [(key, page)] = [item for item in watch.memory.pages.items() if item[0][0] == "baseline"]
    stored = json.loads(page)
    del stored["record"]["deep_passes"]
    stored["record"]["recalls"] = 3
    watch.memory.pages[key] = json.dumps(stored)
    watch.restart_probed()
    watch.send.knows.remove("recall")
    assert (await watch.probe()).cause is Cause.WRONG_ANSWER


async def test_an_unanswered_long_prompt_is_no_failure_and_is_not_repeated():
    watch = await Watch(recall_tokens=8000).settle()
    watch.send.quirk = on_follow_ups(fails(Cause.TIMEOUT))
    assert (await watch.probe(HOUR)).cause is None
    await watch.probe()
    assert not deep(watch)


@pytest.mark.parametrize("key", ["recall_tokens", "long_reply_tokens"])
async def test_what_the_context_cannot_hold_is_not_asked_for(key):
    watch = Watch(**{key: 8000})
    watch.model = Model(name="smol", context_length=4096)
    assert f"lower {key}" in (await watch.probe()).advice
    assert not deep(watch)


async def test_a_deep_interval_of_0_sends_none():
    watch = await Watch(recall_tokens=8000, deep_interval=0).settle()
    follow(watch, prompt_tokens=5000)
    await watch.probe(HOUR)
    assert not deep(watch)


@pytest.mark.parametrize(
    ("shape", "context", "sizes"),
    [
        ((100, 20, 1), None, []),
        ((3000, 300, 3), None, [2048, 256, 3]),
        ((4096, 0, 0), None, [3072]),
        ((10**9, 10**9, 10**9), None, [32_768, 2048, 16]),
        ((3000, 3000, 0), 2048, [1536, 1536]),
        ((3000, 0, 0), 512, []),
    ],
)
def test_a_shape_is_followed_within_bounds(shape, context, sizes):
    shape = RequestShape(prompt_tokens=shape[0], reply_tokens=shape[1], parallel=shape[2])
    assert [trial.size for trial in shaped_trials(shape, context)] == sizes


@pytest.mark.parametrize("shape", [{"prompt_tokens": 3000}, {"reply_tokens": 500}, {"parallel": 3}])
@pytest.mark.parametrize("passed_before", [False, True])
async def test_a_bad_reply_brings_a_probe_of_its_shape(shape, passed_before):
    watch = await Watch().settle()
    fault = Faulty(watch)
    if passed_before:
        follow(watch, **shape)
        assert (await watch.probe()).warnings == {}
        await watch.probe(HOUR)
        assert not deep(watch)
    fault.bad = SLASHES
    follow(watch, **shape)
    for result in await watch.probes(3):
        assert result.cause is (Cause.WRONG_ANSWER if passed_before else None)
        assert (Warn.DEEP in result.warnings) is not passed_before
    fault.bad = None
    result = await watch.probe(HOUR)
    assert (result.cause, result.warnings) == (None, {})


async def test_users_cannot_bring_shaped_probes_at_will():
    watch, sent = await Watch().settle(), 0
    for _ in range(20):
        follow(watch, prompt_tokens=3000)
        await watch.probe(SHAPED_GAP_S / 10)
        sent += len(deep(watch))
    assert sent == 2


async def test_a_shape_that_crashed_the_server_is_not_sent_again():
    watch = await Watch().settle()
    Faulty(watch).bad = fails(Cause.RESET)
    follow(watch, prompt_tokens=3000)
    assert Warn.DEEP in (await watch.probe()).warnings
    for _ in range(2):
        assert (await watch.probe(HOUR)).warnings == {}
        assert not deep(watch)
        follow(watch, prompt_tokens=9000)


async def test_a_shape_is_dropped_if_no_idle_moment_comes():
    watch = await Watch().settle()
    follow(watch, prompt_tokens=3000)
    await watch.probe(SHAPED_WAIT_S + 1)
    assert not deep(watch)
