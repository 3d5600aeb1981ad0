"""`generate` and `stream`, beside transformers and beside the model's own forward pass."""

import copy
import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import minigrad as mg
from minigrad import models, nn
from minigrad.compiler import implicit
from minigrad.engine.mode import mode
from minigrad.models import GPT2LMHeadModel, LlamaForCausalLM
from tests.models.downloads import GPT2, SMOLLM, downloaded, large
from tests.models.test_loading import edit_config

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
    rows = model.generate(IDS, attention_mask=MASK, max_new_tokens=43)  # up to the context's end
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


def no_odd_tokens(input_ids, scores):
    scores[:, 1::2] = -float("inf")
    return scores


def test_penalties_processors_and_criteria_are_transformers(torch, transformers, make, tmp_path):
    ours = make(models.Qwen3ForCausalLM)
    ours.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    common = {"attention_mask": MASK, "max_new_tokens": 9}
    plain = ours.generate(IDS, **common)
    ends, stop = plain[:, 6].tolist(), plain[0, 7].item()
    for base, settings in [
        ({}, {"repetition_penalty": 5.0}),
        ({}, {"repetition_penalty": 0.2}),
        ({"eos_token_id": ends}, {"min_new_tokens": 2}),
        ({"eos_token_id": ends}, {"min_new_tokens": 5}),
        ({}, {"forced_eos_token_id": 0}),
        ({}, {"forced_eos_token_id": [7, 3]}),
        ({"repetition_penalty": 2.0}, {"logits_processor": [no_odd_tokens, lambda _, scores: scores.roll(1, 1)]}),
        ({}, {"stopping_criteria": [lambda ids, scores: ids.shape[1] >= 8]}),
        ({}, {"stopping_criteria": [lambda ids, _: ids[:, -1] == stop, lambda ids, _: ids.shape[1] == 12]}),
        ({"eos_token_id": 49, "pad_token_id": 0}, {"stopping_criteria": [lambda ids, _: ids[:, -1] == stop]}),
    ]:
        got = ours.generate(IDS, **common, **base, **settings).tolist()
        assert got == generated(torch, theirs, IDS, **common, **base, **settings), settings
        assert got != ours.generate(IDS, **common, **base).tolist(), settings


def test_processors_edit_a_copy_and_must_return_it(make):
    model, logits = make(GPT2LMHeadModel, eos_token_id=50256), mg.arange(50.0).repeat(3, 1, 1)
    model.register_forward_hook(lambda *_: logits)
    assert model.generate(IDS, max_new_tokens=1, min_new_tokens=1, logits_processor=[no_odd_tokens])[0, -1] == 48
    assert logits.isfinite().all()
    with pytest.raises(TypeError, match="must return the scores, not a NoneType"):
        model.generate(IDS, logits_processor=[lambda ids, scores: None])


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.5, "repetition_penalty": 3.0},
        {"top_k": 3},
        {"top_k": 0, "top_p": 0.6},
        {"top_k": 9, "top_p": 0.8},
        {"top_p": 0},
    ],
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
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [end], "num_beams": 2}))
    GPT2LMHeadModel.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    again = GPT2LMHeadModel.from_pretrained(tmp_path / "again")
    with pytest.raises(ValueError, match="num_beams=2"):
        again.generate(IDS[:1])
    assert again.generate(IDS[:1], num_beams=None).shape == (1, 6)
    assert again.generate(IDS[:1], num_beams=1, eos_token_id=None).shape == (1, 25)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_new_tokens": 44}, "from 5 tokens to 49.*context length is 48"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"attention_mask": MASK.flip(1)}, "pad on the left"),
        ({"attention_mask": MASK[:, 1:]}, "attention_mask has shape"),
        ({"max_new_tokens": "5"}, "max_new_tokens must be a whole number"),
        ({"num_beams": 4}, "does not implement num_beams=4"),
        ({"repetition_penalty": 0}, "repetition_penalty > 0"),
        ({"min_new_tokens": -1}, "min_new_tokens must be a whole number of at least 0"),
        ({"logits_processor": print}, "logits_processor must be a Sequence"),
        ({"forced_bos_token_id": 0}, "does not implement forced_bos_token_id=0"),
        ({"max_time": 0}, "does not implement max_time=0"),
        ({"suppress_tokens": [0]}, "does not implement suppress_tokens"),
        ({"cache_implementation": "quantized"}, "does not implement cache_implementation"),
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


