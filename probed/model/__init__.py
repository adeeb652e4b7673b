"""The types that several packages share. No I/O and no clock.

A field named `at` is wall-clock seconds since the epoch, and is for people. Decisions use the
monotonic clock only. Durations are seconds, in names that end in `_s`.
"""

from typing import Any

Json = dict[str, Any]
