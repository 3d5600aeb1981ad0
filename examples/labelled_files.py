"""Labelled sentences from TSV and CSV files as people save them.

Every row ends up in the result, in a note, or in an error that names its line.
"""

import contextlib
import csv
import re
import sys
import unicodedata
from collections import Counter, defaultdict
from typing import NamedTuple

from text_files import read_text

DELIMITERS = {"tab": "\t", "semicolon": ";", "comma": ",", "pipe": "|"}
TEXT_NAMES = {"text", "sentence", "review", "comment", "message", "content", "tweet", "utterance"}
LABEL_NAMES = {"label", "labels", "class", "category", "sentiment", "target", "intent"}


class Row(NamedTuple):
    line: int
    cells: list[str]
    span: int = 1  # in lines


def note(message):
    print(f"note: {message}", file=sys.stderr)


def read_examples(paths, **layout):
    """The (sentence, label) pairs of several files, with one spelling for each label and each sentence once."""
    pairs = [pair for path in paths for pair in read_labelled(path, **layout)]
    spelling = {}
    for label, _ in Counter(label for _, label in pairs).most_common():
        if (usual := spelling.setdefault(label_key(label), label)) != label:
            note(f"the label {label!r} is read as {usual!r}")
    copies = defaultdict(list)
    for text, label in pairs:
        copies[" ".join(text.casefold().split())].append((text, spelling[label_key(label)]))
    if len(copies) < len(pairs):
        note(f"removed {len(pairs) - len(copies)} duplicate sentences")
    examples = []
    for group in copies.values():
        if len(labels := sorted({label for _, label in group})) == 1:
            examples.append(group[0])
        else:
            note(f"left out {group[0][0][:60]!r}, which is labelled both {' and '.join(labels)}")
    if rare := [label for label, count in Counter(label for _, label in examples).items() if count == 1]:
        note(f"{len(rare)} labels have only one sentence, such as {rare[0]!r}; check for typing errors")
    return examples


def label_key(label):
    """What the spellings of one label share: Yes and yes, or 1 and a spreadsheet's 1.0."""
    label = unicodedata.normalize("NFKC", label).casefold()
    # Not any number: 1.1 and 1.10 may well be two classes.
    whole = re.fullmatch(r"\+?(-?\d+)(?:[.,]00?|\.0+e\+?0+)?", label)
    return whole[1] if whole else label


def read_labelled(path, delimiter=None, header=None, text_column=None, label_column=None):
    """The (sentence, label) pairs of one file. What the arguments leave open is worked out from its contents."""
    lines = read_text(path).split("\n")  # splitlines would also break inside a sentence, at U+0085 and the like
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0]):  # Excel's convention
        delimiter, lines[0] = delimiter or declared[1], ""
    try:
        rows = split_rows(lines, delimiter or find_delimiter(lines))
        names, rows = split_header(path, rows, header, {text_column, label_column})
        text, label = find_columns(names, rows, text_column, label_column)
        for row in rows:
            if not (row.cells[text] and row.cells[label]):
                raise ValueError(f"line {row.line} has no {'label' if row.cells[text] else 'sentence'}")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if long := [row.line for row in rows if row.span > 1]:
        note(f"{path}: {len(long)} quoted rows run over several lines, the first from line {long[0]}")
    return [(row.cells[text], row.cells[label]) for row in rows]


def parse(lines, delimiter):
    """The cells of the first row and the number of lines that it takes, or None if its quotes break CSV's rules."""
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    with contextlib.suppress(csv.Error):
        return [cell.strip() for cell in next(reader)], reader.line_num


def split_plainly(line, delimiter):
    return [cell.strip() for cell in line.split(delimiter)]


def split_line(line, delimiter):
    # Spaces after a closing quote are harmless, but the csv module refuses them.
    tidied = re.sub(f'" +(?={re.escape(delimiter)}|$)', '"', line)
    parsed = parse([line], delimiter) or parse([tidied], delimiter)
    return parsed and parsed[0]


def find_delimiter(lines):
    """Tab if most rows have one. Otherwise the delimiter that most often splits off a value that recurs: a label."""
    lines = [line for line in lines if line.strip()][:1000]
    if sum("\t" in line.strip() for line in lines) > len(lines) / 2:
        return "\t"

    def score(delimiter):
        rows = [split_line(line, delimiter) or split_plainly(line, delimiter) for line in set(lines)]
        rows = [cells for cells in ([cell for cell in row if cell] for row in rows) if len(cells) > 1]
        counts = Counter(cell for cells in rows for cell in set(cells))
        return sum(any(counts[cell] > 1 for cell in cells) for cells in rows), len(rows)

    best = max(DELIMITERS.values(), key=score)
    if not score(best)[1]:
        raise ValueError("no tab, semicolon, comma or pipe separates the sentences from their labels")
    return best


