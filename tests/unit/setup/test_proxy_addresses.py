"""Whether the proxy can have its addresses, and what `doctor` and `init` make of their holders."""

import socket
import threading

import pytest

from probed.config import Address, Settings, Target
from probed.control.port_owner import Listener, PortProcess
from probed.host.programs import why_not_restartable
from probed.setup import SetupError, proxy
from probed.setup.discover.candidates import Port, choose
from probed.setup.doctor.checks import Grade, proxy_socket
from probed.setup.layout import with_sudo
from probed.setup.proxy import SocketUnit, obstacles

USUAL = Address("127.0.0.1", 11434)
CHAT = Target(name="chat", url="http://127.0.0.1:11435", proxy=USUAL)
UNIT = SocketUnit("system", frozenset({USUAL}), active=True, enabled=True)


def listener(unit, host=USUAL.host, cgroup=None, scope="system"):
    cgroup = f"/system.slice/{unit}" if cgroup is None else cgroup
    return Listener(host, USUAL.port, unit, scope, 0, cgroup)


SOCKET = listener("probed-proxy.service", cgroup="/system.slice/probed-proxy.socket")


def problems(by_target, others=(), lowest=0):
    settings = Settings(targets={"chat": CHAT}, state_dir=None)
    return list(obstacles(settings, by_target, others, lowest))


@pytest.mark.parametrize(
    ("wanted", "taken", "refused"),
    [
        ("127.0.0.1", "127.0.0.1", True),
        ("127.0.0.1", "0.0.0.0", True),
        ("0.0.0.0", "10.0.0.5", True),
        ("127.0.0.1", "::", True),
        ("10.0.0.5", "127.0.0.1", False),
        ("0.0.0.0", "::1", False),
    ],
)
def test_an_address_that_is_taken_is_refused_with_the_fix(wanted, taken, refused):
    found = problems({"chat": [Address(wanted, 11434)]}, [listener("ollama.service", taken)])
    assert ["OLLAMA_HOST=127.0.0.1:11435" in each for each in found] == [True] * refused


def test_other_addresses_that_cannot_be_bound():
    [low] = problems({"chat": [Address("127.0.0.1", 80)]}, lowest=1024)
    assert with_sudo("install") in low
    [twice] = problems({"a": [USUAL], "b": [Address("::1", 11434), USUAL]})
    assert "a and b" in twice


@pytest.mark.parametrize("wildcard", ["0.0.0.0", "::"])
@pytest.mark.parametrize(("ipv6", "bound"), [(True, "::"), (False, "0.0.0.0")])
def test_a_wildcard_takes_ipv6_if_the_kernel_has_it(monkeypatch, wildcard, ipv6, bound):
    monkeypatch.setattr(proxy, "_has_family", lambda _: ipv6)
    [address] = proxy.resolve(Target(name="chat", url=CHAT.url, proxy=Address(wildcard, 80)))
    assert address == Address(bound, 80) and proxy.url_of(address) == "http://127.0.0.1:80"


def test_a_name_becomes_addresses_or_an_error(monkeypatch):
    named = Target(name="chat", url=CHAT.url, proxy=Address("localhost", 11434))
    assert USUAL in proxy.resolve(named)

    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(SetupError, match="cannot resolve localhost, in the `proxy` of chat"):
        proxy.resolve(named)


@pytest.mark.parametrize(
    ("there", "grade", "says"),
    [
        ([SOCKET], Grade.OK, "holds 127.0.0.1:11434"),
        ([listener("init.scope", cgroup="/init.scope")], Grade.OK, "holds"),
        ([listener(None, cgroup="")], Grade.OK, "holds"),
        ([listener("probed-proxy.service")], Grade.WARN, "clients are refused whenever"),
        ([listener("probed-proxy.service", scope="user")], Grade.FAIL, "listens on"),
        ([listener("ollama.service")], Grade.FAIL, "ollama.service listens on"),
        ([], Grade.FAIL, "nothing listens"),
    ],
)
def test_doctor_tells_who_holds_the_address(there, grade, says):
    link = proxy_socket(CHAT, [USUAL], there, UNIT, "install")
    assert (link.grade, says in link.detail, "install" in link.fix) == (grade, True, bool(grade))


def test_a_socket_that_only_queues_does_not_count_as_a_proxy(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = Address(*server.getsockname())
        taker = threading.Thread(target=lambda: server.accept()[0].close())
        taker.start()
        assert proxy.accepts(address)
        taker.join()
        monkeypatch.setattr(proxy, "ACCEPT_WAIT_S", 0.05)
        assert not proxy.accepts(address)


@pytest.mark.parametrize("only", [(), (11434,)])
@pytest.mark.parametrize(
    "port",
    [
        Port(SOCKET),
        Port(listener("init.scope"), proxy_socket=True),
        Port(listener("session-1.scope"), (PortProcess("/v/bin/python /v/bin/probed proxy -c x"),)),
        Port(listener("mine.service"), (PortProcess("python3 -P -m probed proxy"),)),
    ],
)
def test_discovery_leaves_the_proxy_out(port, only):
    choice = choose([port], only)
    assert not choice.candidates and "probed's proxy" in choice.left_out[0].why


def test_unit_auto_never_takes_the_proxy_for_the_server():
    assert "reverse proxy" in why_not_restartable("probed-proxy.service", [])
