"""`rerank-harness serve`, over real sockets on loopback."""

import asyncio
import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

import httpx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.serving.protocol import MAX_BODY_BYTES, compute_relevance_scores, parse_request
from harness.testing import perfect_judge
from helpers import read_run_file, run_cli, write_data

requires_extra = pytest.mark.requires("starlette", "uvicorn", "prometheus_client")
JSON_TYPE = {"content-type": "application/json"}
SECRET = "canary7f3a"
FUNCTIONS = """
import time

def score_grades(query, snippets):
    if query == "slow":
        open("started", "w").close()
        time.sleep(0.5)
    return {id: float(text[-1]) if text[-1:].isdigit() else 0.0 for id, text in snippets}

def score_ids(query, snippets):
    return {id: float(id == query) for id, _ in snippets}

def reverse_order(query, snippets):
    return [id for id, _ in reversed(snippets)]
"""


def run_experiment(directory, systems, **tables):
    """The last two of each query's eight candidates are relevant."""
    write_data(directory, queries=40, depth=8)
    Path(directory, "http_functions.py").write_text(FUNCTIONS)
    experiment = {
        "dataset": {"path": str(directory)},
        "candidates": {"run": f"{directory}/first.trec", "depth": 8},
        "systems": systems,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        return harness.run(experiment | tables, Path(directory, "out"))


@pytest.fixture(scope="module")
def result_directory(tmp_path_factory):
    def create_system(function, **keys):
        function = f"http_functions:{function}"
        return {"kind": "python", "function": function, "deadline_ms": 30_000} | keys

    systems = {
        "grades": create_system("score_grades"),
        "ids": create_system("score_ids"),
        "reversed": create_system("reverse_order"),
        "cascade": create_system("score_grades", after="reversed", depth=5),
    }
    directory = tmp_path_factory.mktemp("served")
    run_experiment(directory, systems, cutoff={"min_recall": 0.9})
    return directory / "out"


@pytest.fixture
def start_service(result_directory):
    """Starts the service in a thread of this process, and returns a client of it."""
    from harness.serving import server as module

    def start(system="grades", directory=result_directory, host="127.0.0.1", key=None, **options):
        listener = stack.enter_context(module._bind_socket(host, 0, has_key=False))
        listener.listen()
        reranker = module.HttpReranker.from_result(directory, system, **options)
        server = module.Service(stack.enter_context(reranker), host, key).create_server()
        url = httpx.URL(scheme="http", host=host, port=listener.getsockname()[1])
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        return stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60))

    with ExitStack() as stack:
        yield start


def post_request(client, documents, query="query", path="/v2/rerank", **fields):
    content = json.dumps({"query": query, "documents": documents} | fields)
    return client.post(path, content=content, headers=JSON_TYPE)


def get_indices(response):
    assert response.status_code == 200, response.text
    return [result["index"] for result in response.json()["results"]]


def read_metrics(client):
    lines = client.get("/metrics").text.splitlines()
    return {n: float(v) for n, v in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}


@given(st.data(), st.lists(st.none() | st.floats() | st.sampled_from([0.0, 0.5]), max_size=12))
def test_sorting_by_relevance_score_recovers_the_order(data, scores):
    indices = data.draw(st.permutations(range(len(scores))))
    values = compute_relevance_scores(indices, scores)
    assert all(type(value) is float and math.isfinite(value) for value in values)
    assert all(first >= second for first, second in pairwise(values))
    score_by_index = dict(zip(indices, values, strict=True))
    assert sorted(range(len(scores)), key=lambda index: -score_by_index[index]) == indices


def test_relevance_scores_keep_the_systems_scores():
    assert compute_relevance_scores([3, 2, 1, 0], None) == [1, 0.75, 0.5, 0.25]
    assert compute_relevance_scores([2, 0, 1], [3, -1, -1]) == [3, -1, -1]
    scores = compute_relevance_scores(range(5), [None, 0.75, None, 0.25, None])
    assert scores == [1, 0.75, 0.5, 0.25, 0.125]
    reversed_ties = compute_relevance_scores(range(1000, 0, -1), [0.5] * 1000)
    assert len(set(np.float32(reversed_ties))) == 1000
    assert reversed_ties[-1] == pytest.approx(0.5, rel=1e-3)


