"""A command that meets a daemon of another release."""

import json

import pytest

from probed import __version__
from tests.unit.cli.daily.shell import probed

COMMANDS = ["status", "report", "incidents", "reload", "pause chat", "resume --all --refill"]


@pytest.mark.parametrize("command", [*COMMANDS, "rebaseline chat", "drill chat --yes"])
def test_an_older_daemon_is_named_and_left_unchanged(url, backend, monkeypatch, command):
    monkeypatch.setattr("probed.web.views.__version__", "0.2.0")
    result = probed(*command.split())
    assert (result.exit_code, result.stdout, backend.calls) == (2, "", [])
    assert f"The running probed is 0.2.0, and this command is {__version__}" in result.stderr
    assert "start it again" in result.stderr


def test_the_fix_for_a_service_and_for_another_box(url, tmp_path, monkeypatch):
    monkeypatch.setattr("probed.web.views.__version__", "0.1.0")
    assert f"restart the probed at {url}" in probed("status", "--url", url).stderr
    (tmp_path / "etc.yaml").write_text(f"listen: {url}\ntargets: {{chat: {{url: '127.0.0.1:1'}}}}")
    (tmp_path / "units").mkdir()
    (tmp_path / "units/probed.service").write_text("[Service]\nExecStart=/bin/probed run\n")
    assert "`sudo probed install`" in probed("status").stderr


def test_json_status_works_with_an_older_daemon(url, monkeypatch):
    monkeypatch.setattr("probed.web.views.__version__", "0.2.0")
    assert json.loads(probed("status", "--json").stdout)["version"] == "0.2.0"


@pytest.mark.parametrize(("version", "warnings"), [(__version__, 0), ("99.0", 1)])
def test_a_newer_daemon_is_used_with_one_warning(url, backend, monkeypatch, version, warnings):
    monkeypatch.setattr("probed.web.views.__version__", version)
    result = probed("pause", "--all")
    assert (result.exit_code, backend.calls) == (0, [("pause", "chat", 3600)])
    assert result.stderr.count("The running probed is") == warnings
