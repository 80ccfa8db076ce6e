import gzip
import json
import re
import runpy
import shlex
import textwrap
from pathlib import Path

import pytest

import harness
from harness.testing import perfect_judge
from helpers import run_cli, write_data, write_lines

GUIDE = Path(__file__).parents[2] / "docs/guides/cheaper-and-faster.md"
OUT = Path("train.jsonl")


def read_lines(path=OUT):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def list_ids(example):
    return [text.split()[1] for text in example["documents"]]


def score_by_index(query, snippets):
    return {snippet.id: 2 * int(snippet.id[-1]) - 3 for snippet in snippets}


def reverse_order(query, snippets):
    return [snippet.id for snippet in reversed(snippets)]


def create_system(function=score_by_index, **keys):
    return {"kind": "python", "function": function, **keys}


def run_systems(systems, **tables):
    experiment = {"dataset": {"path": "."}, "candidates": {"run": "first.trec", "depth": 5}}
    return harness.run(experiment | {"systems": systems} | tables, "out")


def update_documents(**changes_by_id):
    """A change of None removes the document."""
    rows = [(row, changes_by_id.get(row["id"], {})) for row in read_lines("corpus.jsonl")]
    write_lines("corpus.jsonl", [row | changes for row, changes in rows if changes is not None])


def export_teacher(out=OUT):
    return run_cli("export", "out", "--system", "teacher", "--out", out)


@pytest.fixture(autouse=True)
def dataset_files(isolated):
    write_data(depth=5)


@pytest.fixture(autouse=True)
def blank_report(monkeypatch):
    """Drawing the charts would take most of each test's time."""
    monkeypatch.setattr("harness.api._render_page", lambda *_: "<title>Reranker report")


def test_command_and_function_write_the_scores_within_the_depth():
    result = run_systems({"teacher": create_system(depth=3)})
    assert export_teacher() == (0, "Wrote 3 queries with 9 documents to train.jsonl\n", "")
    assert OUT.read_text().splitlines()[0] == json.dumps(
        {
            "query": "query 0",
            "documents": ["text q0d2 grade 0", "text q0d1 grade 0", "text q0d0 grade 0"],
            "scores": [1.0, -1.0, -3.0],
        }
    )
    assert harness.export(result, "teacher", "new/copy.jsonl").query_count == 3
    assert read_lines("new/copy.jsonl") == read_lines()


@pytest.mark.parametrize(
    ("system", "expected_scores"),
    [
        (create_system(reverse_order), [1, 0.75, 0.5, 0.25, 0]),
        (create_system(reverse_order, depth=3), [1, 0.5, 0]),
        (create_system(lambda *item: reverse_order(*item)[:2], top_n=2), [1, 0.5, 0, 0, 0]),
        (create_system(lambda _, snippets: snippets[-1:], allow_subset=True), [1, 0, 0, 0, 0]),
    ],
)
def test_scores_come_from_ranks_and_unreturned_documents_tie(system, expected_scores):
    run_systems({"teacher": system})
    assert "The scores of 3 queries are from ranks." in export_teacher().out
    assert read_lines()[0]["scores"] == expected_scores
    assert list_ids(read_lines()[0])[0] == f"q0d{len(expected_scores) - 1}"


def test_documents_without_a_score_are_omitted():
    system = create_system(lambda query, s: score_by_index(query, s[3:]), allow_subset=True)
    summary = harness.export(run_systems({"teacher": system}), "teacher", OUT)
    assert summary.omitted_documents == {"no score": 9}
    assert list_ids(read_lines()[0]) == ["q0d4", "q0d3"]


def test_fallback_in_an_earlier_stage_and_when_skip_are_omitted():
    first = create_system(lambda query, snippets: [] if query == "query 0" else snippets)
    teacher = create_system(after="first", when=lambda query, _: query != "query 1")
    run_systems({"first": first, "teacher": teacher})
    assert export_teacher().out.splitlines()[1:] == [
        "Left out 1 query: a stage fell back.",
        "Left out 1 query: skipped by when.",
    ]
    assert [example["query"] for example in read_lines()] == ["query 2"]


