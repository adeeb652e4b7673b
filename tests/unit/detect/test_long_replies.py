"""Long replies that repeat: templates and thinking are sound, numbered and near copies are not."""

import itertools
import json

import pytest

from probed.detect import LoopWatcher, Thresholds, judge_text
from tests.unit.detect.samples import PROSE

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
SPORTS = ["swim", "run", "ride", "row", "hike", "skate", "climb"]
CHORUS = "[Chorus]\nRoll on, river, to the sea\nCarry all my cares from me\nRoll on, roll on\n\n"
FUNCTION = "".join(f"    {a}_{b} = load({a!r}, {b!r})\n" for a in SPORTS for b in DAYS[:4])
MAP = "紙の地図があれば、電池が切れても道に迷うことはありません。"
MUSING = "".join(
    f"Wait, maybe the {sport} is on {day}. Let me check that against the clues again. "
    for sport in SPORTS
    for day in DAYS
)


def lines(template, count):
    return "\n".join(template.format(n=n, twice=2 * n) for n in range(1, count + 1))


HEALTHY = {
    "test cases": lines("Test {n}:\n- Input: age = {twice}, member = yes\n- Expected: allowed", 10),
    "many test cases": lines("assert double({n}) == {twice}  # small number", 80),
    "weekly plan": "\n".join(
        f"{day}:\n- Warm up for ten minutes\n- Then {sport} for an hour\n- Stretch and drink water"
        for day, sport in zip(DAYS, SPORTS, strict=True)
    ),
    "numbers": ", ".join(map(str, range(900))),
    "times table": lines("{n} times two is {twice}", 100),
    "arithmetic": lines("Step {n}: add 2 to the total, which gives {twice}.", 40),
    "fizzbuzz": "\n".join(
        "Fizz" * (n % 3 < 1) + "Buzz" * (n % 5 < 1) or str(n) for n in range(600)
    ),
    "truth table": "\n".join(
        "| " + " | ".join(map(str, (*row, all(row)))) + " |"
        for row in itertools.product([True, False], repeat=6)
    ),
    "answer key": "\n".join(f"{n}. {n.bit_count() % 2 == 0}" for n in range(1, 120)),
    "matrix": "```\n" + "[0, 0, 0, 0, 0, 0, 0, 0]\n" * 40 + "```\nThat is the empty board.",
    "drawing": "```\n  /\\\n" + " |  o  o  |\n" * 30 + " +--------+\n```",
    "records": json.dumps([{"id": n, "state": "new", "tags": []} for n in range(90)], indent=2),
    "csv": "id,name,state\n" + lines("{n},user{n},active", 120),
    "song": "".join(f"[Verse]\nOn {day} I walk alone\n\n{CHORUS}" for day in DAYS[:3]),
    "listing shown again": "".join(f"On {day}:\n```\n{FUNCTION}```\n" for day in DAYS[:4]),
    "translations": "Thanks: 谢谢 (Chinese), спасибо (Russian), ευχαριστώ (Greek), 고마워.",
    "japanese maths": "円の面積はπR^2で、半径がRのとき周は2πRです。",
    "korean maths": "모든 ε에 대해 δ가 있고, Δx는 x의 변화량입니다.",
    "chinese maths": "设角θ的对边为a，则面积为αβr的一半。",
    "chinese plan": lines("第{n}天：先热身，然后跑步{twice}分钟，最后拉伸。", 7),
    "thinking": f"<think>{MUSING}</think>The swim is on Monday.",
    "stutter in thinking": f"<think>{'I will answer now. ' * 9}</think>It is four.",
    "padded table": f"| Name | Note{' ' * 1200}|\n|---|{'-' * 1200}|\n| a | b{' ' * 1200}|\n",
    **{f"comment rule {rule[:4]}": PROSE + "\n" + rule for rule in ("# " + "–" * 70, "%" * 60)},
}
LOOPS = {
    "counter": "1. Dune\n" + lines("{twice}. The Long Road", 99) + "\n\nEnjoy your reading!",
    "counter, two items": lines("{n}a. Salt\n{twice}. Black pepper", 90) + "\n91a. Sa",
    "counter in a name": "```c\n" + lines("  int frame_count_{n};", 90) + "\n  int fra",
    "counter on one line": "Models: " + lines("Falcon {twice},", 200).replace("\n", " ") + " Falc",
    "roman counter": "".join(
        f"{'C' * (n // 30)}{'X' * (n // 3 % 10)}{'I' * (n % 3 + 1)}\nSing it again\n"
        for n in range(90)
    )
    + "Sing it",
    "endless bits": "```\n" + "".join("0" * (60 + n * n % 41) + "101" for n in range(40)),
    "line in code": "```c\nf() {\n" + "    write(fd, buffer, 1);\n" * 36 + "    return 0;\n}\n```",
    "row in a table": "| a | b |\n" + "| Paris | France |\n" * 36 + "| Rome | Italy |\n\nDone.",
    "one word swapped": "\n\n".join(
        f"{n}. To {sport} is a fine way to keep fit, since it trains the heart and the lungs, "
        "costs little, and can be done alone or with friends at any time of the year."
        for n, sport in enumerate(SPORTS)
    ),
    "japanese": MAP * 9 + MAP.replace("道", "山") + MAP + "以上です。",
    "japanese, near copies": "".join(MAP.replace("道", place) for place in "道山森町村海谷島"),
    "endless thinking": f"<think>{MUSING}Wait, maybe the",
    "thinking and no answer": f"<think>{MUSING}</think>\n",
    "thinking closed on one word": f"<think>So {'the ' * 30}</think>It is four.",
    "answer after thinking": f"<think>Hm.</think>{'It is four. ' * 9}",
}


