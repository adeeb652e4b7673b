"""Which models have ever passed a probe.

The rest of what probed learns is dropped by an upgrade, a rebaseline or a change of the request.
This outlives them, or a model that is failing would seem never to have worked.
"""

from probed.config.settings import Target
from probed.config.values import url_address
from probed.probe.learned import RECORDS_MAX, DocumentStore
from probed.text import digest as hashed

_KIND = "passed_models"


class PassedModels:
    """One target's, each with its digest. An empty digest is unknown, and so matches any."""

    def __init__(self, target: Target, store: DocumentStore | None, kind: str = _KIND) -> None:
        self._store, self._kind = store, kind
        # The first key outlives a new name, and the second a new port.
        self._keys = hashed(target.url), hashed(f"{target.name} {url_address(target.url).host}")
        self._digests, self._on_any_port = (
            (store.get(kind, key) if store else None) or {} for key in self._keys
        )

    def __bool__(self) -> bool:
        """Whether any has passed at this very URL: another port may be another server."""
        return bool(self._digests)

    def has(self, model: str, digest: str) -> bool:
        known = self._digests.get(model, self._on_any_port.get(model))
        return known is not None and (not digest or known in ("", digest))

    def add(self, model: str, digest: str) -> None:
        """Beyond RECORDS_MAX, the oldest go first."""
        if self._digests.get(model) == self._on_any_port.get(model) == digest:
            return
        self._digests, self._on_any_port = both = [
            dict([*each.items(), (model, digest)][-RECORDS_MAX:])
            for each in (self._digests, self._on_any_port)
        ]
        if self._store:
            for key, digests in zip(self._keys, both, strict=True):
                self._store.put(self._kind, key, digests)
