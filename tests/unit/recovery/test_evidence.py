"""What adds up to a restart, and what does not."""

from dataclasses import replace

import pytest

from probed.config import Target
from probed.model.causes import MISTAKES, Cause, Fault
from probed.model.probes import ProbeResult, Signs, Skip, Warn
from probed.model.units import Phase
from probed.probe.verdict import Observation, judge
from probed.recovery.events import RoundEnded
from tests.support.machine import ASLEEP, ERROR, GARBAGE, LOADING, OK, REFUSED, Machine, silence

NEVER_COUNT = MISTAKES | {Cause.OVERLOADED}


@pytest.mark.parametrize("cause", sorted(set(Cause) - NEVER_COUNT - {Cause.LOADING}))
def test_three_in_a_row_restart(cause):
    machine, failure = Machine(), ProbeResult(cause=cause, signs=Signs.STILL)
    assert machine.probe(OK, failure, failure).state == "suspect"
    assert machine.probe(failure).state == "restarting"
    assert machine.restarts == 1


@pytest.mark.parametrize("cause", sorted(NEVER_COUNT))
def test_what_no_restart_can_cure_never_counts(cause):
    machine = Machine()
    view = machine.probe(*[ProbeResult(cause=cause)] * 50, after=3600)
    assert view.state == ("busy" if cause is Cause.OVERLOADED else "misconfigured")
    assert machine.restarts == 0


def test_five_of_the_last_twenty_restart():
    machine = Machine()
    assert machine.probe(*[GARBAGE, OK, OK] * 4).state == "healthy"
    machine.probe(GARBAGE)
    assert "5 of the last 13 probes" in machine.recoveries[0].reason


def test_failures_further_apart_do_not():
    machine = Machine()
    machine.probe(*[GARBAGE, OK, OK, OK, OK] * 20)
    assert machine.restarts == 0


@pytest.mark.parametrize("ending", [[OK], [LOADING, OK], [ProbeResult(cause=Cause.AUTH), OK]])
def test_an_outage_that_ended_by_itself_does_not_make_the_next_blip_flaky(ending):
    machine = Machine(dry_run=True)
    assert machine.probe(*[REFUSED] * 10, *ending).state == "healthy"
    assert machine.probe(REFUSED).state == "suspect"


def test_grace_excuses_not_answering():
    machine = Machine()
    machine.start()
    assert (
        machine.probe(*[REFUSED, LOADING, silence(Signs.STILL)] * 19, after=10).state == "starting"
    )
    assert machine.probe(REFUSED, after=30).state == "suspect"


def test_grace_holds_the_restart_for_errors_and_not_the_truth():
    machine = Machine()
    machine.start()
    assert machine.probe(ERROR, ERROR).state == "starting"
    view = machine.probe(*[ERROR] * 59, after=10)
    assert (view.state, view.held.hold, machine.restarts) == ("unhealthy", "grace", 0)
    machine.probe(ERROR, after=10)
    assert machine.restarts == 1


def test_confirmed_garbage_ends_grace():
    machine = Machine()
    machine.start()
    assert machine.probe(ERROR, ERROR, GARBAGE, GARBAGE).held.hold == "grace"
    machine.probe(GARBAGE)
    assert machine.restarts == 1


def test_garbage_from_every_start_ends_in_giving_up():
    machine = Machine()
    machine.start()
    assert machine.probe(*[GARBAGE] * 90, after=5).state == "gave_up"
    assert machine.restarts == 3


def test_grace_ends_at_the_first_ok():
    machine = Machine()
    machine.start()
    machine.probe(OK, GARBAGE, GARBAGE, GARBAGE)
    assert machine.restarts == 1


def test_a_load_excuses_no_garbage():
    machine = Machine()
    machine.probe(OK, LOADING, replace(GARBAGE, just_loaded=True), GARBAGE, GARBAGE)
    assert machine.restarts == 1


def test_evidence_outlives_a_swap_but_a_restart_needs_a_fresh_failure():
    machine, loaded = Machine(), replace(GARBAGE, just_loaded=True)
    machine.probe(*[{"a": loaded}, {"b": loaded}] * 2, {"a": LOADING}, {"b": LOADING})
    assert machine.restarts == 0
    machine.probe({"a": loaded})
    assert machine.restarts == 1


def test_a_load_begins_grace_once():
    machine, load = Machine(), LOADING
    assert machine.probe(OK, *[load] * 60, after=10).state == "starting"
    machine.probe(*[load] * 3, after=10)
    assert machine.restarts == 1


