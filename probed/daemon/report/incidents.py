"""One unit's incidents: the evidence that a restart would destroy, and how the restart ended."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from probed.control.kinds import Control
from probed.model import Json
from probed.model.units import Attempt, Incident, Outcome
from probed.recovery.events import Recover
from probed.store import Store
from probed.text import REDACTED, scrub

log = logging.getLogger(__name__)

CATCH_UP_ATTEMPTS = 5
_SECRET_KEY = re.compile(r"(?i)(api.?key|password|secret|authorization|(\b|_)token)$")


@dataclass(frozen=True, slots=True)
class ProbeEvidence:
    """A target's part of an incident."""

    server: str
    version: str
    evidence: Json


class Incidents:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.latest: Incident | None = None

    def next_id(self) -> str:
        """A denied attempt's id is used again, so that a missing polkit rule fills no table."""
        if self.latest and self.latest.outcome is Outcome.DENIED:
            return self.latest.id
        return secrets.token_hex(4)

    def open(self, action: Recover, unit: str | None) -> None:
        attempt = action.attempt
        self._save(
            Incident(
                id=attempt.id,
                at=time.time(),
                target=attempt.target,
                unit=unit or "restart_command",
                model=attempt.model,
                server="",
                server_version="",
                method=attempt.method,
                cause=action.cause,
                reason=action.reason,
                drill=attempt.drill,
                evidence={"proofs": dict(action.preconditions)},
            )
        )

    def add_probes(self, found: ProbeEvidence) -> None:
        if self.latest:
            self.latest = replace(self.latest, server=found.server, server_version=found.version)
            self.add(self.latest.id, found.evidence)

    def add(self, incident_id: str, evidence: Json) -> None:
        if self.latest and self.latest.id == incident_id:
            self._save(replace(self.latest, evidence=self.latest.evidence | scrubbed(evidence)))

    async def close(self, attempt: Attempt, detail: str, took_s: float) -> None:
        incident = self.latest
        if incident is None or incident.id != attempt.id:
            incident = await self._store.incident(attempt.id)  # an earlier probed opened it
        if incident:
            recover_s = took_s if attempt.outcome is Outcome.CURED else None
            self._save(
                replace(
                    incident, outcome=attempt.outcome, outcome_detail=detail, recover_s=recover_s
                )
            )

    async def catch_up(self, attempts: Sequence[Attempt]) -> None:
        """Close incidents whose attempt ended in the ledger just before probed crashed."""
        for attempt in attempts[-CATCH_UP_ATTEMPTS:]:
            if attempt.outcome is not Outcome.PENDING:
                incident = await self._store.incident(attempt.id)
                if incident and incident.outcome is Outcome.PENDING:
                    self._store.save_incident(replace(incident, outcome=attempt.outcome))

    def _save(self, incident: Incident) -> None:
        self.latest = incident
        self._store.save_incident(incident)


async def collect_from_host(control: Control, into: Json) -> None:
    """Add each piece to `into` as it comes, so that a restart need not wait for the slowest."""

    async def add(key: str, piece: Awaitable[object]) -> None:
        try:
            if value := await piece:
                into[key] = value
        except OSError as error:
            log.debug("no %s for the incident: %s", key, error)

    await asyncio.gather(
        add("unit", control.describe()),
        add("journal", control.journal()),
        add("kernel", control.system.gpu_faults()),
    )


def scrubbed(value: Any, key: object = "") -> Any:
    """A copy without credentials, such as a key in `extra_body`."""
    if isinstance(value, str):
        return REDACTED if _SECRET_KEY.search(str(key)) else scrub(value)
    if isinstance(value, dict):
        return {name: scrubbed(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [scrubbed(item) for item in value]
    return value
