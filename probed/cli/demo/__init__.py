"""`probed demo`: a break and a recovery, narrated."""

import logging

import click

from probed.cli.errors import Problem

_COLOURS = {logging.INFO: "green", logging.WARNING: "yellow"}


@click.command()
def demo() -> None:
    """Watch probed notice and heal a broken server. Needs no root, model or network."""
    import asyncio

    from probed.cli.demo.play import play
    from probed.cli.terminal import plain, show

    class Narrator(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            colour = _COLOURS.get(record.levelno, "red")
            show([plain("   probed | ", "dim").append(plain(record.getMessage(), colour))])

    def say(line: str) -> None:
        show([plain(line)] if line.startswith(" ") else [plain(""), plain(line, "bold")])

    logging.basicConfig(handlers=[Narrator()])
    logging.getLogger("probed").setLevel(logging.INFO)
    try:
        asyncio.run(play(say))
    except TimeoutError:
        raise Problem("the stand-in was not healed in time; the log above says why", 2) from None
    say("Next: `probed check URL` probes your own server, and `probed init` writes its config.")
