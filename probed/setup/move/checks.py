"""Check a move with real requests, none of which loads a model."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from probed.client.api import Api, Request
from probed.config import Settings, Target
from probed.control import port_owner
from probed.model.units import Scope
from probed.setup import SetupError
from probed.setup.doctor.checks import Diagnosis
from probed.setup.doctor.proxy import ProxyChecks
from probed.setup.layout import PROXY_SERVICE, Layout
from probed.setup.service import ANSWER_WAIT_S, daemon_status, show
from probed.text import duration
from probed.transport import Transport

START_WAIT_S = 90.0  # Ollama looks for GPUs before it answers
LINK_WAIT_S = 20.0
POLL_S = 0.2


@dataclass(frozen=True, slots=True)
class AwaitOllama:
    """A step that ends once this unit, and no other, answers at the URL."""

    scope: Scope
    unit: str
    url: str

    def __str__(self) -> str:
        return f"wait for {self.unit} at {self.url}"

    def apply(self) -> None:
        if not _within(START_WAIT_S, self._answers):
            problem = f"{self.unit} did not answer at {self.url} within {duration(START_WAIT_S)}"
            raise SetupError(problem, unit=self.unit)

    def _answers(self) -> bool:
        state = dict(show(self.scope, self.unit, "SubState")).get("SubState")
        if state in {"failed", "dead", "auto-restart"}:
            raise SetupError(f"{self.unit} exits instead of serving {self.url}", unit=self.unit)
        listener = port_owner.owner(self.url)
        with suppress(OSError):
            if listener and listener.unit == self.unit:
                return (
                    Api(self.url).send(Request("GET", "/api/version"), ANSWER_WAIT_S).status == 200
                )
        return False


def check_proxy(layout: Layout, settings: Settings, target: Target) -> None:
    """Raises SetupError unless a request gets through, and the daemon hears from the proxy."""
    for found in asyncio.run(_diagnoses(layout, settings, target)):
        if found.grade:
            raise SetupError(found.detail, unit=PROXY_SERVICE)

    def linked() -> bool:
        status = (daemon_status(settings) or {}).get("targets", {}).get(target.name, {})
        return bool((status.get("proxy") or {}).get("connected"))

    if daemon_status(settings) is None or not _within(LINK_WAIT_S, linked):
        raise SetupError("the proxy has not connected to probed.service", unit=PROXY_SERVICE)


async def _diagnoses(layout: Layout, settings: Settings, target: Target) -> list[Diagnosis]:
    listener = await asyncio.to_thread(port_owner.owner, target.url)
    async with Transport() as transport:
        checks = ProxyChecks(settings, layout, layout.command("install"))
        return await checks.run(target, listener, transport, ask=True)


def _within(wait_s: float, done: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + wait_s
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_S)
    return True