def test_fallback_of_one_window_omits_the_query(mock_llm):
    def grade_snippets(messages):
        labels = re.findall(r"^\[(\w+)\] text", messages[-1]["content"], re.MULTILINE)
        return "no" if "q1d4" in str(messages) else json.dumps(dict.fromkeys(labels, 50))

    mock_llm.judge = grade_snippets
    teacher = {"kind": "llm", "strategy": "groupwise", "window": 3}
    result = run_systems({"teacher": teacher}, backends={"model": mock_llm.backend()})
    outcomes = [call.outcome for call in result.records[1].entries["teacher"].ranking.calls]
    assert outcomes == ["valid", "invalid"]
    assert harness.export("out", "teacher", OUT).omitted_queries == {"a stage fell back": 1}
    assert [example["query"] for example in read_lines()] == ["query 0", "query 2"]


def test_queries_that_early_stopping_omits_are_absent():
    write_data(queries=4, depth=5, grade=lambda query, index: int(index == 4 and query > 0))
    with Path("qrels.txt").open("a") as file:
        file.write("q0 0 q1d0 1\n")
    result = run_systems({"teacher": create_system()}, decision={"early_stopping": True})
    summary = harness.export(result, "teacher", OUT)
    assert summary.omitted_queries == {"early stopping did not run the system": 1}
    assert {example["query"] for example in read_lines()} == {"query 1", "query 2", "query 3"}


@pytest.mark.parametrize("is_external", [True, False])
def test_restricted_documents_are_omitted_even_if_later_released(is_external):
    update_documents(q0d1={"allow_external": False}, q0d2={"allow_external": False})
    run_systems({"teacher": create_system(reverse_order, external=is_external)})
    update_documents(q0d2={"allow_external": True})
    assert "2 documents: restricted by allow_external: false." in export_teacher().out
    assert list_ids(read_lines()[0]) == ["q0d4", "q0d3", "q0d0"]


def test_documents_that_changed_after_the_run_are_omitted():
    update_documents(q0d3={"price": 1})
    result = run_systems({"teacher": create_system(fields=["price"])})
    update_documents(
        q0d0={"text": "text other"},
        q0d1={"allow_external": False},
        q0d2={"unread_field": 1},
        q0d3={"price": 2},
        q1d0={"permitted": False},
        q1d1=None,
        **{f"q2d{index}": None for index in range(4)},
    )
    summary = harness.export(result, "teacher", OUT)
    assert list(map(list_ids, read_lines())) == [["q0d4", "q0d2"], ["q1d4", "q1d3", "q1d2"]]
    assert summary.omitted_queries == {"fewer than two documents to export": 1}
    assert summary.omitted_documents == {
        "changed after the run": 2,
        "restricted by allow_external: false": 1,
        "removed or no longer eligible": 6,
    }


@pytest.mark.parametrize("passages", ["first", "lexical", "all"])
def test_text_is_what_the_system_read(passages):
    whole_text, texts_by_query = "one two three four five six query seven eight", {}
    update_documents(q0d0={"text": whole_text, "price": 5, "colour": "red"})
    write_lines("queries.jsonl", [{"id": "q0", "text": "query 0", "country": "Peru"}])

    def record_texts(query, snippets):
        texts_by_query[query] = {snippet.format_text() for snippet in snippets}
        return {snippet.id: len(snippet.text) for snippet in snippets}

    keys = {"snippet_words": 4, "fields": ["price"], "instruction": "In {country}."}
    run_systems({"teacher": create_system(record_texts, passages=passages, **keys)})
    export_teacher()
    [example] = read_lines()
    assert example["query"] == "In Peru.\nquery 0"
    if passages == "all":
        assert f"{whole_text} | price: 5" in example["documents"]
    else:
        assert set(example["documents"]) == texts_by_query[example["query"]]


