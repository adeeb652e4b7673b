"""When a probe waits, so as to leave no trace."""

from dataclasses import replace

import pytest

from probed.activity.skipping import Use, note_use, skip_reason
from probed.model.probes import Skip
from probed.model.servers import Model, Residence
from probed.probe.models import idle_timer

PROBED = Use(probed_at=0, mark="ours")
OLLAMA = Model(name="m", expires=True, use_mark="ours")


def skips(model, *steps, visit=PROBED, evicts=False):
    """Each step is the time of a survey, and what has changed in the model by then."""
    found = []
    for now, changes in steps:
        model = replace(model, **changes)
        visit = note_use(visit, model, now, worked=False)
        age_s = None if visit.probed_at is None else now - visit.probed_at
        skip = skip_reason(visit, model, age_s, evicts_cache=evicts, interval_s=30, max_age_s=300)
        found.append(skip and skip[0])
    return found


def test_a_model_that_is_not_loaded_is_never_asked():
    assert skips(OLLAMA, (1, {"residence": Residence.ASLEEP}), visit=Use()) == [Skip.ASLEEP]


def test_a_model_is_asked_at_first_sight():
    assert skips(OLLAMA, (1, {}), visit=Use(), evicts=True) == [None]


def test_a_model_with_an_idle_timer_is_asked_only_after_someone_used_it():
    assert skips(OLLAMA, (9999, {}), (10000, {"use_mark": "theirs"})) == [Skip.IDLE, None]


def test_a_pinned_model_is_asked_freely():
    assert skips(replace(OLLAMA, expires=False), (30, {}), evicts=True) == [None]


@pytest.mark.parametrize(("every_s", "due_s"), [(1, 30), (10, 100), (65, 325)])
def test_a_model_in_use_is_due_after_ten_uses_or_five_minutes_and_an_interval(every_s, due_s):
    steps = [(now, {"use_mark": str(now)}) for now in range(every_s, due_s + 1, every_s)]
    assert skips(OLLAMA, *steps, evicts=True) == [Skip.IN_USE] * (len(steps) - 1) + [None]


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
