import re

import pytest
from click.testing import CliRunner

from probed.cli import cli
from probed.model.status import DrillStatus, DrillStep
from probed.model.units import Hold
from tests.unit.cli.daily.shell import probed
from tests.unit.web.fake_backend import broken, healthy


def test_pause_resume_and_rebaseline(url, backend):
    assert "paused for 30m, until" in probed("pause", "chat", "--for", "30m").stdout
    assert "paused until" in probed("status").stdout
    assert "resumed" in probed("resume", "chat").stdout
    assert "baseline forgotten" in probed("rebaseline", "chat").stdout
    assert backend.calls == [("pause", "chat", 1800), ("resume", "chat"), ("rebaseline", "chat")]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["chat", "--for", "soon"], "write 30s, 5m or 1h"),
        (["chat", "--for", "0"], "above 0"),
        (["nope"], 'unknown target "nope"'),
        (["a/b?c"], 'unknown target "a/b?c"'),
    ],
)
def test_mistakes_are_named(url, backend, arguments, words):
    result = probed("pause", *arguments)
    assert (result.exit_code, backend.calls) == (3, [])
    assert words in result.stderr


def test_several_names_or_all(url, backend):
    backend.targets |= {name: healthy(name) for name in ("code", "batch")}
    assert probed("pause", "chat", "nope").exit_code == probed("pause").exit_code == 3
    assert (probed("resume", "chat", "--all").exit_code, backend.calls) == (3, [])
    assert probed("pause", "chat", "code", "--mute").stdout.count("restarts and alerts paused") == 2
    assert probed("status").stdout.count("alerts are muted") == 2
    probed("resume", "--all", "--refill")
    assert backend.calls[2:] == [("refill", name) for name in backend.targets]


def test_resume_says_when_it_restarts_nothing(url, backend):
    backend.targets["chat"] = broken("chat", hold=Hold.BUDGET, resume=("chat", "--refill"))
    assert "No restart " in probed("resume", "chat").stdout
    assert "probed resume chat --refill" in probed("status").stdout


@pytest.mark.parametrize(
    ("flags", "typed", "ok", "code", "restarts"),
    [
        ((), "y\n", True, 0, 1),
        ((), "n\n", True, 1, 0),
        ((), "", True, 3, 0),
        (("--yes",), "", True, 0, 1),
        (("--yes",), "", False, 1, 1),
    ],
)
def test_a_drill_asks_first(url, backend, flags, typed, ok, code, restarts):
    def begin(name, *, dry_run):
        backend.calls += [] if dry_run else [name]
        return DrillStatus(unit="chat.service", running=True)

    backend.begin_drill = begin
    backend.drill = lambda *_, **__: DrillStatus(steps=(DrillStep("restart", ok, 7, "\x1b[2J"),))
    result = CliRunner().invoke(cli, ["drill", "chat", *flags], input=typed)
    assert (result.exit_code, len(backend.calls)) == (code, restarts)
    assert ("restart       7s  \\x1b[2J" in result.stdout) == bool(restarts)


def test_a_drill_says_once_what_it_waits_for(url, backend):
    polls = iter(
        [
            DrillStatus(running=True, hold=Hold.COOLDOWN, waiting="cooling down: 9s more"),
            DrillStatus(running=True, hold=Hold.COOLDOWN, waiting="cooling down: 8s more"),
            DrillStatus(running=True, hold=Hold.GRACE, waiting="still loading"),
            DrillStatus(steps=(DrillStep("restart", True, 7, ""),)),
        ]
    )
    backend.begin_drill = backend.drill = lambda *_, **__: next(polls)
    shown = probed("drill", "chat", "--yes").stdout
    assert re.findall("waiting: (.*)", shown) == ["cooling down: 9s more", "still loading"]


def test_a_reload_names_the_typo_that_hides_the_service_s_token(url, tmp_path):
    (tmp_path / "state/probed/token").unlink()
    (tmp_path / "var-lib/shared").mkdir(parents=True)
    (tmp_path / "state/probed/address").rename(tmp_path / "var-lib/shared/address")
    (tmp_path / "etc.yaml").write_text("state_dir: /srv/state\ntargets: [")
    assert probed("status").exit_code == 0
    result = probed("reload")
    assert result.exit_code == 3 and "not valid YAML" in result.stderr