def test_chunks_and_unanswerable_queries_are_exported():
    update_documents(
        **{f"q{q}d{d}": {"page": f"p{q}{d // 3}"} for q in (0, 1, 2) for d in range(5)}
    )
    Path("qrels.txt").write_text("q0 0 p01 1\nq1 0 p11 1\n")
    queries = [row | {"answerable": row["id"] != "q2"} for row in read_lines("queries.jsonl")]
    write_lines("queries.jsonl", queries)
    dataset = {"path": ".", "parent_field": "page"}
    run_systems({"teacher": create_system()}, dataset=dataset, cutoff={"min_recall": 0.9})
    export_teacher()
    expected_ids = [[f"q{q}d{d}" for d in (4, 3, 2, 1, 0)] for q in range(3)]
    assert list(map(list_ids, read_lines())) == expected_ids


def test_query_log_without_judgments_is_exported():
    Path("log.txt").write_text("text grade\ngrade text q0d1\n")
    dataset = {"corpus": "corpus.jsonl", "queries": "log.txt"}
    run_systems({"teacher": create_system()}, dataset=dataset, candidates={"depth": 3})
    assert harness.export("out", "teacher", OUT).document_count == 6


def test_data_from_python_is_exported_only_from_the_result_in_memory():
    dataset = {"path": ".", "corpus": read_lines("corpus.jsonl")}
    result = run_systems({"teacher": create_system()}, dataset=dataset)
    status, _, error = export_teacher()
    assert (status, "given from Python" in error) == (2, True)
    assert harness.export(result, "teacher", OUT).document_count == 15


def test_result_without_checksums_needs_an_unchanged_corpus():
    run_systems({"teacher": create_system()})
    records = Path("out/records.jsonl.gz")
    header, *lines = map(json.loads, gzip.decompress(records.read_bytes()).splitlines())
    del header["text_checksums"]
    records.write_bytes(gzip.compress("\n".join(map(json.dumps, [header, *lines])).encode()))
    assert harness.export("out", "teacher", OUT).document_count == 15
    update_documents(q0d0={"text": "other"})
    with pytest.raises(harness.InputError, match="the corpus changed after the run"):
        harness.export("out", "teacher", OUT)


def test_held_out_queries_are_never_exported():
    write_data(queries=10, depth=5)
    experiment = {
        "dataset": {"path": ".", "holdout": 0.4},
        "candidates": {"run": "first.trec"},
        "systems": {"teacher": create_system()},
    }
    run_systems(experiment["systems"])
    held_out = harness.run(experiment, "out", holdout=True)
    for result, message in (
        (held_out, "never exported"),
        ("out/holdout", "never exported"),
        ("out", "again with holdout = 0.4"),
    ):
        with pytest.raises(harness.InputError, match=message):
            harness.export(result, "teacher", OUT)
    harness.run(experiment, "out")
    assert export_teacher().status == 0
    queries = [line["query"] for line in read_lines()] + [r.text for r in held_out.records]
    assert sorted(queries) == [f"query {index}" for index in range(10)]


def test_feed_exports_histories_except_those_of_private_users():
    Path("items.csv").write_text("item_id,title\na,Rye\nb,Oats\nc,Corn\nd,Rice\n")
    Path("users.csv").write_text("user_id,allow_external\nann,true\nbob,false\n")
    events = ["ann,a,2026-02-10", "bob,b,2026-02-11", "ann,b,2026-03-02", "bob,c,2026-03-02"]
    Path("log.csv").write_text("\n".join(["user_id,item_id,timestamp", *events]))
    files = {"corpus": "items.csv", "users": "users.csv", "interactions": "log.csv"}
    systems = {"teacher": create_system(reverse_order, external=False)}
    run_systems(systems, dataset=files | {"split_time": "2026-03-01"}, candidates={})
    assert "Left out 1 query: restricted" in export_teacher().out
    assert [line["query"] for line in read_lines()] == ["Rye"]
    Path("items.csv").write_text("item_id,title\na,Spelt\nb,Oats\nc,Corn\nd,Rice\n")
    assert "the corpus changed" in export_teacher().err


