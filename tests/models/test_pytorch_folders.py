"""Folders as PyTorch's users have them, and the model's vocabulary and size beside transformers'."""

import copy
import json

import pytest

import minigrad as mg
from minigrad import models
from minigrad.models import AutoConfig, AutoModelForCausalLM, BertForMaskedLM, GPT2LMHeadModel, Qwen2ForCausalLM
from tests.models.downloads import TINY, downloaded
from tests.models.test_loading import edit_config, same_weights
from tests.models.test_reference import TOLERANCE, error, reloaded

IDS = [[5, 9, 14, 30, 7], [2, 3, 4, 22, 8]]


def save_as_bin(torch, theirs, folder, shards=1, **options):
    """What transformers wrote up to version 4.34: the state dict, with a tied weight under both its names."""
    theirs.config.save_pretrained(folder)
    state = theirs.state_dict()
    if shards == 1:
        return torch.save(state, folder / "pytorch_model.bin", **options)
    places = {name: f"pytorch_model-{i % shards + 1:05}-of-{shards:05}.bin" for i, name in enumerate(state)}
    for place in set(places.values()):
        torch.save({name: x for name, x in state.items() if places[name] == place}, folder / place)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("kind", [BertForMaskedLM, GPT2LMHeadModel, Qwen2ForCausalLM, models.Qwen3ForCausalLM])
def test_pytorch_model_bin_gives_transformers_logits(torch, transformers, make, tmp_path, kind, shards):
    save_as_bin(torch, reloaded(transformers, make(kind), tmp_path / "ours").bfloat16(), tmp_path, shards)
    ours, theirs = kind.from_pretrained(tmp_path), getattr(transformers, kind.__name__).from_pretrained(tmp_path)
    assert {x.dtype for x in ours.parameters()} == {mg.float32}
    assert ours.num_parameters() == theirs.num_parameters()
    assert error(ours(mg.tensor(IDS)).logits, theirs.float()(torch.tensor(IDS)).logits) < TOLERANCE


def test_real_weights_in_pytorch_model_bin(torch, transformers, tmp_path):
    theirs = transformers.BertForMaskedLM.from_pretrained(downloaded(TINY))
    save_as_bin(torch, theirs, tmp_path)
    assert same_weights(ours := BertForMaskedLM.from_pretrained(tmp_path), BertForMaskedLM.from_pretrained(TINY))
    assert error(ours(mg.tensor(IDS)).logits, theirs(torch.tensor(IDS)).logits) < TOLERANCE


def test_weights_that_share_a_storage_in_the_file_train_apart(torch, transformers, make, tmp_path):
    save_as_bin(torch, reloaded(transformers, make(GPT2LMHeadModel), tmp_path / "ours"), tmp_path)
    model = GPT2LMHeadModel.from_pretrained(tmp_path, tie_word_embeddings=False)
    assert mg.equal(model.lm_head.weight, model.transformer.wte.weight)
    model.lm_head.weight.detach().zero_()
    assert model.transformer.wte.weight.all()


def test_safetensors_come_first_and_an_old_bin_says_what_to_do(torch, transformers, make, tmp_path):
    theirs = reloaded(transformers, ours := make(GPT2LMHeadModel), tmp_path)
    save_as_bin(torch, theirs, tmp_path, _use_new_zipfile_serialization=False)
    assert same_weights(GPT2LMHeadModel.from_pretrained(tmp_path), ours)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"pytorch_model.bin: .*before PyTorch 1.6.*torch.save\(torch.load"):
        GPT2LMHeadModel.from_pretrained(tmp_path)
    torch.save(torch.load(tmp_path / "pytorch_model.bin", map_location="cpu"), tmp_path / "pytorch_model.bin")
    assert same_weights(GPT2LMHeadModel.from_pretrained(tmp_path), ours)


@pytest.mark.parametrize("kind", [BertForMaskedLM, GPT2LMHeadModel, Qwen2ForCausalLM])
def test_training_in_transformers_resumes(torch, transformers, make, tmp_path, kind):
    def step(library, model, optimizer):
        optimizer.zero_grad()
        model(library.tensor(IDS), labels=library.tensor(IDS)).loss.backward()
        optimizer.step()

    theirs, ours = reloaded(transformers, make(kind), tmp_path), make(kind)
    step(torch, theirs, their_optimizer := torch.optim.AdamW(theirs.parameters(), 0.01, eps=1e-4))
    torch.save({"model": theirs.state_dict(), "optimizer": their_optimizer.state_dict()}, tmp_path / "run.pt")
    state = mg.load(tmp_path / "run.pt")
    ours.load_state_dict(state["model"])
    optimizer = mg.optim.AdamW(dict.fromkeys(map(ours.get_parameter, state["model"])))  # as the manual has it
    optimizer.load_state_dict(state["optimizer"])
    step(torch, theirs, their_optimizer)
    step(mg, ours, optimizer)
    assert max(error(ours.get_parameter(name), x) for name, x in theirs.named_parameters()) < TOLERANCE


