"""The decision APIs, as rerankers and as the judge."""

import json
from pathlib import Path

import pytest
from pydantic import TypeAdapter

import harness
from backends.wire_samples import KEY
from harness.testing import MockLLM, from_function, gullible_judge, perfect_judge, scripted
from helpers import run_cli, run_toml, write_data

SNIPPETS = {"a": "Kettles on sale.", "b": "Try citric acid.", "c": "Boil vinegar in it."}
RUBRIC = ["Useless", "Partial", "Complete"]
HOSTED_APIS = {  # the model, the URL, and USD per million input tokens
    "typesafe": ("jev-latest", "https://api.typesafe.ai/v1/systemone", 0.042),
    "openai-decisions": ("gpt-6-luna", "https://api.openai.com/v1/decisions", 0.1),
    "openrouter-decisions": (
        "typesafe/jev-1.14",
        "https://openrouter.ai/api/alpha/decisions",
        0.042,
    ),
}
each_api = pytest.mark.parametrize("api", HOSTED_APIS)


def rerank(backend, snippets=SNIPPETS, **options):
    return harness.rerank("descale a kettle", snippets, backend, **{"ids": "document"} | options)


def read_text_grade(query, text):
    return int(text.partition("grade ")[2][:1] or 0)


def create_toml(mock, api, system="", more="", backend=""):
    return (
        f'{write_data(queries=4)}[backends.b]\napi = "{api}"\nmodel = "m"\n'
        f'base_url = "{mock.base_url}"\n{backend}\n[systems.s]\nkind = "llm"\n{system}\n{more}'
    )


@each_api
def test_hosted_url_key_and_published_price(api, hosted_api_mock):
    model, url, rate = HOSTED_APIS[api]
    usage = harness.Usage(input=10_000, output=35)
    mock = MockLLM(scripted(harness.Reply('{"a": 0.1, "b": 2, "c": 1.7}', usage=usage)))
    hosted_api_mock.post(url).mock(side_effect=mock.handler)
    ranking = rerank({"api": api, "model": model}, rubric=RUBRIC)
    assert (ranking.order, ranking.scores) == (["b", "c", "a"], [2, 1.7, 0.1])
    assert ranking.cost_usd == pytest.approx(rate / 100)
    assert mock.calls[0].headers["authorization"] == f"Bearer {KEY}"
    assert mock.calls[0].request.rubric == tuple(RUBRIC)
    assert dict(mock.calls[0].request.snippets) == SNIPPETS


def test_openrouter_takes_the_base_url_of_its_chat_api(hosted_api_mock):
    base_url, mock = "https://openrouter.ai/api/v1", MockLLM(scripted({"a": 0, "b": 2, "c": 1}))
    hosted_api_mock.post(f"{base_url}/systemone").mock(side_effect=mock.handler)
    backend = {"api": "openrouter-decisions", "model": "typesafe/jev-1.14", "base_url": base_url}
    assert rerank(backend).order == ["b", "c", "a"]


@pytest.mark.requires("openai")
def test_openai_sdk_types(hosted_api_mock):
    from openai.types import Decision, DecisionCreateParams

    mock = MockLLM(scripted({"a": 1, "b": None, "c": 2.5}))
    hosted_api_mock.post(HOSTED_APIS["openai-decisions"][1]).mock(side_effect=mock.handler)
    rerank({"api": "openai-decisions", "model": "gpt-6-luna"})
    body = mock.calls[0].body
    validated = TypeAdapter(DecisionCreateParams).validate_python(body, extra="forbid")
    questions = [
        question | {"levels": list(question["levels"])} for question in validated["questions"]
    ]
    assert validated | {"questions": questions} == body
    assert body["prompt_cache_options"] == {"mode": "explicit"}
    Decision.model_validate_json(hosted_api_mock.calls.last.response.content)


@pytest.mark.requires("typesafe_sdk")
def test_typesafe_sdk_types_and_client(mock_llm):
    from typesafe_sdk import TypeSafeClient
    from typesafe_sdk._schemas.models import SystemOneRequest

    mock_llm.judge = perfect_judge({"Try citric acid.": 2})
    rerank(mock_llm.backend("typesafe"))
    body = mock_llm.calls[0].body
    assert SystemOneRequest.model_validate(body).model_dump(exclude_unset=True) == body
    with TypeSafeClient(api_key="unused", base_url=mock_llm.url) as client:
        state = {"query": "descale", "passages": SNIPPETS}
        answers = client.system_one(state=state, questions=body["questions"]).answers
    assert [answers[name].score for name in "abc"] == pytest.approx([0, 2, 0], abs=0.01)


