"""For applications: turns, reports and guarded calls. It needs only the standard library."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from probed.client.guard import Probed
    from probed.client.replies import Result
    from probed.client.streams import AsyncStream, Stream
    from probed.client.turn import Turn

__all__ = ["AsyncStream", "Probed", "Result", "Stream", "Turn"]


def __getattr__(name: str) -> Any:
    """Import on first use: the commands load this package for `api` alone, and must start fast."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("probed.client.guard"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
