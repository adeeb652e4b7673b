"""A report's tool calls are judged, and their words go no further than a text's."""

import json

import pytest

from probed.config import Target
from probed.daemon.traffic import judge_report
from probed.reply.reader import TEXT_MAX_CHARS
from probed.web import bodies
from probed.web.backend import Rejected

LOOP = json.dumps({"q": "my secret " * 400})


def judged(*arguments, **settings):
    report = bodies.report({"arguments": list(arguments)})
    return judge_report(report, Target(name="chat", url="http://127.0.0.1:1", **settings))


@pytest.mark.parametrize("keep", [False, True])
def test_arguments_are_quoted_only_with_keep_report_text(keep):
    found = judged(LOOP, "{}", keep_report_text=keep)
    assert (found.cause, "secret" in repr(found)) == ("loop", keep)


def test_only_the_end_of_all_arguments_is_judged():
    assert judged(LOOP, json.dumps(list(range(TEXT_MAX_CHARS)))).cause is None


@pytest.mark.parametrize("arguments", ["{}", {"q": 1}, [{"q": 1}], 0])
def test_arguments_must_be_a_list_of_strings(arguments):
    with pytest.raises(Rejected, match="list of strings"):
        bodies.report({"text": "", "arguments": arguments})
