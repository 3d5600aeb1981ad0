"""`generate` and `stream`, beside transformers and beside the model's own forward pass."""

import json

import pytest

import minigrad as mg
from minigrad import models
from minigrad.models import GPT2LMHeadModel, LlamaForCausalLM
from tests.models.downloads import GPT2, SMOLLM, downloaded, large

pytestmark = pytest.mark.filterwarnings("error::UserWarning:minigrad")
decoders = pytest.mark.parametrize("kind", [GPT2LMHeadModel, LlamaForCausalLM])
IDS = mg.tensor([[5, 9, 14, 30, 7], [1, 1, 1, 22, 8], [1, 4, 4, 17, 40]])
MASK = (IDS != 1).long()


def generated(torch, model, ids, **settings):
    settings = {name: torch.tensor(x.numpy()) if mg.is_tensor(x) else x for name, x in settings.items()}
    return model.generate(torch.tensor(ids.numpy()), **settings).tolist()


@decoders
def test_each_row_continues_as_it_would_alone_and_without_a_cache(make, kind):
    model = make(kind)
    rows = model.generate(IDS, attention_mask=MASK, max_new_tokens=43)  # up to the context's end, over a block's
    assert rows.shape == (3, 48) and mg.equal(rows[:, :5], IDS)
    for row, start in zip(rows, (0, 3, 1)):
        assert mg.equal(model(row[None, start:]).logits[0, 4 - start : -1].argmax(-1), row[5:])


@decoders
def test_greedy_tokens_and_endings_are_transformers(torch, transformers, make, tmp_path, kind):
    ours = make(kind)
    ours.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    plain = ours.generate(IDS, attention_mask=MASK, max_new_tokens=40)
    ends = plain[:, 7].tolist()
    for settings in [
        {"attention_mask": MASK, "max_new_tokens": 40},
        {"attention_mask": MASK},
        {"attention_mask": MASK, "max_length": 9},
        {"attention_mask": MASK, "eos_token_id": ends[0], "pad_token_id": 0},
        {"attention_mask": MASK, "eos_token_id": ends},
        {"pad_token_id": 1},
        {"pad_token_id": 1, "eos_token_id": 1},
    ]:
        assert ours.generate(IDS, **settings).tolist() == generated(torch, theirs, IDS, **settings), settings
    assert ours.generate(IDS, attention_mask=MASK, eos_token_id=ends).shape[1] <= 8


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.5}, {"top_k": 3}, {"top_k": 0, "top_p": 0.6}, {"top_k": 9, "top_p": 0.8}, {"top_p": 0}],
)
def test_samples_follow_transformers_distribution(torch, transformers, make, tmp_path, settings):
    ours = make(GPT2LMHeadModel, vocab_size=60)  # more words than the default top_k
    ours.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    settings = {"do_sample": True, "max_new_tokens": 1, **settings}
    scores = theirs.generate(torch.tensor([[5]]), **settings, output_scores=True, return_dict_in_generate=True).scores
    wanted, count = mg.tensor(scores[0][0].softmax(-1).tolist()), 4000
    drawn = ours.generate(mg.full((count, 1), 5), **settings)[:, 1]
    shares = mg.nn.functional.one_hot(drawn, 60).float().mean(0)
    assert not shares[wanted == 0].any()
    assert ((shares - wanted).abs() <= 5 * (wanted / count).sqrt()).all()


def test_stream_gives_the_same_tokens_and_leaves_gradients_on(make):
    model = make(LlamaForCausalLM)
    mg.manual_seed(3)
    whole = model.generate(IDS, do_sample=True, max_new_tokens=6)
    mg.manual_seed(3)
    for step, tokens in enumerate(model.stream(IDS, do_sample=True, max_new_tokens=6), 5):
        assert mg.equal(tokens, whole[:, step]) and mg.is_grad_enabled()
    assert step == 10


@decoders
def test_bfloat16_stays_close_far_into_the_context(make, kind):
    model, ids = make(kind), mg.randint(50, (2, 48))
    wanted = model(ids).logits
    got = model.bfloat16()(ids).logits
    assert got.dtype == mg.bfloat16 and (got - wanted).abs().mean() < 0.03 * wanted.abs().mean()
    assert model.generate(IDS, max_new_tokens=3).shape == (3, 8)


def test_a_folders_own_defaults_are_used_and_saved_again(make, tmp_path):
    model = make(GPT2LMHeadModel)
    model.save_pretrained(tmp_path)
    end = model.generate(IDS[:1])[0, 5].item()
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [end], "repetition_penalty": 1.1}))
    GPT2LMHeadModel.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    again = GPT2LMHeadModel.from_pretrained(tmp_path / "again")
    with pytest.raises(ValueError, match=r"repetition_penalty=1.1"):
        again.generate(IDS[:1])
    assert again.generate(IDS[:1], repetition_penalty=None).shape == (1, 6)
    assert again.generate(IDS[:1], repetition_penalty=1.0, eos_token_id=None).shape == (1, 25)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_new_tokens": 44}, "from 5 tokens to 49.*context length is 48"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"attention_mask": MASK.flip(1)}, "pad on the left"),
        ({"attention_mask": MASK[:, 1:]}, "attention_mask has shape"),
        ({"max_new_tokens": "5"}, "max_new_tokens must be a whole number"),
        ({"num_beams": 4}, "does not implement num_beams=4"),
        ({"max_new_token": 4}, "does not implement max_new_token=4"),
        ({"do_sample": True, "temperature": 0}, "temperature > 0"),
        ({"do_sample": True, "top_p": 1.5}, "top_p from 0 to 1"),
    ],
)
def test_bad_settings_raise_before_the_first_token(make, settings, message):
    with pytest.raises(ValueError, match=message):
        make(GPT2LMHeadModel).stream(IDS, **settings)


def test_sampling_settings_without_sampling_are_named(make):
    with pytest.warns(UserWarning, match="no effect without do_sample"):
        make(GPT2LMHeadModel).generate(IDS, temperature=0.7, max_new_tokens=1)


@large
@pytest.mark.parametrize("name", [GPT2, SMOLLM])
def test_real_checkpoints_give_transformers_40_tokens(torch, transformers, name):
    texts = models.load_tokenizer(downloaded(name)).encode_batch(["The history of the steam engine begins", "Once"])
    ids, mask = mg.tensor([text.ids for text in texts]), mg.tensor([text.attention_mask for text in texts])
    ours = models.AutoModelForCausalLM.from_pretrained(name).generate(ids, attention_mask=mask, max_new_tokens=40)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name).float()
    assert ours.shape[1] == ids.shape[1] + 40
    assert ours.tolist() == generated(torch, theirs, ids, attention_mask=mask, max_new_tokens=40)
