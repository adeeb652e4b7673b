"""What may be kept of a server's log. "Quokka" marks a user's text.

The lines that tell of llama-server's and Ollama's life are as they log them. vLLM's and SGLang's
follow the wordings in their issue trackers.
"""

import random

import pytest

from probed.activity.log_lines import KEPT_LINES, READ_LINES, excerpt, kept_lines, message_of
from probed.activity.server_log import decisive_error
from probed.model.server_errors import ErrorKind
from probed.setup.service import journal_tail
from tests.unit.activity.test_server_log import (
    ALIVE,
    DIED,
    EXIT,
    FLAG,
    INFO,
    OLLAMA,
    START,
    T0,
    VLLM,
    E,
    container_log,
    journal,
    traceback,
)

DEBUG, WARN = "0.01.004.776 D ", "0.01.004.777 W "
READY = "listening on http://127.0.0.1:8080\n"
OOM = "CUDA error: out of memory"
PASTED = f"Quokka error?\n{OOM}\nerror: Quokka{traceback('RuntimeError: CUDA out of memory')}\n4111"
ESCAPED = PASTED.replace("\n", "\\n").replace('"', '\\"')
REQUESTS = [
    f"{DEBUG}srv  log_server_r: request:  {ESCAPED}",
    f"{DEBUG}Parsing PEG input with format peg-native: {PASTED}",
    f"{DEBUG}srv  update_chat_: {PASTED}{traceback('ValueError: no', VLLM)}",
    f"srv  update_chat_: Parsing chat message: {PASTED}",
    f'srv  log_server_r: request:  {{"prompt": "{ESCAPED}"}}',
    f"parse: error parsing grammar: expecting ::= at {PASTED}",
    f"INFO 09-28 15:47:24 [logger.py:4] Received request chatcmpl-1: prompt: '{ESCAPED}'",
    f"INFO 09-28 15:47:24 [logger.py:4] Received request chatcmpl-1: prompt: '{PASTED}'",
    f"{VLLM}Dumping scheduler output: NewRequestData(prompt_token_ids=[4111, 2])\n{VLLM}{OOM}",
    f"[2025-03-03 17:53:04] Receive: obj=GenerateReqInput(text='{ESCAPED}', input_ids=[4111])",
    OLLAMA("DEBUG", f'"chat request" images=0 prompt="{ESCAPED}"'),
    OLLAMA("TRACE", f'encoded string="{ESCAPED}" ids=[4111]'),
    'INFO:     10.0.0.1:5 - "GET /generate?q=Quokka+error HTTP/1.1" 500 Internal Server Error',
    '[GIN] 2026/05/06 - 20:35:23 | 500 | 4.3s | 10.8.0.3 | POST     "/api/chat?q=Quokka"',
    f"prompt: {PASTED}",
]
QUOTING = {
    f"{WARN}srv    operator(): got exception: " + '{"error":{"message":"Quokka"}}': (
        "srv    operator(): got exception: …"
    ),
    f"  what():  Failed to parse input at pos 22: {OOM} Quokka": "what():  Failed to parse …",
    "  what():  Unexpected empty grammar stack after accepting piece: Quokka": (
        "what():  Unexpected empty grammar stack after accepting …"
    ),
    f"{E}srv    send_error: error: Quokka's": "srv    send_error: error: …",
    f"{E}failed to open 'Quokka' (Permission denied)": "failed to open '…' (Permission denied)",
    f"{E}failed to open 'it's Quokka' at all": "failed to open …",
    f"{E}failed to read http://127.0.0.1/?4111": "failed to read …",
    f"{VLLM}Invalid tokens [4111, 2]": "Invalid tokens …",
    f"{VLLM}Failed to parse: 4111 1111 1111 1111": "Failed to parse: …",
    f"{VLLM}Failed to read 4111111111111111": "Failed to read …",
    f"{VLLM}Failed to decode 4111-45-6789": "Failed to decode …",
    traceback("ValueError: 1 error [type=missing, input=Quokka]"): (
        "ValueError: 1 error [type=missing, …"
    ),
    traceback(f"TemplateError: Unknown Quokka\n{VLLM}in 4111", VLLM): ("TemplateError: Unknown …"),
    OLLAMA("WARN", f'"tool call parsing failed" error="invalid Quokka" content="{OOM}"'): (
        "tool call parsing failed: invalid …"
    ),
}
USEFUL = [
    f"{INFO}srv          main: loading model",
    f"{INFO}srv          main: model loaded",
    f"{INFO}srv    operator(): operator(): cleaning up before exit...",
    f"{E}srv    send_error: task id = 7, error: Compute error.",
    f"{E}llama_decode: failed to decode, ret = -3",
    f"{E}CUDA error: an illegal memory access was encountered",
    f"{E}ggml_backend_cuda_buffer_type_alloc_buffer: allocating 9.00 MiB on device 0: cudaMalloc "
    "failed: out of memory",
    "/src/ggml/src/ggml-cpu/ops.cpp:5399: GGML_ASSERT(i01 >= 0 && i01 < ne01) failed",
    "  what():  vk::Queue::submit: ErrorDeviceLost",
    OLLAMA("INFO", '"Listening on 127.0.0.1:11434 (version 0.24.0)"'),
    OLLAMA("INFO", '"system memory" total="15.6 GiB" free="9.1 GiB" free_swap="0 B"'),
    OLLAMA("INFO", '"llama runner started in 0.51 seconds"'),
    OLLAMA("ERROR", '"llama runner terminated" error="exit status 2"'),
    OLLAMA("WARN", '"gpu VRAM usage didn\'t recover within timeout"'),
    OLLAMA("DEBUG", '"chat request" prompt="Quokka"') + f"\n{OOM}",
    f"{VLLM}EngineCore encountered a fatal error.",
    traceback("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.", VLLM),
    traceback("vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.", VLLM),
    "INFO:     Application startup complete.",
]


