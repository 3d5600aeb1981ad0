"""The models beside transformers' own."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import models
from minigrad.models import BertForMaskedLM, BertForSequenceClassification, BertModel, GPT2LMHeadModel, LlamaForCausalLM
from minigrad.models.config import HIDDEN_ACTS
from tests.models.downloads import DISTILBERT, GPT2, MINILM, NER, ROBERTA, SMOLLM, TINY, downloaded, large

TOLERANCE = 1e-4
SPARE = {"cls.predictions.bias", "lm_head.bias"}


def error(ours, theirs, scale=None):
    theirs = theirs.detach().float().numpy()
    assert ours.shape == theirs.shape
    return np.abs(ours.detach().float().numpy() - theirs).max() / (scale or np.abs(theirs).max())


def compare(torch, ours, theirs, batch):
    """The largest errors of the outputs and of the gradients, each relative to its tensor's largest element."""
    got = ours(**batch, output_hidden_states=True)
    wanted = theirs.eval()(**{name: torch.tensor(x.numpy()) for name, x in batch.items()}, output_hidden_states=True)
    names = [name for name in wanted.keys() if name not in ("hidden_states", "cache", "past_key_values")]  # noqa: SIM118
    given = {name for name, value in vars(got).items() if value is not None}
    assert given - {"past_key_values"} == {*names, "hidden_states"}
    pairs = [*zip(got.hidden_states, wanted.hidden_states, strict=True), *((got[name], wanted[name]) for name in names)]
    if "labels" in batch:
        got.loss.backward()
        wanted.loss.backward()
    else:
        weights = [mg.randn_like(x) for x in got[:-1]]
        sum((x * w).sum() for x, w in zip(got[:-1], weights)).backward()
        sum((wanted[name] * torch.tensor(w.numpy())).sum() for name, w in zip(names, weights)).backward()
    grads = {name: p.grad for name, p in theirs.named_parameters(remove_duplicate=False) if p.grad is not None}
    mine = dict(ours.named_parameters(remove_duplicate=False))
    # Untied, transformers keeps a spare copy of the decoder's bias that it never uses.
    assert {name for name, p in mine.items() if p.grad is not None} - grads.keys() <= SPARE
    errors = []
    for name, grad in grads.items():
        # Softmax ignores a shift, so a key bias's gradient is zero but for rounding, and has no scale of its own.
        scale = grads[name.replace("key.bias", "query.bias").replace("k_lin.bias", "q_lin.bias")].abs().max().item()
        errors.append(error(mine[name].grad, grad, scale))
    return np.max([error(*pair) for pair in pairs]), np.max(errors)


def reloaded(transformers, model, folder):
    model.save_pretrained(folder)
    theirs, report = getattr(transformers, type(model).__name__).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return theirs


MASKED = [[-100, 4, -100, 9, -100, -100], [-100, 17, -100, -100, -100, -100], [-100] * 6]
TAGS = [[0, 1, 1, 0, 1, -100], [1, 0, 1, -100, -100, -100], [0, 0, 1, 1, -100, -100]]
NEXT = [[2, 7, 7, 31, 49, 3], [2, 11, 3, -100, -100, -100], [2, 5, 9, 3, -100, -100]]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 16


