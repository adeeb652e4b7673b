"""SELinux, from stand-ins for its files, and where sudo is to find probed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from probed.setup import layout as layout_module
from probed.setup.doctor.checks import version_mismatch
from probed.setup.install import host
from probed.setup.install.host import Launcher, Program, find_launcher, launcher_script
from probed.setup.layout import Layout


@pytest.mark.parametrize(
    ("enforcing", "kind", "barred"),
    [
        *(("1", kind, True) for kind in ("user_home_t", "data_home_t", "admin_home_t")),
        *(("1", kind, True) for kind in ("home_bin_t", "user_tmp_t", "tmp_t", "nfs_t")),
        *(("1", kind, False) for kind in ("bin_t", "usr_t", "home_root_t")),
        ("0", "user_home_t", False),
    ],
)
def test_selinux_bars_a_python_by_the_label_of_any_link_to_it(
    tmp_path, monkeypatch, enforcing, kind, barred
):
    link, real, enforce = tmp_path / "python", tmp_path / "python3.11", tmp_path / "enforce"
    link.symlink_to(real)
    enforce.write_text(enforcing)
    monkeypatch.setattr(host, "SELINUX_ENFORCE", enforce)
    for labelled in (link, real):
        labels = {link: "bin_t", real: "bin_t", labelled: kind}
        labels = {path: f"system_u:object_r:{each}:s0\0".encode() for path, each in labels.items()}
        monkeypatch.setattr(os, "getxattr", lambda path, *_, labels=labels, **__: labels[path])
        assert host.barred_by_selinux(link) == ((labelled,) if barred else ())


def test_the_launcher_goes_where_sudo_looks_and_displaces_nobodys(tmp_path, monkeypatch):
    layout = Layout("system", tmp_path / "etc", tmp_path / "state")
    local, usr = layout.launchers
    for path in (local, usr):
        path.parent.mkdir(parents=True)
    program = Program(Path(sys.executable), tmp_path)
    monkeypatch.setattr(layout_module, "_SUDO_PATH", f"{local.parent}:{usr.parent}")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setenv("SUDO_USER", "alice")
    monkeypatch.setenv("PATH", f"{local.parent}:{usr.parent}")
    assert find_launcher(layout, program).path == local
    monkeypatch.setenv("PATH", str(usr.parent))  # as on RHEL
    assert find_launcher(layout, program).path == usr
    usr.write_text("#!/bin/sh\n")
    usr.chmod(0o755)
    assert find_launcher(layout, program) is None


def test_the_launcher_runs_only_for_the_codes_owner(tmp_path):
    def run(owner, uid=0, **env):
        text = launcher_script(Launcher(tmp_path, owner), Program(Path("/bin/echo"), tmp_path))
        argv = ["sh", "-c", f"id() {{ echo {uid}; }}\n{text}", "probed", "a b"]
        done = subprocess.run(argv, env={"PATH": os.defpath, **env}, capture_output=True, text=True)
        return done.returncode, done.stdout

    ran = (0, "-P -m probed a b\n")
    assert run(0, SUDO_UID="4243") == run(4242, SUDO_UID="4242") == ran
    assert run(4242, uid=4242, SUDO_UID="0") == ran
    assert run(4242, SUDO_UID="4243") == run(4242) == run(4242, uid=4243) == (3, "")


@pytest.mark.parametrize(
    ("running", "how"), [("0.9.0", "older"), ("0.10.1", "newer"), ("0.10.0rc1", "not this")]
)
def test_versions_compare_by_number(running, how):
    assert how in version_mismatch({"version": running}, "0.10.0")
    assert version_mismatch({"version": running, "outdated": False}, running) == ""
