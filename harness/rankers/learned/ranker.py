"""The keys that learned rankers share, and the rankers that train or load their models."""

import math
import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple, override

import numpy as np
import pandas as pd
from pydantic import Field, JsonValue, ValidationError

from harness._utils.concurrency import run_in_thread
from harness._utils.formatting import normalize_query
from harness._utils.hashing import create_rng
from harness._utils.settings import Names
from harness._utils.values import suggest_name
from harness.backends.call import CallContext
from harness.clicks.logs import FEATURE_PREFIX
from harness.clicks.storage import LABELS_FILE, find_label_directories, read_column
from harness.core import InputError
from harness.data.fields import normalize_field_name
from harness.data.readers.cells import read_numbers
from harness.data.readers.text import LineError
from harness.data.settings import Timestamp
from harness.data.timestamps import format_timestamp, parse_timestamp
from harness.rankers.learned.models import LinearModel, SavedModel, TrainedModel
from harness.rankers.protocols import (
    IncompleteError,
    Ranker,
    RankerMetadata,
    RankingInput,
    ScoreRanker,
    UpstreamRankings,
)
from harness.rankers.ranking import Ranking
from harness.rankers.settings import BuildContext, SystemSettings
from harness.statistics.descriptive import Floats

_BEHAVIOR_NAME = re.compile(
    r"click|popular|purchase|conversion|pageview|(?<![a-z])(ctr|views?|visits?|sales)(?![a-z])"
)
# On a feed, these aggregate the very interactions that are its judgments.
_ENGAGEMENT_NAME = re.compile(
    r"rating|review|download|favou?rite|trending|interaction|engagement|(view|like|play|vote)count"
    r"|(?<![a-z])(likes?|(up|num)?votes?|plays?|watch(es|ed)?|stars|shares|comments|orders)(?![a-z])"
)

_SCORE_FIELD = "score"  # of a snippet's record: the first stage's score


class Examples(NamedTuple):
    """One query's labelled documents."""

    features: Floats  # NaN where a value is missing
    grades: Floats
    weights: Floats


class LearnedSettings(SystemSettings):
    """These rules apply to `lambdamart`, `ranknet` and `dcn`. Their cost and latency include the
    systems that supply features, and the probes skip them.

    Click labels train with their weights and without unjudged documents. Under other judgments,
    an unjudged candidate trains as irrelevant. Unless `allow_leak` is set, three leaks are
    refused: a boost or a popularity field that includes the labels' period, a pipeline that
    counts clicks twice, and a feature that is another learned ranker's score.

    On a feed, they train on the split at `training_split_time`. Their feature systems run on
    that split too, so a run file cannot be one, and an LLM makes extra calls that `--limit` does
    not reduce.

    In a `Reranker`, each record supplies its first-stage `score` and the fields, with None for a
    missing value. A missing field makes the query fall back. Without scores, the training mean
    for each rank is used, which only approximates the evaluation. Other rerankers among the
    features run first, within the deadline. For a feed system or another retriever, supply its
    score under the system's name.
    """

    summary_fields = ("feature_importance", "folds")
    is_learned = True
    features: Names = ()
    """The systems whose scores are features, standardized within each query. An `llm` or `python`
    system, a search and a system without scores give their order. The default is the input
    system."""
    fields: Names = ()
    """Numeric document fields to use as features. Values may be missing."""
    popularity: Names = ()
    """Document fields to use as features that count users' behavior, and so are checked for leaks.
    A name in `fields` such as `clicks_30d`, `ctr` or `views` is treated as one."""
    popularity_before: Timestamp | None = None
    """The time at which the counts in the `popularity` fields end."""
    logged: Names = ()
    """Impression columns that `judgments --feature` kept, with their values at each pair's first
    impression."""
    folds: int = Field(default=5, ge=2)
    """The number of cross-validation folds. Each query is ranked by a model trained on the other
    folds."""
    allow_leak: bool = False
    """Whether to run even if a feature may contain the test labels. The result then reports the
    leak."""

    @property
    def feature_systems(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.features or (self.after,)))

    @property
    def field_names(self) -> list[str]:
        return list(dict.fromkeys((*self.fields, *self.popularity)))

    @property
    def dependencies(self) -> tuple[str, ...]:
        return (self.after, *self.feature_systems)

    @property
    def behavior_fields(self) -> list[str]:
        """The fields that count what users did, by declaration or by their name."""
        return [*self.popularity, *(f for f in self.fields if _BEHAVIOR_NAME.search(f.lower()))]

    @override
    def build_ranker(self, context: BuildContext) -> Ranker:
        if context.saved_models is not None:
            return SavedModelRanker(self, context.saved_models[context.name])
        return (TrainingSetRanker if context.training else LearnedRanker)(self, context)

    @abstractmethod
    def fit_model(self, queries: Sequence[Examples]) -> TrainedModel: ...


