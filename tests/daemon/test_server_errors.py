"""Who is told a failing server's own error line, and when its log is read. At default timings."""

import asyncio
import json
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

import aiohttp
import pytest

from probed.cli.incidents import _as_markdown, _for_terminal
from probed.cli.status import _table
from probed.control.errors import RecoveryError
from probed.control.kinds import CommandControl, SystemdControl
from probed.control.system import LocalSystem
from probed.control.systemd.manager import Manager
from probed.daemon.report.server_errors import READ_GAP_S
from probed.host.command import Completed
from probed.model.server_errors import ErrorKind, ServerError
from probed.model.units import Phase, PortFacts
from probed.web import views
from probed.web.access import Caller
from tests.support.daemon import probed
from tests.support.fake_servers import FakeOllama, Response

pytestmark = pytest.mark.virtual_time

FLAG = "error: invalid argument: --no-such-flag"
OPERATOR, LOCAL = Caller(True, True), Caller(True, False)


@dataclass
class Journal:
    lines: list = field(default_factory=list)
    searches: list = field(default_factory=list)  # their times
    takes_s: float = 0.05

    def add(self, *messages, by="llm[9]"):
        stamp = datetime.fromtimestamp(time.time(), UTC).strftime("%Y-%m-%dT%H:%M:%S%z")
        self.lines += [f"{stamp} box {by}: {message}" for message in messages]

    def dies(self, *last_words):
        self.add(*last_words)
        self.add("llm.service: Main process exited, code=exited, status=1/FAILURE", by="systemd[1]")

    def starts(self):
        self.add("Started llm.service.", by="systemd[1]")

    async def read(self, _unit, count):
        return self.lines[-count:]


@pytest.fixture
def journal(systemd, monkeypatch):
    journal, long_logs = Journal(), SystemdControl.long_logs

    async def search(control):
        journal.searches.append(time.monotonic())
        await asyncio.sleep(journal.takes_s)
        return await long_logs(control)

    monkeypatch.setattr(Manager, "logs", journal.read)
    monkeypatch.setattr(SystemdControl, "long_logs", search)
    return journal


@pytest.fixture
def alerting(tmp_path, unit, hook):
    top = {"defaults": {}, "notify": [{"type": "webhook", "url": hook.url}]}
    return lambda server: probed(tmp_path, top, chat={"url": server.url, "unit": unit.name})


@pytest.fixture
def crash(server, unit, journal):
    """The server dies, and every start of it dies in the same way."""

    async def crash(*last_words):
        def again():
            journal.starts()
            journal.dies(*last_words)
            unit.phase = Phase.CRASHED

        await server.stop()
        unit.on_restart = again
        again()

    return crash


def alerts(hook):
    return {each.json["kind"]: each.json["details"] for each in reversed(hook.requests)}