def test_generated_query_is_omitted_once_its_source_is_restricted():
    class Model:
        async def complete(self, request):
            return f"find {request.document_ids[0]} text" if request.job == "write" else "1"

    experiment = {
        "dataset": {"corpus": "corpus.jsonl"},
        "query_generation": {"queries": 3},
        "candidates": {"depth": 4},
        "backends": {"model": Model()},
        "systems": {"teacher": create_system()},
        "judge": {},
    }
    source_id = harness.run(experiment, "out").run.generation.queries[0].source_id
    update_documents(**{source_id: {"allow_external": False}})
    output = export_teacher().out
    assert "The queries are model-written." in output
    assert "Left out 1 query: generated from a document" in output
    assert len(read_lines()) == 2
    assert source_id not in re.findall(r"\w+", OUT.read_text())


def test_only_an_earlier_export_is_replaced():
    run_systems({"teacher": create_system()})
    Path("notes.txt").write_text("my notes")
    contents = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for path in ("corpus.jsonl", "first.trec", "out/records.jsonl.gz", "notes.txt", "out"):
        status, _, error = export_teacher(path)
        assert (status, "is not an earlier export" in error) == (2, True)
    assert export_teacher("notes.txt/train.jsonl").status == 2
    assert contents == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert [export_teacher().status, export_teacher().status, len(read_lines())] == [0, 0, 3]


def test_errors_keep_the_earlier_export():
    run_systems({"teacher": create_system(), "broken": create_system(lambda *_: [])})
    export_teacher()
    for name, message in ("broken", "3 queries: a stage fell back"), ("teachr", "'teacher'"):
        status, _, error = run_cli("export", "out", "--system", name, "--out", OUT)
        assert (status, message in " ".join(error.split())) == (2, True)
    Path("corpus.jsonl").unlink()
    status, _, error = export_teacher()
    assert (status, "without the documents' text" in error) == (2, True)
    assert len(read_lines()) == 3


@pytest.mark.slow
@pytest.mark.requires("sentence_transformers", "datasets.arrow_dataset", "accelerate")
def test_guide_trains_a_student_and_evaluates_it_on_held_out_queries(mock_llm, monkeypatch):
    Path("my-data").mkdir()
    write_data("my-data", queries=6, depth=3)
    queries = [{"id": f"q{q}", "text": f"q{q}d0 q{q}d1 q{q}d2"} for q in range(6)]
    write_lines("my-data/queries.jsonl", queries)
    mock_llm.judge = perfect_judge(lambda query, text: int(text[-1]))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").resolve())
    for language, block in re.findall(r"```(\w+)\n(.*?) *```", GUIDE.read_text("utf-8"), re.S):
        source = textwrap.dedent(block).replace("http://127.0.0.1:8080", mock_llm.url)
        if language != "sh":
            with Path("distil.py" if language == "python" else "experiment.toml").open("a") as file:
                file.write(source)
            continue
        for program, *arguments in map(shlex.split, source.splitlines()):
            if program == "python":
                monkeypatch.setattr("sys.argv", arguments)
                script_globals = runpy.run_path(arguments[0])
            else:
                status, _, error = run_cli(*arguments)
                assert status == 0, error

    result = harness.load("results/holdout")
    assert len(read_lines()) + len(result.records) == 6
    assert {line["query"] for line in read_lines()}.isdisjoint(r.text for r in result.records)
    scores = result.rankings.set_index(["system", "query_id", "document_id"])["score"]
    assert (scores["student"] - scores["untrained"]).abs().min() > 0
    assert_listwise_losses_read_export(script_globals["model"])


def assert_listwise_losses_read_export(model):
    from sentence_transformers.cross_encoder import losses
    from sentence_transformers.cross_encoder.data_collator import CrossEncoderDataCollator

    from datasets import Dataset

    batch = CrossEncoderDataCollator(None)(list(Dataset.from_json(str(OUT))))
    labels = batch.pop("label")
    for name in ("LambdaLoss", "ListNetLoss", "ListMLELoss", "PListMLELoss", "RankNetLoss"):
        assert getattr(losses, name)(model)(list(batch.values()), labels).isfinite(), name
