"""Times `judgments` on simulated logs, relative to only reading them."""

import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow as pa
from pyarrow import csv

from benchmarks.click_simulator import generate_result_pages, simulate_logs
from benchmarks.process import HARNESS_COMMAND, ResultRow, measure_process

_READ_SCRIPT = "import pandas, sys; [pandas.read_{}(path) for path in sys.argv[1:]]"


def run_benchmark(quick: bool) -> list[ResultRow]:
    size, rows = 200_000 if quick else 10_000_000, []
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts at its parent's
            pool.submit(_write_logs, directory, size).result()
        for file_format, model in (("parquet", "auto"), ("parquet", "ips"), ("csv", "auto")):
            impressions, outcomes = (
                directory / f"impressions.{file_format}",
                directory / f"outcomes.{file_format}",
            )
            read_s = measure_process(
                sys.executable, "-c", _READ_SCRIPT.format(file_format), impressions, outcomes
            ).wall_s
            logs = (
                "--impressions",
                impressions,
                "--outcomes",
                outcomes,
                "--out",
                directory / "out",
            )
            measurement = measure_process(*HARNESS_COMMAND, "judgments", *logs, "--model", model)
            rows.append(
                (
                    f"`judgments --model {model}`, {size:,} impressions in {file_format}",
                    "60 s and 4 GB for 10 million",
                    f"{measurement.wall_s:.0f} s, {measurement.peak_mb / 1000:.1f} GB; "
                    f"{measurement.wall_s / read_s:.1f}x only reading them with pandas",
                )
            )
    return rows


def _write_logs(directory: Path, size: int) -> None:
    logs = simulate_logs(generate_result_pages(size // 500), size // 10)
    for name, log in zip(("impressions", "outcomes"), logs, strict=True):
        log.to_parquet(directory / f"{name}.parquet")
        csv.write_csv(
            pa.table(log), directory / f"{name}.csv", csv.WriteOptions(quoting_style="none")
        )
