"""The messages between the proxy and the daemon, through real JSON."""

import json

import pytest

from probed.activity.proxy_protocol import (
    MODELS_MAX,
    NAME_MAX_CHARS,
    AdmissionUpdate,
    DaemonAnswer,
    ModelTraffic,
    ProxiedReply,
    ProxyMessage,
    TrafficUpdate,
    decode_answer,
    decode_message,
    encode,
)
from probed.detect import Finding
from probed.model.causes import Cause
from probed.model.traffic import Admission, Admit, RequestShape


def message(**fields):
    return ProxyMessage({"chat": TrafficUpdate(instance="i", url="http://h", **fields)})


def sent(message):
    return json.loads(json.dumps(encode(message)))


def test_both_messages_arrive_as_they_were_sent():
    reply = ProxiedReply(
        model="é\ud800",
        cause=Cause.LOOP,
        findings=(Finding("loop", "loop", 9, 5, ""),),
        params={"temperature": 0},
        shape=RequestShape(parallel=2),
    )
    open_turn = ModelTraffic(turns=1, served_s=0.5, load_options={"shift": True})
    traffic = message(models={"é\ud800": open_turn}, replies=(reply,), waiting=2)
    assert decode_message(sent(traffic)) == traffic
    broken = Admission(Admit.WAIT, "why", Cause.NAN, 9)
    answer = DaemonAnswer({"chat": AdmissionUpdate(models={"a": broken}, names=("a",))}, 1.5)
    assert decode_answer(sent(answer)) == answer


def test_names_are_bounded_and_quotations_are_dropped():
    models = {f"M{n}:latest": ModelTraffic() for n in range(200)}
    reply = ProxiedReply(model="X" * 999, findings=(Finding("loop", "loop", 9, 5, "private"),))
    update = decode_message(sent(message(models=models, replies=(reply,)))).targets["chat"]
    assert list(update.models) == [f"m{n}" for n in range(MODELS_MAX + 1)]
    assert update.replies[0].model == "x" * NAME_MAX_CHARS
    assert update.replies[0].findings[0].detail == ""


@pytest.mark.parametrize(
    "wrong",
    [
        {"url": None},
        {"waiting": "many"},
        {"models": 1},
        {"models": {"a": {"served_s": 10**999}}},
        {"replies": [{}]},
        {"replies": [{"model": "a", "cause": "gremlins"}]},
    ],
    ids=lambda wrong: str(wrong)[:40],
)
def test_a_wrong_message_is_a_value_error(wrong):
    with pytest.raises(ValueError):
        decode_message({"targets": {"chat": {"instance": "i", "url": "u", **wrong}}})


@pytest.mark.parametrize("wrong", [[], {}, {"targets": {"chat": {"server": {"admit": "maybe"}}}}])
def test_so_is_a_wrong_answer(wrong):
    with pytest.raises(ValueError):
        decode_answer(wrong)
