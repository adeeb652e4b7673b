import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probed.detect import detect_repeat_token, longest_repeat_run, repetition_ratio
from tests.unit.detect.direct import direct_line_run, direct_ratio, direct_repeat_token

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=400)
pieces = st.text("ab \n", max_size=30)
repetitive = st.builds(
    lambda head, unit, copies, tail: head + unit * copies + tail,
    pieces,
    pieces
    | st.builds(lambda unit, n: unit * n + "c", st.text("ab", max_size=5), st.integers(0, 70)),
    st.integers(0, 19),
    st.text("ab", max_size=2),
)


@seeded
@given(repetitive)
def test_repeat_token_equals_the_direct_reading(text):
    assert detect_repeat_token(text) == direct_repeat_token(text)


@seeded
@given(repetitive, st.integers(0, 6), st.integers(0, 600), st.integers(0, 60), st.floats(-2, 5))
def test_repeat_token_equals_the_direct_reading_with_any_settings(text, base, window, cut, scale):
    arguments = (text, base, window, cut, scale)
    assert detect_repeat_token(*arguments) == direct_repeat_token(*arguments)


@pytest.mark.parametrize(
    ("length", "needed"), [(1, 17), (2, 11), (6, 7), (12, 6), (13, 5), (250, 5)]
)
def test_longer_units_need_fewer_copies(length, needed):
    unit = "".join(chr(0x4E00 + i) for i in range(length))
    assert detect_repeat_token("Start " + unit * needed)
    assert not detect_repeat_token("Start " + unit * (needed - 1))


def test_a_unit_beyond_half_the_window_is_not_seen():
    assert not detect_repeat_token("".join(chr(0x4E00 + i) for i in range(251)) * 9)


@seeded
@given(repetitive, st.integers(1, 4))
def test_ratio_and_line_run_equal_the_direct_reading(text, n):
    assert repetition_ratio(text, n) == direct_ratio(text, n)
    assert longest_repeat_run(text) == direct_line_run(text)


def test_ratio_needs_twice_n_words():
    assert repetition_ratio("a a a a a") == 0
    assert repetition_ratio("a a a a a a") == 0.75
    with pytest.raises(ValueError, match="n must be at least 1"):
        repetition_ratio("a", 0)


def test_line_run_strips_and_skips_blank_lines():
    assert longest_repeat_run("a\n\n a \r\na\nb\na") == 3
    assert longest_repeat_run("") == 1
