"""What a module's author overrides or sets is honoured."""

import collections
import dataclasses
import types

import pytest

import minigrad as mg
from minigrad import nn
from minigrad.engine.trees import leaves


def customised(lib):
    class Counted(lib.nn.Linear):
        calls = 0

        def get_extra_state(self):
            return {"calls": self.calls}

        def set_extra_state(self, state):
            self.calls = state["calls"]

    class Renamed(lib.nn.Linear):
        def state_dict(self, *args, prefix="", **kwargs):
            state = super().state_dict(*args, prefix=prefix, **kwargs)
            state[prefix + "gamma"] = state.pop(prefix + "weight") * 2
            return state

        def _load_from_state_dict(self, state, prefix, *args):
            state[prefix + "weight"] = state.pop(prefix + "gamma")
            super()._load_from_state_dict(state, prefix, *args)
            self.weight /= 2

    return lib.nn.Sequential(Counted(1, 1), lib.nn.Sequential(Renamed(1, 1)))


def test_overrides_in_children(torch):
    source, target = customised(mg), customised(mg)
    source[0].calls = 7
    state = source.state_dict()
    assert list(state) == list(customised(torch).state_dict())
    target.load_state_dict(state)
    assert (target[0].calls, target(mg.ones(1)).item(), "1.0.gamma" in state) == (7, source(mg.ones(1)).item(), True)
    del state["0._extra_state"]
    assert target.load_state_dict(state | {"1.0.x": 1, "2.y": 1}, False) == (["0._extra_state"], ["2.y", "1.0.x"])


def test_an_override_without_arguments_nests_and_loads_its_own_state():
    class Adapter(nn.Linear):
        def state_dict(self):
            return {"shift": self.bias.detach()}

    source, target = Adapter(1, 1), Adapter(1, 1)
    assert list(nn.Sequential(source).state_dict()) == ["0.shift"]
    target.load_state_dict(source.state_dict())
    assert target.bias.item() == source.bias.item()


def test_assign_takes_memory_and_dtype():
    layer, state = nn.Linear(2, 2), nn.Linear(2, 2).double().state_dict()
    layer.load_state_dict(state, assign=True)
    state["bias"].fill_(3)
    assert (layer.bias.tolist(), layer.weight.dtype, layer.weight.requires_grad) == ([3, 3], mg.float64, True)


def test_containers_name_their_members_as_pytorch_does(torch):
    def names(lib):
        def layer():
            return lib.nn.Linear(1, 1, bias=False)

        named = lib.nn.Sequential(collections.OrderedDict(body=layer(), head=layer()))
        plain, listed = lib.nn.Sequential(layer(), layer(), layer()), lib.nn.ModuleList([layer(), None, layer()])
        listed.insert(1, lib.nn.ReLU())
        listed += [layer()]
        del listed[0]
        tensors = lib.nn.ParameterDict({"b": lib.ones(1), "a": lib.nn.Parameter(lib.ones(2))})
        found = named[1:], plain[1:], plain + named, listed, listed[1:], tensors, lib.nn.ParameterList([lib.ones(1)])
        return [(len(each), list(each.state_dict())) for each in found]

    assert names(mg) == names(torch)
    assert len(nn.Sequential(nn.ReLU(), nn.ReLU())[1:].append(nn.ReLU())) == 2


def test_a_list_of_parameters_is_no_mistaken_model():
    params = nn.ParameterList([mg.ones(1)])
    (params[0] * 4).backward()
    nn.utils.clip_grad_value_(params, 3)
    mg.optim.SGD(params, lr=1).step()
    assert params[0].item() == -2


def test_members_can_be_changed_as_dicts(torch):
    def run(lib):
        module = lib.nn.Linear(1, 1)
        module._modules["child"] = lib.nn.Linear(1, 1)
        module._parameters["gain"] = lib.nn.Parameter(lib.ones(1))
        module._buffers["count"] = lib.ones(1)
        module.cache = lib.nn.Buffer(lib.zeros(1), persistent=False)
        del module._parameters["bias"]
        buffers = {name: x.item() for name, x in module._buffers.items()}
        return list(module.state_dict()), list(module._modules), list(module._parameters), buffers

    assert run(mg) == run(torch)


def test_hooks_with_keywords_and_in_front(torch):
    def run(lib):
        layer = lib.nn.Identity()
        layer.register_forward_pre_hook(lambda m, args, kw: ((), {"input": kw["input"] + 1}), with_kwargs=True)
        layer.register_forward_hook(lambda m, args, kw, output: output * kw["input"], with_kwargs=True)
        layer.register_forward_hook(lambda m, args, output: output - 5, prepend=True)
        return layer(input=2)

    assert run(mg) == run(torch) == -6


Pair = collections.namedtuple("Pair", "a b")
Frozen = dataclasses.make_dataclass("Frozen", "ab", frozen=True)


@pytest.mark.parametrize("pack", [dict, Pair, Frozen, types.SimpleNamespace, lambda a, b: [{"a": a}, (b,)]])
def test_backward_hooks_see_any_output(pack):
    class Packing(nn.Module):
        def forward(self, x):
            return pack(a=x * 2, b=x * 3)

    module, seen, x = Packing(), [], mg.ones((), requires_grad=True)
    module.register_full_backward_hook(lambda m, inputs, outputs: seen.extend(g.item() for g in inputs + outputs))
    output = module(x)
    a, b = leaves(output)
    (a + 10 * b).backward()
    assert (seen, type(output)) == ([32, 1, 10], type(pack(a=1, b=2)))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: mg.optim.SGD(nn.Linear(1, 1)), r"params.*Linear.*model\.parameters\(\)"),
        (lambda x: mg.optim.Adam([{"params": nn.Sequential(nn.ReLU())}]), r"model\.parameters\(\)"),
        (lambda x: mg.optim.SGD(nn.Linear(1, 1).parameters), r"model\.parameters\(\)"),
        (lambda x: nn.utils.clip_grad_norm_(nn.Linear(1, 1), 1), r"model\.parameters\(\)"),
        (lambda x: nn.Sequential(nn.ReLU), r"class ReLU.*ReLU\(\)"),
        (lambda x: nn.Sequential([nn.ReLU()]), r"unpack it with \*"),
        (nn.ReLU, r"inplace is a setting.*ReLU\(...\)\(x\)"),
        (nn.GELU, "approximate is a setting"),
        (nn.Softmax, "dim is a setting"),
        (nn.Flatten, "start_dim is a setting"),
        (nn.Dropout, "p is a setting"),
    ],
)
def test_beginners_mistakes_name_the_remedy(action, message):
    with pytest.raises(TypeError, match=message):
        action(mg.ones(2))


def test_load_hooks_see_and_edit_what_they_do_in_pytorch(torch):
    def run(library):
        model, seen = library.nn.Sequential(*(library.nn.Linear(1, 1, bias=False) for _ in range(2))), []

        def strip(module, state, prefix, *rest):
            seen.append((module is model, len(rest)))
            state.update({key.removeprefix("module."): state.pop(key) for key in list(state)})

        def double(state, prefix, *rest):
            seen.append((prefix, list(state)))
            state.update({key: 2 * value for key, value in state.items()})

        model.register_load_state_dict_pre_hook(strip)
        model[0]._register_load_state_dict_pre_hook(double)
        model[1]._register_load_state_dict_pre_hook(double).remove()
        model.load_state_dict(given := {f"module.{i}.weight": library.full((1, 1), 3.0) for i in range(2)})
        return seen, list(given), model(library.ones(1)).item()

    assert run(mg) == run(torch)
    assert run(mg)[-1] == 18
