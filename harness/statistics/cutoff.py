"""Fits the rule that keeps the fewest documents at a given recall, and cross-validates it.

The method is conformal risk control: a rule gets the strictest value at which the sum of the
recalls of n queries, divided by n + 1, reaches the target.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness._utils.hashing import hash_values
from harness.statistics.descriptive import Floats
from harness.statistics.rates import compute_rate_interval

type Integers = NDArray[np.int64]
type Mask = NDArray[np.bool_]
type Rows = Sequence[Sequence[float | None]]
type RuleKind = Literal["top_k", "score", "gap", "own"]

FOLD_COUNT = 5
_TOLERANCE = 1e-9  # of a sum of recalls


class Rule(NamedTuple):
    kind: RuleKind
    value: float

    def count_kept(self, scores: Floats, lengths: Integers) -> Integers:
        """Returns the length of each ranking's prefix through its last document that passes.

        Args:
            scores: A row for each ranking, with -inf for a document without a score.
            lengths: Each ranking's length.
        """
        if self.kind == "top_k":
            return np.minimum(lengths, int(self.value))
        best = scores.max(axis=1, keepdims=True, initial=-np.inf)
        passes = scores >= (self.value if self.kind == "score" else best - self.value)
        ranks = np.arange(1, scores.shape[1] + 1)
        counts: Integers = (ranks * (passes & (scores > -np.inf))).max(axis=1, initial=0)
        return counts


@dataclass(frozen=True)
class Rankings:
    """One system's rankings: a row for each query, and a column for each rank."""

    scores: Floats  # -inf where there is none
    gains: Floats  # each document's share of its query's recall
    lengths: Integers

    @classmethod
    def from_rows(cls, score_rows: Rows, relevant_indices: Sequence[list[int]]) -> Rankings:
        """Each query has a score or None for each document, and the indices of relevant ones."""
        scores = stack_rows(score_rows, -np.inf)
        gains = np.zeros_like(scores)
        for row, indices in enumerate(relevant_indices):
            gains[row, indices] = 1 / (len(indices) or 1)
        return cls(scores, gains, np.array(list(map(len, score_rows))))

    @cached_property
    def has_relevant(self) -> Mask:
        return np.asarray(self.gains.any(axis=1))

    def compute_recalls(self, kept_counts: Integers) -> Floats:
        return sum_prefixes(self.gains, kept_counts).round(12)  # so that n shares sum to 1

    def fit_top_k(self, is_training: Mask, min_recall: float) -> Rule:
        required_sum = min_recall * ((is_training & self.has_relevant).sum() + 1)
        rule = self._fit_value("top_k", is_training, required_sum)
        return rule or Rule("top_k", self.scores.shape[1])

    def fit_rule(self, is_training: Mask, min_recall: float, fixed_counts: Integers) -> Rule:
        """Returns the rule that keeps the fewest documents. Top k wins a tie.

        Args:
            is_training: The queries to fit on.
            min_recall: The target, which holds with and without the queries of `fixed_counts`.
            fixed_counts: The documents kept of each query that the rule does not apply to, and -1
                for the other queries.
        """
        is_fixed, is_free = is_training & (fixed_counts >= 0), is_training & (fixed_counts < 0)
        free_count = float((is_free & self.has_relevant).sum())
        fixed_recalls = self.compute_recalls(fixed_counts)[is_fixed & self.has_relevant]
        deficit = max(0, (min_recall - fixed_recalls).sum())
        required_sum = min(free_count, min_recall * (free_count + 1) + deficit)
        kinds: list[RuleKind] = ["top_k", "score", "gap"]
        rules = [rule for kind in kinds if (rule := self._fit_value(kind, is_free, required_sum))]
        return min(rules, key=lambda rule: self.count_kept(rule)[is_free].sum())

    def count_kept(self, rule: Rule) -> Integers:
        return rule.count_kept(self.scores, self.lengths)

    def list_rules(self, kind: RuleKind, recalls: Sequence[float]) -> list[Rule]:
        """The strictest rule of `kind` at each of `recalls` that it can reach on these queries."""
        count = self.has_relevant.sum()
        rules = (self._fit_value(kind, self.has_relevant, recall * count) for recall in recalls)
        return list(dict.fromkeys(filter(None, rules)))

    @cached_property
    def _relevant(self) -> tuple[Integers, Floats, dict[RuleKind, Floats]]:
        """Each relevant document's row and gain, and by kind the strictness that still keeps it."""
        rows, columns = np.nonzero(self.gains)
        # A document is kept if it, or any document after it, passes.
        suffix_maxima = np.maximum.accumulate(self.scores[:, ::-1], axis=1)[:, ::-1]
        scores, best = suffix_maxima[rows, columns], suffix_maxima[rows, 0]
        gaps = np.subtract(best, scores, out=np.full(len(rows), np.inf), where=scores > -np.inf)
        # Without this margin, rounding can make `best - gap` exceed the score that defined it.
        magnitude = np.abs(self.scores[self.scores > -np.inf]).max(initial=0)
        gaps[gaps > 0] += 4 * np.spacing(magnitude)
        limits: dict[RuleKind, Floats] = {"top_k": -1.0 - columns, "score": scores, "gap": -gaps}
        return rows, self.gains[rows, columns], limits

    def _fit_value(self, kind: RuleKind, is_training: Mask, required_sum: float) -> Rule | None:
        """Returns None if no rule of `kind` makes the recalls sum to `required_sum`."""
        rows, gains, limits_by_kind = self._relevant
        limits, gains = limits_by_kind[kind][is_training[rows]], gains[is_training[rows]]
        order = np.argsort(-limits)
        index = np.searchsorted(gains[order].cumsum(), required_sum - _TOLERANCE)
        if index == len(order) or (limit := float(limits[order[index]])) == -math.inf:
            return None
        return Rule(kind, limit if kind == "score" else abs(limit))


