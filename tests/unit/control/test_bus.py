"""The traps in dbus-next, against a bus that misbehaves. Real systemd is in tests/e2e."""

import asyncio
import gc
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from probed.control.errors import RecoveryError
from probed.control.systemd import bus, manager
from probed.control.systemd.manager import Manager
from probed.model.units import Outcome, Phase
from tests.support.waiting import until

# These traps freeze the event loop, which no time-out inside it could report.
pytestmark = pytest.mark.timeout(60)


def sockets_open():
    return sum(fd.is_socket() for fd in Path("/proc/self/fd").iterdir())


async def hang_up(reader, writer):
    await reader.readline()


async def reject(reader, writer):
    await reader.readline()
    writer.write(b"REJECTED EXTERNAL\r\n")


async def babble(reader, writer):
    await reader.readline()
    writer.write(b"x" * 5000)
    await reader.read()


async def hang_up_after_authentication(reader, writer):
    await reader.readline()
    writer.write(b"OK 00000000000000000000000000000000\r\n")
    await reader.readuntil(b"Hello")


async def say_nothing(reader, writer):
    await reader.read()


async def say_nothing_after_authentication(reader, writer):
    await hang_up_after_authentication(reader, writer)
    await reader.read()


@pytest.mark.parametrize(
    "behave",
    [
        *(hang_up, reject, babble, hang_up_after_authentication),
        *(say_nothing, say_nothing_after_authentication),
    ],
)
async def test_a_broken_bus_gives_an_answer_and_leaks_nothing(
    behave, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(bus, "CALL_TIMEOUT_S", 0.2)

    async def serve(reader, writer):
        try:
            await behave(reader, writer)
        except ConnectionError:
            pass
        finally:
            writer.close()

    async with await asyncio.start_unix_server(serve, tmp_path / "b"):
        gc.collect()
        before = sockets_open()
        systemd = Manager("system", f"unix:path={tmp_path}/b")
        status = await systemd.status("a.service")
        assert (status.phase, "systemctl status dbus" in status.fix) == (Phase.UNKNOWN, True)
        with pytest.raises(RecoveryError) as raised:
            await systemd.restart("a.service", "")
        assert raised.value.outcome is Outcome.DENIED
        await until(lambda: sockets_open() <= before)
    gc.collect()
    assert caplog.records == []


async def test_a_full_backlog_does_not_block_the_loop(tmp_path):
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as queued:
        server.bind(str(tmp_path / "b"))
        server.listen(0)
        queued.connect(str(tmp_path / "b"))
        status = await Manager("system", f"unix:path={tmp_path}/b").status("a.service")
    assert status.phase is Phase.UNKNOWN


async def test_a_silent_bus_is_asked_one_question_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(manager, "STALL_S", 0.05)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(tmp_path / "b"))
        server.listen()
        systemd = Manager("system", f"unix:path={tmp_path}/b")
        for number in range(1000):
            assert (await systemd.status(f"{number}.service")).phase is Phase.UNKNOWN
        assert len(asyncio.all_tasks()) == 2
        systemd.close()


@pytest.mark.parametrize("address", ["unix:path={}/none", "nonsense", "unix:path={}/a b", "unix:"])
async def test_without_a_bus_every_question_has_an_answer(tmp_path, address):
    systemd = Manager("user", address.format(tmp_path))
    assert "run probed as that user" in (await systemd.status("a.service")).fix
    assert await systemd.cpu_s("a.service") is None
    assert await systemd.work_done("a.service") == {}
    assert await systemd.describe("a.service") == {}
    assert await systemd.command_lines("a.service") == []


def test_the_user_bus_is_found_without_a_session(monkeypatch):
    monkeypatch.delenv("DBUS_SESSION_BUS_ADDRESS", raising=False)
    monkeypatch.setenv("XDG_RUNTIME_DIR", "/run/user/7")
    assert bus.bus_address("user") == "unix:path=/run/user/7/bus"


def test_dbus_next_imports_where_python_has_dropped_a_name_that_it_wants():
    code = "import typing; vars(typing).pop('no_type_check_decorator', 0); "
    code += "import probed.control.systemd.bus"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
