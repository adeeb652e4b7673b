"""A real Ollama without a unit is neither restarted under its users nor reloaded over and over."""

import asyncio
import re
import subprocess
import sys

import aiohttp
import pytest

from tests.support.daemon import Restarter
from tests.support.process import CHECKOUT, Process, eventually
from tests.support.rig import MODEL
from tests.support.waiting import until

CLIENT_OPTIONS = {"num_thread": 2}  # the model's own setting is 1


async def generate(ollama, tokens, *, stream=False, **options):
    """A user's request."""
    options |= {"num_predict": tokens, "temperature": 0, "repeat_penalty": 1}  # it counts on
    body = {"model": MODEL, "prompt": "1, 2, 3, 4,", "raw": True, "keep_alive": -1}
    body |= {"stream": stream, "options": options}
    async with aiohttp.request("POST", f"{ollama.url}/api/generate", json=body) as reply:
        assert '"done":true' in await reply.text()


def loads(ollama):
    return ollama.log.read_text().count("runner --model")


async def requests(ollama, path, count):
    """Wait until this many more requests for `path` have ended."""

    def ended():
        return ollama.log.read_text().count(f'"{path}"')

    goal = ended() + count
    await until(lambda: ended() >= goal, what=f"requests for {path}", timeout=60)


async def timeouts(daemon, count):
    """Wait until a probe has waited out `timeout` this many more times."""

    async def counted():
        found = re.search(
            r'probes_total\{[^}]*"timeout"[^}]*\} (\d+)', await daemon.get("/metrics")
        )
        return int(found[1]) if found else 0

    goal = await counted() + count
    await eventually(counted, lambda now: now >= goal)


async def cli(command, daemon):
    argv = [sys.executable, "-m", "probed", command, "-c", daemon.config]
    done = await asyncio.to_thread(
        subprocess.run, argv, cwd=CHECKOUT, capture_output=True, text=True, timeout=120
    )
    return done.stdout + done.stderr


def warned(status):
    return "probe_reloads" in status["warnings"]


async def test_an_unstreamed_call_after_a_streamed_one_is_busy(ollama_server, tmp_path):
    await generate(ollama_server, 1)
    async with Restarter() as restarter:
        target = {
            "url": ollama_server.url,
            "timeout": 2,
            "max_tokens": 8,
            "turn_wait": 0,
            "max_verdict_age": 1,
            **restarter.config,
        }
        async with Process(tmp_path, chat=target) as daemon:
            await daemon.reaches("healthy")
            for stream, probes in ((True, 3), (False, 6)):
                user = asyncio.create_task(generate(ollama_server, 3500, stream=stream))
                try:
                    await timeouts(daemon, probes)
                    state = (await daemon.status())["state"]
                    assert (state, user.done(), restarter.count) == ("busy", False, 0)
                finally:
                    user.cancel()
            await daemon.reaches("healthy", restarts=0)


@pytest.mark.parametrize("dry_run", [False, True])
async def test_clients_load_options_cost_one_reload(ollama_server, tmp_path, dry_run):
    async def use():
        await generate(ollama_server, 1, **CLIENT_OPTIONS)

    await use()
    top, target = {"dry_run": dry_run}, {"url": ollama_server.url, "restart_command": ["false"]}
    target |= {"max_tokens": 2, "timeout": 60}  # two threads crawl on a busy machine
    async with Process(tmp_path, top, chat=target) as daemon:
        status = await daemon.shows(warned)
        assert "reload" in status["warning_details"]["probe_reloads"]
        assert loads(ollama_server) == 2
        await use()  # which loads it the clients' way again
        await requests(ollama_server, "/api/ps", 5)
        assert await daemon.stop() == 0
    for command in ("check", "doctor"):  # with no daemon to ask
        assert "extra_body" in await cli(command, daemon)
    assert loads(ollama_server) == 3

    async with Process(tmp_path, top, chat=target) as daemon:
        await daemon.shows(warned)
        await use()
        await requests(ollama_server, "/api/ps", 5)
        for command in ("check", "doctor"):
            said = await cli(command, daemon)
            assert (command, loads(ollama_server)) == (command, 3)
            assert "extra_body" in said

        await daemon.reload(top, chat=target | {"extra_body": {"options": CLIENT_OPTIONS}})
        await use()
        await daemon.shows(lambda status: status["verdict"] == "ok" and not warned(status))
    assert loads(ollama_server) == 3
