"""What a running daemon shows: routes, metrics, journal fields, alerts and exit codes.

One fake server passes, goes bad while paused, is restarted and recovers. Each reading waits for a
condition that lasts, so that every run sees the same keys.
"""

import asyncio
import json
import logging
import re
import socket
import sys
from contextlib import contextmanager

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from probed.config.loader import load
from probed.daemon.run import running
from probed.host.journal import JournalHandler
from tests.support.fake_servers import FakeLlama
from tests.support.offered import path
from tests.support.receiver import Listener
from tests.support.waiting import until

WAIT_S = 60
GARBAGE = "G" * 30
RECEIVERS = ("webhook", "gotify", "alertmanager")
QUICK = {"interval": 0.05, "retry_interval": 0.02, "cooldown": 0, "spike_min_reports": 2}
# Present or not by the wording, by the timing or by the machine.
SOMETIMES = {"detail": "details", "outcome": "details", "gpu": "evidence"}
# Their keys are data, or belong to the model server's protocol.
NOT_OUR_KEYS = {"causes", "counters", "request", "resolves", "warning_details"}


class Seen(dict):
    def keys_of(self, name, value):
        """Every key at every depth. A list stands for its items."""
        self.setdefault(name, {})
        if isinstance(value, list):
            for item in value:
                self.keys_of(name, item)
        elif isinstance(value, dict):
            for key, item in value.items():
                if key not in SOMETIMES or not name.endswith(SOMETIMES[key]):
                    self.keys_of(path(name, key), None if key in NOT_OUR_KEYS else item)
                if key == "schema":
                    self[path(name, key)] = {"value": item}

    async def run(self, what, *words, stdin=""):
        """A command's exit code, and with --json its keys."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "probed", *map(str, words), **pipes
        )
        output, _ = await asyncio.wait_for(process.communicate(stdin.encode()), WAIT_S)
        self[path("exit", words[0], what)] = {"code": process.returncode}
        if "--json" in words:
            self.keys_of(path("output", f"{words[0]} --json"), json.loads(output))


class Caller:
    def __init__(self, session, seen):
        self._session, self._seen = session, seen

    async def ask(self, route, body=None, case="", name="chat", **parts):
        method, address = route.split()
        address = address.format(name=name, **parts)
        async with self._session.request(method, address, json=body) as response:
            is_json = response.content_type == "application/json"
            answer = await (response.json() if is_json else response.text())
        thing = path("route", f"{route} {case}".strip())
        self._seen[thing] = {"status": response.status, "type": response.content_type}
        # An action answers with a status, whose inner keys depend on the moment.
        self._seen.keys_of(thing, dict.fromkeys(answer) if method == "POST" else answer)
        return answer

    async def wait(self, check, route="/status/chat"):
        async with asyncio.timeout(WAIT_S):
            while True:
                async with self._session.get(route) as response:
                    if check(await response.json()):
                        return
                await asyncio.sleep(0.02)

    async def read_status(self):
        await self.ask("GET /status")
        await self.ask("GET /status/{name}")
        for family in text_string_to_metric_families(await self.ask("GET /metrics")):
            for sample in family.samples:
                self._seen[path("metric", sample.name)] = {"type": family.type}
                for label in sample.labels:
                    self._seen[path("metric", sample.name, label)] = {}


async def things(folder):
    seen = Seen()
    with Listener() as receiver, _journal(folder, seen):
        notify = [{"type": kind, "url": f"{receiver.url}/{kind}"} for kind in RECEIVERS]
        (folder / "gotify-token").write_text("a-gotify-token")
        notify[RECEIVERS.index("gotify")]["token_file"] = "gotify-token"
        async with FakeLlama() as server:
            restart = ["touch", str(folder / "restarted")]
            config = _config(folder, server, {"restart_command": restart}, notify=notify)
            await _episode(seen, config, server, receiver)
            await _commands(seen, config, server)
        for heard in receiver.heard:
            seen.keys_of(path("alert", f"{heard.method} {heard.path}"), heard.json)
    return seen


def _config(folder, server, target, **top):
    file = folder / "config.yaml"
    top |= {"listen": "127.0.0.1:0", "state_dir": str(folder / "state"), "defaults": QUICK}
    file.write_text(json.dumps({**top, "targets": {"chat": {"url": server.url, **target}}}))
    return file


async def _episode(seen, config, server, receiver):
    settings = load(config)
    async with running(settings) as (_, url), aiohttp.ClientSession(url) as session:
        caller = Caller(session, seen)
        await caller.ask("POST /targets/{name}/pause", case="without the token")
        token = (settings.state_dir / "token").read_text().strip()
        session.headers["Authorization"] = f"Bearer {token}"
        await caller.wait(_has_a_baseline)
        await _while_healthy(caller)
        await _remote_commands(seen, config)
        await caller.wait(_has_a_baseline)
        await caller.read_status()

        await caller.ask("POST /targets/{name}/pause", {"for": "1h"})
        server.text = GARBAGE
        await caller.wait(lambda status: status["hold"] == "paused")
        await caller.read_status()
        await caller.ask("GET /health/{name}", case="while unhealthy")
        await caller.ask("POST /targets/{name}/resume")
        await until(config.with_name("restarted").exists, what="the restart")
        server.heal()
        await caller.wait(lambda status: status["state"] == "healthy")
        incidents = await caller.ask("GET /incidents")
        await caller.ask("GET /incidents/{id}", id=incidents["incidents"][-1]["id"])
        await caller.ask("GET /history/{name}")
        await seen.run("an incident", "incidents", "--json", "-c", config)

        def told(kind):
            return any(h.path == "/webhook" and h.json["kind"] == kind for h in receiver.heard)

        await until(lambda: told("recovered"), what="the alert of the recovery")
        await until(lambda: len({h.path for h in receiver.heard}) == len(RECEIVERS))
        for _ in range(2):
            await caller.ask("POST /targets/{name}/replies", {"text": GARBAGE * 10})
        await until(lambda: told("spike"), what="the alert of the spike")
        await caller.read_status()


def _has_a_baseline(status):
    probe, usual = status["last_probe"], status["baseline"]
    return probe and probe["drift"] is not None and None not in usual.values()


async def _while_healthy(caller):
    await caller.ask("GET /")
    await caller.ask("GET /static/{file}", file="page.css")
    for route in ("/health", "/health/{name}"):
        await caller.ask(f"GET {route}")
        await caller.ask(f"OPTIONS {route}")
    await caller.ask("GET /status/{name}", case="of no target", name="absent")
    await caller.ask("GET /incidents?target={name}&limit=1&evidence=0")
    await caller.ask("GET /history/{name}?span=soon")
    turn = await caller.ask("POST /targets/{name}/turns", {"ttl": 60})
    await caller.ask("PUT /targets/{name}/turns/{id}", {"ttl": 60}, id=turn["id"])
    await caller.ask("DELETE /targets/{name}/turns/{id}", id=turn["id"])
    await caller.ask("POST /targets/{name}/replies", {"text": "Hello", "finish_reason": "stop"})
    await caller.ask("POST /targets/{name}/probe")
    await caller.ask("POST /targets/{name}/rebaseline")


async def _remote_commands(seen, config):
    await seen.run("an answer", "status", "--json", "-c", config)
    for command in ("pause", "resume", "rebaseline"):
        await seen.run("done", command, "chat", "-c", config)
    await seen.run("no such target", "pause", "absent", "-c", config)
    await seen.run("the job's own", "turn", "chat", "-c", config, "--", "sh", "-c", "exit 7")
    await seen.run("a second daemon", "run", "-c", config)


async def _commands(seen, config, server):
    (broken := config.with_name("broken.yaml")).write_text("targets: 3")
    await seen.run("valid", "validate", "-c", config)
    for command in ("validate", "run", "check"):
        await seen.run("a bad config", command, "-c", broken)
    await seen.run("an unknown flag", "check", "--no-such-flag")
    await seen.run("sound", "scan", "-", stdin="Hello there.")
    await seen.run("degenerate", "scan", "--json", "-", stdin=GARBAGE * 10)
    await seen.run("unreadable", "scan", config.with_name("absent.txt"))
    await seen.run("a server", "init", "--dry-run", "--port", server.url.rpartition(":")[2])
    await seen.run("ok", "check", "--json", "-c", config)
    server.text = GARBAGE
    await seen.run("failed", "check", "--json", server.url)
    server.model.state = "sleeping"
    await seen.run("skipped", "check", server.url)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        await seen.run("no answer", "status", "--url", f"http://127.0.0.1:{port}")
        await seen.run("no server", "init", "--dry-run", "--port", port)


@contextmanager
def _journal(folder, seen):
    def read():
        for field in re.findall(rb"(?m)^([A-Z][A-Z_]+)(?:=|$)", journal.recv(1 << 16)):
            seen[path("journal", field.decode())] = {}

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal:
        journal.bind(address := str(folder / "journal"))
        asyncio.get_running_loop().add_reader(journal, read)
        log, handler = logging.getLogger("probed"), JournalHandler(address)
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        try:
            # Only a systemd unit's lines have this field, and no unit is at hand.
            log.info("a line about a unit", extra={"unit": "llama.service"})
            yield
        finally:
            log.removeHandler(handler)
            asyncio.get_running_loop().remove_reader(journal)
