"""Loads what an experiment names, and refuses before any call what cannot be measured or paired."""

from collections.abc import Collection
from dataclasses import astuple, replace
from typing import cast

from harness._utils.formatting import format_count
from harness._utils.hashing import hash_values
from harness._utils.values import suggest_name
from harness.analysis.earlier import describe_judge_change, match_queries
from harness.analysis.feed import describe_feed
from harness.analysis.gates import Gate
from harness.analysis.records import JudgeMetadata, Run
from harness.clicks.logs import FEATURE_PREFIX
from harness.clicks.manifest import Manifest
from harness.clicks.storage import find_label_directories
from harness.core import InputError
from harness.data.corpus import DOCUMENTS
from harness.data.dataset import Dataset, hash_for_pairing
from harness.data.loading import load_corpus, load_dataset
from harness.experiment.config import Experiment
from harness.experiment.probing import UNPROBEABLE
from harness.labeling.audit import load_audit
from harness.labeling.sources import validate_single_source
from harness.metrics import parse_metric
from harness.probes.suite import read_suites
from harness.rankers.learned.ranker import LearnedSettings
from harness.rankers.registry import SYSTEM_KINDS, load_settings_class
from harness.rankers.settings import CANDIDATES, KIND_FIELDS, CandidatesSettings
from harness.results.result import Result

_SUITE_COLUMNS = ("name", "text", "place", "family")  # as hashed in the receipt
_NO_RECALL = "a judge grades only the pooled top results, which give no recall"


def load_run_dataset(experiment: Experiment, limit: int | None, holdout: bool = False) -> Dataset:
    if holdout and not experiment.dataset.holdout:
        raise InputError(
            "--holdout needs a share of held-out queries, such as holdout = 0.3 under [dataset]"
        )
    if experiment.candidates.window_days and not experiment.dataset.is_feed:
        raise InputError("candidates.window_days needs interactions under [dataset]")
    nodes = experiment.nodes
    runs = {name: source for name, node in nodes.items() for source in node.list_run_files()}
    searches_corpus = any(node.searches_corpus for node in nodes.values())
    searches_engine = any(node.searches_engine for node in nodes.values())
    exempt_columns = DOCUMENTS.columns if searches_engine else ()
    if experiment.query_generation:
        return replace(load_corpus(experiment.dataset, None, exempt_columns), is_holdout=holdout)
    dataset = load_dataset(
        experiment.dataset,
        runs,
        keep=None if searches_corpus or searches_engine else (),
        limit=limit,
        seed=experiment.seed,
        holdout=holdout,
        keep_unjudged=experiment.judge is not None,
        keep_unanswerable=experiment.cutoff is not None,
        exempt_columns=exempt_columns,
    )
    if searches_corpus or _reads_run_documents(experiment):
        dataset.require_corpus()
    if not (dataset.corpus.has_file or dataset.has_hidden_queries):
        _check_judged_run_ids(dataset)
    dataset.click_manifest = next(iter(find_label_directories(dataset.qrels).values()), None)
    if experiment.dataset.audit_qrels and not (experiment.judge or dataset.model_labelled):
        if not dataset.qrels or dataset.click_manifest:
            raise InputError("dataset.audit_qrels corrects model labels, so it needs a [judge]")
        # The qrels are then the labels of a model outside the harness.
        dataset.model_labelled = {query: list(g) for query, g in dataset.judgments.items()}
    validate_single_source(dataset)
    return dataset


def _reads_run_documents(experiment: Experiment) -> bool:
    """A run file has only ids, which suffice unless a reranker, the judge, the slate or
    `parent_field` reads the documents. The source None is a run that the corpus supplies."""
    nodes = experiment.nodes.values()
    sources = [source for node in nodes for source in node.list_run_files()]
    has_reranker = not all(node.searches_engine or node.list_run_files() for node in nodes)
    has_reader = (
        has_reranker or experiment.judge or experiment.slate or experiment.dataset.parent_field
    )
    return any(has_reader or source is None for source in sources)


