"""signals and the learned rankers, and the leaks that are refused."""

import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import harness
from benchmarks.click_simulator import generate_result_pages, simulate_logs
from harness.rankers.learned.training import take_gradient_step
from learned_helpers import (
    FOR_EACH_LEARNED_KIND,
    REQUIRES_LIGHTGBM,
    create_experiment,
    generate_fields,
    get_final_orders,
)

LOGS = {"impressions": "shown.parquet", "outcomes": "events.parquet"}
BOOST = {"kind": "signals", **LOGS, "before": "2026-03-15"}


def create_click_experiment(pages, **systems):
    """Creates an experiment whose judgments come from the second half of simulated logs."""
    impressions, outcomes = simulate_logs(pages, 1500)
    impressions["seen"] = impressions["document_id"].map(dict(p for q in pages for p in pages[q]))
    impressions.to_parquet("shown.parquet")
    outcomes.to_parquet("events.parquet")
    queries = harness.judgments(**LOGS, out="labels", since="2026-03-15", features="seen").queries
    tables = create_experiment(
        pages, generate_fields, dict(queries[["query", "query_id"]].to_numpy()), **systems
    )
    return tables | {"dataset": {"path": "labels", "corpus": "corpus.jsonl"}}


def test_signals_apply_weights_user_deduplication_decay_and_cutoff():
    events = [("ann", "e", "click", 20), ("bo", "e", "click", 20), ("cy", "d", "purchase", 10)]
    events += [("bot", "f", "click", 20)] * 500 + [
        ("di", "a", "hide", 20),
        ("ed", "c", "purchase", 21),
    ]
    rows = [
        {"request_id": n, "event_id": n, "user_id": user, "document_id": document, "event": event}
        | {"query": "KEYS ", "position": 1, "timestamp": f"2026-03-{day}T00:00:00Z"}
        for n, (user, document, event, day) in enumerate(events)
    ]
    boost = {"kind": "signals", "impressions": rows, "outcomes": rows, "before": "2026-03-21"}
    boost["weights"] = {"click": 1, "purchase": 3, "hide": -1}
    pages = {"keys": [(d, 1) for d in "abcdefg"], "rare": [(d, 1) for d in "yxz"]}
    tables = create_experiment(pages, no_decay=boost, decay=boost | {"half_life_days": 10})
    result = harness.run(tables | {"order": {}})
    assert get_final_orders(result, "no_decay") == {"keys": list("defbcga"), "rare": list("yxz")}
    assert get_final_orders(result, "decay")["keys"] == list("edfbcga")  # 2, then 3 halved, then 1
    assert {r.text: r.fields["traffic"] for r in result.records} == {"keys": "head", "rare": "tail"}
    assert "order" not in result.summary["systems"]["decay"]


def test_ranknet_gradient_step_matches_worked_example():
    weights = take_gradient_step(np.zeros(2), np.array([[0.63, -0.09]]), np.ones(1), 0.5)
    assert weights == pytest.approx([0.1575, -0.0225])


@FOR_EACH_LEARNED_KIND
def test_informative_field_improves_ranking_and_has_highest_importance(kind):
    system = {"kind": kind, "fields": ["quality", "noise"]}
    system_summary = harness.run(
        create_experiment(generate_result_pages(40), generate_fields, tested=system)
    ).summary["systems"]["tested"]
    assert system_summary["versus_baseline"]["ci95"][0] > 0.05
    importance = system_summary["feature_importance"]
    assert importance["quality"] > 0.7
    assert (set(importance), sum(importance.values())) == (
        {"candidates", "quality", "noise"},
        pytest.approx(1),
    )


@FOR_EACH_LEARNED_KIND
def test_shuffled_labels_give_no_gain(kind):
    """With 30 random features, training on the test queries would show a large gain."""
    rng, names = random.Random(0), [f"x{n}" for n in range(30)]
    pages = {q: rng.sample(page, len(page)) for q, page in generate_result_pages(40).items()}
    system = {"kind": kind, "fields": names}
    result = harness.run(
        create_experiment(pages, lambda *_: {n: rng.random() for n in names}, tested=system)
    )
    assert result.summary["systems"]["tested"]["versus_baseline"]["ci95"][0] < 0


@FOR_EACH_LEARNED_KIND
def test_query_ranking_is_independent_of_its_labels(kind):
    pages, system = generate_result_pages(12), {"kind": kind, "fields": "noise"}
    flipped = pages | {"query 0": [(d, 30 * (3 - grade)) for d, grade in pages["query 0"]]}
    first, second = (
        get_final_orders(
            harness.run(create_experiment(variant, generate_fields, tested=system)), "tested"
        )
        for variant in (pages, flipped)
    )
    assert first["query 0"] == second["query 0"]
    assert first != second


@FOR_EACH_LEARNED_KIND
def test_constant_labels_preserve_baseline_order(kind):
    pages = {q: [(d, 1) for d, _ in page] for q, page in generate_result_pages(3).items()}
    result = harness.run(create_experiment(pages, tested={"kind": kind}))
    assert get_final_orders(result, "tested") == get_final_orders(result, "candidates")


