"""Labelled sentences from TSV and CSV files. Every row ends up in the result, in a note, or in an error."""

import csv
import re
import unicodedata
from collections import Counter

from text_files import note, read_text

DELIMITERS = {"tab": "\t", "semicolon": ";", "comma": ",", "pipe": "|"}
TEXT_NAMES = {"text", "sentence", "review", "comment", "message", "content", "body", "tweet", "utterance"}
LABEL_NAMES = {"label", "labels", "class", "category", "sentiment", "target", "intent", "rating"}
NAME, MISSING = re.compile(r"[^\W\d][\w-]*( [\w-]+){0,2}"), re.compile(r"(?i)|nan|#n/a|#[\w/]+[!?]")
QUOTED = re.compile(r'"([^"]|"")*"')
csv.field_size_limit(2**31 - 1)


def read_examples(paths, **layout):
    """The (sentence, label) pairs of several files, with one spelling for each label and each sentence once."""
    rows, spelling, copies = [row for path in paths for row in read_labelled(path, **layout)], {}, {}
    for label, _ in Counter(label for *_, label in rows).most_common():
        if (usual := spelling.setdefault(label_key(label), label)) != label:
            note(f"the label {label!r} is read as {usual!r}")
    for place, text, label in rows:
        copies.setdefault(" ".join(text.casefold().split()), (place, text, set()))[2].add(spelling[label_key(label)])
    counts = Counter(label for *_, labels in copies.values() for label in labels)
    if [*counts.values()].count(1) > len(copies) / 2:
        raise ValueError("most sentences have a label that no other has; see --label-column and --delimiter")
    if len(copies) < len(rows):
        note(f"removed {len(rows) - len(copies)} duplicate sentences")
    for place, text, labels in copies.values():
        if len(labels) > 1:
            note(f"{place} is left out, as {text[:60]!r} is labelled both {' and '.join(sorted(labels))}")
        elif counts[min(labels)] == 1:  # a total, a second header or a typing error; and one sentence teaches no class
            note(f"{place} is left out, as only {text[:60]!r} has the label {min(labels)!r}")
    return [(text, label) for _, text, (label, *others) in copies.values() if not others and counts[label] > 1]


def label_key(label):
    """What the spellings of one label share: Yes and yes, or 1 and 1.0. But 1.1 and 1.10 may be two classes."""
    key = unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
    return re.sub(r"^\+?(-?\d+)([.,]00?|\.0+e\+?0+)?$", r"\1", key)


def read_labelled(path, delimiter=None, quotes=None, header=None, text_column=None, label_column=None, encoding=None):
    """The place, sentence and label of each row of one file."""
    lines = read_text(path, encoding).replace("\xa0", " ").split("\n")  # splitlines would also break at U+0085
    if re.search(r"""(?m)^[\[{][\[{\s]*["']""", "\n".join(lines[:3])):
        raise ValueError(f"{path} is JSON or JSON Lines; save it as CSV or TSV")
    counts = Counter({name: sum(mark in line for line in lines) for name, mark in DELIMITERS.items()})
    (first, most), (second, fewer) = counts.most_common(2)
    if not delimiter and most == fewer > 0:
        raise ValueError(f"{path}: as many lines have a {first} as a {second}; give --delimiter")
    try:
        rows = read_rows(lines, DELIMITERS[delimiter or first], quotes)
        names, body = split_header(rows, header, {name.casefold() for name in (text_column, label_column) if name})
        titles = [f"{i + 1} ({name[:20]!r})" for i, name in enumerate(names or next(iter(body.values())))]
        text, label = find_columns(names, titles, list(zip(*body.values())), text_column, label_column)
        whole = [line for line, row in body.items() if row[text] and not MISSING.fullmatch(row[label])]
        for line in sorted(rows.keys() - whole):
            is_cut = "".join(rows[line]).count('"') % 2
            if line in body and (is_cut or not whole or whole[0] < line < whole[-1]):
                hint = "; if a quoted sentence has line breaks, give --quotes" if is_cut else ""
                raise ValueError(f"line {line} has no {'label' if body[line][text] else 'sentence'}{hint}")
            if rows[line] is not names:
                note(f"{path}: line {line} is skipped, as it is no labelled sentence: {' | '.join(rows[line])[:60]}")
    except ValueError as error:
        raise ValueError(f"{path}, read with --delimiter {delimiter or first}: {error}") from None
    print(f"{path}: sentences from column {titles[text]}, labels from column {titles[label]}")
    return [(f"{path}: line {line}", body[line][text], body[line][label]) for line in whole]


