"""The CPU time of each command against that of the last release, on the same inputs."""

import shlex
import subprocess
import tarfile
from contextlib import chdir
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.commands import RELEASED_FEATURES, write_inputs
from benchmarks.process import HARNESS_COMMAND, ResultRow, measure_process
from benchmarks.server import start_server

_RELEASE_COMMIT = "dd2afc2"
_ROOT = Path(__file__).parents[1]


def run_benchmark(quick: bool) -> list[ResultRow]:
    query_count, rounds = (20, 1) if quick else (300, 2)
    with TemporaryDirectory() as temporary_directory, start_server() as server:
        release = Path(temporary_directory, "release")
        archive = subprocess.check_output(["git", "archive", _RELEASE_COMMIT], cwd=_ROOT)
        with tarfile.open(fileobj=BytesIO(archive)) as files:
            files.extractall(release)
        directories = {_ROOT: release.with_name("now"), release: release.with_name("before")}
        for directory in directories.values():
            write_inputs(directory, query_count, server)
        return [
            (name, f"1x {_RELEASE_COMMIT}", _compare_command(arguments, directories, rounds))
            for name, (arguments, _) in RELEASED_FEATURES.items()
        ]


def _compare_command(arguments: str, directories: dict[Path, Path], rounds: int) -> str:
    """`directories` has a working directory for each source tree. Round 0 fills its store."""

    def measure_cpu_s(source: Path) -> float:
        with chdir(directories[source]):
            command = *HARNESS_COMMAND, *shlex.split(arguments)
            return measure_process(*command, env={"PYTHONPATH": str(source)}).cpu_s

    _, *times = (list(map(measure_cpu_s, directories)) for _ in range(rounds + 1))
    current_s, release_s = map(min, zip(*times, strict=True))
    return f"{current_s / release_s:.2f}x ({current_s:.2f} and {release_s:.2f} s)"
