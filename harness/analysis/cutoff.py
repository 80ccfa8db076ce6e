"""Each system's cut-off: how many results go to a generator, and the recall that they keep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from harness._utils.formatting import normalize_query
from harness.analysis.fields import Direction, Gain, GainInterval, Loss, Size, SummaryModel
from harness.analysis.records import QueryRecord, Run
from harness.rankers.ranking import Ranking
from harness.rankers.settings import CANDIDATES

if TYPE_CHECKING:  # numpy is slow to import, and `show` needs only the models
    from harness.statistics.cutoff import Fallbacks, Integers, Rankings

_CURVE_RECALLS = (0.3, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 1)

_Recall = Annotated[float, Direction.HIGHER_IS_BETTER]
_KeptCount = Annotated[float, Direction.LOWER_IS_BETTER]


class CutoffPoint(SummaryModel):
    recall: _Recall
    """The mean recall."""
    kept: _KeptCount
    """The mean number of documents kept."""
    tokens: Loss
    """The mean number of tokens kept."""


class CutoffSummary(SummaryModel):
    rule: Literal["top_k", "score", "gap", "own"]
    """`score` keeps scores of at least `value`; `gap`, scores within `value` of the query's best;
    `top_k`, the first `value` documents; and `own`, what a system with `allow_subset` returns."""
    value: Annotated[int | float | None, Direction.NEUTRAL]
    """The rule's parameter, fitted on all queries."""
    recall: _Recall
    """The share of a query's relevant candidates that is kept, averaged over the queries that have
    any. This figure and those through `total_cost_per_1000_usd` are cross-validated."""
    recall_ci95: GainInterval
    """The 95% interval of the rule's recall on new queries."""
    kept: _KeptCount
    """The documents kept, averaged over all queries."""
    tokens: Loss
    """The estimated tokens of the whole documents kept, likewise. Null without a corpus."""
    abstention_rate: Gain
    """Of the queries with no relevant candidate, the share for which nothing is kept."""
    total_cost_per_1000_usd: Loss
    """The cost of the reranker and of the kept tokens. Null without `context_price`."""
    queries: Size
    """The number of queries with a relevant candidate."""
    queries_without_relevant: Size
    """The number of other queries, including those with `answerable: false`."""
    relevant_candidates: Size
    """The number of relevant documents that the system ranked."""
    top_k: Size
    """The smallest fixed k that reaches `min_recall`. It applies when a later stage falls back to
    this system's order."""
    curve: list[CutoffPoint]
    """The same kind of rule at other values. These figures are not cross-validated."""


@dataclass(frozen=True)
class CascadeCutoff:
    """Selects the rule for one query's result. The evaluation and `Reranker` share it."""

    stages: list[str]  # the system, and then each earlier stage whose order the previous reranks
    has_scores: bool

    @classmethod
    def from_run(cls, name: str, run: Run) -> CascadeCutoff:
        stages = run.list_input_chain(name)
        if run.is_logged(stages[-1]):
            stages.append(CANDIDATES)
        records = run.select_queries(name).records
        return cls(stages, any(_has_score(record.entries[name].ranking) for record in records))

    def find_fallback_stage(self, result: Ranking, rankings: Mapping[str, Ranking]) -> str | None:
        """Returns the stage whose top k applies, or None if the system's own rule does.

        Args:
            result: The system's ranking.
            rankings: The rankings of the earlier stages that have run, by name.
        """
        earlier = self.stages[1:]
        failed = [i for i, n in enumerate(earlier) if n not in rankings or rankings[n].fell_back]
        is_unscored = self.has_scores and result.returned_count is None and not _has_score(result)
        if not (earlier and (failed or result.fell_back or result.is_skipped or is_unscored)):
            return None
        # A stage can finish, and yet be too late for the system's deadline.
        finished = (
            name
            for name in earlier[max(failed, default=-1) + 1 :]
            if not rankings[name].is_skipped
            and not (result.is_late and rankings[name].order != result.order)
        )
        return next(finished, earlier[-1])

    def count_kept(
        self, cutoffs: Mapping[str, CutoffSummary], result: Ranking, rankings: Mapping[str, Ranking]
    ) -> int:
        """Applies `cutoffs`, by stage, to one query. The others are as in `find_fallback_stage`."""
        length, cutoff = len(result.order), cutoffs[self.stages[0]]
        if stage := self.find_fallback_stage(result, rankings):
            return min(length, cutoffs[stage].top_k) if stage in cutoffs else length
        if cutoff.value is None:
            return _count_returned(result)
        from harness.statistics.cutoff import Rankings, Rule

        row = Rankings.from_rows([_list_scores(result)], [[]])
        return int(row.count_kept(Rule(cutoff.rule, cutoff.value))[0])