def read_rows(lines, mark, quotes):
    """Each row's cells by its line, up to the last that is not empty. In most TSV files, quotes enclose no tab."""
    quote, rows, line = '"' if quotes or (quotes is None and mark != "\t") else None, {}, 1
    reader = csv.reader((x + "\n" for x in lines), delimiter=mark, quotechar=quote, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = [x if quote or not QUOTED.fullmatch(x) else x[1:-1].replace('""', '"') for x in map(str.strip, row)]
            if any(cells := [cell.strip() for cell in cells]):
                rows[line] = cells[: max(i + 1 for i, cell in enumerate(cells) if cell)]
            line = reader.line_num + 1
    except csv.Error:
        raise ValueError(f"line {line} has a stray quote; if quotes are only text here, give --no-quotes") from None
    ends = {cell for row in rows.values() for cell in (row[0], row[-1]) if cell}
    for line, cell in ((line, cell) for line, row in rows.items() for cell in row if "\n" in cell and not quotes):
        if any(mark in x and {x.split(mark)[0], x.split(mark)[-1].strip()} & ends for x in cell.split("\n")):
            raise ValueError(f"the quote in line {line} encloses what looks like rows; give --no-quotes or --quotes")
    return rows


def split_header(rows, header, given):
    """The names of the columns, if any, and the rows below them, all of one width."""
    full = {line: [*map(label_key, row)] for line, row in rows.items() if sum(map(bool, row)) > 1}
    if len({*map(tuple, full.values())}) < 2:
        raise ValueError("it has fewer than two rows with a sentence and a label")
    width, known = Counter(map(len, full.values())).most_common(1)[0][0], TEXT_NAMES | LABEL_NAMES
    known |= {name for name in given if not name.isdigit()}
    named = [line for line in [*full][:20] if len(known & {*full[line]}) > 1]
    top = (named or [line for line, row in full.items() if len(row) >= width])[0]
    if header is None:  # a row of data shares its label with another row, and pandas names columns by numbers
        shares = any(a == b != "" for row in full.values() if row != full[top] for a, b in zip(row, full[top]))
        has_names = known & {*full[top]} or all(map(NAME.fullmatch, filter(None, rows[top])))
        header = named or (has_names and not shares) or "".join(full[top]).isdigit()
    names, width = (rows[top], len(rows[top])) if header else ([], width)
    body = {line: row for line, row in rows.items() if not header or (line > top and row != names)}
    if wide := [line for line, row in body.items() if len(row) > width]:
        raise ValueError(f"line {wide[0]} has over {width} columns; quote a sentence with the delimiter (see --quotes)")
    return names, {line: row + [""] * (width - len(row)) for line, row in body.items()}


def find_columns(names, titles, columns, text_column, label_column):
    """The indices of the sentence and the label."""

    def one(what, given, fitting):
        if given:
            fitting = [i for i in range(len(columns)) if str(i + 1) == given] or called({given.casefold()})
        if len(fitting) != 1:
            cause = f"{len(fitting) or 'no'} columns fit {repr(given) if given else f'as the {what}'}"
            raise ValueError(f"{cause}; give --{what}-column, from {', '.join(titles)}")
        return min(fitting)

    def called(wanted):
        return {i for i, name in enumerate(names) if name.casefold() in wanted}

    filled = [i for i, cells in enumerate(columns) if cells.count("") < len(cells) / 2]
    filled.sort(key=lambda i: (len({*columns[i]}), sum(map(len, columns[i]))))  # labels recur and are short
    recurring = filled[:1] if len(filled) == 2 else [i for i in filled if len({*columns[i]}) <= len(columns[i]) / 2]
    wordy = {i for i in filled if sum(any(map(str.isalpha, cell)) for cell in columns[i]) > len(columns[i]) / 2}
    text, labels = one("text", text_column, called(TEXT_NAMES) or wordy - {*recurring}), called(LABEL_NAMES)
    if not labels or labels != called({"label", "labels"}):  # "category", say, may not be what is to be learned
        labels |= {*(filled if len(filled) == 2 else recurring)} - {text}
    if text == (label := one("label", label_column, labels)):
        raise ValueError("--text-column and --label-column must differ")
    return text, label
