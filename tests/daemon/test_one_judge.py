"""One table of replies gets the same causes from a probe, the proxy, the client, reports and scan.

The exceptions are the rules for probes in docs/verdicts.md.
"""

import asyncio
import json
from dataclasses import dataclass

import aiohttp
import pytest
from click.testing import CliRunner

from probed.cli.scan import scan
from probed.client import Probed
from probed.config import Target
from probed.model.status import State
from probed.probe.once import check_once
from probed.transport import Transport
from tests.support.daemon import probed
from tests.support.fake_servers import FakeLlama, Response
from tests.support.ports import free_port
from tests.support.proxy import PROMPT, proxied

CHAT = "/v1/chat/completions"
THOUGHT, BANGS = "The user wants a greeting, so I will say hello.", "!" * 400
CALL = [{"index": 0, "type": "function", "function": {"name": "greet", "arguments": "{}"}}]
SAME = object()


@dataclass
class Row:
    message: dict
    cause: str | None
    finish: str | None = "stop"
    error: dict | None = None  # ends the stream
    probe: object = SAME

    def frames(self):
        frames = [{"choices": [{"delta": self.message}]}]
        if self.error:
            return [*frames, {"error": self.error}]
        if not self.finish:
            return frames
        usage = {"choices": [], "usage": {"completion_tokens": 32}}
        return [*frames, {"choices": [{"delta": {}, "finish_reason": self.finish}]}, usage]

    def whole(self):
        return {"choices": [{"message": self.message, "finish_reason": self.finish}]}

    def body(self, streamed):
        if not streamed:
            return json.dumps(self.whole())
        lines = [*map(json.dumps, self.frames()), *["[DONE]"] * bool(self.finish)]
        return "".join(f"data: {line}\n\n" for line in lines)

    def response(self, streamed=True):
        kind = "text/event-stream" if streamed else "application/json"
        return Response(self.body(streamed), headers={"Content-Type": kind})


def parts(thinking, text=None):
    """Content as Mistral's API words it."""
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}
    return {"content": [thought, *([{"type": "text", "text": text}] if text else [])]}


def calling(arguments):
    return {"tool_calls": [CALL[0] | {"function": {"name": "greet", "arguments": arguments}}]}


CRASH = {"code": 500, "message": "Compute error."}
TABLE = {
    "sound": Row({"content": "Hello!"}, None),
    "empty": Row({"content": ""}, "empty"),
    "one character": Row({"content": BANGS}, "char_run", "length"),
    "a loop": Row({"content": "and so it goes " * 30}, "loop", "length"),
    "special tokens": Row({"content": "<pad>" * 20}, "special_tokens", "length"),
    "sane parts": Row(parts(THOUGHT, "Hello!"), None),
    "only a thinking part": Row(parts(THOUGHT), None, "length"),
    "garbage in a thinking part": Row(parts(BANGS, "Hello!"), "char_run"),
    "only reasoning": Row({"reasoning_content": THOUGHT}, None, "length"),
    "garbage in reasoning": Row({"reasoning_content": BANGS, "content": "Hello!"}, "char_run"),
    "garbage in think tags": Row({"content": f"<think>{BANGS}</think>Hello!"}, "char_run"),
    "a refusal": Row({"content": None, "refusal": "I cannot help with that."}, None),
    "filtered": Row({"content": ""}, None, "content_filter", probe="bad_request"),
    "filtered after text": Row({"content": "Hello"}, None, "content_filter"),
    "a tool call": Row({"tool_calls": CALL}, None, "tool_calls", probe="bad_request"),
    "garbage and a tool call": Row(
        {"content": BANGS, "tool_calls": CALL}, "char_run", "tool_calls"
    ),
    "a loop in a call": Row(calling(json.dumps({"q": "so it goes " * 400})), "loop", "tool_calls"),
    "a call cut in a loop": Row(calling('{"q": "' + "again " * 20), "loop", "length"),
    "one character in a call": Row(calling(json.dumps({"q": BANGS})), "char_run", "tool_calls"),
    "a call cut in its data": Row(
        calling('{"q": [1, 2, 3, 4'), None, "length", probe="bad_request"
    ),
    "zeros in a call": Row(
        calling(json.dumps({"q": "0,0,0,0\n" * 400})), None, "tool_calls", probe="bad_request"
    ),
    "aborted": Row({"content": "Hello there"}, "server_error", "abort"),
    "aborted while empty": Row({"content": ""}, "server_error", "abort"),
    "garbage, then aborted": Row({"content": BANGS}, "char_run", "abort"),
    "no last frame": Row({"content": "Hello there"}, "bad_body", None),
    "an error": Row({"content": "Hello there"}, "server_error", None, CRASH),
    "an error after markup": Row({"content": "****"}, "server_error", None, CRASH),
    "garbage, then an error": Row({"content": BANGS}, "char_run", None, CRASH),
    "turned away": Row({}, "overloaded", None, {"code": 429, "message": "slow down"}),
}
every_reply = pytest.mark.parametrize(
    ("row", "streamed"),
    [
        pytest.param(row, streamed, id=f"{name}, {'streamed' if streamed else 'whole'}")
        for name, row in TABLE.items()
        for streamed in (True, False)
        if streamed or row.finish
    ],
)


