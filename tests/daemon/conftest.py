import pytest

from tests.support.daemon import probed
from tests.support.fake_systemd import FakeSystemd


@pytest.fixture
def systemd(monkeypatch):
    return FakeSystemd(monkeypatch)


@pytest.fixture
def unit(systemd):
    return systemd.add("llm.service")


@pytest.fixture
def watch(tmp_path, unit):
    """The daemon at its default timings, on one server under `unit`."""
    return lambda server, **settings: probed(
        tmp_path, {"defaults": {}}, chat={"url": server.url, "unit": unit.name, **settings}
    )
