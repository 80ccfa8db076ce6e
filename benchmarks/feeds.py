"""A feed with ten million simulated events, through the command line."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
from pyarrow.csv import write_csv

from benchmarks.process import HARNESS_COMMAND, ResultRow, measure_process

_START_TIME = 1_700_000_000
_EXPERIMENT = """
[dataset]
corpus = "items.csv"
interactions = "events.csv"
split_time = {split_time}
[candidates]
retriever = "popularity"
window_days = 7
"""


def write_feed(directory: Path, event_count: int) -> Path:
    """One event a second, 20 for each user, on Zipf-like items. The last 0.2% follow the split."""
    rng, item_count = np.random.default_rng(0), event_count // 200
    item_ids = pa.array([f"{index:07}" for index in range(item_count)])
    titles = [f"Item {index} on topic {index % 97}" for index in range(item_count)]
    write_csv(pa.table({"item_id": item_ids, "title": titles}), directory / "items.csv")
    events = {
        "user_id": rng.integers(event_count // 20, size=event_count),
        "item_id": item_ids.take((item_count ** rng.random(event_count)).astype(int)),
        "timestamp": _START_TIME + np.arange(event_count),
    }
    write_csv(pa.table(events), directory / "events.csv")
    experiment = directory / "experiment.toml"
    experiment.write_text(_EXPERIMENT.format(split_time=_START_TIME + event_count * 998 // 1000))
    return experiment


def run_benchmark(quick: bool) -> list[ResultRow]:
    event_count = 100_000 if quick else 10_000_000
    with TemporaryDirectory() as directory:
        experiment = write_feed(Path(directory), event_count)
        run = measure_process(*HARNESS_COMMAND, "run", experiment, "--out", Path(directory, "out"))
    measurement = f"{run.peak_mb:,.0f} MB, {run.cpu_s:.0f} s of CPU"
    return [(f"A feed of {event_count:,} events, by popularity", "under 4 GB", measurement)]
