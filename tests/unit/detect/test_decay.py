"""Replies that fall apart after a sound start, and the sound texts that resemble each kind."""

import base64
import random

import pytest

from probed.detect import LoopWatcher, Thresholds, judge_text
from probed.detect.decay import ends_in_equal_items
from probed.detect.recheck import recheck_reason

START = (
    "A good walk needs little planning. Choose a path that suits the slowest of you, look at the "
    "sky before you leave, and tell somebody at home when you expect to be back. Then set off. "
)
SENTENCE = (
    "we left the house before the sun was up and walked along the river until we came to the old "
    "mill where my uncle used to work and there we sat down on the wall to eat what we had brought "
    "with us while the dog ran after the ducks and nobody said a word because it was so early and "
    "so cold that all we could think of was the long way that still lay ahead of us that day "
)
GLUED = SENTENCE.replace(" ", "")
GLUED_PROSE = START.replace(" ", "") + "Bringsomethingwarmfortheevening,andalamp."
TURKISH = (
    "Madde 5. Taraflar arasında imzalanan işbu sözleşme kapsamında yüklenici tarafından sunulacak "
    "hizmetlerin ifası sırasında ortaya çıkabilecek gecikmelerden kaynaklanan zararların tazmini "
    "amacıyla işveren tarafından yapılacak yazılı bildirimin yükleniciye ulaşmasından itibaren "
    "otuz gün içerisinde gerekli ödemelerin yapılmaması halinde işveren sözleşmeyi feshedebilir."
)


def drawn(pieces, count, separator=""):
    return separator.join(random.Random(1).choices(pieces, k=count))


def words(count):
    """Different words, as from a dictionary."""
    syllables = [a + b for a in "bdfglmnprstv" for b in "aeiou"]
    every = [a + b + end for a in syllables for b in syllables for end in ("n", "ted", "ring")]
    return " ".join(random.Random(1).sample(every, count))


def numbered(*items):
    return "".join(f"{n}. {item}\n" for n, item in enumerate(items, 1))


def mutating(count):
    return drawn(["TIK"] * 6 + ["TIKS", "TK"], count)


DECAYED = {
    "chain": ("word_chain", START + "Pack " + words(60)),
    "chain with a full stop": ("word_chain", START + "Pack " + words(60) + ". Enjoy!"),
    "chain in a list": ("word_chain", START + "\n\n1. Rest.\n   - **Food**: " + words(150)),
    "chain from the first sentence": ("word_chain", "The way to a good walk is " + words(90)),
    "chain that recovers": ("word_chain", START + words(150) + ".\n\n" + SENTENCE + "."),
    "glued": ("lost_spaces", START + GLUED[:50] + " " + GLUED[50:95] + "."),
    "glued paragraph": ("lost_spaces", START + "\n\n" + GLUED_PROSE[:110]),
    "glued from the start": ("lost_spaces", GLUED_PROSE),
    "glued after a lead": ("lost_spaces", "Here are some tips:\n\n" + GLUED_PROSE),
    "chain in the first item": ("word_chain", "Tips:\n\n1. **Food**: Pack " + words(300)),
    "chain after keywords": ("word_chain", f"Tags: {words(70)}\n\n{START}Pack {words(60)}"),
    "loop after a tag": ("loop", "Use a <td> tag. " + "I am sorry. " * 15),
    "equal calls": ("line_run", "get_weather(city='Paris')\n" * 9),
    "glued with commas": ("lost_spaces", START + GLUED.replace("and", ",and")),
    "mutating": ("mutating_loop", START + mutating(70)),
    "mutating, then closed": ("mutating_loop", START + mutating(90) + ". I hope that helps."),
    "mutating with spaces": ("mutating_loop", START + drawn(["tik "] * 3 + ["tiks "], 150)),
    "white space": ("blank_run", START + " " * 900 + "\t" * 900 + "&nbsp;"),
}
SOUND = {
    "turkish": TURKISH,
    "not english": START + words(200).replace("ted", "ta").replace("ring", "ssa"),
    "keywords in json": f'{{"summary": "{START}", "keywords": "{words(200)}"}}',
    "keywords in an item": "Tags:\n\n1. **Food**: " + words(300),
    "inline without spaces": "It becomes " + GLUED + ".",
    "sentences without spaces": "Here it is without the spaces:\n\n" + GLUED_PROSE,
    "deciphered": START + "That gives:\n\n" + GLUED,
    "moves": "The path through the maze is " + drawn(["RRRR", "DDDD", "RRRRRR", "DD"], 60),
    "collagen": START + "It has the sequence " + drawn(["GPP"] * 4 + ["GPA", "GPQ"], 80),
    "a few equal calls": "roll_dice(sides=6)\n" * 5,
    "equal answers": numbered("John", "London", "Engineer", *["Information not provided"] * 6),
    "run-on sentence": START + SENTENCE,
    "keywords": "Here are the keywords:\n\n" + words(600),
    "bare keywords": words(600),
    "keywords in paragraphs": "Here they are.\n\n"
    + (words(400)[:1500] + "\n\n")
    + words(500)[1500:],
    "keywords after prose": START + "\n\n**Keywords:** " + words(70),
    "picture prompt": START + 'Try "' + words(70) + '"',
    "commas": START + words(300).replace(" ", ", "),
    "one a line": START + words(300).replace(" ", "\n"),
    "hashtags": START + "#" + words(300).replace(" ", " #"),
    "names": START + words(300).title(),
    "fenced words": START + "\n```\n" + words(600) + "\n```",
    "thai": START + " ".join(drawn("กขคงจฉชซญดตถทนบปผพมยรลวสห", 900)[n::90] for n in range(90)),
    "chinese": START + drawn([chr(0x4E00 + n) for n in range(900)], 900),
    "latex": START + " ".join("\\" + word for word in words(200).split()),
    "spaces taken out": "Here it is without spaces:\n\n"
    + GLUED
    + "\n\n"
    + GLUED[::-1]
    + GLUED[9:99],
    "german": START
    + "Donaudampfschifffahrtselektrizitätenhauptbetriebswerkbauunterbeamtengesellschaft"
    " Rindfleischetikettierungsüberwachungsaufgabenübertragungsgesetz",
    "finnish": START + "lentokonesuihkuturbiinimoottoriapumekaanikkoaliupseerioppilas "
    "kolmivaihekilowattituntimittari epäjärjestelmällisyydellänsäkään",
    "long words": START + "Try pneumonoultramicroscopicsilicovolcanoconiosis, hyperventilating, "
    "antidisestablishmentarianism and floccinaucinihilipilification.",
    "address": START + "See https://example.org/" + GLUED,
    "inline code": START + f"Call `{GLUED}`.",
    "cipher": START + drawn("abcdefghijklmnopqrstuvwxyz", 900),
    "protein": START + drawn("acdefghiklmnpqrstvwy", 900),
    "dna": START + drawn("acgt", 900),
    "dna repeats": START + drawn(["CAG"] * 6 + ["CAA", "CCG"], 300),
    "coin": START + drawn("HT", 900),
    "digits": START + drawn(["142857", "14285"], 100),
    "smiles": START + drawn(["CC(=O)N", "CC(C)N", "C(=O)O"], 100),
    "picture": START
    + base64.b64encode(bytes(range(90)) + drawn(["abc", "abd"], 200).encode()).decode(),
    "labels": "The tags:\n" + drawn(["O"] * 5 + ["LOC"], 400, " ") + " PER",
    "asked-for pattern": "The word is:\n\n" + mutating(150),
    "answer key": numbered("True", "False", "Maybe", *["True"] * 9),
    "form": numbered("Oak", "Ash", "Elm", *["[Your tree]"] * 7),
    "winners": numbered("Ajax", "Porto", "Ajax", "Lyon", "Porto", *["Ajax"] * 6),
    "copies on request": numbered(*["Willow"] * 9),
    "equal headings": numbered("Oak", "Ash", "Elm", *(f"Willow\n{w}" for w in words(7).split())),
    "padded cell": "| a | b" + " " * 1500 + "|",
}


