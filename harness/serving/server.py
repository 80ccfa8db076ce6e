"""`rerank-harness serve`: a `Reranker` behind HTTP, with authentication and metrics."""

import asyncio
import gc
import hmac
import ipaddress
import json
import logging
import math
import os
import signal
import socket
import sys
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import prometheus_client
import uvicorn
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from harness._utils.concurrency import run_in_thread
from harness._utils.formatting import escape_control_characters
from harness.backends.errors import resembles_key
from harness.core import InputError
from harness.rankers.ranking import Ranking
from harness.serving.dispatcher import PendingQuery
from harness.serving.protocol import MAX_BODY_BYTES, Json, RerankRequest, parse_request
from harness.serving.reranker import DEFAULT_DEADLINE_MS, Reranker

RERANK_PATHS = ("/rerank", "/v1/rerank", "/v2/rerank")
_LATENCY_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 30)
_GAUGE_NAMES = ("circuit_open", "unconfirmed_usd")  # the other counters never decrease
_KEEP_ALIVE_S = 75  # longer than clients keep an idle connection, so that they close it first
_SHUTDOWN_TIMEOUT_S = 5  # beyond the deadline, for a client that is slow to send or to read
_WARNING_INTERVAL_S = 60
_RESPONSE_MS = 1  # the CPU time to end a query and write its response, with a margin
_MAX_RESERVE_SHARE = 0.25  # of the deadline
_MAX_INLINE_BYTES = 100_000  # a larger body is parsed in a thread, or it would block the event loop
_SWITCH_INTERVAL_S = 0.001  # the event loop waits this long for the GIL after each system call
_arrival_time = ContextVar[float]("arrival_time")  # by `time.monotonic`
_logger = logging.getLogger("harness")


class HttpReranker(Reranker):
    """Answers the bodies of rerank requests."""

    _min_default_deadline_ms = DEFAULT_DEADLINE_MS
    _next_warning_time: float = 0
    _in_flight_count: int = 0

    @cached_property
    def _start_lock(self) -> asyncio.Lock:
        return asyncio.Lock()

    @property
    def deadline_ms(self) -> float:
        return self._dispatcher.worker.deadline_ms

    async def answer_request(self, content: bytes, arrival_time: float) -> Json:
        """Raises InputError for a bad request. A model's failure gives the fallback order."""
        # Responses are written one at a time, so those of a burst cannot all wait for the deadline.
        reserve_ms = min(
            self._in_flight_count * _RESPONSE_MS, self.deadline_ms * _MAX_RESERVE_SHARE
        )
        request_id = str(uuid.uuid4())
        start_request = partial(
            self._start_request, content, request_id, arrival_time, reserve_ms / 1000
        )
        self._in_flight_count += 1
        try:
            # One query starts in each iteration of the event loop, so that the other requests of a
            # burst are read in between.
            async with self._start_lock:
                await asyncio.sleep(0)
            is_large = len(content) > _MAX_INLINE_BYTES
            request, ranking = await run_in_thread(start_request) if is_large else start_request()
            if isinstance(ranking, PendingQuery):
                ranking = await self._dispatcher.wait_for_query_async(ranking)
        finally:
            self._in_flight_count -= 1
        if ranking.fell_back and arrival_time >= self._next_warning_time:
            self._next_warning_time = arrival_time + _WARNING_INTERVAL_S
            _logger.warning("a query fell back: %s", _describe_fallback(ranking))
        return request.format_response(request_id, ranking)

    def _start_request(
        self, content: bytes, request_id: str, arrival_time: float, reserve_s: float
    ) -> tuple[RerankRequest, PendingQuery | Ranking]:
        """In shadow mode, the ranking is known at once."""
        request = parse_request(
            content, self._reader.find_id_key, requires_ids=bool(self._shadow_log)
        )
        body, query, records = request.body, request.body["query"], request.records
        scope = body.get("tenant"), body.get("groups") or (), body.get("query_fields")
        try:
            if self._shadow_log:
                return request, self._run_in_shadow(query, records, *scope, request_id)
            parsed = self._reader.parse_query(query, records, *scope)
            return request, self._dispatcher.start_query(parsed, arrival_time, reserve_s)
        except InputError as error:
            raise InputError(request.redact_message(str(error))) from None


