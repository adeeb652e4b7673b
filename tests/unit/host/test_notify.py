import os
import socket
from contextlib import suppress

import pytest

from probed.host import notify
from probed.host.notify import ServiceNotifier
from probed.text import keep_secret


def listen(address):
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    sock.bind(address)
    return sock


def received(sock):
    messages = []
    with suppress(BlockingIOError):
        while True:
            messages.append(sock.recv(65536).decode("ascii"))
    return messages


@pytest.fixture
def systemd(tmp_path, monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "n"))
    with listen(str(tmp_path / "n")) as sock:
        yield sock


def test_each_message(systemd):
    notifier = ServiceNotifier()
    notifier.ready()
    notifier.watchdog()
    notifier.reloading()
    notifier.stopping()
    first_lines = [message.split("\n")[0] for message in received(systemd)]
    assert first_lines == ["READY=1", "WATCHDOG=1", "RELOADING=1", "STOPPING=1"]


def test_status_is_one_short_ascii_line(systemd):
    ServiceNotifier().status(f"café ✓ {keep_secret('notify-secret')}\nREADY=1" + "模" * 9000)
    [message] = received(systemd)
    assert message.startswith("STATUS=caf? ? [redacted]?READY=1??")
    assert len(message) < 4096


def test_a_full_queue_does_not_block_and_ready_is_sent_later(systemd, monkeypatch):
    monkeypatch.setattr(notify, "STATE_WAIT_S", 0.01)
    notifier = ServiceNotifier()
    for _ in range(5000):
        notifier.watchdog()
    notifier.ready()
    assert "READY=1" not in received(systemd)
    notifier.watchdog()
    assert received(systemd) == ["READY=1", "WATCHDOG=1"]


def test_reconnects_to_a_new_socket(monkeypatch):
    name = f"probed-test-{os.getpid()}"
    monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
    notifier = ServiceNotifier()
    notifier.watchdog()  # nobody listens yet
    for _ in range(2):
        with listen(f"\0{name}") as systemd:
            notifier.watchdog()
            assert received(systemd) == ["WATCHDOG=1"]


@pytest.mark.parametrize(
    ("usec", "pid", "expected"),
    [("1500000", os.getpid(), 1.5), ("1500000", 0, None), ("0", os.getpid(), None), ("x", 0, None)],
    ids=["ours", "another's", "off", "garbled"],
)
def test_watchdog_s(monkeypatch, usec, pid, expected):
    monkeypatch.setenv("WATCHDOG_USEC", usec)
    monkeypatch.setenv("WATCHDOG_PID", str(pid))
    assert ServiceNotifier().watchdog_s == expected
