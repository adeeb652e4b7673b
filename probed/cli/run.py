"""`probed run`: the daemon."""

import logging
import os
import signal
from pathlib import Path

import click

from probed.cli import USAGE_ERROR, Problem
from probed.cli.options import config_name, config_option, config_problem
from probed.config import ConfigError, Settings, default_state_dir, find_config
from probed.config.paths import SYSTEM_STATE_DIR, service_of
from probed.model.commands import Commands

log = logging.getLogger(__name__)

TRY_AGAIN = 2  # an exit code after which systemd restarts the service


@click.command()
@config_option
@click.option("-v", "--verbose", is_flag=True, help="Log details too.")
def run(config: Path | None, verbose: bool) -> None:
    """Watch the configured servers, and restart those that fail.

    With no config, watch the model servers found on this box, and restart nothing.
    SIGHUP reloads the config; SIGTERM stops.
    """
    # Until the daemon installs its handlers, nothing is open and there is no config to reload.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    import asyncio

    from probed.config.last_good import ConfigFile, last_good, load_at_start, log_fallback
    from probed.daemon.run import serve
    from probed.host.journal import setup_logging
    from probed.store import StoreError
    from probed.web.server import ListenError

    def serve_file(file: ConfigFile) -> None:
        settings, mistakes = load_at_start(file.path, file.read)
        try:
            asyncio.Runner().run(serve(settings, file.read, mistakes, file.keep, commands))
        except ListenError as error:
            good = last_good(file.path)
            # This store has just been locked, so no other daemon runs on it. Another store would
            # have other pauses and another count of restarts.
            if not good or good.listen == settings.listen or good.state_dir != settings.state_dir:
                raise
            asyncio.Runner().run(serve(good, file.read, log_fallback(error), file.keep, commands))

    setup_logging(verbose)
    path = find_config(config)
    commands = commands_for(path)
    if path and config is None:
        log.info("the config is %s", config_name(path))
    try:
        if path:
            serve_file(ConfigFile(path))
        else:
            asyncio.Runner().run(serve(_discovered(), commands=commands))
    except ConfigError as error:
        raise config_problem(path or Path(), error) from None
    except StoreError as error:
        raise Problem(str(error)) from None
    except ListenError as error:
        # At boot the address may come up later, and the unit does not retry a usage error.
        code = TRY_AGAIN if "NOTIFY_SOCKET" in os.environ else USAGE_ERROR
        raise Problem(str(error), code) from None
    # Everything is closed. A normal exit would wait for any thread that is stuck in a name lookup.
    logging.shutdown()
    os._exit(0)


def commands_for(config: Path | None) -> Commands:
    """How this daemon's advice must spell probed's commands, for them to reach it."""
    from probed.control.errors import systemctl
    from probed.setup.layout import with_sudo

    sudo_probed = with_sudo("").rstrip()
    if service := config and service_of(config):
        return Commands(
            program=sudo_probed if service.scope == "system" else "probed",
            restart_proxy=f"{systemctl(service.scope)} restart probed-proxy",
        )
    # It was started by hand, or by a unit of the operator's own.
    needs_root = "SUDO_USER" in os.environ or default_state_dir().parent == SYSTEM_STATE_DIR.parent
    found = config is None or ("PROBED_CONFIG" not in os.environ and config == find_config(None))
    return Commands(
        program=sudo_probed if needs_root else "probed",
        config=str(config.absolute()) if config and not found else "",
        restart_proxy="",
    )


def _discovered() -> Settings:
    """Dry-run settings for the model servers that run on this machine."""
    from probed.setup.discover import discover, starter

    discovery = discover()
    for line in starter.report(discovery):
        log.info("%s", line)
    if not discovery.found:
        raise Problem(f"there is no config, and probed {starter.NOTHING_FOUND}")
    log.warning(
        "there is no config, so probed watches what it found in dry run and restarts nothing; "
        "`probed init` writes one"
    )
    targets = starter.targets(discovery.found)
    return Settings(targets=targets, state_dir=default_state_dir(), dry_run=True)
