"""The store on a real disk that is full or read-only: a small tmpfs in a private namespace."""

import asyncio
import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from probed.store import Store, StoreError
from tests.support.waiting import require
from tests.unit.store.records import attempt, ids


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_broken_disk_and_kill_9_do_not_refill_the_budget(fault, tmp_path, pytestconfig):
    require(os.geteuid() == 0, "mounting needs root")
    disk, runtime = tmp_path / "disk", tmp_path / "run"
    disk.mkdir()
    runtime.mkdir()
    done = subprocess.run(
        ["unshare", "--mount", sys.executable, "-m", "tests.e2e.test_store_disk", fault, disk],
        env=os.environ | {"RUNTIME_DIRECTORY": str(runtime)},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("cannot write") == 2  # once in each run
    assert done.stderr.count("works again") == 1


def set_broken(fault, disk, broken):
    if fault == "read-only":
        subprocess.run(
            ["mount", "-o", f"remount,bind,{'ro' if broken else 'rw'}", disk], check=True
        )
    elif broken:
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            (disk / "filler").write_bytes(b"x" * 2**21)
    else:
        (disk / "filler").unlink()


async def healthy_run(state, id, earlier):
    store = Store.open(state, retention_s=60)
    assert (store.problem, ids(store)) == (None, earlier)
    await store.record(attempt(id))
    await store.close()


async def killed_run(state):
    store = Store.open(state, retention_s=60)
    await store.record(attempt("during"))
    assert store.problem
    os.kill(os.getpid(), signal.SIGKILL)


async def recovering_run(state, repair):
    store = Store.open(state, retention_s=60)
    assert (ids(store), store.ledger_lost) == (["before", "during"], False)
    assert store.problem
    with pytest.raises(StoreError, match="in use"):
        Store.open(state, retention_s=60)
    repair()
    await store.flush()
    assert store.problem is None
    await store.close()


def main(fault, disk):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], check=True)
    state = disk / "state"
    asyncio.run(healthy_run(state, "before", []))
    (spare,) = Path(os.environ["RUNTIME_DIRECTORY"]).iterdir()
    spare.unlink()  # so that "before" has to come from the broken disk
    set_broken(fault, disk, True)
    if (child := os.fork()) == 0:
        asyncio.run(killed_run(state))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    asyncio.run(recovering_run(state, lambda: set_broken(fault, disk, False)))
    spare.unlink()
    asyncio.run(healthy_run(state, "after", ["before", "during"]))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