# Each earlier stage's rankings, with the queries that get that stage's top k.
type Fallbacks = Sequence[tuple[Rankings, Mask]]


def stack_rows(rows: Rows, missing_value: float) -> Floats:
    """Returns a matrix that has `missing_value` for None, and after the end of a shorter row."""
    lengths = np.array(list(map(len, rows)))
    matrix = np.full((len(rows), lengths.max(initial=0)), np.nan)
    values = np.array(list(chain.from_iterable(rows)), float)
    matrix[np.arange(matrix.shape[1]) < lengths[:, None]] = values
    return np.where(np.isnan(matrix), missing_value, matrix)


def sum_prefixes(values: Floats, lengths: Integers) -> Floats:
    """The sum of the first `lengths[i]` values of each row i."""
    sums: Floats = values.sum(axis=1, where=np.arange(values.shape[1]) < lengths[:, None])
    return sums


def count_required_queries(min_recall: float) -> int:
    """The fewest queries with a relevant candidate with which every fold can reach `min_recall`."""
    training_count = max(1, math.ceil(min_recall / (1 - min_recall) - _TOLERANCE))
    return math.ceil(training_count * FOLD_COUNT / (FOLD_COUNT - 1))


def assign_folds(
    texts: Sequence[str], seed: int, salt: str, informative: Container[str] = ()
) -> Integers:
    """Queries with the same text share a fold, and the `informative` texts are spread evenly."""
    shuffled = sorted(set(texts), key=lambda t: (t in informative, hash_values(seed, salt, t)))
    fold_by_text = {text: index % FOLD_COUNT for index, text in enumerate(shuffled)}
    return np.array([fold_by_text[text] for text in texts])


def count_fallback_kept(
    rankings: Rankings, fallbacks: Fallbacks, is_training: Mask, min_recall: float
) -> Integers:
    """The documents kept of each query in `fallbacks`, and -1 for the other queries."""
    counts = np.full(len(is_training), -1)
    for stage, is_used in fallbacks:
        counts[is_used] = rankings.count_kept(stage.fit_top_k(is_training, min_recall))[is_used]
    return counts


class Fit(NamedTuple):
    rule: Rule  # fitted on all queries
    fitted_counts: Integers  # the documents that `rule` keeps of each query
    held_out_counts: Integers  # the same by the rule of the other folds


def cross_validate(
    rankings: Rankings,
    folds: Integers,
    min_recall: float,
    fallbacks: Fallbacks = (),
    returned_counts: Integers | None = None,
) -> Fit:
    """Fits a rule on all queries, and for each fold on the other folds.

    Args:
        rankings: The system's rankings.
        folds: The fold of each query.
        min_recall: The target of the mean recall.
        fallbacks: The queries to which the system's own rule does not apply.
        returned_counts: What a system that selects its own documents returned. It is not fitted.
    """

    def fit_queries(is_training: Mask) -> tuple[Rule, Integers]:
        fixed_counts = count_fallback_kept(rankings, fallbacks, is_training, min_recall)
        if returned_counts is None:
            rule = rankings.fit_rule(is_training, min_recall, fixed_counts)
            counts = rankings.count_kept(rule)
        else:
            rule, counts = Rule("own", 0), returned_counts
        return rule, np.where(fixed_counts < 0, counts, fixed_counts)

    kept_counts = np.zeros(len(folds), np.int64)
    for is_held_out in (folds == fold for fold in range(FOLD_COUNT)):
        kept_counts[is_held_out] = fit_queries(~is_held_out)[1][is_held_out]
    return Fit(*fit_queries(np.ones(len(folds), bool)), kept_counts)


def compute_recall_interval(rankings: Rankings, fit: Fit, independent_count: int) -> list[float]:
    """The 95% interval of the recall of `fit.rule` on new queries.

    It spans two intervals, since the held-out recall is that of other rules, and the fitted recall
    is optimistic. Each is Clopper-Pearson's, for a binomial sample of the same variance.

    Args:
        rankings: The rankings that `fit` is of.
        fit: The result of `cross_validate`.
        independent_count: The number of distinct queries that have a relevant candidate.
    """
    bounds: list[float] = []
    for kept_counts in (fit.held_out_counts, fit.fitted_counts):
        recalls = rankings.compute_recalls(kept_counts)[rankings.has_relevant]
        padded = np.append(recalls, [0, 1])  # a small sample can lack the rare total losses
        count = independent_count * padded.mean() * (1 - padded.mean()) / padded.var()
        bounds += compute_rate_interval(recalls.mean() * count, count, 0.05)
    return [min(bounds), max(bounds)]
