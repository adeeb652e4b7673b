"""No backup is overwritten, and no failure leaves the operator without a config."""

import errno
import os
from dataclasses import replace
from pathlib import Path

import pytest

from probed.config import Receiver
from probed.setup.backups import Backup, backups_of
from probed.setup.discover import Discovery
from probed.setup.install.facts import read_files
from probed.setup.install.plan import PortChange, install_plan, uninstall_plan
from probed.setup.layout import Layout
from probed.setup.steps import Write, apply
from tests.unit.cli.daily.shell import probed
from tests.unit.cli.daily.test_init_add import CHAT
from tests.unit.setup.test_plan import facts, follow, install, uninstall


@pytest.fixture
def layout(tmp_path):
    return Layout("system", tmp_path / "etc", tmp_path / "state")


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr("probed.cli.setup.discover", lambda _: Discovery((CHAT,)))
    apply(Write(tmp_path / "c.yaml", b"mine", "", 0o640))
    return tmp_path / "c.yaml"


def force(config):
    return probed("init", "--force", "-c", config)


def kept(path):
    return [each.read_text() for each in backups_of(path)]


def mode(path):
    return path.stat().st_mode & 0o777


def test_init_force_again_and_again_keeps_every_config_once_and_private(config):
    assert f"as {config}.bak\n" in force(config).stdout
    found = config.read_text()
    assert f"as {config}.bak.2\n" in force(config).stdout
    force(config)
    assert kept(config) == ["mine", found]
    assert [mode(path) for path in (config, *backups_of(config))] == [0o640, 0o600, 0o600]


def test_the_highest_number_is_the_newest_also_after_a_gap(config):
    for name in ("bak.9", "bak.10", "bak.old"):
        Path(f"{config}.{name}").write_text(name)
    apply(Backup(config))
    assert kept(config) == ["bak.9", "bak.10", "mine"]


@pytest.mark.parametrize(("failing_write", "copies"), [(1, []), (2, ["mine"])])
def test_a_full_disk_leaves_the_config_in_place(config, monkeypatch, failing_write, copies):
    writes = []

    def fsync(descriptor):
        writes.append(descriptor)
        if len(writes) == failing_write:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    said = force(config).stderr
    assert "is unchanged" in said and "No space left" in said
    assert config.read_text() == "mine" and kept(config) == copies


def test_a_link_stays_one_and_its_backup_is_a_private_file(config):
    link = config.with_name("link.yaml")
    link.symlink_to(config)
    Path(f"{link}.bak").symlink_to(config)  # as earlier releases left it
    force(link)
    assert link.is_symlink() and "targets" in config.read_text()
    copy = Path(f"{link}.bak.2")
    assert (copy.read_text(), mode(copy), copy.is_symlink()) == ("mine", 0o600, False)


def test_another_hard_link_keeps_the_old_text_and_a_dangling_link_is_replaced(config):
    other, dangling = config.with_name("other"), config.with_name("dangling")
    other.hardlink_to(config)
    dangling.symlink_to("nowhere")
    for path in (config, dangling):
        force(path)
        assert "targets" in path.read_text()
    assert (other.read_text(), kept(config), kept(dangling)) == ("mine", ["mine"], [])


def test_a_pipe_is_not_replaced(config):
    os.mkfifo(pipe := config.with_name("pipe"))
    assert "not a plain file" in force(pipe).stderr and pipe.is_fifo()


def test_each_handwritten_unit_is_kept_and_installs_own_is_not(layout):
    for text in (b"first", b"second"):
        apply(Write(layout.unit, text, ""))
        install(layout)
    layout.unit.write_text(layout.unit.read_text() + "# of another release\n")
    install(layout)
    assert kept(layout.unit) == ["first", "second"]


def test_a_replaced_config_is_kept_until_a_purge(layout):
    install(layout)
    assert kept(layout.config) == []
    now = facts(layout)
    follow(install_plan(replace(now, config=replace(now.config, content=b"another"))))
    assert f"{layout.config}.bak" in uninstall(layout).notes[-1]
    assert kept(layout.config) == ["the config"]
    uninstall(layout, purge=True)
    assert not layout.config.parent.exists()


@pytest.mark.parametrize("purge", [False, True])
def test_a_purge_makes_no_new_backup(layout, purge):
    install(layout)
    edit = PortChange(after_proxy=(Backup(layout.config),))
    given = {"has_state": False, "has_user": False, "purge": purge, "port_change": edit}
    follow(uninstall_plan(layout, read_files(layout), **given))
    assert kept(layout.config) == ([] if purge else ["the config"])


def test_the_digest_of_a_config_with_a_secret_is_private(layout):
    secret = {"top": {"notify": (Receiver(type="webhook", url="https://example.org/secret"),)}}
    install(layout, **secret)
    assert mode(layout.receipt) == 0o600
    layout.receipt.chmod(0o644)  # as earlier releases left it
    install(layout, receipt_is_open=True)
    assert mode(layout.receipt) == 0o644
    install(layout, **secret, receipt_is_open=True)
    assert mode(layout.receipt) == 0o600
