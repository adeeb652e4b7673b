import pytest
from click.testing import CliRunner

from probed.cli.validate import validate
from probed.config import paths


@pytest.fixture
def run(tmp_path):
    def run(text):
        (tmp_path / "config.yaml").write_text(text)
        return CliRunner().invoke(validate, ["-c", str(tmp_path / "config.yaml")])

    return run


def test_a_valid_config(run):
    result = run("targets: {chat: {url: h}}")
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout.endswith("is valid: 1 target\n")


def test_an_invalid_config(run):
    result = run("targets: {chat: {url: h, timeout: soon, cooldwon: 1}}")
    assert (result.exit_code, result.stdout) == (3, "")
    assert "has 2 problems" in result.stderr


def test_a_missing_secret_is_one_warning(run):
    result = run("defaults: {url: h, api_key_env: PROBED_UNSET}\ntargets: {a: , b: }")
    assert result.exit_code == 0
    assert result.stderr.count("PROBED_UNSET is not set") == 1


def test_no_config(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "SYSTEM_CONFIG", tmp_path / "none")
    env = {"PROBED_CONFIG": None, "XDG_CONFIG_HOME": str(tmp_path)}
    result = CliRunner().invoke(validate, env=env)
    assert result.exit_code == 3
    assert "no config found" in result.stderr
