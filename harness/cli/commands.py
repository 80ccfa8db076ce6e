"""The command handlers. Each calls the Python API, prints its output and returns the exit status.

Their parameters are the options that arguments.py defines. Each imports its own view, so that
`--help` loads no heavy library.
"""

import json
import shlex
import sys
from enum import IntEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import harness
from harness import api
from harness._utils.imports import check_installed, format_install_command, get_bundled_path
from harness.cli.console import print_message, show_progress_bars
from harness.core import InputError

if TYPE_CHECKING:
    from harness.report.next_step import NextStep
    from harness.results.collection import DatasetResults
    from harness.results.result import Result


class ExitStatus(IntEnum):
    SUCCESS = 0
    GATE_FAILED = 1
    BAD_INPUT = 2
    INCOMPLETE = 3
    UNEXPECTED_ERROR = 4
    INTERRUPTED = 130


def run_demo(out: Path, simulated: bool, feed: bool, verbose: bool) -> ExitStatus:
    if not (simulated or feed) and not find_spec("sentence_transformers"):
        simulated = True
        install_hint = f"For real models: {format_install_command('local')}"
        print_message(f"The models are simulated. {install_hint}", sys.stderr)
    experiment = _get_bundled_experiment("feed" if feed else "simulated" if simulated else "demo")
    store = out / ".harness" / "calls.sqlite"
    demo_options = {"simulated": simulated, "feed": feed}
    return run_experiment(experiment, out, verbose, demo_options=demo_options, store=store)


def create_experiment(directory: Path) -> ExitStatus:
    path = directory / "experiment.toml"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(_get_bundled_experiment("starter").read_bytes())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    command = shlex.join(["rerank-harness", "run", str(path), "--out", str(directory / "results")])
    print_message(f"Wrote {path}. Next:\n  {command}")
    return ExitStatus.SUCCESS


def run_experiment(
    experiment: Path,
    out: Path | None,
    verbose: bool,
    dry_run: bool = False,
    demo_options: dict[str, bool] | None = None,
    **options: Any,
) -> ExitStatus:
    if not (out or dry_run):
        raise InputError("--out DIR is required, except with --dry-run")
    from harness.report.next_step import Invocation, format_path_argument, suggest_next_step
    from harness.report.terminal import format_plan
    from harness.results.output_directory import HOLDOUT_DIRECTORY

    if dry_run:
        names = "limit", "holdout", "fresh", "store", "offline"
        plan_options = {name: options[name] for name in names}
        print_message(format_plan(api.plan(experiment, **plan_options), verbose))
        return ExitStatus.SUCCESS
    with show_progress_bars() as progress:
        result = api.run(experiment, out, progress=progress, **options)
    assert out
    invocation = Invocation(["run", format_path_argument(experiment)], {"out": out, **options})
    if demo_options is not None:
        invocation = Invocation(["demo"], {"out": out, **demo_options})
    step = suggest_next_step(result, invocation)
    _print_result(result, out / HOLDOUT_DIRECTORY if options.get("holdout") else out, step, verbose)
    if not result.complete:
        return ExitStatus.INCOMPLETE
    return ExitStatus.SUCCESS if result.passed else ExitStatus.GATE_FAILED


def _print_result(
    result: Result | DatasetResults, out: Path, step: NextStep, verbose: bool
) -> None:
    from harness.report import terminal
    from harness.report.table import wrap_text

    results = dict(result) if isinstance(result, dict) else {"": result}
    footer = [terminal.format_run_cost(results.values())]
    for member in list(results.values())[: None if verbose else 1]:  # the pages are linked
        footer.append(f"Report: {member.directory}/report.html")
    for name, member in results.items():
        if reason := member.redirect_reason:
            footer.append(f"The earlier result in {out / name} was kept, since {reason}.")
            footer.append(f"The new result is in {member.directory}.")
            if not verbose:
                break
    footer += [wrap_text(f"Next, {step.text}:"), f"  {step.command}"]
    if not verbose:
        print_message(terminal.format_brief_result(result, footer))
        return
    for name, member in results.items():
        heading = f"== {name}\n\n" * bool(name)
        print_message(f"{heading}{terminal.format_result(member.typed_summary)}\n")
    if isinstance(result, dict):
        print_message(f"== all datasets\n\n{terminal.format_collection(result.comparison)}\n")
    print_message("\n".join(footer))


def compare_results(directories: list[Path], as_json: bool) -> ExitStatus:
    from harness.report.terminal import format_collection

    comparison = api.compare(directories)
    print_message(json.dumps(comparison, indent=2) if as_json else format_collection(comparison))
    return ExitStatus.SUCCESS


