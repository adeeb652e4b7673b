"""Lead a target's diagnoses with what its server said when it died or would not start."""

import time
from dataclasses import replace
from math import inf

from probed.activity.log_lines import READ_LINES, message_of
from probed.activity.server_log import LogSpan, decisive_error, with_container_exit
from probed.config import Target
from probed.control.engine import Engine
from probed.control.systemd.manager import Manager, Managers
from probed.model import Json
from probed.model.server_errors import ServerError, error_in_words
from probed.model.status import State, TargetStatus
from probed.model.units import Phase
from probed.notify.error_wording import error_advice
from probed.setup.doctor.checks import Diagnosis, Grade
from probed.setup.named import unit_for

_VAGUER = {"server", "unit", "container"}  # checks that can only guess at a fix


def led_by(error: Json | None, results: list[Diagnosis]) -> list[Diagnosis]:
    """`error` is the target's `server_error`, as in `/status`."""
    if not error:
        return results
    failed = any(each.grade is Grade.FAIL for each in results)
    grade = Grade.FAIL if failed else Grade.WARN
    rest = (replace(each, fix="") if each.name in _VAGUER else each for each in results)
    return [Diagnosis("error", grade, error_in_words(error), error["advice"] or ""), *rest]


async def read_error(target: Target, model: str | None, managers: Managers) -> Json | None:
    """A crashed server's `server_error`, for when no daemon has one. It needs access to the log."""
    error = None
    if unit := unit_for(target, model):
        error = await _of_crashed(managers[target.scope], unit)
    elif target.container:
        engine = Engine(target.container_socket)
        try:
            error = await _of_crashed(engine, target.container)
        finally:
            await engine.close()
    if error is None:
        return None
    advice = error_advice(TargetStatus(name=target.name, state=State.UNHEALTHY, server_error=error))
    return {"summary": error.kind.in_words, "line": message_of(error.logged), "advice": advice}


async def _of_crashed(manager: Manager | Engine, name: str) -> ServerError | None:
    status = await manager.status(name, fresh=True)
    if status.phase is not Phase.CRASHED and not status.unasked:
        return None
    began = -inf if status.started is None else time.time() - time.monotonic() + status.started
    error = decisive_error(await manager.logs(name, READ_LINES), LogSpan(True, began))
    if isinstance(manager, Engine):
        return with_container_exit(error, await manager.describe(name))
    return error
