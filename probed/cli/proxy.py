"""`probed proxy`: the pass-through that shields users."""

import logging
import os
import signal
from functools import partial
from pathlib import Path

import click

from probed.cli import Problem, proxy_setup
from probed.cli.locate import daemons_for_proxy
from probed.cli.options import NO_CONFIG, announce_config, config_option, config_problem
from probed.config import ConfigError, find_config
from probed.model.causes import Fault


@click.group(invoke_without_command=True)
@config_option
@click.option("-v", "--verbose", is_flag=True, help="Log details too.")
@click.pass_context
def proxy(context: click.Context, config: Path | None, verbose: bool) -> None:
    """Stand in front of each target that has `proxy`, and shield its users.

    Requests pass whether or not the daemon runs. SIGHUP reloads the config; SIGTERM lets open
    requests end, and stops.
    """
    if context.invoked_subcommand:
        if config:
            raise Problem(f"put -c after `{context.invoked_subcommand}`, if that takes it")
        return
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))

    from probed.config.last_good import last_good, load_at_start
    from probed.config.loader import load_with_timeout
    from probed.host.journal import setup_logging
    from probed.proxy.process import serve
    from probed.proxy.tcp import BindError

    setup_logging(verbose, native=False)
    if (path := find_config(config)) is None:
        raise Problem(NO_CONFIG)
    announce_config(config, path)
    try:
        settings, mistakes = load_at_start(path, partial(load_with_timeout, path))
        if not any(target.proxy for target in settings.targets.values()):
            raise Problem(
                f"no target in {path} has `proxy`; add one, as in `proxy: 127.0.0.1:8080`"
            )
        find = partial(daemons_for_proxy, settings, path)
        targets = settings.targets.values()
        serve(
            targets,
            find,
            lambda: load_with_timeout(path).targets.values(),
            mistakes,
            lambda: good.targets.values() if (good := last_good(path)) else (),
        )
    except ConfigError as error:
        raise config_problem(path, error) from None
    except (BindError, Fault) as error:
        raise Problem(str(error)) from None
    # A normal exit would wait for any thread that is stuck in a name lookup.
    logging.shutdown()
    os._exit(0)


proxy.add_command(proxy_setup.add)
proxy.add_command(proxy_setup.remove)
