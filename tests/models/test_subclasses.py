"""A user's subclass comes back from a folder as it was saved, and keeps what the folder lacks."""

import dataclasses
import random

import numpy as np
import pytest

import minigrad as mg
from minigrad import models, nn
from minigrad.models import BertConfig, BertForMaskedLM, BertForSequenceClassification, BertModel, LlamaForCausalLM
from tests.models.test_loading import same_weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KINDS = [getattr(models, name) for name in models.__all__ if hasattr(getattr(models, name), "config_class")]
# Names that the loader has rules for, that the families use themselves, or that a file might not hold.
NAMES = [
    "gamma", "beta", "weight", "bias", "position_ids", "token_type_ids", "inv_freq", "attn", "masked_bias", "bert",
    "roberta", "distilbert", "transformer", "model", "embeddings", "encoder", "pooler", "norm", "ln_f", "wte", "h",
    "layers", "lm_head", "lm_head2", "cls", "classifier", "classifier_2", "vocab_projector", "decoder", "LayerNorm",
    "generation_config", "__metadata__", "7", "naïve name", 'a/b"c',
]  # fmt: skip


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = {"count": mg.randint(1 << 30, ()).item(), "last": mg.randn(2)}

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def add_member(choices, model):
    """Where and what it is follows from `choices`, and its values from the global seed."""
    places = list(model.modules())
    owner = choices.choice([model, model, model.base_model, choices.choice(places), places[-1]])
    name = choices.choice([name for name in NAMES if not hasattr(owner, name)])
    shape, dtype = choices.choice([(), (0,), (3,), (2, 16)]), choices.choice([mg.float32, mg.float64, mg.bfloat16])
    match choices.randrange(7):
        case 0 | 1:
            owner.register_parameter(name, nn.Parameter(mg.randn(shape, dtype=dtype), choices.random() < 0.5))
        case 2:
            owner.register_buffer(name, mg.randn(shape, dtype=dtype))
        case 3:
            owner.register_buffer(name, mg.randint(1 << 40, shape) if choices.random() < 0.5 else mg.randn(shape) > 0)
        case 4:
            owner.register_parameter(name, choices.choice(list(model.parameters())))
        case _:
            layers = [lambda: nn.Linear(16, 50), lambda: nn.LayerNorm(16), lambda: nn.BatchNorm1d(3), Counter]
            owner.add_module(name, choices.choice(layers)())


def extended(kind, seed):
    class Extended(kind):
        def __init__(self, config):
            super().__init__(config)
            choices = random.Random(seed)
            for _ in range(16):
                add_member(choices, self)

    return Extended


def described(model):
    """All that a model holds, and for each tensor the first name of those that share it."""
    first = {}

    def plain(name, x):
        if isinstance(x, dict):
            return x["count"], x["last"].tolist()
        return x.dtype, x.shape, x.requires_grad, x.tolist(), first.setdefault(id(x), name)

    return {name: plain(name, x) for name, x in model.state_dict(keep_vars=True).items()}


@pytest.mark.parametrize("kind", KINDS)
def test_random_members_come_back(make, tmp_path, kind):
    for seed in range(4):
        mine = extended(kind, f"{kind.__name__} {seed}")
        model = mine(make(kind).config).eval()
        for x in [*model.parameters(), *model.buffers()]:
            x.detach().copy_(mg.randn(x.shape, dtype=mg.float64) if x.is_floating_point() else x + 1)
        model.save_pretrained(tmp_path)
        random_state = mg.get_rng_state()
        loaded = mine.from_pretrained(tmp_path)
        assert mg.get_rng_state() == random_state
        assert described(loaded) == described(model), seed


@pytest.mark.parametrize("kind", KINDS)
def test_random_members_stay_as_built_under_the_base_checkpoint(make, tmp_path, kind):
    base = make(kind)
    base.save_pretrained(tmp_path)
    for seed in range(2):
        mine = extended(kind, f"{kind.__name__} {seed}")
        mg.manual_seed(seed)
        wanted = mine(base.config).eval()
        wanted.load_state_dict(base.state_dict(), strict=False)
        mg.manual_seed(seed)
        with pytest.warns(UserWarning, match="as the constructor made them"):
            assert described(mine.from_pretrained(tmp_path)) == described(wanted), seed


