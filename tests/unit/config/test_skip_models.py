"""The key `skip_models`."""

from pathlib import Path

import pytest

from probed.config import ConfigError
from probed.config.loader import load


def target(keys):
    text = f"targets:\n  chat:\n    url: http://127.0.0.1:8080\n    {keys}\n"
    return load(Path("config.yaml"), text.encode()).targets["chat"]


@pytest.mark.parametrize(
    ("written", "skipped", "kept"),
    [
        ('["whisper*", "*-tts"]', "Whisper-large", "my-whisper"),
        ("whisper*, my tts", "my tts", "tts"),
        ("[tidy]", "tidy:latest", "tidy:7b"),
        ('["tidy:latest"]', "tidy", "tidy2"),
        ('["base[q4]"]', "base[q4]", "base"),
    ],
)
def test_patterns(written, skipped, kept):
    found = target(f"skip_models: {written}")
    assert found.skips(skipped) and not found.skips(kept)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("skip_models: {a: b}", "expected a list of patterns"),
        ("skip_models: [[a]]", "must be text"),
        ('skip_models: [a, ""]', "not empty"),
        ('skip_models: ["*"]', "would skip every model"),
        (f"skip_models: [{'a, ' * 101}]", "more than 100"),
        ("skip_models: [*-tts]", "quote"),
        ('skip_models: ["sm*"]\n    model: smol', "would skip this model"),
    ],
)
def test_mistakes(keys, said):
    with pytest.raises(ConfigError, match=said):
        target(keys)
