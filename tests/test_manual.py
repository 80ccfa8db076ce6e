"""Runs every code block of the README and the manual, with `mock_llm` as the model server."""

import json
import random
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pandas as pd
import pytest

import harness
from harness._utils.imports import get_bundled_path
from harness.testing import perfect_judge
from helpers import run_cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# By page, the languages whose blocks need a different setup and are all run by another test.
TESTED_ELSEWHERE = {
    "cheaper-and-faster": {"sh", "toml", "python"},  # tests/results/test_export.py
    "testing": {"python"},  # tests/testing/test_docs.py
    "click-logs": {"sh", "toml", "python"},  # tests/clicks/test_command.py
    "real-traffic": {"sh", "toml"},  # tests/experiment/test_shadow_log.py
    "without-judgments": {"sh", "toml"},  # tests/labeling/test_guide.py
}
REQUIRED_MODULES = {"online": "sklearn"}  # by page
LOOPBACK_URL = re.compile(r"http://(127\.0\.0\.1|localhost):\d+")
EXPERIMENT_PATH = Path("experiment.toml")


def read_code_blocks(page):
    """Returns (language, source) pairs. A `text` block is output, or is not runnable in a test."""
    pattern = r"^ *(`{3,}|~{3,}) *(\S*)[^\n]*\n(.*?)^ *\1"
    excluded_languages = {"text", *TESTED_ELSEWHERE.get(page.stem, ())}
    return [
        (language, textwrap.dedent(source))
        for _, language, source in re.findall(pattern, page.read_text("utf-8"), re.S | re.M)
        if language not in excluded_languages
    ]


def read_readme_experiment(mock_llm):
    source = next(source for language, source in read_code_blocks(PAGES[0]) if language == "toml")
    return LOOPBACK_URL.sub(mock_llm.url, source)


def run_toml_block(source, mock_llm):
    """A block without `dataset` is a fragment, and is merged into the README's experiment."""
    experiment = tomllib.loads(source)
    is_fragment = not experiment.keys() & {"dataset", "datasets"}
    if is_fragment:
        fragment, experiment = experiment, tomllib.loads(read_readme_experiment(mock_llm))
        for backend in experiment["backends"].values():
            backend["price"] = {"input": 0}  # `limits.max_usd` requires a known price
        for key, value in fragment.items():
            experiment[key] = experiment.get(key, {}) | value if isinstance(value, dict) else value
    is_local = all(
        backend.get("base_url", "").startswith(mock_llm.url) or ":" in backend.get("api", "")
        for backend in experiment.get("backends", {}).values()
    )
    if not is_local:  # a dry run validates it without sending a request
        assert harness.plan(experiment, limit=3).parts
        return
    result = harness.run(experiment, limit=3)
    assert result.complete
    assert result.passed or "gates" in experiment
    if not is_fragment:
        EXPERIMENT_PATH.write_text(source, "utf-8")  # for the page's subsequent commands


def run_shell_block(source, mock_llm):
    # The mock is not a model, so a quality gate may fail.
    has_gates = "gates" in tomllib.loads(EXPERIMENT_PATH.read_text("utf-8"))
    for line in source.replace("\\\n", " ").splitlines():
        match shlex.split(line, comments=True):
            case ["rerank-harness", *arguments]:
                exit_code, _, stderr = run_cli(*arguments, is_verbose=False)
                assert exit_code in ((0, 1) if has_gates else (0,)), (line, stderr)
            case ["python", *arguments]:
                subprocess.run([sys.executable, *arguments], check=True)
            case [program, *_]:
                pytest.fail(f"run_shell_block does not support the program {program!r}")


def run_python_block(source, mock_llm):
    """A block whose first line is `# NAME.py` is also saved, so that later blocks can import it."""
    if match := re.match(r"# (\w+\.py)\b", source):
        Path(match[1]).write_text(source, "utf-8")
    exec(source, {})


def run_jinja_block(source, mock_llm):
    Path("custom.j2").write_text(source, "utf-8")
    ranking = harness.rerank("a", ["b", "a"], mock_llm.backend(), prompt="custom.j2")
    assert (ranking.order, ranking.fell_back) == (["1", "0"], False)


def validate_jsonl_block(source, mock_llm):
    assert all(isinstance(json.loads(line), dict) for line in source.splitlines())


BLOCK_RUNNERS = {
    "toml": run_toml_block,
    "sh": run_shell_block,
    "python": run_python_block,
    "jinja": run_jinja_block,
    "jsonl": validate_jsonl_block,
}


