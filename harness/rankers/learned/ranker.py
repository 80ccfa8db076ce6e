"""Cross-validation by query: a query is ranked by the one model that never saw its labels."""

from collections.abc import Sequence
from typing import override

import numpy as np
from pydantic import JsonValue

from harness._utils.concurrency import measure_call, run_in_thread
from harness._utils.hashing import create_rng
from harness.clicks.normalization import normalize_query
from harness.core import InputError
from harness.rankers.leaks import check_leak, find_feature_leak
from harness.rankers.learned.features import FeatureExtractor, average_scores_by_rank
from harness.rankers.learned.models import LinearModel, SavedModel, TrainedModel
from harness.rankers.learned.settings import Examples, LearnedSettings
from harness.rankers.metadata import RankerMetadata
from harness.rankers.ordering import rank_by_score_stable
from harness.rankers.protocols import IncompleteError, Ranker, RankingInput, UpstreamRankings
from harness.rankers.ranking import Ranking
from harness.rankers.settings import BuildContext


class LearnedRanker(Ranker):
    reads_text = False
    is_free = True
    requires_all_queries = True

    def __init__(self, settings: LearnedSettings, context: BuildContext) -> None:
        self._settings, self._features = settings, FeatureExtractor(settings, context.dataset)
        self._fold_by_query = self._assign_folds(context)
        self._leak = check_leak(find_feature_leak(settings, context), settings.allow_leak)
        self._models: dict[int, TrainedModel] = {}
        self._saved_model: SavedModel | None = None
        self._upstream: UpstreamRankings = {}

    @override
    def get_metadata(self) -> RankerMetadata:
        names = self._features.names
        importances = [np.array(model.importance) for model in self._models.values()]
        shares = [importance / importance.sum() for importance in importances if importance.any()]
        mean_shares = np.mean(shares, axis=0) if shares else np.zeros(len(names))
        importance_by_name = dict(zip(names, mean_shares.tolist(), strict=True))
        return {"folds": len(self._models), "feature_importance": importance_by_name, **self._leak}

    @override
    def export_model(self) -> dict[str, JsonValue] | None:
        return self._saved_model.model_dump() if self._saved_model else None

    @override
    async def prepare_batch(
        self, inputs: Sequence[RankingInput], upstream: UpstreamRankings
    ) -> None:
        self._check_finished(upstream)
        self._upstream = upstream
        await run_in_thread(self._train_folds, inputs)

    @override
    async def order_snippets(self, ranking_input: RankingInput) -> Ranking:
        scores, latency_ms = measure_call(self._score_documents, ranking_input)
        return rank_by_score_stable(ranking_input.ids, scores, latency_ms)

    def _check_finished(self, upstream: UpstreamRankings) -> None:
        for name in self._settings.dependencies:
            # A model trained on part of its input would change once the run is resumed.
            if any(ranking.error for ranking in upstream[name].values()):
                raise IncompleteError(f"'{name}' did not finish")

    def _assign_folds(self, context: BuildContext) -> dict[str, int]:
        # By text, since one query under two ids would train the model that is tested on it.
        texts = {query.id: normalize_query(query.text) for query in context.dataset.queries}
        shuffled_texts = sorted(
            set(texts.values()), key=lambda text: create_rng(context.seed, "fold", text).random()
        )
        if len(shuffled_texts) < 2:
            raise InputError("it needs at least 2 distinct queries to cross-validate, got 1")
        folds = {text: index % self._settings.folds for index, text in enumerate(shuffled_texts)}
        return {query_id: folds[text] for query_id, text in texts.items()}

    def _score_documents(self, ranking_input: RankingInput) -> list[float]:
        model = self._models[self._fold_by_query[ranking_input.query_id]]
        features = self._features.extract_features(ranking_input, self._upstream)
        return list(map(float, model.score_features(features)))

    def _train_folds(self, inputs: Sequence[RankingInput]) -> None:
        examples = {i.query_id: self._features.create_examples(i, self._upstream) for i in inputs}
        informative = [q for q in sorted(examples) if len(set(examples[q].grades)) > 1]
        for fold in set(self._fold_by_query.values()):
            training_set = [examples[q] for q in informative if self._fold_by_query[q] != fold]
            self._models[fold] = self._fit_model(training_set)
        # This model has seen every label, so it is only saved, and ranks no evaluated query.
        self._save_model(self._fit_model([examples[q] for q in informative]), self._upstream)

    def _save_model(self, model: TrainedModel, upstream: UpstreamRankings) -> None:
        scores_by_rank = {
            name: scores
            for name in self._settings.feature_systems
            if (scores := average_scores_by_rank(upstream[name].values(), self._settings.depth))
        }
        self._saved_model = SavedModel(model=model, scores_by_rank=scores_by_rank)

    def _fit_model(self, queries: list[Examples]) -> TrainedModel:
        if not queries:
            zeros = [0.0] * len(self._features.names)
            return LinearModel(importance=zeros, means=zeros, weights=zeros)
        return self._settings.fit_model(queries)


class EarlierSplitRanker(LearnedRanker):
    """Trains one model on `context.training`, whose labels all precede the evaluated ones."""

    requires_all_queries = False

    def __init__(self, settings: LearnedSettings, context: BuildContext) -> None:
        super().__init__(settings, context)
        assert context.training
        self._training = context.training
        self._training_features = FeatureExtractor(settings, context.training.dataset)

    @override
    def _assign_folds(self, context: BuildContext) -> dict[str, int]:
        return {query.id: 0 for query in context.dataset.queries}

    @override
    def _train_folds(self, inputs: Sequence[RankingInput]) -> None:
        if self._models:
            return
        (dataset, upstream), settings = self._training, self._settings
        self._check_finished(upstream)
        examples = []
        for query in dataset.queries:
            ids = upstream[settings.after][query.id].order[: settings.depth]
            ranking_input = RankingInput(query.id, query.text, dataset.get_snippets(query, ids))
            examples.append(self._training_features.create_examples(ranking_input, upstream))
        self._models[0] = self._fit_model([e for e in examples if len(set(e.grades)) > 1])
        self._save_model(self._models[0], upstream)
