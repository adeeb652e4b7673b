"""The tool probe, on real llama-server."""

from pathlib import Path

from probed.model.probes import Warn
from probed.model.units import Run
from probed.probe.learned import LearnedStore
from tests.support.live import watching
from tests.support.rig import LlamaServer

TEMPLATE = Path(__file__).with_name("tools.jinja")


async def test_a_server_that_is_started_without_its_tools_warns(tmp_path):
    with LlamaServer(tmp_path, "--chat-template-file", TEMPLATE) as server:
        async with watching(server.url, tool_probe=True) as watch:
            watch.idle = True  # a deep probe waits for that
            result = await watch.probe()
            assert (result.cause, result.warnings, result.advice) == (None, {}, "")
            assert LearnedStore(watch.target, watch.memory).load(watch.model.name).made_tool_call

            server.argv[-2:] = ["--no-jinja"]
            server.restart()
            watch.run = Run("second")
            result = await watch.probe()
            assert (result.cause, list(result.warnings)) == (None, [Warn.TOOLS])
            assert "requires --jinja" in result.warnings[Warn.TOOLS]
