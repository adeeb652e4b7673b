"""How install tells that something is newer than the service, and what it says only once."""

import os
import time
from dataclasses import replace
from pathlib import Path

import pytest

from probed.config import Address, Settings
from probed.config.settings import start_digest
from probed.setup.install.activate import is_unit_file
from probed.setup.install.host import Host, Program
from probed.setup.install.running import changed_at, code_changed_at, started_at
from probed.setup.layout import Layout
from probed.setup.steps import Remove, Write
from tests.support.waiting import wait_for
from tests.unit.setup.test_plan import WITH_GPU, install


@pytest.fixture
def layout(tmp_path):
    return Layout("system", tmp_path / "etc", tmp_path / "state")


def moment(folder):
    """A time after every change so far and before any to come, by the file system's clock."""
    mark = folder / "mark"

    def now():
        mark.touch()
        return mark.stat().st_ctime

    first = now()
    wait_for(lambda: now() > first)
    return first


def test_an_old_file_that_is_moved_or_linked_into_place_is_a_change(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "key").touch()
        os.utime(tmp_path / name / "key", (1, 1))
    current, key = tmp_path / "current", tmp_path / "key"
    current.symlink_to("a")
    key.symlink_to("current/key")
    before = moment(tmp_path)
    assert 0 < changed_at(key) <= before
    current.unlink()
    current.symlink_to("b")
    assert changed_at(key) > before
    before = moment(tmp_path)
    (tmp_path / "a/key").replace(key)
    assert changed_at(key) > before and changed_at(tmp_path / "none") == 0


def test_any_file_of_probed_or_a_new_dependency_is_new_code_but_a_cache_is_not(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    program = Program(tmp_path / "python", tmp_path / "probed")
    cache = program.package / "proxy/__pycache__"
    cache.mkdir(parents=True)
    for path in (cache / "run.pyc", cache.with_name("run.py"), tmp_path / "aiohttp-4.dist-info"):
        before = moment(tmp_path)
        path.touch()
        assert (code_changed_at(program) > before) == (path.suffix != ".pyc")


def test_a_start_is_never_dated_too_late():
    def stamp(ago):
        return time.strftime("%a %Y-%m-%d %H:%M:%S %Z", time.localtime(time.time() - ago))

    just_now = str(time.monotonic_ns() // 1000)
    assert started_at(stamp(8 * 3600), just_now) < time.time() - 7 * 3600  # after a suspend
    assert started_at(stamp(-8 * 3600), just_now) < time.time() + 1  # the clock was set back
    assert started_at("", "0") == started_at("n/a", "0") == 0


def test_only_what_a_reload_cannot_apply_changes_the_start_digest():
    settings = Settings(targets={}, state_dir=Path("/a"))
    assert start_digest(replace(settings, dry_run=True)) == start_digest(settings)
    for change in ({"listen": Address("::", 1)}, {"retention": 60}, {"state_dir": Path("/b")}):
        assert start_digest(replace(settings, **change)) != start_digest(settings)


def test_only_units_and_drop_ins_need_a_reload_of_systemd(layout):
    units = {layout.unit, layout.drop_in, *layout.proxy_files, *layout.helper_files[1:]}
    assert set(filter(is_unit_file, layout.files)) == units


def test_a_grant_is_told_when_it_is_new_and_a_fault_every_time(layout):
    def told(**given):
        target = {"api_key_env": "KEY", "status_command": ("true",)}
        notes = " ".join(install(layout, target, host=Host(systemd=247), **given).notes)
        return [word for word in ("video", "journal", "lacks", "KEY=") if word in notes]

    assert told(**WITH_GPU) == ["video", "lacks", "KEY="]
    assert told(**WITH_GPU) == ["KEY="]
    assert told(nvidia=True, groups={"video", "systemd-journal"}) == ["journal", "lacks", "KEY="]


def test_a_drop_in_that_goes_leaves_a_newer_unit_behind(layout):
    install(layout, **WITH_GPU)
    first, second = install(layout, has_account=True).steps[:2]
    assert (type(first), first.path, second) == (Write, layout.unit, Remove(layout.drop_in))
