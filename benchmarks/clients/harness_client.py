"""The harness from Python: reading the files, the store, validation and all metrics."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from timing import print_timing

import harness


def rerank_queries(limit: int | None) -> None:
    with TemporaryDirectory() as directory:
        experiment = Path(sys.argv[1], "experiment.toml")
        result = harness.run(experiment, limit=limit and 2, store=Path(directory, "calls.sqlite"))
    system_summary = result.summary["systems"]["llm"]
    assert system_summary["outcomes"]["valid"] == system_summary["calls"]


print_timing(rerank_queries)