@pytest.mark.parametrize("finish_reason", [None, "stop"])
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_replies_pass_whole_and_streamed(name, finish_reason):
    assert judge_text(HEALTHY[name], finish_reason=finish_reason).findings == ()
    assert LoopWatcher().feed(HEALTHY[name]) is None


@pytest.mark.parametrize("finish_reason", [None, "length"])
@pytest.mark.parametrize("name", LOOPS)
def test_loops_are_found(name, finish_reason):
    assert judge_text(LOOPS[name], finish_reason=finish_reason).cause == "loop"


def test_the_finish_reason_tells_a_long_series_from_an_endless_one():
    series = HEALTHY["many test cases"]
    assert judge_text(series, finish_reason="length").cause == "loop"
    assert not judge_text(series[:-4], finish_reason="stop").degenerate
    assert judge_text(series[:-4]).cause == "loop"


def test_a_reply_cut_while_it_restates_its_code_passes():
    code = "\n".join(json.__doc__.splitlines()[:50])
    assert not judge_text(
        f"```\n{code}\n```\nIn full:\n```\n{code}", finish_reason="length"
    ).degenerate


def test_numbers_that_are_cut_off_pass():
    assert not judge_text(HEALTHY["numbers"], finish_reason="length").degenerate


def test_the_thresholds_can_move():
    lenient = Thresholds(stale_end=1, cycle_lines=100)
    for name in ("counter in a name", "line in code"):
        assert not judge_text(LOOPS[name], thresholds=lenient).degenerate


@pytest.mark.parametrize(
    ("thought", "cause"), [("So " + "!" * 40, "char_run"), ("<pad>" * 9, "special_tokens")]
)
def test_an_answer_does_not_excuse_broken_thinking(thought, cause):
    assert judge_text(f"<think>{thought}</think>It is four.").cause == cause


@pytest.mark.parametrize(
    "text",
    [
        "| Name | Note" + " " * 5200,
        PROSE + " " * 1200,
        "<think>" + "I will answer now. " * 60,
        "<think>Hm.</think>\n\n" + "I will answer now. " * 9,
    ],
    ids=["padding", "spaces", "thinking", "answer"],
)
def test_a_stream_that_never_gets_out_is_cut(text):
    assert LoopWatcher().feed(text)
