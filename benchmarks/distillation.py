"""Distils a recorded reranker on SciFact with the guide's script, and evaluates the student."""

import os
import random
import re
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import harness
from benchmarks.process import ResultRow
from harness.results.result import Result

GUIDE = Path(__file__).parents[1] / "docs/guides/cheaper-and-faster.md"
TEACHER = "cohere-pro"
STARTING_MODEL = "cross-encoder/ms-marco-TinyBERT-L2-v2"
METRIC = "nDCG@10"
DEPTH = 30
RESAMPLE_COUNT = 10_000


def train_student(directory: Path) -> None:
    """Reads `train.jsonl` in `directory`, and writes `student` there."""
    [script] = re.findall(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL)
    command = [sys.executable, "-c", textwrap.dedent(script), STARTING_MODEL]
    subprocess.run(command, cwd=directory, stdout=sys.stderr, check=True)


def evaluate_student(data: Path, directory: Path, limit: int | None) -> pd.DataFrame:
    """Trains on a seeded half of the queries. Returns each system's metric on each of the rest."""
    recorded = data / "recorded-rerankers/scifact"
    table = pd.read_csv(recorded / "scores.csv.gz", dtype={"query_id": str, "document_id": str})
    pairs = table[["query_id", "document_id"]]
    lines = (recorded / "queries.jsonl").read_text("utf-8").splitlines(keepends=True)
    random.Random(0).shuffle(lines)

    def run_experiment(name: str, query_lines: list[str], **systems: object) -> Result:
        queries = directory / f"{name}.jsonl"
        queries.write_text("".join(query_lines), "utf-8")
        teacher = {"kind": "run", "path": pairs.assign(score=table[TEACHER])}
        experiment = {
            "dataset": {"path": data / "scifact", "queries": queries},
            "metrics": [METRIC],
            "candidates": {"run": pairs.assign(score=-table["rank"]), "depth": DEPTH},
            "systems": {"teacher": teacher, **systems},
        }
        return harness.run(experiment, limit=limit, store=directory / "store.sqlite")

    harness.export(run_experiment("training", lines[::2]), "teacher", directory / "train.jsonl")
    train_student(directory)
    result = run_experiment(
        "held-out",
        lines[1::2],
        untrained={"kind": "cross-encoder", "model": STARTING_MODEL},
        student={"kind": "cross-encoder", "model": str(directory / "student")},
    )
    return result.per_query.pivot(index="query_id", columns="system", values=METRIC)


def summarize_gains(values: pd.DataFrame) -> Iterator[ResultRow]:
    """The intervals are percentiles of a bootstrap over the queries, paired across systems."""
    rows = np.random.default_rng(0).integers(len(values), size=(RESAMPLE_COUNT, len(values)))
    means = pd.DataFrame(values.to_numpy()[rows].mean(axis=1), columns=values.columns)

    def describe_estimate(expression: str, format_spec: str) -> str:
        [estimate] = values.mean().to_frame().T.eval(expression)
        lower, upper = means.eval(expression).quantile([0.025, 0.975])
        return f"{estimate:{format_spec}} ({lower:{format_spec}} to {upper:{format_spec}})"

    for system, reference in (
        ("teacher", "candidates"),
        ("untrained", "candidates"),
        ("student", "candidates"),
        ("student", "untrained"),
    ):
        gain = f"({system} - {reference})"
        share = describe_estimate(f"{gain} / (teacher - candidates)", ".0%")
        yield (
            f"Distillation, {system} against {reference}, {len(values)} held-out queries",
            "",
            f"{METRIC} {values[system].mean():.3f} against {values[reference].mean():.3f}: "
            f"{describe_estimate(gain, '+.3f')}, or {share} of the teacher's gain",
        )


def run_benchmark(quick: bool) -> Iterator[ResultRow]:
    if not (root := os.environ.get("HARNESS_TEST_DATA")):
        return
    with tempfile.TemporaryDirectory() as directory:
        values = evaluate_student(Path(root), Path(directory), 4 if quick else None)
    yield from summarize_gains(values)
