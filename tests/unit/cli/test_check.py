import asyncio
import json
import sys

import pytest

from tests.support.daemon import write_config
from tests.support.fake_servers import FakeLlama, FakeOllama
from tests.support.ports import free_port


async def probed(*args, flags=()):
    process = await asyncio.create_subprocess_exec(
        sys.executable, *flags, "-m", "probed", *map(str, args), stdout=-1, stderr=-1
    )
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


@pytest.mark.parametrize(
    ("behaviour", "code", "verdict", "cause"),
    [
        ({}, 0, "ok", None),
        ({"text": "GGGG"}, 2, "degenerate", "char_run"),
        ({"api_key": "another"}, 2, "httperror", "auth"),
        ({"hang": True}, 2, "unreachable", "timeout"),
        ({"busy": "moving"}, 1, "unreachable", "timeout"),
    ],
)
async def test_json_and_exit_code(behaviour, code, verdict, cause):
    async with FakeLlama(**behaviour) as server:
        got, out, _ = await probed("check", server.url, "--json", "--timeout", "2s")
    found = json.loads(out)
    assert (got, found["verdict"], found["cause"]) == (code, verdict, cause)
    assert found["text"] == behaviour.get("text", "" if cause else "Hello there!")


async def test_a_model_that_is_not_loaded_is_skipped():
    async with FakeOllama() as server:
        server.model.state = "unloaded"
        code, out, _ = await probed("check", server.url, "--json")
    assert (code, json.loads(out)["verdict"], server.effects) == (1, None, [])


async def test_every_target_of_a_config_gets_one_harmless_line(tmp_path):
    async with FakeLlama("\x1b[2Jm", text="Hi\x1b]0;x\x07") as server:
        targets = {"up": {"url": server.url}, "down": {"url": f"127.0.0.1:{free_port()}"}}
        code, out, _ = await probed("check", "-c", write_config(tmp_path, targets))
    up, down = out.splitlines()
    assert code == 2
    assert up.startswith("up ")
    assert up.isprintable()
    assert down.startswith("down: unreachable (refused)")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["ftp://x"], "http"),
        (["127.0.0.1:1", "--timeout", "soon"], "is not a duration"),
        (["-c", "/no/such.yaml"], "/no/such.yaml"),
        (["--nope"], "No such option"),
    ],
)
async def test_a_usage_error_exits_3(args, words):
    code, _, err = await probed("check", *args)
    assert code == 3
    assert words in err


async def test_checking_a_url_imports_nothing_heavy():
    async with FakeLlama() as server:
        code, _, err = await probed("check", server.url, flags=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    heavy = {"yaml", "rich", "apscheduler", "dbus_next", "sqlite3", "aiohttp.web"}
    assert (code, imported & heavy) == (0, set())
