"""A typo in the config, and then a start of both processes."""

import asyncio
import socket
import subprocess
import sys

import yaml

from tests.support.fake_servers import FakeLlama
from tests.support.ports import free_port
from tests.support.process import CHECKOUT, Process
from tests.support.proxy import User
from tests.support.waiting import until


async def test_both_start_from_the_last_good_config_and_say_so(tmp_path, hook):
    def launch(verb):
        argv = [sys.executable, "-m", "probed", verb, "-c", daemon.config]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(argv, cwd=CHECKOUT, env=daemon.environment, **output)

    async def command(verb):
        with launch(verb) as process:
            said, _ = await asyncio.to_thread(process.communicate)
        return process.returncode, said

    def alerts():
        return [each.json["kind"] for each in hook.requests if each.json["target"] == "probed"]

    user, top = User(free_port(), None), {"notify": [{"type": "webhook", "url": hook.url}]}
    async with (
        FakeLlama() as server,
        Process(
            tmp_path, top, chat={"url": server.url, "proxy": user.port, "interval": 30}
        ) as daemon,
    ):
        good = daemon.config.read_text()
        with launch("proxy") as proxy:
            try:
                await daemon.shows(lambda status: status["proxy"]["connected"])
                assert (await command("reload"))[0] == 0
            finally:
                proxy.kill()
        await daemon.stop()
        daemon.config.write_text("targets: [")
        with launch("proxy") as proxy:
            try:
                await daemon.start()
                await daemon.shows(lambda status: status["proxy"]["connected"])
                assert (await user.ask()).text == "Hello there!"
                await until(lambda: alerts() == ["config"])
                code, said = await command("status")
                assert code == 0 and "probed started from its last good config" in said
                assert "not valid YAML" in said and f"{user.port} is up" in said
                assert (await command("reload"))[0] == 3

                daemon.config.write_text(good)
                assert await command("reload") == (0, "Reloaded; probed watches 1 target.\n")
                await until(lambda: alerts() == ["config", "cleared"])
            finally:
                proxy.kill()
            assert "starts from the last good one" in proxy.stdout.read()
        assert "starts from the last good one" in daemon.log

        # Valid configs that cannot work: each falls back, and neither replaces the copy.
        with socket.create_server(("127.0.0.1", 0)) as taken:
            port, config = taken.getsockname()[1], yaml.safe_load(good)
            chat = config["targets"]["chat"] | {"proxy": port}
            for change in ({"targets": {"chat": chat}}, {"listen": f"127.0.0.1:{port}"}):
                await daemon.stop()
                daemon.config.write_text(yaml.safe_dump(config | change))
                with launch("proxy") as proxy:
                    try:
                        await daemon.start()
                        await daemon.shows(lambda status: status["proxy"]["connected"])
                        assert (await user.ask()).text == "Hello there!"
                        await until(lambda: alerts()[2:] == ["config"])
                    finally:
                        proxy.kill()

            await daemon.stop()
            elsewhere = change | {"state_dir": str(tmp_path / "other")}
            daemon.config.write_text(yaml.safe_dump(config | elsewhere))
            code, said = await command("run")
            assert code == 3 and "cannot listen" in said and "last good" not in said
