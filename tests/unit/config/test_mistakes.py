"""A bad config for every message. Each has one mistake, and must get one report."""

import pytest

from probed.config import ConfigError
from probed.config.loader import load

BASE = "targets:\n  chat:\n    url: http://h:1\n"
FLEET = "fleet: {endpoints: h, group: g, "
BOMB = "x-0: &a0 [x]\n" + "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))
TOWER = "x-0: &a0 [x]\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99))


def refusal(read, content):
    with pytest.raises(ConfigError) as caught:
        read(content)
    return caught.value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cooldwon: 1", 'unknown key; did you mean "cooldown"?'),
        ("zzz: 1", "unknown key; remove it"),
        ("dry_run: true", "belongs at the top level"),
        ("api_key: x", "use api_key_env or api_key_file"),
        ("api_key_env: a-b", "the name of an environment variable"),
        ("timeout: soon", '"soon" is not a duration; write 30s, 5m or 1h'),
        *((f"timeout: {bad}", "not a duration") for bad in (".nan", "inf", "1:30", "1M", "1m 3")),
        *((f"grace: {bad}", "out of range") for bad in ("-1", "1e999", "9999d")),
        ("interval: 0", "too small; write more than 0"),
        ("timeout:", "has no value"),
        ("prompt: ' '", "has no value"),
        ("model: [a]", "expected one value, not a list"),
        ('model: "a\\tb"', "invisible character"),
        ("model: “a”", "curly quotes"),
        ("max_restarts: 0", "write at least 1"),
        ("flaky_threshold: 21", "write at most 20"),
        *((f"max_tokens: {bad}", "not a whole number") for bad in ("1.5", "true")),
        *((f"slow_factor: {bad}", "not a finite number") for bad in ("inf", "x")),
        ("strict: maybe", "neither true nor false"),
        ("server: olama", 'did you mean "ollama"?'),
        ("scope: x", "write one of system, user"),
        ("spike_share: 15", "write 0.15 or 15%"),
        ("spike_min_reports: 201", "can never be reached"),
        ("restart_on: [spike]", "only probed's own probes"),
        ("restart_on: [drfit]", 'did you mean "drift"?'),
        ("ca_file: ~no-such-user/ca", "home folder"),
        ("unit: a b", "not a unit name"),
        ("unit: --now", "not a unit name"),
        ("unit: a@{modle}", "not a unit name"),
        ("unit: " + "a" * 250, "not a unit name"),
        ("unit: reboot.target", "not a service"),
        ("unit: a@.service", "has no instance"),
        ("unit: '{model}.service'", "could then pick any unit"),
        ("unit: {a: auto}", "auto cannot stand in a map"),
        *((f"container: {bad}", "not a container's name") for bad in ("a/b:1", "../x", "a?b")),
        ("keep_loaded: true", "set `model` too"),
        ("escalate_unit: auto", "is not one service"),
        ("escalate_unit: reboot.target", "is not one service"),
        ("min_tokens_per_s: -1", "is too small"),
        ("container_socket: tcp://h:2375", "must be a socket on this machine"),
        ("container_socket: unix://run/docker.sock", "must be a socket on this machine"),
        ("restart_command: a && b", "without a shell"),
        ("restart_command: a 'b", "unclosed quote"),
        ("restart_command: [a, {b: c}]", "must be text"),
        ("restart_command: [docker restart llm]", "has a space"),
        ("extra_body: [a]", "expected a section"),
        ("extra_body: {a: [.nan]}", "JSON has no NaN"),
        ("extra_body: {a: 1e999}", "JSON has no NaN"),
        ("thresholds: 3", "expected a section"),
        ("thresholds: {char_run: 0}", "more than 0"),
        ("thresholds: {repetition_ratio: inf}", "not a finite number"),
        ("thresholds: {char_rnu: 9}", 'did you mean "char_run"?'),
    ],
)
@pytest.mark.parametrize(
    ("around", "key"),
    [
        (BASE + "    LINE", "targets.chat."),
        ("\n\ndefaults:\n  LINE\ntargets: {a: 'h:1', b: 'h:2'}", "defaults."),
        ("\n\nx-a: &a\n  LINE\ntargets: {a: {<<: *a, url: h}, b: {<<: *a, url: h}}", "targets.a."),
    ],
    ids=["target", "defaults", "anchor"],
)
def test_a_wrong_target_key(read, line, message, around, key):
    (problem,) = refusal(read, around.replace("LINE", line)).problems
    assert problem.line == 4
    assert problem.key.startswith(key + line.split(":")[0])
    assert message in problem.message


