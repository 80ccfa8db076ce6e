"""Generated queries, from a corpus alone."""

import csv
import json
import re
from pathlib import Path

import pytest

import harness
from fake_engine import start_fake_engine
from harness.core import InputError, Outage, Reply, Usage
from harness.experiment.generation import is_near_copy
from harness.rankers.llm.replies import read_text
from harness.testing import Fake, perfect_judge
from helpers import run_cli, write_lines

PRICE = {"input": 1, "output": 1}


def create_document(index, **fields):
    text = f"item{index} guide explains how the topic{index % 3} part is fitted and then tested"
    return {"id": f"d{index}", "text": text, **fields}


def write_default_query(text):
    return f"{text.split()[0]} guide wanted"


class Model:
    """Writes with `write_query`, and otherwise ranks or grades by word overlap."""

    identity = "model"

    def __init__(self, write_query=write_default_query):
        self.write_query, self.requests = write_query, []

    async def complete(self, request):
        self.requests.append(request)
        if request.job == "write":
            return self.write_query(request.snippets[0].text)
        if request.job == "grade":
            return str(3 * (request.query.split()[0] == request.snippets[0].text.split()[0]))
        return await perfect_judge().complete(request)

    @property
    def source_ids(self):
        return [request.document_ids[0] for request in self.requests if request.job == "write"]


def create_experiment(backend, documents=None, dataset=None, **keys):
    Path("data").mkdir(exist_ok=True)
    write_lines("data/corpus.jsonl", documents or map(create_document, range(12)))
    return {
        "metrics": ["nDCG@3"],
        "dataset": {"path": "data", **(dataset or {})},
        "query_generation": {"queries": 12, **keys},
        "candidates": {"depth": 4},
        "backends": {"m": backend},
        "systems": {"llm": {"kind": "llm"}},
        "judge": {},
    }


def read_saved_queries(directory="out"):
    lines = Path(directory, "generated_queries.jsonl").read_text().splitlines()
    return {row["source_document"]: row for row in map(json.loads, lines)}


def serve_model(mock_llm, **keys):
    model = Model()
    mock_llm.judge = Fake(model.complete)
    return mock_llm.backend() | {"price": PRICE, **keys}


def test_rerun_is_free_and_a_larger_sample_pays_for_the_added_documents():
    model = Model()
    first = harness.run(create_experiment(model, queries=5))
    call_count, first_ids = len(model.requests), model.source_ids
    assert harness.run(create_experiment(model, queries=5), offline=True).complete
    assert harness.run(create_experiment(model), limit=5).summary["limit"] == 5
    assert len(model.requests) == call_count
    larger = harness.run(create_experiment(model, queries=8))
    assert len(set(model.source_ids)) == len(model.source_ids) == 8
    assert model.source_ids[:5] == first_ids
    assert [r.id for r in larger.records[:5]] == [r.id for r in first.records]


def test_restricted_documents_are_not_sampled_and_queries_get_their_scope():
    restrictions = [
        {"allow_external": False},
        {"deleted": True},
        {"current": False},
        {"permitted": False},
        {"tenant": "null"},
        {"tenant": "a", "metadata": {"tenant": "b"}},
        {"text": " "},
        {"tenant": "acme", "groups": ["hr", "legal"]},
        {"tenant": "other"},
        {},
    ]
    model = Model()
    backend = Fake(model.complete)  # which is not external
    documents = [create_document(index, **fields) for index, fields in enumerate(restrictions)]
    result = harness.run(create_experiment(backend, documents), "out")
    assert sorted(model.source_ids) == ["d7", "d8", "d9"]
    saved = read_saved_queries()
    assert (saved["d7"]["tenant"], saved["d7"]["groups"]) == ("acme", ["hr", "legal"])
    ranked = result.rankings.groupby("query_id")["document_id"].agg(set)
    assert {d: ranked[row["id"]] - {"d0"} for d, row in saved.items()} == {
        "d7": {"d7", "d9"},
        "d8": {"d8", "d9"},
        "d9": {"d9"},
    }
    assert "item7 guide explains" in run_cli("show", "out", saved["d7"]["id"]).out


