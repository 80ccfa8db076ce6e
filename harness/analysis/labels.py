"""Where a run's grades come from, and how far a judge's grades can be trusted."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from harness._utils.formatting import format_count, format_percent
from harness._utils.hashing import shuffle_by_id
from harness.analysis.calls import AuxiliaryCalls, summarize_auxiliary_calls
from harness.analysis.fields import (
    Direction,
    Flag,
    Gain,
    LossCount,
    Neutral,
    Size,
    SummaryModel,
)
from harness.analysis.records import JudgeMetadata, QueryRecord, Run
from harness.data.qrels import Qrels, collapse_grades
from harness.data.queries import MODEL_WRITTEN
from harness.labeling.audit import MIN_AUDITED_QUERIES
from harness.statistics.descriptive import compute_kappa, compute_mean

LabelOrigin = Literal["human", "clicks", "model", "mixed", "audited", "none"]
MAX_UNGRADED_SHARE, MAX_GRADE_SHARE = 0.2, 0.98
_MAX_MISSING_SHARE = 0.1  # of one system's pooled documents


class JudgeSummary(AuxiliaryCalls):
    prompt: str
    """The name of the rubric."""
    prompt_sha256: str
    """The hash of the rubric's template."""
    depth: Size
    """The number of each system's top documents that were graded."""
    scale: list[Annotated[float, Direction.NEUTRAL]]
    """The values of grades 0 to 3."""
    is_deciding: Flag = True
    """Whether the judge's grades decide. Otherwise the grades of `qrels` decide."""
    shared_with: list[str]
    """The systems that call the same model, or one of its family."""
    withheld: LossCount
    """Pairs that were not sent, because of `allow_external: false`."""


class AuditSummary(SummaryModel):
    queries: Size
    """The audited queries that correct the estimate."""
    incomplete_queries: LossCount
    """Queries omitted for a blank grade."""
    unknown_queries: LossCount
    """Queries omitted for an id that the dataset lacks."""
    missing_pairs: LossCount
    """Pairs that are pooled for an audited query, and absent from the audit."""
    withheld_pairs: LossCount = 0
    """Rows of audited queries with no text and no grade, which count as unjudged. Absent if 0."""
    outdated: Annotated[bool, Direction.LOWER_IS_BETTER]
    """The audit lacks pooled documents, so the decision is provisional."""


class ConfusionCell(SummaryModel):
    human: Neutral
    """The human grade."""
    model: Neutral
    """The model's grade."""
    pairs: Size
    """The number of pairs with these two grades."""


class AgreementSummary(SummaryModel):
    pairs: Size
    """The number of pairs with both grades."""
    exact: Gain
    """The share of pairs with equal human and model grades."""
    kappa: Gain
    """Cohen's unweighted kappa."""
    binary_kappa: Gain
    """Kappa on whether a grade is at least `relevant_from`."""
    relevant_from: Neutral
    """2, or 1 on a binary scale."""
    bias: Neutral
    """The mean of the model's grade minus the human one."""
    confusion: list[ConfusionCell]
    """The cells of the confusion matrix."""


