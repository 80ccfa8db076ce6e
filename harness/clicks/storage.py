"""Reads and writes the click-label directory, whose manifest marks its qrels as click labels.

- `queries.jsonl` and `qrels.txt` are the dataset. A query's `traffic` field is `head` for the
  commonest queries, which have half of the traffic, and otherwise `tail`.
- `labels.csv` has each pair's estimate, users, clicks, raw click rate and weight, which is its
  inverse variance.
- `manifest.json` has the parameters, the logs' hashes and the diagnostics.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import TypeAdapter, ValidationError

from harness._utils.filesystem import check_writable, hash_file, stage_files
from harness.clicks.manifest import Manifest
from harness.core import InputError
from harness.data.escapes import write_csv
from harness.data.qrels import Qrels, write_qrels
from harness.data.readers import Table, TableSchema
from harness.data.readers.cells import read_ids, read_numbers
from harness.data.readers.columns import to_spellings

FORMAT = 1
MADE_BY = "rerank-harness judgments"
_MANIFEST_FILE = "manifest.json"
LABELS_FILE = "labels.csv"
_QRELS_FILE = "qrels.txt"
_QUERIES_FILE = "queries.jsonl"
_DATA_FILES = (_QRELS_FILE, _QUERIES_FILE, LABELS_FILE)
# In LABELS_FILE, one column per logged feature follows these.
LABEL_COLUMNS = (
    "query",
    "document_id",
    "estimate",
    "grade",
    "weight",
    "query_id",
    "users",
    "clicks",
    "position",
    "click_rate",
)


def validate_manifest(data: object) -> Manifest:
    return TypeAdapter(Manifest).validate_python(data)


def check_output_directory(directory: Path) -> None:
    """Allows replacing only the files that `judgments` wrote and that are unmodified."""
    check_writable(directory)
    manifest = _read_manifest(directory)
    for name in _DATA_FILES if manifest else (*_DATA_FILES, _MANIFEST_FILE):
        path = directory / name
        if path.is_file() and not (manifest and manifest["files"][name] == hash_file(path)):
            reason = "was modified" if manifest else "was not written by `judgments`"
            raise InputError(f"{path} {reason}, and would be lost. Choose another --out")


def write_label_directory(
    directory: Path, labels: pd.DataFrame, queries: pd.DataFrame, manifest: Manifest
) -> None:
    qrels: Qrels = {}
    for query_id, document_id, grade in _to_rows(labels[["query_id", "document_id", "grade"]]):
        qrels.setdefault(query_id, {})[document_id] = grade
    with stage_files(directory) as staging:
        write_qrels(staging / _QRELS_FILE, qrels)
        write_csv(staging / LABELS_FILE, list(labels.columns), _to_rows(labels))
        records = queries.rename(columns={"query_id": "_id", "query": "text"})
        records.to_json(staging / _QUERIES_FILE, orient="records", lines=True)
        hashes = {name: hash_file(staging / name) for name in _DATA_FILES}
        manifest = validate_manifest({**manifest, "files": hashes})
        (staging / _MANIFEST_FILE).write_text(json.dumps(manifest, indent=2) + "\n")
        # The manifest is moved first, so that the qrels file never exists without it.
        for name in (_MANIFEST_FILE, *_DATA_FILES):
            (staging / name).replace(directory / name)


def find_label_directories(qrels: Sequence[Table]) -> dict[Path, Manifest]:
    """Returns the click-label directories that contain `qrels`, ordered by period start."""
    paths = [table.source.resolve() for table in qrels if isinstance(table.source, Path)]
    manifests = {
        path.parent: manifest
        for path in paths
        if path.name in (_QRELS_FILE, LABELS_FILE) and (manifest := _read_manifest(path.parent))
    }
    return dict(sorted(manifests.items(), key=lambda item: item[1]["period"]["first"]))


def read_column(directory: Path, name: str) -> dict[tuple[str, str], float]:
    """Returns the column `name` of LABELS_FILE, by query ID and document ID."""
    columns = to_spellings(["query_id", "document_id", name])
    table = Table(directory / LABELS_FILE, TableSchema("labels", columns, required=tuple(columns)))
    frame = table.read_frame()
    with table.translate_errors():
        pairs = zip(read_ids(frame, "query_id"), read_ids(frame, "document_id"), strict=True)
        return dict(zip(pairs, read_numbers(frame[name], allow_blank=True).tolist(), strict=True))


def _read_manifest(directory: Path) -> Manifest | None:
    """Returns None if the manifest is absent or another tool's. Raises if it is damaged, because
    click labels would otherwise be scored as ordinary judgments."""
    path = directory / _MANIFEST_FILE
    if not path.is_file():
        return None
    try:
        data = json.loads(path.read_bytes())
        if data["made_by"] != MADE_BY:
            return None
    except OSError, ValueError, LookupError, TypeError:
        if not (directory / LABELS_FILE).exists():
            return None
        raise _create_manifest_error(path, "expected a JSON object with made_by") from None
    if isinstance(version := data.get("format"), int) and version > FORMAT:
        raise InputError(f"{path} has format {version}; upgrade rerank-harness")
    try:
        manifest = validate_manifest(data)
    except ValidationError as error:
        detail = error.errors()[0]
        key_path = ".".join(map(str, detail["loc"]))
        raise _create_manifest_error(path, f"{key_path}: {detail['msg']}") from None
    if manifest.get("files", {}).keys() != set(_DATA_FILES):
        raise _create_manifest_error(path, f"files must list {', '.join(_DATA_FILES)}")
    return manifest


def _create_manifest_error(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is damaged ({reason}). Run `judgments` again with another --out")


def _to_rows(frame: pd.DataFrame) -> Any:
    cells = frame.astype(object)
    return cells.where(cells.notna(), None).to_numpy().tolist()