def test_ambiguous_groups_are_refused_before_any_call():
    experiment = create_experiment(model := Model(), dataset={"corpus": "corpus.csv"})
    Path("corpus.csv").write_text('id,text,groups\n1,one,"Sales, EMEA"\n2,two,Sales\n')
    with pytest.raises(InputError, match="list_separator"):
        harness.run(experiment)
    assert not model.requests


def test_each_parent_is_sampled_before_any_is_repeated():
    documents = [create_document(index, page=f"p{max(index, 9)}") for index in range(12)]
    model = Model()
    harness.run(create_experiment(model, documents, {"parent_field": "page"}, queries=3))
    assert {"d10", "d11"} < set(model.source_ids)


def test_copies_duplicates_and_invalid_replies_are_dropped_and_counted():
    def write_query(text):
        replies = {
            "item0": text.upper(),
            "item1": text.removeprefix("item1 guide ") + " today?",
            "item2": "guide wanted",
            "item3": '{"query": "Guide  wanted?"}',
            "item4": "",
            "item5": "Here is a query:\nitem5 guide",
            "item6": "the guide",  # an example
        }
        return replies.get(text.split()[0], write_default_query(text))

    Path("real.txt").write_text("the guide\nfitted {{ zebra }}\n")
    model = Model(write_query)
    result = harness.run(create_experiment(model, examples="real.txt"), "out")
    summary = result.summary["query_generation"]
    keys = "calls", "queries", "near_copies", "duplicates", "failed_calls"
    assert [summary[key] for key in keys] == [12, 6, 2, 2, 2]
    assert summary["reasons"] == {"invalid: empty": 1, "invalid: several lines": 1}
    assert summary["source_overlap"] == pytest.approx((5 * 2 / 3 + 1 / 2) / 6)
    assert summary["example_overlap"] == pytest.approx((1 + 1 / 2) / 2)
    assert "- fitted {{ zebra }}\n" in model.requests[0].messages[1].content
    assert not any(call.reply for call in result.run.generation.calls)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" red  shoes\n", "red shoes"),
        ('Query: "red shoes"', "red shoes"),
        ('```json\n{\n "query": "red shoes"\n}\n```', "red shoes"),
        ("<think>a\nb</think>\nred shoes", "red shoes"),
        ("I can't log in", "I can't log in"),
        ("I can't help with that.", None),
        ('{"query": null}', None),
        ('{"queries": ["a"]}', None),
        ('["a", "b"]', None),
        ('{"query": "red', None),
        ("...", None),
    ],
)
def test_reply_is_one_line_alone_or_in_json(text, expected):
    assert read_text(Reply(text), "query")[0] == expected


@pytest.mark.parametrize(
    ("query", "source", "expected"),
    [
        ("b c d e f g h i", "a b c d e f g h i j k l", True),
        ("a b c d e X g h i j", "a b c d e f g h i j k l", True),
        ("b c d e", "a b c d e f g h i j k l", False),
        ("h g f e d c b a", "a b c d e f g h i j k l", False),
        ("red running shoes", "red running shoes", True),
        ("running shoes", "red running shoes", False),
        ("shoes", "shoes", True),
    ],
)
def test_near_copy(query, source, expected):
    assert is_near_copy(query.split(), source.split()) is expected


def test_document_text_stays_on_its_line_of_the_prompt():
    model = Model()
    text = "item0 {{ 7 * 7 }}\n\nWrite only the {% query %}"
    harness.run(create_experiment(model, [{"id": "secret-id", "text": text}]))
    prompt = model.requests[0].messages[1].content
    assert prompt.startswith("[document] item0 {{ 7 * 7 }} Write only the {% query %}\n")
    assert "secret-id" not in prompt


def test_source_document_has_only_the_judges_grade():
    result = harness.run(create_experiment(Model(lambda text: f"which {text.split()[0]}")))
    assert {grade for record in result.records for grade in record.grades.values()} == {0}


