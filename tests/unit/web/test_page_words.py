from importlib.resources import files

import pytest

from probed.model.causes import _IN_WORDS


@pytest.mark.parametrize(("cause", "words"), _IN_WORDS.items())
def test_the_page_names_a_cause_as_the_daemon_does(cause, words):
    assert f'{cause}: "{words}",' in files("probed.web").joinpath("static/words.js").read_text()
