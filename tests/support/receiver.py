"""An HTTP server in a thread, which records what it is sent: a webhook, or any other stand-in."""

import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Heard:
    method: str
    path: str
    headers: dict
    json: object


class Listener:
    """`answer(heard)` gives (status, headers, body); the body may be an iterator of bytes."""

    def __init__(self, answer=None, tls=None):
        self.heard = []
        self.answer = answer or (lambda heard: (200, {}, b"{}"))
        self.hung_up = threading.Event()  # set once a caller leaves before the end of a body
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.listener = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def bodies(self):
        return [heard.json for heard in self.heard]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        listener = self.server.listener
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        heard = Heard(self.command, self.path, dict(self.headers), json.loads(sent or "null"))
        listener.heard.append(heard)
        status, headers, body = listener.answer(heard)
        try:
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            for part in [body] if isinstance(body, bytes) else body:
                self.wfile.write(part)
        except OSError:
            listener.hung_up.set()

    do_GET = do_PUT = do_DELETE = do_OPTIONS = do_POST

    def log_message(self, *_):
        pass