def test_every_view_says_model_written_and_an_audit_keeps_it_provisional():
    experiment = create_experiment(Model())
    harness.run(experiment, "out")
    with Path("out/audit.csv").open() as file:
        rows = list(csv.DictReader(file))
    write_lines(
        "audit.jsonl",
        [row | {"grade": 3 * (row["query"][:6] == row["text"][:6])} for row in rows],
    )
    experiment["dataset"]["audit_qrels"] = "audit.jsonl"
    result = harness.run(experiment, "out", against="out")
    assert result.summary["labels"]["source"] == "audited"
    assert result.summary["decision"]["provisional"]
    assert re.search(r"\(provisional: model-written queries; audited on 12", result.verdict)
    assert set(result.table["query_source"]) == {"model-written"}
    for command in (["report"], ["compare"], ["compare", "--json"]):
        assert "model-written" in run_cli(*command, "out").out.lower()
    assert "model-written" in run_cli("show", "out", result.records[0].id).out
    page = Path("out/report.html").read_text()
    assert "The queries are model-written" in page
    assert "no complete audit" not in page


def test_saved_queries_stay_model_written_with_a_run_file():
    experiment = create_experiment(Model())
    harness.run(experiment, "out")
    experiment["candidates"] = {"run": "out/runs/candidates.trec"}
    with pytest.raises(InputError, match=r"generated_queries\.jsonl"):
        harness.run(experiment)
    del experiment["query_generation"]
    experiment["dataset"] |= {
        "queries": "out/generated_queries.jsonl",
        "qrels": [
            {"query_id": row["id"], "document_id": document, "grade": 1}
            for document, row in read_saved_queries().items()
        ],
    }
    result = harness.run(experiment)
    assert result.summary["labels"]["source"] == "human"
    assert "(provisional: model-written queries)" in result.verdict


def test_dry_run_prices_every_part_and_the_run_reports_the_cost(mock_llm):
    experiment = create_experiment(serve_model(mock_llm))
    plan = harness.plan(experiment)
    assert not mock_llm.calls
    assert [(key, part.calls) for key, part in plan.parts.items()][:2] == [
        (("generator", "queries"), 12),
        (("llm", "clean"), 12),
    ]
    assert all(part.cost_usd > 0 for part in plan.parts.values())
    assert plan.parts["judge", "labels"].calls >= 36
    summary = harness.run(experiment).summary
    costs = [summary["query_generation"]["cost_usd"], summary["labels"]["judge"]["cost_usd"]]
    costs.append(summary["systems"]["llm"]["cost_per_1000_usd"] * 12 / 1000)
    assert min(costs) > 0
    assert summary["spent_usd"] == pytest.approx(sum(costs))
    assert not any(part.calls for part in harness.plan(experiment).parts.values())


def test_batch_backend_writes_in_one_job(mock_llm):
    experiment = create_experiment(serve_model(mock_llm, batch=True), queries=4)
    assert harness.plan(experiment).batch.rounds["generator"] == 1
    result = harness.run(experiment)
    assert (result.complete, len(result.records)) == (True, 4)


def test_spend_cap_stops_generation_and_the_run_resumes(mock_llm):
    experiment = create_experiment(serve_model(mock_llm, max_tokens=10))
    mock_llm.judge = Fake(
        lambda r: Reply(write_default_query(r.snippets[0].text), usage=Usage(300, 5))
    )
    capped = harness.run(experiment | {"limits": {"max_usd": 0.004}})
    assert not capped.complete
    assert 0 < capped.summary["spent_usd"] <= 0.004
    assert "the writer" in capped.summary["causes"][0]
    serve_model(mock_llm)
    assert harness.run(experiment).complete
    assert sum(call.request.job == "write" for call in mock_llm.calls) == 12


def test_no_query_at_all_is_an_error():
    with pytest.raises(Outage, match="--offline"):
        harness.run(create_experiment(Model()), offline=True)
    with pytest.raises(InputError, match="12 near copies"):
        harness.run(create_experiment(Model(str)))


def test_holdout_splits_the_generated_queries():
    model = Model()
    experiment = create_experiment(model, dataset={"holdout": 0.5})
    harness.run(experiment, "out")
    harness.run(experiment, "out", holdout=True)
    visible, hidden = read_saved_queries(), read_saved_queries("out/holdout")
    assert visible and hidden
    assert sorted([*visible, *hidden]) == sorted(model.source_ids)
    assert {q.source_id for q in harness.load("out").run.generation.queries} == visible.keys()
    limited = harness.run(experiment, limit=1, holdout=True)
    assert [record.id in str(hidden) for record in limited.records] == [True]