@pytest.mark.parametrize(
    ("content", "line", "message"),
    [
        ("", 0, "nothing to watch"),
        ("- a", 0, "expected a section"),
        ("target: {a: {url: h}}", 1, 'did you mean "targets"?'),
        ("targets: [{url: h}]", 1, "each target under its name"),
        ("targets: {url: h}", 1, "has no name"),
        ("targets: {a/b: {url: h}}", 1, "a name stands in URLs"),
        ("targets: {a: {}}", 1, "url is missing"),
        ("targets: {a: {ur: h}}", 1, 'did you mean "url"?'),
        ("targets: {a: {url: 'h:99999'}}", 1, "not a valid URL"),
        ("targets: {a: {url: 'ftp://h'}}", 1, "http:// or https://"),
        ("targets: {a: {url: 'u:p@h'}}", 1, "no user, password or ?query"),
        (BASE + "  unit: llama", 4, "check the indentation"),
        (BASE + "interval: 5", 4, "belongs to a target"),
        (BASE + "dry_run:", 4, "has no value"),
        (BASE + "listen: a:b", 4, "not an address"),
        (BASE + "    url: h", 4, "already given on line 3"),
        (BASE + "    unit: a\n    restart_command: b", 5, "together with unit"),
        (BASE + "    api_key_env: A\n    api_key_file: b", 5, "together with api_key_env"),
        (BASE + "    unit: a\n    status_command: b", 5, "systemd gives a unit's status"),
        (BASE + "notify:\n- {url: 'http://h'}", 5, "type is missing"),
        (BASE + "notify:\n- {type: webhook}", 5, "has no URL"),
        (BASE + "notify: {type: webhook, url: h/a}", 4, "has no scheme"),
        (BASE + "notify: {type: webhook, url: 'h:1', url_env: A}", 4, "together with url"),
        (BASE + "notify: {type: gotify, url: 'h:1', token: a}", 4, "use token_env"),
        (BASE + "fleet: {endpoints: h}", 4, "group is missing"),
        (BASE + "fleet: {endpoints: [], group: g}", 4, "at least one etcd URL"),
        (BASE + FLEET + "username: u}", 4, "a login needs both"),
        (BASE + FLEET + "key_file: k}", 4, "cert_file is missing"),
        (BASE + "\tunit: a", 4, "a tab in the indentation"),
        (BASE + "\xa0\xa0unit: a", 4, "no-break space"),
        (BASE + "    prompt: 'open\n\n\n", 4, "not valid YAML"),
        (BASE + "    prompt: a: b", 4, "not valid YAML"),
        (BASE + "    prompt: \x1b", 4, "U+001B"),
        (BASE + '    prompt: "\\0"', 4, "U+0000"),
        (BASE.encode() + b"    prompt: \xe9", 4, "save the file as UTF-8"),
        (BASE + "    prompt: !!python/name:os.getcwd", 4, "tags are not read"),
        (BASE + "    extra_body: &a {b: *a}", 4, "unknown alias"),
        (BASE + "    <<: a", 4, "only sections can be merged"),
        (BASE + "    [a]: b", 4, "a key must be a word"),
        (BASE + "---\n" + BASE, 4, "a second document"),
        (BOMB, 7, "once aliases are expanded"),
        (TOWER, 64, "nested more than 64"),
        ("[" * 200 + "]" * 200, 1, "nested more than 64"),
        ("[" * 100_000, 1, "nest"),  # some builds of libyaml stop first, in their own words
        ("#" * 5_000_000, 0, "larger than 4 MiB"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_a_wrong_file(read, content, line, message):
    (problem,) = refusal(read, content).problems
    assert message in problem.message
    assert problem.line == line


def test_a_file_that_cannot_be_read(tmp_path):
    assert "no such file" in str(refusal(load, tmp_path / "none"))
    assert "cannot read it: Is a directory" in str(refusal(load, tmp_path))


def test_all_mistakes_come_at_once(read, tmp_path):
    assert str(refusal(read, BASE + "    cooldwon: 1\n    timeout: soon")).splitlines() == [
        f"{tmp_path}/config.yaml has 2 problems:",
        '  line 4: targets.chat.cooldwon: unknown key; did you mean "cooldown"?',
        '  line 5: targets.chat.timeout: "soon" is not a duration; write 30s, 5m or 1h',
    ]


def test_the_report_is_bounded(read):
    text = BASE + "".join(f"    z{n}: 1\n" for n in range(150))
    assert str(refusal(read, text)).endswith("\n  and 50 more")


@pytest.mark.parametrize("secret", ["sk-hunter2", "hf_hunterHunter", "a1B2c3D4e5F6g7hunter"])
@pytest.mark.parametrize(
    "content",
    [
        BASE + "    api_key: SECRET",
        BASE + "    api_key_env: SECRET",
        BASE + "    api_key=SECRET: 1",
        BASE + "    api_key: 'SECRET",
        BASE + "    api_key: *SECRET",
        BASE + "    api_key: !SECRET",
        BASE + "    timeout: SECRET",
        BASE + "    SECRET: 1",
        BASE + "notify: [https://h/SECRET]",
        BASE + "notify: {type: webhook, url: 'ftp://h/SECRET'}",
        "targets: {a: {url: 'http://u:SECRET@h'}}",
        "targets: {a: {url: 'http://h:SECRET'}}",
        "targets: {a: {url: 'http://h?key=SECRET'}}",
    ],
)
def test_no_message_repeats_a_secret(read, content, secret):
    assert "hunter" not in str(refusal(read, content.replace("SECRET", secret)))


@pytest.mark.parametrize(
    ("key", "meant", "spellings"),
    [
        ("max_tokens", 1000, ["1000", "+1000", "01000", "1_000", "1000.00", "' 1000 '"]),
        ("slow_factor", 1000.5, ["1000.5", "1_000.5", "1.0005e3"]),
        ("strict", True, ["true", "True", "YES", "y", "on", "t", "1"]),
        ("strict", False, ["false", "No", "n", "OFF", "f", "0"]),
    ],
)
def test_spellings_of_a_number_or_a_boolean(read, key, meant, spellings):
    for spelling in spellings:
        target = read(f"targets: {{a: {{url: h, {key}: {spelling}}}}}").targets["a"]
        assert repr(getattr(target, key)) == repr(meant)


@pytest.mark.parametrize(
    ("key", "message", "values"),
    [
        ("max_tokens", "is not a whole number", ["3.5", "3.", "1e3", "0x10", "٣", "9" * 5000]),
        ("max_tokens", "is too small; write at least 1", ["0", "-1"]),
        ("max_tokens", "is too large; write at most 1,000,000", ["1000001", "9" * 30]),
        ("slow_factor", "is not a finite number", ["nan", "inf", "1e400", "1__0", "٣", "fast"]),
        ("slow_factor", "is too small; write more than 1", ["1", "0.5"]),
        ("strict", "is neither true nor false", ["2", "1.0", "maybe"]),
    ],
)
def test_what_is_no_number_or_boolean_or_is_out_of_bounds(read, key, message, values):
    for value in values:
        with pytest.raises(ConfigError, match=message):
            read(f"targets: {{a: {{url: h, {key}: {value}}}}}")
