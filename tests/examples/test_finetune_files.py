"""The reader of labelled files. The sentences here are made up and model-labelled."""

import csv
import importlib
import io
import random
from pathlib import Path

import pytest

PAIRS = [
    ("Good, sturdy kettle", "yes"),
    ("The café was cold", "no"),
    ('She said "wow" twice', "yes"),
    ("Broke; never again", "no"),
    ('"Lovely", I thought', "yes"),
]


@pytest.fixture
def reader(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("labelled_files")


@pytest.fixture
def read(reader, tmp_path):
    def read(text, encoding="utf-8", **layout):
        (tmp_path / "data").write_bytes(text.encode(encoding))
        return reader.read_labelled(tmp_path / "data", **layout)

    return read


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("header", [[], [("Text", "Label")]])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_layouts(read, delimiter, header, order, quoting):
    assert read(table([row[::order] for row in header + PAIRS], delimiter=delimiter, quoting=quoting)) == PAIRS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_as_a_spreadsheet_saves_it(read, encoding):
    rows = [("Survey", "", ""), ("", "", ""), ("text", "label", ""), *((*pair, "") for pair in PAIRS), ("", "", ""), ()]
    assert read("sep=;\r\n" + table(rows, delimiter=";"), encoding) == PAIRS


@pytest.mark.parametrize("delimiter", "\t;")
@pytest.mark.parametrize("order", [1, -1])
def test_stray_quotes_merge_no_rows(read, delimiter, order):
    pairs = [('"Opens here', "1"), ("one\x85row\u2028only", "0"), ('closes here"', "0"), ('"Half" done', "1")]
    pairs += [("plain", "1"), ('"never closed', "0"), ("last", "0")]
    assert read("\n".join(delimiter.join(pair[::order]) for pair in pairs)) == pairs


def test_any_mixture_of_quotes_keeps_every_row_of_a_tsv(read):
    generator = random.Random(0)
    for _ in range(300):
        texts = [generator.choice(["", '"']) + f"row {i}" + generator.choice(["", '"', '" ', '""']) for i in range(6)]
        got = read("\n".join(f"{text}\t{i % 2}" for i, text in enumerate(texts)))
        assert [(text.strip('"'), label) for text, label in got] == [(f"row {i}", str(i % 2)) for i in range(6)]


def test_a_quoted_sentence_may_have_line_breaks(read, capsys):
    pairs = [*PAIRS, ("First line,\n\nand the last", "no")]
    assert read(table(pairs)) == pairs
    assert "1 quoted rows run over several lines, the first from line 6" in capsys.readouterr().err


def test_headers(read, capsys):
    rows, pairs = "fine,1\nbad,0\ngreat,1\n", [("fine", "1"), ("bad", "0"), ("great", "1")]
    assert read("Satz,Wert\n" + rows + "Satz,Wert\n") == pairs
    assert "the header Satz | Wert is in line 1, and 1 more times" in capsys.readouterr().err
    assert read("review,0\n" + rows) == [("review", "0"), *pairs]
    assert read("odd,2\n" + rows) == [("odd", "2"), *pairs]
    assert read(table([("Satz", "Wert"), *PAIRS]), header=True) == PAIRS
    assert read(table([("Hm", "maybe"), *PAIRS]), header=False) == [("Hm", "maybe"), *PAIRS]


def test_further_columns(read):
    rows = [(i, label, "web", text) for i, (text, label) in enumerate(PAIRS)]
    assert read(table([("", "label", "source", "text"), *rows])) == PAIRS
    assert read(table([("id", "ok", "source", "words"), *rows]), text_column="Words", label_column="ok") == PAIRS
    assert read(table(rows), text_column="4", label_column="2") == PAIRS
    with pytest.raises(ValueError, match=r"--text-column and --label-column, from 1 \('0'\), 2 \('yes'\)"):
        read(table(rows))
    with pytest.raises(ValueError, match="'5' does not name one column"):
        read(table(rows), text_column="5")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,1\nb,0\nc, really,1\nd,1\n", "line 3 has 3 columns, not 2"),
        ("a\t1\n\nb\nc\t1\nd\t0\n", "line 3 has no label"),
        ("first\na\t1\nb\t0\nc\t1\n", "line 1 has no label"),
        ("a,1\n,0\nc,1\nd,0\n", "line 2 has no sentence"),
        ("Satz,Wert\na,ja\nb,nein\nc,ja\n", "line 1 may be a header.*--no-header"),
        ("a long first sentence\tn/a\nb\t0\nc\t1\n", "line 1 may be a header"),
        ('a,1\nb,0\n"c,1\nmore\nd",0\ne,1\n', "lines 3 to 5 may be one quoted sentence"),
        ("just\nsome\nwords\n", "no tab, semicolon"),
        ("text,label\n", "fewer than two rows"),
    ],
)
def test_what_is_ambiguous_is_named(read, text, message):
    with pytest.raises(ValueError, match=f"data: .*{message}"):
        read(text)


def test_duplicates_and_spellings_across_files(reader, tmp_path, capsys):
    (tmp_path / "a").write_text("Fine day\t1\nBad day\tNo\nUnsure\t1\nGrey day\tNo\n")
    (tmp_path / "b").write_text("text,label\nfine  day,1.0\nUnsure,no\nNice day,1\nOdd day,Noo\n")
    examples = reader.read_examples([tmp_path / "a", tmp_path / "b"])
    assert examples == [("Fine day", "1"), ("Bad day", "No"), ("Grey day", "No"), ("Nice day", "1"), ("Odd day", "Noo")]
    notes = capsys.readouterr().err
    for said in ("'1.0' is read as '1'", "'no' is read as 'No'", "removed 2 dupl", "left out 'Unsure'", "'Noo'"):
        assert said in notes
