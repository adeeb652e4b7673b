import pytest

from probed.config import Address, ConfigError


def config(proxy, url="http://127.0.0.1:8081"):
    return f"targets:\n  chat:\n    url: {url}\n    proxy: {proxy}\n"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("127.0.0.1:8080", Address("127.0.0.1", 8080)),
        ("8080", Address("127.0.0.1", 8080)),
        ("':8080'", Address("127.0.0.1", 8080)),
        ("0.0.0.0:8080", Address("0.0.0.0", 8080)),
        ("'[::1]:8080'", Address("::1", 8080)),
        ("http://localhost:8080/v1/", Address("localhost", 8080)),
        ("", None),
    ],
)
def test_the_address_as_people_type_it(read, typed, meant):
    assert read(config(typed)).targets["chat"].proxy == meant


@pytest.mark.parametrize(
    ("typed", "says"),
    [
        ("localhost", "has no port"),
        ("127.0.0.1", "has no port"),
        ("true", "has no port"),
        ("127.0.0.1:0", "has no port"),
        ("127.0.0.1:99999", "not an address"),
        ("https://127.0.0.1:8443", "not an address"),
        ("8081", "the server of chat"),
        ("localhost:8081", "the server of chat"),
        ("0.0.0.0:8081", "the server of chat"),
        ("9741", "`listen`"),
    ],
)
def test_an_address_that_cannot_work_is_refused_with_its_line(read, typed, says):
    with pytest.raises(ConfigError) as caught:
        read(config(typed))
    [mistake] = caught.value.problems
    assert (mistake.line, says in mistake.message) == (4, True), mistake


def test_a_remote_server_may_have_the_same_port(read):
    assert read(config("0.0.0.0:8080", "http://gpu1:8080")).targets["chat"].proxy.port == 8080
    with pytest.raises(ConfigError, match="the address in `url`"):
        read(config("10.0.0.5:8080", "http://10.0.0.5:8080"))


def test_two_targets_cannot_inherit_one_address(read):
    with pytest.raises(ConfigError, match="the proxy of a; give each target its own"):
        read("defaults: {proxy: 8080}\ntargets: {a: 'localhost:1', b: 'localhost:2'}")
