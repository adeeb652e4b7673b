"""`container` and `container_socket` beside the other ways to restart."""

import pytest

from probed.config import ConfigError


def target(read, own, defaults=""):
    return read(f"defaults: {{{defaults}}}\ntargets: {{a: {{url: h, {own}}}}}").targets["a"]


@pytest.mark.parametrize("socket", ["/run/a.sock", "unix:///run/a.sock"])
def test_a_container_can_stand_beside_a_unit(read, socket):
    a = target(read, f"unit: llm, container: /llm_1.a-b, container_socket: '{socket}'")
    assert (a.unit, a.container, a.container_socket) == ("llm.service", "llm_1.a-b", "/run/a.sock")


@pytest.mark.parametrize(
    ("command", "message"),
    [("restart_command", "together with container"), ("status_command", "the engine gives")],
)
def test_but_not_beside_a_command(read, command, message):
    with pytest.raises(ConfigError, match=message):
        target(read, f"container: llm, {command}: x")


def test_a_targets_own_choice_displaces_the_inherited_one(read):
    a = target(read, "container: llm", "restart_command: x, status_command: y")
    assert (a.container, a.restart_command, a.status_command) == ("llm", (), ())
    assert target(read, "restart_command: x", "container: llm").container is None