def split_rows(lines, delimiter):
    """The rows that are not blank. A quote holds lines together only if they are not whole rows themselves."""
    alone = [split_line(line, delimiter) for line in lines]
    whole = [cells for cells in alone if cells and sum(map(bool, cells)) > 1]
    seen = {(column, cell) for cells in whole for column in (0, -1) if (cell := cells[column])}
    widths = {len(cells) for cells in whole}

    def is_row(line):
        cells = split_plainly(line, delimiter)
        if delimiter == "\t" and len(cells) in widths:
            return True  # prose has commas, but hardly ever tabs
        return len(cells) > 1 and ((0, cells[0]) in seen or (-1, cells[-1]) in seen)

    rows, index = [], 0
    while index < len(lines):
        cells, span = alone[index], 1
        if cells is None:
            cells, span = parse(map(lines.__getitem__, range(index, len(lines))), delimiter) or (None, 1)
            inside = [is_row(line) for line in lines[index : index + span] if line.strip()]
            if cells is None or all(inside):
                cells, span = split_plainly(lines[index], delimiter), 1  # a stray quote
            elif sum(inside) > 1:
                raise ValueError(
                    f"lines {index + 1} to {index + span} may be one quoted sentence, or rows with stray quotes; "
                    "remove the quotes or the line breaks"
                )
        if any(cells):
            rows.append(Row(index + 1, cells, span))
        index += span
    return rows


def split_header(path, rows, header, given):
    """The column names or None, and the rows of data, all of one width."""
    known = TEXT_NAMES | LABEL_NAMES | {name.casefold() for name in given if name and not name.isdecimal()}

    def has_names(row):
        return sum(map(bool, row.cells)) > 1 and any(cell.casefold() in known for cell in row.cells)

    start = next((index for index, row in enumerate(rows) if sum(map(bool, row.cells)) > 1), 0)
    if start and header is not False and (header or has_names(rows[start])):
        note(f"{path}: skipped the title above the header in line {rows[start].line}")
        rows = rows[start:]
    if len(rows) < 2:
        raise ValueError("it has fewer than two rows")
    first, others = rows[0], [row for row in rows if row.cells != rows[0].cells]
    if header is None:
        header = is_header(first, others, has_names(first))
    if header:
        repeats = len(rows) - len(others) - 1
        again = f", and {repeats} more times" if repeats else ""
        note(f"{path}: the header {' | '.join(first.cells)} is in line {first.line}{again}")
        rows = others
    width = len(first.cells) if header else Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    for row in rows:
        if any(row.cells[width:]):
            raise ValueError(
                f"line {row.line} has {len(row.cells)} columns, not {width}; "
                "a sentence that contains the delimiter needs quotes around it, and its own quotes doubled"
            )
        row.cells[:] = (row.cells + [""] * width)[:width]
    return first.cells if header else None, rows


def is_header(first, others, has_names):
    # A row of data has a label that other rows have too. A header has words where they have numbers.
    columns = [(cell, {row.cells[i] for row in others if i < len(row.cells)}) for i, cell in enumerate(first.cells)]
    columns = [(cell, values - {""}) for cell, values in columns if cell]
    if len(columns) < 2 or any(label_key(cell) in map(label_key, values) for cell, values in columns):
        return False
    numeric = [is_number(cell) for cell, values in columns if values and all(map(is_number, values))]
    if numeric and all(numeric):
        return False
    if has_names or (numeric and all(len(cell.split()) <= 2 for cell in first.cells)):
        return True
    raise ValueError(
        f"line {first.line} may be a header, or the only sentence with its label; say which by --header or --no-header"
    )


def is_number(cell):
    return re.fullmatch(r"[-+]?\d+([.,]\d+)?", cell) is not None


def find_columns(names, rows, text_column, label_column):
    """The indices of the sentence and the label."""
    if not rows:
        raise ValueError("it has a header and nothing else")
    width, folded = len(rows[0].cells), [name.casefold() for name in names or []]
    listing = ", ".join(f"{i + 1} ({cell[:20]!r})" for i, cell in enumerate(names or rows[0].cells))

    def chosen(given, usual):
        if given is None:
            matches = [i for i, name in enumerate(folded) if name in usual]
            return matches[0] if len(matches) == 1 else None
        if folded.count(given.casefold()) == 1:
            return folded.index(given.casefold())
        if given.isdecimal() and 1 <= int(given) <= width:
            return int(given) - 1
        raise ValueError(f"{given!r} does not name one column; they are {listing}")

    text, label = chosen(text_column, TEXT_NAMES), chosen(label_column, LABEL_NAMES)
    free = [i for i in range(width) if i not in (text, label) and any(row.cells[i] for row in rows)]
    # Labels recur and are short, so of two unnamed columns they come first in this order.
    free.sort(key=lambda i: (len({row.cells[i] for row in rows}), sum(len(row.cells[i]) for row in rows)))
    if len(free) == [text, label].count(None):
        label = free[0] if label is None else label
        text = free[-1] if text is None else text
    if text is None or label is None or text == label or all(is_number(row.cells[text]) for row in rows):
        raise ValueError(f"choose the sentence and the label by --text-column and --label-column, from {listing}")
    return text, label
