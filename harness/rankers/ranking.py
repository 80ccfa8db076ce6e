"""What a ranker returns: an order, and the account of its calls."""

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import PlainSerializer

from harness.core import Usage

Outcome = Literal["valid", "repaired", "invalid", "timeout", "rejected", "error"]
FALLBACK_OUTCOMES: tuple[Outcome, ...] = ("invalid", "timeout", "rejected")
_MIN_TIE_COUNT = 5  # scored documents; among fewer, one or two ties would be "most"


@dataclass(slots=True)
class CallRecord:
    documents: Sequence[str]
    labels: Sequence[str]  # the IDs that they were shown under
    outcome: Outcome
    reason: str = ""
    reply: str = ""
    winner: int | None = None  # the index in the window of the snippet ranked first
    usage: Usage = field(default_factory=Usage)
    cost_usd: float | None = None
    latency_ms: float | None = 0  # None in a batch job
    waited_ms: float = 0
    in_flight: int = 1
    model: str = ""
    prompt_check: int = 0  # tells whether a prompt that is rebuilt later is the one sent
    prompt_length: int = 0
    live_cost_usd: float | None = None  # of a batch call, at the standard tier


@dataclass(slots=True)
class Ranking:
    order: list[str]
    """The ids, best first. Plain texts have the ids `"0"`, `"1"`, and so on."""
    calls: list[CallRecord] = field(default_factory=list)
    """Each call's `outcome`, `reason`, `reply`, `usage`, `cost_usd` and `latency_ms`."""
    rounds: int = 0
    """The number of consecutive rounds of calls."""
    latency_ms: float | None = 0
    """The query's latency. From a `Reranker`, it is wall time."""
    cost_usd: float | None = 0
    """The cost of the calls, or None if it is unknown."""
    error: str | None = None
    """Why the query was not finished. `order` is then that of the last stage that finished, or
    the input order."""
    withheld: int = 0  # private snippets that the ranker was not shown
    is_tied: bool = False  # the ranker gave every snippet the same score
    is_late: bool = False
    """Whether it exceeded `deadline_ms`. `order` is then that of the last stage that finished in
    time, or the input order."""
    is_skipped: bool = False
    """Whether `when` or shadow mode left the order as it was given."""
    # A retriever's are an array, which takes a quarter of a list's memory.
    scores: Annotated[
        Sequence[float | None] | None, PlainSerializer(list, when_used="unless-none")
    ] = None
    """A list aligned with `order`, with None for a document that has no score; or None if the
    system gave no scores. Higher is more relevant."""
    returned_count: int | None = None
    """With `allow_subset`, the length of the prefix of `order` that ends with the last document
    that the function returned. None if the function was not called, or after a fallback."""
    kept_count: int | None = None  # the length of `kept`

    @property
    def kept(self) -> list[str] | None:
        """The prefix of `order` that the fitted cut-off keeps, which may be empty. None unless the
        ranking is from `Reranker.from_result`, and the system has a cut-off."""
        return None if self.kept_count is None else self.order[: self.kept_count]

    def with_tail(self, whole: Sequence[str]) -> Ranking:
        """Adds the documents of `whole` that lie below the rerank depth."""
        tail = whole[len(self.order) :]
        self.order = [*self.order, *tail]
        self.scores = [*self.scores, *[None] * len(tail)] if self.scores else None
        return self

    def set_order(self, order: list[str], scores_by_id: Mapping[str, float]) -> None:
        """Replaces `order`, and aligns `scores` with it."""
        self.order = order
        self.scores = list(map(scores_by_id.get, order)) if scores_by_id else None

    def get_scores_by_id(self) -> dict[str, float]:
        """Omits the documents that have no score."""
        pairs = zip(self.order, self.scores or (), strict=False)
        return {document: score for document, score in pairs if score is not None}

    @property
    def has_failed(self) -> bool:
        """Whether an error other than a missed deadline left the query unfinished."""
        return bool(self.error) and not self.is_late

    @property
    def fell_back(self) -> bool:
        """Whether any part of `order` is the input order for lack of a valid reply."""
        return bool(self.error) or self.has_fallback_call

    @property
    def has_fallback_call(self) -> bool:
        """A missed deadline counts. An outage does not, since an experiment does not score it."""
        return self.is_late or any(call.outcome in FALLBACK_OUTCOMES for call in self.calls)


@dataclass(slots=True)
class CallTotals:
    """The account of rankings whose calls are not kept."""

    calls: int = 0
    fallbacks: int = 0
    cost_usd: float | None = 0
    error: str | None = None

    @classmethod
    def from_rankings(cls, rankings: Sequence[Ranking]) -> CallTotals:
        calls = [call for ranking in rankings for call in ranking.calls]
        return cls(
            len(calls),
            sum(call.outcome in FALLBACK_OUTCOMES for call in calls),
            sum_known([ranking.cost_usd for ranking in rankings]),
            next((ranking.error for ranking in rankings if ranking.error), None),
        )


def are_all_tied(scores: Iterable[float | None]) -> bool:
    known_scores = [score for score in scores if score is not None]
    return len(known_scores) > 1 and len(set(known_scores)) == 1


def are_mostly_tied(scores: Iterable[float | None]) -> bool:
    """Whether two random documents tie at least half the time, as with only two distinct scores."""
    counts = Counter(score for score in scores if score is not None)
    total = counts.total()
    return total >= _MIN_TIE_COUNT and 2 * sum(n * n for n in counts.values()) >= total * total


def sum_known(values: Sequence[float | None]) -> float | None:
    """A sum with an unknown part is unknown."""
    known = [value for value in values if value is not None]
    return sum(known) if len(known) == len(values) else None


def rank_by_score(
    ids: Sequence[str], scores: Iterable[float], latency_ms: float | None, depth: int | None = None
) -> Ranking:
    """Ties go by id descending, as in trec_eval, so the input order has no effect."""
    pairs = sorted(zip(map(float, scores), ids, strict=True), reverse=True)[:depth]
    sorted_scores = array("d", [score for score, _ in pairs])
    return Ranking([document for _, document in pairs], latency_ms=latency_ms, scores=sorted_scores)


def rank_by_score_stable(
    ids: Sequence[str], scores: Sequence[float], latency_ms: float | None = 0
) -> Ranking:
    """Ties keep the baseline order: where a ranker has no information, it changes nothing."""
    indices = sorted(range(len(ids)), key=lambda index: -scores[index])
    order, sorted_scores = [ids[i] for i in indices], [scores[i] for i in indices]
    return Ranking(order, latency_ms=latency_ms, scores=sorted_scores)


def merge_with_fixed_positions(baseline: Sequence[str], ranked: Sequence[str]) -> list[str]:
    """`ranked` fills the positions of its own documents; the others keep theirs."""
    ranked_ids, queue = set(ranked), iter(ranked)
    return [next(queue) if document in ranked_ids else document for document in baseline]
