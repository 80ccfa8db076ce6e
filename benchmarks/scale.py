"""Many queries through the command line, against an instant server and then from the store."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.data import write_dataset, write_experiment
from benchmarks.process import HARNESS_COMMAND, ResultRow, measure_process
from benchmarks.server import start_server
from benchmarks.shadow_log import measure_shadow_log


def run_benchmark(quick: bool) -> list[ResultRow]:
    size = 500 if quick else 10_000
    with TemporaryDirectory() as temporary_directory, start_server() as server:
        runs = []
        for query_count in (size // 10, size):
            directory = write_dataset(Path(temporary_directory, str(query_count)), query_count)
            experiment = write_experiment(directory, f"{server}/0/v1", 64)
            command = (*HARNESS_COMMAND, "run", experiment, "--out", directory / "out")
            runs.append(measure_process(*command))
        (small, large), replayed = runs, measure_process(*command)
    return [
        (
            f"{size:,} queries of 100, instant server",
            f"under 1 GB; time in proportion to {size // 10:,}",
            f"{max(large.peak_mb, replayed.peak_mb):.0f} MB; "
            f"{large.wall_s / small.wall_s:.1f}x the time "
            f"({large.wall_s:.0f} against {small.wall_s:.1f} s)",
        ),
        (
            "The same from the store",
            "8x faster",
            f"{large.wall_s / replayed.wall_s:.1f}x ({replayed.wall_s:.1f} s)",
        ),
        *measure_shadow_log(quick),
    ]
