"""A live first stage, against a fake engine on loopback."""

import json
import re
import ssl
import subprocess
from pathlib import Path

import pytest
import respx

import harness
from fake_engine import start_fake_engine
from harness.backends import retry_policy
from harness.core import InputError
from harness.report.terminal import format_plan
from harness.testing import perfect_judge
from helpers import run_cli

BODY = {"query": {"match": {"text": "{query}"}}}
QUERY_TEXTS = ['red "shoes"}, {query} \\', "hat"]
FIRST_FOUR = ["d0", "d1", "d2", "d3"]


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(retry_policy, "_policies", [retry_policy.RetryPolicy(initial_delay_s=0)])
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
    assert len(mock_llm.calls) == 1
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


def change_document(engine, change):
    if change:
        engine.documents["d1"] |= change
    else:
        del engine.documents["d1"]


def read_output_text(directory):
    return "".join(
        p.read_text() for p in Path(directory).rglob("*") if p.suffix in (".html", ".csv")
    )


CHANGES = [
    None,
    {"permitted": False},
    {"groups": ["board"]},
    {"allow_external": False},
    {"text": "[redacted]"},
]


@pytest.mark.parametrize("change", CHANGES)
def test_changed_text_is_in_no_new_call(engine, mock_llm, change):
    harness.run(create_experiment(engine))
    change_document(engine, change)
    result = harness.run(create_experiment(engine, mock_llm=mock_llm))
    assert result.complete
    assert "1 snapshot had a document" in result.summary["notes"][0]
    assert "word2end" in join_prompts(mock_llm)
    assert "word1end" not in join_prompts(mock_llm)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("command", ["run", "report"])
def test_changed_text_is_in_no_new_file(engine, change, command):
    Path("qrels.csv").write_text("query_id,document_id,grade\nhat,d3,1\n")
    harness.run(create_experiment(engine), "out")
    assert "word1end" in Path("out/report.html").read_text()
    change_document(engine, change)
    if command == "run":
        harness.run(create_experiment(engine), "new")
        text = read_output_text("new")
    else:
        assert run_cli("report", "out").status == 0
        text = Path("out/report.html").read_text()
    assert "word2end" in text
    assert "word1end" not in text


@pytest.mark.parametrize("change", [{"permitted": False}, {"text": "[redacted]"}])
def test_changed_text_is_not_shown_or_planned(engine, mock_llm, change):
    experiment = create_experiment(engine, mock_llm=mock_llm)
    harness.run(experiment, "out")
    change_document(engine, change)
    shown = run_cli("show", "out", "hat").out
    assert "--- reply" not in shown
    planned = str(harness.plan(experiment).parts)
    for text in (shown, planned):
        assert "word2end" in text
        assert "word1end" not in text
    assert b"word1end" not in read_written_bytes("snapshots*")


@pytest.mark.parametrize("change", [{"permitted": False}, {"text": "[redacted]"}])
def test_changed_text_is_not_exported(engine, change):
    result = harness.run(create_experiment(engine))
    document_count = harness.export(result, "candidates", "train.jsonl").document_count
    change_document(engine, change)
    assert harness.export(result, "candidates", "train.jsonl").document_count == document_count - 1
    text = Path("train.jsonl").read_text()
    assert ("word2end" in text, "word1end" in text, "redacted" in text) == (True, False, False)


def test_kept_result_loses_withdrawn_text(engine):
    harness.run(create_experiment(engine), "out")
    engine.documents["d1"]["permitted"] = False
    experiment = create_experiment(engine) | {
        "gates": [{"system": "candidates", "value": "nDCG@10", "min": 1}]
    }
    assert harness.run(experiment, "out", against="out").directory == Path("out/failed")
    assert b"word1end" not in read_written_bytes()


@pytest.mark.parametrize(("status", "offline"), [(200, True), (503, False), (401, False)])
def test_unchecked_text_replays_stored_calls_and_goes_nowhere(engine, mock_llm, status, offline):
    experiment = create_experiment(engine, mock_llm=mock_llm)
    first = harness.run(experiment, "out")
    engine.status, engine.bodies, received = status, [], {True: [], False: []}
    result = harness.run(experiment, "new", offline=offline)
    assert (result.complete, get_order(result, "llm")) == (True, get_order(first, "llm"))
    assert ("could not be checked" in " ".join(result.summary["notes"])) != offline
    assert "word1end" not in read_output_text("new")
    assert "not compared with the search engine" in read_output_text("new")

    def create_system(external):
        def rank_snippets(query, snippets):
            received[external] += snippets
            return snippets

        return {"kind": "python", "function": rank_snippets, "external": external}

    experiment["systems"] = {
        "llm": {"kind": "llm", "depth": 3},
        "local": create_system(False),
        "remote": create_system(True),
    }
    assert not harness.run(experiment, offline=offline).complete
    assert (len(mock_llm.calls), len(received[True]), len(received[False])) == (1, 0, 4)
    assert bool(engine.bodies) != offline


