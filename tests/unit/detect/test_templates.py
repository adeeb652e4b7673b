"""Tables, calls, worked steps and songs repeat on purpose. Their endless twins are still loops."""

import pytest

from probed.detect import LoopWatcher, judge_text
from probed.detect.recheck import recheck_reason

CELLS = [
    "<td></td>",
    "<th></th>",
    "<td>0</td>",
    "<td>&nbsp;</td>",
    "<td>Included</td>\n",
    '<td colspan="1" rowspan="1"></td>',
    '\n    <td style="text-align: center; word-wrap: break-word;"> </td>',
    "<td>\n<br>\n</td>\n",
]
CALL = "book_room(hotel='The Grand Hotel by the Sea', guest='Ada King of Lovelace', night={})"
CALLS = ", ".join(map(CALL.format, range(6)))
STEP = "In the next hour the tank loses one half of the water that is still in it by then.\n"
STEP += "That leaves {} litres.\n"
REFRAIN = (
    "Carry me over the hills and away, carry me on till the end of the day,\nand lay me down.\n"
)
VERSES = ["The road is long.", "My boots are worn.", "The night is near.", "A lamp is lit."]


def table(cell, labels):
    rows = (f"<tr><td>{label}</td>{cell * 30}</tr>" for label in labels)
    return f"Table 1: <table>{''.join(rows)}</table>"


def song(verses):
    return "\n".join(f"{verse}\n{REFRAIN}" for verse in verses)


@pytest.mark.parametrize("labels", [["Rent", "Wages", "Fuel"], [""] * 12], ids=["named", "blank"])
@pytest.mark.parametrize("cell", CELLS)
def test_a_table_with_empty_or_equal_cells_passes(cell, labels):
    assert LoopWatcher().feed(table(cell, labels)) is None
    assert not judge_text(table(cell, labels)).degenerate


@pytest.mark.parametrize("unit", [*CELLS, "<tr>" + "<td></td>" * 14 + "</tr>"])
def test_an_endless_row_or_table_is_cut_in_the_end(unit):
    text = "<table><tr>" + unit * max(110, 5200 // len(unit))
    assert LoopWatcher().feed(text).rule == "runaway"
    assert judge_text(text, finish_reason="length").cause == "loop"


def test_prose_after_a_table_is_watched_as_before():
    assert LoopWatcher().feed(table(CELLS[0], "ab") + "\n\n" + "and again " * 50).rule == "loop"


@pytest.mark.parametrize("finish_reason", [None, "stop"])
@pytest.mark.parametrize(
    "text",
    [
        f"[{CALLS}]",
        f"I will book them all: {CALLS}",
        CALLS.replace("), ", ")\n"),
        "".join(STEP.format(640 / 2**n) for n in range(7)),
        song(VERSES),
        "Verse:\n" + "Em C G D/F#\n" * 4 + "Chorus:\nC D7 Gmaj7",
    ],
    ids=["calls", "calls in prose", "calls in lines", "steps", "song", "chords"],
)
def test_a_finished_template_passes(text, finish_reason):
    assert judge_text(text, finish_reason=finish_reason).findings == ()


@pytest.mark.parametrize(
    "text",
    [
        "[" + (CALL.format(1) + ", ") * 9,
        "".join(STEP.format(n) for n in range(1, 9)),
        "".join(STEP.format(n) for n in [80, 40, 20, 10, *[5, 10] * 6]),
        song(VERSES[:1] * 4),
        song(VERSES + VERSES[:2] * 3),
        "Verse:\n" + "A A A A\n" * 4,
    ],
    ids=["equal calls", "counter", "steps that stall", "one verse", "verses again", "one letter"],
)
def test_a_template_that_brings_nothing_new_is_a_loop(text):
    assert judge_text(text).cause == "loop"


def test_steps_that_run_into_the_token_limit_are_a_loop():
    steps = "".join(STEP.format(640 / 2**n) for n in range(7))
    assert judge_text(steps, finish_reason="length").cause == "loop"


@pytest.mark.parametrize(
    "text",
    [
        "#MondayMotivation #GardeningIdeas #HomegrownTomatoes #AllotmentLife #SustainableLiving",
        "SurfaceLaptop, GalaxyUltra, PrecisionTower, InspironNotebook, PavilionDesktop",
        "So each pays 20/3 = 6.66666",
        "^[0-9]{3}-[0-9]+$",
        "  /\\    /\\\n /  \\  /  \\\n/    \\/    \\",
        f"I will book them all: {CALLS}",
        "[TOOL_CALLS][{'name': 'listDatabaseConnections', 'environmentName': 'productionCluster'}]",
        "[ ConnectionManager.initializeConnection(connectionTimeout = defaultTimeout)]",
    ],
)
def test_the_proxy_does_not_doubt_them(text):
    assert recheck_reason(text) is None


@pytest.mark.parametrize("text", ["It costs 3.5 or6666", "^#$", "%#\n&,\n-("])
def test_it_still_doubts_their_broken_twins(text):
    assert recheck_reason(text)
