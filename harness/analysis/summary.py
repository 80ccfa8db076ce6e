"""The top level of `summary.json`, with the decision and the gates' results."""

from typing import Annotated, Literal, Self

from pydantic import Field

from harness.analysis.comparison import EarlierRun
from harness.analysis.feed import FeedSummary
from harness.analysis.fields import (
    Direction,
    Flag,
    Gain,
    GainCount,
    Loss,
    LossCount,
    Neutral,
    Setting,
    Size,
    SummaryModel,
)
from harness.analysis.generation import QueryGenerationSummary
from harness.analysis.labels import LabelSummary
from harness.analysis.probes import ProbeCalls
from harness.analysis.slices import Finding, SliceSummary
from harness.analysis.system import SystemSummary
from harness.clicks.manifest import Manifest
from harness.statistics.descriptive import Test

UNCONFIRMED = "not confirmed on the held-out queries"


class Choice(SummaryModel):
    best: str
    """The highest headline metric, among the baseline and the systems that pass."""
    cheapest_as_good: str
    """The recommended system or, if inconclusive, the cheapest shown within `min_gain` of
    `best`."""
    not_told_from_best: list[str]
    """The systems that `best` is not shown to beat."""


class Decision(SummaryModel):
    outcome: Literal["ship", "keep_baseline", "inconclusive", "not_measured"]
    """`keep_baseline` means that every other system is rejected, and `not_measured` that there are
    no usable labels."""
    system: str | None
    """The recommended system, if the outcome is `ship`."""
    provisional: Flag
    """Whether the decision depends on model labels that have no current audit or on
    model-written queries, or omits the held-out queries."""
    reasons: list[str]
    """The sentences of `verdict` after the first."""
    equivalence: Literal["shown", "estimated"] | None = None
    """Whether `system` is shown, or only estimated, to be within `min_gain` of a costlier best."""
    queries_needed: Annotated[int | None, Direction.LOWER_IS_BETTER] = None
    """If inconclusive, the total number of queries with which a system would ship, at 80% power.
    Null if no system's estimates would let it ship."""
    cost_needed_usd: Loss = None
    """The cost of the additional queries."""


class LookSummary(SummaryModel):
    queries: Size
    """The number of queries evaluated by then."""
    remaining: list[str]
    """The systems still in contention, without the baseline."""


class EarlyStoppingSummary(SummaryModel):
    settled: Flag
    """Further queries could not change the decision."""
    total_queries: Size
    """The number of queries that a full run has."""
    evaluations: LossCount
    """Evaluated pairs of a query and a system other than the first stage."""
    saved_calls: GainCount
    """The calls that early stopping saved, extrapolated from each system's mean."""
    saved_usd: Gain
    """The cost of the saved calls."""
    looks: list[LookSummary]
    """The interim analyses."""


class GateResult(SummaryModel):
    system: str
    """The system that was checked."""
    value: str
    """The metric or the path that was checked."""
    min: Neutral = None
    """The gate's `min`."""
    max: Neutral = None
    """The gate's `max`."""
    max_drop: Neutral = None
    """The gate's `max_drop`."""
    observed: Annotated[bool | int | float | None, Direction.NEUTRAL]
    """The value in this run."""
    earlier: Annotated[bool | int | float | None, Direction.NEUTRAL] = None
    """With `max_drop`, the value in the `--against` result."""
    passed: Annotated[bool, Direction.HIGHER_IS_BETTER]
    """Whether `observed` is within every bound. A value that equals a bound passes."""
    reason: str | None
    """Why the gate did not pass."""


class DatasetSummary(SummaryModel):
    exclude_self: Flag
    """The value of `dataset.exclude_self`."""
    queries_beyond_limit: Size = 0
    """Queries omitted by `--limit`."""
    held_out_queries: Size = 0
    """Queries that only `--holdout` evaluates."""
    unjudged_queries: LossCount = 0
    """Queries omitted for having no judgment."""
    unanswerable_queries: Size = 0
    """Omitted from ranking metrics for having `answerable: false`."""
    judged_queries_without_text: LossCount = 0
    """Judged queries omitted for not being in the queries file."""
    ineligible_judgments: LossCount = 0
    """Judgments omitted because the document is not eligible for the query."""
    judged_not_in_corpus: LossCount = 0
    """Judged documents that the corpus lacks. They stay in the ideal ranking."""
    grade_sorted_queries: Size = 0
    """Queries whose candidates BM25 ranks, because a one-file dataset is sorted by grade."""
    logged_requests: Size = 0
    """The requests in `shadow_log`, over which its cost, latency and fallbacks are measured."""
    unusable_log_lines: LossCount = 0
    """Lines of `shadow_log` that are incomplete, have a blank query or have no document ids."""
    logged_not_in_corpus: LossCount = 0
    """Logged candidates omitted because the corpus lacks them."""
    logged_ineligible: LossCount = 0
    """Logged candidates omitted because they are not eligible for their query."""
    logged_without_scope: LossCount = 0
    """Queries that lost restricted candidates because their line has no `tenant` or `groups`."""


class HoldoutSummary(SummaryModel):
    evaluated: Flag
    """Whether this run is on the held-out queries. Otherwise it is on the others."""
    earlier_systems: Setting = None
    """With `--holdout`, the number of different systems that the call store had seen on any of
    these queries before. The first stage is not counted."""


