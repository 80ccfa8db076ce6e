"""The BM25 first stage against calling bm25s directly, and a grid of BM25 settings against one."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.data import write_dataset
from benchmarks.process import HARNESS_COMMAND, ResultRow, get_client_path, measure_process


def run_benchmark(quick: bool) -> list[ResultRow]:
    size = 50_000 if quick else 1_000_000
    grids = [_measure_grid(size // 5, scope) for scope in ("candidates", "corpus")]
    return _measure_first_stage(size) + grids


def _measure_grid(document_count: int, scope: str) -> ResultRow:
    with TemporaryDirectory() as temporary_directory:
        directory = write_dataset(Path(temporary_directory, "data"), 200, document_count)
        experiment, times = directory / "experiment.toml", {1: [], 10: []}
        for round_index, count in enumerate([*times] * 2):
            values = [(5 + index) / 10 for index in range(count)]
            system = f'{{ kind = "bm25", scope = "{scope}", k1 = {values} }}'
            experiment.write_text(f'dataset.path = "."\nsystems.s = {system}')
            output_directory = directory / f"out-{round_index}"
            # A new store, since the index is cached beside it.
            options = (
                "--out",
                output_directory,
                "--store",
                directory / f"{round_index}/calls.sqlite",
            )
            times[count].append(
                measure_process(*HARNESS_COMMAND, "run", experiment, *options).wall_s
            )
    one_s, ten_s = map(min, times.values())
    return (
        f"10 BM25 settings, scope `{scope}`, {document_count:,} documents, 200 queries",
        "1.3x one setting",
        f"{ten_s / one_s:.2f}x ({ten_s:.1f} against {one_s:.1f} s)",
    )


def _measure_first_stage(document_count: int) -> list[ResultRow]:
    with TemporaryDirectory() as temporary_directory:
        directory = write_dataset(
            Path(temporary_directory, "data"), 200, document_count, word_count=20
        )
        (directory / "experiment.toml").write_text('dataset.path = "."')
        command = (
            *HARNESS_COMMAND,
            "run",
            directory / "experiment.toml",
            "--out",
            directory / "out",
        )
        direct = measure_process(sys.executable, get_client_path("bm25s"), directory)
        uncached, cached = measure_process(*command), measure_process(*command)
    return [
        (
            f"BM25 first stage, {document_count:,} documents of 20 words, 200 queries",
            "1.3x bm25s called directly",
            f"{uncached.wall_s / direct.wall_s:.2f}x "
            f"({uncached.wall_s:.1f} against {direct.wall_s:.1f} s), in "
            f"{uncached.peak_mb / direct.peak_mb:.2f}x the memory; "
            f"{cached.wall_s / direct.wall_s:.2f}x "
            "once the index is cached",
        )
    ]
