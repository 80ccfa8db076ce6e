"""A loopback model server that ranks by the grade in each text, with scriptable failures."""

import json
import re
import socket
import struct
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

WAIT_TIMEOUT_S = 60  # long enough for a loaded machine


class RecordedRequest(NamedTuple):
    path: str
    headers: dict
    body: dict
    received_at: float


class Server(ThreadingHTTPServer):
    """`script(exchange)` may send a response. If it does not, the correct response is sent."""

    request_queue_size = 256
    block_on_close = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = lambda exchange: None
        self.requests, self.lock = [], threading.Lock()
        self.released = threading.Event()  # unblocks every pending response
        self.model, self.usage = "m-1", {"prompt_tokens": 100, "completion_tokens": 10}
        self.embed_text = lambda text: [parse_grade(text), 1.0] if "grade" in text else [1.0, 0.0]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # tests disconnect deliberately
            super().handle_error(request, address)

    def reset_script(self):
        self.script = lambda exchange: None
        self.requests.clear()

    def list_embedded_texts(self):
        return [text for request in self.requests for text in request.body.get("input", ())]


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        raw_body = self.rfile.read(int(self.headers["content-length"]))
        with suppress(ValueError):  # the client was killed while sending the body
            self.body, self.text, self.is_done = json.loads(raw_body), raw_body.decode(), False
            headers = {name.lower(): value for name, value in self.headers.items()}
            with self.server.lock:
                self.number = len(self.server.requests)
                self.server.requests.append(
                    RecordedRequest(self.path, headers, self.body, time.monotonic())
                )
            self.server.script(self)
            if not self.is_done:
                self.send_json(200, self.build_response())

    def build_response(self):
        body, server = self.body, self.server
        if self.path.endswith("/embeddings"):
            data = [
                {"index": i, "embedding": server.embed_text(t)} for i, t in enumerate(body["input"])
            ]
            return {"data": data[::-1], "usage": {"prompt_tokens": 5 * len(data)}}
        if self.path.endswith("/rerank"):
            texts = enumerate(body.get("documents") or body["texts"])
            rows = [
                {"index": i, "relevance_score": parse_grade(t), "score": parse_grade(t)}
                for i, t in texts
            ]
            rows.sort(key=lambda row: -row["score"])
            return rows if "texts" in body else {"results": rows}
        lines = re.findall(r"^\[(\S+)\] (.*)$", body["messages"][-1]["content"], re.MULTILINE)
        ids = [name for name, text in sorted(lines, key=lambda line: -parse_grade(line[1]))]
        choice = {"message": {"content": json.dumps({"ranking": ids})}, "finish_reason": "stop"}
        return {"choices": [choice], "usage": server.usage, "model": server.model}

    def send_json(self, status, body="", headers=(), sent_fraction=1.0):
        content = json.dumps(body).encode()
        self._send_headers(status, len(content), headers)
        self.wfile.write(content[: int(len(content) * sent_fraction)])
        self.close_connection = sent_fraction < 1

    def send_api_error(self, status, message="no", headers=(), **fields):
        self.send_json(status, {"error": {"message": message, **fields}}, headers)

    def reset_connection(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.is_done = self.close_connection = True

    def block_response(self):
        self.server.released.wait()

    def stream_slowly(self):
        self._send_headers(200, 1_000_000)
        while not self.server.released.wait(0.02):
            self.wfile.write(b" ")

    def _send_headers(self, status, length, headers=()):
        self.is_done = True
        self.send_response(status)
        for name, value in {"content-length": length, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


def parse_grade(text):
    return int(match[1]) if (match := re.search(r"grade (\d+)", text)) else 0


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_s=WAIT_TIMEOUT_S):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"condition is still false after timeout_s={timeout_s}"
        time.sleep(0.005)
