"""Configs as people write them, and the settings that they mean."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from probed.config import Address, Target, document
from probed.detect import Thresholds
from probed.model.probes import Warn

BASE = "targets:\n  chat:\n    url: http://h:1\n"


def test_a_url_is_enough(read, monkeypatch):
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/probed")
    settings = read(BASE + "defaults:\nnotify:\nfleet: {}\n")
    assert settings.targets == {"chat": Target(name="chat", url="http://h:1")}
    assert (settings.state_dir, settings.notify) == (Path("/var/lib/probed"), ())
    assert settings.fleet is None
    assert read("targets: {chat: 'h:1'}") == settings


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("model: 3.10", "3.10"),
        ("model: on", "on"),
        ("model: 1:30", "1:30"),
        ("model: 2024-01-01", "2024-01-01"),
        ("model: !!str null", "null"),
        ("server: Llama.cpp", "llamacpp"),
        ("strict: yes", True),
        ("max_tokens: 010", 10),
        ("max_tokens: '64'", 64),
        ("interval: 1m 30s", 90),
        ("interval: 250ms", 0.25),
        *((f"{key}: 0", 0) for key in ("grace", "cooldown", "turn_wait", "idle_unload")),
        ("spike_cooldown: 0s", 0),
        ("spike_share: 15%", 0.15),
        ("restart_on: drift", {Warn.DRIFT}),
        ("restart_on: drift, cpu-fallback", {Warn.DRIFT, Warn.CPU_FALLBACK}),
        ("restart_on: [exit, memory]", {Warn.MEMORY}),
        ("restart_on:", frozenset()),
        ("api_key_env: ${LLAMA_KEY}", "LLAMA_KEY"),
        ("unit: llama", "llama.service"),
        ("unit: qwen2.5", "qwen2.5.service"),
        ("unit: auto", "auto"),
        ("unit: llama@{model}", "llama@{model}.service"),
        (r"unit: llama@a\x2db.service", r"llama@a\x2db.service"),
        ("unit: {'q*': q, 3.10: 'l@{model}'}", {"q*": "q.service", "3.10": "l@{model}.service"}),
        ("restart_command: sh -c 'a; b'", ("sh", "-c", "a; b")),
        ("restart_command: [kill, -9, 010, no]", ("kill", "-9", "010", "no")),
        ("prompt: |\n      a\n      b", "a\nb\n"),
        (
            "extra_body: {a: [1, 1e3, '1', 007, no, False, null], 5: -.5}",
            {"a": [1, 1000.0, "1", "007", "no", False, None], "5": -0.5},
        ),
    ],
)
def test_values(read, line, value):
    assert getattr(read(f"{BASE}    {line}\n").targets["chat"], line.split(":")[0]) == value


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("9000", "127.0.0.1", 9000),
        (":0", "127.0.0.1", 0),
        ("[::1]:9000 # bare", "::1", 9000),
        ("'[::]:9000'", "::", 9000),
        ("0.0.0.0", "0.0.0.0", 9741),
        ("http://localhost:9000/", "localhost", 9000),
    ],
)
def test_listen(read, text, host, port):
    assert read(f"listen: {text}\n{BASE}").listen == Address(host, port)


def test_names_stay_as_typed(read):
    names = ["007", "8080", "1.10", "on", "null", "qwen2.5:7b", "модель"]
    text = "targets:\n" + "".join(f"  {name}: {{url: h}}\n" for name in names)
    assert list(read(text).targets) == names


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_encodings(read, encoding, ending):
    text = f"---\n{BASE}\t\n    prompt: Grüß\n---\n".replace("\n", ending)
    assert read(text.encode(encoding)).targets["chat"].prompt == "Grüß"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-be"])
@pytest.mark.parametrize("marks", [0, 1, 2])
def test_byte_order_marks_are_skipped(read, encoding, marks):
    assert read(("\ufeff" * marks + BASE).encode(encoding)) == read(BASE)


def test_a_comment_may_be_in_any_encoding(read):
    assert read(f"# Grüß\n{BASE}".encode("latin-1")) == read(BASE)


def test_a_paste_from_markdown(read):
    assert read(f"```yaml\n{BASE}```\n") == read(BASE)


def test_paths(read, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/op")
    settings = read(f"state_dir: state\n{BASE}    ca_file: ~/ca\n    restart_command: ./go a/b")
    chat = settings.targets["chat"]
    assert (settings.state_dir, chat.ca_file) == (tmp_path / "state", "/home/op/ca")
    assert chat.restart_command == (str(tmp_path / "go"), "a/b")


def test_merge_keys(read):
    text = """
x-a: &a {timeout: 1, grace: 1}
common: &b {timeout: 2, cooldown: 2, grace: 2}
targets: {chat: {grace: 3, <<: [*a, *b], url: h}}
"""
    chat = read(text).targets["chat"]
    assert (chat.timeout, chat.cooldown, chat.grace) == (1, 2, 3)


def test_defaults(read):
    text = """
defaults:
  url: h
  restart_command: [go]
  status_command: [up]
  api_key_env: KEY
  extra_body: {options: {a: 1, b: 1}}
  thresholds: {char_run: 20, line_run: 9}
targets:
  own: {unit: u, api_key_file: /k, extra_body: {options: {b: 2}}, thresholds: {line_run: 7}}
  plain:
  cleared: {restart_command: , api_key_env: }
"""
    own, plain, cleared = read(text).targets.values()
    assert (own.restart_command, own.status_command, own.api_key_env) == ((), (), None)
    assert own.extra_body == {"options": {"a": 1, "b": 2}}
    assert own.thresholds == Thresholds(char_run=20, line_run=7)
    assert (plain.restart_command, plain.extra_body) == (("go",), {"options": {"a": 1, "b": 1}})
    assert (cleared.restart_command, cleared.api_key_env) == ((), None)
    assert (
        read(f"defaults: {{unit: u}}\n{BASE}    restart_command: go").targets["chat"].unit is None
    )


def test_defaults_that_follow_other_keys(read):
    chat = read(f"{BASE}    failure_threshold: 50\n    spike_window: 10").targets["chat"]
    assert (chat.flaky_threshold, chat.spike_min_reports) == (52, 10)


def test_receivers_and_fleet(read):
    settings = read(
        BASE + "notify: {type: webhook, url: 'h:1/v1?token=a'}\n"
        "fleet: {endpoints: 'a:2379, https://b/', group: 7}"
    )
    assert [receiver.url for receiver in settings.notify] == ["http://h:1/v1?token=a"]
    assert (settings.fleet.endpoints, settings.fleet.group) == (("http://a:2379", "https://b"), "7")


def test_a_thousand_targets_that_share_an_anchor(read):
    text = "x-a: &a {interval: 10s, extra_body: {seed: 1}}\ntargets:\n"
    text += "".join(f"  t{n}: {{<<: *a, url: 'h:{n + 1}'}}\n" for n in range(1000))
    targets = read(text).targets
    assert (len(targets), targets["t999"].interval) == (1000, 10)


def test_without_libyaml(read, monkeypatch):
    text = f"{BASE}    model: 'null'\n    extra_body: {{a: 1, b: '1'}}"
    expected = read(text)
    monkeypatch.setattr(document, "_LOADER", yaml.SafeLoader)
    assert read(text) == expected


def test_the_light_part_is_light():
    code = "import sys, probed.config; assert 'yaml' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
