"""The `[candidates]` table of a run file or of a search of the corpus file.

They share one set of keys, so that changing `retriever` needs no other edit.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Self, override

from pydantic import model_validator

from harness._utils.settings import Location
from harness.backends.call import CallContext
from harness.data.queries import Query
from harness.data.readers import Source
from harness.rankers.bm25 import Bm25Options, Bm25Retriever
from harness.rankers.calls import merge_rankings
from harness.rankers.embedding import EncoderOptions, create_encoder
from harness.rankers.protocols import RankerMetadata, Retriever
from harness.rankers.ranking import Ranking, rank_by_score
from harness.rankers.retrieval.popularity import PopularityScorer
from harness.rankers.retrieval.run_file import RunFileRetriever, ShadowLogRetriever
from harness.rankers.settings import BuildContext, CandidatesSettings
from harness.rankers.two_tower import DenseRetriever

_FUSION_K = 60


class HybridRetriever(Retriever):
    def __init__(self, lexical: Retriever, dense: Retriever) -> None:
        self.client, self._lexical, self._dense = dense.client, lexical, dense

    @override
    async def prepare_once(self, context: CallContext) -> None:
        await self._dense.prepare_once(context)
        await self._lexical.prepare_once(context)

    @override
    async def retrieve_candidates(self, query: Query, depth: int, context: CallContext) -> Ranking:
        dense = await self._dense.retrieve_candidates(query, depth, context)
        if dense.error:
            return dense
        lexical = await self._lexical.retrieve_candidates(query, depth, context)
        return _fuse_rankings([lexical, dense], depth)

    @override
    def get_metadata(self) -> RankerMetadata:
        return self._dense.get_metadata()


def _fuse_rankings(rankings: Sequence[Ranking], depth: int) -> Ranking:
    scores: dict[str, float] = defaultdict(float)
    for ranking in rankings:
        for rank, document in enumerate(ranking.order, 1):
            scores[document] += 1 / (_FUSION_K + rank)
    return merge_rankings(rank_by_score(list(scores), scores.values(), 0, depth), rankings)


class FirstStageSettings(CandidatesSettings, Bm25Options, EncoderOptions):
    """A run file, or a search of the corpus. `bm25` reads whole documents, and `hybrid` is the
    reciprocal rank fusion of `bm25` and `two-tower`, with k = 60."""

    run: Location | None = None
    """A run file from your own first stage, instead of a `retriever`. Only the documents that run
    files name are then held in memory."""

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if self.retriever and self.run is not None:
            raise ValueError("set retriever or run, not both")
        return self

    @property
    def searches_corpus(self) -> bool:
        return bool(self.retriever)

    @override
    def list_run_files(self) -> list[Source | None]:
        return [] if self.retriever else [self.run]

    @override
    def build_retriever(self, context: BuildContext) -> Retriever:
        kind = self.get_kind(context.dataset)
        if context.dataset.shadow_log:
            return ShadowLogRetriever(context.name, context.dataset)
        if kind == "run":
            return RunFileRetriever(context.name, context.dataset)
        if kind == "popularity":
            return PopularityScorer(context.dataset, self.window_days)
        if kind == "bm25":
            return Bm25Retriever(self, context)
        dense = DenseRetriever(create_encoder(self, context), context)
        return HybridRetriever(Bm25Retriever(self, context), dense) if kind == "hybrid" else dense