def _check_judged_run_ids(dataset: Dataset) -> None:
    """Without a corpus, only the judgments can show that the run files have other document ids."""
    run_ids = [d for run in dataset.runs.values() for ranking in run.values() for d in ranking.ids]
    judged_ids = [document for grades in dataset.judgments.values() for document in grades]
    if run_ids and judged_ids and set(judged_ids).isdisjoint(run_ids):
        sides = ("the judgments", judged_ids), ("the run files", run_ids)
        raise dataset.settings.create_id_mismatch_error(*sides)


def create_run(
    experiment: Experiment, dataset: Dataset, limit: int | None, file_name: str | None
) -> Run:
    """Returns the run before its first query: without systems, spend or records."""
    probe = experiment.adversarial
    cases = (
        read_suites(probe.suite, probe.cases, can_paraphrase=bool(probe.writer)) if probe else []
    )
    suite = [dict(zip(_SUITE_COLUMNS, astuple(case), strict=True)) for case in cases]
    configuration = experiment.model_dump(mode="json", context="names only")
    run = Run(
        experiment=experiment.model_dump(mode="json"),
        experiment_file=file_name,
        systems={},
        metric_names=_list_metric_names(experiment),
        baseline=experiment.baseline,
        test=experiment.test,
        seed=experiment.seed,
        hashes={
            **dataset.compute_hashes(),
            "suite": hash_values(suite),
            "configuration": hash_values(configuration),
        },
        counts=dict(dataset.counts),
        cases=cases,
        clicks=cast(Manifest | None, dataset.click_manifest),
        feed=describe_feed(dataset),
        limit=limit if dataset.counts["queries_beyond_limit"] else None,
        query_hashes={
            query.id: hash_for_pairing(query, dataset.judgments.get(query.id, {}))
            for query in dataset.answerable_queries
        },
        is_holdout=dataset.is_holdout,
        has_judgments=bool(dataset.qrels) or any(dataset.judgments.values()),
        audit=load_audit(dataset, experiment.judge),
    )
    if experiment.judge and run.headline.family == "R":
        raise InputError(f"metrics: {run.headline.name} cannot come first: {_NO_RECALL}")
    for name, system in experiment.systems.items():
        if isinstance(system, LearnedSettings) and not run.has_judgments:
            raise InputError(f"systems.{name}: it trains on judgments, and there is no qrels")
    if experiment.cutoff and not run.has_judgments and not experiment.judge:
        raise InputError("cutoff: recall needs qrels under [dataset], or a [judge]")
    for gate in experiment.gates:
        gate.validate_path(run)
        if reason := _explain_missing_labels(gate, experiment, run):
            raise InputError(f"gates: '{gate.value}' is not measured: {reason}")
    return run


def _explain_missing_labels(gate: Gate, experiment: Experiment, run: Run) -> str | None:
    if not experiment.judge:
        is_missing = gate.needs_labels and not run.has_judgments
        return "it needs qrels under [dataset], or a [judge]" if is_missing else None
    is_recall = gate.metric and gate.metric.family == "R"
    return (
        _NO_RECALL
        if is_recall or gate.path.segments[0] in ("recall", "ceiling", "depths")
        else None
    )


def _list_metric_names(experiment: Experiment) -> list[str]:
    """The names in `experiment.metrics`, and any other metric that a gate names."""
    metrics = list(map(parse_metric, dict.fromkeys(experiment.metrics)))
    for gate in experiment.gates:
        if gate.metric and gate.metric not in metrics:
            metrics.append(gate.metric)
    return [metric.name for metric in metrics]


