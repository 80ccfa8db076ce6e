"""Several results: those of one experiment's datasets, or any saved ones side by side.

`harness.load` imports this module, so pandas and numpy are imported where they are used.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from harness.analysis.summary import Summary
from harness.core import InputError
from harness.metrics import Metric, parse_metric
from harness.results.loading import load_result
from harness.results.output_directory import has_result, list_dataset_directories
from harness.results.result import Result

if TYPE_CHECKING:
    import pandas as pd

MetricValues = dict[str, dict[str, float | None]]  # by system, then by metric


class ResultComparison(dict[str, Any]):
    """The JSON of `compare`: `results`, `mean`, `decisions`, and `paired` if any result is."""

    def __init__(self, summaries: Mapping[str, Summary]) -> None:
        self.summaries = summaries
        self.paired_summaries: dict[str, Summary] = {}  # each with its `earlier_run`
        self._metric_names: dict[Metric, str] = {}
        results = {name: self._get_values(summary) for name, summary in summaries.items()}
        decisions: dict[str, dict[str, object] | None] = {
            name: {"outcome": d.outcome, "system": d.system} if (d := summary.decision) else None
            for name, summary in summaries.items()
        }
        for name, decision in decisions.items():
            labels, cause = summaries[name].labels.provenance, summaries[name].provisional_cause
            if decision and (labels or cause):
                decision.update(labels, provisional=bool(cause))
        super().__init__(results=results, mean=_compute_means(results), decisions=decisions)

    def add_pair(self, name: str, result: Result, earlier_name: str, earlier: Result) -> None:
        """Compares `result` with `earlier`, as `--against` would have."""
        from harness.analysis.earlier import add_earlier_comparisons, summarize_earlier_run

        summary = self.paired_summaries[name] = result.typed_summary.copy_figures()
        summary.earlier_run = summarize_earlier_run(summary, result.run, earlier)
        summary.earlier_run.name = earlier_name
        add_earlier_comparisons(summary, result.run, earlier)
        comparisons = {n: s.versus_earlier for n, s in summary.systems.items() if s.versus_earlier}
        self.setdefault("paired", {})[name] = {
            "earlier_run": summary.earlier_run.model_dump(mode="json"),
            "versus_earlier": {n: c.model_dump(mode="json") for n, c in comparisons.items()},
        }

    def get_metric_name(self, spelling: str) -> str:
        """The first spelling of that metric among the results."""
        return self._metric_names.setdefault(parse_metric(spelling), spelling)

    @property
    def table(self) -> pd.DataFrame:
        """One row per result and system, then the means under the name "mean"."""
        import pandas as pd

        return pd.concat(
            [
                pd.DataFrame.from_dict(v, orient="index")
                for v in (*self["results"].values(), self["mean"])
            ],
            keys=[*self["results"], "mean"],
            names=["result", "system"],
        )

    def _get_values(self, summary: Summary) -> MetricValues:
        return {
            name: {
                self.get_metric_name(metric): value if system.is_scored else None
                for metric, value in system.metrics.items()
            }
            for name, system in summary.systems.items()
        }


class DatasetResults(dict[str, Result]):
    """The result of each `[datasets.NAME]` table, by name."""

    @property
    def complete(self) -> bool:
        """Whether every result is complete."""
        return all(result.complete for result in self.values())

    @property
    def passed(self) -> bool:
        """Every result is complete, and every gate passed."""
        return all(result.passed for result in self.values())

    @property
    def verdict(self) -> str:
        """Each dataset's decision, one on each line."""
        return "\n".join(f"{name}: {result.verdict}" for name, result in self.items())

    @property
    def table(self) -> pd.DataFrame:
        """The main numbers, one row per dataset and system."""
        import pandas as pd

        return pd.concat({name: result.table for name, result in self.items()}, names=["dataset"])

    @property
    def comparison(self) -> ResultComparison:
        """What `compare` returns for these results."""
        return ResultComparison({name: result.typed_summary for name, result in self.items()})


def compare_directories(directories: Iterable[Path]) -> ResultComparison:
    """Loads and tabulates results. Where two have the same directory name, paths name them.

    Each result is paired with the first one, of a preceding directory, that has any of its queries.
    Results of the same name come first, since two datasets may have the same queries.

    Args:
        directories: Each holds a result, or a result for each of several datasets.
    """
    paths: dict[Path, Path] = {}
    indexes: dict[Path, int] = {}  # in `directories`
    for index, directory in enumerate(directories):
        members = list_dataset_directories(directory)
        for path in [directory, *members] if has_result(directory) or not members else members:
            paths.setdefault(path.resolve(), path)
            indexes.setdefault(path.resolve(), index)
    if not paths:
        raise InputError("compare needs at least one result directory")
    names = [path.name or resolved.name for resolved, path in paths.items()]
    results = {
        name if names.count(name) == 1 else path.as_posix(): load_result(path)
        for name, path in zip(names, paths.values(), strict=True)
    }
    comparison = ResultComparison({name: result.typed_summary for name, result in results.items()})
    index_by_name = dict(zip(results, indexes.values(), strict=True))
    base_names = dict(zip(results, names, strict=True))
    for name, result in results.items():
        for earlier_name in sorted(results, key=lambda n: base_names[n] != base_names[name]):
            earlier = results[earlier_name]
            if index_by_name[earlier_name] < index_by_name[name] and _can_pair(result, earlier):
                comparison.add_pair(name, result, earlier_name, earlier)
                break
    return comparison


def _can_pair(result: Result, earlier: Result) -> bool:
    from harness.analysis.earlier import match_queries

    match = match_queries(result.run, earlier.run)
    is_complete = result.complete and earlier.complete
    return is_complete and bool(match.paired or match.relabelled)


def _compute_means(results: Mapping[str, MetricValues]) -> MetricValues:
    """A mean over some of the results would not be comparable with the others, so it is omitted."""
    means: MetricValues = {}
    for system, metrics in next(iter(results.values())).items():
        for metric in metrics:
            values = [result.get(system, {}).get(metric) for result in results.values()]
            known_values = [value for value in values if value is not None]
            if len(known_values) == len(values):
                means.setdefault(system, {})[metric] = fmean(known_values)
    return means
