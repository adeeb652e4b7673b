from pathlib import Path

import pytest

from probed.config import ConfigError
from probed.config.apart import load_apart
from probed.config.loader import load

EXAMPLE = Path(__file__).parents[3] / "config.example.yaml"


def test_a_child_gives_the_same_settings(monkeypatch):
    expected = load(EXAMPLE)
    monkeypatch.delattr("probed.config.loader.load")  # so that only the child can answer
    assert load_apart(EXAMPLE) == expected


def test_a_child_gives_the_same_mistakes(tmp_path):
    (path := tmp_path / "config.yaml").write_text("targets: {chat: {url: x, cooldwon: 1}}")
    with pytest.raises(ConfigError, match=r'line 1: .*did you mean "cooldown"'):
        load_apart(path)


def test_where_no_child_can_start_the_config_still_loads(monkeypatch):
    monkeypatch.setattr("sys.executable", "/no/such/python")
    assert load_apart(EXAMPLE) == load(EXAMPLE)
