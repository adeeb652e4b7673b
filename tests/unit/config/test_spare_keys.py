"""`fallback`, `end_loops` and `tool_probe`."""

import pytest

from probed.config import ConfigError


def config(keys, url="127.0.0.1:8081", proxy="127.0.0.1:8080"):
    return f"targets:\n  chat:\n    url: {url}\n    proxy: {proxy}\n    {keys}\n"


def mistake(read, text):
    with pytest.raises(ConfigError) as caught:
        read(text)
    [only] = caught.value.problems
    return only


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("http://box2:8080", "http://box2:8080"),
        ("Box2:8080/", "http://box2:8080"),
        ("https://box2/v1/", "https://box2"),
        ("8082", "http://127.0.0.1:8082"),
        ("127.0.0.2:8081", "http://127.0.0.2:8081"),
        ("http://off", "http://off"),
        ("", None),
    ],
)
def test_the_spare_as_people_type_it(read, typed, meant):
    assert read(config(f"fallback: {typed}")).targets["chat"].fallback == meant


@pytest.mark.parametrize(
    ("typed", "says"),
    [
        ("http://box2:8080/secret/v1", "no path"),
        ("http://box2:8080?key=secret", "no path or ?query"),
        ("http://me:secret@box2:8080", "no user or password"),
        *((word, "not a URL") for word in ("false", "No", "off", "none", "true")),
        ("ftp://box2", "http:// or https://"),
        ("[box2, box3]", "one value"),
        ("8081", "the `url` of chat itself"),
        ("http://LOCALHOST.:8081/v1", "the `url` of chat itself"),
        ("http://[0:0:0:0:0:0:0:1]:8081", "the `url` of chat itself"),
        ("http://[::ffff:127.0.0.1]:8080", "the `proxy` of chat itself"),
        ("0.0.0.0:8080", "the `proxy` of chat itself"),
    ],
)
def test_a_spare_that_cannot_work_is_refused_with_its_line(read, typed, says):
    found = mistake(read, config(f"fallback: {typed}"))
    assert found.line == 5
    assert says in found.message
    assert "secret" not in found.message


def test_a_proxy_on_every_address_has_all_of_loopback_but_no_other_host(read):
    assert read(config("fallback: box2:8080", proxy="0.0.0.0:8080")).targets["chat"].fallback
    found = mistake(read, config("fallback: 127.0.1.1:8080", proxy="0.0.0.0:8080"))
    assert "`proxy` of chat itself" in found.message


def test_a_remote_server_is_not_its_own_spare_unless_a_path_tells_them_apart(read):
    assert "`url` of chat" in mistake(read, config("fallback: gpu1:80", url="http://gpu1")).message
    assert read(config("fallback: gpu1:80", url="http://gpu1/a")).targets["chat"].fallback


@pytest.mark.parametrize("key", ["fallback: box2:8080", "end_loops: true"])
def test_they_need_a_proxy(read, key):
    assert "set `proxy` too" in mistake(read, config(key, proxy="")).message
    other = "  other: {url: ':1', proxy: 2}\n"
    assert mistake(read, config(key, proxy="") + other).line == 5
    assert "has no port" in mistake(read, config(key, proxy="localhost")).message


@pytest.mark.parametrize("key", ["fallback: box2:8080", "end_loops: true"])
def test_in_defaults_one_target_with_a_proxy_is_enough(read, key):
    text = f"defaults:\n  {key}\ntargets:\n  a: ':1'\n  b: ':2'\n"
    assert mistake(read, text).line == 2
    chat = read(text + "  chat: {url: ':3', proxy: 4}").targets["chat"]
    assert chat.fallback or chat.end_loops


def test_switched_off_they_need_no_proxy(read):
    assert not read(config("end_loops: false\n    fallback:", proxy="")).targets["chat"].end_loops


def test_the_spare_itself_can_clear_an_inherited_fallback(read):
    text = "defaults: {fallback: ':1'}\ntargets:\n  spare:\n    url: ':1'\n    proxy: 2\n"
    assert "give spare an empty `fallback:`" in mistake(read, text).message
    assert read(text + "    fallback:\n").targets["spare"].fallback is None


@pytest.mark.parametrize(("typed", "meant"), [("true", True), ("off", False), ("", None)])
def test_tool_probe_has_three_values(read, typed, meant):
    assert read(config(f"tool_probe: {typed}", proxy="")).targets["chat"].tool_probe is meant


def test_tool_probe_has_no_fourth(read):
    assert "neither true nor false" in mistake(read, config("tool_probe: maybe")).message


@pytest.mark.parametrize("word", ["false", "no", "off", "none"])
def test_a_switch_is_no_url(read, word):
    assert "not a URL" in str(mistake(read, config("", url=word)))
