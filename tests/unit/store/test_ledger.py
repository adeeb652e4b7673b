import random
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from probed.model.units import Outcome
from probed.store import ledger
from tests.unit.store.records import UNIT, attempt, clock, ids

NOON = 1_800_000_000


async def test_attempts_come_back_in_order_with_their_updates(reopen):
    store = await reopen()
    first, second = attempt("z", invocation="i1"), attempt("a", began=2.0)
    cured = replace(first, outcome=Outcome.CURED, successor="i2", settled=True)
    for each in (first, second, cured, attempt("other", unit="user:\ud800")):
        await store.record(each)
    assert store.attempts(UNIT) == [cured, second]
    store = await reopen()
    assert store.attempts(UNIT) == [cured, second]
    assert ids(store, "user:\ud800") == ["other"]
    assert (store.problem, store.ledger_lost) == (None, False)


@pytest.mark.parametrize(
    ("later", "began"),
    [
        pytest.param(clock("A", 1100, NOON + 10**8), 900, id="same boot, clock ahead"),
        pytest.param(clock("A", 1100, 0), 900, id="same boot, clock back"),
        pytest.param(clock("B", 60, NOON + 500), -540, id="reboot"),
        pytest.param(clock("B", 60, 0), ledger.JUST_BEFORE_BOOT, id="reboot, clock back"),
        pytest.param(clock("", 1100, NOON + 100), 900, id="no boot id"),
        pytest.param(clock("", 1100, 0), 1100, id="no boot id, clock back"),
    ],
)
async def test_an_attempts_age(reopen, later, began):
    store = await reopen(clock=clock("A", 1000, NOON))
    await store.record(attempt(began=900))
    assert [a.began for a in (await reopen(clock=later)).attempts(UNIT)] == [began]


async def test_the_wall_clock_is_asked_once_per_boot(reopen):
    await (await reopen(clock=clock("A", 1000, NOON))).record(attempt(began=1000))
    await reopen(clock=clock("B", 60, NOON + 100))
    store = await reopen(clock=clock("B", 70, NOON + 10**8))
    assert store.attempts(UNIT)[0].began == -40


async def test_a_boot_in_1970_does_not_age_the_ledger(reopen):
    await (await reopen(clock=clock("A", 1000, NOON))).record(attempt(began=1000))
    store = await reopen(clock=clock("B", 60, 60))
    await store.record(replace(store.attempts(UNIT)[0], settled=True))
    store = await reopen(clock=clock("C", 60, NOON + 300))
    assert store.attempts(UNIT)[0].began == -240


async def test_order_survives_a_clock_that_went_back_between_attempts(reopen):
    await (await reopen(clock=clock("A", 10, NOON))).record(attempt("first", began=10))
    await (await reopen(clock=clock("A", 20, NOON - 900))).record(attempt("second", began=20))
    first, second = (await reopen(clock=clock("B", 5, NOON + 100))).attempts(UNIT)
    assert first.id == "first"
    assert first.began <= second.began


async def test_retention_does_not_prune_the_ledger(reopen):
    await (await reopen(clock=clock("A", 10, NOON))).record(attempt(settled=True))
    assert ids(await reopen(clock=clock("B", 10, NOON + 10**7), retention_s=1)) == ["a"]


async def test_pruning_drops_denied_attempts_first_and_spares_quiet_units(reopen, monkeypatch):
    monkeypatch.setattr(ledger, "UNIT_ATTEMPTS_MAX", 3)
    monkeypatch.setattr(ledger, "ATTEMPTS_MAX", 4)
    store = await reopen()
    await store.record(attempt("quiet", unit="q"))
    for id in ("1", "2", "denied", "3"):
        await store.record(attempt(id, outcome=Outcome.DENIED if id == "denied" else Outcome.CURED))
    assert ids(store) == ["1", "2", "3"]
    await store.record(attempt("4"))
    await store.record(attempt("new", unit="n"))
    monkeypatch.undo()
    store = await reopen()
    assert (ids(store), ids(store, "q"), ids(store, "n")) == (["3", "4"], ["quiet"], ["new"])


async def test_the_spare_stays_small(reopen, runtime, monkeypatch):
    monkeypatch.setattr(ledger, "LINES_SPARE", 4)
    store = await reopen()
    for _ in range(30):
        await store.record(attempt())
    (file,) = runtime.iterdir()
    assert len(file.read_text().splitlines()) <= 8


WRITE_FOREVER = """
import asyncio, itertools, pathlib, sys
from probed.store import Store
from tests.unit.store.records import attempt, incident, sample

async def main():
    store = Store.open(pathlib.Path(sys.argv[1]), retention_s=86400)
    for n in itertools.count():
        id = f"{sys.argv[2]}-{n}"
        store.save_incident(incident(id, evidence={"journal": ["x" * 100] * 200}))
        store.put("last", "id", {"id": id})
        await store.record(attempt(id))
        print(id, flush=True)
asyncio.run(main())
"""


async def test_kill_9_during_writes_loses_no_recorded_attempt(reopen, state, pytestconfig):
    chance, recorded = random.Random(7), []
    for round in range(8):
        command = [sys.executable, "-c", WRITE_FOREVER, state, str(round)]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, cwd=pytestconfig.rootpath
        ) as child:
            recorded += [child.stdout.readline().strip() for _ in range(chance.randint(1, 5))]
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(chance.uniform(0, 0.005))
            child.send_signal(signal.SIGKILL)
            recorded += child.stdout.read().split()
        store = await reopen()
        assert set(recorded) <= set(ids(store))
        assert (store.problem, store.ledger_lost) == (None, False)
        await store.close()
