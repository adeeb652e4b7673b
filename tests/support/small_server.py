"""The least that passes for a model server, as a unit's program: `small_server.py [PORT]`.

Without a port it takes the socket that systemd hands it. Its faults come from the environment:
each request keeps LEAK_BYTES or writes CACHE_BYTES, and gets garbage while BROKEN_WHILE exists.
"""

import json
import os
import socket
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TEXT = "Hello! How can I help you today?"
LEAKED = []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/v1/models":
            self.answer(200, json.dumps({"object": "list", "data": [{"id": "small"}]}))
        else:
            self.answer(404, "{}")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        LEAKED.append(b"x" * int(os.environ.get("LEAK_BYTES", 0)))
        if size := int(os.environ.get("CACHE_BYTES", 0)):
            with Path("/cache").open("ab") as cache:
                cache.write(b"x" * size)
                os.fsync(cache)
        text = "G" * 64 if Path(os.environ.get("BROKEN_WHILE", "")).is_file() else TEXT
        part = "delta" if body.get("stream") else "message"
        choice = {"index": 0, part: {"role": "assistant", "content": text}, "finish_reason": "stop"}
        reply = json.dumps({"model": "small", "choices": [choice]})
        if body.get("stream"):
            self.answer(200, f"data: {reply}\n\ndata: [DONE]\n\n", "text/event-stream")
        else:
            self.answer(200, reply)

    def answer(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 0
    server = ThreadingHTTPServer(("127.0.0.1", port), Handler, bind_and_activate=bool(port))
    if not port:
        server.socket = socket.socket(fileno=3)
    server.serve_forever()
