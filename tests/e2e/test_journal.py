"""probed's log and notifications, as real journald and systemd take them."""

import json
import textwrap

from tests.support.waiting import wait_for

PRELUDE = """\
import logging, os, time
from probed.host.journal import setup_logging
from probed.host.notify import ServiceNotifier
from probed.text import keep_secret
setup_logging()
log = logging.getLogger("probed.test")
def after(name):
    while not os.path.exists(f"/share/{name}"):
        time.sleep(0.02)
"""


def start(box, code, settings=""):
    box.write("/opt/program.py", PRELUDE + textwrap.dedent(code) + "\ntime.sleep(1000)\n")
    box.add_unit(
        "program.service", f"[Service]\nExecStart={box.python} /opt/program.py\n{settings}"
    )


def entries_until(box, last):
    def read():
        entries = box.journal("SYSLOG_IDENTIFIER=probed")
        return entries if entries and entries[-1]["MESSAGE"] == last else None

    return wait_for(read, what=f"{last!r} in the journal")


def test_entries_have_priorities_and_fields(box):
    start(
        box,
        r"""
        fields = {"target": "chat", "verdict": "degenerate", "cause": "nan", "unit": "a.service"}
        log.warning("said %s", "é\nPRIORITY=0\n\x1b[2J\ud800", extra=fields)
        log.debug("too fine")
        log.info("key %s, then %s", keep_secret("hunter2"), "✓" * 300_000)
        try:
            1 / 0
        except ZeroDivisionError:
            log.exception("a bug")
        log.info("end")
        """,
    )
    warning, long, bug, _ = entries_until(box, "end")
    assert warning["MESSAGE"] == r"said é\nPRIORITY=0\n\x1b[2J\ud800"
    assert [entry["PRIORITY"] for entry in (warning, long, bug)] == ["4", "6", "3"]
    fields = [warning[f"PROBED_{name}"] for name in ("TARGET", "VERDICT", "CAUSE", "UNIT")]
    assert fields == ["chat", "degenerate", "nan", "a.service"]
    assert bug["MESSAGE"].endswith("\n  ZeroDivisionError: division by zero")

    without_all = box.run("journalctl", "--output=json", "--identifier=probed").stdout.split("\n")
    assert json.loads(without_all[1])["MESSAGE"].startswith("key [redacted], then ✓✓")


def test_a_stalled_journald_blocks_nothing_and_loses_nothing(box):
    start(
        box,
        """
        after("stalled")
        for number in range(900):
            log.info("%d", number)
        open("/share/logged", "w")
        """,
    )
    box.systemctl("kill", "--signal=STOP", "systemd-journald.service")
    (box.share / "stalled").touch()
    wait_for((box.share / "logged").exists)
    box.systemctl("kill", "--signal=CONT", "systemd-journald.service")
    assert [entry["MESSAGE"] for entry in entries_until(box, "899")] == list(map(str, range(900)))


def test_a_burst_just_before_exit_arrives_whole(box):
    start(box, 'for number in range(500): log.info("%d", number)\nraise SystemExit')
    assert len(entries_until(box, "499")) == 500


def test_logging_outlives_journald_and_its_socket(box):
    start(box, 'log.info("before"); after("gone"); log.info("during"); open("/share/logged", "w")')
    entries_until(box, "before")
    journald = ["systemd-journald.socket", "systemd-journald-dev-log.socket"]
    box.systemctl("stop", "--job-mode=ignore-dependencies", *journald, "systemd-journald.service")
    (box.share / "gone").touch()
    wait_for((box.share / "logged").exists)
    box.systemctl("start", *journald, "systemd-journald.service")
    entries_until(box, "during")


def test_any_status_text_arrives_and_so_does_ready(box):
    start(
        box,
        r"""
        notifier = ServiceNotifier()
        notifier.status(f"café ✓ {notifier.watchdog_s}\nSTOPPING=1" + "x" * 9000)
        notifier.ready()
        """,
        "Type=notify\nWatchdogSec=300",
    )
    assert box.show("program.service", "ActiveState") == "active"
    assert box.show("program.service", "StatusText").startswith("caf? ? 300.0?STOPPING=1x")


def test_tail_is_scrubbed_and_empty_where_unreadable(box):
    lines = r'print("one\ntwo\nstarted with --api-key hunter2\nlast", flush=True)'
    start(box, lines)
    box.allow_restarts()
    code = (
        "import asyncio, json; from probed.host import journal; "
        "print(json.dumps(asyncio.run(journal.tail('program.service', 'system', 2, 30))))"
    )

    def tail(user=None):
        found = json.loads(box.run(box.python, "-c", code, user=user).stdout)
        return [line.partition("]: ")[2] for line in found]

    wait_for(lambda: tail() == ["started with --api-key [redacted]", "last"])
    assert tail("probed") == []
