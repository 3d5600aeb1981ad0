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
HEADERS = [("SENTENCE", "Class"), ("text", "label")]


@pytest.fixture
def reader(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("labelled_files")


@pytest.fixture
def read(reader, tmp_path):
    def read(text, saved_as="utf-8", **layout):
        (tmp_path / "data").write_bytes(text.encode(saved_as))
        return reader.read_examples([tmp_path / "data"], **layout)

    return read


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "header", [[], [("Text", "Label")], [("Satz", "Wert")], [("Why (briefly)?", "class")], [(0, 1)]]
)
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_layouts(read, delimiter, header, order, quoting, capsys):
    assert read(table([row[::order] for row in header + PAIRS], delimiter=delimiter, quoting=quoting)) == PAIRS
    said, notes = capsys.readouterr()
    assert (re.findall(r"(sentences|labels) from column (\d)", said), notes) == (
        list(zip(["sentences", "labels"], "12"[::order])),
        "",
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_as_a_spreadsheet_saves_it(read, encoding):
    rows = [("Survey", "", ""), ("", "", ""), ("text", "label", ""), *((*pair, "") for pair in PAIRS), ("", "", ""), ()]
    assert read("sep=;\r\n" + table(rows, delimiter=";"), encoding) == PAIRS


@pytest.mark.parametrize("delimiter", "\t;")
@pytest.mark.parametrize("order", [1, -1])
def test_stray_quotes_merge_no_rows(read, delimiter, order):
    pairs = [('"Opens here', "1"), ("one\x85row\u2028only", "0"), ('closes here"', "0"), ('"Half" done', "1")]
    pairs += [("plain", "1"), ('"never closed', "0"), ("last", "0")]
    for rows in (pairs, pairs[:3] + pairs[4:5] + pairs[6:]):  # the second is valid CSV, with three lines in one row
        text = "\n".join(delimiter.join(pair[::order]) for pair in rows)
        assert read(text, quotes=None if delimiter == "\t" else False) == rows
        if delimiter != "\t":
            with pytest.raises(ValueError, match=r"line [14] .*--no-quotes"):
                read(text)


def test_any_mixture_of_quotes_keeps_every_row_of_a_tsv(read):
    generator = random.Random(0)
    for _ in range(300):
        texts = [generator.choice(["", '"']) + f"row {i}" + generator.choice(["", '"', '" ', '""']) for i in range(6)]
        got = read("\n".join(f"{text}\t{i % 2}" for i, text in enumerate(texts)))
        assert [(text.strip('"'), label) for text, label in got] == [(f"row {i}", str(i % 2)) for i in range(6)]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("place", [0, 2, 5])
@pytest.mark.parametrize("sentence", ["First line,\n\nand the last", "With a\ttab"])
def test_a_quoted_sentence_may_have_line_breaks_and_tabs(read, order, place, sentence):
    pairs = [*PAIRS[:place], (sentence, "no"), *PAIRS[place:]]
    rows = [pair[::order] for pair in pairs]
    assert read(table(rows)) == read(table(rows, delimiter="\t"), quotes=True) == pairs
    with pytest.raises(ValueError, match="--quotes"):
        read(table(rows, delimiter="\t"))


def test_a_sentence_may_be_long(read):
    pairs = [*PAIRS, ('Long, "very" long. ' * 8000 + "End", "no")]
    assert read(table(pairs)) == pairs


def test_headers(read, capsys):
    pairs = [("fine", "1"), ("bad", "0"), ("great", "1"), ("poor", "0")]
    rows = table(pairs)
    for header in ("Satz,Wert\n", "0,1\n"):
        assert read(header + rows + header) == pairs
        assert re.findall(r"line (\d) is skipped", capsys.readouterr().err) == ["6"]
    assert read(table([("", 0, 1), *((i, *pair) for i, pair in enumerate(pairs))])) == pairs
    assert read("review,0\n" + rows) == [("review", "0"), *pairs]
    assert read("10,1\n" + rows, header=False) == [("10", "1"), *pairs]
    assert read(table([("Satz", "yes"), *PAIRS]), header=True) == PAIRS


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    ("above", "below"),
    [
        ([("Survey",), (), ("Exported in May",)], []),
        ([("Survey", "2024"), ("Source", "web"), ("SENTENCE", "Class")], []),
        ([], [("Total", "5")]),
        ([("Exported on:", "3 May")], [("Insgesamt", "5")]),
        ([("Survey", "May", "2024"), ("text", "label"), ("", "(yes or no)")], []),
        ([("text", "label")], [("", ""), ("TOTAL:", "5"), ("End of report",)]),
    ],
)
def test_titles_and_footers_are_skipped_by_line(read, capsys, delimiter, above, below):
    rows = [*above, *PAIRS, *below]
    assert read(table(rows, delimiter=delimiter)) == PAIRS
    skipped = [str(line) for line, row in enumerate(rows, 1) if any(row) and row not in PAIRS + HEADERS]
    assert sorted(re.findall(r"line (\d+) is (?:skipped|left out)", capsys.readouterr().err), key=int) == skipped


@pytest.mark.parametrize(
    "text", ['{"text": "a, b", "label": 1}\n' * 3, '[\n  {\n    "text": "a",', '["a", 1]\n["b", 0]']
)
def test_json_is_refused_by_name(read, text):
    with pytest.raises(ValueError, match="is JSON or JSON Lines"):
        read(text)


