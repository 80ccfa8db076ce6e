"""A two-tower model, as a search of the corpus and as a reranker."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import override

import numpy as np

from harness._utils.concurrency import measure_call, run_in_thread
from harness.backends.call import CallContext
from harness.data.queries import Query
from harness.inference.batching import Truncation, merge_truncations
from harness.rankers.calls import merge_rankings
from harness.rankers.embedding import (
    Encoder,
    EncoderOptions,
    Vectors,
    compute_similarities,
    create_encoder,
)
from harness.rankers.protocols import (
    IncompleteError,
    Ranker,
    RankerMetadata,
    RankingInput,
    Retriever,
    UpstreamRankings,
)
from harness.rankers.ranking import Ranking, rank_by_score, sum_known
from harness.rankers.retrieval.corpus_view import CorpusView, VectorIndex
from harness.rankers.settings import BuildContext, ReadingSettings, ScopedSettings
from harness.statistics.descriptive import compute_mean

_RECALL_SAMPLE_SIZE = 50


class DenseRetriever(Retriever):
    _index: VectorIndex

    def __init__(self, encoder: Encoder, context: BuildContext) -> None:
        self.client, self._encoder, self._dataset = encoder.client, encoder, context.dataset
        self._index_directory = context.index_directory
        self._view = CorpusView(context.dataset.corpus)
        # Only what some query may see is encoded, since an endpoint is sent the text.
        self._rows = np.flatnonzero(self._view.compute_union_mask(context.dataset.queries))
        self._truncation = Truncation()
        self._recalls: list[float] | None = None  # of an approximate search
        self._search_lock = asyncio.Lock()  # concurrent searches would inflate their latencies

    @override
    async def prepare_once(self, context: CallContext) -> None:
        dataset, encoder = self._dataset, self._encoder
        ids = [self._view.ids[row] for row in self._rows]
        texts = [dataset.get_snippet_text(document) for document in ids]
        private_texts = {text for d, text in zip(ids, texts, strict=True) if dataset.is_private(d)}
        vectors = await encoder.encode_documents(texts, private_texts, context)
        self._truncation = await encoder.model.measure_truncation(texts, private_texts)
        await encoder.model.expect_queries([query.text for query in dataset.queries])
        is_approximate = not encoder.has_placeholders and len(ids) > encoder.options.exact_up_to
        self._recalls = [] if is_approximate else None
        self._index = await run_in_thread(
            VectorIndex, vectors, is_approximate, self._index_directory, encoder.model.similarity
        )

    @override
    async def retrieve_candidates(self, query: Query, depth: int, context: CallContext) -> Ranking:
        if not len(self._rows):
            return Ranking([])
        try:
            vector, encoding = await self._encoder.encode_query(query.text, context)
        except IncompleteError as error:  # a search has no order to fall back to
            return Ranking([], error=str(error))
        async with self._search_lock:
            ranking = await run_in_thread(self._search_index, query, vector, depth)
        ranking.latency_ms = sum_known([ranking.latency_ms, encoding.latency_ms])
        ranking.cost_usd, ranking.calls = encoding.cost_usd, encoding.calls
        return ranking

    @override
    def get_metadata(self) -> RankerMetadata:
        metadata = self._encoder.model.get_metadata(self._truncation)
        if (recalls := self._recalls) is not None:
            metadata["approximate"] = {"recall": compute_mean(recalls), "queries": len(recalls)}
        return metadata

    def _search_index(self, query: Query, vector: Vectors, depth: int) -> Ranking:
        mask = self._view.compute_mask(query)
        mask = None if mask is None else mask[self._rows]
        (hits, scores), latency_ms = measure_call(self._index.search_vectors, vector, mask, depth)
        if self._recalls is not None and len(self._recalls) < _RECALL_SAMPLE_SIZE and len(hits):
            exact_hits, _ = self._index.search_exactly(vector, mask, depth)
            self._recalls.append(float(np.isin(exact_hits, hits).mean()))
        return self._view.create_ranking((self._rows[hits], scores), latency_ms, depth)


class TwoTowerSettings(ScopedSettings, ReadingSettings, EncoderOptions):
    """Ranks by the similarity of the query's and the snippet's embeddings: the one that a local
    model declares, or else the cosine."""

    summary_fields = ("approximate", "truncation")

    @override
    def build_retriever(self, context: BuildContext) -> Retriever | None:
        if not self.searches_corpus:
            return None
        return DenseRetriever(create_encoder(self, context), context)

    @override
    def build_ranker(self, context: BuildContext) -> Ranker:
        return _TwoTowerRanker(create_encoder(self, context))


class _TwoTowerRanker(Ranker):
    is_free = True

    def __init__(self, encoder: Encoder) -> None:
        self.client, self._encoder = encoder.client, encoder
        self._prepared_texts: set[str] = set()
        self._truncation = Truncation()

    @override
    def get_metadata(self) -> RankerMetadata:
        return self._encoder.model.get_metadata(self._truncation)

    @override
    async def prepare_batch(
        self, inputs: Sequence[RankingInput], upstream: UpstreamRankings
    ) -> None:
        inputs = list(map(self.select_readable, inputs))
        private_texts = {text for item in inputs for text in _select_private_texts(item)}
        all_texts = dict.fromkeys(text for item in inputs for text in item.get_texts())
        texts = [text for text in all_texts if text not in self._prepared_texts]
        await self._encoder.encode_documents(texts, private_texts, inputs[0].context)
        truncation = await self._encoder.model.measure_truncation(texts, private_texts)
        self._truncation = merge_truncations([self._truncation, truncation])
        self._prepared_texts.update(texts)
        await self._encoder.model.expect_queries([item.instructed_query for item in inputs])

    @override
    async def order_snippets(self, ranking_input: RankingInput) -> Ranking:
        """In production the documents' vectors are precomputed, so they add no latency."""
        ids, context, encoder = ranking_input.ids, ranking_input.context, self._encoder
        private_texts = _select_private_texts(ranking_input)
        try:
            vectors = await encoder.encode_documents(
                ranking_input.get_texts(), private_texts, context
            )
        except IncompleteError as error:
            return Ranking(ids, error=str(error))
        try:
            query_vector, ranking = await encoder.encode_query(
                ranking_input.instructed_query, context, ranking_input.repeat
            )
        except IncompleteError as error:  # a timeout or a rejection falls back; an outage does not
            return replace(error.ranking, order=ids)
        scored = rank_by_score(
            ids,
            *measure_call(compute_similarities, encoder.model.similarity, vectors, query_vector),
        )
        return merge_rankings(scored, [ranking, scored])


def _select_private_texts(ranking_input: RankingInput) -> set[str]:
    pairs = zip(ranking_input.ids, ranking_input.get_texts(), strict=True)
    return {text for document, text in pairs if document in ranking_input.private_ids}
