"""An OpenAI-compatible server on loopback, whose replies and timings the test chooses."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def event(chunk):
    return f"data: {chunk if isinstance(chunk, str) else json.dumps(chunk)}\n\n".encode()


def text_event(text, finish_reason=None):
    return event({"choices": [{"index": 0, "text": text, "finish_reason": finish_reason}]})


def stream(tokens, per_chunk=1, first=0, gap=0, usage=True):
    """A script: bytes to send, and seconds to wait. Each letter is a token of the tiny model."""
    script = [first]
    for start in range(0, tokens, per_chunk):
        last = start + per_chunk >= tokens
        script += [text_event("a" * min(per_chunk, tokens - start), "length" if last else None)]
        script += [gap] * (not last)
    counts = [event({"choices": [], "usage": {"completion_tokens": tokens}})]
    return [*script, *counts * usage, event("[DONE]")]


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        self._send(200, "application/json", [json.dumps({"data": self.server.models}).encode()])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(
            {"path": self.path, "key": self.headers["authorization"], **body}
        )
        reply = self.server.answer(body)
        if isinstance(reply, tuple):
            self._send(reply[0], "application/json", [json.dumps(reply[1]).encode()])
        elif reply is not None:
            self._send(200, "text/event-stream", reply)

    def _send(self, status, kind, script):
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("content-type", kind)
            self.end_headers()
            for step in script:
                self.wfile.write(step) if isinstance(step, bytes) else time.sleep(step)

    def log_message(self, *arguments):
        pass


class MockServer(ThreadingHTTPServer):
    """`answer` gives a script, or a status with a body, or None to hang up."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models, self.requests = [{"id": "mock"}], []
        self.answer = lambda body: stream(body["max_tokens"])
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
