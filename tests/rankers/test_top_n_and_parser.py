"""`top_n` and `parser` of an `llm` system."""

import json
import random
from pathlib import Path

import pytest

import harness
from harness import InputError, Reply
from harness.testing import from_function, scripted
from helpers import read_run_file, run_cli, run_toml, write_data

SNIPPETS = {name: f"text {name}" for name in "abcd"}


def rerank_with_reply(reply, **options):
    return harness.rerank("query", SNIPPETS, scripted(reply), ids="document", **options)


def split_ids(text):
    return text.removeprefix("<answer>").split(";")


@pytest.mark.parametrize("top_n", [1, 3, 5])
@pytest.mark.parametrize("strategy", ["sliding", "heats", "top-down", "setwise", "pairwise"])
def test_strategy_finds_the_top_n_and_keeps_the_rest_in_baseline_order(strategy, top_n):
    baseline = [str(grade) for grade in random.Random(top_n).sample(range(20), 20)]

    def select_best(query, snippets):
        best = sorted(snippets, key=lambda snippet: -int(snippet.text))[:top_n]
        return json.dumps({"ranking": [snippet.id for snippet in best]})

    backend = from_function(select_best)
    snippets = {document: document for document in baseline}
    ranking = harness.rerank("q", snippets, backend, strategy=strategy, window=10, top_n=top_n)
    expected = sorted(baseline, key=int, reverse=True)[:top_n]
    assert ranking.order == expected + [d for d in baseline if d not in expected]
    assert not ranking.fell_back
    for request in backend.requests:
        assert f"the best {min(top_n, len(request.snippets))}," in request.messages[-1].content


@pytest.mark.parametrize(
    ("reply", "top_n", "order", "reason"),
    [
        ('["d", "b"]', 2, "dbac", ""),
        ("[d] > [c] > [b] > [a]", 9, "dcba", ""),
        ("[c]", 1, "cabd", ""),
        ('```json\n["c"]\n```', 1, "cabd", ""),
        (Reply(scores=[1, 2, 3, 4]), 2, "dcab", ""),
        ("Not [c].", 1, "abcd", "unparseable"),
        ('{"ranking": ["d"]}', 2, "abcd", "missing"),
        ('["d", "c", "b"]', 2, "abcd", "too many"),
        ('["d", "d"]', 2, "abcd", "duplicate"),
        ('["d", "z"]', 2, "abcd", "unknown id"),
    ],
)
def test_reply_must_have_exactly_top_n_distinct_known_ids(reply, top_n, order, reason):
    ranking = rerank_with_reply(reply, top_n=top_n)
    assert ("".join(ranking.order), ranking.calls[0].reason) == (order, reason)


@pytest.mark.parametrize(
    ("reply", "options", "order", "reason"),
    [
        ("<answer>d;c;b;a", {}, "dcba", ""),
        ("d;b", {"top_n": 2}, "dbac", ""),
        ("d;b", {}, "abcd", "missing"),
        ("d;b", {"on_invalid": "repair"}, "dbac", "missing"),
        ("d;d;b;a", {}, "abcd", "duplicate"),
        ("d;c;b;z", {}, "abcd", "unknown id"),
        (Reply("d;c;b;a", finish="length"), {}, "abcd", "cut off"),
        ("[4, 3, 2, 1]", {"parser": "json:loads"}, "abcd", "unknown id"),
        ("no JSON", {"parser": "json:loads"}, "abcd", "unparseable"),
        ("null", {"parser": "json:loads"}, "abcd", "unparseable"),
        ('"dcba"', {"parser": "json:loads"}, "abcd", "unparseable"),
    ],
)
def test_parser_output_is_validated(reply, options, order, reason):
    ranking = rerank_with_reply(reply, **{"parser": split_ids} | options)
    assert ("".join(ranking.order), ranking.calls[0].reason) == (order, reason)


def test_dry_run_and_simulation_bypass_the_parser():
    experiment = write_data() + (
        '[backends.model]\napi = "simulated"\n'
        + '[systems.llm]\nkind = "llm"\nwindow = 4\ntop_n = 2\nparser = "json:dumps"\n'
        + 'fallback = "query"\n'
    )
    Path("experiment.toml").write_text(experiment)
    assert harness.plan("experiment.toml").parts["llm", "clean"].calls == 12
    _, summary = run_toml(experiment)
    assert summary["systems"]["llm"]["outcomes"]["valid"] == 12
    assert read_run_file("llm")["q0"][:3] == ["q0d9", "q0d8", "q0d0"]
    assert "exactly the best 2" in run_cli("show", "out", "q0", "--system", "llm").out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "pointwise", "top_n": 2}, "not to strategy 'pointwise'"),
        ({"strategy": "pointwise", "parser": split_ids}, "not to strategy 'pointwise'"),
        ({"top_n": 0}, "greater than 0"),
        ({"parser": "math:pi"}, "not a function"),
    ],
)
def test_invalid_settings_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        rerank_with_reply("", **options)
