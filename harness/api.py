"""The public functions. Each imports what it needs, so that none pays for another's libraries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.metrics import DEFAULT_METRICS

if TYPE_CHECKING:
    from harness.clicks.labels import ClickJudgments
    from harness.core import Backend
    from harness.data.readers import Source
    from harness.experiment.graph import Progress
    from harness.experiment.plan import Plan
    from harness.rankers.ranking import Ranking
    from harness.report.notebook import DisplayableDatasetResults, DisplayableResult
    from harness.results.collection import DatasetResults, ResultComparison
    from harness.results.export import ExportSummary
    from harness.results.result import Result
    from harness.results.scoring import Scores
    from harness.serving.snippets import Snippets
    from harness.statistics.descriptive import Test

type SavedResult = str | Path | Result | DatasetResults


def run(
    experiment: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    limit: int | None = None,
    holdout: bool = False,
    offline: bool = False,
    fresh: bool = False,
    store: str | Path | None = None,
    against: SavedResult | None = None,
    progress: Progress | None = None,
) -> DisplayableResult | DisplayableDatasetResults:
    """Runs an experiment file, or the same tables as a dict.

    An outage or the spend cap gives a result whose `complete` is false; the same call resumes.
    With `[datasets.NAME]` tables, the return value maps each name to its result.

    Args:
        experiment: The path of a TOML file, or its tables.
        out: The directory in which the result is saved. By default it is not saved.
        limit: The size of a seeded sample of the queries.
        holdout: Evaluate only the queries that `dataset.holdout` hides, into `out/holdout`.
        offline: Use stored calls only.
        fresh: Send every call again.
        store: The call store. Default: `.harness/calls.sqlite` beside the experiment.
        against: A previous result to compare with, which must be saved, or its directory.
        progress: Called with a label, a completed count and a total count.
    """
    from harness.experiment.config import UNNAMED_DATASET
    from harness.experiment.experiment_run import ExperimentRun
    from harness.report.notebook import DisplayableDatasetResults, DisplayableResult
    from harness.results.storage import save_report

    experiment_run = ExperimentRun(
        experiment, limit=limit, holdout=holdout, store=store, fresh=fresh, progress=progress
    )
    results = experiment_run.run_datasets(
        Path(out) if out else None,
        _get_result_directory(against) if against else None,
        _render_page,
        offline=offline,
    )
    if UNNAMED_DATASET in results:
        return DisplayableResult.from_result(results[UNNAMED_DATASET])
    datasets = DisplayableDatasetResults(
        {name: DisplayableResult.from_result(result) for name, result in results.items()}
    )
    for result in datasets.values():  # each page was saved before the later datasets ran
        if result.directory and len(datasets) > 1:
            save_report(result.directory, _render_page(result, datasets))
    return datasets


def _render_page(result: Result, datasets: DatasetResults | None = None) -> str:
    from harness.report.html import render_page  # matplotlib, which only a saved run needs

    return render_page(result, datasets)


def plan(
    experiment: str | Path | Mapping[str, Any],
    *,
    limit: int | None = None,
    holdout: bool = False,
    fresh: bool = False,
    store: str | Path | None = None,
    offline: bool = False,
) -> Plan:
    """The calls, tokens and cost that `run` would add to what is stored. Calls no model.

    It assumes four bytes a token, no thinking and no early stopping, and does not call `python`
    systems. The count is an estimate where calls depend on earlier replies. For `[adversarial]`,
    it assumes that the target starts last and stays in every later call. A `pairwise` or
    `setwise` tournament can take more calls than planned, with or without a probe.

    Args:
        experiment: The path of a TOML file, or its tables.
        limit: The size of a seeded sample of the queries.
        holdout: Plan only the queries that `dataset.holdout` hides.
        fresh: Ignore stored calls.
        store: The call store. Default: `.harness/calls.sqlite` beside the experiment.
        offline: Send no search either, and count the tokens of the snapshots.
    """
    from harness.experiment.experiment_run import ExperimentRun

    experiment_run = ExperimentRun(
        experiment, limit=limit, holdout=holdout, store=store, fresh=fresh
    )
    return experiment_run.plan_calls(offline=offline)


def load(out: str | Path) -> DisplayableResult:
    """Loads a saved result.

    Args:
        out: The directory that `run` saved it in.
    """
    from harness.report.notebook import DisplayableResult
    from harness.results.loading import load_result

    return DisplayableResult.from_result(load_result(Path(out)))


def export(result: str | Path | Result, system: str, out: str | Path) -> ExportSummary:
    """Writes a system's scores as JSON Lines of `{"query", "documents", "scores"}`, which
    sentence-transformers' listwise losses read. Calls no model.

    The text is what the system read: its passage and fields, with any instruction before the
    query, or the whole document with `passages = "all"`. Scores keep the system's scale. Without
    scores, ranks become values from 1 down to 0.

    A document is left out if it is below the system's `depth`, has no score, has or had
    `allow_external: false`, or has since changed or become ineligible. A query is left out if it
    is held out, if a stage fell back, was skipped or did not finish, if it was generated from a
    document that is now restricted, or if fewer than two documents remain.

    A feed must be run again if its items or its log have changed. So must a result without
    checksums of its documents, if its corpus has changed or is a search engine.

    Args:
        result: A result, or its directory.
        system: The name of the system whose scores are written.
        out: The file to write. If it exists, it must be an earlier export.
    """
    from harness.core import InputError
    from harness.results.export import export_scores

    if isinstance(result, dict):
        raise InputError(f"result has several datasets. Pass one, as in result[{min(result)!r}]")
    if isinstance(result, str | Path):
        result = load(result)
    return export_scores(result, system, Path(out))


def compare(*directories: SavedResult | Sequence[SavedResult]) -> ResultComparison:
    """Tabulates saved results, as a dict with `results`, `mean` and `decisions`, and a `table`.

    Args:
        *directories: Saved results or their directories, or lists of them. A directory of
            datasets stands for the result of each.
    """
    from harness._utils.values import as_list
    from harness.results.collection import compare_directories

    results = [result for item in directories for result in as_list(item)]
    return compare_directories(map(_get_result_directory, results))


def _get_result_directory(result: SavedResult) -> Path:
    from harness.core import InputError
    from harness.results.collection import DatasetResults
    from harness.results.result import Result

    if isinstance(result, DatasetResults):
        parents = {_get_result_directory(member).parent for member in result.values()}
        if len(parents) > 1:
            raise InputError("the datasets' results are not in one directory. Pass a directory")
        return parents.pop()
    if not isinstance(result, Result):
        return Path(result)
    if not result.directory:
        raise InputError("the result is not saved. Pass out= to harness.run")
    if load(result.directory).summary != result.summary:
        raise InputError(
            f"a later run replaced the result in {result.directory}. Give each run its own out="
        )
    return result.directory


def score(
    qrels: Source | Sequence[Source],
    runs: Source | Sequence[Source] | Mapping[str, Source],
    metrics: str | Sequence[str] = DEFAULT_METRICS,
    *,
    model_qrels: Source | Sequence[Source] | None = None,
    baseline: str | None = None,
    test: Test = "t",
    columns: Mapping[str, str] | None = None,
    encoding: str | Mapping[str, str] | None = None,
    grade_map: Mapping[str, float] | None = None,
) -> Scores:
    """Metrics for runs, given as files or DataFrames.

    Args:
        qrels: The judgments, or several tables of them.
        runs: One run, several, or a mapping of names to runs.
        metrics: Metric names. The first is used for comparisons.
        model_qrels: A model's judgments of all queries. `qrels` then has the human judgments of a
            random subset, which correct the differences.
        baseline: The name of the run to compare with. Default: the first.
        test: The paired test, "t" or "permutation".
        columns: Your name for each column, as in `{"grade": "Stars"}`.
        encoding: Of all text files, or by file name. Default: UTF-8.
        grade_map: The grade of each label that is a word.
    """
    from harness._utils.settings import validate_settings
    from harness._utils.values import as_sources
    from harness.data.settings import ReaderSettings
    from harness.results.scoring import assign_run_names, score_runs

    named_runs = runs if isinstance(runs, Mapping) else assign_run_names(as_sources(runs))
    names = [metrics] if isinstance(metrics, str) else metrics
    options = {"columns": columns, "encoding": encoding, "grade_map": grade_map}
    reader = validate_settings(
        ReaderSettings, {key: value for key, value in options.items() if value}
    )
    model_sources = () if model_qrels is None else as_sources(model_qrels)
    return score_runs(as_sources(qrels), named_runs, names, baseline, test, reader, model_sources)


def judgments(
    impressions: Source,
    outcomes: Source,
    out: str | Path | None = None,
    *,
    compare: str | Path | None = None,
    **options: Any,
) -> ClickJudgments:
    """Judgments from click logs, given as files or DataFrames.

    Each user has one vote for a query and document; without a `user_id`, each request is a user.
    Duplicates, unexposed impressions and outcomes without a recent impression are dropped and
    counted. Queries are merged across letter case and spacing. Times may be ISO 8601, Unix times
    or spreadsheet dates. A pair that nobody examined stays unjudged.

    - `sdbn` smooths clicks over examinations with a Beta prior.
    - `pbm` gives positions past 100 one propensity. Where documents never move, it warns and
      attributes half of the decline in log click rate to position. If under half of the requests
      have a click, it scales the examinations down, so that the default thresholds still apply.
    - `ips` takes its propensities from `propensity`, the log, or random swaps with 30 clicks for
      each position.
    - `auto` selects by likelihood on a held-out fifth of the requests, and uses `sdbn` if fewer
      than 20 of those have a click.

    Args:
        impressions: The log of what was shown.
        outcomes: The log of what users did.
        out: The directory to write, which `run` and `score` read.
        compare: A directory of other judgments to report agreement with.
        **options: The options of the `judgments` command, as in `model="ips"`. The repeatable
            ones are `features` and `click_events`, and `columns` is a dict.
    """
    from harness._utils.settings import validate_settings
    from harness.clicks.labels import build_judgments
    from harness.clicks.settings import LabelSettings

    settings = validate_settings(
        LabelSettings, {"impressions": impressions, "outcomes": outcomes} | options
    )
    return build_judgments(settings, Path(out) if out else None, Path(compare) if compare else None)


async def rerank_async(
    query: str,
    snippets: Snippets,
    backend: Backend | Mapping[str, Any],
    *,
    tenant: str | None = None,
    groups: Sequence[str] = (),
    query_fields: Mapping[str, object] | None = None,
    snippet_words: int = 300,
    store: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    ordinary_fields: Sequence[str] = (),
    blank_is_open: Sequence[str] = (),
    **system: Any,
) -> Ranking:
    """Reranks one query's snippets, which are given in baseline order.

    It opens its own connections, and has no deadline by default. In a service, use `Reranker`.

    Args:
        query: The query's text.
        snippets: A mapping of id to text, or texts, (id, text) pairs or records.
        backend: A backend's table as a dict, or your own object.
        tenant: The query's tenant, for records with eligibility fields.
        groups: The query's groups, likewise.
        query_fields: The values for an `instruction`, by name.
        snippet_words: The length at which snippets are truncated.
        store: The call store. By default nothing is stored.
        columns: Your names for the records' fields, as under `[dataset]`.
        ordinary_fields: Fields that only resemble eligibility fields.
        blank_is_open: Eligibility fields for which an empty value means unrestricted.
        **system: The keys of an `llm` system.
    """
    from harness._utils.settings import suggest_keywords
    from harness.data.fields import UNLIMITED_WORDS
    from harness.rankers.calls import join_function_scope
    from harness.serving.cascade import rerank_once
    from harness.serving.snippets import SnippetReader

    system["snippet_words"] = snippet_words
    reads_prefix = system.get("passages", "first") == "first"
    reader = SnippetReader(
        {
            "snippet_words": snippet_words if reads_prefix else UNLIMITED_WORDS,
            "columns": columns or {},
            "ordinary_fields": ordinary_fields,
            "blank_is_open": blank_is_open,
        }
    )
    ranking_input = reader.parse_query(query, snippets, tenant, groups, query_fields).ranking_input
    keywords = list(rerank_async.__kwdefaults__ or ())
    with (
        join_function_scope(ranking_input.query, ranking_input.snippets),
        suggest_keywords(keywords),
    ):
        return await rerank_once(ranking_input, backend, system, Path(store) if store else None)


def rerank(
    query: str, snippets: Snippets, backend: Backend | Mapping[str, Any], **options: Any
) -> Ranking:
    """`rerank_async` for code that does not await. It works in a notebook too.

    Args:
        query: The query's text.
        snippets: A mapping of id to text, or texts, (id, text) pairs or records.
        backend: A backend's table as a dict, or your own object.
        **options: The keywords of `rerank_async`.
    """
    from harness._utils.concurrency import run_blocking

    return run_blocking(rerank_async(query, snippets, backend, **options))
