"""In real processes, since signals and exit codes are the point."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.support.ports import free_port

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def turn(url, *command, name="chat"):
    return [sys.executable, "-m", "probed", "turn", "--url", url, name, "--", *command]


def test_the_turn_lasts_as_long_as_the_command_and_its_code_is_passed_on(url, backend):
    script = 'echo "$@"; read code; exit "$code"'
    with subprocess.Popen(turn(url, "sh", "-c", script, "sh", "--help"), text=True, **PIPES) as job:
        assert job.stdout.readline() == "--help\n"
        assert len(backend.turns) == 1
        assert job.communicate("7\n") == ("", "")
    assert (job.returncode, backend.turns) == (7, {})


@pytest.mark.parametrize(
    ("script", "number", "code"),
    [
        ("echo ready; exec sleep 60", signal.SIGTERM, 143),
        ("trap 'exit 9' USR1; echo ready; while :; do sleep 0.05; done", signal.SIGUSR1, 9),
    ],
)
def test_signals_are_passed_on(url, backend, script, number, code):
    with subprocess.Popen(turn(url, "sh", "-c", script), **PIPES) as job:
        job.stdout.readline()
        job.send_signal(number)
        assert job.wait() == code
    assert backend.turns == {}


def test_ctrl_c_reaches_the_command_once(url):
    counting = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGUSR1})
print("ready", flush=True)
signal.sigwait({signal.SIGINT})
os.kill(os.getppid(), signal.SIGUSR1)  # comes back after any SIGINT that is passed on
signal.sigwait({signal.SIGUSR1})
sys.exit(50 + (signal.SIGINT in signal.sigpending()))
"""
    keyboard, terminal = pty.openpty()
    command = ["setsid", "--ctty", *turn(url, sys.executable, "-c", counting)]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        os.write(keyboard, b"\x03")
        assert job.wait() == 50
    os.close(keyboard)
    os.close(terminal)


def test_the_command_runs_while_probed_is_down():
    done = subprocess.run(turn(f"127.0.0.1:{free_port()}", "echo", "ran"), capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"ran\n")
    assert b"not answering" in done.stderr


def test_mistakes_are_named(url, backend):
    done = subprocess.run(turn(url, "no-such-program"), capture_output=True)
    assert (done.returncode, backend.turns) == (127, {})
    done = subprocess.run(turn(url, "echo", "ran", name="nope"), capture_output=True)
    assert (done.returncode, done.stdout) == (3, b"")
    assert b"unknown target" in done.stderr
