"""kill -9 at 100 seeded points around a restart: ten runs of ten kills, each on one budget."""

import json
import math
import random
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest

from probed.model.units import Outcome
from probed.store import Store
from probed.store.ledger import Entry
from probed.store.records import from_text
from tests.support import fuse
from tests.support.daemon import Restarter, probed, write_config
from tests.support.fake_servers import FakeVllm
from tests.support.forks import Fork
from tests.support.waiting import until

KILLS = 10
BUDGET = KILLS + 2  # a whole restart to count the steps, the kills, and at least one to spare


class Relapsing(FakeVllm):
    """A restart cures it for one good probe."""

    good_replies = 0

    def cure(self):
        self.good_replies = 1

    def reply(self, _request):
        self.good_replies -= 1
        return "Hello" if self.good_replies >= 0 else "GGGGGGGG"


async def live_and_die(config, env, stage, step):
    child = Fork(fuse.run, config, env, stage, step)
    try:
        await until(lambda: child.poll() is not None, what=f"step {step} {stage}", timeout=60)
    finally:
        child.kill()
        print(f"{stage}, step {step}")
    assert child.poll() == -signal.SIGKILL, config.with_name("log").read_text()


async def ledger_in(state):
    """Read from a copy, so that the next probed meets the folder just as the kill left it."""
    copy = shutil.copytree(state, state.with_name("copy"))
    store = Store.open(copy, retention_s=3600)
    assert (store.problem, store.ledger_lost) == (None, False)
    incidents = {incident.id: incident.outcome for incident in await store.incidents()}
    await store.close()
    with closing(sqlite3.connect(copy / "probed.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        rows = database.execute("SELECT entry FROM ledger").fetchall()
    shutil.rmtree(copy)
    attempts = [from_text(text, Entry).attempt for (text,) in rows]
    return {attempt.id: attempt for attempt in attempts}, incidents


@pytest.mark.parametrize("seed", range(10))
async def test_no_kill_refills_the_budget_or_damages_the_store(seed, tmp_path, monkeypatch):
    chance, stages = random.Random(seed), list(fuse.STAGES)
    plan = stages + chance.choices(stages, k=KILLS - len(stages))
    chance.shuffle(plan)
    env = {"RUNTIME_DIRECTORY": str(tmp_path) if seed % 2 else ""}  # with and without the spare
    monkeypatch.setenv("RUNTIME_DIRECTORY", env["RUNTIME_DIRECTORY"])

    async with Relapsing() as server, Restarter(server.cure) as restarter:
        server.text = server.reply
        target = {"url": server.url, "max_restarts": BUDGET, "grace": 0, **restarter.config}
        config = write_config(tmp_path, {"chat": target})
        await live_and_die(config, env, stages[-1], math.inf)
        steps = json.loads((tmp_path / "steps.json").read_text())
        before, _ = await ledger_in(tmp_path / "state")
        assert restarter.count == len(before) == 1

        for stage in plan:
            server.good_replies, commands = 0, restarter.count
            await live_and_die(config, env, stage, chance.randrange(steps[stage]))
            ledger, incidents = await ledger_in(tmp_path / "state")
            assert before.keys() <= ledger.keys()
            assert restarter.count <= len(incidents) <= len(ledger)
            if stages.index(stage) >= stages.index("between the write and the command"):
                assert len(ledger) > len(before)
            if stages.index(stage) >= stages.index("during the command"):
                await until(lambda commands=commands: restarter.count > commands)
            before = ledger

        commands = restarter.count
        async with probed(tmp_path, chat=target) as daemon:
            await daemon.shows(lambda status: status.hold == "budget")
            await daemon.probes(5)
            assert daemon.status().restarts == BUDGET

    ledger, incidents = await ledger_in(tmp_path / "state")
    assert commands < restarter.count <= len(ledger) == BUDGET
    assert Outcome.PENDING not in {attempt.outcome for attempt in ledger.values()}
    assert incidents == {id: ledger[id].outcome for id in incidents}
    assert "Traceback" not in (tmp_path / "log").read_text()
