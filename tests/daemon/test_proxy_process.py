"""`probed proxy` as a process of its own, beside the daemon's."""

import asyncio
import encodings
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

from tests.support.daemon import write_config
from tests.support.fake_servers import FakeLlama
from tests.support.ports import free_port
from tests.support.process import CHECKOUT, Process
from tests.support.proxy import PROMPT, User, by_prompt
from tests.support.waiting import until

WORDS = [f" word{n * 7919 % 1000}" if n % 6 else "." for n in range(1, 60)]


@asynccontextmanager
async def proxy(config, passed=None):
    argv = [sys.executable, "-m", "probed", "proxy", "-c", str(config)]
    if passed:  # as systemd does it
        script = f'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&{passed.fileno()}'
        argv = ["bash", "-c", script, "-", *argv]
    log = config.with_name("proxy.log")
    with log.open("w") as file:
        fds = [passed.fileno()] if passed else []
        process = subprocess.Popen(argv, cwd=CHECKOUT, stderr=file, pass_fds=fds)
    process.log = log.read_text
    try:
        yield process
    finally:
        process.kill()
        process.wait()
    assert "Traceback" not in process.log() and "bug" not in process.log(), process.log()


async def streaming(user, server):
    before = sum(request.prompt == PROMPT for request in server.chats)
    task = asyncio.create_task(user.ask(stream=True))
    await until(lambda: sum(request.prompt == PROMPT for request in server.chats) > before)
    return task


async def test_a_killed_daemon_a_reload_and_a_stop_harm_no_reply(tmp_path):
    user = User(free_port(), None)
    async with FakeLlama(text=by_prompt(WORDS, "Hello!"), drip_s=0.02) as server:
        chat = {"url": server.url, "proxy": user.port, "interval": 30}
        async with Process(tmp_path, chat=chat) as daemon, proxy(daemon.config) as process:
            await daemon.shows(lambda status: status["proxy"]["connected"])
            stream = await streaming(user, server)
            await daemon.stop(signal.SIGKILL)
            assert (await stream).text == "".join(WORDS)

            await daemon.start()  # on another port, which the proxy has to find
            await daemon.shows(lambda status: status["traffic"]["ok"] == 1)

            stream, user = await streaming(user, server), User(free_port(), None)
            write_config(tmp_path, {"chat": chat | {"proxy": user.port}})
            process.send_signal(signal.SIGHUP)
            await until(lambda: f"{user.port} passes to" in process.log())
            user = User(free_port(), None)
            write_config(tmp_path, {"chat": chat | {"proxy": user.port}})
            reload = [sys.executable, "-m", "probed", "reload", "-c", daemon.config]
            await asyncio.to_thread(subprocess.run, reload, cwd=CHECKOUT, check=True)
            await until(lambda: f"{user.port} passes to" in process.log())
            streams = [stream, await streaming(user, server)]
            process.terminate()
            assert [(await each).text for each in streams] == ["".join(WORDS)] * 2
            await until(lambda: process.poll() is not None)
            assert process.returncode == 0


async def test_it_takes_a_passed_socket_and_a_crash_refuses_nobody(tmp_path):
    user = User(free_port(), None)
    with socket.create_server(("127.0.0.1", user.port)) as passed:
        async with FakeLlama() as server:
            chat = {"url": server.url, "proxy": f"localhost:{user.port}"}
            config = write_config(tmp_path, {"chat": chat})
            for _ in range(2):
                early = asyncio.create_task(user.ask())
                async with proxy(config, passed):
                    assert (await early).text == "Hello there!"

            async with proxy(config) as process:
                await until(lambda: process.poll() is not None)
                assert (process.returncode, "the port is in use" in process.log()) == (3, True)


async def test_at_a_restart_it_ends_at_once_and_its_stream_goes_on_as_a_known_turn(tmp_path):
    user, words = User(free_port(), None), [f" {n}" for n in range(3000)]
    async with FakeLlama(text=by_prompt(words, "Hello!"), drip_s=0.05) as server:
        # The server's name needs a thread to look it up, which the fork must still have.
        chat = {"url": server.url.replace("127.0.0.1", "localhost"), "proxy": user.port}
        with socket.create_server(("127.0.0.1", user.port)) as passed:
            async with Process(tmp_path, chat=chat) as daemon, proxy(daemon.config, passed) as old:
                reader, idle = await asyncio.open_connection("127.0.0.1", user.port)
                stream = await streaming(user, server)
                old.send_signal(signal.SIGINT)
                await until(lambda: old.poll() is not None)
                fork = int(re.search(r"process (\d+) finishes", old.log())[1])
                try:
                    async with proxy(daemon.config, passed):
                        assert (await user.ask("Hi")).text == "Hello!"
                        await daemon.shows(lambda status: status["traffic"]["ok"] == 1)
                        await daemon.shows(lambda status: status["turns"] == 1)
                        idle.write(b"GET /health HTTP/1.1\r\nHost: h\r\n\r\n")
                        assert re.match(
                            rb"(?s)HTTP/1.1 200.*Connection: close", await reader.read()
                        )
                        assert (old.returncode, stream.done()) == (0, False)
                finally:
                    idle.close()
                    stream.cancel()
                    with suppress(ProcessLookupError):
                        os.kill(fork, signal.SIGKILL)


async def test_once_it_serves_it_imports_nothing_that_an_upgrade_could_take_away(
    tmp_path, monkeypatch
):
    def imported(log):
        return set(re.findall(r"(?m)^import time:.*\| +(\S+)$", log))

    user = User(free_port(), None)
    async with FakeLlama(text=by_prompt(WORDS, "Hello!"), drip_s=0.02) as server:
        chat = {"url": server.url.replace("127.0.0.1", "localhost"), "proxy": user.port}
        with socket.create_server(("127.0.0.1", user.port)) as passed:
            async with Process(tmp_path, chat=chat | {"interval": 30}) as daemon:
                monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
                async with proxy(daemon.config, passed) as old:
                    await until(lambda: "passes to" in old.log())
                    await user.ask("Hi")
                    stream = await streaming(user, server)
                    old.send_signal(signal.SIGINT)
                    assert (await stream).text == "".join(WORDS)
                    await until(lambda: "stopped" in old.log())
    at_start, _, later = old.log().partition("passes to")
    assert imported(later) == set()
    # Rare replies need codecs that these did not.
    source = "".join(file.read_text() for file in (CHECKOUT / "probed").rglob("*.py"))
    named = set(re.findall(r'\.(?:en|de)code\("([\w-]+)"', source)) - {"ascii", "latin-1"}
    assert {f"encodings.{encodings.normalize_encoding(n)}" for n in named} <= imported(at_start)


async def test_a_config_without_the_key_is_a_usage_error(tmp_path):
    async with proxy(write_config(tmp_path, {"chat": {"url": "localhost:1"}})) as process:
        await until(lambda: process.poll() is not None)
        assert (process.returncode, "has `proxy`; add one" in process.log()) == (3, True)
