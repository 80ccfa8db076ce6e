"""`score`: the metrics of run files, and each run's comparison with the baseline."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import pandas as pd

from harness._utils.formatting import format_count
from harness._utils.values import describe_id_mismatch, require_known
from harness.analysis.comparison import Comparison
from harness.clicks.manifest import JUDGED_ONLY_NOTE
from harness.clicks.storage import find_label_directories
from harness.core import InputError
from harness.data.column_mapping import check_mapped_names, check_mapping_keys
from harness.data.qrels import MAX_GRADE, QRELS, Qrels, read_judgment_frame
from harness.data.readers import Source, Table
from harness.data.run_reader import SortedRun
from harness.data.runs import RUN, describe_order_issues
from harness.data.settings import ReaderSettings
from harness.metrics import Array, JudgedRanks, Metric, describe_unreached_threshold, parse_metrics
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


class _JudgedPairs(NamedTuple):
    """Judgments as arrays, since a dict for each query would take longer than the metrics."""

    queries: list[str]
    indices: Array  # of each pair's query
    documents: pd.Series[str]
    grades: Array

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> _JudgedPairs:
        indices, queries = pd.factorize(frame["query_id"])
        return cls(queries.tolist(), indices, frame["document_id"], frame["grade"].to_numpy())

    @classmethod
    def from_qrels(cls, qrels: Qrels) -> _JudgedPairs:
        rows = [(query, *item) for query, grades in qrels.items() for item in grades.items()]
        return cls.from_frame(pd.DataFrame(rows, columns=QRELS.required))

    def find_ranks(self, run: SortedRun) -> JudgedRanks:
        """Returns a ranking for each query, which is empty if `run` lacks the query."""
        codes = run.find_queries(self.queries)
        ranks = run.find_ranks(codes[self.indices], self.documents)
        rows = np.flatnonzero(ranks)
        rows = rows[np.argsort(self.indices[rows] * ranks.max() + ranks[rows], stable=True)]
        lengths = np.where(codes < 0, 0, run.lengths[codes])
        return JudgedRanks(self.indices[rows], ranks[rows], self.grades[rows], lengths)

    def score_ranks(self, actual: JudgedRanks, metrics: Iterable[Metric]) -> dict[str, list[float]]:
        """Scores the result of `find_ranks`, by metric name."""
        unranked = JudgedRanks(
            self.indices, np.zeros_like(self.indices), self.grades, actual.lengths
        )
        ideal = unranked.sort_by_grade()
        return {
            m.name: m.score_ranks(actual, ideal if m.scope == "all" else actual.sort_by_grade())
            for m in metrics
        }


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
    frame, _, model_labelled = read_judgment_frame(tables, reader.grade_map)
    judgments = _JudgedPairs.from_frame(frame)
    scores = Scores({}, [], {}, baseline or next(iter(runs)), test)
    scores.is_model_labelled = bool(model_qrels or model_labelled)
    human = None
    if model_qrels:
        if test != "t":
            raise InputError(f"model_qrels needs test 't', got '{test}'")
        human = _read_human_grades(audit_tables, reader, judgments, scores.notes)
        judgments = judgments._replace(queries=[*dict.fromkeys(judgments.queries + human.queries)])
    elif model_labelled:
        scores.notes.append("These judgments have model-labelled grades, which are not audited.")
    scores.queries = judgments.queries
    if from_clicks and any(metric.judged_only for metric in metrics):
        scores.notes.append(JUDGED_ONLY_NOTE)
    scores.notes += describe_unreached_threshold(metrics, judgments.grades.max())
    for name, table in run_tables.items():
        run = SortedRun(table)
        actual = judgments.find_ranks(run)
        scores.notes += _check_run(run, actual, table.name, tables[0].name, judgments)
        scores.values[name] = judgments.score_ranks(actual, metrics)
        if human:
            (values,) = human.score_ranks(human.find_ranks(run), metrics[:1]).values()
            scores.human_values[name] = dict(zip(human.queries, values, strict=True))
        del run  # to free its memory before the next run is read
        scores.missing[name] = count = int((actual.lengths == 0).sum())
        if count:
            missing_text = format_count(count, "judged query")
            scores.notes.append(f"{name} lacks {missing_text}, scored 0.")
    check_mapped_names(reader.columns, [*tables, *audit_tables, *run_tables.values()])
    return scores


def _read_human_grades(
    tables: Sequence[Table], reader: ReaderSettings, model: _JudgedPairs, notes: list[str]
) -> _JudgedPairs:
    from harness.labeling.audit import MIN_AUDITED_QUERIES, read_audit  # slow to import

    audit = read_audit(tables, reader.grade_map, max(MAX_GRADE, float(model.grades.max())))
    grades = {query: row for query, row in audit.complete_grades.items() if row}
    if len(grades) < MIN_AUDITED_QUERIES:
        raise InputError(
            f"{tables[0].name}: model_qrels needs at least {MIN_AUDITED_QUERIES} queries without "
            f"a blank grade, got {len(grades)}"
        )
    if grades.keys().isdisjoint(model.queries):
        sides = (tables[0].name, grades), ("the model qrels", model.queries)
        raise InputError(describe_id_mismatch("query", *sides))
    notes.append(
        "Means are model-labelled. Differences are corrected with the human grades of "
        f"{len(grades):,} queries, which must be a random sample."
    )
    if audit.blanks:
        notes.append(f"Queries left out of that sample for a blank grade: {len(audit.blanks):,}.")
    if count := sum(map(len, audit.withheld.values())):
        notes.append(f"Rows with neither text nor a grade, counted as not relevant: {count:,}.")
    if count := len(grades.keys() - model.queries):
        notes.append(
            f"Queries of that sample that the model qrels lack, scored 0 there: {count:,}."
        )
    return _JudgedPairs.from_qrels(grades)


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


def _check_run(
    run: SortedRun, actual: JudgedRanks, run_name: str, qrels_name: str, judgments: _JudgedPairs
) -> list[str]:
    """Returns warnings about `run`, or raises InputError if it has no judged query."""
    if not actual.lengths.any():
        sides = (run_name, run.queries), (qrels_name, judgments.queries)
        raise InputError(describe_id_mismatch("query", *sides))
    issues = Counter(filter(None, map(run.order_issues.get, judgments.queries)))
    notes = [f"{run_name}: {issue}." for issue in describe_order_issues(issues)]
    if not len(actual.ranks):  # zeros are right, but far more often the ids are spelt differently
        index = int(actual.lengths.argmax())
        ranking = next(r for query, r in run.iter_rankings() if query == judgments.queries[index])
        judged_ids = judgments.documents[judgments.indices == index].tolist()
        document_sides = (run_name, ranking.ids), (qrels_name, judged_ids)
        notes.append(describe_id_mismatch("document", *document_sides))
    return notes
