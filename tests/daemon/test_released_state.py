"""What a released probed stored means the same to this one. Never rewrite a file; add another.

record-state-0.2.0 shows how that store was made. No daemon is started here, so nothing is sent to
the URLs that the stores name.
"""

import json
import math
import shutil
import sqlite3
from contextlib import asynccontextmanager, closing
from pathlib import Path

import pytest

from probed.config import Receiver, Settings, Target
from probed.daemon.app import Daemon
from probed.daemon.host import Outside
from probed.model.probes import SERVER
from probed.model.units import Phase
from probed.notify import Notifier
from probed.probe.learned import LearnedStore
from probed.probe.models import LoadedModels, Uses
from probed.store import Store
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time

FOR_EVER_S = 100 * 365 * 86400
CLOSED_AT = 102_525.0  # when 0.2.0 stopped, on the virtual clock


def target_of_0_2_0(index, name):
    unit = "auto" if name == "auto" else f"{name}.service"
    return Target(name=name, url=f"http://127.0.0.1:{19001 + index}", unit=unit)


NAMES = ("ollama", "chat", "broken", "auto", "stopped", "foreign", "embed")
TARGETS = {
    "0.1.0": {"chat": Target(name="chat", url="http://127.0.0.1:42021", restart_command=("true",))},
    "0.2.0": {name: target_of_0_2_0(index, name) for index, name in enumerate(NAMES)},
}
every_release = pytest.mark.parametrize("release", TARGETS)


def recorded(release):
    return Path(__file__).with_name(f"state-{release}.db")


def rows(file, query):
    with closing(sqlite3.connect(f"{file.as_uri()}?immutable=1", uri=True)) as database:
        return database.execute(query).fetchall()


def bodies(file, query):
    """The JSON in the query's last column, by the columns before it."""
    return {tuple(key): json.loads(body) for *key, body in rows(file, query)}


def documents(release, kind):
    query = f"SELECT CAST(key AS TEXT), body FROM documents WHERE CAST(kind AS TEXT) = '{kind}'"
    return {key: body for (key,), body in bodies(recorded(release), query).items()}


