"""The figures of one system."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from harness._utils.hashing import hash_values
from harness.analysis.calls import CallSummary, summarize_calls
from harness.analysis.comparison import BaselineOverlap, Comparison, EarlierComparison
from harness.analysis.cutoff import CutoffSummary, summarize_cutoff
from harness.analysis.diagnosis import (
    DepthSummary,
    LengthBias,
    SlateSummary,
    compute_reranker_ndcg,
    summarize_depths,
    summarize_slate,
)
from harness.analysis.feed import measure_exposure
from harness.analysis.fields import (
    Direction,
    Flag,
    Gain,
    GainInterval,
    LossCount,
    Neutral,
    Setting,
    Size,
    SummaryModel,
)
from harness.analysis.probes import (
    AdversarialSummary,
    OrderSummary,
    remove_probe_quality,
    summarize_adversarial,
    summarize_order,
)
from harness.analysis.records import Run, SystemQueryRecord, get_metric_values, select_run_records
from harness.analysis.serving import ServingSummary, summarize_serving
from harness.data.runs import OrderIssue
from harness.metrics import Metric
from harness.rankers.ranking import FALLBACK_OUTCOMES, are_mostly_tied
from harness.rankers.settings import CANDIDATES
from harness.statistics.descriptive import compute_mean, compute_t_interval

SUBJECT_KINDS = {"llm": "the LLM", "rerank-api": "the rerank API"}  # what a run is about
Status = Literal["ok", "eliminated", "no valid reply", "incomplete", "failed"]

# The fields that need grades.
QUALITY_SECTIONS = {"metrics", "ci95", "judged", "reranker_ndcg", "recall", "ceiling", "depths"}
QUALITY_SECTIONS |= {"versus_baseline", "versus_earlier", "cutoff"}
# Any of these in a path: the number is from `add_diagnostics`, or is `overlap`.
DIAGNOSTIC_KEYS = {"judged", "reranker_ndcg", "depths", "recall", "ceiling", "slate", "serving"}
DIAGNOSTIC_KEYS |= {"coverage", "diversity", "new_item_share", "overlap", "cutoff", "length_bias"}


class SystemDecision(SummaryModel):
    outcome: Literal["ship", "reject", "inconclusive"]
    """`ship` means that the system can ship. The top-level `decision.system` is the recommended
    system."""
    interval: GainInterval
    """The bounds of the gain over the baseline that the decision used."""
    reasons: list[str]
    """The reasons for the outcome, the decisive one first."""


class PromptSummary(SummaryModel):
    name: str
    """The name of the template."""
    sha256: str
    """The hash of the template's text."""


class ApproximateSearch(SummaryModel):
    recall: Gain
    """The share of the exact search's results that the approximate search finds."""
    queries: Size
    """The number of queries on which `recall` was measured."""


class TruncationSummary(SummaryModel):
    truncated_count: LossCount
    """The inputs that exceeded `max_tokens`."""
    snippet_count: Size
    """All inputs: snippets, or for a cross-encoder query-snippet pairs."""
    max_tokens: Setting
    """The model's limit, which includes special tokens, its prompt and a cross-encoder's query."""
    snippet_words: Setting
    """The largest `snippet_words` that avoids truncation; 0 if none does."""


