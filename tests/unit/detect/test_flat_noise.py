"""Noise from the start of the vocabulary, and sound replies that have no words either."""

import pytest

from probed.detect import judge_text
from probed.detect.garbage import flat_noise

NOISE = [
    '"00"(*#7#3###5-/)',
    "%14-$$",
    ",+#(&",
    "+<repo_name>",
    '<jupyter_code>"!<repo_name>!<issue_start><jupyter_start>+6)*&',
    "G&%A)#2;",
]
SOUND = r"""
    4 -0.5 1,234.50 $5-$10 $$-$$$ 15%-20% %14-%20 +$5(+10%) -$1,200(-3.5%) 12/31/2026 10:30:15
    +1(555)010-9999 (3+4)*2=14 5!/(3!*2!)=10 10%3=1 5&3=1 1.2.3 #FFAA00 "#FFAA00" "A" (B) B) **1.**
    **B)** **$5** **50%!** **"A"** **#1!** :-) >:( :') 8-) <3 $$2+2$$ $$(1+2)*3$$ $5!$ $-1$ <1%
    C6H12 CC(=C)C#C 1/2-1/2 C++ C# A&B ?! !!! ... .-/-... 5'11" *#06# *123*1# $A$1:$B$2 "$@" "$#"
    =A1&"-"&B1 #,##0.00;(#,##0.00) $#,##0 &#39;&#34; %20%3A%2F ("$5","10%") ('#1','#2') (()())
    ++>+++<-. <answer>4</answer> <final_answer>$4 <|begin_of_box|>50% 4<|im_end|> $4!<|im_end|>
    "<repo_name>" <repo_name> ^[0-9]+$ k#9$Tq&2!x%) A!=B&&C!=D !(A&&B) $1,000-$2,000/$3 (#1,#2)
"""


@pytest.mark.parametrize("text", NOISE)
def test_noise_is_salad(text):
    assert flat_noise(text).cause == judge_text(text).cause == "salad"


def test_a_few_tokens_are_enough():
    assert flat_noise(NOISE[0][:9] + "&")


@pytest.mark.parametrize("text", SOUND.split())
def test_a_sound_reply_passes_at_every_length(text):
    assert not any(flat_noise(text[:stop]) for stop in range(len(text) + 1))


def test_signs_among_words_pass():
    assert flat_noise("Oh, #$%&!") is None


@pytest.mark.parametrize("text", ["!@#$%&", "#$%&!", "!\"#$%&'()*+,-./", "!\"#$%&'()*+,-./0123"])
def test_a_list_of_signs_passes(text):
    assert not judge_text(text).degenerate
