import json
import re
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from probed.model.status import State
from tests.unit.cli.daily.shell import probed
from tests.unit.web.fake_backend import broken, serving

HOSTILE = "[bold red]x[/] [/nothing] :smile: \x1b]0;title\x07\x1b[2J\x9b2J\r\n\u202e\ud800"


def test_a_healthy_target_takes_one_line(url):
    result = probed("status")
    assert result.exit_code == 0
    assert [re.split(r"  +", line) for line in result.stdout.splitlines()] == [
        ["TARGET", "STATE", "MODEL", "LAST PROBE", "FIRST TOKEN", "TOK/S", "RESTARTS"],
        ["chat", "healthy", "qwen", "ok, 3s ago", "80ms", "42", "0"],
    ]


def test_a_hold_has_its_reason_and_its_end(url, backend):
    backend.targets["chat"] = broken(
        "chat", reason="degenerate", hold_reason="in plain words", hold_until=time.time() + 7220
    )
    shown = probed("status").stdout
    assert "  degenerate\n" in shown
    assert re.search(r"restart held until [-\d ]*\d\d:\d\d:\d\d \(2h more\): in plain words", shown)
    assert "warning drift: first token" in shown


@pytest.mark.parametrize("env", [{}, {"FORCE_COLOR": "1", "NO_COLOR": "1", "TERM": "xterm"}])
def test_no_escapes_in_a_pipe_or_under_no_color_whatever_a_model_says(url, backend, env):
    backend.targets["chat"] = broken(
        "chat", HOSTILE, model=HOSTILE, models={HOSTILE: None, "b": None}
    )
    backend.problems = (HOSTILE,)
    shown = probed("status", **env).stdout
    assert "[bold red]x[/] [/nothing] :smile: \\x1b" in shown
    assert shown.replace("\n", "").isprintable()


def test_colour_on_a_terminal(url):
    assert "\x1b[32mhealthy" in probed("status", FORCE_COLOR="1", TERM="xterm").stdout


def test_json_and_names(url, backend):
    backend.targets["code"] = broken("code", HOSTILE)
    assert list(json.loads(probed("status", "--json").stdout)["targets"]) == ["chat", "code"]
    assert list(json.loads(probed("status", "code", "--json").stdout)["targets"]) == ["code"]
    assert probed("status", "nope").exit_code == 3


def test_hidden_text_is_explained(backend):
    backend.targets["chat"] = broken("chat")
    with serving(backend, "0.0.0.0") as url:
        shown = probed("status", "--url", url).stdout
    assert re.search("restart held until .*: cooldown", shown)
    assert "hidden" in shown


@pytest.mark.parametrize(
    ("flags", "env"), [((), {}), (("--json",), {}), ((), {"FORCE_COLOR": "1", "TERM": "xterm"})]
)
def test_watch_follows_changes_and_outlasts_the_daemon(backend, monkeypatch, flags, env):
    daemon = ExitStack()
    url = daemon.enter_context(serving(backend))

    def interrupt():
        raise KeyboardInterrupt

    steps = iter([lambda: backend.targets.update(chat=broken("chat")), daemon.close, interrupt])
    monkeypatch.setattr("probed.cli.status.time", SimpleNamespace(sleep=lambda _: next(steps)()))
    with daemon:
        shown = probed("status", "--watch", "--url", url, *flags, **env).stdout
    assert re.search(r"(?<!un)healthy.*unhealthy.*does not answer", shown, re.DOTALL)


def test_an_unexplained_stop_needs_attention(url, backend):
    backend.change("chat", state=State.STOPPED)
    assert "needs attention" not in probed("status").stdout
    backend.change("chat", unexplained=True)
    assert "needs attention" in probed("status").stdout
    assert json.loads(probed("status", "--json").stdout)["ok"] is False
