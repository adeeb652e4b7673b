"""Turns changes of status into alerts, remembers the open ones, and hands them to the outboxes."""

import asyncio
import contextlib
import logging
import socket
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from probed.config import Receiver, Target
from probed.model.commands import Commands
from probed.model.gpus import GpuFault
from probed.model.status import TargetStatus
from probed.model.traffic import Judged
from probed.model.units import Incident
from probed.notify import rules, wording
from probed.notify.alert import UNREADABLE, Alert, Kind
from probed.notify.channels import Channel, Undelivered
from probed.notify.identity import receiver_id
from probed.notify.outbox import Outbox, hand_over
from probed.store import Store
from probed.tasks import Tasks
from probed.transport import Transport

log = logging.getLogger(__name__)

STORED_AS = "alerts"
REPORT_ALERT_EVERY_S = 60.0
CRASH_ALERT_EVERY_S = 600.0
REVIEW_EVERY_S = 15.0
CLOSE_WAIT_S = 1.0
ITSELF = "probed"  # stands as the target of an alert about probed itself
_OWN_KEY = "/own"  # the store's key for those; no target can have this name

_EPOCH = time.time() - time.monotonic()


def _steady_time() -> float:
    """Monotonic time on the wall clock's scale, so that stored times compare after a restart."""
    return _EPOCH + time.monotonic()


@dataclass(slots=True)
class _TargetAlerts:
    """One target's alerts."""

    state: rules.AlertState = field(default_factory=rules.AlertState)
    open: dict[Kind, Alert] = field(default_factory=dict)
    status: TargetStatus | None = None  # kept while an alert waits only for time to pass
    muted: bool = False
    report_alert_at: float = float("-inf")
    crash_alert_at: float | None = None
    crashes: int = 0  # since the last crash alert


