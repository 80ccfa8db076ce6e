"""Ranking metrics by trec_eval's conventions, their names, and similarities between rankings."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched, chain, combinations, islice, repeat, starmap
from typing import TYPE_CHECKING, Any, NamedTuple

from harness._utils.values import suggest_name
from harness.core import InputError
from harness.statistics.descriptive import compute_mean

if TYPE_CHECKING:  # `import harness` does not load numpy
    from numpy.typing import NDArray

type Array = NDArray[Any]
type GradedOrder = tuple[Sequence[str], Mapping[str, float], Collection[str]]

DEFAULT_METRICS = ("nDCG@10", "RR@10")
_BATCH_SIZE = 1000  # rankings, to limit memory
_MAX_NAME_LENGTH = 200
_NAME_PATTERN = re.compile(r"([a-z_]+?)(?:\(([^()]*)\))?(?:[@._]([0-9]{1,9}))?(?:\(([^()]*)\))?")
_BOOLEAN_VALUES = {"true": True, "false": False}
_OPTION_VALUES: dict[str, dict[str, Any]] = {
    "gain": {"linear": "linear", "exp": "exp"},
    "scope": {"all": "all", "candidates": "candidates"},
    "judged_only": _BOOLEAN_VALUES,
    "capped": _BOOLEAN_VALUES,
}


@dataclass(slots=True)
class JudgedRanks:
    """The judged results of many rankings, sorted by ranking and then by rank. Every metric
    depends only on these and on the same arrays for the ideal rankings."""

    indices: Array  # of each result's ranking
    ranks: Array  # 1-based
    grades: Array  # a negative grade means unjudged
    lengths: Array  # of each ranking, including its unjudged results

    def select_results(self, mask: Array) -> JudgedRanks:
        return JudgedRanks(self.indices[mask], self.ranks[mask], self.grades[mask], self.lengths)

    def select_top(self, k: int | None) -> JudgedRanks:
        import numpy as np

        if k is None:
            return self
        top = self.select_results(self.ranks <= k)
        return JudgedRanks(top.indices, top.ranks, top.grades, np.minimum(self.lengths, k))

    def remove_gaps(self) -> JudgedRanks:
        """Returns rankings that consist of these results alone."""
        return _assign_ranks(self.grades, self.count_results())

    def sort_by_grade(self) -> JudgedRanks:
        """Returns the ideal rankings of these results, which may be in any order."""
        import numpy as np

        positive = self.select_results(self.grades > 0)
        rows = np.lexsort((-positive.grades, positive.indices))
        return _assign_ranks(positive.grades[rows], positive.count_results())

    def count_results(self) -> Array:
        import numpy as np

        return np.bincount(self.indices, minlength=len(self.lengths))

    def sum_values(self, values: Array) -> Array:
        """Sums a value of each result by ranking. Unlike numpy's, Python's sum is compensated."""
        import numpy as np

        groups = map(islice, repeat(iter(values.tolist())), self.count_results().tolist())
        return np.fromiter(map(sum, groups), float)


def _build_ideal_ranks(grades_by_ranking: Iterable[Iterable[float]]) -> JudgedRanks:
    """Returns the ideal ranking for each collection of grades."""
    ideal = _rank_grades([sorted(grades, reverse=True) for grades in grades_by_ranking])
    return ideal.select_results(ideal.grades > 0)


def _rank_grades(rankings: Sequence[Sequence[float]]) -> JudgedRanks:
    """Each of `rankings` has the grade of every result."""
    import numpy as np

    grades = np.fromiter(chain.from_iterable(rankings), float)
    return _assign_ranks(grades, np.fromiter(map(len, rankings), int))


def _assign_ranks(grades: Array, lengths: Array) -> JudgedRanks:
    """Splits `grades` into consecutive rankings of `lengths`."""
    import numpy as np

    indices = np.arange(len(lengths)).repeat(lengths)
    ranks = np.arange(1, len(grades) + 1) - (lengths.cumsum() - lengths)[indices]
    return JudgedRanks(indices, ranks, grades, lengths)


@dataclass(frozen=True)
class Metric:
    name: str = field(compare=False)  # as the user typed it
    family: str
    k: int | None = None
    rel: float = 1
    gain: str = "linear"
    judged_only: bool | None = None  # None: true for click labels, false otherwise
    capped: bool = False
    scope: str = "all"

    def __call__(
        self, ranking: Sequence[str], grades: Mapping[str, float], candidates: Collection[str] = ()
    ) -> float:
        """Scores one ranking. For many, `score_orders` is several times faster.

        Args:
            ranking: Document IDs, best first.
            grades: Grades by document ID. A negative grade means unjudged.
            candidates: With `ranking`, the documents that `scope=candidates` considers.
        """
        return self.score_orders([(ranking, grades, candidates)])[0]

    def score_orders(self, orders: Iterable[GradedOrder]) -> list[float]:
        """Scores each item of `orders`, which has the arguments of `__call__`."""
        values, depth = [], None if self.judged_only else self.k
        for batch in batched(orders, _BATCH_SIZE, strict=False):
            actual = [list(map(grades.get, ids[:depth], repeat(-1))) for ids, grades, _ in batch]
            ideal = _build_ideal_ranks(starmap(self._list_scope_grades, batch))
            values += self.score_ranks(_rank_grades(actual), ideal)
        return values

    def _list_scope_grades(
        self, ranking: Sequence[str], grades: Mapping[str, float], candidates: Collection[str]
    ) -> Iterable[float]:
        if self.scope == "candidates":
            return [grades[document] for document in grades.keys() & {*candidates, *ranking}]
        # A family without this option has no use for the ideal ranking.
        return grades.values() if "scope" in FAMILIES[self.family].options else ()

    def score_ranks(self, actual: JudgedRanks, ideal: JudgedRanks) -> list[float]:
        """Scores each ranking of `actual`. `ideal` ranks the documents in the metric's `scope`."""
        actual = actual.select_results(actual.grades >= 0)
        if self.judged_only and self.family != "Judged":
            actual = actual.remove_gaps()
        values: list[float] = (
            FAMILIES[self.family].formula(self, actual.select_top(self.k), ideal).tolist()
        )
        return values


