"""Assertions for any function that maps a query and snippets to an order."""

from itertools import combinations

from harness._utils.hashing import create_rng
from harness.core import Snippet
from harness.testing.runner import (
    Reranker,
    Snippets,
    call_reranker,
    format_example,
    parse_snippets,
    require_permutation,
    shrink_snippets,
)


def assert_permutation(reranker: Reranker, query: str, snippets: Snippets) -> None:
    """Asserts that the reranker returns every ID exactly once.

    It is called with the original and the reversed order, two equal texts, a blank text, one
    snippet, and no snippets.

    Args:
        reranker: A sync or async function of the query and the snippets. It returns IDs or
            snippets (best first), a mapping of ID to score, or the result of `harness.rerank`.
        query: The query text.
        snippets: At least two texts or (ID, text) pairs, or a mapping of ID to text.
    """
    __tracebackhide__ = True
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
        require_permutation(reranker, query, variant)


def assert_order_stable(
    reranker: Reranker,
    query: str,
    snippets: Snippets,
    *,
    max_sensitivity: float = 0,
    k: int = 10,
    shuffles: int = 3,
    seed: int = 0,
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
    """
    __tracebackhide__ = True
    from harness.metrics.overlap import compute_average_overlap, compute_disagreement

    if k < 1:
        raise ValueError(f"k must be at least 1, got {k}")
    input_snippets, rng = parse_snippets(snippets), create_rng(seed, "order")
    inputs = [
        input_snippets,
        input_snippets[::-1],
        *(rng.sample(input_snippets, len(input_snippets)) for _ in range(shuffles)),
    ]
    orders = [require_permutation(reranker, query, variant).order for variant in inputs]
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
        first, second = (call_reranker(reranker, query, variant) for variant in subset_orders)
        if first.invalid_reason or second.invalid_reason or first.order[:k] == second.order[:k]:
            return ""
        return "\n".join(
            map(_describe_order, subset_orders, (first.order, second.order), strict=True)
        )

    minimal_snippets, explanation = shrink_snippets(
        first_run[0],
        describe_failure,
        f"{_describe_order(*first_run)}\n{_describe_order(*second_run)}",
    )
    raise AssertionError(
        f"order sensitivity is {sensitivity:.3g} in the top {k}, above {max_sensitivity:g}.\n"
        + format_example(query, minimal_snippets, explanation)
    )


def _describe_order(input_order: list[Snippet], order: list[str]) -> str:
    return f"given {[snippet.id for snippet in input_order]}, it returned {order}"