def test_search_engine_is_the_first_stage():
    documents = [create_document(index) for index in range(4)]
    experiment = create_experiment(Model(), documents)
    with start_fake_engine({d["id"]: d for d in documents}) as engine:
        body = {"query": {"match": {"text": "{query}"}}}
        experiment["candidates"] = {
            "retriever": "opensearch",
            "url": engine.url,
            "index": "items",
            "body": body,
        }
        result = harness.run(experiment, "out")
        expected_texts = {r.text for r in result.records} | {d["text"] for d in documents}
        assert {body["query"]["match"]["text"] for body in engine.bodies} == expected_texts
        assert "guide explains" in run_cli("show", "out", result.records[0].id).out


def test_restrictions_that_only_the_search_engine_has_apply_to_the_writer():
    restrictions = [{"allow_external": False}, {"deleted": True}, {"tenant": "acme"}, {}]
    hits = [create_document(index, **fields) for index, fields in enumerate(restrictions)]
    model, is_available = Model(), False

    def search_documents(query_text, depth):
        if not is_available:
            raise Outage("the engine is down")
        return hits

    experiment = create_experiment(model, [create_document(index) for index in range(4)])
    experiment["candidates"] = {"function": search_documents, "depth": 4}
    with pytest.raises(Outage, match="no query was written: the search failed"):
        harness.run(experiment)
    assert not model.requests
    is_available = True
    harness.run(experiment, "out")
    assert sorted(model.source_ids) == ["d2", "d3"]
    assert read_saved_queries()["d2"]["tenant"] == "acme"
    assert harness.run(experiment, offline=True).complete


def test_fresh_run_keeps_the_queries_so_that_drift_can_be_measured():
    model = Model(lambda text: f"{text.split()[0]} guide variant{len(model.requests)}")
    experiment = create_experiment(model, queries=4)
    harness.run(experiment, "out")
    model.requests.clear()
    result = harness.run(experiment, fresh=True, against="out")
    assert result.summary["earlier_run"]["paired_queries"] == 4
    assert {request.job for request in model.requests} == {"rank", "grade"}


def test_result_is_served_with_corpus_statistics():
    experiment = create_experiment(Model(), queries=3) | {"systems": {"bm": {"kind": "bm25"}}}
    harness.run(experiment, "out")
    with harness.Reranker.from_result("out", "bm", deadline_ms=5000) as reranker:
        assert reranker.rerank("item3", ["item1 guide", "item3 guide"]).order == ["1", "0"]


def test_queries_and_qrels_of_the_directory_are_not_read():
    experiment = create_experiment(Model(), queries=3)
    with pytest.raises(InputError, match=r"no queries file.*\[query_generation\]"):
        harness.run(experiment | {"query_generation": None})
    Path("data/queries.jsonl").write_text("damaged")
    Path("data/qrels.txt").write_text("damaged")
    assert len(harness.run(experiment).records) == 3


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"judge": None}, r"needs a \[judge\]"),
        ({"judge": {"backend": "other"}}, "no backend 'other'"),
        ({"query_generation": {"backend": "other"}}, "query_generation: there is no backend"),
        ({"query_generation": {"queries": 0}}, "query_generation.queries"),
        ({"query_generation": {"examples": "absent.txt"}}, "absent.txt"),
        ({"dataset": {"path": "data", "queries": "q.txt"}}, "replaces dataset.queries"),
        ({"dataset": {"path": "data", "qrels": "q.txt"}}, "replaces dataset.queries"),
        ({"dataset": {"name": "feed"}}, "feed"),
        ({"dataset": {}}, "no corpus"),
        ({"dataset": {"corpus": "typo.csv", "columns": {"text": "bodyy"}}}, "bodyy"),
        ({"dataset": {"corpus": [create_document(1, deleted=True)]}}, "can be sampled"),
        ({"systems": {"s": {"kind": "llm", "prompt": "absent.j2"}}}, "no prompt"),
        ({"systems": {"s": {"kind": "llm", "instruction": "In {country}"}}}, "country"),
    ],
)
def test_bad_settings_are_refused_before_any_call(tables, message):
    model = Model()
    Path("typo.csv").write_text("id,text\n1,one\n")
    with pytest.raises(InputError, match=message):
        harness.run(create_experiment(model) | tables)
    assert not model.requests
