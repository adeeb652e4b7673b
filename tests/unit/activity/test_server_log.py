"""The line of a log that says why a server failed.

llama-server's bad flag, port and file are as it logs them. The other logs are put together from
the wordings in the servers' issue trackers.
"""

from datetime import UTC, datetime

import pytest

from probed.activity.log_lines import message_of
from probed.activity.server_log import LogSpan, decisive_error, with_container_exit
from probed.model.server_errors import ErrorKind, ServerError

T0 = 1_800_000_000
DIED, ALIVE = LogSpan(died=True), LogSpan(died=False)
START = "!Starting llm.service...\n!Started llm.service.\n"
EXIT = (
    "\n!llm.service: Main process exited, code=exited, status=1/FAILURE"
    "\n!llm.service: Failed with result 'exit-code'.\n"
)
KILL = "\n!llm.service: Main process exited, code=killed, status=9/KILL\n"
E, INFO = "0.00.004.763 E ", "0.00.004.776 I "
VLLM = "(EngineCore_DP0 pid=17374) ERROR 09-28 15:47:24 [core.py:718] "
OLLAMA = "time=2026-01-15T08:00:00.000Z level={} source=sched.go:470 msg={}".format
FLAG = "error: invalid argument: --no-such-flag"
LOAD_FAILS = f"""
{E}llama_model_load: error loading model: llama_model_loader: failed to load model from /a.gguf
{E}llama_model_load_from_file_impl: failed to load model
{E}srv    load_model: failed to load model, '/a.gguf'
{E}srv          main: exiting due to model loading error"""


