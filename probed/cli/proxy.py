"""`probed proxy`: the pass-through that shields users."""

import logging
import os
import signal
from functools import partial
from pathlib import Path

import click

from probed.cli import Problem, proxy_setup
from probed.cli.locate import daemons_for_proxy
from probed.cli.options import NO_CONFIG, config_name, config_option, config_problem
from probed.config import ConfigError, find_config
from probed.model.causes import Fault


@click.group(invoke_without_command=True)
@config_option
@click.option("-v", "--verbose", is_flag=True, help="Log details too.")
@click.pass_context
def proxy(context: click.Context, config: Path | None, verbose: bool) -> None:
    """Run the proxy, which shields users from garbage.

    It serves each target that has `proxy` in the config. To set it up as a service, use `add`.

    Requests pass whether or not `probed run` is running. SIGHUP reloads the config. SIGTERM
    stops the proxy once open requests have ended.
    """
    if context.invoked_subcommand:
        if config:
            verb = f"probed proxy {context.invoked_subcommand}"
            raise Problem(f"`{verb}` changes the installed service's config; leave out -c")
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
    if config is None:
        logging.getLogger(__name__).info("the config is %s", config_name(path))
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
