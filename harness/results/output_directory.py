"""The output directory: its receipt, which files may be replaced, and where a result is saved.

`report.html` stays under 10 MB, with details for at most 30 systems a section, and says what it
omits. Its URL keeps the selected system and query.

`receipt.json` has the seed, the versions, and hashes of the inputs and outputs. Its own `sha256`
covers its other keys, as sorted ASCII JSON without spaces. `records.jsonl.gz` has the queries,
rankings, replies and trained models. In TREC files, an id with white space is percent-encoded,
and the line's second field ends in `%`. In CSV files, text that a spreadsheet would run as a
formula gets a leading `'`.

A run replaces the previous result, but never a file that you wrote or edited. In these cases a
complete result is kept, and the new one goes into a subdirectory:

- `incomplete/` if the new run is incomplete.
- `limit-N/` if it used `--limit` and has fewer queries.
- `failed/` if a system no longer gives any valid reply, or if a gate fails while `--against`
  names this directory.

The next complete result removes `incomplete/` and `limit-N/`. `holdout/` is a separate output
directory, which other runs keep. When the dataset has changed, a run also removes withdrawn
documents' text from the results that it keeps, except in files that you edited.
"""

import hashlib
import json
import platform
import re
import sys
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from harness._utils.filesystem import check_writable, hash_file
from harness._utils.formatting import format_count
from harness.analysis.records import FORMAT
from harness.analysis.summary import Summary
from harness.core import InputError, __version__
from harness.results.result import Result

DISTRIBUTION = "rerank-harness"
# The libraries that can change a result.
_DISTRIBUTION_BY_MODULE = {
    "Stemmer": "PyStemmer",
    **{name: name for name in ("genai_prices", "httpx", "jinja2", "numpy", "pandas")},
    **{name: name for name in ("lightgbm", "scipy", "usearch")},
    **{name: name for name in ("sentence_transformers", "torch", "transformers")},
}
SUMMARY, RECORDS, RECEIPT, REPORT = (
    "summary.json",
    "records.jsonl.gz",
    "receipt.json",
    "report.html",
)
JUDGMENTS, PER_QUERY = "judgments.qrels", "per_query.csv"
GENERATED_QUERIES = "generated_queries.jsonl"
_FILE_NAMES = SUMMARY, RECORDS, RECEIPT, REPORT, PER_QUERY, JUDGMENTS
INCOMPLETE_DIRECTORY, FAILED_DIRECTORY, LIMIT_PREFIX = "incomplete", "failed", "limit-"
HOLDOUT_DIRECTORY = "holdout"
# The receipt has no hash of the report, since the `report` command redraws it.
_REPORT_SIGNATURE = b"<title>Reranker report"


