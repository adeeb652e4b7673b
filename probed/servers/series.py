"""Picks a few series out of a /metrics page as it arrives, without holding the page."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from probed.transport import Response, StreamingResponse

METRICS_MAX_BYTES = 64 << 20
SERIES_MAX = 256
LINE_MAX_BYTES = 2048


def series_lines(text: bytes, names: Iterable[str]) -> Iterator[bytes]:
    wanted = b"|".join(re.escape(name.encode()) for name in names)
    lines = re.finditer(rb"\n((?:%b)[{ ].{1,%d})(?!.)" % (wanted, LINE_MAX_BYTES), b"\n" + text)
    return (line[1] for line in islice(lines, SERIES_MAX))


async def read_series(stream: StreamingResponse, names: tuple[str, ...]) -> Response:
    """The response, with only the lines of these series as its body."""
    kept: list[bytes] = []
    partial = b""
    while len(kept) < SERIES_MAX and (chunk := await stream.read()):
        whole, _, partial = (partial + chunk).rpartition(b"\n")
        partial = partial[: 2 * LINE_MAX_BYTES]  # still too long to match
        kept += series_lines(whole, names)
    kept += series_lines(partial, names)
    return Response(stream.status, stream.headers, b"\n".join(kept[:SERIES_MAX]))
