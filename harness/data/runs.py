"""The columns of a run file, how one is written, and the ways in which its order can be wrong."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from harness._utils.formatting import format_count
from harness.data.escapes import format_trec_ids
from harness.data.qrels import PAIR_COLUMNS
from harness.data.readers import TableSchema

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

OrderIssue = Literal["reversed", "inconsistent", "tied", "tied_against_rank"]
_DESCRIPTIONS: dict[OrderIssue, str] = {
    "reversed": "rank contradicts score in {}: the score rises with the rank, as a distance does",
    "inconsistent": "rank contradicts score in {}",
    "tied": "all scores are tied in {}",
    "tied_against_rank": "all scores are tied in {}, and rank contradicts the order of the ties",
}

_TREC_COLUMNS = ("query_id", "q0", "document_id", "rank", "score", "tag")
RUN = TableSchema(
    "rankings",
    {**PAIR_COLUMNS, "score": "score | similarity sim", "rank": "rank position"},
    required=("query_id", "document_id"),
    layouts=(_TREC_COLUMNS, _TREC_COLUMNS[:5]),
    number="score",
)


def describe_order_issues(
    counts: Mapping[OrderIssue, int], *, is_system: bool = False
) -> Iterator[str]:
    """Yields a warning for each issue.

    Args:
        counts: The number of queries that have each issue.
        is_system: Whether the file is that of a `run` system, whose ties follow the first stage.
    """
    rule = "as by trec_eval: score, then id, both descending"
    if is_system:
        rule = "by descending score, and ties keep the first stage's order"
    for issue, count in counts.items():
        description = _DESCRIPTIONS[issue].format(format_count(count, "query"))
        yield f"{description}. The order is read {rule}"


class RunRanking(NamedTuple):
    ids: list[str]
    scores: NDArray[np.float64]
    order_issue: OrderIssue | None = None
    tied_ranks: NDArray[Any] | None = None  # the `rank` of each id, for tied_against_rank


Run = dict[str, RunRanking]


def write_run(path: Path, tag: str, rankings: Iterable[tuple[str, Sequence[str]]]) -> None:
    """Writes a TREC run with strictly decreasing scores, so that every tool reads the same
    order.

    Args:
        path: The output file.
        tag: The run name in the last field.
        rankings: Each query id with its ordered document ids.
    """
    with path.open("w", encoding="utf-8") as file:
        for query, ids in rankings:
            file.writelines(
                f"{format_trec_ids(query, 'Q0', document)} {rank} {len(ids) + 1 - rank} {tag}\n"
                for rank, document in enumerate(ids, 1)
            )
