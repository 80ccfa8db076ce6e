"""A loopback HTTP server that starts and stops without polling."""

import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from importlib import import_module
from importlib.util import find_spec
from socketserver import TCPServer
from typing import Any
from unittest.mock import patch

from harness.testing.wire.responses import TIMEOUT_HEADER, Response

HOST = "127.0.0.1"
# Takes the method, the path with its query, the headers and the body. None disconnects.
RequestHandler = Callable[[str, str, Mapping[str, str], bytes], Response | None]
_JOIN_TIMEOUT_S = 2  # a judge that never returns must not block the test suite


@contextmanager
def run_server(respond: RequestHandler) -> Iterator[str]:
    """Yields the server's URL."""
    with _Server(respond) as server:
        listener = threading.Thread(target=server.accept_connections, name="mock_llm", daemon=True)
        listener.start()
        try:
            yield f"http://{HOST}:{server.server_address[1]}"
        finally:
            server.is_open = False
            socket.create_connection(server.socket.getsockname()).close()  # wakes the listener
            listener.join()
            server.close_connections()


class _Server(TCPServer):
    request_queue_size = 1024  # a full backlog makes a client retry after a second

    def __init__(self, respond: RequestHandler) -> None:
        super().__init__((HOST, 0), _Handler)
        self.respond, self.is_open = respond, True
        self._workers: dict[socket.socket, threading.Thread] = {}

    def accept_connections(self) -> None:
        while self.is_open:
            self.handle_request()

    def process_request(self, request: Any, client_address: Any) -> None:
        def handle_connection() -> None:
            with request, suppress(OSError):  # the client may disconnect at any time
                self.finish_request(request, client_address)

        self._workers[request] = threading.Thread(
            target=handle_connection, name="mock_llm", daemon=True
        )
        self._workers[request].start()

    def close_connections(self) -> None:
        for connection in self._workers:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        for worker in self._workers.values():
            worker.join(_JOIN_TIMEOUT_S)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 60  # seconds; ends a queued timeout for a client that has no read timeout

    def do_POST(self) -> None:
        response = self.server.respond(
            self.command, self.path, dict(self.headers), self._read_body()
        )
        if response is None:
            self.close_connection = True
            return
        self.send_response(response.status)
        for name, value in {"content-length": len(response.content), **response.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(response.content)
        # The declared body was not sent: block until the client disconnects.
        if "content-length" in response.headers:
            self.rfile.read(1)
            self.close_connection = True

    do_GET = do_DELETE = do_POST

    def _read_body(self) -> bytes:
        if self.headers.get("transfer-encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while size := int(self.rfile.readline().strip() or b"0", 16):
            chunks.append(self.rfile.read(size + 2)[:size])
        self.rfile.readline()
        return b"".join(chunks)

    def log_message(self, format: str, *args: Any) -> None:
        """Disables logging. `MockLLM.calls` records the requests."""


# A timeout or a reset has no Retry-After header, so the initial backoff is set to zero.
_INITIAL_BACKOFF_ATTRIBUTES = {
    "openai._base_client": "INITIAL_RETRY_DELAY",
    "anthropic._base_client": "INITIAL_RETRY_DELAY",
}


def create_timeout_error(library: Any, request: Any) -> Exception:
    """Without a read timeout, only an outer deadline such as asyncio.timeout can expire."""
    if request.extensions.get("timeout", {}).get("read") is None:
        return TimeoutError("mock_llm: a queued timeout")
    error: Exception = library.ReadTimeout("mock_llm: a queued timeout", request=request)
    return error


def patch_transport_timeouts(exit_stack: ExitStack) -> None:
    for name in filter(find_spec, ("httpx", "httpx2")):
        _patch_transports(import_module(name), exit_stack)


def disable_backoff(exit_stack: ExitStack) -> None:
    """Patches only modules that are already imported, because importing an SDK is slow."""
    for module, name in _INITIAL_BACKOFF_ATTRIBUTES.items():
        if getattr(sys.modules.get(module), name, 0):
            exit_stack.enter_context(patch.object(sys.modules[module], name, 0))


def get_no_proxy_variables(host: str) -> dict[str, str]:
    """The environment variables that make requests to `host` bypass any proxy."""
    current_hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = f"{current_hosts},{host}" if current_hosts else host
    return {} if current_hosts == "*" else {"no_proxy": hosts, "NO_PROXY": hosts}


def set_environment_variable(exit_stack: ExitStack, name: str, value: str) -> None:
    if name in os.environ:
        exit_stack.callback(os.environ.__setitem__, name, os.environ[name])
    else:
        exit_stack.callback(os.environ.pop, name, None)
    os.environ[name] = value


def _patch_transports(library: Any, exit_stack: ExitStack) -> None:
    send = library.HTTPTransport.handle_request
    send_async = library.AsyncHTTPTransport.handle_async_request

    def handle_request(transport: Any, request: Any) -> Any:
        response = send(transport, request)
        if TIMEOUT_HEADER in response.headers:
            response.close()
            raise create_timeout_error(library, request)
        return response

    async def handle_async_request(transport: Any, request: Any) -> Any:
        response = await send_async(transport, request)
        if TIMEOUT_HEADER in response.headers:
            await response.aclose()
            raise create_timeout_error(library, request)
        return response

    exit_stack.enter_context(patch.object(library.HTTPTransport, "handle_request", handle_request))
    exit_stack.enter_context(
        patch.object(library.AsyncHTTPTransport, "handle_async_request", handle_async_request)
    )
