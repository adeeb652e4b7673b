"""Commands promise only what will happen, and what they suggest works as printed."""

import os
import re
import shlex
import time

import pytest

from probed.model.units import Hold
from tests.unit.cli.daily.shell import probed
from tests.unit.web.fake_backend import TOKEN, broken, incident


def suggested(said):
    return shlex.split(re.findall("`(.+?)`", said)[-1])


@pytest.fixture(autouse=True)
def no_sudo(monkeypatch):
    monkeypatch.delenv("SUDO_USER", raising=False)


def test_the_suggested_resume_reaches_the_same_daemon(url, backend):
    said = probed("pause", "chat", "--url", url, PROBED_TOKEN=TOKEN).stdout
    assert suggested(said) == ["probed", "resume", "chat", "--url", url]
    assert probed(*suggested(said)[1:]).exit_code == 0
    assert backend.calls[-1] == ("resume", "chat")


def test_under_sudo_it_has_sudo_too(url, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    command = suggested(probed("pause", "--all", SUDO_USER="alice").stdout)
    assert (command[0], command[-2:]) == ("sudo", ["resume", "--all"])


@pytest.mark.parametrize(("held_s", "warns"), [(7200, True), (None, True), (3600, False)])
def test_a_pause_says_if_its_end_brings_no_restart(url, backend, held_s, warns):
    now = time.time()

    async def pause(name, for_s, *, mute):
        until = held_s and now + held_s
        backend.targets[name] = broken(
            name, hold=Hold.PAUSED, hold_until=until, paused_until=now + for_s
        )

    backend.pause = pause
    assert ("brings no restart" in probed("pause", "chat").stdout) == warns


@pytest.mark.parametrize("hold", [Hold.BUDGET, Hold.COOLDOWN, Hold.DENIED, None])
def test_resume_speaks_of_a_restart_only_if_nothing_holds_it(url, backend, hold):
    backend.targets["chat"] = broken("chat", hold=hold, hold_until=hold and time.time() + 600)
    said = probed("resume", "chat").stdout
    assert ("may restart it" in said, "No restart before" in said) == (not hold, bool(hold))
    assert ("`probed resume chat --refill`" in said) == (hold in {Hold.BUDGET, Hold.COOLDOWN})


@pytest.mark.parametrize("command", [["pause"], ["resume", "caht"], ["rebaseline", "caht"]])
def test_a_missing_or_wrong_name_brings_the_right_ones(url, command):
    assert "The targets are: chat" in probed(*command).stderr


def test_the_checks_of_an_incident_are_sentences(url, backend):
    proofs = {"a": "Nobody had paused it.", "b": "chat.service is down", "c": "no reply came"}
    backend.records = [incident("a1", evidence={"proofs": proofs}), incident("b2", evidence={})]
    checks = "  Nobody had paused it.\n  chat.service is down.\n  No reply came.\n"
    assert f"Checks before restarting\n{checks}" in probed("incidents", "a1").stdout
    assert "Checks" not in probed("incidents", "b2").stdout


def test_the_advice_to_use_sudo_keeps_the_options(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert " install -c 'my config.yaml'`" in probed("install", "-c", "my config.yaml").stderr
    assert " uninstall --purge`" in probed("uninstall", "--purge").stderr
