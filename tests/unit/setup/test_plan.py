"""From facts to steps, and those steps applied under a temporary root."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from probed.config import Address, Receiver, Settings, Target
from probed.setup import SetupError, unitfile
from probed.setup.install.config import ChosenConfig, Receipt
from probed.setup.install.facts import SHIPPED, Account, Facts, Restartable, read_files
from probed.setup.install.host import Host, Program
from probed.setup.install.plan import install_plan, uninstall_plan
from probed.setup.layout import Layout, shipped
from probed.setup.proxy import ProxyAddresses
from probed.setup.steps import Remove, RunCommand, Write, apply

OUTLIVES_PROBED = (
    "PrivateTmp=no",
    "TemporaryFileSystem=/tmp:mode=1777 /var/tmp:mode=1777",
    "RemoveIPC=no",
    "TasksMax=infinity",
)


@pytest.fixture
def layout(tmp_path):
    return Layout("system", tmp_path / "etc", tmp_path / "state")


def program(venv="/opt/probed"):
    return Program(Path(venv, "bin/python"), Path(venv, "lib/probed"), (Path(venv),))


WITH_GPU = {"nvidia": True, "groups": {"video"}}


def facts(layout, target=(), top=(), **given):
    targets = {"chat": Target(name="chat", url="http://127.0.0.1:1", **dict(target))}
    settings = Settings(**{"targets": targets, "state_dir": layout.state_dir, **dict(top)})
    content = None if layout.config.exists() else b"the config"
    defaults = {
        "config": ChosenConfig(settings, content, Path("/home/alice/config.yaml")),
        "program": program(),
        "units": Restartable(frozenset({"llm.service"})),
        "files": read_files(layout),
        "receipt": Receipt.read(layout.receipt),
        "shipped": {name: shipped(name) for name in SHIPPED},
    }
    return Facts(layout=layout, **(defaults | given))


def follow(plan):
    """All but the commands, and the group that one of them would create."""
    for step in plan.steps:
        if not isinstance(step, RunCommand):
            apply(replace(step, group=None) if isinstance(step, Write) else step)
    return plan


def install(layout, *args, **given):
    return follow(install_plan(facts(layout, *args, **given)))


def uninstall(layout, purge=False):
    state = {"has_state": layout.state_dir.exists(), "has_user": True}
    return follow(uninstall_plan(layout, read_files(layout), **state, purge=purge))


def test_the_unit_is_the_shipped_one_with_this_interpreter(layout):
    install(layout, program=program("/opt/my $venv 100%"))
    changed = set(layout.unit.read_text().splitlines()[1:]) - set(shipped(SHIPPED[0]).splitlines())
    assert changed == {
        f'ExecStart="/opt/my $venv 100%%/bin/python" -P -m probed run -c {layout.config}',
        f'ExecReload="/opt/my $venv 100%%/bin/python" -P -m probed validate -c {layout.config}',
        f"EnvironmentFile=-{layout.env}",
    }
    assert not layout.drop_in.exists()


def test_the_service_can_read_its_files_whatever_the_umask(layout):
    before = os.umask(0o077)
    try:
        install(layout)
    finally:
        os.umask(before)
    modes = {path.stat().st_mode & 0o777 for path in layout.etc.rglob("*")}
    assert modes == {0o644, 0o755}


def test_a_config_with_a_receivers_url_is_for_the_service_alone(layout):
    notify = (Receiver(type="webhook", url="https://example.org/secret"),)
    plan = install_plan(facts(layout, top={"notify": notify}))
    [write] = [step for step in plan.steps if getattr(step, "path", None) == layout.config]
    assert (write.mode, write.group, write.shown) == (0o640, "probed", False)


@pytest.mark.parametrize(
    ("gpu", "joined"),
    [
        ({}, []),
        ({"amd": True}, ["systemd-journal"]),
        ({"nvidia": True}, ["systemd-journal", "video"]),
    ],
)
def test_a_gpu_brings_the_groups_that_reading_it_takes(layout, gpu, joined):
    install(layout, target={"unit": None}, groups={"systemd-journal", "video"}, **gpu)
    lines = settings_in(layout.drop_in) if layout.drop_in.exists() else []
    assert lines == [f"SupplementaryGroups={group}" for group in joined]


def test_a_second_install_writes_nothing(layout):
    install(layout, **WITH_GPU)
    assert all(isinstance(step, RunCommand) for step in install(layout, **WITH_GPU).steps)


def test_what_is_no_longer_needed_is_taken_away(layout):
    install(layout, **WITH_GPU)
    plan = install(layout, units=Restartable())
    removed = [step.path for step in plan.steps if isinstance(step, Remove)]
    assert removed == [layout.drop_in, layout.rule]


def test_somebodys_own_unit_is_left_by_uninstall_and_backed_up_by_install(layout):
    apply(Write(layout.unit, b"mine", ""))
    apply(Write(layout.config, b"mine too", ""))
    assert uninstall(layout, purge=True).steps == ()
    install(layout)
    assert Path(f"{layout.unit}.bak").read_text() == "mine"


def test_uninstall_keeps_config_and_state_unless_asked(layout):
    install(layout, **WITH_GPU)
    apply(Write(layout.state_dir / "token", b"", ""))
    apply(Write(layout.drop_in.with_name("override.conf"), b"", ""))

    def left():
        return {path.name for path in layout.etc.parent.rglob("*") if path.is_file()}

    assert "--purge" in uninstall(layout).notes[-1]
    assert left() == {"config.yaml", ".installed.json", "token", "override.conf"}
    assert RunCommand(("userdel", "probed")) in uninstall(layout, purge=True).steps
    assert left() == {"override.conf"}


def test_the_rule_names_units_as_json_and_templates_as_whole_patterns(layout):
    units = frozenset({r"a\x2db.service", "pool.v1@{model}.service"})
    install(layout, units=Restartable(units), account=Account('al"ice', "staff", 1000))
    rule = layout.rule.read_text()
    assert r'var units = ["a\\x2db.service"];' in rule and r'subject.user == "al\"ice"' in rule
    assert json.dumps([r"^pool\.v1@[A-Za-z0-9:_.\\-]+\.service$"]) in rule


def test_a_user_install_needs_no_root(layout):
    layout = replace(layout, scope="user")
    plan = install(layout, account=Account("alice", "alice", 1000), lingers=False)
    assert {step.argv[:2] for step in plan.steps if isinstance(step, RunCommand)} == {
        ("systemctl", "--user")
    }
    assert not layout.rule.exists() and not layout.sysusers.exists()
    assert "may not restart llm.service" in plan.notes[0] and "linger alice" in plan.notes[1]


@pytest.mark.parametrize(
    ("target", "given", "lines"),
    [
        (
            {},
            {"program": program("/home/a b/venv")},
            ['BindReadOnlyPaths="/home/a b/venv"', "ProtectHome=tmpfs"],
        ),
        (
            {},
            {"program": replace(program(), python_path=(Path("/opt/more"),))},
            ["Environment=PYTHONPATH=/opt/more"],
        ),
        (
            {"unit": "a.service"},
            {"groups": {"systemd-journal"}},
            ["SupplementaryGroups=systemd-journal"],
        ),
        (
            {"restart_command": ("sh", "-c", "/usr/bin/docker restart x")},
            {"groups": {"docker"}},
            ["SupplementaryGroups=docker", *OUTLIVES_PROBED],
        ),
        ({"ca_file": "/root/ca.pem"}, {}, ["BindReadOnlyPaths=-/root/ca.pem", "ProtectHome=tmpfs"]),
        ({"api_key_file": "/etc/open.key"}, {}, []),
        (
            {"api_key_file": "/etc/k"},
            {"closed": {Path("/etc/k")}},
            ["LoadCredential=k:/etc/k", r"SetCredential=k:\n"],
        ),
        ({}, {"top": {"state_dir": Path("/srv/s")}}, ["ReadWritePaths=/srv/s"]),
        ({}, {"top": {"state_dir": Path("/root/s")}}, ["BindPaths=/root/s", "ProtectHome=tmpfs"]),
    ],
)
def test_the_drop_in_gives_what_is_needed_and_no_more(layout, target, given, lines):
    install(layout, target, **given)
    text = layout.drop_in.read_text() if layout.drop_in.exists() else ""
    assert [line for line in text.splitlines() if line and line[0] not in "#["] == lines


@pytest.mark.parametrize(
    ("target", "given", "fix"),
    [
        ({}, {"closed": {Path("/opt/probed/lib/probed")}}, "chmod -R a+rX"),
        ({}, {"program": program("/opt/a\nUser=root")}, "cannot stand in a unit file"),
        ({}, {"top": {"state_dir": Path("/var")}, "state_dir_taken": True}, "name a new folder"),
        ({"api_key_file": "/root/a:b"}, {}, "in its name"),
        (
            {"api_key_file": "/root/a/key"},
            {"top": {"notify": (Receiver(type="gotify", token_file="/root/b/key"),)}},
            "rename one",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_its_fix(layout, target, given, fix):
    with pytest.raises(SetupError) as refusal:
        install_plan(facts(layout, target, **given))
    assert fix in str(refusal.value)


def test_a_secret_of_this_shell_is_added_once_and_never_shown(layout):
    apply(Write(layout.env, b"OTHER='kept'", "", 0o600))
    value = 'a"b\\c $d `e'
    plan = install(layout, {"api_key_env": "KEY"}, variables={"KEY": value})
    assert not any(b"KEY=" in s.content for s in plan.steps if isinstance(s, Write) and s.shown)
    install(layout, {"api_key_env": "KEY"}, variables={"KEY": "another"})
    assert unitfile.read_env(layout.env.read_text()) == {"OTHER": "kept", "KEY": value}
    assert layout.env.stat().st_mode & 0o777 == 0o600


def test_a_step_that_fails_says_why(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="cannot write"):
        apply(Write(tmp_path / "file/below", b"", "a test"))
    with pytest.raises(SetupError, match="failed: no luck"):
        apply(RunCommand(("sh", "-c", "echo no luck; false")))


def test_purge_cannot_reach_another_services_state(monkeypatch, tmp_path):
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/other")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert Layout.of("user").state_dir == tmp_path / "probed"


LOCAL, OTHER = Address("127.0.0.1", 8080), Address("::1", 80)


def with_proxy(layout, wanted=(LOCAL,), held=(), target=(), **given):
    proxy = ProxyAddresses(wanted, frozenset(held))
    return install(layout, {"proxy": wanted[0], **dict(target)}, proxy=proxy, **given)


def restarted(plan):
    commands = [step.argv for step in plan.steps if isinstance(step, RunCommand)]
    return [unit for argv in commands if "restart" in argv for unit in argv if "." in unit]


def settings_in(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return [line for line in lines if line and line[0] not in "#["]


def test_without_the_key_no_step_is_about_the_proxy(layout):
    for plan in (install(layout), uninstall(layout)):
        assert "probed-proxy" not in repr(plan)


def test_the_socket_is_restarted_only_for_other_addresses(layout):
    both = ["probed-proxy.socket", "probed-proxy.service", "probed.service"]
    assert restarted(with_proxy(layout, (LOCAL, OTHER))) == both
    listens = [line for line in settings_in(layout.proxy_socket) if "Listen" in line]
    assert listens == ["ListenStream=127.0.0.1:8080", "ListenStream=[::1]:80"]

    again = with_proxy(layout, (LOCAL, OTHER), held=(OTHER, LOCAL))
    assert restarted(again) == both[1:]
    assert all(isinstance(step, RunCommand) for step in again.steps)
    # As after an install that was interrupted once it had written the file.
    assert restarted(with_proxy(layout, (LOCAL, OTHER), held=(LOCAL,))) == both

    fewer = with_proxy(layout, held=(OTHER, LOCAL))
    assert restarted(fewer) == both and "no longer answers at [::1]:80. " in fewer.notes[-1]


def test_every_address_is_listed_so_that_a_boot_without_ipv6_still_binds_it(layout):
    with_proxy(layout, (Address("0.0.0.0", 80),))
    assert "no longer" not in repr(with_proxy(layout, (Address("::", 80),)).notes)
    assert "ListenStream=80" in settings_in(layout.proxy_socket)
    assert "no longer answers at [::]:80." in uninstall(layout).notes[0]


@pytest.mark.parametrize("scope", ["system", "user"])
@pytest.mark.parametrize("undo", [install, uninstall])
def test_the_proxy_is_stopped_and_removed_with_a_word_on_applications(layout, undo, scope):
    layout = replace(layout, scope=scope)
    with_proxy(layout, program=replace(program(), python_path=(Path("/opt/more"),)))
    assert all(path.exists() for path in layout.proxy_files)
    assert ("User=probed" in settings_in(layout.proxy_unit)) == (scope == "system")
    plan = undo(layout)
    stop = layout.systemctl(
        "disable", "--now", "--no-reload", "probed-proxy.socket", "probed-proxy.service"
    )
    assert plan.steps.index(RunCommand(stop)) < plan.steps.index(Remove(layout.proxy_socket))
    assert not list(layout.etc.rglob("probed-proxy*"))
    assert any("127.0.0.1:8080" in note and "back at the server" in note for note in plan.notes)


def test_somebodys_own_proxy_units_are_left_with_the_config_that_they_read(layout):
    for path in (layout.proxy_socket, layout.proxy_unit):
        apply(Write(path, b"mine", ""))
    for plan in (install(layout), uninstall(layout, purge=True)):
        assert "probed-proxy" not in repr(plan.steps)
    assert layout.config.exists()


@pytest.mark.parametrize(
    ("target", "given", "lines"),
    [
        (
            {"unit": "a.service", "restart_command": ("docker", "/root/x")},
            {"groups": {"systemd-journal", "docker"}, "nvidia": True},
            [],
        ),
        (
            {},
            {"program": program("/home/a/venv")},
            ["BindReadOnlyPaths=/home/a/venv", "ProtectHome=tmpfs"],
        ),
        ({"ca_file": "/root/ca.pem"}, {}, ["BindReadOnlyPaths=-/root/ca.pem", "ProtectHome=tmpfs"]),
        ({"api_key_file": "/etc/k"}, {"closed": {Path("/etc/k")}}, ["InaccessiblePaths=-/etc/k"]),
        ({}, {"top": {"state_dir": Path("/srv/s")}}, ['TemporaryFileSystem="/srv/s:ro"']),
        ({}, {"top": {"state_dir": Path("/root/s")}}, []),
        (
            {"ca_file": "/var/lib/probed/ca.pem"},
            {},
            ["BindReadOnlyPaths=-/var/lib/probed/ca.pem", "ProtectHome=tmpfs"],
        ),
        (
            {},
            {"account": Account("alice", "staff", 1000)},
            ["User=alice", "Group=staff", "RemoveIPC=no"],
        ),
    ],
)
def test_the_proxy_gets_the_daemons_paths_and_none_of_its_rights(layout, target, given, lines):
    layout = replace(layout, state_dir=Path("/var/lib/probed"))  # not hidden, as /tmp is
    with_proxy(layout, target=target, **given)
    assert settings_in(layout.proxy_drop_in) == lines


def test_selinux_is_a_refusal_with_the_recipe_but_not_for_a_user_service(layout):
    barred = Host(barred=(Path("/home/alice/venv/bin/python"),))
    with pytest.raises(SetupError, match=r"SELinux.*/home/alice/venv.*-m venv /opt/probed"):
        install_plan(facts(layout, host=barred))
    assert install_plan(facts(replace(layout, scope="user"), host=barred)).steps


def test_systemd_239_gets_no_credentials_and_is_told_its_state_folder(layout):
    key = Path("/home/alice/llama.key")
    given = {"target": {"api_key_file": str(key)}, "host": Host(systemd=239)}
    with pytest.raises(SetupError, match="systemd 239 cannot pass a secret file"):
        install(layout, **given, closed=frozenset({key}))
    install(layout, **given)
    lines = layout.drop_in.read_text().splitlines()
    assert f"BindReadOnlyPaths=-{key}" in lines and not any("Credential" in line for line in lines)
    assert f"Environment=STATE_DIRECTORY={layout.state_dir}" in lines


def test_the_helper_and_the_rule_replace_each_other_as_polkit_changes(layout):
    for old in (False, True, False):
        install(layout, host=Host(old_polkit=old))
        assert [path.exists() for path in layout.helper_files] == [old] * 3
        assert layout.rule.exists() != old
