"""First stages, learned rankers, prompts and the summary of a feed."""

import math
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import harness
from feed_data import (
    BUNDLED_SPLIT_TIME,
    FEED_DIRECTORY,
    SPLIT_TIME,
    create_dataset_table,
    create_events,
    create_items,
    get_orders,
    run_feed,
)
from harness.core import InputError
from harness.rankers.learned.training import RankNetSettings
from harness.testing import perfect_judge
from helpers import run_cli


def create_clustered_feed():
    """Each of 90 users has 6 items of one of three clusters of 12. The last follows the split."""
    rng = random.Random(0)
    rows = [
        (f"u{user}", f"i{user % 3 * 12 + item}", SPLIT_TIME - 5 + index)
        for user in range(90)
        for index, item in enumerate(rng.sample(range(12), 6))
    ]
    return create_dataset_table(
        corpus=[{"id": f"i{item}", "text": f"item{item}"} for item in range(36)],
        interactions=pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"]),
    )


@pytest.mark.parametrize(
    ("candidates", "expected_order"),
    [({}, ["01", "03", "04", "02", "05"]), ({"window_days": 7}, ["03", "02", "01", "04", "05"])],
)
def test_popularity_counts_earlier_users_and_omits_seen_items(candidates, expected_order):
    orders = get_orders(run_feed(create_dataset_table(), candidates))
    assert orders["cy"] == expected_order
    assert orders["ann"] == [item for item in expected_order if item not in ("01", "03")]


@pytest.mark.parametrize("retriever", ["bm25", "matrix-factorization", "two-tower"])
def test_new_user_gets_popularity(retriever, mock_llm):
    candidates = {"retriever": retriever, "window_days": 7}
    candidates |= {"backend": "model"} if retriever == "two-tower" else {}
    result = run_feed(create_dataset_table(), candidates, backends={"model": mock_llm.backend()})
    assert get_orders(result)["cy"] == ["03", "02", "01", "04", "05"]
    assert "05" in get_orders(result)["bob"]  # a new item


def test_factorization_matches_dense_svd():
    dataset = create_clustered_feed()
    result = run_feed(dataset, {"retriever": "matrix-factorization", "factors": 5, "depth": 3})
    events = dataset["interactions"].query(f"timestamp < {SPLIT_TIME}")
    matrix = pd.crosstab(events["user_id"], events["item_id"])
    vectors = np.linalg.svd(matrix)[2][:5]
    scores = (matrix @ vectors.T @ vectors).set_axis(matrix.columns, axis=1).mask(matrix > 0)
    for user, order in get_orders(result).items():
        assert order == list(scores.loc[user].nlargest(3).index)


def test_factorization_selects_factor_count_by_validation():
    systems = {"svd": {"kind": "matrix-factorization"}}
    result = run_feed(create_clustered_feed(), systems=systems, metrics=["R@7"])
    summary = result.summary["systems"]["svd"]
    assert (summary["factors"], summary["metrics"]["R@7"]) == (3, 1)


def test_summary_has_slices_coverage_and_diversity():
    items = create_items(genres=["a|b", "a", "b|c", "d", "a"])
    dataset = create_dataset_table(corpus=items, diversity_field="genres")
    summary = run_feed(dataset, metrics=["nDCG@2"]).summary
    # The top 2 are 04, 02 for ann; 03, 04 for bob; 01, 03 for cy.
    system, discount = summary["systems"]["candidates"], 1 / math.log2(3)
    assert (system["coverage"], system["new_item_share"]) == (4 / 5, 0)
    assert system["diversity"] == pytest.approx((1 + 1 + 2 / 3) / 3)
    values = {
        (field, value): (group["queries"], group["systems"]["candidates"]["value"])
        for field, groups in summary["slices"].items()
        for value, group in groups.items()
        if field in ("user", "item")
    }
    assert values == {
        ("user", "returning"): (2, pytest.approx((discount / (1 + discount) + 1) / 2)),
        ("user", "new"): (1, 1),
        ("item", "known"): (3, pytest.approx((discount + 2) / 3)),
        ("item", "new"): (1, 0),
    }
    assert any("unobserved, not disliked" in note for note in summary["notes"])


