"""`proxy add` and `proxy remove` on a pretend systemd, failing at each of their commands."""

import os
import signal
from dataclasses import replace
from itertools import count

import pytest
from click.testing import CliRunner

from probed.cli import proxy_setup
from probed.control import port_owner
from probed.control.port_owner import Listener
from probed.setup import SetupError, move, proxy, service, steps
from probed.setup.install.facts import Restartable
from probed.setup.layout import PROXY_SERVICE, PROXY_SOCKET, SERVICE, Layout
from probed.setup.move import checks
from probed.setup.move.decide import Sighting
from probed.setup.move.ollama import OllamaService
from tests.unit.setup.test_plan import facts, install

OLLAMA = "ollama.service"
CONFIG = f"targets:\n  chat:  # mine\n    url: http://127.0.0.1:11434\n    unit: {OLLAMA}\n"


class PretendBox:
    """Ollama listens where its drop-ins said at its last start."""

    def __init__(self, layout):
        self.layout, self.port = layout, 11434
        self.active, self.enabled = {SERVICE, OLLAMA}, {SERVICE}
        self.left, self.mishap = -1, None  # the number of actions before the mishap
        self.watched_the_move, self.reloads = False, 0

    def state(self):
        paths = (path for path in self.layout.etc.rglob("*") if ".bak" not in path.name)
        files = {p: (p.is_file() and p.read_bytes(), p.stat().st_mode) for p in paths}
        return files, set(self.active), set(self.enabled), self.port

    def act(self, *_):
        self.left -= 1
        if self.left == -1:
            self.mishap()

    def capture(self, argv):
        verb, units = argv[1], {word for word in argv if word.endswith((".service", ".socket"))}
        if verb == "show":
            state = "active" if units <= self.active else "inactive"
            enabled = "enabled" if units <= self.enabled else "disabled"
            return 0, f"ActiveState={state}\nUnitFileState={enabled}"
        implied = verb in {"enable", "disable"} and "--no-reload" not in argv
        self.reloads += verb == "daemon-reload" or implied
        if OLLAMA in units and verb in {"stop", "restart"}:
            self.watched_the_move |= SERVICE in self.active
        if verb in {"stop", "restart"} or "--now" in argv:
            self.active -= units
        if verb in {"start", "restart"}:
            if OLLAMA in units - self.active:
                hosts = OllamaService.read(self.layout, OLLAMA).hosts
                self.port = hosts[-1].address.port if hosts else 11434
            self.active |= units
        if verb in {"enable", "disable"}:
            self.enabled = self.enabled | units if verb == "enable" else self.enabled - units
        assert not ({PROXY_SOCKET, OLLAMA} <= self.active and self.port == 11434), "a port clash"
        self.act()
        return 0, ""

    def sight(self, *_):
        listener = Listener("127.0.0.1", self.port, OLLAMA, "system", 0, "")
        return Sighting(listener, True, OllamaService.read(self.layout, OLLAMA))

    def run(self, command, *arguments):
        return CliRunner().invoke(command, arguments or ["chat"])


@pytest.fixture
def box(tmp_path, monkeypatch):
    layout = Layout("system", tmp_path / "etc", tmp_path / "state")
    install(layout)
    layout.config.write_text(CONFIG)
    layout.config.chmod(0o640)
    box = PretendBox(layout)

    def facts_for(layout, config, units, addresses):
        return replace(facts(layout), config=config, proxy=addresses)

    for module in (steps, service):
        monkeypatch.setattr(module, "capture", box.capture)
    monkeypatch.setattr("probed.cli.setup.chosen_layout", lambda *_: layout)
    monkeypatch.setattr("probed.cli.setup.journal_tail", lambda *_: [])
    monkeypatch.setattr("probed.setup.install.await_permission", lambda *_: "")
    monkeypatch.setattr("probed.setup.install.verify", box.act)
    monkeypatch.setattr("probed.setup.install.config.installed", tuple)
    monkeypatch.setattr(checks, "check_proxy", box.act)
    monkeypatch.setattr(checks.AwaitOllama, "apply", box.act)
    monkeypatch.setattr(move, "installed", lambda: [layout])
    monkeypatch.setattr(move, "_sight", box.sight)
    monkeypatch.setattr(move, "facts_for", facts_for)
    monkeypatch.setattr(move, "restartable", lambda *_: Restartable())
    monkeypatch.setattr(port_owner, "listeners", lambda: [box.sight().listener])
    monkeypatch.setattr(proxy, "is_up", lambda _: True)
    return box


def fail():
    raise SetupError("it broke")


@pytest.mark.parametrize("command", [proxy_setup.add, proxy_setup.remove])
@pytest.mark.parametrize(
    ("mishap", "code"),
    [
        (fail, 2),
        (lambda: os.kill(os.getpid(), signal.SIGINT), 130),
        (lambda: os.kill(os.getpid(), signal.SIGHUP), 130),
    ],
)
def test_a_failure_at_any_step_puts_everything_back(box, command, mishap, code):
    if command is proxy_setup.remove:
        assert box.run(proxy_setup.add).exit_code == 0
    before, box.mishap = box.state(), mishap
    for box.left in count():
        step, box.reloads = box.left, 0
        if (done := box.run(command)).exit_code == 0:
            break
        assert (done.exit_code, box.state()) == (code, before), done.output
        assert "Everything is as it was before" in done.output
        assert box.reloads <= (2 if step else 0)  # the plan's and the rollback's
    assert box.reloads == 1
    assert step > 6 and box.state() != before and not box.watched_the_move


def test_each_command_does_nothing_the_second_time_and_remove_undoes_add(box):
    before = box.state()
    assert "OLLAMA_HOST=127.0.0.1:11435" in box.run(proxy_setup.add, "chat", "-n").output
    assert box.state() == before
    for command, port in ((proxy_setup.add, 11435), (proxy_setup.remove, 11434)):
        assert "no longer answers" not in box.run(command).output
        after = box.state()
        assert box.port == port and (PROXY_SERVICE in box.active) == (port == 11435)
        assert "Nothing was changed" in box.run(command).output and box.state() == after
    assert box.state() == before


def test_the_config_is_copied_before_each_edit_but_no_text_twice(box):
    box.run(proxy_setup.add)
    proxied = box.layout.config.read_text()
    for command in (proxy_setup.remove, proxy_setup.add):
        box.run(command)
    copies = sorted(box.layout.config.parent.glob("*.bak*"))
    assert [each.read_text() for each in copies] == [CONFIG, proxied]
    assert {each.stat().st_mode & 0o777 for each in copies} == {0o600}


def test_remove_does_not_start_an_ollama_that_was_stopped(box):
    box.run(proxy_setup.add)
    box.active.remove(OLLAMA)
    assert box.run(proxy_setup.remove).exit_code == 0
    assert box.active == {SERVICE} and box.layout.config.read_text() == CONFIG


def test_a_rollback_goes_on_past_a_failure_and_a_second_interrupt(box):
    def again():
        os.kill(os.getpid(), signal.SIGINT)
        box.left = 0
        fail()

    def first():
        box.left, box.mishap = 0, again
        fail()

    before, box.left, box.mishap = box.state(), 5, first
    done = box.run(proxy_setup.add)
    assert done.exit_code == 2 and "Not everything could be put back" in done.output
    assert box.state() == before


def test_an_unknown_name_or_a_second_command_changes_nothing(box):
    before = box.state()
    assert "it has chat" in box.run(proxy_setup.add, "chta").output
    with move.only_move(box.layout):
        assert box.run(proxy_setup.add).exit_code == 3
    assert box.state() == before
