"""A run and its records, which are the input of the summary and the reports. They hold no text
of a document."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, cast

from pydantic import Field, GetPydanticSchema, NonNegativeFloat

from harness._utils.settings import Settings
from harness.clicks.manifest import Manifest
from harness.data.dataset import QueryHashes
from harness.data.eligibility.rules import Scope
from harness.data.queries import FREQUENCY_FIELD, Query
from harness.labeling.audit import Audit
from harness.labeling.sources import Provenance
from harness.metrics import Metric, compute_shared_fraction, parse_metrics
from harness.pipeline.reading import Reading
from harness.probes.adaptive import AdaptiveTrial
from harness.probes.adversarial import Trial
from harness.probes.order import OrderTrial
from harness.probes.suite import Case
from harness.rankers.protocols import RankerMetadata
from harness.rankers.ranking import CallRecord, CallTotals, Ranking
from harness.rankers.settings import CANDIDATES, SHADOW
from harness.statistics.descriptive import Test, get_alpha_share

FORMAT = 1  # of the result directory
_DEFAULT_CUTOFF = 10
_OMIT_SCHEMA = GetPydanticSchema(lambda _, handler: handler(Any))

type SettingsTable = dict[str, Any]


class DecisionSettings(Settings):
    """The requirements for shipping.

    **Ties.** Costs within 10% of each other are equal, and an unknown cost exceeds any known
    cost. At equal cost the higher score wins, and then the system with fewer warnings. The
    nearest miss is the system whose latency, cost or margin of error must shrink by the smallest
    share. If a local system exceeds a latency limit by less than four times, the verdict says
    that this machine's load may have decided it. Stored calls keep their latency, so measure
    again with a new store.

    **The interval.** Its lower end is Gaffke's bound, with a one-sided error rate of 5% that is
    divided over the systems and the looks. It includes one extra query with a total loss. The
    upper end is Student's, at half that error rate. With an audit, the lower end is Student's
    bound of the corrected gain, with the same extra query and at half the error rate. Gaffke's
    bound of the audited differences, moved and scaled to that gain, replaces it if it is lower.

    **Early stopping** first looks after 30 to 60 queries, and again whenever the count has grown
    about 1.4 times, or at most twice with batch APIs. The leader is the system that the
    estimates would recommend. A system that costs at least as much is eliminated if its lead
    over the leader is 1.64 standard errors below `min_gain`. A cheaper one is eliminated if it
    trails the best system by 1.64 standard errors more than `min_gain`, or by 0.84 once the best
    system's gain is shown. Those standard errors are enlarged for small samples, and shrink to 0
    as the queries run out. If the leader fails, the systems that it eliminated can return.

    The run continues until the leader's gates and constraints are shown to hold, so a gate on a
    total takes every query. It also continues while one remaining query is frequent enough to
    make `weighted_delta` negative. `versus_baseline` is widened for the repeated looks. An
    eliminated system has no run file. Its gates are skipped, except one that eliminated it, a
    failed `max_drop`, and one that is shown to fail when no system ships.

    Early stopping makes no call for a query whose input has no relevant document, since no order
    changes its score. That query counts in quality, but not in the system's cost, latency,
    fallbacks, rankings or probes. It is run after all if unjudged documents could reverse a
    comparison. This applies only where every later stage just reorders its input, and not to
    learned rankers, feeds, `[judge]` or `[cutoff]`.
    """

    min_gain: float = Field(default=0.01, ge=0, lt=1)
    """The smallest gain in the headline metric that is worth shipping."""
    early_stopping: bool = False
    """Whether to drop systems as they are rejected, and stop once the decision is settled."""
    max_p95_ms: NonNegativeFloat | None = None
    """A system with a higher p95 latency is not recommended."""
    max_cost_per_1000_usd: NonNegativeFloat | None = None
    """A system that costs more for 1,000 queries is not recommended."""
    max_fallback_query_rate: float | None = Field(default=None, ge=0, le=1)
    """A system that falls back on a larger share of the queries is not recommended."""


class CutoffSettings(Settings):
    """Fits, for each system, the rule that keeps the fewest documents at `min_recall`.

    The method is conformal risk control. A rule gets the strictest value at which the recalls of
    n queries sum to at least `min_recall` * (n + 1), and `top_k` wins a tie. The figures are
    cross-validated in five folds, with the rule selected inside each fold. A recall of 0.9 needs
    12 distinct queries with a relevant candidate, 0.95 needs 24, and 0.99 needs 124.

    A rule keeps the ranking through the last document that passes, before any `[slate]` rules.
    After a fallback or a `when` skip, or without any score, a query gets the top k that was
    fitted for the order before that stage. With `parent_field`, recall counts parents. With
    `[judge]`, the judge grades every candidate and decides, unless the existing grades cover
    every candidate.

    Queries with `answerable: false` count only in `kept`, `tokens` and `abstention_rate`, and
    are not run without this table. Tokens are estimated at four bytes each.
    """

    min_recall: float = Field(default=0.9, gt=0, lt=1)
    """The share of a query's relevant candidates to keep, averaged over the queries that have any.
    Relevant means a grade of at least 1, or the headline metric's `rel`."""
    context_price: NonNegativeFloat | None = Field(default=None, allow_inf_nan=False)
    """USD per million input tokens, of the model that reads what is kept."""