@pytest.mark.parametrize(
    ("retriever", "kind"),
    [
        ("matrix-factorization", "ranknet"),
        ("bm25", "ranknet"),
        pytest.param("popularity", "lambdamart", marks=pytest.mark.requires("lightgbm")),
    ],
)
def test_later_events_change_no_ranking(retriever, kind):
    events = pd.read_csv(FEED_DIRECTORY / "simulated-events.csv", dtype=str)
    events = events[events["user_id"] < "u060"]
    is_later = events["timestamp"] >= BUNDLED_SPLIT_TIME
    changed_events = pd.concat(
        [
            events[is_later].assign(item_id="0001", timestamp=BUNDLED_SPLIT_TIME),
            events[is_later].assign(user_id=lambda frame: "a" + frame["user_id"], item_id="0000"),
            events[~is_later][::-1],
        ]
    )
    systems = {
        "recent": {"kind": "popularity", "window_days": 7},
        "svd": {"kind": "matrix-factorization"},
        "bm25": {"kind": "bm25"},
        "learned": {"kind": kind, "features": ["candidates", "recent", "svd", "bm25"]},
    }
    dataset = {"corpus": FEED_DIRECTORY / "items.csv", "split_time": BUNDLED_SPLIT_TIME}
    original, changed = (
        run_feed(dataset | {"interactions": log}, {"retriever": retriever}, systems=systems)
        for log in (events, changed_events)
    )
    assert get_orders(original, "learned") != get_orders(original)
    for system in ("candidates", *systems):
        expected, actual = get_orders(original, system), get_orders(changed, system)
        users = expected.keys() & actual.keys()  # a user who had seen 0001 is left out
        assert len(users) > len(expected) / 2
        assert all(actual[user] == expected[user] for user in users)


def test_learned_ranker_does_not_change_its_feature_system():
    systems = {"bm25": {"kind": "bm25"}, "learned": {"kind": "ranknet", "features": ["bm25"]}}
    dataset = {"name": "feed", "training_users": 3}
    alone, with_learned = (
        harness.run({"dataset": dataset, "systems": tables}, limit=10)
        for tables in ({"bm25": systems["bm25"]}, systems)
    )
    assert get_orders(alone, "bm25") == get_orders(with_learned, "bm25")


def test_served_rankers_match_the_evaluation_for_new_and_returning_users(mock_llm):
    mock_llm.judge, items = perfect_judge(), create_items()
    items.to_csv("items.csv", index=False)
    create_events().to_csv("events.csv", index=False)
    experiment = {
        "dataset": create_dataset_table(corpus="items.csv", interactions="events.csv"),
        "backends": {"chat": mock_llm.backend()},
        "systems": {"bm25": {"kind": "bm25"}, "llm": {"kind": "llm"}},
    }
    result, titles = harness.run(experiment, "out"), dict(items.to_numpy())
    histories = {"ann": "blue whale | red apple", "bob": "red apple", "cy": ""}
    call_count = len(mock_llm.calls)
    for system in experiment["systems"]:
        with harness.Reranker.from_result("out", system, deadline_ms=60_000) as reranker:
            orders = {
                user: reranker.rerank(histories[user], {item: titles[item] for item in ids}).order
                for user, ids in get_orders(result).items()
            }
        assert orders == get_orders(result, system)
    assert len(mock_llm.calls) - call_count == 2  # cy has no history


def test_learned_ranker_trains_once_on_earlier_split(monkeypatch):
    training_sets, fit_model = [], RankNetSettings.fit_model

    def record_training_set(settings, queries):
        training_sets.append([query.grades.tolist() for query in queries])
        return fit_model(settings, queries)

    monkeypatch.setattr(RankNetSettings, "fit_model", record_training_set)
    dataset = create_dataset_table(training_split_time=SPLIT_TIME - 3 * 86_400)
    run_feed(dataset, systems={"learned": {"kind": "ranknet"}})
    # Among 04, 05, 03 and 02, ann then chose 03, and dee chose 03 and 02.
    assert training_sets == [[[0, 0, 1, 0], [0, 0, 1, 1]]]


def test_dry_run_counts_calls_on_training_split(mock_llm):
    mock_llm.judge = perfect_judge()
    experiment = {
        "dataset": create_dataset_table(training_split_time=SPLIT_TIME - 3 * 86_400),
        "backends": {"model": mock_llm.backend()},
        "systems": {"llm": {"kind": "llm"}, "learned": {"kind": "ranknet", "features": ["llm"]}},
    }
    planned_count = harness.plan(experiment).parts["llm", "clean"].calls
    harness.run(experiment)
    assert planned_count == len(mock_llm.calls) == 3  # ann and dee have one earlier history