class Receipt(BaseModel):
    """Field names are the file's keys. Keys that a later version adds are preserved."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)

    format: int
    created: str
    complete: bool
    seed: int
    simulated: bool
    hashes: dict[str, JsonValue]  # by input; "prompts" maps each system to a hash
    models: dict[str, list[str]]  # by system
    sampling: dict[str, object]  # by system, the settings as sent
    libraries: dict[str, str]
    files: dict[str, str]  # SHA-256, by path relative to the result directory
    holdout: bool = Field(default=False, exclude_if=lambda value: not value)
    sha256: str = ""

    def with_files(self, file_hashes: dict[str, str]) -> Self:
        """Returns a copy with `file_hashes` merged into `files`, and `sha256` recomputed."""
        receipt = self.model_copy(update={"files": self.files | file_hashes})
        body = receipt.model_dump(mode="json", exclude={"sha256"})
        canonical = json.dumps(body, sort_keys=True, separators=(",", ":"))
        return receipt.model_copy(update={"sha256": hashlib.sha256(canonical.encode()).hexdigest()})


def build_receipt(result: Result, file_hashes: dict[str, str]) -> Receipt:
    """Builds the receipt of a result.

    Args:
        result: The result that is being saved.
        file_hashes: The SHA-256 of each of its files, by relative path.
    """
    systems = result.typed_summary.systems.items()
    prompt_hashes: JsonValue = {name: s.prompt.sha256 for name, s in systems if s.prompt}
    loaded = [name for module, name in _DISTRIBUTION_BY_MODULE.items() if module in sys.modules]
    return Receipt(
        format=FORMAT,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        complete=result.complete,
        seed=result.run.seed,
        simulated=result.typed_summary.simulated,
        hashes={**result.run.hashes, "prompts": prompt_hashes},
        models={name: system.models for name, system in systems if system.models},
        sampling={name: s.sampling for name, s in systems if "sampling" in s.model_fields_set},
        libraries={
            DISTRIBUTION: __version__,
            "python": platform.python_version(),
            **{name: version(name) for name in loaded},
        },
        files={},
        holdout=result.run.is_holdout,
        **result.typed_summary.labels.provenance,
    ).with_files(file_hashes)


def check_output_directory(
    out: Path,
    systems: Iterable[str],
    inputs: Iterable[Path],
    limit: int | None,
    generates_queries: bool = False,
) -> None:
    """Raises InputError if saving the result could overwrite a user's file.

    Args:
        out: The output directory. Each subdirectory that the run may save to is checked too.
        systems: The system names, each of which gets a run file.
        inputs: The resolved paths of the experiment's input files.
        limit: The `--limit` value, if it excludes any query.
        generates_queries: Whether the result has a file of generated queries.
    """
    names = [*_FILE_NAMES, *(f"runs/{name}.trec" for name in systems)]
    names += [GENERATED_QUERIES] * generates_queries
    directories, input_paths = [out], set(inputs)
    if _has_complete_result(out):
        base = _select_limit_directory(out, limit)
        directories += [out / INCOMPLETE_DIRECTORY, base, base / FAILED_DIRECTORY]
    for directory in dict.fromkeys(directories):
        for conflict in {(directory / name).resolve() for name in names} & input_paths:
            raise InputError(
                f"the result would overwrite the input {conflict}. Choose another --out"
            )
        check_writable(directory)
        check_writable(directory / "runs")
        _check_replaceable(directory, names)


def check_report_replaceable(directory: Path) -> None:
    if (directory / REPORT).exists() and not _is_generated(directory, REPORT, {}):
        raise InputError(f"{directory / REPORT} is not a result's report. Move it, and run again")


def _check_replaceable(directory: Path, names: Iterable[str]) -> None:
    hashes = read_file_hashes(directory)
    for name in names:
        path = directory / name
        if path.exists() and not (hashes and _is_generated(directory, name, hashes)):
            cause = "was changed after it was written" if name in hashes else "is not a result's"
            raise InputError(
                f"{path} {cause}, and would be overwritten. Move it, or choose another --out"
            )


def list_generated_files(directory: Path) -> list[str]:
    """The files of the result in `directory` that the user has not edited."""
    hashes = read_file_hashes(directory)
    # Names come from the listing, so that a path in a receipt cannot point outside the directory.
    paths = (*directory.glob("*"), *directory.glob("runs/*"))
    names = (path.relative_to(directory).as_posix() for path in paths)
    return [name for name in names if hashes and _is_generated(directory, name, hashes)]


def list_result_directories(out: Path) -> list[Path]:
    """`out`, and each subdirectory that a run with that --out may have saved to."""
    bases = [out, *out.glob(f"{LIMIT_PREFIX}[0-9]*/")]
    directories = [*bases, out / INCOMPLETE_DIRECTORY, *(b / FAILED_DIRECTORY for b in bases)]
    return [directory for directory in directories if directory.is_dir()]


def is_reserved_name(name: str) -> bool:
    """Whether a result may use `name` in its own directory, so that a dataset cannot."""
    names = ["runs", INCOMPLETE_DIRECTORY, FAILED_DIRECTORY, *_FILE_NAMES]
    return name.casefold() in names or bool(re.fullmatch(rf"{LIMIT_PREFIX}\d.*", name.casefold()))


def has_result(directory: Path) -> bool:
    return (directory / SUMMARY).exists()


def list_dataset_directories(out: Path) -> list[Path]:
    """The subdirectories of `out` that hold the result of one dataset."""
    directories = sorted(path.parent for path in out.glob(f"[!.]*/{SUMMARY}"))
    return [d for d in directories if not (is_reserved_name(d.name) or _is_holdout_directory(d))]


def _is_holdout_directory(directory: Path) -> bool:
    """A dataset may have the same name, in an experiment without `holdout`."""
    receipt = read_receipt(directory) if directory.name == HOLDOUT_DIRECTORY else None
    return bool(receipt and receipt.holdout)


def select_directory(result: Result, out: Path, against: Result | None) -> tuple[Path, str | None]:
    """Where to save `result` so that it replaces no better one, and why, if that is not `out`."""
    if not _has_complete_result(out):
        return out, None
    if not result.complete:
        return out / INCOMPLETE_DIRECTORY, "this run is incomplete"
    base = _select_limit_directory(out, result.run.limit)
    previous = _read_summary(base)
    for name, system in result.typed_summary.systems.items():
        if system.status == "no valid reply" and previous and name in previous.scored_systems:
            return base / FAILED_DIRECTORY, f"'{name}' gave no valid reply in this run"
    is_reference = against and against.directory and against.directory.resolve() == base.resolve()
    if is_reference and not result.passed:
        return base / FAILED_DIRECTORY, "this run failed a gate against it"
    if base == out:
        return out, None
    return base, f"this run is limited to {format_count(len(result.records), 'query')}"


def remove_generated_files(directory: Path, names: Iterable[str], inputs: Collection[Path]) -> None:
    for name in names:
        if (directory / name).resolve() not in inputs:
            (directory / name).unlink(missing_ok=True)


def read_receipt(directory: Path) -> Receipt | None:
    """Returns None if the receipt is missing, damaged or another program's."""
    try:
        receipt = Receipt.model_validate_json((directory / RECEIPT).read_bytes())
    except OSError, ValueError:
        return None
    return receipt if DISTRIBUTION in receipt.libraries else None


def read_file_hashes(directory: Path) -> dict[str, str]:
    """Returns the receipt's hash of each file, or nothing if there is no valid receipt."""
    receipt = read_receipt(directory)
    return receipt.files if receipt else {}


def _has_complete_result(directory: Path) -> bool:
    receipt = read_receipt(directory)
    return receipt is not None and receipt.complete


def _select_limit_directory(out: Path, limit: int | None) -> Path:
    is_smaller = limit and (summary := _read_summary(out)) and limit < summary.queries
    return out / f"{LIMIT_PREFIX}{limit}" if is_smaller else out


def _is_generated(directory: Path, name: str, hashes: dict[str, str]) -> bool:
    """The summary and the records count even if damaged: running again is what repairs them."""
    path = directory / name
    if not path.is_file():
        return False
    if name == REPORT:
        with path.open("rb") as file:
            return _REPORT_SIGNATURE in file.read(4096)
    is_core_file = name in (SUMMARY, RECORDS, RECEIPT)
    return is_core_file or (name in hashes and hashes[name] == hash_file(path))


def _read_summary(directory: Path) -> Summary | None:
    """Returns None unless the directory holds a complete result with a readable summary."""
    if not _has_complete_result(directory):
        return None
    try:
        return Summary.model_validate_json((directory / SUMMARY).read_bytes(), extra="ignore")
    except OSError, ValueError:
        return None
