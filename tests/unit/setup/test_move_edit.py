"""The config's text after `proxy add`, and after `proxy remove`."""

import json

import pytest

from probed.config import Address
from probed.setup import SetupError
from probed.setup.move.edit import Addresses, edited

OLD, NEW = "http://127.0.0.1:11434", "http://127.0.0.1:11435"
ADD = {"chat": Addresses(NEW, Address("127.0.0.1", 11434))}
REMOVE = {"chat": Addresses(OLD, None)}


def edit(text, changes):
    return edited(text.encode(errors="surrogateescape"), changes).decode(errors="surrogateescape")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            f"# {OLD}\ntargets:\n   chat:  # é\n      url:  {OLD}  # url: x\n\n      # \udcff\n",
            f"# {OLD}\ntargets:\n   chat:  # é\n      url:  {NEW}  # url: x\n"
            "      proxy: 127.0.0.1:11434\n\n      # \udcff\n",
        ),
        (
            f"\ufefftargets:\r\n  chat:\r\n    unit: a\r\n    url: '{OLD}'",
            f"\ufefftargets:\r\n  chat:\r\n    unit: a\r\n    url: '{NEW}'\r\n"
            "    proxy: '127.0.0.1:11434'",
        ),
        (
            f"\ufefftargets: {{é: {{url: ':1'}}, chat: {{url: {OLD}, unit: a}}}}",
            f"\ufefftargets: {{é: {{url: ':1'}}, "
            f"chat: {{url: {NEW}, proxy: 127.0.0.1:11434, unit: a}}}}",
        ),
        (
            json.dumps({"targets": {"chat": {"url": OLD}}}),
            json.dumps({"targets": {"chat": {"url": NEW, "proxy": "127.0.0.1:11434"}}}),
        ),
    ],
)
def test_only_the_two_keys_change_and_remove_restores_every_byte(before, after):
    assert edit(before, ADD) == after
    assert edit(after, ADD) == after
    assert edit(after, REMOVE) == before


@pytest.mark.parametrize(
    ("before", "changes", "after"),
    [
        (f"chat: {OLD} # a", ADD, f'chat: {{url: "{NEW}", proxy: "127.0.0.1:11434"}} # a'),
        (
            f"chat:\n    proxy:  # later\n    url: {OLD}",
            ADD,
            f"chat:\n    proxy: 127.0.0.1:11434  # later\n    url: {NEW}",
        ),
        (
            "chat:\n    url: [::1]:11434",
            {"chat": Addresses(NEW, Address("::", 11434))},
            f'chat:\n    url: {NEW}\n    proxy: "[::]:11434"',
        ),
        (f"chat: {{proxy: 11434, url: {NEW}}}", REMOVE, f"chat: {{url: {OLD}}}"),
        (
            f"chat:\n    proxy: 11434  # a\n    url: {NEW}",
            REMOVE,
            f"chat:\n    # a\n    url: {OLD}",
        ),
        (
            f"chat:\n    url: {NEW}\ndefaults: {{proxy: 11434}}",
            REMOVE,
            f"chat:\n    url: {OLD}\n    proxy: null\ndefaults: {{proxy: 11434}}",
        ),
    ],
)
def test_other_ways_to_write_a_target(before, changes, after):
    assert edit(f"targets:\n  {before}\n", changes) == f"targets:\n  {after}\n"


def test_targets_that_share_a_server_move_together():
    before = f"targets:\n  chat:\n    url: {OLD}\n  code: {OLD}\n"
    after = edit(before, ADD | {"code": Addresses(NEW, None)})
    assert (
        after == f"targets:\n  chat:\n    url: {NEW}\n    proxy: 127.0.0.1:11434\n  code: {NEW}\n"
    )
    assert edit(after, {"code": Addresses(OLD, None)} | REMOVE) == before


@pytest.mark.parametrize(
    "data",
    [
        f"targets:\n  chat: &a {{url: {OLD}}}\n  code: *a\n".encode(),
        f"defaults: {{url: {OLD}}}\ntargets:\n  chat: {{unit: a}}\n".encode(),
        f"targets:\n  chat:\n    url: {OLD}\n".encode("utf-16"),
    ],
)
def test_an_edit_that_would_change_more_or_less_is_refused(data):
    with pytest.raises(SetupError, match="`url` of chat"):
        edited(data, ADD)


BEHIND = f"url: {NEW}, proxy: 11434"
OTHER = "b: {url: ':1', proxy: 2}"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            f"targets:\n  chat:\n    fallback: box2:80\n    url: {NEW}\n    proxy: 11434\n"
            "    end_loops: true\n    tool_probe: true\n",
            f"targets:\n  chat:\n    url: {OLD}\n    tool_probe: true\n",
        ),
        (
            f"defaults: {{end_loops: on}}\ntargets: {{chat: {{{BEHIND}, end_loops: on}}}}",
            f"defaults: {{}}\ntargets: {{chat: {{url: {OLD}}}}}",
        ),
        (
            f"defaults: {{fallback: ':3'}}\ntargets: {{chat: {{{BEHIND}, fallback: 4}}, {OTHER}}}",
            f"defaults: {{fallback: ':3'}}\ntargets: {{chat: {{url: {OLD}}}, {OTHER}}}",
        ),
    ],
)
def test_the_keys_that_need_the_proxy_leave_with_it_and_only_then(before, after):
    assert edit(before, REMOVE) == after
    moved = {"chat": Addresses("http://127.0.0.1:11436", Address("127.0.0.1", 11434))}
    assert edit(before, moved) == before.replace("11435", "11436")


def test_a_spare_that_another_target_shares_by_an_anchor_is_left_to_a_person():
    text = (
        "x-spare: &spare {fallback: ':3'}\n"
        f"targets: {{chat: {{<<: *spare, {BEHIND}}}, b: {{<<: *spare, url: ':1', proxy: 2}}}}"
    )
    with pytest.raises(SetupError, match="`fallback` of chat"):
        edit(text, REMOVE)
