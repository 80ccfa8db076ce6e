"""Compares a run with an earlier one, for `--against` and `compare`: which queries can be paired,
how each system's figures differ on those, and which settings changed."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple, Protocol

import numpy as np

from harness._utils.hashing import hash_values
from harness.analysis.calls import summarize_calls
from harness.analysis.comparison import (
    Change,
    EarlierComparison,
    EarlierRun,
    SettingChange,
    SystemChange,
)
from harness.analysis.gates import SummaryPair
from harness.analysis.records import JudgeMetadata, QueryRecord, Run, rescore_records, score_orders
from harness.analysis.summary import Summary
from harness.analysis.system import add_diagnostics, summarize_system
from harness.backends.errors import resembles_key
from harness.statistics.descriptive import compute_mean
from harness.statistics.paired import Difference, apply_holm_correction

_MASK = "***"
_CREDENTIAL_KEYS = ("api_key_env", "headers", "headers_env")


class PreviousRun(Protocol):
    """The parts of a result that a comparison reads."""

    typed_summary: Summary
    run: Run
    created: str | None

    @property
    def name(self) -> str: ...


class QueryMatch(NamedTuple):
    """The ids that two runs have in common, in three disjoint sets."""

    unchanged: set[str]
    changed: set[str]  # in their text or scope
    relabelled: set[str]  # with the same text and scope, and other judgments

    @property
    def paired(self) -> set[str]:
        """Empty if any query is relabelled. A query is often regraded because of its results, so
        the others are a biased sample."""
        return set() if self.relabelled else self.unchanged


def match_queries(run: Run, other: Run) -> QueryMatch:
    """A hash of the whole dataset is checked first: it is exact in a result of any release."""
    has_same_queries, has_same_judgments = (
        run.hashes[part] == other.hashes[part] for part in ("queries", "judgments")
    )
    # A run has neither systems nor a judge until it starts, when `check_same_judge` compares them.
    has_other_judge = run.systems and describe_judge_change(run.judge, other.judge)
    match = QueryMatch(set(), set(), set())
    for query_id in run.query_hashes.keys() & other.query_hashes.keys():
        first, second = run.query_hashes[query_id], other.query_hashes[query_id]
        has_other_scope = first.scope and second.scope and first.scope != second.scope
        if not has_same_queries and (first.text != second.text or has_other_scope):
            match.changed.add(query_id)
        elif has_other_judge or not (has_same_judgments or first.judgments == second.judgments):
            match.relabelled.add(query_id)
        else:
            match.unchanged.add(query_id)
    return match


def describe_judge_change(judge: JudgeMetadata | None, other: JudgeMetadata | None) -> str:
    """Returns why the grades of two runs cannot be paired, or an empty string."""
    if not (judge and other):
        return "only one of the runs has a [judge]" if judge or other else ""
    is_equal = {
        "model": judge.model == other.model,
        "prompt": judge.prompt_sha256 == other.prompt_sha256,
        "scale": judge.scale == other.scale,
    }
    changed = " and ".join(key for key in is_equal if not is_equal[key])
    return changed and f"the judge's {changed} changed"


def summarize_earlier_run(summary: Summary, run: Run, previous: PreviousRun) -> EarlierRun:
    match = match_queries(run, previous.run)
    evaluated_ids = {r.id for r in run.records} & {r.id for r in previous.run.records}
    common_count = sum(map(len, match))
    return EarlierRun(
        name=previous.name,
        created=previous.created,
        paired_queries=len(match.paired & evaluated_ids),
        added_queries=len(run.query_hashes) - common_count,
        removed_queries=len(previous.run.query_hashes) - common_count,
        changed_queries=len(match.changed),
        relabelled_queries=len(match.relabelled),
        decision=previous.typed_summary.describe_decision(),
        systems={
            name: _summarize_change(name, summary, run, previous, samples)
            for name, samples in _iter_samples(summary, run, previous, match.paired)
        },
        changed_settings=list(_iter_changes((), list_settings(previous.run), list_settings(run))),
    )


def add_earlier_comparisons(summary: Summary, run: Run, previous: PreviousRun) -> None:
    """Sets each system's `versus_earlier`. `previous` is rescored by this run's headline metric."""
    for system in summary.systems.values():
        system.versus_earlier = None
    if not _can_compare(summary, previous):
        return
    previous_systems, tests = previous.typed_summary.systems, {}
    paired_ids = match_queries(run, previous.run).paired
    for name, samples in _iter_samples(summary, run, previous, paired_ids):
        values, reference = (_score_sample(name, run, sample) for sample in samples)
        difference = Difference(np.subtract(values, reference))
        tests[name] = difference.run_test(run.test, run.seed, run.get_alpha_share(len(values)))
    for name, paired in apply_holm_correction(tests).items():
        summary.systems[name].versus_earlier = EarlierComparison(
            **asdict(paired), earlier_models=previous_systems[name].models
        )


type _Samples = tuple[list[QueryRecord], list[QueryRecord]]  # of this run, and of the earlier one


def _can_compare(summary: Summary, previous: PreviousRun) -> bool:
    return summary.labels.can_compare and previous.typed_summary.labels.can_compare


def _iter_samples(
    summary: Summary, run: Run, previous: PreviousRun, paired_ids: set[str]
) -> Iterator[tuple[str, _Samples]]:
    """Yields each system that has a paired query, with its records."""
    for name, system in summary.systems.items():
        other = previous.typed_summary.systems.get(name)
        if system.has_quality and other and other.has_quality:
            samples = _pair_records(name, run, previous, paired_ids)
            if samples[0]:
                yield name, samples


def _score_sample(name: str, run: Run, sample: list[QueryRecord]) -> list[float]:
    return score_orders(run.headline, ((r, r.entries[name].final_order, r.grades) for r in sample))


def _summarize_change(
    name: str, summary: Summary, run: Run, previous: PreviousRun, samples: _Samples
) -> SystemChange:
    quality, earlier_quality = (
        compute_mean(_score_sample(name, run, sample)) if _can_compare(summary, previous) else None
        for sample in samples
    )
    # Early stopping omits the queries that cannot matter, which would bias one side's means.
    pairs = [
        p for p in zip(*samples, strict=True) if not any(r.entries[name].is_omitted for r in p)
    ]
    calls, earlier_calls = (
        summarize_calls([pair[index] for pair in pairs], item.get_stages(name))
        for index, item in enumerate((run, previous.run))
    )
    return SystemChange(
        queries=len(samples[0]),
        quality=Change(earlier=earlier_quality, current=quality),
        cost_per_1000_usd=Change(
            earlier=earlier_calls.cost_per_1000_usd, current=calls.cost_per_1000_usd
        ),
        p95_ms=Change(earlier=earlier_calls.latency_ms.p95, current=calls.latency_ms.p95),
    )


def pair_summaries(name: str, summary: Summary, run: Run, previous: PreviousRun) -> SummaryPair:
    """What `max_drop` compares. If the runs differ in their queries or grades, the system `name`
    is summarized again on the same ones: a difference would hide a drop, or invent one."""
    pair, runs = SummaryPair(summary, previous.typed_summary), (run, previous.run)
    samples = _pair_records(name, run, previous, match_queries(*runs).paired)
    grades = {record.id: record.grades for record in samples[0]}
    if not grades or all(
        grades == {record.id: record.grades for record in item.select_queries(name).records}
        for item in runs
    ):
        return pair
    return SummaryPair(*map(partial(_summarize_sample, name), pair, runs, samples, strict=True))


def _summarize_sample(name: str, summary: Summary, run: Run, sample: list[QueryRecord]) -> Summary:
    """Returns a copy of `summary` in which the system `name` is summarized on `sample`."""
    metrics, has_grades = run.scored_metrics, summary.labels.has_grades
    run = replace(run, records=rescore_records(sample, metrics))
    summary, whole = summary.copy_figures(), summary.systems[name]
    system = summary.systems[name] = summarize_system(name, run, has_grades=has_grades)
    add_diagnostics(system, name, run, has_grades=has_grades)
    system.status, system.decision, system.overlap = whole.status, whole.decision, whole.overlap
    system.versus_baseline, system.versus_earlier = whole.versus_baseline, whole.versus_earlier
    system.order, system.adversarial = whole.order, whole.adversarial  # probes have a sample
    return summary


def _pair_records(name: str, run: Run, previous: PreviousRun, paired_ids: set[str]) -> _Samples:
    """Each run's records of the queries that the system `name` has in both, not rescored.

    If the judge alone graded both runs, they get the union of its grades, since its pools differ.
    Otherwise they get the earlier run's grades, which cannot hide a drop.
    """
    is_pooled = run.has_pooled_labels and previous.run.has_pooled_labels
    can_merge = is_pooled and not previous.typed_summary.labels.existing_pairs
    previous_records = {
        r.id: r for r in previous.run.select_queries(name).records if r.id in paired_ids
    }
    current_sample, previous_sample = [], []
    for record in run.select_queries(name).records:
        if other := previous_records.get(record.id):
            grades = other.grades | record.grades if can_merge else other.grades
            if can_merge and record.parents:  # the earlier pool may have a parent's best chunk
                grades = {p: max(g, other.grades.get(p, g)) for p, g in grades.items()}
            current_sample.append(replace(record, grades=grades))
            previous_sample.append(replace(other, grades=grades))
    return current_sample, previous_sample


def list_settings(run: Run) -> dict[str, Any]:
    """The experiment's tables, with a hash of the corpus and of each prompt's text."""
    systems = {name: dict(table) for name, table in run.experiment["systems"].items()}
    for name, table in systems.items():
        if prompt := run.systems[name].metadata.get("prompt"):
            table["prompt_sha256"] = hash_values(prompt["source"])[:12]
    dataset = run.dataset_table | {"corpus_sha256": run.hashes["corpus"][:12]}
    gates = {str(number): gate for number, gate in enumerate(run.gate_tables, 1)}
    return run.experiment | {"dataset": dataset, "systems": systems, "gates": gates}


def _iter_changes(keys: tuple[str, ...], earlier: Any, current: Any) -> Iterator[SettingChange]:
    """An absent key equals an empty or false one, since a release may add a key."""
    if isinstance(earlier, dict) and isinstance(current, dict):
        for key in earlier | current:
            if (key in earlier and key in current) or earlier.get(key) or current.get(key):
                yield from _iter_changes((*keys, key), earlier.get(key), current.get(key))
    elif _remove_directory(earlier) != _remove_directory(current):
        is_credential = any(key in _CREDENTIAL_KEYS for key in keys)
        earlier, current = (_redact_value(v, is_credential) for v in (earlier, current))
        yield SettingChange(key=".".join(keys), earlier=earlier, current=current)


def _remove_directory(value: Any) -> Any:
    """A checkout may have moved, and the page may be shared."""
    if isinstance(value, list):
        return list(map(_remove_directory, value))
    if isinstance(value, str) and PurePath(value).is_absolute():
        return PurePath(value).name
    return value


def _redact_value(value: Any, is_credential: bool) -> Any:
    """Masks what could be an API key. A whole table is only reported as present."""
    if isinstance(value, dict):
        return "set"
    if isinstance(value, list):
        return [_redact_value(item, is_credential) for item in value]
    value = _remove_directory(value)
    return _MASK if isinstance(value, str) and (is_credential or resembles_key(value)) else value
