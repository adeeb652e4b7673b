import os
from pathlib import Path

import pytest

from probed.config import ConfigError
from probed.config.loader import load, load_with_timeout

EXAMPLE = Path(__file__).parents[3] / "config.example.yaml"


def test_the_thread_gives_the_same_settings():
    assert load_with_timeout(EXAMPLE) == load(EXAMPLE)


def test_the_thread_gives_the_same_mistakes(tmp_path):
    (path := tmp_path / "config.yaml").write_text("targets: {chat: {url: x, cooldwon: 1}}")
    with pytest.raises(ConfigError, match=r'line 1: .*did you mean "cooldown"'):
        load_with_timeout(path)


def test_a_file_that_blocks_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("probed.config.loader.LOAD_MAX_S", 0)
    os.mkfifo(path := tmp_path / "config.yaml")
    with pytest.raises(ConfigError, match="not read within 0s"):
        load_with_timeout(path)
    path.write_text("")  # lets the thread end
