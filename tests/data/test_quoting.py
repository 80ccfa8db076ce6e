"""Literal quotation marks never merge rows, and correctly quoted multi-line cells are read."""

import csv
import io
import itertools

import pytest

from harness import InputError
from harness.data.corpus import DOCUMENTS
from harness.data.readers import Table, text


def read_records(path):
    return [record for _, record in Table(path, DOCUMENTS).iter_records()]


@pytest.mark.parametrize("separator", ["\t", ",", ";", "|", ", "])
@pytest.mark.parametrize("columns", list(itertools.permutations(["id", "text", "permitted"])))
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\n\n", "{separator}\n"])
@pytest.mark.parametrize("middle_count", [0, 2])
def test_merged_rows_are_rejected(
    separator, columns, line_end, middle_count, write_file, monkeypatch
):
    monkeypatch.setattr(text, "_BLOCK_SIZE", 40)
    rows = [
        {name: name for name in columns},
        {"id": "a", "text": '"open', "permitted": "true"},
        *({"id": f"s{i}", "text": "secret", "permitted": "false"} for i in range(middle_count)),
        {"id": "c", "text": 'a 5 inch disk"', "permitted": "false"},
    ]
    line_end = line_end.format(separator=separator)
    content = "".join(separator.join(row[name] for name in columns) + line_end for row in rows)
    with pytest.raises(InputError, match="also parse as separate rows"):
        read_records(write_file("corpus.txt", content))


@pytest.mark.parametrize("separator", ["\t", ",", ";", "|"])
@pytest.mark.parametrize(
    "body",
    ["one\ntwo", "Dear Ann,\nHowever, no", "Price\n$1,000", 'He said, "go"\nWell, no', "a\n"],
)
def test_multiline_cells_are_read(separator, body, write_file):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows([("id", "text"), ("a", body)])
    assert read_records(write_file("corpus.txt", buffer.getvalue())) == [{"id": "a", "text": body}]


def test_quoting_every_cell_resolves_the_ambiguity(write_file):
    path = write_file("corpus.csv", '"id","text"\n"a","one\nb,two"\n')
    assert read_records(path) == [{"id": "a", "text": "one\nb,two"}]


@pytest.mark.parametrize("separator", ["\t", ","])
def test_two_columns_are_rejected_only_if_the_line_starts_with_an_id(separator, write_file):
    def read_with_last_line(line):
        content = f'id,text\na,"open\n{line}"\n'.replace(",", separator)
        return read_records(write_file("corpus.txt", content))

    assert len(read_with_last_line("call it with f(x,y)")) == 1
    assert len(read_with_last_line(",indented")) == 1
    with pytest.raises(InputError, match=r"line 2: .* closed at line 3"):
        read_with_last_line("b,closed")


@pytest.mark.parametrize("separator", ["\t", ",", ";", "|"])
@pytest.mark.parametrize(
    "first_row",
    ['"Jaws",a,"lamp one,true', '"Jaws","a","lamp one,true', 'T,a,"lamp one', '"T","a","lamp'],
)
@pytest.mark.parametrize("header", ["title,_id,text,permitted", '"title","_id","text","ok"'])
def test_partly_quoted_or_short_first_row_is_rejected(separator, first_row, header, write_file):
    if header.startswith('"') and first_row.startswith(('"Jaws","a"', '"T","a"')):
        header = header.replace('"', "")  # otherwise this is a valid csv.QUOTE_NONNUMERIC file
    rows = [header, first_row, "T,b,SECRET lamp,false", 'T,c,lamp 12",true', "T,z,lamp,true"]
    path = write_file("corpus.txt", "\n".join(rows).replace(",", separator))
    with pytest.raises(InputError, match=r"line 2: .* closed at line 4"):
        list(Table(path, DOCUMENTS, {"permitted": "ok"}).iter_records())


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("document_id", ["a", "d1", "17"])
@pytest.mark.parametrize(
    "body",
    [
        "A desk lamp.\nColours: red,green,blue",
        "lamp\nrange(0,10,2)",
        "lamp\nred,green,blue",
        "def f():\n\tif x:\n\t\treturn 1",
        "f(a,b,c)\n\t\tg(a,b,c)\n\t\th(a,b,c)",
    ],
)
def test_row_like_text_is_read_without_eligibility_column(separator, document_id, body, write_file):
    record, buffer = {"_id": document_id, "title": "T", "text": body}, io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows([record, record.values()])
    assert read_records(write_file("corpus.txt", buffer.getvalue())) == [record]


@pytest.mark.parametrize(
    ("quoting", "body"),
    [
        (csv.QUOTE_MINIMAL, "def f():\n\tif x:\n\t\treturn 1"),
        (csv.QUOTE_ALL, "one\ttrue\nb\ttwo"),
        (csv.QUOTE_NONNUMERIC, "one\ttrue\nb\ttwo"),
    ],
)
def test_unambiguous_multiline_cell_is_read_with_eligibility_column(quoting, body, write_file):
    buffer = io.StringIO()
    rows = [("id", "text", "permitted"), (1, body, True)]
    csv.writer(buffer, delimiter="\t", quoting=quoting).writerows(rows)
    assert read_records(write_file("corpus.tsv", buffer.getvalue()))[0]["text"] == body