def check_leak(leak: str | None, allow_leak: bool) -> RankerMetadata:
    """Refuses a leak unless it is allowed, in which case the summary reports it."""
    if leak and not allow_leak:
        raise InputError(f"a leak: {leak}. To run it anyway, write allow_leak = true")
    return {"leak": leak} if leak else {}


def find_feature_leak(settings: LearnedSettings, context: BuildContext) -> str | None:
    fields = settings.behavior_fields
    if context.dataset.has_implicit_judgments:
        fields += [name for name in settings.fields if _ENGAGEMENT_NAME.search(name.lower())]
    field = next(iter(fields), None)
    if field and (start := context.dataset.label_start_time) is not None:
        cutoff = settings.popularity_before
        time_settings = context.dataset.settings
        if cutoff is None or parse_timestamp("popularity_before", cutoff, time_settings) > start:
            return (
                f"'{field}' may count the very events that the labels come from. Count it from "
                f"those before {format_timestamp(start)}, and set popularity_before = TIME"
            )
    if field and is_boosted(context):
        return f"clicks would count twice, as a boost and as the feature '{field}'. Keep one"
    if list_learned(context):
        return "it learns from a learned system, whose scores carry the labels of its test queries"
    return None


def is_boosted(context: BuildContext) -> bool:
    return any(
        getattr(settings, "kind", None) == "signals" for settings in context.upstream.values()
    )


def list_learned(context: BuildContext) -> list[LearnedSettings]:
    return [
        settings for settings in context.upstream.values() if isinstance(settings, LearnedSettings)
    ]


