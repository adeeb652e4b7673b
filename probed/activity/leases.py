"""The turns that applications have declared on one target."""

import math
import secrets

from probed.web.backend import Refused

LEASES_MAX = 10_000


class Leases:
    def __init__(self) -> None:
        self._expiry: dict[str, float] = {}
        self._began: dict[str, float] = {}

    def begin(self, ttl_s: float, now: float) -> str:
        if len(self._expiry) >= LEASES_MAX and self.count(now) >= LEASES_MAX:
            raise Refused(f"{LEASES_MAX} turns are open on this target; end some first")
        lease = secrets.token_hex(8)
        self._expiry[lease], self._began[lease] = now + ttl_s, now
        return lease

    def renew(self, lease: str, ttl_s: float, now: float) -> bool:
        if self._expiry.get(lease, now) <= now:
            return False
        self._expiry[lease] = now + ttl_s
        return True

    def end(self, lease: str, now: float) -> bool:
        self._began.pop(lease, None)
        return self._expiry.pop(lease, now) > now

    def count(self, now: float, began_by: float = math.inf) -> int:
        for lease in [lease for lease, until in self._expiry.items() if until <= now]:
            self.end(lease, now)
        return sum(began <= began_by for began in self._began.values())
