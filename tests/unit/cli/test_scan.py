import gzip
import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from probed.cli.saved_records import REPLY_MAX_CHARS
from probed.cli.scan import scan

LINES = '{"id": "a", "text": "Grüße"}\n\n{"id": 7, "text": "GGGG"}\n'


def run(data, *options):
    return CliRunner().invoke(scan, ["-", *options], input=data, catch_exceptions=False)


def causes(result):
    return [json.loads(line)["cause"] for line in result.stdout.splitlines()]


def test_a_text_is_one_reply():
    result = run("Hello.\nHow are you?\n")
    assert (result.exit_code, result.stdout) == (0, "1 ok, 0 degenerate\n")


def test_degenerate_replies_are_listed_with_line_and_evidence():
    result = run(LINES)
    assert result.exit_code == 2
    assert result.stdout.splitlines() == [
        "line 3 (7): char_run: 'G' repeated 4 times (char_run: 4, threshold 4): \"GGGG\"",
        "1 ok, 1 degenerate",
    ]


def test_json_has_one_object_for_each_reply():
    first, second = map(json.loads, run(LINES, "--json").stdout.splitlines())
    assert first == {"place": "line 1", "id": "a", "verdict": "ok", "cause": None, "findings": []}
    assert (second["verdict"], second["findings"][0]["measured"]) == ("degenerate", 4)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_as_people_save_them(encoding, newline, tmp_path):
    path = tmp_path / "replies.txt"
    path.write_bytes(LINES.replace("\n", newline).encode(encoding))
    result = CliRunner().invoke(scan, [str(path)])
    assert (result.stdout, result.stderr) == (run(LINES).stdout, "")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_of_replies(indent):
    document = json.dumps([{"text": "Hi"}, {"text": None}], indent=indent)
    assert causes(run(document, "--json")) == [None, "empty"]


@pytest.mark.parametrize(
    "text",
    [
        'Send this:\n{"text": ""}\n',
        "Hello, world\nGoodbye, world\n",
        "Input, output, and more.\nThat is all there is to it.\n",
        "[Verse 1]\nThe river runs.",
        "int a = 1;\nint b = 2;\n\treturn a;\n",
        "Response\nAll is well.\n",
    ],
)
def test_a_reply_that_holds_json_or_commas_is_still_one_reply(text):
    assert causes(run(text, "--json")) == [None]


def test_the_format_can_be_forced():
    assert causes(run('{"text": ""}', "--json", "--format", "text")) == [None]
    assert "line 1: not JSON" in run("Hello", "--format", "jsonl").stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "not JSON"),
        ('{"reply": "Hi"}', 'no reply found; the keys: "reply"'),
        ('{"text": 3}', '"text" must be a string'),
        ('{"text": ' + "[" * 200_000, "the JSON is nested too deeply"),
        ('{"text": "' + "x" * REPLY_MAX_CHARS * 2, "longer than 4,194,304 characters"),
    ],
    ids=lambda value: value[:16],
)
def test_a_bad_line_is_named_and_the_rest_is_judged(line, message):
    result = run(f'{{"text": "Hi"}}\n{line}\n{{"text": ""}}\n')
    assert result.exit_code == 3
    assert f"line 2: {message}" in result.stderr
    assert result.stdout.startswith("line 3: empty")
    assert result.stdout.endswith("1 ok, 1 degenerate, 1 unreadable\n")


def test_a_bad_first_line_does_not_hide_the_format():
    assert "line 1: not JSON" in run('{"text": \n' + LINES).stderr


def test_records_with_another_key_are_not_taken_for_one_reply():
    assert run('{"reply": "a"}\n{"reply": "b"}\n').exit_code == 3


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (gzip.compress(b"Hello"), [], "is compressed"),
        ("Hello", ["--encoding", "klingon"], "not a text encoding"),
        ("\n", ["--format", "jsonl"], "holds no replies"),
        ("word\n" * REPLY_MAX_CHARS, [], "save many replies as JSON Lines"),
    ],
    ids=["gzip", "encoding", "no replies", "too long"],
)
def test_bad_input_names_its_cause(data, options, message):
    result = run(data, *options)
    assert result.exit_code == 3
    assert message in result.stderr


def test_invalid_bytes_are_judged_with_a_warning_unless_the_encoding_is_given():
    data = "Déjà vu, café crème.".encode("cp1252")
    assert "--encoding" in run(data).stderr
    assert causes(run(data, "--json")) == ["salad"]
    assert causes(run(data, "--json", "--encoding", "cp1252")) == [None]


def test_options_choose_the_rules():
    counting = "Room 1 / 2 / 3 / 4 / 5 / 6 / 7 / 8 / 9 / 10"
    assert (run(counting).exit_code, run(counting, "--probe").exit_code) == (0, 2)
    assert (run("Hi!!!!").exit_code, run("Hi!!!!", "--strict").exit_code) == (0, 2)
    assert (run("x += 1\n" * 5).exit_code, run("x += 1\n" * 5, "--profile=code").exit_code) == (
        2,
        0,
    )


@pytest.mark.parametrize("options", [[], ["--probe"]])
def test_reasoning_is_judged(options):
    lines = '{"text": null, "reasoning": "One word."}\n{"text": "Hi", "reasoning": "!!!!"}'
    assert causes(run(lines, "--json", *options)) == [None, "char_run"]


def test_nothing_in_a_file_reaches_the_terminal_raw():
    record = json.dumps({"id": "\x1b[2J\ud800", "text": "\x1b]0;x\x07\ud800\u202e " * 20})
    result = subprocess.run(
        [sys.executable, "-m", "probed", "scan"], input=record, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (2, "")
    assert all(line.isprintable() for line in result.stdout.split("\n"))
    assert r"\x1b[2J\ud800" in result.stdout
