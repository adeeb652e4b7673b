"""`init --add`, with discovery's result given."""

import json
import os

import pytest

from probed.config.loader import load
from probed.setup.discover import Discovery, Found, starter
from tests.unit.cli.daily.shell import probed
from tests.unit.setup.test_discovery import port

CHAT = Found(port=port(8080, unit="chat.service"), kind="llamacpp")
CODE = Found(port=port(8081, unit="code.service"), kind="llamacpp")
PLAIN = "# mine\ntargets:\n  chat:  # main\n    url: localhost:8080\n"


@pytest.fixture
def found(monkeypatch):
    found = [CHAT, CODE]
    monkeypatch.setattr("probed.cli.setup.discover", lambda _: Discovery(tuple(found)))
    return found


@pytest.fixture
def path(tmp_path, found):
    return tmp_path / "c.yaml"


def add(path, content, *more):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return probed("init", "--add", "-c", path, *more)


def is_one_insertion(old, new):
    same = len(os.path.commonprefix([old, new]))  # noqa: RUF071 - bytes, not paths
    return new.endswith(old[same:])


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        starter.config_text([CHAT]),
        PLAIN.rstrip(),
        PLAIN + "\n# alerts\nnotify:\n- {type: webhook, url: 'http://h/x'}\n",
        PLAIN + "    prompt: |\n      Hi\n      # there\n\nretention: 1d\n",
        PLAIN + "    restart_on:\n    - slow\n    unit:\n...\n",
        "---\ntargets:\n    chat:\n        url: localhost:8080\ndry_run: true",
        "  'targets':\n   chat: http://[::1]:8080\n",
        "x-a: &a {url: ':8080'}\ntargets: &all\n  chat:\n    <<: *a\n  b: *a\n",
        "targets: {chat: {url: ':8080', prompt: 'é😀'}}  # flow\n",
        "defaults: {url: ':8080'}\ntargets: {\n  chat: ,  # one\n}\n",
        "\ufefftargets: {chat: ':8080'}",
        json.dumps({"targets": {"chat": {"url": ":8080"}}, "dry_run": True}, indent=2),
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        f"```yaml\n{PLAIN}```\n\x1a",
        b"# caf\xe9\n" + PLAIN.encode(),
        PLAIN.encode("utf-16"),
        ("\ufeff" + PLAIN).encode("utf-16-be"),
    ],
    ids=range(19),
)
def test_it_only_inserts_and_only_once(path, content):
    result = add(path, content)
    assert result.exit_code == 0, result.output
    new = path.read_bytes()
    assert is_one_insertion(content if isinstance(content, bytes) else content.encode(), new)
    *_, code = load(path).targets.values()
    assert (code.name, code.url, code.unit) == ("code", "http://127.0.0.1:8081", "code.service")
    assert "Nothing is new" in add(path, new).stdout
    assert path.read_bytes() == new


def test_it_follows_the_files_style(path):
    head = "targets:\r\n    chat:\r\n        url: ':8080'\r\n        # grace: 1h\r\n"
    tail = "\r\n# about the rest\r\ndry_run: true"
    add(path, head + tail)
    assert path.read_bytes().decode() == (
        f"{head}\r\n    # llamacpp with no model loaded\r\n    code:\r\n"
        f"        url: http://127.0.0.1:8081\r\n        unit: code.service\r\n{tail}"
    )


@pytest.mark.parametrize(
    "target",
    [
        "{url: 'http://localhost:8081/v1'}",
        "{url: ':9000', unit: code}",
        "{url: ':9000', unit: {big: code.service}}",
        "{url: ':9000', proxy: '0.0.0.0:8081'}",
    ],
)
def test_a_server_is_known_under_any_name(path, target):
    said = add(path, f"{PLAIN}  b: {target}\n").stdout
    assert ("the unit of b." if "unit:" in target else "Already watched as b") in said
    assert list(load(path).targets) == ["chat", "b"]


def test_another_machines_server_keeps_its_name(path):
    add(path, f"{PLAIN}  code: http://192.0.2.1:8081\n")
    assert list(load(path).targets) == ["chat", "code", "code-8081"]


@pytest.mark.parametrize("targets", ["\n  chat:", " {chat: {}}"])
@pytest.mark.parametrize("restart", ["unit: chat", "container: c", "restart_command: [x]"])
def test_no_default_makes_it_restart_another_server(path, found, restart, targets):
    found.append(Found(port=port(8082, unit=None), kind="ollama"))
    found.append(Found(port=port(8083, unit="big.service"), kind="vllm"))
    defaults = f"url: ':8080', {restart}, scope: user, model: m, keep_loaded: true, grace: 7s"
    more = "server: llamacpp, escalate_unit: reset, restart_on: [slow], proxy: 9999"
    result = add(path, f"defaults: {{{defaults}, {more}}}\ntargets:{targets}\n")
    assert result.exit_code == 0, result.output
    _, code, bare, big = load(path).targets.values()
    assert (code.unit, code.scope, code.container) == ("code.service", "system", None)
    assert (bare.unit, bare.container, bare.restart_command) == (None, None, ())
    assert (bare.server, bare.model, bare.grace) == ("auto", "auto", 7)
    assert big.restart_on == {"slow"}


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("x-t: &t {chat: ':8080'}\ntargets: *t\n", "come from an alias"),
        (PLAIN + "dry_rnu: true\n", "dry_rnu: unknown key"),
        (PLAIN + "    extra_body:\n      a: |\n        no final newline", "would change too"),
    ],
)
def test_or_it_says_why_not_and_changes_nothing(path, content, why):
    result = add(path, content)
    assert (result.exit_code, path.read_text()) == (3, content)
    assert why in result.stderr


def test_a_link_the_mode_and_the_owner_stay(path, tmp_path):
    real = tmp_path / "dotfiles/real.yaml"
    real.parent.mkdir()
    real.touch(0o640)
    owner = (1234, 4321) if os.geteuid() == 0 else (os.getuid(), os.getgroups()[-1])
    os.chown(real, *owner)
    path.symlink_to(real)
    add(path, PLAIN)
    status = real.stat()
    assert (status.st_mode & 0o777, status.st_uid, status.st_gid) == (0o640, *owner)
    assert (path.is_symlink(), list(real.parent.iterdir())) == (True, [real])
    assert "code:" in real.read_text()


def test_a_dry_run_only_prints(path):
    assert add(path, PLAIN, "-n").stdout.startswith(f"{PLAIN}\n  # llamacpp")
    assert path.read_text() == PLAIN


def test_it_means_the_services_config(path, tmp_path, monkeypatch):
    path.write_text(PLAIN)
    (tmp_path / "units").mkdir()
    (tmp_path / "units/probed.service").write_text(f"ExecStart=/bin/probed run -c {path}\n")
    with monkeypatch.context() as as_user:
        as_user.setattr(os, "access", lambda *_: False)
        refused = probed("init", "--add")
    assert (refused.exit_code, path.read_text()) == (3, PLAIN)
    assert "run `sudo " in refused.stderr
    said = probed("init", "--add").stdout
    assert f"Added code to {path}" in said
    assert " install\n" in said
    assert " reload`" in said
