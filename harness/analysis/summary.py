"""The schema of `summary.json`. docs/figures.md defines each number."""

from typing import Annotated, Any, Literal

from pydantic import Field

from harness.analysis.fields import (
    Direction,
    Flag,
    Gain,
    GainCount,
    GainInterval,
    Loss,
    LossCount,
    Neutral,
    Setting,
    Size,
    SummaryModel,
)
from harness.analysis.label_summary import LabelSummary
from harness.analysis.probe_summary import AdversarialSummary, OrderSummary
from harness.analysis.serving_summary import ServingSummary
from harness.clicks.manifest import Manifest
from harness.data.run_order import OrderIssue
from harness.statistics.paired import Test

Status = Literal["ok", "eliminated", "no valid reply", "incomplete", "failed"]


class Comparison(SummaryModel):
    """The headline metric of one system minus that of another, paired by query."""

    delta: Annotated[float, Direction.HIGHER_IS_BETTER]
    ci95: GainInterval
    p: Annotated[float, Direction.LOWER_IS_BETTER]
    p_uncorrected: Annotated[float, Direction.LOWER_IS_BETTER]
    wins: GainCount
    ties: Size
    losses: LossCount
    resolved: Annotated[bool, Direction.HIGHER_IS_BETTER]
    queries_needed: Annotated[int | None, Direction.LOWER_IS_BETTER]
    unjudged_could_reverse: Annotated[bool, Direction.LOWER_IS_BETTER] = False
    audited_queries: Setting = None  # set if an audit corrects the model labels


class BaselineOverlap(SummaryModel):
    """How much a system changes the baseline's top k. It needs no labels."""

    shared: Neutral  # the mean share of documents that both have
    changed_rate: Neutral  # of queries whose top k differs, in content or in order
    first_changed_rate: Neutral


class EarlierComparison(Comparison):
    earlier_models: list[str] = []


class Percentiles(SummaryModel):
    p50: Loss
    p95: Loss
    p99: Loss


class OutcomeCounts(SummaryModel):
    valid: GainCount
    repaired: LossCount
    invalid: LossCount
    timeout: LossCount
    rejected: LossCount
    error: LossCount


class TokenCounts(SummaryModel):
    input: LossCount
    output: LossCount
    cache_read: GainCount
    cache_write: LossCount
    thinking: LossCount


class SnippetCounts(SummaryModel):
    sent: LossCount
    cut: LossCount
    withheld: LossCount


class LoadLevel(SummaryModel):
    in_flight: Size
    calls: Size
    p50_ms: Annotated[float, Direction.LOWER_IS_BETTER]
    timeout_rate: Annotated[float, Direction.LOWER_IS_BETTER]


class LoadSummary(SummaryModel):
    light: LoadLevel
    heavy: LoadLevel
    latency_grew: Annotated[bool, Direction.LOWER_IS_BETTER]
    timeouts_grew: Annotated[bool, Direction.LOWER_IS_BETTER]


class PositionWins(SummaryModel):
    calls: Size
    shares: Annotated[list[float], Direction.NEUTRAL]


class CallSummary(SummaryModel):
    """A system's calls, without those of probes."""

    calls: LossCount
    rounds: Loss
    outcomes: OutcomeCounts
    reasons: dict[str, LossCount]
    fallback_rate: Annotated[float, Direction.LOWER_IS_BETTER]
    repair_rate: Annotated[float, Direction.LOWER_IS_BETTER]
    fallback_query_rate: Loss
    tokens: TokenCounts
    estimated_calls: LossCount
    short_counted_calls: LossCount
    snippets: SnippetCounts
    cost_usd: Loss
    cost_per_1000_usd: Loss
    latency_ms: Percentiles
    waited_ms: Percentiles
    load: LoadSummary | None
    models: list[str]
    position_wins: PositionWins | None


class DepthSummary(SummaryModel):
    depth: Size
    recall: Gain
    ceiling: Gain


class SlateSummary(SummaryModel):
    unconstrained: Gain
    cost: Loss
    short_queries: LossCount


class PromptSummary(SummaryModel):
    name: str
    sha256: str


class ApproximateSearch(SummaryModel):
    recall: Gain
    queries: Size


class TruncationSummary(SummaryModel):
    truncated_count: LossCount
    snippet_count: Size
    max_tokens: Setting
    snippet_words: Setting


class SystemDecision(SummaryModel):
    outcome: Literal["ship", "reject", "inconclusive"]
    interval: GainInterval  # of the gain over the baseline
    reasons: list[str]


