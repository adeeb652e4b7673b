"""The tool probe: when it is sent, and what each way of missing the call leads to."""

import pytest

from probed.model.causes import Cause, Fault
from probed.model.probes import Warn
from probed.model.servers import Model
from probed.model.units import Run
from probed.probe.followups.deep import ONCE_AGAIN_S
from probed.reply.reader import Call
from tests.support.pretend import LOOP, SHRUG, Watch, fails, says
from tests.unit.probe.test_deep import HOUR, SLASHES

pytestmark = pytest.mark.virtual_time


def calls(arguments='{"city": "Paris"}', *names, text="", **fields):
    usual = {"non_text": True, "finish_reason": "tool_calls", "logprobs": False}
    made = tuple(Call(name, arguments) for name in names or ["get_weather"])
    return says(text, calls=made, **usual | fields)


WRITTEN = '{"name": "get_weather", "arguments": {"city": "Paris"}}'
MARKED = (
    "<|start|>assistant<|channel|>commentary to=functions.get_weather <|constrain|>json"
    '<|message|>{"city": "Paris"}<|call|>'
)
MISSES = {
    "called no tool, and replied": says(SHRUG),
    "called no tool": says(""),
    'plain text: "<tool_call>': says(f"<tool_call>\n{WRITTEN}\n</tool_call>"),
    'plain text: "<|start|>': says(MARKED),
    'called "search"': calls('{"city": "Paris"}', "search"),
    "not valid JSON": calls('{"city": "Paris"'),
    "are not valid": calls('{"city": "Paris"}}'),
    "do not name the city": calls("{}"),
    "does not support tools": fails(Cause.BAD_REQUEST, "it does not support tools"),
    "requires --jinja": fails(Cause.SERVER_ERROR, "tools param requires --jinja flag"),
    "bad grammar": fails(Cause.GRAMMAR, "bad grammar"),
}
GARBAGE = [
    SLASHES,
    says("<|im_start|>" * 20),
    calls(text="/" * 64),
    calls('{"city": "' + "!" * 100, finish_reason="length"),
    calls('{"city": "' + "Paris " * 60 + '"}'),
]


def answer(watch, *replies):
    """Answer tool requests with these in turn, and then with the last."""
    queue = list(replies)

    def quirk(ask):
        return (queue.pop(0) if len(queue) > 1 else queue[0]) if ask.tools else None

    watch.send.quirk = quirk


def sent(watch):
    return sum(bool(ask.tools) for ask in watch.asks)


async def calling(reply=None, **settings):
    """A settled model whose users call tools."""
    watch = Watch(**settings)
    watch.tools = True
    answer(watch, reply or calls())
    return await watch.settle()


def outcome(result):
    return result.cause, list(result.warnings)


@pytest.mark.parametrize(
    ("settings", "users_call", "expected"),
    [
        ({}, False, 0),
        ({}, True, 3),
        ({"tool_probe": True}, False, 3),
        ({"tool_probe": False}, True, 0),
        ({"tool_probe": True, "deep_interval": 0}, True, 0),
        ({"deep_interval": 0}, True, 0),
    ],
)
async def test_it_is_sent_if_asked_for_or_once_users_call_tools(settings, users_call, expected):
    watch, count = Watch(**settings), 0
    watch.tools = users_call
    answer(watch, calls())
    for _ in range(20):
        result = await watch.probe()
        count += sent(watch)
    assert (count, outcome(result), result.advice) == (expected, (None, []), "")
    await watch.probe(HOUR)
    assert sent(watch) == bool(expected)


@pytest.mark.parametrize(
    "reply",
    [
        calls(text="Let me look that up."),
        calls('{"city":"paris, France"}', reasoning="The user wants the weather."),
        calls('{"city": "Paris"}', "get_weather", "get_weather"),
    ],
)
async def test_any_usable_call_passes(reply):
    watch = await calling()
    answer(watch, reply)
    result = await watch.probe(HOUR)
    assert (sent(watch), outcome(result), result.advice) == (1, (None, []), "")


@pytest.mark.parametrize("words", MISSES)
async def test_a_model_that_used_to_make_the_call_warns_until_it_makes_it_again(words):
    watch = await calling()
    answer(watch, MISSES[words])
    for after in (HOUR, 30, 30, ONCE_AGAIN_S, HOUR):
        result = await watch.probe(after)
        assert (*outcome(result), result.fatal_warning) == (None, [Warn.TOOLS], None)
        assert words in result.warnings[Warn.TOOLS]
    answer(watch, calls())
    assert outcome(await watch.probe(ONCE_AGAIN_S)) == (None, [])


@pytest.mark.parametrize("reply", [*MISSES.values(), says(LOOP)])
async def test_a_model_that_never_made_the_call_only_gets_advice(reply):
    watch = await calling(reply)
    result = await watch.probe(HOUR)
    assert outcome(result) == (None, [])
    assert "it does not pass with a tool call" in result.advice
    await watch.probe(ONCE_AGAIN_S)
    assert not sent(watch)


