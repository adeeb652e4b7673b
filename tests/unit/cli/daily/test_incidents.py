import asyncio
import json

import pytest
from markdown_it import MarkdownIt

from probed.model.units import Outcome
from probed.store import Store
from tests.support.ports import free_port
from tests.unit.cli.daily.shell import probed
from tests.unit.web.fake_backend import TOKEN, incident, serving

BREAKOUTS = [
    "```\n# Heading\n@everyone <img src=x>",
    "`````` [link](http://example.org) ``",
    "` @everyone `",
    "\r~~~\u2028</code></pre>\x1b[2J\ud800",
    "ends in a backslash \\",
]


def test_the_list_and_one_in_full(url, backend):
    assert probed("incidents").stdout.startswith("No restarts on record.")
    backend.records = [incident("a1b2"), incident("c3d4", "code", recover_s=None, evidence={})]
    _, first, second = map(str.split, probed("incidents").stdout.splitlines())
    assert first[0] == "a1b2"
    assert " ".join(first).endswith("chat one character over and over restart cured 41s")
    assert second[-1] == "-"
    shown = probed("incidents", "a1").stdout
    for words in ("3 probes in a row", 'reply: "GGGG', "Say hello", "slot released", "44.0"):
        assert words in shown
    assert "c3d4" in probed("incidents", "--markdown", "--target", "code").stdout
    assert json.loads(probed("incidents", "c3", "--json").stdout)["target"] == "code"
    assert len(json.loads(probed("incidents", "--json", "-n", 1).stdout)["incidents"]) == 1
    assert probed("incidents", "zz").exit_code == 3


@pytest.mark.parametrize("said", BREAKOUTS, ids=ascii)
def test_model_text_cannot_break_out(url, backend, said):
    def outside_code(text):
        backend.records = [incident(said=text, model=text, server_version=text, unit=text)]
        assert probed("incidents", "a1").stdout.replace("\n", "").isprintable()
        tokens = MarkdownIt().parse(probed("incidents", "a1", "--markdown").stdout)
        leaves = [leaf for token in tokens for leaf in token.children or [token]]
        return [
            (leaf.type, leaf.type in ("fence", "code_inline") or leaf.content) for leaf in leaves
        ]

    assert outside_code(said) == outside_code("harmless")


def test_without_the_token_it_says_what_is_missing(backend):
    backend.records = [incident()]
    with serving(backend, "0.0.0.0") as url:
        result = probed("incidents", "a1", "--url", url)
    assert "char_run" in result.stdout
    assert "hidden" in result.stderr


def test_with_no_daemon_it_reads_the_store_and_removes_secrets(tmp_path):
    async def save():
        store = Store.open(tmp_path / "own", retention_s=86400)
        store.save_incident(incident(said="echoes key-from-the-config and --api-key their-own"))
        await store.close()

    config = tmp_path / "c.yaml"
    config.write_text(
        f"listen: {free_port()}\nstate_dir: {tmp_path / 'own'}\n"
        "targets:\n  chat: {url: '127.0.0.1:1', api_key_env: KEY}\n"
    )
    assert probed("incidents", "-c", config).exit_code == 2
    asyncio.run(save())
    assert "a1b2c3" in probed("incidents", "-c", config).stdout
    result = probed("incidents", "a1", "--markdown", "-c", config, KEY="key-from-the-config")
    assert "not answering" in result.stderr
    assert "echoes [redacted] and --api-key [redacted]" in result.stdout
    assert "their-own" not in result.stdout
    assert "key-from-the-config" not in result.stdout
    assert probed("incidents", "zz", "-c", config).exit_code == 3
    elsewhere = probed("incidents", "-c", config, "--url", f"127.0.0.1:{free_port()}")
    assert elsewhere.exit_code == 2


def test_journals_and_command_lines_need_the_token(backend):
    line = "llama-server -hft abcdefgh --port 8080"
    unit = {
        "ExecStart": line,
        "Description": line,
        "Result": "exit",
        "Container": {"Command": line},
    }
    backend.records = [incident(evidence={"journal": ["my prompt", line], "unit": unit})]
    with serving(backend) as url:
        for arguments in (["a1"], ["--json"], ["--markdown"]):
            open_to_all = probed("incidents", *arguments, "--url", url)
            assert "exit" in open_to_all.stdout and "command line are hidden" in open_to_all.stderr
            assert "my prompt" not in open_to_all.stdout and "8080" not in open_to_all.stdout
            whole = probed("incidents", *arguments, "--url", url, PROBED_TOKEN=TOKEN).stdout
            assert "8080" in whole and "abcdefgh" not in whole
            assert ("my prompt" in whole) == (arguments != ["--markdown"])


@pytest.mark.parametrize("where", [None, {"journal_index": 0}, {"line": "raw error"}])
def test_markdown_holds_no_log_that_an_earlier_release_stored(backend, where):
    evidence = {"journal": ["raw prompt"], "kernel": ["raw Xid"], "unit": {"Result": "signal"}}
    if where:
        evidence["server_error"] = {"kind": "gpu_memory", "advice": "", **where}
    failed = {"outcome": Outcome.FAILED, "outcome_detail": 'exited with 1: "raw output"'}
    backend.records = [incident(evidence=evidence, unit="restart_command", **failed)]
    with serving(backend) as url:
        whole = probed("incidents", "a1", "--url", url, PROBED_TOKEN=TOKEN).stdout
        shared = probed("incidents", "a1", "--markdown", "--url", url, PROBED_TOKEN=TOKEN).stdout
    assert all(f"raw {each}" in whole for each in ("prompt", "Xid", "output"))
    assert "raw " not in shared
    assert "Result: signal" in shared and "could not restart" in shared
    assert ("ran out of GPU memory" in shared) == bool(where)
