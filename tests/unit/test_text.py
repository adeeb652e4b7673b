import pytest

from probed.text import duration, keep_secret, quote, scrub


@pytest.mark.parametrize(
    ("seconds", "words"),
    [(0, "0s"), (0.45, "450ms"), (0.9999, "1s"), (2.54, "2.5s"), (59.7, "1m"), (90, "1m 30s")],
)
def test_durations_read_as_the_config_spells_them(seconds, words):
    assert duration(seconds) == words


def test_quoted_text_is_one_harmless_bounded_line():
    assert quote("a\n\x1b[2J\ud800\u202e") == r'"a\n\x1b[2J\ud800\u202e"'
    assert quote("x" * 1000, 5) == '"xxxx…"'


def test_a_secret_is_removed_before_the_text_is_cut():
    keep_secret("sk-0123456789")
    assert "sk-" not in quote("key sk-0123456789", 10)


@pytest.mark.parametrize(
    "line",
    [
        "llama-server --api-key hunter2 -m x",
        "HF_TOKEN=hunter2",
        '{"api_key": "hunter2"}',
        "Authorization: Bearer hunter2",
        "http://user:hunter2@host/",
        "GET /message?token=hunter2&x=1",
    ],
)
def test_other_programs_credentials_are_scrubbed(line):
    assert "hunter2" not in scrub(line)
    assert "[redacted]" in scrub(line)