@pytest.mark.parametrize(
    ("logits", "settings"),
    [
        ([0, 0, 0, 0], {"top_p": 0.5}),
        ([0, 0, 0, 0], {"top_p": 0.75}),
        ([0, 0, 0, 0], {"top_p": 0.51}),
        ([0] * 8, {"top_p": 0.125}),
        ([1, 0, 0, 0, -1], {"top_k": 2}),
        ([1, 1, 0], {"top_k": 1}),
    ],
)
def test_ties_leave_as_many_tokens_as_in_transformers(torch, transformers, make, logits, settings):
    logits, model = [*map(float, logits), *[-float("inf")] * (50 - len(logits))], make(GPT2LMHeadModel)
    model.register_forward_hook(lambda _, args, output: mg.tensor(logits).expand(output.logits.shape))
    warper = transformers.TopKLogitsWarper if "top_k" in settings else transformers.TopPLogitsWarper
    wanted = warper(**settings)(None, torch.tensor([logits])).isfinite().sum()
    drawn = model.generate(mg.full((200, 1), 5), do_sample=True, max_new_tokens=1, **settings)
    assert len(set(drawn[:, 1].tolist())) == wanted


def test_the_calls_length_beats_the_stored_one(make):
    model = make(GPT2LMHeadModel)
    model.generation_config.max_new_tokens = 12
    assert [model.generate(IDS[:, :2], **given).shape[1] for given in ({}, {"max_length": 5})] == [14, 5]
    model.generation_config.max_new_tokens, model.generation_config.max_length = None, 9
    assert [model.generate(IDS[:, :2], **given).shape[1] for given in ({}, {"max_new_tokens": 1})] == [9, 3]


def test_settings_in_config_json_count_unless_there_is_a_file_for_them(torch, transformers, make, tmp_path):
    make(GPT2LMHeadModel).save_pretrained(tmp_path)
    edit_config(tmp_path, max_length=9, num_beam_groups=1, sep_token_id=3)
    for length in (25, 9):
        ours = GPT2LMHeadModel.from_pretrained(tmp_path)
        wanted = generated(torch, transformers.AutoModelForCausalLM.from_pretrained(tmp_path), IDS)
        assert ours.generate(IDS).tolist() == wanted and len(wanted[0]) == length
        ours.save_pretrained(tmp_path / "again")
        assert GPT2LMHeadModel.from_pretrained(tmp_path / "again").generate(IDS).tolist() == wanted
        (tmp_path / "generation_config.json").unlink(missing_ok=True)
    edit_config(tmp_path, no_repeat_ngram_size=2)
    with pytest.raises(ValueError, match="no_repeat_ngram_size=2"):
        GPT2LMHeadModel.from_pretrained(tmp_path).generate(IDS)


def test_use_cache_is_loaded_only_if_it_was_set_for_generation(make, tmp_path):
    make(GPT2LMHeadModel).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"_from_model_config": true, "use_cache": false}')
    model = GPT2LMHeadModel.from_pretrained(tmp_path)
    assert not vars(model.generation_config)
    model.generation_config.use_cache = False
    model.save_pretrained(tmp_path)
    assert GPT2LMHeadModel.from_pretrained(tmp_path).generation_config.use_cache is False


def test_all_of_transformers_defaults_pass(transformers, make):
    model, config = make(GPT2LMHeadModel), transformers.GenerationConfig
    wanted = model.generate(IDS, max_length=20)
    vars(model.generation_config).update(config().to_dict() | config._get_default_generation_params())
    assert mg.equal(model.generate(IDS, guidance_scale=1.0, suppress_tokens=[], length_penalty=2.0), wanted)


@decoders
@pytest.mark.parametrize("grad", [False, True])
def test_past_key_values_give_the_logits_and_gradients_of_one_pass(make, kind, grad):
    model, ids, mask = make(kind), mg.randint(50, (2, 40)), mg.arange(40) >= mg.tensor([[0], [2]])
    whole, past, parts = model(ids, mask).logits, None, []
    with mg.set_grad_enabled(grad):
        for start, stop in [(0, 5), (5, 6), (6, 9), (9, 32), (32, 33), (33, 40)]:
            output = model(ids[:, start:stop], mask[:, :stop], past_key_values=past)
            past = output.past_key_values
            parts.append(output.logits)
            assert past.get_seq_length() == stop
    assert mg.allclose(mg.cat(parts, 1), whole, atol=1e-4)
    if grad:
        got, wanted = (mg.autograd.grad(x[:, -1].sum(), list(model.parameters())) for x in (mg.cat(parts, 1), whole))
        assert all(mg.allclose(a, b, atol=1e-4 * b.abs().max().item() + 1e-6) for a, b in zip(got, wanted))


