"""Parameter groups and state, shared by all optimizers."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypedDict

from .._types import Settings, StateDict
from ..engine.mode import USES_GRADIENTS, mode, python_step, replayed
from ..formula.value import Value
from ..nn.module import clear_grad, listed_parameters
from ..nn.state import adopted
from ..ops.fused import Fused
from ..ops.together import apply_to_each
from ..runtime.dtypes import compute_dtype
from ..tensors.grad_mode import enable_grad
from ..tensors.tensor import Tensor

Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Settings]
#: The default of a setting that every group must give.
required = object()
# On a GPU a group's updates share a few launches and never wait, which satisfies either value of these.
_SATISFIED = {"foreach", "fused", "capturable"}
# State that the first release stored lacks these, and they then stay as the constructor set them.
_LATER_SETTINGS = {"maximize", "amsgrad", "decoupled_weight_decay"}
#: Each is given a group's parameters before a state from PyTorch is loaded, and raises if their order differs there.
order_checks: list[Callable[[list[Tensor]], None]] = []


class Options(TypedDict, total=False):
    """The keywords that all built-in optimizers take."""

    maximize: bool
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


def settings(optimizer: object, lr: float, weight_decay: float, options: Options) -> Settings:
    """The defaults that all built-in optimizers have, from the keywords that they all take."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"{type(optimizer).__name__} got an unexpected keyword argument {min(unknown)!r}")
    given = {name: value for name, value in options.items() if name not in _SATISFIED and value}
    return {"lr": lr, "weight_decay": weight_decay, "maximize": False, **given}


def uphill(p: Value, grad: Value, decay: Value, maximize: bool, decays: bool) -> Value:
    """The direction that an update moves away from."""
    grad = -grad if maximize else grad
    return grad + decay * p if decays else grad


def count_step(state: StateDict) -> int:
    """Count a parameter's step, and return its number."""
    step = state["step"] = int(state.get("step", 0)) + 1
    return step


def _handed_out(name: str) -> Any:
    """An attribute that tells `compile` when it is read, since any of the numbers in it may then matter."""

    def get(self: object) -> object:
        for observer in mode.observers:
            observer.reading_attribute(self, name)
        if name not in vars(self):
            raise AttributeError(f"{type(self).__name__}.__init__ must call super().__init__() before it uses {name}")
        return vars(self)[name]

    return property(get, lambda self, value: vars(self).update({name: value}))


