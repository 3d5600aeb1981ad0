"""The reader of labelled files. The sentences here are made up and model-labelled."""

import csv
import importlib
import io
import random
import re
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


def test_a_sentence_may_be_long(read):
    pairs = [*PAIRS, ('Long, "very" long. ' * 8000 + "End", "no")]
    assert read(table(pairs)) == pairs


def test_headers(read, capsys):
    rows, pairs = "fine,1\nbad,0\ngreat,1\n", [("fine", "1"), ("bad", "0"), ("great", "1")]
    assert read("Satz,Wert\n" + rows + "Satz,Wert\n") == pairs
    assert re.findall(r"line (\d) is skipped .*: Satz \| Wert", capsys.readouterr().err) == ["1", "5"]
    assert read("review,0\n" + rows) == [("review", "0"), *pairs]
    assert read("odd,2\n" + rows) == [("odd", "2"), *pairs]
    assert read(table([("Satz", "Wert"), *PAIRS])) == PAIRS
    assert read(table([("Satz", "yes"), *PAIRS]), header=True) == PAIRS
    assert read(table([("Hm", "maybe"), *PAIRS]), header=False) == [("Hm", "maybe"), *PAIRS]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    ("above", "below"),
    [
        ([("Survey",), (), ("Exported in May",)], []),
        ([("Survey", "2024"), ("Source", "web"), ("SENTENCE", "Class")], []),
        ([], [("Total", "5")]),
        ([("text", "label")], [("", ""), ("TOTAL:", "5"), ("End of report",)]),
    ],
)
def test_titles_and_footers_are_skipped_by_line(read, capsys, delimiter, above, below):
    rows = [*above, *PAIRS, *below]
    assert read(table(rows, delimiter=delimiter)) == PAIRS
    skipped = [str(line) for line, row in enumerate(rows, 1) if any(row) and row not in PAIRS]
    assert re.findall(r"line (\d+) is skipped", capsys.readouterr().err) == skipped


def test_a_row_that_may_be_no_data_is_named(read, capsys):
    assert read(table([*PAIRS, ("Insgesamt", "5")]))[:-1] == PAIRS
    assert "'5' in line 6" in capsys.readouterr().err
    assert read(table([*PAIRS, ("Total rubbish", "0")]))[-1] == ("Total rubbish", "0")


@pytest.mark.parametrize("delimiter", ";\t|")
def test_a_comma_in_every_sentence_is_no_delimiter(read, delimiter):
    pairs = [("Good, sturdy", "1"), ("Cold, late", "0"), ("Fine, thanks", "1"), ("No, never", "0")]
    assert read("\n".join(map(delimiter.join, pairs))) == pairs


@pytest.mark.parametrize(
    ("encoding", "name", "texts"),
    [
        ("cp1251", "cp1251", ["Очень хороший фильм", "Плохо", "Не советую", "Отличный товар"]),
        ("gbk", "gb18030", ["这部电影很好看", "太差了", "质量不错", "不推荐"]),
        ("cp1252", "cp1252", ["Il prodotto è buono", "Non lo comprerò più", "La qualità è ottima", "Già rotto"]),
        ("cp1252", "cp1252", ["naïve", "bad", "good", "poor"]),
        ("utf-16-le", "utf-16-le", ["fine", "bad", "good", "poor"]),
        ("utf-8", None, ["BMW makes good cars", "Плохо", "质量不错", "naïve"]),
    ],
)
def test_an_encoding_is_announced_unless_it_is_utf_8(read, capsys, encoding, name, texts):
    pairs = list(zip(texts, "1010"))
    assert read(table(pairs), encoding) == pairs
    assert re.findall(r"is read as (\S+),", capsys.readouterr().err) == ([name] if name else [])


def test_a_given_encoding_is_obeyed(reader, tmp_path, capsys):
    pairs = [("Хорошо", "1"), ("Плохо", "0"), ("Отлично", "1"), ("Ужасно", "0")]
    (tmp_path / "a").write_bytes(table(pairs).encode("koi8-r"))
    assert reader.read_examples([tmp_path / "a"], encoding="koi8-r") == pairs
    assert capsys.readouterr().err == ""


def test_a_stray_byte_in_utf_8_does_not_pass_in_silence(reader, tmp_path, capsys):
    (tmp_path / "a").write_bytes(table(PAIRS).encode() + b"It\x92s fine,yes")
    reader.read_labelled(tmp_path / "a")
    assert re.search(r"is read as cp125\d, as in 'caf..'; .* --encoding", capsys.readouterr().err)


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
        ("a,1\nb,0\nc, really,1\nd,1\n", "line 3 has over 2 columns"),
        ("a\t1\n\nb\nc\t1\nd\t0\n", "line 3 has no label"),
        ("a,1\n,0\nc,1\nd,0\n", "line 2 has no sentence"),
        ('a,1\nb,0\n"c,1\nmore\nd",0\ne,1\n', "line 4 has no label"),
        ("just\nsome\nwords\n", "--delimiter"),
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
