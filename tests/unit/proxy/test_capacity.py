"""Past its capacity the proxy skims some streams: it judges their start and their end."""

import asyncio
import json
import time
from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from probed.activity.proxy_protocol import AdmissionUpdate, DaemonAnswer
from probed.config import Target
from probed.model.traffic import Suspicion
from probed.proxy import capacity
from probed.proxy.watch import SKIM_AFTER_OUTPUTS, ReplyWatch
from probed.reply.shapes import token_mark
from tests.corpus import rows as corpus
from tests.support.proxy import proxy_alone
from tests.support.token_streams import Connection, StandIn, TokenStream, frame, token_frames
from tests.support.waiting import until

STREAMED = [row for row in corpus.load("bodies") if row["stream"] and row["fault"] == "none"]
SOUND = token_frames(
    "The harbour wakes before the town does. Boats come in with the night's catch, and gulls "
    "follow them to the quay. By seven the market is loud with prices, ice and engines. Later a "
    "ferry leaves for the islands, carrying bread, letters and a few visitors."
)
START, REST = b"".join(SOUND[:SKIM_AFTER_OUTPUTS]), b"".join(SOUND[SKIM_AFTER_OUTPUTS:])
DONE = b"data: [DONE]\n\n"
ERROR = b'data: {"error": "the engine died"}\n\n'


def skimmed(body):
    watch = ReplyWatch(Target(name="chat", url=""), streamed=True)
    watch.may_skim = True
    watch.feed(body)
    watch.finish()
    return watch


@pytest.mark.parametrize("row", STREAMED, ids=lambda row: "-".join(map(str, [*row.values()][:4])))
def test_in_every_api_a_skimmed_token_counts_and_the_last_frame_is_seen(row, monkeypatch):
    monkeypatch.setattr("probed.proxy.watch.SKIM_AFTER_OUTPUTS", 4)
    watch = skimmed(row["body"].encode())
    assert (watch.skimmed, watch.outputs, watch.cause, watch.suspicion) == (True, 16, None, None)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (frame("G") * 99 + DONE, "char_run"),
        (START + REST + ERROR + DONE, "server_error"),
        (START + REST, "bad_body"),
        (START + frame("G") * 999 + DONE, None),
    ],
    ids=["bad start", "error frame", "no last frame", "bad middle"],
)
def test_a_skimmed_stream_fails_only_by_its_start_or_its_end(body, cause):
    watch = skimmed(body)
    assert (watch.cause, watch.suspicion is not None) == (cause, cause is not None)


def test_a_stream_that_began_with_garbage_is_read_to_its_end():
    watch = skimmed(frame("G") * 99 + DONE)
    assert (watch.skimmed, watch.suspicion) == (False, Suspicion.CERTAIN)


@pytest.mark.parametrize("token", [frame("a"), b'{"response":"a","done":false}\n'])
def test_only_one_whole_token_between_frames_goes_around_the_parser(token):
    watch = ReplyWatch(Target(name="chat", url=""), streamed=True)
    watch.may_skim = True
    assert not watch.skip_token(token)
    watch.feed(b"".join(token.replace(b'"a"', b'"%d is here. "' % n) for n in range(20)))
    pieces = token, token[:-1], token + DONE, token + token, ERROR
    assert [watch.skip_token(piece) for piece in pieces] == [True, False, False, False, False]
    watch.feed(token[:3])
    assert (watch.skip_token(token[3:]), watch.outputs) == (False, 21)


def test_a_last_frame_is_no_token_whatever_its_text():
    last = {"response": '{"done":false,"finish_reason":null}', "done": True}
    assert not token_mark(json.dumps(last).encode())


@pytest.mark.virtual_time
async def test_new_streams_are_skimmed_only_while_the_proxy_is_busy(monkeypatch):
    monkeypatch.setattr(capacity, "busy_s", time.monotonic)
    room, streams = capacity.Capacity(), [Mock() for _ in range(capacity.JUDGED_MIN + 2)]
    await asyncio.sleep(1)
    room.count(capacity.REVIEW_BYTES)
    with ExitStack() as stack:
        for stream in streams[:-1]:
            stack.enter_context(room.judging(stream))
        await asyncio.sleep(2 * capacity.BUSY_FOR_S)
        stack.enter_context(room.judging(streams[-1]))
    assert [each.skim.called for each in streams] == [False] * capacity.JUDGED_MIN + [True, False]


@pytest.mark.virtual_time
@pytest.mark.parametrize(("busy_share", "sound"), [(1.0, capacity.JUDGED_MIN), (0.8, 20)])
async def test_only_a_busy_proxy_skims_and_then_vouches_for_less(busy_share, sound, monkeypatch):
    monkeypatch.setattr(capacity, "busy_s", lambda: busy_share * time.monotonic())
    monkeypatch.setattr(capacity, "REVIEW_BYTES", 10_000)
    updates = []

    async def daemon(message):
        updates.extend(message.targets.values())
        return DaemonAnswer(targets={"chat": AdmissionUpdate(shield=True)})

    def replies():
        return [reply for update in updates for reply in update.replies]

    async with StandIn() as server, proxy_alone(f"http://127.0.0.1:{server.port}", daemon) as user:
        streams = [TokenStream(SOUND, []) for _ in range(20)]
        clients = [await Connection.open(user.port) for _ in streams]
        for client, stream in zip(clients, streams, strict=True):
            client.send(server.request_for(stream, "Tell a story."), stream.arrived)
        for _ in SOUND:
            await asyncio.sleep(0.02)
            for stream in streams:
                stream.write()
        await until(lambda: len(replies()) == len(streams), what="the proxy's reports")
        for client in clients:
            client.transport.close()
    assert all(stream.intact for stream in streams)
    outcomes = sorted((reply.judged, reply.sound, reply.cause) for reply in replies())
    assert outcomes == [(False, False, None)] * (20 - sound) + [(True, True, None)] * sound
    outputs = sum(model.outputs for update in updates for model in update.models.values())
    assert outputs == len(streams) * len(SOUND)
