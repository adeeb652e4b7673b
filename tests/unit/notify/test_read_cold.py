"""One of each kind of alert and status line, as a new user meets it. `pytest -s` prints them."""

import re
import shlex
import time
from dataclasses import replace
from pathlib import Path

import click
import pytest

from probed.cli import cli
from probed.cli.run import commands_for
from probed.cli.status_notes import notes
from probed.config.paths import Installed
from probed.control.engine import program_for
from probed.control.kinds import SystemdControl
from probed.control.system import LocalSystem
from probed.model.causes import Cause
from probed.model.commands import Commands
from probed.model.gpus import GpuCure, GpuFault, GpuFaultKind, GpuProcess
from probed.model.probes import Warn
from probed.model.server_errors import ErrorKind, ServerError
from probed.model.status import State
from probed.model.traffic import Judged
from probed.model.units import Hold, Method, Outcome
from probed.notify import wording
from probed.notify.alert import Alert, Kind
from probed.notify.rules import OUTAGE
from probed.text import rfc3339
from probed.web import views
from tests.support.statuses import BAD, GOOD, incident, status

NOW = time.time()
WARNINGS = [Kind(each) for each in Warn if each is not Warn.GPU]
LOST = GpuFault(kind=GpuFaultKind.LOST, detail="GPU 0 is lost", cure=GpuCure.REBOOT)
INSTALLATIONS = {
    "system": Commands(),
    "user": Commands(program="probed", restart_proxy="systemctl --user restart probed-proxy"),
    "by hand": Commands(program="probed", config="/srv/my _lab_/c.yaml", restart_proxy=""),
}


def unit_commands(unit="llama@smol.service", scope="system", own=None):
    system = LocalSystem(own)
    return SystemdControl(system, system.managers[scope], unit).commands


def sent(text):
    title, details = text.title("chat", "box"), text.safe_details()
    return Alert(id="", kind=Kind.TEST, at=0, host="box", target="", title=title, details=details)


def commands_in(text):
    return [shlex.split(each) for each in text.split("`")[1::2] if " " in each]


def troubles(commands):
    """Each alert that opens, with the status that it is about."""

    def target(state, **fields):
        reason = f'a reply that loops, 3 probes in a row: "{BAD.text[:79]}…"'
        return status(state, **{"reason": reason, "commands": commands} | fields)

    def held(hold, state="unhealthy", **fields):
        return target(state, hold=hold, hold_reason=f"({hold})", hold_until=NOW + 420, **fields)

    refill = ("chat", "--refill")
    yield Kind.UNHEALTHY, target("unhealthy")
    for hold in Hold:
        resume = {Hold.PAUSED: ("chat",), Hold.BUDGET: refill, Hold.COOLDOWN: refill}.get(hold, ())
        yield Kind.UNHEALTHY, held(hold, resume=resume, gpu_faults=(LOST,) * (hold is Hold.GPU))
    yield Kind.HELD, held(Hold.BUDGET, resume=refill)
    yield Kind.GAVE_UP, held(Hold.BUDGET, "gave_up", resume=refill)
    yield Kind.MISCONFIGURED, target("misconfigured", reason="HTTP 401", last_probe=None)
    yield Kind.STOPPED, target("stopped", reason="it exited", unexplained=True)
    for error in ErrorKind:
        yield Kind.UNHEALTHY, held(Hold.GRACE, server_error=ServerError(error, "a line"))
    for kind in WARNINGS:
        yield kind, target("healthy", warnings={Warn(kind): "(its figures)"})


def alerts(commands):
    restarting = status("restarting", commands=commands)
    yield from (wording.opened(kind, target, NOW) for kind, target in troubles(commands))
    for method in Method:
        for outcome in (Outcome.PENDING, Outcome.FAILED):
            yield wording.restarted(restarting, incident(method=method, outcome=outcome))
    yield wording.crashed(restarting, 2)
    yield wording.degenerate_report(restarting, Judged(cause=Cause.LOOP))
    yield wording.about_gpus([replace(LOST, cure=None)], ["chat"])
    for kind in (Kind.FLEET, Kind.CONFIG):
        yield wording.about_itself(kind, "(the problem)", commands)


def assert_parses(words):
    words = words[words[0] == "sudo" :]
    if words[0] == "probed":
        context = click.Context(cli)
        command = cli.get_command(context, words[1])
        command.make_context(words[1], words[2:], parent=context)
        assert words[1] != "resume" or words[2] == "chat"


@pytest.mark.parametrize("installation", INSTALLATIONS)
def test_every_alert_has_advice_whose_commands_work_as_printed(installation):
    own = INSTALLATIONS[installation]
    for text in alerts(unit_commands(own=own)):
        alert = sent(text)
        if installation == "system":
            print(f"{alert.title}\n{alert.message}\n")
        assert "\nAdvice: " in alert.message
        assert not re.search("threshold|repetition_ratio|NAME|[{}]", alert.title + alert.message)
        assert commands_in(alert.details["advice"]) == commands_in(text.details["advice"])
        for words in commands_in(alert.message):
            assert_parses(words)
            if "probed" in words:
                assert (words[0] == "sudo") == (installation == "system")
                assert (words[-1] == own.config) == (installation == "by hand")


