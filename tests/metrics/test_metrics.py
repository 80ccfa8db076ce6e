import random
import re
from pathlib import Path

import pytest
import pytrec_eval
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.data.readers import text
from harness.metrics import parse_metric

ORACLE = {
    "nDCG@5": "ndcg_cut_5",
    "nDCG": "ndcg",
    "P@5": "P_5",
    "R@10": "recall_10",
    "RR": "recip_rank",
    "AP": "map",
    "AP@5": "map_cut_5",
    "Rprec": "Rprec",
    "Success@5": "success_5",
}
queries = st.sampled_from(["q1", "q2", "q3", "q4"])
documents = st.sampled_from([f"d{n}" for n in range(14)])
qrels = st.dictionaries(
    queries, st.dictionaries(documents, st.integers(0, 3), min_size=1), min_size=1
)
runs = st.dictionaries(queries, st.dictionaries(documents, st.integers(0, 4), min_size=1))


def to_records(nested, column):
    return [
        {"qid": q, "docno": d, column: v} for q, values in nested.items() for d, v in values.items()
    ]


@given(qrels, runs, st.sampled_from([1, 2]), st.booleans())
def test_metrics_equal_pytrec_eval_with_ties_and_missing_queries(qrels, run, rel, judged_only):
    run.setdefault(next(iter(qrels)), {"d0": 1})
    options = f"judged_only={judged_only}"
    names = {
        name: re.sub(r"^\w+", rf"\g<0>({options}{'' if 'DCG' in name else f',rel={rel}'})", name)
        for name in ORACLE
    }
    actual = harness.score(
        to_records(qrels, "label"), {"run": to_records(run, "score")}, list(names.values())
    )
    evaluator = pytrec_eval.RelevanceEvaluator(qrels, set(ORACLE.values()), rel, judged_only)
    reference = evaluator.evaluate(run)
    for name, measure in ORACLE.items():
        expected = [reference.get(query, {}).get(measure, 0) for query in actual.queries]
        assert actual.values["run"][names[name]] == pytest.approx(expected), name
    assert actual.missing["run"] == len(qrels.keys() - run.keys())


def write_random_files(rng):
    """Writes a run with ties, in order or shuffled, and returns the qrels and the run."""
    ids = [f"{prefix}{number}" for prefix in ("", "doc-", "é") for number in range(15)]
    qrels, run = (
        {
            f"q{number}": {d: rng.randint(*limits) for d in rng.sample(ids, rng.randint(1, 40))}
            for number in rng.sample(range(30), 25)
        }
        for limits in ((-1, 3), (0, rng.choice([0, 5, 1000])))
    )
    rows = [
        (query, "Q0", document, rank, scores[document], "tag")
        for query, scores in run.items()
        for rank, document in enumerate(sorted(scores, key=scores.get, reverse=True), 1)
    ]
    sort_keys = [lambda row: 0, lambda row: row[3], lambda row: rng.random()]
    rows.sort(key=rng.choice(sort_keys))  # in order, with interleaved queries, or shuffled
    separator = rng.choice(" \t")
    lines = [separator.join(map(str, row)) for row in rows]
    for irregular_line in ("", "# a b c d e", lines.pop().replace(separator, "  ")):
        lines.insert(rng.randrange(len(lines)), irregular_line)
    Path("run.trec").write_text("\n".join(lines), "utf-8")
    judgments = [f"{q} 0 {d} {grade}\n" for q, row in qrels.items() for d, grade in row.items()]
    Path("qrels.txt").write_text("".join(rng.sample(judgments, len(judgments))), "utf-8")
    return qrels, run


