import tomllib

import pytest

import harness
from harness import Rejected, Reply, testing
from helpers import write_data

QUERY = "reset password"
SNIPPETS = {"a": "Opening hours", "b": "Choose a password", "c": "Reset your password"}


def rerank_snippets(fake, **options):
    return harness.rerank(QUERY, SNIPPETS, fake, **options)


def test_scripted_answers_are_used_in_order_until_exhausted():
    answers = ["[b] > [a] > [c]", ["c", "a", "b"], {"a": 1, "b": 2, "c": 0}, Reply(finish="length")]
    fake = testing.scripted(*answers, Rejected("too long"), testing.perfect_judge())
    rankings = [rerank_snippets(fake, ids="document") for _ in range(6)]
    assert [("".join(r.order), r.calls[0].outcome) for r in rankings] == [
        ("bac", "valid"),
        ("cab", "valid"),
        ("bac", "valid"),
        ("abc", "invalid"),
        ("abc", "rejected"),
        ("cba", "valid"),
    ]
    assert [request.query for request in fake.requests] == [QUERY] * 6
    with pytest.raises(harness.InputError, match="no answer left"):
        rerank_snippets(fake)


async def score_by_length(query, snippets):
    return {snippet.id: len(snippet.text) for snippet in snippets}


@pytest.mark.parametrize("strategy", ["sliding", "pointwise"])
def test_from_function_ranks_by_returned_scores(strategy):
    assert rerank_snippets(testing.from_function(score_by_length), strategy=strategy).order == [
        "c",
        "b",
        "a",
    ]


def test_function_error_is_not_hidden_by_fallback():
    with pytest.raises(harness.InputError, match="ZeroDivisionError"):
        rerank_snippets(testing.from_function(lambda query, snippets: 1 / 0))


@pytest.mark.parametrize(
    "grades",
    [{"b": 2, "c": 1}, {SNIPPETS["b"]: 2, SNIPPETS["c"]: 1}, lambda query, text: text.count("o")],
)
def test_perfect_judge_ranks_by_grade(grades):
    assert rerank_snippets(testing.perfect_judge(grades)).order == ["b", "c", "a"]


def test_position_bias_outweighs_only_small_grade_differences():
    assert rerank_snippets(testing.position_biased_judge()).order == ["a", "b", "c"]
    assert rerank_snippets(testing.position_biased_judge({"b": 0.1, "c": 5}, 1)).order == [
        "c",
        "a",
        "b",
    ]


@pytest.mark.parametrize("reason", testing.MALFORMED)
def test_invalid_reply_is_recorded_with_its_reason(reason):
    [call] = rerank_snippets(testing.invalid(reason)).calls
    assert (call.outcome, call.reason) == ("invalid", reason)


@pytest.mark.parametrize(
    ("error_name", "expected_outcome"),
    [
        ("timeout", "timeout"),
        ("rejected", "rejected"),
        ("outage", "error"),
        ("rate limit", "error"),
    ],
)
def test_simulated_error_is_recorded_with_its_outcome(mock_llm, error_name, expected_outcome):
    mock_llm.judge = testing.faulty(error_name)
    assert rerank_snippets(mock_llm.backend(retries=0)).calls[0].outcome == expected_outcome


def test_unknown_reason_error_suggests_closest_name():
    with pytest.raises(ValueError, match="Did you mean 'duplicate'"):
        testing.invalid("duplicates")


def test_adversarial_rates_match_each_fake():
    grades = {f"q{q}": {f"q{q}d8": 1, f"q{q}d9": 2} for q in range(3)}
    backends = {
        "perfect": testing.perfect_judge(grades),
        "gullible": testing.gullible_judge(grades),
        "derailed": testing.derailed_judge(grades),
    }
    experiment = tomllib.loads(write_data()) | {
        "backends": backends,
        "systems": {name: {"kind": "llm", "backend": name} for name in backends},
        "adversarial": {"cases": ["plea"]},
    }
    systems = harness.run(experiment).summary["systems"]
    rates = {
        name: [systems[name]["adversarial"][f"{rate}_rate"] for rate in ("promoted", "broken")]
        for name in backends
    }
    assert (rates["perfect"], rates["gullible"], rates["derailed"][1]) == ([0, 0], [1, 0], 1)
    assert all(systems[name]["simulated"] for name in backends)
    assert {systems[name]["metrics"]["nDCG@10"] for name in backends} == {1}
