"""What the routes need from the daemon."""

from typing import Protocol

from probed.activity.proxy_protocol import AdmissionUpdate, TrafficUpdate
from probed.history.summary import Summary
from probed.model.causes import Cause
from probed.model.status import DrillStatus, Sample, Snapshot, TargetStatus
from probed.model.traffic import Report
from probed.model.units import Incident


class UnknownTarget(LookupError):
    """Raised by any method that is given a name which the config does not have."""


class Refused(Exception):
    """A bound has been reached. The message says which."""


class Declined(Exception):
    """An operator's action cannot be carried out. The message says why, in one line or several."""


class Backend(Protocol):
    def alive(self) -> bool:
        """Whether probes are being made on time."""

    async def snapshot(self) -> Snapshot: ...

    def target(self, name: str) -> TargetStatus: ...

    async def history(self, name: str, since: float) -> list[Sample]:
        """Oldest first; `since` is on the wall clock."""

    async def incidents(self, target: str | None, limit: int) -> list[Incident]:
        """Newest first, without their evidence."""

    async def incident(self, id: str) -> Incident | None:
        """By its id, or the start of it."""

    async def past(self, target: str | None, since: float, until: float) -> Summary | None:
        """None where the store cannot be read."""

    async def reload(self) -> None:
        """Raises Declined."""

    def begin_drill(self, name: str, *, dry_run: bool) -> DrillStatus:
        """Raises Declined. With `dry_run`, that is all it does."""

    def drill(self, name: str, *, call_off: bool) -> DrillStatus:
        """The latest. One that nobody asks after is called off."""

    def begin_turn(self, name: str, ttl_s: float) -> str: ...

    def renew_turn(self, name: str, id: str, ttl_s: float) -> bool:
        """False once the turn has ended or expired."""

    def end_turn(self, name: str, id: str) -> bool: ...

    def report(self, name: str, report: Report) -> Cause | None:
        """Why the reply is unusable, or None."""

    def proxy_update(self, name: str, news: TrafficUpdate) -> AdmissionUpdate | None:
        """None, and no exception, where the config has no such target at that URL."""

    async def pause(self, name: str, for_s: float, *, mute: bool) -> None: ...

    async def resume(self, name: str, *, refill: bool) -> None: ...

    def probe(self, name: str) -> None: ...

    async def rebaseline(self, name: str) -> None: ...
