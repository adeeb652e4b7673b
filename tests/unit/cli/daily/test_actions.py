import pytest

from tests.unit.cli.daily.shell import probed


def test_pause_resume_and_rebaseline(url, backend):
    assert "paused for 30m, until" in probed("pause", "chat", "--for", "30m").stdout
    assert "paused until" in probed("status").stdout
    assert "resumed" in probed("resume", "chat").stdout
    assert "baseline forgotten" in probed("rebaseline", "chat").stdout
    assert backend.calls == [("pause", "chat", 1800), ("resume", "chat"), ("rebaseline", "chat")]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["chat", "--for", "soon"], "write 30s, 5m or 1h"),
        (["chat", "--for", "0"], "above 0"),
        (["nope"], 'unknown target "nope"'),
        (["a/b?c"], 'unknown target "a/b?c"'),
    ],
)
def test_mistakes_are_named(url, backend, arguments, words):
    result = probed("pause", *arguments)
    assert (result.exit_code, backend.calls) == (3, [])
    assert words in result.stderr
