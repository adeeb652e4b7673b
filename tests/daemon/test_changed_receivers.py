"""Open alerts across a change of receivers, and an upgrade. The daemon runs at its defaults."""

import asyncio

import pytest

from probed.config import Receiver
from probed.notify import Notifier
from tests.daemon.test_released_state import CLOSED_AT, TARGETS, documents, store_in
from tests.support.daemon import probed, write_config
from tests.support.ports import free_port

pytestmark = pytest.mark.virtual_time


def sent(hook, path):
    return [request.json for request in hook.requests if request.path == path]


def notifying(url):
    return {"defaults": {}, "notify": [{"type": "webhook", "url": url}]}


async def test_a_url_is_corrected_after_probed_gave_up(tmp_path, server, unit, hook):
    chat = {"url": server.url, "unit": unit.name}
    async with probed(tmp_path, notifying(f"http://127.0.0.1:{free_port()}"), chat=chat) as daemon:
        daemon.patience_s = 3600
        await daemon.probes(1)
        server.text, unit.on_restart = "G" * 30, lambda: None
        await daemon.reaches("gave_up")
        write_config(tmp_path, {"chat": chat}, **notifying(f"{hook.url}/a"))
        await daemon.core.reload()
        await asyncio.sleep(5)
        story = [each["kind"] for each in sent(hook, "/a")]
        assert story == ["unhealthy", "restarted", "restarted", "restarted", "gave_up"]
        await daemon.core.pause("chat", 600, mute=True)

    async with probed(tmp_path, notifying(f"{hook.url}/b"), chat=chat) as daemon:
        await asyncio.sleep(60)
        assert sent(hook, "/b") == []
        await daemon.core.resume("chat")
        await asyncio.sleep(5)
        unhealthy, _, _, *latest = sent(hook, "/a")
        assert sent(hook, "/b") == [unhealthy, *latest]
        server.heal()
        await asyncio.sleep(600)
    assert sent(hook, "/b")[3]["resolves"] == ["gave_up", "restarted", "unhealthy"]


async def run_notifier(store, release, *receivers):
    notifier = Notifier(receivers, store, alive=lambda: True)
    notifier.configure(receivers, TARGETS[release])
    notifier.start()
    await asyncio.sleep(5)
    await notifier.close()


@pytest.mark.parametrize("release", TARGETS)
async def test_an_upgrade_repeats_nothing(tmp_path, hook, release, virtual_clock, monkeypatch):
    virtual_clock.now = CLOSED_AT + 60
    monkeypatch.setenv("HOOK", f"{hook.url}/old")
    old, new = (Receiver(type="webhook", url_env="HOOK"), Receiver(type="webhook", url=hook.url))
    is_open = {
        alert["id"] for each in documents(release, "alerts").values() for alert in each["open"]
    }
    async with store_in(tmp_path, release) as store:
        for key in store.keys("outbox"):  # as if that release had delivered them
            store.delete("outbox", key)
        await run_notifier(store, release, old)
        await run_notifier(store, release, new, old)
    assert is_open
    assert sent(hook, "/old") == []
    assert sorted(each["id"] for each in sent(hook, "/")) == sorted(is_open)


async def test_a_url_that_is_corrected_at_an_upgrade_gets_its_queue(tmp_path, hook, virtual_clock):
    virtual_clock.now = CLOSED_AT + 60
    queued = [alert["id"] for _, alert in sorted(documents("0.2.0", "outbox").items())]
    corrected = Receiver(type="webhook", url=hook.url, degenerate_reports=True)
    async with store_in(tmp_path, "0.2.0") as store:
        await run_notifier(store, "0.2.0", corrected)
    assert queued
    assert [each["id"] for each in sent(hook, "/")] == queued
