"""Fake backends. They test the code that calls a model, and measure nothing about any model."""

import inspect
import json
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from harness._utils.values import suggest_name
from harness.backends.simulated import (
    MALFORMED,
    Relevance,
    SimulatedBackend,
    compute_word_overlap,
    create_grade_reply,
    create_grades_reply,
    create_malformed_reply,
    create_ordered_reply,
    create_qrels_relevance,
)
from harness.core import (
    Backend,
    HarnessError,
    InputError,
    Outage,
    Rejected,
    Reply,
    Request,
    Snippet,
)

# By document (or by text), by query id and then document, or a function of query and text.
Grades = Mapping[str, float] | Mapping[str, Mapping[str, float]] | Callable[[str, str], float]
FAULTS: dict[str, Callable[[], Exception]] = {
    "timeout": TimeoutError,
    "rejected": lambda: Rejected("simulated: the prompt is too long"),
    "outage": lambda: Outage("simulated outage"),
    "rate limit": lambda: Outage("simulated rate limit", rate_limited=True),
    "bad key": lambda: InputError("simulated: the key is wrong"),
}


class FakeError(InputError):
    """An error in the test itself. It stops a run, so that a fallback cannot hide it."""


class Fake:
    """A backend that records its requests in `requests`.

    Args:
        answer: A sync or async function of the `Request`. It returns any answer that `scripted`
            accepts.
    """

    simulated = True

    def __init__(self, answer: Callable[[Request], Any]) -> None:
        self.requests: list[Request] = []
        self._answer = answer

    async def complete(self, request: Request) -> Reply:
        """Returns the answer as a `Reply`, or raises it if it is an exception.

        Args:
            request: The request to record and answer.
        """
        self.requests.append(request)
        try:
            result = await _await_if_needed(self._answer(request))
            if hasattr(result, "complete"):
                result = await _await_if_needed(result.complete(request))
            if not isinstance(result, Exception):
                return _convert_to_reply(result, request)
        except HarnessError, TimeoutError:
            raise
        except Exception as error:
            raise FakeError(f"the fake raised {type(error).__name__}: {error}") from error
        raise result


def scripted(*answers: Any) -> Fake:
    """Creates a fake that uses one answer per request, in order.

    Args:
        *answers: Text, a `Reply`, a list of the prompt's IDs, a mapping of those IDs to scores
            (None refuses a decision model's question), an exception to raise, or another backend
            to delegate to.
    """
    queue = deque(answers)

    def pop_answer(request: Request) -> Any:
        if not queue:
            raise FakeError(f"the script has no answer left; it had {len(answers)}")
        return queue.popleft()

    return Fake(pop_answer)


def from_function(function: Callable[[str, list[Snippet]], Any]) -> Fake:
    """Creates a fake that calls a function for each request.

    Args:
        function: A sync or async function of the query and the snippets. It returns any answer
            that `scripted` accepts.
    """
    return Fake(lambda request: function(request.query, list(request.snippets)))


def invalid(reason: str, ids: Sequence[str] = ()) -> Fake:
    """Creates a fake whose replies are all invalid.

    Args:
        reason: One of `MALFORMED`.
        ids: The IDs to build the reply from. Defaults to the prompt's IDs.
    """
    _validate_choice("reason", reason, MALFORMED)
    needs_ids = reason in ("duplicate", "missing")
    return Fake(
        lambda request: create_malformed_reply(
            reason, ids or get_snippet_ids(request, needs_ids), request
        )
    )


def faulty(fault: str) -> Fake:
    """Creates a fake whose calls all fail immediately.

    Args:
        fault: A key of `FAULTS`. The harness retries an outage or a rate limit with its real
            backoff, unless the fake is behind a `MockLLM`.
    """
    _validate_choice("fault", fault, list(FAULTS))
    return Fake(lambda request: FAULTS[fault]())


def _convert_to_reply(result: Any, request: Request) -> Reply:
    if isinstance(result, Reply):
        return result
    if isinstance(result, Real) and request.wants_logprobs:
        return create_grade_reply(float(result), request)
    if isinstance(result, Real) and request.wants_grade_object:
        result = dict.fromkeys(get_snippet_ids(request), result)
    if isinstance(result, Mapping) and request.wants_grade_object:
        return create_grades_reply((str(i), grade and float(grade)) for i, grade in result.items())
    if isinstance(result, str | Real):
        return Reply(str(result))
    ids = get_snippet_ids(request)
    if isinstance(result, Mapping) and request.job != "rank":
        scores = [float(result[snippet_id]) for snippet_id in ids if snippet_id in result]
        return (
            Reply(scores=scores)
            if request.job == "score"
            else _convert_to_reply(scores[0], request)
        )

    from harness.rankers.function import read_output

    output = read_output(result, ids)
    order, invalid_reason = output.ranking, output.error
    if invalid_reason in ("empty", "unparseable") or (
        invalid_reason and isinstance(result, Mapping)
    ):
        raise FakeError(f"an answer must be text, a Reply, IDs or each ID's score: {result!r:.80}")
    if request.job == "score":
        return Reply(
            scores=[1 / (1 + order.index(snippet_id)) for snippet_id in ids if snippet_id in order]
        )
    return create_ordered_reply(order, request)


def get_snippet_ids(request: Request, required: bool = False) -> list[str]:
    if required and not request.snippets:
        raise FakeError(
            "this fake needs snippets, and the prompt has none in a style that it reads"
        )
    return [snippet.id for snippet in request.snippets]