@pytest.mark.parametrize("delimiter", ";\t|")
def test_a_comma_in_every_sentence_is_no_delimiter(read, delimiter):
    pairs = [("Good, sturdy", "1"), ("Cold, late", "0"), ("Fine, thanks", "1"), ("No, never", "0")]
    text, name = "\n".join(map(delimiter.join, pairs)), {";": "semicolon", "\t": "tab", "|": "pipe"}[delimiter]
    assert (
        read(text, delimiter=name) == read(f"text{delimiter}label\n{text}") == read(f"sep={delimiter}\n{text}") == pairs
    )
    for title in ("", "Survey, May\n"):
        with pytest.raises(ValueError, match="--delimiter"):
            read(title + text)


@pytest.mark.parametrize(("encoding", "word"), [("cp1251", "Плохо"), ("gbk", "质量不错"), ("cp1252", "naïve")])
def test_a_code_page_is_asked_for(read, encoding, word):
    pairs = list(zip([word, "bad", "good", "poor"], "1010"))
    assert read(table(pairs), encoding, encoding=encoding) == read(table(pairs)) == pairs
    with pytest.raises(ValueError, match=r"needs another --encoding.*not utf-8 at b'.*\\x"):
        read(table(pairs), encoding)


def test_further_columns(read):
    rows = [(i, label, "web", text) for i, (text, label) in enumerate(PAIRS)]
    assert read(table([("", "label", "source", "text"), *rows])) == PAIRS
    assert read(table([("id", "ok", "source", "words"), *rows]), text_column="Words", label_column="ok") == PAIRS
    assert read(table(rows), label_column="2") == read(table((i, *pair) for i, pair in enumerate(PAIRS))) == PAIRS
    with pytest.raises(
        ValueError, match=r"2 columns fit as the label; give --label-column, from 1 \('0'\), 2 \('yes'\)"
    ):
        read(table(rows))
    with pytest.raises(ValueError, match="no columns fit '5'; give --text-column"):
        read(table(rows), text_column="5")
    with pytest.raises(ValueError, match="must differ"):
        read(table(rows), label_column="4")


@pytest.mark.parametrize("header", ["Review,Rating,Category", "Review,Sterne,Category", "text,label,class", "a,b,c"])
def test_two_columns_that_fit_as_the_label_are_asked_about(read, header, capsys):
    text, name = header + "\n" + table((*pair, "home") for pair in PAIRS), header.split(",")[1]
    with pytest.raises(ValueError, match="2 columns fit as the label; give --label-column"):
        read(text)
    assert read(text, label_column=name.upper()) == PAIRS
    assert f"labels from column 2 ({name!r})" in capsys.readouterr().out


@pytest.mark.parametrize("header", ["Comment,Review,label", "Frage,Antwort,label"])
def test_two_columns_that_fit_as_the_text_are_asked_about(read, header):
    text = header + "\n" + table((f"Note {i}", *pair) for i, pair in enumerate(PAIRS))
    with pytest.raises(ValueError, match="2 columns fit as the text; give --text-column"):
        read(text)
    assert read(text, text_column="2") == PAIRS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,1\nb,0\nc, really,1\nd,1\n", "line 3 has over 2 columns"),
        ("a\t1\n\nb\nc\t1\nd\t0\n", "line 3 has no label"),
        ("a,1\n,0\nc,1\nd,0\n", "line 2 has no sentence"),
        ("a,1\nb,NaN\nc,1\nd,0\n", "line 2 has no label"),
        ("a,1\nb,#REF!\nc,1\nd,0\n", "line 2 has no label"),
        ('a,1\nb,0\n"c,1\nmore\nd",0\ne,1\n', "line 3 encloses what looks like rows"),
        ("just\nsome\nwords\n", "fewer than two rows"),
        ("text,label\ntext,label\n", "fewer than two rows"),
        ("text,label\n", "fewer than two rows"),
    ],
)
def test_what_is_ambiguous_is_named(read, text, message):
    with pytest.raises(ValueError, match=f"data, read with --delimiter .*{message}"):
        read(text)


def test_duplicates_and_spellings_across_files(reader, tmp_path, capsys):
    (tmp_path / "a").write_text("Fine day\t1\nBad day\tNo\nUnsure\t1\nGrey day\tNo\n")
    (tmp_path / "b").write_text("text,label\nfine  day,1.0\nUnsure,no\nNice day,1\nOdd day,Noo\n")
    examples = reader.read_examples([tmp_path / "a", tmp_path / "b"])
    assert examples == [("Fine day", "1"), ("Bad day", "No"), ("Grey day", "No"), ("Nice day", "1")]
    notes = capsys.readouterr().err
    for said in ("'1.0' is read as '1'", "'no' is read as 'No'", "2 duplicate", "'Unsure' is labelled both", "'Noo'"):
        assert said in notes


def test_any_file_is_read_or_refused_with_a_message(read):
    generator, pieces = random.Random(0), [*',,,;\t\n\n\n\n" 01ab', "text", "label", "so good", "text,label\n", "x,1\n"]
    for _ in range(2000):
        try:
            pairs = read("".join(generator.choices(pieces, k=generator.randrange(40))))
        except ValueError as error:
            assert re.search("--|is empty", str(error))
        else:
            assert all(text and label for text, label in pairs)