def check_comparable(run: Run, previous: Result) -> None:
    if not previous.complete:
        raise InputError(f"--against: the result in {previous.directory} is incomplete")
    match = match_queries(run, previous.run)
    if match.relabelled:
        raise InputError(
            f"--against: the judgments differ from those of {previous.directory} for "
            f"{format_count(len(match.relabelled), 'query')}, such as "
            f"'{min(match.relabelled)}'. Run the earlier experiment again with these judgments"
        )
    if not match.paired:
        raise InputError(
            f"--against: the queries differ from those of {previous.directory}: none has the same "
            "id, text and scope in both, so the results cannot be paired"
        )


def check_same_judge(judge: JudgeMetadata | None, previous: Result) -> None:
    """The grades of two judges cannot be paired."""
    if cause := describe_judge_change(judge, previous.run.judge):
        raise InputError(
            f"--against: the judgments differ from those of {previous.directory}: {cause}, "
            "so the results cannot be paired"
        )


def check_measurable(experiment: Experiment, probeable_names: Collection[str]) -> None:
    """Raises InputError for the first gate whose number would not be measured.

    Args:
        experiment: The experiment, with its gates.
        probeable_names: The systems that rerank text, and so can be probed.
    """
    for gate in experiment.gates:
        if reason := _explain_unmeasured(gate, experiment, probeable_names):
            raise _create_error(gate, reason)


def check_against(experiment: Experiment, previous: Result | None) -> None:
    """Raises InputError for a gate on `versus_earlier` that `previous` cannot provide.

    Args:
        experiment: The experiment, with its gates.
        previous: The `--against` result.
    """
    for gate in experiment.gates:
        system = previous and previous.typed_summary.systems.get(gate.system)
        if gate.value.startswith("versus_earlier.") and not (system and system.has_quality):
            raise _create_error(
                gate,
                "it needs --against, with a result in which that system has status 'ok'. "
                "To create one, run once without this gate",
            )


def _explain_unmeasured(
    gate: Gate, experiment: Experiment, probeable_names: Collection[str]
) -> str | None:
    name, (section, *keys) = gate.system, gate.path.segments
    if section in ("order", "adversarial", "slate", "cutoff") and not getattr(experiment, section):
        return f"the experiment has no [{section}] table"
    if section in ("order", "adversarial"):
        if name not in probeable_names:
            return f"it {UNPROBEABLE}"
        if name not in (getattr(experiment, section).systems or probeable_names):
            return f"it is not in {section}.systems"
    setting = {"order.noise": "repeats", "order.shuffled": "shuffles"}.get(gate.value)
    if setting and not getattr(experiment.order, setting):
        return f"order.{setting} is 0"
    if section == "decision":
        return "the decision depends on the gates. Use versus_baseline.ci95.0"
    if section in ("versus_baseline", "overlap") and name == experiment.baseline:
        return "it is the baseline"
    source_names = {CANDIDATES, *(system.after for system in experiment.systems.values())}
    if section in ("recall", "ceiling", "depths") and name not in source_names:
        return "no system comes after it. For recall at a cut-off, use a metric such as R@100"
    settings = experiment.nodes[name]
    if section in KIND_FIELDS and section not in settings.summary_fields:
        classes = {kind: load_settings_class(SYSTEM_KINDS, "kind", kind) for kind in SYSTEM_KINDS}
        classes = {CANDIDATES: CandidatesSettings, **classes}
        kinds = [kind for kind in classes if section in classes[kind].summary_fields]
        return f"only these have it: {', '.join(kinds)}"
    if section == "feature_importance" and isinstance(settings, LearnedSettings):
        features = [*settings.feature_systems, *settings.fields, *settings.popularity]
        features += [FEATURE_PREFIX + column for column in settings.logged]
        if keys[0] not in features:
            return f"it has no feature '{keys[0]}'. {suggest_name(keys[0], features)}"
    return None


def _create_error(gate: Gate, reason: str) -> InputError:
    return InputError(f"gates: '{gate.value}' is not measured for '{gate.system}': {reason}")
