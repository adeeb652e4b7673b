"""Starts probed in a fork of a process that has imported it, which skips most of its start-up."""

import multiprocessing
import os
import sys
from contextlib import suppress

from probed.cli import main

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [__name__, "probed.cli.run", "probed.config.loader", "probed.daemon.run", "tests.support.fuse"]
)


class Fork:
    """Calls `function` in a new process. It has the methods of Popen that tests need."""

    def __init__(self, function, *args):
        self._child = _context.Process(target=function, args=args, daemon=True)
        self._child.start()
        self.pid = self._child.pid

    def poll(self):
        return self._child.exitcode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self._child.kill()


def run_probed(args, env, log, first):
    exec(first)
    os.environ.clear()
    os.environ.update(env)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.argv[1:] = map(str, args)
    main()
