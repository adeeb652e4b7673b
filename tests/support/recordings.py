"""Recording a real server's answers in a folder of tests/wire/, and replaying them."""

import asyncio
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

from probed.config import Target
from probed.model.servers import Residence
from probed.probe.followups.sequence import PASSAGES, RERANK_QUERY
from probed.servers.base import Ask
from probed.servers.recognise import connect
from probed.transport import Transport
from tests.support.fake_servers import HttpServer

WIRE = Path(__file__).parents[1] / "wire"
WAIT_S = 60


async def look(url, lines=()):
    """The server's kind, and its models, each with its reply to a probe if it is awake."""
    async with Transport() as transport:
        server = await connect(Target(name="", url=url), transport, WAIT_S)
        server.note_command_lines(lines)
        for _ in range(2):  # a refusal may show what a model is
            models = (await server.survey(WAIT_S)).models
            replies = {m: await _probe(server, m) for m in models if m.residence is Residence.READY}
            if not any(reply.fault for reply in replies.values()):
                break
        return server.kind, replies


def _probe(server, model):
    if model.reranks:
        return server.rerank(
            model, Ask(prompt=RERANK_QUERY, passages=PASSAGES, max_tokens=0), WAIT_S
        )
    ask = Ask(prompt="Say hello in one word", max_tokens=8)
    return (server.embed if model.embedding else server.chat)(model, ask, WAIT_S)


@asynccontextmanager
async def recording(name, url, hide):
    """Yields the URL of a relay that keeps each exchange. The text `hide` is blanked out."""
    folder = WIRE / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    exchanges = []

    async def copy(reader, writer, kept):
        while chunk := await reader.read(1 << 16):
            kept += chunk
            writer.write(chunk)
        writer.close()

    async def relay(reader, writer):
        exchanges.append(kept := (bytearray(), bytearray()))
        theirs, to_them = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
        await asyncio.gather(copy(reader, to_them, kept[0]), copy(theirs, writer, kept[1]))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    for number, (request, response) in enumerate(exchanges):
        (folder / f"{number:02}.request").write_bytes(request)
        hidden = response.replace(hide.encode(), b"x" * len(hide))
        (folder / f"{number:02}.response").write_bytes(hidden)


def replay(name):
    """Each route gives its recorded answers in turn, and then the last one again."""
    answers = {}
    for request in sorted((WIRE / name).glob("*.request")):
        path = request.read_text().split()[1].partition("?")[0]
        answers.setdefault(path, []).append(request.with_suffix(".response").read_bytes())

    def answer(request):
        left = answers[request.path]
        return left.pop(0) if len(left) > 1 else left[0]

    return HttpServer(dict.fromkeys(answers, answer))
