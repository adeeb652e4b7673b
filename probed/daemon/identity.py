"""Whether a target's URL is its unit's server: what has answered there, and who holds the port."""

from dataclasses import replace

from probed.config import Target
from probed.model.units import PortFacts
from probed.store import Store
from probed.text import digest

_ANSWERED, _FOREIGN = "answered", "foreign_port"


class ServerIdentity:
    """Both are stored, because a dead server neither answers nor holds a port."""

    def __init__(self, target: Target, store: Store) -> None:
        self._store, self._name = store, target.name
        self._url = digest(target.url)  # may hold a login
        self._pair = {"url": self._url, "unit": str(target.unit)}
        self.answered = store.get(_ANSWERED, self._url) is not None
        stored = store.get(_FOREIGN, target.name)
        known = stored is not None and self._pair.items() <= stored.items()
        self.port = (
            PortFacts(holder=stored["holder"], foreign=True) if stored and known else PortFacts()
        )

    def note_answer(self) -> None:
        if not self.answered:
            self.answered = True
            self._store.put(_ANSWERED, self._url, {})

    def note_port(self, port: PortFacts, *, answering: bool, unit_works: bool) -> None:
        """`unit_works`: the unit's CPU time has been seen to move with probed's requests."""
        if not (port.holder or answering):
            port = replace(self.port, unit_ports=port.unit_ports, socket=False, dormant=False)
        if port.foreign and unit_works and not port.model_server:
            port = replace(port, foreign=False, forwards=True)  # a proxy that probed does not know
        self.port = port
        if port.foreign:
            self._store.put(_FOREIGN, self._name, self._pair | {"holder": port.holder})
        else:
            self._store.delete(_FOREIGN, self._name)
