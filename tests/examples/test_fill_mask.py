import importlib
from pathlib import Path

import pytest

from tests.models.downloads import BASE, MINILM, TINY, downloaded


@pytest.fixture
def main(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("fill_mask").main


def test_the_capital_of_france(main, capsys):
    downloaded(BASE)
    main([])
    assert capsys.readouterr().out == "paris 0.4168\nlille 0.0714\nlyon 0.0634\n"


def test_each_mask_gets_its_own_words(main, capsys):
    main(["the [MASK] sat on the [MASK].", "--model", downloaded(TINY), "--top", "2"])
    lines = capsys.readouterr().out.splitlines()
    assert (len(lines), lines[0], lines[3]) == (6, "mask 1:", "mask 2:")
    assert lines[1:3] != lines[4:]


@pytest.mark.parametrize(
    ("text", "model", "message"),
    [
        ("no gap", TINY, "has no .MASK."),
        ("word " * 600 + "[MASK]", TINY, "603 tokens"),
        ("a [MASK]", MINILM, "no matching weights for cls.predictions"),
    ],
    ids=["no mask", "too long", "no head"],
)
def test_errors_take_one_line(main, text, model, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        main([text, "--model", downloaded(model)])
