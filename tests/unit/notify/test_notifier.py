"""The notifier with a real store, against receivers on loopback."""

import asyncio
import logging
import re
import socket
import sys
import time
from dataclasses import replace
from datetime import datetime

import pytest

from probed.config import Receiver
from probed.daemon.traffic import judge_report
from probed.model.probes import Warn
from probed.model.traffic import Report
from probed.notify import Notifier, channels, check_receiver, notifier, outbox
from probed.store import Store
from probed.text import redact
from tests.support.ports import free_port
from tests.support.receiver import Listener
from tests.support.statuses import BAD, GOOD, TARGETS, incident, status
from tests.support.waiting import until

TOKEN = "tok/en+0123456789"
SECRET_PATH = "T0123-B0456-secret-path"
SPIKING = status("healthy", warnings={Warn.SPIKE: "9 of the last 50"})


class Daemon:
    """What probed does with a notifier, on a clock that tests can move."""

    def __init__(self, folder):
        self.folder, self.now, self.alive, self.notifier = folder, 0, True, None

    async def start(self, *receivers):
        await self.stop()
        self.store = Store.open(self.folder, retention_s=60)
        self.notifier = Notifier(
            receivers, self.store, alive=lambda: self.alive, clock=lambda: self.now
        )
        self.notifier.configure(receivers, TARGETS)
        self.notifier.start()
        return self.notifier

    async def stop(self):
        if self.notifier:
            await self.notifier.close()
            await self.store.close()
            self.notifier = None

    async def delivered(self):
        await until(lambda: not self.store.keys(outbox.STORED_AS))


@pytest.fixture
async def daemon(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox, "RETRY_FIRST_S", 0.005)
    monkeypatch.setattr(notifier, "REVIEW_EVERY_S", 0.01)
    monkeypatch.setenv("ALERT_TOKEN", TOKEN)
    daemon = Daemon(tmp_path)
    yield daemon
    await daemon.stop()


@pytest.fixture
def hook():
    with Listener() as listener:
        yield listener


def webhook(listener, **fields):
    return Receiver(type="webhook", url=f"{listener.url}/{SECRET_PATH}", **fields)


def kinds(listener):
    return [body["kind"] for body in listener.bodies]


def answering(*statuses, headers=None):
    """These, and then 200."""
    left = iter(statuses)
    return lambda heard: (next(left, 200), headers or {}, heard.path.encode())


async def test_an_episode_tells_a_person_what_they_need(daemon, hook):
    alerts = await daemon.start(webhook(hook, token_env="ALERT_TOKEN"))
    alerts.observe(
        status("unhealthy", reason="degenerate, 3 probes in a row", hold_reason="a turn")
    )
    alerts.restarted(status("restarting"), incident())
    alerts.restarted(status("restarting"), incident())
    alerts.observe(status("healthy"))
    await daemon.delivered()

    assert kinds(hook) == ["unhealthy", "restarted", "recovered"]
    first, _, last = hook.bodies
    assert first["title"] == f"chat on {socket.gethostname()} is unhealthy"
    assert first["message"].splitlines() == [
        "Status: degenerate, 3 probes in a row",
        f'Reply: "{BAD.text[:199]}…"',
        "Next: no restart for now: a turn",
        "Advice: If this comes back, check the model file's checksum and the GPU's memory.",
        "Unit: llama@smol.service",
        "Model: smol-Q8_0",
        "Server: llamacpp b1234",
    ]
    assert first["details"]["findings"] == "repetition_ratio 0.99 (threshold 0.5)"
    assert last["resolves"] == ["restarted", "unhealthy"]
    assert hook.heard[0].headers["Authorization"] == f"Bearer {TOKEN}"


