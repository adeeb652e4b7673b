"""Any user finds the system service, though its config and state are closed to them."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from probed.config import Address, Settings
from probed.config.shared import publish_address
from probed.setup import service
from tests.support.ports import free_port
from tests.unit.cli.daily.shell import probed, state_folder
from tests.unit.cli.daily.test_one_config import write
from tests.unit.web.fake_backend import TOKEN, FakeBackend, healthy, serving

STRANGER = 54321


@pytest.fixture
def config(tmp_path, monkeypatch):
    """The service's. Its `listen` was edited, and is not in force."""
    text = f"listen: {free_port()}\ntargets: {{served: {{url: '127.0.0.1:1'}}}}"
    path = write(tmp_path / "etc/config.yaml", text)
    write(tmp_path / "units/probed.service", f"[Service]\nExecStart=/bin/probed run -c {path}\n")
    monkeypatch.setenv("RUNTIME_DIRECTORY", str(tmp_path / "run"))
    return path


@pytest.fixture
def closed(config, monkeypatch):
    def refusing(real):
        def attempt(path, *args, **more):
            if path == config:
                raise PermissionError(13, "Permission denied")
            return real(path, *args, **more)

        return attempt

    monkeypatch.setattr(os, "open", refusing(os.open))
    monkeypatch.setattr(Path, "open", refusing(Path.open))
    monkeypatch.setattr(os, "geteuid", lambda: 1000)


@pytest.fixture
def running(config):
    with serving(FakeBackend(healthy("served"))) as url:
        publish_address(url)
        yield url


def shown(*options):
    result = probed("status", "--json", *options)
    assert (result.exit_code, result.stderr) == (0, "")
    return list(json.loads(result.stdout)["targets"])


def test_the_service_is_found_and_not_the_users_own_daemon(running, closed, config, url):
    assert shown() == shown("-c", config) == ["served"]
    assert shown("--url", url) == ["chat"]


def test_it_is_found_while_a_new_listen_waits_for_a_restart(running):
    assert shown() == ["served"]


def test_what_needs_the_token_asks_for_sudo(running, closed, url, backend):
    result = probed("pause", "served")  # the user's own token would be accepted, if it were sent
    assert (result.exit_code, backend.calls) == (3, [])
    assert "run `sudo " in result.stderr


@pytest.mark.parametrize(
    ("state", "said"),
    [
        ("inactive", "does not answer: probed.service is inactive"),
        ("failed", "does not answer: probed.service is failed"),
        ("active", "is running, but only root can read where it listens; run `sudo "),
    ],
)
def test_with_no_address_systemd_says_why(closed, url, monkeypatch, state, said):
    monkeypatch.setattr(service, "show", lambda *_: [("ActiveState", state)])
    for command in ("status", "incidents"):
        result = probed(command)
        assert (result.exit_code, said in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(("uid", "code"), [(STRANGER, 3), (0, 0), (os.geteuid(), 0)])
def test_no_token_goes_to_a_stranger_on_the_daemons_port(url, monkeypatch, uid, code):
    monkeypatch.setattr("probed.host.sockets.listening_socket", lambda _: SimpleNamespace(uid=uid))
    assert probed("resume", "chat").exit_code == code


def test_doctor_sends_the_token_only_where_the_daemon_listens(tmp_path, monkeypatch):
    def token(port, uid=0):
        listener = SimpleNamespace(uid=uid)
        monkeypatch.setattr("probed.host.sockets.listening_socket", lambda _: listener)
        return service._token(Settings(targets={}, state_dir=state, listen=Address(port=port)))

    state = state_folder(tmp_path / "own", "http://127.0.0.1:1")
    assert [token(1), token(2), token(1, STRANGER)] == [TOKEN, None, None]