class Summary(SummaryModel):
    format: Size
    """The version of the result directory's format."""
    complete: Annotated[bool, Direction.HIGHER_IS_BETTER]
    """Whether every call that the run needed has finished."""
    causes: list[str]
    """Why the run is incomplete."""
    queries: Size
    """The number of queries that were evaluated."""
    limit: Setting
    """The value of `--limit`."""
    spent_usd: Loss
    """What this run paid, probes included. Null if any call had an unknown price."""
    priced_spent_usd: Annotated[float, Direction.LOWER_IS_BETTER]
    """What this run paid for the calls with a known price."""
    unconfirmed_usd: Annotated[float, Direction.LOWER_IS_BETTER] = 0
    """The most that calls without a reported cost may have cost in addition."""
    replayed: Flag = False
    """With `--against`: every call came from the store, so no drift could be seen."""
    simulated: Flag
    """Whether a system or the judge uses a simulated backend."""
    headline: str
    """The first metric, on which systems are compared."""
    k: Size
    """The headline metric's cut-off, or 10 if it has none."""
    max_grade: Neutral = None
    """The highest grade in the judgments."""
    slate_size: Setting
    """The value of `slate.size`."""
    judged_only: Flag
    """Whether unjudged documents are removed before scoring."""
    test: Test
    """The paired test against the baseline."""
    dataset: DatasetSummary
    """What was omitted from the dataset."""
    clicks: Manifest | None
    """The manifest of the click labels."""
    labels: LabelSummary = Field(default_factory=lambda: LabelSummary(source="human"))
    """Where the grades come from."""
    query_generation: QueryGenerationSummary | None = None
    """How the queries were generated."""
    feed: FeedSummary | None = None
    """The split of a recommendation feed."""
    holdout: HoldoutSummary | None = None
    """The side of `dataset.holdout` that was evaluated."""
    writer: ProbeCalls | None = None
    """The calls of `adversarial.writer`. Its `fallback_rate` is the share without a paraphrase."""
    baseline: str
    """The name of the system that the others are compared with."""
    systems: dict[str, SystemSummary]
    """The figures of each system, by name."""
    decision: Decision | None = None
    """Which system to ship."""
    earlier_run: EarlierRun | None = None
    """What changed since the `--against` result."""
    choice: Choice | None
    """The best and the cheapest equivalent system."""
    gates: list[GateResult]
    """The result of each gate."""
    skipped_gates: list[str] = []
    """Gates on systems that early stopping eliminated."""
    early_stopping: EarlyStoppingSummary | None = None
    """The interim analyses, and what they saved."""
    partial: SliceSummary | None = None
    """At the spend cap, the comparison on the queries that every system finished."""
    slices: dict[str, dict[str, SliceSummary]]
    """The headline metric by query field and value, each with the keys of `partial`. Every run
    also has `baseline_score`, `query_length` and `relevant_documents`, in up to three ranges. A
    feed has `user.new`, `user.returning`, `item.new` and `item.known`; the last two count only such
    items as relevant."""
    findings: list[Finding] = []
    """The length biases and the differences between slices that a corrected test supports."""
    verdict: list[str]
    """The decision as a sentence, followed by its reasons."""
    notes: list[str]
    """The remarks that the page and `--verbose` print below the tables."""

    @property
    def scored_systems(self) -> dict[str, SystemSummary]:
        return {name: system for name, system in self.systems.items() if system.is_scored}

    @property
    def recommended_name(self) -> str | None:
        return self.decision.system if self.decision else None

    @property
    def metric_names(self) -> list[str]:
        """The headline metric is the first."""
        return list(self.systems[self.baseline].metrics)

    @property
    def is_tuning_run(self) -> bool:
        """Whether the held-out queries were hidden from this run."""
        return bool(self.holdout and not self.holdout.evaluated)

    @property
    def provisional_cause(self) -> str | None:
        """The first reason for which a decision is provisional, or None if it is final."""
        if self.labels.model_written_queries:
            return "model-written queries"
        if self.labels.needs_audit:
            return "model-labelled"
        return UNCONFIRMED if self.is_tuning_run else None

    def copy_figures(self) -> Self:
        """Returns a copy whose fields, and whose systems' fields, can be assigned."""
        summary = self.model_copy()
        summary.systems = {name: system.model_copy() for name, system in self.systems.items()}
        return summary

    def get_label(self, name: str) -> str:
        """A system's name as it is displayed. A simulated one is marked everywhere."""
        return self.systems[name].format_label(name)

    def describe_decision(self) -> str:
        if not self.complete:
            return "incomplete"
        if not (decision := self.decision):
            return "none saved"
        if decision.system:
            return f"ship {self.get_label(decision.system)}"
        if decision.outcome == "keep_baseline":
            return f"keep {self.get_label(self.baseline)}"
        return decision.outcome.replace("_", " ")

    def get_headline_value(self, name: str) -> float:
        """The headline metric of a system that finished every query."""
        value = self.systems[name].metrics[self.headline]
        if value is None:
            raise ValueError(f"system '{name}' has status '{self.systems[name].status}'")
        return value
