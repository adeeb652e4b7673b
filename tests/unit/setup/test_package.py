"""What the package's scripts decide. tests/e2e/test_upgrades.py runs them."""

from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from probed.cli import cli
from probed.config import Address, Settings, Target
from probed.setup.install.config import ChosenConfig
from probed.setup.install.facts import SHIPPED, Account, Facts, Restartable, read_files
from probed.setup.install.host import Host, Launcher, Program, find_launcher
from probed.setup.install.plan import PortChange, install_plan
from probed.setup.layout import PROXY_SERVICE, SERVICE, Layout, shipped
from probed.setup.package.plan import SERVICES, Machine, Process, User, installed_plan, removal_plan
from probed.setup.proxy import ProxyAddresses
from probed.setup.steps import Remove, RunCommand, Write, apply

PACKAGE = Program(Path("/usr/lib/probed/bin/python3"), Path("/usr/lib/probed/lib/probed"))
PIPX = Program(Path("/home/alice/usr/lib/probed/bin/python"), Path("/home/alice/probed"))
UNITS = {name: shipped(name) for name in SHIPPED}
ALICE = User("alice", 1001)
AS_ALICE = "runuser -u alice -- env XDG_RUNTIME_DIR=/run/user/1001"
RESTARTS = [f"systemctl try-restart {unit}" for unit in (PROXY_SERVICE, SERVICE)]
PORT_BACK = PortChange(after_proxy=(RunCommand(("systemctl", "try-restart", "ollama.service")),))


@pytest.fixture
def layout(tmp_path):
    return Layout("system", tmp_path / "etc", tmp_path / "state")


def follow(plan):
    for step in plan.steps:
        if isinstance(step, Write | Remove):
            apply(replace(step, group=None) if isinstance(step, Write) else step)
    return plan


def machine(layout, **given):
    known = {"program": PACKAGE, "shipped": UNITS, "files": read_files(layout)}
    return Machine(layout=layout, **(known | given))


def with_service(layout, program=PACKAGE, launcher=None, units=UNITS, **given):
    """A machine with every kind of unit, whose service runs as a person."""
    addresses = (Address("127.0.0.1", 8080), Address("::", 8081))
    target = Target(name="chat", url="http://127.0.0.1:1", proxy=addresses[0])
    facts = Facts(
        layout=layout,
        config=ChosenConfig(Settings(targets={"chat": target}, state_dir=layout.state_dir), b"x"),
        program=program,
        shipped=units,
        units=Restartable(frozenset({"llm.service"})),
        account=Account("alice", "alice", 1001),
        proxy=ProxyAddresses(addresses),
        host=Host(old_polkit=True),
        launcher=launcher,
    )
    follow(install_plan(facts))
    commands = dict.fromkeys(SERVICES, f"{{ path={program.python} ; argv[]=… }}")
    return machine(layout, **({"commands": commands, "active": frozenset(SERVICES)} | given))


def commands(plan):
    return [" ".join(step.argv) for step in plan.steps if isinstance(step, RunCommand)]


def test_a_first_install_only_names_the_next_step(layout):
    plan = installed_plan(machine(layout, broken_config=layout.config))
    assert (plan.steps, plan.notes) == (
        (),
        ("Next: `sudo probed init`, then `sudo probed install`.",),
    )
    apply(Write(layout.config, b"kept by a removal", ""))
    assert installed_plan(machine(layout)).notes == ("Next: `sudo probed install`.",)


@pytest.mark.parametrize("place", [0, 1])
def test_another_installation_loses_only_its_launcher(layout, place):
    launcher = layout.launchers[place]
    found = with_service(layout, PIPX, Launcher(launcher, 1001))
    plan = installed_plan(found)
    assert plan.steps == (Remove(launcher),) and "`sudo probed install` moves" in plan.notes[0]
    plan = removal_plan(found, PORT_BACK)
    assert (plan.steps, plan.notes) == ((), ())


def test_somebody_elses_command_is_kept_and_named(layout):
    for path in layout.launchers:
        apply(Write(path, b"#!/usr/bin/python3\n", ""))
    plan = installed_plan(machine(layout, rival=layout.launchers[0]))
    assert plan.steps == () and str(layout.launchers[0]) in plan.notes[0]
    assert "`sudo /usr/bin/probed install`" in plan.notes[1]