class SystemSummary(CallSummary):
    kind: str
    """The system's `kind`, or the first stage's retriever."""
    after: str | None
    """The system whose order this system reranks."""
    earlier: list[str] = []
    """The stages that the system waits for, without the first stage."""
    depth: Setting
    """The number of top documents that the system retrieves or reranks."""
    simulated: Flag
    """Whether the system, or an earlier stage, uses a simulated backend."""
    status: Status
    """Only systems that are `ok` are compared on quality."""
    cause: str | None
    """Why the status is `no valid reply`, `incomplete` or `failed`."""
    queries: Size = 0
    """The number of queries that the system was evaluated on."""
    unfinished_queries: LossCount
    """Queries that an outage, the spend cap or an exception left unfinished."""
    empty_queries: LossCount = 0
    """Queries without a candidate."""
    omitted_queries: Size = 0
    """Queries that early stopping did not run, since their input has no relevant document."""
    tied_queries: LossCount = 0
    """Queries in which the system gave every snippet the same score."""
    mostly_tied_queries: LossCount = 0
    """Queries with at least 5 scores, of which two random ones are equal at least half the time.
    Two distinct scores always count. It is 0 for the first stage."""
    metrics: dict[str, Gain]
    """The mean of each metric over the queries."""
    ci95: GainInterval
    """Student's 95% interval of the headline metric."""
    judged: Gain
    """The share of the top k that has a judgment."""
    reranker_ndcg: Gain
    """nDCG@k against the best order of the system's input, so that retrieval misses do not
    count."""
    versus_baseline: Comparison | None
    """The comparison with the baseline."""
    overlap: BaselineOverlap | None = None
    """How much the system changes the baseline's results."""
    decision: SystemDecision | None = None
    """Whether the system can ship."""
    # The following are present only where they apply.
    versus_earlier: EarlierComparison | None = None
    """The comparison with the same system in the `--against` result."""
    depths: list[DepthSummary] = []
    """Recall and ceiling by depth, for the first stage and each system that another reranks."""
    recall: Gain = None
    """The share of relevant documents in the system's whole ranking."""
    ceiling: Gain = None
    """The headline metric of a perfect reranker of the system's whole ranking."""
    length_bias: LengthBias | None = None
    """The system's preference for long or short documents, among those of equal grade."""
    slate: SlateSummary | None = None
    """The effect of the slate's rules."""
    order: OrderSummary | None = None
    """The order probe."""
    adversarial: AdversarialSummary | None = None
    """The adversarial probe."""
    serving: ServingSummary | None = None
    """The effect of deadlines and routing rules."""
    cutoff: CutoffSummary | None = None
    """The rule that keeps the fewest results at `cutoff.min_recall`."""
    cutoff_cause: str | None = None
    """Why `cutoff` is null."""
    prompt: PromptSummary | None = None
    """The system's prompt template."""
    concurrency: Setting = None
    """The system's limit on calls in flight."""
    sampling: dict[str, object] | None = None
    """The backend's settings, as sent."""
    leak: str | None = None
    """The label leak that `allow_leak` permitted."""
    queries_missing: LossCount = 0
    """Judged queries that the system's run file lacks. They score 0."""
    order_issues: dict[OrderIssue, LossCount] = {}
    """Queries of a run file in which `rank` contradicts `score`, or all scores tie."""
    approximate: ApproximateSearch | None = None
    """The accuracy of an approximate vector search."""
    audit: dict[str, Size] = {}
    """The counts of a `signals` system's click log."""
    folds: Size = 0
    """The number of models that a learned ranker trained."""
    factors: Setting = None
    """The dimension of a matrix factorization."""
    coverage: Gain = None
    """The share of a feed's available items that are in any user's top k."""
    diversity: Gain = None
    """The mean Jaccard distance between two items of one top k."""
    new_item_share: Neutral = None
    """The share of top k positions that hold a new item."""
    feature_importance: dict[str, Annotated[float, Direction.NEUTRAL]] = {}
    """Each feature's share of LambdaMART's split gain, RankNet's scaled weights or the DCN's mean
    absolute gradient."""
    truncation: TruncationSummary | None = None
    """The inputs that exceeded a local model's token limit."""

    @property
    def is_scored(self) -> bool:
        """Whether the system's quality is comparable with the other scored systems'."""
        return self.status == "ok"

    @property
    def has_quality(self) -> bool:
        """Whether the metrics are the system's own, and not those of a fallback order."""
        return self.status in ("ok", "eliminated")

    @property
    def run_query_count(self) -> int:
        """The number of queries that the system ranked, excluding `omitted_queries`."""
        return self.queries - self.omitted_queries

    @property
    def can_fall_back(self) -> bool:
        """A system that makes no call still can, through an upstream stage or a deadline."""
        return bool(self.calls or self.fallback_rate or self.fallback_query_rate)

    def format_label(self, name: str) -> str:
        return f"{name} (simulated)" if self.simulated and "simulated" not in name else name


