"""Real models: in this process, and on a cluster of separate worker processes."""

import os
import re
import signal

import pytest

import harness

pytestmark = [pytest.mark.slow, pytest.mark.requires("sentence_transformers")]
BASELINES = {
    "dataset": {"name": "portal", "snippet_words": 30},
    "candidates": {"depth": 8},
    "systems": {kind: {"kind": kind} for kind in ("two-tower", "cross-encoder")},
}


def test_neural_baselines_outperform_bm25_and_are_order_invariant():
    _, *neural_summaries = (
        harness.run(BASELINES | {"order": {"queries": 2}}).summary["systems"].values()
    )
    for system_summary in neural_summaries:
        assert system_summary["versus_baseline"]["delta"] > 0.02
        assert (system_summary["order"]["sensitivity"], system_summary["cost_usd"]) == (0, 0)
        assert system_summary["latency_ms"]["p50"] > 0


@pytest.mark.parametrize("strategy", ["sliding", "pointwise"])
def test_embedded_model_ranks_relevant_snippet_first(strategy):
    snippets = {
        "tea": "Green tea is brewed at eighty degrees.",
        "paris": "The capital of France is Paris.",
        "rain": "Rain is expected on Tuesday.",
    }
    backend = {"api": "embedded"}
    ranking = harness.rerank("What is the capital of France?", snippets, backend, strategy=strategy)
    assert ranking.order[0] == "paris"
    assert {call.outcome for call in ranking.calls} == {"valid"}
    assert re.fullmatch(r"google/flan-t5-base@[0-9a-f]{8}", ranking.calls[0].model)


@pytest.mark.requires("distributed")
def test_cluster_result_matches_local_result_after_worker_is_killed():
    from distributed import LocalCluster

    local_result = harness.run(BASELINES, limit=12, store="here.sqlite")
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        pids_to_kill = [cluster.workers[0].pid]

        def kill_worker_during_run(label, completed_count, total_count):
            if (label, completed_count) == ("cross-encoder", 3):
                os.kill(pids_to_kill.pop(), signal.SIGKILL)

        compute = {"compute": {"scheduler": cluster.scheduler_address, "external": False}}
        cluster_result = harness.run(
            BASELINES | compute, limit=12, store="there.sqlite", progress=kill_worker_during_run
        )
        assert not pids_to_kill and cluster.scheduler.n_tasks >= 24
    assert cluster_result.rankings.equals(local_result.rankings)
