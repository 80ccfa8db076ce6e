"""A live first stage, against a fake engine on loopback."""

import json
import re
from pathlib import Path

import pytest
import respx
from tenacity import wait_none

import harness
from fake_engine import start_fake_engine
from harness.core import InputError
from harness.rankers.retrieval import search
from harness.testing import perfect_judge
from helpers import run_cli

BODY = {"query": {"match": {"text": "{query}"}}}
QUERY_TEXTS = ['red "shoes"}, {query} \\', "hat"]
FIRST_FOUR = ["d0", "d1", "d2", "d3"]


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(search, "_RETRY_WAIT", wait_none())
    Path("queries.txt").write_text("\n".join([*QUERY_TEXTS, "hat"]))
    Path("qrels.csv").write_text("query_id,document_id,grade\nhat,d1,1\nhat,d3,1\n")
    documents = {f"d{n}": {"id": n, "text": f"word{n}end" + " hat" * n} for n in range(8)}
    with start_fake_engine(documents) as fake_engine:
        yield fake_engine


def create_search_table(engine, **keys):
    return {"retriever": "opensearch", "url": engine.url, "index": "items", "body": BODY, **keys}


def create_experiment(engine, dataset=None, mock_llm=None, **keys):
    experiment = {
        "dataset": {"queries": "queries.txt", "qrels": "qrels.csv", **(dataset or {})},
        "candidates": create_search_table(engine, depth=4, **keys),
    }
    if mock_llm:
        mock_llm.judge = perfect_judge()
        experiment |= {"backends": {"m": mock_llm.backend()}, "systems": {"llm": {"kind": "llm"}}}
    return experiment


def get_order(result, system="candidates"):
    return result.records[-1].entries[system].ranking.order


def read_written_bytes(pattern="*"):
    return b"".join(path.read_bytes() for path in Path().rglob(pattern) if path.is_file())


def join_prompts(mock_llm):
    return " ".join(str(call.body) for call in mock_llm.calls)


def test_query_is_substituted_as_a_value(engine):
    qrels = [{"query_id": QUERY_TEXTS[0], "document_id": "d1", "grade": 1}]
    assert get_order(harness.run(create_experiment(engine, {"qrels": qrels}))) == FIRST_FOUR
    query = {"match": {"text": QUERY_TEXTS[0]}}
    assert engine.bodies == [{"_source": True, "query": query, "size": 4}]


def test_rerun_replays_order_and_latency_until_fresh(engine, mock_llm):
    experiment = create_experiment(engine, mock_llm=mock_llm)
    first = harness.run(experiment)
    engine.documents = dict(reversed(engine.documents.items()))
    del engine.documents["d7"], engine.documents["d6"]
    for options in ({}, {"offline": True}):
        replayed = harness.run(experiment, **options)
        assert replayed.complete
        assert replayed.records[0].entries["candidates"] == first.records[0].entries["candidates"]
    assert (len(engine.bodies), len(mock_llm.calls)) == (1, 1)
    assert b"word1end" not in read_written_bytes("calls.sqlite*")
    assert get_order(harness.run(experiment, fresh=True)) == ["d5", "d4", "d3", "d2"]
    assert b"word0end" not in read_written_bytes()


def test_offline_run_without_snapshot_is_incomplete(engine):
    assert not harness.run(create_experiment(engine), offline=True).complete
    assert not engine.bodies


@pytest.mark.parametrize("restriction", [{"permitted": False}, {"metadata": {"tenant": "acme"}}])
def test_ineligible_hit_is_replaced_and_its_text_is_not_kept(engine, mock_llm, restriction):
    engine.documents["d1"] |= restriction
    for _ in range(2):
        result = harness.run(create_experiment(engine, mock_llm=mock_llm), "out")
        assert get_order(result) == ["d0", "d2", "d3", "d4"]
        assert result.records[0].grades == {"d3": 1}
    assert "word2end" in join_prompts(mock_llm)
    assert b"word1end" not in read_written_bytes() + join_prompts(mock_llm).encode()


