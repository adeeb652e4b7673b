from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probed.reply.frames import Frame, FrameParser, NdjsonParser, SseParser

PIECES = [
    b"data:",
    b"data: ",
    b"event: error",
    b"error: ",
    b": ping",
    b"\n",
    b"\n\n",
    b"\r",
    b"\r\n",
]
PIECES += [b"{", b"}", b'{"a":1}', b"[DONE]", b" ", b"\xef\xbb\xbf", b"\xff", "é\u2028".encode()]


def parse(parser, chunks):
    return [frame for chunk in chunks for frame in parser.feed(chunk)] + parser.close()


@pytest.mark.parametrize("parser", [SseParser, NdjsonParser, FrameParser])
@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    body=st.lists(st.sampled_from(PIECES), min_size=4, max_size=30).map(b"".join),
    cuts=st.lists(st.integers(0, 120), max_size=8),
)
def test_any_split_gives_the_same_frames(parser, body, cuts):
    whole = parse(parser(), [body])
    edges = [0, *sorted(cuts), None]
    assert parse(parser(), [body[a:b] for a, b in pairwise(edges)]) == whole
    assert parse(parser(), [bytes([byte]) for byte in body]) == whole


@pytest.mark.parametrize(
    ("body", "frames"),
    [
        (b"data: 1\n\ndata:2\r\n\r\ndata: 3\r\rdata: 4", [b"1", b"2", b"3", b"4"]),
        (b"\xef\xbb\xbfdata: {\ndata: }\n\n", [b"{\n}"]),
        (b": ping\n\ndata:\n\nevent: ping\ndata: now\n\nid: 1\nretry: 5\n\n", []),
        (b'{"a":1}\n\n{"a":2}', [b'{"a":1}', b'{"a":2}']),
        (b'\n\n{\n  "a": {}\n}\n', [b'{\n"a": {}\n}']),
        ("data: a\u2028b\x85c\n\n".encode(), ["a\u2028b\x85c".encode()]),
    ],
)
def test_frames(body, frames):
    assert parse(FrameParser(), [body]) == [Frame(data) for data in frames]


@pytest.mark.parametrize("body", [b"error: oops\n\n", b"event: error\ndata: oops\n\n"])
def test_the_framing_can_mark_an_error(body):
    assert parse(FrameParser(), [body, b"data: 1\n\n"]) == [Frame(b"oops", True), Frame(b"1")]
