"""A user of a real model server, whose request runs in the background."""

import json
import threading
import urllib.request
from contextlib import suppress
from http.client import HTTPException

from tests.support.rig import opener


class Turn:
    """One streamed request. `result()` waits for it, and says whether it was served to its end."""

    def __init__(self, url, *, prompt="Tell a long story.", tokens=1000, key=""):
        body = {
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
        }
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        url = f"{url}/v1/chat/completions"
        self._request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        self._served = False
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    @property
    def running(self):
        return self._thread.is_alive()

    def result(self):
        self._thread.join()
        return self._served

    def _read(self):
        with suppress(OSError, HTTPException), opener.open(self._request, timeout=280) as reply:
            self._served = b'"finish_reason":"length"' in reply.read()
