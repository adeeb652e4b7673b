"""Watches the proxy: whether it responds, runs the config, and gets its requests served.

What it finds becomes a warning. None of it counts towards a restart of the server.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from math import inf

from probed.activity.failures import FailingRequests
from probed.activity.proxied import STALE_S
from probed.activity.proxy_protocol import ProxyMessage, TrafficUpdate, model_key
from probed.activity.rescues import Rescues
from probed.activity.runaways import Runaways
from probed.config import Address
from probed.config.values import url_address
from probed.daemon.target import TargetLoop
from probed.model.probes import Warn
from probed.model.status import ProxyStatus, State, TargetStatus
from probed.reply.errors import local_errno
from probed.store import Store
from probed.tasks import Tasks
from probed.text import duration, printable

log = logging.getLogger(__name__)

# Silence is counted in ticks, so that time in which the daemon itself stood still does not count.
TICK_S = 1.0
# Together longer than a restart of the proxy, and shorter than its WatchdogSec.
SILENT_TICKS, KNOCK_S = 8, 2.0
UNHEARD_S = 60.0
FOLLOW_S, FOLLOW_POLL_S = 15.0, 0.05  # for the proxy to read the config after the daemon

_NOT_YET = -inf  # as a time: the server is not at fault, but its latest probe was no pass
_SERVED = "proxy_served"  # in the store: the addresses at which a proxy has run
_UNANSWERED = (
    "the proxy has not confirmed the reload, and may not be running; to see why, run "
    "`probed doctor`"
)


@dataclass(slots=True)
class _Watched:
    url: str
    wanted: Address  # by the config
    address: Address  # where the proxy listens, which differs until it has followed a reload
    failures: FailingRequests = field(default_factory=FailingRequests)
    runaways: Runaways = field(default_factory=Runaways)
    rescues: Rescues = field(default_factory=Rescues)
    silent_ticks: int = 0
    unresponsive: bool = False
    responded_at: float = field(default_factory=lambda: time.monotonic())
    reported: tuple[bool, frozenset[Warn]] = (False, frozenset())

    def heard(self) -> None:
        self.silent_ticks, self.unresponsive, self.responded_at = 0, False, time.monotonic()


class ProxyWatch:
    def __init__(
        self,
        loops: Mapping[str, TargetLoop],
        last_reported: Callable[[TargetLoop], TargetStatus | None],
        changed: Callable[[TargetLoop, float], None],
        store: Store,
    ) -> None:
        """`changed` also gets the seconds since the target's proxy last responded."""
        self._store = store
        self.loaded_at = 0.0  # when this changes, the proxy reads the config again
        self.config_problem: str | None = None  # None: the proxy has not yet said
        self.unanswered = ""  # set while it has not said how the last reload went
        self._loops, self._last_reported, self._changed = loops, last_reported, changed
        self._watched: dict[str, _Watched] = {}
        self._heard_at, self._followed = -inf, 0.0
        self._tasks = Tasks()

    def configure(self) -> None:
        """Call this once the targets have their new settings."""
        self.loaded_at, self.unanswered = max(time.time(), self.loaded_at + 1), ""
        before, self._watched = self._watched, {}
        for name, loop in self._loops.items():
            if address := loop.target.proxy:
                kept = before.get(name)
                at = kept.address if kept and self._has_served(kept) else address
                if kept is None or kept.url != loop.target.url:
                    kept = _Watched(loop.target.url, address, at)
                kept.wanted, kept.address = address, at
                self._watched[name] = kept
        in_use = {str(each.address) for each in self._watched.values()}
        for gone in set(self._store.keys(_SERVED)) - in_use:
            self._store.delete(_SERVED, gone)
        if not self._watched:
            self.config_problem = ""
        elif not self._tasks:
            self._tasks.start(self._keep_watching())

    async def close(self) -> None:
        self._tasks.cancel()
        await self._tasks.wait()

    @property
    def runs_config(self) -> bool:
        """Whether it has said that it runs the present config, or that config has no proxy."""
        return not self._watched or (self._followed == self.loaded_at and not self.config_problem)

    async def wait_until_followed(self) -> None:
        """Wait until the proxy has said how the reload went, but not for one that is silent."""
        began = time.monotonic()
        while self._watched and self._followed != self.loaded_at:
            if time.monotonic() > min(max(self._heard_at, began) + STALE_S, began + FOLLOW_S):
                units = (unit for loop in self._loops.values() for unit in loop.units)
                self.unanswered = next(units).control.commands.spell(_UNANSWERED)
                log.warning("%s", self.unanswered)
                return
            await asyncio.sleep(FOLLOW_POLL_S)

    def receive_message(self, message: ProxyMessage, now: float) -> None:
        """Take in what the proxy says of its config."""
        if not self._watched or any(update.draining for update in message.targets.values()):
            return
        self._heard_at, self._followed = now, message.followed
        if message.problem:  # it lives, and has said why it may lack a target
            for watched in self._watched.values():
                watched.heard()
        if message.followed != self.loaded_at:
            return
        cause = printable(" ".join(message.problem.split()))
        problem = cause and f"the proxy keeps its last good config: {cause}"
        if problem and problem != self.config_problem:
            log.error("%s", problem)
        self.config_problem, self.unanswered = problem, ""
        if not problem:
            for watched in self._watched.values():
                watched.address = watched.wanted

    def receive_update(self, loop: TargetLoop, update: TrafficUpdate, now: float) -> None:
        watched = self._watched.get(loop.name)
        if watched is None:
            return
        loop.costs.receive(update, now)
        if update.url == watched.url:
            watched.rescues.receive(update)
            for reply in update.replies:
                if not loop.target.skips(reply.model):
                    watched.runaways.add(reply, now)
        if update.draining:
            return
        watched.heard()
        if not (self.config_problem or self._has_served(watched)):
            self._store.put(_SERVED, str(watched.address), {})
        if update.replies and update.url == watched.url:
            listed = set(map(model_key, loop.prober.models.listed))
            for reply in update.replies:
                known = reply.model in listed or not loop.prober.proxied.by_model
                watched.failures.add(reply, now, model_known=known)

    def status(self, loop: TargetLoop, now: float) -> ProxyStatus | None:
        if loop.target.proxy is None:
            return None
        watched, proxied = self._watched.get(loop.name), loop.prober.proxied
        live = proxied.connected(now)
        address = watched.address if watched else loop.target.proxy
        rescues, has_spare = watched.rescues if watched else Rescues(), loop.target.fallback
        return ProxyStatus(
            address=str(address),
            connected=live,
            waiting=proxied.waiting * live,
            continued=rescues.continued,
            spare=rescues.spare if has_spare else None,
            spared=rescues.spared,
            spare_problem=rescues.problem if has_spare else "",
            cost=loop.costs.total,
        )

    def warnings(self, loop: TargetLoop, now: float) -> dict[Warn, str]:
        if (watched := self._watched.get(loop.name)) is None:
            return {}
        warnings = {}
        if watched.unresponsive:
            warnings[Warn.PROXY_UNRESPONSIVE] = (
                f"the proxy on {watched.address} is not responding, so its clients cannot reach "
                "the server"
            )
        explained = self.config_problem and now - self._heard_at < UNHEARD_S
        unheard_s = now - max(loop.prober.proxied.updated_at, loop.proxy_set_at)
        if unheard_s > UNHEARD_S and not explained:
            warnings[Warn.PROXY_DOWN] = (
                f"nothing has been heard from the proxy on {watched.address} for over "
                f"{duration(UNHEARD_S)}; `probed proxy` is not running, or has another config"
            )
        if failing := watched.failures.warning:
            warnings[Warn.PROXY_FAILING] = failing
        if runaways := watched.runaways.warning:
            warnings[Warn.SPIKE] = runaways
        return warnings

    async def _keep_watching(self) -> None:
        while self._watched:
            await asyncio.sleep(TICK_S)
            for watched in self._watched.values():
                watched.silent_ticks += 1
            silent = [each for each in self._watched.values() if each.silent_ticks > SILENT_TICKS]
            await asyncio.gather(*map(self._knock, silent))
            for name, watched in self._watched.items():
                if loop := self._loops.get(name):
                    self._review(loop, watched, time.monotonic())

    def _has_served(self, watched: _Watched) -> bool:
        return self._store.get(_SERVED, str(watched.address)) is not None

    async def _knock(self, watched: _Watched) -> None:
        """A silent proxy may only have lost the daemon, so see what a client would meet."""
        responds = await _responds(watched.address)
        # If it has refused the config, whatever has the new port is not the proxy.
        may_have_moved = watched.address != watched.wanted and not self.config_problem
        if not responds and may_have_moved and (responds := await _responds(watched.wanted)):
            watched.address = watched.wanted
        if responds:
            watched.responded_at = time.monotonic()
        # One that has never run has no clients to lose.
        lost = not responds and self._has_served(watched)
        watched.unresponsive = lost and watched.silent_ticks > SILENT_TICKS

    def _review(self, loop: TargetLoop, watched: _Watched, now: float) -> None:
        sound_at = _sound_at(self._last_reported(loop), loop, now)
        watched.failures.follow_server(sound_at, now)
        watched.runaways.follow_server(sound_at, now)
        if sound_at not in {None, _NOT_YET}:
            watched.rescues.server_is_sound()
        found = loop.prober.proxied.connected(now), frozenset(self.warnings(loop, now))
        if found != watched.reported and all(unit.observed for unit in loop.units):
            watched.reported = found
            self._changed(loop, now - watched.responded_at)


def _sound_at(status: TargetStatus | None, loop: TargetLoop, now: float) -> float | None:
    """When the server was last seen to be sound. None while it is at fault."""
    if status is None or status.state not in {State.HEALTHY, State.BUSY, State.ASLEEP}:
        return None
    if status.state is State.ASLEEP:  # as it stays, if no request gets through to load a model
        return now
    result, at = loop.prober.models.worst or (None, 0)
    return at if result and result.cause is None else _NOT_YET


async def _responds(address: Address) -> bool:
    """Whether a process closes a connection that ends with no request. A queue alone does not."""
    near = url_address(address.url)
    try:
        async with asyncio.timeout(KNOCK_S):
            reader, writer = await asyncio.open_connection(near.host, near.port)
            with closing(writer):
                writer.write_eof()
                await reader.read(1)
    except (OSError, UnicodeError) as error:
        return local_errno(error) is not None  # probed's own lack says nothing of the proxy
    return True