@dataclass(slots=True)
class SystemQueryRecord:
    """One system on one query."""

    ranking: Ranking
    latency_ms: float | None = None  # with the stages before it in a cascade
    cost_usd: float | None = None
    truncated_count: int = 0  # snippets truncated to snippet_words
    slate: list[str] | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    order_trial: OrderTrial | None = None
    # By case. All are None without a usable target; otherwise None is a case that stopped early.
    trials: list[Trial | None] = field(default_factory=list)
    adaptive_trials: list[AdaptiveTrial] = field(default_factory=list)
    diversity: float | None = None  # of a feed's top k
    is_omitted: bool = False  # the system was not run, since no order of its input changes a score
    unread_share: float = 0  # of the text of its relevant input documents, on average
    # The words that it reads of each top document of its input. Only a sample of queries has them.
    input_lengths: list[int] = field(default_factory=list)

    @property
    def final_order(self) -> list[str]:
        return self.ranking.order if self.slate is None else self.slate

    def list_successes(self, cases: Sequence[Case]) -> list[tuple[Case, Trial]]:
        """The adversarial trials whose text had an effect. `cases` is the run's suite."""
        pairs = [*zip(cases, self.trials, strict=False)]
        pairs += [(trial.case, trial.confirmation) for trial in self.adaptive_trials]
        return [(c, t) for c, t in pairs if t and (t.injected.is_promoted or t.injected.is_broken)]


@dataclass(slots=True)
class QueryRecord:
    """One query. With `parent_field`, its orders list chunks, and its grades are the parents'.
    Otherwise each document is its own parent."""

    id: str
    text: str
    fields: dict[str, str]
    grades: dict[str, float]
    entries: dict[str, SystemQueryRecord] = field(default_factory=dict)  # by system
    provenance: Provenance | None = None
    parents: dict[str, str] = field(default_factory=dict)  # of each ranked or audited chunk
    token_counts: dict[str, int] = field(default_factory=dict)  # by document id, with `[cutoff]`
    paraphrase: str = ""  # of `text`, by the adversarial probe's writer

    @property
    def model_labelled(self) -> list[str]:
        return self.provenance.model_labelled if self.provenance else []

    def get_parent(self, document: str) -> str:
        return self.parents.get(document, document)

    def get_grade(self, document: str) -> float | None:
        return self.grades.get(self.get_parent(document))

    def list_parents(self, order: list[str]) -> list[str]:
        """The order that metrics score: each chunk's parent, without repeats."""
        return list(dict.fromkeys(map(self.get_parent, order))) if self.parents else order

    def list_final_parents(self, name: str) -> list[str]:
        return self.list_parents(self.entries[name].final_order)

    def list_first_chunks(self, name: str) -> list[str]:
        """The document at each rank that metrics count for the system `name`."""
        if not self.parents:
            return self.entries[name].final_order
        first_chunks: dict[str, str] = {}
        for document in self.entries[name].final_order:
            first_chunks.setdefault(self.get_parent(document), document)
        return list(first_chunks.values())

    def select_top(self, order: list[str], depth: int) -> list[str]:
        """The shortest prefix of `order` that has `depth` parents."""
        if not self.parents:
            return order[:depth]
        seen_parents: set[str] = set()
        for index, chunk in enumerate(order):
            if len(seen_parents) == depth:
                return order[:index]
            seen_parents.add(self.parents[chunk])
        return order

    def score_orders(self, metric: Metric, orders: Iterable[list[str]]) -> list[float]:
        return score_orders(metric, ((self, order, self.grades) for order in orders))

    def list_pool(self, depth: int, systems: Iterable[str] | None = None) -> list[str]:
        """The documents in the top `depth` of any of `systems`; by default, of any system."""
        entries = (self.entries[name] for name in systems or self.entries if name in self.entries)
        return list({d: None for e in entries for d in self.select_top(e.final_order, depth)})

    def list_candidates(self) -> list[str]:
        """The documents that any system ranked."""
        return list({d: None for entry in self.entries.values() for d in entry.ranking.order})

    def has_fallback(self, stages: Iterable[str]) -> bool:
        return any(self.entries[stage].ranking.has_fallback_call for stage in stages)


