"""Held-out queries: the split, what stays hidden, training, and the store's count of systems."""

import gzip
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import harness
from harness.backends.salvage import recover_store
from harness.core import InputError
from harness.data.loading import load_dataset
from harness.data.settings import DatasetSettings
from harness.testing import perfect_judge
from helpers import run_cli, run_toml, write_data


def reverse_order(query, snippets):
    return snippets[::-1]


def create_experiment(holdout=0.3, **system):
    write_data(queries=40, depth=4)
    return {
        "dataset": {"path": ".", "holdout": holdout},
        "candidates": {"run": "first.trec", "depth": 4},
        "systems": {"mine": {"kind": "python", "function": reverse_order, **system}},
    }


def get_ids(result):
    return {record.id for record in result.records}


def load_held_out_texts(texts, share=0.3, seed=0):
    queries = [{"id": f"{seed}-{index}", "text": text} for index, text in enumerate(texts)]
    settings = DatasetSettings(queries=queries, holdout=share)
    return [query.text for query in load_dataset(settings, seed=seed, holdout=True).queries]


def test_split_depends_only_on_the_case_folded_text():
    texts = [f"straße {index}" for index in range(2000)]
    held_out = load_held_out_texts(texts)
    assert len(held_out) == pytest.approx(600, abs=62)  # three standard errors
    variants = [text.upper().replace(" ", "  ") for text in texts]
    both = load_held_out_texts([*variants, "added", *texts], seed=7)
    expected = [text.upper().replace(" ", "  ") for text in held_out] + held_out
    assert [text for text in both if text != "added"] == expected
    assert set(held_out) < set(load_held_out_texts(texts, 0.5))


def test_sides_partition_the_queries_before_the_limit():
    experiment = create_experiment()
    tuning, held_out = harness.run(experiment), harness.run(experiment, holdout=True)
    assert get_ids(tuning) ^ get_ids(held_out) == {f"q{index}" for index in range(40)}
    assert tuning.summary["dataset"]["held_out_queries"] == len(held_out.records)
    for result, is_holdout in (tuning, False), (held_out, True):
        sample = get_ids(harness.run(experiment, limit=5, holdout=is_holdout))
        assert len(sample) == 5 and sample < get_ids(result)
        assert result.summary["decision"]["provisional"] is not is_holdout
        assert ("provisional" in result.verdict) is not is_holdout


def test_no_call_or_file_has_a_held_out_query(mock_llm):
    mock_llm.judge = perfect_judge()
    experiment = create_experiment() | {"backends": {"b": mock_llm.backend()}}
    experiment |= {"systems": {"llm": {"kind": "llm"}}, "judge": {"backend": "b"}}
    hidden_ids = get_ids(harness.run(create_experiment(), holdout=True))
    assert harness.plan(experiment).queries == 40 - len(hidden_ids)
    harness.run(experiment, "out")
    texts = [call.prompt for call in mock_llm.calls]
    for path in Path("out").rglob("*.*"):
        content = path.read_bytes()
        texts.append((gzip.decompress(content) if path.suffix == ".gz" else content).decode())
    numbers = set(re.findall(r"\bq(\d+)d\d|\bquery (\d+)", " ".join(texts)))
    assert {f"q{a or b}" for a, b in numbers} == {f"q{index}" for index in range(40)} - hidden_ids
    assert run_cli("show", "out", min(hidden_ids)).status == 2


def test_search_engine_gets_only_the_queries_of_one_side():
    searched_texts = set()

    def search_documents(query_text, depth):
        searched_texts.add(query_text)
        return [{"id": f"q{query_text.split()[1]}d{index}", "text": "text"} for index in range(4)]

    experiment = create_experiment() | {"candidates": {"function": search_documents, "depth": 4}}
    for is_holdout in False, True:
        searched_texts.clear()
        result = harness.run(experiment, "out", holdout=is_holdout)
        assert searched_texts == {record.text for record in result.records}