@requires_extra
def test_response_maps_results_to_request_indices(start_service):
    client = start_service()
    documents = ["a 1", "", "a 2", "a 1", {"id": "0", "text": "half \ud83d 3"}]
    documents += [{"_id": 0, "text": "b 5"}, {"doc_id": "x", "text": "c 4"}, {"text": None}]
    expected_indices = [5, 6, 4, 2, 0, 3, 1, 7]
    ignored = dict.fromkeys(("top_n", "tenant", "groups", "query_fields", "return_documents"))
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        response = post_request(client, documents, "\ud83d", path, unknown={"a": [1]}, **ignored)
        assert get_indices(response) == expected_indices
    body = response.json()
    assert body["results"][0] == {"index": 5, "relevance_score": 5}
    assert '"relevance_score": 5.0' in response.text
    assert (body["fell_back"], body["kept"], body["usage"]) == (False, 2, {"total_tokens": 0})
    body = post_request(client, documents, top_n=3, return_documents=True).json()
    texts = [result["document"]["text"] for result in body["results"]]
    assert (texts, body["kept"]) == (["b 5", "c 4", "half \ud83d 3"], 2)
    assert post_request(client, documents, top_n=1).json()["kept"] == 1  # it can slice `results`
    assert get_indices(post_request(client, [], top_n=0)) == []
    assert get_indices(post_request(client, ["only"], top_n=5)) == [0]


@requires_extra
def test_system_reads_the_given_ids(start_service):
    documents = ["a", {"id": 7, "text": "b"}, {"id": "0", "text": "c"}, {"id": "7", "text": "d"}]
    client = start_service("ids")
    assert get_indices(post_request(client, documents, "0")) == [2, 0, 1, 3]
    assert get_indices(post_request(client, documents, "7")) == [1, 0, 2, 3]


@requires_extra
def test_ineligible_documents_are_absent(start_service):
    restrictions = [{"tenant": "b"}, {"tenant": "a"}, {"groups": ["x"]}, {"deleted": True}, {}]
    documents = [{"id": "same", "text": f"d {i}"} | r for i, r in enumerate(restrictions)]
    client = start_service()
    assert get_indices(post_request(client, documents)) == [4]
    assert get_indices(post_request(client, documents, tenant="a", groups=["x"])) == [4, 2, 1]
    assert get_indices(post_request(client, documents[:1])) == []


@requires_extra
def test_text_replaces_the_datasets_text_fields(start_service):
    write_data(queries=2, depth=8)
    corpus = Path("corpus.jsonl")
    corpus.write_text(corpus.read_text().replace('"text":', '"summary":'))
    dataset = {"path": ".", "text_fields": ["summary"]}
    harness.run({"dataset": dataset, "systems": {"bm25": {"kind": "bm25"}}}, "out")
    client = start_service("bm25", Path("out"), deadline_ms=30_000)
    for key in ("summary", "text"):
        documents = [{key: text, "tenant": "a"} for text in ("other", "grade")]
        assert get_indices(post_request(client, documents, "grade", tenant="a")) == [1, 0]


@requires_extra
def test_bad_request_names_its_cause_and_quotes_nothing(start_service, capfd, caplog):
    def encode_body(**fields):
        return json.dumps({"query": SECRET, "documents": [SECRET]} | fields).encode()

    client, record = start_service(), {"id": SECRET, "text": SECRET}
    serialized = json.dumps({"permitted": f"x{SECRET}"})
    for content, status, cause in [
        (b"", 400, "not valid JSON"),
        (encode_body()[:-3], 400, "not valid JSON"),
        (encode_body().replace(b"7", b"\xff"), 400, "UTF-8"),
        (encode_body(score=math.nan), 400, "NaN"),
        (b"[]", 400, "JSON object"),
        (b"[" * 1_000_000, 400, "limit of 32"),
        (encode_body(unknown=json.loads("[" * 32 + "]" * 32)), 400, "limit of 32"),
        (encode_body(query=None), 400, "query must be"),
        (encode_body(documents=SECRET), 400, "documents must be"),
        (encode_body(documents=[SECRET, None]), 400, "documents[1]"),
        (encode_body(documents=[{"id": [SECRET], "text": ""}]), 400, "id of documents[0]"),
        (encode_body(documents=[{"id": SECRET}]), 400, "no title or text"),
        (encode_body(documents=[record | {"permitted": SECRET * 9}]), 400, "'permitted' must"),
        (encode_body(documents=[record | {"permitted": [SECRET * 9]}]), 400, "'permitted' must"),
        (encode_body(documents=[record | {"groups": f"[{SECRET}"}]), 400, "'groups' is not"),
        (encode_body(documents=[record | {"metadata": "{" + SECRET}]), 400, "'metadata'"),
        (encode_body(documents=[{"text": "", "metadata": serialized}]), 400, "'permitted' must"),
        (encode_body(documents=[{"text": record}]), 400, "text is a string"),
        (encode_body(documents=[record | {"is_private": True}]), 400, "is_private"),
        (encode_body(documents=[""] * 1001), 400, "limit of 1,000"),
        (encode_body(top_n=0), 400, "top_n"),
        (encode_body(top_n=True), 400, "top_n"),
        (encode_body(query_fields=[SECRET]), 400, "query_fields"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "limit of 10,000,000 bytes"),
        (iter([b" " * MAX_BODY_BYTES, b" "]), 413, "limit of 10,000,000 bytes"),  # chunked
    ]:
        response = client.post(f"/rerank?q={SECRET}", content=content, headers=JSON_TYPE)
        assert (response.status_code, cause in response.json()["message"]) == (status, True), cause
        assert SECRET not in response.text
    assert get_indices(post_request(client, [""] * 1000, a=json.loads("[" * 31 + "]" * 31)))
    assert client.get(f"/{SECRET}").json() == {"message": "Not Found"}
    assert read_metrics(client)['rerank_requests_total{status="413"}'] == 2
    assert SECRET not in f"{client.get('/metrics').text}{capfd.readouterr()}{caplog.text}"


