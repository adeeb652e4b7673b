"""When a probe waits, so as to leave no trace."""

from dataclasses import replace

import pytest

from probed.probe.etiquette import Use, notice, reason_to_wait
from probed.probe.models import idle_timer
from probed.recovery.state import Skip
from probed.servers.base import Model, Residence

PROBED = Use(probed_at=0, mark="ours")
OLLAMA = Model(name="m", expires=True, use_mark="ours")


def skips(model, *steps, visit=PROBED, lull_s=0):
    """Each step is the time of a look, and what has changed in the model by then."""
    found = []
    for now, changes in steps:
        model = replace(model, **changes)
        visit = notice(visit, model, now, worked=False)
        wait = reason_to_wait(visit, model, now, lull_s=lull_s, patience_s=300)
        found.append(wait and wait.skip)
    return found


def test_a_model_that_is_not_loaded_is_never_asked():
    assert skips(OLLAMA, (1, {"residence": Residence.ASLEEP}), visit=Use()) == [Skip.ASLEEP]


def test_a_model_is_asked_at_first_sight():
    assert skips(OLLAMA, (1, {}), visit=Use(), lull_s=30) == [None]


def test_a_model_with_an_idle_timer_is_asked_only_after_someone_used_it():
    assert skips(OLLAMA, (9999, {}), (10000, {"use_mark": "theirs"})) == [Skip.IDLE, None]


def test_a_pinned_model_is_asked_freely():
    assert skips(replace(OLLAMA, expires=False), (30, {}), lull_s=30) == [None]


def test_a_conversation_is_left_until_a_lull():
    steps = (30, {"use_mark": "1"}), (60, {"in_use": True}), (90, {"in_use": False})
    assert skips(OLLAMA, *steps, lull_s=30) == [Skip.IN_USE, Skip.IN_USE, None]


def test_the_wait_for_a_lull_has_a_bound():
    steps = (10, {"in_use": True}), (309, {}), (310, {})
    assert skips(OLLAMA, *steps, lull_s=30) == [Skip.IN_USE, Skip.IN_USE, None]


def test_a_model_that_outlives_its_timer_has_been_used():
    model = Model(name="m", expires=True, idle_s=60)
    assert skips(model, (61, {}), (70, {}), visit=Use(probed_at=0)) == [Skip.IDLE, None]


@pytest.mark.parametrize(
    ("lines", "timer_s"),
    [
        (["sh run.sh", "/bin/llama-server --sleep-idle-seconds 90 -m x"], 90),
        (["docker run image --sleep-idle-seconds=5"], 5),
        (["llama-server --sleep-idle-seconds -1"], 0),
        (["llama-server -m x"], 0),
        (["docker compose up"], None),
    ],
)
def test_llama_servers_timer_is_read_from_its_command_line(lines, timer_s):
    assert idle_timer(lines) == timer_s
