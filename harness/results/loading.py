"""Loads the result directory."""

import gzip
import json
import zlib
from pathlib import Path

from harness._utils.filesystem import hash_file
from harness.analysis.records import FORMAT
from harness.analysis.summary import Summary
from harness.core import InputError
from harness.results.documents import DocumentLookup
from harness.results.output_directory import (
    RECORDS,
    SUMMARY,
    list_dataset_directories,
    read_file_hashes,
)
from harness.results.result import Result
from harness.results.schema import QUERY_RECORD_SCHEMA, RUN_METADATA_SCHEMA


def load_result(out: Path) -> Result:
    """Loads the result in `out`, and validates it against the schemas."""
    try:
        raw_summary = json.loads((out / SUMMARY).read_bytes())
        if raw_summary["format"] > FORMAT:
            raise InputError(f"{out} has format {raw_summary['format']}; upgrade rerank-harness")
        summary = Summary.model_validate(raw_summary)
        with gzip.open(out / RECORDS) as file:
            metadata = RUN_METADATA_SCHEMA.validate_json(next(file))
            records = list(map(QUERY_RECORD_SCHEMA.validate_json, file))
        if summary.systems.keys() != metadata.systems.keys() or summary.queries != len(records):
            raise ValueError
    except FileNotFoundError as error:
        if members := list_dataset_directories(out):
            raise InputError(
                f"{out} holds a result for each dataset. Name one, such as {members[0]}"
            ) from None
        raise InputError(f"{out} holds no result: {Path(error.filename).name} is missing") from None
    except OSError, ValueError, EOFError, LookupError, TypeError, StopIteration, zlib.error:
        raise InputError(f"the result in {out} is damaged. Run the experiment again") from None
    warnings = [
        f"{name} was changed after the run: it fails its receipt."
        for name, expected_hash in reversed(read_file_hashes(out).items())
        if name in (SUMMARY, RECORDS) and expected_hash != hash_file(out / name)
    ]
    summary = summary.model_copy(update={"notes": warnings + summary.notes})
    return Result(summary, metadata, records, DocumentLookup(metadata, records), out)