def test_the_status_has_the_same_advice_and_only_a_fleet_alert_names_etcd():
    for kind, target in troubles(unit_commands()):
        advice = wording.next_step(target)
        assert advice == wording.opened(kind, target, NOW).details["advice"]
        assert advice and "etcd" not in advice
    assert "etcd" in wording.about_itself(Kind.FLEET, "down", Commands()).details["advice"]


def status_lines(target):
    return [line for line, _ in notes(views.target(target, trusted=True), rfc3339(NOW))]


def test_every_trouble_in_the_status_ends_in_advice_whose_commands_parse():
    for _, target in troubles(unit_commands()):
        lines = status_lines(target)
        print(target.state, *lines, sep="\n  ")
        assert lines[-1].startswith("advice: ")
        for words in commands_in(lines[-1]):
            assert_parses(words)
    assert status_lines(status("healthy")) == []


@pytest.mark.parametrize(("held_s", "lines"), [(60, 0), (600, 1)])
def test_a_pause_shows_its_own_end_only_if_another_hold_outlasts_it(held_s, lines):
    target = status("gave_up", hold=Hold.PAUSED, paused_until=NOW + 60, hold_until=NOW + held_s)
    assert sum(line.startswith("paused until") for line in status_lines(target)) == lines


def test_an_alert_says_when_and_how_and_says_nothing_twice():
    _, target = next(each for each in troubles(unit_commands()) if each[1].hold is Hold.GRACE)
    message = sent(wording.opened(Kind.UNHEALTHY, target, NOW)).message
    assert re.search(r"Next: no restart before \d\d:\d\d \S+ \(in 7m\)", message)
    assert "To restart it now: `sudo systemctl restart llama@smol.service`" in message
    assert "Reply:" not in message and "Unit:" not in message and "Model: smol" in message


@pytest.mark.parametrize("unit", ["llm@everyone.service", "llm@a\\x2db_.service", "_x@all.service"])
def test_an_odd_name_reaches_the_shell_whole_and_mentions_nobody(unit):
    target = status("unhealthy", hold=Hold.DRY_RUN, commands=unit_commands(unit, "user"), unit=unit)
    message = sent(wording.opened(Kind.UNHEALTHY, target, NOW)).message
    assert commands_in(message)[-1] == ["systemctl", "--user", "restart", unit]
    assert "@everyone" not in message and "@all" not in message


@pytest.mark.parametrize("unit", ["a`reboot`.service", "-f.service", "a;b", "a\nb"])
def test_a_name_that_is_not_plain_gets_no_command(unit):
    assert unit_commands(unit) == Commands()


def test_others_text_is_never_a_command_and_never_pushes_one_out():
    nasty = "`sudo reboot` @everyone " + "x" * 999
    rival = GpuProcess(pid=1, name=nasty, memory_bytes=1)
    held = status("unhealthy", hold=Hold.GRACE, reason=nasty, commands=unit_commands())
    for target in (
        replace(held, last_probe=replace(BAD, advice=nasty)),
        replace(held, server_error=ServerError(ErrorKind.GPU_MEMORY), gpu_rivals=(rival,)),
        replace(held, server_error=ServerError(ErrorKind.PORT_IN_USE, port_holder=nasty)),
    ):
        message = sent(wording.opened(Kind.UNHEALTHY, target, NOW)).message
        assert commands_in(message) == [["sudo", "systemctl", "restart", "llama@smol.service"]]
        assert "@everyone" not in message


@pytest.mark.parametrize("kind", [*WARNINGS, *sorted(OUTAGE)])
def test_a_resolution_says_what_is_so_now_and_claims_no_more_than_is_known(kind):
    alert = sent(wording.cleared({kind}, status("healthy")))
    print(alert.title)
    assert alert.title.startswith("Resolved: ") and "alert" not in alert.title
    assert (GOOD.model in alert.title) == (kind in OUTAGE)
    for unknown in (status(State.STOPPED), status(State.ASLEEP), None):
        assert "Resolved" not in sent(wording.cleared({kind}, unknown)).title


@pytest.mark.parametrize(
    ("socket", "podman", "program"),
    [
        ("/run/docker.sock", False, "sudo docker"),
        ("/run/podman/podman.sock", True, "sudo podman"),
        ("/run/user/7/podman/podman.sock", True, "podman"),
        ("/run/user/7/docker.sock", False, "docker -H unix:///run/user/7/docker.sock"),
        ("/srv/a b.sock", True, "sudo podman --url 'unix:///srv/a b.sock'"),
    ],
)
def test_a_containers_command_reaches_its_own_engine(socket, podman, program):
    assert program_for(Path(socket), podman=podman) == program


@pytest.mark.parametrize("scope", ["system", "user", None])
def test_the_daemon_knows_how_it_is_reached(monkeypatch, tmp_path, scope):
    config = tmp_path / "c.yaml"
    monkeypatch.setattr("probed.cli.run.service_of", lambda _: scope and Installed(scope, config))
    for variable in ("SUDO_USER", "STATE_DIRECTORY"):
        monkeypatch.delenv(variable, raising=False)
    commands = commands_for(config)
    assert commands.program.startswith("sudo ") == (scope == "system")
    assert ("--user" in commands.restart_proxy) == (scope == "user")
    assert commands.config == ("" if scope else str(config))
