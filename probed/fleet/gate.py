"""A group's restart slots: the keys /probed/GROUP/slots/0 to N-1, each under its holder's lease."""

import asyncio
import contextlib
import logging
import math
import time
from dataclasses import dataclass, field

from probed.config import Fleet
from probed.fleet.etcd import Etcd, EtcdError, KeyValue
from probed.tasks import Tasks
from probed.text import duration, quote

log = logging.getLogger(__name__)

CALL_TIMEOUT_S = 5.0
RENEWALS_PER_TTL = 3
HOLDERS_NAMED_MAX = 5

_WITHOUT_ETCD = {
    "auto": "only a server that serves nobody is restarted",
    "hold": "restarts are held",
    "restart": "restarts go ahead without a slot",
}


class _NoSlot(Exception):
    """Others hold every slot."""


@dataclass(slots=True)
class _Claim:
    holder: str
    lease: str = ""
    held_until: float = 0.0  # monotonic; the slot is ours at least this long
    renewal: Tasks = field(default_factory=Tasks)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class FleetGate:
    """Takes one restart slot per unit. `member` must be unique in the group, and stable."""

    def __init__(self, settings: Fleet, member: str) -> None:
        self._settings = settings
        self._member = member
        self._etcd = Etcd(settings)
        self._prefix = f"/probed/{settings.group}/slots/"
        self._claims: dict[str, _Claim] = {}

    async def acquire(self, unit: str, *, serves_nobody: bool = False) -> str | None:
        """Take a slot, and keep it until `release`. Returns None to go ahead, else why not.

        `serves_nobody`: the replica is out of service already, so a restart takes nothing away.
        """
        claim = self._claims.setdefault(unit, _Claim(f"{unit} on {self._member}"))
        if time.monotonic() < claim.held_until:
            return None
        try:
            await self._take_or_renew(claim)
        except _NoSlot as refusal:
            return str(refusal)
        except EtcdError as error:
            rule = self._settings.when_unreachable
            if rule == "hold" or (rule == "auto" and not serves_nobody):
                return f"etcd cannot be asked for a restart slot: {error}"
            log.warning("%s: going ahead without a restart slot; etcd failed: %s", unit, error)
        if not claim.renewal and self._claims.get(unit) is claim:
            claim.renewal.start(self._keep_renewing(claim))
        return None

    async def release(self, unit: str) -> None:
        if (claim := self._claims.pop(unit, None)) is None:
            return
        await _stop_renewing(claim)
        # Where this fails, the lease has expired or soon will.
        with contextlib.suppress(EtcdError, TimeoutError):
            async with asyncio.timeout(CALL_TIMEOUT_S), claim.lock:
                if claim.lease:
                    await self._etcd.revoke(claim.lease)

    async def problem(self) -> str:
        """Check etcd without taking a slot. Returns what is wrong, or ""."""
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                await self._etcd.entries(self._prefix)
                await self._etcd.check_writable(f"{self._prefix}0")
        except (EtcdError, TimeoutError) as error:
            why = str(error) or f"no answer in {duration(CALL_TIMEOUT_S)}"
            return (
                f"etcd cannot be used, so {_WITHOUT_ETCD[self._settings.when_unreachable]}: {why}"
            )
        return ""

    async def close(self) -> None:
        """Stop renewing, but leave slots to expire: their servers are still down."""
        claims, self._claims = self._claims, {}
        for claim in claims.values():
            await _stop_renewing(claim)
        await self._etcd.close()

    async def _keep_renewing(self, claim: _Claim) -> None:
        """Renew the slot, or win it back, so that others go on seeing that this server is down."""
        failing = False
        while True:
            await asyncio.sleep(self._settings.lease_ttl / RENEWALS_PER_TTL)
            try:
                await self._take_or_renew(claim)
            except (_NoSlot, EtcdError) as error:
                if not failing:
                    log.warning("%s: cannot keep the restart slot: %s", claim.holder, error)
                failing = True
            else:
                if failing:
                    log.info("%s: has the restart slot again", claim.holder)
                failing = False

    async def _take_or_renew(self, claim: _Claim) -> None:
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S), claim.lock:
                began = time.monotonic()
                while not await self._try_slot(claim):
                    pass  # another member was quicker, so read the slots again
                claim.held_until = began + self._settings.lease_ttl / 2
        except TimeoutError:
            raise EtcdError(f"no answer in {duration(CALL_TIMEOUT_S)}") from None

    async def _try_slot(self, claim: _Claim) -> bool:
        taken = await self._etcd.entries(self._prefix)
        # Our own name in a slot may date from before a restart of probed.
        key = next((key for key, entry in taken.items() if entry.value == claim.holder), None)
        if key is None:
            claim.held_until = 0.0
            key = self._free_slot(taken)
        if not (claim.lease and await self._etcd.renew(claim.lease)):
            claim.lease = await self._etcd.grant(math.ceil(self._settings.lease_ttl))
        seen = taken.get(key)
        if seen and seen.lease == claim.lease:
            return True
        return await self._etcd.put_if_unchanged(key, claim.holder, claim.lease, seen)

    def _free_slot(self, taken: dict[str, KeyValue]) -> str:
        # Slots past our own limit count too: members may differ on it during a rollout.
        limit = self._settings.max_restarting
        if len(taken) < limit:
            return next(key for n in range(limit) if (key := f"{self._prefix}{n}") not in taken)
        holders = [quote(entry.value, 120) for entry in taken.values()]
        if len(holders) > HOLDERS_NAMED_MAX:
            holders[HOLDERS_NAMED_MAX:] = [f"{len(holders) - HOLDERS_NAMED_MAX} more"]
        raise _NoSlot(
            f"group {self._settings.group} restarts {limit} at a time, "
            f"and is waiting for {', '.join(holders)}"
        )


async def _stop_renewing(claim: _Claim) -> None:
    claim.renewal.cancel()
    await claim.renewal.wait()