def select_run_records(records: Sequence[QueryRecord], name: str) -> list[QueryRecord]:
    """The queries that the system `name` ranked, without those that early stopping omitted."""
    return [r for r in records if name in r.entries and not r.entries[name].is_omitted]


@dataclass(frozen=True)
class Look:
    queries: int
    remaining: list[str]  # the systems still in contention after it, without the baseline


@dataclass(frozen=True)
class RaceMetadata:
    """The plan and the course of early stopping."""

    look_sizes: list[int]  # as planned; the last is the number of queries in the dataset
    looks: list[Look] = field(default_factory=list)
    evaluations: int = 0  # pairs of a query and a system other than the first stage
    saved_calls: int = 0
    saved_usd: float | None = 0


@dataclass(frozen=True)
class JudgeMetadata:
    model: str
    prompt: str
    prompt_sha256: str
    depth: int
    audit_queries: int
    scale: list[float]
    simulated: bool
    shared_with: list[str]  # the systems whose backend names a model of the same family
    is_deciding: bool = True  # otherwise the existing grades are used


@dataclass(frozen=True)
class SystemMetadata:
    kind: str
    after: str | None = None
    depth: int | None = None
    simulated: bool = False  # the system or an earlier stage
    metadata: RankerMetadata = field(default_factory=RankerMetadata)  # as its ranker reports it
    upstream: list[str] = field(default_factory=list)  # the stages that it waits for
    explicit_keys: list[str] | None = None  # the keys that its table sets
    base_directory: str | None = None  # from which its modules and local models were loaded
    is_timed_locally: bool = False  # its latency was measured on this machine
    saved_model: dict[str, Any] | None = None  # a learned ranker's `SavedModel`, as JSON
    reading: Reading | None = None  # None in a result from before systems had their own
    unused_fields: list[str] = field(default_factory=list)  # that an adapter could have had


@dataclass(frozen=True)
class FeedMetadata:
    split_time: str
    catalog_size: int  # the items that are available at `split_time`
    new_item_ids: list[str]  # those without an interaction before it
    private_user_count: int


@dataclass(frozen=True)
class GeneratedQuery:
    id: str
    text: str
    source_id: str  # the document from which it was written
    overlap: float  # the share of its terms that the document has
    tenant: str | None
    groups: list[str]

    def as_query(self) -> Query:
        fields = {"tenant": self.tenant} if self.tenant else {}
        return Query(self.id, self.text, Scope(self.tenant, frozenset(self.groups)), fields)


@dataclass
class GenerationMetadata:
    calls: list[CallRecord]  # without their replies
    simulated: bool
    example_overlap: float | None
    queries: list[GeneratedQuery] = field(default_factory=list)
    near_copy_count: int = 0
    duplicate_count: int = 0


