"""`dataset.shadow_log`, from a `Reranker` in shadow mode to a decision."""

import gzip
import json
import re
import textwrap
from pathlib import Path

import pytest

import harness
from harness.core import InputError
from harness.testing import perfect_judge
from helpers import read_run_file, run_cli, run_toml, write_data, write_lines

DATASET = {"corpus": "corpus.jsonl", "shadow_log": "shadow.jsonl"}
TOML = '[dataset]\npath = "."\nshadow_log = "shadow.jsonl"\n'


def create_request(query, /, **overrides):
    """A line for the data of `write_data(depth=4)`, whose reversed order is ideal."""
    ids = [f"q{query}d{index}" for index in range(4)]
    return {
        "time": "2027-01-01T00:00:00+00:00",
        "request_id": None,
        "query": f"query {query}",
        "tenant": None,
        "groups": [],
        "query_fields": {},
        "baseline": ids,
        "order": ids[::-1],
        "fell_back": False,
        "skipped": False,
        "error": None,
        "latency_ms": 100,
        "cost_usd": 0.001,
    } | overrides


def write_log(requests, query_count=3):
    write_data(queries=query_count, depth=4)
    write_lines("shadow.jsonl", requests)


def run_log(dataset=DATASET, **tables):
    return harness.run({"dataset": dataset, **tables}, out="out")


def get_orders(result, system):
    return {record.id: record.entries[system].ranking.order for record in result.run.records}


def get_grade(query, text):
    return int(text[-1])


def restrict_documents(**fields_by_id):
    documents = map(json.loads, Path("corpus.jsonl").read_text().splitlines())
    write_lines("corpus.jsonl", [d | fields_by_id.get(d["id"], {}) for d in documents])


def test_logged_traffic_is_judged_without_a_reranker_call(mock_llm):
    documents = [
        {"id": 4 * q + d, "text": f"text {q} {d} grade {d}", "tenant": "acme", "groups": ["staff"]}
        for q in range(40)
        for d in range(4)
    ]
    write_lines("corpus.jsonl", documents)
    mock_llm.judge = perfect_judge(get_grade)
    backend = mock_llm.backend(price={"input": 1, "output": 1})
    with harness.Reranker(backend, shadow=True) as reranker:
        for q in [*range(40), 0, 0]:
            scope = {"tenant": "acme", "groups": {"staff"}, "query_fields": {"country": "FR"}}
            reranker.rerank(f"query {q}", documents[4 * q : 4 * q + 4], **scope)
    lines = list(map(json.loads, Path("shadow.jsonl").read_text().splitlines()))
    assert (lines[0]["tenant"], lines[0]["groups"]) == ("acme", ["staff"])

    result = run_log(backends={"judge": backend}, judge={})
    shadow = result.summary["systems"]["shadow"]
    assert len(mock_llm.calls) == 42 + 40 * 4
    assert (result.summary["decision"]["system"], shadow["metrics"]["nDCG@10"]) == ("shadow", 1)
    assert shadow["cost_per_1000_usd"] == pytest.approx(sum(x["cost_usd"] for x in lines) / 0.042)
    record = result.run.records[0]
    assert record.fields == {"tenant": "acme", "country": "FR", "frequency": "3"}
    assert "text 0 3 grade 3" in run_cli("show", "out", record.id).out
    assert re.search(r"^\| shadow .* 100% \| 0% \|", run_cli("report", "out").out, re.M)
    with pytest.raises(InputError, match="replays the orders"):
        harness.Reranker.from_result("out")

    with Path("shadow.jsonl").open("a") as file:
        file.write(json.dumps(lines[5]) + "\n" + json.dumps(lines[6])[:70])
    grown = run_log(backends={"judge": backend}, judge={})
    assert get_orders(grown, "shadow") == get_orders(result, "shadow")
    assert (len(mock_llm.calls), grown.summary["dataset"]["unusable_log_lines"]) == (202, 1)


def test_guide_ends_in_a_provisional_decision(mock_llm):
    guide = (Path(__file__).parents[2] / "docs/guides/real-traffic.md").read_text("utf-8")
    experiment, commands = map(textwrap.dedent, re.findall(r"```\w+\n(.*?)```", guide, re.S))
    Path("traffic.toml").write_text(experiment.replace("http://127.0.0.1:8080", mock_llm.url))
    write_log([create_request(q) for q in range(30)], 30)
    mock_llm.judge = perfect_judge(get_grade)
    for command in commands.strip().splitlines():
        assert run_cli(*command.split()[1:]).status == 0
    decision = json.loads(Path("traffic/summary.json").read_text())["decision"]
    assert (decision["system"], decision["provisional"]) == ("shadow", True)
    assert "text q0d3 grade 2" in Path("traffic/audit.csv").read_text()


