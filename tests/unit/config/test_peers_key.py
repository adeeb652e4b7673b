import pytest

from probed.config import ConfigError

TARGETS = "targets: {chat: {url: '127.0.0.1:1'}}\n"


@pytest.mark.parametrize(
    ("typed", "urls"),
    [
        ("", []),
        ("[]", []),
        ("GPU1, gpu2:80 gpu1", ["http://gpu1:9741", "http://gpu2:80"]),
        ("[9742, '[fd00::1]']", ["http://127.0.0.1:9742", "http://[fd00::1]:9741"]),
        (
            "['https://gpu1/probed/status/', 'gpu2/#top']",
            ["https://gpu1/probed", "http://gpu2:9741"],
        ),
    ],
)
def test_peers_as_people_type_them(read, typed, urls):
    assert list(read(f"{TARGETS}peers: {typed}").peers) == urls


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("[gpu1, 'http://me:hunter2@gpu2']", "entry 2: must hold no user"),
        ("['gpu1/?token=hunter2']", "entry 1: must hold no user"),
        ("['ftp://gpu1']", "must begin with http"),
        ("{gpu1: 'http://gpu1'}", "without names"),
        ("true", "not a URL"),
        (" ".join(f"gpu{n}" for n in range(101)), "more than 100"),
    ],
)
def test_a_mistake_is_named_and_no_secret_repeated(read, typed, said):
    with pytest.raises(ConfigError, match=said) as caught:
        read(f"{TARGETS}peers: {typed}")
    assert "hunter2" not in str(caught.value)
