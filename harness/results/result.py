"""A run's result, as every view and the Python interface read it."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from harness._utils.values import require_known
from harness.analysis.diagnosis import Mistake, list_worst_mistakes
from harness.analysis.records import QueryRecord, Run
from harness.analysis.summary import Summary
from harness.analysis.system import SystemSummary
from harness.core import InputError
from harness.rankers.ranking import FALLBACK_OUTCOMES
from harness.rankers.settings import CANDIDATES
from harness.results.documents import DocumentLookup

if TYPE_CHECKING:
    import pandas as pd

_MISTAKE_COLUMNS = [
    *("system", "query_id", "query", "value", "baseline_value"),
    *(
        f"{role}_{key}"
        for role in ("expected", "actual")
        for key in ("id", "grade", "rank", "text")
    ),
]


@dataclass(repr=False)
class Result:
    typed_summary: Summary
    run: Run
    documents: DocumentLookup
    directory: Path | None = None  # where it is saved
    redirect_reason: str | None = None  # why `directory` is a subdirectory of the requested one
    created: str | None = None  # when a loaded result was saved, in ISO 8601

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The contents of `summary.json`."""
        return self.typed_summary.model_dump(mode="json", exclude_unset=True)

    @property
    def name(self) -> str:
        """The end of the directory's path, which is all that a shared page may show of it."""
        parts = self.directory.resolve().parts if self.directory else ()
        return "/".join(parts[-2 if self.run.is_holdout else -1 :])

    @property
    def records(self) -> list[QueryRecord]:
        return self.run.records

    @property
    def complete(self) -> bool:
        """False after an outage or at the spend cap. The same call then resumes the run."""
        return self.typed_summary.complete

    @property
    def passed(self) -> bool:
        """Whether the result is complete, and every gate passed."""
        return self.complete and all(gate.passed for gate in self.typed_summary.gates)

    @property
    def verdict(self) -> str:
        """The decision and its reasons, as text."""
        return " ".join(self.typed_summary.verdict)

    @property
    def table(self) -> pd.DataFrame:
        """The main numbers, one row per system. `gain_lower` and `gain_upper` are
        `decision.interval`, and `delta` is the estimate of the gain."""
        systems = self.typed_summary.systems
        rows = [_build_table_row(system, self.typed_summary) for system in systems.values()]
        return _create_frame(rows, index=list(systems)).rename_axis("system")

    @property
    def per_query(self) -> pd.DataFrame:
        """One row per query and system, as in `per_query.csv`."""
        return _create_frame(list(self.iter_per_query_rows()))

    @property
    def rankings(self) -> pd.DataFrame:
        """One row per system, query and ranked document, with its `rank`, `grade` and `score`.
        A chunk has its `parent_id`, and that parent's grade. With `[cutoff]`, it includes the
        queries with `answerable: false`."""
        records = self.run.all_records
        rows = [
            (name, record.id, document, rank, record.get_grade(document), scores.get(document))
            for record in records
            for name, entry in record.entries.items()
            if not (entry.ranking.error or entry.is_omitted)
            for scores in [entry.ranking.get_scores_by_id()]
            for rank, document in enumerate(entry.final_order, 1)
        ]
        columns = ["system", "query_id", "document_id", "rank", "grade", "score"]
        frame = _create_frame(rows, columns=columns).astype({"score": float})
        parents = {chunk: parent for r in records for chunk, parent in r.parents.items()}
        if parents:
            frame["parent_id"] = frame["document_id"].map(parents)
        if self.typed_summary.labels.has_model_labels:
            pairs = {(r.id, document) for r in self.records for document in r.model_labelled}
            frame["model_labelled"] = [(q, parents.get(d, d)) in pairs for _, q, d, *_ in rows]
        return frame

    @property
    def calls(self) -> pd.DataFrame:
        """One row per call, without those of probes."""
        from pandas import json_normalize

        return json_normalize(
            [
                {"system": name, "query_id": record.id, **asdict(call)}
                for record in self.run.all_records
                for name, entry in record.entries.items()
                for call in entry.ranking.calls
            ]
        )

    def iter_per_query_rows(self) -> Iterator[dict[str, object]]:
        fields = dict.fromkeys(field for record in self.records for field in record.fields)
        provenance = self.typed_summary.labels.provenance
        for record in self.records:
            for name, system in self.run.systems.items():
                if not (entry := record.entries.get(name)):
                    continue
                is_finished, calls = not entry.ranking.error, entry.ranking.calls
                yield {
                    "query_id": record.id,
                    "system": name,
                    **dict.fromkeys(self.run.metric_names),
                    **(entry.metrics if is_finished else {}),
                    **provenance,
                    "latency_ms": entry.latency_ms if is_finished else None,
                    "cost_usd": entry.cost_usd,
                    "calls": len(calls),
                    "fallbacks": sum([call.outcome in FALLBACK_OUTCOMES for call in calls]),
                    "status": self.typed_summary.systems[name].status,
                    "simulated": system.simulated,
                    "query": record.text,
                    **{f"query.{field}": record.fields.get(field) for field in fields},
                }

    def find_worst_queries(self, count: int = 10, system: str | None = None) -> pd.DataFrame:
        """The queries of `show --worst`, one row per system and query, the worst first.

        The `expected` document should have been at `actual_rank`, where the `actual` one is. A text
        is missing if its document is gone or no longer eligible.

        The worst have the lowest gain, and among equals the lowest score. A query whose only
        fault is a retrieval miss is not listed.

        Args:
            count: The maximum number of queries for each system.
            system: The only system to include. The default is every system except the baseline
                and the first stage.
        """
        mistakes, documents = self.load_mistakes(count, system)
        rows = [
            _build_mistake_row(mistake, documents) | self.typed_summary.labels.provenance
            for mistake in chain(*mistakes.values())
        ]
        return _create_frame(rows, columns=list(rows[0]) if rows else _MISTAKE_COLUMNS)

    def load_mistakes(
        self, count: int, system: str | None
    ) -> tuple[dict[str, list[Mistake]], DocumentLookup]:
        """The mistakes of `find_worst_queries` by system, and a lookup for their text."""
        summary, baseline = self.typed_summary, self.run.baseline
        if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
            raise InputError(f"the number of worst queries must be at least 1, got {count!r}")
        if not summary.labels.can_compare:
            raise InputError("the worst queries need grades, and this result has no usable labels")
        contenders = [name for name in summary.systems if name not in (baseline, CANDIDATES)]
        scored_names = [name for name in contenders if summary.systems[name].has_quality]
        names = [system] if system else scored_names or contenders or [baseline]
        require_known(names, summary.systems, "system")
        for name in (*names, baseline):
            if not summary.systems[name].has_quality:
                status = summary.systems[name].status
                raise InputError(f"system '{name}' has status '{status}', so it has no scores")
        mistakes = {name: list_worst_mistakes(name, self.run, count) for name in names}
        records = {mistake.record.id: mistake.record for mistake in chain(*mistakes.values())}
        return mistakes, self.documents.select_queries(list(records.values()))

    def with_baseline(self, name: str) -> Self:
        """Returns this result compared with another baseline. Gates are not evaluated again.

        Args:
            name: The system to use as the baseline.
        """
        from harness.analysis.summarize import apply_baseline

        require_known([name], self.run.systems, "system")
        run = replace(self.run, baseline=name)
        summary = apply_baseline(self.typed_summary, run)
        return replace(self, run=run, typed_summary=summary)

    def __repr__(self) -> str:
        return f"{self.verdict}\n\n{self.table.dropna(axis=1, how='all').to_string(na_rep='-')}"