@every_reply
@pytest.mark.parametrize("prompt", [{}, {"prompt": "Greet the harbour"}], ids=["hello", "own"])
async def test_a_probe(row, streamed, prompt):
    async with FakeLlama() as server, Transport() as transport:
        server.routes[CHAT] = row.response(streamed)
        _, results = await check_once(Target(name="chat", url=server.url, **prompt), transport)
    [result] = results.values()
    assert result.cause == (row.cause if row.probe is SAME else row.probe)


@every_reply
@pytest.mark.virtual_time
async def test_the_proxy(tmp_path, row, streamed):
    async with FakeLlama() as server, proxied(tmp_path, chat={"url": server.url}) as (daemon, user):
        await daemon.reaches("healthy")
        server.routes[CHAT] = lambda request: (
            row.response(streamed) if request.prompt == PROMPT else server.handle(request)
        )
        await user.ask(stream=streamed)
        traffic = (await daemon.shows(lambda s: s.traffic.ok or s.traffic.causes)).traffic
    assert (traffic.ok, traffic.causes) == ((0, {row.cause: 1}) if row.cause else (1, {}))


def result_of(client, row, streamed):
    if not streamed:
        return client.call(row.whole)
    with client.stream(row.frames) as stream:
        list(stream)
    return stream.result


@every_reply
def test_the_client_alone(row, streamed):
    client = Probed("chat", url=f"http://127.0.0.1:{free_port()}", retries=0)
    assert result_of(client, row, streamed).cause == row.cause


@every_reply
async def test_the_client_and_its_report(tmp_path, row, streamed):
    async with FakeLlama() as server, probed(tmp_path, chat={"url": server.url}) as daemon:
        token = (tmp_path / "state/token").read_text()
        client = Probed("chat", url=daemon.url, token=token, timeout=30, retries=0)
        result = await asyncio.to_thread(result_of, client, row, streamed)
        traffic = daemon.status().traffic
    assert result.cause == row.cause
    assert (traffic.ok, traffic.causes) == ((0, {row.cause: 1}) if row.cause else (1, {}))


def plain_report(row):
    """What an application would post by hand."""
    content = row.message.get("content") or row.message.get("refusal") or ""
    thinking = row.message.get("reasoning_content")
    if isinstance(content, list):
        thinking, content = content[0]["thinking"][0]["text"], content[-1].get("text", "")
    error = f"Error code: {row.error['code']} - {row.error['message']}" if row.error else None
    return {
        "text": f"<think>{thinking}</think>{content}" if thinking else content,
        "arguments": [call["function"]["arguments"] for call in row.message.get("tool_calls", ())],
        "finish_reason": row.finish,
        "error": error if row.error or row.finish else "bad_body",
    }


@pytest.mark.parametrize("row", TABLE.values(), ids=TABLE)
@pytest.mark.virtual_time
async def test_the_report_route(tmp_path, row):
    async with FakeLlama() as server, probed(tmp_path, chat={"url": server.url}) as daemon:
        headers = {"Authorization": f"Bearer {(tmp_path / 'state/token').read_text().strip()}"}
        url = f"{daemon.url}/targets/chat/replies"
        async with aiohttp.request("POST", url, json=plain_report(row), headers=headers) as answer:
            assert (await answer.json())["cause"] == row.cause


@every_reply
def test_scan(row, streamed):
    result = CliRunner().invoke(scan, ["-", "--json"], input=row.body(streamed))
    causes = [json.loads(line)["cause"] for line in result.stdout.splitlines()]
    if row.cause in {"server_error", "bad_body", "overloaded"}:  # which it calls unreadable
        assert (result.exit_code, causes) == (3, [])
    else:
        assert causes == [row.cause]


@pytest.mark.parametrize(
    ("name", "state", "restarts"),
    [
        ("only a thinking part", State.HEALTHY, 0),
        ("filtered", State.MISCONFIGURED, 0),
        ("a tool call", State.MISCONFIGURED, 0),
        ("garbage in a thinking part", State.UNHEALTHY, 1),
        ("empty", State.UNHEALTHY, 1),
    ],
)
@pytest.mark.virtual_time
async def test_only_garbage_or_an_unexplained_empty_reply_restarts(
    watch, unit, name, state, restarts
):
    async with FakeLlama() as server, watch(server) as daemon:
        await daemon.reaches("healthy")
        server.routes[CHAT] = TABLE[name].response()
        await asyncio.sleep(120)
        assert (daemon.status().state, unit.restarts) == (state, restarts)