def test_each_result_survives_a_run_on_the_other_side():
    toml = write_data(queries=20, depth=4).replace("[dataset]", "[dataset]\nholdout = 0.4")
    assert "out/holdout/report.html" in run_toml(toml, "--holdout")[0].out
    held_out_summary = Path("out/holdout/summary.json").read_bytes()
    query_id = min(get_ids(harness.load("out/holdout")))
    assert f"text {query_id}d0" in run_cli("show", "out/holdout", query_id).out
    assert f"text {query_id}d0" in Path("out/holdout/report.html").read_text()
    corpus = Path("corpus.jsonl")
    corpus.write_text(corpus.read_text().replace(f'"text {query_id}d0', '"withdrawn'))

    _, summary = run_toml(toml)
    assert Path("out/holdout/summary.json").read_bytes() == held_out_summary
    assert f"text {query_id}d0" not in Path("out/holdout/report.html").read_text()
    assert list(harness.compare("out")["results"]) == ["out"]
    assert run_toml(toml, "--holdout", "--against", "out")[1] == summary
    assert harness.load("out/holdout").summary["earlier_run"]["name"] == "out/holdout"


@pytest.mark.parametrize(
    ("share", "message"),
    [(0, "--holdout needs"), (1e-9, "0 of 40"), (1 - 1e-9, "40 of 40"), (1, "less than 1")],
)
def test_invalid_split_is_refused(share, message):
    with pytest.raises(InputError, match=message):
        harness.run(create_experiment(share), holdout=True)


def test_store_counts_the_different_systems_that_ranked_held_out_queries():
    def count_systems(experiment, **options):
        result = harness.run(experiment, holdout=True, **options)
        count = result.summary["holdout"]["earlier_systems"]
        assert f"has seen {count} different system" in " ".join(result.summary["notes"])
        return count

    experiment = create_experiment()
    harness.run(create_experiment(depth=2))
    harness.plan(experiment, holdout=True)
    assert count_systems(experiment) == 0
    renamed = experiment | {"systems": {"renamed": experiment["systems"]["mine"]}}
    assert [count_systems(renamed, limit=3), count_systems(experiment)] == [1, 1]
    harness.run(create_experiment(0, depth=3))
    assert count_systems(experiment) == 2
    for function in (lambda _, snippets: snippets), (lambda _, snippets: snippets[::-1]):
        harness.run(create_experiment(function=function), holdout=True)  # equal settings
    assert count_systems(experiment) == 4

    recover_store(Path(".harness/calls.sqlite"), Path("new.sqlite"))
    assert count_systems(experiment, store="new.sqlite") == 4
    with closing(sqlite3.connect("new.sqlite")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)


def test_replies_of_a_release_without_evaluations_count_as_a_system(mock_llm):
    mock_llm.judge = perfect_judge()
    experiment = create_experiment() | {"backends": {"b": mock_llm.backend()}}
    experiment["systems"] = {"llm": {"kind": "llm"}}
    assert harness.run(experiment, holdout=True).summary["holdout"]["earlier_systems"] == 0
    with closing(sqlite3.connect(".harness/calls.sqlite")) as database:
        database.execute("DROP TABLE evaluations")
    assert harness.run(experiment, holdout=True).summary["holdout"]["earlier_systems"] == 1


def test_learned_ranker_never_trains_on_held_out_labels(caplog):
    experiment = create_experiment() | {"systems": {"mine": {"kind": "ranknet"}}}
    hidden_ids = get_ids(harness.run(experiment | {"systems": {}}, holdout=True))
    # The last candidate is the relevant one, except in the held-out queries.
    write_data(
        queries=40, depth=4, grade=lambda q, d: int(d == (0 if f"q{q}" in hidden_ids else 3))
    )
    results = [harness.run(experiment, "out", holdout=holdout) for holdout in (False, True)]
    assert [r.summary["systems"]["mine"]["metrics"]["RR@10"] for r in results] == [1, 0.25]
    for result, is_provisional in zip(results, (True, False), strict=True):
        caplog.clear()
        with harness.Reranker.from_result(result.directory, "mine", deadline_ms=5000) as reranker:
            assert reranker.rerank("query", ["a", "b", "c", "d"]).order[0] == "3"
        assert ("provisional" in caplog.text) is is_provisional


def test_feed_is_split_by_user():
    def load_users(**settings):
        feed = DatasetSettings(name="feed", **settings)
        return {user.id for user in load_dataset(feed, holdout="holdout" in settings).queries}

    held_out = load_users(holdout=0.3)
    assert held_out == load_users(holdout=0.3, history_items=1)
    assert len(held_out) / len(load_users()) == pytest.approx(0.3, abs=0.1)
