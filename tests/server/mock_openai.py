"""A scripted OpenAI server on a free loopback port."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"


@dataclass
class Reply:
    parts: list[bytes]
    status: int = 200
    content_type: str = "text/event-stream"
    cut_off: bool = False


def event(**fields):
    return b"data: " + json.dumps(fields, ensure_ascii=False).encode() + b"\n\n"


def delta(finish_reason=None, **fields):
    return event(choices=[{"delta": fields, "finish_reason": finish_reason}])


def usage(prompt_tokens, completion_tokens):
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}


def refusal(status, body):
    return Reply([json.dumps(body).encode()], status, "application/json")


def answer(body):
    """An é for each token asked for."""
    count = body.get("max_tokens", 2)
    reason = "length" if "max_tokens" in body else "stop"
    if "messages" in body:
        parts = [delta(role="assistant", content=""), *[delta(content="é")] * count, delta(reason)]
    else:
        parts = [event(choices=[{"text": "é"}])] * count
        parts.append(event(choices=[{"text": "", "finish_reason": reason}]))
    prompt = body.get("prompt") or body["messages"][-1]["content"]
    return Reply([*parts, event(choices=[], usage=usage(len(prompt), count)), DONE])


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        listing = {"data": [{"id": name} for name in self.server.models]}
        self._send(Reply([json.dumps(listing).encode()], content_type="application/json"))

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.bodies.append(body)
            server.paths.append(self.path)
            server.keys.append(self.headers["Authorization"])
            reply = server.script.pop(0) if server.script else answer(body)
            server.waiting += 1
            server.most_waiting = max(server.most_waiting, server.waiting)
        server.gate.wait()
        with server.lock:
            server.waiting -= 1
        self._send(reply)

    def _send(self, reply):
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.close_connection = True
        try:
            for part in reply.parts if reply.cut_off else [*reply.parts, b""]:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
        except ConnectionError:
            pass  # a client may leave at an error or at [DONE]

    def log_message(self, *arguments):
        pass


class MockServer(ThreadingHTTPServer):
    """Sends the replies in `script` first, and then ordinary answers."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = ["first", "second"]
        self.script, self.bodies, self.paths, self.keys = [], [], [], []
        self.lock, self.gate = threading.Lock(), threading.Barrier(1)
        self.waiting = self.most_waiting = 0


@contextmanager
def running_mock():
    with MockServer() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.gate.abort()
            server.shutdown()
            thread.join()