def summarize_cutoff(name: str, run: Run, cost_per_1000_usd: float | None) -> CutoffSummary | str:
    """Returns the cut-off of the system `name`, or the reason why it has none.

    Args:
        name: A system that finished every query of `run`.
        run: A run with a `[cutoff]` table.
        cost_per_1000_usd: The system's cost.
    """
    import numpy as np

    from harness.statistics.cutoff import (
        assign_folds,
        compute_recall_interval,
        count_fallback_kept,
        count_required_queries,
        cross_validate,
        stack_rows,
        sum_prefixes,
    )

    settings = run.cutoff
    assert settings
    records = [r for r in run.all_records if name in r.entries]
    results = [record.entries[name].ranking for record in records]
    if any(result.error for result in results):
        return "queries with answerable: false are unfinished"
    rankings, fallbacks = _stack_rankings(name, records, run), _list_fallbacks(name, records, run)
    is_own = any(result.returned_count is not None for result in results)
    texts = np.array([normalize_query(r.text) or r.id for r in records], object)
    is_informative = rankings.has_relevant.copy()
    for _, is_used in () if is_own else fallbacks:
        is_informative &= ~is_used
    required_count = count_required_queries(settings.min_recall)
    if (count := len(set(texts[is_informative]))) < (1 if is_own else required_count):
        return (
            f"min_recall = {settings.min_recall:g} needs at least {required_count:,} distinct "
            f"queries with a relevant candidate, and there are {count:,}"
            + (" without a fallback or a skip" if fallbacks else "")
        )
    fit = cross_validate(
        rankings,
        assign_folds(list(texts), run.seed, "cutoff", set(texts[is_informative])),
        settings.min_recall,
        fallbacks,
        np.array(list(map(_count_returned, results))) if is_own else None,
    )
    token_counts = stack_rows(
        [list(map(r.token_counts.get, r.entries[name].ranking.order)) for r in records], 0
    )
    has_relevant, is_any = rankings.has_relevant, np.ones(len(records), bool)

    def measure_point(counts: Integers) -> CutoffPoint:
        return CutoffPoint(
            recall=rankings.compute_recalls(counts)[has_relevant].mean(),
            kept=counts.mean(),
            tokens=sum_prefixes(token_counts, counts).mean() if token_counts.any() else None,
        )

    rule, kept_counts = fit.rule, fit.held_out_counts
    point, total_cost = measure_point(kept_counts), None
    reranker_cost = 0 if name == CANDIDATES else cost_per_1000_usd
    price = settings.context_price
    if price is not None and point.tokens is not None and reranker_cost is not None:
        total_cost = reranker_cost + point.tokens * price / 1000
    fixed_counts = count_fallback_kept(rankings, fallbacks, is_any, settings.min_recall)
    return CutoffSummary(
        **dict(point),
        rule=rule.kind,
        value=None if is_own else int(rule.value) if rule.kind == "top_k" else rule.value,
        recall_ci95=compute_recall_interval(rankings, fit, len(set(texts[has_relevant]))),
        abstention_rate=None if has_relevant.all() else np.mean(kept_counts[~has_relevant] == 0),
        total_cost_per_1000_usd=total_cost,
        queries=int(has_relevant.sum()),
        queries_without_relevant=int((~has_relevant).sum()),
        relevant_candidates=int(np.count_nonzero(rankings.gains)),
        top_k=int(rankings.fit_top_k(is_any, settings.min_recall).value),
        curve=[
            measure_point(np.where(fixed_counts < 0, rankings.count_kept(other), fixed_counts))
            for other in ([] if is_own else rankings.list_rules(rule.kind, _CURVE_RECALLS))
        ],
    )


def _list_fallbacks(name: str, records: Sequence[QueryRecord], run: Run) -> Fallbacks:
    import numpy as np

    cutoff = CascadeCutoff.from_run(name, run)
    stages = [
        cutoff.find_fallback_stage(
            record.entries[name].ranking, {s: record.entries[s].ranking for s in cutoff.stages}
        )
        for record in records
    ]
    return [
        (_stack_rankings(stage, records, run), np.array([used == stage for used in stages]))
        for stage in cutoff.stages
        if stage in stages
    ]


def _stack_rankings(name: str, records: Sequence[QueryRecord], run: Run) -> Rankings:
    from harness.statistics.cutoff import Rankings

    min_grade = run.headline.rel
    return Rankings.from_rows(
        [_list_scores(record.entries[name].ranking) for record in records],
        [_find_relevant_indices(r, r.entries[name].ranking.order, min_grade) for r in records],
    )


def _find_relevant_indices(record: QueryRecord, order: list[str], min_grade: float) -> list[int]:
    """The index of each relevant document in `order`, or of its first chunk."""
    parents = list(map(record.get_parent, order)) if record.parents else order
    return [
        parents.index(d) for d in record.grades.keys() & parents if record.grades[d] >= min_grade
    ]


def _list_scores(ranking: Ranking) -> Sequence[float | None]:
    return ranking.scores or [None] * len(ranking.order)


def _has_score(ranking: Ranking) -> bool:
    return any(score is not None for score in ranking.scores or ())


def _count_returned(ranking: Ranking) -> int:
    return len(ranking.order) if ranking.returned_count is None else ranking.returned_count
