"""Commands load only the slow libraries that they need."""

import subprocess
import sys
from pathlib import Path

import pytest

from helpers import run_toml, write_data


def run_and_list_modules(statement):
    """The output of `statement` in a new process, and the modules that it loaded."""
    source = f"import sys, harness.cli; {statement}; print(*sys.modules, file=sys.stderr)"
    process = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout, set(process.stderr.split())


def test_show_needs_neither_pandas_nor_the_judgments():
    run_toml(write_data())
    Path("qrels.txt").write_text("no longer a table")
    stdout, modules = run_and_list_modules("harness.cli.main(['show', 'out', 'q0'])")
    assert "text q0d9 grade 2" in stdout
    assert not modules & {"numpy", "pandas", "scipy", "matplotlib"}


def test_run_without_an_output_directory_needs_no_matplotlib():
    Path("experiment.toml").write_text(write_data())
    stdout, modules = run_and_list_modules("print(harness.run('experiment.toml').complete)")
    assert (stdout, "matplotlib" in modules) == ("True\n", False)


def test_routing_curve_needs_no_scipy_stats():
    """It takes longer to import than a rerun of stored scores takes to compute."""
    system = '[systems.s]\nkind = "bm25"\ndeadline_ms = 60_000\n'
    Path("experiment.toml").write_text(write_data(queries=20) + system)
    _, modules = run_and_list_modules("harness.run('experiment.toml')")
    assert "harness.statistics.routing" in modules
    assert "scipy.stats" not in modules


def test_score_loads_no_ranker_and_no_summary():
    Path("qrels.txt").write_text("q 0 d 1\n")
    Path("run.trec").write_text("q Q0 d 1 1.0 run\n")
    arguments = ["score", "--qrels", "qrels.txt", "run.trec"]
    stdout, modules = run_and_list_modules(f"harness.cli.main({arguments})")
    assert "1.0000" in stdout
    assert not modules & {"harness.backends", "harness.rankers", "harness.analysis.summary"}


def test_file_that_user_code_leaves_open_is_flushed_at_exit():
    Path("mine.py").write_text(
        "log = open('log.txt', 'w')\n"
        "def rank(query, snippets):\n"
        "    log.write('called')\n"
        "    return [snippet.id for snippet in snippets]\n"
    )
    system = '[systems.mine]\nkind = "python"\nfunction = "mine:rank"\n'
    Path("experiment.toml").write_text(write_data() + system)
    command = [sys.executable, "-m", "harness", "run", "experiment.toml", "--out", "out"]
    subprocess.run(command, capture_output=True, check=True)
    assert Path("log.txt").read_text().startswith("called")


@pytest.mark.parametrize(
    "call", ["import_optional('json', 'local')", "load_object('json:load', '.')"]
)
def test_foreign_code_gets_the_collections_at_exit(call):
    script = f"""
import atexit, gc
from harness._utils.imports import import_optional, load_object
atexit.register(lambda: print(gc.get_freeze_count()))
atexit.register(gc.freeze)
{call}
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0\n"
