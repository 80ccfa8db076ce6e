import gzip
import json
from pathlib import Path

import pandas as pd
import pytest

FORMATS = ["jsonl", "json", "csv", "tsv", "parquet", "xlsx"]


def _save_records(stem, suffix, records):
    path, frame = Path(f"{stem}.{suffix.removesuffix('.gz')}"), pd.DataFrame(records)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1))
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    else:
        frame = frame.map(lambda v: json.dumps(v) if isinstance(v, list | dict) else v)
        if path.suffix == ".xlsx":
            frame.to_excel(path, index=False)
        else:
            frame.to_csv(path, index=False, sep="," if path.suffix == ".csv" else "\t")
    if suffix.endswith(".gz"):
        Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    return Path(f"{stem}.{suffix}")


@pytest.fixture(params=[*FORMATS, *(f"{name}.gz" for name in FORMATS), "DataFrame", "records"])
def create_source(request):
    """A function from a file's stem and its records to a source."""

    def save_source(stem, records):
        if request.param in ("DataFrame", "records"):
            return pd.DataFrame(records) if request.param == "DataFrame" else records
        return _save_records(stem, request.param, records)

    return save_source


@pytest.fixture
def write_file():
    """Writes text or bytes as they are, line ends included."""

    def write_content(name, content):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Path(name)

    return write_content
