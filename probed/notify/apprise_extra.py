"""Delivery through apprise, which is optional, slow to import and blocking."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from probed.notify.alert import Alert
from probed.notify.errors import Undelivered

TIMEOUT_S = 60.0

_TYPES = {"critical": "failure", "warning": "warning", "info": "info"}


async def send(url: str, alert: Alert) -> None:
    def deliver() -> None:
        if not _service(url).notify(
            title=alert.title,
            body=alert.message,
            notify_type=_TYPES[alert.kind.severity],
            body_format="text",  # so that apprise escapes it for services that take HTML
        ):
            raise Undelivered(
                "apprise could not deliver; try the URL with: apprise -vv -b test", answered=True
            )

    await _in_thread(deliver)


async def check(url: str) -> None:
    await _in_thread(lambda: _service(url))


def _service(url: str) -> Any:
    # These log URLs, and with them tokens.
    for name in ("apprise", "urllib3", "requests_oauthlib", "oauthlib"):
        logger = logging.getLogger(name)
        logger.propagate = False
        logger.handlers = [logging.NullHandler()]
    try:
        import apprise
    except ImportError:
        raise Undelivered("apprise is not installed; run: pip install 'probed[apprise]'") from None
    service = apprise.Apprise()
    if not service.add(url):
        raise Undelivered("apprise does not know this kind of URL, or a part of it is missing")
    return service


async def _in_thread(work: Callable[[], object]) -> None:
    """In a daemon thread: a hung one in asyncio's pool would hold up name lookups and the exit."""
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except Undelivered as error:
            done.set_exception(error)
        except Exception as error:  # whose message may spell out the URL
            done.set_exception(Undelivered(f"apprise failed with {type(error).__name__}"))
        else:
            done.set_result(None)

    threading.Thread(target=run, name="apprise", daemon=True).start()
    try:
        await asyncio.wait_for(asyncio.wrap_future(done), TIMEOUT_S)
    except TimeoutError:
        raise Undelivered(f"apprise did not finish in {TIMEOUT_S:g}s") from None
