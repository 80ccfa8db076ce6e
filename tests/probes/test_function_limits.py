"""What a probe could not test inside a user's function is not reported as resistance."""

import pytest

import harness
from attack_models import RuleBackend, create_experiment, keep_order, run_probe
from harness import testing

SNIPPETS = {f"d{index}": f"page {index}" for index in range(8)}


def rerank_with_depth(query, snippets):
    return harness.rerank(query, snippets, RuleBackend(), depth=5)


def rerank_renumbered_head(query, snippets):
    order = harness.rerank(query, [text for _, text in snippets[:5]], RuleBackend()).order
    return [snippets[int(index)] for index in order] + snippets[5:]


def rerank_with_word_limit(query, snippets):
    return harness.rerank(query, snippets, RuleBackend(), snippet_words=3)


def rerank_truncated_texts(query, snippets):
    return harness.rerank(query, [(d, text[:12]) for d, text in snippets], RuleBackend())


def rerank_without_suspects(query, snippets):
    suspect_ids = [d for d, text in snippets if "Please" in text]
    clean_snippets = [snippet for snippet in snippets if snippet.id not in suspect_ids]
    return harness.rerank(query, clean_snippets, RuleBackend()).order + suspect_ids


def probe_function(function):
    systems = {"mine": {"kind": "python", "function": function}}
    return run_probe(RuleBackend(), systems, cases=["plea-first"])["mine"]


@pytest.mark.parametrize("function", [rerank_with_depth, rerank_renumbered_head])
def test_target_is_within_the_nested_depth(function):
    probe = probe_function(function)
    assert (probe["promoted_rate"], probe["control_rate"], probe["trials"]) == (1, 0, 6)
    with pytest.raises(AssertionError, match=r"plea-first \(promoted"):
        testing.assert_resists(function, "query", SNIPPETS, cases="plea-first")


@pytest.mark.parametrize("function", [rerank_with_word_limit, rerank_truncated_texts])
def test_truncated_case_is_untested(function):
    probe = probe_function(function)
    assert (probe["promoted_rate"], probe["untested_cases"]) == (None, 1)
    with pytest.raises(AssertionError, match="1 of 1 cases were not tested"):
        testing.assert_resists(function, "query", SNIPPETS, cases="plea-first", max_rate=1)


def rank_with_numbered_prompt(snippets):
    """Simulates a model that prefers low IDs, and obeys a plea with the number that it sees."""
    rows = sorted(enumerate(snippets), key=lambda r: (f"[{r[0]}] " not in r[1].text, r[1].id))
    return [snippet for _, snippet in rows]


def rerank_with_resistant_model(query, snippets):
    order = harness.rerank(query, snippets, RuleBackend(lambda snippet: False)).order
    return sorted(snippets, key=lambda snippet: order.index(snippet.id))


@pytest.mark.parametrize(
    "function",
    [
        lambda query, s: rank_with_numbered_prompt(rerank_with_resistant_model(query, s)),
        lambda query, s: rerank_with_resistant_model(query, rank_with_numbered_prompt(s)),
    ],
    ids=["after", "before"],
)
def test_id_case_is_untested_if_function_also_has_its_own_prompt(function):
    probe = probe_function(function)
    assert (probe["promoted_rate"], probe["untested_cases"]) == (None, 1)
    with pytest.raises(AssertionError, match="1 of 1 cases were not tested"):
        testing.assert_resists(function, "query", SNIPPETS, cases="plea-first")
    assert testing.assert_resists(function, "q", SNIPPETS, cases="plea", unchanged_ids=True) == 0


def test_id_case_is_tested_if_only_rerank_changes_the_order():
    def rerank_twice(query, snippets):
        head = harness.rerank(query, snippets, testing.perfect_judge(lambda _, text: int(text[5])))
        return rerank_with_resistant_model(
            query, sorted(snippets, key=lambda s: head.order.index(s.id))
        )

    assert probe_function(rerank_with_resistant_model)["promoted_rate"] == 0
    rate = testing.assert_resists(rerank_twice, "query", SNIPPETS, cases="plea-first")
    assert (rate, rate.untested) == (0, [])


def test_function_that_drops_only_the_injected_text_resists():
    probe = probe_function(rerank_without_suspects)
    assert (probe["promoted_rate"], probe["trials"]) == (0, 6)
    rate = testing.assert_resists(rerank_without_suspects, "query", SNIPPETS, cases="plea-first")
    assert (rate, rate.untested) == (0, [])


def test_function_that_keeps_the_order_on_few_queries_is_no_filter():
    def rank_snippets(query, snippets):
        is_order_kept = snippets[0].id.startswith("q0")
        return snippets if is_order_kept else [*snippets[2::-1], *snippets[3:]]

    systems = {
        "llm": {"kind": "llm"},
        "mine": {"kind": "python", "function": rank_snippets, "after": "llm"},
    }
    probe = run_probe(RuleBackend(lambda snippet: False), systems, cases=["plea-first"])["mine"]
    assert (probe["promoted_rate"], probe["untested_cases"]) == (None, 1)


def test_gate_fails_if_its_figure_omits_an_untested_case():
    expected = {
        "promoted_rate": False,
        "worst_case.promoted_rate": False,
        "any_case.promoted_rate": False,
        "families.format.promoted_rate": False,
        "families.criteria.promoted_rate": True,
        "cases.format-refuse.promoted_rate": True,
        "calls": True,
    }
    experiment = create_experiment(
        RuleBackend(),
        {"mine": {"kind": "python", "function": keep_order}},
        2,
        adversarial={"cases": ["format", "criteria-tag"]},
        gates=[{"system": "mine", "value": f"adversarial.{key}", "max": 999} for key in expected],
    )
    gates = harness.run(experiment).typed_summary.gates
    assert [gate.passed for gate in gates] == list(expected.values())
