"""What systemd's signals have said about one unit. No I/O."""

from collections import deque
from dataclasses import dataclass, field, replace

from probed.control.systemd.ending import Ending, LastRun, of_properties
from probed.model import Json

JOBS_KEPT = 16

_DOWN = ("inactive", "failed")
_KEPT = (
    *("ActiveState", "InvocationID", "Job", "ExecMainCode", "ConditionTimestampMonotonic"),
    *("InactiveExitTimestampMonotonic", "InactiveEnterTimestampMonotonic"),
    "ActiveExitTimestampMonotonic",
)


@dataclass(slots=True)
class UnitSignals:
    rule: str
    changes: int = 0
    connection: int = 0
    run: LastRun | None = None  # where its end was seen, with no signal lost since
    stopped: str = ""  # the last invocation that was seen to be stopped
    jobs: deque[tuple[str, str]] = field(default_factory=lambda: deque(maxlen=JOBS_KEPT))
    _unit: Json = field(default_factory=dict)
    _start_job: str = ""  # the last job that tried to start it
    _idle_job: str = ""  # the last job that found it down
    _stop_cancelled: bool = False
    _stays_loaded: bool = False  # although it is inactive

    def follow(self, connection: int) -> None:
        """Between two connections anything may have happened."""
        if connection != self.connection:
            self.connection, self.run, self._unit = connection, None, {}

    def read(self, properties: Json) -> None:
        self._stays_loaded = properties["ActiveState"] == "inactive" and any(
            properties["InvocationID"]
        )
        if "ActiveState" not in self._unit:
            self._keep(properties)

    def changed(self, properties: Json) -> None:
        before = dict(self._unit)
        self._keep(properties)
        if "ActiveState" not in properties or "ActiveState" not in before:
            return
        was, state, job = before["ActiveState"], properties["ActiveState"], self._job
        if job and was in _DOWN and self._unit["Job"] != before.get("Job"):
            self._idle_job = job
        checked = properties.get("ConditionTimestampMonotonic")
        if checked and checked != before.get("ConditionTimestampMonotonic"):
            self._start_job, self._stop_cancelled = job, False
        if state not in _DOWN:
            self.run, self._stays_loaded = None, False
        elif job or self._stop_cancelled:
            return  # the job's end tells
        elif was not in _DOWN:
            self._end(Ending.FAILED if state == "failed" else Ending.EXITED)
        elif (was, state) == ("failed", "inactive"):
            self._end(Ending.STOP, found_down=True)

    def job_ended(self, job: str, result: str) -> None:
        # systemd announces the unit's new state first, so it is known as the job left it.
        self.jobs.append((job, result))
        state = self._unit.get("ActiveState")
        self._stop_cancelled |= result == "canceled" and state == "deactivating"
        # A job that does nothing, as `try-restart` of a unit that is down, never shows in `Job`.
        # Nor does the stop of an unloaded unit, so there either one counts as a stop.
        shown = "Job" not in self._unit or job == self._job
        if state not in _DOWN or (not shown and (state == "failed" or self._stays_loaded)):
            return
        if result == "done" and job != self._start_job:
            self._end(Ending.STOP, found_down=job == self._idle_job or not shown)
        elif result == "failed":
            self._end(Ending.FAILED)
        elif result in {"done", "dependency", "assert", "timeout"}:
            self._end(Ending.NOT_STARTED)

    def result_of(self, job: str) -> str | None:
        return dict(self.jobs).get(job)

    @property
    def _job(self) -> str:
        number, path = self._unit.get("Job", (0, ""))
        return str(path) if number else ""

    def _keep(self, properties: Json) -> None:
        # An unloaded unit has forgotten its last run, so empty values replace nothing.
        self._unit |= {name: properties[name] for name in _KEPT if properties.get(name)}

    def _end(self, ending: Ending, *, found_down: bool = False) -> None:
        run = of_properties(ending, self._unit)
        self.run = replace(run, left=0) if found_down else run
        self.stopped = run.invocation if ending is Ending.STOP else ""