@pytest.mark.parametrize("reply", MISSES.values())
async def test_one_miss_is_no_warning(reply):
    watch = await calling()
    answer(watch, reply, calls())
    result = await watch.probe(HOUR)
    assert (sent(watch), outcome(result), result.advice) == (2, (None, []), "")


@pytest.mark.parametrize(
    "reply",
    [fails(Cause.OVERLOADED), says("", reasoning="Let me see.", finish_reason="length")],
)
async def test_a_reply_that_says_nothing_about_tools_is_no_warning(reply):
    watch = await calling()
    answer(watch, reply)
    for _ in range(3):
        assert outcome(await watch.probe(HOUR)) == (None, [])


@pytest.mark.parametrize("reply", GARBAGE)
async def test_garbage_is_a_failure_where_the_call_used_to_pass(reply):
    watch = await calling()
    answer(watch, reply)
    for after in (HOUR, 1, 1):
        result = await watch.probe(after)
        assert (result.cause, result.only_deep) == (Cause.WRONG_ANSWER, True)
    watch.run = Run("second", by_probed=True)
    answer(watch, calls())
    assert (outcome(await watch.probe()), sent(watch)) == ((None, []), 1)


@pytest.mark.parametrize("reply", GARBAGE[:4])
async def test_garbage_only_warns_where_it_never_passed(reply):
    watch = await calling(reply)
    assert outcome(await watch.probe(HOUR)) == (None, [Warn.DEEP])


@pytest.mark.parametrize(
    ("change", "warns"),
    [
        (Watch.restart_probed, True),
        (lambda watch: setattr(watch, "run", Run("with other flags")), True),
        (lambda watch: setattr(watch, "version", "2"), True),
        (lambda watch: setattr(watch, "model", Model(name="smol", digest="new")), False),
        (lambda watch: watch.models.rebaseline(), False),
    ],
)
async def test_the_call_is_expected_until_the_model_changes(change, warns):
    watch = await calling()
    watch.model = Model(name="smol", digest="old")
    await watch.probe()
    change(watch)
    answer(watch, says(SHRUG))
    assert (Warn.TOOLS in (await watch.probe()).warnings) is warns


async def test_under_restart_on_each_probe_tests_it_anew():
    watch = await calling(restart_on=frozenset({Warn.TOOLS}))
    answer(watch, says(SHRUG))
    for after in (HOUR, 1):
        assert (await watch.probe(after)).fatal_warning is Warn.TOOLS
        assert sent(watch)
    answer(watch, calls())
    assert (await watch.probe(1)).fatal_warning is None


@pytest.mark.parametrize("state", [{"idle": False}, {"tools": False}])
async def test_it_waits_while_it_would_disturb(state):
    watch = await calling()
    vars(watch).update(state)
    await watch.probe(HOUR)
    assert not sent(watch)
    watch.idle = watch.tools = True
    await watch.probe()
    assert sent(watch)


async def test_it_gives_way_and_is_no_miss():
    watch = await calling()
    watch.send.in_use = True
    assert (outcome(await watch.probe(HOUR)), sent(watch)) == ((None, []), 0)


DIED = Fault(Cause.SERVER_ERROR, "HTTP 500", message="model runner has unexpectedly stopped")


@pytest.mark.parametrize("reply", [fails(Cause.RESET), says("", fault=DIED), fails(Cause.TIMEOUT)])
@pytest.mark.parametrize("asked_for", [None, True])
async def test_a_call_that_harms_the_server_is_left_off_unless_asked_for(reply, asked_for):
    watch = await calling(tool_probe=asked_for)
    answer(watch, reply)
    assert ((await watch.probe(HOUR)).cause, sent(watch)) == (None, 1)
    watch.restart_probed()
    await watch.probe(HOUR)
    assert sent(watch) == bool(asked_for)


async def test_a_hang_warns_and_restarts_nothing_where_the_call_used_to_pass():
    watch = await calling(tool_probe=True, restart_on=frozenset({Warn.TOOLS}))
    answer(watch, fails(Cause.TIMEOUT))
    for after in (HOUR, 30, HOUR):
        result = await watch.probe(after)
        assert (*outcome(result), result.fatal_warning) == (None, [Warn.TOOLS], None)
    answer(watch, calls())
    assert outcome(await watch.probe(HOUR)) == (None, [])


async def test_only_a_second_hang_warns_where_it_never_passed():
    watch = await calling(says(SHRUG), tool_probe=True)
    answer(watch, fails(Cause.TIMEOUT))
    assert outcome(await watch.probe(HOUR)) == (None, [])
    assert outcome(await watch.probe(HOUR)) == (None, [Warn.DEEP])


@pytest.mark.parametrize("by_probed", [False, True])
async def test_restart_on_spares_a_server_that_has_not_made_the_call_since_its_start(by_probed):
    watch = await calling(restart_on=frozenset({Warn.TOOLS}))
    answer(watch, MISSES["requires --jinja"])
    assert (await watch.probe(HOUR)).fatal_warning is Warn.TOOLS
    watch.run = Run("second", by_probed=by_probed)
    for _ in range(3):
        result = await watch.probe(ONCE_AGAIN_S)
        assert (list(result.warnings), result.fatal_warning) == ([Warn.TOOLS], None)
