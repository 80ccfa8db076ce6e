"""The CPU time of start-up and of one call, each beside its lower bound. It needs no peer."""

import json
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.data import write_dataset, write_experiment
from benchmarks.process import ResultRow, get_client_path, measure_process
from benchmarks.server import start_server

_IMPORTS = "import httpx, pydantic, jinja2, tenacity"
_FIRST_CALL = """
import sys, harness
assert not harness.rerank("query", ["a", "b"], {"model": "m", "base_url": sys.argv[1]}).fell_back
"""


def run_benchmark(quick: bool) -> list[ResultRow]:
    repeats = 3 if quick else 9
    with TemporaryDirectory() as directory, start_server() as server:
        return [
            _measure_first_call(f"{server}/0/v1", repeats, directory),
            _measure_reranker(f"{server}/0/v1", repeats),
            _measure_experiment(f"{server}/20/v1", repeats, Path(directory, "data")),
        ]


def _measure_first_call(url: str, repeats: int, directory: str) -> ResultRow:
    # As after an installation, bytecode is cached. The first round writes it.
    env = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": directory}
    rounds = [
        [
            measure_process(sys.executable, "-c", source, url, env=env).cpu_s
            for source in (_FIRST_CALL, _IMPORTS)
        ]
        for _ in range(repeats + 1)
    ]
    harness_s, imports_s = map(median, zip(*rounds[1:], strict=True))
    return (
        "CPU from a new process to its first `harness.rerank`",
        "2x importing httpx, pydantic, jinja2 and tenacity",
        f"{harness_s / imports_s:.2f}x ({harness_s:.2f} and {imports_s:.2f} s)",
    )


def _measure_reranker(url: str, repeats: int) -> ResultRow:
    stdout = measure_process(sys.executable, get_client_path("serving"), url, 2 * repeats).stdout
    harness_ms, httpx_ms = json.loads(stdout)
    return (
        "CPU a `Reranker` query of 20 snippets",
        "under 2 ms above a bare httpx client",
        f"{harness_ms - httpx_ms:.2f} ms above ({harness_ms:.2f} and {httpx_ms:.2f} ms)",
    )


def _measure_experiment(url: str, repeats: int, directory: Path) -> ResultRow:
    query_count, concurrency = 200, 64
    write_experiment(write_dataset(directory, query_count, 4000), url, concurrency)

    def measure_client(name: str) -> float:
        process = measure_process(
            sys.executable, get_client_path(name), directory, url, concurrency
        )
        return float(json.loads(process.stdout.splitlines()[-1])["cpu"]) * 1000 / (9 * query_count)

    rounds = [[measure_client("harness"), measure_client("httpx")] for _ in range(repeats)]
    harness_ms, httpx_ms = map(median, zip(*rounds, strict=True))
    return (
        "CPU a call in an experiment, store and metrics included",
        "1.7x a bare httpx loop",
        f"{harness_ms / httpx_ms:.2f}x ({harness_ms:.2f} and {httpx_ms:.2f} ms)",
    )
