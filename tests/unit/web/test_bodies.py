import gzip
import io
import logging

import pytest

from probed.web import bodies

REPLIES = "/targets/chat/replies"
HEAD = f"POST {REPLIES} HTTP/1.1\r\nHost: localhost\r\n".encode()

BAD_REPORTS = {
    "not valid JSON": b'{"text": ',
    "not valid UTF-8": b'{"text": "\xff"}',
    "must be a JSON object": b'["text"]',
    "too deeply": b"[" * 200_000,
    "at most 32 levels": b'{"text": "a", "params": {"a": ' + b"[" * 40 + b"]" * 40 + b"}}",
    '"NaN" is not a finite': b'{"text": "a", "params": {"temperature": NaN}}',
    '"1e999" is not a finite': b'{"text": "a", "params": {"temperature": 1e999}}',
    'needs "text" or "error"': b'{"txt": "a"}',
    '"text" must be a string': b'{"text": 5}',
    '"model" must be a string': b'{"text": "a", "model": {}}',
    '"params" must be an object': b'{"text": "a", "params": []}',
    '"profile" must be': b'{"text": "a", "profile": "poem"}',
}


@pytest.mark.parametrize("words", BAD_REPORTS)
async def test_a_malformed_report_is_named(backend, call, words):
    status, answer = await call("POST", REPLIES, data=BAD_REPORTS[words])
    assert status == 400
    assert words in answer["error"]
    assert not backend.calls


@pytest.mark.parametrize("ttl", [0, -1, 3601, 10**400, True, "soon", [], "x" * 9999], ids=type)
async def test_a_bad_ttl_is_named(call, ttl):
    status, answer = await call("POST", "/targets/chat/turns", json={"ttl": ttl})
    assert status == 400
    assert answer["error"].startswith('"ttl" must be')


async def test_a_misspelt_key_does_not_mean_the_default(call):
    status, answer = await call("POST", "/targets/chat/turns", json={"tll": 600})
    assert status == 400
    assert 'unknown key "tll"' in answer["error"]


async def test_a_bom_and_a_lone_surrogate_are_accepted(call):
    assert (await call("POST", REPLIES, data=b'\xef\xbb\xbf{"text": "Hi \\ud800"}'))[0] == 200


async def test_a_large_body_is_refused_before_it_is_sent(call):
    reader, _ = await call.connect(HEAD + b"Content-Length: 99999999999\r\n\r\n")
    assert b" 413 " in await reader.readline()


@pytest.mark.parametrize("chunked", [None, True])
async def test_a_large_body_is_named(call, chunked):
    body = io.BytesIO(b" " * (3 * bodies.BODY_MAX_BYTES))
    status, answer = await call("POST", REPLIES, data=body, chunked=chunked)
    assert status == 413
    assert "too large" in answer["error"]


@pytest.mark.parametrize("encoding", ["gzip", "br", "zstd"])
async def test_a_compressed_body_is_not_opened(call, encoding):
    body = gzip.compress(b'{"text": "a"}')
    status, answer = await call("POST", REPLIES, data=body, headers={"Content-Encoding": encoding})
    assert status == 415
    assert "compressed" in answer["error"]


@pytest.mark.virtual_time
async def test_a_body_that_stalls_gets_a_408(call, monkeypatch):
    monkeypatch.setattr(bodies, "BODY_TIMEOUT_S", 0.05)
    reader, _ = await call.connect(HEAD + b"Content-Length: 50\r\n\r\n{")
    assert b" 408 " in await reader.readline()


async def test_no_request_reaches_the_log(call, caplog):
    caplog.set_level(logging.INFO)
    for garbage in (b"\x16\x03\x01 hello\r\n\r\n", HEAD + b"X: " + b"a" * 20_000 + b"\r\n\r\n"):
        reader, _ = await call.connect(garbage)
        assert b" 400 " in await reader.readline()
    _, writer = await call.connect(HEAD + b"Content-Length: 50\r\n\r\n{")
    writer.close()
    await call("GET", "/status")
    assert caplog.text == ""
