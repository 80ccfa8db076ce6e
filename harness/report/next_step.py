"""What to do after a run, with a command that does it."""

import shlex
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import NamedTuple

from harness._utils.formatting import format_approximate
from harness.report.summary_tables import select_subject
from harness.results.collection import DatasetResults
from harness.results.output_directory import list_generated_files
from harness.results.result import Result
from harness.results.storage import AUDIT, UNJUDGED


class NextStep(NamedTuple):
    text: str
    command: str


class Invocation(NamedTuple):
    """The command line that made a result."""

    arguments: list[str]  # the command and its positional arguments
    options: Mapping[str, object]  # by name; those that are None or False are omitted

    def format_with(self, **overrides: object) -> str:
        """Format the command. In the names of `overrides`, an underscore stands for a hyphen."""
        words = ["rerank-harness", *self.arguments]
        for name, value in {**self.options, **overrides}.items():
            option = f"--{name.replace('_', '-')}"
            if value is True:
                words.append(option)
            elif value:
                is_option_like = str(value).startswith("-")
                words += [f"{option}={value}"] if is_option_like else [option, str(value)]
        return shlex.join(words)


def format_path_argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def suggest_next_step(result: Result | DatasetResults, invocation: Invocation | None) -> NextStep:
    """Suggest the step that the outcome calls for.

    Args:
        result: A saved result. Of several, the first that is incomplete or failed a gate counts.
        invocation: The command that made `result`, if it is known.
    """
    if isinstance(result, dict):
        result = min(result.values(), key=lambda member: (member.complete, member.passed))
    summary, decision = result.typed_summary, result.typed_summary.decision
    if invocation and invocation.arguments[0] == "demo" and summary.complete:
        directories = (f"my-experiment{f'-{n}' * (n > 1)}" for n in count(1))
        directory = next(name for name in directories if not Path(name).exists())
        return NextStep("start an experiment of your own", f"rerank-harness init {directory}")

    def suggest_run(text: str, **overrides: object) -> NextStep:
        if not invocation:  # a result does not record where its experiment file is
            return _suggest_show(result, f"{text}. Meanwhile, read")
        # After a complete run, --fresh would repeat every call. --offline allows no new call.
        options = {"fresh": not summary.complete and invocation.options.get("fresh")}
        return NextStep(text, invocation.format_with(**options | {"offline": None} | overrides))

    if not summary.complete:
        if result.run.is_cap_reached:
            return suggest_run("raise the cap under [limits], or keep it, and resume the run")
        if invocation and invocation.options.get("offline"):
            return suggest_run("make the missing calls, without --offline")
        return suggest_run("fix the cause, and resume the run")
    if gate := next((gate for gate in summary.gates if not gate.passed), None):
        return _suggest_show(result, "find why the gate failed, from", gate.system)
    if summary.systems[subject := select_subject(summary)].status == "no valid reply":
        return _suggest_show(result, f"to find why {subject} gave no valid reply, read", subject)
    if not summary.labels.can_compare:
        remedy = "change the judge" if summary.labels.problem else "add qrels or a [judge]"
        return suggest_run(f"{remedy}, and run again", against=None)
    if summary.labels.needs_audit and (name := _find_grading_file(result, AUDIT)):
        text = f"grade {name}, name it as audit_qrels under [dataset], and run again"
        return suggest_run(text, against=None)
    if summary.labels.model_written_queries:
        return suggest_run("set dataset.queries to users' queries, and run again", against=None)
    outcome = decision and decision.outcome
    comparisons = [system.versus_baseline for system in summary.systems.values()]
    is_reversible = any(item and item.unjudged_could_reverse for item in comparisons)
    needs_grades = (
        outcome == "inconclusive" and is_reversible and not summary.labels.has_model_labels
    )
    if needs_grades and (name := _find_grading_file(result, UNJUDGED)):
        text = f"grade {name}, name it as more_qrels under [dataset], and run again"
        return suggest_run(text, against=None)
    if summary.limit:
        return suggest_run("run every query, without --limit", limit=None)
    if decision and decision.queries_needed:
        noun = "audited queries" if summary.labels.source == "audited" else "judged queries"
        text = f"get about {format_approximate(decision.queries_needed)} {noun} in all"
        return suggest_run(f"{text}, and run again")
    if summary.is_tuning_run and outcome != "inconclusive":
        text = "when tuning is finished, confirm the decision with --holdout"
        return suggest_run(text, holdout=True, against=None)
    if decision and decision.system:
        if summary.systems[decision.system].simulated and invocation:
            text = "replace the simulated backend with a real one, and estimate its cost"
            return suggest_run(text, dry_run=True, out=None, against=None)
        return _suggest_show(result, "before you ship, read", decision.system)
    if len(summary.systems) == 1:
        return suggest_run("add a reranker under [systems], and run again")
    return _suggest_show(result, "to find what to improve, read")


def _suggest_show(result: Result, prefix: str, name: str | None = None) -> NextStep:
    """Suggest the worst queries of the system `name`, by default the run's subject."""
    summary = result.typed_summary
    name = name or select_subject(summary)
    arguments = ["show", format_path_argument(result.directory or Path())]
    has_scores = all(summary.systems[other].has_quality for other in (name, summary.baseline))
    if summary.labels.can_compare and has_scores:
        command = Invocation(arguments, {"worst": 10, "system": name}).format_with()
        return NextStep(f"{prefix} the worst queries of {summary.get_label(name)}", command)
    query_id = result.records[0].id
    arguments += ["--", query_id] if query_id.startswith("-") else [query_id]
    return NextStep(f"{prefix} the rankings of one query", Invocation(arguments, {}).format_with())


def _find_grading_file(result: Result, prefix: str) -> Path | None:
    """Return the unedited grading file in the result's directory, if there is one."""
    if not (directory := result.directory):
        return None
    names = (name for name in list_generated_files(directory) if name.startswith(prefix))
    return next((directory / name for name in names), None)
