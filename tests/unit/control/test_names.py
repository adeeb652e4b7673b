import re
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probed.control.systemd.names import NAME_MAX, escape, resolve_unit
from tests.support.waiting import require

TEMPLATE = "llama@{model}.service"
MAP = {"qwen*": "qwen.service", "*.gguf": TEMPLATE, "*": "other.service"}
HOSTILE = [
    *("qwen2.5:7b-instruct", "org/model", ".hidden", "../../ssh", "x.service ssh", "a@b", "-x"),
    *("*", "%n", "{model}", "a\\x2db", "$(reboot)", "a\nb", "模型", "/", "//a/", "'\""),
]


@pytest.mark.parametrize(
    ("unit", "model", "expected"),
    [
        ("llama.service", None, "llama.service"),
        ("llama.service", "any", "llama.service"),
        (TEMPLATE, "org/a-b:1", r"llama@org-a\x2db:1.service"),
        (TEMPLATE, None, None),
        (TEMPLATE, "", None),
        (TEMPLATE, "m" * 241, f"llama@{'m' * 241}.service"),
        (TEMPLATE, "m" * 242, None),
        (TEMPLATE, "-" * 61, None),
        (MAP, "qwen.gguf", "qwen.service"),
        (MAP, "phi.gguf", "llama@phi.gguf.service"),
        (MAP, "Qwen", "other.service"),
        (MAP, None, None),
        ({"qwen*": "qwen.service"}, "phi", None),
        ({"a": "one.service", "b": "one.service"}, None, "one.service"),
        ({"*": TEMPLATE}, None, None),
        ({}, None, None),
    ],
)
def test_resolve_unit(unit, model, expected):
    assert resolve_unit(unit, model) == expected


@pytest.mark.parametrize("text", [*HOSTILE, "".join(map(chr, range(1, 300)))])
def test_escape_agrees_with_systemd(text):
    require(shutil.which("systemd-escape"), "systemd-escape is not installed")
    assert escape(text) == subprocess.check_output(["systemd-escape", "--", text], text=True)[:-1]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from([*HOSTILE, "\0", "\ud800", "x" * 10**6]) | st.text(st.characters()))
def test_no_model_name_leaves_the_template(model):
    if name := resolve_unit(TEMPLATE, model):
        assert re.fullmatch(r"llama@[A-Za-z0-9:_.\\-]+\.service", name)
        assert len(name) <= NAME_MAX
