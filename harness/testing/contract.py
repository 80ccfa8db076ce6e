"""The contract that a backend must satisfy."""

from collections.abc import Sequence
from typing import get_args

from harness._utils.values import as_list
from harness.core import Backend, Finish, Job, Rejected, Reply, Request, Snippet, Usage

_QUERY = "how do I descale a kettle"
_TEXTS = (
    "Boil equal parts of water and vinegar in the kettle, then rinse it twice.",
    'Le thé préféré: 緑茶 🍵, "quoted", {braces} and a back\\slash.',
    "",
)
_CONCURRENT_ID_PREFIXES = ("bcd", "fgh", "jkl")  # one request per prefix


def assert_backend(backend: Backend, jobs: Job | Sequence[Job] = "rank") -> None:
    """Asserts that the backend's replies are well formed. Relevance is not checked.

    Args:
        backend: Receives one request per job, then three concurrently. Its `aclose` method, if
            it has one, is awaited at the end.
        jobs: One or more of "rank", "grade", "score", "embed" and "write".
    """
    __tracebackhide__ = True
    if not as_list(jobs) or not set(as_list(jobs)) <= set(get_args(Job)):
        raise ValueError(f"jobs must be one or more of {', '.join(get_args(Job))}, got {jobs!r}")
    if isinstance(backend, type) or not callable(getattr(backend, "complete", None)):
        raise AssertionError("backend must be an object with the method complete(request)")
    from harness._utils.concurrency import resolve_blocking

    resolve_blocking(_check_jobs(backend, as_list(jobs)))


async def _check_jobs(backend: Backend, jobs: Sequence[Job]) -> None:
    from harness._utils.concurrency import run_concurrently

    try:
        for job in jobs:
            await _check_request(backend, _create_request(job, "x", 2), "alone")
            await run_concurrently(
                [
                    _check_request(backend, _create_request(job, prefix, 3), "concurrently")
                    for prefix in _CONCURRENT_ID_PREFIXES
                ]
            )
    finally:
        if close := getattr(backend, "aclose", None):
            await close()


async def _check_request(backend: Backend, request: Request, mode: str) -> None:
    from harness._utils.concurrency import call_sync_or_async

    ids = [snippet.id for snippet in request.snippets]
    description = f"a '{request.job}' request for {ids}, sent {mode},"
    try:
        reply = await call_sync_or_async(backend.complete, request)
    except Exception as error:
        if isinstance(error, Rejected) and len(ids) == len(_TEXTS):  # it may reject a blank text
            return
        raise AssertionError(f"{description} raised {error!r}") from error
    if violation := _find_violation(Reply(reply) if isinstance(reply, str) else reply, request):
        raise AssertionError(f"{description} got {reply!r:.500}: {violation}")


def _create_request(job: Job, prefix: str, count: int) -> Request:
    from harness.rankers.llm.prompts import Prompt

    texts = _TEXTS[: 1 if job in ("grade", "write") else count]
    snippets = tuple(Snippet(f"{prefix}{index}", text) for index, text in enumerate(texts))
    document_ids = tuple(f"document-{index}" for index in range(len(texts)))
    name = {"rank": "hardened", "grade": "pointwise", "write": "write-query"}.get(job)
    messages = Prompt.from_name(name).render_messages(_QUERY, snippets) if name else ()
    return Request(_QUERY, snippets, messages, job, job == "rank", document_ids=document_ids)


def _find_violation(reply: object, request: Request) -> str:
    from harness.backends.pricing import COUNT_FIELDS, MAX_COUNT, parse_cost
    from harness.rankers.llm.replies import read_grade, read_ranking, read_text

    if not isinstance(reply, Reply) or not isinstance(reply.text, str):
        return "complete() must return text, or a Reply whose text is a str"
    if reply.finish not in get_args(Finish):
        return f"finish must be one of {', '.join(get_args(Finish))}, got {reply.finish!r}"
    usage = Usage() if reply.usage is None else reply.usage
    counts = [getattr(usage, name, None) for name in COUNT_FIELDS]
    if not isinstance(usage, Usage) or any(
        not isinstance(count, int) or not 0 <= count <= MAX_COUNT for count in counts
    ):
        return f"usage must be a Usage of integers from 0 to {MAX_COUNT:,}"
    if usage.cost_usd is not None and parse_cost(usage.cost_usd) is None:
        return f"usage.cost_usd must be None or the call's cost in USD, got {usage.cost_usd!r}"
    if usage.cache_read + usage.cache_write > usage.input or usage.thinking > usage.output:
        return "usage.input must include the cached tokens, and usage.output the thinking"
    ids = [snippet.id for snippet in request.snippets]
    if request.job == "embed":
        from harness.backends.live import is_matrix

        is_valid = is_matrix([] if reply.vectors is None else reply.vectors, len(ids))
        return "" if is_valid else "vectors must have one finite row per snippet, of equal size"
    if request.job == "write":
        violation = read_text(reply, "query")[1]
    elif request.job == "grade":
        violation = read_grade(reply)[1]
    else:
        violation = read_ranking(reply, ids).error
    return violation and f"the harness parses this reply as invalid ({violation})"