def _create_frame(rows: list[Any], **labels: Any) -> pd.DataFrame:
    """Imports pandas, which takes longer than all else that `show` does."""
    from pandas import DataFrame

    return DataFrame(rows, **labels)


def _build_mistake_row(mistake: Mistake, documents: DocumentLookup) -> dict[str, object]:
    record = mistake.record
    values: list[object] = [mistake.system, record.id, documents.get_query_text(record)]
    values += [mistake.value, mistake.baseline_value]
    for document, rank in (
        (mistake.expected_id, mistake.expected_rank),
        (mistake.actual_id, mistake.rank),
    ):
        grade = record.get_grade(document) if document else None
        values += [document, grade, rank, document and documents.get_text(record.id, document)]
    return dict(zip(_MISTAKE_COLUMNS, values, strict=True))


def _build_table_row(system: SystemSummary, summary: Summary) -> dict[str, object]:
    comparison = system.versus_baseline
    lower, upper = (system.decision and system.decision.interval) or (None, None)
    overlap = {"overlap": system.overlap and system.overlap.shared}
    return {
        "status": system.status,
        "decision": system.decision and system.decision.outcome,
        "simulated": system.simulated,
        **{name: value if system.is_scored else None for name, value in system.metrics.items()},
        **(summary.labels.provenance if summary.labels.has_grades else overlap),
        "gain_lower": lower,
        "gain_upper": upper,
        "delta": comparison and comparison.delta,
        "p": comparison and comparison.p,
        "fallback_rate": system.fallback_rate,
        "fallback_query_rate": system.fallback_query_rate,
        "cost_per_1000_usd": system.cost_per_1000_usd,
        "p95_ms": system.latency_ms.p95,
        "sensitivity": system.order and system.order.sensitivity,
        "promoted_rate": system.adversarial and system.adversarial.promoted_rate,
    }