def test_the_package_needs_no_launcher(layout, monkeypatch):
    folder = layout.launchers[0].parent
    folder.mkdir(parents=True)
    monkeypatch.setattr("probed.setup.layout._SUDO_PATH", str(folder))
    monkeypatch.delenv("SUDO_USER", raising=False)
    assert find_launcher(layout, replace(PIPX, package=folder)) is not None
    assert find_launcher(layout, replace(PACKAGE, package=folder)) is None


def test_an_upgrade_with_the_same_units_only_restarts(layout):
    own = (Process(1, SERVICE), Process(2, PROXY_SERVICE))
    plan = installed_plan(with_service(layout, processes=own))
    assert (commands(plan), len(plan.steps), plan.notes) == (RESTARTS, 2, ())


@pytest.mark.parametrize("systemd", [True, False])
def test_an_upgrade_makes_the_units_what_install_would_write(layout, systemd):
    wanted = with_service(layout).files
    units = [name for name in UNITS if name.endswith((".service", ".socket"))]
    older = UNITS | {name: f"{UNITS[name]}Earlier=yes\n" for name in units}
    active = frozenset(SERVICES if systemd else ())
    found = with_service(layout, units=older, systemd=systemd, active=active)
    assert sum(found.files[path] != wanted[path] for path in wanted) == 5
    plan = follow(installed_plan(found))
    assert read_files(layout) == wanted
    assert commands(plan) == (["systemctl daemon-reload", *RESTARTS] if systemd else [])


def test_a_stopped_or_masked_service_stays_so(layout):
    found = with_service(layout, active=frozenset({PROXY_SERVICE}))
    assert commands(installed_plan(found)) == RESTARTS[:1]
    masked = replace(
        found,
        files={**found.files, layout.unit: b""},
        commands={PROXY_SERVICE: found.commands[PROXY_SERVICE]},
    )
    assert list(map(str, installed_plan(masked).steps)) == [f"run {RESTARTS[0]}"]
    assert Remove(layout.proxy_socket) in removal_plan(masked, PORT_BACK).steps


def test_a_handwritten_unit_is_restarted_but_never_changed(layout):
    apply(Write(layout.unit, b"mine", ""))
    found = machine(
        layout,
        commands={SERVICE: "/usr/bin/probed run"},
        active=frozenset({SERVICE}),
        processes=(Process(7, SERVICE),),
    )
    assert list(map(str, installed_plan(found).steps)) == [f"run {RESTARTS[1]}"]
    plan = removal_plan(found, PORT_BACK)
    assert plan.steps == () and any("Process 7" in note for note in plan.notes)


def test_a_broken_config_is_told_and_holds_nothing_up(layout):
    plan = installed_plan(with_service(layout, broken_config=layout.config))
    assert commands(plan) == RESTARTS and "`sudo probed validate`" in plan.notes[0]


def test_users_services_are_handled_as_them_and_other_processes_are_named(layout):
    theirs = [Process(pid, unit, ALICE) for pid, unit in enumerate([SERVICE, *SERVICES])]
    found = machine(layout, processes=(*theirs, Process(9, "session-1.scope")))
    upgrade, removal = installed_plan(found), removal_plan(found, PORT_BACK)
    assert commands(upgrade) == [f"{AS_ALICE} systemctl --user try-restart {u}" for u in SERVICES]
    assert commands(removal) == [f"{AS_ALICE} {' '.join(PACKAGE.argv('uninstall', '--user'))}"]
    for [note] in (upgrade.notes, removal.notes):
        assert note.startswith("Process 9, in session-1.scope")


@pytest.mark.parametrize("systemd", [True, False])
def test_removal_leaves_only_the_data(layout, systemd):
    apply(Write(backup := Path(f"{layout.config}.bak"), b"an earlier config", ""))
    found = with_service(layout, systemd=systemd, processes=(Process(1, SERVICE),))
    plan = follow(removal_plan(found, PORT_BACK))
    assert set(read_files(layout)) == {layout.config, layout.receipt, backup}
    assert not any("--purge" in note or "Process" in note for note in plan.notes)
    if systemd:
        assert commands(plan)[-1] == "systemctl try-restart ollama.service"
    else:
        assert {(each.split()[1], "--now" in each) for each in commands(plan)} == {
            ("disable", False)
        }


def test_the_command_is_hidden_and_only_the_packages_acts(layout, monkeypatch):
    assert "package-hook" not in CliRunner().invoke(cli, ["--help"]).output
    found = machine(layout, program=PIPX)
    monkeypatch.setattr("probed.cli.package_hook.read_machine", lambda _: found)
    done = CliRunner().invoke(cli, ["package-hook", "installed"])
    assert done.exit_code == 3 and "not from the package" in done.output
