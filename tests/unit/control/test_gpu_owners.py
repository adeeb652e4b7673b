"""Which processes on a GPU count as a unit's own. With no owners, nothing is concluded."""

import os
from unittest.mock import AsyncMock

import pytest

from probed.control.kinds import CommandControl, ContainerControl, NoUnit, SystemdControl
from probed.host import cgroups

ID = "ab" * 32


def container(running=True):
    engine = AsyncMock()
    engine.first_process.return_value = (ID, 7) if running else ("", 0)
    return ContainerControl(None, engine, "llm")


def unit(scope="system", program="llama-server", wrapped=None):
    manager = AsyncMock(scope=scope)
    manager.describe.return_value = {"ExecStart": f"/usr/bin/{program} run"}
    manager.cgroup.return_value = "/llm.service"
    return SystemdControl(None, manager, "llm.service", wrapped)


@pytest.mark.parametrize(
    ("control", "owners"),
    [
        (NoUnit(None, "chat", ""), set()),
        (CommandControl(None, ("true",)), set()),
        (container(), {ID}),
        (container(running=False), set()),
        (unit(), {"llm.service"}),
        (unit("user"), {f"llm.service of uid {os.getuid()}"}),
        (unit(program="docker", wrapped=container()), {"llm.service", ID}),
        (unit(program="docker", wrapped=container(running=False)), set()),
    ],
)
async def test_owners(control, owners):
    assert await control.gpu_owners() == owners


async def test_an_unknown_container_is_the_units_only_inside_its_cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_mount", lambda: str(tmp_path))
    (tmp_path / "llm.service").mkdir()
    assert not await unit(program="podman").gpu_owners()
    (tmp_path / f"llm.service/libpod-payload-{ID}").mkdir()
    assert await unit(program="podman").gpu_owners() == {"llm.service"}
