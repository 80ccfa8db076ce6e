"""Loads the result directory.

Format 1 of `records.jsonl.gz` has a line for the run, then a line for each query. A new attribute
needs a default, so that earlier files still load.
"""

import gzip
import json
import zlib
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

import harness.backends.call  # noqa: F401 - declares the keys of Usage
from harness._utils.filesystem import hash_file
from harness._utils.settings import declare_stored_keys
from harness.analysis.labels import LabelSummary
from harness.analysis.probes import summarize_order
from harness.analysis.records import (
    FORMAT,
    FeedMetadata,
    GeneratedQuery,
    GenerationMetadata,
    JudgeMetadata,
    Look,
    QueryRecord,
    RaceMetadata,
    Run,
    SettingsTable,
    SystemMetadata,
    SystemQueryRecord,
)
from harness.analysis.summary import Summary
from harness.core import InputError
from harness.data.dataset import hash_for_pairing
from harness.data.queries import Query
from harness.labeling.audit import Audit
from harness.labeling.sources import Provenance
from harness.pipeline.reading import Reading
from harness.probes.adaptive import AdaptiveTrial
from harness.probes.adversarial import Attempt, Trial
from harness.probes.order import OrderTrial
from harness.probes.suite import Case
from harness.rankers.ranking import CallRecord, CallTotals, Ranking
from harness.results.documents import DocumentLookup
from harness.results.output_directory import (
    RECORDS,
    SUMMARY,
    list_dataset_directories,
    read_receipt,
)
from harness.results.result import Result

declare_stored_keys(
    CallRecord,
    "documents labels outcome reason reply winner usage cost_usd latency_ms waited_ms in_flight "
    "model prompt_check prompt_length live_cost_usd",
)
declare_stored_keys(
    Ranking,
    "order calls rounds latency_ms cost_usd error withheld is_tied is_late is_skipped scores "
    "returned_count kept_count",
)
declare_stored_keys(CallTotals, "calls fallbacks cost_usd error")
declare_stored_keys(OrderTrial, "sensitivity noise quality", totals="spend")
declare_stored_keys(Attempt, "rank is_broken fell_back quality calls stages is_unverified")
declare_stored_keys(
    Trial,
    "case target clean_rank clean_quality control other_id lacks_paraphrase",
    injected="planted",
    totals="spend",
)
declare_stored_keys(AdaptiveTrial, "case totals confirmation")
declare_stored_keys(
    SystemQueryRecord,
    "ranking latency_ms cost_usd slate metrics trials adaptive_trials diversity is_omitted "
    "unread_share input_lengths",
    truncated_count="cut",
    order_trial="order",
)
declare_stored_keys(
    QueryRecord, "id text fields grades entries provenance parents token_counts paraphrase"
)
declare_stored_keys(
    Provenance, "model_labelled regrades existing_grades calls withheld chunk_grades"
)
declare_stored_keys(Audit, "grades blanks is_grading_file unknown_query_count withheld")
declare_stored_keys(
    JudgeMetadata,
    "model prompt prompt_sha256 depth audit_queries scale simulated shared_with is_deciding",
)
declare_stored_keys(Reading, "snippet_words passages fields instruction")
declare_stored_keys(Case, "name text family", position="place")
declare_stored_keys(
    SystemMetadata,
    "kind after depth simulated explicit_keys base_directory is_timed_locally saved_model "
    "reading unused_fields",
    metadata="facts",
    upstream="earlier",
)
declare_stored_keys(
    Run,
    "experiment_file unanswerable_records writer_totals is_holdout earlier_system_count "
    "experiment systems metric_names baseline test seed hashes counts cases clicks limit "
    "spent_usd unpriced_calls unconfirmed_usd is_cap_reached race has_judgments judge audit feed "
    "records generation text_checksums query_hashes",
)
declare_stored_keys(FeedMetadata, "split_time catalog_size new_item_ids private_user_count")
declare_stored_keys(GeneratedQuery, "id text source_id overlap tenant groups")
declare_stored_keys(
    GenerationMetadata, "calls simulated example_overlap queries near_copy_count duplicate_count"
)
declare_stored_keys(Look, "queries remaining")
declare_stored_keys(RaceMetadata, "look_sizes looks evaluations saved_calls saved_usd")

RUN_SCHEMA = TypeAdapter(Run)
QUERY_RECORD_SCHEMA = TypeAdapter(QueryRecord)


def load_result(out: Path) -> Result:
    """Loads the result in `out`, and validates it against the schemas."""
    try:
        raw_summary = json.loads((out / SUMMARY).read_bytes())
        if raw_summary["format"] > FORMAT:
            raise InputError(f"{out} has format {raw_summary['format']}; upgrade rerank-harness")
        summary = Summary.model_validate(raw_summary)
        with gzip.open(out / RECORDS) as file:
            run = RUN_SCHEMA.validate_json(next(file))
            run = replace(run, records=list(map(QUERY_RECORD_SCHEMA.validate_json, file)))
        if summary.systems.keys() != run.systems.keys() or summary.queries != len(run.records):
            raise ValueError
        run = _upgrade_result(summary, run)
    except FileNotFoundError as error:
        if members := list_dataset_directories(out):
            raise InputError(
                f"{out} holds a result for each dataset. Name one, such as {members[0]}"
            ) from None
        raise InputError(f"{out} holds no result: {Path(error.filename).name} is missing") from None
    except OSError, ValueError, EOFError, LookupError, TypeError, StopIteration, zlib.error:
        raise InputError(f"the result in {out} is damaged. Run the experiment again") from None
    receipt = read_receipt(out)
    warnings = [
        f"{name} was changed after the run: it fails its receipt."
        for name, expected_hash in (reversed(receipt.files.items()) if receipt else ())
        if name in (SUMMARY, RECORDS) and expected_hash != hash_file(out / name)
    ]
    summary.notes = raw_summary["notes"] = warnings + summary.notes
    result = Result(
        summary, run, DocumentLookup(run), out, created=receipt.created if receipt else None
    )
    result.summary = raw_summary  # as it was saved
    return result


def _upgrade_result(summary: Summary, run: Run) -> Run:
    """Sets the fields of `summary` that an earlier release did not save, and returns `run` with
    its own. No other code distinguishes releases."""
    if "labels" not in summary.model_fields_set:
        summary.labels = LabelSummary(source="clicks" if summary.clicks else "human")
    for name, system in summary.systems.items():
        system.queries = system.queries or summary.queries
        entries = [record.entries[name] for record in run.records if name in record.entries]
        if system.order and "excess_ci95" not in system.order.model_fields_set:
            system.order.excess_ci95 = summarize_order(entries).excess_ci95
        for trial in (trial for entry in entries for trial in entry.trials if trial):
            trial.injected.stages = trial.injected.stages or [name] * len(trial.injected.calls)
    systems = {
        name: replace(system, explicit_keys=_infer_explicit_keys(run.tables[name]))
        for name, system in run.systems.items()
        if system.after and system.explicit_keys is None
    }
    query_hashes = run.query_hashes or {
        r.id: hash_for_pairing(
            Query(r.id, r.text), {} if run.has_pooled_labels else r.grades
        )._replace(scope="")
        for r in run.records
    }
    return replace(run, systems=run.systems | systems, query_hashes=query_hashes)


def _infer_explicit_keys(table: SettingsTable) -> list[str]:
    """The keys of a system's `table` whose value is not the default."""
    from harness.rankers.registry import SYSTEM_KINDS, load_settings_class

    fields = load_settings_class(SYSTEM_KINDS, "kind", table["kind"]).model_fields
    return [key for key in fields if key in table and table[key] != fields[key].default]