async def test_no_field_carries_a_models_markup(daemon, hook):
    nasty = "@everyone <!channel>"
    probe = replace(BAD, text=nasty, detail=f"{nasty}!", model=nasty, advice=nasty)
    alerts = await daemon.start(webhook(hook))
    alerts.observe(status("unhealthy", reason=nasty, last_probe=probe, server_version=nasty))
    await daemon.delivered()
    assert "everyone" in str(hook.bodies)
    assert "@everyone" not in str(hook.bodies) and "<!" not in str(hook.bodies)


@pytest.mark.parametrize(
    ("token_in", "path", "header"),
    [
        ("header", "/push/message", TOKEN),
        ("query", "/push/message?token=tok/en%2B0123456789", None),
    ],
)
async def test_gotify(daemon, hook, token_in, path, header):
    url = f"{hook.url}/push/"
    alerts = await daemon.start(
        Receiver(type="gotify", url=url, token_env="ALERT_TOKEN", token_in=token_in)
    )
    alerts.observe(SPIKING)
    await daemon.delivered()
    [heard] = hook.heard
    assert (heard.method, heard.path, heard.headers.get("X-Gotify-Key")) == ("POST", path, header)
    assert heard.json.keys() == {"title", "message", "priority"}
    assert heard.json["priority"] == 8
    assert "0123456789" not in redact(heard.path)


async def test_single_reports_are_opt_in_rate_limited_and_private(daemon, hook):
    report = Report(text="my private words " * 50, model="qwen", params={"temperature": 0.1})
    judged = judge_report(report, TARGETS["chat"])
    with Listener() as other:
        alerts = await daemon.start(webhook(hook, degenerate_reports=True), webhook(other))
        for daemon.now in (0, 1, 59, 60):
            alerts.degenerate_report(status("healthy"), judged)
        await daemon.delivered()
    assert [body["priority"] for body in hook.bodies] == [7, 7]
    assert hook.bodies[0]["details"]["parameters"] == "temperature 0.1"
    assert "private" not in str(hook.bodies)
    assert other.heard == []


async def test_a_restart_neither_repeats_nor_resolves_an_open_alert(daemon, hook):
    (await daemon.start(webhook(hook))).observe(status("unhealthy"))
    await daemon.delivered()
    alerts = await daemon.start(webhook(hook))
    for each in (status("healthy", last_probe=None), status("suspect"), status("unhealthy")):
        alerts.observe(each)
    (await daemon.start(webhook(hook))).observe(status("healthy"))
    await daemon.delivered()
    assert kinds(hook) == ["unhealthy", "recovered"]


async def test_the_spike_cooldown_survives_a_restart(daemon, hook):
    alerts = await daemon.start(webhook(hook))
    alerts.observe(SPIKING)
    alerts.observe(status("healthy"))
    daemon.now = 300
    await until(lambda: len(hook.heard) == 2, what="the alert to clear by time alone")
    await daemon.delivered()
    alerts = await daemon.start(webhook(hook))
    alerts.observe(SPIKING)
    await daemon.delivered()
    assert kinds(hook) == ["spike", "cleared"]
    daemon.now = 600
    alerts.observe(SPIKING)
    await daemon.delivered()
    assert kinds(hook) == ["spike", "cleared", "spike"]


async def test_a_removed_target_resolves_its_alerts(daemon, hook):
    alerts = await daemon.start(webhook(hook))
    alerts.observe(status("gave_up", warnings={Warn.DRIFT: "by 2"}))
    alerts.configure([webhook(hook)], {})
    alerts.observe(status("unhealthy"))
    await daemon.delivered()
    assert kinds(hook) == ["gave_up", "drift", "cleared"]
    assert hook.bodies[-1]["resolves"] == ["drift", "gave_up"]
    assert daemon.store.keys(notifier.STORED_AS) == []


async def test_retries_keep_the_order_through_a_brief_refusal(daemon, hook):
    hook.answer = answering(500, 429, 200, 404)
    alerts = await daemon.start(webhook(hook))
    for state in ("unhealthy", "gave_up", "healthy"):
        alerts.observe(status(state))
    await daemon.delivered()
    assert kinds(hook) == ["unhealthy"] * 3 + ["gave_up", "gave_up", "recovered"]
    assert len({body["id"] for body in hook.bodies}) == 3
    assert alerts.problems == ()


