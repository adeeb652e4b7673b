"""Put back whatever a plan has changed, if it fails or is interrupted."""

import os
import signal
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from probed.setup import SetupError
from probed.setup.install.activate import changed_by, is_unit_file
from probed.setup.layout import HELPER_SOCKET, PROXY_SERVICE, PROXY_SOCKET, SERVICE, Layout
from probed.setup.move.checks import AwaitOllama
from probed.setup.service import show
from probed.setup.steps import Remove, Rewrite, RunCommand, Step, Write, apply

# In the order in which they start. The daemon is last, so that it sees nothing of the move.
_OWN_UNITS = (HELPER_SOCKET, PROXY_SOCKET, PROXY_SERVICE, SERVICE)
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True, slots=True)
class _UnitWas:
    active: bool
    enabled: bool


class Rollback:
    """Applies steps, and remembers how to undo each that it has begun. Backups stay.

    `server` is the wait for the server at its old address, if the plan restarts it.
    """

    def __init__(self, layout: Layout, server: AwaitOllama | None) -> None:
        self._layout, self._server = layout, server
        self._units = {unit: _state(layout, unit) for unit in _OWN_UNITS}
        self._touched: set[str] = set()
        self._switched: set[str] = set()  # enabled or disabled
        self._files: list[Step] = []

    def apply(self, step: Step) -> None:
        if isinstance(step, RunCommand):
            self._touched.update(step.argv)
            if {"enable", "disable"} & set(step.argv):
                self._switched.update(step.argv)
        elif isinstance(step, Rewrite):
            self._files.append(replace(step, old=step.new, new=step.old, why="as it was"))
        elif isinstance(step, Write | Remove):
            self._files.append(_restoring(step.path))
        try:
            apply(step)
        except SetupError:
            if isinstance(step, Rewrite | Write | Remove):  # each does all or nothing
                self._files.pop()
            raise

    def undo(self, show_step: Callable[[Step], None]) -> list[str]:
        """Try every step, whatever fails. Returns what could not be put back."""
        problems = []
        with _on_signals(signal.SIG_IGN):
            for step in self._steps():
                with suppress(OSError):  # the terminal may be gone
                    show_step(step)
                try:
                    apply(step)
                except SetupError as error:
                    problems.append(str(error))
        return problems

    def _steps(self) -> Iterator[Step]:
        own = {unit: was for unit, was in self._units.items() if unit in self._touched}
        server = self._server if self._server and self._server.unit in self._touched else None
        # Not `restart`, which would join an interrupted start that has the new address.
        for unit in [*reversed(own), *([server.unit] if server else [])]:
            yield self._run("stop", unit, may_fail=True)
            yield self._run("reset-failed", unit, may_fail=True)
        switched = {unit: was for unit, was in own.items() if unit in self._switched}
        for unit in (unit for unit, was in switched.items() if not was.enabled):
            yield self._run("disable", "--no-reload", unit, may_fail=True)
        yield from reversed(self._files)
        for unit in (unit for unit, was in switched.items() if was.enabled):
            yield self._run("enable", "--no-reload", unit)
        if switched or any(map(is_unit_file, changed_by(self._files))):
            yield self._run("daemon-reload")
        if server:
            yield self._run("start", server.unit)
            yield server
        for unit, was in own.items():
            if was.active:
                yield self._run("start", unit)

    def _run(self, *arguments: str, may_fail: bool = False) -> RunCommand:
        return RunCommand(self._layout.systemctl(*arguments), may_fail)


def _state(layout: Layout, unit: str) -> _UnitWas:
    found = dict(show(layout.scope, unit, "ActiveState", "UnitFileState"))
    active = found.get("ActiveState") in {"active", "activating", "reloading"}
    return _UnitWas(active, found.get("UnitFileState") == "enabled")


def _restoring(path: Path) -> Step:
    """The step that makes this file what it is now."""
    try:
        mode = stat.S_IMODE(path.stat().st_mode)
        group = path.group() if os.geteuid() == 0 else None
        return Write(path, path.read_bytes(), "as it was", mode, group, shown=False)
    except FileNotFoundError:
        return Remove(path, with_folder=not path.parent.exists())
    except (OSError, KeyError) as error:
        raise SetupError(f"cannot keep a copy of {path}: {error}") from None


@contextmanager
def interruptible() -> Iterator[None]:
    """Within the block, a kill or a lost terminal raises KeyboardInterrupt, as Ctrl-C does."""

    def interrupt(*_: object) -> None:
        for number in _SIGNALS:  # a second one must not get in before the rollback
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    with _on_signals(interrupt):
        yield


@contextmanager
def _on_signals(handler: Callable[..., None] | signal.Handlers) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)
