"""What a new or changed receiver is sent, and that an unchanged one is sent nothing twice."""

import time
from dataclasses import replace

import pytest

from probed.config import Receiver
from probed.daemon.traffic import judge_report
from probed.model.traffic import Report
from probed.notify import channels, outbox
from probed.notify.alert import Kind
from tests.support.ports import free_port
from tests.support.receiver import Listener
from tests.support.statuses import TARGETS, incident, status
from tests.support.waiting import until
from tests.unit.notify.test_notifier import Daemon, answering, kinds, webhook


@pytest.fixture
async def daemon(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox, "RETRY_FIRST_S", 0.005)
    monkeypatch.setattr(outbox, "RETRY_MAX_S", 0.02)
    daemon = Daemon(tmp_path / "state")
    yield daemon
    await daemon.stop()


@pytest.fixture
def hook():
    with Listener() as listener:
        yield listener


@pytest.fixture
def other():
    with Listener() as listener:
        yield listener


@pytest.fixture(params=["reload", "restart"])
def switch(request, daemon):
    """Puts these receivers in force."""

    async def switch(*receivers):
        if request.param == "restart":
            return await daemon.start(*receivers)
        daemon.notifier.configure(receivers, TARGETS)
        return daemon.notifier

    return switch


def mistyped():
    return Receiver(type="webhook", url=f"http://127.0.0.1:{free_port()}")


async def heard(daemon, listener, count):
    await until(lambda: len(listener.heard) >= count)
    await daemon.delivered()
    return listener.bodies


async def test_a_corrected_url_gets_all_that_was_waiting_once_and_in_order(daemon, switch, hook):
    alerts = await daemon.start(mistyped())
    alerts.crashed(status("starting"))
    for state in ("unhealthy", "healthy", "unhealthy", "gave_up"):
        alerts.observe(status(state))
    await until(lambda: alerts.problems)
    alerts = await switch(webhook(hook))
    await heard(daemon, hook, 5)
    alerts.observe(status("healthy"))
    await daemon.delivered()
    assert " ".join(kinds(hook)) == "crashed unhealthy recovered unhealthy gave_up recovered"
    assert alerts.problems == ()


async def test_a_new_receiver_gets_open_alerts_and_an_old_one_none_again(
    daemon, switch, hook, other
):
    alerts = await daemon.start(webhook(other), mistyped())
    alerts.about_itself(Kind.FLEET, "etcd is down")
    alerts.observe(status("unhealthy"))
    alerts.restarted(status("restarting"), incident())
    alerts.observe(status("gave_up"))
    await until(lambda: len(other.heard) == len(daemon.store.keys(outbox.STORED_AS)) == 4)
    await switch(webhook(hook), webhook(other))
    assert await heard(daemon, hook, 4) == other.bodies  # with the same ids and times
    alerts = await switch(webhook(other, interval=30), webhook(hook))
    alerts.observe(status("healthy"))
    await daemon.delivered()
    assert hook.bodies == other.bodies
    assert kinds(hook) == ["fleet", "unhealthy", "restarted", "gave_up", "recovered"]


async def test_the_first_receiver_gets_what_is_open_and_not_what_has_ended(daemon, switch, hook):
    alerts = await daemon.start()
    alerts.crashed(status("starting"))
    for state in ("unhealthy", "healthy", "gave_up"):
        alerts.observe(status(state))
    await switch(webhook(hook))
    await heard(daemon, hook, 1)
    assert kinds(hook) == ["gave_up"]


@pytest.mark.parametrize("key", ["url_env", "url_file", "token_env", "token_file"])
async def test_a_changed_secret_is_a_changed_receiver_and_is_not_stored(
    daemon, switch, hook, key, tmp_path, monkeypatch
):
    def set_secret(word):
        secret = f"{hook.url}/{word}" if key.startswith("url") else word
        monkeypatch.setenv("SECRET", secret)
        (tmp_path / "secret").write_text(secret)

    place = {key: "SECRET" if key.endswith("env") else str(tmp_path / "secret")}
    receiver = Receiver(type="webhook", url=None if key.startswith("url") else hook.url, **place)
    set_secret("first-hush")
    alerts = await daemon.start(receiver)
    alerts.observe(status("unhealthy"))
    await daemon.delivered()
    hook.answer = lambda each: (200 if "second-hush" in str(each) else 401, {}, b"")
    alerts.observe(status("gave_up"))
    await until(lambda: alerts.problems)
    set_secret("second-hush")
    await switch(receiver)
    await daemon.delivered()
    (await switch(receiver)).observe(status("healthy"))
    await daemon.delivered()
    got = [each.json["kind"] for each in hook.heard if "second-hush" in str(each)]
    assert got == ["unhealthy", "gave_up", "recovered"]
    await daemon.stop()
    files = [path.read_bytes() for path in daemon.folder.iterdir() if path.is_file()]
    assert files and not any(b"hush" in each for each in files)


