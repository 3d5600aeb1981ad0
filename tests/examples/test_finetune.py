"""The fine-tuning example. The sentences here are made up and model-labelled."""

import importlib
import itertools
import json
import random
import re
from pathlib import Path

import pytest

from tests.models.downloads import TINY, downloaded

WORDS = {"praise": ["great", "lovely", "superb", "wonderful"], "blame": ["awful", "broken", "terrible", "useless"]}
THINGS = ["film", "phone", "meal", "room", "book", "song", "chair", "coat", "lamp", "trip"]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("finetune_classifier")


@pytest.fixture
def data(tmp_path):
    rows = [f"The {t} was {w};{label}" for label in WORDS for t, w in itertools.product(THINGS, WORDS[label])]
    (tmp_path / "reviews.csv").write_text("\r\n".join(["text;label", *rows, *rows[:5]]), encoding="utf-8-sig")
    return str(tmp_path / "reviews.csv")


def test_train_save_and_predict(example, data, tmp_path, capsys):
    folder, predict = str(tmp_path / "new/model"), ["--predict", "The hotel was superb", "The bus was awful"]
    example.main([data, "--model", downloaded(TINY), "--lr", "1e-3", "--save", folder, *predict])
    columns, *lines = capsys.readouterr().out.splitlines()
    assert columns == f"{data}: sentences from column 1 ('text'), labels from column 2 ('label')"
    assert lines[:2] == ["labels: blame (40), praise (40)", "80 sentences: 64 for training, 16 held out"]
    assert float(re.fullmatch(r"held-out accuracy (\S+)", lines[2])[1]) >= 0.9
    assert [line.split("\t")[0] for line in lines[3:]] == ["praise", "blame"]
    example.main(["--model", folder, *predict])
    assert capsys.readouterr().out.splitlines() == lines[3:]
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"id2label": {1: "blame", 2: "praise"}}))
    with pytest.raises(SystemExit, match="id2label must count from 0"):
        example.main(["--model", folder, *predict])


def test_each_sentence_is_either_trained_on_once_or_held_out(example):
    examples = [("x" * i, "a" if i % 4 else "b") for i in range(100)] + [("alone", "c")]
    train, held_out = example.split(examples, 0.2, random.Random(0))
    assert sorted(label for _, label in held_out) == ["a"] * 15 + ["b"] * 5
    batches = example.shuffled_batches(train, 7, random.Random(0))
    assert sorted(itertools.chain(held_out, *batches)) == sorted(examples)


def test_an_untrained_head_does_not_predict(example):
    with pytest.raises(SystemExit, match="is no trained classifier"):
        example.main(["--model", downloaded(TINY), "--predict", "Hello"])


def test_errors_take_one_line(example, data, tmp_path):
    (tmp_path / "one.tsv").write_text("a\t1\nb\t1\n")
    for argv, message in [
        ([], "give files"),
        ([tmp_path / "absent.csv"], "cannot read"),
        ([tmp_path / "one.tsv"], "two or more labels"),
        ([data, "--encoding", "ascii"], "needs another --encoding"),
        ([data, "--encoding", "klingon"], "unknown encoding"),
        ([data, "--held-out", 1], "--held-out"),
        ([data, "--epochs", 0], "must be positive"),
        ([data, "--save", tmp_path], "would overwrite"),
    ]:
        with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
            example.main(list(map(str, argv)))
