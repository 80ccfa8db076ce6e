"""Every command and its Python call, in a new process, on a small input and on a large one."""

import json
import shlex
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.click_simulator import generate_result_pages, simulate_logs
from benchmarks.data import write_dataset, write_experiment
from benchmarks.feeds import write_feed
from benchmarks.process import HARNESS_COMMAND, ResultRow, measure_fastest, measure_process
from benchmarks.server import start_server
from benchmarks.shadow_log import write_shadow_log

_ROWS_PER_QUERY = 1000  # the size of the logs and tables, relative to the dataset
_SIMULATED = (
    'dataset.path = "."\ncandidates = { run = "first.trec", depth = 20 }\n'
    'backends.model.api = "simulated"\nsystems.llm.kind = "llm"\n'
)
_EXPERIMENTS = {
    "early-stopping": _SIMULATED + "systems.llm.depth = [5, 20]\ndecision.early_stopping = true",
    "judge": _SIMULATED + 'judge.backend = "model"',
    "probes": _SIMULATED + "order.queries = 40\nadversarial.queries = 40",
}
_GROUPWISE = _SIMULATED + 'systems.llm.strategy = "groupwise"\n'
_NEW_EXPERIMENTS = {
    "groupwise": _GROUPWISE,
    "cut-off": _GROUPWISE + "cutoff.min_recall = 0.9",
    "passages": _GROUPWISE
    + 'systems.llm.snippet_words = 20\nsystems.llm.passages = ["lexical", "all"]',
    "chunks": _SIMULATED.replace('"."', '"chunks"') + 'dataset.parent_field = "parent"',
}
_LOGS = "--impressions impressions.csv --outcomes outcomes.csv"
# Each feature's command and Python call. The calls of `run` are stored before it is timed.
RELEASED_FEATURES = {
    "`run --dry-run`": ("run experiment.toml --dry-run", "plan('experiment.toml')"),
    "`run`": ("run experiment.toml --out out", "run('experiment.toml', 'out')"),
    **{
        f"`run`, {name}": (f"run {name}.toml --out {name}", f"run('{name}.toml', '{name}')")
        for name in _EXPERIMENTS
    },
    "`run`, feed": ("run feed/experiment.toml --out f", "run('feed/experiment.toml', 'f')"),
    "`report`": ("report out", "load('out').table"),
    "`show`": ("show out 1", "load('out')"),
    "`compare`": ("compare out judge probes", "compare('out', 'judge', 'probes').table"),
    "`score`": ("score --qrels qrels.txt first.trec", "score('qrels.txt', 'first.trec').means"),
    "`judgments`": (f"judgments {_LOGS} --out j", "judgments('impressions.csv', 'outcomes.csv')"),
    "`ab analyze`": (
        "ab analyze users.csv --metric clicks",
        "analyze_ab_test('users.csv', metrics=['clicks'])",
    ),
    "`explore off-policy`": (
        "explore off-policy users.csv --reward clicks --propensity propensity --uniform 4",
        "estimate_off_policy('users.csv', reward='clicks', propensity='propensity', uniform=4)",
    ),
}
_FEATURES = RELEASED_FEATURES | {
    **{
        f"`run`, {name}": (f"run {name}.toml --out {name}", f"run('{name}.toml', '{name}')")
        for name in (*_NEW_EXPERIMENTS, "generated-queries")
    },
    "`run`, shadow log": (
        "run shadow/experiment.toml --limit 200 --out s",
        "run('shadow/experiment.toml', 's', limit=200)",
    ),
    "`run --holdout`": (
        "run holdout.toml --holdout --out h",
        "run('holdout.toml', 'h', holdout=True)",
    ),
    "`run --against`": (
        "run experiment.toml --against out --out a",
        "run('experiment.toml', 'a', against='out')",
    ),
    "`show --worst`": ("show out --worst 10", "load('out').find_worst_queries()"),
    "`export`": (
        "export groupwise --system llm --out scores.jsonl",
        "export('groupwise', 'llm', 'scores.jsonl')",
    ),
}