@pytest.fixture(params=["journal", "container", "the journal's end"])
def logged(request):
    """A run that served, in each of the forms that probed reads."""
    return {
        "journal": lambda text: journal(START + READY + text + EXIT),
        "container": lambda text: container_log(READY + text),
        "the journal's end": journal,
    }[request.param]


def own(log):
    return [
        line for line in kept_lines(log) if "systemd[1]" not in line and "listening" not in line
    ]


@pytest.mark.parametrize("text", REQUESTS, ids=lambda text: text[:50])
def test_a_request_is_left_out_with_all_its_lines(logged, text):
    assert own(logged(text)) == []
    error = decisive_error(logged(text), ALIVE)
    assert not (error and error.logged)


@pytest.mark.parametrize("text", QUOTING, ids=QUOTING.values())
def test_an_error_is_cut_where_it_quotes(logged, text):
    log = logged(text)
    kept = own(log)
    assert message_of(kept[-1]) == QUOTING[text]
    error = decisive_error(log, ALIVE)
    for leak in ("Quokka", "4111", OOM):
        assert leak not in "".join(kept) + (error.logged if error else "")


@pytest.mark.parametrize("text", USEFUL, ids=lambda text: text[-50:])
def test_errors_and_life_stay_whole(text):
    log = journal(START + READY) + journal(text, T0 + 60)
    assert kept_lines(log)[-1] == log[-1]


def test_no_mix_of_lines_lets_a_users_words_through():
    """Even where a prompt imitates a logger, or the log begins in the middle of one."""
    lines = "\n".join([*REQUESTS, *QUOTING, *USEFUL, f"{FLAG}-Quokka", f"{E}Quokka"]).split("\n")
    lines += [f"{line} Quokka" for line in lines]
    dice = random.Random(0)
    for _ in range(200):
        text = "\n".join(dice.sample(lines, 12))
        for log in (journal(START + READY + text + EXIT), journal(text + EXIT)):
            assert "Quokka" not in "".join(kept_lines(log))


