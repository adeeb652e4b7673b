import pytest

from tests.support.fake_systemd import FakeSystemd


@pytest.fixture
def systemd(monkeypatch):
    return FakeSystemd(monkeypatch)