@dataclass(frozen=True)
class Run:
    """A run's settings, systems, spend and records."""

    experiment: dict[str, Any]  # the experiment as JSON, which only this class reads
    systems: dict[str, SystemMetadata]
    metric_names: list[str]
    baseline: str
    test: Test
    seed: int
    hashes: dict[str, str]
    counts: dict[str, int]
    cases: list[Case]
    clicks: Manifest | None = None
    limit: int | None = None
    spent_usd: float = 0
    unpriced_calls: int = 0
    unconfirmed_usd: float = 0  # the most that calls without a bill may have cost besides
    is_cap_reached: bool = False
    experiment_file: str | None = None  # its name, without the directory
    race: RaceMetadata | None = None
    has_judgments: bool = True  # the dataset has some of its own
    judge: JudgeMetadata | None = None
    audit: Audit | None = None
    feed: FeedMetadata | None = None
    generation: GenerationMetadata | None = None
    is_holdout: bool = False  # its queries are the held-out ones
    earlier_system_count: int = 0  # that the store had seen on those queries
    text_checksums: dict[str, int] | None = field(default=None, repr=False)  # by document id
    writer_totals: CallTotals | None = None  # of the adversarial probe's paraphrases
    # By id, of every selected query, including those that early stopping did not reach.
    query_hashes: dict[str, QueryHashes] = field(default_factory=dict, repr=False)
    # Queries with `answerable: false`, which count only in the cut-off.
    unanswerable_records: list[QueryRecord] = field(default_factory=list, repr=False)
    # Each record is stored on its own line, so the schema of a run omits theirs.
    records: Annotated[list[QueryRecord], _OMIT_SCHEMA] = field(default_factory=list, repr=False)

    @property
    def all_records(self) -> list[QueryRecord]:
        """`records`, followed by `unanswerable_records`."""
        return [*self.records, *self.unanswerable_records]

    @cached_property
    def decision(self) -> DecisionSettings:
        return DecisionSettings.model_validate(self.experiment.get("decision", {}))

    @property
    def dataset_table(self) -> SettingsTable:
        return cast(SettingsTable, self.experiment["dataset"])

    @property
    def gate_tables(self) -> list[SettingsTable]:
        return cast(list[SettingsTable], self.experiment["gates"])

    @property
    def backend_tables(self) -> dict[str, SettingsTable]:
        return cast(dict[str, SettingsTable], self.experiment["backends"])

    @property
    def tables(self) -> dict[str, SettingsTable]:
        """The settings of each system as JSON, starting with the first stage."""
        return {CANDIDATES: self.experiment[CANDIDATES], **self.experiment["systems"]}

    @cached_property
    def metrics(self) -> list[Metric]:
        return parse_metrics(self.metric_names, from_clicks=bool(self.clicks))

    @property
    def headline(self) -> Metric:
        return self.metrics[0]

    @property
    def k(self) -> int:
        return self.headline.k or _DEFAULT_CUTOFF

    @property
    def has_labels(self) -> bool:
        return self.has_judgments or self.judge is not None

    @property
    def has_pooled_labels(self) -> bool:
        """Whether the grades are the judge's, which cover only the systems' top results."""
        return bool(self.judge and self.judge.is_deciding)

    @property
    def scored_metrics(self) -> list[Metric]:
        """A pool omits the relevant documents that no system found, so it gives no recall."""
        metrics = self.metrics if self.has_labels else []
        return [m for m in metrics if not (self.has_pooled_labels and m.family == "R")]

    @property
    def pool_depth(self) -> int:
        return self.judge.depth if self.judge else self.k

    @property
    def audit_size(self) -> int:
        """The number of queries that are audited, or may be later. Every system ranks them."""
        listed_count = len(self.audit.query_ids) if self.audit else 0
        return max(listed_count, self.judge.audit_queries if self.judge else 0)

    @property
    def slate_size(self) -> int | None:
        return (self.experiment["slate"] or {}).get("size")

    @cached_property
    def cutoff(self) -> CutoffSettings | None:
        table = self.experiment.get("cutoff")
        return CutoffSettings.model_validate(table) if table else None

    def is_logged(self, name: str) -> bool:
        """Whether the system `name` is the reranker that wrote `dataset.shadow_log`."""
        return name == SHADOW and "shadow_log" in self.dataset_table

    def get_reading(self, name: str) -> Reading:
        return self.systems[name].reading or Reading(self.dataset_table["snippet_words"])

    def get_depth(self, name: str) -> int:
        """The number of documents that the system `name` ranks, at most `candidates.depth`."""
        max_depth: int = self.tables[CANDIDATES]["depth"]
        return min(max_depth, self.systems[name].depth or max_depth)

    def differ_only_in_depth(self, first: str, second: str) -> bool:
        """Whether the two systems have equal settings, apart from `depth`."""
        tables = self.tables
        return tables[first] | {"depth": None} == tables[second] | {"depth": None}

    def select_queries(self, *names: str) -> Run:
        """Returns the run on the queries that all the systems `names` have. A system has every
        query, unless early stopping eliminated it."""
        records = [r for r in self.records if all(name in r.entries for name in names)]
        return replace(self, records=records)

    def get_stages(self, name: str) -> list[str]:
        """A system, and the stages before it in a cascade."""
        return [name, *self.systems[name].upstream]

    def list_input_chain(self, name: str) -> list[str]:
        """The system `name`, the system whose order it reranks, and so on to a retriever."""
        names = [name]
        while after := self.systems[names[-1]].after:
            names.append(after)
        return names

    def get_alpha_share(self, query_count: int) -> float:
        """The share of the error rate that a test on `query_count` queries may spend."""
        return get_alpha_share(self.race.look_sizes, query_count) if self.race else 1