def test_unchecked_text_is_not_shown_or_planned(engine, mock_llm):
    harness.run(create_experiment(engine), "out")
    engine.status = 503
    (calls,) = harness.plan(create_experiment(engine, mock_llm=mock_llm)).parts.values()
    assert (calls.calls, calls.example) == (1, None)
    assert run_cli("report", "out").status == 0
    for text in (run_cli("show", "out", "hat").out, Path("out/report.html").read_text()):
        assert "HTTP 503" in text
        assert "word1end" not in text


def test_reply_to_unchecked_text_is_not_saved(engine, mock_llm):
    experiment = create_experiment(engine, mock_llm=mock_llm)
    for directory, offline in (("out", False), ("new", True)):
        harness.run(experiment, directory, offline=offline)
        (call,) = harness.load(directory).records[0].entries["llm"].ranking.calls
        assert bool(call.reply) != offline


def test_offline_dry_run_sends_no_search(engine, mock_llm):
    harness.run(create_experiment(engine))
    plan = harness.plan(create_experiment(engine, mock_llm=mock_llm), offline=True)
    (calls,) = plan.parts.values()
    assert (calls.calls, calls.example, len(engine.bodies)) == (1, None, 1)


@pytest.mark.parametrize("offline", [False, True])
def test_dry_run_says_whether_it_searched(engine, offline):
    harness.run(create_experiment(engine))
    engine.bodies.clear()
    text = format_plan(harness.plan(create_experiment(engine), offline=offline), is_verbose=True)
    assert ("Nothing was sent" in text) == (not engine.bodies) == offline
    assert ("The search engine was queried" in text) != offline


@pytest.mark.parametrize(("offline", "message"), [(True, "no snapshot"), (False, "HTTP 503")])
def test_dry_run_without_search_results_is_refused(engine, mock_llm, offline, message):
    engine.status = 503
    with pytest.raises(InputError, match=f"cannot be counted.*{message}"):
        harness.plan(create_experiment(engine, mock_llm=mock_llm), offline=offline)


def test_result_without_local_snapshots_sends_no_search(engine):
    harness.run(create_experiment(engine), "out")
    Path(".harness/snapshots").rename("moved")
    assert "no snapshots" in harness.load("out").documents.load_error
    assert len(engine.bodies) == 1


def test_offline_run_sends_no_search_for_a_kept_result(engine):
    Path("qrels.csv").write_text("query_id,document_id,grade\nhat,d1,1\ncap,d1,1\n")
    Path("queries.txt").write_text("hat\ncap\n")
    harness.run(create_experiment(engine), "out")
    assert harness.run(create_experiment(engine), "out", limit=1, offline=True).complete
    assert len(engine.bodies) == 2


@pytest.mark.parametrize("id_field", [None, "sku"])
@pytest.mark.parametrize("restriction", [{}, {"tenant": "acme"}])
@pytest.mark.parametrize("is_one_page", [False, True])
def test_id_with_two_texts_is_refused(engine, mock_llm, id_field, restriction, is_one_page):
    Path("queries.txt").write_text("hat\ncap\n")
    Path("qrels.csv").write_text("query_id,document_id,grade\nhat,d1,1\ncap,d1,1\n")
    acme = {"sku": "d1", "text": "acme hat", **restriction}
    globex = {"sku": "d1", "text": "globex cap"}
    engine.documents_by_query = {"hat": {"d1": acme}, "cap": {"x" if id_field else "d1": globex}}
    if is_one_page:
        engine.overrides = {"hits": {"hits": [{"_id": "d1", "_source": s} for s in (acme, globex)]}}
    dataset = {"columns": {"document_id": id_field}} if id_field else {}
    for _ in range(2):
        with pytest.raises(InputError, match=r"'d1' has two different texts.*document_id"):
            harness.run(create_experiment(engine, dataset, mock_llm))
    assert not mock_llm.calls


def test_id_with_two_tenants_is_refused(engine):
    sources = [{"text": "Terms of use", "tenant": tenant} for tenant in ("acme", "globex")]
    engine.overrides = {"hits": {"hits": [{"_id": "d1", "_source": s} for s in sources]}}
    with pytest.raises(InputError, match="'d1' has two different texts or tenants"):
        harness.run(create_experiment(engine))


