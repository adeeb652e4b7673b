import time
from dataclasses import replace
from datetime import datetime
from importlib.resources import files

import pytest

from probed.config import Address
from probed.model.status import Sample, State, Tally
from probed.model.traffic import Report
from probed.text import keep_secret
from probed.web import views
from probed.web.server import ListenError, WebServer
from tests.unit.web.fake_backend import AUTH, TOKEN, TURNS_MAX, broken, healthy, incident


async def test_status_has_the_documented_shape(backend, call):
    backend.targets["code"] = broken("code")
    _, status = await call("GET", "/status")
    assert (status["schema"], status["ok"], status["problems"]) == (1, False, [])
    code = status["targets"]["code"]
    expected = {
        "state": "unhealthy",
        "verdict": "degenerate",
        "cause": "char_run",
        "hold": "cooldown",
        "warnings": ["drift"],
        "paused_until": None,
        "unit": "code.service",
        "model": "qwen",
        "server": "llamacpp",
        "restarts": 1,
    }
    assert code.items() >= expected.items()
    assert [(m["verdict"], m["cause"]) for m in code["models"].values()] == [
        ("degenerate", "char_run"),
        (None, None),
    ]
    assert code["traffic"].items() >= {"ok": 7, "unavailable": 2, "causes": {"loop": 2}}.items()
    probe = status["targets"]["chat"]["last_probe"]
    assert (probe["text"], probe["age_s"], probe["first_token_s"]) == ("Hello", 3, 0.08)
    at = datetime.fromisoformat(probe["time"]).timestamp()
    assert at == pytest.approx(backend.targets["chat"].last_probe.at, abs=0.002)
    assert await call("GET", "/status/code") == (200, code)


async def test_status_before_the_first_probe_and_without_targets(backend, call):
    backend.change("chat", state=State.STARTING, last_probe=None, models={})
    _, status = await call("GET", "/status")
    assert status["ok"]
    assert status["targets"]["chat"]["verdict"] is status["targets"]["chat"]["last_probe"] is None
    backend.targets.clear()
    assert (await call("GET", "/status"))[1]["targets"] == {}


async def test_json_survives_nan_infinity_and_lone_surrogates(backend, call):
    backend.targets["chat"] = broken("chat", "a\ud800b")
    backend.records = [incident(said="a\ud800b")]
    probe = (await call("GET", "/status"))[1]["targets"]["chat"]["last_probe"]
    assert probe["text"] == "a\ud800b"
    assert probe["drift"] is probe["findings"][0]["measured"] is None
    (record,) = (await call("GET", "/incidents"))[1]["incidents"]
    assert record["evidence"]["probes"][0]["drift"] is None


async def test_secrets_stay_out_and_text_is_bounded(backend, call):
    secret = keep_secret("sk-echoed-by-the-server")
    backend.targets["chat"] = broken("chat", secret + "x" * 10_000)
    evidence = {"journal": ["--api-key never-read"]}
    backend.records = [incident(said=secret), incident(evidence=evidence)]
    _, status = await call("GET", "/status")
    assert len(status["targets"]["chat"]["last_probe"]["text"]) == views.TEXT_MAX_CHARS
    shown = str(status) + str(await call("GET", "/incidents"))
    assert secret not in shown
    assert "never-read" not in shown


@pytest.mark.parametrize("state", State)
async def test_health_of_a_target_follows_its_state(backend, call, state):
    backend.change("chat", state=state)
    drained = state in {"starting", "unhealthy", "restarting", "gave_up", "stopped"}
    for method in ("GET", "HEAD", "OPTIONS"):
        assert (await call(method, "/health/chat"))[0] == (503 if drained else 200)
    assert (await call("GET", "/health"))[0] == 200


async def test_health_fails_when_probed_stalls(backend, call):
    backend.is_alive = False
    assert await call("GET", "/health") == (503, {"ok": False})


async def test_a_turn_begins_is_renewed_and_ends(backend, call):
    _, turn = await call("POST", "/targets/chat/turns")
    path = f"/targets/chat/turns/{turn['id']}"
    assert (await call("PUT", path, json={"ttl": 5}))[0] == 200
    assert backend.calls == [("begin_turn", "chat", 60), ("renew_turn", "chat", 5)]
    assert (await call("DELETE", path))[0] == 200
    assert (await call("PUT", path))[0] == (await call("DELETE", path))[0] == 404


async def test_a_bound_of_the_daemon_is_a_429(call):
    for _ in range(TURNS_MAX):
        await call("POST", "/targets/chat/turns")
    assert await call("POST", "/targets/chat/turns") == (429, {"error": "too many open turns"})


async def test_a_report_is_judged(backend, call):
    good = {"text": "Paris.", "model": "m", "params": {"temperature": 0}, "profile": "code"}
    answer = await call("POST", "/targets/chat/replies", json={**good, "newer_key": 1})
    assert answer == (200, {"outcome": "ok", "cause": None})
    assert backend.calls == [("report", "chat", Report(**good))]
    answer = await call("POST", "/targets/chat/replies", json={"text": ""})
    assert answer == (200, {"outcome": "unavailable", "cause": "empty"})
    answer = await call("POST", "/targets/chat/replies", json={"text": None, "error": "boom"})
    assert answer[1]["outcome"] == "unavailable"