@FOR_EACH_LEARNED_KIND
def test_label_weights_resolve_conflicting_labels(kind):
    tables = create_click_experiment(
        generate_result_pages(30), tested={"kind": kind, "fields": "quality", "folds": 2}
    )
    labels = pd.read_csv("labels/labels.csv")
    is_incorrect = labels["query_id"].isin(labels["query_id"].unique()[::2])
    labels["grade"] = labels["grade"].mask(is_incorrect, 3 - labels["grade"])
    labels[["query_id", "document_id", "grade"]].to_csv("labels/qrels.txt", index=False)

    def compute_mean_top_grade(incorrect_label_weight):
        labels.assign(weight=np.where(is_incorrect, incorrect_label_weight, 1)).to_csv(
            "labels/labels.csv"
        )
        true_grades = dict(pair for page in generate_result_pages(30).values() for pair in page)
        return np.mean(
            [
                true_grades[order[0]]
                for order in get_final_orders(harness.run(tables), "tested").values()
            ]
        )

    assert compute_mean_top_grade(0.001) > compute_mean_top_grade(1000) + 1


@REQUIRES_LIGHTGBM
def test_features_from_before_label_period_improve_ranking():
    popularity_system = {
        "kind": "ranknet",
        "popularity": "quality",
        "popularity_before": "2026-03-15",
    }
    tables = create_click_experiment(
        generate_result_pages(20),
        boost=BOOST,
        popularity_system=popularity_system,
        logged={"kind": "ranknet", "logged": "seen"},
        both={"kind": "lambdamart", "features": ["candidates", "boost"], "fields": "quality"},
    )
    systems = harness.run(tables).summary["systems"]
    assert all(systems[name]["versus_baseline"]["delta"] > 0 for name in tables["systems"])


class FailingBackend:
    def complete(self, request):
        pytest.fail("a call was made before the refusal")


POPULARITY_SYSTEM = {"kind": "ranknet", "fields": "clicks_30d", "popularity_before": "2026-03-01"}


@pytest.mark.parametrize(
    ("systems", "message"),
    [
        ({"tested": {"kind": "signals", **LOGS}}, "scored on its own input"),
        ({"tested": BOOST | {"before": "2026-03-16"}}, "scored on its own input"),
        ({"tested": {"kind": "ranknet", "fields": "clicks_30d"}}, "the very events"),
        ({"tested": {"kind": "ranknet", "popularity": "quality"}}, "the very events"),
        ({"tested": POPULARITY_SYSTEM | {"popularity_before": "2026-03-20"}}, "the very events"),
        ({"boost": BOOST, "tested": POPULARITY_SYSTEM | {"features": "boost"}}, "count twice"),
        (
            {
                "popularity_system": POPULARITY_SYSTEM,
                "tested": BOOST | {"after": "popularity_system"},
            },
            "count twice",
        ),
        (
            {"a": {"kind": "ranknet"}, "tested": {"kind": "ranknet", "features": "a"}},
            "carry the labels",
        ),
    ],
)
def test_leak_is_rejected_before_any_call_unless_allowed(systems, message):
    tables = create_click_experiment(generate_result_pages(4), **systems)
    llm_tables = {
        "backends": {"b": FailingBackend()},
        "systems": {"llm": {"kind": "llm"}, **systems},
    }
    with pytest.raises(harness.InputError, match=f"systems.tested: a leak: .*{message}"):
        harness.run(tables | llm_tables)
    allowed = systems | {"tested": systems["tested"] | {"allow_leak": True}}
    summary = harness.run(tables | {"systems": allowed}).summary
    assert message in summary["systems"]["tested"]["leak"] and message in " ".join(summary["notes"])


@pytest.mark.parametrize(
    ("system", "message"),
    [
        ({"fields": "qualty"}, "no document has the field 'qualty'. Did you mean 'quality'"),
        ({"fields": "colour"}, "corpus.jsonl, document 'q0d.': the colour 'red' is not a number"),
        ({"fields": "metadata.colour"}, "the metadata.colour 'red' is not a number"),
        ({"features": "dense"}, "there is no system 'dense'"),
        ({"logged": "ctr"}, "made from click logs"),
    ],
)
def test_invalid_feature_is_rejected(system, message):
    tested = {"kind": "ranknet", **system}
    with pytest.raises(harness.InputError, match=message):
        harness.run(
            create_experiment(
                generate_result_pages(3), lambda *_: {"quality": 1, "colour": "red"}, tested=tested
            )
        )


def test_ranknet_over_bm25_alone_keeps_bm25s_order_on_cranfield(public_data):
    tables = {"dataset": {"path": Path(public_data, "cranfield")}, "candidates": {"depth": 20}}
    result = harness.run(tables | {"systems": {"tested": {"kind": "ranknet"}}}, limit=40)
    assert get_final_orders(result, "tested") == get_final_orders(result, "candidates")
