"""Whether a reply to any prompt may be garbage. A doubt costs only a probe, so it errs that way."""

from probed.detect.repeats import tail_repeats
from probed.detect.types import Finding


def doubt(text: str) -> Finding | None:
    """The first sign of garbage in a text, which may be unfinished."""
    for repeat in tail_repeats(text):
        if repeat.copies >= 8 and repeat.chars * 2 > len(text):
            return Finding("mostly_repeat", "", repeat.copies, 8, "")
    return None
