"""What needs no journald. tests/e2e/test_journal.py has the rest."""

import logging
import os
import socket
import subprocess
import sys

from probed.host import journal


def test_a_long_stall_drops_the_oldest_entries_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "BACKLOG_MAX", 3)
    handler = journal.JournalHandler(str(tmp_path / "j"))
    for number in range(10):
        handler.handle(logging.makeLogRecord({"msg": f"entry {number}", "levelno": logging.INFO}))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journald:
        journald.bind(str(tmp_path / "j"))
        journald.settimeout(30)
        for expected in (b"7 log entries were dropped", b"entry 7", b"entry 8", b"entry 9"):
            assert expected in journald.recv(65536)
    handler.close()


def test_outside_systemd_lines_go_to_stderr_harmless_and_redacted():
    program = r"""
import logging
from probed.host.journal import setup_logging
from probed.text import keep_secret
setup_logging()
log = logging.getLogger("probed.x")
log.debug("too fine")
logging.getLogger("apscheduler").info("chatter")
log.warning("said %s", "\x1b[2J\nforged")
log.error("a bug", exc_info=ValueError(keep_secret("hunter2") + "\x07"))
"""
    env = {**os.environ, "JOURNAL_STREAM": "1:1"}  # inherited, but not this stderr
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    warning, error, traceback = done.stderr.splitlines()
    assert warning.endswith(r" warning said \x1b[2J\nforged")
    assert error.endswith(" error   a bug")
    assert traceback == r"  ValueError: [redacted]\x07"


async def test_tail_is_empty_without_journalctl(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert await journal.tail("a.service", "system", 10, 30) == []