async def test_the_back_off_doubles_to_a_cap_and_obeys_retry_after(daemon, hook, monkeypatch):
    waits = []

    class Recording:
        def __getattr__(self, name):
            return getattr(asyncio, name)

        async def sleep(self, seconds):
            waits.append(seconds)

    monkeypatch.setattr(outbox, "asyncio", Recording())
    monkeypatch.setattr(outbox, "RETRY_FIRST_S", 10)
    alerts = await daemon.start(webhook(hook))
    hook.answer = answering(*[503] * 5)
    alerts.observe(status("unhealthy"))
    await daemon.delivered()
    hook.answer = answering(429, headers={"Retry-After": "90"})
    alerts.observe(status("healthy"))
    await daemon.delivered()
    assert waits == [10, 20, 40, 60, 60, 90]


async def test_waiting_alerts_survive_a_restart_and_no_secret_is_written(daemon, hook, caplog):
    caplog.set_level(logging.DEBUG)
    receiver = webhook(hook, token_env="ALERT_TOKEN", token_in="query")
    hook.answer = lambda heard: (503, {}, heard.path.encode())
    alerts = await daemon.start(receiver)
    alerts.observe(status("unhealthy"))
    await until(lambda: alerts.problems)
    assert alerts.problems == ("notify[0] (webhook): cannot deliver: HTTP 503",)
    await daemon.stop()
    written = caplog.text + str([path.read_bytes() for path in daemon.folder.iterdir()])
    assert "is unhealthy" in written
    assert not [secret for secret in ("0123456789", SECRET_PATH, hook.url) if secret in written]
    assert SECRET_PATH not in redact(f"cannot POST /{SECRET_PATH}")

    hook.answer = answering()
    (await daemon.start(receiver)).observe(status("healthy"))
    await daemon.delivered()
    assert kinds(hook)[-2:] == ["unhealthy", "recovered"]


async def test_a_full_outbox_drops_its_oldest_and_old_alerts_expire(daemon, hook, monkeypatch):
    monkeypatch.setattr(outbox, "ALERTS_MAX", 3)
    alerts = await daemon.start(webhook(hook))
    for id in "abcde":
        alerts.restarted(status("restarting"), incident(id))
    await daemon.delivered()
    assert [body["id"] for body in hook.bodies] == ["c", "d", "e"]

    monkeypatch.setattr(outbox, "GIVE_UP_AFTER_S", 0)
    hook.answer = answering(503)
    alerts.observe(status("healthy"))
    await daemon.delivered()
    assert kinds(hook).count("recovered") == 1


async def test_a_silent_receiver_delays_no_other_and_can_be_removed(daemon, hook, monkeypatch):
    monkeypatch.setattr(channels, "TIMEOUT_S", 3600)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        stuck = Receiver(type="webhook", url=f"http://127.0.0.1:{silent.getsockname()[1]}")
        alerts = await daemon.start(stuck, webhook(hook))
        alerts.observe(status("unhealthy"))
        await until(lambda: hook.heard)
        alerts.configure([webhook(hook)], TARGETS)
        await daemon.delivered()
    assert kinds(hook) == ["unhealthy"]


async def test_alertmanager_hears_again_under_the_same_labels(daemon, hook):
    alerts = await daemon.start(Receiver(type="alertmanager", url=hook.url, interval=0.01))
    alerts.observe(status("unhealthy"))
    await until(lambda: len(hook.heard) >= 3)
    alerts.observe(status("healthy", model="another"))
    await daemon.delivered()
    *firing, resolved, brief = [entry for body in hook.bodies for entry in body]
    assert brief["labels"]["alertname"] == "ProbedRecovered"
    assert {heard.path for heard in hook.heard} == {"/api/v2/alerts"}
    for entry in firing:
        assert (entry["labels"], entry["startsAt"]) == (resolved["labels"], resolved["startsAt"])
        assert datetime.fromisoformat(entry["endsAt"]).timestamp() > time.time()
    assert datetime.fromisoformat(resolved["endsAt"]).timestamp() <= time.time()