@pytest.mark.parametrize("seed", range(15))
def test_files_in_any_line_order_match_pytrec_eval_and_single_rankings(seed, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_SIZE", 500)
    qrels, run = write_random_files(random.Random(seed))
    other_names = ["Judged@5", "nDCG(scope=candidates,gain=exp)@5", "AP(judged_only=true)@5", "P"]
    actual = harness.score("qrels.txt", "run.trec", [*ORACLE, *other_names])
    reference = pytrec_eval.RelevanceEvaluator(qrels, set(ORACLE.values())).evaluate(run)
    for name, measure in ORACLE.items():
        expected = [reference.get(query, {}).get(measure, 0) for query in actual.queries]
        assert actual.values["run.trec"][name] == pytest.approx(expected), name
    orders = {q: sorted(row, key=lambda d: (row[d], d), reverse=True) for q, row in run.items()}
    for name, values in actual.values["run.trec"].items():
        metric = parse_metric(name)
        assert values == [metric(orders.get(q, []), qrels[q]) for q in actual.queries], name


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("q299 Q0 d1 3 1 t", "line 601: document 'd1' is in the ranking of query 'q299' twice"),
        ("q0 Q0 d1 3 1 t", "line 601: document 'd1' is in the ranking of query 'q0' twice"),
        ("q0 Q0  3 1 t", "line 601: expected 6 fields .* found 5"),
        ("q0 Q0 d\t3 3 1 t", "line 601: expected 6 fields .* found 7"),
    ],
)
def test_invalid_line_after_regular_lines_is_reported(line, message):
    lines = [f"q{number} Q0 d{rank} {rank} {-rank} t" for number in range(300) for rank in (1, 2)]
    Path("run.trec").write_text("\n".join([*lines, line]))
    with pytest.raises(harness.InputError, match=message):
        harness.score([{"qid": "q1", "docno": "d1", "label": 1}], "run.trec")


GRADES = {"guide": 3, "blog": 0, "changelog": 0, "runbook": 2, "sdk": 2}


@pytest.mark.parametrize(
    ("name", "order", "expected"),
    [
        ("nDCG(gain=exp)@5", "guide blog changelog runbook sdk", 0.910),
        ("AP(rel=2,capped=true)@5", "guide blog changelog runbook sdk", 0.700),
        ("RR(rel=3)", "guide blog changelog runbook sdk", 1),
        ("R@3", "guide blog changelog", 0.333),
        ("nDCG(gain=exp,scope=candidates)@3", "guide blog changelog", 1),
        ("nDCG(gain=exp)@3", "guide blog changelog", 0.674),
        ("nDCG(gain=exp)@3", "guide runbook blog changelog", 0.856),
        ("nDCG(gain=exp)@3", "runbook guide sdk blog changelog", 0.858),
        ("Judged@10", "guide other", 0.5),
    ],
)
def test_metrics_match_worked_example(name, order, expected):
    assert parse_metric(name)(order.split(), GRADES) == pytest.approx(expected, abs=5e-4)


def test_capping_divides_by_the_cut_off():
    values = [parse_metric(n)(["a", "b"], {"a": 1, "b": 1}) for n in ("AP@1", "AP(capped=true)@1")]
    assert values == [0.5, 1]


def test_gain_option_selects_gain_function():
    values = [parse_metric(n)(["a", "b"], {"a": 1, "b": 3}) for n in ("nDCG@2", "nDCG(gain=exp)@2")]
    assert values == pytest.approx([0.7967, 0.7098], abs=5e-5)


@pytest.mark.parametrize(
    "spelling", ["ndcg@10", "NDCG@10", "ndcg_cut.10", "ndcg_cut_10", " nDCG @ 10"]
)
def test_aliases_parse_to_same_metric(spelling):
    assert parse_metric(spelling) == parse_metric("nDCG@10")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nDGC@10", "Did you mean 'nDCG'"),
        ("nDCG@0", "at least 1, got 0"),
        ("nDCG(rel=2)@10", "no option 'rel'"),
        ("P(rel=0)@5", "above 0"),
        ("a(" * 100_000, "expected a name like"),
    ],
    ids=lambda value: value[:15],
)
def test_invalid_name_error_states_cause(name, message):
    with pytest.raises(harness.InputError, match=message):
        parse_metric(name)


@given(st.lists(st.sampled_from([*"()@=,._ 1-٣", "nDCG", "AP", "rel", "gain", "exp", "1e9"])))
def test_arbitrary_name_parses_or_raises_input_error(parts):
    try:
        metric = parse_metric("".join(parts))
    except harness.InputError as error:
        assert str(error).startswith("metric")
    else:
        assert 0 <= metric(["a", "b"], {"b": 2}) <= 1


def test_scores_match_trec_eval_reference_output(public_data):
    directory = public_data / "trec_eval"
    lines = [line.split() for line in (directory / "out.test.a").read_text().splitlines()]
    names = ["map", "recip_rank", "Rprec", "P_10", "recall_100", "ndcg", "ndcg_cut_10", "map_cut_5"]
    expected = {name: float(value) for name, _, value in lines if name in names}
    scores = harness.score(directory / "qrels.test", directory / "results.test", names)
    assert scores.means["results.test"] == pytest.approx(expected, abs=5e-5)