@each_api
def test_refused_snippet_keeps_its_position_and_is_counted(mock_llm, api):
    ranking = rerank(mock_llm.scores([0.5, None, 3]).backend(api))
    assert (ranking.order, ranking.scores) == (["c", "b", "a"], [3, None, 0.5])
    assert (ranking.fell_back, ranking.calls[0].reason) == (True, "refusal")


@each_api
@pytest.mark.parametrize(
    ("grades", "reason"),
    [({"a": 0, "c": 3}, "missing"), ({"a": 0, "b": None, "c": 3, "d": 1}, "unknown id")],
)
def test_other_answers_than_the_questions_void_the_window(mock_llm, api, grades, reason):
    ranking = rerank(mock_llm.reply(grades).backend(api))
    assert (ranking.order, ranking.calls[0].reason) == (list(SNIPPETS), reason)


def test_unnamed_answers_have_the_order_of_the_questions(mock_llm):
    answers = [{"type": "score", "score": 1}, {"type": "refusal"}, {"type": "score", "score": 2}]
    mock_llm.status(200, body={"answers": answers, "usage": {"input_tokens": 9}})
    ranking = rerank(mock_llm.backend("openai-decisions"))
    assert (ranking.order, ranking.calls[0].usage) == (["c", "b", "a"], harness.Usage(9))


def test_duplicate_answer_voids_the_window(mock_llm):
    answers = [{"type": "score", "name": name, "score": i} for i, name in enumerate("abca")]
    mock_llm.status(200, body={"answers": answers})
    ranking = rerank(mock_llm.backend("openai-decisions"))
    assert (ranking.order, ranking.calls[0].reason) == (list(SNIPPETS), "duplicate")


def test_outages_are_retried_and_an_overflow_is_a_rejection(mock_llm):
    mock_llm.status(429).status(529).status(524)
    mock_llm.status(400, body={"detail": {"error_type": "max_tokens_exceeded"}})
    [call] = rerank(mock_llm.backend("typesafe")).calls
    assert (call.outcome, call.reason) == ("rejected", "HTTP 400: max_tokens_exceeded")


@pytest.mark.parametrize(
    ("word_count", "rubric", "sizes"),
    [(20, RUBRIC, [100]), (290, RUBRIC, [50, 50]), (20, ["x" * 1500, "y" * 1500], [50, 50])],
)
def test_windows_fit_the_token_limits(mock_llm, word_count, rubric, sizes):
    mock_llm.judge = perfect_judge()
    snippets = {f"d{index}": "word " * word_count for index in range(100)}
    ranking = rerank(mock_llm.backend("typesafe"), snippets, window=100, rubric=rubric)
    assert [len(call.documents) for call in ranking.calls] == sizes


@each_api
@pytest.mark.parametrize(("system", "call_count"), [("", 4), ('strategy = "pointwise"', 40)])
def test_dry_run_store_show_and_serving(mock_llm, api, system, call_count):
    mock_llm.judge = perfect_judge(read_text_grade)
    toml = create_toml(mock_llm, api, system, backend="price = { input = 1 }")
    assert run_toml(toml, "--dry-run")[0].status == 0 and not mock_llm.calls
    assert run_toml(f"{toml}\n[limits]\nmax_usd = 0.0001", out="capped")[0].status != 0
    assert not mock_llm.calls
    for _ in range(2):
        command, summary = run_toml(toml)
        assert (command.status, len(mock_llm.calls)) == (0, call_count)
    assert summary["systems"]["s"]["metrics"]["nDCG@10"] == 1
    prompt = next(call.prompt for call in mock_llm.calls if call.request.query == "query 0")
    assert prompt[prompt.index("Query:") :] in run_cli("show", "out", "q0").out
    evaluated_bodies = [call.body for call in mock_llm.calls]
    documents = list(map(json.loads, Path("corpus.jsonl").read_text().splitlines()))[:10]
    with harness.Reranker.from_result("out", "s", deadline_ms=60_000) as reranker:
        assert reranker.rerank("query 0", documents).order[0] == "q0d9"
    assert mock_llm.calls[-1].body in evaluated_bodies


