"""Team-draft interleaving, and its analysis by user."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from helpers import run_cli

RANKINGS = st.lists(st.integers(0, 9), max_size=8)


def simulate_logs(attraction, request_count=1500, seed=0, get_seed=lambda request: request):
    """Users of unequal activity click by position and by `attraction`, indexed by document."""
    rng = np.random.default_rng(seed)
    users = rng.zipf(1.3, request_count) % 300
    impressions = pd.DataFrame(
        [
            (request, users[request], position, document, team)
            for request in range(request_count)
            for position, (document, team) in enumerate(
                harness.interleave([0, 1, 2, 3, 4, 5], [0, 5, 4, 3], seed=get_seed(request)), 1
            )
        ],
        columns=["request_id", "user_id", "position", "document_id", "team"],
    ).assign(shown_at=1_800_000_000, query="query")
    rates = np.array(attraction)[impressions["document_id"]] / impressions["position"]
    clicks = impressions.loc[rng.random(len(rates)) < rates, ["request_id", "document_id"]]
    outcomes = clicks.assign(event_id=clicks.index, occurred_at=1_800_000_001, event="click")
    return impressions, outcomes


@given(RANKINGS, RANKINGS, st.integers())
def test_each_team_picks_its_best_remaining_document(first, second, seed):
    result = harness.interleave(first, second, seed=seed)
    assert result == harness.interleave(first, second, seed=seed)
    assert sorted(document for document, _ in result) == sorted({*first, *second})
    rankings, shown, lead = {"first": first, "second": second}, set(), 0
    for document, team in result:
        if team:
            assert document == next(d for d in rankings[team] if d not in shown)
            lead += 1 if team == "first" else -1
            assert abs(lead) <= 1
        shown.add(document)
    assert lead == 0


def test_common_prefix_has_no_team():
    assert sorted(harness.interleave("abc", "acb")) == [
        ("a", None),
        ("b", "first"),
        ("c", "second"),
    ]


@pytest.mark.parametrize(
    ("first", "second"), [("abcd", "bac"), ("abcdef", "fb"), ("abcde", "bacef")]
)
def test_each_position_belongs_to_both_teams_equally_often(first, second):
    signs = [
        [
            {"first": -1, "second": 1, None: 0}[team]
            for _, team in harness.interleave(first, second, seed)
        ]
        for seed in range(1000)
    ]
    assert np.abs(np.mean(signs, axis=0)).max() < 0.1


def test_random_clicks_show_no_preference():
    result = harness.analyze_interleaving(*simulate_logs([0.8] * 6))
    assert result["winner"] is None
    assert result["ci95"][0] < 0 < result["ci95"][1]


def test_command_reports_the_better_ranking():
    logs = simulate_logs([0.9, 0.1, 0.1, 0.3, 0.9, 0.9], 500)
    for name, log in zip(("shown.csv", "events.csv"), logs, strict=True):
        log.to_csv(name, index=False)
    command = "ab", "interleaving", "--impressions", "shown.csv", "--outcomes", "events.csv"
    assert "Users prefer the second ranking" in run_cli(*command).out
    assert json.loads(run_cli(*command, "--json").out)["preference"] > 0.2


def test_one_active_user_has_one_vote():
    impressions, outcomes = simulate_logs([0, 0, 0, 0, 1, 1], 300)
    result = harness.analyze_interleaving(impressions.assign(user_id="bot"), outcomes)
    assert (result["users"], result["winner"], result["preference"]) == (1, None, 0.5)


def test_constant_seed_and_unknown_team_are_rejected():
    impressions, outcomes = simulate_logs([0.8] * 6, 200, get_seed=lambda request: 7)
    with pytest.raises(harness.InputError, match="picked first in 100%"):
        harness.analyze_interleaving(impressions, outcomes)
    with pytest.raises(harness.InputError, match="team 'llm' must be first, second or blank"):
        harness.analyze_interleaving(impressions.replace("second", "llm"), outcomes)
