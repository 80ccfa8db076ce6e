"""Tests the length biases and the slices as one family, so that chance is rarely stated as a
finding."""

import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from harness.analysis.records import Run, get_metric_values
from harness.analysis.slices import (
    BASELINE_SCORE,
    QUERY_LENGTH,
    RELEVANT_DOCUMENTS,
    Finding,
    Slicing,
)
from harness.analysis.summary import Summary
from harness.statistics.descriptive import ALPHA, Floats
from harness.statistics.paired import adjust_p_values

_MIN_SLICE_SIZE = 10  # queries, both inside and outside a tested slice
_MIN_LENGTH_EFFECT = 0.05  # queries share documents, so a smaller effect may be that of a few
_MAX_VALUE_LENGTH = 40  # characters of a field's name or value in a finding's text
_SLICE_PHRASES = {
    BASELINE_SCORE: "where the baseline scores {}",
    QUERY_LENGTH: "on queries of {} words",
    RELEVANT_DOCUMENTS: "with {} relevant documents",
}


def list_findings(
    summary: Summary, run: Run, slicings: Sequence[Slicing], names: Collection[str]
) -> list[Finding]:
    """The findings that remain after Holm's correction over all tests, the strongest first.

    Args:
        summary: The summary, with each system's `length_bias`.
        run: The run.
        slicings: The result of `slice_queries`.
        names: The systems that have every query, whose slices are tested.
    """
    tests = list(_iter_length_tests(summary))
    if run.baseline in names:
        for name in (name for name in names if name != run.baseline):
            tests += _iter_slice_tests(name, summary, run, slicings)
    suffix = "".join(f" ({extent})" for extent in summary.labels.provenance.values())
    findings: dict[tuple[str, str | None], Finding] = {}
    pairs = zip(adjust_p_values([test.p for test in tests]), tests, strict=True)
    for adjusted_p, test in sorted(pairs, key=lambda pair: pair[1].p):
        p = adjusted_p / run.get_alpha_share(summary.systems[test.system].queries)
        if p < ALPHA:  # the slices of one field are complementary, so one finding covers them
            finding = test.model_copy(update={"p": p, "text": f"{test.text}{suffix}."})
            findings.setdefault((test.system, test.field), finding)
    return list(findings.values())


def _iter_length_tests(summary: Summary) -> Iterator[Finding]:
    for name, system in summary.systems.items():
        if bias := system.length_bias:
            rate = bias.longer_first_rate
            size, comparative = ("long", "longer") if rate > 0.5 else ("short", "shorter")
            yield Finding(
                system=name,
                kind="favours_long" if rate > 0.5 else "favours_short",
                p=bias.p_uncorrected if abs(rate - 0.5) >= _MIN_LENGTH_EFFECT else 1,
                text=f"{summary.get_label(name)} favours {size} documents: the {comparative} one "
                f"wins {max(rate, 1 - rate):.0%} of pairs of equal grade",
            )


def _iter_slice_tests(
    name: str, summary: Summary, run: Run, slicings: Sequence[Slicing]
) -> Iterator[Finding]:
    """Tests the gain of the system `name` in each slice against its gain on the other queries."""
    values, baseline_values = (
        np.array(get_metric_values(n, run.headline.name, run.records)) for n in (name, run.baseline)
    )
    gains, label = values - baseline_values, summary.get_label(name)
    for field, variable, groups in slicings:
        for index, (value, indices) in enumerate(groups.items()):
            if not _MIN_SLICE_SIZE <= len(indices) <= len(gains) - _MIN_SLICE_SIZE:
                continue
            if variable == BASELINE_SCORE and 0 < index < len(groups) - 1:
                continue  # the other queries have both lower and higher scores
            mask = np.zeros(len(gains), dtype=bool)
            mask[indices] = True
            inside, outside = gains[mask].mean(), gains[~mask].mean()
            side = 1 if inside > outside else -1
            p, verb, sign = _test_slice(side * gains, mask), "gains", "+"
            # These variables bound the possible gain, so its size varies for any better system.
            is_bounded = variable in (BASELINE_SCORE, RELEVANT_DOCUMENTS)
            is_bounded &= bool(inside * outside >= 0)
            if variable == BASELINE_SCORE:
                # Regression to the mean is at most complete: the system's score is then unrelated
                # to the baseline's. So that score is tested and stated, since the gain includes it.
                p, verb, sign = max(p, _test_slice(side * values, mask)), "scores", ""
                inside, outside = values[mask].mean(), values[~mask].mean()
                is_bounded &= (side > 0) == (index > 0)  # no bound reverses the baseline's trend
            phrase = (
                _SLICE_PHRASES[variable].format(value)
                if variable
                else f"where {field[:_MAX_VALUE_LENGTH]} is {value[:_MAX_VALUE_LENGTH]}"
            )
            yield Finding(
                system=name,
                kind="slice",
                field=field,
                value=value,
                p=1 if is_bounded else p,
                text=f"{label} {verb} {inside:{sign}.3f} {phrase}, "
                f"and {outside:{sign}.3f} elsewhere",
            )


def _test_slice(values: Floats, mask: NDArray[np.bool_]) -> float:
    """Twice the one-sided p-value of a higher mean of `values` inside `mask` than outside."""
    from scipy.special import stdtr

    if np.ptp(values) < 1e-9:
        return 1
    inside, outside = values[mask], values[~mask]
    # Welch's variance is too low for a small slice in which most queries tie, and the variance
    # under permutation for a small slice with a wide spread.
    variance = max(
        inside.var(ddof=1) / len(inside) + outside.var(ddof=1) / len(outside),
        values.var(ddof=1) * (1 / len(inside) + 1 / len(outside)),
    )
    statistic = (inside.mean() - outside.mean()) / math.sqrt(variance)
    return min(1, 2 * float(stdtr(min(len(inside), len(outside)) - 1, -statistic)))