def traceback(error, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "a.py", line 1, in f']
    lines += ['    raise RuntimeError(f"NCCL error: {error}")', error]
    return "\n" + "\n".join(prefix + line for line in lines)


WRAPPER = traceback(
    "RuntimeError: Engine core initialization failed. See root cause above.", "(APIServer pid=7) "
)


def journal(text, at=T0):
    """A line that begins with ! is systemd's."""
    stamp = datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%S%z")
    return [
        f"{stamp} box systemd[1]: {line[1:]}" if line[0] == "!" else f"{stamp} box llm[94]: {line}"
        for line in text.split("\n")
        if line
    ]


def container_log(text, at=T0):
    stamp = datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")
    return [f"{stamp} {line}" for line in text.split("\n") if line]


def picked(log, stretch=DIED):
    error = decisive_error(log, stretch)
    return error and (error.kind, message_of(error.logged))


def llama(message, after=LOAD_FAILS):
    return E + message + after, message


def vllm(message):
    return traceback(message, VLLM) + WRAPPER, message


def alone(message, before="", after=""):
    return before + message + after, message


GO_DUMP = "\nSIGABRT: abort\n" + "runtime.goexit({})\n" * 1500
CAUSES = {
    ErrorKind.BAD_FLAG: [
        alone(FLAG),
        alone('error while handling argument "-c": stoi', after="\nusage:" + "\n-c N" * 500),
        alone("vllm serve: error: argument --dtype: invalid choice: 'x'", "usage: vllm [-h]\n"),
        alone("launch_server.py: error: unrecognized arguments: --nope"),
        alone("Error: unknown flag: --nope"),
    ],
    ErrorKind.PORT_IN_USE: [
        llama(
            "srv         start: couldn't bind HTTP server socket, hostname: 127.0.0.1, port: 80",
            f"\n{E}srv          main: exiting due to HTTP server error",
        ),
        alone("Error: listen tcp 127.0.0.1:11434: bind: address already in use"),
        vllm("OSError: [Errno 98] Address already in use"),
        alone("[Errno 98] error while attempting to bind: address already in use", "ERROR:    "),
    ],
    ErrorKind.MISSING_FILE: [
        llama("gguf_init_from_file: failed to open GGUF file '/a' (No such file or directory)"),
        llama("gguf_init_from_file: failed to open GGUF file '/CUDA error' (Permission denied)"),
        alone("llm: error while loading shared libraries: libcuda.so.1: No such file or directory"),
        alone("llm.service: Failed to locate executable /nope: No such file or directory"),
        alone("/bin/sh: 1: llama-server: not found"),
        vllm("ModuleNotFoundError: No module named 'flash_attn'"),
    ],
    ErrorKind.GPU_MEMORY: [
        llama("ggml_backend_cuda_buffer_type_alloc_buffer: cudaMalloc failed: out of memory"),
        alone("CUDA error: out of memory", "ggml-cuda.cu:97: CUDA error\n", GO_DUMP),
        vllm("ValueError: Free memory on startup is less than desired GPU memory utilization"),
        vllm("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."),
        alone(
            "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
            "[2026-03-03 03:53:36 TP3] Scheduler hit an exception: " + traceback("")[1:],
            "\n[2026-03-03 03:53:36] Received sigquit from a child process.",
        ),
        (
            traceback("RuntimeError: HIP out of memory") + traceback("RuntimeError: NCCL error: x"),
            "RuntimeError: HIP out of memory",
        ),
    ],
    ErrorKind.HOST_MEMORY: [
        llama("alloc_tensor_range: failed to allocate CPU buffer of size 99"),
        alone("what():  std::bad_alloc", "  "),
        (
            OLLAMA("INFO", '"Load failed" error="model requires more system memory (9 GiB)"'),
            "Load failed: model requires more system memory (9 GiB)",
        ),
    ],
    ErrorKind.GPU_ERROR: [
        llama("CUDA error: an illegal memory access was encountered", f"\n{E}  current device: 0"),
        alone("ROCm error: unspecified launch failure", f"/a/ggml-cuda.cu:108: ROCm error\n{E}"),
        vllm("RuntimeError: No CUDA GPUs are available"),
    ],
    ErrorKind.NCCL_ERROR: [
        vllm("RuntimeError: NCCL error: unhandled cuda error (run with NCCL_DEBUG=INFO)"),
        alone(
            "[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=203441)",
            "[rank3]:[E1012 22:31:22.267261276 ProcessGroupNCCL.cpp:607] ",
        ),
    ],
    ErrorKind.OTHER: [
        llama("gguf_init_from_file_ptr: invalid magic characters: 'root', expected 'GGUF'"),
        vllm("ValueError: Model architectures ['X'] are not supported for now."),
        alone("/a/ggml.c:12: GGML_ASSERT(n > 0) failed"),
    ],
}


@pytest.mark.parametrize(
    ("kind", "log", "line"),
    [
        pytest.param(kind, log, line, id=line[:40])
        for kind, cases in CAUSES.items()
        for log, line in cases
    ],
)
def test_the_cause_is_found_above_what_follows_from_it(kind, log, line):
    assert picked(journal(START + log + EXIT)) == (kind, line)
    assert picked(container_log(log)) == (kind, line)


@pytest.mark.parametrize(
    "harmless",
    [
        f"{E}ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected",
        f"{E}cudaMalloc failed: out of memory\n{INFO}srv   main: server is listening on http://a",
        f"{E}srv    send_error: task id = 1, error: the request exceeds the context size",
        f"{INFO}prompt: 'What does this mean?\nCUDA error: out of memory\nThanks'",
        "INFO 09-28 15:47:24 [logger.py:4] Received request: prompt: 'CUDA error: out of memory'",
        f"{VLLM}Dumping input data: prompt=CUDA error: out of memory",
        "RuntimeError: CUDA error: pasted without its traceback",
        OLLAMA("DEBUG", '"chat request" prompt="CUDA error: address already in use"'),
        OLLAMA("WARN", '"gpu discovery" error="CUDA error 100"'),
        "I keep getting a CUDA error: out of memory",
    ],
)
def test_harmless_lines_and_prompts_are_no_cause(harmless):
    assert picked(journal(START + harmless + EXIT)) is None


def test_only_the_run_that_died_counts():
    first = START + FLAG + EXIT
    assert picked(journal(first + START))[1] == FLAG
    assert picked(journal(first + START), ALIVE) is None
    assert picked(journal(first + START + EXIT)) is None
    assert picked(journal(first + "!Started llm.service." + EXIT)) is None
    assert picked(journal(first), LogSpan(True, since=T0 + 0.9))[1] == FLAG
    assert picked(journal(first), LogSpan(True, since=T0 + 1)) is None


def test_a_containers_runs_are_told_apart_by_time():
    log = container_log(FLAG) + container_log("Error: second", T0 + 0.2)
    assert picked(log, LogSpan(True, until=T0 + 0.1))[1] == FLAG
    assert picked(log, LogSpan(True, since=T0 + 0.1))[1] == "Error: second"
    assert picked(log, LogSpan(True, since=T0 + 0.3)) is None


def test_a_stop_is_no_death():
    assert picked(journal(f"{START}!Stopping llm.service...\nError: interrupted{KILL}")) is None


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        (KILL, ErrorKind.SIGNAL),
        (f"Error: about something else{KILL}", ErrorKind.SIGNAL),
        (f"{KILL}!llm.service: Failed with result 'oom-kill'.", ErrorKind.HOST_MEMORY),
        ("!llm.service: Main process exited, code=exited, status=203/EXEC", ErrorKind.MISSING_FILE),
        (f"CUDA error: unknown{KILL}", ErrorKind.GPU_ERROR),
        ("a.c:1: GGML_ASSERT\n!Main process exited, code=dumped, status=6/ABRT", ErrorKind.OTHER),
    ],
)
def test_the_managers_facts_count_where_the_server_said_nothing(log, kind):
    assert picked(journal(START + log))[0] is kind


def test_so_do_a_container_engines():
    killed, flag = {"ExitCode": 137}, ServerError(ErrorKind.BAD_FLAG)
    assert with_container_exit(None, killed).kind is ErrorKind.SIGNAL
    assert with_container_exit(None, killed | {"OOMKilled": True}).kind is ErrorKind.HOST_MEMORY
    assert with_container_exit(flag, killed) is flag
    assert with_container_exit(None, {"ExitCode": 1}) is None


def test_a_long_line_is_clipped():
    assert len(picked(journal(START + FLAG + "x" * 900 + EXIT))[1]) == 300


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("Triton Error [CUDA]: out of memory", ErrorKind.GPU_MEMORY),
        ("Cuda error /src/custom_all_reduce.cuh:453 'out of memory'", ErrorKind.GPU_MEMORY),
        ("no such model 'out of memory'", ErrorKind.OTHER),
        ("listen tcp 0.0.0.0:80: bind: permission denied", ErrorKind.PORT_IN_USE),
    ],
)
def test_errors_that_read_like_another_kind(error, kind):
    assert picked(container_log(f"Error: {error}"))[0] is kind