def test_visible_loading_stretches_grace_to_three_times_its_length():
    machine, progress = Machine(), replace(LOADING, signs=Signs.INDIRECT)
    machine.start()
    assert machine.probe(*[progress] * 179, after=10).state == "starting"
    machine.probe(*[progress] * 3, after=10)
    assert machine.restarts == 1


def test_a_probe_that_a_restart_cut_off_says_nothing():
    machine = Machine(failure_threshold=1, grace_s=0)
    epoch = machine.unit.epoch
    machine.start()
    assert machine.apply(RoundEnded("chat", epoch, {"model": REFUSED})) == []
    assert machine.view().reason == "not probed yet"


def test_three_crashes_are_a_crash_loop_and_not_more_grace():
    machine = Machine()
    for crashes in (1, 2):
        machine.start(auto_restarts=crashes)
        assert machine.probe(*[REFUSED] * 5).state == "starting"
    for crashes in (3, 4, 5):
        machine.start(auto_restarts=crashes)
        seen = Observation.unanswered(Fault(Cause.REFUSED, "refused"))
        machine.probe(
            judge(
                "model", seen, Target(name="chat", url=""), crash_looping=machine.unit.crash_looping
            )
        )
    assert [recovery.cause for recovery in machine.recoveries] == [Cause.CRASH_LOOP]


def test_an_operators_restarts_are_no_crashes():
    machine = Machine()
    for _ in range(5):
        machine.start()
        assert machine.probe(*[REFUSED] * 5).state == "starting"


def test_crashes_with_an_ok_between_are_no_loop():
    machine = Machine()
    for crashes in range(1, 6):
        machine.start(auto_restarts=crashes)
        assert machine.probe(*[REFUSED] * 5, OK).state == "healthy"
    assert machine.restarts == 0


def test_a_failed_unit_is_not_loading():
    machine = Machine()
    machine.start(phase=Phase.CRASHED)
    machine.probe(*[REFUSED] * 3)
    assert machine.restarts == 1


def test_moving_counters_are_busy_for_ever_and_starved_past_the_limit():
    machine = Machine()
    assert not machine.probe(*[silence(Signs.COUNTERS)] * 30, after=60).starved
    view = machine.probe(*[silence(Signs.COUNTERS)] * 1000, after=60)
    assert (view.state, bool(view.starved), machine.restarts) == ("busy", True, 0)


def test_starved_restarts_where_opted_in():
    machine = Machine(restart_starved=True)
    machine.probe(*[silence(Signs.COUNTERS)] * 33, after=60)
    assert machine.restarts == 1


