"""The engine against what Docker documents, and against replies that are no engine's."""

import asyncio
import errno

import pytest

from probed.control.container_state import Container, ContainerEvent, down_status
from probed.control.engine import BODY_MAX_BYTES, Engine
from probed.control.errors import RecoveryError
from probed.model.units import Outcome, Phase
from tests.support.fake_docker import ID, FakeDocker


@pytest.fixture
async def docker():
    async with FakeDocker() as docker:
        yield docker


@pytest.fixture
async def engine(docker):
    engine = Engine(docker.socket)
    yield engine
    await engine.close()


@pytest.mark.parametrize(
    ("code", "events", "state", "phase", "said"),
    [
        (137, ["kill:15", "kill:9", "die", "stop"], {}, Phase.STOPPED, "on purpose"),
        (137, ["kill:9", "die"], {}, Phase.STOPPED, "on purpose"),
        (137, ["die", "stop"], {"OOMKilled": True}, Phase.STOPPED, "on purpose"),
        (137, ["die"], {}, Phase.CRASHED, ""),
        (1, ["restart", "kill:1", "die"], {}, Phase.CRASHED, ""),
        (137, [], {"OOMKilled": True}, Phase.CRASHED, ""),
        (1, ["die"], {"Status": "restarting"}, Phase.CRASHED, ""),
        (137, [], {}, Phase.STOPPED, "cannot tell"),
        (0, ["die"], {}, Phase.STOPPED, "nobody stopped it"),
        (0, [], {}, Phase.STOPPED, "cannot tell"),
        (0, ["kill:15", "die", "stop"], {}, Phase.STOPPED, "on purpose"),
        (143, ["die"], {}, Phase.STOPPED, "nobody stopped it"),
        (143, ["kill:15", "die"], {}, Phase.STOPPED, "on purpose"),
        (137, ["die"], {"ago_s": 0}, Phase.STOPPING, ""),
        (0, ["kill:15"], {"Status": "running"}, Phase.STOPPING, ""),
        (0, ["kill:15"], {"Status": "running", "ago_s": 90}, Phase.RUNNING, ""),
        (0, [], {"Status": "paused"}, Phase.STOPPED, "paused"),
        (0, [], {"Status": "created", "StartedAt": ""}, Phase.STOPPED, "never been started"),
    ],
)
async def test_a_stop_is_told_from_a_crash(docker, engine, code, events, state, phase, said):
    docker.exited(code, *events, **state)
    status = await engine.status("llm")
    assert status.phase is phase
    assert said in status.explanation
    assert status.unasked is (said in {"cannot tell", "nobody stopped it"})
    assert status.exited is (said == "nobody stopped it")


@pytest.mark.parametrize("known", [True, False])
async def test_a_container_that_exited_unasked_can_be_started(docker, engine, known):
    docker.exited(0, "die")
    status = await engine.status("llm")
    docker.events.clear()
    assert await engine.status("llm") == status
    await engine.restart("llm", status.invocation if known else "")
    assert (await engine.status("llm")).phase is Phase.RUNNING


@pytest.mark.parametrize(("booted", "exited"), [(50, True), (150, False)])
def test_an_exit_in_a_shutdown_is_no_crash(booted, exited):
    container = Container(id="a", name="llm", state="exited", started=10, finished=100)
    status = down_status(container, [ContainerEvent("died", 100)], 200, booted, podman=True)
    assert (status.unasked, status.exited) == (True, exited)


@pytest.mark.parametrize(("drain_s", "exited"), [(300, False), (900, True)])
async def test_a_kill_explains_the_exit_after_a_long_drain(docker, engine, drain_s, exited):
    docker.exited(0, "die", StartedAt="2020-01-01T00:00:00Z")
    docker.happened("kill:15", ago_s=drain_s)
    assert (await engine.status("llm")).exited is exited


async def test_a_stop_after_an_exit_keeps_the_container_down(docker, engine):
    docker.exited(0, "die")
    status = await engine.status("llm")
    docker.happened("stop", ago_s=1)
    with pytest.raises(RecoveryError) as caught:
        await engine.restart("llm", status.invocation)
    assert caught.value.outcome is Outcome.STOPPED


async def test_a_crash_is_remembered_when_its_events_are_gone(docker, engine):
    docker.exited(1, "die")
    assert (await engine.status("llm")).phase is Phase.CRASHED
    docker.events.clear()
    assert (await engine.status("llm")).phase is Phase.CRASHED


async def test_a_short_name_is_not_taken_for_the_start_of_an_id(engine):
    assert (await engine.status(ID[:2])).phase is Phase.MISSING
    assert (await engine.status(ID[:12])).name == "llm"


@pytest.mark.parametrize(("status", "outcome"), [(403, Outcome.DENIED), (500, Outcome.FAILED)])
async def test_a_refused_restart_says_why(docker, engine, status, outcome):
    docker.answers["restart"] = status, b'{"message": "no GPU\\u001b"}'
    with pytest.raises(RecoveryError, match=r"no GPU\\x1b") as caught:
        await engine.restart("llm", (await engine.status("llm")).invocation)
    assert caught.value.outcome is outcome


