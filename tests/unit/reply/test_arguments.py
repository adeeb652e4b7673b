"""Garbage in a tool's arguments is found, and files and data in them are left alone."""

import base64
import json
import random
from pathlib import Path

import ollama
import pytest
from click.testing import CliRunner
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from probed.cli.scan import scan
from probed.client import Probed
from probed.detect import Thresholds
from probed.detect.arguments import ArgumentsWatcher, judge_arguments
from probed.reply.assess import Rules, assess
from probed.reply.reader import Reader
from tests.support import tool_calls as shapes
from tests.support.ports import free_port

PHRASE = "the cat sat on the mat "
LOOP = json.dumps({"q": PHRASE * 400, "limit": 5})
ZEROS = json.dumps({"csv": ("0," * 59 + "0\n") * 60})
CARD = '<div class="card"><h2>Title</h2><p>' + "Lorem ipsum dolor sit amet. " * 4 + "</p></div>\n"

GARBAGE = {
    "with a year": ("weather 2024 " * 400, "loop"),
    "with a code": ("Error: 404 " * 400, "loop"),
    "joined words": ("HelloWorld" * 400, "loop"),
    "a word for nothing": ("None " * 400, "loop"),
    "a phrase": (PHRASE * 400, "loop"),
    "a word": ("again " * 400, "loop"),
    "a short word": ("no " * 400, "loop"),
    "a syllable": ("ha" * 400, "loop"),
    "a word without spaces": ("Hello" * 400, "loop"),
    "with commas": ("well, well, I see, " * 400, "loop"),
    "with a number": ("I have 2 cats. " * 400, "loop"),
    "lines": ("I will check the file.\n" * 400, "loop"),
    "with quotes": ('He said "stop", and left. ' * 400, "loop"),
    "Chinese": ("好的" * 400, "loop"),
    "Russian": ("привет мир " * 400, "loop"),
    "with emoji": ("thank you 😀 " * 400, "loop"),
    "a line of code": ("    result = compute(result, step)\n" * 400, "loop"),
    "paragraphs in HTML": ("<p>I am sorry for the confusion.</p>" * 400, "loop"),
    "a path": ("src/" * 400, "loop"),
    "items": (["I am sorry about that"] * 400, "loop"),
    "endless words": (["again"] * 3000, "loop"),
    "a symbol": ("!" * 400, "char_run"),
    "dots": ("." * 600, "char_run"),
    "a letter": ("G" * 700, "char_run"),
    "an emoji": ("😀" * 400, "char_run"),
    "line breaks": ("\n" * 5000, "char_run"),
    "a special token": ("<pad>" * 20, "special_tokens"),
    "one on each line": ("<|im_end|>\n" * 200, "special_tokens"),
}
SOUND = {
    "dummy text": "Lorem ipsum dolor sit amet, consectetur adipiscing elit. " * 20,
    "a log": "INFO Health check passed\n" * 50,
    "no operations": "    nop\n" * 200,
    "rows of nothing": "None None\n" * 400,
    "bytes in one row": "0xff 0x00 " * 400,
    "zeros in a string": ("0," * 99 + "0\n") * 100,
    "zeros in one row": "0, " * 9000,
    "zeros with spaces": ("0.00 " * 20 + "\n") * 300,
    "zeros with labels": "unknown,0,0,0\n" * 400,
    "zeros in Markdown": "| a | b |\n|---|---|\n" + "| 0 | 0 |\n" * 3000,
    "zeros as arrays": [[0] * 100] * 100,
    "zeros as records": [{"x": 0, "y": 0.0, "seen": False}] * 1000,
    "zeros as JSON in a string": json.dumps([{"x": 0, "note": None}] * 1000, indent=2),
    "zeros in C": "uint8_t table[] = {\n" + ("    " + "0x00, " * 12 + "\n") * 400 + "};",
    "zeros in assembly": "    .word 0\n" * 512,
    "zeros in YAML": "- left: 0\n  right: 0\n" * 200,
    "zeros in SQL": "INSERT INTO counts VALUES (0, 0, 0);\n" * 200,
    "missing values": "NaN\tN/A\tnull\n" * 2000,
    "empty cells in HTML": ("<tr>" + '<td class="cell">&nbsp;</td>' * 30 + "</tr>\n") * 60,
    "a map of tiles": [["grass"] * 32] * 32,
    "a drawing": ("#" + "." * 78 + "#\n") * 100,
    "a level": "W W W W W W W W\n" * 100,
    "dummy cards": CARD * 24,
    "base64 of zeros": base64.b64encode(bytes(30_000)).decode(),
    "base64 in lines": base64.encodebytes(b"\xff\x00\x00" * 3000).decode(),
    "base64 of a colour": base64.b64encode(b"\xff\x00\x00" * 9000).decode(),
    "base64 of noise": base64.b64encode(random.Random(1).randbytes(9000)).decode(),
    "hex": "ff" * 2000 + "00" * 2000 + "deadbeef" * 500,
    "padding": "name" + " " * 2000 + "=" * 1000 + "x" * 1000,
    "escapes of a short run": "é" * 200 + "好的" * 100,
    "a source file": Path(json.decoder.__file__).read_text(),
    "a diff": "".join(f"-    old({n})\n+    new({n})\n" for n in range(400)),
    "key presses": "    await page.keyboard.press('Tab');\n" * 20,
    "a chat template": "<|im_start|><|user|><|im_end|><|a|><|b|><|c|><s>[INST][/INST]</s>",
    "a vocabulary": "".join(f"[unused{n}]\n" for n in range(99)),
}


