"""Propensities from random swaps, the exploration columns, and log columns used as features."""

import numpy as np
import pandas as pd
import pytest

import harness
from helpers import run_cli

EXAMINATION = np.array([1, 0.6, 0.4, 0.25])
RELEVANCE = np.array([0.8, 0.4, 0.2, 0.5])  # by unswapped position


def simulate_swaps(request_count):
    rng = np.random.default_rng(0)
    swap_index = rng.integers(1, 4, request_count) * (rng.random(request_count) < 0.5)
    order = np.tile(np.arange(4), (request_count, 1))
    order[np.arange(request_count), swap_index], order[:, 0] = 0, swap_index
    request, position_index = np.divmod(np.arange(order.size), 4)
    impressions = pd.DataFrame(
        {
            "request_id": request,
            "shown_at": 1_800_000_000,
            "query": "query",
            "document_id": order.ravel(),
            "position": position_index + 1,
            "unswapped_position": order.ravel() + 1,
        }
    )
    clicks = impressions[rng.random(order.size) < (RELEVANCE[order] * EXAMINATION).ravel()]
    outcomes = clicks[["request_id", "document_id"]].assign(
        event_id=clicks.index, occurred_at=1_800_000_005, event="click"
    )
    return impressions, outcomes


def test_swaps_recover_examination_and_relevance():
    result = harness.judgments(*simulate_swaps(30_000), model="ips")
    assert result.manifest["swap_propensities"] == pytest.approx(EXAMINATION, abs=0.03)
    assert list(result.labels["estimate"]) == pytest.approx(RELEVANCE, abs=0.04)


def test_command_prints_swap_propensities_and_its_labels_load():
    impressions, outcomes = simulate_swaps(1000)
    impressions.assign(propensity=None).to_csv("shown.csv", index=False)
    outcomes.to_csv("events.csv", index=False)
    logs = "--impressions", "shown.csv", "--outcomes", "events.csv"
    for _ in range(2):  # the second run validates the first one's manifest
        result = run_cli("judgments", *logs, "--out", "labels", "--model", "ips")
        assert "estimated from random swaps: 1,0." in result.out, result.err


def test_too_few_swaps_are_rejected():
    with pytest.raises(harness.InputError, match="too few swaps of positions 1 and 2"):
        harness.judgments(*simulate_swaps(60), model="ips")


def test_selection_propensity_is_validated_and_does_not_scale_labels():
    impressions, outcomes = simulate_swaps(200)
    options = {"model": "ips", "propensity": list(EXAMINATION)}
    expected = harness.judgments(impressions, outcomes, **options)
    impressions["explored"] = impressions["position"] == 4
    impressions["selection_propensity"] = np.where(impressions["explored"], 0.01, np.nan)
    actual = harness.judgments(impressions, outcomes, **options)
    pd.testing.assert_frame_equal(actual.labels, expected.labels)
    assert actual.manifest["min_selection_propensity"] == 0.01
    with pytest.raises(harness.InputError, match=r"selection_propensity '7\.0' must be above 0"):
        harness.judgments(impressions.assign(selection_propensity=7), outcomes, **options)


@pytest.mark.parametrize(
    ("feature", "columns"),
    [("propensity", {}), ("Position", {}), ("seen", {"propensity": "seen"}), ("rank", {})],
)
def test_log_column_can_also_be_a_feature(feature, columns):
    impressions, outcomes = simulate_swaps(1)
    name = columns.get("propensity", "propensity")
    impressions = impressions.assign(**{name: EXAMINATION}, rank=[9, 8, 7, 6])
    impressions.to_csv("shown.csv", index=False)
    result = harness.judgments(
        "shown.csv", outcomes, model="ips", features=[feature], columns=columns
    )
    expected = impressions.sort_values("document_id")[feature.lower()]
    assert list(result.labels[f"logged.{feature}"]) == list(expected)
