"""Clones have different names in the fleet, and a restarted probed has the same."""

import pytest

from probed.config import Address
from probed.fleet import member, member_name


def test_a_restart_keeps_the_name_and_another_listener_has_its_own():
    assert member_name(Address()) == member_name(Address())
    assert member_name(Address("127.0.0.2")) != member_name(Address())
    assert member_name(Address(port=0)) != member_name(Address(port=0))


@pytest.mark.parametrize("places", [["boot-a 1", "boot-b 1"], ["boot 1", "boot 2"], [None, None]])
def test_clones_differ(monkeypatch, places):
    monkeypatch.setattr(member, "_place", iter(places).__next__)
    assert member_name(Address()) != member_name(Address())
