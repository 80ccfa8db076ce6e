"""Systems that score a feed's items from interactions alone, such as popularity."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import islice
from typing import override

from pydantic import PositiveFloat

from harness._utils.concurrency import measure_call, run_in_thread
from harness.backends.call import CallContext
from harness.data.dataset import Dataset
from harness.data.queries import Query
from harness.data.timestamps import SECONDS_PER_DAY
from harness.rankers.protocols import Ranker, RankerMetadata, RankingInput, Retriever, ScoreRanker
from harness.rankers.ranking import Ranking, rank_by_score
from harness.rankers.settings import BuildContext, ScopedSettings


class ItemScorer(Retriever, ABC):
    """A retriever that can also score given items, and so rerank."""

    reads_query = False

    @abstractmethod
    def fit_model(self) -> None: ...

    @abstractmethod
    def score_items(self, user_id: str, item_ids: Sequence[str]) -> list[float]: ...

    @abstractmethod
    def find_items(self, query: Query, depth: int) -> Ranking:
        """At most `depth` items, all eligible for `query`."""

    @override
    async def prepare_once(self, context: CallContext) -> None:
        await run_in_thread(self.fit_model)

    @override
    async def retrieve_candidates(self, query: Query, depth: int, context: CallContext) -> Ranking:
        ranking, latency_ms = measure_call(self.find_items, query, depth)
        return Ranking(ranking.order, latency_ms=latency_ms, scores=ranking.scores)


class ItemScoreRanker(ScoreRanker):
    def __init__(self, scorer: ItemScorer) -> None:
        self._scorer = scorer

    @override
    async def prepare_once(self, context: CallContext) -> None:
        await self._scorer.prepare_once(context)

    @override
    def get_metadata(self) -> RankerMetadata:
        return self._scorer.get_metadata()

    @override
    async def rank_candidates(self, ranking_input: RankingInput) -> Ranking:
        ranking = await super().rank_candidates(ranking_input)
        ranking.is_tied &= bool(ranking_input.query)  # a tie is expected without a history
        return ranking

    @override
    def score_documents(self, ranking_input: RankingInput) -> list[float]:
        return self._scorer.score_items(ranking_input.query_id, ranking_input.ids)


class ItemScoreSettings(ScopedSettings):
    needs_interactions = True

    @abstractmethod
    def create_scorer(self, context: BuildContext) -> ItemScorer: ...

    @override
    def build_retriever(self, context: BuildContext) -> Retriever | None:
        return self.create_scorer(context) if self.searches_corpus else None

    @override
    def build_ranker(self, context: BuildContext) -> Ranker | None:
        return None if self.searches_corpus else ItemScoreRanker(self.create_scorer(context))


class PopularitySettings(ItemScoreSettings):
    """Ranks a feed's items by their number of distinct users before the split."""

    window_days: PositiveFloat | None = None
    """Counts only this many days before the split. All-time counts then break ties."""

    @override
    def create_scorer(self, context: BuildContext) -> ItemScorer:
        return PopularityScorer(context.dataset, self.window_days)


class PopularityScorer(ItemScorer):
    def __init__(self, dataset: Dataset, window_days: float | None) -> None:
        self._dataset, self._feed, self._window_days = dataset, dataset.require_feed(), window_days
        self._scores: dict[str, float] = {}  # of every available item, best first

    @override
    def fit_model(self) -> None:
        history, item_ids = self._feed.history, list(self._dataset.corpus.texts)
        counts = history.count_users()
        scores: list[float] = [counts.get(item, 0) for item in item_ids]
        if self._window_days:
            start_time = self._feed.split_time - self._window_days * SECONDS_PER_DAY
            recent_counts = history.select_events(history.times >= start_time).count_users()
            scale = 2 * max(counts.values())  # the all-time count only breaks ties
            scores = [recent_counts.get(d, 0) + counts.get(d, 0) / scale for d in item_ids]
        self._scores = rank_by_score(item_ids, scores, None).get_scores_by_id()

    @override
    def score_items(self, user_id: str, item_ids: Sequence[str]) -> list[float]:
        return [self._scores[item] for item in item_ids]

    @override
    def find_items(self, query: Query, depth: int) -> Ranking:
        is_eligible = self._dataset.is_eligible
        item_ids = list(islice((item for item in self._scores if is_eligible(query, item)), depth))
        return rank_by_score(item_ids, self.score_items(query.id, item_ids), None)


class PopularityFallback(Retriever):
    """Gives popular items to a user whose history is empty, or may not be sent to `retriever`."""

    def __init__(self, retriever: Retriever, popularity: Retriever, *, is_external: bool) -> None:
        self.client, self.retriever, self._popularity = retriever.client, retriever, popularity
        self._is_external = is_external

    @override
    async def prepare_once(self, context: CallContext) -> None:
        await self._popularity.prepare_once(context)
        await self.retriever.prepare_once(context)

    @override
    async def retrieve_candidates(self, query: Query, depth: int, context: CallContext) -> Ranking:
        is_readable = query.is_readable(is_external=self._is_external)
        retriever = self.retriever if is_readable else self._popularity
        return await retriever.retrieve_candidates(query, depth, context)

    @override
    def get_metadata(self) -> RankerMetadata:
        return self.retriever.get_metadata()

    @override
    def explain_no_candidates(self) -> str:
        return self.retriever.explain_no_candidates()
