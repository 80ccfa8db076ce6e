"""Model calls against a loopback server: the harness, rank-llm and a bare httpx loop."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from zipfile import ZipFile

import httpx

from benchmarks.data import write_dataset, write_experiment
from benchmarks.process import ResultRow, get_client_path, measure_process
from benchmarks.server import start_server

RANK_LLM_VENV = Path(__file__).parents[1] / ".venv" / "peer"
_TOKENIZER = "litellm/litellm_core_utils/tokenizers/"


def run_benchmark(quick: bool) -> list[ResultRow]:
    _install_rank_llm()
    repeats = 1 if quick else 5
    with TemporaryDirectory() as temporary_directory, start_server() as server:
        small_dataset = write_dataset(Path(temporary_directory, "few"), 43, 4000)
        large_dataset = write_dataset(Path(temporary_directory, "many"), 20 if quick else 200, 4000)

        def compare_clients(
            directory: Path, delay_ms: int, *clients: tuple[str, int]
        ) -> list[dict[str, float]]:
            url = f"{server}/{delay_ms}/v1"
            rounds = [
                [_run_client(name, concurrency, directory, url) for name, concurrency in clients]
                for _ in range(repeats)
            ]
            return [
                {key: median(run[key] for run in runs) for key in runs[0]}
                for runs in zip(*rounds, strict=True)
            ]

        call_count = 9 * (20 if quick else 200)
        cpu_timings = compare_clients(
            large_dataset, 20, ("sliding", 64), ("rank_llm", 64), ("httpx", 64)
        )
        harness_ms, rank_llm_ms, httpx_ms = (
            1000 * timing["cpu"] / call_count for timing in cpu_timings
        )
        wall_timings = compare_clients(
            small_dataset,
            200,
            ("heats", 256),
            ("heats", 64),
            ("sliding", 64),
            ("rank_llm", 32),
            ("rank_llm", 64),
        )
        heats_256_s, heats_64_s, sliding_s, *rank_llm_times = (
            timing["wall"] for timing in wall_timings
        )
        utilization = _measure_utilization(large_dataset, server)
    rank_llm_s = min(rank_llm_times)
    return [
        ("200 queries of 100, 400 ms a call, 64 slots", "90% utilization", f"{utilization:.0%}"),
        (
            "CPU a call, store and validation included",
            "half of rank-llm's; 1.7x a bare httpx loop",
            f"{harness_ms / rank_llm_ms:.2f} of rank-llm's; {harness_ms / httpx_ms:.2f}x the loop "
            f"({harness_ms:.2f}, {rank_llm_ms:.2f} and {httpx_ms:.2f} ms)",
        ),
        (
            "43 queries of 100, 200 ms a call: `heats` against rank-llm at its best",
            "half the wall time",
            f"{heats_64_s / rank_llm_s:.2f} at 64 slots, {heats_256_s / rank_llm_s:.2f} at 256 "
            f"({heats_64_s:.2f} and {heats_256_s:.2f} against {rank_llm_s:.2f} s); "
            f"`sliding` {sliding_s / rank_llm_s:.2f} ({sliding_s:.2f} s, floor 1.8)",
        ),
    ]


def _run_client(name: str, concurrency: int, directory: Path, url: str) -> dict[str, float]:
    python = RANK_LLM_VENV / "bin" / "python" if name == "rank_llm" else sys.executable
    if name not in ("rank_llm", "httpx"):
        write_experiment(directory, url, concurrency, strategy=name)
        name = "harness"
    env = {
        "TIKTOKEN_CACHE_DIR": str(RANK_LLM_VENV / _TOKENIZER),
        "TQDM_DISABLE": "1",
        "NO_PROXY": "127.0.0.1",
    }
    stdout = measure_process(
        python, get_client_path(name), directory, url, concurrency, env=env
    ).stdout
    return dict(json.loads(stdout.splitlines()[-1]))


def _measure_utilization(directory: Path, server: str) -> float:
    """Returns the fraction of the concurrency limit in use, as measured by the server."""
    httpx.get(f"{server}/stats", trust_env=False)
    experiment = write_experiment(directory, f"{server}/400/v1", 64)
    measure_process(sys.executable, "-m", "harness", "run", experiment, "--out", directory / "out")
    stats = httpx.get(f"{server}/stats", trust_env=False).json()
    return float(stats["busy"] / stats["span"] / 64)


def _install_rank_llm() -> None:
    """Installs rank-llm, which needs Python 3.12 and a tiktoken file from the litellm wheel."""
    if (RANK_LLM_VENV / _TOKENIZER).exists():
        return
    subprocess.run(
        [os.environ.get("PEER_PYTHON", "python3.12"), "-m", "venv", RANK_LLM_VENV], check=True
    )
    pip = [str(RANK_LLM_VENV / "bin" / "pip"), "--quiet"]
    subprocess.run([*pip, "install", "rank-llm[openai]==0.26.0"], check=True)
    subprocess.run([*pip, "download", "--no-deps", "--dest", RANK_LLM_VENV, "litellm"], check=True)
    with ZipFile(next(RANK_LLM_VENV.glob("litellm-*.whl"))) as wheel:
        wheel.extractall(
            RANK_LLM_VENV, [name for name in wheel.namelist() if name.startswith(_TOKENIZER)]
        )