def summarize_system(name: str, run: Run, *, has_grades: bool) -> SystemSummary:
    """Summarizes the system `name`, without its comparisons and the fields of `add_diagnostics`.

    If any query is unfinished, quality is null: its value would partly be the baseline's.
    It is also null without `has_grades`.
    """
    records, metadata = run.select_queries(name).records, run.systems[name]
    entries = [record.entries[name] for record in records]
    unfinished_count = sum(bool(entry.ranking.error) for entry in entries)
    finished_records = [] if unfinished_count else records
    scored_records = finished_records if has_grades else []
    calls = summarize_calls(records, run.get_stages(name))
    status, cause = _determine_status(entries, calls)
    reported_fields: dict[str, Any] = dict(metadata.metadata)
    if prompt := metadata.metadata.get("prompt"):
        sha256 = hash_values(prompt["source"])
        reported_fields["prompt"] = PromptSummary(name=prompt["name"], sha256=sha256)
    means = {
        metric.name: compute_mean(get_metric_values(name, metric.name, scored_records))
        for metric in run.scored_metrics
    }
    system = SystemSummary(
        **dict(calls) | reported_fields,
        kind=metadata.kind,
        after=metadata.after,
        earlier=metadata.upstream,
        depth=metadata.depth,
        simulated=metadata.simulated,
        status=status,
        cause=cause,
        queries=len(records),
        unfinished_queries=unfinished_count,
        empty_queries=sum(not record.entries[name].ranking.order for record in finished_records),
        tied_queries=sum(entry.ranking.is_tied for entry in entries),
        mostly_tied_queries=sum(
            are_mostly_tied(entry.ranking.scores or ()) for entry in entries if name != CANDIDATES
        ),
        metrics=dict.fromkeys(run.metric_names) | means,
        ci95=compute_t_interval(get_metric_values(name, run.headline.name, scored_records)),
        judged=None,
        reranker_ndcg=None,
        versus_baseline=None,
    )
    if omitted_count := sum(entry.is_omitted for entry in entries):
        system.omitted_queries = omitted_count
    if any(entry.order_trial for entry in entries):
        system.order = summarize_order(entries)
    if any(entry.trials for entry in entries):
        system.adversarial = summarize_adversarial(entries, run.cases)
    if not has_grades:
        remove_probe_quality(system.order, system.adversarial)
    return system


def add_diagnostics(system: SystemSummary, name: str, run: Run, *, has_grades: bool) -> None:
    """Sets the fields that explain the quality of `system`. They are slow, and decide nothing."""
    from harness.analysis.length_bias import measure_length_bias  # `show` loads no numpy

    is_scored = has_grades and not system.unfinished_queries
    run = run.select_queries(name) if is_scored else replace(run, records=[])
    judged, ranked = Metric("", "Judged", run.k), select_run_records(run.records, name)
    system.judged = compute_mean(
        judged.score_orders((r.list_final_parents(name), r.grades, ()) for r in ranked)
    )
    system.reranker_ndcg = compute_reranker_ndcg(name, run)
    if name == CANDIDATES or any(other.after == name for other in run.systems.values()):
        # A judge grades only the top results, and these need grades at every depth.
        system.depths = [] if run.has_pooled_labels else summarize_depths(name, run)
        system.recall = system.depths[-1].recall if system.depths else None
        system.ceiling = system.depths[-1].ceiling if system.depths else None
    if system.has_quality and (length_bias := measure_length_bias(name, run)):
        system.length_bias = length_bias
    if run.feed:
        system.coverage, system.diversity, system.new_item_share = measure_exposure(name, run)
    if run.slate_size:
        system.slate = summarize_slate(name, run)
    if serving := summarize_serving(name, run):
        system.serving = serving
    if run.cutoff and run.records and system.has_quality:
        cutoff = summarize_cutoff(name, run, system.cost_per_1000_usd)
        system.cutoff, system.cutoff_cause = (
            (None, cutoff) if isinstance(cutoff, str) else (cutoff, None)
        )


def _determine_status(
    entries: Sequence[SystemQueryRecord], calls: CallSummary
) -> tuple[Status, str | None]:
    """The status and, unless it is "ok", its most frequent cause."""
    if errors := Counter(entry.ranking.error for entry in entries if entry.ranking.error):
        has_progress = calls.calls > calls.outcomes.error or errors.total() < len(entries)
        return "incomplete" if has_progress else "failed", errors.most_common(1)[0][0]
    if 0 < calls.calls == sum(getattr(calls.outcomes, outcome) for outcome in FALLBACK_OUTCOMES):
        return "no valid reply", max(calls.reasons, key=calls.reasons.__getitem__)
    if calls.snippets.withheld and not calls.calls:
        return "no valid reply", "allow_external: false left nothing to send"
    return "ok", None