def write_ratings_file():
    ratings = pd.read_csv("my-data/qrels.txt", sep="\t")
    ratings["Verdict"] = ratings.pop("score").map({0: "Irrelevant", 1: "Partial"}).fillna("Exact")
    ratings.assign(rater="Zoë").to_csv("ratings.csv", index=False, encoding="cp1252")


def write_feed_files():
    Path("items.csv").write_text("item_id,title\n01,Sourdough\n02,Rye bread\n03,Bike repair\n")
    events = ["ann,01,2026-02-10", "bob,01,2026-02-26", "bob,02,2026-02-27", "ann,02,2026-03-02"]
    Path("interactions.csv").write_text("\n".join(["user_id,item_id,timestamp", *events]))


def write_online_logs():
    """Simulates the service that docs/advanced/online.md describes."""
    rng, tables = random.Random(0), {"users": [], "interleaved": [], "shown": [], "events": []}
    features = {f"d{index}": {"quality": index / 30} for index in range(30)}
    explorer = harness.Explorer(share=0.1, swap_share=0.2, page_size=5, seed=0)
    for index in range(3000):
        user = {"user_id": index, "arm": ("control", "treatment")[index % 2]}
        tables["users"].append(user | {"converted": rng.random() < 0.2, "latency_ms": rng.random()})
        request = {"user_id": index, "query": "lamp", "timestamp": "2026-03-14T09:30:00Z"}
        page = explorer.build_page("lamp", list(features)[::-1], features)
        rows = page.build_impressions(request_id=f"shown{index}", **request)
        tables["shown"] += [row | features[row["document_id"]] for row in rows]
        merged = harness.interleave(["d9", "d20"], ["d20", "d9"], seed=index)
        tables["interleaved"] += [
            request | {"request_id": index, "position": rank, "document_id": document, "team": team}
            for rank, (document, team) in enumerate(merged, 1)
        ]
    for event_id, row in enumerate(tables["shown"] + tables["interleaved"]):
        row["click"] = rng.random() < features[row["document_id"]]["quality"] / row["position"]
        if row["click"]:
            tables["events"].append(row | {"event_id": event_id, "event": "click"})
    tables["actions"] = [row | {"target": 1 / 25} for row in tables["shown"] if row["explored"]]
    for name, rows in tables.items():
        pd.DataFrame(rows).to_csv(f"{name}.csv", index=False)


FILE_WRITERS_BY_PAGE = {
    "data": write_ratings_file,
    "feeds": write_feed_files,
    "online": write_online_logs,
}


@pytest.fixture
def example_files(mock_llm):
    """The files that the examples assume to exist."""
    dataset_directory = get_bundled_path("datasets") / "portal"
    shutil.copytree(dataset_directory, "my-data", ignore=shutil.ignore_patterns("qrels"))
    shutil.copy(dataset_directory / "qrels/test.tsv", "my-data/qrels.txt")
    harness.run({"dataset": {"path": "my-data"}}, "first")
    for name in ("first-stage.trec", "production.trec"):
        shutil.copy("first/runs/candidates.trec", name)
    EXPERIMENT_PATH.write_text(read_readme_experiment(mock_llm), "utf-8")
    case_blocks = read_code_blocks(ROOT / "docs/adversarial.md")
    cases = "".join(source for language, source in case_blocks if language == "jsonl")
    Path("my-cases.jsonl").write_text(cases, "utf-8")


def create_page_parameter(page):
    module = REQUIRED_MODULES.get(page.stem)
    return pytest.param(page, id=page.stem, marks=[pytest.mark.requires(module)] if module else [])


@pytest.mark.parametrize("page", [create_page_parameter(p) for p in PAGES if read_code_blocks(p)])
def test_code_blocks_run_in_page_order(page, example_files, mock_llm):
    mock_llm.judge = perfect_judge()
    if write_files := FILE_WRITERS_BY_PAGE.get(page.stem):
        write_files()
    for language, source in read_code_blocks(page):
        assert language in BLOCK_RUNNERS, f"no runner for a block with language {language!r}"
        BLOCK_RUNNERS[language](LOOPBACK_URL.sub(mock_llm.url, source), mock_llm)


def read_links(page):
    """Returns the (path, anchor) pair of each relative link."""
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose)


def test_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {ROOT / path for path, _ in read_links(PAGES[0])}


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("datasets/*/README.md"))],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_link_targets_and_anchors_exist(page):
    for path, anchor in read_links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