@pytest.mark.parametrize(("body", "for_s"), [(None, 3600), ({"for": 90}, 90), ({"for": "2m"}, 120)])
async def test_pause(backend, call, body, for_s):
    _, target = await call("POST", "/targets/chat/pause", json=body, headers=AUTH)
    assert backend.calls == [("pause", "chat", for_s)]
    assert target["paused_until"]


async def test_incidents_by_target_limit_and_id(backend, call):
    backend.records = [incident("aa1"), incident("bb2", "code"), incident("cc3")]

    async def ids(query):
        return [
            record["id"] for record in (await call("GET", f"/incidents{query}"))[1]["incidents"]
        ]

    assert await call("HEAD", "/incidents") == (200, "")
    assert await ids("") == ["aa1", "bb2", "cc3"]
    assert await ids("?target=chat&limit=1") == ["aa1"]
    assert "evidence" not in (await call("GET", "/incidents?evidence=0"))[1]["incidents"][0]
    assert (await call("GET", "/incidents/bb", headers=AUTH))[1]["evidence"]["journal"][
        0
    ] == "slot released"
    assert (await call("GET", "/incidents/zz"))[0] == 404
    for limit in ("0", "-1", "many", "201", "9" * 5000):
        assert (await call("GET", f"/incidents?limit={limit}"))[0] == 400


async def test_history(backend, call):
    sample = Sample(at=0, state=State.HEALTHY, cause=None, first_token_s=0.1, tokens_per_s=9)
    backend.samples = [replace(sample, at=time.time() - age) for age in (900, 20, 10)]
    _, history = await call("GET", "/history/chat?span=5m")
    assert (history["probes"], history["availability"]) == (2, 1)
    assert (await call("GET", "/history/chat?span=nan"))[0] == 400


@pytest.mark.parametrize(
    ("method", "path", "status", "words"),
    [
        ("GET", "/health/nope", 404, 'unknown target "nope"'),
        ("POST", "/targets/nope/turns", 404, 'unknown target "nope"'),
        ("GET", "/nope", 404, "no such route"),
        ("GET", "/static/..%2Faccess.py", 404, "no such route"),
        ("GET", "/targets/chat/pause", 405, "takes POST"),
    ],
)
async def test_mistakes_are_named(call, method, path, status, words):
    got, answer = await call(method, path)
    assert got == status
    assert words in answer["error"]


async def test_a_bug_is_logged_and_not_shown(backend, call, caplog):
    backend.alive = lambda: 1 / 0
    status, answer = await call("GET", "/health")
    assert status == 500
    assert "division" not in answer["error"]
    assert "ZeroDivisionError" in caplog.text


async def test_every_file_of_the_page_is_served_under_a_strict_policy(call):
    for file in files("probed.web").joinpath("static").iterdir():
        assert await call("GET", f"/static/{file.name}") == (200, file.read_text())
    assert "<title>probed</title>" in (await call("GET", "/"))[1]
    assert "default-src 'none'" in call.headers["Content-Security-Policy"]
    assert "unsafe" not in call.headers["Content-Security-Policy"]


async def test_a_port_in_use_is_refused_with_the_fix(backend, call):
    with pytest.raises(ListenError, match="another probed"):
        await WebServer(backend, Address("127.0.0.1", call.port), TOKEN).start()


async def test_many_targets_share_a_rendering_until_the_operator_acts(backend, call, monkeypatch):
    monkeypatch.setattr("probed.web.bodies.REUSE_FACTOR", 1e9)
    monkeypatch.setattr("probed.web.bodies.REUSE_MAX_S", 3600)
    backend.targets |= {f"t{n}": healthy(f"t{n}") for n in range(300)}
    first = await call("GET", "/status")
    assert list(first[1]["targets"]) == list(backend.targets)
    assert await call("GET", "/status") == first
    assert backend.snapshots == 1
    await call("POST", "/targets/chat/pause", headers=AUTH)
    assert (await call("GET", "/status"))[1]["targets"]["chat"]["paused_until"]


async def test_an_unexplained_stop_is_not_ok(backend, call):
    for unexplained in (False, True):
        backend.change("chat", state=State.STOPPED, unexplained=unexplained, tally=Tally(crashes=2))
        _, status = await call("GET", "/status")
        chat = status["targets"]["chat"]
        assert status["ok"] is chat["ok"] is (not unexplained)
        assert (chat["unexplained"], chat["crashes"]) == (unexplained, 2)
        _, metrics = await call("GET", "/metrics")
        assert f'probed_ok{{target="chat"}} {float(not unexplained)}' in metrics
        assert 'probed_crashes_total{target="chat"} 2.0' in metrics
