import asyncio
import json
import re
import time

import pytest

from probed.history.outages import Healer, Outage
from probed.history.stretches import Stretch
from probed.history.summary import DAY_S, Day, Mean
from probed.model.traffic import Cost
from probed.model.units import Hold
from probed.store import Store
from probed.text import rfc3339
from tests.support.ports import free_port
from tests.unit.cli.daily.shell import probed

MIDNIGHT = time.time() // DAY_S * DAY_S


def fill(add_day, add_outage):
    """Four whole days, on the last two of which it is half as fast, and down for 128 s."""
    for ago in (4, 3, 2, 1):
        start, speed = MIDNIGHT - ago * DAY_S, Mean.of(40 if ago > 2 else 20)
        add_day("chat", Day(first=start, last=start + 80000, watched_s=80000, tokens_per_s=speed))
        if ago <= 2:
            ended = {"ended": True, "healer": Healer.SERVICE_MANAGER, "holds": (Hold.DRY_RUN,)}
            times = {"began": start + 10, "until": start + 138, "notice_s": 10}
            times |= {"last_good": start - 20, "notice_max_s": 40}
            add_outage(Outage(target="chat", cause="crash", **times, **ended))


def test_the_table(url, backend):
    assert "No outage is on record" in probed("report").stdout
    fill(backend.held.add_day, backend.held.add_outage)
    lines = probed("report", "-n", 1).stdout.splitlines()
    row = ["chat", "99.92%", "3d 16h", "2", "4m 16s", "10s to 40s", "2m 8s to 2m 38s", "-"]
    assert re.split("  +", lines[2]) == row
    assert lines[3:5] == [
        "  causes: crash 2",
        "  trend: outages a day up from 0 to 1; tokens a second down from 40 to 20",
    ]
    assert re.search("crash +2m 8s +10s to 40s +service manager +- +dry run: probed", lines[-3])
    assert lines[-2].startswith("  the fault began between ")
    assert lines[-1] == "1 earlier; -n lists more."
    assert probed("report", "chat").stdout.count("99.84%") == 2


def test_a_range_between_two_clock_times(url, backend):
    fill(backend.held.add_day, backend.held.add_outage)
    since, until = (rfc3339(MIDNIGHT - 2 * DAY_S + offset) for offset in (0, 74))
    report = json.loads(probed("report", "--json", "--since", since, "--until", until).stdout)
    chat = report["targets"]["chat"]
    assert (report["since"], report["until"], report["outages_total"]) == (since, until, 1)
    assert (chat["watched_s"], chat["down_s"]) == (74, 64)


def test_an_outage_says_what_it_cost_and_what_failed(url, backend):
    began = time.time() - 100
    outage = Outage(
        target="gone",
        cause="nan",
        began=began,
        until=began + 60,
        watched=(Stretch.of_time(20, began + 60),),
        symptoms=("nan", "timeout"),
        incidents=("a", "b"),
        restarts_failed=2,
        cost=Cost(requests=9, garbage=1, spared=4),
    )
    backend.held.add_outage(outage)
    text = probed("report").stdout
    for words in (
        "still down",
        "no longer in the config",
        "2 restarts failed",
        "causes, in order: nan, timeout",
        "not counted: 40s",
        "9 in all, 1 got garbage, 4 went to the spare",
    ):
        assert words in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--since", "lately"], "--since"),
        (["--since", "0"], "above 0"),
        (["nope"], "unknown"),
        (["--since", "1h", "--until", "2h"], "must be before --until"),
    ],
)
def test_mistakes_are_named(url, arguments, words):
    result = probed("report", *arguments)
    assert (result.exit_code, words in result.stderr) == (3, True)


def test_with_no_daemon_it_reads_the_store(tmp_path):
    store = Store.open(tmp_path / "own", retention_s=30 * DAY_S)
    fill(store.add_day, store.save_outage)
    asyncio.run(store.close())
    config = tmp_path / "config.yaml"
    config.write_text(f"{{state_dir: own, listen: {free_port()}, targets: {{a: {{url: 'x:1'}}}}}}")
    report = json.loads(probed("report", "--json", "-c", config).stdout)
    assert (report["targets"]["chat"]["availability"], report["outages_total"]) == (0.9992, 2)