def score_runs(as_json: bool, **options: Any) -> ExitStatus:
    scores = api.score(**_convert_options(options))
    for note in scores.notes:
        print_message(note, sys.stderr)
    if as_json:
        values_by_run = scores.means
        if options["baseline"] or options["model_qrels"]:
            for name, comparison in scores.versus_baseline.items():
                values_by_run[name]["versus_baseline"] = comparison
        print_message(json.dumps(values_by_run, indent=2))
    else:
        from harness.report.comparisons import format_scores

        print_message(format_scores(scores))
    return ExitStatus.SUCCESS


def build_judgments(out: Path, **options: Any) -> ExitStatus:
    from harness.report.clicks import format_click_report

    judgments = api.judgments(out=out, **_convert_options(options))
    print_message(format_click_report(judgments.manifest))
    print_message(f"\nWrote qrels.txt, queries.jsonl, labels.csv and manifest.json to {out}")
    return ExitStatus.SUCCESS


def render_report(directory: Path, baseline: str | None, verbose: bool) -> ExitStatus:
    from harness.report import markdown
    from harness.report.html import render_page
    from harness.report.next_step import suggest_next_step
    from harness.results.collection import DatasetResults
    from harness.results.output_directory import has_result, list_dataset_directories
    from harness.results.storage import save_report

    members = [] if has_result(directory) else list_dataset_directories(directory)
    results = {path: api.load(path) for path in members or [directory]}
    if baseline:
        results = {path: result.with_baseline(baseline) for path, result in results.items()}
    datasets = DatasetResults({p.name: r for p, r in results.items()}) if members else None
    if not verbose:
        subject = datasets or results[directory]
        print_message(markdown.format_brief_markdown(subject, suggest_next_step(subject, None)))
    elif datasets:
        print_message(markdown.format_collection_markdown(datasets.comparison))
    else:
        print_message(markdown.format_markdown(results[directory].typed_summary))
    for path, result in results.items():
        save_report(path, render_page(result, datasets))
    return ExitStatus.SUCCESS


def show_query(
    directory: Path, query_id: str | None, worst: int | None, system: str | None
) -> ExitStatus:
    from harness.report.query import format_query, format_worst_queries

    if query_id is not None and worst is None:
        print_message(format_query(api.load(directory), query_id, system))
    elif query_id is None and worst is not None:
        print_message(format_worst_queries(api.load(directory), worst, system))
    else:
        raise InputError("show needs exactly one of QUERY_ID and --worst N")
    return ExitStatus.SUCCESS


def export_scores(directory: Path, system: str, out: Path) -> ExitStatus:
    from harness._utils.formatting import format_count

    summary = api.export(directory, system, out)
    queries = format_count(summary.query_count, "query")
    print_message(f"Wrote {queries} with {summary.document_count:,} documents to {out}")
    if count := summary.ranked_query_count:
        print_message(f"The scores of {format_count(count, 'query')} are from ranks.")
    if summary.is_simulated:
        print_message("The scores are from a simulated model.")
    if summary.has_generated_queries:
        print_message("The queries are model-written.")
    for line in summary.describe_omissions():
        print_message(line)
    return ExitStatus.SUCCESS


def serve_result(
    directory: Path, host: str, port: int, api_key_env: str | None, **options: Any
) -> ExitStatus:
    for module in ("starlette", "uvicorn", "prometheus_client"):
        check_installed(module, "serve")
    from harness.serving.server import run_service

    def print_address(url: str, deadline_ms: float) -> None:
        mode = " in shadow mode, logged to shadow.jsonl," if options["shadow"] else ""
        print_message(
            f"Serving {directory}{mode} with a deadline of {deadline_ms:,.0f} ms at {url}"
        )

    run_service(directory, host, port, api_key_env, print_address, **_convert_options(options))
    return ExitStatus.SUCCESS


def run_function(function: str, view: str, as_json: bool = False, **options: Any) -> ExitStatus:
    """Calls the public function of an `ab` or `explore` command, and prints its result. The
    function and its view are given by name, so that they load lazily."""
    from harness.report import online

    result = getattr(harness, function)(**_convert_options(options))
    print_message(json.dumps(result, indent=2) if as_json else getattr(online, view)(result))
    if "out" in options:
        print_message(f"\nSaved in {options['out']}")
    return ExitStatus.SUCCESS


def _convert_options(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords of a public function. An omitted option gets the function's default, and
    a repeatable NAME=VALUE option becomes a dict."""
    keywords = {name: value for name, value in options.items() if value is not None}
    for name in keywords.keys() & {"columns", "covariates"}:
        keywords[name] = dict(options[name])
        if len(keywords[name]) < len(options[name]):
            raise InputError(f"--{name.removesuffix('s')} has the same name twice")
    return keywords


def _get_bundled_experiment(name: str) -> Path:
    return get_bundled_path("datasets") / "experiments" / f"{name}.toml"
