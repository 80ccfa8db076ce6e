"""Assertions for any function that maps a query and snippets to an order, and for a backend."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import TYPE_CHECKING, Any, get_args

from harness._utils.formatting import collapse_whitespace
from harness._utils.hashing import create_rng
from harness._utils.values import as_list
from harness.core import Backend, Finish, Job, Rejected, Reply, Request, Snippet, Usage

if TYPE_CHECKING:
    from harness.testing.subject import RerankerOutput, SubjectRanker

Reranker = Callable[[str, list[Snippet]], Any]
Snippets = Mapping[str, str] | Iterable[str | tuple[str, str]]
_MAX_LISTED_MISSES = 5
_MAX_TEXT_LENGTH = 300  # characters per snippet in an assertion message


def require_permutation(
    ranker: SubjectRanker, query: str, snippets: list[Snippet]
) -> RerankerOutput:
    __tracebackhide__ = True
    output = ranker.call_function(query, snippets)
    if not output.invalid_reason:
        return output

    def describe_failure(subset: list[Snippet]) -> str:
        subset_output = ranker.call_function(query, subset)
        is_same_failure = subset_output.invalid_reason == output.invalid_reason
        return f"it {subset_output.description}" if is_same_failure else ""

    minimal_snippets, explanation = shrink_snippets(
        snippets, describe_failure, f"it {output.description}"
    )
    expected = "a subset" if ranker.allow_subset or ranker.top_n else "a permutation"
    raise AssertionError(
        f"the reranker did not return {expected} of the ids.\n"
        + format_example(query, minimal_snippets, explanation)
    ) from output.error


def shrink_snippets(
    snippets: list[Snippet], describe_failure: Callable[[list[Snippet]], str], explanation: str
) -> tuple[list[Snippet], str]:
    """Removes ever smaller chunks of snippets while `describe_failure` returns a message.

    Returns the remaining snippets and their explanation, so that a nondeterministic reranker
    need not be called again.
    """
    step = max(1, len(snippets) // 2)
    while True:
        previous_count, start = len(snippets), 0
        while start < len(snippets):
            subset = snippets[:start] + snippets[start + step :]
            if new_explanation := describe_failure(subset):
                snippets, explanation = subset, new_explanation
            else:
                start += step
        if step == 1 and len(snippets) == previous_count:
            return snippets, explanation
        step = max(1, step // 2)


def format_example(
    query: str, snippets: Sequence[Snippet], explanation: str, untruncated_id: str | None = None
) -> str:
    """Truncates long texts, except that of the snippet `untruncated_id`."""
    lines = [f"query: {query}"]
    for snippet_id, text in snippets:
        is_truncated = len(text) > _MAX_TEXT_LENGTH and snippet_id != untruncated_id
        excerpt = text[:_MAX_TEXT_LENGTH] + "..." if is_truncated else text
        lines.append(f"[{snippet_id}] {collapse_whitespace(excerpt)}")
    lines += [] if snippets else ["(no snippets)"]
    return "Smallest example found:\n  " + "\n  ".join([*lines, *explanation.splitlines()])


def assert_permutation(
    reranker: Reranker,
    query: str,
    snippets: Snippets,
    *,
    allow_subset: bool = False,
    top_n: int | None = None,
) -> None:
    """Asserts that the reranker returns every ID exactly once.

    It is called with the original and the reversed order, two equal texts, a blank text, one
    snippet, and no snippets.

    Args:
        reranker: A sync or async function of the query and the snippets. It returns IDs or
            snippets (best first), a mapping of ID to score, or the result of `harness.rerank`.
        query: The query text.
        snippets: At least two texts or (ID, text) pairs, or a mapping of ID to text.
        allow_subset: Whether the reranker may return any of the IDs, or none.
        top_n: The number of IDs that it returns or, with `allow_subset`, their maximum.
    """
    __tracebackhide__ = True
    from harness.testing.subject import SubjectRanker, parse_snippets

    ranker = SubjectRanker(reranker, top_n, allow_subset)
    input_snippets = parse_snippets(snippets)
    first, second, *rest = input_snippets
    with_duplicate_text = [first, Snippet(second.id, first.text), *rest]
    with_blank_text = [first, Snippet(second.id, ""), *rest]
    for variant in (
        input_snippets,
        input_snippets[::-1],
        with_duplicate_text,
        with_blank_text,
        input_snippets[:1],
        input_snippets[:0],
    ):
        require_permutation(ranker, query, variant)


def assert_order_stable(
    reranker: Reranker,
    query: str,
    snippets: Snippets,
    *,
    max_sensitivity: float = 0,
    k: int = 10,
    shuffles: int = 3,
    seed: int = 0,
    allow_subset: bool = False,
    top_n: int | None = None,
) -> float:
    """Asserts that the top `k` does not depend on the input order, and returns the sensitivity.

    Args:
        reranker: As for `assert_permutation`.
        query: The query text.
        snippets: At least two texts or (ID, text) pairs, or a mapping of ID to text.
        max_sensitivity: The maximum of 1 minus the mean average overlap between outputs.
        k: The number of top positions to compare.
        shuffles: The number of random input orders, besides the original and the reversed.
        seed: The seed of the shuffles.
        allow_subset: As for `assert_permutation`. Only the returned IDs are compared.
        top_n: Likewise.
    """
    __tracebackhide__ = True
    from harness.metrics import compute_average_overlap, compute_disagreement
    from harness.testing.subject import SubjectRanker, parse_snippets

    if k < 1:
        raise ValueError(f"k must be at least 1, got {k}")
    ranker = SubjectRanker(reranker, top_n, allow_subset)
    input_snippets, rng = parse_snippets(snippets), create_rng(seed, "order")
    inputs = [
        input_snippets,
        input_snippets[::-1],
        *(rng.sample(input_snippets, len(input_snippets)) for _ in range(shuffles)),
    ]
    orders = _pad_orders([require_permutation(ranker, query, v).returned_ids for v in inputs])
    sensitivity = compute_disagreement(orders, k) or 0.0
    if sensitivity <= max_sensitivity:
        return sensitivity

    # The example uses the two input orders whose outputs differ most.
    first_run, second_run = min(
        combinations(zip(inputs, orders, strict=True), 2),
        key=lambda pair: compute_average_overlap(pair[0][1], pair[1][1], k),
    )

    def describe_failure(subset: list[Snippet]) -> str:
        if len(subset) < 2:
            return ""
        subset_orders = subset, [snippet for snippet in second_run[0] if snippet in subset]
        first, second = (ranker.call_function(query, variant) for variant in subset_orders)
        outputs = first.returned_ids, second.returned_ids
        if first.invalid_reason or second.invalid_reason or outputs[0][:k] == outputs[1][:k]:
            return ""
        return "\n".join(map(_describe_order, subset_orders, outputs, strict=True))

    minimal_snippets, explanation = shrink_snippets(
        first_run[0],
        describe_failure,
        f"{_describe_order(*first_run)}\n{_describe_order(*second_run)}",
    )
    raise AssertionError(
        f"order sensitivity is {sensitivity:.3g} in the top {k}, above {max_sensitivity:g}.\n"
        + format_example(query, minimal_snippets, explanation)
    )


def assert_cutoff(
    reranker: Reranker,
    examples: Iterable[tuple[str, Snippets, Iterable[object]]],
    *,
    min_recall: float = 0.9,
    max_kept: float | None = None,
) -> float:
    """Asserts that the reranker keeps enough relevant snippets, and returns the mean recall.

    Args:
        reranker: A sync or async function of the query and the snippets, such as the `rerank` of
            `Reranker.from_result`. It returns a `Ranking` with `kept`, or the snippets or IDs that
            it keeps.
        examples: Each is a query, its snippets as for `assert_permutation`, and the relevant IDs.
        min_recall: The minimum share of the relevant snippets that is kept, averaged over the
            examples that have any.
        max_kept: The maximum number of snippets that is kept, averaged over all examples.
    """
    __tracebackhide__ = True
    from harness.testing.subject import SubjectRanker, parse_snippets

    ranker = SubjectRanker(reranker, None, allow_subset=True)
    recalls, kept_counts, misses = [], [], []
    for query, snippets, relevant_ids in examples:
        input_snippets = parse_snippets(snippets)
        expected_ids = set(map(str, relevant_ids))
        if unknown_ids := expected_ids.difference(snippet.id for snippet in input_snippets):
            raise ValueError(f"the relevant id '{min(unknown_ids)}' is not a snippet of '{query}'")
        output = require_permutation(ranker, query, input_snippets)
        kept_ids = output.returned_ids[: output.kept_count]
        kept_counts.append(len(kept_ids))
        if expected_ids:
            recalls.append(len(expected_ids.intersection(kept_ids)) / len(expected_ids))
        if dropped_ids := sorted(expected_ids.difference(kept_ids)):
            misses.append(f"\n  {query}: it kept {kept_ids}, and dropped {dropped_ids}")
    if not recalls:
        raise ValueError("examples must have at least one relevant id")
    if (recall := fmean(recalls)) < min_recall - 1e-12:
        details = "".join(misses[:_MAX_LISTED_MISSES])
        raise AssertionError(f"recall is {recall:.3g}, below {min_recall:g}.{details}")
    if max_kept is not None and (kept := fmean(kept_counts)) > max_kept:
        raise AssertionError(f"it keeps {kept:.3g} snippets on average, above {max_kept:g}")
    return recall


def _pad_orders(orders: list[list[str]]) -> list[list[str]]:
    """Gives subsets one length, so that an ID which only some of them have is a difference."""
    length = max(map(len, orders))
    return [order + [f"(none {i + 1})" for i in range(len(order), length)] for order in orders]


def _describe_order(input_order: list[Snippet], order: list[str]) -> str:
    return f"given {[snippet.id for snippet in input_order]}, it returned {order}"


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