@pytest.mark.parametrize(
    "change", [None, {"deleted": True}, {"groups": ["board"]}, {"allow_external": False}]
)
def test_snapshot_text_is_checked_again_before_a_new_call(engine, mock_llm, change):
    harness.run(create_experiment(engine))
    if change:
        engine.documents["d1"] |= change
    else:
        del engine.documents["d1"]
    experiment = create_experiment(engine, mock_llm=mock_llm)
    assert harness.run(experiment).complete
    assert "word2end" in join_prompts(mock_llm)
    assert "word1end" not in join_prompts(mock_llm)


def test_recheck_keeps_a_snapshot_whose_documents_only_moved(engine, mock_llm):
    harness.run(create_experiment(engine))
    engine.documents = dict(reversed(engine.documents.items()))
    result = harness.run(create_experiment(engine, mock_llm=mock_llm))
    assert (result.complete, get_order(result)) == (True, FIRST_FOUR)


def test_no_call_is_sent_if_the_recheck_fails(engine, mock_llm):
    harness.run(create_experiment(engine))
    engine.status = 503
    assert not harness.run(create_experiment(engine, mock_llm=mock_llm)).complete
    assert not mock_llm.calls


def test_new_response_invalidates_snapshots_with_outdated_restrictions(engine):
    harness.run(create_experiment(engine))
    engine.documents["d1"]["permitted"] = False
    harness.run(create_experiment(engine, body={"query": {"match": {"title": "{query}"}}}))
    assert b"word1end" not in read_written_bytes()
    assert "d1" not in get_order(harness.run(create_experiment(engine)))


@pytest.mark.parametrize(
    "overrides", [{"timed_out": True}, {"_shards": {"total": 2, "successful": 1, "failed": 1}}]
)
def test_partial_response_is_an_outage_and_is_not_snapshotted(engine, overrides):
    engine.overrides = overrides
    result = harness.run(create_experiment(engine))
    assert not result.complete
    assert "partial" in result.records[0].entries["candidates"].ranking.error
    engine.overrides = {}
    assert harness.run(create_experiment(engine)).complete


@pytest.mark.parametrize(
    ("status", "overrides", "message"),
    [
        (404, {"error": {"root_cause": [{"reason": "no such index [items]"}]}}, "no such index"),
        (401, {"error": "Unauthorized"}, "credentials.*api_key_env"),
        (400, {"error": {"reason": "unknown query [mach]"}}, "unknown query"),
        (200, {"_shards": {"total": 0}}, "index was not found"),
        (200, {"hits": {"hits": []}}, "matches nothing for any query"),
        (200, {"hits": {"hits": [{"_id": "d1"}]}}, "no _source"),
        (200, {"hits": {"hits": [{"_id": "d1", "_source": {"name": "a"}}]}}, "text_fields"),
        (
            200,
            {"hits": {"hits": [{"_id": "x", "_source": {"text": "a"}}]}},
            "no document in common",
        ),
        (200, {"hits": {"hits": [{"_id": "d1", "_source": {"acl": ["a"]}}]}}, "'acl'"),
    ],
)
def test_engine_error_is_an_input_error_and_is_not_snapshotted(engine, status, overrides, message):
    engine.status, engine.overrides = status, overrides
    with pytest.raises(InputError, match=message):
        harness.run(create_experiment(engine))
    assert not Path(".harness/snapshots").exists()


@pytest.mark.parametrize("dataset", [{"columns": {"deleted": "gone"}}, {"text_fields": ["gone"]}])
def test_field_name_that_no_hit_has_is_refused(engine, dataset):
    with pytest.raises(InputError, match="'gone'"):
        harness.run(create_experiment(engine, dataset))


@pytest.mark.parametrize(
    "source",
    [
        False,
        "text",
        ["title", "text"],
        {"includes": ["text"]},
        *({"excludes": [name]} for name in ("Tenant", "meta*", "*", "acl", "is_deleted", "state")),
    ],
)
def test_source_filter_that_could_hide_eligibility_is_refused(engine, source):
    dataset = {"columns": {"deleted": "state.gone"}}
    with pytest.raises(InputError, match="would hide eligibility"):
        harness.run(create_experiment(engine, dataset, body={**BODY, "_source": source}))
    assert not engine.bodies


def test_source_filter_may_exclude_ordinary_fields(engine):
    source = {"excludes": ["embedding", "*_vector"]}
    assert harness.run(create_experiment(engine, body={**BODY, "_source": source})).complete
    assert engine.bodies[0]["_source"] == source


