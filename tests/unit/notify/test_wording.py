from dataclasses import replace

import pytest

from probed.model.probes import Warn
from probed.model.status import State
from probed.model.units import Hold, Method, Outcome
from probed.notify import wording
from probed.notify.alert import Kind
from probed.notify.wording import without_markup
from probed.text import keep_secret
from tests.support.statuses import incident, status


@pytest.mark.parametrize(
    "markup",
    [
        *["@everyone", "@here", "@room", "@alice", "<!channel>", "<@123>", "<b>", "&lt;", "&#64;"],
        *["[a](b)", "**a**", "_a_", "`a`", "~a~", "||a||", "https://example.org", "\n# a", "\x1b"],
        *["\u202e", "\ud800"],
    ],
)
def test_model_text_stays_text(markup):
    assert markup not in without_markup(f"say {markup} now")


def test_a_mention_inside_a_word_is_defused_too():
    assert "@everyone" not in without_markup("a@everyone")


@pytest.mark.parametrize("name", ["llama@qwen.service", "org/Qwen3-8B-Q4_K_M.gguf", "smol:latest"])
def test_names_can_still_be_copied(name):
    assert without_markup(name) == name


def test_a_detail_is_short_and_holds_no_secret():
    secret = keep_secret("sk-wording-0123456789")
    line = without_markup("x" * 390 + secret + "y" * 9999)
    assert len(line) == wording.DETAIL_CHARS
    assert "sk-" not in line


@pytest.mark.parametrize("warning", sorted(set(Warn) - {Warn.GPU}))  # that is the machine's
def test_every_warning_has_figures_and_advice(warning):
    words = wording.opened(Kind(warning), status("healthy", warnings={warning: "3.1 times"}), 0)
    assert words.details["warning"] == "3.1 times"
    assert words.details["advice"]


def test_advice_follows_the_hold_else_the_verdict():
    def advice(hold, **fields):
        return wording.next_step(status("unhealthy", hold=hold, hold_until=9, **fields))

    assert "probed resume chat" in advice(Hold.PAUSED, resume=("chat",))
    assert "by hand" in advice(Hold.GRACE)
    assert "nobody is being served" in advice(Hold.PROOF)
    assert "checksum" in advice(Hold.TURN)


@pytest.mark.parametrize(
    ("fields", "headline"),
    [
        ({}, "was restarted"),
        ({"method": Method.UNLOAD}, "had its failing model unloaded"),
        ({"outcome": Outcome.FAILED}, "could not be restarted"),
    ],
)
def test_an_attempt_is_called_what_it_was(fields, headline):
    assert wording.restarted(status("restarting"), incident(**fields)).headline == headline


def test_the_state_advice_leaves_out_what_a_probe_advised():
    held = status("unhealthy", hold=Hold.PAUSED)
    advised = replace(held, last_probe=replace(held.last_probe, advice="avoid the token `rm`"))
    assert "`rm`" in wording.next_step(advised)
    assert wording.state_advice(advised) == wording.next_step(held) == wording.state_advice(held)
    assert wording.state_advice(replace(advised, state=State.RESTARTING)) == ""
