"""The edges of the judge. tests/daemon/test_one_judge.py takes its rules through each caller."""

import errno
import math

import pytest

from probed.client.replies import CallOutput
from probed.reply.assess import Rules, assess
from probed.reply.errors import status_fault
from probed.reply.reader import Choice, Reader, Reply

ANSWER = "Paris is the capital of France."
CIRCLES = "Wait, let me check that once more.\n" * 8


def cause(rules=None, **choice):
    return assess(Reply([Choice(**choice)]), rules or Rules()).cause


@pytest.mark.parametrize("reasoning", ["\n\n", "...", "5", "Hmm....", "So:\n" + "-" * 40, CIRCLES])
def test_odd_but_harmless_reasoning_before_an_answer_is_sound(reasoning):
    assert cause(reasoning=reasoning, text=ANSWER, finish="stop") is None


def test_reasoning_that_goes_round_and_never_answers_is_a_loop():
    assert cause(reasoning=CIRCLES, finish="length") == "loop"


def test_a_low_token_limit_excuses_an_empty_reply_except_to_a_probe():
    assert cause(finish="length", few_tokens=True) is None
    assert cause(Rules(needs_text=True), finish="length", few_tokens=True) == "empty"


@pytest.mark.parametrize(("entry", "nans"), [({"logprob": None}, 1), ({}, 0)])
def test_a_null_logprob_is_nan_but_a_missing_one_is_not(entry, nans):
    reader = Reader(streamed=False)
    logprobs = {"content": [{"token": "Hi", **entry}]}
    reader.add({"choices": [{"message": {"content": "Hi"}, "logprobs": logprobs}]})
    assert sum(math.isnan(token.logprob) for token in reader.reply().choices[0].tokens) == nans


def test_a_fault_keeps_the_servers_message_beyond_what_it_shows():
    message = "Look here. " * 40 + "model is not running"
    fault = status_fault(400, b'{"error": {"message": "%b"}}' % message.encode())
    assert fault.message == message
    assert "not running" not in f"{fault} {fault!r}"


@pytest.mark.parametrize(
    ("code", "reported"),
    [(errno.EMFILE, False), (errno.ECONNREFUSED, True), (errno.EADDRNOTAVAIL, True)],
)
def test_the_client_does_not_report_its_own_machines_fault(code, reported):
    output = CallOutput(None)
    output.error = OSError(code, "no connection")
    assert (output.result(None).cause, output.report() is not None) == ("refused", reported)


def test_reasoning_that_mentions_its_tags_is_still_reasoning():
    mention = "The format has <think> and </think> tags. "
    assert cause(reasoning=mention + CIRCLES * 2, text=ANSWER, finish="stop") is None
    assert cause(reasoning="</think>" * 40, text=ANSWER, finish="stop") == "special_tokens"


@pytest.mark.parametrize("reasoning", ["Compute 10**20 = 1" + "0" * 20, "OK.\n" + "-" * 40])
def test_the_token_limit_cuts_only_the_last_part(reasoning):
    assert cause(reasoning=reasoning, text=ANSWER, finish="length") is None
    assert cause(reasoning=reasoning, finish="length") == "char_run"
