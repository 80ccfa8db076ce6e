"""A search engine on loopback that answers in OpenSearch's format."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


@dataclass
class FakeEngine:
    """Returns its documents in order, for any query."""

    documents: dict  # each `_source`, by id
    url: str = ""
    status: int = 200
    overrides: dict = field(default_factory=dict)  # of the response's top-level keys
    bodies: list = field(default_factory=list)
    authorization: str | None = None

    def build_response(self, body):
        self.bodies.append(body)
        hits = [{"_id": key, "_source": source} for key, source in self.documents.items()]
        shards = {"total": 1, "successful": 1, "failed": 0}
        response = {"timed_out": False, "_shards": shards, "hits": {"hits": hits[: body["size"]]}}
        return response | self.overrides


@contextmanager
def start_fake_engine(documents):
    engine = FakeEngine(documents)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            engine.authorization = self.headers["authorization"]
            self.send_response(engine.status)
            self.end_headers()
            self.wfile.write(json.dumps(engine.build_response(body)).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        engine.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield engine
        finally:
            server.shutdown()
