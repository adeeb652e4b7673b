"""For applications: turns, reports and guarded calls. It needs only the standard library."""

from probed.client.guard import Probed
from probed.client.replies import Result
from probed.client.streams import AsyncStream, Stream
from probed.client.turn import Turn

__all__ = ["AsyncStream", "Probed", "Result", "Stream", "Turn"]
