"""The turns that applications have declared on one target."""

import secrets

from probed.web.backend import Refused

LEASES_MAX = 10_000


class Leases:
    def __init__(self) -> None:
        self._expiry: dict[str, float] = {}

    def begin(self, ttl_s: float, now: float) -> str:
        if len(self._expiry) >= LEASES_MAX and self.count(now) >= LEASES_MAX:
            raise Refused(f"{LEASES_MAX} turns are open on this target; end some first")
        lease = secrets.token_hex(8)
        self._expiry[lease] = now + ttl_s
        return lease

    def renew(self, lease: str, ttl_s: float, now: float) -> bool:
        if not self.end(lease, now):
            return False
        self._expiry[lease] = now + ttl_s
        return True

    def end(self, lease: str, now: float) -> bool:
        return self._expiry.pop(lease, now) > now

    def count(self, now: float) -> int:
        if self._expiry:
            self._expiry = {lease: until for lease, until in self._expiry.items() if until > now}
        return len(self._expiry)