@decoders
def test_a_cache_can_be_copied_and_outlives_a_pass_that_fails(make, kind):
    model = make(kind)
    with mg.no_grad():
        past = model(IDS[:, 2:3], past_key_values=model(IDS[:, :2]).past_key_values).past_key_values
        model(IDS[:, :1], past_key_values=copy.deepcopy(past))
        with layers_of(model)[1].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            model(IDS[:, :1], past_key_values=past)
        assert mg.allclose(model(IDS[:, 3:], past_key_values=past).logits, model(IDS).logits[:, 3:], atol=1e-4)


def test_a_cache_that_does_not_fit_is_refused(make):
    model = make(LlamaForCausalLM)
    past = model(IDS).past_key_values
    with pytest.raises(ValueError, match=r"attention_mask has shape \(3, 5\).* \(3, 10\)"):
        model(IDS, MASK, past_key_values=past)
    with pytest.raises(ValueError, match="49 tokens, but the model takes at most 48"):
        model(mg.randint(50, (3, 44)), past_key_values=past)
    with pytest.raises(TypeError, match="past_key_values must be what a model returned"):
        model(IDS, past_key_values=past.layers)
    for count in (1, 3):
        with pytest.raises(ValueError, match="past_key_values has 2 layers"):
            make(LlamaForCausalLM, num_hidden_layers=count)(IDS, past_key_values=past)


def test_a_training_step_keeps_no_cache_and_an_index_skips_it(make):
    model = make(LlamaForCausalLM)
    _, logits = model(IDS, labels=IDS)
    assert mg.allclose(model(IDS, logits_to_keep=2).logits, logits[:, -2:], atol=1e-5)
    assert model(IDS, use_cache=False).past_key_values is None is model.train()(IDS).past_key_values
    assert model(IDS, use_cache=True)["past_key_values"].length == 5


def test_transforms_take_the_cache_for_no_result(make):
    model, x = make(LlamaForCausalLM), mg.randn(1, 3, 16)
    assert mg.allclose(mg.func.vmap(lambda row: model(row[None]))(IDS).logits[:, 0], model(IDS).logits, atol=1e-4)
    output, pull = mg.func.vjp(lambda x: model(inputs_embeds=x), x)
    wanted = mg.func.grad(lambda x: model(inputs_embeds=x).logits.sum())(x)
    assert mg.allclose(pull(models.ModelOutput(logits=mg.ones_like(output.logits)))[0], wanted)


def test_a_compiled_decoder_replays_and_generates(make, replays):
    model = make(LlamaForCausalLM)
    wanted, compiled = model.generate(IDS, max_new_tokens=4), mg.compile(model, fullgraph=True)
    with mg.no_grad():
        for _ in range(4):
            past = compiled(IDS[:, :4]).past_key_values
            assert mg.allclose(model(IDS[:, 4:], past_key_values=past).logits, model(IDS).logits[:, 4:], atol=1e-4)
    assert replays
    model.model = mg.compile(model.model)
    with pytest.warns(UserWarning, match="changes .*past_key_values.* runs uncompiled"):
        assert all(mg.equal(model.generate(IDS, max_new_tokens=4), wanted) for _ in range(3))


def layers_of(model):
    return next(child for child in model.base_model.children() if isinstance(child, nn.ModuleList))


def looped(model, ids, count=8):
    for _ in range(count):
        output = model(ids)
        ids = mg.cat([ids, getattr(output, "logits", output)[:, -1:].argmax(-1)], 1)
    return ids


def with_gradients(layer):
    layer.forward = mg.enable_grad()(lambda *args, old=layer.forward: -old(*args).detach())


EDITS = {
    "shared layer": lambda model: layers_of(model).__setitem__(1, layers_of(model)[0]),
    "layer used again": lambda model: layers_of(model).append(layers_of(model)[0]),
    "hook": lambda model: model.register_forward_hook(lambda _, args, output: models.ModelOutput(None, -output.logits)),
    "pre-hook": lambda model: model.register_forward_pre_hook(lambda _, args: 49 - args[0]),
    "layer's hook": lambda model: layers_of(model)[0].register_forward_hook(lambda _, args, output: -output),
    "layer with gradients": lambda model: with_gradients(layers_of(model)[0]),
    "patched forward": lambda model: setattr(model, "forward", lambda ids, old=model.forward: -old(ids).logits),
}