class Notifier:
    """Call `configure` before `observe`. Only `close` waits for a receiver."""

    def __init__(
        self,
        receivers: Sequence[Receiver],
        store: Store,
        *,
        alive: Callable[[], bool],
        clock: Callable[[], float] = _steady_time,
        new_transport: Callable[..., Transport] = Transport,
        commands: Commands | None = None,
    ) -> None:
        self._store = store
        self._commands = commands or Commands()
        self._alive = alive
        self._clock = clock
        self._new_transport = new_transport
        self._targets: Mapping[str, Target] = {}
        self._records = {name: self._load(name) for name in store.keys(STORED_AS)}
        self._records.setdefault(_OWN_KEY, _TargetAlerts())
        self._outboxes: dict[str, Outbox] = {}
        self._deliveries: dict[str, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        self._started = False
        self._set_receivers(receivers)

    @property
    def problems(self) -> tuple[str, ...]:
        return tuple(box.problem for box in self._outboxes.values() if box.problem)

    def start(self) -> None:
        self._started = True
        self._tasks.start(self._review())
        self._start_deliveries()

    def configure(self, receivers: Sequence[Receiver], targets: Mapping[str, Target]) -> None:
        self._targets = targets
        self._set_receivers(receivers)
        for name in self._records.keys() - targets.keys() - {_OWN_KEY}:
            if kinds := self._records[name].state.open:
                self._resolve(name, Kind.CLEARED, kinds, wording.cleared(kinds, None))
            del self._records[name]
            self._store.delete(STORED_AS, name)

    async def close(self) -> None:
        """Deliver for a moment more. What is left is sent after the next start."""
        if self._started:
            await self.deliveries(CLOSE_WAIT_S)
        self._started = False
        self._tasks.cancel()
        await self._tasks.wait()

    async def deliveries(self, wait_s: float) -> dict[str, str]:
        """Wait for delivery. Returns each receiver's problem, or "" if it has got every alert."""
        boxes = [b for b in self._outboxes.values() if b.channel.receiver.type != "heartbeat"]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                for box in boxes:
                    await box.settled()
        return {b.name: b.problem or (f"{b.name}: no answer yet" * b.waiting) for b in boxes}

    def about_itself(self, kind: Kind, problem: str) -> None:
        """Open an alert about probed itself with its problem, or close it with ""."""
        if bool(problem) != (kind in self._records[_OWN_KEY].open):
            text = wording.about_itself(kind, problem, self._commands)
            self._set_own(kind, text if problem else None)

    def about_gpus(
        self, faults: Collection[GpuFault], targets: Iterable[str], *, again: bool
    ) -> None:
        """Send the alert `gpu`, or close it. `again`: even if the open one says the same."""
        text = wording.about_gpus(faults, targets)
        sent = self._records[_OWN_KEY].open.get(Kind.GPU)
        words = wording.without_markup(text.details["gpu"] or "")
        if (again and faults) or words != (sent.details["gpu"] if sent else ""):
            self._set_own(Kind.GPU, text if faults else None)

    def _set_own(self, kind: Kind, text: wording.AlertText | None) -> None:
        if text:
            self._records[_OWN_KEY].open[kind] = self._post(_alert(ITSELF, kind, text))
        else:
            text = wording.own_problem_ended(kind)
            self._resolve(_OWN_KEY, Kind.CLEARED, frozenset({kind}), text)
        self._save(_OWN_KEY)

    def observe(self, status: TargetStatus) -> None:
        """Open and close the target's alerts to match its status."""
        if (record := self._record(status.name)) is None:
            return
        if status.muted != record.muted:
            self._set_muted(status.name, status.muted)
        if not (status.drill or status.server_ok):
            self._end_drill(status.name)
        name, before = status.name, record.state
        cooldown = self._targets[name].spike_cooldown
        record.state, changes = rules.step(before, status, cooldown, self._clock())
        if changes.recovered:
            lasted_s = time.time() - min(record.open[kind].at for kind in changes.recovered)
            text = wording.recovered(status, lasted_s, before.failed)
            self._resolve(name, Kind.RECOVERED, changes.recovered, text)
        if changes.cleared:
            text = wording.cleared(changes.cleared, status, changes.missing)
            self._resolve(name, Kind.CLEARED, changes.cleared, text)
        for kind in changes.opened:
            text = wording.opened(kind, status, time.time())
            drill = status.drill and kind in rules.OUTAGE
            record.open[kind] = self._post(_alert(name, kind, text, drill=drill))
        if (record.state.open, record.state.failed) != (before.open, before.failed):
            self._save(name)
        self._announce_crashes(record, status)

    def _set_muted(self, name: str, muted: bool) -> None:
        self._records[name].muted = muted
        if self._records[name].open:  # a receiver may be owed these, now or after a restart
            self._save(name)
            for box in self._outboxes.values():
                box.wake()

    def restarted(self, status: TargetStatus, incident: Incident) -> None:
        """Send an alert for this attempt. It stays open until the outage ends."""
        if (record := self._record(status.name)) is None:
            return
        alert = _alert(
            status.name, Kind.RESTARTED, wording.restarted(status, incident), drill=incident.drill
        )
        alert = replace(alert, id=incident.id)
        if (earlier := record.open.get(Kind.RESTARTED)) and earlier.id == alert.id:
            return
        record.open[Kind.RESTARTED] = self._post(alert)
        record.state = replace(record.state, open=record.state.open | {Kind.RESTARTED})
        self._save(status.name)

    def crashed(self, status: TargetStatus) -> None:
        """The server crashed, and its service manager started it again."""
        if (record := self._record(status.name)) and not status.muted:
            record.crashes += 1
            self._save(status.name)
            self._announce_crashes(record, status)

    def _announce_crashes(self, record: _TargetAlerts, status: TargetStatus) -> None:
        """Send a crash alert, unless one went out recently: the next then gives the count."""
        now, last = self._clock(), record.crash_alert_at
        # abs: the time of the last alert may come from before a step of the clock.
        if record.crashes and (last is None or abs(now - last) >= CRASH_ALERT_EVERY_S):
            self._post(_alert(status.name, Kind.CRASHED, wording.crashed(status, record.crashes)))
            record.crashes, record.crash_alert_at = 0, now
            self._save(status.name)
        record.status = status if record.state.clearing or record.crashes else None

    def degenerate_report(self, status: TargetStatus, judged: Judged) -> None:
        record, now = self._record(status.name), self._clock()
        if (
            record
            and judged.degenerate
            and not status.muted
            and now - record.report_alert_at >= REPORT_ALERT_EVERY_S
        ):
            record.report_alert_at = now
            text = wording.degenerate_report(status, judged)
            self._post(_alert(status.name, Kind.DEGENERATE_REPORT, text))

    def _end_drill(self, name: str) -> None:
        """Close a drill's alerts, so that a real failure cannot hide behind them."""
        record = self._records[name]
        if kinds := frozenset(kind for kind, alert in record.open.items() if alert.drill):
            text = wording.AlertText("failed its drill", {"status": "it now has a real fault"})
            self._resolve(name, Kind.CLEARED, kinds, text)
            record.state = replace(record.state, open=record.state.open - kinds)
            self._save(name)

    def _record(self, name: str) -> _TargetAlerts | None:
        """The target's alerts, or None if a reload removed it during its last probe."""
        if name not in self._targets:
            return None
        if name not in self._records:
            self._records[name] = _TargetAlerts()
        return self._records[name]

    def _resolve(
        self, name: str, kind: Kind, ended: frozenset[Kind], text: wording.AlertText
    ) -> None:
        alerts = [self._records[name].open.pop(each) for each in sorted(ended)]
        alert = _alert(alerts[0].target, kind, text, drill=all(each.drill for each in alerts))
        self._post(replace(alert, resolves={each.kind: each.at for each in alerts}))

    def _post(self, alert: Alert) -> Alert:
        for box in self._outboxes.values():
            box.add(alert)
        return alert

    def _firing(self) -> Iterator[Alert]:
        for record in self._records.values():
            yield from record.open.values()

    def _unmuted(self) -> Iterator[Alert]:
        for record in self._records.values():
            if not record.muted:
                yield from record.open.values()

    async def _review(self) -> None:
        """Apply the rules again now and then: time alone can close an alert between probes."""
        while True:
            await asyncio.sleep(REVIEW_EVERY_S)
            for record in list(self._records.values()):
                if record.status:
                    self.observe(record.status)

    def _set_receivers(self, receivers: Sequence[Receiver]) -> None:
        before, self._outboxes = self._outboxes, {}
        for index, receiver in enumerate(receivers):
            key = receiver_id(receiver)
            box = before.get(key) or Outbox(
                Channel(receiver, self._new_transport),
                self._store,
                firing=self._firing,
                unmuted=self._unmuted,
                alive=self._alive,
            )
            box.configure(receiver, f"notify[{index}] ({receiver.type})")
            self._outboxes[key] = box
        for key in self._deliveries.keys() - self._outboxes.keys():
            self._deliveries.pop(key).cancel()
        hand_over(self._store, self._outboxes)
        if self._started:
            self._start_deliveries()

    def _start_deliveries(self) -> None:
        for key in self._outboxes.keys() - self._deliveries.keys():
            self._deliveries[key] = self._tasks.start(self._outboxes[key].run())

    def _save(self, name: str) -> None:
        record = self._records[name]
        saved = {
            "open": [alert.to_json() for alert in record.open.values()],
            "spike_at": record.state.spike_at,
            "failed": sorted(record.state.failed),
            "proven": sorted(record.state.proven),
            "muted": record.muted,
            "crashes": record.crashes,
            "crash_alert_at": record.crash_alert_at,
        }
        self._store.put(STORED_AS, name, saved)

    def _load(self, name: str) -> _TargetAlerts:
        saved = self._store.get(STORED_AS, name) or {}
        try:
            alerts = {alert.kind: alert for alert in map(Alert.from_json, saved["open"])}
            failed = frozenset(saved.get("failed", ()))
            return _TargetAlerts(
                rules.AlertState(
                    open=frozenset(alerts),
                    spike_at=saved["spike_at"],
                    failed=failed,
                    proven=frozenset(saved.get("proven", ())),
                ),
                alerts,
                muted=bool(saved.get("muted")),
                crashes=int(saved.get("crashes", 0)),
                crash_alert_at=saved.get("crash_alert_at"),
            )
        except UNREADABLE:
            log.warning("%s: cannot read its stored alerts; they may be sent again", name)
            return _TargetAlerts()


async def check_receiver(receiver: Receiver, *, send: bool) -> str | None:
    """What is wrong with a receiver, or None. `send` tries it with a real test alert."""
    channel = Channel(receiver)
    text = wording.AlertText("can send alerts here", {"status": "this is only a test"})
    try:
        await (channel.send(_alert(ITSELF, Kind.TEST, text)) if send else channel.check())
    except Undelivered as error:
        return str(error)
    finally:
        await channel.close()
    return None


def _alert(target: str, kind: Kind, text: wording.AlertText, *, drill: bool = False) -> Alert:
    host = socket.gethostname()
    return Alert(
        id=uuid.uuid4().hex,
        kind=kind,
        at=time.time(),
        host=host,
        target=target,
        title=text.title(target, host, drill=drill),
        drill=drill,
        details=text.safe_details(),
    )