class Adapted(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.norm, self.adapter = nn.RMSNorm(16), nn.Linear(16, 16)
        self.model.layers[0].mlp.gate = nn.Linear(16, 1)
        for parameter in [*self.adapter.parameters(), *self.model.layers[0].mlp.gate.parameters()]:
            nn.init.zeros_(parameter)


@pytest.mark.parametrize("kind", [LlamaForCausalLM, models.LlamaModel])
def test_new_layers_stay_zero_and_take_no_weights_of_the_same_name(make, tmp_path, kind):
    base = make(kind, tie_word_embeddings=True)
    base.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"for model.layers.0.mlp.gate.weight, .*norm.weight, adapter.weight"):
        model = Adapted.from_pretrained(tmp_path)
    assert not model.adapter.weight.any() and not model.model.layers[0].mlp.gate.weight.any()
    assert (model.norm.weight == 1).all() and mg.equal(model.model.norm.weight, base.base_model.norm.weight)


def test_members_that_the_class_lacks_are_named(make, tmp_path):
    make(Adapted).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="does not use the weights adapter.bias, adapter.weight, layers.0.mlp.gate"):
        model = LlamaForCausalLM.from_pretrained(tmp_path)
    model.register_buffer("steps", mg.tensor(3))
    with pytest.warns(UserWarning, match="will not load as it was.* steps; .* constructor of a subclass"):
        model.save_pretrained(tmp_path)


def test_a_wrapped_layer_is_not_left_random(make, tmp_path):
    class Wrapped(BertModel):
        def __init__(self, config):
            super().__init__(config)
            self.embeddings.LayerNorm = nn.Sequential(self.embeddings.LayerNorm)

    model = make(Wrapped)
    model.save_pretrained(tmp_path)
    assert same_weights(Wrapped.from_pretrained(tmp_path), model)
    make(BertModel).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks the weights embeddings.LayerNorm.0.weight"):
        Wrapped.from_pretrained(tmp_path)


def test_dtype_replaces_only_float32(make, tmp_path):
    class Mine(BertForMaskedLM):
        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("total", mg.tensor(0.0, dtype=mg.float64))
            self.register_buffer("table", mg.tensor([0.5]), persistent=False)
            self.counter = Counter()

    model = make(Mine)
    model.total += 0.1
    model.save_pretrained(tmp_path)
    loaded = Mine.from_pretrained(tmp_path, dtype=mg.bfloat16)
    assert {x.dtype for x in [*loaded.parameters(), loaded.table]} == {mg.bfloat16}
    assert (loaded.total.item(), loaded.table.item()) == (0.1, 0.5)
    assert mg.equal(loaded.counter.seen["last"], model.counter.seen["last"])


class Growing(BertForSequenceClassification):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("bank", mg.zeros(0))
        self.step = 0

    def _load_from_state_dict(self, state_dict, *args):
        self.bank = mg.empty_like(state_dict["bank"])
        super()._load_from_state_dict(state_dict, *args)

    def state_dict(self):
        return super().state_dict() | {"step": self.step}

    def load_state_dict(self, state_dict, strict=True):
        self.step = state_dict["step"]
        super().load_state_dict(state_dict, strict)


def test_overrides_of_saving_and_loading_are_used(make, tmp_path):
    model = make(Growing)
    model.bank, model.step = mg.randn(5), 7
    model.save_pretrained(tmp_path)
    loaded = Growing.from_pretrained(tmp_path)
    assert loaded.step == 7 and mg.equal(loaded.bank, model.bank) and same_weights(loaded.bert, model.bert)


@dataclasses.dataclass(kw_only=True)
class WithFields(BertConfig):
    shift: int = 1
    scale: "float" = 1.0


class WithAttributes(BertConfig):
    scale = 1.0

    def __init__(self, shift=1, **settings):
        super().__init__(**settings)
        self.shift = shift


@pytest.mark.parametrize("config_class", [BertConfig, WithFields, WithAttributes])
def test_a_configs_own_settings_come_back(make, tmp_path, config_class):
    kind = type("Mine", (BertModel,), {"config_class": config_class})
    model = make(kind)
    model.config.shift, model.config.scale = -2, np.float32(0.5)
    model.save_pretrained(tmp_path)
    config = kind.from_pretrained(tmp_path).config
    assert (config.shift, config.scale) == (-2, 0.5)
