"""Once the service is installed, every command means its config."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from probed.cli.options import load_config
from probed.config import find_config
from probed.config.paths import config_in
from probed.setup.layout import shipped
from tests.support.ports import free_port
from tests.unit.cli.daily.shell import probed, state_folder
from tests.unit.web.fake_backend import serving


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def config(name, more=""):
    return f"listen: 127.0.0.1:0\ntargets:\n  {name}: {{url: '127.0.0.1:{free_port()}'}}\n{more}"


@pytest.fixture
def home(tmp_path):
    return write(tmp_path / "config/probed/config.yaml", config("old"))


@pytest.fixture
def live(tmp_path, home):
    path = write(tmp_path / "etc/probed/config.yaml", config("chat"))
    unit = shipped("probed.service").replace("/etc/probed/config.yaml", str(path))
    write(tmp_path / "units/probed.service", unit)
    return path


def test_the_order(tmp_path, home, live, monkeypatch):
    assert find_config(None) == live
    other = "[Service]\nExecStart=\nExecStart=/bin/probed run -c /srv/other.yaml\n"
    write(tmp_path / "units/probed.service.d/override.conf", other)
    assert find_config(None) == Path("/srv/other.yaml")
    own = write(tmp_path / "config/systemd/user/probed.service", shipped("probed-user.service"))
    assert find_config(None) == home
    own.unlink()
    (tmp_path / "units/probed.service").unlink()
    (tmp_path / "units/probed.service").symlink_to("/dev/null")  # masked
    assert find_config(None) == home
    monkeypatch.setenv("PROBED_CONFIG", "named.yaml")
    assert (find_config(None), find_config(live)) == (Path("named.yaml"), live)


@pytest.mark.parametrize(
    ("unit", "path"),
    [
        ('ExecStart=/bin/python -P -m probed run -c "/a b/100%%.yaml"', "/a b/100%.yaml"),
        ("ExecStart=/bin/probed run \\\n  --config=%E/p.yaml -v", "/etc/p.yaml"),
        ("ExecStart = /bin/probed run --config /p.yaml\n#ExecStart=x -c /old", "/p.yaml"),
        ("Environment=A=b PROBED_CONFIG=/p.yaml\nExecStart=/bin/probed run", "/p.yaml"),
        ("ExecStart=/bin/sh -c '/bin/probed run -c /p.yaml'", "/p.yaml"),
        ("ExecStart=/bin/probed run", None),
        ("ExecStart=/bin/probed run -c 'open", None),
    ],
)
def test_units_as_people_write_them(unit, path):
    assert config_in(unit, Path("/etc")) == (path and Path(path))


def test_a_typo_in_the_live_file_fails_validate(live, home):
    write(live, config("chat", "dry_rnu: true"))
    result = probed("validate")
    assert result.exit_code == 3
    assert f"{live} has 1 problem" in result.stderr
    assert f"{home} is not used" in result.stderr


def test_the_home_copy_is_named_only_if_it_differs(live, home):
    assert "is not used" in probed("validate", "-c", home).stderr
    home.write_text(live.read_text())
    result = probed("validate")
    assert result.stdout == f"{live} (the system service's config) is valid: 1 target\n"
    assert result.stderr == ""


def test_it_is_read_as_the_service_reads_it(live, tmp_path, monkeypatch):
    write(live, config("chat", "defaults: {api_key_env: CHAT_KEY}\nstate_dir: ~/x"))
    assert load_config(None).state_dir == tmp_path / "var-lib/x"
    service = SimpleNamespace(variables={})
    monkeypatch.setattr("probed.setup.service.find_service", lambda _: service)
    assert "CHAT_KEY is not set" in probed("validate", CHAT_KEY="only in this shell").stderr
    service.variables = {"CHAT_KEY": "the service's"}
    assert "CHAT_KEY" not in probed("validate").stderr
    service.variables = None
    assert "were not checked; run `sudo" in probed("validate").stderr


def test_check_means_the_live_file(live):
    result = probed("check", "--json")
    assert list(json.loads(result.stdout)["targets"]) == ["chat"]
    assert result.stderr == ""
    assert probed("check", "chat").stdout.startswith("chat: unreachable (refused)")
    assert probed("check", "-c", live).stderr == ""


def test_no_other_daemon_stands_in_for_the_service(live, url, backend, tmp_path):
    assert (probed("pause", "chat").exit_code, backend.calls) == (2, [])
    with serving(backend) as services:
        state_folder(tmp_path / "var-lib", services)
        result = probed("status", "--json")
    assert "chat" in json.loads(result.stdout)["targets"]
    assert result.stderr == ""


def test_a_closed_file_asks_for_sudo(live, backend, tmp_path, monkeypatch):
    def closed(real):
        def attempt(path, *args, **more):
            if path == live:
                raise PermissionError(13, "Permission denied")
            return real(path, *args, **more)

        return attempt

    monkeypatch.setattr(os, "open", closed(os.open))
    monkeypatch.setattr(Path, "open", closed(Path.open))
    for command in ("validate", "check"):
        result = probed(command)
        assert result.exit_code == 3
        assert f"no permission to read {live}" in result.stderr
        assert "run `sudo " in result.stderr
    assert probed("check", f"127.0.0.1:{free_port()}").exit_code == 2  # a URL needs no config
    with serving(backend) as url:
        state_folder(tmp_path / "var-lib", url)
        result = probed("status")
    assert (result.exit_code, result.stderr) == (0, "")
    assert "check chat --json`" in probed("check", "chat", "--json").stderr


def test_the_file_is_named_where_another_could_be_meant(live, home, tmp_path):
    edited = live.stat().st_mtime + 60
    os.utime(home, (edited, edited))
    said = f"Config: {live} (the system service's config); {home} is not used here\n"
    assert probed("check").stderr == said
    home.write_text(live.read_text())
    os.utime(home, (edited, edited))
    assert probed("check").stderr == ""
    other = write(tmp_path / "other.yaml", config("other"))
    assert probed("check", PROBED_CONFIG=str(other)).stderr.startswith(f"Config: {other}; {live}")
