"""A large synthetic shadow log through the command line, with a simulated judge."""

import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.process import HARNESS_COMMAND, ResultRow, measure_process

_EXPERIMENT = """
dataset = { corpus = "corpus.jsonl", shadow_log = "shadow.jsonl" }
backends.judge.api = "simulated"
[judge]
"""
_DOCUMENT_COUNT = 2000


def write_shadow_log(directory: Path, line_count: int) -> Path:
    """Writes a corpus, a log and an experiment file, whose path it returns."""
    directory.mkdir(exist_ok=True)
    rng = random.Random(0)
    with (directory / "corpus.jsonl").open("w") as file:
        for index in range(_DOCUMENT_COUNT):
            print(json.dumps({"id": index, "text": f"document {index}"}), file=file)
    with (directory / "shadow.jsonl").open("w") as file:
        for index in range(line_count):
            ids = rng.sample(range(_DOCUMENT_COUNT), 20)
            query = f"query {int(rng.paretovariate(0.12))}"
            request = {"request_id": index, "query": query, "baseline": ids, "order": ids[::-1]}
            print(json.dumps(request), file=file)
    experiment = directory / "experiment.toml"
    experiment.write_text(_EXPERIMENT)
    return experiment


def measure_shadow_log(quick: bool) -> list[ResultRow]:
    line_count = 10 if quick else 1_000_000
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        experiment = write_shadow_log(directory, line_count)
        options = ("--limit", "200", "--out", directory / "out")
        run = measure_process(*HARNESS_COMMAND, "run", experiment, *options)
    return [
        (
            f"A shadow log of {line_count:,} lines, --limit 200",
            "under 1 GB",
            f"{run.peak_mb:.0f} MB; {run.wall_s:.0f} s",
        )
    ]
