"""Parameter groups and state, shared by all optimizers."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..backend.dtypes import compute_dtype
from ..core.grad_mode import enable_grad, no_grad
from ..core.tensor import Tensor
from ..nn.module import clear_grad
from ..ops.fused import Fused
from ..ops.op import apply

Params = Iterable[Tensor] | Iterable[dict[str, Any]]


class Optimizer:
    """Holds `param_groups`, a list of dicts of "params" and settings, and `state`, a dict for each parameter."""

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes a list of tensors or of groups, not one tensor")
        self.defaults = defaults
        self.param_groups: list[dict[str, Any]] = []
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        groups: list[Any] = list(params)
        if not groups:
            raise ValueError("the optimizer got no parameters")
        for group in groups if isinstance(groups[0], dict) else [{"params": groups}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters with their own settings; the others are the optimizer's defaults."""
        params = param_group["params"]
        group = {**self.defaults, **param_group, "params": [params] if isinstance(params, Tensor) else list(params)}
        seen = {id(p) for p in self._parameters()}
        for p in group["params"]:
            if not isinstance(p, Tensor):
                raise TypeError(f"an optimizer takes tensors, not {type(p).__name__}")
            if not p.is_leaf:
                raise ValueError(f"cannot optimize the result of {p.grad_fn}: it is no leaf, so it gets no .grad")
            if id(p) in seen:
                raise ValueError(f"a parameter of shape {p.shape} is given twice, so it would be updated twice")
            seen.add(id(p))
        self._check(group)
        self.param_groups.append(group)

    def _parameters(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def _check(self, group: dict[str, Any]) -> None:
        for name in ("lr", "eps", "momentum", "weight_decay"):
            if group.get(name) is not None and not group[name] >= 0:
                raise ValueError(f"{type(self).__name__}: {name} must not be negative, got {group[name]}")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients of all parameters."""
        for p in self._parameters():
            clear_grad(p, set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. `closure` is called first, and its result returned."""
        loss = None if closure is None else enable_grad(closure)()
        with no_grad():
            for group in self.param_groups:
                for p in group["params"]:
                    if p._grad is not None:
                        self._update(p, group, self.state[p])
        return loss

    def _update(self, p: Tensor, group: dict[str, Any], state: dict[str, Any]) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define step")

    @staticmethod
    def _run(rule: Fused, p: Tensor, state: dict[str, Any], names: Iterable[str], *numbers: float) -> None:
        """One kernel that overwrites the parameter and the named state, which starts at zero."""
        written, like = [p], p._layout
        if not like.writeable:
            raise ValueError(f"a parameter of shape {p.shape} is expanded or read-only; make it from a .clone()")
        dtype = compute_dtype(like.dtype)
        for name in names:
            x = state.get(name)
            if x is None:
                x = state[name] = p.new_zeros(p.shape, dtype=dtype)
            elif x._layout.dtype != dtype or x._layout.backend is not like.backend:  # the model has been moved
                x = state[name] = x.to(dtype=dtype, device=p.device)
            written.append(x)
        apply(rule, (*written, p._grad, *map(float, numbers)), written)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings and state, in PyTorch's layout: parameters are named by their number."""
        number = {id(p): index for index, p in enumerate(self._parameters())}
        groups = [{**group, "params": [number[id(p)] for p in group["params"]]} for group in self.param_groups]
        state = {number[id(p)]: _copied(values, p) for p, values in self.state.items() if values}
        return {"state": state, "param_groups": copy.deepcopy(groups)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over copies of what `state_dict` returned. If it does not fit, nothing changes."""
        saved = state_dict["param_groups"]
        theirs, ours = ([len(group["params"]) for group in groups] for groups in (saved, self.param_groups))
        if theirs != ours:
            raise ValueError(f"the saved groups have {theirs} parameters, but the optimizer's have {ours}")
        for group in saved:
            if missing := sorted(self.defaults.keys() - group.keys()):
                raise ValueError(f"the saved settings lack {missing}: are they {type(self).__name__}'s?")
        by_number = dict(zip((index for group in saved for index in group["params"]), self._parameters()))
        state = {}
        for index, values in state_dict["state"].items():
            if index not in by_number:
                raise ValueError(f"the saved state names parameter {index!r}, which is in none of its groups")
            p = by_number[index]
            for name, value in values.items():
                if isinstance(value, Tensor) and value.ndim and value.shape != p.shape:
                    raise ValueError(f"{name} of parameter {index} has shape {value.shape}, not {p.shape}")
            state[p] = _copied(values, p)
        self.state = defaultdict(dict, state)
        for group, settings in zip(self.param_groups, copy.deepcopy(saved)):
            group.update(settings, params=group["params"])


def _copied(values: Mapping[str, Any], p: Tensor) -> dict[str, Any]:
    return {
        name: x.detach().to(p.device, copy=True) if isinstance(x, Tensor) else copy.deepcopy(x)
        for name, x in values.items()
    }
