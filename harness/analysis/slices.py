"""Breaks quality down by subset of the queries. `findings.py` tests the differences."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise, takewhile
from typing import Annotated, Literal, NamedTuple

from harness._utils.hashing import shuffle_by_id
from harness.analysis.calls import summarize_calls
from harness.analysis.fields import (
    Direction,
    Gain,
    GainInterval,
    Size,
    SummaryModel,
)
from harness.analysis.records import (
    QueryRecord,
    Run,
    get_metric_values,
)
from harness.statistics.descriptive import compute_mean, compute_t_interval

_MAX_SLICES_PER_FIELD = 30
_MISSING_VALUE = "(none)"

# The variables by which every run is sliced.
BASELINE_SCORE = "baseline_score"
QUERY_LENGTH = "query_length"
RELEVANT_DOCUMENTS = "relevant_documents"


class SliceValue(SummaryModel):
    value: Gain
    """The headline metric."""
    delta: Gain = None
    """The difference from the baseline. In a `baseline_score` slice it includes regression to the
    mean, and is not a gain."""
    ci95: GainInterval = None
    """The uncorrected 95% interval of `delta`."""


class SliceSummary(SummaryModel):
    queries: Size
    """The number of queries in the subset."""
    systems: dict[str, SliceValue]
    """The figures on that subset, by system."""


class Slicing(NamedTuple):
    field: str  # its key in `slices`
    variable: str | None  # None for a query field
    groups: dict[str, list[int]]  # indices of `Run.records`, by value


class Finding(SummaryModel):
    """All slices and length biases of all systems are one family of tests, with Holm's
    correction at 5%. An audit does not correct findings, and eliminated systems have no slices.

    A slice is a finding if the gain in it differs from the gain on the other queries, with at
    least 10 on each side. A field is sliced by its 30 commonest values. The baseline's score and
    the number of relevant documents limit the possible gain, so their slices count only if the
    system gains on one side and loses on the other, or scores lower where the baseline scores
    higher. To exclude regression to the mean, only the lowest and highest ranges of
    `baseline_score` are tested, and the system's own score must differ in the direction of its
    gain.
    """

    system: str
    """The system that the finding is about."""
    kind: Literal["favours_long", "favours_short", "slice"]
    """A length bias, or a slice in which the gain differs from that on the other queries."""
    field: str | None = None
    """For a slice, its key in `slices`."""
    value: str | None = None
    """For a slice, its key under `field`."""
    p: Annotated[float, Direction.NEUTRAL]
    """The p-value, corrected for all slices, systems and looks."""
    text: str
    """The finding as one sentence."""


def slice_queries(system_names: Collection[str], run: Run) -> list[Slicing]:
    """Groups the queries by the most frequent values of each field, and by each variable.

    `system_names` are the systems that have a score for every query.
    """
    from harness.rankers.tokenizer import count_words

    records, slicings = run.records, []
    fields = dict.fromkeys(field for record in records for field in record.fields)
    for field in fields:
        groups = defaultdict(list)
        for index, record in enumerate(records):
            groups[record.fields.get(field, _MISSING_VALUE)].append(index)
        if len(groups) < len(records) or len(groups) <= _MAX_SLICES_PER_FIELD:
            values = sorted(groups, key=lambda value: (-len(groups[value]), value))
            frequent_groups = {value: groups[value] for value in values[:_MAX_SLICES_PER_FIELD]}
            slicings.append(Slicing(field, None, frequent_groups))
    variables: dict[str, Sequence[float]] = {}
    headline = run.headline
    if run.baseline in system_names:
        scores = get_metric_values(run.baseline, headline.name, records)
        variables[BASELINE_SCORE] = [round(score, 3) for score in scores]
    if not run.feed:  # its queries are users
        variables[QUERY_LENGTH] = [count_words(record.text) for record in records]
    variables[RELEVANT_DOCUMENTS] = [
        sum(grade >= headline.rel for grade in record.grades.values()) for record in records
    ]
    for variable, numbers in variables.items():
        key = f"{variable} (computed)" if variable in fields else variable
        slicings.append(Slicing(key, variable, _split_into_terciles(numbers)))
    return slicings


def _split_into_terciles(values: Sequence[float]) -> dict[str, list[int]]:
    """The indices of up to three ranges of `values`, ascending. Equal values share a range."""
    count, indices = len(values), sorted(range(len(values)), key=values.__getitem__)
    steps = [i for i in range(1, count) if values[indices[i - 1]] < values[indices[i]]]
    cuts: set[int] = set()
    for target in (count / 3, 2 * count / 3):
        cuts.add(min((abs(i - target), i) for i in {*steps} - cuts or {count})[1])
    groups = {}
    for start, end in pairwise(sorted({0, *cuts, count})):
        low, high = values[indices[start]], values[indices[end - 1]]
        groups[f"{low:g}" if low == high else f"{low:g} to {high:g}"] = indices[start:end]
    return groups


def summarize_slices(
    slicings: Sequence[Slicing], system_names: Collection[str], run: Run
) -> dict[str, dict[str, SliceSummary]]:
    """The headline metric of the systems `system_names` in each slice."""
    records, headline = run.records, run.headline.name
    return {
        field: {
            value: summarize_slice(
                [records[i] for i in indices], system_names, run.baseline, headline
            )
            for value, indices in groups.items()
        }
        for field, _, groups in slicings
    }


def summarize_slice(
    records: Sequence[QueryRecord], system_names: Collection[str], baseline: str, headline: str
) -> SliceSummary:
    values = {name: get_metric_values(name, headline, records) for name in system_names}
    systems = {}
    for name in system_names:
        mean = compute_mean(values[name])
        if name == baseline or baseline not in values:
            systems[name] = SliceValue(value=mean)
        else:
            differences = [a - b for a, b in zip(values[name], values[baseline], strict=True)]
            systems[name] = SliceValue(
                value=mean, delta=compute_mean(differences), ci95=compute_t_interval(differences)
            )
    return SliceSummary(queries=len(records), systems=systems)


def summarize_partial(run: Run) -> SliceSummary | None:
    """Covers the longest prefix of the seeded order that every system finished. Any other subset
    would favour the queries that are cheap or quick. None if that is no query, or all of them."""
    ordered = shuffle_by_id(run.records, run.seed)
    prefix = list(
        takewhile(
            lambda r: all(e.metrics and not e.ranking.error for e in r.entries.values()), ordered
        )
    )
    if not 0 < len(prefix) < len(run.records):
        return None
    names = [
        name
        for name in run.systems
        if all(name in record.entries for record in prefix)
        and summarize_calls(prefix, [name]).fallback_rate < 1
    ]
    return summarize_slice(prefix, names, run.baseline, run.headline.name)
