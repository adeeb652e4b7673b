"""Whatever the file holds, the loader gives settings or a ConfigError."""

import json
from contextlib import suppress

import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from probed.config import ConfigError, Fleet, Receiver, Settings, Target
from probed.config.loader import keys_of

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
words = st.sampled_from(["h:1", "auto", "~", "~x", "0", "1e400", "%", "[", "a'", "²", ":٣", "/"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=4,
)
GOOD = """\
defaults: &d {interval: 1m 30s, restart_on: [drift], thresholds: {char_run: 9}}
targets:
  chat: {<<: *d, url: "h:1/v1", unit: {"q*": "l@{model}"}, extra_body: {a: [1]}}
notify:
  - {type: gotify, url: "https://h", token_env: T}
"""


def sections(cls):
    return st.dictionaries(st.sampled_from(list(keys_of(cls))), values, max_size=4)


@seeded
@given(sections(Settings), sections(Target), sections(Target), sections(Receiver), sections(Fleet))
def test_any_values(read, top, defaults, target, receiver, fleet):
    config = {"defaults": defaults, "targets": {"a": {"url": "h"} | target}}
    for extra in ({}, top, {"notify": [receiver], "fleet": fleet}):
        try:
            loaded = read(yaml.safe_dump(config | extra)).targets["a"]
        except ConfigError as error:
            assert all(line.isprintable() for line in str(error).split("\n"))
        else:
            assert 0 < loaded.interval < float("inf")
            json.dumps(loaded.extra_body, allow_nan=False)


@seeded
@given(st.integers(0, len(GOOD)), st.integers(0, 9), st.binary(max_size=3) | words.map(str.encode))
def test_any_damage(read, at, cut, inserted):
    with suppress(ConfigError):
        assert read(GOOD[:at].encode() + inserted + GOOD[at + cut :].encode()).targets


json_text = st.text(st.characters(min_codepoint=32, max_codepoint=0x2000), max_size=8)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | json_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(json_text, inner, max_size=3),
    max_leaves=8,
)


@seeded
@given(st.dictionaries(json_text, json_values, max_size=3))
def test_pasted_json_is_sent_as_it_is(read, body):
    text = json.dumps({"targets": {"a": {"url": "h", "extra_body": body}}})
    assert json.dumps(read(text).targets["a"].extra_body) == json.dumps(body)