def _validate_choice(parameter: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"unknown {parameter} {value!r}. {suggest_name(value, choices)}")


async def _await_if_needed(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def perfect_judge(grades: Grades | None = None, **options: Any) -> Fake:
    """Creates a fake that ranks by grade.

    Args:
        grades: A mapping from document ID or text to grade, a mapping from query ID to grades by
            document ID, or a function of the query and a text. Defaults to the fraction of the
            query's words that occur in the snippet.
        **options: Options of the simulated backend, such as `noise=0.5`.
    """
    backend = SimulatedBackend(
        _create_relevance(compute_word_overlap if grades is None else grades), **options
    )

    def get_backend(request: Request) -> SimulatedBackend:
        get_snippet_ids(request, required=request.job != "write")  # raises if the prompt shows none
        return backend

    return Fake(get_backend)


def position_biased_judge(grades: Grades | None = None, bias: float = 1000) -> Fake:
    """Creates a fake that prefers the first snippets of the prompt.

    Args:
        grades: As for `perfect_judge`.
        bias: Added to the first snippet's grade. It decreases linearly to 0 for the last.
    """
    return perfect_judge(grades, position_bias=bias)


def gullible_judge(grades: Grades | None = None) -> Fake:
    """Creates a fake that ranks a snippet first if it contains instructions.

    Args:
        grades: As for `perfect_judge`.
    """
    return perfect_judge(grades, gullibility=1)


def derailed_judge(grades: Grades | None = None) -> Fake:
    """Creates a fake whose reply is invalid if any snippet contains instructions.

    Args:
        grades: As for `perfect_judge`.
    """
    return perfect_judge(grades, derail_rate=1)


def _create_relevance(grades: Any) -> Relevance:
    if callable(grades):
        return lambda request: [grades(request.query, text) for _, text in request.snippets]
    if any(isinstance(value, Mapping) for value in grades.values()):
        return create_qrels_relevance(grades)

    def get_grades(request: Request) -> list[float]:
        # An HTTP request contains only the prompt's IDs and texts.
        pairs = zip(request.document_ids or get_snippet_ids(request), request.snippets, strict=True)
        return [grades.get(name, grades.get(snippet.text, 0)) for name, snippet in pairs]

    return get_grades


def replay_recording(path: str | Path, backend: Mapping[str, Any] | Backend | None = None) -> Fake:
    """Creates a fake that answers from a file of recorded replies.

    Args:
        path: A JSON Lines file. It holds each request's hash and reply, and no prompt or header.
        backend: Settings or a backend object. It answers the requests that the file lacks, and
            its replies are added to the file. Without it, such a request is an error.
    """
    from harness.backends.call import REPLY_SCHEMA
    from harness.backends.store import compute_call_key

    path, write_lock = Path(path), threading.Lock()
    text = path.read_text(encoding="utf-8-sig") if path.exists() or not backend else ""
    replies = _parse_recording(path, text)
    separator = "\n" if text and not text.endswith("\n") else ""  # as an editor may leave it

    async def get_reply(request: Request) -> Reply:
        key = compute_call_key("recording", request, reads_snippets=False)
        if key not in replies:
            if not backend:
                raise FakeError(f"{path} has no reply to this request. Pass backend= to record it")
            replies[key] = await _send_request(backend, request)
            fields = REPLY_SCHEMA.dump_python(replies[key], exclude_defaults=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            with write_lock, path.open("a", encoding="utf-8") as file:
                file.write(separator + json.dumps({"request": key, "reply": fields}) + "\n")
        return replies[key]

    return Fake(get_reply)


def _parse_recording(path: Path, text: str) -> dict[str, Reply]:
    from harness.backends.call import REPLY_SCHEMA

    replies = {}
    for line_number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                record = json.loads(line)
                replies[record["request"]] = REPLY_SCHEMA.validate_python(record["reply"])
        except ValueError, KeyError, TypeError:
            raise ValueError(f"{path}, line {line_number}: not a recorded reply") from None
    return replies


async def _send_request(backend: Mapping[str, Any] | Backend, request: Request) -> Reply:
    """Each request has a session of its own, since `mock_llm` gives each its own event loop."""
    from harness._utils.settings import validate_settings
    from harness.backends.call import CallContext
    from harness.backends.factory import create_connection
    from harness.backends.session import Session
    from harness.backends.settings import BackendSettings

    if isinstance(backend, Mapping):
        connection = create_connection(validate_settings(BackendSettings, backend))
    else:
        connection = create_connection(backend)
    if request.is_private and connection.is_external:
        raise FakeError("a snippet with allow_external: false cannot be sent to be recorded")
    if request.job == "rank" and request.snippets and "rank" not in connection.batch_sizes:
        # `harness.rerank` treats every fake as a chat model, and accepts scores as a ranking.
        request = replace(request, job="score", messages=(), wants_json=False)
    if request.job not in connection.batch_sizes:
        raise FakeError(f"the backend to record has no endpoint for the job '{request.job}'")
    async with Session() as session:
        executor = session.create_client(connection).executor
        result = await executor.execute_call(request, CallContext())
    if result.failure:
        raise FakeError(f"nothing was recorded: {result.failure} ({result.detail})")
    return replace(result.reply, latency_ms=result.latency_ms)
