"""The store's state in memory, which the event loop and the writer thread share."""

import threading
from dataclasses import dataclass, field

from probed.history.outages import Outage
from probed.history.summary import Day
from probed.model.status import Sample
from probed.store.ledger import Changes, Clock, Ledger
from probed.store.records import IncidentRow

DOCUMENT_MAX_BYTES = 256 * 1024
KIND_DOCUMENTS_MAX = 10_000
TARGET_SAMPLES_MAX = 3000  # 25 hours at the default interval
# Limits of the backlog.
HELD_SAMPLES_MAX = 50_000
HELD_INCIDENTS_MAX = 100
HELD_DELETIONS_MAX = 10_000
HELD_OUTAGES_MAX = 10_000
HELD_DAYS_MAX = 10_000

Name = tuple[str, str]  # kind and key
Edits = dict[Name, str | None]  # None for one that was deleted


class Documents:
    """Small JSON documents by kind and key. They are kept as text: compact, and immutable."""

    def __init__(self) -> None:
        self._kinds: dict[str, dict[str, str]] = {}  # each in the order of writing

    def get(self, kind: str, key: str) -> str | None:
        return self._kinds.get(kind, {}).get(key)

    def keys(self, kind: str, prefix: str) -> list[str]:
        return sorted(key for key in self._kinds.get(kind, ()) if key.startswith(prefix))

    def everything(self) -> dict[Name, str]:
        return {
            (kind, key): text for kind, texts in self._kinds.items() for key, text in texts.items()
        }

    def set(self, kind: str, key: str, text: str | None) -> Edits:
        """Write a document, or delete it with None. Returns the edits to write to disk.

        Each kind has its own limit, so that a flood of baselines cannot push out a pause.
        """
        texts = self._kinds.setdefault(kind, {})
        edits: Edits = {} if texts.pop(key, None) == text else {(kind, key): text}
        if text is not None:
            texts[key] = text
        if len(texts) > KIND_DOCUMENTS_MAX:
            stalest = next(iter(texts))
            del texts[stalest]
            edits[kind, stalest] = None
        return edits


@dataclass(slots=True)
class Backlog:
    """Writes that are not yet on disk. It stays bounded however long the disk fails."""

    ledger: Changes = field(default_factory=dict)
    documents: Edits = field(default_factory=dict)
    incidents: dict[str, IncidentRow] = field(default_factory=dict)
    samples: dict[str, list[Sample]] = field(default_factory=dict)
    sample_count: int = 0
    outages: dict[tuple[str, float], Outage] = field(default_factory=dict)
    outage_changed: bool = False  # in more than its length
    days: dict[tuple[str, int], Day] = field(default_factory=dict)  # to add to what is stored

    @property
    def urgent(self) -> bool:
        """Whether it should be written now. Samples and daily figures can wait for a batch."""
        return bool(self.ledger or self.documents or self.incidents or self.outage_changed)

    @property
    def empty(self) -> bool:
        return not (self.urgent or self.samples or self.outages or self.days)

    def add_sample(self, target: str, sample: Sample) -> None:
        samples = self.samples.setdefault(target, [])
        samples.append(sample)
        crowded = self.sample_count >= HELD_SAMPLES_MAX and len(samples) > 1
        if crowded or len(samples) > TARGET_SAMPLES_MAX:
            del samples[0]
        else:
            self.sample_count += 1

    def add_incident(self, row: IncidentRow) -> None:
        self.incidents[row.id] = row
        if len(self.incidents) > HELD_INCIDENTS_MAX:
            del self.incidents[next(iter(self.incidents))]

    def add_outage(self, outage: Outage) -> None:
        self.outages[outage.target, outage.began] = outage
        if len(self.outages) > HELD_OUTAGES_MAX:
            del self.outages[next(iter(self.outages))]

    def add_day(self, target: str, day: Day) -> None:
        key = target, day.number
        self.days[key] = self.days[key] + day if key in self.days else day
        if len(self.days) > HELD_DAYS_MAX:
            del self.days[next(iter(self.days))]

    def extend(self, later: "Backlog") -> None:
        self.ledger |= later.ledger
        self.documents |= later.documents
        # Deletions can be dropped safely: such a row is pruned again when it is next read.
        for changes in (self.ledger, self.documents):
            deleted = [name for name, value in changes.items() if value is None]
            for name in deleted[:-HELD_DELETIONS_MAX]:
                del changes[name]  # type: ignore[arg-type]
        for row in later.incidents.values():
            self.add_incident(row)
        self.outage_changed |= later.outage_changed
        for outage in later.outages.values():
            self.add_outage(outage)
        for (target, _), day in later.days.items():
            self.add_day(target, day)
        for target, samples in later.samples.items():
            for sample in samples:
                self.add_sample(target, sample)


class SharedState:
    """Everything that both threads use. The lock is never held during I/O."""

    def __init__(self, clock: Clock) -> None:
        self.lock = threading.Lock()
        self.ledger = Ledger(clock)
        self.documents = Documents()
        self.backlog = Backlog()

    def merge_stored(self, stored: Backlog) -> None:
        """Add what was read from a file, and add to the backlog whatever that file lacks."""
        with self.lock:
            backlog, ledger = self.backlog, self.ledger
            backlog.ledger |= ledger.merge(filter(None, stored.ledger.values()))
            for id, entry in ledger.entries.items():
                if stored.ledger.get(id) != entry:
                    backlog.ledger[id] = entry
            for name, text in stored.documents.items():
                if name not in backlog.documents and self.documents.get(*name) is None:
                    edits = self.documents.set(*name, text)
                    backlog.documents |= {evicted: None for evicted in edits if evicted != name}
            for name, text in self.documents.everything().items():
                if stored.documents.get(name) != text:
                    backlog.documents[name] = text
