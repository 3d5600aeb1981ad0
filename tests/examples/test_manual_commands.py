"""The commands that the manual shows for the examples."""

import doctest
import importlib
import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(page):
    """Each example that the page runs: its name, its arguments, and the output that a `console` block shows."""
    for kind, block in re.findall(r"(?ms)^```(sh|console)\n(.*?)^```", page.read_text("utf-8")):
        for entry in re.split(r"(?m)^\$ " if kind == "console" else "\n", block):
            line, _, shown = entry.partition("\n")
            for name, arguments in re.findall(r"python examples/(\w+)\.py([^&]*)", line):
                yield name, shlex.split(arguments, comments=True), shown


def needs_no_download(name, arguments):
    return name == "train_transformer" or "mine" in arguments


def outline(output):
    """The output without what depends on the length of the training: the figures, and the tokens that are ranked."""
    return re.sub(r"\d+", "0", re.sub(r"(?m)^.+ (?=0\.\d{4}$)", "", output))


def test_the_commands_use_flags_that_exist():
    found = [(name, word) for page in PAGES for name, words, _ in commands(page) for word in words if word[:2] == "--"]
    assert ("train_transformer", "--resume") in found
    for name, flag in found:
        assert f'"{flag}"' in (ROOT / "examples" / f"{name}.py").read_text("utf-8"), (name, flag)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(words and needs_no_download(name, words) for name, words, _ in commands(page))],
    ids=lambda page: page.name,
)
def test_commands_that_need_no_download_print_what_is_shown(page, monkeypatch, tmp_path, capsys):
    pytest.importorskip("tokenizers", reason="needs the 'pretrained' extra")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_text("The café function returns at nine.\n" * 40, encoding="cp1252")
    briefly = ["--steps", "2", "--no-compile", "--text", "book.txt", "--encoding", "cp1252"]
    for name, arguments, shown in commands(page):
        if needs_no_download(name, arguments):
            importlib.import_module(name).main(briefly + arguments if name == "train_transformer" else arguments)
            printed = outline(capsys.readouterr().out)
            assert doctest.OutputChecker().check_output(outline(shown) or "...", printed, doctest.ELLIPSIS), printed
