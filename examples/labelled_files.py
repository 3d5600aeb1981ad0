"""Labelled sentences from TSV and CSV files. Every row ends up in the result, in a note, or in an error."""

import contextlib
import csv
import re
import unicodedata
from collections import Counter

import clevercsv
from text_files import note, read_text

DELIMITERS = {"tab": "\t", "semicolon": ";", "comma": ",", "pipe": "|"}
TEXT_NAMES = {"text", "sentence", "review", "comment", "message", "content", "tweet", "utterance"}
LABEL_NAMES = {"label", "labels", "class", "category", "sentiment", "target", "intent"}
NUMBER, TOTAL = re.compile(r"^[-+]?\d+([.,]\d+)?$"), re.compile(r"(?i)(grand )?(totals?|sum):?( [\d.,]+)+")
csv.field_size_limit(2**31 - 1)  # or a long sentence would pass for one with stray quotes


def read_examples(paths, **layout):
    """The (sentence, label) pairs of several files, with one spelling for each label and each sentence once."""
    pairs, spelling, copies = [pair for path in paths for pair in read_labelled(path, **layout)], {}, {}
    for label, _ in Counter(label for _, label in pairs).most_common():
        if (usual := spelling.setdefault(label_key(label), label)) != label:
            note(f"the label {label!r} is read as {usual!r}")
    for text, label in pairs:
        copies.setdefault(" ".join(text.casefold().split()), (text, set()))[1].add(spelling[label_key(label)])
    if len(copies) < len(pairs):
        note(f"removed {len(pairs) - len(copies)} duplicate sentences")
    for text, labels in copies.values():
        if len(labels) > 1:
            note(f"left out {text[:60]!r}, which is labelled both {' and '.join(sorted(labels))}")
    return [(text, *labels) for text, labels in copies.values() if len(labels) == 1]


def label_key(label):
    """What the spellings of one label share: Yes and yes, or 1 and 1.0. But 1.1 and 1.10 may be two classes."""
    return re.sub(r"^\+?(-?\d+)([.,]00?|\.0+e\+?0+)?$", r"\1", unicodedata.normalize("NFKC", label).casefold())


def read_labelled(path, delimiter=None, header=None, text_column=None, label_column=None, encoding=None):
    """The (sentence, label) pairs of one file. What the arguments leave open is worked out from its contents."""
    lines = read_text(path, encoding).split("\n")  # splitlines would also break inside a sentence, at U+0085
    rows = {line: row for line, row in split_rows(lines, delimiter or find_delimiter(lines)) if any(row)}
    names, rows = split_header(path, rows, header)
    text, label = find_columns(path, names, list(zip(*rows.values())), text_column, label_column)
    counts = Counter(label_key(row[label]) for row in rows.values())
    if bare := [line for line, row in rows.items() if not (row[text] and row[label])]:
        raise ValueError(f"{path}: line {bare[0]} has no {'label' if rows[bare[0]][text] else 'sentence'}")
    if rare := [line for line, row in rows.items() if counts[label_key(row[label])] == 1]:
        note(f"{path}: {len(rare)} labels occur only once, such as {rows[rare[-1]][label]!r} in line {rare[-1]}")
    if long := [line for line, row in rows.items() if "\n" in "".join(row)]:
        note(f"{path}: {len(long)} quoted rows run over several lines, the first from line {long[0]}")
    return [(row[text], row[label]) for row in rows.values()]


def find_delimiter(lines):
    """What Excel's first line declares, or CleverCSV finds. If several fit, the one that splits off labels."""
    sample = [line for line in lines if re.search(r"\w", line)][:200]
    usual = ["\t"] if sum("\t" in line.strip() for line in sample) > len(sample) / 2 else [*DELIMITERS.values()]
    dialect = clevercsv.Sniffer().sniff("\n".join(sample)[:50_000], usual)
    fitting = re.findall('^"?sep=(.)', lines[0]) or (dialect and dialect.delimiter) or usual
    return min(fitting, key=lambda d: min(len({line.split(d)[end] for line in sample}) for end in (0, -1)))


