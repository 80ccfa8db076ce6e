"""Measures the time and memory of a command in a subprocess."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ResultRow = tuple[str, str, str]  # workload, target and measurement
HARNESS_COMMAND = (sys.executable, "-m", "harness")


class ProcessMeasurement(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float
    stdout: str


def measure_process(*command: object, env: dict[str, str] | None = None) -> ProcessMeasurement:
    start = time.perf_counter()
    arguments, environment = list(map(str, command)), os.environ | (env or {})
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=environment) as child:
        assert child.stdout
        stdout = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed:\n{stdout}")
    cpu_s = usage.ru_utime + usage.ru_stime
    return ProcessMeasurement(time.perf_counter() - start, cpu_s, usage.ru_maxrss / 1024, stdout)


def measure_fastest(commands: Sequence[Sequence[object]], rounds: int) -> list[ProcessMeasurement]:
    """Interleaves the commands, so that a load spike does not bias only one of them."""
    measurements = [[measure_process(*command) for command in commands] for _ in range(rounds)]
    return [min(runs, key=lambda run: run.wall_s) for runs in zip(*measurements, strict=True)]


def get_client_path(name: str) -> Path:
    return Path(__file__).parent / "clients" / f"{name}_client.py"