class FeatureExtractor:
    def __init__(self, settings: LearnedSettings, context: BuildContext) -> None:
        dataset = self._dataset = context.dataset
        self._systems = settings.feature_systems
        self.scored_systems = [n for n in self._systems if context.upstream[n].has_feature_scores]
        self._field_names = settings.field_names
        if dataset.corpus.has_file:  # otherwise the documents arrive with the first stage
            _ = self._fields
        self._logged = {
            FEATURE_PREFIX + name: self._read_label_column(FEATURE_PREFIX + name)
            for name in settings.logged
        }
        self.names = [*self._systems, *self._field_names, *self._logged]
        if len(set(self.names)) < len(self.names):
            raise InputError("a system and a field among its features have the same name")
        if settings.logged and not dataset.click_manifest:
            raise InputError("logged features need judgments that were made from click logs")
        self._weights = self._read_label_column("weight")
        if not all(0 < weight < math.inf for weight in self._weights.values()):
            raise InputError(f"every weight in {LABELS_FILE} must be a number above 0")
        self._median_weight = float(np.median(list(self._weights.values()) or 1))

    @cached_property
    def _fields(self) -> dict[str, dict[str, float]]:
        return {name: self._read_field(name) for name in self._field_names}

    def extract_features(self, ranking_input: RankingInput, upstream: UpstreamRankings) -> Floats:
        query, ids = ranking_input.query_id, ranking_input.ids
        rankings = {name: upstream[name][query] for name in self._systems}
        columns = [
            _standardize_scores(
                ranking if n in self.scored_systems else Ranking(ranking.order), ids
            )
            for n, ranking in rankings.items()
        ]
        columns += [np.array([f.get(d, np.nan) for d in ids]) for f in self._fields.values()]
        columns += [
            np.array([f.get((query, self._dataset.get_parent(d)), np.nan) for d in ids])
            for f in self._logged.values()
        ]
        return _stack_features(columns)

    def create_examples(self, ranking_input: RankingInput, upstream: UpstreamRankings) -> Examples:
        """Clicks carry no information on an unjudged document. Elsewhere it is not relevant."""
        judged = self._dataset.judgments[ranking_input.query_id]
        unjudged = -1 if self._dataset.click_manifest else 0
        parents = list(map(self._dataset.get_parent, ranking_input.ids))
        grades = np.array([judged.get(parent, unjudged) for parent in parents], float)
        weights = np.array(
            [self._weights.get((ranking_input.query_id, p), self._median_weight) for p in parents]
        )
        known = grades >= 0
        return Examples(
            self.extract_features(ranking_input, upstream)[known], grades[known], weights[known]
        )

    def _read_field(self, name: str) -> dict[str, float]:
        corpus = self._dataset.corpus
        documents = [
            d for d, fields in corpus.fields.items() if normalize_field_name(name) in fields
        ]
        if not documents:
            known = sorted({key for fields in corpus.fields.values() for key in fields})
            raise InputError(f"no document has the field '{name}'. {suggest_name(name, known)}")
        cells = [self._dataset.get_field(document, name) for document in documents]
        values = _parse_field_values(
            name, cells, documents, corpus.table.name, is_localized=corpus.table.is_localized
        )
        return dict(zip(documents, values.tolist(), strict=True))

    def _read_label_column(self, name: str) -> dict[tuple[str, str], float]:
        directories = find_label_directories(self._dataset.qrels)
        for directory, manifest in directories.items():
            if (
                name != "weight"
                and name.removeprefix(FEATURE_PREFIX) not in manifest["rule"]["features"]
            ):
                option = f"--feature {name.removeprefix(FEATURE_PREFIX)}"
                raise InputError(f"the judgments in {directory} were made without {option}")
        return {k: v for directory in directories for k, v in read_column(directory, name).items()}


def _parse_field_values(
    name: str,
    cells: Sequence[object],
    document_ids: Sequence[str],
    source_name: str,
    *,
    is_localized: bool = False,
) -> Floats:
    """Parses the field `name` of each document. A blank cell is NaN."""
    column: pd.Series[Any] = pd.Series(cells, name=name, dtype=object)
    try:
        return read_numbers(column, allow_blank=True, is_localized=is_localized)
    except LineError as error:
        raise InputError(f"{source_name}, document '{document_ids[error.line]}': {error}") from None


def _stack_features(columns: Sequence[Floats]) -> Floats:
    features = np.column_stack(columns)
    return np.where(np.isfinite(features), features, np.nan)


def _average_scores_by_rank(rankings: Iterable[Ranking], depth: int | None) -> list[float]:
    """Returns the mean standardized score at each rank, or nothing if there are no scores."""
    rows = [_standardize_scores(r, r.order[:depth]) for r in rankings if r.get_scores_by_id()]
    return [float(np.nanmean(column)) for column in zip_longest(*rows, fillvalue=np.nan)]


def _standardize_scores(ranking: Ranking, ids: list[str]) -> Floats:
    """Scores differ in scale from query to query. A system without scores gives its order, and
    a document that it did not score counts as its worst."""
    scores = ranking.get_scores_by_id() or {d: -math.log1p(n) for n, d in enumerate(ranking.order)}
    values = np.array([scores.get(document, np.nan) for document in ids])
    known = values[np.isfinite(values)]
    if not len(known) or known.min() == known.max():
        return np.zeros(len(ids))
    values = np.nan_to_num(values, nan=known.min(), neginf=known.min(), posinf=known.max())
    return np.asarray((values - values.mean()) / values.std())


