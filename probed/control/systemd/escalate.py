"""Start the unit that an operator has named for when restarts do not help."""

import asyncio
import time

from probed.control.errors import RecoveryError
from probed.control.systemd import errors
from probed.control.systemd.errors import BusError
from probed.control.systemd.units import UnitReader
from probed.model.units import Outcome, Phase
from probed.text import duration

WAIT_S = 600.0  # a oneshot unit has no time-out of its own
POLL_S = 0.5


async def start(units: UnitReader, unit: str) -> None:
    """Return once its job is done. Any failure is FAILED: there is only the one try."""
    try:
        before = await units.read(unit)
        if before.status.phase is Phase.MISSING:
            raise RecoveryError(Outcome.FAILED, before.status.detail)
        if before.status.phase is Phase.RUNNING and not before.job:
            detail = f"{unit} is active already, so a start does nothing; drop its RemainAfterExit"
            raise RecoveryError(Outcome.FAILED, detail)
        job = await units.rights.call("StartUnit", unit, "fail")
        deadline = time.monotonic() + WAIT_S
        while (after := await units.read(unit)).job == job:
            if time.monotonic() > deadline:
                raise RecoveryError(Outcome.FAILED, f"{unit} has not ended in {duration(WAIT_S)}")
            await asyncio.sleep(POLL_S)
    except BusError as error:
        detail = f"{unit} was not started ({error}); `sudo probed doctor` checks the permission"
        raise RecoveryError(Outcome.FAILED, detail) from error
    if before.watch.result_of(job) not in {None, "done"} or after.status.phase is Phase.CRASHED:
        detail = f"{unit} failed; `{errors.systemctl(units.scope)} status {unit}` says why"
        raise RecoveryError(Outcome.FAILED, detail)