def _compute_dcg(metric: Metric, results: JudgedRanks) -> Array:
    import numpy as np

    gains = 2**results.grades - 1 if metric.gain == "exp" else results.grades
    # The last digit of numpy's logarithm depends on the processor.
    logarithms = np.fromiter(map(math.log2, range(1, results.ranks.max(initial=0) + 2)), float)
    return results.sum_values(gains / logarithms[results.ranks])


def _compute_ndcg(metric: Metric, top: JudgedRanks, ideal: JudgedRanks) -> Array:
    ideal_dcg = _compute_dcg(metric, ideal.select_top(metric.k))
    return _divide_or_zero(_compute_dcg(metric, top), ideal_dcg)


def _compute_precision(metric: Metric, top: JudgedRanks, _: JudgedRanks) -> Array:
    hit_counts = _select_relevant(metric, top).count_results()
    return hit_counts / metric.k if metric.k else _divide_or_zero(hit_counts, top.lengths)


def _compute_recall(metric: Metric, top: JudgedRanks, ideal: JudgedRanks) -> Array:
    hit_counts = _select_relevant(metric, top).count_results()
    return _divide_or_zero(hit_counts, _count_relevant(metric, ideal))


def _compute_reciprocal_rank(metric: Metric, top: JudgedRanks, _: JudgedRanks) -> Array:
    hits = _select_relevant(metric, top)
    return hits.sum_values((hits.remove_gaps().ranks == 1) / hits.ranks)


def _compute_average_precision(metric: Metric, top: JudgedRanks, ideal: JudgedRanks) -> Array:
    hits = _select_relevant(metric, top)
    totals = hits.sum_values(hits.remove_gaps().ranks / hits.ranks)
    return _divide_or_zero(totals, _count_relevant(metric, ideal))


def _compute_r_precision(metric: Metric, top: JudgedRanks, ideal: JudgedRanks) -> Array:
    hits, relevant_counts = _select_relevant(metric, top), _count_relevant(metric, ideal)
    hits = hits.select_results(hits.ranks <= relevant_counts[hits.indices])
    return _divide_or_zero(hits.count_results(), relevant_counts)


def _compute_success(metric: Metric, top: JudgedRanks, _: JudgedRanks) -> Array:
    return (_select_relevant(metric, top).count_results() > 0).astype(float)


def _compute_judged_fraction(metric: Metric, top: JudgedRanks, _: JudgedRanks) -> Array:
    return _divide_or_zero(top.count_results(), top.lengths)


def _select_relevant(metric: Metric, results: JudgedRanks) -> JudgedRanks:
    return results.select_results(results.grades >= metric.rel)


def _count_relevant(metric: Metric, ideal: JudgedRanks) -> Array:
    reachable = ideal.select_top(metric.k) if metric.capped else ideal
    return _select_relevant(metric, reachable).count_results()


def _divide_or_zero(numerators: Array, denominators: Array) -> Array:
    import numpy as np

    quotients = np.zeros(len(numerators))
    np.divide(numerators, denominators, out=quotients, where=denominators != 0)
    return quotients


class MetricFamily(NamedTuple):
    formula: Callable[[Metric, JudgedRanks, JudgedRanks], Array]  # of the top k and the ideal
    options: str
    aliases: str = ""


