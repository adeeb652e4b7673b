"""A config that a release showed or wrote still loads, and means what it meant then."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path

import pytest
import yaml

from probed.config import Address

# The records leave out a key that had the default of its day.
FORMER_DEFAULTS = {"when_unreachable": "hold", "recall_tokens": 0}
CONFIGS = {
    f"{file.stem}: {source}": config
    for file in sorted(Path(__file__).with_name("released").glob("*.yaml"))
    for source, config in yaml.safe_load(file.read_text()).items()
}


def without_defaults(value):
    """Settings as plain values. tests/unit/test_released.py checks the defaults themselves."""
    if isinstance(value, Address | Path):
        return str(value)
    if is_dataclass(value):
        return {
            field.name: without_defaults(getattr(value, field.name))
            for field in fields(value)
            if getattr(value, field.name) not in defaults_of(field)
        }
    if isinstance(value, Mapping):
        return {key: without_defaults(item) for key, item in value.items()}
    if isinstance(value, frozenset):
        return sorted(value)
    return list(map(without_defaults, value)) if isinstance(value, tuple | list) else value


def defaults_of(field):
    default = field.default if field.default_factory is MISSING else field.default_factory()
    return [default, FORMER_DEFAULTS.get(field.name, default)]


def without_exit(target):
    """`restart_on: [exit]` asked for what is now always done."""
    if words := [word for word in target.pop("restart_on", ()) if word != "exit"]:
        target["restart_on"] = words


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_released_config_means_the_same(read, tmp_path, monkeypatch, config):
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/probed")
    meant = json.loads(json.dumps(config["meant"]).replace("$FOLDER", str(tmp_path)))
    for target in meant["targets"].values():
        without_exit(target)
    assert without_defaults(read(config["text"])) == meant