def split_rows(lines, delimiter):
    """Each row's line and cells. Stray quotes stay in their sentences, and join no lines that have a label each."""
    lines = [re.sub(f'(?<!")" +(?={re.escape(delimiter)}|$)', '"', line) for line in lines]  # csv refuses the spaces
    plain, start = [[cell.strip() for cell in line.rstrip(delimiter).split(delimiter)] for line in lines], 0
    ends = Counter(cell for row in plain if len(row) > 1 for cell in {row[0], row[-1]} if '"' not in cell)
    while start < len(lines):
        row, last, rest = plain[start], start, (lines[index] + "\n" for index in range(start, len(lines)))
        with contextlib.suppress(csv.Error):
            reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
            row, last = [cell.strip() for cell in next(reader)], start + reader.line_num - 1
        if last > start and any(ends[plain[start][end]] > 1 < ends[plain[last][end]] for end in (0, -1)):
            row, last = plain[start], start
        yield start + 1, row
        start = last + 1


def split_header(path, rows, header):
    """The names of the columns, if any, and the rows of data, all of one width."""
    full = [line for line, row in rows.items() if sum(map(bool, row)) > 1]
    if len(full) < 2:
        raise ValueError(f"{path}: it has fewer than two rows with a sentence and a label; see --delimiter")
    known = [n for n in full[:9] if all(names & {*map(str.lower, rows[n])} for names in (TEXT_NAMES, LABEL_NAMES))]
    top, bottom = (known or full)[0], full[-2 if TOTAL.fullmatch(" ".join(filter(None, rows[full[-1]]))) else -1]
    first, others = rows[top], {line: row for line, row in rows.items() if top < line <= bottom and row != rows[top]}
    below = {(i, NUMBER.sub("0", label_key(cell))) for row in others.values() for i, cell in enumerate(row) if cell}
    if header is None:  # a row of data shares its label with another row, or has a number where they do
        header = known or below.isdisjoint((i, NUMBER.sub("0", label_key(cell))) for i, cell in enumerate(first))
    data = others if header else {line: row for line, row in rows.items() if top <= line <= bottom}
    for line in sorted(rows.keys() - data.keys()):
        note(f"{path}: line {line} is skipped as a header, title or footer: {' | '.join(rows[line])[:60]}")
    width = len(first) if header else Counter(map(len, data.values())).most_common()[0][0]
    if wide := [line for line, row in data.items() if any(row[width:])]:
        raise ValueError(f"{path}: line {wide[0]} has over {width} columns; quote a sentence that has the delimiter")
    return first if header else [], {line: (row + [""] * width)[:width] for line, row in data.items()}


def find_columns(path, names, columns, text_column, label_column):
    """The indices of the sentence and the label."""
    listing = ", ".join(f"{i + 1} ({cell[:20]!r})" for i, cell in enumerate(names or [c[0] for c in columns]))

    def chosen(given, usual):
        found = [i for i, name in enumerate(names) if name.casefold() in ([given.casefold()] if given else usual)]
        found = found or [i for i in range(len(columns)) if str(i + 1) == given]
        if given and len(found) != 1:
            raise ValueError(f"{path}: {given!r} does not name one column; they are {listing}")
        return found[0] if len(found) == 1 else None

    text, label = chosen(text_column, TEXT_NAMES), chosen(label_column, LABEL_NAMES)
    free = [i for i, column in enumerate(columns) if i not in (text, label) and any(column)]
    free.sort(key=lambda i: (len(set(columns[i])), sum(map(len, columns[i]))))  # labels recur and are short
    if len(free) == [text, label].count(None):
        text, label = free[-1] if text is None else text, free[0] if label is None else label
    if None in (text, label) or text == label or all(map(NUMBER.match, columns[text])):
        raise ValueError(f"{path}: choose the columns by --text-column and --label-column, from {listing}")
    return text, label
