"""Units that run a container's client, and instances of one template."""

from types import SimpleNamespace

import pytest

from probed.config import Settings, Target
from probed.control import siblings
from probed.control.engine import Engine
from probed.control.kinds import SystemdControl
from probed.model.units import Phase, PortFacts, UnitStatus
from probed.setup.install import facts
from tests.support.fake_docker import FakeDocker

PLAIN, WRAPS = "/usr/bin/vllm serve", "sh -c '/usr/bin/docker run --rm vllm'"


def gives(value):
    async def give(*_, **__):
        return value

    return give


@pytest.mark.parametrize("command", [PLAIN, WRAPS])
async def test_the_exit_of_an_unseen_containers_client_may_be_a_stop(command):
    exited = UnitStatus(phase=Phase.STOPPED, unasked=True, exited=True)
    manager = SimpleNamespace(status=gives(exited), describe=gives({"ExecStart": command}))
    status = await SystemdControl(None, manager, "llm.service").status((), fresh=True)
    assert (status.unasked, status.exited) == (True, command == PLAIN)


@pytest.mark.parametrize(
    ("events", "phase"),
    [
        (["kill:15", "kill:9", "die", "stop"], Phase.STOPPED),
        (["kill:9", "die"], Phase.STOPPED),
        (["die"], Phase.CRASHED),
        (["kill:1", "die"], Phase.CRASHED),
        ([], Phase.CRASHED),
    ],
)
async def test_a_unit_that_fails_with_a_removed_container_is_judged_by_its_events(events, phase):
    manager = SimpleNamespace(
        status=gives(UnitStatus(phase=Phase.RUNNING)), command_lines=gives([WRAPS])
    )
    targets = [Target(name="chat", url="", container="llm")]
    async with FakeDocker() as docker:
        engine = Engine(docker.socket)
        control = SystemdControl(SimpleNamespace(engine=lambda _: engine), manager, "llm.service")
        await control.status(targets, fresh=True)
        docker.happened(*events, ago_s=0)
        docker.answers["json"] = 404, b'{"message": "No such container: llm"}'
        manager.status = gives(UnitStatus(phase=Phase.CRASHED))
        status = await control.status(targets, fresh=True)
        await engine.close()
    assert (status.phase, status.unasked) == (phase, False)


@pytest.mark.parametrize("command", [PLAIN, WRAPS])
def test_a_template_that_runs_containers_is_not_granted_whole(monkeypatch, tmp_path, command):
    monkeypatch.setattr(facts.Manager, "describe", gives({"ExecStart": command}))
    monkeypatch.setattr(facts, "wrapper_notes", gives([]))
    target = Target(name="chat", url="http://127.0.0.1:1", unit="llm@a.service")
    granted = facts.restartable(Settings(targets={"chat": target}, state_dir=tmp_path), {}).system
    assert ("llm@{model}.service" in granted) is (command == PLAIN)


async def test_a_crash_loop_is_awaited_once_and_a_later_start_anew(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(siblings, "time", clock)
    starting = gives(UnitStatus(phase=Phase.CRASHED))
    manager = SimpleNamespace(scope="system", siblings=gives(["llm@b.service"]), status=starting)
    ports = SimpleNamespace(facts=gives(PortFacts()), ports_of=gives(()))
    watch, targets, held = siblings.SiblingWatch(), [Target(name="chat", url="")], []
    for now in (1000, 1300, 1600, 1900, 90_000):  # noqa: B007 - the clock reads it
        held.append(bool(await watch.obstacle(ports, manager, "llm@a.service", targets)))
    assert held == [True, True, False, False, True]
