"""Where `proxy add` and `proxy remove` put a server, and when they leave that to a person."""

from dataclasses import replace
from pathlib import Path

import pytest

from probed.config import Address, Settings, Target
from probed.control.port_owner import Listener
from probed.setup import SetupError
from probed.setup.doctor.checks import Grade, bypass
from probed.setup.layout import Layout
from probed.setup.move import advice, give_back, ollama
from probed.setup.move.decide import Move, Sighting, move_aside
from probed.setup.move.ollama import DROP_IN, OllamaService, drop_in_text, parse_host
from probed.setup.steps import Remove, RunCommand, Write, apply

OLD, NEW = "http://127.0.0.1:11434", "http://127.0.0.1:11435"
USUAL, ASIDE = Address("127.0.0.1", 11434), Address("127.0.0.1", 11435)
CHAT = Target(name="chat", url=OLD, unit="ollama.service")
SERVICE = OllamaService("ollama.service", Path("/etc/systemd/system/ollama.service.d", DROP_IN))
BY_HAND = "[Service]\nEnvironment=OLLAMA_HOST=0.0.0.0:11435\n"


def seen(host="127.0.0.1", port=11434, listener=(), **more):
    found = Listener(host, port, "ollama.service", "system", 0, "", **dict(listener))
    return Sighting(found, **{"is_ollama": True, "service": SERVICE, "started_with": "", **more})


def aside(sighting, target=CHAT, *others):
    settings = Settings(targets={each.name: each for each in (target, *others)}, state_dir=None)
    return move_aside(settings, target, sighting, "system")


@pytest.fixture
def layout(tmp_path):
    return Layout("system", tmp_path / "etc", tmp_path / "state")


@pytest.fixture
def unit(layout, monkeypatch):
    """Writes drop-ins of ollama.service, and reads the unit with these further properties."""

    def make(drop_ins, **properties):
        for name, text in drop_ins.items():
            apply(Write(layout.unit.parent / "ollama.service.d" / name, text.encode(), ""))
        monkeypatch.setattr(ollama, "show", lambda *_: list(properties.items()))
        return OllamaService.read(layout, "ollama.service")

    return make


@pytest.mark.parametrize("host", ["127.0.0.1", "::", "0.0.0.0", "192.0.2.7", "::1"])
def test_the_proxy_takes_ollamas_very_address_and_ollama_goes_to_loopback(host):
    move = aside(seen(host))
    assert move.changes == {"chat": (NEW, Address("0.0.0.0" if host == "::" else host, 11434))}
    assert not move.notes
    [write] = move.files
    assert write.content.endswith(b"[Service]\nEnvironment=OLLAMA_HOST=127.0.0.1:11435\n")


def test_the_new_port_is_neither_in_use_nor_in_the_config():
    down = Target(name="down", url="http://127.0.0.1:11436", proxy=Address("127.0.0.1", 11437))
    assert aside(seen(ports=frozenset({11435})), CHAT, down).server.port == 11438
    assert aside(seen(port=80), replace(CHAT, url="http://127.0.0.1")).server.port == 1024


def test_other_targets_of_the_server_follow_it_and_it_gets_one_proxy():
    code = replace(CHAT, name="code")
    assert aside(seen(sharers=("code",)), CHAT, code).changes["code"] == (NEW, None)
    with pytest.raises(SetupError, match="a proxy already: that of code"):
        aside(seen(sharers=("code",)), CHAT, replace(code, proxy=Address("127.0.0.1", 80)))


def test_a_server_that_has_made_room_stays_and_one_that_has_not_yet_is_moved():
    proxied = replace(CHAT, url=NEW, proxy=USUAL)
    assert aside(seen(port=11435), proxied) == Move()
    assert aside(seen(port=11434), proxied).server == ASIDE


def test_an_ollama_that_the_old_recipe_exposed_is_mended(unit, layout):
    service = unit({"port.conf": BY_HAND})
    proxied = replace(CHAT, url=NEW, proxy=Address("0.0.0.0", 11434))
    exposed = seen("::", 11435, service=service)
    [warning] = bypass(proxied, exposed.listener, layout)
    assert warning.grade is Grade.WARN and "proxy add chat" in warning.fix
    assert not list(bypass(proxied, seen(port=11435).listener, layout))

    move = aside(exposed, proxied)
    assert move.changes == {"chat": (NEW, proxied.proxy)} and move.server == ASIDE
    assert move.files[1:] == (Remove(service.drop_in.with_name("port.conf")),)
    assert "no longer answers at 0.0.0.0:11435" in move.notes[0]


@pytest.mark.parametrize(
    ("sighting", "says"),
    [
        (seen(is_ollama=False, service=None), "`--host 127.0.0.1 --port 11435` in the ExecStart="),
        (seen(listener={"forwards": True}), "-p 127.0.0.1:11435:"),
        (seen(listener={"socket_unit": "o.socket"}), "ListenStream=127.0.0.1:11435 in o.socket"),
        (seen(listener={"not_restartable": "a session"}, service=None), "no unit of its own"),
        (seen(service=replace(SERVICE, in_command=True)), "ExecStart= of ollama.service sets"),
        (seen(started_with="0.0.0.0"), "a script sets that"),
    ],
)
def test_what_a_drop_in_cannot_move_is_left_with_instructions(sighting, says, layout):
    move = aside(sighting)
    told = advice.to_add(layout, CHAT, sighting, move, move.obstacle)
    assert move.obstacle and not move.files and says in told
    assert f'give chat `url: {NEW}` and `proxy: "127.0.0.1:11434"`' in told