def test_learned_ranker_refuses_undated_counts_and_run_files():
    dataset = create_dataset_table(corpus=create_items(views=[5, 4, 3, 2, 1]))
    with pytest.raises(InputError, match="a leak: 'views'"):
        run_feed(dataset, systems={"learned": {"kind": "ranknet", "fields": ["views"]}})
    Path("first.trec").write_text("ann Q0 02 1 1 first\n")
    assert get_orders(run_feed(dataset, {"run": "first.trec"}))["ann"] == ["02"]
    with pytest.raises(InputError, match="cannot depend on the run file"):
        run_feed(dataset, {"run": "first.trec"}, systems={"learned": {"kind": "ranknet"}})


@pytest.mark.parametrize("field", ["avg_rating", "like_count", "numVotes", "plays"])
def test_learned_ranker_refuses_undated_engagement_fields(field):
    dataset = create_dataset_table(corpus=create_items(**{field: [5, 4, 3, 2, 1]}))
    with pytest.raises(InputError, match=f"a leak: '{field}'"):
        run_feed(dataset, systems={"learned": {"kind": "ranknet", "fields": [field]}})


def test_popularity_cutoff_is_read_in_the_dataset_timezone():
    """The split is at 22:13 UTC, which is 15:13 in Denver."""
    dataset = create_dataset_table(corpus=create_items(views=range(5)), timezone="America/Denver")
    system = {"kind": "ranknet", "popularity": ["views"], "popularity_before": "2023-11-14 18:00"}
    with pytest.raises(InputError, match="a leak: 'views'"):
        run_feed(dataset, systems={"learned": system})


def test_feed_systems_need_interactions():
    with pytest.raises(InputError, match="needs an interaction log"):
        run_feed({"name": "portal"}, {"retriever": "popularity"})


@pytest.mark.parametrize(
    ("settings", "prompt_name"),
    [({}, "history"), ({"top_n": 2}, "history"), ({"strategy": "pointwise"}, "history-pointwise")],
)
def test_llm_gets_history_prompt_and_skips_new_users(settings, prompt_name, mock_llm):
    mock_llm.judge = perfect_judge()
    systems, backends = {"llm": {"kind": "llm", **settings}}, {"model": mock_llm.backend()}
    result = run_feed(create_dataset_table(), systems=systems, backends=backends)
    assert result.summary["systems"]["llm"]["prompt"]["name"] == prompt_name
    assert {call.request.query for call in mock_llm.calls} == {
        "blue whale | red apple",
        "red apple",
    }
    assert get_orders(result, "llm")["cy"] == get_orders(result)["cy"]


def test_bundled_feed_runs_without_a_key():
    exit_code, stdout, _ = run_cli("demo", "--feed", "--out", "out")
    assert exit_code == 0
    assert "returning users" in stdout
    assert "Users, items, coverage and diversity" in Path("out/report.html").read_text("utf-8")
    slices = harness.load("out").with_baseline("bm25").summary["slices"]
    assert slices["item"]["new"]["systems"]["bm25-search"]["value"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("candidates", "expected"), [({}, 0.0538), ({"window_days": 7}, 0.1194)])
def test_movietweetings_matches_reference(candidates, expected, public_data):
    dataset = {
        "corpus": public_data / "movietweetings/items.csv.gz",
        "interactions": public_data / "movietweetings/events.csv.gz",
        "split_time": 1375229568,
    }
    group = run_feed(dataset, candidates).summary["slices"]["user"]["returning"]
    assert group["queries"] == 3887
    assert group["systems"]["candidates"]["value"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("api", ["openai", "typesafe"])
def test_groupwise_prompt_and_rubric_describe_a_history(mock_llm, api):
    mock_llm.judge = perfect_judge()
    experiment = {
        "dataset": create_dataset_table(),
        "backends": {"model": mock_llm.backend(api)},
        "systems": {"llm": {"kind": "llm", "strategy": "groupwise"}},
    }
    assert harness.run(experiment).summary["systems"]["llm"]["fallback_rate"] == 0
    call = mock_llm.calls[0]
    assert all("history" in text for text in (call.prompt, *call.request.rubric))