async def get(daemon, path, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with aiohttp.request("GET", daemon.url + path, headers=headers) as response:
        return await response.text()


async def test_the_line_needs_the_token_and_the_kind_does_not(
    alerting, server, crash, hook, tmp_path, caplog
):
    async with alerting(server) as daemon:
        await daemon.probes(1)
        await crash(f"{FLAG} --api-key hunter2hunter2")
        await asyncio.sleep(120)
        token = (tmp_path / "state/token").read_text().strip()
        incident = (await daemon.incidents())[-1]
        paths = ["/status", "/status/chat", f"/incidents/{incident.id}", "/incidents?evidence=1"]
        for path in paths:
            text = await get(daemon, path, token)
            assert f'"line":"{FLAG} --api-key [redacted]"' in text
            assert "hunter2" not in text
            assert '"kind":"bad_flag"' in await get(daemon, path)
        for path in [*paths, "/metrics", "/report", "/health"]:
            assert "no-such-flag" not in await get(daemon, path)
        shown = json.loads(await get(daemon, "/status"))

    assert "`sudo probed status` shows the line" in list(_table(shown, ""))[2]
    assert shown["targets"]["chat"]["advice"].startswith("Correct the flag")
    assert alerts(hook)["unhealthy"]["error"].startswith("the server rejects a flag")
    assert "chat: the server rejects a flag" in caplog.text
    assert "no-such-flag" not in json.dumps([each.json for each in hook.requests]) + caplog.text
    assert "no-such-flag" not in _as_markdown(views.incident(incident, OPERATOR))


@pytest.mark.parametrize("usage_lines", [0, 500])
async def test_an_incident_keeps_the_line_once(alerting, server, crash, usage_lines):
    async with alerting(server) as daemon:
        await daemon.probes(1)
        await crash(FLAG, *["usage"] * usage_lines)
        await asyncio.sleep(120)
        incident = (await daemon.incidents())[-1]
    assert json.dumps(incident.evidence).count(FLAG) == 1
    _, error, advice, *_ = map(str, _for_terminal(views.incident(incident, OPERATOR)))
    assert error.endswith(f"the server rejects a flag: {FLAG}")
    assert "Correct the flag" in advice
    assert FLAG not in json.dumps(views.incident(incident, LOCAL))


async def test_no_prompt_reaches_the_store_or_the_status(alerting, server, crash, tmp_path):
    async with alerting(server) as daemon:
        await daemon.probes(1)
        await crash("prompt: my diagnosis", "  what():  Failed to parse input at pos 0: diagnosis")
        await asyncio.sleep(120)
        incident = (await daemon.incidents())[-1]
        assert daemon.status().server_error.logged.endswith("what():  Failed to parse …")
    *kept, rest = incident.evidence["journal"]
    assert kept[incident.evidence["server_error"]["journal_index"]].endswith("Failed to parse …")
    assert "1 of the last 4 lines" in rest and "`sudo journalctl -u " in rest
    assert b"diagnosis" not in (tmp_path / "state/probed.db").read_bytes()


@pytest.mark.parametrize(
    ("output", "told"),
    [
        ("sh: 1: serve: not found", ': "sh: 1: serve: not found"'),
        ("", ""),
        ("my diagnosis", " (0 of 1 lines kept; run it yourself to see all)"),
        (
            "my diagnosis\nError: cannot parse my diagnosis",
            ': "Error: cannot parse …" (1 of 2 lines kept; run it yourself to see all)',
        ),
    ],
)
async def test_a_restart_commands_output_is_kept_like_a_log(monkeypatch, output, told):
    async def run(*_, **__):
        return Completed(1, output)

    monkeypatch.setattr(LocalSystem, "run", run)
    with pytest.raises(RecoveryError) as raised:
        await CommandControl(LocalSystem(), ("serve",)).restart("")
    assert str(raised.value) == f"restart_command exited with 1{told}"


async def test_a_sound_server_has_its_log_left_alone(alerting, server, journal):
    journal.add("CUDA error: long ago")
    async with alerting(server) as daemon:
        await asyncio.sleep(300)
        assert daemon.status().server_error is None
    assert journal.searches == []


async def test_a_healed_crash_is_told_by_its_kind_and_then_over(
    alerting, server, unit, journal, hook
):
    async with alerting(server) as daemon:
        await daemon.probes(1)
        await asyncio.sleep(5)
        journal.dies("CUDA error: out of memory")
        journal.starts()
        unit.started, unit.status = time.monotonic(), {"auto_restarts": 1}
        await asyncio.sleep(60)
        status = daemon.status()
    assert alerts(hook)["crashed"]["error"] == "the server ran out of GPU memory"
    assert (status.state, status.server_error) == ("healthy", None)


async def test_an_error_from_before_the_last_good_reply_explains_nothing(
    alerting, server, unit, journal
):
    async with alerting(server) as daemon:
        journal.add("Error: about one request")
        await asyncio.sleep(70)
        await server.stop()
        journal.dies()
        unit.phase = Phase.CRASHED
        await asyncio.sleep(35)
        assert daemon.status().server_error is None
    assert journal.searches


async def test_a_stop_ends_it(alerting, server, unit, crash):
    async with alerting(server) as daemon:
        await crash(FLAG)
        await daemon.shows(lambda status: status.server_error)
        unit.phase = Phase.STOPPED
        assert (await daemon.reaches("stopped")).server_error is None


async def test_a_stalled_journal_holds_up_nothing(alerting, server, unit, journal, crash, hook):
    journal.takes_s = 3600
    async with alerting(server) as daemon:
        await daemon.probes(1)
        await crash(FLAG)
        await asyncio.sleep(120)
    assert unit.restarts
    assert {"unhealthy", "restarted"} <= alerts(hook).keys()
    assert len(journal.searches) == 1


async def test_a_crash_loop_is_read_at_a_bounded_rate(alerting, server, unit, journal):
    async with alerting(server) as daemon:
        await daemon.probes(1)
        await server.stop()
        for crashes in range(1, 61):
            journal.dies(FLAG)
            journal.starts()
            unit.started, unit.status = time.monotonic(), {"auto_restarts": crashes}
            daemon.core.probe("chat")
            await asyncio.sleep(0.5)
        assert daemon.status().server_error.kind is ErrorKind.BAD_FLAG
    assert 1 < len(journal.searches) <= 30 / READ_GAP_S + 1


@pytest.mark.parametrize("in_log", [True, False])
async def test_a_runner_that_fails_under_a_living_ollama(alerting, journal, in_log):
    cause = "cudaMalloc failed: out of memory"
    async with FakeOllama() as server, alerting(server) as daemon:
        await daemon.probes(1)
        await asyncio.sleep(5)
        journal.add(*[f"ggml_backend_cuda_buffer_type_alloc_buffer: {cause}"] * in_log)
        reply = f"llama runner process has terminated: {'exit status 2' if in_log else cause}"
        server.routes[server.chat_path] = Response({"error": reply}, 500)
        error = (await daemon.shows(lambda status: status.server_error)).server_error
        assert (error.kind, cause in error.logged) == (ErrorKind.GPU_MEMORY, in_log)
        server.routes.clear()
        assert (await daemon.reaches("healthy")).server_error is None


@pytest.mark.parametrize("foreign", [True, False])
async def test_a_silent_death_is_put_down_to_the_port_if_another_unit_has_it(
    alerting, server, systemd, crash, foreign
):
    systemd.port = PortFacts(holder="old.service", foreign=True) if foreign else PortFacts()
    await crash()
    async with alerting(server) as daemon:
        await asyncio.sleep(8)
        error = daemon.status().server_error
    assert error == (ServerError(ErrorKind.PORT_IN_USE, "", "old.service") if foreign else None)