def run_benchmark(quick: bool) -> list[ResultRow]:
    sizes = (20,) if quick else (43, 1000)
    times: dict[str, list[str]] = {name: [] for name in _FEATURES}
    with TemporaryDirectory() as temporary_directory, start_server() as server:
        for query_count in sizes:
            directory = Path(temporary_directory, str(query_count))
            write_inputs(directory, query_count, server)
            with chdir(directory):
                measure_process(*HARNESS_COMMAND, "run", "experiment.toml", "--out", "out")
                for name, (arguments, call) in _FEATURES.items():
                    command = [*HARNESS_COMMAND, *shlex.split(arguments)]
                    python = [sys.executable, "-c", f"import harness; harness.{call}"]
                    cli_s, python_s = (measure_process(*c).wall_s for c in (command, python))
                    times[name].append(f"{cli_s:.1f} s, {python_s:.1f} s")
        with chdir(Path(temporary_directory, str(sizes[0]))):
            rows = _measure_startup()
    target = f"command, Python; {' and '.join(f'{size:,}' for size in sizes)} queries"
    return rows + [(name, target, "; ".join(values)) for name, values in times.items()]


def _measure_startup() -> list[ResultRow]:
    imports = [sys.executable, "-c", "import httpx, pydantic, jinja2, tenacity"]
    commands = [[*HARNESS_COMMAND, *arguments] for arguments in (["show", "out", "1"], ["--help"])]
    imports_s, show_s, help_s = (m.wall_s for m in measure_fastest([imports, *commands], 7))
    demo = measure_process(*HARNESS_COMMAND, "demo", "--simulated", "--out", "demo")
    show_ratio = f"{show_s / imports_s:.2f}x ({show_s:.2f} and {imports_s:.2f} s)"
    return [
        ("`show`", "2x importing httpx, pydantic, jinja2 and tenacity", show_ratio),
        ("`--help`", "0.3 s", f"{help_s:.2f} s"),
        ("`demo --simulated`", "10 s", f"{demo.wall_s:.1f} s"),
    ]


def write_inputs(directory: Path, query_count: int, server: str) -> None:
    write_dataset(directory, query_count, 100 + 10 * query_count)
    write_experiment(directory, f"{server}/0/v1", 64)
    experiments = {
        **_EXPERIMENTS,
        **_NEW_EXPERIMENTS,
        "holdout": _SIMULATED + "dataset.holdout = 0.5",
        "generated-queries": _SIMULATED.replace('run = "first.trec", ', "")
        + 'judge.backend = "model"\nquery_generation.backend = "model"\n'
        + f"query_generation.queries = {query_count}",
    }
    for name, text in experiments.items():
        (directory / f"{name}.toml").write_text(text)
    row_count, rng = query_count * _ROWS_PER_QUERY, np.random.default_rng(0)
    (directory / "feed").mkdir()
    write_feed(directory / "feed", row_count)
    _write_chunks(directory)
    write_shadow_log(directory / "shadow", row_count // 10)
    logs = simulate_logs(generate_result_pages(query_count), row_count // 10)
    users = {
        "user_id": np.arange(row_count),
        "arm": rng.choice(["control", "treatment"], row_count),
        "clicks": rng.poisson(1, row_count),
        "propensity": 0.25,
    }
    for name, table in zip(("impressions", "outcomes", "users"), (*logs, users), strict=True):
        pd.DataFrame(table).to_csv(directory / f"{name}.csv", index=False)


def _write_chunks(directory: Path) -> None:
    """Copies the dataset to `chunks/`, where four documents are the chunks of one parent."""
    (target := directory / "chunks").mkdir()
    (directory / "queries.jsonl").copy_into(target)
    with (directory / "corpus.jsonl").open() as source, (target / "corpus.jsonl").open("w") as file:
        for record in map(json.loads, source):
            print(json.dumps(record | {"parent": f"p{int(record['_id']) // 4}"}), file=file)
    qrels = pd.read_csv(directory / "qrels.txt", sep=" ", names=["query", "q0", "id", "grade"])
    qrels["id"] = "p" + (qrels["id"] // 4).astype(str)
    qrels.drop_duplicates(["query", "id"]).to_csv(
        target / "qrels.txt", sep=" ", header=False, index=False
    )