async def test_a_restart_that_failed_half_way_is_not_a_stop_on_purpose(docker, engine):
    docker.answers["restart"] = 500, b'{"message": "no GPU"}'
    with pytest.raises(RecoveryError):
        await engine.restart("llm", (await engine.status("llm")).invocation)
    docker.exited(0, "kill:15", "die", "stop")
    assert (await engine.status("llm")).phase is Phase.CRASHED


@pytest.mark.parametrize(
    "answer",
    [
        *((200, body) for body in (b"<html>", b"[]", b"null", b'{"Id": 1, "State": []}')),
        (200, b" " * (BODY_MAX_BYTES + 1)),
        (404, b"page not found"),
        (500, b"\xff"),
    ],
    ids=range(7),
)
async def test_nonsense_is_unknown_and_raises_nothing(docker, engine, answer):
    docker.answers = dict.fromkeys(("json", "stats", "top"), answer)
    assert (await engine.status("llm")).phase is Phase.UNKNOWN
    assert await engine.cpu_s("llm") is None
    assert await engine.command_lines("llm") == []
    assert await engine.describe("llm") == {}
    assert await engine.wrapped_by("llm.service", []) is None


@pytest.mark.virtual_time
async def test_a_silent_engine_is_waited_for_once(tmp_path):
    callers = []
    async with await asyncio.start_unix_server(lambda _, w: callers.append(w), tmp_path / "s"):
        engine = Engine(str(tmp_path / "s"))
        for _ in range(2):
            assert "gave no answer in 5s" in (await engine.status("llm")).detail
        await engine.close()
        (caller,) = callers
        caller.close()


async def test_a_missing_socket_is_named_with_its_fix(tmp_path):
    engine = Engine(str(tmp_path / "none"))
    status = await engine.status("llm")
    await engine.close()
    assert status.phase is Phase.UNKNOWN
    assert status.detail == f"there is no socket at {tmp_path}/none"
    assert status.fix.startswith("start Docker")
    assert not status.no_access


async def test_the_key_is_the_same_however_the_path_is_spelled(docker, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(docker.socket)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{docker.socket}")
    spellings = (docker.socket, f"unix://{docker.socket}", str(tmp_path / "link"), None)
    (key,) = {Engine(each).key for each in spellings}
    assert key != Engine(str(tmp_path / "other")).key


async def test_a_terminals_log_has_no_frames(docker, engine):
    docker.answers["logs"] = 200, b"one\r\n\x1b[2Jpassword=hunter2\r\n" + b"x" * 5000
    assert await engine.logs("llm", 2) == ["\\x1b[2Jpassword=[redacted]", "x" * 999 + "…"]


async def test_a_socket_that_this_user_may_not_open(engine, monkeypatch):
    async def refuse(*_, **__):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(asyncio.get_running_loop(), "create_unix_connection", refuse)
    status = await engine.status("llm")
    assert (status.phase, status.no_access) == (Phase.UNKNOWN, True)
    assert "sudo probed install" in status.fix


def listed(name, id_=ID, **labels):
    return {"Id": id_, "Names": [f"/{name}"], "State": "running", "Labels": labels}


PROJECT = "com.docker.compose.project"
LISTED = [
    listed("llm"),
    listed("quad", "1" * 64, PODMAN_SYSTEMD_UNIT="quad.service"),
    listed("one-1", "2" * 64, **{PROJECT: "one", f"{PROJECT}.config_files": "/srv/c.yml"}),
    *(listed(f"two-{n}", str(n) * 64, **{PROJECT: "two"}) for n in (3, 4)),
]


@pytest.mark.parametrize(
    ("unit", "lines", "name"),
    [
        ("quad", [], "quad"),
        ("x", ["/usr/bin/docker run --rm --name llm image --name quad"], "llm"),
        ("x", ["podman run --name=llm image"], "llm"),
        ("x", ["docker start -a llm"], "llm"),
        ("x", [f"/usr/bin/conmon --api-version 1 -c {ID} -n llm"], "llm"),
        ("x", ["docker compose -p one up"], "one-1"),
        ("x", ["python3 /usr/bin/docker-compose -f /srv/c.yml up"], "one-1"),
        ("compose@one", [], "one-1"),
        ("two", ["docker compose up"], None),
        ("x", ["docker start -a llm", "docker start -a quad"], None),
        ("x", ["docker run llm"], None),
        ("llm", [], None),
    ],
)
async def test_the_container_that_a_unit_wraps(docker, engine, unit, lines, name):
    docker.listed = LISTED
    assert await engine.wrapped_by(f"{unit}.service", lines) == name


async def test_a_unit_without_a_container_tool_costs_no_request(docker, engine):
    assert await engine.wrapped_by("x.service", ["llama-server -m /srv/docker"]) is None
    assert docker.requests == []


@pytest.mark.parametrize("events", [("die",), ("kill:15", "die", "stop")])
async def test_docker_tells_how_a_removed_container_ended(docker, engine, events):
    await engine.status("llm")
    docker.happened(*events, ago_s=0)
    assert await engine.was_stopped("llm") is ("stop" in events)
