"""`probed run`: the daemon."""

import signal
from functools import partial
from pathlib import Path

import click

from probed.cli.errors import Problem
from probed.cli.options import config_option, load_config


@click.command()
@config_option
@click.option("-v", "--verbose", is_flag=True, help="Log details too.")
def run(config: Path | None, verbose: bool) -> None:
    """Watch the configured servers, and restart those that fail.

    With no config, watch the model servers found on this box, and restart nothing.
    SIGHUP reloads the config; SIGTERM stops.
    """
    # Until the daemon takes over, a reload would kill it. The config is about to be read anyway.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    import asyncio

    from probed.config import find_config
    from probed.config.loader import load
    from probed.daemon.run import serve
    from probed.store import StoreError
    from probed.systemd.journal import setup_logging
    from probed.web.server import ListenError

    setup_logging(verbose)
    path = find_config(config)
    try:
        asyncio.run(serve(load_config(path), partial(load, path) if path else None))
    except (StoreError, ListenError) as error:
        raise Problem(str(error)) from None