@pytest.mark.parametrize(
    ("key", "expected"), [("k3y-value", "ApiKey k3y-value"), ("u:k3y", "Basic dTprM3k=")]
)
def test_key_is_sent_and_never_written(engine, monkeypatch, key, expected):
    monkeypatch.setenv("SEARCH_KEY", key)
    harness.run(create_experiment(engine, retriever="elasticsearch", api_key_env="SEARCH_KEY"), "o")
    assert engine.authorization == expected
    assert key.encode() not in read_written_bytes()


def test_rerankers_probes_slate_and_views_need_no_corpus(engine, mock_llm):
    engine.documents["d0"]["source"] = engine.documents["d2"]["source"] = "shop"
    experiment = create_experiment(engine, mock_llm=mock_llm)
    experiment["systems"] |= {
        "bm25": {"kind": "bm25"},
        "second": create_search_table(engine, kind="search", depth=6),
    }
    experiment |= {"order": {}, "adversarial": {}, "slate": {"per_source": 1}}
    assert harness.plan(experiment).parts
    result = harness.run(experiment, "out")
    assert result.complete
    assert get_order(result, "bm25") == ["d3", "d2", "d1", "d0"]
    assert get_order(result, "second") == [*FIRST_FOUR, "d4", "d5"]
    assert result.records[0].entries["candidates"].slate == ["d0", "d1", "d3"]
    assert "word0end" in Path("out/unjudged.csv").read_text()
    assert "word1end" in run_cli("show", "out", "hat").out
    assert harness.load("out").documents.get_text("hat", "d0") == "word0end"


def test_corpus_file_supplies_text_and_adds_restrictions(engine):
    corpus = [{"id": f"d{n}", "text": f"file {n}", "permitted": n != 0} for n in range(8)]
    engine.documents = {key: {"permitted": key != "d2"} for key in engine.documents}
    result = harness.run(create_experiment(engine, {"corpus": corpus}))
    assert get_order(result) == ["d1", "d3", "d4", "d5"]
    assert result.documents.get_text("hat", "d1") == "file 1"


@pytest.mark.parametrize("prefix", ["", "async "])
def test_function_is_dispatched_without_retriever_key(engine, prefix):
    module = f"my_search_{len(prefix)}"
    records = json.dumps([{"id": "d3", "text": "a"}, {"id": "d1", "text": "b"}] * 2)
    Path(f"{module}.py").write_text(f"{prefix}def search(text, depth):\n    return {records}\n")
    experiment = create_experiment(engine) | {"candidates": {"function": f"{module}:search"}}
    assert get_order(harness.run(experiment)) == ["d3", "d1"]


def test_closures_of_one_function_do_not_share_snapshots(engine):
    def create_function(document_id):
        return lambda text, depth: [{"id": document_id, "text": "hat"}]

    for document_id in ("d1", "d3"):
        candidates = {"function": create_function(document_id)}
        result = harness.run(create_experiment(engine) | {"candidates": candidates})
        assert get_order(result) == [document_id]


def test_function_exception_is_an_outage_without_its_message(engine):
    def search_items(text, depth):
        raise ConnectionError("token=s3cret")

    result = harness.run(create_experiment(engine) | {"candidates": {"function": search_items}})
    error = result.records[0].entries["candidates"].ranking.error
    assert "ConnectionError in test_search.py" in error
    assert "s3cret" not in error


@pytest.mark.parametrize("is_partial", [False, True])
def test_solr_example_of_the_manual(engine, is_partial):
    page = (Path(__file__).parents[2] / "docs/search.md").read_text("utf-8")
    Path("solr_search.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    experiment = create_experiment(engine) | {"candidates": {"function": "solr_search:search"}}
    documents = [{"id": "d3", "title": ["A hat"], "text": ["Red."], "_version_": 1}]
    body = {"responseHeader": {"partialResults": is_partial}, "response": {"docs": documents}}
    with respx.mock:
        respx.post("http://127.0.0.1:8983/solr/products/select").respond(json=body)
        result = harness.run(experiment)
    assert result.complete != is_partial
    assert result.documents.get_text("hat", "d3") == (None if is_partial else "A hat Red.")