async def test_the_heartbeat_stops_while_probed_is_not_alive(daemon, hook):
    asked = []

    class Stuck:
        def __bool__(self):
            asked.append(True)
            return False

    daemon.alive = Stuck()
    alerts = await daemon.start(Receiver(type="heartbeat", url=f"{hook.url}/ping", interval=0.01))
    alerts.observe(status("unhealthy"))
    await until(lambda: len(asked) >= 3)
    assert hook.heard == []
    daemon.alive = True
    await until(lambda: len(hook.heard) >= 3)
    assert {(heard.method, heard.path) for heard in hook.heard} == {("GET", "/ping")}


async def test_proxy_variables_apply_except_to_loopback(hook, monkeypatch):
    for name in ("no_proxy", "NO_PROXY", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with Listener() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        assert await check_receiver(webhook(hook), send=True) is None
        monkeypatch.setattr(channels, "is_loopback", lambda url: False)
        assert await check_receiver(webhook(hook), send=True) is None
    assert kinds(hook) == ["test"]
    assert [heard.path for heard in proxy.heard] == [webhook(hook).url]


def test_what_counts_as_loopback():
    local = ["localhost", "a.localhost", "127.0.0.1", "127.9.9.9", "[::1]"]
    hosts = [*local, "localhost.example.org", "127.0.0.1.example.org", "192.0.2.1"]
    assert [host for host in hosts if channels.is_loopback(f"http://{host}:1/")] == local


async def test_apprise_delivers_and_logs_no_url(daemon, hook, caplog):
    caplog.set_level(logging.DEBUG)
    hook.answer = answering(500)
    url = f"{hook.url.replace('http', 'json')}/{SECRET_PATH}"
    (await daemon.start(Receiver(type="apprise", url=url))).observe(status("unhealthy"))
    await daemon.delivered()
    assert [body["type"] for body in hook.bodies] == ["failure", "failure"]
    assert "Model: smol-Q8_0" in hook.bodies[1]["message"]
    assert "apprise could not deliver" in caplog.text
    assert SECRET_PATH not in caplog.text


async def test_apprise_problems_come_with_the_fix(monkeypatch):
    receiver = Receiver(type="apprise", url="nonsense://a")
    assert "does not know" in await check_receiver(receiver, send=False)
    monkeypatch.setitem(sys.modules, "apprise", None)
    assert "pipx inject probed apprise" in await check_receiver(receiver, send=False)


async def test_a_check_names_the_problem_and_sends_only_if_asked(hook, monkeypatch):
    hook.answer = answering(404, 401)
    assert await check_receiver(webhook(hook), send=False) is None
    assert [(heard.method, heard.path) for heard in hook.heard] == [("OPTIONS", "/")]
    assert await check_receiver(webhook(hook), send=True) == "HTTP 401; check the token"
    assert "is not set" in await check_receiver(webhook(hook, token_env="UNSET"), send=False)
    dead = Receiver(type="gotify", url=f"http://127.0.0.1:{free_port()}")
    assert "connection refused" in await check_receiver(dead, send=False)
    monkeypatch.setenv("HOOK", "hooks.example.org/a")
    schemeless = Receiver(type="webhook", url_env="HOOK")
    assert "must start with http" in await check_receiver(schemeless, send=True)


def turning_down(code, *bad):
    return lambda heard: (code if heard.json["kind"] in bad else 200, {}, b"")


@pytest.mark.parametrize("code", [400, 404, 500])
async def test_a_bad_alert_is_passed_and_still_delivered(daemon, hook, monkeypatch, code):
    monkeypatch.setattr(outbox, "RETRY_MAX_S", 0.02)
    hook.answer = turning_down(code, "unhealthy")
    alerts = await daemon.start(webhook(hook))
    alerts.observe(status("unhealthy"))
    alerts.restarted(status("restarting"), incident())
    await until(lambda: "restarted" in kinds(hook)[:-1])
    assert len(daemon.store.keys(outbox.STORED_AS)) == 1
    hook.answer = answering()
    await daemon.delivered()
    assert (kinds(hook)[-1], kinds(hook).count("restarted")) == ("unhealthy", 1)


async def test_a_refused_alert_never_follows_its_end(daemon, hook, caplog):
    hook.answer = turning_down(400, "unhealthy")
    alerts = await daemon.start(webhook(hook))
    alerts.observe(status("unhealthy"))
    alerts.observe(status("healthy"))
    await daemon.delivered()
    assert kinds(hook) == ["unhealthy"] * (outbox.REFUSED_RETRIES + 1) + ["recovered"]
    assert "dropped an alert" in caplog.text


async def test_only_an_open_alert_outlasts_the_patience(daemon, hook, monkeypatch):
    monkeypatch.setattr(outbox, "REFUSED_GIVE_UP_AFTER_S", 0)
    hook.answer = answering(400, 400, 400)
    alerts = await daemon.start(webhook(hook))
    alerts.crashed(status("starting"))
    alerts.observe(status("unhealthy"))
    await daemon.delivered()
    assert kinds(hook) == ["crashed"] + ["unhealthy"] * 3


async def test_the_model_that_failed_is_remembered_across_a_restart(daemon, hook):
    (await daemon.start(webhook(hook))).observe(status("unhealthy", models={BAD.model: BAD}))
    await daemon.delivered()
    other = replace(GOOD, model="other")
    alerts = await daemon.start(webhook(hook))
    alerts.observe(status("healthy", models={"other": other}, last_probe=other))
    daemon.now = 300
    await until(lambda: len(hook.heard) == 2)
    assert kinds(hook) == ["unhealthy", "cleared"]
    details = hook.bodies[1]["details"]
    assert re.fullmatch("Resolved: chat on .* is now serving other", hook.bodies[1]["title"])
    assert details["status"] == "the model that failed, smol-Q8_0, is not being served now"
    assert details["model"] == BAD.model


async def test_alerts_stored_without_the_later_keys_still_end(daemon, hook):
    (await daemon.start(webhook(hook))).observe(status("unhealthy"))
    await daemon.delivered()
    saved = daemon.store.get(notifier.STORED_AS, "chat")
    daemon.store.put(notifier.STORED_AS, "chat", {key: saved[key] for key in ("open", "spike_at")})
    (await daemon.start(webhook(hook))).observe(status("healthy"))
    await daemon.delivered()
    assert kinds(hook) == ["unhealthy", "recovered"]


async def test_an_unexplained_stop_is_critical(daemon, hook):
    (await daemon.start(webhook(hook))).observe(status("stopped", unexplained=True))
    await daemon.delivered()
    [body] = hook.bodies
    assert (body["kind"], body["severity"]) == ("stopped", "critical")
    assert "probed leaves it down" in body["details"]["advice"]


async def test_crashes_are_rate_limited_and_none_goes_untold(daemon, hook):
    alerts = await daemon.start(webhook(hook))
    for daemon.now in (0, 1, 2, 599):
        alerts.crashed(status("starting"))
    await daemon.delivered()
    (await daemon.start(webhook(hook))).observe(status("healthy"))
    await daemon.delivered()
    assert kinds(hook) == ["crashed"]
    daemon.now = 600
    await until(lambda: len(hook.heard) == 2)
    assert [body["details"]["crashes"] for body in hook.bodies] == ["1", "3"]
    assert "crashed 3 times" in hook.bodies[1]["title"]
