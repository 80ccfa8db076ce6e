import asyncio
import json
import tomllib
from pathlib import Path

import pandas as pd
import pytest

import harness
from helpers import read_run_file, run_cli, run_toml, write_data, write_lines

SIMULATED_BACKEND = '[backends.judge]\napi = "simulated"\n'
LLM_SYSTEM = '[systems.llm]\nkind = "llm"\n'


def run_with_tables(dataset_toml, **tables):
    return harness.run(tomllib.loads(dataset_toml) | tables)


def create_python_system(function, **settings):
    return {"kind": "python", "function": function, **settings}


def reverse_snippets(query, snippets):
    return [snippet.id for snippet in reversed(snippets)]


class CallbackBackend:
    def __init__(self, create_reply):
        self.create_reply = create_reply

    async def complete(self, request):
        return self.create_reply(request)


def test_run_files_and_csv_agree_with_summary():
    command_result, summary = run_toml(
        write_data(queries=4, depth=30) + SIMULATED_BACKEND + LLM_SYSTEM
    )
    llm = summary["systems"]["llm"]
    assert (command_result.status, summary["complete"], summary["queries"]) == (0, True, 4)
    assert llm["metrics"] == {"nDCG@10": 1, "RR@10": 1}
    assert (llm["calls"], llm["rounds"], llm["simulated"], llm["cost_usd"]) == (8, 2, True, None)
    assert llm["versus_baseline"]["wins"] == 4
    score_result = run_cli(
        "score", "--qrels", "qrels.txt", "out/runs/llm.trec", "out/runs/candidates.trec", "--json"
    )
    assert json.loads(score_result.out) == {
        f"{n}.trec": s["metrics"] for n, s in summary["systems"].items()
    }
    per_query = pd.read_csv("out/per_query.csv")
    assert per_query.groupby("system")["nDCG@10"].mean().to_dict() == {"candidates": 0, "llm": 1}
    assert "llm (simulated)" in command_result.out


def create_example_experiment(depth=5, sources="ABBAAAA"):
    grades = {"draft": 3, "guide": 3, "old": 2, "blog": 0, "changelog": 0, "runbook": 2, "sdk": 2}
    flags = {"draft": {"permitted": False}, "old": {"current": False}}
    source_by_id = dict(
        zip(["guide", "blog", "changelog", "runbook", "sdk", "draft", "old"], sources, strict=True)
    )
    return {
        "metrics": ["nDCG(gain=exp)@3", "nDCG(gain=exp,scope=candidates)@3", "nDCG(gain=exp)@5"],
        "dataset": {
            "corpus": [
                {"id": d, "text": d, "source": source_by_id[d], **flags.get(d, {})} for d in grades
            ],
            "queries": [{"id": "q", "text": "how"}],
            "qrels": [{"qid": "q", "docno": d, "grade": grade} for d, grade in grades.items()],
        },
        "candidates": {
            "run": [{"qid": "q", "docno": d, "rank": rank} for rank, d in enumerate(grades)],
            "depth": depth,
        },
        "backends": {"judge": {"api": "simulated"}},
        "systems": {"llm": {"kind": "llm"}},
    }


@pytest.mark.parametrize(("depth", "recall", "ceiling"), [(3, 0.333, 0.674), (4, 0.667, 0.856)])
def test_example_separates_retrieval_error_from_ranking_error(depth, recall, ceiling):
    candidates, llm = harness.run(create_example_experiment(depth)).summary["systems"].values()
    assert [candidates["recall"], candidates["ceiling"]] == pytest.approx(
        [recall, ceiling], abs=5e-4
    )
    assert list(llm["metrics"].values())[:2] == pytest.approx([ceiling, 1], abs=5e-4)
    assert llm["reranker_ndcg"] == pytest.approx(1)


