import math

import pytest

from probed.detect import Token
from probed.model.causes import Cause, Verdict
from probed.probe.verdict import TEXT_MAX
from probed.text import keep_secret
from tests.support.pretend import GREETING, LOOP, Watch, fails, says

NAN_TOKENS = (Token("a", math.nan),) * 4
TABLE = "| a | b |\n|---|---|\n" + "".join(f"| {n} | 0 |\n" for n in range(6))


async def verdict_on(reply, **settings):
    watch = Watch(**settings)
    watch.send.quirk = lambda ask: reply
    return await watch.probe()


async def test_a_good_reply_is_quoted_with_its_timings():
    result = await verdict_on(says(GREETING))
    assert (result.verdict, result.text, result.model) == (Verdict.OK, GREETING, "smol")
    assert result.detail == f'replied "{GREETING}"'
    assert (result.first_token_s, result.total_s, result.tokens_per_s) == (0.1, 0.5, 30)
    assert result.request["prompt"] == "Say hello in one word"


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (fails(Cause.BAD_BODY, text="6" * 31), Cause.CHAR_RUN),
        (fails(Cause.TIMEOUT, text=LOOP), Cause.LOOP),
        (fails(Cause.STALLED, text="Hello, welcome to"), Cause.STALLED),
        (fails(Cause.RESET, text="**"), Cause.RESET),
        (fails(Cause.RESET, text="\n"), Cause.RESET),
        (fails(Cause.SERVER_ERROR), Cause.SERVER_ERROR),
        (fails(Cause.AUTH), Cause.AUTH),
        (fails(Cause.NAN), Cause.NAN),
        (says(""), Cause.EMPTY),
        (says("", tokens=NAN_TOKENS, finish_reason="length"), Cause.NAN),
        (says("", reasoning="The user wants a greeting, so", finish_reason="length"), None),
        (says("", reasoning="!" * 32, finish_reason="length"), Cause.CHAR_RUN),
    ],
)
async def test_the_text_is_judged_before_the_framing(reply, cause):
    assert (await verdict_on(reply)).cause is cause


async def test_a_failure_gives_the_rule_its_figures_and_an_excerpt():
    result = await verdict_on(fails(Cause.BAD_BODY, "the stream ended early", "6" * 31))
    assert result.detail.startswith("'6' repeated 31 times: ")
    assert f'"{"6" * 31}"; then the stream ended early' in result.detail
    assert result.findings[0].measured == 31


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (says(TABLE), None),
        (says("", reasoning="They want a table, so I will", finish_reason="length"), None),
        (says(TABLE, tokens=NAN_TOKENS), Cause.NAN),
        (says("Done.", reasoning=LOOP * 2), Cause.LOOP),
        (says(""), Cause.EMPTY),
    ],
)
async def test_an_operators_own_prompt_is_judged_as_any_text(reply, cause):
    assert (await verdict_on(reply, prompt="Draw a table")).cause is cause


@pytest.mark.parametrize("prompt", ["Say hello in one word", "Be happy"])
async def test_strict_reaches_the_detector(prompt):
    assert (await verdict_on(says("Hello! Awwww"), prompt=prompt)).cause is None
    assert (await verdict_on(says("Hello! Awwww"), prompt=prompt, strict=True)).cause == "char_run"


async def test_model_text_is_bounded_and_holds_no_secret():
    secret = keep_secret("sk-examiner-secret")
    watch = Watch()
    watch.send.greeting = f"Hello, {secret}"
    results = await watch.probes(3)
    watch.send.greeting = f"{secret}\x1b[2J" + "x" * 100_000
    results.append(result := await watch.probe())
    assert secret not in repr(results) + repr(watch.memory.pages)
    assert len(result.text) == TEXT_MAX
    assert result.detail.isprintable()