class LabelSummary(SummaryModel):
    source: LabelOrigin
    """The labels that decide. `mixed`, human and model grades together, occurs only in results of
    earlier versions. With that or `model`, the decision is provisional."""
    model_labelled_pairs: Size = 0
    """The query-document pairs that a model graded."""
    existing_pairs: Size = 0
    """The grades that decide, and are not model-labelled."""
    unused_pairs: Size = 0
    """Pooled pairs whose grade in `qrels` only measures agreement, since the judge decides."""
    model_written_queries: Size = 0
    """The queries that a model wrote, which keep the decision provisional. Absent if 0."""
    problem: str | None = None
    """Why the model's labels support no comparison."""
    judge: JudgeSummary | None = None
    """The judge's settings and calls."""
    audit: AuditSummary | None = None
    """The queries that people graded."""
    agreement: AgreementSummary | None = None
    """The comparison on the pairs that have both a human and a model grade."""

    @property
    def has_grades(self) -> bool:
        return self.source != "none" and not (self.judge and self.judge.error)

    @property
    def can_compare(self) -> bool:
        """An audit's estimate is valid however bad the judge is."""
        return self.has_grades and (self.source == "audited" or not self.problem)

    @property
    def has_model_labels(self) -> bool:
        return self.source in ("model", "mixed", "audited")

    @property
    def is_pooled(self) -> bool:
        """Whether the judge's grades decide. They cover only the systems' top results."""
        return bool(self.judge and self.judge.is_deciding)

    @property
    def needs_audit(self) -> bool:
        is_audited = self.source == "audited" and not (self.audit and self.audit.outdated)
        return self.has_model_labels and not is_audited

    @property
    def provenance(self) -> dict[str, str]:
        """The extra columns or keys by which a table or a file shows that it rests on model labels
        or model-written queries."""
        extent = "partly model-labelled" if self.existing_pairs else "model-labelled"
        columns = {"labels": extent} if self.has_model_labels else {}
        return columns | ({"query_source": MODEL_WRITTEN} if self.model_written_queries else {})


def summarize_labels(run: Run) -> LabelSummary:
    source: LabelOrigin = "clicks" if run.clicks else "human"
    if not any(record.provenance for record in run.records):
        return LabelSummary(source=source if run.has_judgments else "none")
    model_grades = Counter(r.grades[d] for r in run.records for d in r.model_labelled)
    existing_count = sum(len(record.grades) for record in run.records) - model_grades.total()
    judge = _summarize_judge(run.judge, run) if run.judge else None
    problem = _find_problem(judge, model_grades) if judge and run.has_pooled_labels else None
    audit = summarize_audit(run)
    if audit and audit.queries:
        source = "audited"
    elif model_grades or not existing_count:
        source = "mixed" if existing_count else "model"
    return LabelSummary(
        source=source,
        model_labelled_pairs=model_grades.total(),
        existing_pairs=existing_count,
        unused_pairs=sum(len(r.provenance.existing_grades) for r in run.records if r.provenance),
        problem=problem,
        judge=judge,
        audit=audit,
        agreement=_summarize_agreement(list(_iter_grade_pairs(run))),
    )


def _summarize_judge(judge: JudgeMetadata, run: Run) -> JudgeSummary:
    provenances = [record.provenance for record in run.records if record.provenance]
    calls = [call for provenance in provenances for call in provenance.calls]
    totals = summarize_auxiliary_calls(calls, is_simulated=judge.simulated)
    # Two backends with different settings can still be served by one model.
    served = {
        name
        for record in run.records
        for name, entry in record.entries.items()
        if any(call.model in totals.models for call in entry.ranking.calls) and not judge.simulated
    }
    sharing_stages = served.union(judge.shared_with)
    totals.models = totals.models or [judge.model]
    return JudgeSummary(
        **dict(totals),
        prompt=judge.prompt,
        prompt_sha256=judge.prompt_sha256,
        depth=judge.depth,
        scale=judge.scale,
        is_deciding=judge.is_deciding,
        shared_with=[n for n in run.systems if sharing_stages & {*run.get_stages(n)}],
        withheld=sum(provenance.withheld for provenance in provenances),
    )


def _find_problem(judge: JudgeSummary, grades: Counter[float]) -> str | None:
    if judge.error:
        return None
    pair_count, ungraded_count = judge.calls + judge.withheld, judge.failed_calls + judge.withheld
    if ungraded_count > MAX_UNGRADED_SHARE * pair_count:
        is_private = judge.withheld > judge.failed_calls
        cause = "allow_external: false" if is_private else next(iter(judge.reasons))
        share = format_percent(ungraded_count / pair_count)
        return f"the judge left {share} of {format_count(pair_count, 'pair')} unjudged ({cause})"
    if not grades:
        return None
    [(grade, count)], total = grades.most_common(1), grades.total()
    if count >= MAX_GRADE_SHARE * total:
        return f"the judge gave grade {grade:g} to {count:,} of {format_count(total, 'pair')}"
    return None