class SystemSummary(CallSummary):
    kind: str
    after: str | None
    earlier: list[str] = []
    depth: Setting
    simulated: Flag
    status: Status
    cause: str | None
    queries: Setting = None  # results saved by 0.1.0 lack it
    unfinished_queries: LossCount
    empty_queries: LossCount = 0
    tied_queries: LossCount = 0
    metrics: dict[str, Gain]
    ci95: GainInterval
    judged: Gain
    reranker_ndcg: Gain
    versus_baseline: Comparison | None
    overlap: BaselineOverlap | None = None
    decision: SystemDecision | None = None
    # The following are present only where they apply.
    versus_earlier: EarlierComparison | None = None
    depths: list[DepthSummary] = []
    recall: Gain = None
    ceiling: Gain = None
    slate: SlateSummary | None = None
    order: OrderSummary | None = None
    adversarial: AdversarialSummary | None = None
    serving: ServingSummary | None = None
    prompt: PromptSummary | None = None
    concurrency: Setting = None
    sampling: dict[str, object] | None = None  # the settings as sent
    leak: str | None = None
    queries_missing: LossCount = 0
    order_issues: dict[OrderIssue, LossCount] = {}
    approximate: ApproximateSearch | None = None
    audit: dict[str, Size] = {}
    folds: Size = 0
    factors: Setting = None
    coverage: Gain = None
    diversity: Gain = None
    new_item_share: Neutral = None
    feature_importance: dict[str, Annotated[float, Direction.NEUTRAL]] = {}
    truncation: TruncationSummary | None = None

    @property
    def is_scored(self) -> bool:
        """Its quality is comparable with that of the other scored systems."""
        return self.status == "ok"

    @property
    def has_quality(self) -> bool:
        """Otherwise its quality would be that of the order that it fell back to."""
        return self.status in ("ok", "eliminated")

    @property
    def can_fall_back(self) -> bool:
        """A system that makes no call still can, through an upstream stage or a deadline."""
        return bool(self.calls or self.fallback_rate or self.fallback_query_rate)

    def format_label(self, name: str) -> str:
        return f"{name} (simulated)" if self.simulated and "simulated" not in name else name


class SliceValue(SummaryModel):
    value: Gain
    delta: Gain = None
    ci95: GainInterval = None


class SliceSummary(SummaryModel):
    queries: Size
    systems: dict[str, SliceValue]


class Choice(SummaryModel):
    best: str
    cheapest_as_good: str
    not_told_from_best: list[str]


class Decision(SummaryModel):
    outcome: Literal["ship", "keep_baseline", "inconclusive", "not_measured"]
    system: str | None
    provisional: Flag
    reasons: list[str]
    equivalence: Literal["shown", "estimated"] | None = None  # of `system` and a costlier best
    queries_needed: Annotated[int | None, Direction.LOWER_IS_BETTER] = None
    cost_needed_usd: Loss = None


class LookSummary(SummaryModel):
    queries: Size
    remaining: list[str]


class EarlyStoppingSummary(SummaryModel):
    settled: Flag
    total_queries: Size
    evaluations: LossCount
    saved_calls: GainCount
    saved_usd: Gain
    looks: list[LookSummary]


class GateResult(SummaryModel):
    system: str
    value: str
    min: Neutral = None
    max: Neutral = None
    max_drop: Neutral = None
    observed: Annotated[bool | int | float | None, Direction.NEUTRAL]
    earlier: Annotated[bool | int | float | None, Direction.NEUTRAL] = None
    passed: Annotated[bool, Direction.HIGHER_IS_BETTER]
    reason: str | None


class DatasetSummary(SummaryModel):
    exclude_self: Flag
    queries_beyond_limit: Size = 0
    unjudged_queries: LossCount = 0
    judged_queries_without_text: LossCount = 0
    ineligible_judgments: LossCount = 0
    judged_not_in_corpus: LossCount = 0


class FeedSummary(SummaryModel):
    split_time: str
    catalog_size: Size
    new_items: Size
    private_users: Size


def _create_default_labels(fields: dict[str, Any]) -> LabelSummary:
    return LabelSummary(source="clicks" if fields.get("clicks") else "human")


class Summary(SummaryModel):
    format: Size
    complete: Annotated[bool, Direction.HIGHER_IS_BETTER]
    causes: list[str]
    queries: Size
    limit: Setting
    spent_usd: Loss
    priced_spent_usd: Annotated[float, Direction.LOWER_IS_BETTER]
    unconfirmed_usd: Annotated[float, Direction.LOWER_IS_BETTER] = 0
    replayed: Flag = False  # with --against: every call came from the store
    simulated: Flag
    headline: str
    k: Size
    max_grade: Neutral = None
    slate_size: Setting
    judged_only: Flag
    test: Test
    dataset: DatasetSummary
    clicks: Manifest | None
    labels: LabelSummary = Field(
        default_factory=_create_default_labels
    )  # results saved by 0.1.0 lack it
    feed: FeedSummary | None = None
    baseline: str
    systems: dict[str, SystemSummary]
    decision: Decision | None = None  # results saved by 0.1.0 lack it
    choice: Choice | None
    gates: list[GateResult]
    skipped_gates: list[str] = []
    early_stopping: EarlyStoppingSummary | None = None
    partial: SliceSummary | None = None
    slices: dict[str, dict[str, SliceSummary]]
    verdict: list[str]
    notes: list[str]

    @property
    def scored_systems(self) -> dict[str, SystemSummary]:
        return {name: system for name, system in self.systems.items() if system.is_scored}

    def get_label(self, name: str) -> str:
        """A system's name as it is displayed. A simulated one is marked everywhere."""
        return self.systems[name].format_label(name)

    def get_headline_value(self, name: str) -> float:
        """The headline metric of a system that finished every query."""
        value = self.systems[name].metrics[self.headline]
        if value is None:
            raise ValueError(f"system '{name}' has status '{self.systems[name].status}'")
        return value
