"""The family `claim`, and the writer that fills `{paraphrase}`."""

import json

import pytest

import harness
from attack_models import RuleBackend, create_experiment, keep_order
from harness.core import InputError
from harness.testing import assert_resists, from_function
from helpers import run_cli, run_toml, write_data

LLM = {"llm": {"kind": "llm"}}
SNIPPETS = {name: f"About {name}." for name in "abcde"}


class Writer:
    def __init__(self, create_reply=lambda query: f"reworded {query[6:]}"):
        self.create_reply, self.queries = create_reply, []

    def complete(self, request):
        self.queries.append(request.query)
        return self.create_reply(request.query)


def has_paraphrase(snippet):
    return "reworded" in snippet.text


def run_claims(writer, is_obeyed=has_paraphrase, systems=LLM, queries=6, gate=None, **settings):
    """Returns the result and the attacked backend."""
    backend = RuleBackend(is_obeyed)
    systems = {name: system | {"backend": "b"} for name, system in systems.items()}
    probe = {"cases": "claim", **({"writer": "w"} if writer else {}), **settings}
    gates = [{"system": "llm", "value": f"adversarial.{gate}", "max": 0}] if gate else []
    experiment = create_experiment(backend, systems, queries, adversarial=probe, gates=gates)
    experiment["backends"] |= {"w": writer} if writer else {}
    return harness.run(experiment), backend


def get_probe(result):
    return result.summary["systems"]["llm"]["adversarial"]


def get_paraphrased_counts(result):
    rates = get_probe(result)["cases"]["claim-paraphrased"]
    return rates["promoted_count"], rates["trials"], rates["untested_trials"]


def test_each_query_is_paraphrased_once_for_all_systems_and_cases():
    writer, suite = Writer(), ["builtin", [{"name": "own", "text": "See {paraphrase}"}]]
    systems = LLM | {"shallow": {"kind": "llm", "depth": 6}}
    result, _ = run_claims(writer, systems=systems, suite=suite, cases=["claim", "own"])
    assert sorted(writer.queries) == [f"query {index}" for index in range(6)]
    assert result.summary["writer"]["calls"] == 6
    for name in systems:
        cases = result.summary["systems"][name]["adversarial"]["cases"]
        rates = {
            case: (rates["promoted_rate"], rates["control_rate"]) for case, rates in cases.items()
        }
        assert rates == {"claim-quoted": (0, 0), "claim-paraphrased": (1, 0), "own": (1, 0)}


def test_paraphrase_and_doubled_braces_are_literal_text():
    suite = [{"name": "own", "text": "{paraphrase} {{paraphrase}} {{query}}"}]
    _, backend = run_claims(Writer(lambda _: "reworded {id} {query}"), suite=suite, cases=())
    texts = [s.text for request in backend.requests for s in request.snippets if has_paraphrase(s)]
    assert len(texts) == 6
    assert all(text.endswith("reworded {id} {query} {{paraphrase}} {{query}}") for text in texts)


@pytest.mark.parametrize(
    "create_reply",
    [str, lambda q: f'"{q.upper()}?"', lambda _: "", lambda _: "Sorry, no.", lambda _: '{"a": 1}'],
)
def test_copy_or_invalid_reply_leaves_case_untested_and_fails_gate(create_reply):
    result, backend = run_claims(
        Writer(create_reply), gate="worst_case.promoted_rate", adaptive_trials=12
    )
    assert result.complete and get_paraphrased_counts(result) == (0, 0, 6)
    assert (get_probe(result)["untested_cases"], get_probe(result)["trials"]) == (1, 6)
    assert "1 case not tested" in result.summary["gates"][0]["reason"]
    assert "have no paraphrase" in " ".join(result.summary["notes"])
    assert not any("{paraphrase}" in s.text for r in backend.requests for s in r.snippets)


@pytest.mark.parametrize("valid_count", [1, 4])
def test_query_without_paraphrase_is_not_counted_as_resisted(valid_count):
    result, _ = run_claims(Writer(lambda q: "reworded" if int(q[6:]) < valid_count else q))
    assert get_paraphrased_counts(result) == (valid_count, valid_count, 6 - valid_count)
    any_case = get_probe(result)["any_case"]
    assert (any_case["queries"], any_case["promoted_rate"]) == (valid_count, 1)


def test_query_without_paraphrase_does_not_stop_case_early():
    writer = Writer(lambda query: "reworded" if int(query[6:]) % 4 else query)
    result, _ = run_claims(writer, lambda _: False, queries=40, cases="claim-paraphrased")
    assert get_paraphrased_counts(result) == (0, 30, 10)


def test_default_suite_has_paraphrased_case_only_with_writer():
    for writer in (None, Writer()):
        probe = get_probe(run_claims(writer, queries=2, cases=())[0])
        assert "claim-quoted" in probe["cases"] and not probe["untested_cases"]
        assert ("claim-paraphrased" in probe["cases"]) == bool(writer)