def test_example_first_stage_metric_and_depth_ceilings():
    candidates = harness.run(create_example_experiment()).summary["systems"]["candidates"]
    assert candidates["metrics"]["nDCG(gain=exp)@5"] == pytest.approx(0.910, abs=5e-4)
    ceilings = {row["depth"]: round(row["ceiling"], 3) for row in candidates["depths"]}
    assert ceilings == {1: 0.674, 3: 0.674, 5: 1}


def test_example_slate_enforces_per_source_limit():
    slate = {"slate": {"size": 3, "per_source": 2}}
    llm = harness.run(create_example_experiment() | slate, "out").summary["systems"]["llm"]
    first, second, third = read_run_file("llm")["q"]
    assert (first, second in ("runbook", "sdk"), third in ("blog", "changelog")) == (
        "guide",
        True,
        True,
    )
    assert llm["metrics"]["nDCG(gain=exp)@3"] == pytest.approx(0.856, abs=5e-4)
    assert llm["slate"]["cost"] == pytest.approx(1 - 0.856, abs=5e-4)
    single_source_result = harness.run(create_example_experiment(sources="AAAAAAA") | slate, "out")
    assert len(read_run_file("llm")["q"]) == 2
    assert single_source_result.summary["systems"]["llm"]["slate"]["short_queries"] == 1


def test_slate_drops_duplicate_text():
    experiment = create_example_experiment() | {"slate": {"size": 3}}
    experiment["dataset"]["corpus"][3]["text"] = " GUIDE"
    harness.run(experiment, "out")
    assert read_run_file("candidates")["q"] == ["guide", "changelog", "runbook"]


def test_cascade_reranks_upstream_order_and_sums_cost_and_latency():
    backend = CallbackBackend(
        lambda request: harness.Reply(
            json.dumps([s.id for s in request.snippets][::-1]), latency_ms=100
        )
    )
    systems = {
        "llm": {"kind": "llm", "after": "cheap", "depth": 2},
        "cheap": create_python_system(reverse_snippets, cost_usd=0.01, latency_ms=20),
        "last": create_python_system(
            reverse_snippets, after="llm", depth=3, cost_usd=0.02, latency_ms=5
        ),
    }
    result = run_with_tables(
        write_data(queries=2, depth=4), backends={"judge": backend}, systems=systems
    )
    assert result.records[0].entries["llm"].final_order == ["q0d2", "q0d3", "q0d1", "q0d0"]
    summaries = result.summary["systems"]
    assert [summaries[name]["latency_ms"]["p95"] for name in systems] == [120, 20, 125]
    assert [summaries[name]["cost_usd"] for name in systems] == [None, 0.02, None]
    assert summaries["cheap"]["depths"][1] == {"depth": 2, "recall": 1, "ceiling": 1}


async def score_snippets(query, snippets):
    return {snippet.id: int(snippet.text[-1]) for snippet in snippets}


@pytest.mark.parametrize(
    "function", [reverse_snippets, score_snippets, lambda query, snippets: snippets[::-1]]
)
def test_python_function_is_evaluated_as_system(function):
    system_summary = run_with_tables(
        write_data(), systems={"prod": create_python_system(function)}
    ).summary["systems"]["prod"]
    assert (system_summary["metrics"]["nDCG@10"], system_summary["cost_usd"]) == (1, None)


def test_python_function_output_is_validated():
    def drop_one_id(query, snippets):
        return reverse_snippets(query, snippets)[query == "query 0" :]

    system_summary = run_with_tables(
        write_data(), systems={"prod": create_python_system(drop_one_id)}
    ).summary["systems"]["prod"]
    assert system_summary["reasons"] == {"invalid: missing": 1}
    assert (
        system_summary["fallback_rate"]
        == system_summary["fallback_query_rate"]
        == pytest.approx(1 / 3)
    )


