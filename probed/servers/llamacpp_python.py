"""llama-cpp-python. By default a request that waits, even for /v1/models, ends a user's stream."""

import re
from collections.abc import Sequence

from probed.model.causes import Cause, Fault
from probed.servers.base import Survey
from probed.servers.endpoint import Deadline
from probed.servers.openai import OpenAI

INTERRUPTS = (
    "llama-cpp-python cuts a user's stream for any other request; start it with "
    "`--interrupt_requests false`, or set `server: openai` if that is off in its environment "
    "or config file, or on another machine"
)
_OFF = frozenset({"0", "off", "f", "false", "n", "no"})


class WouldInterrupt(Fault):
    """Any request to this server would cut a user's stream, so none is sent."""


class LlamaCppPython(OpenAI):
    kind = "llama-cpp-python"
    program = r"llama_cpp[./]server"
    repetition_field = "repeat_penalty"
    _interrupts = True
    _survey: Survey | None = None

    def note_command_lines(self, lines: Sequence[str]) -> None:
        own = [line for line in lines if re.search(self.program, line)]
        self._interrupts = not own or any(map(_interrupts, own))

    async def look(self, deadline: Deadline) -> Survey:
        if self._interrupts:
            await self.require_answer(deadline)  # a dead server is not merely misconfigured
            raise WouldInterrupt(Cause.BAD_REQUEST, INTERRUPTS)
        # The list never changes, and a request for it waits behind every user's.
        self._survey = self._survey or await super().look(deadline)
        return self._survey


def _interrupts(line: str) -> bool:
    values = re.findall(r"\s--interrupt_requests[=\s]+['\"]?(\w+)", line)
    # With a config file, it ignores its other options.
    return not values or values[-1].lower() not in _OFF or "--config_file" in line
