"""Replies as people have them. What is not read is never passed."""

import csv
import io
import json

import pytest

from probed.cli.saved_records import REPLY_MAX_CHARS
from tests.corpus import rows as corpus
from tests.unit.cli.test_scan import causes, run

GOOD, LOOP = 'Paris, "the capital";\nof France.', "and then she said it again\n" * 30
ASKED = {"role": "user", "content": LOOP}
CALL = [{"function": {"name": "weather", "arguments": "{}"}}]


def said(text, **rest):
    return {"role": "assistant", "content": text, **rest}


def chat(text):
    return {"choices": [{"message": said(text), "finish_reason": "stop"}]}


def responses(text):
    item = said([{"type": "output_text", "text": text}], type="message")
    return {"object": "response", "status": "completed", "text": {"format": {}}, "output": [item]}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


SHAPES = {
    "string": lambda text: text,
    "alpaca_eval": lambda text: {"instruction": LOOP, "output": text},
    "self-instruct": lambda text: {"prompt": LOOP, "response": text, "target": LOOP},
    "FastChat": lambda text: {"question_id": 81, "choices": [{"index": 0, "turns": [text]}]},
    "arena-hard 1": lambda text: {"choices": [{"turns": [{"content": text, "token_len": 9}]}]},
    "arena-hard 2": lambda text: {"messages": [ASKED, said({"answer": text})]},
    "LiveCodeBench": lambda text: {"question_content": LOOP, "output_list": [text]},
    "parts": lambda text: {"messages": [ASKED, said([{"type": "text", "text": text}])]},
    "chat": chat,
    "completions": lambda text: {"object": "text_completion", "choices": [{"text": text}]},
    "responses": responses,
    "batch": lambda text: {"response": {"status_code": 200, "body": chat(text)}, "error": None},
    "responses batch": lambda text: {"response": {"body": responses(text)}},
    "ollama chat": lambda text: {"message": said(text), "done": True},
    "ollama generate": lambda text: {"response": text, "done": True},
    "quiz": lambda text: {"choices": ["AAAA", "BBBB"], "output": text},
}
LAYOUTS = {
    "lines": lambda records: lines(*records),
    "array": json.dumps,
    "pretty array": lambda records: json.dumps(records, indent=2),
    "jq": lambda records: "\n".join(json.dumps(record, indent=2) for record in records),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES)
def test_only_the_reply_is_judged_in_every_shape_and_layout(shape, layout):
    data = LAYOUTS[layout]([SHAPES[shape](text) for text in (GOOD, LOOP, "")])
    form = "json" if shape == "string" else "auto"
    assert causes(run(data, "--json", "--format", form)) == [None, "loop", "empty"]
    assert run(data.rstrip()[:-1], "--format", form).exit_code == 3


