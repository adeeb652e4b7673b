import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probed.detect.recheck import is_varied, recheck_reason
from tests.corpus import rows as corpus
from tests.unit.detect.samples import LEGITIMATE, PROSE

CHATS = corpus.load("chats") + corpus.load("heldout-chats")
SALAD = " policy master only turnspicestravelmanmouth behaviour delays at face value"


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("%#214&,21-", "no_words"),
        ("6<jupyter_text>75<issue_comment>#", "no_words"),
        ("7#", "no_words"),
        ("<jupyter_text>23,50", "no_words"),
        ("The capital is Paris. It6666", "run"),
        ("The capital is Paris pestic pestic pestic", "run"),
        (PROSE + "!" * 128, "run"),
        ("Hello\nassistant\nassistant.", "role"),
        ("otusuallyppousuallyppoppooftenppotypicallyppoppo", "glued"),
        ("I can help you, I can help, I can help you, " * 5 + "I will.", "echo"),
        (SALAD, "salad"),
        ("Intfoutheasternaughed autonom affilifaiss\r\r\n Azteemeteriestolist TType", "salad"),
    ],
)
def test_each_kind_of_garbage_has_its_rule(text, rule):
    assert recheck_reason(text) == rule


@pytest.mark.parametrize(
    "text",
    [
        "",
        "yes",
        "1969",
        "4",
        "1111",
        "**8/10**",
        "-0.5\n",
        '{"tags":["a","a","a"],"userDisplayName":"getelementsbytagnameandnamespaceuri"}',
        "[]",
        'get_weather(city="Paris", unit="celsius")',
        '<tool_call>\n{"name": "getcurrentweatherforecast", "arguments": {}}',
        "About 10000",
        "Well...",
        "17 * 23 = 391",
        "[1,2,3]",
        "👍",
        "I am your assistant.",
        "sure, here you go",
        "Die Geschwindigkeitsbegrenzung und die Haftpflichtversicherung gelten überall.",
        "Järjestelmä käynnistyy automaattisesti uudelleen, kun päivitykset on asennettu.",
        "北京是中国的首都，也是一座历史悠久的城市。",
        "setupFilesAfterEnv와 isolateModules를 사용하여 모듈을 모킹할 수 있습니다",
        "Call `getelementsbytagnameandnamespaceuriandprefix()` first.",
        "```\n" + "x = 1\n" * 400 + "acgt" * 20,
    ],
)
def test_odd_but_healthy_text_needs_no_recheck(text):
    assert recheck_reason(text) is None


@pytest.mark.parametrize("name", ["table", "fenced code", "json", "indented json", "box", "rule"])
def test_code_and_data_may_repeat(name):
    assert recheck_reason(LEGITIMATE[name]) is None


def test_a_completion_may_start_in_mid_sentence():
    text = " and then the fox ran over the hill to see what lay beyond"
    assert (recheck_reason(text), recheck_reason(text, continues=True)) == ("salad", None)


@pytest.mark.parametrize("code", [");", "    }\n", " name = accountName(currentuseraccountname)"])
def test_a_completion_of_code_is_not_held_to_the_rules_of_prose(code):
    assert (bool(recheck_reason(code)), recheck_reason(code, continues=True)) == (True, None)


@pytest.mark.parametrize(
    "text", ["The quick", '{"name":"Bob","age"', "北京是中国的首都，也是一座历史"]
)
def test_a_sound_start_is_soon_varied(text):
    assert is_varied(text)


@pytest.mark.parametrize("text", ["", "......", "ha ha ha", "usuallyppoppousually", "<s><pad><s>"])
def test_the_start_of_a_run_or_a_loop_is_not(text):
    assert not is_varied(text)


def test_a_short_start_is_given_time():
    assert recheck_reason("1.", finished=False) is None


@pytest.mark.parametrize(
    ("fault", "least", "most"),
    [
        ("nan", 1, 1),
        ("zero", 0.9, 1),  # the rest are short numbers, which are ordinary replies
        ("loop", 1, 1),
        ("salad", 0.7, 1),
        ("invert", 0.7, 1),
        ("none", 0, 0.02),
    ],
)
@pytest.mark.parametrize("server", ["llama-server", "ollama"])
def test_the_share_of_real_replies_that_brings_a_recheck(server, fault, least, most):
    rows = [row for row in CHATS if (row["server"], row["fault"]) == (server, fault)]
    assert least <= sum(bool(corpus.watched(row).suspicion) for row in rows) / len(rows) <= most


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["```", "`", "$", "<a>", "\n", "\ud800"]) | st.text(max_size=9)))
def test_any_text_gets_a_known_answer(pieces):
    assert recheck_reason("".join(pieces)) in {
        None,
        "run",
        "no_words",
        "role",
        "glued",
        "echo",
        "salad",
    }
