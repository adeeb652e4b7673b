"""Splits a stream into frames, in linear time. Any split of the bytes gives the same frames."""

import re
from typing import NamedTuple

_PADDING = b" \t\r\n\xef\xbb\xbf"  # white space and a byte order mark
_CR = ord("\r")
_ONE_EVENT = re.compile(rb"data:(.*+)\n\n")


class Frame(NamedTuple):
    data: bytes
    error: bool = False  # the framing itself calls it an error


class _Lines:
    def __init__(self) -> None:
        self._partial = bytearray()
        self.after_cr = False

    @property
    def between_lines(self) -> bool:
        return not self._partial

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        split_crlf = self.after_cr and chunk.startswith(b"\n")
        self.after_cr = chunk.endswith(b"\r")
        lines = chunk[split_crlf:].splitlines()
        rest = b"" if chunk.endswith((b"\r", b"\n")) else lines.pop()
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        return lines


class SseParser:
    """Server-sent events. Comments, pings and empty events give no frame."""

    ending = b"\n\n"  # of a frame, as nearly every server writes it

    def __init__(self) -> None:
        self._lines = _Lines()
        self._data: list[bytes] = []
        self._event = b""

    @property
    def between_frames(self) -> bool:
        return self._lines.between_lines and not (self._data or self._event)

    def feed(self, chunk: bytes) -> list[Frame]:
        # Most reads are exactly one event of one line.
        if (one := _ONE_EVENT.fullmatch(chunk)) and _CR not in chunk and self.between_frames:
            self._lines.after_cr = False
            return [Frame(data)] if (data := one[1].strip()) else []
        frames = []
        for line in self._lines.feed(chunk):
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.strip())
            elif field == b"event":
                self._event = value.strip()
            elif field == b"error":  # older llama.cpp
                frames.append(Frame(value.strip(), error=True))
            elif not line:
                data = b"\n".join(self._data).strip()
                if data and self._event != b"ping":
                    frames.append(Frame(data, error=self._event == b"error"))
                self._data, self._event = [], b""
        return frames

    def close(self) -> list[Frame]:
        return self.feed(b"\n\n\n")


class NdjsonParser:
    """One JSON object a line, or a single object that spans lines."""

    ending = b"\n"

    def __init__(self) -> None:
        self._lines = _Lines()
        self._document: list[bytes] = []

    @property
    def between_frames(self) -> bool:
        return self._lines.between_lines and not self._document

    def feed(self, chunk: bytes) -> list[Frame]:
        frames = []
        for line in filter(None, map(bytes.strip, self._lines.feed(chunk))):
            if line.endswith(b"}") and not self._document:
                frames.append(Frame(line))
            else:
                self._document.append(line)
        return frames

    def close(self) -> list[Frame]:
        frames = self.feed(b"\n")
        return [*frames, Frame(b"\n".join(self._document))] if self._document else frames


class FrameParser:
    """Parses SSE or NDJSON, chosen by the first byte: servers are careless with Content-Type."""

    def __init__(self) -> None:
        self.first_byte = b""
        self._parser: SseParser | NdjsonParser | None = None
        self._next_ending: bytes | None = None  # of a frame that would start here

    @property
    def between_frames(self) -> bool:
        """Whether a frame could start here."""
        return self._parser is None or self._parser.between_frames

    def is_one(self, chunk: bytes) -> bool:
        """Whether these next bytes are one whole frame of one line, which need not then be fed."""
        return chunk[chunk.find(b"\n") :] == self._next_ending

    def feed(self, chunk: bytes) -> list[Frame]:
        if self._parser is None:
            chunk = chunk.lstrip(_PADDING)
            if not chunk:
                return []
            self.first_byte = chunk[:1]
            self._parser = NdjsonParser() if self.first_byte in b"{[" else SseParser()
        frames = self._parser.feed(chunk)
        self._next_ending = self._parser.ending if self._parser.between_frames else None
        return frames

    def close(self) -> list[Frame]:
        return self._parser.close() if self._parser else []


def is_html(body: bytes) -> bool:
    return body.lstrip(_PADDING).startswith(b"<")
