"""`probed status` for several boxes, and for a script."""

import json
import re
import time
from types import SimpleNamespace

import pytest

from probed.cli.boxes import only
from probed.model.status import State
from tests.support.boxes import status_of
from tests.support.fake_servers.http import HttpServer, Response, in_thread
from tests.support.ports import free_port
from tests.unit.cli.daily.shell import probed
from tests.unit.web.fake_backend import TOKEN, broken, healthy


@pytest.fixture
def other():
    status = status_of(broken("code", since=time.time() - 7210), host="gpu2\x1b[2J")
    with in_thread(HttpServer({"/status": Response(status)})) as other:
        yield other


@pytest.fixture
def down():
    return f"127.0.0.1:{free_port()}"


def cells(result):
    return [re.split(r"  +", line)[:4] for line in result.stdout.splitlines()[:4]]


def test_all_and_several_urls_give_one_table_and_send_no_token(url, backend, other, down):
    backend.peers.configure([other.url, f"http://{down}"])
    for flags in (["--all"], ["--url", url, "--url", down, "--url", other.url]):
        result = probed("status", *flags, PROBED_TOKEN=TOKEN)
        assert cells(result) == [
            ["HOST", "TARGET", "STATE", "SINCE"],
            ["gpu2\\x1b[2J", "code", "unhealthy", "2h ago"],
            [down, "-", "no_answer", "-"],
            ["gpu1", "chat", "healthy", "-"],
        ]
        assert result.exit_code == 0
        checked = probed("status", *flags, "--check", "--json")
        assert (checked.exit_code, json.loads(checked.stdout)["level"]) == (1, "attention")
    assert not any("authorization" in request.headers for request in other.requests)


def test_a_name_narrows_the_table_but_hides_no_silent_box(url, other, down):
    both = ["--check", "--url", url, "--url", other.url]
    assert probed("status", "chat", *both).exit_code == 0
    assert probed("status", "chat", *both, "--url", down).exit_code == 1
    assert probed("status", "nope", *both).exit_code == 3


@pytest.mark.parametrize("flags", [(), ("--all",), ("--json",)])
def test_check(url, backend, flags):
    def code():
        return probed("status", "--check", *flags).exit_code

    assert code() == 0
    backend.change("chat", state=State.SUSPECT)
    assert code() == 4
    backend.change("chat", state=State.UNHEALTHY)
    assert code() == 1
    backend.targets["code"] = healthy("code")
    assert probed("status", "code", "--check", *flags).exit_code == 0
    backend.change("chat", state=State.HEALTHY)
    backend.problems = ("the disk is full",)
    assert code() == 1
    backend.problems, backend.is_alive = (), False
    assert code() == 1


def test_with_this_probed_down_the_peers_are_still_shown(tmp_path, other, down):
    config = tmp_path / "c.yaml"
    config.write_text(f"listen: {down}\npeers: {other.url}\ntargets: {{chat: '127.0.0.1:1'}}")
    result = probed("status", "--all", "-c", config)
    assert [row[2] for row in cells(result)[1:3]] == ["unhealthy", "no_answer"]
    assert result.exit_code == 2
    assert probed("status", "--url", down, "--url", f"{down}/b").exit_code == 2
    other.routes["*"] = Response("<html>")
    assert probed("status", "--url", down, "--url", f"{other.url}/b").exit_code == 2


def test_check_with_watch_ends_when_not_all_is_well(url, backend, monkeypatch):
    def sleep(_):
        backend.change("chat", state=State.GAVE_UP)

    monkeypatch.setattr("probed.cli.status.time", SimpleNamespace(sleep=sleep))
    result = probed("status", "--all", "--watch", "--check", "--json")
    assert [json.loads(line)["ok"] for line in result.stdout.splitlines()] == [True, False]
    assert result.exit_code == 1


@pytest.mark.parametrize("command", ["pause chat", "status --all"])
def test_a_second_url_is_never_silently_dropped(url, backend, down, command):
    result = probed(*command.split(), "--url", down, "--url", url)
    assert (result.exit_code, backend.calls) == (3, [])
    assert "one --url" in result.stderr


def test_a_name_that_a_long_list_may_hide_is_not_taken_to_be_well():
    rows = [
        {"target": "chat", "state": "healthy", "level": "well"},
        {"target": None, "state": "more", "level": "well"},
    ]
    assert [only([name], {"rows": rows})["ok"] for name in ("chat", "typo")] == [True, False]
