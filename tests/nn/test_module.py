import copy
import math

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn


def tied_model(lib):
    class Model(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = lib.nn.ModuleDict({"table": lib.nn.Embedding(5, 4), "norm": lib.nn.LayerNorm(4)})
            self.layers = lib.nn.ModuleList([lib.nn.Sequential(lib.nn.Linear(4, 4), lib.nn.ReLU())] * 2)
            self.head = lib.nn.Linear(4, 5, bias=False)
            self.head.weight = self.body.table.weight
            self.register_buffer("count", lib.zeros(1, dtype=lib.long))
            self.register_buffer("cache", lib.ones(2), persistent=False)

    return Model()


def test_names_match_pytorch(torch):
    ours, theirs = tied_model(mg), tied_model(torch)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for method in ("named_parameters", "named_modules", "named_buffers", "named_children"):
        assert list(dict(getattr(ours, method)())) == list(dict(getattr(theirs, method)()))


def test_the_state_dict_shares_memory():
    model = tied_model(mg)
    model.state_dict()["head.weight"].zero_()
    assert model.body.table.weight.abs().sum() == 0


def test_loading_lists_every_mismatch_and_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    before = copy.deepcopy(model.state_dict())
    state = {"0.weight": mg.zeros(2, 2), "0.bias": mg.zeros(3), "1.weight": "no", "extra": mg.zeros(1)}
    with pytest.raises(RuntimeError, match=r"(?s)missing key '1.bias'.*unexpected key 'extra'.*\(3,\).*\(2,\).*str"):
        model.load_state_dict(state)
    assert all(mg.equal(before[key], value) for key, value in model.state_dict().items())
    keys = model.load_state_dict({"0.bias": np.zeros(2), "extra": 1}, strict=False)
    assert (len(keys.missing_keys), keys.unexpected_keys, model[0].bias.tolist()) == (3, ["extra"], [0, 0])


def test_to_keeps_ties_integers_and_the_optimizer():
    model = tied_model(mg)
    optimizer = mg.optim.SGD(model.parameters(), lr=1)
    model = model.double()
    assert (model.head.weight.dtype, model.cache.dtype, model.count.dtype) == (mg.float64, mg.float64, mg.int64)
    before = model.head.weight.clone()
    model.head.weight.sum().backward()
    optimizer.step()
    assert mg.equal(model.body.table.weight, before - 1)
    twin = copy.deepcopy(model)
    assert twin.head.weight is twin.body.table.weight is not model.head.weight


def test_train_calls_overrides_and_apply_goes_children_first():
    calls = []

    class Watched(nn.Dropout):
        def train(self, mode=True):
            calls.append(mode)
            return super().train(mode)

    model = nn.Sequential(Watched(1.0)).eval()
    assert model(mg.ones(1)).item() == 1
    model.apply(lambda module: calls.append(type(module)))
    assert calls == [False, Watched, nn.Sequential]


def test_repr_is_a_tree():
    assert repr(nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.GELU("tanh")))) == (
        "Sequential(\n"
        "  (0): Linear(in_features=2, out_features=3, bias=True)\n"
        "  (1): Sequential(\n"
        "    (0): GELU(approximate='tanh')\n"
        "  )\n"
        ")"
    )


def test_common_mistakes_are_explained():
    class Forgetful(nn.Module):
        def __init__(self):
            pass

    with pytest.raises(AttributeError, match=r"super\(\).__init__"):
        Forgetful()(1)
    with pytest.raises(AttributeError, match="does not define forward"):
        nn.Module()(1)
    with pytest.raises(TypeError, match="weight is a Parameter"):
        nn.Linear(1, 1).weight = mg.ones(1, 1)
    with pytest.raises(TypeError, match="expected a Module"):
        nn.Sequential([nn.ReLU()])


@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_hooks_match_pytorch(tracked, torch):
    def run(lib):
        layer, seen = lib.nn.Linear(1, 1), []
        layer.load_state_dict({"weight": lib.tensor([[3.0]]), "bias": lib.tensor([1.0])})

        def in_backward(module, grad_input, grad_output):
            seen.append([g if g is None else g.item() for g in (*grad_input, *grad_output)])
            return (grad_input[0] * 10,) if tracked else None

        layer.register_forward_pre_hook(lambda module, args: args[0] + 1)
        handle = layer.register_forward_hook(lambda module, args, output: output * args[0])
        layer.register_full_backward_hook(in_backward)
        x = lib.tensor([2.0], requires_grad=tracked)
        y = layer(x)
        (y * 5).backward()
        handle.remove()
        return y.item(), layer(x).item(), seen, layer.weight.grad.item(), tracked and x.grad.item()

    assert run(mg) == run(torch)


@pytest.mark.parametrize(
    ("initialise", "deviation"),
    [
        (nn.init.xavier_uniform_, math.sqrt(2 / 500)),
        (nn.init.xavier_normal_, math.sqrt(2 / 500)),
        (nn.init.kaiming_normal_, math.sqrt(2 / 100)),
        (lambda w: nn.init.kaiming_uniform_(w, math.sqrt(5), "fan_out"), math.sqrt(1 / 3 / 400)),
        (lambda w: nn.init.trunc_normal_(w, 0, 1, -1, 1), 0.53956),
        (lambda w: nn.Linear(100, 400).weight, math.sqrt(1 / 300)),
    ],
)
def test_initial_deviations(initialise, deviation):
    assert initialise(nn.Parameter(mg.zeros(400, 100))).std().item() == pytest.approx(deviation, rel=0.02)