def test_a_crash_in_the_middle_of_a_prompt_is_kept():
    log = journal(f"{START}{READY}{DEBUG}prompt: a\n/a/ggml.c:12: GGML_ASSERT(n > 0) failed{EXIT}")
    assert decisive_error(log, DIED).logged == log[-3]


@pytest.mark.parametrize("crash", ["panic: runtime error", "fatal error: out of memory"])
def test_a_crash_of_ollamas_runner_just_after_a_line_of_llama_cpp_is_kept(crash):
    log = journal(f"{START}{READY}{INFO}slot launch_slot_: processing task\n{crash}{EXIT}")
    assert message_of(decisive_error(log, DIED).logged) == crash


@pytest.mark.parametrize("head", ["", VLLM])
def test_source_code_in_a_traceback_is_not_taken_for_a_prompt(head):
    lines = [
        "Traceback (most recent call last):",
        '  File "/lib/vllm/worker.py", line 7, in run',
        "    hidden = self.model(input_ids=input_ids)",
        "torch.OutOfMemoryError: CUDA out of memory.",
    ]
    log = journal(START + READY + "\n".join(head + line for line in lines) + EXIT)
    assert decisive_error(log, DIED).kind is ErrorKind.GPU_MEMORY


@pytest.mark.parametrize(("before", "whole"), [(0, True), (READ_LINES - 1, False)])
def test_the_end_of_a_containers_long_log_is_not_taken_for_a_failed_start(before, whole):
    log = container_log("step\n" * before + f"{VLLM}ImportError: No module named Quokka")
    assert ("Quokka" in kept_lines(log)[-1]) == whole


def test_an_error_well_after_a_prompt_is_not_part_of_it():
    log = journal(f"{START}prompt: a") + journal(OOM + EXIT, T0 + 5)
    assert decisive_error(log, DIED).kind is ErrorKind.GPU_MEMORY


def test_a_traceback_keeps_only_the_servers_frames():
    frames = (
        '  File "/home/Quokka/lib/vllm/v1/core.py", line 7, in step\n  File "/Quokka.py", line 1'
    )
    assert kept_lines(frames.split("\n")) == ['  File "…/vllm/v1/core.py", line 7, in step']


@pytest.mark.parametrize(
    ("log", "whole"),
    [
        (START + FLAG + EXIT, True),
        (START + READY + EXIT + START + FLAG + EXIT, True),
        (f"{START}listening on :80\n{FLAG}{EXIT}", False),
        (FLAG + EXIT, False),  # its start is not in the log
        (START + FLAG, False),  # it lives on
        (f"{START}  what():  invalid --no-such-flag{EXIT}", False),  # as with --log-disable
    ],
)
def test_only_a_start_that_failed_keeps_unknown_words(log, whole):
    kept = own(journal(log))
    assert len(kept) == 1
    assert kept[0].endswith("--no-such-flag" if whole else "…")


def test_an_excerpt_says_what_it_lacks():
    log = journal(START + f"{E}{OOM}\n" * 50 + f"{DEBUG}Quokka\n" * 100)
    *kept, rest = excerpt(log, "docker logs llm")
    assert kept == journal(f"{E}{OOM}") * KEPT_LINES
    assert "112 of the last 152 lines" in rest and "`docker logs llm`" in rest
    assert excerpt(log[:5], "docker logs llm") == log[:5]
    assert excerpt([], "docker logs llm") == []


@pytest.mark.parametrize(("unit", "raw"), [("probed.service", True), ("llm.service", False)])
def test_setup_prints_only_probeds_own_journal_as_it_is(monkeypatch, unit, raw):
    async def tail(*_):
        return journal(f"{START}Quokka")

    monkeypatch.setattr("probed.host.journal.tail", tail)
    shown = "\n".join(journal_tail("system", unit))
    assert "Started llm.service" in shown
    assert ("Quokka" in shown) == raw
