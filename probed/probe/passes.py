"""Which models have ever passed a probe.

The rest of what probed learns is dropped when a server is upgraded or a target is renamed. This
is kept until the model, the URL or the probe's request changes.
"""

from probed.config.settings import Target
from probed.probe.learned import RECORDS_MAX, DocumentStore, request_hash

_KIND = "passed_models"


class PassedModels:
    """One target's, each with its digest. An empty digest is unknown, and so matches any."""

    def __init__(self, target: Target, store: DocumentStore | None) -> None:
        self._store, self._key = store, request_hash(target)
        self._digests = (store.get(_KIND, self._key) if store else None) or {}

    def __bool__(self) -> bool:
        return bool(self._digests)

    def has(self, model: str, digest: str) -> bool:
        return model in self._digests and (not digest or self._digests[model] in ("", digest))

    def add(self, model: str, digest: str) -> None:
        """Beyond RECORDS_MAX, the oldest go first."""
        if self._digests.get(model) != digest:
            self._digests = dict([*self._digests.items(), (model, digest)][-RECORDS_MAX:])
            if self._store:
                self._store.put(_KIND, self._key, self._digests)

    def clear(self) -> None:
        self._digests = {}
        if self._store:
            self._store.delete(_KIND, self._key)
