import asyncio
import os
import signal
import sys
from pathlib import Path

import pytest

from probed.host.command import OUTPUT_MAX_BYTES, Completed, launch, run
from tests.support.waiting import until


def alive(pid):
    try:
        return Path(f"/proc/{int(pid)}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


async def test_gives_the_status_and_both_streams():
    done = await run(["sh", "-c", r"echo out; printf 'err\377' >&2; exit 7"], 30)
    assert done == Completed(7, "out\nerr\ufffd")


async def test_there_is_no_shell_and_no_way_to_speak_for_probed(monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", "@test")
    assert (await run(["echo", "$HOME; true"], 30)).output == "$HOME; true\n"
    assert (await run(["printenv", "NOTIFY_SOCKET"], 30)).output == ""


async def test_keeps_the_end_of_long_output():
    output = (await run(["seq", "200000"], 30)).output
    assert (len(output), output[-7:]) == (OUTPUT_MAX_BYTES, "200000\n")


@pytest.mark.parametrize("argv", [["/missing"], ["/"], ["echo", "a\0b"]])
async def test_a_command_that_cannot_start_raises(argv):
    with pytest.raises(OSError):
        await run(argv, 30)


@pytest.mark.parametrize("function", [run, launch])
async def test_a_time_out_kills_the_whole_group(function):
    done = await function(["sh", "-c", "trap '' TERM; sleep 100 & echo $!; wait"], 1)
    assert done.code is None
    await until(lambda: not alive(done.output))


async def test_a_cancel_kills_the_whole_group(tmp_path):
    pid = tmp_path / "pid"
    task = asyncio.create_task(run(["sh", "-c", f"sleep 100 & echo $! >{pid}; wait"], 100))
    await until(lambda: pid.exists() and pid.read_text())
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await until(lambda: not alive(pid.read_text()))


@pytest.mark.parametrize("end", ["command ends", "cancel", "probed is killed"])
async def test_a_server_that_the_command_starts_lives_on_and_can_still_write(tmp_path, end):
    pid, go, wrote = (tmp_path / name for name in ("pid", "go", "wrote"))
    server = f"until [ -e {go} ]; do sleep 0.02; done; seq 200000 && touch {wrote}; exec sleep 100"
    argv = ["sh", "-c", f"({server}) & echo $! >{pid}" + "; wait" * (end != "command ends")]
    if end == "probed is killed":
        await killed_during("launch", argv, pid)
    else:
        task = asyncio.create_task(launch(argv, 100))
        await until(lambda: pid.exists() and pid.read_text())
        if end == "cancel":
            task.cancel()
        await asyncio.wait([task])
    try:
        go.touch()
        await until(wrote.exists)
    finally:
        os.kill(int(pid.read_text()), signal.SIGKILL)


async def test_a_helper_does_not_outlive_probed(tmp_path):
    pid = tmp_path / "pid"
    await killed_during("run", ["sh", "-c", f"sleep 100 & sleep 1; echo $! >{pid}; wait"], pid)
    await until(lambda: not alive(pid.read_text()))


async def killed_during(function, argv, file):
    code = f"import asyncio, probed.host.command as c; asyncio.run(c.{function}({argv}, 100))"
    probed = await asyncio.create_subprocess_exec(sys.executable, "-c", code)
    await until(lambda: file.exists() and file.read_text())
    probed.kill()
    await probed.wait()
