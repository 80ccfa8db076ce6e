"""The figures that compare two systems, paired by query. `evidence.py` computes them."""

from typing import Annotated, Any

from harness.analysis.fields import (
    Direction,
    Gain,
    GainCount,
    GainInterval,
    LossCount,
    Neutral,
    Setting,
    Size,
    SummaryModel,
)


class Comparison(SummaryModel):
    """The headline metric of one system minus that of another, paired by query.

    `unjudged_could_reverse` is true if plausible grades for the unjudged documents in the two
    systems' top results move the difference by more than `min_gain`, and either put the trailing
    system ahead with a probability over 5% or would show a lead that is hidden now. The
    plausible grade of an unjudged document depends on the judgments:

    - It is the highest grade if the judgments are the leader's pool: its relevant results end
      abruptly at one depth, and few lie elsewhere.
    - It is relevant at twice the odds of the leader's results if they are the trailing system's
      pool, or otherwise list a grade of 0.
    - It is not relevant if they list only relevant documents, pooled from no system, as in
      SciFact.

    A pool is recognized from the ranks of its relevant documents, so one with very few of them
    can be missed unless it lists the grades of 0.
    """

    delta: Annotated[float, Direction.HIGHER_IS_BETTER]
    """The mean difference in the headline metric."""
    ci95: GainInterval
    """Student's 95% interval of `delta`, without Holm's correction."""
    p: Annotated[float, Direction.LOWER_IS_BETTER]
    """Two-sided, with Holm's correction across the systems compared."""
    p_uncorrected: Annotated[float, Direction.LOWER_IS_BETTER]
    """`p` without Holm's correction."""
    wins: GainCount
    """Queries with a positive difference."""
    ties: Size
    """Queries with no difference."""
    losses: LossCount
    """Queries with a negative difference."""
    resolved: Annotated[bool, Direction.HIGHER_IS_BETTER]
    """Whether `p` is below 0.05."""
    queries_needed: Annotated[int | None, Direction.LOWER_IS_BETTER]
    """If unresolved, the sample size that detects a difference of this size with 80% power."""
    unjudged_could_reverse: Annotated[bool, Direction.LOWER_IS_BETTER] = False
    """Plausible grades for the unjudged documents would change the outcome of the comparison."""
    weighted_delta: Gain = None
    """`delta` with each query weighted by its `frequency`, where the queries have one."""
    audited_queries: Setting = None
    """Set if an audit corrects the model labels. `wins`, `ties`, `losses` and `queries_needed` then
    count audited queries."""


class EarlierComparison(Comparison):
    earlier_models: list[str] = []
    """The model versions that served the `--against` run."""


class Change(SummaryModel):
    earlier: Neutral
    """The value in the earlier run, on the paired queries."""
    current: Neutral
    """The value in this run, on the same queries."""

    @property
    def difference(self) -> float | None:
        return None if self.earlier is None or self.current is None else self.current - self.earlier


class SystemChange(SummaryModel):
    queries: Size
    """The paired queries that the system has in both runs."""
    quality: Change
    """This run's headline metric. The system's `versus_earlier` tests the difference."""
    cost_per_1000_usd: Change
    """The cost of 1,000 queries."""
    p95_ms: Change
    """The 95th percentile of the latency."""


class SettingChange(SummaryModel):
    key: str
    """The dotted key. One that ends in `_sha256` stands for the contents of a file."""
    earlier: Any
    """The earlier value: null if absent, `set` for a table, and `***` for a possible API key."""
    current: Any
    """This run's value, in the same form."""


class EarlierRun(SummaryModel):
    """`run --against` and `compare` pair the queries that both runs have. `compare` pairs each
    result with the first preceding one that has any of its queries, and prefers one of the same
    name.
    """

    name: str
    """The name of the earlier result's directory."""
    created: str | None
    """When it was saved, in ISO 8601."""
    paired_queries: Size
    """Queries that both runs evaluated, with the same id, text, scope and judgments."""
    added_queries: Size
    """Queries that only this run has."""
    removed_queries: Size
    """Queries that only the earlier run has."""
    changed_queries: Size
    """Queries that are not paired, because their text or scope differs."""
    relabelled_queries: Size
    """Queries whose judgments differ. If there are any, `compare` pairs no query."""
    decision: str
    """The earlier run's decision on all its queries, such as `ship llm`."""
    systems: dict[str, SystemChange]
    """The figures of each system that both runs have, by name."""
    changed_settings: list[SettingChange]
    """The settings that differ. Paths are compared by file name."""


class BaselineOverlap(SummaryModel):
    """How much a system changes the baseline's top k. It needs no labels."""

    shared: Neutral
    """The mean share of the top k that the baseline's top k has too."""
    changed_rate: Neutral
    """The share of queries whose top k differs, in content or in order."""
    first_changed_rate: Neutral
    """The share of queries with another first result."""
