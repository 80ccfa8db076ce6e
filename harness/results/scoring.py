"""`score`: the metrics of run files, and each run's comparison with the baseline."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

from harness._utils.formatting import format_count
from harness._utils.values import describe_id_mismatch, require_known
from harness.analysis.comparison import Comparison
from harness.clicks.manifest import JUDGED_ONLY_NOTE
from harness.clicks.storage import find_label_directories
from harness.core import InputError
from harness.data.column_mapping import check_mapped_names, check_mapping_keys
from harness.data.qrels import MAX_GRADE, QRELS, Qrels, read_judgments
from harness.data.readers import Source, Table
from harness.data.run_reader import SortedRun
from harness.data.runs import RUN, describe_order_issues
from harness.data.settings import ReaderSettings
from harness.labeling.audit import MIN_AUDITED_QUERIES, read_audit
from harness.metrics import (
    JudgedRanks,
    Metric,
    build_ideal_ranks,
    describe_unreached_threshold,
    parse_metrics,
)
from harness.statistics.descriptive import Test, compute_mean
from harness.statistics.paired import Difference, apply_holm_correction, estimate_corrected_mean


@dataclass(repr=False)
class Scores:
    values: dict[str, dict[str, list[float]]]  # run -> metric -> a value for each query
    queries: list[str]  # the judged ones
    missing: dict[str, int]  # judged queries that each run lacks, which score 0
    baseline: str
    test: Test
    notes: list[str] = field(default_factory=list)
    """Warnings about the inputs."""
    is_model_labelled: bool = False  # `values` rest on a model's grades, at least in part
    # With model qrels: run -> audited query -> the first metric under the human grades.
    human_values: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def means(self) -> dict[str, dict[str, Any]]:
        """The mean of each metric for each run, as `score --json` prints it."""
        return {
            run: {metric: compute_mean(values) for metric, values in values_by_metric.items()}
            for run, values_by_metric in self.values.items()
        }

    @property
    def comparisons(self) -> dict[str, Comparison]:
        """Each other run against the baseline, on the first metric."""
        runs = [run for run in self.values if run != self.baseline]
        tests = {run: self._subtract_baseline(run).run_test(self.test) for run in runs}
        human_values = self.human_values.get(self.baseline)
        audit: dict[str, Any] = {"audited_queries": len(human_values)} if human_values else {}
        return {
            run: Comparison(**asdict(paired) | audit)
            for run, paired in apply_holm_correction(tests).items()
        }

    def _subtract_baseline(self, run: str) -> Difference:
        values, baseline = (next(iter(self.values[n].values())) for n in (run, self.baseline))
        predictions = np.subtract(values, baseline)
        if not self.human_values:
            return Difference(predictions)
        human, human_baseline = self.human_values[run], self.human_values[self.baseline]
        is_audited = np.array([query in human for query in self.queries])
        differences = np.array([human[q] - human_baseline[q] for q in self.queries if q in human])
        estimate = estimate_corrected_mean(
            differences, predictions[is_audited], predictions[~is_audited]
        )
        return Difference(differences, corrected=estimate)

    @property
    def versus_baseline(self) -> dict[str, dict[str, Any]]:
        """By run, the comparison on the first metric, with the keys of `versus_baseline` in
        `summary.json`."""
        return {run: c.model_dump(exclude_unset=True) for run, c in self.comparisons.items()}

    @property
    def table(self) -> pd.DataFrame:
        """One row per run, with its means and its comparison with the baseline."""
        versus = self.versus_baseline
        rows = [means | versus.get(run, {}) for run, means in self.means.items()]
        return self._mark_labels(pd.DataFrame(rows, pd.Index(list(self.values), name="run")))

    @property
    def per_query(self) -> pd.DataFrame:
        """One row per run and judged query."""
        parts = [{"run": run, "query_id": self.queries, **v} for run, v in self.values.items()]
        return self._mark_labels(pd.concat(map(pd.DataFrame, parts), ignore_index=True))

    def _mark_labels(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame.assign(labels="model-labelled") if self.is_model_labelled else frame

    def __repr__(self) -> str:
        return "\n".join([self.table.to_string(), *self.notes])


def score_runs(
    qrels: Sequence[Source],
    runs: Mapping[str, Source],
    metric_names: Sequence[str],
    baseline: str | None,
    test: Test,
    reader: ReaderSettings,
    model_qrels: Sequence[Source] = (),
) -> Scores:
    """Scores each run on every judged query.

    Args:
        qrels: The judgments, merged in order.
        runs: The runs, by name.
        metric_names: The metrics. Runs are compared on the first.
        baseline: The name or path of the baseline run. The default is the first run.
        test: The paired significance test.
        reader: The column mapping and grade map.
        model_qrels: A model's judgments. `qrels` then covers a random subset of their queries.
    """
    if not runs or not metric_names:
        raise InputError(
            f"runs and metrics must be non-empty, got {len(runs)} and {len(metric_names)} items"
        )
    require_known([test], get_args(Test), "test")
    if baseline and baseline not in runs:
        baseline = Path(baseline).name
        require_known([baseline], runs, "run")
    check_mapping_keys(reader.columns)
    tables = [reader.create_table(source, QRELS) for source in model_qrels or qrels]
    audit_tables = [reader.create_table(source, QRELS) for source in qrels if model_qrels]
    run_tables = {name: reader.create_table(source, RUN) for name, source in runs.items()}
    from_clicks = bool(find_label_directories(tables))
    metrics = parse_metrics(metric_names, from_clicks=from_clicks)
    judgments, _, model_labelled = read_judgments(tables, reader.grade_map)
    scores = Scores({}, [], {}, baseline or next(iter(runs)), test)
    scores.is_model_labelled = bool(model_qrels or model_labelled)
    human_grades: Qrels = {}
    if model_qrels:
        if test != "t":
            raise InputError(f"model_qrels needs test 't', got '{test}'")
        human_grades = _read_human_grades(audit_tables, reader, judgments, scores.notes)
        judgments |= {query: {} for query in human_grades if query not in judgments}
    elif model_labelled:
        scores.notes.append("These judgments have model-labelled grades, which are not audited.")
    scores.queries = list(judgments)
    if from_clicks and any(metric.judged_only for metric in metrics):
        scores.notes.append(JUDGED_ONLY_NOTE)
    max_grade = max(max(grades.values(), default=0) for grades in judgments.values())
    scores.notes += describe_unreached_threshold(metrics, max_grade)
    ideal = build_ideal_ranks(grades.values() for grades in judgments.values())
    for name, table in run_tables.items():
        run = SortedRun(table)
        actual = _find_judged_ranks(run, judgments)
        scores.notes += _check_run(run, actual, table.name, tables[0].name, judgments)
        scores.values[name] = {m.name: _score_ranks(m, actual, ideal) for m in metrics}
        if human_grades:
            human_ideal = build_ideal_ranks(grades.values() for grades in human_grades.values())
            values = _score_ranks(metrics[0], _find_judged_ranks(run, human_grades), human_ideal)
            scores.human_values[name] = dict(zip(human_grades, values, strict=True))
        del run  # to free its memory before the next run is read
        scores.missing[name] = count = int((actual.lengths == 0).sum())
        if count:
            missing_text = format_count(count, "judged query", "judged queries")
            scores.notes.append(f"{name} lacks {missing_text}, scored 0.")
    check_mapped_names(reader.columns, [*tables, *audit_tables, *run_tables.values()])
    return scores


def _read_human_grades(
    tables: Sequence[Table], reader: ReaderSettings, model_grades: Qrels, notes: list[str]
) -> Qrels:
    max_grade = max(MAX_GRADE, *(grade for row in model_grades.values() for grade in row.values()))
    audit = read_audit(tables, reader.grade_map, max_grade)
    grades = {query: row for query, row in audit.complete_grades.items() if row}
    if len(grades) < MIN_AUDITED_QUERIES:
        raise InputError(
            f"{tables[0].name}: model_qrels needs at least {MIN_AUDITED_QUERIES} queries without "
            f"a blank grade, got {len(grades)}"
        )
    if model_grades.keys().isdisjoint(grades):
        sides = (tables[0].name, grades), ("the model qrels", model_grades)
        raise InputError(describe_id_mismatch("query", *sides))
    notes.append(
        "Means are model-labelled. Differences are corrected with the human grades of "
        f"{len(grades):,} queries, which must be a random sample."
    )
    if audit.blanks:
        notes.append(f"Queries left out of that sample for a blank grade: {len(audit.blanks):,}.")
    if count := sum(map(len, audit.withheld.values())):
        notes.append(f"Rows with neither text nor a grade, counted as not relevant: {count:,}.")
    if count := len(grades.keys() - model_grades.keys()):
        notes.append(
            f"Queries of that sample that the model qrels lack, scored 0 there: {count:,}."
        )
    return grades


def assign_run_names(sources: Sequence[Source]) -> dict[str, Source]:
    """Names each run by its file name, or by its whole path where two files have one name."""
    paths = [
        Path(source if isinstance(source, str | Path) else f"run{number}")
        for number, source in enumerate(sources, 1)
    ]
    names = [path.name for path in set(paths)]
    return {
        path.name if names.count(path.name) == 1 else str(path): source
        for path, source in zip(paths, sources, strict=True)
    }


def _find_judged_ranks(run: SortedRun, judgments: Qrels) -> JudgedRanks:
    """Returns a ranking for each query of `judgments`, which is empty if `run` lacks the query."""
    indices = np.arange(len(judgments)).repeat([len(grades) for grades in judgments.values()])
    codes = run.find_queries(list(judgments))
    ranks = run.find_ranks(codes[indices], list(chain.from_iterable(judgments.values())))
    grades = np.array([grade for row in judgments.values() for grade in row.values()], float)
    rows = np.flatnonzero(ranks)
    rows = rows[np.lexsort((ranks[rows], indices[rows]))]
    lengths = np.where(codes < 0, 0, run.lengths[codes])
    return JudgedRanks(indices[rows], ranks[rows], grades[rows], lengths)


def _score_ranks(metric: Metric, actual: JudgedRanks, ideal: JudgedRanks) -> list[float]:
    return metric.score_ranks(
        actual, actual.sort_by_grade() if metric.scope == "candidates" else ideal
    )


def _check_run(
    run: SortedRun, actual: JudgedRanks, run_name: str, qrels_name: str, judgments: Qrels
) -> list[str]:
    """Returns warnings about `run`, or raises InputError if it has no judged query."""
    queries = [query for query in run.queries if query in judgments]
    if not queries:
        sides = (run_name, run.queries), (qrels_name, judgments)
        raise InputError(describe_id_mismatch("query", *sides))
    issues = Counter(filter(None, map(run.order_issues.get, queries)))
    notes = [f"{run_name}: {issue}." for issue in describe_order_issues(issues)]
    if not len(actual.ranks):  # zeros are right, but far more often the ids are spelt differently
        query, ranking = next(item for item in run.iter_rankings() if item[0] in judgments)
        document_sides = (run_name, ranking.ids), (qrels_name, judgments[query])
        notes.append(describe_id_mismatch("document", *document_sides))
    return notes
