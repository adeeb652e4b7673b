import asyncio

from probed.tasks import Tasks


async def test_a_failure_is_logged_and_spares_the_other_tasks(caplog):
    async def bug():
        raise ZeroDivisionError

    tasks = Tasks()
    tasks.start(bug())
    other = tasks.start(asyncio.sleep(0, "done"))
    await tasks.wait()
    assert (other.result(), bool(tasks)) == ("done", False)
    assert "ZeroDivisionError" in caplog.text


async def test_a_cancelled_task_is_no_failure(caplog):
    tasks = Tasks()
    task = tasks.start(asyncio.Event().wait())
    await tasks.wait(0)
    assert tasks
    tasks.cancel()
    await tasks.wait()
    assert (task.cancelled(), caplog.text) == (True, "")
