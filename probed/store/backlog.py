"""What is not yet on disk. It stays bounded however long the disk refuses."""

from dataclasses import dataclass, field

from probed.history.days import Day
from probed.history.outages import Outage
from probed.model.status import Sample
from probed.store.documents import Edits
from probed.store.ledger import Changes
from probed.store.records import IncidentRow

TARGET_SAMPLES_MAX = 3000  # 25 hours at the default interval
HELD_SAMPLES_MAX = 50_000
HELD_INCIDENTS_MAX = 100
HELD_DELETIONS_MAX = 10_000
HELD_OUTAGES_MAX = 10_000
HELD_DAYS_MAX = 10_000


@dataclass(slots=True)
class Backlog:
    ledger: Changes = field(default_factory=dict)
    documents: Edits = field(default_factory=dict)
    incidents: dict[str, IncidentRow] = field(default_factory=dict)
    samples: dict[str, list[Sample]] = field(default_factory=dict)
    sample_count: int = 0
    outages: dict[tuple[str, float], Outage] = field(default_factory=dict)
    outage_news: bool = False  # of more than that one still lasts
    days: dict[tuple[str, int], Day] = field(default_factory=dict)  # to add to what is stored

    @property
    def urgent(self) -> bool:
        """Whether there is more than history."""
        return bool(self.ledger or self.documents or self.incidents or self.outage_news)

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
        # A row whose deletion is forgotten is pruned again when it is next read.
        for changes in (self.ledger, self.documents):
            deleted = [name for name, value in changes.items() if value is None]
            for name in deleted[:-HELD_DELETIONS_MAX]:
                del changes[name]  # type: ignore[arg-type]
        for row in later.incidents.values():
            self.add_incident(row)
        self.outage_news |= later.outage_news
        for outage in later.outages.values():
            self.add_outage(outage)
        for (target, _), day in later.days.items():
            self.add_day(target, day)
        for target, samples in later.samples.items():
            for sample in samples:
                self.add_sample(target, sample)
