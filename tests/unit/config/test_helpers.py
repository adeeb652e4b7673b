import os
from pathlib import Path

import pytest

from probed import config, text
from probed.config import SecretError, normalize_url, parse_duration, paths, read_secret


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("0.0.0.0", "http://127.0.0.1:80"),
        ("::", "http://[::1]:80"),
        ("2001:db8::1", "http://[2001:db8::1]:80"),
        ("gpu1", "http://gpu1:80"),
    ],
)
def test_a_listen_address_as_a_url(host, url):
    assert config.Address(host, 80).url == url


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("localhost:8080", "http://localhost:8080"),
        ("8080", "http://127.0.0.1:8080"),
        (" HTTPS://Host/Llm/v1/ ", "https://host/Llm"),
        ("http://h/v1/chat/completions", "http://h"),
        ("http://h:11434/api/chat", "http://h:11434"),
        ("http://h/api/v1", "http://h/api"),
        ("http://v1", "http://v1"),
        ("[::1]:8080/#/chat", "http://[::1]:8080"),
    ],
)
def test_urls(typed, url):
    assert normalize_url(typed) == url == normalize_url(url)


@pytest.mark.parametrize(
    "typed", ["", "http://", "http:/h", "http//h", "h:0", "a b", "[::1", "1.2.3", "a..b", "h\n/x"]
)
def test_bad_urls(typed):
    with pytest.raises(ValueError, match="not a valid URL"):
        normalize_url(typed)


@pytest.mark.parametrize(
    ("typed", "seconds"), [(5, 5), (1e-5, 1e-5), ("1h30m", 5400), ("2 Hours", 7200), (".5d", 43200)]
)
def test_durations(typed, seconds):
    assert parse_duration(typed) == seconds


def test_where_the_config_is_looked_for(tmp_path, monkeypatch):
    monkeypatch.delenv("PROBED_CONFIG", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(paths, "SYSTEM_CONFIG", tmp_path / "etc.yaml")
    assert config.find_config(None) is None
    for path in (tmp_path / "etc.yaml", tmp_path / "probed/config.yaml"):
        path.parent.mkdir(exist_ok=True)
        path.touch()
        assert config.find_config(None) == path
    monkeypatch.setenv("PROBED_CONFIG", "named")
    assert config.find_config(None) == Path("named")
    assert config.find_config(Path("given")) == Path("given")


def test_the_default_state_folder(monkeypatch):
    monkeypatch.delenv("STATE_DIRECTORY", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", "")
    for variable, value, expected in [
        ("HOME", "/home/op", "/home/op/.local/state/probed"),
        ("XDG_STATE_HOME", "/xdg", "/xdg/probed"),
        ("STATE_DIRECTORY", "/a:/b", "/a"),
    ]:
        monkeypatch.setenv(variable, value)
        assert config.default_state_dir() == Path(expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("marks", [0, 1, 2])
@pytest.mark.parametrize("ending", ["", "\r\n", "\r"])
def test_a_secret_as_editors_save_it(tmp_path, encoding, marks, ending):
    file = tmp_path / "key"
    file.write_bytes(("\ufeff" * marks + "geheim-ß" + ending).encode(encoding))
    assert read_secret(None, str(file)) == "geheim-ß"


def test_a_secret_is_read_anew_and_redacted(tmp_path, monkeypatch):
    file = tmp_path / "key"
    for secret, encoding in (("first-one", "utf-8-sig"), ("second-one", "utf-16")):
        file.write_text(secret + "\r\n", encoding)
        assert read_secret(None, str(file)) == secret
        assert text.redact(secret) == text.REDACTED
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    assert read_secret(None, str(tmp_path / "etc/key")) == "second-one"
    monkeypatch.setenv("LLAMA_KEY", " third-one ")
    assert read_secret("LLAMA_KEY", None) == "third-one"
    assert read_secret(None, None) is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda file: None, "No such file.*LoadCredential"),
        (Path.touch, "is empty"),
        (os.mkfifo, "plain file"),
        (lambda file: file.write_text("x" * 20_000), "plain file"),
        (lambda file: file.write_text("two\nlines"), "on one line"),
    ],
)
def test_a_bad_secret_file(tmp_path, make, message):
    make(tmp_path / "key")
    with pytest.raises(SecretError, match=message):
        read_secret(None, str(tmp_path / "key"))


@pytest.mark.parametrize(
    "names", [("hunter", None), ("A1B2C3D4E5F6HUNTER", None), (None, "/none/sk-hunter")]
)
def test_a_secret_in_place_of_its_name_is_not_repeated(names):
    with pytest.raises(SecretError) as caught:
        read_secret(*names)
    assert "hunter" not in str(caught.value).lower()