@decoders
@pytest.mark.parametrize("edit", EDITS)
def test_generate_follows_an_edited_model(make, kind, edit):
    model = make(kind)
    before = looped(model, IDS)
    EDITS[edit](model)
    assert model.generate(IDS, max_new_tokens=8).tolist() == looped(model, IDS).tolist() != before.tolist()


class PassesOn(LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        return models.ModelOutput(logits=-super().forward(*args, **kwargs).logits)


class OwnHead(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, **kwargs):
        return self.lm_head(self.model(input_ids, attention_mask, **kwargs).last_hidden_state.sin())


class NeverRepeats(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None):
        seen = nn.functional.one_hot(input_ids, 50).cumsum(1)
        return super().forward(input_ids, attention_mask).logits - 100 * seen


class DropsKeywords(LlamaForCausalLM):
    def forward(self, input_ids, **kwargs):
        return super().forward(49 - input_ids)


class AddsAPrompt(LlamaForCausalLM):
    def forward(self, input_ids, **kwargs):
        return super().forward(mg.cat([mg.full((len(input_ids), 2), 7), input_ids], 1), **kwargs)


class CallsTwice(LlamaForCausalLM):
    def forward(self, input_ids, **kwargs):
        return super().forward(input_ids, **kwargs).logits - super().forward(49 - input_ids, **kwargs).logits


@pytest.mark.parametrize("kind", [PassesOn, OwnHead, NeverRepeats, DropsKeywords, AddsAPrompt, CallsTwice])
def test_generate_follows_an_overridden_forward(make, kind):
    model = make(kind)
    assert model.generate(IDS, max_new_tokens=8).tolist() == looped(model, IDS).tolist()


@pytest.mark.parametrize("kind", [GPT2LMHeadModel, PassesOn, OwnHead])
def test_each_token_goes_through_forward_once_unless_the_cache_is_off(make, kind):
    model, widths = make(kind), []
    alone = looped(model, IDS[1:2, 3:], 3)[0]
    model.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    for settings in ({}, {"use_cache": False}):
        assert mg.equal(model.generate(IDS, attention_mask=MASK, max_new_tokens=3, **settings)[1, 3:], alone)
    assert widths == [5, 1, 1, 5, 6, 7]


@pytest.fixture
def soon(monkeypatch):
    """Sets after how many calls a step is recorded, which it then is as often as it needs."""

    def after(calls):
        mg.compiler.reset()
        monkeypatch.setattr(implicit, "_FIRST_CALLS", calls)
        monkeypatch.setattr(implicit, "_RECORDING", 0)

    yield after
    mg.compiler.reset()


def logits_of(model, count, ids=IDS, **settings):
    """The scores that `generate` chooses from, and its tokens."""
    seen = []
    keep = [lambda _, scores: seen.append(scores) or scores]
    return model.generate(ids, max_new_tokens=count, logits_processor=keep, **settings), mg.stack(seen, 1)


@pytest.mark.parametrize(
    ("kind", "dtype"), [(GPT2LMHeadModel, mg.float32), (LlamaForCausalLM, mg.float32), (LlamaForCausalLM, mg.bfloat16)]
)
def test_replays_give_the_eager_logits_while_the_cache_grows(make, soon, replays, kind, dtype):
    model = make(kind, **{"n_positions" if kind is GPT2LMHeadModel else "max_position_embeddings": 80}).to(dtype)
    ids = mg.cat([IDS, mg.randint(2, 50, (3, 40))], 1)
    mg.compiler.reset()
    tokens, wanted = logits_of(model, 30, ids, pad_token_id=1)
    assert not replays  # a short generation records nothing
    soon(8)  # single layers are replayed from about the sixth token, and all at once from the twelfth
    assert mg.equal(logits_of(model, 30, ids, pad_token_id=1)[1], wanted)
    assert len({replay.inputs for replay in replays}) == 2
    replays.clear()
    assert mg.equal(logits_of(model, 30, ids, pad_token_id=1)[1], wanted)
    assert len(replays) == 29 and len(set(replays)) == 2  # one for each token, and a plan for each size of the cache
    if dtype == mg.float32:
        assert mg.allclose(model(tokens[1:2, 3:]).logits[0, 41:-1], wanted[1], atol=1e-4)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up, self.scale = base, nn.Linear(16, 2), nn.Linear(2, 16), 1.0

    def forward(self, x):
        return self.base(x) + self.scale * self.up(self.down(x))


class Repeated(nn.Module):
    def __init__(self, layer, times):
        super().__init__()
        self.layer, self.times = layer, times

    def forward(self, x, *args):
        for _ in range(self.times):
            x = self.layer(x, *args)
        return x


def repeat_and_skip(model):
    model.model.layers = nn.ModuleList(map(Repeated, model.model.layers, (2, 0)))


def adapt(model):
    for layer in model.model.layers:
        layer.self_attn.q_proj = Adapted(layer.self_attn.q_proj)


@pytest.mark.parametrize("edit", [EDITS["shared layer"], EDITS["layer's hook"], EDITS["hook"], repeat_and_skip, adapt])
def test_a_model_that_is_edited_after_its_replays_gets_new_ones(make, soon, replays, edit):
    model = make(LlamaForCausalLM)
    soon(0)
    before = model.generate(IDS, max_new_tokens=8)
    edit(model)
    replays.clear()
    assert model.generate(IDS, max_new_tokens=8).tolist() == looped(model, IDS).tolist() != before.tolist()
    assert replays


def test_edits_between_two_tokens_take_effect(make, soon, replays):
    def streamed(model):
        for step, tokens in enumerate(model.stream(IDS, max_new_tokens=16)):
            yield tokens.tolist()
            if step == 6:
                model.model.layers[1].mlp.down_proj.weight.detach().neg_()
            if step == 8:
                model.model.layers[0].self_attn.q_proj.scale = -9.0

    adapt(model := make(LlamaForCausalLM))
    mg.compiler.reset()
    wanted = list(streamed(copy.deepcopy(model)))
    soon(0)
    assert list(streamed(model)) == wanted and replays


@pytest.mark.parametrize("calls", [0, 8])
def test_a_hook_with_side_effects_runs_for_each_token_without_a_warning(make, soon, recwarn, calls):
    model, seen = make(LlamaForCausalLM), []
    soon(calls)
    wanted = model.generate(IDS, max_new_tokens=20)
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, args, output: seen.append(output.shape[1]))
    assert mg.equal(model.generate(IDS, max_new_tokens=20), wanted)
    assert seen == [5] + [1] * 19 and not recwarn


