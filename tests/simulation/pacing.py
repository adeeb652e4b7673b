"""How far apart one server's restarts must be, and may be, by how the earlier ones turned out.

Nobody outside can tell the very moment at which probed takes a cure to have held. So restraint is
judged by the attempts that surely count, and delay by those that may.
"""

import time
from dataclasses import dataclass, field

NEVER = float("-inf")
HOLDS_AFTER = 15  # intervals
SHORTEST_INTERVAL = 0.9  # as a share of the first config's; a reload may shorten it
RECURS_WITHIN = 6  # restart windows
TROUBLES_APART = 2  # restart windows without an attempt, after which a relapse revives none


@dataclass
class Debt:
    """Attempts whose cure did not hold, or has yet to."""

    settings: object
    began: list[float] = field(default_factory=list)
    in_a_row: int = 0

    def add(self, now):
        self.began.append(now)
        self.in_a_row += 1

    def write_off(self):
        """The latest cure has held. Earlier attempts still use the budget."""
        self.in_a_row = 0
        del self.began[-1:]

    def cooldown_ends(self):
        if not self.began:
            return NEVER
        doubled_s = self.settings.cooldown * 2 ** min(max(self.in_a_row - 1, 0), 20)
        return self.began[-1] + min(doubled_s, self.settings.restart_window)

    def budget_returns(self):
        allowed = self.settings.max_restarts
        if len(self.began) < allowed:
            return NEVER
        return self.began[-allowed] + self.settings.restart_window

    def last_resort(self):
        if self.in_a_row < self.settings.max_restarts:
            return NEVER
        return self.began[-1] + self.settings.restart_window


class Pacing:
    def __init__(self, settings):
        self._settings = settings
        self._least, self.most = Debt(settings), Debt(settings)
        self.held = []  # when each attempt began whose cure surely held
        self.helps = False  # it is the latest attempt that ends the fault, and nobody else
        self._on_trial = False  # the latest attempt is in `least`
        self._seems_cured_at = None  # the earliest that probed can have thought so
        self._sound_since = None  # the latest, with the start of the probed that saw it

    @property
    def least(self):
        hold_s = HOLDS_AFTER * SHORTEST_INTERVAL * self._settings.interval
        if self._seems_cured_at and time.monotonic() >= self._seems_cured_at + hold_s:
            self._least.write_off()
            self._seems_cured_at, self._on_trial = None, False
        return self._least

    def attempted(self, *, helps):
        self.helps = helps
        long_ago = time.monotonic() - TROUBLES_APART * self._settings.restart_window
        if max(self.least.began, default=NEVER) < long_ago:
            self.new_trouble()
        for debt in (self.least, self.most):
            debt.add(time.monotonic())
        self._seems_cured_at = self._sound_since = None
        self._on_trial = True

    def attempted_otherwise(self):
        """An escalation, or a restart for a fallback. It may delay the next, and need not."""
        self.helps = False
        self.new_trouble()
        self.most.add(time.monotonic())
        self._sound_since = None

    def forgive(self):
        self._least = Debt(self._settings)

    def new_trouble(self):
        """The next failure need not pass for a relapse, though the budget stays spent."""
        self.least.in_a_row = 0

    def seems_cured(self):
        if self._on_trial:
            self._seems_cured_at = self._seems_cured_at or time.monotonic()

    def relapse_told(self):
        if self.least.in_a_row:
            self._seems_cured_at = None

    def disturbed(self):
        self._sound_since = None

    def seen_sound(self, probed_started):
        """The server is truly cured, and has just shown that to probed."""
        now = time.monotonic()
        if not self._sound_since or self._sound_since[1] != probed_started:
            self._sound_since = now, probed_started
        # One interval for each target to have its first round, and one for the last to be stored.
        held = now > self._sound_since[0] + (HOLDS_AFTER + 2) * self._settings.interval
        if held and not self.helps:
            self.most.in_a_row = 0
        elif held and self.most.in_a_row:
            self.held.append(self.most.began[-1])
            self.most.write_off()

    def recur(self, moments):
        """Whether more cures than `max_restarts` fall so close together that one should be told."""
        since = time.monotonic() - RECURS_WITHIN * self._settings.restart_window
        return sum(at > since for at in moments) > self._settings.max_restarts
