import importlib
import re
from pathlib import Path

import pytest

import minigrad as mg

TEXT = "Le café “Zoë” serves crêpes — for €5.\nIt opens at nine.\n" * 30


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module


@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_the_mlp_block_learns(activation, example, capsys):
    example("train_bert_mlp").main(["--steps", "150", "--activation", activation])
    loss = re.fullmatch(rf"{activation}: held-out loss (\S+)  accuracy \S+\n", capsys.readouterr().out)[1]
    assert float(loss) < 2.6  # letter frequencies alone give 3.3


def test_the_transformer_learns_and_plots(example, capsys):
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    example("train_transformer").main(["--steps", "200", "--text", "text.txt", "--plot", "loss.png"])
    lines = capsys.readouterr().out.splitlines()
    loss, baseline = re.fullmatch(r"held-out loss (\S+)  accuracy \S+  unigram baseline (\S+)", lines[-1]).groups()
    assert float(loss) < float(baseline) / 2
    assert any(line.startswith("filled") for line in lines)
    assert "2 layers of width 128" in lines[0] and f"text.txt, {len(TEXT):,} characters" in lines[1]
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("error:(scan|compile)")
def test_the_sequence_layers_pass_their_checks_and_learn(example, capsys):
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    example("sequence_layers").main(["--steps", "80", "--text", "text.txt"])
    lines = capsys.readouterr().out.splitlines()
    loss, baseline = re.fullmatch(r"held-out loss (\S+)  accuracy \S+  unigram baseline (\S+)", lines[-1]).groups()
    assert float(loss) < float(baseline) / 2 and all(line.endswith("are right") for line in lines[:2])


def test_train_save_and_fill_a_mask(example, capsys):
    pytest.importorskip("tokenizers", reason="needs the 'pretrained' extra")
    Path("text.txt").write_text(TEXT, encoding="cp1252")
    arguments = ["--steps", "150", "--text", "text.txt", "--encoding", "cp1252", "--length", "24", "--save", "mine"]
    example("train_transformer").main(arguments)
    for sentence, wanted in [
        ("It op[MASK]ns", "e"),
        ("Le caf[MASK] “Zoë” serves crê", "é"),
        ("✗ opens[MASK]at", "' '"),
    ]:
        capsys.readouterr()
        example("fill_mask").main([sentence, "--model", "mine", "--top", "1"])
        assert capsys.readouterr().out.rpartition(" ")[0] == wanted
    with pytest.raises(SystemExit, match="25 tokens, but the model takes at most 24"):
        example("fill_mask").main(["e" * 24 + "[MASK]", "--model", "mine"])
    with pytest.raises(SystemExit, match="already holds a model"):
        example("train_transformer").main(arguments)


@pytest.mark.parametrize("length", [1, 7, 32])
def test_the_saved_bert_scores_as_the_trained_model_does(example, length):
    pytest.importorskip("tokenizers", reason="needs the 'pretrained' extra")
    model, ids = example("train_transformer").MaskedLanguageModel(5), mg.randint(6, (3, length))
    for parameter in model.parameters():
        parameter.detach().add_(0.1 * mg.randn_like(parameter))
    example("character_bert").save_as_bert(model, "abcde", "mine")
    saved = mg.models.AutoModelForMaskedLM.from_pretrained("mine")
    assert mg.allclose(saved(ids).logits.log_softmax(-1)[..., :5], model(ids).log_softmax(-1), atol=1e-4)
    assert mg.models.load_tokenizer("mine").encode("ba[MASK]z").ids == [1, 0, 5, 6]


def test_the_default_text_repeats_no_paragraph(example):
    paragraphs = example("text_files").python_reference().split("\n")
    assert len(paragraphs) == len(set(paragraphs)) > 1000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(encoding, newline, example):
    Path("text.txt").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert example("text_files").read_text("text.txt") == TEXT


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"\xef\xbb\xbf \n", "empty"),
        (bytes(range(256)) * 9, "not text"),
        (bytes(range(1, 256)) * 9, "not text"),
        (b"too little", "too short"),
    ],
    ids=["missing", "empty", "blank", "binary", "binary without NUL", "short"],
)
def test_a_bad_file_gets_one_line(contents, message, example):
    if contents is not None:
        Path("text.txt").write_bytes(contents)
    with pytest.raises(SystemExit, match=rf"\Aerror: [^\n]*text.txt[^\n]*{message}[^\n]*\Z"):
        example("train_transformer").main(["--text", "text.txt"])
