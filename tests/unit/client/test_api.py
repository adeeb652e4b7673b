"""The blocking API client's bounds, and where it sends the token."""

import pytest

from probed.client.api import Api, NotProbed, Request, route
from tests.support.receiver import Listener

STATUS = Request("GET", "/status")


def test_a_route_escapes_its_parts_and_drops_unset_parameters():
    assert route("targets", "a/b?c", "pause") == "/targets/a%2Fb%3Fc/pause"
    assert route("report", limit=0, target=None, since="a&b") == "/report?limit=0&since=a%26b"


def test_a_redirect_is_not_followed():
    with Listener() as elsewhere:
        with Listener(lambda _: (307, {"Location": elsewhere.url}, b"{}")) as daemon:
            assert Api(daemon.url, "secret").send(STATUS, 30).status == 307
        assert elsewhere.heard == []


def test_a_token_cannot_add_a_header():
    with Listener() as daemon:
        Api(daemon.url, "a\r\nX-Extra: b").send(STATUS, 30)
    assert "X-Extra" not in daemon.heard[0].headers


def test_a_chunked_answer_is_read():
    chunks = b'4\r\n{"a"\r\n3\r\n:1}\r\n0\r\n\r\n'
    with Listener(lambda _: (200, {"Transfer-Encoding": "chunked"}, chunks)) as daemon:
        assert Api(daemon.url).send(STATUS, 30).body == {"a": 1}


def test_an_answer_is_read_only_up_to_the_limit():
    with Listener(lambda _: (200, {}, b"{}" + b" " * 2000)) as daemon:
        assert Api(daemon.url, max_bytes=4000).send(STATUS, 30).body == {}
        with pytest.raises(NotProbed):
            Api(daemon.url, max_bytes=2000).send(STATUS, 30)