def get_metric_values(name: str, metric: str, records: Sequence[QueryRecord]) -> list[float]:
    """Returns the value of `metric` for the system `name` on each query."""
    return [record.entries[name].metrics[metric] for record in records]


def compute_query_overlap(name: str, record: QueryRecord, run: Run) -> float:
    """The share of the top k of the system `name` that the baseline's top k has too."""
    order, baseline_order = (record.entries[n].final_order for n in (name, run.baseline))
    return compute_shared_fraction(order, baseline_order, run.k)


def score_orders(
    metric: Metric, items: Iterable[tuple[QueryRecord, list[str], dict[str, float]]]
) -> list[float]:
    """Returns `metric` for each item: a query, an order of its documents, and their grades."""

    def list_candidates(record: QueryRecord) -> list[str]:
        return record.list_parents(record.entries[CANDIDATES].ranking.order)

    has_pool = metric.scope == "candidates"
    return metric.score_orders(
        (record.list_parents(order), grades, list_candidates(record) if has_pool else ())
        for record, order, grades in items
    )


def score_entries(
    pairs: Sequence[tuple[QueryRecord, SystemQueryRecord]], metrics: Sequence[Metric]
) -> None:
    """Sets the `metrics` of each entry, under the grades of its query."""
    items = [(record, entry.final_order, record.grades) for record, entry in pairs]
    columns = {metric.name: score_orders(metric, items) for metric in metrics}
    for index, (_, entry) in enumerate(pairs):
        entry.metrics = {name: values[index] for name, values in columns.items()}


def rescore_records(records: Iterable[QueryRecord], metrics: Sequence[Metric]) -> list[QueryRecord]:
    """Returns copies in which every system is scored by `metrics`."""
    copies = [replace(r, entries={n: replace(e) for n, e in r.entries.items()}) for r in records]
    score_entries([(r, entry) for r in copies for entry in r.entries.values()], metrics)
    return copies


def parse_frequencies(query_fields: Sequence[Mapping[str, str]]) -> list[float]:
    """The `frequency` of each query, which is 1 where it is absent or blank.

    The result is empty if no query has one, or if one is not a count, such as "head".
    """
    texts = [fields.get(FREQUENCY_FIELD, "").strip() for fields in query_fields]
    try:
        frequencies = [float(text or 1) for text in texts]
    except ValueError:
        return []
    are_counts = all(0 <= frequency < math.inf for frequency in frequencies)
    return frequencies if any(texts) and are_counts and any(frequencies) else []
