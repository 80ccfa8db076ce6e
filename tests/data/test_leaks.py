"""Whole runs: where the text of ineligible and private documents may not appear."""

import gzip
import json
from pathlib import Path

import pytest
import respx

import harness
from helpers import read_run_file, run_cli, run_toml, write_lines

INELIGIBLE_FIELDS = {
    "draft": {"permitted": False},
    "old": {"metadata": {"current": "no"}},
    "gone": {"Deleted": 1},
    "theirs": {"tenant": "zed"},
    "board": {"groups": ["board"]},
    "excluded": {},
    "unpooled": {},
}
ELIGIBLE_IDS = ["open1", "private", "open2"]
URL = "http://127.0.0.1:9/v1"
SYSTEMS = f"""
[backends.model]
base_url = "{URL}"
model = "m"
EXTERNAL
[systems.llm]
kind = "llm"
backend = "model"
ids = "document"
[systems.lexical]
kind = "bm25"
scope = "corpus"
[order]
[adversarial]
[slate]
"""


@pytest.fixture(autouse=True)
def write_dataset():
    """The hidden documents match best, so a cut before the filter would leave no candidate."""
    documents = [
        {"id": d, "text": "keys keys keys xyzzy", **rule} for d, rule in INELIGIBLE_FIELDS.items()
    ]
    for rank, name in enumerate(ELIGIBLE_IDS, 1):
        words = "keys " + ("plugh" if name == "private" else "public") + " more" * 3 * rank
        documents.append({"id": name, "text": words, "allow_external": name != "private"})
    write_lines("corpus.jsonl", documents)
    names = [*INELIGIBLE_FIELDS, *ELIGIBLE_IDS]
    scope = {"tenant": "acme", "groups": ["staff"], "exclude": ["excluded"]}
    pool = [name for name in names if name != "unpooled"]
    write_lines("queries.jsonl", [{"id": "q", "text": "keys", "pool": pool, **scope}])
    Path("qrels.txt").write_text("q 0 draft 3\nq 0 theirs 3\nq 0 open2 1\n")
    Path("first.trec").write_text("".join(f"q Q0 {d} 0 {-i} t\n" for i, d in enumerate(names)))


@pytest.fixture
def request_bodies():
    """The bodies sent to a mock model, which ranks what it is shown in reverse."""
    bodies = []

    def create_response(request):
        bodies.append(body := request.content.decode())
        shown = sorted(
            (d for d in ELIGIBLE_IDS if f"[{d}]" in body), key=ELIGIBLE_IDS.index, reverse=True
        )
        message = {"content": json.dumps({"ranking": shown})}
        choice = {"message": message, "finish_reason": "stop"}
        return respx.MockResponse(200, json={"choices": [choice]})

    with respx.mock(assert_all_called=False) as mock:
        mock.post(f"{URL}/chat/completions").mock(side_effect=create_response)
        yield bodies


def build_experiment_toml(first_stage="", external=""):
    head = f'[dataset]\npath = "."\n[candidates]\ndepth = 3\n{first_stage}\n'
    return head + SYSTEMS.replace("EXTERNAL", external)


def read_output_text():
    paths = [
        p for directory in ("out", ".harness") for p in Path(directory).rglob("*") if p.is_file()
    ]
    assert {"calls.sqlite", "report.html", "unjudged.csv"} <= {path.name for path in paths}
    contents = (
        gzip.decompress(p.read_bytes()) if p.suffix == ".gz" else p.read_bytes() for p in paths
    )
    return b"".join(contents).decode(errors="replace")


@pytest.mark.parametrize("first_stage", ['retriever = "bm25"', 'run = "first.trec"'])
def test_ineligible_and_private_text_is_never_sent_or_written(first_stage, request_bodies, caplog):
    caplog.set_level("DEBUG", logger="harness")
    command_result, summary = run_toml(build_experiment_toml(first_stage))
    assert command_result.status == 0, command_result.err
    assert read_run_file("candidates") == read_run_file("lexical") == {"q": ELIGIBLE_IDS}
    assert read_run_file("llm") == {"q": ["open2", "private", "open1"]}
    assert summary["systems"]["llm"]["metrics"]["nDCG@10"] == 1
    shared = "".join(
        [*request_bodies, read_output_text(), command_result.out, command_result.err, caplog.text]
    )
    assert "public" in request_bodies[0]
    assert "xyzzy" not in shared
    assert "plugh" not in shared
    for shown in (
        run_cli("show", "out", "q"),
        run_cli("run", "experiment.toml", "--dry-run", "--fresh"),
    ):
        assert "public" in shown.out
        assert "xyzzy" not in shown.out + shown.err


def test_a_backend_that_is_not_external_reads_private_text(request_bodies):
    run_toml(build_experiment_toml(external="external = false"))
    assert "plugh" in request_bodies[0]
    assert "xyzzy" not in "".join(request_bodies)


def test_show_applies_current_eligibility(request_bodies):
    run_toml(build_experiment_toml())
    corpus = Path("corpus.jsonl")
    corpus.write_text(corpus.read_text().replace('"allow_external": true', '"permitted": false'))
    shown = run_cli("show", "out", "q")
    assert "open1" in shown.out
    assert "public" not in shown.out


def test_custom_function_and_backend_are_external():
    texts = []

    def reverse_snippets(query, snippets):
        texts.extend(snippet.text for snippet in snippets)
        return snippets[::-1]

    class Backend:
        def complete(self, request):
            texts.append(repr(request))
            return json.dumps([snippet.id for snippet in request.snippets[::-1]])

    systems = {
        "f": {"kind": "python", "function": reverse_snippets},
        "b": {"kind": "llm", "backend": "b"},
    }
    result = harness.run(
        {"dataset": {"path": "."}, "backends": {"b": Backend()}, "systems": systems}
    )
    for name in systems:
        assert result.records[0].entries[name].final_order == ["open2", "private", "open1"]
    assert "public" in "".join(texts)
    assert not [text for text in texts if "plugh" in text or "xyzzy" in text]


def test_an_external_first_stage_over_private_text_is_refused(request_bodies):
    command_result, _ = run_toml(
        build_experiment_toml('retriever = "two-tower"\nbackend = "model"')
    )
    assert (command_result.status, request_bodies) == (2, [])
    assert "external" in command_result.err