def rules(text, **options):
    return [finding.rule for finding in judge_text(text, **options).findings if finding.cause]


@pytest.mark.parametrize("finish_reason", [None, "stop", "length"])
@pytest.mark.parametrize("name", DECAYED)
def test_decay_is_found(name, finish_reason):
    rule, text = DECAYED[name]
    assert rule in rules(text, finish_reason=finish_reason)


@pytest.mark.parametrize("finish_reason", [None, "stop"])
@pytest.mark.parametrize("name", sorted(SOUND.keys() - {"labels"}))
def test_its_sound_twins_pass_whole_and_streamed(name, finish_reason):
    assert rules(SOUND[name], finish_reason=finish_reason) == []
    assert LoopWatcher().feed(SOUND[name]) is None


def test_a_row_of_labels_is_no_mutating_loop():
    assert "mutating_loop" not in rules(SOUND["labels"])


def test_a_list_of_words_that_runs_into_the_token_limit_is_a_chain():
    assert rules(SOUND["bare keywords"], finish_reason="length") == ["word_chain"]


def test_thinking_that_leads_to_an_answer_is_excused():
    thought = DECAYED["chain"][1]
    assert rules(f"<think>{thought}</think>It is four.") == []
    assert rules(f"<think>{thought}") == ["word_chain"]


@pytest.mark.parametrize("name", ["chain", "glued", "mutating"])
def test_the_thresholds_can_move_and_code_is_exempt(name):
    lenient = Thresholds(chain_chars=900, glued_chars=900, mutating_chars=900)
    assert rules(DECAYED[name][1], thresholds=lenient) == []
    assert rules(DECAYED[name][1], profile="code") == []


@pytest.mark.parametrize(
    ("rule", "short", "long"),
    [("word_chain", words(150), words(250)), ("mutating_loop", mutating(150), mutating(330))],
    ids=["chain", "mutating"],
)
def test_a_stream_is_cut_only_when_the_decay_goes_on(rule, short, long):
    assert LoopWatcher().feed(START + short) is None
    assert LoopWatcher().feed(START + long).rule == rule
    assert LoopWatcher().feed(START + "\n```\n" + long) is None


def test_equal_items_only_bring_a_recheck():
    text = numbered("Nile", "Rhine", "Volga", *["Danube"] * 9)
    assert (rules(text), recheck_reason(text)) == ([], "echo")
    twins = ("answer key", "form", "winners", "copies on request", "equal headings")
    assert not any(ends_in_equal_items(SOUND[name]) for name in twins)
