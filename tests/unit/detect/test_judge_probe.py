import subprocess
import sys

import pytest

from probed.detect import Thresholds, judge_probe, visible_text
from probed.model.causes import Cause, Verdict

HEALTHY = [
    "Hello!!!!",
    "GGG",
    "👋👋👋👋👋",
    "Hello\n=====================",
    "Terve! Kuinka voin auttaa sinua tänään? Vastaan mielelläni yleistietokysymyksiin ja",
    "Bonjour\xa0! Comment puis-je vous aider\xa0? N'hésitez pas à me poser «\xa0n'importe\xa0»",
    "வணக்கம்! இன்று நான் உங்களுக்கு எப்படி உதவ முடியும்? என்னிடம்",
    "hello! (that's one word, right? ;) )",
    "Hello! ¯\\_(ツ)_/¯ (づ｡◕‿‿◕｡)づ \\(^o^)/",
    "Hello! I'm ChatGPT, made by OpenAI, not DeepSeek-R1 or Qwen2.5-7B-Instruct (or GPT-4o).",
    "| Language | Greeting |\n|----------|----------|\n| English  | Hello    |",
    'def say_hello():\n    print("Hello")\n\nif __name__ == "__main__":\n    say_hello()',
    '[{"name": "sayHello", "arguments": {"word": "Hello"}}]',
    "*waves enthusiastically* Hiya, friend! *smiles*",
    "Hello（英語）、你好（中国語）、안녕（韓国語）、Привет（ロシア語）",
    "Hello, 你好, привет, مرحبا, שלום",
    "Well, well, well... hello, hello!",
    "Hello \ufffd\ufffd How are you \ufffd\ufffd today?",
    "user asks for one word.\n</think>\n\nHello",
    "<think>\n\n</think>\n\nHello<|im_end|>\n<|endoftext|>",
]
THINKING = [
    'The user says: "Say hello in one word". So they want a one-word hello. So answer: "Hello". So',
    '"Hello" is one word. "Hi" is one word. "Hey" is one word. Any of them is',
    "嗯，用户让我用一个词说hello。这个很简单，直接回答Hello就可以了。不过也许",
    "the user wants a single word greeting so i should just reply with hello and nothing else at",
]
BROKEN = [
    ("", "empty"),
    ("\n" * 40, "empty"),
    ("<think>\n\n</think>\n", "empty"),
    ("<|im_end|>", "empty"),
    ("GGGG", "char_run"),
    ("Hi th" + "G" * 16, "char_run"),
    ("Hello " + "#" * 16, "char_run"),
    ("Hello" + "\n" * 20, "char_run"),
    ("The answer is: hello hello hello hello hello", "loop"),
    ("hello hello hello hello hello", "loop"),
    ("ppo" * 32, "loop"),
    ("我是一个助手，" * 5, "loop"),
    ("Yes. No. " * 6, "loop"),
    ("Room 311 / 312 / 313 / 314 / 315 / 316 / 317 / 318 / 319", "loop"),
    ("<pad>" * 32, "special_tokens"),
    ("<think>" * 8, "special_tokens"),
    ("HelloĠthere!ĊHowĠcanĠIĠhelp", "special_tokens"),
    ("Hi<|im_end|>Bye<|im_end|>What?", "special_tokens"),
    ("kernelовой Maison책 TRACEzione}$- harbour ضد gewe森 pluginських", "salad"),
    ("Thinkingلبن roof 象棋?:ades ving под", "salad"),
    ("Window окно table 桌子 under", "salad"),
    ("Hi\ufffd ter\ufffd on \ufffdal\ufffd st", "salad"),
    (" needsSecondly thenThus \nond states(elyiacdo\nof (ochastic and.-b of", "salad"),
]


@pytest.mark.parametrize("text", HEALTHY)
def test_healthy_replies_pass(text):
    assert judge_probe(text, finish_reason="stop").findings == ()


@pytest.mark.parametrize("thought", THINKING)
def test_a_budget_spent_on_sane_thinking_is_only_truncated(thought):
    for text, reasoning in (("", thought), (f"<think>\n{thought}", ""), (thought, "")):
        judgement = judge_probe(text, reasoning=reasoning, finish_reason="length")
        assert not judgement.degenerate
        assert [finding.rule for finding in judgement.findings] == ["truncated"]


@pytest.mark.parametrize(("text", "cause"), BROKEN)
def test_garbage_gets_its_cause_as_an_answer_and_as_reasoning(text, cause):
    assert judge_probe(text).cause == cause
    assert judge_probe("", reasoning=text).cause == cause
    assert Cause(cause).verdict is Verdict.DEGENERATE


def test_a_good_answer_does_not_excuse_broken_reasoning():
    assert judge_probe("Hello", reasoning="!" * 20).cause == "char_run"
    assert judge_probe(f"<think>{'!' * 20}</think>Hello").cause == "char_run"


@pytest.mark.parametrize("text", ["👋" * 10, "Hello\n" + "-" * 40])
def test_emoji_and_rules_are_runs_when_the_model_could_not_stop(text):
    assert not judge_probe(text, finish_reason="stop").degenerate
    assert judge_probe(text, finish_reason="length").cause == "char_run"


def test_strict_flags_any_run_of_four():
    assert judge_probe("Hello!!!! there", strict=True).cause == "char_run"
    assert not judge_probe('{\n    "word": "Hello!!!"\n}', strict=True).degenerate


def test_a_finding_shows_its_evidence_and_the_threshold_can_move():
    text = "Hi" + "!" * 16
    (finding,) = judge_probe(text).findings
    assert str(finding) == "'!' repeated 16 times (char_run: 16, threshold 16)"
    assert not judge_probe(text, thresholds=Thresholds(char_run=17)).degenerate


def test_a_threshold_must_be_positive():
    with pytest.raises(ValueError, match="salad must be above 0"):
        Thresholds(salad=0)


def test_the_end_of_a_long_reply_is_read():
    thought = " ".join(THINKING) * 100
    assert judge_probe("", reasoning=thought + "G" * 16).cause == "char_run"


@pytest.mark.parametrize(
    ("text", "visible"),
    [
        ("<think>Hm.</think>\n\nHello", "Hello"),
        ("Hm.</think>Hello", "Hello"),
        ("\n<think>Hm, cut", ""),
        ("<think>a</think>Hel<think>b</think>lo", "Hello"),
        ("[THINK]Hm.[/THINK]Hello", "Hello"),
        ("<|channel|>analysis<|message|>Hm.<|end|><|channel|>final<|message|>Hello", "Hello"),
        ("Use a <think> tag.", "Use a <think> tag."),
    ],
)
def test_visible_text(text, visible):
    assert visible_text(text) == visible


def test_the_package_needs_only_the_standard_library():
    code = "import probed.detect as d; assert d.judge_probe('GGGG').degenerate"
    root = __file__.split("/tests/unit/")[0]
    subprocess.run([sys.executable, "-S", "-c", code], cwd=root, check=True)
