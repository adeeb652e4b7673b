"""What the routes need from the daemon, and the errors with which a request is turned down."""

from typing import Protocol

from probed.activity.proxy_protocol import AdmissionUpdate, ProxyMessage, TrafficUpdate
from probed.history.summary import Summary
from probed.model.causes import Cause
from probed.model.status import DrillStatus, Sample, Snapshot, TargetStatus
from probed.model.traffic import Report
from probed.model.units import Incident
from probed.peers.asking import Peers


class Rejected(Exception):
    """Answered with this HTTP status and `{"error": message}`."""

    def __init__(self, status: int, message: str, *, retry_after_s: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_s = retry_after_s


class UnknownTarget(LookupError):
    """The config has no target of that name. Any method may raise it. Answered with 404."""


class Declined(Exception):
    """An operator's action cannot be carried out. Answered with 409 and the message."""


class Backend(Protocol):
    peers: Peers

    def alive(self) -> bool:
        """Whether probes are being made on time."""

    async def snapshot(self) -> Snapshot: ...

    def target(self, name: str) -> TargetStatus: ...

    async def history(self, name: str, since: float) -> list[Sample]:
        """A target's probes, oldest first. `since` is on the wall clock."""

    async def incidents(self, target: str | None, limit: int) -> list[Incident]:
        """Incidents, newest first, without their evidence."""

    async def incident(self, id: str) -> Incident | None:
        """One incident with its evidence, by its id or a unique prefix of it."""

    async def past(self, target: str | None, since: float, until: float) -> Summary | None:
        """The report, which covers former targets too. None if the store cannot be read."""

    async def reload(self) -> None:
        """Read the config again, and wait for the proxy to follow. Raises Declined."""

    def begin_drill(self, name: str, *, dry_run: bool) -> DrillStatus:
        """Start a drill, or with `dry_run` only check that one could start. Raises Declined."""

    def drill(self, name: str, *, call_off: bool) -> DrillStatus:
        """The latest drill's status. A waiting drill is cancelled once nobody polls this."""

    def begin_turn(self, name: str, ttl_s: float) -> str: ...

    def renew_turn(self, name: str, id: str, ttl_s: float) -> bool:
        """Extend a turn. Returns False if it has already ended or expired."""

    def end_turn(self, name: str, id: str) -> bool: ...

    def report(self, name: str, report: Report) -> Cause | None:
        """Judge a reply that an application reports. Returns why it is unusable, or None."""

    def proxy_config(self, message: ProxyMessage, /) -> float:
        """Hear which config the proxy runs. Returns when the daemon last read its own."""

    def proxy_update(self, name: str, update: TrafficUpdate, /) -> AdmissionUpdate | None:
        """Exchange updates with the proxy. Returns None if no such target is at that URL."""

    async def pause(self, name: str, for_s: float, *, mute: bool) -> None: ...

    async def resume(self, name: str, *, refill: bool) -> None: ...

    def probe(self, name: str) -> None: ...

    async def rebaseline(self, name: str) -> None: ...
