"""Spot a loop while the reply is still arriving."""

from probed.detect.loops import repeat_finding, runaway
from probed.detect.markup import ends_in_thinking, is_code, mask_structure
from probed.detect.repeats import TAIL_CHARS, Repeat, tail_repeats
from probed.detect.types import DEFAULTS, Finding, Thresholds

STEP_CHARS = 16
TAG_CHARS = 48  # holds any thinking tag that ends in the last step
# A finding here cuts a reply short, and an unfinished repeat may yet end: so wait longer.
PATIENCE = 4
CONTEXT_CHARS = 400  # what is read, before a repeat, to tell prose from a table or data
LAYOUT = "-=_*#~.·…—–+|:^ \t\r\n" + "".join(map(chr, range(0x2500, 0x25A2)))  # and box drawing
PADDING = frozenset(" -=─━═")
BORDERS = "|│┃║"


class LoopWatcher:
    """Feed it each chunk of one reply. Time is linear in the reply, and memory is constant.

    It looks at fixed positions, so how the reply is split into chunks makes no difference.
    """

    def __init__(self, profile: str = "prose", thresholds: Thresholds = DEFAULTS) -> None:
        self._code = is_code(profile)
        self._limits = thresholds
        self._tail = "\n"
        self._pending = ""
        self._fenced = False
        self._thinking = False
        self._excused = 0  # characters still to come before a legitimate repeat is read again
        self._finding: Finding | None = None

    def feed(self, chunk: str) -> Finding | None:
        """The loop, from the moment that there is one."""
        if self._finding:
            return self._finding
        text = self._pending + chunk
        whole = len(text) - len(text) % STEP_CHARS
        self._pending = text[whole:]
        for start in range(0, whole, STEP_CHARS):
            self._finding = self._step(text[start : start + STEP_CHARS])
            if self._finding:
                break
        return self._finding

    def _step(self, piece: str) -> Finding | None:
        if (self._tail[-3:] + piece).count("\n```") % 2:
            self._fenced = not self._fenced
        self._tail = (self._tail + piece)[-TAIL_CHARS:]
        if ">" in piece or "]" in piece:
            self._thinking = ends_in_thinking(self._tail[-TAG_CHARS:], was=self._thinking)
        self._excused -= STEP_CHARS
        limits = self._limits
        for repeat in tail_repeats(self._tail):
            if repeat.copies < limits.loop_copies or repeat.chars < limits.loop_chars * PATIENCE:
                continue
            if self._in_prose(repeat):
                return repeat_finding("loop", repeat, repeat.copies, limits.loop_copies)
            if self._pads_a_cell(repeat):
                return None
            return runaway(self._tail, limits, limits.runaway_chars * PATIENCE)
        return None

    def _pads_a_cell(self, repeat: Repeat) -> bool:
        """A column is as wide as its longest cell. Endless padding loses sight of the border."""
        row = self._tail.rpartition("\n")[2]
        return repeat.unit in PADDING and any(border in row for border in BORDERS)

    def _in_prose(self, repeat: Repeat) -> bool:
        lenient = self._code or self._fenced or self._thinking  # thinking stutters, and recovers
        if lenient or self._excused > 0 or not repeat.unit.strip(LAYOUT):
            return False
        self._excused = self._limits.runaway_chars
        prose = mask_structure(self._tail[-repeat.chars - CONTEXT_CHARS :])
        return repeat.unit * (repeat.copies - 1) in prose
