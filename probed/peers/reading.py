"""One probed's `/status` as rows. It may be of any release, and any value may be wrong."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import Any

from probed.model import Json
from probed.model.status import State
from probed.peers import words
from probed.peers.table import BoxRow, BoxState, BoxView, Level
from probed.reply.fields import mapping, sequence
from probed.text import clip, duration, printable

TARGETS_MAX = 2000  # that are read of one box
ROWS_MAX = 50  # that are kept of them
NAME_MAX_CHARS = 100
DATED_MAX_S = 120.0  # allows for clocks that differ a little
SINCE_MAX_S = 3650 * 86400.0

_NOT_OK = frozenset(state for state in State if not state.ok)
_CALM = frozenset({State.HEALTHY, State.BUSY, State.ASLEEP, State.STOPPED})


def trouble(state: BoxState, why: str) -> BoxView:
    """A box of which nothing more is known."""
    return BoxView((BoxRow(state, Level.ATTENTION, why),))


def read_box(status: Any, now: float) -> BoxView:
    """`now` is when the answer came, on this machine's wall clock."""
    status = mapping(status)
    targets, dated = status.get("targets"), _moment(status.get("time"))
    if "schema" in status and status["schema"] != 1:
        return trouble(BoxState.UNREADABLE, "its status has a newer format; upgrade this probed")
    if "schema" not in status or not isinstance(targets, dict) or dated is None:
        return trouble(BoxState.UNREADABLE, "what answers there is not probed; check the address")
    if len(targets) > TARGETS_MAX:
        return trouble(BoxState.UNREADABLE, f"it has over {TARGETS_MAX:,} targets")

    rows = [_row(name, mapping(each), dated, now) for name, each in targets.items()]
    own = list(_own_rows(status))
    if status.get("ok") is not True and all(map(_is_ok, map(mapping, targets.values()))):
        own.append(BoxRow(BoxState.PROBLEM, Level.ATTENTION, "it says that not all is well"))
    if outdated := _outdated(status, now - dated):
        own.append(outdated)
        rows = list(map(_doubted, rows))
    rows.sort(key=lambda row: row.rank)
    if rest := rows[ROWS_MAX:]:
        why = f"and {len(rest):,} more targets, none of them worse"
        rows[ROWS_MAX:] = [BoxRow(BoxState.MORE, rest[0].level, why)]
    return BoxView(
        tuple(sorted(own + rows, key=lambda row: row.rank)),
        host=_name(status.get("host")),
        instance=_name(status.get("instance")),
    )


def _row(name: str, target: Json, dated: float, now: float) -> BoxRow:
    # Only the length of time is taken from the other box, whose clock may differ.
    began = _moment(target.get("since"))
    lasted_s = None if began is None or dated - began > SINCE_MAX_S else max(dated - began, 0)
    return BoxRow(
        words.word(target.get("state")) or BoxState.UNKNOWN,
        _level(target),
        words.of_target(target),
        _name(name) or "?",
        None if lasted_s is None else now - lasted_s,
    )


def _is_ok(target: Json) -> bool:
    """The first release gave no `ok` for a target."""
    state = words.word(target.get("state"))
    return bool(state) and state not in _NOT_OK and target.get("ok", True) is True


def _level(target: Json) -> Level:
    if not _is_ok(target):
        planned = target.get("drill") is True and target.get("state") == State.RESTARTING
        return Level.WATCH if planned else Level.ATTENTION
    return Level.WELL if target["state"] in _CALM and not target.get("warnings") else Level.WATCH


def _own_rows(status: Json) -> Iterator[BoxRow]:
    if faults := status.get("gpu_faults"):
        why = words.of_gpu_faults(sequence(faults) or [{}])
        yield BoxRow(BoxState.GPU_FAULT, Level.ATTENTION, why)
    if problems := status.get("problems"):
        count = len(sequence(problems))
        what = f"{count} problems" if count > 1 else "a problem"
        yield BoxRow(BoxState.PROBLEM, Level.ATTENTION, f"probed itself has {what}")
    if not status["targets"]:
        yield BoxRow(BoxState.NO_TARGETS, Level.WATCH, "this probed watches nothing")


def _outdated(status: Json, age_s: float) -> BoxRow | None:
    if status.get("probing", True) is not True:
        return BoxRow(BoxState.STALLED, Level.ATTENTION, "probed answers, but has stopped probing")
    if age_s > DATED_MAX_S:
        why = f"its status is dated {duration(age_s)} ago; check for a cache or a wrong clock"
        return BoxRow(BoxState.STALE, Level.ATTENTION, why)
    return None


def _doubted(row: BoxRow) -> BoxRow:
    """Old bad news still stands. Old good news does not."""
    if row.level is not Level.WELL:
        return row
    why = f"was {row.state}, but that may be out of date"
    return replace(row, state=BoxState.UNKNOWN, level=Level.WATCH, why=why, since=None)


def _name(value: Any) -> str:
    text = value[: NAME_MAX_CHARS + 1] if isinstance(value, str) else ""
    return clip(printable(text), NAME_MAX_CHARS).strip()


def _moment(value: Any) -> float | None:
    try:
        moment = datetime.fromisoformat(value)
        return moment.timestamp() if moment.tzinfo else None
    except (TypeError, ValueError, OverflowError):
        return None
