import os
import stat

import pytest

from probed.config import ConfigError
from probed.config.last_good import ConfigFile, load_at_start

GOOD = "state_dir: state\ntargets: {chat: {url: 'localhost:1', api_key_file: key}}"
TYPO = "targets: ["


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path / "service"))
    (path := tmp_path / "config.yaml").write_text(GOOD)
    return path


def start(path, text=TYPO):
    path.write_text(text)
    file = ConfigFile(path)
    settings, mistakes = load_at_start(path, file.read)
    if not mistakes:
        file.keep()
    return settings, mistakes


def copies(config):
    return list((config.parent / "service/shared").iterdir())


def test_a_broken_config_starts_as_the_latest_good_one(config, monkeypatch):
    start(config, GOOD.replace("chat", "older"))
    good, mistakes = start(config, GOOD)
    assert mistakes == ""
    monkeypatch.chdir(config.parent)
    for path in (config, config.relative_to(config.parent)):
        settings, mistakes = start(path)
        assert settings == good and "not valid YAML" in mistakes
    assert good.targets["chat"].api_key_file == str(config.with_name("key"))


def test_no_copy_or_another_config_s_is_no_help(config):
    with pytest.raises(ConfigError):
        start(config)
    start(config, GOOD)
    with pytest.raises(ConfigError):
        start(config.with_name("other.yaml"))


def test_the_copy_is_private_and_one_that_others_could_write_is_not_used(config, monkeypatch):
    start(config, GOOD)
    [copy] = copies(config)
    assert stat.S_IMODE(copy.stat().st_mode) == 0o600
    copy.chmod(0o660)
    with pytest.raises(ConfigError):
        start(config)
    copy.chmod(0o600)
    monkeypatch.setattr(os, "geteuid", lambda: copy.stat().st_uid + 1)
    with pytest.raises(ConfigError):
        start(config)


def test_a_copy_that_no_longer_loads_shows_the_file_s_own_mistake(config):
    start(config, GOOD)
    copies(config)[0].write_text("retired_key: 1")
    with pytest.raises(ConfigError, match="not valid YAML"):
        start(config)


def test_a_disk_that_refuses_the_copy_stops_nothing(config, caplog):
    config.with_name("service").touch()
    assert list(start(config, GOOD)[0].targets) == ["chat"]
    assert "cannot keep a copy" in caplog.text


def test_copies_are_bounded(config, monkeypatch):
    monkeypatch.setattr("probed.config.last_good.COPIES_MAX", 2)
    for name in "abc":
        start(config.with_name(name), GOOD)
    assert len(copies(config)) == 2
