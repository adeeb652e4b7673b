"""Reloads the config. A broken one changes nothing."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from probed.config import ConfigError, Settings
from probed.config.settings import FIXED_AT_START, start_digest
from probed.web.backend import Declined

log = logging.getLogger(__name__)


class Reloader:
    """Runs one reload at a time. `problem` tells the status what is left to do after the last."""

    def __init__(
        self,
        settings: Settings,
        read: Callable[[], Settings] | None,
        apply: Callable[[Settings], Awaitable[None]],
        mistakes: str = "",
        keep: Callable[[], None] | None = None,
    ) -> None:
        self.problem = ""
        # Set from a start at which the file was broken, until a reload succeeds.
        self.start_problem = mistakes and (
            f"probed started from its last good config, since {' '.join(mistakes.split())}"
        )
        self._fixed = {key: getattr(settings, key) for key in FIXED_AT_START}
        self._start_digest = start_digest(settings)
        self.reloaded_at: float | None = None  # when the last reload that was applied began
        self._read, self._apply = read, apply
        self._keep, self._kept = keep, False
        self._lock = asyncio.Lock()

    @property
    def on_trial(self) -> bool:
        """Whether all of what was last read is in force, but is not yet the last good config."""
        unsettled = self.problem or self.start_problem or self._lock.locked()
        return bool(self._keep) and not (self._kept or unsettled)

    @property
    def start_settings(self) -> str | None:
        """For `install`, which restarts a daemon that has other settings, or not the file's."""
        return None if self.start_problem else self._start_digest

    async def keep(self) -> None:
        if self._keep and self.on_trial:
            async with self._lock:
                self._kept = True
                await asyncio.to_thread(self._keep)

    async def reload(self) -> None:
        """Read the config and apply it. On failure, logs why and raises Declined."""
        if self._read is None:
            log.warning("there is no config to reload")
            raise Declined("probed was started without a config; restart it with one")
        async with self._lock:
            began = time.time()
            try:
                settings = await asyncio.to_thread(self._read)
                await self._apply(replace(settings, **self._fixed))
            except ConfigError as error:
                self.problem = "the last reload was refused, so the old config is in force"
                log.error("reload refused; the old config stays in force")
                for line in str(error).splitlines():
                    log.error("%s", line)
                raise Declined(f"{error}\nThe old config stays in force.") from None
            except Exception:
                self.problem = "a bug in probed spoiled the last reload"
                log.exception(self.problem)
                raise Declined(self.problem) from None
        self.start_problem, self._kept, self.reloaded_at = "", False, began
        log.info("config reloaded; watching %s", watched(settings))
        changed = [key for key, value in self._fixed.items() if getattr(settings, key) != value]
        self.problem = f"restart probed to apply {', '.join(changed)}" if changed else ""
        if changed:
            log.warning(self.problem)


def watched(settings: Settings) -> str:
    """For the log, such as "2 targets in dry run"."""
    count = len(settings.targets)
    return f"{count} target{'' if count == 1 else 's'}{' in dry run' if settings.dry_run else ''}"
