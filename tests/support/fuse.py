"""Runs probed in a forked child, which sends itself SIGKILL at a chosen step of a restart.

A step is a call or a return in probed's code, in any thread. It imports little, to fork quickly.
"""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import probed
from probed.cli.run import run as run_command
from probed.control.kinds import CommandControl
from probed.daemon.supervisor import Supervisor
from probed.host import command
from probed.recovery import ledger, machine
from probed.store import Store

# Each stage lasts from the first call of its function until the next stage begins.
STAGES = {
    "before the ledger write": Supervisor._check,
    "during the ledger write": Store.save_attempt,
    "between the write and the command": CommandControl.restart,
    "during the command": command._wait,
    "during confirmation": machine._acted,
    "as the cure is recorded": ledger._cure,
}
_LANDMARKS = [function.__code__ for function in (*STAGES.values(), Supervisor._check)]
_SOURCE = str(Path(probed.__file__).parent)


def run(config, env, stage, step):
    """Die after `step` steps of `stage`, or at its end. Leaves each stage's count in steps.json."""
    last = list(STAGES).index(stage)
    steps, counting = [], threading.Lock()

    def count(frame, event, _):
        with counting:  # or another thread goes on while the last step writes its counts
            step_in(frame.f_code, event)

    def step_in(code, event):
        if event == "call" and code is _LANDMARKS[len(steps)]:
            steps.append(0)
        if steps and code.co_filename.startswith(_SOURCE):
            steps[-1] += 1
            if len(steps) > last + 1:
                counts = dict(zip(STAGES, steps, strict=False))
                config.with_name("steps.json").write_text(json.dumps(counts))
            if (len(steps) - 1, steps[-1]) > (last, step):
                os.kill(os.getpid(), signal.SIGKILL)

    os.environ.update(env)
    os.dup2(os.open(config.with_name("log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    threading.setprofile(count)
    sys.setprofile(count)
    run_command(["-c", str(config)])