def read(chunks):
    reader = Reader(streamed=len(chunks) > 1, profile="prose")
    for chunk in chunks:
        reader.add(chunk)
    return reader


def cause_of(chunks):
    return assess(read(chunks).reply(), Rules()).cause


def scanned(text, *options):
    result = CliRunner().invoke(scan, ["-", "--json", *options], input=text)
    return [json.loads(line)["cause"] for line in result.stdout.splitlines()]


@pytest.mark.parametrize("escaped", [True, False])
@pytest.mark.parametrize(("value", "cause"), GARBAGE.values(), ids=GARBAGE)
def test_garbage_in_a_whole_call_is_found(value, cause, escaped):
    text = json.dumps({"path": "a.txt", "text": value, "mode": "w"}, ensure_ascii=escaped)
    assert judge_arguments(text).cause == cause


@pytest.mark.parametrize("escaped", [True, False])
@pytest.mark.parametrize("value", SOUND.values(), ids=SOUND)
def test_files_and_data_are_sound(value, escaped):
    assert judge_arguments(json.dumps({"text": value}, ensure_ascii=escaped)) is None


@pytest.mark.parametrize(
    "name", ["zeros in a string", "zeros as arrays", "a source file", "a diff"]
)
def test_sound_arguments_may_be_cut_anywhere(name):
    text = json.dumps({"text": SOUND[name]})
    assert not any(judge_arguments(text[:end], truncated=True) for end in range(1, 9000, 397))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"q": "' + "again " * 10, "loop"),
        ('{"q": "' + "!" * 30, "char_run"),
        ('{"q": "Oslo"' + "\n " * 40, "loop"),
        ('{"q": "' + "\\u597d\\u7684" * 30 + "\\u59", "loop"),
        ('{"q": "' + "\\ud83d\\ude00" * 30 + "\\ud83d", "char_run"),
        ('{"tags": [' + '"news", ' * 200, "loop"),
        ('{"n": 1' + "0" * 1100, "char_run"),
        ('{"q": "Oslo", "n": 1000000', None),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("truncated", [True, False], ids=["length", "a wrong finish reason"])
def test_a_shorter_repeat_counts_where_the_call_was_cut_off_in_it(text, cause, truncated):
    found = judge_arguments(text, truncated=truncated)
    assert (found and found.cause) == cause
    assert judge_arguments(text + '"}') is None


def test_arguments_that_are_one_character_are_certain_garbage():
    assert assess(read(shapes.chat([("f", "!" * 32)])).reply(), Rules()).certain
    assert not assess(read(shapes.chat([("f", LOOP)])).reply(), Rules()).certain


def test_escapes_hide_no_loop():
    assert judge_arguments('{"q": "' + "\\u003cpad\\u003e" * 20 + '"}').cause == "special_tokens"
    choose = random.Random(1).choice
    text = "".join(choose([char, f"\\u{ord(char):04x}"]) for char in PHRASE * 400)
    assert judge_arguments(f'{{"q": "{text}"}}').cause == "loop"


@pytest.mark.parametrize("size", [1, 5, 127, 4000])
def test_how_a_stream_is_split_makes_no_difference(size):
    text, watcher = json.dumps({"q": 'thank "you" 😀\\\n' * 400}), ArgumentsWatcher()
    found = [watcher.feed(piece) for piece in shapes.pieces(text, size)]
    assert found[-1] == judge_arguments(text) is not None


def test_the_operators_thresholds_apply():
    assert judge_arguments(LOOP, thresholds=Thresholds(runaway_chars=5000)) is None


@pytest.mark.parametrize("shape", shapes.SHAPES)
@pytest.mark.parametrize(("text", "cause"), [(LOOP, "loop"), (ZEROS, None)], ids=["loop", "zeros"])
def test_every_shape_is_judged_and_scanned(shape, text, cause):
    chunks = shape([("write", text)])
    assert cause_of(chunks) == cause
    assert scanned("\n".join(map(json.dumps, chunks))) == [cause]