class LearnedRanker(ScoreRanker):
    requires_all_queries = True

    def __init__(self, settings: LearnedSettings, context: BuildContext) -> None:
        self._settings, self._features = settings, FeatureExtractor(settings, context)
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

    @override
    def score_documents(self, ranking_input: RankingInput) -> list[float]:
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
            for name in self._features.scored_systems
            if (scores := _average_scores_by_rank(upstream[name].values(), self._settings.depth))
        }
        self._saved_model = SavedModel(model=model, scores_by_rank=scores_by_rank)

    def _fit_model(self, queries: list[Examples]) -> TrainedModel:
        if not queries:
            zeros = [0.0] * len(self._features.names)
            return LinearModel(importance=zeros, means=zeros, weights=zeros)
        return self._settings.fit_model(queries)


class TrainingSetRanker(LearnedRanker):
    """Trains one model on `context.training`, which has none of the evaluated labels."""

    requires_all_queries = False

    def __init__(self, settings: LearnedSettings, context: BuildContext) -> None:
        super().__init__(settings, context)
        assert context.training
        self._training = context.training
        self._training_features = FeatureExtractor(
            settings, replace(context, dataset=context.training.dataset)
        )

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


class SavedModelRanker(ScoreRanker):
    def __init__(self, settings: LearnedSettings, saved_model: object) -> None:
        """`saved_model` is a stored `SavedModel`, or None if the result has none."""
        try:
            self._settings, self._saved = settings, SavedModel.model_validate(saved_model)
        except ValidationError:
            raise InputError(
                "the result holds no readable model for this learned ranker. "
                "Run the experiment again"
            ) from None

    @override
    async def prepare_once(self, context: CallContext) -> None:
        model = self._saved.model  # loads its library before the first deadline
        model.score_features(np.zeros((1, len(model.importance))))

    @override
    def score_documents(self, ranking_input: RankingInput) -> list[float]:
        settings, ids = self._settings, ranking_input.ids
        columns = [
            _standardize_scores(self._get_feature_ranking(name, ranking_input), ids)
            for name in settings.feature_systems
        ]
        columns += [
            _read_field(ranking_input, name, ids)
            for name in (*settings.field_names, *dict.fromkeys(settings.logged))
        ]
        return list(map(float, self._saved.model.score_features(_stack_features(columns))))

    def _get_feature_ranking(self, name: str, ranking_input: RankingInput) -> Ranking:
        """A reranker has run as an earlier stage. A retriever's scores come from the caller."""
        scores_by_rank = self._saved.scores_by_rank.get(name)
        first_stage = next(iter(ranking_input.upstream))
        if name in ranking_input.upstream and not scores_by_rank:  # it was trained on the order
            return Ranking(ranking_input.upstream[name].order)
        if name == first_stage:
            order = ranking_input.upstream[name].order
            if _has_field(ranking_input, _SCORE_FIELD):
                return Ranking(
                    order, scores=_read_field(ranking_input, _SCORE_FIELD, order).tolist()
                )
            return Ranking(order, scores=scores_by_rank)
        if name in ranking_input.upstream:
            return ranking_input.upstream[name]
        ids = ranking_input.upstream[first_stage].order
        scores = _read_field(ranking_input, name, ids)
        indices = [i for i in np.argsort(-scores, kind="stable") if not np.isnan(scores[i])]
        order = [ids[index] for index in indices]
        return Ranking(order, scores=scores[indices].tolist() if scores_by_rank else None)


def _has_field(ranking_input: RankingInput, name: str) -> bool:
    key = normalize_field_name(name)
    return any(key in fields for fields in ranking_input.fields.values())


def _read_field(ranking_input: RankingInput, name: str, ids: Sequence[str]) -> Floats:
    if not _has_field(ranking_input, name):  # treating it as missing would hide a caller's bug
        raise InputError(f"no snippet has the feature '{name}'. Pass it in each record, or None")
    key = normalize_field_name(name)
    cells = [ranking_input.fields.get(document, {}).get(key) for document in ids]
    return _parse_field_values(name, cells, ids, "snippets")