@requires_extra
def test_unexpected_error_quotes_nothing(start_service, monkeypatch, capfd, caplog):
    client = start_service()
    monkeypatch.setattr("harness.serving.server.parse_request", lambda body, *_, **__: int(body))
    response = post_request(client, [SECRET])
    assert (response.status_code, "ValueError" in caplog.text) == (500, True)
    assert SECRET not in f"{response.text}{capfd.readouterr()}{caplog.text}"


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@requires_extra
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_forgeable_requests_are_refused_without_a_key(start_service, host):
    if host == "::1" and not has_ipv6_loopback():
        pytest.skip("this machine has no IPv6 loopback")
    client, content = start_service(host=host), json.dumps({"query": "q", "documents": ["a"]})
    for headers, status in [
        ({"content-type": "Application/JSON; charset=utf-8"}, 200),
        (JSON_TYPE | {"host": "LOCALHOST:9"}, 200),
        (JSON_TYPE | {"host": "[::1]:9"}, 200),
        (JSON_TYPE | {"host": "localhost.example"}, 403),
        (JSON_TYPE | {"host": "127.0.0.1.example"}, 403),
        (JSON_TYPE | {"host": "["}, 403),
        ({"content-type": "text/plain; application/json"}, 415),
        ({}, 415),
    ]:
        assert client.post("/rerank", content=content, headers=headers).status_code == status
    for path in ("/health", "/metrics"):
        assert client.get(path).status_code == 200
        assert client.get(path, headers={"host": "site.example"}).status_code == 403


@requires_extra
def test_key_is_required_except_for_health(start_service):
    client = start_service(key=SECRET.encode())
    client.headers["host"] = "reranker.example"
    assert client.get("/health").json() == {"status": "ok"}
    for value, status in [
        (b"", 401),
        (b"Bearer \xe9", 401),
        (f"Bearer {SECRET}x".encode(), 401),
        (f"Basic {SECRET}".encode(), 401),
        (f"bearer {SECRET}".encode(), 200),
    ]:
        client.headers = httpx.Headers({"host": "reranker.example", "authorization": value})
        for response in (post_request(client, ["a"]), client.get("/metrics")):
            assert (response.status_code, SECRET in response.text) == (status, False)


@requires_extra
def test_model_failure_and_spend_cap_give_the_fallback_order(start_service, mock_llm, caplog):
    mock_llm.judge = perfect_judge(lambda query, text: int(text[-1]))
    backends = {"b": mock_llm.backend(price={"per_call": 0.01}, retries=1)}
    run_experiment(Path.cwd(), {"llm": {"kind": "llm", "depth": 2}}, backends=backends)
    client = start_service("llm", Path("out"), deadline_ms=30_000, max_usd=0.025)
    mock_llm.status(503, f"cannot process {SECRET}", times=2)
    responses = [post_request(client, ["a 1", "b 2", "c 3"], SECRET) for _ in range(4)]
    assert list(map(get_indices, responses)) == [[0, 1, 2], [1, 0, 2], [1, 0, 2], [0, 1, 2]]
    assert [response.json()["fell_back"] for response in responses] == [True, False, False, True]
    assert responses[1].json()["usage"]["total_tokens"] > 0
    assert responses[1].json()["kept"] == 3  # the system has no cut-off
    assert ("503" in caplog.text, SECRET in caplog.text) == (True, False)
    metrics = read_metrics(client)
    names = ("queries_total", "fallbacks_total", "spent_usd_total", "latency_seconds_count")
    assert [metrics[f"rerank_{name}"] for name in names] == pytest.approx([4, 2, 0.02, 4])


