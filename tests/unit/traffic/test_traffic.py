import json
from dataclasses import replace
from pathlib import Path

import pytest

from probed.config import Target
from probed.daemon.traffic import TrafficLog, judge_report
from probed.model.causes import Cause
from probed.model.traffic import Report, Traffic
from probed.store import Store

TARGET = Target(name="chat", url="http://127.0.0.1:1")
PRIVATE = "my diagnosis is private"
GOOD = Report(text="Paris is the capital of France.")
LOOP = Report(text=f"{PRIVATE} " * 40, finish_reason="length")
CORPUS = Path(__file__).parents[2] / "corpus/errors.jsonl"


@pytest.fixture
async def store(tmp_path):
    store = Store.open(tmp_path, retention_s=60)
    yield store
    await store.close()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"text": "The capital of France is Lyon."}, None),
        ({"text": ""}, "empty"),
        ({"text": "", "finish_reason": "tool_calls"}, None),
        ({"text": "!" * 300, "finish_reason": "tool_calls"}, "char_run"),
        ({"text": LOOP.text, "error": "Connection reset by peer"}, "loop"),
        ({"text": "Paris is", "error": "Connection reset by peer"}, "reset"),
        ({"text": "", "error": "Connection refused"}, "refused"),
        ({"text": "So far so good", "error": "loop"}, "loop"),
        ({"error": "Error code: 400 - {'error': 'messages is required'}"}, "bad_request"),
        ({"error": "HTTP 400: Failed to parse grammar"}, "grammar"),
        ({"error": "model 'x' not found (status code: 404)"}, "not_found"),
        ({"error": "HTTP 500: Compute error."}, "server_error"),
        ({"error": "something new"}, "server_error"),
    ],
)
def test_a_report_gets_its_cause(fields, cause):
    assert judge_report(Report(**fields), TARGET).cause == cause


def test_recorded_errors_about_garbage_are_degenerate_as_openai_prints_them():
    rows = [json.loads(line) for line in CORPUS.read_text().split("\n") if line]
    bodies = [json.loads(row["body"]) for row in rows if "Failed to parse input" in row["body"]]
    errors = [f"Error code: 500 - {body}" for body in bodies if "\ufffd" in str(body)]
    assert errors
    assert all(judge_report(Report(error=error), TARGET).degenerate for error in errors)


def test_the_profile_comes_from_the_report_else_the_target():
    text = "Here it is:\n" + "retry the job\n" * 8 + "That is all that the function needs to do."
    code = replace(TARGET, profile="code")
    assert judge_report(Report(text=text), TARGET).cause is Cause.LOOP
    assert judge_report(Report(text=text, profile="code"), TARGET).cause is None
    assert judge_report(Report(text=text), code).cause is None


@pytest.mark.parametrize("report", [LOOP, Report(error=f"HTTP 400: cannot parse {PRIVATE}")])
def test_users_words_appear_only_by_choice(report):
    report = replace(report, params={"messages": [PRIVATE], "top_p": PRIVATE})
    assert "diagnosis" not in repr(judge_report(report, TARGET))
    kept = judge_report(report, replace(TARGET, keep_report_text=True))
    assert PRIVATE in kept.excerpt
    assert len(kept.excerpt) <= 200


def test_only_known_finite_numbers_are_kept_from_params():
    params = {
        "temperature": 0.2,
        "top_p": float("nan"),
        "top_k": True,
        "max_tokens": 10**400,
        "account": 12345,
        "options": {"repeat_penalty": 1.1},
    }
    judged = judge_report(replace(LOOP, params=params), TARGET)
    assert judged.params == {"temperature": 0.2, "repeat_penalty": 1.1}


@pytest.mark.parametrize(
    ("bad", "good", "spikes"), [(49, 0, False), (8, 42, True), (7, 43, False), (15, 85, False)]
)
def test_a_spike_needs_enough_reports_and_more_than_the_share(store, bad, good, spikes):
    log = TrafficLog(TARGET, store)
    for report in [LOOP] * bad + [GOOD] * good:
        log.add(judge_report(report, TARGET))
    assert bool(log.spike) == spikes


def test_errors_are_counted_but_make_no_spike(store):
    log = TrafficLog(TARGET, store)
    for report in [GOOD] + [Report(error="HTTP 400: no messages")] * 60:
        log.add(judge_report(report, TARGET))
    assert log.summary() == Traffic(ok=1, causes={Cause.BAD_REQUEST: 60}, window=61)
    assert log.spike is None


def test_a_spike_ends_as_the_window_moves_on_or_shrinks(store):
    log = TrafficLog(TARGET, store)
    for report in [LOOP] * 50 + [GOOD] * 169:
        log.add(judge_report(report, TARGET))
    assert log.spike == "31 of the last 200 reported replies were broken (16%)"
    log.add(judge_report(GOOD, TARGET))
    assert log.spike is None
    log.configure(replace(TARGET, spike_window=60))
    assert (log.summary().window, log.summary().window_degenerate) == (60, 0)


async def test_the_window_survives_a_restart_without_any_text(tmp_path):
    store = Store.open(tmp_path, retention_s=60)
    log = TrafficLog(replace(TARGET, keep_report_text=True), store)
    for report in [LOOP] * 20 + [GOOD] * 40:
        log.add(judge_report(report, TARGET))
    await store.close()
    assert not [path for path in tmp_path.iterdir() if b"diagnosis" in path.read_bytes()]

    store = Store.open(tmp_path, retention_s=60)
    again = TrafficLog(TARGET, store)
    await store.close()
    assert again.summary() == Traffic(window=60, window_degenerate=20)
    assert again.spike == log.spike
