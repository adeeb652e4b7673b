"""Commands find the daemon and its token."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from click.shell_completion import ShellComplete

from probed.cli import cli
from probed.cli.locate import locate
from tests.support.ports import free_port
from tests.unit.cli.daily.shell import probed, state_folder
from tests.unit.web.fake_backend import TOKEN, FakeBackend, healthy, serving


def write_config(path, url, extra=""):
    path.write_text(f"listen: {url}\ntargets:\n  chat: {{url: '127.0.0.1:1'}}\n{extra}")
    return path


def test_with_nothing_to_go_by_it_is_the_default_port():
    assert locate(None, None).urls == ("http://127.0.0.1:9741",)


def test_by_the_users_state_folder(url, backend):
    assert probed("pause", "chat").exit_code == 0
    assert backend.calls == [("pause", "chat", 3600)]


def test_by_the_state_dir_of_a_config(backend, tmp_path):
    config = write_config(tmp_path / "c.yaml", "127.0.0.1:0", f"state_dir: {tmp_path / 'own'}")
    with serving(backend) as url:
        state_folder(tmp_path / "own", url)
        assert probed("resume", "chat", "-c", config).exit_code == 0
        assert probed("resume", "chat", PROBED_CONFIG=str(config)).exit_code == 0


def test_a_config_without_state_dir_under_systemd(backend, tmp_path):
    with serving(backend) as url:
        state_folder(tmp_path / "var-lib", url)
        state_folder(tmp_path / "state/probed", url, token="left-by-an-earlier-trial-run")
        assert probed("resume", "chat").exit_code == 0
        assert probed("resume", "chat", "-c", write_config(tmp_path / "c.yaml", url)).exit_code == 0


def test_a_stale_address_is_passed_over(backend, tmp_path):
    state_folder(tmp_path / "state/probed", f"http://127.0.0.1:{free_port()}", token="x" * 20)
    with serving(backend) as url:
        state_folder(tmp_path / "var-lib", url)
        assert probed("resume", "chat").exit_code == 0


def test_a_bad_edit_of_the_config_does_not_hide_the_daemon(url, tmp_path):
    (tmp_path / "etc.yaml").write_text("targets: [")
    assert probed("status").exit_code == 0
    assert probed("status", "-c", tmp_path / "etc.yaml").exit_code == 3


def test_a_named_config_never_leads_to_another_daemon(url, backend, tmp_path):
    config = write_config(tmp_path / "c.yaml", f"127.0.0.1:{free_port()}")
    result = probed("pause", "chat", "-c", config)
    assert (result.exit_code, backend.calls) == (2, [])
    assert "does not answer" in result.stderr


def test_the_token_file_goes_only_to_its_own_daemon(url):
    assert probed("resume", "chat", "--url", url.replace("127.0.0.1", "localhost")).exit_code == 0
    other = FakeBackend(healthy("chat"))
    with serving(other) as elsewhere:  # it would accept the same token
        result = probed("resume", "chat", "--url", elsewhere)
        assert (result.exit_code, other.calls) == (3, [])
        assert "$PROBED_TOKEN" in result.stderr
        assert probed("resume", "chat", PROBED_URL=elsewhere, PROBED_TOKEN=TOKEN).exit_code == 0


@pytest.mark.parametrize("token", ["wrong", "two\nlines é ☃"])
def test_a_wrong_token_is_named(url, token):
    assert "$PROBED_TOKEN is not the token" in probed("resume", "chat", PROBED_TOKEN=token).stderr


def test_an_unreadable_token_says_to_use_sudo(backend, tmp_path, monkeypatch):
    read_text = Path.read_text

    def as_another_user(path, **options):
        if path.parent == tmp_path / "var-lib":
            raise PermissionError
        return read_text(path, **options)

    with serving(backend) as url:
        write_config(tmp_path / "etc.yaml", url)
        monkeypatch.setattr(Path, "read_text", as_another_user)
        assert probed("status").exit_code == 0
        result = probed("pause", "chat")
    assert result.exit_code == 3
    assert "sudo" in result.stderr


def test_something_else_on_the_port_is_named():
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        result = probed("status", "--url", f"127.0.0.1:{server.server_port}")
    assert result.exit_code == 2
    assert "is not probed" in result.stderr
    assert probed("status", "--url", "ftp://localhost").exit_code == 3


def completions(*words, typed):
    return [c.value for c in ShellComplete(cli, {}, "probed", "").get_completions([*words], typed)]


def test_names_complete_from_the_daemon_or_else_the_config(url, backend, tmp_path):
    backend.targets |= {name: healthy(name) for name in ("code", "vision")}
    for command in ("pause", "resume", "rebaseline", "status", "turn"):
        assert completions(command, typed="c") == ["chat", "code"]
    config = write_config(tmp_path / "c.yaml", f"127.0.0.1:{free_port()}")
    assert completions("pause", "-c", str(config), typed="") == ["chat"]
