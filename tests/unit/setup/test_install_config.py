"""Which config an install uses. An edited one is never overwritten."""

import pytest

from probed.config import ConfigError
from probed.setup import SetupError
from probed.setup.install.config import Receipt, choose_config, digest
from probed.setup.layout import Layout

OLD = b"targets: {old: 'http://127.0.0.1:1'}\n"
NEW = b"targets: {new: 'http://127.0.0.1:1'}\n"


@pytest.fixture
def layout(tmp_path):
    (tmp_path / "etc/probed").mkdir(parents=True)
    return Layout("system", tmp_path / "etc", tmp_path / "state")


@pytest.fixture
def source(tmp_path, monkeypatch):
    path = tmp_path / "mine.yaml"
    path.write_bytes(NEW)
    monkeypatch.setenv("PROBED_CONFIG", str(path))
    return path


def test_the_operators_config_is_copied_and_gets_the_services_state_folder(layout, source):
    chosen = choose_config(layout, None, Receipt())
    assert (chosen.content, chosen.source) == (NEW, source)
    assert chosen.settings.state_dir == layout.state_dir


def test_an_unedited_copy_follows_the_source_that_the_variable_names(layout, source):
    layout.config.write_bytes(OLD)
    assert choose_config(layout, None, Receipt(digest(OLD), str(source))).content == NEW


@pytest.mark.parametrize("why", ["edited", "written by hand", "another's copy"])
def test_any_other_is_kept(layout, source, why):
    layout.config.write_bytes(OLD)
    receipt = {
        "edited": Receipt(digest(b"before the edit"), str(source)),
        "written by hand": Receipt(),
        "another's copy": Receipt(digest(OLD), "/home/bob/config.yaml"),
    }[why]
    chosen = choose_config(layout, None, receipt)
    assert chosen.content is None and list(chosen.settings.targets) == ["old"]
    assert str(source) in chosen.notes[0]


@pytest.mark.parametrize("home", [OLD, NEW, b"not: [yaml"])
def test_a_home_copy_never_replaces_the_services_config(layout, tmp_path, monkeypatch, home):
    source = tmp_path / "home.yaml"
    source.write_bytes(home)
    monkeypatch.delenv("PROBED_CONFIG", raising=False)
    monkeypatch.setattr("probed.setup.install.config.operators_config", lambda: source)
    layout.config.write_bytes(OLD)
    chosen = choose_config(layout, None, Receipt(digest(OLD), str(source)))
    assert chosen.content is None and list(chosen.settings.targets) == ["old"]
    assert bool(chosen.notes) == (home != OLD)


def test_a_config_that_is_asked_for_is_not_silently_ignored(layout, source):
    layout.config.write_bytes(OLD)
    with pytest.raises(SetupError, match="move it away"):
        choose_config(layout, source, Receipt())


@pytest.mark.parametrize("path", ["my.key", "~/my.key"])
def test_a_path_that_would_not_survive_the_copy_is_refused(layout, source, path):
    source.write_bytes(NEW + f"defaults: {{api_key_file: {path}}}".encode())
    with pytest.raises(SetupError, match=r"full path of my\.key"):
        choose_config(layout, None, Receipt())


def test_a_mistake_is_reported_in_the_operators_own_file(layout, source):
    source.write_text("targets: {chat: {urll: x}}")
    with pytest.raises(ConfigError, match=r"mine\.yaml"):
        choose_config(layout, None, Receipt())