def test_run_file_system_with_missing_query():
    dataset_toml = write_data(queries=2)
    Path("prod.trec").write_text("q0 Q0 q0d9 1 2 x\nq0 Q0 q0d8 2 1 x\n")
    prod = '[systems.prod]\nkind = "run"\npath = "prod.trec"\ncost_usd = 0.001\nlatency_ms = 40\n'
    command_result, summary = run_toml('baseline = "prod"\n' + dataset_toml + prod)
    system_summary = summary["systems"]["prod"]
    assert (system_summary["metrics"]["nDCG@10"], system_summary["cost_per_1000_usd"]) == (0.5, 1)
    assert summary["systems"]["candidates"]["versus_baseline"]["losses"] == 1
    assert "lacks 1 judged query" in command_result.out


def test_list_settings_expand_to_grid_and_gates_apply_to_each_system():
    grid = LLM_SYSTEM + 'window = [4, 8]\nprompt = ["plain", "hardened"]\n'
    gate = '[[gates]]\nsystem = "llm"\nvalue = "calls"\nmax = 6\n'
    command_result, summary = run_toml(write_data() + SIMULATED_BACKEND + grid + gate)
    assert {gate["system"]: gate["passed"] for gate in summary["gates"]} == {
        "llm-window4-plain": False,
        "llm-window4-hardened": False,
        "llm-window8-plain": True,
        "llm-window8-hardened": True,
    }
    assert max(map(len, command_result.out.splitlines())) <= 100


def test_system_without_valid_reply_is_not_compared():
    reasoning_backend = CallbackBackend(
        lambda _: harness.Reply("<think>Let me see", finish="length")
    )
    result = run_with_tables(
        write_data(), backends={"b": reasoning_backend}, systems={"llm": {"kind": "llm"}}
    )
    system_summary = result.summary["systems"]["llm"]
    assert (system_summary["status"], system_summary["versus_baseline"]) == ("no valid reply", None)
    assert "gave no valid reply" in result.verdict
    assert "max_tokens" in " ".join(result.summary["notes"])
    assert pd.isna(result.table["nDCG@10"]["llm"])


def test_failed_system_has_no_metrics_and_is_excluded_from_comparisons():
    backends = {"down": CallbackBackend(lambda _: 1 / 0), "up": {"api": "simulated"}}
    systems = {name: {"kind": "llm", "backend": name} for name in backends}
    systems["later"] = {"kind": "bm25", "after": "down"}
    experiment = tomllib.loads(write_data()) | {
        "backends": backends,
        "systems": systems,
        "order": {},
    }
    result = harness.run(experiment, "out")
    _, down, up, downstream = result.summary["systems"].values()
    assert (down["status"], down["metrics"]["nDCG@10"], down["versus_baseline"]) == (
        "failed",
        None,
        None,
    )
    assert (downstream["status"], downstream["cause"]) == ("failed", "'down' did not finish")
    assert up["versus_baseline"]["p"] == up["versus_baseline"]["p_uncorrected"]
    assert "incomplete" in result.verdict and "ZeroDivisionError" in result.verdict
    assert sorted(path.stem for path in Path("out/runs").iterdir()) == ["candidates", "up"]
    for view in (run_cli("report", "out"), run_cli("show", "out", "q0")):
        assert "incomplete" in view.out


def test_query_without_candidates_scores_zero_without_call():
    dataset_toml = write_data(queries=2)
    Path("first.trec").write_text("q0 Q0 q0d8 1 2 x\nq0 Q0 q0d9 2 1 x\n")
    _, summary = run_toml(
        dataset_toml
        + SIMULATED_BACKEND
        + LLM_SYSTEM
        + '[systems.bm25]\nkind = "bm25"\n[order]\n[adversarial]\n'
    )
    assert (
        summary["systems"]["llm"]["calls"],
        summary["systems"]["llm"]["metrics"]["nDCG@10"],
    ) == (1, 0.5)


@pytest.mark.parametrize("exclude", [False, True])
def test_exclude_self_removes_query_document(exclude):
    write_lines("corpus.jsonl", [{"id": "a", "text": "cats purr"}, {"id": "b", "text": "cats nap"}])
    write_lines("queries.jsonl", [{"id": "a", "text": "cats purr"}])
    Path("qrels.txt").write_text("a 0 b 1\n")
    summary = harness.run({"dataset": {"path": ".", "exclude_self": exclude}}).summary
    assert summary["systems"]["candidates"]["metrics"]["RR@10"] == (1 if exclude else 0.5)
    assert summary["dataset"]["exclude_self"] == exclude