@pytest.mark.parametrize("shape", [s for s in shapes.SHAPES if s not in shapes.OBJECTS_ONLY])
def test_every_shape_tells_that_a_call_was_cut_off(shape):
    assert cause_of(shape([("write", "again " * 10)], cut=True)) == "loop"
    assert cause_of(shape([("write", "again " * 10)])) is None


@pytest.mark.parametrize("shape", [s for s in shapes.SHAPES if s not in shapes.ONE_CALL_ONLY])
def test_parallel_calls_are_judged_each_alone(shape):
    equal = [("send", json.dumps({"text": "The meeting has moved to room four. " * 3}))] * 150
    assert cause_of(shape(equal)) is None
    assert cause_of(shape([("write", LOOP), *equal[:3]])) == "loop"


def test_a_stream_knows_of_its_loop_early():
    chunks = shapes.chat_stream([("write", LOOP)])
    assert read(chunks[:140]).loop is None
    reader = read(chunks[:200])
    assert assess(reader.reply(finished=False), Rules()).finding is reader.loop is not None


@pytest.mark.parametrize(("text", "cause"), [(LOOP, "loop"), (ZEROS, None)], ids=["loop", "zeros"])
def test_the_client_reads_the_packages_objects(text, cause):
    client = Probed("chat", url=f"http://127.0.0.1:{free_port()}", retries=0)
    calls = [("write", text)]
    for whole in (
        ChatCompletion.construct(**shapes.chat(calls)[0]),
        ChatCompletion.construct(**shapes.custom(calls)[0]),
        ollama.ChatResponse(**shapes.ollama(calls)[0]),
    ):
        assert client.call(lambda whole=whole: whole).cause == cause
    chunks = shapes.chat_stream(calls)
    with client.stream(lambda: (ChatCompletionChunk.construct(**c) for c in chunks)) as stream:
        passed = len(list(stream))
    assert (stream.result.cause, passed < len(chunks)) == (cause, bool(cause))


@pytest.mark.parametrize(("text", "cause"), [(LOOP, "loop"), (ZEROS, None)], ids=["loop", "zeros"])
def test_scan_reads_calls_in_conversations_and_rows(text, cause):
    message = shapes.chat([("write", text)])[0]["choices"][0]["message"]
    calls = message["tool_calls"]
    records = [
        {"messages": [{"role": "user", "content": "Go"}, message]},
        {"messages": [{"role": "assistant", "tool_calls": calls}]},
        {
            "messages": [
                {"role": "assistant", "content": shapes.anthropic([("f", text)])[0]["content"]}
            ]
        },
        {"text": "Here it is.", "tool_calls": calls},
        {"tool_calls": [{"name": "write", "arguments": json.loads(text)}]},
        {"text": None, "function_call": calls[0]["function"]},
        {"output": shapes.responses([("write", text)])[0]["output"]},
        {"custom_id": "1", "response": {"body": shapes.chat([("write", text)])[0]}},
    ]
    assert scanned("\n".join(map(json.dumps, records))) == [cause] * len(records)
    cell = json.dumps(calls).replace('"', '""')
    assert scanned(f'text,tool_calls\n,"{cell}"\n', "--format", "csv") == [cause]


def test_scan_tells_saved_streams_of_calls_apart_and_quotes_the_arguments():
    chunks = [*shapes.chat_stream([("f", ZEROS)]), *shapes.chat_stream([("f", LOOP)])]
    result = CliRunner().invoke(scan, ["-"], input="\n".join(map(json.dumps, chunks)))
    assert "in a tool call" in result.stdout
    assert '"q' in result.stdout
    assert result.stdout.endswith("1 ok, 1 degenerate\n")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("chat.sse", None),
        ("responses.sse", None),
        ("chat-cut.sse", "loop"),
        ("chat-cut.json", "loop"),
    ],
)
def test_what_llama_server_really_sent(name, cause):
    body = (Path(__file__).parents[2] / "corpus/tool-calls" / name).read_bytes()
    reader = Reader(streamed=name.endswith(".sse"), profile="prose")
    reader.feed(body)
    reader.end_body()
    [call] = reader.reply().choices[0].calls
    assert call.name == "weather"
    assert call.arguments.startswith('{"city": "again again' if cause else '{"city": "Paris"}')
    assert assess(reader.reply(), Rules()).cause == cause
    assert scanned(body) == [cause]


@pytest.mark.parametrize("blank", " \n")
def test_white_space_after_whole_arguments_counts_only_at_the_token_limit(blank):
    text = '{"text": "Hi"}' + blank * 30
    assert judge_arguments(text) is None
    assert judge_arguments(text, truncated=True).cause == "char_run"