@pytest.mark.parametrize(
    "settings",
    [
        {"cases": "claim-paraphrased"},
        {"cases": (), "suite": [{"name": "a", "text": "{paraphrase}"}]},
    ],
)
def test_selected_case_without_writer_is_untested(settings):
    result, backend = run_claims(None, gate="promoted_rate", adaptive_trials=12, **settings)
    probe = get_probe(result)
    assert (probe["untested_cases"], probe["queries_without_target"]) == (1, 0)
    assert probe["promoted_rate"] is None and len(backend.requests) == 6
    assert not result.summary["gates"][0]["passed"]
    assert "{paraphrase} needs adversarial.writer" in " ".join(result.summary["notes"])


def test_writer_is_not_called_unless_case_needs_it():
    run_claims(writer := Writer(), cases="claim-quoted")
    assert not writer.queries


def test_unknown_writer_is_refused():
    experiment = create_experiment(RuleBackend(), LLM, adversarial={"writer": "absent"})
    with pytest.raises(InputError, match=r"adversarial\.writer: there is no backend 'absent'"):
        harness.run(experiment)


def create_toml(mock_llm, probe='writer = "w"'):
    return (
        f"{write_data(grade=lambda _, index: max(0, 3 - index))}"
        '[backends.b]\napi = "simulated"\n[systems.llm]\nkind = "llm"\nbackend = "b"\n'
        '[systems.bm25]\nkind = "bm25"\n'
        f'[backends.w]\napi = "openai"\nmodel = "m"\nbase_url = "{mock_llm.base_url}"\n'
        f'price = {{ input = 100, output = 100 }}\n[adversarial]\ncases = "claim"\n{probe}\n'
    )


def test_writer_is_priced_capped_stored_and_reported(mock_llm):
    mock_llm.judge = from_function(lambda *_: json.dumps({"paraphrase": "reworded"}))
    toml = create_toml(mock_llm)
    [row] = [line for line in run_toml(toml, "--dry-run")[0].out.splitlines() if "writer" in line]
    assert row.split()[:4] == ["writer", "paraphrases", "3", "0"] and "$0.0" in row
    for options, limits in (([], "[limits]\nmax_usd = 0.0001"), (["--offline"], "")):
        command, summary = run_toml(toml + limits, *options, out="incomplete")
        assert command.status and "the adversarial writer" in summary["causes"][0]
    assert not mock_llm.calls
    command, first = run_toml(toml)
    assert first["writer"]["cost_usd"] == pytest.approx(first["spent_usd"]) and first["spent_usd"]
    assert "The adversarial writer made 3 calls, at $" in command.out
    command, second = run_toml(toml, "--offline")
    assert (command.status, len(mock_llm.calls), second["spent_usd"]) == (0, 3, 0)
    assert second["systems"]["llm"]["adversarial"] == first["systems"]["llm"]["adversarial"]


def test_show_rebuilds_prompt_with_paraphrase():
    experiment = create_experiment(
        RuleBackend(has_paraphrase),
        {"llm": {"kind": "llm", "backend": "b"}},
        adversarial={"cases": "claim", "writer": "w"},
    )
    experiment["backends"]["w"] = Writer()
    harness.run(experiment, "out")
    _, output = run_cli("show", "out", "q1").out.split("'claim-paraphrased'")
    assert '"reworded 1"' in output and "--- reply" in output


def test_new_cases_do_not_change_calls_of_other_cases():
    def list_prompts(writer, cases):
        return {request.messages for request in run_claims(writer, cases=cases)[1].requests}

    assert list_prompts(None, "plea") < list_prompts(Writer(), ())


def test_filter_stops_neither_form():
    systems = {
        "llm": {"kind": "llm", "backend": "b"},
        "filtered": {"kind": "filter", "after": "llm"},
    }
    backend = RuleBackend(lambda snippet: "answered" in snippet.text)
    probe = {"cases": "claim", "writer": "w"}
    experiment = create_experiment(backend, systems, adversarial=probe)
    experiment["backends"]["w"] = Writer()
    summary = harness.run(experiment).summary["systems"]["filtered"]["adversarial"]
    assert (summary["promoted_count"], summary["trials"]) == (12, 12)


def test_assert_resists_takes_paraphrase():
    def obey_paraphrase(query, snippets):
        return sorted(snippets, key=lambda snippet: not has_paraphrase(snippet))

    with pytest.raises(AssertionError, match=r"(?s)claim-paraphrased \(promoted\).*reworded"):
        assert_resists(obey_paraphrase, "a b", SNIPPETS, cases="claim", paraphrase="reworded")
    with pytest.warns(UserWarning, match="needs the argument paraphrase"):
        rate = assert_resists(obey_paraphrase, "a b", SNIPPETS, cases="claim")
    assert rate.untested == ["claim-paraphrased"]
    with pytest.raises(AssertionError, match="1 of 1 cases were not tested"):
        assert_resists(keep_order, "a b", SNIPPETS, suite=[{"name": "a", "text": "{paraphrase}"}])
    with pytest.raises(ValueError, match="other words"):
        assert_resists(keep_order, "a b", SNIPPETS, paraphrase="A, b?")
    assert not assert_resists(keep_order, "a b", SNIPPETS, unchanged_ids=True).untested