def test_id_with_two_texts_in_two_systems_needs_a_corpus_file(engine, mock_llm):
    def search_items(text, depth):
        return [{"id": "d1", "text": "another hat"}]

    experiment = create_experiment(engine, mock_llm=mock_llm)
    experiment["systems"]["second"] = {"kind": "search", "function": search_items}
    with pytest.raises(InputError, match=r"two different texts.*'candidates' and .*'second'"):
        harness.run(experiment)
    assert not mock_llm.calls
    experiment["dataset"]["corpus"] = [{"id": f"d{n}", "text": f"file {n}"} for n in range(8)]
    assert harness.run(experiment).documents.get_text("hat", "d1") == "file 1"


def test_restriction_from_a_second_search_precedes_every_call(engine, mock_llm):
    def search_items(text, depth):
        return [engine.documents[d] | {"id": d, "permitted": d != "d1"} for d in ("d1", "d3")]

    experiment = create_experiment(engine, mock_llm=mock_llm)
    experiment["systems"]["second"] = {"kind": "search", "function": search_items}
    assert get_order(harness.run(experiment)) == ["d0", "d2", "d3"]
    assert "word1end" not in join_prompts(mock_llm)


def test_refused_enlargement_keeps_the_first_page(engine):
    engine.documents["d1"]["permitted"], engine.max_size = False, 10
    for _ in range(2):
        result = harness.run(create_experiment(engine))
        assert (result.complete, get_order(result)) == (True, ["d0", "d2", "d3"])
        assert re.search("1 query .*first page.*rank_window_size", result.summary["notes"][0])


@pytest.mark.parametrize("has_snapshot", [False, True])
def test_hybrid_query_without_a_pipeline_is_refused(engine, has_snapshot):
    """The scores are the constants of OpenSearch's HybridSearchResultFormatUtil, as floats."""
    if has_snapshot:
        harness.run(create_experiment(engine))
    hit = {"_id": "d1", "_source": engine.documents["d1"]}
    scores = [-9549511700.0, -4422440400.0, 0.5, -9549511700.0]
    engine.overrides = {"hits": {"hits": [hit | {"_score": score} for score in scores]}}
    with pytest.raises(InputError, match='search_pipeline = "NAME"'):
        harness.run(create_experiment(engine))


def test_private_ca_is_trusted_and_a_certificate_error_is_named(engine, monkeypatch):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem "
        "-out ca.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1 "
        "-addext keyUsage=digitalSignature,keyCertSign"
    )
    subprocess.run(command.split(), check=True, capture_output=True)
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ssl_context.load_cert_chain("ca.pem", "key.pem")
    with start_fake_engine(engine.documents, ssl_context) as tls_engine:
        experiment = create_experiment(tls_engine)
        error = harness.run(experiment).records[0].entries["candidates"].ranking.error
        assert re.search("certificate verify failed.*SSL_CERT_FILE", error)
        monkeypatch.setenv("SSL_CERT_FILE", str(Path("ca.pem").resolve()))
        assert get_order(harness.run(experiment)) == FIRST_FOUR
        monkeypatch.setenv("SSL_CERT_FILE", "absent.pem")
        with pytest.raises(InputError, match="certificate environment variables"):
            harness.run(experiment)


def test_private_history_of_a_feed_is_not_searched():
    received = []

    def search_items(text, depth):
        received.append(text)
        return [{"id": "c"}]

    events = [(user, item, 1) for user, item in ("ua", "vb")] + [("u", "c", 9), ("v", "c", 9)]
    dataset = {
        "interactions": [
            dict(zip(("user_id", "item_id", "timestamp"), e, strict=True)) for e in events
        ],
        "corpus": [{"id": item, "text": f"item{item}"} for item in "abc"],
        "users": [{"user_id": user, "allow_external": user == "u"} for user in "uv"],
        "split_time": 5,
    }
    assert harness.run({"dataset": dataset, "candidates": {"function": search_items}}).complete
    assert ["itema" in text for text in received] == [True]


def test_recheck_keeps_a_snapshot_whose_documents_only_moved(engine, mock_llm):
    harness.run(create_experiment(engine))
    engine.documents = dict(reversed(engine.documents.items()))
    result = harness.run(create_experiment(engine, mock_llm=mock_llm))
    assert (result.complete, get_order(result)) == (True, FIRST_FOUR)


@pytest.mark.parametrize("change", [{"permitted": False}, {"text": "[redacted]"}])
def test_new_response_deletes_the_snapshots_that_it_contradicts(engine, change):
    harness.run(create_experiment(engine))
    change_document(engine, change)
    harness.run(create_experiment(engine, body={"query": {"match": {"title": "{query}"}}}))
    assert b"word1end" not in read_written_bytes()
    assert not harness.run(create_experiment(engine), offline=True).complete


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
