"""Fixtures for tests on real systemd and real servers. Where one cannot be had, its tests skip,
or fail under CI. A failed test prints the journal or the server's log.
"""

import pytest

from tests.support.box import Box
from tests.support.rig import LlamaServer, Ollama

LOG_MAX_CHARS = 4000


@pytest.fixture
def box():
    """A fresh systemd of the test's own: see tests/support/box.py."""
    with Box() as box:
        yield box


@pytest.fixture(scope="module")
def shared_box():
    """One systemd for a whole module, whose tests must then keep to units of their own."""
    with Box() as box:
        yield box


@pytest.fixture
def llama_server(tmp_path):
    """A running llama-server, with no systemd: see tests/support/rig.py."""
    with LlamaServer(tmp_path) as server:
        yield server


@pytest.fixture
def ollama_server(tmp_path):
    """A running Ollama with rig.MODEL installed but not loaded, with no systemd."""
    with Ollama(tmp_path) as server:
        yield server


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and report.when != "teardown":
        for name, value in getattr(item, "funcargs", {}).items():
            if isinstance(value, Box):
                report.sections.append((f"journal of {name}", value.log()))
            elif isinstance(value, LlamaServer | Ollama):
                log = value.log.read_text(errors="replace")
                report.sections.append((f"log of {name}", log[-LOG_MAX_CHARS:]))
    return report