def _iter_grade_pairs(run: Run) -> Iterator[tuple[float, float]]:
    """The human grade and the model's, for each pair that has both."""
    audit_grades = select_audit_grades(run)
    for record in run.records:
        if provenance := record.provenance:
            yield from ((record.grades[d], grade) for d, grade in provenance.regrades.items())
            human = provenance.existing_grades | audit_grades.get(record.id, {})
            graded = (d for d in provenance.model_labelled if human.get(d, -1) >= 0)
            yield from ((human[document], record.grades[document]) for document in graded)


def _summarize_agreement(pairs: Sequence[tuple[float, float]]) -> AgreementSummary | None:
    if not pairs:
        return None
    threshold = 2 if max(map(max, pairs)) > 1 else 1
    return AgreementSummary(
        pairs=len(pairs),
        exact=compute_mean(human == model for human, model in pairs),
        kappa=compute_kappa(pairs),
        binary_kappa=compute_kappa([(a >= threshold, b >= threshold) for a, b in pairs]),
        relevant_from=threshold,
        bias=compute_mean(model - human for human, model in pairs),
        confusion=[
            ConfusionCell(human=human, model=model, pairs=count)
            for (human, model), count in sorted(Counter(pairs).items())
        ],
    )


def select_audit_grades(run: Run) -> Qrels:
    """The human grades of each audited query. Empty if they cannot correct an estimate."""
    has_model_labels = run.has_pooled_labels or any(r.model_labelled for r in run.records)
    if not (run.audit and has_model_labels):
        return {}
    grades, depth = run.audit.complete_grades, run.pool_depth
    audited = [r for r in run.records if r.id in grades and r.list_pool(depth)]
    # A query with no text to grade is in the sample only if the graders went past it in the file.
    audited = shuffle_by_id(audited, run.seed)
    while audited and not grades[audited[-1].id]:
        audited.pop()
    if run.judge:  # its audit grades chunks, and an audit of `qrels` grades their parents
        grades = {r.id: collapse_grades(grades[r.id], r.parents) for r in audited}
    has_overlap = any(r.get_parent(d) in grades[r.id] for r in audited for d in r.list_pool(depth))
    if len(audited) < MIN_AUDITED_QUERIES or not has_overlap:
        return {}
    return {record.id: grades[record.id] for record in audited}


def summarize_audit(run: Run) -> AuditSummary | None:
    if not (audit := run.audit):
        return None
    grades, depth = select_audit_grades(run), run.pool_depth
    audited = [record for record in run.records if record.id in grades]

    def is_missing(record: QueryRecord, document: str) -> bool:
        ids = [document] if audit.is_grading_file else [document, record.get_parent(document)]
        return not any(audit.has_row(record.id, row_id) for row_id in ids)

    def is_unaudited(name: str) -> bool:
        pairs = [(r, d) for r in audited for d in r.list_pool(depth, [name])]
        return sum(is_missing(*pair) for pair in pairs) > _MAX_MISSING_SHARE * len(pairs)

    missing_count = sum(is_missing(r, d) for r in audited for d in r.list_pool(depth))
    # Unlike a grading file, other judgments may omit a few documents, or all irrelevant ones.
    lists_irrelevant = any(0 in query_grades.values() for query_grades in audit.grades.values())
    has_gaps = lists_irrelevant and any(map(is_unaudited, run.systems))
    summary = AuditSummary(
        queries=len(audited),
        incomplete_queries=sum(record.id in audit.blanks for record in run.records),
        unknown_queries=audit.unknown_query_count,
        missing_pairs=missing_count,
        outdated=missing_count > 0 if audit.is_grading_file else has_gaps,
    )
    if withheld_count := sum(len(audit.withheld.get(record.id, ())) for record in audited):
        summary.withheld_pairs = withheld_count
    return summary
