"""Builds click labels, their diagnostics and their manifest from the two logs."""

import hashlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from harness._utils.formatting import normalize_query
from harness._utils.settings import Encoding
from harness.clicks import storage
from harness.clicks.audit import audit_logs, find_head_queries
from harness.clicks.logs import FEATURE_PREFIX, Log
from harness.clicks.manifest import (
    TRAFFIC_FIELD,
    Agreement,
    Evidence,
    LogFingerprint,
    Manifest,
    PositionCorrelation,
)
from harness.clicks.models import estimate_labels
from harness.clicks.propensities import summarize_randomization
from harness.clicks.settings import LabelSettings
from harness.core import InputError
from harness.data.eligibility.rules import EligibilityRules
from harness.data.loading import find_tables
from harness.data.qrels import read_qrels
from harness.data.queries import read_queries
from harness.data.settings import DatasetSettings
from harness.data.timestamps import format_timestamp

MIN_RELIABLE_USERS = 5

_RULE_VERSION = 1  # increment when the same logs and settings produce different labels


def _summarize_evidence(labels: pd.DataFrame) -> Evidence:
    max_grades = labels.groupby("query")["grade"].max()
    return {
        "labels": len(labels),
        "queries": len(max_grades),
        "queries_without_relevant": int((max_grades == 0).sum()),
        "grades": {
            str(grade): int(count)
            for grade, count in labels["grade"].value_counts().sort_index().items()
        },
        "median_users": float(labels["users"].median()),
        "thin_share": float((labels["users"] < MIN_RELIABLE_USERS).mean()),
    }


def _correlate_with_position(labels: pd.DataFrame) -> PositionCorrelation:
    logged_order = -labels["position"]
    return {
        "estimate": _compute_spearman(labels, labels["estimate"], logged_order),
        "click_rate": _compute_spearman(labels, labels["click_rate"], logged_order),
    }


def _read_reference(directory: Path, encoding: Encoding) -> pd.DataFrame:
    """Reads reference grades by query text, from a BEIR or click-label directory."""
    if not directory.is_dir():
        raise InputError(f"--compare: {directory} is not a directory with queries and qrels")
    tables = find_tables(DatasetSettings(path=directory, corpus=[], encoding=encoding))
    judgments = read_qrels(tables.qrels)
    rows = [
        (normalize_query(query.text), document, grade)
        for query in read_queries(tables.queries, EligibilityRules())
        for document, grade in judgments.get(query.id, {}).items()
        if grade >= 0
    ]
    frame = pd.DataFrame(rows, columns=["query", "document_id", "reference"])
    return frame.groupby(["query", "document_id"], as_index=False).mean()


def _compute_agreement(labels: pd.DataFrame, reference: pd.DataFrame) -> Agreement:
    """Correlates the labels with `reference`. They add information only if their correlation
    exceeds that of the logged ranking."""
    shared_pairs = labels.merge(reference, on=["query", "document_id"])
    if shared_pairs.empty:
        raise InputError(
            "--compare: the reference has no (query, document) pair in common with the logs"
        )
    correlate = partial(_compute_spearman, shared_pairs, shared_pairs["reference"])
    return {
        "pairs": len(shared_pairs),
        "estimate": correlate(shared_pairs["estimate"]),
        "grade": correlate(shared_pairs["grade"]),
        "click_rate": correlate(shared_pairs["click_rate"]),
        "old_ranking": correlate(-shared_pairs["position"]),
    }


def _compute_spearman(labels: pd.DataFrame, x: pd.Series[Any], y: pd.Series[Any]) -> float | None:
    """Returns Spearman's correlation, with ranks computed and centred within each query."""
    groups = pd.DataFrame({"x": x.round(9), "y": y.round(9)}).groupby(labels["query"])
    ranks = groups.rank() - (groups.transform("count") + 1) / 2
    denominator = float((ranks**2).sum().to_numpy().prod()) ** 0.5
    return round(float((ranks["x"] * ranks["y"]).sum() / denominator), 6) if denominator else None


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
        _read_reference(reference_directory, settings.encoding) if reference_directory else None
    )
    audit = audit_logs(settings, settings.features)
    labels, model, model_details = estimate_labels(audit, settings)
    impressions = audit.impressions.rows
    queries = labels[["query"]].drop_duplicates(ignore_index=True)
    head_queries = find_head_queries(impressions)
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
            "rule": {"version": _RULE_VERSION, **parameters, "model": model},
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
            "evidence": _summarize_evidence(labels),
            "follows_old_ranking": _correlate_with_position(labels),
            "agreement": None if reference is None else _compute_agreement(labels, reference),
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