def assert_keeps(old, new, where="the record"):
    """A later release may add keys, but every old value stays under its old key."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{where} has lost {key}"
            assert_keeps(value, new[key], f"{where} > {key}")
    else:
        assert json.dumps(old) == json.dumps(new) or old == new, where  # NaN equals only as text


@pytest.fixture(autouse=True)
def a_minute_later(virtual_clock):
    virtual_clock.now = CLOSED_AT + 60


@asynccontextmanager
async def store_in(folder, release=None):
    folder.mkdir(exist_ok=True)
    if release:
        shutil.copy(recorded(release), folder / "probed.db")
    store = Store.open(folder, retention_s=FOR_EVER_S)
    try:
        assert (store.problem, store.ledger_lost) == (None, False)
        yield store
    finally:
        await store.close()


@asynccontextmanager
async def daemon_on(folder, release):
    settings = Settings(targets=TARGETS[release], state_dir=folder)
    async with store_in(folder, release) as store:
        daemon = Daemon(settings, Outside(store))
        try:
            await daemon.configure(settings)
            yield daemon, store
        finally:
            await daemon.close()


@pytest.fixture
def units(systemd):
    """As 0.2.0 left them."""
    units = {name: systemd.add(f"{name}.service") for name in NAMES}
    for name, restarts, started in (("chat", 2, 101027.5), ("broken", 3, 101722.84999990463)):
        units[name].restarts, units[name].started = restarts, started
    units["stopped"].phase = Phase.CRASHED  # only the store knows that its stop was asked for
    return units


@every_release
async def test_every_record_is_read_and_written_again_with_the_same_values(tmp_path, release):
    old, new = recorded(release), tmp_path / "new/probed.db"
    attempts = "SELECT id, json_extract(entry, '$.attempt') FROM ledger"
    queries = ["SELECT id, target, at, body FROM incidents", "SELECT *, 'null' FROM samples"]
    async with store_in(tmp_path / "old", release) as source, store_in(new.parent) as copy:
        for unit in {attempt["unit"] for attempt in bodies(old, attempts).values()}:
            for attempt in source.attempts(unit):
                await copy.record(attempt)
        for incident in await source.incidents():
            copy.save_incident(incident)
        for name in TARGETS[release]:
            for sample in await source.history(name, 0):
                copy.add_sample(name, sample)
        for outage in (await source.summary(NAMES, 0, math.inf)).outages:
            copy.save_outage(outage)
    if release == "0.1.0":  # from another boot, so `began` has moved onto this boot's clock
        queries.append("SELECT id, json_remove(entry -> 'attempt', '$.began') FROM ledger")
    else:
        queries += [attempts, "SELECT * FROM outages"]
    for query in queries:
        assert bodies(old, query)
        assert_keeps(bodies(old, query), bodies(new, query), query)


@every_release
async def test_what_was_learned_is_read_and_written_again_with_the_same_values(tmp_path, release):
    async with store_in(tmp_path, release) as store:
        for key, old in documents(release, "baseline").items():
            name, model = key.split("/")
            records = LearnedStore(TARGETS[release][name], store)
            learned = records.load(model)
            store.delete("baseline", key)
            records.save(model, learned, {model})
            del old["at"], old["record"]["recalls"]  # `deep_passes` has taken its place
            assert "recalls" not in store.get("baseline", key)["record"]
            assert_keeps(old, store.get("baseline", key), key)


@every_release
async def test_a_model_that_has_passed_is_known_to_have(tmp_path, release):
    async with store_in(tmp_path, release) as store:
        models = LoadedModels(TARGETS[release]["chat"], store, Uses())
        assert [models.never_passed(name) for name in ("smol", SERVER, "new")] == [0, 0, 1]


async def test_the_state_of_0_1_0(tmp_path):
    async with daemon_on(tmp_path, "0.1.0") as (daemon, store):
        status = daemon.target("chat")
        assert (status.state, status.model) == ("gave_up", "smol")
        assert status.baseline_tokens_per_s == 50
        assert (status.traffic.window, status.traffic.window_degenerate) == (2, 1)
        assert store.get_moment("pause", "chat") is not None
        incidents = await daemon.incidents("chat", 10)
        assert [incident.outcome for incident in incidents] == ["not_cured"] * 3
        assert (await daemon.incident(incidents[0].id)).evidence["probes"][-1]["text"] == "G" * 30
        assert {sample.cause for sample in await daemon.history("chat", 0)} == {None, "char_run"}


async def test_the_state_of_0_2_0(tmp_path, units):
    async with daemon_on(tmp_path, "0.2.0") as (daemon, store):
        ollama, chat, broken, auto, stopped, _, embed = map(daemon.target, NAMES)
        assert (ollama.model, ollama.restarts) == ("b:latest", 2)
        assert (chat.model, chat.baseline_tokens_per_s) == ("smol", 50)
        assert (chat.restarts, chat.takes_traffic) == (1, True)  # and a drill, which is free
        assert (chat.traffic.window, chat.traffic.window_degenerate) == (4, 3)
        assert (broken.state, broken.restarts, broken.takes_traffic) == ("gave_up", 3, False)
        assert auto.unit == "auto.service"
        assert stopped.state == "stopped"
        assert (embed.paused_until, embed.muted) == (1_800_188_925, True)
        assert store.ledger_lost_at == 100_000

        evidence = (await daemon.incident("cfe9e913")).evidence
        assert evidence["proofs"]["not_our_doing"] == "the same request used to pass"
        assert evidence["journal"] == ["half an emoji: \ud83d"]
        assert evidence["unit"] == {"MemoryMax": math.inf}

        [day] = (await daemon.past("chat", 0, math.inf)).targets["chat"].days
        assert (day.watched_s, day.down_s, day.outages, day.bad_replies) == (2500, 2.5, 1, 3)
        assert (day.tokens_per_s, day.memory_bytes) == (pytest.approx(50), 2e9)
        still_open = [outage.target for outage in await store.open_outages()]
        assert sorted(still_open) == ["broken", "ollama", "stopped"]


async def test_every_kind_of_document_is_still_read_and_kept(tmp_path, units, monkeypatch):
    read, get = set(), Store.get

    def noting_get(store, kind, key):
        if (found := get(store, kind, key)) is not None:
            read.add(kind)
        return found

    query = "SELECT CAST(kind AS TEXT), CAST(key AS TEXT), body FROM documents"
    old = bodies(recorded("0.2.0"), f"{query} WHERE CAST(kind AS TEXT) != 'outbox'")
    monkeypatch.setattr(Store, "get", noting_get)
    async with daemon_on(tmp_path, "0.2.0") as (daemon, _):
        await daemon.snapshot()
    assert read >= {kind for kind, _ in old}
    kept = {name: body for name, body in old.items() if name[0] != "passed"}  # follows the unit
    assert_keeps(kept, bodies(tmp_path / "probed.db", query))


async def test_queued_alerts_are_sent_and_open_ones_still_fire(tmp_path, hook, monkeypatch):
    monkeypatch.setenv("HOOK", f"{hook.url}/webhook")
    receivers = [
        Receiver(type="webhook", url_env="HOOK"),
        Receiver(type="alertmanager", url=hook.url),
    ]
    queued = [alert for _, alert in sorted(documents("0.2.0", "outbox").items())]

    def sent(path):
        return [request.json for request in hook.requests if request.path == path]

    async with store_in(tmp_path, "0.2.0") as store:
        notifier = Notifier(receivers, store, alive=lambda: True)
        notifier.configure(receivers, TARGETS["0.2.0"])
        notifier.start()
        await until(lambda: len(sent("/webhook")) == len(queued) and sent("/api/v2/alerts"))
        await notifier.close()
    for alert, payload in zip(queued, sent("/webhook"), strict=True):
        assert all(payload[key] == alert[key] for key in ("id", "kind", "target", "host", "title"))
        assert list(payload["details"].items()) == list(map(tuple, alert["details"]))
        assert list(payload["resolves"]) == list(alert["resolves"])
    firing = {entry["labels"]["target"] for batch in sent("/api/v2/alerts") for entry in batch}
    assert firing == {"broken", "foreign", "ollama"}