def test_both_orders_come_from_one_request_whatever_its_position_or_outcome():
    requests = [create_request(q) for q in range(200)]
    for q in [*range(200)] * 3:
        ids = [f"q{q}d1", f"q{q}d0"]
        requests.append(create_request(q, baseline=ids, order=ids, fell_back=True))
    write_log(requests, 200)
    result = run_log()
    inputs, orders = get_orders(result, "candidates"), get_orders(result, "shadow")
    assert all(sorted(inputs[query]) == sorted(order) for query, order in orders.items())
    assert 30 < sum(len(order) == 4 for order in orders.values()) < 70  # binomial(200, 1/4)


@pytest.mark.parametrize(
    "create_overrides",
    [
        lambda user: {"tenant": f"t{user}"},
        lambda user: {"groups": ["staff", f"user{user}"]},
        lambda user: {"query_fields": {"session": user}},
        lambda user: {"query": ["query 0", "Query 0", "QUERY 0"][user % 3]},
    ],
)
def test_one_text_on_the_same_documents_is_one_query(create_overrides):
    requests = [create_request(0, **create_overrides(user)) for user in range(60)]
    requests[1] |= {"baseline": ["q1d0", "q0d2"], "order": ["q0d2", "q1d0"]}
    write_log([*requests, create_request(1), create_request(2, query="query 1", tenant="other")])
    result = run_log({"path": ".", "shadow_log": "shadow.jsonl"})
    assert [record.fields["frequency"] for record in result.run.records] == ["60", "1", "1"]
    assert result.summary["decision"]["system"] is None


def test_limits_and_gates_read_all_requests():
    requests = [create_request(q) for q in range(36)]
    failure = {"fell_back": True, "error": "late", "latency_ms": 900, "cost_usd": None}
    write_log([*requests, *[create_request(0, order=[], **failure)] * 4], 36)
    gate = '[[gates]]\nsystem = "shadow"\nvalue = "fallback_rate"\nmax = 0.05\n'
    command, summary = run_toml(f"{TOML}[decision]\nmax_p95_ms = 500\n{gate}")
    shadow = summary["systems"]["shadow"]
    assert (command.status, shadow["status"], summary["decision"]["system"]) == (1, "ok", None)
    assert (shadow["fallback_query_rate"], shadow["latency_ms"]["p95"]) == (0.1, 900)
    assert shadow["cost_per_1000_usd"] == pytest.approx(1)


def test_unknown_cost_and_latency_stay_unknown():
    write_log([create_request(q, cost_usd=None, latency_ms=None) for q in range(3)])
    shadow = run_log().summary["systems"]["shadow"]
    assert (shadow["cost_per_1000_usd"], shadow["latency_ms"]["p50"]) == (None, None)


def test_eligibility_is_that_of_the_current_corpus(mock_llm):
    scopes = [{"tenant": "a"}, {"tenant": "b"}, {"query_fields": {"tenant": "a", "pool": "x"}}]
    ids = ["removed", "q0d0", "q0d1", "q0d2", "q0d3"]
    write_log([create_request(q, baseline=ids, order=ids[::-1], **s) for q, s in enumerate(scopes)])
    restrict_documents(q0d0={"tenant": "a"}, q0d1={"deleted": True}, q0d2={"allow_external": False})
    mock_llm.judge = perfect_judge(get_grade)
    result = run_log(backends={"judge": mock_llm.backend(external=True)}, judge={})
    expected = [["q0d3", "q0d2"], ["q0d3", "q0d2"], ["q0d3", "q0d2", "q0d0"]]
    assert sorted(get_orders(result, "shadow").values()) == expected
    counts = result.summary["dataset"]
    assert (counts["logged_not_in_corpus"], counts["logged_ineligible"]) == (3, 5)
    prompts = repr(mock_llm.calls)
    assert "q0d3" in prompts and "q0d2" not in prompts and "q0d1" not in prompts


def test_line_without_a_scope_gets_no_restricted_document():
    request = create_request(0)
    write_log([{k: request[k] for k in request.keys() - {"tenant", "groups", "query_fields"}}])
    restrict_documents(q0d3={"tenant": "a"})
    result = run_log()
    assert get_orders(result, "shadow") == {"query 0": ["q0d2", "q0d1", "q0d0"]}
    assert "logged without tenant and groups" in " ".join(result.summary["notes"])
    restrict_documents(**{document: {"groups": ["a"]} for document in request["baseline"]})
    with pytest.raises(InputError, match="have no tenant or groups"):
        run_log()