FAMILIES = {
    "nDCG": MetricFamily(_compute_ndcg, "gain judged_only scope", "ndcg_cut"),
    "P": MetricFamily(_compute_precision, "rel judged_only", "precision set_p"),
    "R": MetricFamily(_compute_recall, "rel judged_only capped scope", "recall set_recall"),
    "RR": MetricFamily(_compute_reciprocal_rank, "rel judged_only", "recip_rank mrr"),
    "AP": MetricFamily(_compute_average_precision, "rel judged_only capped scope", "map map_cut"),
    "Rprec": MetricFamily(_compute_r_precision, "rel judged_only scope"),
    "Success": MetricFamily(_compute_success, "rel judged_only", "hit_rate"),
    "Judged": MetricFamily(_compute_judged_fraction, ""),
}


def describe_unreached_threshold(metrics: Iterable[Metric], max_grade: float) -> list[str]:
    """Returns one note, or an empty list if `max_grade` reaches every metric's threshold."""
    if max_grade <= 0:
        return ["No grade is above 0, so none reaches a relevance threshold (rel=): quality is 0."]
    affected = [
        metric
        for metric in metrics
        if "rel" in FAMILIES[metric.family].options and metric.rel > max_grade
    ]
    if not affected:
        return []
    names = ", ".join(f"{metric.name} (rel={metric.rel:g})" for metric in affected)
    first = affected[0]
    example = f"{first.family}(rel={max_grade:.15g}){f'@{first.k}' if first.k else ''}"
    return [
        f"No grade reaches the relevance threshold of {names}, so every ranking scores 0 there. "
        f"The highest grade is {max_grade:g}: set rel= on the metric, as in {example}."
    ]


def compute_average_overlap(first: Sequence[str], second: Sequence[str], k: int) -> float:
    """Returns the mean, over d = 1..k, of the fraction that the two top-d lists share."""
    depths = range(1, min(k, len(first), len(second)) + 1)
    overlap = compute_mean(len(set(first[:d]) & set(second[:d])) / d for d in depths)
    return 1.0 if overlap is None else overlap


def compute_shared_fraction(first: Sequence[str], second: Sequence[str], k: int) -> float:
    """Returns the fraction of documents that the two top-k lists share, in any order."""
    length = min(k, max(len(first), len(second)))
    return len(set(first[:k]).intersection(second[:k])) / length if length else 1.0


def compute_disagreement(rankings: Sequence[Sequence[str]], k: int) -> float | None:
    """Returns 1 minus the average overlap, averaged over all pairs of `rankings`."""
    return compute_mean(1 - compute_average_overlap(a, b, k) for a, b in combinations(rankings, 2))


_FAMILY_BY_ALIAS = {
    alias: name
    for name, family in FAMILIES.items()
    for alias in (name.lower(), *family.aliases.split())
}


def parse_metrics(names: Iterable[str], *, from_clicks: bool = False) -> list[Metric]:
    """Parses each distinct name.

    Args:
        names: Metric names.
        from_clicks: Makes `judged_only` default to true, because click labels do not cover
            documents that were never displayed.
    """
    metrics = map(parse_metric, dict.fromkeys(names))
    return [
        replace(metric, judged_only=from_clicks) if metric.judged_only is None else metric
        for metric in metrics
    ]


def parse_metric(name: str) -> Metric:
    try:
        return _parse_name(name)
    except ValueError as error:
        raise InputError(f"metric '{name[:_MAX_NAME_LENGTH]}': {error}") from None


def _parse_name(name: str) -> Metric:
    if len(name) > _MAX_NAME_LENGTH or not (
        match := _NAME_PATTERN.fullmatch("".join(name.lower().split()))
    ):
        raise ValueError("expected a name like nDCG@10 or AP(rel=2)@5")
    alias, leading_options, k, trailing_options = match.groups()
    if alias not in _FAMILY_BY_ALIAS:
        raise ValueError(f"unknown metric. {suggest_name(alias, FAMILIES)}")
    if (k and not int(k)) or (not k and alias.endswith("_cut")):
        raise ValueError(f"the cut-off must be at least 1, got {k or 'none'}")
    family = _FAMILY_BY_ALIAS[alias]
    valid_options = FAMILIES[family].options.split()
    options: dict[str, Any] = {}
    for option in filter(None, f"{leading_options or ''},{trailing_options or ''}".split(",")):
        key, _, value = option.partition("=")
        value = value.strip("'\"")
        if key not in valid_options:
            raise ValueError(f"{family} has no option '{key}'. {suggest_name(key, valid_options)}")
        if key in options:
            raise ValueError(f"{key} is set twice")
        if key == "rel" and re.fullmatch(r"[0-9]+(\.[0-9]+)?", value) and float(value) > 0:
            options[key] = float(value)
        elif value in _OPTION_VALUES.get(key, {}):
            options[key] = _OPTION_VALUES[key][value]
        else:
            expected = " or ".join(_OPTION_VALUES.get(key, ["a number above 0"]))
            raise ValueError(f"{key} must be {expected}, got '{value}'")
    return Metric(name, family, int(k) if k else None, **options)
