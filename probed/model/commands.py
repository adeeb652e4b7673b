"""The commands that advice may print, spelt so that they work on this machine as they stand."""

import re
import shlex
from dataclasses import dataclass

LOG_LINES = 50

# A name may come from a server. One that a shell could not take as a plain name gets no command.
_PLAIN_NAME = re.compile(r"\w[\w.:@+\\-]*")
_PROBED = re.compile(r"`probed ([^`]+)`")


@dataclass(frozen=True, slots=True, kw_only=True)
class Commands:
    """The defaults are those of the system service. A command that is not known is empty."""

    program: str = "sudo probed"
    config: str = ""  # its path, if probed's commands would not find it by themselves
    restart_proxy: str = "sudo systemctl restart probed-proxy"

    # For one server.
    restart: str = ""  # it also starts one that is down
    stop: str = ""  # only where that tells probed that a server is down on purpose
    log: str = ""

    def spell(self, own_words: str) -> str:
        """Write out each `probed ...` in one of probed's own sentences."""
        option = f" -c {shlex.quote(self.config)}" if self.config else ""
        return _PROBED.sub(lambda found: f"`{self.program} {found[1]}{option}`", own_words)

    @property
    def servers_log(self) -> str:
        """For use inside a sentence."""
        return f"the server's log (`{self.log}`)" if self.log else "the server's log"


def command_for(start: str, name: str) -> str:
    """`start` with a unit's or a container's name, or "" if that is no plain name."""
    return f"{start} {shlex.quote(name)}" if _PLAIN_NAME.fullmatch(name) else ""
