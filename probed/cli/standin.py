"""The demo's stand-in for a model server: `python standin.py PORT`.

It greets in OpenAI's streaming format until `POST /break`. From then on it emits garbage, while
`/health` still says 200, until its process is restarted.
"""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN_S = 0.01
BODY_MAX_BYTES = 1 << 20


class StandIn(BaseHTTPRequestHandler):
    broken = False

    def do_GET(self) -> None:
        if self.path == "/health":
            self._send(200, {"status": "ok"})
        elif self.path == "/v1/models":
            self._send(200, {"object": "list", "data": [{"id": "stand-in", "owned_by": "probed"}]})
        else:
            self._send(404, {"error": {"code": 404, "message": "no such route"}})

    def do_POST(self) -> None:
        self.rfile.read(min(int(self.headers.get("Content-Length", 0)), BODY_MAX_BYTES))
        if self.path == "/break":
            StandIn.broken = True
            self._send(200, {"broken": True})
        elif self.path == "/v1/chat/completions":
            self._stream(["G"] * 32 if self.broken else ["Hello", "!"])
        else:
            self.do_GET()

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _send(self, status: int, body: object) -> None:
        self._begin(status, "application/json")
        self.wfile.write(json.dumps(body).encode())

    def _stream(self, tokens: list[str]) -> None:
        self._begin(200, "text/event-stream")
        for token in tokens:
            time.sleep(TOKEN_S)
            self._event({"delta": {"content": token}})
        self._event({"delta": {}, "finish_reason": "length" if self.broken else "stop"})
        self.wfile.write(b"data: [DONE]\n\n")

    def _begin(self, status: int, content_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def _event(self, choice: object) -> None:
        self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())


class _Server(ThreadingHTTPServer):
    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a client may hang up
            raise


if __name__ == "__main__":
    _Server(("127.0.0.1", int(sys.argv[1])), StandIn).serve_forever()
