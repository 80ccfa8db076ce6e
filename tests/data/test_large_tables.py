"""A file of many blocks, where plain blocks are split by Arrow, reads as a file of one block."""

import csv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import InputError
from harness.data.corpus import DOCUMENTS
from harness.data.escapes import format_trec_ids
from harness.data.readers import Table, text
from harness.data.run_reader import SortedRun
from harness.data.runs import RUN

cells = st.sampled_from(
    ["a", "007", "NA", "é b", "x,y;z|w", 'say "hi"', "", " c", "two\nlines", "# d"]
)
irregular_lines = st.sampled_from(["", "# a note", "a,b,c,d,e", '"open', '"a"b,c,d', 'a,5" disk,c'])
rows = st.lists(
    st.tuples(cells, cells, cells) | st.just(("k", "1e3", "plain")) | irregular_lines, max_size=12
)


def read_with_block_size(block_size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_BLOCK_SIZE", block_size)
        try:
            return list(Table("corpus.csv", DOCUMENTS).iter_records())
        except InputError as error:
            return str(error)


@given(
    rows,
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(30, 60),
)
def test_records_are_independent_of_block_size(rows, separator, quoting, block_size):
    with Path("corpus.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=separator, quoting=quoting)
        writer.writerows([("id", "title", "text"), *[("first", "of the", "plain rows")] * 3])
        for row in rows:
            file.write(f"{row}\n") if isinstance(row, str) else writer.writerow(row)
    assert read_with_block_size(block_size) == read_with_block_size(1_000_000)


@given(
    st.dictionaries(
        st.tuples(st.sampled_from("abc"), st.sampled_from(["1", "10", "9", "z", "é", "x y", "#"])),
        st.sampled_from([-1.5, 0, 2, float("inf")]),
        min_size=1,
    ),
    st.integers(1, 200),
)
def test_run_order_is_score_then_id_for_any_block_size(scores, block_size):
    lines = (f"{format_trec_ids(q, 'Q0', d)} 1 {score} t\n" for (q, d), score in scores.items())
    Path("run.trec").write_text("".join(lines), "utf-8")
    expected = {query: [] for query, _ in scores}
    for query, document in sorted(scores, key=lambda pair: (scores[pair], pair), reverse=True):
        expected[query].append(document)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(text, "_BLOCK_SIZE", block_size)
        run, ranked_run = (SortedRun(Table("run.trec", RUN)) for _ in range(2))
    assert run.queries == list(expected)
    for query, ranking in run.iter_rankings():
        assert ranking.ids == expected[query]
        assert ranking.scores.tolist() == [scores[query, document] for document in ranking.ids]
    pairs = [(query, document) for query in "abcd" for document in ("9", "x y")]
    queries, documents = zip(*pairs, strict=True)
    assert ranked_run.find_ranks(ranked_run.find_queries(queries), documents).tolist() == [
        expected[query].index(document) + 1 if (query, document) in scores else 0
        for query, document in pairs
    ]


def test_long_line_does_not_compensate_for_short_line():
    lines = [f"q Q0 d{rank} {rank} 1.5 t\n" for rank in range(200)]
    lines[150:152] = "q Q0 a 1\n", "2 t q Q0 b 2 1.5 t\n"
    Path("run.trec").write_text("".join(lines))
    with pytest.raises(InputError, match="line 151: expected 6 fields"):
        SortedRun(Table("run.trec", RUN))


def test_scores_have_double_precision():
    Path("run.trec").write_text("q Q0 a 1 0.99999999 t\nq Q0 b 2 0.99999998 t\n")
    ((_, ranking),) = SortedRun(Table("run.trec", RUN)).iter_rankings()
    assert ranking.ids == ["a", "b"]