@requires_extra
def test_rejected_call_is_logged_as_a_fallback(start_service, mock_llm, caplog):
    mock_llm.judge = perfect_judge()
    run_experiment(
        Path.cwd(), {"llm": {"kind": "llm", "depth": 2}}, backends={"b": mock_llm.backend()}
    )
    client = start_service("llm", Path("out"))
    mock_llm.status(400, f"the context length is exceeded by {SECRET}")
    assert post_request(client, ["a", "b"], SECRET).json()["fell_back"]
    assert ("a call was rejected" in caplog.text, SECRET in caplog.text) == (True, False)


@requires_extra
def test_unusable_options_are_refused_at_startup(result_directory, monkeypatch):
    monkeypatch.setenv("EMPTY_KEY", " ")
    monkeypatch.delenv("UNSET_KEY", raising=False)
    run_experiment(Path.cwd(), {"bm25": {"kind": "bm25", "depth": 2}})
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        port = occupied.getsockname()[1]
        for arguments, cause in [
            ((result_directory, "--port", port), "in use"),
            ((result_directory, "--port", port, "--host", "0.0.0.0"), "--api-key-env"),
            ((result_directory, "--api-key-env", "EMPTY_KEY"), "EMPTY_KEY is unset or empty"),
            ((result_directory, "--api-key-env", "UNSET_KEY"), "UNSET_KEY is unset or empty"),
            ((result_directory, "--api-key-env", f"sk-{SECRET * 4}"), "variable is unset"),
            ((result_directory, "--system", "grades", "--deadline-ms", "nan"), "deadline_ms"),
            ((result_directory, "--system", "grades", "--max-usd", "nan"), "max_usd"),
            (("out",), "recommends no system"),
            (("missing",), "missing"),
        ]:
            status, _, stderr = run_cli("serve", "--port", 0, *arguments)
            assert (status, cause in stderr) == (2, True), stderr


@requires_extra
@pytest.mark.parametrize(("latency_ms", "expected_ms"), [(10, 5000), (4000, 8000)])
def test_default_deadline_exceeds_the_evaluated_latency(latency_ms, expected_ms, result_directory):
    from harness.serving.server import HttpReranker

    class Backend:
        def complete(self, request):
            return harness.Reply("[2] > [1]", latency_ms=latency_ms)

    backends = {"b": Backend()}
    run_experiment(Path.cwd(), {"llm": {"kind": "llm", "depth": 2}}, backends=backends)
    for directory, system, options, deadline_ms in [
        ("out", "llm", {"backends": backends}, expected_ms),
        ("out", "llm", {"backends": backends, "deadline_ms": 70}, 70),
        (result_directory, "grades", {}, 30_000),
    ]:
        with HttpReranker.from_result(directory, system, **options) as reranker:
            assert reranker.deadline_ms == deadline_ms


@requires_extra
def test_deadline_counts_from_arrival_and_reserves_time_for_other_responses(result_directory):
    from harness.serving.server import HttpReranker

    async def get_fallbacks(count, age_s):
        content, arrival_time = b'{"query": "q", "documents": ["a", "b"]}', time.monotonic() - age_s
        requests = [reranker.answer_request(content, arrival_time) for _ in range(count)]
        return [response["fell_back"] for response in await asyncio.gather(*requests)]

    async def check_fallbacks():
        assert await get_fallbacks(1, age_s=400) == [True]
        # Of 400 s, 40 are left, which the reserve for two other requests takes.
        assert await get_fallbacks(3, age_s=360) == [False, False, True]
        assert await get_fallbacks(8, age_s=280) == [False] * 8  # the reserve is at most 100 s

    options = {"deadline_ms": 400_000}
    with (
        pytest.MonkeyPatch.context() as patch,
        HttpReranker.from_result(result_directory, "reversed", **options) as reranker,
    ):
        patch.setattr("harness.serving.server._RESPONSE_MS", 20_000)
        asyncio.run(check_fallbacks())


