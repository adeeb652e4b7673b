"""Tool calls are read in every API's shape."""

import json

import pytest

from probed.reply.reader import CALLS_MAX, TEXT_MAX_CHARS, Reader
from probed.reply.shapes import read_chunk
from tests.support import tool_calls as shapes

CALLS = [("weather", '{"city": "Zürich"}'), ("weather", '{"city": "Oslo"}'), ("time", "{}")]


def read(chunks):
    reader = Reader(streamed=len(chunks) > 1, profile="prose")
    for chunk in chunks:
        reader.add(chunk)
    return reader


def calls_in(chunks):
    return [(call.name, call.arguments) for call in read(chunks).reply().choices[0].calls]


def deltas(*calls):
    return [shapes.chat_chunk({"tool_calls": [call]}) for call in calls]


def piece(text, name=None, **outer):
    return {"function": {"name": name, "arguments": text}, **outer}


@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_every_shape_gives_the_names_and_arguments_in_order(shape):
    calls = CALLS[:1] if shape in shapes.ONE_CALL_ONLY else CALLS
    reader = read(shape(calls))
    [choice] = reader.reply().choices
    assert calls_in(shape(calls)) == calls
    assert choice.arguments == "\n".join(text for _, text in calls)
    assert (choice.text, choice.non_text) == ("", True)
    assert reader.chars == sum(len(text) for _, text in calls)


def test_a_chunk_has_its_own_arguments():
    assert read_chunk(shapes.chat(CALLS[1:])[0]).choices[0].arguments == '{"city": "Oslo"}\n{}'
    assert read_chunk(shapes.chat_chunk({"content": "Hi"})).choices[0].arguments == ""


@pytest.mark.parametrize(
    "pieces",
    [
        [
            piece("[1", "a", index=0),
            piece("[2", "b", index=1),
            *(piece("]", index=i) for i in (0, 1)),
        ],
        [piece("[1", "a"), piece("]"), piece("[2", "b"), piece("]")],
        [piece("[1]", "a", index=0, id="x"), piece("[2]", "b", index=0, id="y")],
        [piece("[1", "a", index=0), piece("]", "a", index=0), piece("[2]", "b", index=1)],
        [piece("[1", "a", id="x"), piece("]", "a", id="x"), piece("[2]", "b", id="y")],
    ],
    ids=["in turns", "no numbers", "one number", "named again", "named again, by id"],
)
def test_pieces_find_their_call(pieces):
    assert calls_in(deltas(*pieces)) == [("a", "[1]"), ("b", "[2]")]


@pytest.mark.parametrize("text", [[], [{"type": "response.output_text.delta", "delta": "So"}]])
def test_arguments_that_only_the_last_event_holds_are_read(text):
    events = [each for each in shapes.responses_stream(CALLS) if "delta" not in each]
    assert calls_in([*text, *events]) == CALLS


def test_the_end_of_long_arguments_is_kept():
    text = json.dumps(list(range(TEXT_MAX_CHARS // 8)))
    [choice] = read(deltas(*(piece(text, "a", index=i) for i in range(5)))).reply().choices
    assert choice.arguments.lstrip() == "\n".join([text] * 5)[-TEXT_MAX_CHARS:]
    assert len(choice.calls) == 5


def test_the_latest_of_many_calls_are_kept():
    calls = [(f"tool{number}", "{}") for number in range(CALLS_MAX + 5)]
    assert calls_in(shapes.chat_stream(calls)) == calls[5:]


@pytest.mark.parametrize(
    "calls",
    [7, [7], [None], [[]], [{"function": 7, "index": []}], [piece({"a": object()}, name=7, id=7)]],
)
def test_a_call_of_the_wrong_type_has_no_arguments(calls):
    [choice] = read([shapes.chat_chunk({"tool_calls": calls})]).reply().choices
    assert (choice.arguments, choice.non_text) == ("", True)
