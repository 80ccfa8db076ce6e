"""A mock of the providers' HTTP APIs."""

from __future__ import annotations

import json
import math
import re
import threading
import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from harness.backends.retry_policy import get_retry_policy, use_retry_policy
from harness.backends.simulated import create_ranking_reply, tokenize_words
from harness.core import HarnessError, Outage, Rejected, Reply
from harness.testing import server
from harness.testing.batches import Batch, BatchEndpoints
from harness.testing.fakes import Fake, FakeError, invalid
from harness.testing.wire.requests import Call, parse_call
from harness.testing.wire.responses import (
    STALLED_RESPONSE,
    Response,
    create_json_response,
    encode_error,
    encode_reply,
)

if TYPE_CHECKING:
    import httpx

_DIMENSIONS = 256
_TOP_N_PATTERN = re.compile(r"^(?!\[|query:).*exactly the best (\d+)", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class Status:
    code: int
    message: str = "a queued status"
    retry_after: float | None = None
    body: Any = None
    headers: Mapping[str, str] = field(default_factory=dict)

    def to_response(self, api: str) -> Response:
        headers = {name.lower(): value for name, value in self.headers.items()}
        if "retry-after" not in headers:
            headers.setdefault("retry-after-ms", "1")  # the SDKs prefer this header, and ignore 0
        if self.retry_after is not None:
            headers["retry-after"] = f"{self.retry_after:g}"
        if self.body is not None:
            return create_json_response(self.code, self.body, headers)
        return encode_error(api, self.code, self.message, headers)


def create_response(call: Call, answer: Any) -> Response | None:
    """Returns None if the connection must be closed without a response."""
    from harness._utils.concurrency import run_blocking

    if isinstance(answer, Status):
        return answer.to_response(call.api)
    fake = Fake(lambda request: answer(call.messages) if callable(answer) else answer)
    try:
        reply = run_blocking(fake.complete(call.request))
        return encode_reply(call, _apply_top_n(call, reply))
    except FakeError:
        raise
    except TimeoutError:
        return STALLED_RESPONSE
    except ConnectionError:
        return None
    except HarnessError as error:
        return _convert_error_to_status(error).to_response(call.api)


def _apply_top_n(call: Call, reply: Reply) -> Reply:
    """A simulated judge ranks every snippet, whatever number the prompt requests."""
    from harness.rankers.llm.replies import read_ranking

    if reply.model != "simulated" or not (counts := _TOP_N_PATTERN.findall(call.prompt)):
        return reply
    ids, error = read_ranking(reply, [snippet.id for snippet in call.request.snippets])
    return (
        reply if error else replace(reply, text=create_ranking_reply(ids[: int(counts[-1])]).text)
    )


def is_embedding_answer(answer: Any) -> bool:
    """Embedding requests take vectors and errors. Other answers stay queued for a ranking."""
    has_vectors = isinstance(answer, Reply) and answer.vectors is not None
    return has_vectors or isinstance(answer, Status | Exception)


def embed_word_counts(call: Call) -> Reply:
    """Returns hashed word counts, so that texts with common words have similar vectors."""
    vectors = []
    for _, text in call.request.snippets:
        counts = [0] * _DIMENSIONS
        for word in tokenize_words(text) or [""]:
            counts[zlib.crc32(word.encode()) % _DIMENSIONS] += 1
        norm = math.hypot(*counts)
        vectors.append([count / norm for count in counts])
    return Reply(vectors=vectors)


def _convert_error_to_status(error: HarnessError) -> Status:
    if isinstance(error, Outage):
        return Status(429 if error.rate_limited else 503, str(error), error.retry_after)
    return Status(400 if isinstance(error, Rejected) else 401, str(error))


class MockLLM:
    """A mock server that answers from a queue, and then from `judge`.

    It listens inside a `with` block. On exit it raises for any request that it could not answer,
    because the code under test may have hidden that error with a fallback.

    The end of a request's path selects the format: `/chat/completions`, `/responses`, `/messages`,
    `:generateContent`, `:streamGenerateContent`, `:rawPredict`, `:streamRawPredict`, `/converse`,
    `/api/chat`, `/systemone`, `/decisions`, `/rerank`, `/embeddings`, `/api/embed` or `/embed`.
    Errors carry `retry-after-ms: 1`, which the harness and the SDKs prefer to `Retry-After`.

    Embeddings need no queued answer, and logprobs come from a queued `Reply`. A fake backend as
    the `judge` expects a `Query:` line, and snippets as `[ID] text`, XML elements or a numbered
    list. Without a judge, a retried request gets the same error again. In a batch job, `status`,
    `timeout` and `disconnect` give a failed, an expired and a missing request. A job can be
    cancelled until a poll shows that it has ended.

    Timeouts and retries take no time with httpx and the OpenAI and Anthropic SDKs, which the
    mock patches while it runs. Other clients wait for their own timeout, or at most 60 seconds.
    For a real delay, pass `headers={"retry-after": "1"}` to `status`. `handler` cannot intercept
    those SDKs, which use httpx2. The mock adds itself to `NO_PROXY`.

    Args:
        judge: A backend, or a sync or async function of the messages.
        setenv: Sets an environment variable, and is responsible for restoring it. By default,
            variables are restored on exit.
    """

    url: str
    """`http://127.0.0.1:PORT`, as Anthropic's SDK expects."""
    base_url: str
    """`url` with `/v1`, as OpenAI's SDK expects."""
    calls: list[Call]
    """Every request that it has received, oldest first."""

    def __init__(
        self, judge: Any = None, *, setenv: Callable[[str, str], None] | None = None
    ) -> None:
        self.judge = judge
        self.calls = []
        self._queue: deque[tuple[Any, float]] = deque()  # each answer, and its delay in seconds
        self._exit_event = threading.Event()
        self._last_error_responses: dict[tuple[str, bytes], Response | None] = {}
        self._errors: list[tuple[str, BaseException]] = []
        self._lock = threading.Lock()
        self._exit_stack = ExitStack()
        self._setenv = setenv or partial(server.set_environment_variable, self._exit_stack)
        self._is_running = False
        self._batch_endpoints = BatchEndpoints(self._handle_call)

    def __enter__(self) -> Self:
        self.url = self._exit_stack.enter_context(server.run_server(self._handle_request))
        self.base_url, self._is_running = f"{self.url}/v1", True
        self._exit_event.clear()
        server.patch_transport_timeouts(self._exit_stack)
        self._exit_stack.enter_context(
            use_retry_policy(replace(get_retry_policy(), initial_delay_s=0))
        )
        for name, value in server.get_no_proxy_variables(server.HOST).items():
            self._setenv(name, value)
        return self

    def __exit__(self, *exc_info: object) -> None:
        __tracebackhide__ = True
        with self._lock:
            self._is_running = False
        self._exit_event.set()
        self._exit_stack.close()
        self.check()

    def reply(self, answer: Any, *, times: int = 1, delay: float = 0) -> Self:
        """Queues an answer.

        Args:
            answer: Text, a function of the messages, or any other answer that `scripted`
                accepts.
            times: The number of requests that receive this answer.
            delay: The seconds that pass before the response is sent.
        """
        self._queue.extend([(answer, delay)] * times)
        return self

    def scores(self, scores: Sequence[Any], *, times: int = 1) -> Self:
        """Queues the response of a rerank endpoint, a decision model or a `groupwise` prompt.

        Args:
            scores: One score per document, in request order. None refuses a decision model's
                question.
            times: The number of requests that receive this answer.
        """
        return self.reply(Reply(scores=list(scores)), times=times)

    def malformed(self, reason: str, ids: Sequence[str] = (), *, times: int = 1) -> Self:
        """Queues an invalid ranking.

        Args:
            reason: One of `MALFORMED`.
            ids: The IDs to build the reply from. Defaults to the prompt's IDs.
            times: The number of requests that receive this answer.
        """
        return self.reply(invalid(reason, ids), times=times)

    def timeout(self, *, times: int = 1) -> Self:
        """Queues a read timeout.

        Args:
            times: The number of requests that receive this answer.
        """
        return self.reply(TimeoutError(), times=times)

    def disconnect(self, *, times: int = 1) -> Self:
        """Queues a connection that closes without a response.

        Args:
            times: The number of requests that receive this answer.
        """
        return self.reply(ConnectionResetError(), times=times)

    def status(
        self,
        code: int,
        message: str = Status.message,
        *,
        retry_after: float | None = None,
        body: Any = None,
        headers: Mapping[str, str] | None = None,
        times: int = 1,
    ) -> Self:
        """Queues an HTTP error in the provider's format.

        Args:
            code: The HTTP status code.
            message: The error message in the body.
            retry_after: The value of the Retry-After header, in seconds.
            body: JSON or text that replaces the provider's error body.
            headers: Additional response headers.
            times: The number of requests that receive this answer.
        """
        return self.reply(Status(code, message, retry_after, body, headers or {}), times=times)

    @property
    def pending(self) -> int:
        """The number of unused answers in the queue."""
        return len(self._queue)

    @property
    def batches(self) -> list[Batch]:
        """The batch jobs that were created, oldest first. Their requests are in `calls` too."""
        return self._batch_endpoints.batches

    def hold_batches(self, is_held: bool = True) -> Self:
        """Reports every batch job as running. By default a job has ended at its first poll.

        Args:
            is_held: False ends the jobs.
        """
        self._batch_endpoints.is_held = is_held
        return self

    def backend(self, api: str = "openai", **settings: Any) -> dict[str, Any]:
        """Returns the settings of a backend that sends its requests to this mock.

        Args:
            api: The provider whose format the backend uses.
            **settings: Additional or overriding backend settings.
        """
        return {"api": api, "model": "simulated", "base_url": self.base_url} | settings

    def redirect_sdks(self) -> None:
        """Sets the base URL and key variables of the OpenAI and Anthropic SDKs until exit."""
        urls = {"OPENAI_BASE_URL": self.base_url, "ANTHROPIC_BASE_URL": self.url}
        keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "mock-llm-key")
        for name, value in (urls | keys).items():
            self._setenv(name, value)

    def handler(self, request: httpx.Request) -> httpx.Response:
        """Answers as the side effect of a respx route, or the handler of an httpx.MockTransport.

        Args:
            request: The intercepted request.
        """
        import httpx

        target = request.url.raw_path.decode()
        response = self._handle_request(request.method, target, request.headers, request.read())
        if response is STALLED_RESPONSE:
            raise server.create_timeout_error(httpx, request)
        if response is None:
            raise httpx.RemoteProtocolError("mock_llm: a queued disconnection", request=request)
        return httpx.Response(response.status, headers=response.headers, content=response.content)

    def check(self) -> None:
        """Raises AssertionError for requests that the mock could not answer, and clears them."""
        __tracebackhide__ = True
        errors, self._errors = self._errors, []
        if errors:
            message, error = errors[0]
            suffix = f" (and {len(errors) - 1} more)" if errors[1:] else ""
            cause = error.__cause__ if isinstance(error, FakeError) else error
            raise AssertionError(message + suffix) from cause

    def _handle_request(
        self, method: str, path: str, headers: Mapping[str, str], content: bytes
    ) -> Response | None:
        try:
            response = self._batch_endpoints.handle_request(method, path, headers, content)
        except Exception as error:
            return self._record_error(path, error)
        return response or self._handle_call(path, headers, content)

    def _handle_call(
        self, path: str, headers: Mapping[str, str], content: bytes
    ) -> Response | None:
        try:
            call = parse_call(path, headers, json.loads(content or "{}"))
            with self._lock:
                if self._is_running:  # only a running mock reverts its patches
                    server.disable_backoff(self._exit_stack)
                self.calls.append(call)
                if self._queue and (
                    call.request.job != "embed" or is_embedding_answer(self._queue[0][0])
                ):
                    answer, delay = self._queue.popleft()
                elif self.judge is None and (path, content) in self._last_error_responses:
                    return self._last_error_responses[path, content]  # a retry gets the same error
                else:
                    answer, delay = self._get_default_answer(call), 0
                if delay:  # a client that retries during the delay has timed out
                    self._last_error_responses[path, content] = STALLED_RESPONSE
            self._exit_event.wait(delay)
            response = create_response(call, answer)
        except BaseException as error:  # pytest.fail() in a judge raises no Exception
            return self._record_error(path, error)
        if response is None or response is STALLED_RESPONSE or response.status >= 400:
            self._last_error_responses[path, content] = response
        else:
            self._last_error_responses.pop((path, content), None)
        return response

    def _record_error(self, path: str, error: BaseException) -> Response:
        detail = error if isinstance(error, FakeError) else f"{type(error).__name__}: {error}"
        message = f"mock_llm could not answer {path}: {detail}"
        self._errors.append((message, error))
        return Status(400, message).to_response("openai")

    def _get_default_answer(self, call: Call) -> Any:
        if call.request.job == "embed":
            return embed_word_counts(call)
        if self.judge is None:
            raise FakeError(
                f"nothing is queued for call {len(self.calls)}. "
                "Queue an answer with mock_llm.reply(...), or set mock_llm.judge"
            )
        return self.judge