@pytest.mark.parametrize(
    ("kind", "settings", "labels"),
    [
        (BertModel, {}, None),
        (BertModel, {"layer_norm_eps": 0.1, "pad_token_id": 7}, None),
        (BertForMaskedLM, {}, MASKED),
        (BertForMaskedLM, {"tie_word_embeddings": False, "hidden_act": "relu"}, MASKED),
        (BertForSequenceClassification, {"num_labels": 3}, [2, 0, 1]),
        (BertForSequenceClassification, {"num_labels": 1}, [0.5, -1.0, 2.0]),
        (BertForSequenceClassification, {}, [[1.0, 0.0], [1.0, 1.0], [0.0, 0.0]]),
        (BertForSequenceClassification, {"problem_type": "regression"}, [[1.0, 3.0], [1.0, 1.0], [0.0, 0.0]]),
        (BertModel, {"pad_token_id": -1}, None),
        (models.BertForTokenClassification, {}, TAGS),
        (models.RobertaModel, {"pad_token_id": 2}, None),
        (models.RobertaForMaskedLM, {"hidden_act": "relu"}, MASKED),
        (models.RobertaForMaskedLM, {"tie_word_embeddings": False}, MASKED),
        (models.RobertaForSequenceClassification, {"num_labels": 3}, [2, 0, 1]),
        (models.RobertaForTokenClassification, {}, TAGS),
        (models.DistilBertModel, {}, None),
        (models.DistilBertForMaskedLM, {"activation": "relu"}, MASKED),
        (models.DistilBertForSequenceClassification, {"num_labels": 3}, [2, 0, 1]),
        (models.DistilBertForTokenClassification, {}, TAGS),
        (models.GPT2Model, {"n_inner": 8, "layer_norm_epsilon": 0.1}, None),
        (GPT2LMHeadModel, {}, NEXT),
        (GPT2LMHeadModel, {"tie_word_embeddings": False, "activation_function": "relu"}, NEXT),
        (models.LlamaModel, {"num_key_value_heads": None, "rms_norm_eps": 0.1, "pad_token_id": 7}, None),
        (LlamaForCausalLM, {}, NEXT),
        (LlamaForCausalLM, {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}, NEXT),
        (LlamaForCausalLM, {"head_dim": 12, "rope_theta": 50.0, "rope_scaling": LLAMA3}, NEXT),
        (models.Qwen2Model, {"attention_bias": True}, None),
        (models.Qwen2ForCausalLM, {"tie_word_embeddings": True, "rope_theta": 1e6}, NEXT),
        (models.Qwen3Model, {"attention_bias": True, "rms_norm_eps": 0.1}, None),
        (models.Qwen3ForCausalLM, {}, NEXT),
    ],
)
def test_transformers_loads_ours_and_agrees(torch, transformers, make, batch, tmp_path, kind, settings, labels):
    ours = make(kind, **settings)
    batch |= {} if labels is None else {"labels": mg.tensor(labels)}
    if ours.config.model_type not in ("bert", "roberta"):
        del batch["token_type_ids"]
    theirs = reloaded(transformers, ours, tmp_path / "ours")
    assert np.max(compare(torch, ours, theirs, batch)) < TOLERANCE
    theirs.save_pretrained(tmp_path / "theirs")
    assert mg.equal(kind.from_pretrained(tmp_path / "theirs")(**batch)[0], ours(**batch)[0])


BARE = [BertModel, models.RobertaModel, models.DistilBertModel, models.GPT2Model, models.LlamaModel]
BARE += [models.Qwen2Model, models.Qwen3Model]


@pytest.mark.parametrize("kind", BARE)
def test_inputs_embeds_without_a_mask(torch, transformers, make, batch, tmp_path, kind):
    ours = make(kind)
    theirs = reloaded(transformers, ours, tmp_path)
    assert error(ours.get_input_embeddings().weight, theirs.get_input_embeddings().weight) == 0
    assert np.max(compare(torch, ours, theirs, {"inputs_embeds": mg.randn(2, 5, 16)})) < TOLERANCE


@pytest.mark.parametrize("kind", BARE)
def test_defaults_and_initial_weights_are_transformers(torch, transformers, make, kind):
    defaults = getattr(transformers, kind.config_class.__name__)()
    ours = kind.config_class().to_dict()
    unset = {"num_key_value_heads", "head_dim", "rope_theta", "rope_scaling"}  # they follow from others there
    unset |= {"attention_bias", "mlp_bias"} - vars(defaults).keys()  # which the Qwens have from Llama here
    assert {name: getattr(defaults, name) for name in ours.keys() - unset} == {n: ours[n] for n in ours.keys() - unset}
    config = make(kind).config
    theirs = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config.to_dict())).state_dict()
    for name, weight in models.AutoModel.from_config(config).state_dict().items():
        assert weight.norm().item() == pytest.approx(theirs[name].norm().item(), rel=0.45), name


@pytest.mark.parametrize("name", HIDDEN_ACTS)
def test_each_activation_is_the_one_that_transformers_means(torch, transformers, name):
    x = mg.linspace(-8, 8, 161)
    assert error(HIDDEN_ACTS[name]()(x), transformers.activations.ACT2FN[name](torch.tensor(x.numpy())), 1) < 2e-6


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("shard", ["1GB", "8KB"])
def test_we_load_what_transformers_saved(torch, transformers, make, batch, tmp_path, tied, shard):
    theirs = reloaded(transformers, make(BertForMaskedLM, tie_word_embeddings=tied), tmp_path / "ours")
    with torch.no_grad():
        theirs.cls.predictions.decoder.bias.add_(torch.linspace(0, 1, 50))
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size=shard)
    assert (tmp_path / "theirs/model.safetensors.index.json").exists() == (shard == "8KB")
    ours = BertForMaskedLM.from_pretrained(tmp_path / "theirs")
    assert np.max(compare(torch, ours, theirs, batch | {"labels": mg.tensor(MASKED)})) < TOLERANCE


