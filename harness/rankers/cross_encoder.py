"""A cross-encoder, which reads the query and each snippet together."""

from collections.abc import Sequence
from typing import override

import numpy as np

from harness._utils.concurrency import map_concurrently
from harness._utils.hashing import hash_texts
from harness.inference.batch_queue import BatchQueue, InferenceJob, ModelRunner
from harness.inference.batching import Truncation, merge_truncations
from harness.inference.cross_encoding import load_properties, measure_pairs, score_pairs
from harness.inference.loading import LocalModelOptions
from harness.rankers.embedding import create_runner
from harness.rankers.protocols import Ranker, RankerMetadata, RankingInput, UpstreamRankings
from harness.rankers.ranking import Ranking, rank_by_score
from harness.rankers.settings import BuildContext, ReadingSettings


class CrossEncoderSettings(ReadingSettings, LocalModelOptions):
    """A local model that reads the query and a snippet together, and ranks by its logit."""

    summary_fields = ("truncation",)
    model: str = "cross-encoder/ms-marco-MiniLM-L6-v2"
    """A Hugging Face name or a directory. If the model has several outputs, the score is the log
    odds of the class that `id2label` names as relevant, or of the last numbered one."""

    @override
    def build_ranker(self, context: BuildContext) -> Ranker:
        return _CrossEncoderRanker(create_runner(self, self.model, context))


class _CrossEncoderRanker(Ranker):
    is_free = True

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._queue: BatchQueue | None = None
        self._truncation = Truncation()

    @override
    def get_metadata(self) -> RankerMetadata:
        return {"models": [self._runner.display_name], "truncation": self._truncation._asdict()}

    @override
    async def prepare_batch(
        self, inputs: Sequence[RankingInput], upstream: UpstreamRankings
    ) -> None:
        async def measure_input(item: RankingInput) -> Truncation:
            return await runner.measure_truncation(
                measure_pairs,
                item.instructed_query,
                item.get_texts(),
                is_private=bool(item.private_ids),
            )

        runner, queue = self._runner, await self._get_queue()
        truncations = await map_concurrently(inputs, measure_input, runner.compute.slot_count)
        self._truncation = merge_truncations([self._truncation, *truncations])
        queue.expect_jobs(
            _create_job(item) for item in inputs if len(item.snippets) >= self.min_snippet_count
        )

    @override
    async def order_snippets(self, ranking_input: RankingInput) -> Ranking:
        queue = await self._get_queue()
        scores, latency_ms = await queue.submit_job(_create_job(ranking_input))
        return rank_by_score(sorted(ranking_input.ids), np.hstack(scores), latency_ms)

    async def _get_queue(self) -> BatchQueue:
        await self._runner.open_model(load_properties, "cross-encoder")
        self._queue = self._queue or self._runner.create_queue(score_pairs)
        return self._queue


def _create_job(ranking_input: RankingInput) -> InferenceJob:
    """The pairs are in id order, so that every order of the snippets is the same job."""
    snippets = sorted(zip(ranking_input.ids, ranking_input.get_texts(), strict=True))
    query, texts = ranking_input.query, [text for _, text in snippets]
    instructions = [ranking_input.instruction] if ranking_input.instruction else []
    return InferenceJob(
        key=hash_texts([ranking_input.instructed_query, *texts]),
        inputs=[(query, text, *instructions) for text in texts],
        size=len(query) * len(texts) + sum(map(len, texts)),
        is_private=bool(ranking_input.private_ids),
    )
