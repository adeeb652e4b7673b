from importlib.resources import files
from pathlib import Path

import pytest

from probed.model.causes import _IN_WORDS
from probed.model.probes import Warn
from probed.model.units import Hold


@pytest.mark.parametrize(("cause", "words"), _IN_WORDS.items())
def test_the_page_names_a_cause_as_the_daemon_does(cause, words):
    assert f'{cause}: "{words}",' in files("probed.web").joinpath("static/words.js").read_text()


@pytest.mark.parametrize("hold", Hold)
def test_the_page_and_the_manual_explain_every_hold(hold):
    assert f'  {hold}: "' in files("probed.web").joinpath("static/words.js").read_text()
    assert f"| `{hold}` |" in (Path(__file__).parents[3] / "docs/recovery.md").read_text()


@pytest.mark.parametrize("warning", Warn)
def test_the_page_has_words_for_every_warning(warning):
    script = files("probed.web").joinpath("static/words.js").read_text()
    assert f'  {warning}: "' in script.partition("const WARNINGS")[2]
