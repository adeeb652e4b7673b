"""The calls that need permission, and a way to ask for it that does nothing."""

import asyncio

from probed.control.systemd import errors, helper
from probed.control.systemd.bus import CALLS_MAX, MANAGER, ROOT, UNIT, Bus
from probed.control.systemd.errors import BusRefused

# By polkit's verb: the method, and a job mode that makes no sense for it. polkit takes no question
# about a unit from an ordinary user, but systemd asks polkit first and only then rejects the mode.
# Not `isolate` for a start, which would be carried out for a unit such as reboot.target.
QUESTIONS = {
    "try-restart": ("TryRestartUnit", "isolate"),
    "restart": ("RestartUnit", "isolate"),
    "start": ("StartUnit", "triggering"),
}
RESTART_VERBS = ("try-restart", "restart")  # of a running unit, and of a failed one


class Rights:
    def __init__(self, bus: Bus, *, system: bool) -> None:
        self._bus, self._system = bus, system
        self._helpers = asyncio.Semaphore(CALLS_MAX)  # each call is a process

    async def call(self, method: str, unit: str, mode: str = "") -> str:
        """The job's path, if the method makes one. Raises BusError."""
        try:
            answer = await self._bus.call(ROOT, MANAGER, method, unit, *filter(None, [mode]))
        except BusRefused as error:
            if not self._system or error.name not in errors.NOT_PERMITTED:
                raise
            # Like the rule, the helper lists real names.
            [path] = await self._bus.call(ROOT, MANAGER, "LoadUnit", unit)
            name = await self._bus.get(path, UNIT, "Id")
            async with self._helpers:
                job = await helper.call(method, name, mode)
            if job is None:
                raise
            return job
        return str(answer[0]) if answer else ""

    async def refusal(self, unit: str, verbs: tuple[str, ...]) -> BusRefused | None:
        """What the real calls would meet. Raises BusError where there is no answer."""
        for verb in verbs:
            method, mode = QUESTIONS[verb]
            try:
                await self.call(method, unit, mode)
            except BusRefused as error:
                if error.name in errors.NOT_PERMITTED or error.name == errors.NOT_BY_HAND:
                    return error
        return None