def test_several_files_and_a_crashed_write_give_the_clean_result():
    requests = [create_request(q % 3) for q in range(6)]
    write_log(requests)
    expected = run_log().run
    lines = [json.dumps(request) + "\n" for request in requests]
    Path("old.jsonl.gz").write_bytes(gzip.compress("".join(lines[:4]).encode()))
    Path("new.log").write_text(lines[0][:30] + lines[1] + "".join(lines[4:]))
    for source in (["old.jsonl.gz", "new.log", "new.log"], requests):
        assert run_log(DATASET | {"shadow_log": source}).run.records == expected.records


def test_existing_judgments_apply_by_text_beside_other_systems():
    write_log([create_request(q, tenant="a" if q % 2 else None) for q in range(20)], 30)
    systems = '[systems.lexical]\nkind = "bm25"\n[systems.next]\nkind = "bm25"\nafter = "shadow"\n'
    _, summary = run_toml(f"{TOML}holdout = 0.3\n{systems}")
    assert list(summary["systems"]) == ["candidates", "shadow", "lexical", "next"]
    assert summary["systems"]["shadow"]["metrics"]["nDCG@10"] == 1
    assert 0 < len(read_run_file("shadow")) == 20 - summary["dataset"]["held_out_queries"] < 20


def test_search_system_early_stopping_and_holdout_work_on_a_log():
    def search(query_text, depth):
        prefix = f"q{query_text.split()[1]}d"
        return [document for document in documents if document["id"].startswith(prefix)]

    write_log([create_request(q) for q in range(80)], 80)
    documents = list(map(json.loads, Path("corpus.jsonl").read_text().splitlines()))
    experiment = {
        "dataset": {"path": ".", "shadow_log": "shadow.jsonl", "holdout": 0.5},
        "systems": {"engine": {"kind": "search", "function": search}},
        "decision": {"early_stopping": True},
    }
    results = [harness.run(experiment, holdout=holdout) for holdout in (False, True)]
    for result in results:
        assert result.summary["decision"]["system"] == "shadow"
        assert get_orders(result, "engine") == get_orders(result, "candidates")
    assert get_orders(results[0], "shadow").keys().isdisjoint(get_orders(results[1], "shadow"))


def test_log_has_no_document_text_from_a_providers_error(mock_llm):
    text = "The merger with Initech closes on the first of March."
    mock_llm.status(503, f"cannot process: {text}", times=10)
    with harness.Reranker(mock_llm.backend(retries=0), shadow=True) as reranker:
        reranker.rerank("query", {"a": text, "b": "other"})
    error = json.loads(Path("shadow.jsonl").read_text())["error"]
    assert "503" in error and "Initech" not in error


def test_cutoff_uses_logged_scores_and_a_fixed_count_after_a_fallback():
    requests = [create_request(q, scores=[0.9, 0.8, 0.1, 0.1]) for q in range(40)]
    write_log([*requests, create_request(40, order=None, error="dropped")], 41)
    _, summary = run_toml(f"{TOML}[cutoff]\n")
    cutoffs = {name: system["cutoff"] for name, system in summary["systems"].items()}
    assert (cutoffs["candidates"]["rule"], cutoffs["candidates"]["kept"]) == ("top_k", 4)
    assert cutoffs["shadow"]["kept"] == pytest.approx((40 * 2 + 4) / 41)


def test_plain_texts_are_not_matched_by_their_indices():
    write_lines("corpus.jsonl", [{"id": index, "text": "text"} for index in range(2)])
    with harness.Reranker(perfect_judge(), shadow=True) as reranker:
        reranker.rerank("query", ["first", "second"])
    with pytest.raises(InputError, match="plain texts"):
        run_log()
    write_lines("shadow.jsonl", [{"query": q, "baseline": ["0", "1"], "order": []} for q in "ab"])
    with pytest.raises(InputError, match="plain texts"):
        run_log()


@pytest.mark.parametrize(
    ("overrides", "tables", "message"),
    [
        ({"baseline": None}, "", "line 1: it is not a request of a shadow log ('baseline'"),
        ({"order": ["q1d0"]}, "", "line 1: order has an id that baseline lacks"),
        ({"cost_usd": -1}, "", "'cost_usd'"),
        ({"query": " "}, "", "no usable request"),
        ({"baseline": ["x"], "order": ["x"]}, "", "such as 'x', are not in"),
        ({}, '[candidates]\nretriever = "bm25"', "is the first stage"),
        ({}, '[systems.shadow]\nkind = "bm25"', "Use another name"),
        ({}, "[judge]\n[query_generation]\nqueries = 5", "cannot be combined"),
    ],
)
def test_bad_input_is_refused(overrides, tables, message):
    write_log([create_request(0, **overrides)])
    command, _ = run_toml(TOML + tables)
    assert command.status == 2
    assert message in command.err
