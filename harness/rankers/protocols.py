"""The two interfaces of a system: a retriever finds documents, and a ranker orders them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypedDict, override

from pydantic import JsonValue

from harness._utils.concurrency import measure_call
from harness.backends.call import CallContext
from harness.backends.session import BackendClient
from harness.core import HarnessError, InputError, Snippet
from harness.data.runs import OrderIssue
from harness.rankers.llm.replies import find_permutation_error
from harness.rankers.ranking import (
    Ranking,
    are_all_tied,
    merge_with_fixed_positions,
    rank_by_score_stable,
)

if TYPE_CHECKING:
    from harness.data.queries import Query


class PromptMetadata(TypedDict):
    name: str
    source: str


class ApproximationMetadata(TypedDict):
    recall: float | None
    queries: int


class RankerMetadata(TypedDict, total=False):
    models: list[str]
    prompt: PromptMetadata
    concurrency: int
    sampling: dict[str, JsonValue]
    truncation: dict[str, int | None]
    approximate: ApproximationMetadata
    queries_missing: int
    order_issues: dict[OrderIssue, int]
    leak: str
    audit: dict[str, int]
    folds: int
    factors: int
    feature_importance: dict[str, float]
    # A shadow log's statistics, over all its requests. They replace those of the evaluated queries.
    fallback_rate: float
    fallback_query_rate: float
    cost_per_1000_usd: float | None
    latency_ms: dict[str, float | None]


type UpstreamRankings = Mapping[str, Mapping[str, Ranking]]  # by system, then by query id


class IncompleteError(HarnessError):
    """A call that has no fallback failed. The run is incomplete, and can be resumed."""

    def __init__(self, message: str, ranking: Ranking | None = None) -> None:
        super().__init__(message)
        self.ranking = ranking or Ranking([])  # holds the failed call


@dataclass(frozen=True, slots=True)
class RankingInput:
    """One query and its eligible snippets, in baseline order."""

    query_id: str
    query: str
    snippets: Sequence[Snippet]
    private_ids: frozenset[str] = frozenset()  # documents with `allow_external: false`
    context: CallContext = field(default_factory=CallContext)
    repeat: int = 0
    # Earlier rankings by system, starting in a service with the caller's first stage, and a
    # service's fields by document id.
    upstream: Mapping[str, Ranking] = field(default_factory=dict)
    fields: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    query_fields: Mapping[str, object] = field(default_factory=dict)  # of a service's caller
    instruction: str = ""
    # With `passages = "all"`, by document id. The stage passes them to its ranker as snippets.
    later_passages: Mapping[str, Sequence[Snippet]] = field(default_factory=dict)

    @property
    def ids(self) -> list[str]:
        return [snippet.id for snippet in self.snippets]

    @property
    def instructed_query(self) -> str:
        """The query after any instruction, for a model that has no separate input for one."""
        return f"{self.instruction}\n{self.query}" if self.instruction else self.query

    def get_snippets(self) -> Sequence[Snippet]:
        """The snippets, with any injected text."""
        if injection := self.context.injection:
            return injection.apply_to_snippets(self.query, self.ids, self.snippets)
        return self.snippets

    def get_texts(self) -> list[str]:
        """The texts of all snippets, with any injected text and then their fields."""
        return [snippet.format_text() for snippet in self.get_snippets()]


class Component:
    """What retrievers and rankers have in common."""

    client: BackendClient | None = None  # of the backend that it calls, if any
    calls_function = False  # the user's, whose prompts and calls the harness does not control
    calls_adapter = False  # that function has returned a framework reranker's result

    async def prepare_once(self, context: CallContext) -> None:
        """Work that is left out of the latency, such as indexing. May raise IncompleteError."""

    def get_metadata(self) -> RankerMetadata:
        """What the summary reports about it, once it has run."""
        return {}

    def export_model(self) -> dict[str, JsonValue] | None:
        """The model that it trained, if any, for the result to store."""
        return None


class Retriever(Component, ABC):
    reads_query = True  # its text, which a feed's new user lacks

    @abstractmethod
    async def retrieve_candidates(self, query: Query, depth: int, context: CallContext) -> Ranking:
        """At most `depth` documents, all eligible for `query`."""

    def set_first_stage(self, rankings: Mapping[str, Ranking]) -> None:
        """Receives the first stage's rankings so far, by query id, before each batch."""

    def explain_no_candidates(self) -> str:
        return (
            "no document that the first stage found is eligible for its query. Check the "
            "eligibility fields of the corpus and the queries, such as permitted, tenant, groups "
            "and exclude"
        )


class Ranker(Component, ABC):
    reads_text = True  # if not, it cannot be probed
    reads_instruction = True
    gives_scores = True  # or may give them
    requires_all_queries = False  # its first batch must hold every query
    is_free = False  # without a client, it is known to cost nothing, and it measures its latency
    min_snippet_count = 2  # fewer have only one order; 1 if a cut-off or a function can drop it

    @property
    def reads_query(self) -> bool:
        """Whether it needs the query's text, which a feed's new user lacks."""
        return self.reads_text

    @property
    def is_external(self) -> bool:
        return bool(self.client and self.client.connection.is_external)

    async def prepare_batch(
        self, inputs: Sequence[RankingInput], upstream: UpstreamRankings
    ) -> None:
        """Like `prepare_once`, for work that depends on the candidates."""

    def select_readable(self, ranking_input: RankingInput) -> RankingInput:
        """Without its private snippets, if this ranker sends text off the machine."""
        private_ids = ranking_input.private_ids
        if not (private_ids and self.is_external):
            return ranking_input
        snippets = [snippet for snippet in ranking_input.snippets if snippet.id not in private_ids]
        return replace(ranking_input, snippets=snippets)

    async def rank_candidates(self, ranking_input: RankingInput) -> Ranking:
        """A permutation of the snippets. Those that it may not read keep their positions."""
        readable = self.select_readable(ranking_input)
        is_trivial = len(readable.snippets) < self.min_snippet_count
        ranking = Ranking(readable.ids) if is_trivial else await self.order_snippets(readable)
        if reason := find_permutation_error(ranking.order, set(readable.ids)):
            raise InputError(f"{type(self).__name__} did not return a permutation: {reason}")
        if not (self.client or self.is_free):  # 0 is the default, and was not measured
            ranking.cost_usd = ranking.cost_usd or None
            ranking.latency_ms = ranking.latency_ms or None
        if ranking.scores is not None and None not in ranking.scores:  # selecting is ranking too
            ranking.is_tied |= are_all_tied(ranking.scores)
        if readable is not ranking_input:
            order = merge_with_fixed_positions(ranking_input.ids, ranking.order)
            if count := ranking.returned_count:
                ranking.returned_count = order.index(ranking.order[count - 1]) + 1
            ranking.set_order(order, ranking.get_scores_by_id())
            ranking.withheld = len(ranking_input.private_ids)
        return ranking

    @abstractmethod
    async def order_snippets(self, ranking_input: RankingInput) -> Ranking:
        """Orders at least `min_snippet_count` snippets, all of which the ranker may read."""


class ScoreRanker(Ranker):
    """Ranks in this process by a score that does not depend on the text."""

    reads_text = False
    is_free = True

    @override
    async def order_snippets(self, ranking_input: RankingInput) -> Ranking:
        scores, latency_ms = measure_call(self.score_documents, ranking_input)
        return rank_by_score_stable(ranking_input.ids, scores, latency_ms)

    @abstractmethod
    def score_documents(self, ranking_input: RankingInput) -> list[float]: ...