@pytest.mark.parametrize(
    ("signs", "state", "excused_s"),
    [
        (Signs.INDIRECT, "busy", 1800),
        (Signs.CONNECTED, "busy", 1800),
        (Signs.BATCH, "busy", 300),
        (Signs.ALONE, "suspect", 300),
    ],
)
def test_weaker_excuses_run_out(signs, state, excused_s):
    machine = Machine()
    assert machine.probe(*[silence(signs)] * (excused_s // 10), after=10).state == state
    machine.probe(*[silence(signs)] * 2, after=10)
    assert machine.restarts == 0
    machine.probe(silence(signs), after=10)
    assert machine.restarts == 1


def test_work_clears_the_timeouts_before_it():
    machine = Machine()
    machine.probe(*[silence(Signs.STILL), silence(Signs.STILL), silence(Signs.COUNTERS)] * 10)
    assert machine.restarts == 0


def test_a_warning_restarts_where_opted_in_and_is_no_cure():
    machine, slow = Machine(cooldown_s=0), ProbeResult(fatal_warning=Warn.SLOW)
    machine.probe(*[slow] * 6)
    assert machine.outcomes == ["not_cured", "pending"]


def test_each_model_is_judged_by_itself():
    machine = Machine()
    machine.probe(*[{"a": GARBAGE, "b": OK}, {"a": OK, "b": GARBAGE}] * 4)
    assert machine.restarts == 0


def test_a_skipped_probe_restarts_nothing():
    machine = Machine()
    machine.turn = "a turn"
    machine.probe(GARBAGE, GARBAGE, GARBAGE)
    machine.turn = None
    assert machine.probe(ProbeResult(skip=Skip.IDLE)).state == "unhealthy"
    assert machine.probe(ASLEEP).state == "asleep"
    assert machine.restarts == 0


@pytest.mark.parametrize(("signs", "state"), [(Signs.COUNTERS, "busy"), (Signs.NONE, "unhealthy")])
def test_only_witnessed_work_ends_an_outage_and_a_429_restarts_nothing(signs, state):
    machine = Machine()
    machine.queue = "others first"
    machine.probe(*[REFUSED] * 3)
    machine.queue = None
    assert machine.probe(ProbeResult(cause=Cause.OVERLOADED, signs=signs)).state == state
    assert machine.restarts == 0


@pytest.mark.parametrize(
    "excuse",
    [
        ProbeResult(cause=Cause.OVERLOADED),
        silence(Signs.COUNTERS),
        ProbeResult(cause=Cause.AUTH),
        LOADING,
        ASLEEP,
    ],
)
def test_only_a_good_reply_erases_a_wrong_answer(excuse):
    machine, error = Machine(), ProbeResult(cause=Cause.SERVER_ERROR)
    machine.probe(error, error, excuse, error)
    assert machine.restarts == 1


def test_a_crashed_unit_behind_a_proxy_that_says_loading_gets_no_grace():
    machine = Machine()
    machine.see(phase=Phase.CRASHED)
    machine.probe(*[LOADING] * 3)
    assert machine.restarts == 1


def test_a_start_is_noticed_although_the_look_before_it_failed():
    machine = Machine()
    for phase in (Phase.STOPPED, Phase.UNKNOWN, Phase.RUNNING):
        machine.see(phase=phase, started=None)
    assert machine.probe(*[REFUSED] * 3).state == "starting"


def test_a_server_that_was_only_ever_busy_gets_grace_for_its_next_load():
    machine = Machine()
    machine.start()
    machine.probe(*[silence(Signs.COUNTERS)] * 2, after=600)
    assert machine.probe(*[LOADING] * 3).state == "starting"


def test_a_load_that_is_first_looked_at_after_grace_still_stretches_it():
    machine, progress = Machine(), replace(REFUSED, signs=Signs.INDIRECT)
    machine.start()
    machine.probe(REFUSED, after=610)
    assert machine.probe(*[progress] * 20, after=10).state == "starting"
    assert machine.restarts == 0


@pytest.mark.parametrize("ran_again", [False, True])
def test_a_stop_that_was_seen_explains_no_exit_of_a_later_run(ran_again):
    machine = Machine()
    machine.start()
    machine.see(phase=Phase.STOPPED, invocation="")
    machine.see(invocation="", unasked=True, exited=True, started=machine.now + 60 * ran_again)
    assert (machine.unit.status.phase is Phase.CRASHED) is ran_again


def test_the_grace_of_a_start_covers_a_model_that_comes_later():
    machine = Machine()
    machine.start()
    view = machine.probe({"old": REFUSED}, *[{"new": ERROR}] * 3, after=10)
    assert (view.state, machine.restarts) == ("unhealthy", 0)
    machine.probe({"new": ERROR}, after=600)
    assert machine.restarts == 1


def test_work_erases_the_silences_of_a_streak_and_not_its_garbage():
    machine = Machine()
    machine.probe(*[GARBAGE, silence(Signs.STILL), silence(Signs.COUNTERS)] * 2)
    assert machine.restarts == 1


def test_one_error_lends_no_proof_to_the_silences_before_it():
    machine = Machine()
    assert machine.probe(*[silence(Signs.NONE)] * 20, after=30).held.hold == "proof"
    assert machine.probe(ProbeResult(cause=Cause.SERVER_ERROR)).state == "suspect"


def test_models_that_hang_and_swap_for_ever_earn_no_endless_grace():
    machine, hung = Machine(), replace(silence(Signs.STILL), just_loaded=True)
    machine.probe(*[{"a": hung}, {"b": hung}] * 3, after=60)
    assert machine.restarts == 0
    machine.probe(*[{"a": hung}, {"b": hung}] * 3, after=60)
    assert machine.restarts == 1


def test_guessed_starts_of_a_server_that_holds_no_model_do_not_add_up():
    machine, down = Machine(), replace(REFUSED, down=True)
    machine.probe(*[{"": down}, {"": down}, {"": ASLEEP}] * 10, after=3600 / 10)
    assert machine.restarts == 0


def test_a_crash_that_systemd_healed_does_not_vouch_for_a_wrong_port():
    machine = Machine(grace_s=0)
    machine.start(auto_restarts=1)
    for _ in range(5):
        assert not machine.apply(
            RoundEnded("chat", machine.unit.epoch, {"": REFUSED}, answered=False)
        )
    assert machine.view().state == "misconfigured"


def test_stopping_has_a_deadline():
    machine = Machine()
    machine.see(phase=Phase.STOPPING)
    assert not machine.probe(REFUSED, after=200).unexplained
    assert machine.probe(REFUSED, after=50).unexplained
