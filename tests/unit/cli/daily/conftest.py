"""An operator's shell on a machine where only the test's daemon exists."""

import os

import pytest

from probed.cli.remote import Remote
from tests.unit.cli.daily.shell import state_folder
from tests.unit.web.fake_backend import FakeBackend, healthy, serving


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """Moves every usual place into tmp_path, and fails a test that would try the default port."""
    for name in list(os.environ):
        if name.startswith("PROBED_") or name in ("STATE_DIRECTORY", "NO_COLOR", "FORCE_COLOR"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr("probed.cli.locate.SYSTEM_STATE_DIR", tmp_path / "var-lib")
    for module in ("probed.cli.locate", "probed.config.paths"):
        monkeypatch.setattr(f"{module}.SYSTEM_CONFIG", tmp_path / "etc.yaml")
    monkeypatch.setattr("probed.config.paths.SYSTEM_UNIT_DIRS", (tmp_path / "units",))
    monkeypatch.setattr("probed.config.paths.SYSTEM_STATE_DIR", tmp_path / "var-lib")
    monkeypatch.setattr("probed.cli.locate.SYSTEM_RUNTIME_DIR", tmp_path / "run")
    monkeypatch.setattr("probed.setup.service.show", lambda *_: [])  # no systemd
    exchange = Remote._exchange

    def guarded(self, url, *rest):
        assert not url.endswith(":9741")
        return exchange(self, url, *rest)

    monkeypatch.setattr(Remote, "_exchange", guarded)


@pytest.fixture
def backend():
    return FakeBackend(healthy("chat"))


@pytest.fixture
def url(backend, tmp_path):
    """A daemon that the user started, so its state is in the XDG folder."""
    with serving(backend) as url:
        state_folder(tmp_path / "state/probed", url)
        yield url