GROUPINGS = {
    "all": [lambda name, x: True],
    "by dimensions": [lambda name, x: x.ndim > 1, lambda name, x: x.ndim == 1],
    "by name": [lambda name, x: "bias" not in name, lambda name, x: "bias" in name],
    "equal shapes": [lambda name, x: ".0." in name and x.shape == (16,)],
}


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize("kind", [models.BertModel, models.RobertaModel, models.DistilBertModel, models.GPT2Model])
def test_pytorchs_optimizer_state_is_refused_in_our_order(torch, transformers, make, tmp_path, kind, grouping):
    def adam(library, named):
        groups = [[x for name, x in named if wanted(name, x)] for wanted in GROUPINGS[grouping]]
        return library.optim.AdamW([{"params": group} for group in groups])

    ours = copy.deepcopy(make(kind))
    theirs = dict(reloaded(transformers, ours, tmp_path).named_parameters())
    for x in theirs.values():
        x.grad = torch.randn_like(x)
    (source := adam(torch, theirs.items())).step()
    natural, reordered = adam(mg, list(ours.named_parameters())), adam(mg, [(n, ours.get_parameter(n)) for n in theirs])
    with pytest.raises(ValueError, match=r"transformers lists \S+ before .* order of the checkpoint's model state"):
        natural.load_state_dict(source.state_dict())
    assert not natural.state
    reordered.load_state_dict(source.state_dict())
    for name in (name for name, x in theirs.items() if x in source.state):
        assert (
            reordered.state[ours.get_parameter(name)]["exp_avg"].tolist()
            == source.state[theirs[name]]["exp_avg"].tolist()
        )
    for x in ours.parameters():
        x.grad = mg.ones_like(x)
    natural.param_groups[0]["differentiable"] = False  # as after an empty state from PyTorch
    natural.step()
    natural.load_state_dict(natural.state_dict())


def test_a_qwen_config_may_state_a_sliding_window_that_it_does_not_use(transformers, make, tmp_path):
    make(Qwen2ForCausalLM).save_pretrained(tmp_path)
    edit_config(tmp_path, sliding_window=4, use_sliding_window=False, layer_types=["full_attention"] * 2)
    with pytest.warns(UserWarning, match="does not use the weights"):
        shorter = AutoModelForCausalLM.from_pretrained(tmp_path, num_hidden_layers=1)
    assert reloaded(transformers, shorter, tmp_path / "shorter").config.layer_types == ["full_attention"]
    edit_config(tmp_path, use_sliding_window=True)
    with pytest.raises(ValueError, match="sets use_sliding_window"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_auto_config_and_passing_it_on(make, tmp_path):
    (model := make(models.RobertaModel)).save_pretrained(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path) == model.config
    config = AutoConfig.from_pretrained(tmp_path, num_labels=5)
    with pytest.warns(UserWarning, match="no matching weights for classifier"):
        tagger = models.AutoModelForTokenClassification.from_pretrained(tmp_path, config=config)
    assert tagger(mg.tensor(IDS)).logits.shape == (2, 5, 5)
    tagger.resize_token_embeddings(60)
    assert config.vocab_size == 50
    with pytest.raises(TypeError, match="both a config and num_labels"):
        models.AutoModel.from_pretrained(tmp_path, config=config, num_labels=2)


@pytest.mark.parametrize("size", [(40, None), (53, 8)])
@pytest.mark.parametrize(
    "kind", [models.BertModel, BertForMaskedLM, models.RobertaForMaskedLM, GPT2LMHeadModel, Qwen2ForCausalLM]
)
def test_resized_vocabularies_and_counts_are_transformers(torch, transformers, make, tmp_path, kind, size):
    theirs = reloaded(transformers, ours := make(kind), tmp_path)
    assert ours.resize_token_embeddings(*size) is ours.get_input_embeddings()
    theirs.resize_token_embeddings(*size)
    ids = [[5, 9, theirs.config.vocab_size - 1]]
    assert ours.config.vocab_size == theirs.config.vocab_size == {40: 40, 53: 56}[size[0]]
    got, wanted = ours(mg.tensor(ids))[0], theirs(torch.tensor(ids))[0]
    assert got.shape == wanted.shape and error(got[..., :50], wanted[..., :50]) < 1e-3  # theirs adds noise to the mean
    if got.shape[-1] > 50:
        assert mg.allclose(got[..., -1], got[..., :50].mean(-1), atol=1e-5)
    ours(mg.tensor(ids))[0].sum().backward()
    assert ours.get_input_embeddings().weight.grad[-1].any()
    for model in (ours, theirs):
        model.get_input_embeddings().requires_grad_(False)
    for options in ({}, {"only_trainable": True}, {"exclude_embeddings": True}):
        assert ours.num_parameters(**options) == theirs.num_parameters(**options)
    ours.save_pretrained(tmp_path)
    assert same_weights(kind.from_pretrained(tmp_path), ours)


def test_new_tokens_at_random_and_sizes_that_are_refused(make):
    model = make(Qwen2ForCausalLM, pad_token_id=9).bfloat16()
    before = model.lm_head.weight.detach()
    for size, kind in [(9, ValueError), (-1, ValueError), (60.5, TypeError)]:
        with pytest.raises(kind):
            model.resize_token_embeddings(size)
    assert model.resize_token_embeddings().num_embeddings == 50
    model.resize_token_embeddings(500, mean_resizing=False)
    assert mg.equal(model.lm_head.weight[:50], before) and model.lm_head.weight.dtype == mg.bfloat16
    assert model.lm_head.weight[50:].float().std().item() == pytest.approx(0.02, rel=0.1)
