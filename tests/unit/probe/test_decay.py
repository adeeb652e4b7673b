"""A reply that falls apart is what a weak model gives, and any model under penalties."""

from random import Random

import pytest

from probed.config import Target
from probed.probe.followups.greeting import Greeter
from probed.probe.followups.options import Asker, NoEvidence, RequestOptions
from probed.probe.followups.trials import TOOL_CALL, Depth, Flaw, Trial, run_trial
from probed.probe.learned import Learned
from probed.reply.reader import Call
from probed.servers.base import ProbeReply
from tests.unit.detect.test_decay import DECAYED

TARGET = Target(name="chat", url="http://llm.invalid", prompt="Describe a walk.")
TRIALS = [Trial(Depth.LONG_REPLY, 512), TOOL_CALL]
TEXTS = [DECAYED[name][1] for name in ("chain", "glued")]
LOOP = "Bridges are old. " + "They are very old. " * 40


def sender(greedy, penalised):
    async def send(ask):
        text = penalised if ask.temperature else greedy
        said = {"calls": (Call("get_weather", f'{{"city": "{text}"}}'),), "non_text": True}
        fields = said if ask.tools else {"text": text}
        return ProbeReply(request={}, total_s=1, finish_reason="stop", **fields)

    return send


async def flaw(trial, greedy, penalised):
    hello = ProbeReply(request={}, total_s=1, text="Hello")
    asker = Asker(sender(greedy, penalised), TARGET, RequestOptions(), hello)
    return (await run_trial(trial, asker, Random(1), graded=True)).flaw


@pytest.mark.parametrize("trial", TRIALS, ids=str)
@pytest.mark.parametrize("text", TEXTS, ids=["chain", "glued"])
async def test_decay_is_no_graver_than_a_loop(trial, text):
    assert await flaw(trial, text, text) is Flaw.LOOP
    assert await flaw(trial, text + "<pad>" * 9, "<pad>" * 9) is Flaw.GARBAGE


@pytest.mark.parametrize("text", TEXTS, ids=["chain", "glued"])
async def test_decay_says_nothing_on_the_retry(text):
    with pytest.raises(NoEvidence):
        await flaw(TRIALS[0], LOOP, text)
    assert await flaw(TRIALS[0], LOOP, LOOP) is Flaw.LOOP


@pytest.mark.parametrize("temperature", [0, 0.8])
async def test_a_greeting_that_decays_counts_only_without_penalties(temperature):
    record = Learned().styled(RequestOptions(temperature=temperature))
    found, _ = await Greeter(TARGET).greet(sender(TEXTS[0], TEXTS[0]), record, 0)
    assert (found.passed, bool(found.unsettled)) == (False, bool(temperature))