@requires_extra
def test_parsing_a_large_body_blocks_no_other_request(start_service, monkeypatch):
    has_started, can_finish = threading.Event(), threading.Event()

    def parse_slowly(content, *arguments, **options):
        if b"embedding" in content:
            has_started.set()
            assert can_finish.wait(10)
        return parse_request(content, *arguments, **options)

    monkeypatch.setattr("harness.serving.server.parse_request", parse_slowly)
    client = start_service()
    documents = [{"text": f"d {index}", "embedding": [0.5] * 20_000} for index in range(2)]
    with ThreadPoolExecutor() as pool:
        large_response = pool.submit(post_request, client, documents)
        assert has_started.wait(10)
        assert get_indices(post_request(client, ["a 1", "b 2"])) == [1, 0]
        can_finish.set()
        assert get_indices(large_response.result()) == [1, 0]


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "starlette", None)
    status, _, stderr = run_cli("serve", "out")
    assert (status, "[serve]" in stderr) == (2, True)


@contextmanager
def start_process(*arguments):
    command = [sys.executable, "-m", "harness", "serve", "--port", "0", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(Path(harness.__file__).parents[1])}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = process.stdout.readline().split()[-1]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield process, url, client
        finally:
            process.kill()


def wait_until_started():
    end_time = time.monotonic() + 30
    while not Path("started").exists():
        assert time.monotonic() < end_time
        time.sleep(0.01)


@pytest.mark.slow
@requires_extra
@pytest.mark.requires("cohere", "langchain_cohere")
def test_real_clients_call_the_process(result_directory, monkeypatch):
    import cohere
    from langchain_cohere import CohereRerank
    from langchain_core.documents import Document

    monkeypatch.setenv("SERVICE_KEY", SECRET)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    arguments = (result_directory, "--system", "cascade", "--api-key-env", "SERVICE_KEY")
    texts = ["a 1", "b 3", "c 2"]
    with start_process(*arguments) as (process, url, client):
        for client_class in (cohere.Client, cohere.ClientV2):
            sdk = client_class(SECRET, base_url=url)
            results = sdk.rerank(model="any", query="q", documents=texts, top_n=2).results
            assert [(r.index, r.relevance_score) for r in results] == [(1, 3), (2, 2)]
        with pytest.raises(cohere.UnauthorizedError):
            cohere.ClientV2("wrong", base_url=url).rerank(model="any", query="q", documents=texts)
        compressor = CohereRerank(model="any", base_url=url, cohere_api_key=SECRET, top_n=2)
        documents = compressor.compress_documents(list(map(Document, texts)), "q")
        assert [document.page_content for document in documents] == ["b 3", "c 2"]

        # The cascade has ties in reversed input order, and three documents past its depth.
        backend = {"api": "cohere", "model": "any", "base_url": url, "api_key_env": "SERVICE_KEY"}
        systems = {"cascade": {"kind": "rerank-api"}}
        remote = run_experiment(Path.cwd(), systems, backends={"service": backend})
        assert read_run_file("cascade") == read_run_file("cascade", result_directory)
        summaries = (remote.summary, harness.load(result_directory).summary)
        remote_metrics, original_metrics = (s["systems"]["cascade"]["metrics"] for s in summaries)
        assert remote_metrics == original_metrics

        client.headers["authorization"] = f"Bearer {SECRET}"
        with ThreadPoolExecutor() as pool:
            response = pool.submit(post_request, client, texts, "slow")
            wait_until_started()
            process.send_signal(signal.SIGTERM)
            assert get_indices(response.result()) == [1, 2, 0]
        assert process.wait(30) == 0


@pytest.mark.slow
@requires_extra
def test_shadow_mode_returns_the_input_order_and_finishes_its_log(result_directory):
    documents = [{"id": 1, "text": "a 1"}, {"_id": "b", "text": "b 2", "tenant": "t"}]
    documents.append({"id": "c", "text": "c 3", "tenant": "other"})
    with start_process(result_directory, "--system", "grades", "--shadow") as (process, _, client):
        for document in ("text", {"text": "a"}, {"id": None, "text": "a"}, documents[0]):
            response = post_request(client, [documents[0], document])
            assert (response.status_code, "distinct id" in response.text) == (400, True)
        scope = {"tenant": "t", "groups": ["g"], "query_fields": {"country": "NZ"}}
        response = post_request(client, documents, "slow", **scope)
        assert get_indices(response) == [0, 1]
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
    [entry] = map(json.loads, Path("shadow.jsonl").read_text().splitlines())
    expected = scope | {"request_id": response.json()["id"], "order": ["b", 1], "fell_back": False}
    assert {key: entry[key] for key in expected} == expected