def test_position_ids_and_default_arguments(torch, transformers, make, batch, tmp_path):
    ours = make(BertModel)
    positions = mg.arange(6) + mg.tensor([[6], [0], [3]])
    batch = {"input_ids": batch["input_ids"], "position_ids": positions}
    assert np.max(compare(torch, ours, reloaded(transformers, ours, tmp_path), batch)) < TOLERANCE


@pytest.mark.parametrize(("name", "kind"), [(TINY, BertModel), (TINY, BertForMaskedLM), (MINILM, BertModel)])
def test_real_checkpoints_on_a_padded_batch(torch, transformers, name, kind):
    texts = [("The cat sat on the mat.", "It was tired of the naïve dog."), ("Hello!", "Hi."), ("A b c", "d")]
    encoded = models.load_tokenizer(downloaded(name)).encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    batch = {key: mg.tensor([getattr(text, field) for text in encoded]) for key, field in fields.items()}
    wanted = transformers.AutoTokenizer.from_pretrained(name)(*map(list, zip(*texts)), padding=True)
    assert {key: value.tolist() for key, value in batch.items()} == dict(wanted)
    if kind is BertForMaskedLM:
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    errors = compare(
        torch, kind.from_pretrained(name), getattr(transformers, kind.__name__).from_pretrained(name), batch
    )
    print(f"{name}: outputs within {errors[0]:.1e}, gradients within {errors[1]:.1e}")
    assert np.max(errors) < TOLERANCE


@large
@pytest.mark.parametrize(
    ("name", "auto"),
    [
        (ROBERTA, "AutoModelForMaskedLM"),
        (DISTILBERT, "AutoModelForSequenceClassification"),
        (NER, "AutoModelForTokenClassification"),
        (GPT2, "AutoModelForCausalLM"),
        (SMOLLM, "AutoModelForCausalLM"),
    ],
)
def test_real_checkpoints_of_each_family(torch, transformers, tmp_path, name, auto):
    texts = ["The cat sat on the mat, tired of the naïve dog.", "Hello, Paris!", "A b c d e f"]
    tokenizer = models.load_tokenizer(downloaded(name))
    encoded = tokenizer.encode_batch(texts)
    ids, mask = mg.tensor([text.ids for text in encoded]), mg.tensor([text.attention_mask for text in encoded])
    wanted = transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    assert [row[real.bool()].tolist() for row, real in zip(ids, mask)] == wanted
    # PyTorch's float32 cross-entropy over 50,000 words is itself off by 3e-4 in the gradients, so it runs in float64.
    ours, theirs = getattr(models, auto).from_pretrained(name), getattr(transformers, auto).from_pretrained(name)
    theirs.double().loss_function = lambda logits, labels, **_: torch.nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    )
    assert type(ours).__name__ == type(theirs).__name__
    labels = (
        mg.tensor([0, 1, 1]) if "Sequence" in auto else (ids % 9 if "Token" in auto else ids).where(mask == 1, -100)
    )
    errors = compare(torch, ours, theirs, {"input_ids": ids, "attention_mask": mask, "labels": labels})
    print(f"{name}: outputs within {errors[0]:.1e}, gradients within {errors[1]:.1e}")
    assert np.max(errors) < TOLERANCE
    models.save_tokenizer(tokenizer, tmp_path)
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True)
    assert (saved["input_ids"], saved["attention_mask"]) == (ids.tolist(), mask.tolist())
    assert ("token_type_ids" in saved) == (name in (DISTILBERT, NER))


def test_transformers_reads_a_saved_cased_tokenizer(transformers, make, tmp_path):
    make(BertModel).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nparis\nParis\n")
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    models.save_tokenizer(models.load_tokenizer(tmp_path), tmp_path)
    (tmp_path / "vocab.txt").unlink()
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(["Paris paris", "[MASK]"], padding=True)["input_ids"] == [[2, 6, 5, 3], [2, 4, 3, 0]]