def test_all_systems_receive_same_truncated_snippets():
    received_texts = []
    backend = CallbackBackend(lambda request: received_texts.append(request.snippets[0].text) or "")
    experiment = tomllib.loads(write_data(queries=1, depth=3))
    experiment["dataset"]["snippet_words"] = 2
    systems = {
        "llm": {"kind": "llm"},
        "f": create_python_system(lambda q, snippets: received_texts.append(snippets[0].text)),
    }
    result = harness.run(experiment | {"backends": {"b": backend}, "systems": systems})
    assert received_texts == ["text q0d0"] * 2
    assert result.summary["systems"]["llm"]["snippets"]["cut"] == 3


def test_larger_limit_contains_smaller_sample():
    experiment = tomllib.loads(write_data(queries=20))
    small_sample, large_sample = (
        {record.id for record in harness.run(experiment, limit=n).records} for n in (3, 8)
    )
    assert len(small_sample) == 3 and small_sample < large_sample
    assert small_sample != {"q0", "q1", "q2"}


def test_run_inside_event_loop_returns_data_frames():
    async def run_in_event_loop():
        return run_with_tables(write_data() + SIMULATED_BACKEND + LLM_SYSTEM)

    result = asyncio.run(run_in_event_loop())
    assert list(result.table.index) == ["candidates", "llm"]
    assert (len(result.per_query), len(result.rankings), len(result.calls)) == (6, 60, 3)
    assert result.verdict in repr(result)


def test_backends_run_concurrently_at_full_concurrency():
    """Each call waits until both backends have reached their concurrency limit."""
    pending_calls, all_slots_used = [], asyncio.Event()

    class BarrierBackend:
        async def complete(self, request):
            pending_calls.append(self)
            if len(pending_calls) == 32:
                all_slots_used.set()
            await all_slots_used.wait()
            return json.dumps([snippet.id for snippet in request.snippets])

    backends = {"a": BarrierBackend(), "b": BarrierBackend()}
    systems = {"llm": {"kind": "llm", "backend": ["a", "b"], "window": 4}}
    result = run_with_tables(write_data(queries=40), backends=backends, systems=systems)
    assert set(result.calls.outcome) == {"valid"}
    assert result.calls.in_flight.max() == 16


def test_backend_object_has_unknown_cost_and_is_not_called_offline():
    calls = []
    backend = CallbackBackend(lambda request: calls.append(request) or "")
    experiment = tomllib.loads(write_data() + LLM_SYSTEM) | {"backends": {"b": backend}}
    assert (harness.run(experiment, offline=True).complete, calls) == (False, [])
    backend.identity = "version 1"
    assert harness.run(experiment).summary["spent_usd"] is None
    assert (harness.run(experiment, offline=True).complete, len(calls)) == (True, 3)


def test_remote_first_stage_calls_are_counted_and_outage_fails_dependents(mock_llm):
    experiment = tomllib.loads(write_data()) | {
        "candidates": {"retriever": "hybrid", "backend": "b"},
        "backends": {"b": mock_llm.backend(retries=0, price={"per_call": 0.01})},
        "systems": {"lexical": {"kind": "bm25", "scope": "corpus"}, "again": {"kind": "bm25"}},
    }
    summary = harness.run(experiment).summary
    assert summary["systems"]["candidates"]["calls"] == 3
    assert summary["choice"]["not_told_from_best"][0] == "lexical"  # the cheapest is first
    mock_llm.status(503)
    down = harness.run(experiment, "out", fresh=True)
    assert [system_summary["status"] for system_summary in down.summary["systems"].values()] == [
        "failed",
        "ok",
        "failed",
    ]
    assert not down.complete
