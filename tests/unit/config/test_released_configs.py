"""A config that a release showed or wrote still loads, and means what it meant then."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path

import pytest
import yaml

from probed.config import Address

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
            if getattr(value, field.name) != default_of(field)
        }
    if isinstance(value, Mapping):
        return {key: without_defaults(item) for key, item in value.items()}
    if isinstance(value, frozenset):
        return sorted(value)
    return list(map(without_defaults, value)) if isinstance(value, tuple | list) else value


def default_of(field):
    return field.default if field.default_factory is MISSING else field.default_factory()


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_released_config_means_the_same(read, tmp_path, monkeypatch, config):
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/probed")
    meant = json.loads(json.dumps(config["meant"]).replace("$FOLDER", str(tmp_path)))
    assert without_defaults(read(config["text"])) == meant