async def test_a_secret_that_was_missing_for_a_while_has_not_changed(
    daemon, switch, hook, monkeypatch
):
    receiver = webhook(hook, token_env="SECRET")
    monkeypatch.setenv("SECRET", "the-same-token")
    (await daemon.start(receiver)).observe(status("unhealthy"))
    await daemon.delivered()
    monkeypatch.delenv("SECRET")
    alerts = await switch(receiver)
    alerts.observe(status("gave_up"))
    await until(lambda: alerts.problems)
    monkeypatch.setenv("SECRET", "the-same-token")
    await switch(receiver)
    await daemon.delivered()
    assert kinds(hook) == ["unhealthy", "gave_up"]


@pytest.mark.parametrize(
    "change", [{"type": "gotify"}, {"token_in": "query"}, {"degenerate_reports": True}]
)
async def test_other_changes_count_too(daemon, switch, hook, change):
    (await daemon.start(webhook(hook))).observe(status("gave_up"))
    await daemon.delivered()
    await switch(replace(webhook(hook), **change))
    first, again = await heard(daemon, hook, 2)
    assert again["title"] == first["title"]


async def test_what_is_passed_on_obeys_each_receivers_filter(daemon, switch, hook, other):
    judged = judge_report(Report(text="again " * 100), TARGETS["chat"])
    alerts = await daemon.start(replace(mistyped(), degenerate_reports=True))
    alerts.degenerate_report(status("healthy"), judged)
    alerts.observe(status("gave_up"))
    daemon.alive = False  # so that the heartbeat has no reason of its own to send
    heartbeat = Receiver(type="heartbeat", url=other.url)
    await switch(webhook(hook, degenerate_reports=True), webhook(other), heartbeat)
    await daemon.delivered()
    assert (kinds(hook), kinds(other)) == (["degenerate_report", "gave_up"], ["gave_up"])


@pytest.mark.parametrize(
    ("later", "expected"),
    [(status("gave_up"), ["gave_up"]), (status("healthy", muted=True), ["recovered"])],
)
async def test_a_muted_target_waits_for_the_end_of_its_pause(daemon, switch, hook, later, expected):
    alerts = await daemon.start()
    alerts.observe(status("gave_up"))
    alerts.observe(status("gave_up", muted=True))
    alerts.about_itself(Kind.FLEET, "etcd is down")
    await switch(webhook(hook))
    await heard(daemon, hook, 1)
    alerts = await switch(webhook(hook))
    alerts.about_itself(Kind.FLEET, "")
    await daemon.delivered()
    assert kinds(hook) == ["fleet", "cleared"]
    alerts.observe(later)
    await heard(daemon, hook, 3)
    assert kinds(hook)[2:] == expected


async def test_a_full_queue_loses_no_open_alert(daemon, hook, monkeypatch):
    monkeypatch.setattr(outbox, "ALERTS_MAX", 4)
    alerts = await daemon.start(webhook(hook))
    alerts.observe(status("gave_up"))
    for id in "abcde":
        alerts.restarted(status("restarting"), incident(id))
    await heard(daemon, hook, 5)
    assert sorted(kinds(hook)) == ["gave_up"] + ["restarted"] * 4


@pytest.mark.parametrize("code", [301, 401, 403, 404])
async def test_a_wrong_url_or_token_does_not_use_up_the_queue(daemon, hook, monkeypatch, code):
    monkeypatch.setattr(outbox, "REFUSED_GIVE_UP_AFTER_S", 0)
    hook.answer = answering(code, code)
    (await daemon.start(webhook(hook))).crashed(status("starting"))
    await daemon.delivered()
    assert kinds(hook) == ["crashed"] * 3


@pytest.mark.parametrize("kind", ["gotify", "apprise"])
async def test_a_message_that_comes_late_says_when_it_is_from(daemon, hook, monkeypatch, kind):
    url = hook.url if kind == "gotify" else hook.url.replace("http", "json")
    alerts = await daemon.start(Receiver(type=kind, url=url))
    alerts.observe(status("gave_up"))
    began = time.time()
    await daemon.delivered()
    monkeypatch.setattr(channels, "LATE_AFTER_S", 0)
    await daemon.start(Receiver(type=kind, url=f"{url}/new"))
    prompt, late = await heard(daemon, hook, 2)
    first_line, rest = late["message"].split("\n", 1)
    minutes = {time.strftime("%Y-%m-%d %H:%M", time.localtime(at)) for at in (began - 5, began)}
    assert any(first_line.startswith(f"Sent late: this is from {each}") for each in minutes)
    assert rest == prompt["message"]