def _describe_fallback(ranking: Ranking) -> str:
    """Omits the provider's own text, which could quote the query."""
    cause = (ranking.error or "a reply was invalid, or a call was rejected").partition(":")[0]
    return escape_control_characters(cause.removesuffix(", after"))


class _TimedProtocol(AutoHTTPProtocol):  # type: ignore[valid-type, misc]
    """Records when a request is read. In a burst, its handler starts after all are read."""

    def data_received(self, data: bytes) -> None:
        _arrival_time.set(time.monotonic())  # the handler's task copies this context
        super().data_received(data)


class Service:
    """The HTTP endpoints. Without `api_key`, they refuse requests that a web page could forge."""

    def __init__(self, reranker: HttpReranker, host: str, api_key: bytes | None) -> None:
        self._reranker, self._host, self._api_key = reranker, host.lower(), api_key
        self._registry = registry = prometheus_client.CollectorRegistry()
        self._request_counter = prometheus_client.Counter(
            "rerank_requests", "Rerank requests, by HTTP status", ["status"], registry=registry
        )
        self._latency_histogram = prometheus_client.Histogram(
            "rerank_latency_seconds",
            "The duration of the rerank requests that were answered",
            buckets=_LATENCY_BUCKETS_S,
            registry=registry,
        )
        prometheus_client.ProcessCollector(registry=registry)
        registry.register(self)

    def create_server(self) -> uvicorn.Server:
        routes = [Route(path, self._handle_rerank, methods=["POST"]) for path in RERANK_PATHS]
        routes += [Route("/health", self._get_health), Route("/metrics", self._get_metrics)]
        app = Starlette(routes=routes, exception_handlers={HTTPException: _handle_http_error})
        deadline_s = math.ceil(self._reranker.deadline_ms / 1000)
        config = uvicorn.Config(
            app,
            http=_TimedProtocol,
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,  # a URL can hold a query or a key
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=deadline_s + _SHUTDOWN_TIMEOUT_S,
        )
        return uvicorn.Server(config)

    def collect(self) -> Iterator[Metric]:
        """Implements prometheus-client's collector protocol."""
        for name, value in self._reranker.get_counters().items():
            family = GaugeMetricFamily if name in _GAUGE_NAMES else CounterMetricFamily
            yield family(f"rerank_{name}", f"`{name}` of Reranker.get_counters()", value)

    async def _get_health(self, request: Request) -> Response:
        """It needs no key, and ignores the model: a restart would not end a provider's outage."""
        if not self._api_key:
            self._authorize_request(request)
        return _create_response({"status": "ok"})

    async def _get_metrics(self, request: Request) -> Response:
        self._authorize_request(request)
        content = prometheus_client.generate_latest(self._registry)
        return Response(content, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    async def _handle_rerank(self, request: Request) -> Response:
        arrival_time = _arrival_time.get()
        try:
            self._authorize_request(request)
            content = await _read_body(request)
            response = _create_response(await self._reranker.answer_request(content, arrival_time))
            self._latency_histogram.observe(time.monotonic() - arrival_time)
        except HTTPException as error:
            response = await _handle_http_error(request, error)
        except InputError as error:
            response = _create_response({"message": str(error)}, 400)
        except Exception as error:  # its message could quote the request
            frame = traceback.extract_tb(error.__traceback__)[-1]
            location = f"{Path(frame.filename).name}:{frame.lineno}"
            _logger.error(message := f"unexpected {type(error).__name__} at {location}")
            response = _create_response({"message": message}, 500)
        self._request_counter.labels(response.status_code).inc()
        return response

    def _authorize_request(self, request: Request) -> None:
        headers = request.headers
        if self._api_key:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            is_valid = hmac.compare_digest(token.strip().encode("latin-1"), self._api_key)
            if not (is_valid and scheme.lower() == "bearer"):
                message = "the API key is missing or wrong. Send Authorization: Bearer KEY"
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
            return
        # A web page can point its own host name at loopback, and can post forms and plain text.
        if not self._is_own_host(headers.get("host", "")):
            raise HTTPException(403, "without an API key, the Host header must name loopback")
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and media_type != "application/json":
            raise HTTPException(415, "Content-Type must be application/json")

    def _is_own_host(self, host_header: str) -> bool:
        try:
            name = urlsplit(f"//{host_header}").hostname or ""
            return name in ("localhost", self._host) or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False


async def _read_body(request: Request) -> bytes:
    """Starlette's own `max_body_size` answers without naming the limit."""
    content, declared_length = bytearray(), int(request.headers.get("content-length", 0))
    try:
        if declared_length <= MAX_BODY_BYTES:
            async for chunk in request.stream():
                content += chunk
                if len(content) > MAX_BODY_BYTES:
                    break
            else:
                return bytes(content)
    except ClientDisconnect:
        raise HTTPException(400, "the client disconnected") from None
    raise HTTPException(413, f"the body's size is past the limit of {MAX_BODY_BYTES:,} bytes")


async def _handle_http_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _create_response({"message": error.detail}, error.status_code, error.headers)


def _create_response(
    body: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Starlette's JSONResponse cannot encode a returned document that has a lone surrogate."""
    return Response(json.dumps(body), status, headers, "application/json")


def run_service(
    directory: Path,
    host: str,
    port: int,
    api_key_env: str | None,
    on_ready: Callable[[str, float], None],
    **options: Any,
) -> None:
    """Serves until SIGTERM or Ctrl-C, then finishes the pending queries and the shadow log.

    Args:
        directory: The result directory.
        host: The address or name to listen on.
        port: The TCP port. With 0, the operating system selects one.
        api_key_env: The environment variable that holds the clients' key.
        on_ready: Gets the base URL and the deadline in milliseconds, once the service is ready.
        **options: The keywords of `Reranker.from_result`.
    """
    api_key = None if api_key_env is None else _read_api_key(api_key_env)
    # Binding first reports a port in use before a model is loaded.
    with (
        _bind_socket(host, port, has_key=bool(api_key)) as listener,
        HttpReranker.from_result(directory, **options) as reranker,
    ):
        server = Service(reranker, host, api_key).create_server()
        server.config.load()
        with _translate_socket_errors(host, port):
            listener.listen(server.config.backlog)
        # After its shutdown, uvicorn raises the signal again, which would end the process before
        # the shadow log is complete.
        signal.signal(signal.SIGTERM, server.handle_exit)
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        gc.freeze()  # a full collection of the loaded objects would stall every request
        address, bound_port = listener.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{bound_port}"
        on_ready(url, reranker.deadline_ms)
        try:
            server.run([listener])
        finally:
            gc.unfreeze()  # or native libraries report their frozen objects as leaks at exit


def _read_api_key(variable: str) -> bytes:
    if not (key := os.environ.get(variable, "").strip()):
        name = "" if resembles_key(variable) else f" {variable}"
        raise InputError(f"--api-key-env: the environment variable{name} is unset or empty")
    return os.fsencode(key)


@contextmanager
def _bind_socket(host: str, port: int, *, has_key: bool) -> Iterator[socket.socket]:
    """A name that has addresses in both families, such as `localhost`, gets the IPv4 one."""
    with _translate_socket_errors(host, port):
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, socket_type, protocol, _, address = min(addresses, key=lambda item: item[0])
    if not (has_key or ipaddress.ip_address(address[0]).is_loopback):
        raise InputError(f"--host {host} is not loopback, so it needs a key: pass --api-key-env")
    with _translate_socket_errors(host, port):
        listener = socket.socket(family, socket_type, protocol)
    with listener:
        if os.name == "posix":  # on Windows, this option would share a port that is in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with _translate_socket_errors(host, port):
            listener.bind(address)
        yield listener


@contextmanager
def _translate_socket_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "invalid host name"
        raise InputError(f"cannot listen on host {host}, port {port}: {reason}") from None
