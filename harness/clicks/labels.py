"""Builds click labels and their manifest from the two logs."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from harness.clicks import diagnostics, storage
from harness.clicks.audit import audit_logs
from harness.clicks.boosts import TRAFFIC_FIELD, find_head_queries
from harness.clicks.logs import FEATURE_PREFIX, Log
from harness.clicks.manifest import LogFingerprint, Manifest
from harness.clicks.models import estimate_labels
from harness.clicks.propensities import summarize_randomization
from harness.clicks.settings import LabelSettings
from harness.data.timestamps import format_timestamp

RULE_VERSION = 1  # increment when the same logs and settings produce different labels


@dataclass(repr=False)
class ClickJudgments:
    labels: pd.DataFrame
    """The rows of `labels.csv`: `query`, `query_id`, `document_id`, `estimate`, `grade`, `weight`,
    `users`, `clicks`, the mean `position`, the raw `click_rate` and any kept feature."""
    queries: pd.DataFrame
    """The rows of `queries.jsonl`."""
    manifest: Manifest
    """The contents of `manifest.json`."""

    @property
    def qrels(self) -> pd.DataFrame:
        """The `query_id`, `document_id` and `grade` of each label."""
        return self.labels[["query_id", "document_id", "grade"]]

    @property
    def audit(self) -> pd.DataFrame:
        """The counts of the log rows that were read and dropped."""
        return pd.Series(self.manifest["audit"], name="count").to_frame()

    def __repr__(self) -> str:
        return repr(self.labels)


def build_judgments(
    settings: LabelSettings, output_directory: Path | None, reference_directory: Path | None
) -> ClickJudgments:
    """Audits the logs and estimates labels.

    Args:
        settings: The log sources and the click model.
        output_directory: The directory to write, or None to write nothing.
        reference_directory: Judgments to correlate the labels with, or None.
    """
    if output_directory:
        storage.check_output_directory(output_directory)
    reference = (
        diagnostics.read_reference(reference_directory, settings.encoding)
        if reference_directory
        else None
    )
    audit = audit_logs(settings, settings.features)
    labels, model, model_details = estimate_labels(audit, settings)
    impressions = audit.impressions.rows
    queries, head_queries = (
        labels[["query"]].drop_duplicates(ignore_index=True),
        find_head_queries(impressions),
    )
    # The ID depends only on the text, so that it is the same in every period.
    query_ids = {
        query: f"q{hashlib.sha256(query.encode()).hexdigest()[:12]}" for query in queries["query"]
    }
    queries.insert(0, "query_id", queries["query"].map(query_ids))
    queries[TRAFFIC_FIELD] = queries["query"].isin(head_queries).map({True: "head", False: "tail"})
    labels["query_id"] = labels["query"].map(query_ids)
    feature_columns = dict.fromkeys(FEATURE_PREFIX + name for name in settings.features)
    labels = labels[[*storage.LABEL_COLUMNS, *feature_columns]]
    parameters = settings.model_dump(mode="json", exclude={"impressions", "outcomes"})
    # Validation fails if a setting or an audit count is added or renamed without the schema.
    manifest = storage.validate_manifest(
        {
            "made_by": storage.MADE_BY,
            "format": storage.FORMAT,
            "rule": {"version": RULE_VERSION, **parameters, "model": model},
            "logs": {
                "impressions": _compute_fingerprint(audit.impressions),
                "outcomes": _compute_fingerprint(audit.outcomes),
            },
            "period": {
                "first": format_timestamp(impressions["time"].min()),
                "last": format_timestamp(impressions["time"].max()),
            },
            "audit": audit.counts,
            "explored_share": float(impressions["explored"].mean()),
            "evidence": diagnostics.summarize_evidence(labels),
            "follows_old_ranking": diagnostics.correlate_with_position(labels),
            "agreement": None
            if reference is None
            else diagnostics.compute_agreement(labels, reference),
        }
        | model_details
        | summarize_randomization(audit)
    )
    if output_directory:
        storage.write_label_directory(output_directory, labels, queries, manifest)
    return ClickJudgments(labels, queries, manifest)


def _compute_fingerprint(log: Log) -> LogFingerprint:
    """Hashes the log's file or, for an in-memory table, its audited rows."""
    if isinstance(log.table.source, Path):
        return {"file": log.table.source.name, "sha256": log.table.compute_hash()}
    rows = pd.util.hash_pandas_object(log.rows, index=False).to_numpy()
    return {"file": log.table.name, "sha256": hashlib.sha256(rows.tobytes()).hexdigest()}
