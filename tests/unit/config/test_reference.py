"""The reference and the example name every key, with its true default."""

import re
from dataclasses import MISSING
from pathlib import Path

import pytest
import yaml

from probed.config import Fleet, Receiver, Settings, Target
from probed.config.loader import keys_of, load
from probed.detect import Thresholds

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "config.example.yaml"
CLASSES = {
    "Top level": Settings,
    "Targets": Target,
    "Thresholds": Thresholds,
    "Receivers": Receiver,
    "Fleet": Fleet,
}
SECTIONS = {"defaults", "targets", "notify", "fleet", "thresholds"}


def all_keys(cls):
    return {*keys_of(cls), "defaults"} if cls is Settings else set(keys_of(cls))


@pytest.mark.parametrize(("heading", "cls"), CLASSES.items())
def test_the_reference(heading, cls):
    page = (ROOT / "docs/configuration.md").read_text()
    part = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = dict(re.findall(r"(?m)^\| `(\w+)` \| `?(.*?)`? \|", part))
    assert set(rows) == all_keys(cls)
    for name in rows.keys() - SECTIONS - {"state_dir"}:
        key, said = keys_of(cls)[name], rows[name]
        if said == "required":
            assert key.default is MISSING, name
        else:
            value = None if said == "none" else yaml.load(said, yaml.BaseLoader)
            assert key.read(value, ROOT) == key.default, name


def test_the_example_loads():
    assert load(EXAMPLE).targets["chat"].unit == "llama.service"


def test_the_example_shows_every_key_with_its_default():
    text = re.sub(r"(?m)^( *)# ( *(- )?[a-z_]+:( |$))", r"\1\2", EXAMPLE.read_text())
    top = yaml.load(text, yaml.BaseLoader)
    shown = {
        Settings: top,
        Target: top["targets"]["chat"],
        Receiver: top["notify"][0],
        Fleet: top["fleet"],
    }
    for cls, section in shown.items():
        assert set(section) == all_keys(cls)
        for name in section.keys() - SECTIONS:
            key = keys_of(cls)[name]
            value = key.read(section[name], ROOT)
            assert key.default in (MISSING, None, ()) or value == key.default, name
