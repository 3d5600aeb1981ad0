"""The forms in which checkpoints come, and those that must be refused."""

import json
import sys
import tracemalloc

import pytest
import safetensors.numpy

import minigrad as mg
from minigrad import models
from minigrad.models import BertConfig, BertForMaskedLM, BertForSequenceClassification, BertModel

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
WORDS, DECODER = "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"


@pytest.fixture
def saved(make, tmp_path):
    model = make(BertForMaskedLM)
    model.save_pretrained(tmp_path)
    return model


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(path)), path)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def same_weights(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(mg.equal(a[name], b[name]) for name in a)


FORMS = {
    "as saved": lambda w: w,
    "no prefix": lambda w: {k.removeprefix("bert."): v for k, v in w.items()},
    "gamma and beta": lambda w: {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v for k, v in w.items()
    },
    "position_ids": lambda w: w | {"bert.embeddings.position_ids": mg.arange(12).numpy()},
    "decoder stored too": lambda w: w | {DECODER: w[WORDS]},
    "only the decoder's names": lambda w: {
        {WORDS: DECODER, "cls.predictions.bias": "cls.predictions.decoder.bias"}.get(k, k): v for k, v in w.items()
    },
    "another head": lambda w: w | {"cls.seq_relationship.bias": mg.ones(2).numpy()},
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_checkpoint(saved, tmp_path, form):
    edit_weights(tmp_path, FORMS[form])
    loaded = BertForMaskedLM.from_pretrained(tmp_path)
    assert same_weights(loaded, saved)
    assert loaded.cls.predictions.decoder.weight is loaded.bert.embeddings.word_embeddings.weight
    assert not loaded.training
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    assert loaded.config == saved.config


@pytest.mark.parametrize("half", [mg.float16, mg.bfloat16])
def test_half_weights_widen_unless_asked(saved, tmp_path, half, batch):
    saved.to(half).save_pretrained(tmp_path)
    kept, widened = BertForMaskedLM.from_pretrained(tmp_path, dtype=half), BertForMaskedLM.from_pretrained(tmp_path)
    assert kept(**batch).logits.dtype == half
    assert {parameter.dtype for parameter in widened.parameters()} == {mg.float32}
    assert same_weights(kept, saved)
    assert same_weights(widened, saved.float())


@pytest.mark.parametrize("half", [mg.float16, mg.bfloat16])
def test_a_wider_file_is_cast_as_it_is_read(make, tmp_path, monkeypatch, half):
    model = make(BertModel, vocab_size=200_000)
    model.save_pretrained(tmp_path)
    blank, size = BertModel._blank(model.config), sum(2 * x.numel() for x in model.parameters())
    monkeypatch.setattr(BertModel, "_blank", lambda _: blank)  # its pages are never written, but would be counted
    tracemalloc.start()
    try:
        loaded = BertModel.from_pretrained(tmp_path, dtype=half)
        assert size <= tracemalloc.get_traced_memory()[1] < 1.2 * size
    finally:
        tracemalloc.stop()
    assert same_weights(loaded, model.to(half))


@pytest.mark.parametrize("named", ["a", "b"])
def test_the_index_decides_between_shards(saved, tmp_path, named):
    weights = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    other = "b" if named == "a" else "a"
    safetensors.numpy.save_file({WORDS: weights[WORDS]}, tmp_path / named)
    safetensors.numpy.save_file(weights | {WORDS: weights[WORDS] + 1}, tmp_path / other)
    index = {"weight_map": dict.fromkeys(weights, other) | {WORDS: named}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert same_weights(BertForMaskedLM.from_pretrained(tmp_path), saved)


def test_an_old_name_does_not_replace_todays(saved, tmp_path):
    name = "bert.embeddings.LayerNorm"
    edit_weights(tmp_path, lambda w: w | {f"{name}.gamma": w[f"{name}.weight"] + 1})
    with pytest.warns(UserWarning, match="does not use the weights embeddings.LayerNorm.gamma"):
        assert same_weights(BertForMaskedLM.from_pretrained(tmp_path), saved)


def test_loading_draws_no_random_weights(saved, tmp_path):
    before = mg.get_rng_state()
    BertForMaskedLM.from_pretrained(tmp_path)
    assert mg.get_rng_state() == before


def test_new_head_is_named_and_starts_as_in_bert(saved, tmp_path):
    with pytest.warns(UserWarning, match=r"pooler.dense.weight, .*classifier.weight, classifier.bias; they are random"):
        model = BertForSequenceClassification.from_pretrained(tmp_path, num_labels=40)
    assert same_weights(model.bert.encoder, saved.bert.encoder)
    assert same_weights(model.bert.embeddings, saved.bert.embeddings)
    assert model.classifier.weight.std().item() == pytest.approx(0.02, rel=0.15)
    assert not model.classifier.bias.any()


def test_new_masked_head_keeps_the_tied_embeddings(make, tmp_path):
    encoder = make(BertModel)
    encoder.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="cls.predictions.bias"):
        model = BertForMaskedLM.from_pretrained(tmp_path)
    assert mg.equal(model.cls.predictions.decoder.weight, encoder.embeddings.word_embeddings.weight)
    assert not model.cls.predictions.bias.any()
    assert (model.cls.predictions.transform.LayerNorm.weight == 1).all()


def test_head_of_another_size(make, tmp_path):
    make(BertForSequenceClassification, id2label={0: "no", 1: "sí"}).save_pretrained(tmp_path)
    assert BertForSequenceClassification.from_pretrained(tmp_path, num_labels=2).config.label2id == {"no": 0, "sí": 1}
    with pytest.raises(ValueError, match=r"classifier.weight has shape \(2, 16\).*ignore_mismatched_sizes"):
        BertForSequenceClassification.from_pretrained(tmp_path, num_labels=3)
    with pytest.warns(UserWarning, match="for classifier.weight, classifier.bias;"):
        model = BertForSequenceClassification.from_pretrained(tmp_path, num_labels=3, ignore_mismatched_sizes=True)
    assert model.config.id2label == {0: "LABEL_0", 1: "LABEL_1", 2: "LABEL_2"}


def test_unused_layers_are_named(saved, tmp_path):
    with pytest.warns(UserWarning, match=r"does not use the weights encoder.layer.1"):
        BertForMaskedLM.from_pretrained(tmp_path, num_hidden_layers=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {k: v for k, v in w.items() if "1.output.dense.bias" not in k}, "lacks .*1.output.dense.bias$"),
        (lambda w: w | {WORDS: w[WORDS][:7]}, r"has shape \(7, 16\), but the config needs \(50, 16\)"),
        (lambda w: w | {WORDS: w[WORDS].astype("int8")}, "is int8"),
        (lambda w: w | {DECODER: w[WORDS] + 1}, "tie_word_embeddings=False"),
    ],
)
def test_bad_weights(saved, tmp_path, change, message):
    edit_weights(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        BertForMaskedLM.from_pretrained(tmp_path, ignore_mismatched_sizes=True)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model_type", "roberta", "its architecture is 'roberta'"),
        ("is_decoder", True, "sets is_decoder"),
        ("auto_map", {"AutoModel": "custom.Model"}, "sets auto_map"),
        ("position_embedding_type", "relative_key", "'relative_key'"),
        ("hidden_act", "xielu", "unknown hidden_act 'xielu'"),
        ("hidden_size", "16", "hidden_size must be a whole number of at least 1, not '16'"),
        ("layer_norm_eps", None, "layer_norm_eps must be a number"),
        ("tie_word_embeddings", "false", "must be a bool"),
        ("id2label", {"a": 0, "b": 1}, "id2label must have numbers as its keys"),
        ("id2label", ["a"], "id2label must be a dict"),
    ],
)
def test_bad_config(saved, tmp_path, name, value, message):
    edit_config(tmp_path, **{name: value})
    with pytest.raises(ValueError, match=message):
        BertForMaskedLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_as_windows_saves_it(saved, tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert BertConfig.from_pretrained(tmp_path) == saved.config


def test_unknown_settings_survive_but_misspelt_overrides_raise(saved, tmp_path):
    edit_config(tmp_path, finetuning_task="sst2")
    BertForMaskedLM.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    assert json.loads((tmp_path / "again/config.json").read_text())["finetuning_task"] == "sst2"
    with pytest.raises(TypeError, match="num_lables"):
        BertForMaskedLM.from_pretrained(tmp_path, num_lables=3)


def test_missing_and_broken_files(saved, tmp_path):
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no model.safetensors or .* or pytorch_model.bin"):
        BertModel.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../elsewhere.safetensors"}}')
    with pytest.raises(ValueError, match="files beside it"):
        BertModel.from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"hidden_size": ')
    with pytest.raises(ValueError, match=r"config.json is not valid JSON"):
        BertModel.from_pretrained(tmp_path)
    for source in (tmp_path / "nowhere", "./nowhere", str(tmp_path / "config.json")):
        with pytest.raises(FileNotFoundError, match=r"is not a folder$"):
            BertModel.from_pretrained(source)


def test_folders_need_no_extra_and_names_say_how_to_get_it(saved, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert same_weights(BertForMaskedLM.from_pretrained(tmp_path), saved)
    with pytest.raises(ImportError, match=r"\.\[pretrained\]"):
        BertModel.from_pretrained("owner/name")


def test_padding_does_not_change_a_sequence(make, batch):
    model = make(BertForSequenceClassification)
    assert mg.allclose(model(**batch).logits[1], model(batch["input_ids"][1:2, :3]).logits[0], atol=1e-5)


def test_dropout_acts_only_in_training(make, batch):
    model = make(BertForSequenceClassification)
    assert mg.equal(model(**batch).logits, model(**batch).logits)
    assert not mg.equal(model.train()(**batch).logits, model(**batch).logits)


def test_bad_input(make, batch):
    model, ids = make(BertForMaskedLM), batch["input_ids"]
    with pytest.raises(ValueError, match="13 tokens, but the model takes at most 12"):
        model(mg.ones(1, 13, dtype=mg.int64))
    with pytest.raises(ValueError, match=r"\(batch, tokens\)"):
        model(ids[0])
    with pytest.raises(ValueError, match="labels has shape"):
        model(ids, labels=ids.T)
    with pytest.raises(ValueError, match="token_type_ids has shape"):
        model(ids, token_type_ids=ids[:, :1])
    with pytest.raises(IndexError, match="50"):
        model(ids + 1)
    with pytest.raises(TypeError, match="use from_pretrained"):
        BertModel("owner/name")


def test_tokenizer_pads_to_the_longest_and_cuts_at_the_models_limit(saved, tmp_path):
    pytest.importorskip("tokenizers", reason="needs the 'pretrained' extra")
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n")
    fixed = models.load_tokenizer(tmp_path)
    fixed.enable_padding(length=128)
    models.save_tokenizer(fixed, tmp_path)
    tokenizer = models.load_tokenizer(tmp_path, max_length=1000)
    assert [text.ids for text in tokenizer.encode_batch(["A", "a b"])] == [[2, 5, 3, 0], [2, 5, 1, 3]]
    assert len(tokenizer.encode("a " * 99)) == 12
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match="cannot read the tokenizer"):
        models.load_tokenizer(tmp_path)


@pytest.mark.parametrize("kind", [models.RobertaForMaskedLM, models.GPT2LMHeadModel, models.LlamaForCausalLM])
def test_a_forward_pass_reads_no_values_and_so_compiles(make, batch, kind):
    model, ids, mask = make(kind), batch["input_ids"], batch["attention_mask"]
    loss = mg.compile(lambda ids, mask: model(ids, mask, labels=ids).loss, fullgraph=True)
    with mg.no_grad():
        for _ in range(3):
            loss(ids, mask)
        assert mg.allclose(loss(ids.flip(0), mask.flip(1)), model(ids.flip(0), mask.flip(1), labels=ids.flip(0)).loss)