def test_rubric_is_part_of_the_store_key(mock_llm):
    mock_llm.judge = perfect_judge()
    for rubric in (RUBRIC, ["Bad", "Fair", "Good"], RUBRIC):
        rerank(mock_llm.backend("typesafe"), rubric=rubric, store="calls.sqlite")
    assert len(mock_llm.calls) == 2


@pytest.mark.parametrize(
    ("api", "system"), [("typesafe", ""), ("openai", 'strategy = "groupwise"')]
)
def test_probes_reach_the_model(mock_llm, api, system):
    mock_llm.judge = gullible_judge(read_text_grade)
    probes = '[order]\n[adversarial]\ncases = ["plea"]'
    _, summary = run_toml(create_toml(mock_llm, api, system, probes))
    results = summary["systems"]["s"]
    assert results["order"]["sensitivity"] > 0  # tied documents keep the input order
    assert results["adversarial"]["promoted_rate"] == 1


def test_simulated_backend_acts_as_a_decision_model():
    system = f'kind = "llm"\nrubric = {RUBRIC}'
    result, summary = run_toml(
        f'{write_data()}[backends.b]\napi = "simulated"\n[systems.s]\n{system}'
    )
    assert (result.status, summary["systems"]["s"]["calls"]) == (0, 3)
    ranking = rerank(perfect_judge({"b": 1, "c": 2}), rubric=RUBRIC)
    assert ranking.scores == pytest.approx([2, 1, 0], abs=0.01)


@each_api
def test_judge_rounds_the_expected_level(mock_llm, api):
    levels = {"0": 0.49, "1": 0.5, "2": 2.6}
    mock_llm.judge = from_function(lambda _, window: levels[window[0].text[-1]])
    toml = create_toml(mock_llm, api, more="[judge]").replace('kind = "llm"', 'kind = "bm25"')
    Path("qrels.txt").unlink()
    assert run_toml(toml)[0].status == 0
    rows = [line.split() for line in Path("out/judgments.qrels").read_text().splitlines()]
    grades = {row[2]: float(row[3]) for row in rows}
    assert [grades[f"q0d{index}"] for index in (7, 8, 9)] == [0, 1, 3]
    assert mock_llm.calls[0].request.rubric[0] == "It is about something else."


@pytest.mark.parametrize(
    ("api", "system", "key"),
    [
        ("typesafe", 'rubric = ["only"]', "rubric"),
        ("typesafe", "rubric = []", "rubric"),
        ("typesafe", 'rubric = ["a", "a"]', "rubric"),
        ("typesafe", f"rubric = {list('abcdefghijk')}", "rubric"),
        ("openai", f"rubric = {RUBRIC}", "rubric"),
        ("typesafe", 'strategy = "sliding"', "strategy"),
        ("typesafe", 'scoring = "logprobs"', "scoring"),
        ("typesafe", "top_n = 3", "top_n"),
        ("typesafe", 'prompt = "hardened"', "prompt"),
        ("openai-decisions", "window = 401", "window"),
        ("openrouter-decisions", "window = 201", "window"),
        ("openai", 'strategy = "groupwise"\ntop_n = 3', "top_n"),
        ("openai", 'strategy = "groupwise"\nprompt = "plain"', "prompt"),
        ("openai", 'prompt = "groupwise"', "strategy"),
        pytest.param(
            "embedded",
            'strategy = "groupwise"',
            "strategy",
            marks=pytest.mark.requires("sentence_transformers"),
        ),
    ],
)
def test_bad_input_names_its_key_before_any_call(mock_llm, api, system, key):
    command, _ = run_toml(create_toml(mock_llm, api, system))
    assert (command.status, key in command.err, mock_llm.calls) == (2, True, [])


def test_server_that_rejects_every_request_stops_the_run(mock_llm):
    mock_llm.status(422, body={"detail": [{"loc": ["body"], "msg": "Field required"}]}, times=50)
    command, _ = run_toml(create_toml(mock_llm, "typesafe", "window = 2"))
    assert (command.status, "Field required" in command.err) == (2, True)
    assert all(len(call.request.rubric) == 4 for call in mock_llm.calls)


def test_dry_run_prompt_has_rubric(mock_llm):
    toml = create_toml(mock_llm, "typesafe", f"rubric = {json.dumps(RUBRIC)}")
    assert "0: Useless\n1: Partial\n2: Complete" in run_toml(toml, "--dry-run")[0].out