@pytest.mark.parametrize(
    "row", corpus.load("bodies"), ids=lambda row: "-".join(map(str, [*row.values()][:4]))
)
def test_a_recorded_body_is_one_reply_and_half_of_it_is_not_passed(row):
    body = row["body"].rstrip() + "\n\n"
    result = run(body * 2, "--json")
    assert result.stderr == ""
    assert [cause is None for cause in causes(result)] == [row["fault"] == "none"] * 2
    half = body[: len(body) // 2]
    for cut in (half, half.rpartition("\n")[0] or half):
        assert run(cut).exit_code in ((3,) if row["fault"] == "none" else (2, 3))


def test_a_stream_that_was_cut_off_is_not_finished_by_the_next():
    def chunk(name, finish=None):
        return {"id": name, "choices": [{"delta": said("It is "), "finish_reason": finish}]}

    result = run(lines(chunk("a"), chunk("a"), chunk("b"), chunk("b", "stop")))
    assert result.stdout == "1 ok, 0 degenerate, 1 unreadable\n"
    assert "line 1: the stream ends without its last frame" in result.stderr


@pytest.mark.parametrize("options", [[], ["--field", "response"]])
def test_a_loop_shows_only_when_its_chunks_are_joined(options):
    chunks = [{"response": word + " ", "done": False} for word in LOOP.split()]
    data = lines(*chunks, {"response": "", "done": True})
    assert causes(run(data, "--json", *options)) == ["loop"]


def test_every_choice_and_turn_is_judged_and_named():
    many = {"choices": [{"message": said(text)} for text in [GOOD] * 19 + [LOOP]]}
    talk = {"messages": [ASKED, said(LOOP), ASKED, said(GOOD)]}
    both = {"text": "Why?", "response": LOOP}
    found = [line.partition(":")[0] for line in run(lines(many, talk, both)).stdout.splitlines()]
    assert found == [
        "line 1, choices.19",
        "line 2, messages.1.content",
        "line 3, response",
        "21 ok, 3 degenerate",
    ]


@pytest.mark.parametrize("options", [[], ["--probe"]])
@pytest.mark.parametrize(
    "record",
    [
        {"text": "", "tool_calls": CALL},
        {"text": None, "finish_reason": "tool_calls"},
        {"output": "", "reasoning_content": "One word."},
        {"id": 1, "reasoning": "One word."},
        {"messages": [ASKED, {"role": "assistant", "tool_calls": CALL}, {"role": "tool"}]},
        {"message": said("", thinking="One word."), "done": True},
        {"output": [{"type": "function_call", "name": "weather"}]},
    ],
)
def test_only_reasoning_or_a_tool_call_is_not_empty(record, options):
    assert causes(run(lines(record), "--json", *options)) == [None]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('{"greeting": "Hello"}', 'the keys: "greeting". Name one with --field'),
        ('[\n{"q": "Why?", "a": "So."}\n]', 'the keys: "q", "a"'),
        ('{"q": "Why?", "a": "So.", "reasoning": "Hm."}', 'the keys: "q", "a"'),
        ('{"response": {"said": "Hi"}}', 'the keys of "response": "said"'),
        (lines({"messages": [ASKED]}), 'the keys: "messages"'),
        ("q,a\nWhy?,So.\n", 'the columns: "q", "a"'),
        ("{'text': 'Hi'}", "not JSON"),
        ('// May\n[{"output": "Hi"}]', "not JSON"),
        ("[1, 2]", "no reply found"),
        ("[]", "holds no replies"),
        ('{"choices": []}', "no reply found"),
        ('{"error": {"message": "No such model"}}', 'an error, not a reply: "No such model"'),
        ('{"response": {"body": {"error": "Busy"}}}', 'an error, not a reply: "Busy"'),
        ('{"text": "It is", "finish_reason": "abort"}', "broke the reply off"),
        ('{"response": "It is", "done": false}', "without its last frame"),
        ('id,text\n1,"It is', "row 2: not CSV, or cut off"),
        ("id,text\n1,Yes, it is\n", "row 2: the header has 2 cells, and this row 3"),
        ("id,text\n1,Yes\n2", "row 3: the header has 2 cells, and this row 1"),
        ("text,Text\nYes,No\n", "the same name"),
        ("PAR1\0\0", "is not text"),
    ],
)
def test_what_is_not_read_is_an_error(data, message):
    result = run(data)
    assert result.exit_code == 3
    assert message in result.stderr


@pytest.mark.parametrize("data", ['{"greeting": "Hello"}', "q,a\nWhy?,So.\n", '{"a": '])
def test_the_error_names_the_way_to_judge_a_reply_that_looks_like_data(data):
    assert "--format text" in run(data).stderr
    assert causes(run(data, "--json", "--format", "text")) == [None]


@pytest.mark.parametrize(
    ("record", "field", "expected"),
    [
        ({"text": GOOD, "a": LOOP}, "a", ["loop"]),
        ({"a.b": LOOP}, "a.b", ["loop"]),
        ({"a": {"b": chat(LOOP)}}, "a.b", ["loop"]),
        ({"a": [{"b": GOOD}, {"b": LOOP}]}, "a.b", [None, "loop"]),
        ({"a": [{"b": GOOD}, {"b": LOOP}]}, "a.1.b", ["loop"]),
        ({"a": "", "tool_calls": CALL}, "a", [None]),
    ],
)
def test_a_field_names_the_reply(record, field, expected):
    assert causes(run(lines(record), "--json", "--field", field)) == expected
    assert 'no reply at "z"; the keys: ' in run(lines(record), "--field", "z").stderr


@pytest.mark.parametrize("title", ["", "Replies of May\r\n\r\n"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(("column", "options"), [("Output", []), ("Said", ["--field", "said"])])
def test_a_table_as_a_spreadsheet_saves_it(delimiter, title, column, options):
    table = io.StringIO()
    rows = [["id", "prompt", column], [1, LOOP, GOOD], ["", "", ""], [2, "text", LOOP], [3, "", ""]]
    csv.writer(table, delimiter=delimiter).writerows(rows)
    result = run((title + table.getvalue()).encode("utf-8-sig"), "--json", *options)
    assert (causes(result), result.stderr) == ([None, "loop", "empty"], "")


def test_an_array_may_be_longer_than_a_line_of_json_lines():
    records = [{"output": text, "prompt": "x" * REPLY_MAX_CHARS} for text in (GOOD, LOOP)]
    assert causes(run(json.dumps(records), "--json")) == [None, "loop"]


def test_one_error_on_every_line_is_counted_and_not_listed():
    result = run(lines(*[{"a": "Hi"}] * 805))
    assert result.stdout == "0 ok, 0 degenerate, 805 unreadable\n"
    assert len(result.stderr.splitlines()) == 6