def test_the_proxy_is_not_put_where_it_would_let_in_whom_the_unit_keeps_out(unit):
    service = unit({}, IPAddressDeny="0.0.0.0/0 ::/0", RestrictNetworkInterfaces="~")
    assert "IPAddressDeny=" in aside(seen("::", service=service)).obstacle
    assert not aside(seen("127.0.0.1", service=service)).obstacle
    unfiltered = unit({}, IPAddressDeny="", RestrictNetworkInterfaces="~")
    assert not aside(seen("::", service=unfiltered)).obstacle


def test_a_server_that_is_down_or_elsewhere_is_not_moved():
    with pytest.raises(SetupError, match="start the server"):
        aside(Sighting())
    move = aside(Sighting(), replace(CHAT, url="http://192.0.2.7:11434"))
    assert move.obstacle and move.changes == {"chat": ("http://192.0.2.7:11434", ASIDE)}


def test_only_a_setting_that_would_override_the_drop_in_stands_in_its_way(unit, tmp_path):
    def obstacle(*args, **properties):
        return aside(seen(service=unit(*args, **properties))).obstacle

    env = tmp_path / "env"
    env.write_text("#OLLAMA_HOST=0.0.0.0\nOLLAMA_DEBUG=1\n")
    files = {"EnvironmentFiles": f"{env} (ignore_errors=no)"}
    assert not obstacle({"override.conf": BY_HAND, "zzz.conf": "Environment=A=1"}, **files)
    env.write_text("OLLAMA_HOST=0.0.0.0\n")
    assert f"{env} sets OLLAMA_HOST" in obstacle({}, **files)
    assert "zzz.conf sets" in obstacle({"zzz.conf": 'Environment=A=1 \\\n "OLLAMA_HOST=:1"'})


@pytest.mark.parametrize(
    ("value", "address"),
    [
        ("", USUAL),
        ("0.0.0.0", Address("0.0.0.0", 11434)),
        (":8000", Address("0.0.0.0", 8000)),
        ("::", Address("::", 11434)),
        ("'[::1]:1'", Address("::1", 1)),
        ("http://box", Address("box", 80)),
        ("127.0.0.1:%i", None),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(value, address):
    assert parse_host(value) == address


def uninstalled(layout, config):
    apply(Write(layout.config, config.encode(), ""))
    port_change = give_back(layout)
    steps = (*port_change.files, *port_change.after_proxy)
    for step in steps:
        if not isinstance(step, RunCommand):
            apply(step)
    left = sorted(path.name for path in layout.unit.parent.rglob("*.conf"))
    restart = RunCommand(("systemctl", "try-restart", "ollama.service"))
    return left, restart in steps, layout.config.read_text()


@pytest.mark.parametrize("drop_in", [{DROP_IN: drop_in_text(ASIDE)}, {"port.conf": BY_HAND}])
def test_uninstall_gives_ollama_its_own_address_and_the_config_follows(unit, layout, drop_in):
    unit({"override.conf": 'Environment="OLLAMA_HOST=0.0.0.0:8000"', **drop_in})
    config = "targets: {a: {url: %s}, far: {url: http://192.0.2.7:11435}}"
    left = uninstalled(layout, config % f"{NEW}, proxy: 8000")
    assert left == (["override.conf"], True, config % "http://127.0.0.1:8000")


@pytest.mark.parametrize(
    ("text", "proxy"), [(BY_HAND, "null"), (f"{BY_HAND}Environment=OLLAMA_DEBUG=1\n", "11434")]
)
def test_uninstall_leaves_a_drop_in_that_has_another_purpose(unit, layout, text, proxy):
    unit({"port.conf": text})
    config = f"targets: {{a: {{url: {NEW}, proxy: {proxy}}}}}"
    assert uninstalled(layout, config) == (["port.conf"], False, config)


def test_uninstall_gives_the_port_back_even_if_the_config_is_broken(unit, layout):
    unit({DROP_IN: drop_in_text(ASIDE)})
    assert uninstalled(layout, "targets: [") == ([], True, "targets: [")


@pytest.mark.parametrize("port", [11500, 11434])
def test_an_operator_s_own_port_conf_outlives_the_proxy(unit, layout, port):
    service = unit({"port.conf": BY_HAND.replace("11435", str(port))})
    own = replace(CHAT, url=f"http://127.0.0.1:{port}")
    move = aside(seen("0.0.0.0", port, service=service), own)
    [write] = move.files
    apply(write)
    config = "targets: {a: {url: %s}}"
    left = uninstalled(layout, config % f"{move.server.url}, proxy: {port}")
    assert left == (["port.conf"], True, config % own.url)