def test_a_model_that_cannot_be_replayed_is_seldom_recorded(make, monkeypatch):
    model, traced = make(LlamaForCausalLM, num_hidden_layers=1), []
    model.model.layers[0].register_forward_hook(lambda *_: traced.append(bool(mode.observers)))
    mg.compiler.reset()
    monkeypatch.setattr(implicit, "_FIRST_CALLS", 0)
    for _ in range(6):
        model.generate(IDS, max_new_tokens=40)
    assert 0 < sum(traced) <= 8  # four for the layer, and four for all the layers
    mg.compiler.reset()


def test_replays_keep_no_model_and_serve_several_threads(make, soon, replays):
    model = make(GPT2LMHeadModel)
    prompts = [mg.randint(50, (2, 5)) for _ in range(6)]
    mg.compiler.reset()
    wanted = [model.generate(ids).tolist() for ids in prompts]
    soon(8)
    with ThreadPoolExecutor(3) as executor:
        assert [tokens.tolist() for tokens in executor.map(model.generate, prompts)] == wanted
    model.generate(prompts[0])
    weight = weakref.ref(model.transformer.h[0].mlp.c_fc.weight)
    del model
    gc.collect()
    assert replays and weight() is None


@large
@pytest.mark.parametrize("name", [GPT2, SMOLLM])
def test_real_checkpoints_give_transformers_40_tokens(torch, transformers, name):
    texts = models.load_tokenizer(downloaded(name)).encode_batch(["The history of the steam engine begins", "Once"])
    ids, mask = mg.tensor([text.ids for text in texts]), mg.tensor([text.attention_mask for text in texts])
    ours = models.AutoModelForCausalLM.from_pretrained(name).generate(ids, attention_mask=mask, max_new_tokens=40)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name).float()
    assert ours.shape[1] == ids.shape[1] + 40
    assert ours.tolist() == generated(torch, theirs, ids, attention_mask=mask, max_new_tokens=40)