class Optimizer:
    """The base class of optimizers. A subclass defines `step`.

    `param_groups` is a list of dicts, each with its "params" and its settings, such as "lr". `state` maps each
    parameter to a dict.

    Args:
        params: Tensors, (name, tensor) pairs, or dicts that each describe a parameter group.
        defaults: The settings for groups that do not give their own.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.5}]
        >>> [group["lr"] for group in mg.optim.SGD(groups, lr=0.1).param_groups]
        [0.1, 0.5]
    """

    param_groups: list[Settings] = _handed_out("param_groups")
    state: defaultdict[Tensor, StateDict] = _handed_out("state")
    # `step` and `zero_grad` read their numbers only in `_advance`, which each replay of a compiled step calls.
    _guarded_loosely: ClassVar = {"param_groups": None, "state": "_buffers"}
    _guarded_by_name = True

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        for name, method in list(vars(cls).items()):
            if name.endswith("step") and inspect.isfunction(method):  # such as SAM's `first_step` too
                setattr(cls, name, python_step()(method))

    def __init__(self, params: Params, defaults: Settings) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes a list of tensors or of groups, not one tensor")
        self.defaults = defaults
        self.param_groups, self.state = [], defaultdict(dict)
        groups = listed_parameters(params)
        if not groups:
            raise ValueError("the optimizer got no parameters")
        for group in groups if isinstance(groups[0], dict) else [{"params": groups}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Settings) -> None:
        """Add a dict of "params" and settings. Settings that it leaves out get the optimizer's defaults."""
        params = param_group["params"]
        params = [params] if isinstance(params, Tensor) else listed_parameters(params)
        group = {**self.defaults, **param_group, "params": params}
        if params and all(isinstance(p, tuple) for p in params):
            group["param_names"], group["params"] = map(list, zip(*params))
        seen = {id(p) for p in self._parameters()}
        for p in group["params"]:
            if not isinstance(p, Tensor):
                raise TypeError(f"an optimizer takes tensors, not {type(p).__name__}")
            if not p.is_leaf:
                raise ValueError(f"cannot optimize the result of {p.grad_fn}: it is not a leaf, so it gets no .grad")
            if id(p) in seen:
                raise ValueError(f"a parameter of shape {p.shape} is given twice, so it would be updated twice")
            seen.add(id(p))
        self._check(group)
        self.param_groups.append(group)

    def _parameters(self) -> list[Tensor]:
        groups = vars(self).get("param_groups") or self.param_groups  # a wrapper may have a property of its own
        return [p for group in groups for p in group["params"]]

    def _check(self, group: Settings) -> None:
        if missing := [name for name, value in group.items() if value is required]:
            raise ValueError(f"{type(self).__name__}: a group gives no value for {missing[0]}")
        if not self._is_built_in():
            return
        if group.get("differentiable"):
            raise ValueError(f"{type(self).__name__}: differentiable=True is not supported; updates are not recorded")
        for name in group.keys() & self.defaults.keys() - {"dampening"}:
            if isinstance(group[name], int | float | Tensor) and not group[name] >= 0:
                raise ValueError(f"{type(self).__name__}: {name} must not be negative, got {group[name]}")

    def _is_built_in(self) -> bool:
        return type(self)._rule is not Optimizer._rule

    @python_step(USES_GRADIENTS)
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set the gradients of all parameters to None, or with `set_to_none=False` to zero."""
        for p in self._parameters():
            clear_grad(p, set_to_none)

    @python_step(USES_GRADIENTS)
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. `closure` is called first, and its result returned."""
        loss = None if closure is None else enable_grad(closure)()
        recording, mode.recording = mode.recording, False
        try:
            for group in vars(self)["param_groups"]:
                rule, names = self._rule(group)
                params = [p for p in group["params"] if p._grad is not None]
                for p in params:
                    if not p._layout.writeable:
                        raise ValueError(f"a parameter of shape {p.shape} is expanded or read-only; use a .clone()")
                numbers = self._advance(group, *[vars(self)["state"][p] for p in params])
                calls = [(p, *self._buffers(p, group, names), p._grad, *own) for p, own in zip(params, numbers)]
                apply_to_each(rule, calls, written=1 + len(names))
        finally:
            mode.recording = recording
        return loss

    # A built-in optimizer is one kernel. It takes the parameter, its named state, its gradient and some numbers, and
    # overwrites the parameter and that state.

    def _rule(self, group: Settings) -> tuple[Fused, Sequence[str]]:
        """The kernel and the names. They may depend on whether a setting is zero, but not on its value."""
        raise NotImplementedError(f"{type(self).__name__} must define step")

    def _numbers(self, group: Settings, state: StateDict) -> tuple[float, ...]:
        """The numbers for a parameter's next step, which this may count in its state."""
        raise NotImplementedError

    def _initial(self, p: Tensor, group: Settings, name: str) -> Tensor:
        return p.new_zeros(p.shape, dtype=compute_dtype(p.dtype))

    @replayed
    def _advance(self, group: Settings, *states: StateDict) -> tuple[tuple[float, ...], ...]:
        return tuple([tuple(map(float, self._numbers(group, state))) for state in states])

    def _buffers(self, p: Tensor, group: Settings, names: Sequence[str]) -> Iterator[Tensor]:
        state, dtype = vars(self)["state"][p], compute_dtype(p._layout.dtype)
        for name in names:
            x = state.get(name)
            if x is None:
                x = state[name] = self._initial(p, group, name)
            elif x._layout.dtype != dtype or x._layout.backend is not p._layout.backend:  # the model has been moved
                x = state[name] = x.to(dtype=dtype, device=p.device)
            yield x

    def state_dict(self) -> StateDict:
        """A copy of the settings and state, in PyTorch's layout: parameters are named by their number."""
        number = {id(p): index for index, p in enumerate(self._parameters())}
        groups = [{**group, "params": [number[id(p)] for p in group["params"]]} for group in self.param_groups]
        state: dict[Any, Any] = {}
        for key, values in self.state.items():
            if not isinstance(key, Tensor):  # a user's optimizer may keep things of its own here
                state[key] = copy.deepcopy(values)
            elif values:
                state[number[id(key)]] = _copied(values, key)
        return {"state": state, "param_groups": copy.deepcopy(groups)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore a copy of what `state_dict` returned. If it does not fit, nothing changes."""
        saved = state_dict["param_groups"]
        theirs, ours = ([len(group["params"]) for group in groups] for groups in (saved, self.param_groups))
        if theirs != ours:
            raise ValueError(f"the saved groups have {theirs} parameters, but the optimizer's have {ours}")
        # Only PyTorch stores `differentiable`, and its step counts are tensors. Our settings may have come from there.
        stepped = any(isinstance(x, Mapping) and type(x.get("step")) is not int for x in state_dict["state"].values())
        for group, own in zip(saved, self.param_groups):
            for check in order_checks if stepped and "differentiable" in group else ():
                check(own["params"])
            if missing := sorted(self.defaults.keys() - group.keys() - _LATER_SETTINGS):
                raise ValueError(f"the saved settings lack {missing}: are they {type(self).__name__}'s?")
            self._check(group)
        by_number = dict(zip((index for group in saved for index in group["params"]), self._parameters()))
        state: dict[Any, Any] = {}
        for index, values in state_dict["state"].items():
            if isinstance(index, str) and not index.isdigit():
                state[index] = copy.deepcopy(values)
                continue
            if index not in by_number:
                raise ValueError(f"the saved state names parameter {index!r}, which is in none of its groups")
            p, values = by_number[index], {name: adopted(value) for name, value in values.items()}
            for name, value in values.items():
                if self._is_built_in() and isinstance(value, Tensor) and value.ndim and value.shape != p.shape:
                    remedy = "give the optimizer the same parameters in the same order as when it was saved"
                    raise ValueError(f"{name} of parameter {index} has shape {value.shape}, not {p.shape}; {remedy}")
            state[p] = _copied(values, p)
        self.state = defaultdict(dict, state)
        for group, values in zip(self.param_groups, copy.deepcopy(saved)):
            group.update(values, params=group["params"])

    def __setstate__(self, state: StateDict) -> None:  # subclasses call it
        vars(self).update(state)

    def __repr__(self) -> str:
        groups = [{**group, "params": len(group["params"])} for group in self.param_groups]
        return f"{type(self).__name__}({', '.join(map(str, groups))})"


def _copied(values: Mapping[str, object], p: Tensor) -> StateDict:
    return {
        name: x.detach().to(p.device, copy=True) if isinstance(x, Tensor) else copy.deepcopy(x)
        for name, x in values.items()
    }
