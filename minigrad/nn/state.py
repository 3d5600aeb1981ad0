"""Collecting and loading the state of a tree of modules, through whatever its modules override."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .._types import Settings, StateDict
from ..tensors.creation import from_dlpack, tensor
from ..tensors.tensor import Tensor

EXTRA = "_extra_state"


class IncompatibleKeys(NamedTuple):
    """What a lenient `load_state_dict` passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def overrides(module: object, base: type, method: str) -> bool:
    """Whether a module has a version of its own of one of `base`'s methods."""
    return method in vars(module) or getattr(type(module), method) is not getattr(base, method)


def collect(module: Any, base: type, state: StateDict, prefix: str, keep_vars: bool, above: set[int]) -> None:
    """Add the entries of a module and of all below it. `above` stops at a child that is also an ancestor."""
    module._save_to_state_dict(state, prefix, keep_vars)
    above = above | {id(module)}
    for name, child in module._members(base):
        if id(child) in above:
            continue
        if not overrides(child, base, "state_dict"):
            collect(child, base, state, f"{prefix}{name}.", keep_vars, above)
            continue
        try:
            inspect.signature(child.state_dict).bind(destination={}, prefix="", keep_vars=False)
        except TypeError:
            state.update({f"{prefix}{name}.{key}": value for key, value in child.state_dict().items()})
        else:
            given: StateDict = {}
            result = child.state_dict(destination=given, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
            state.update(given if result is None else result)


def loadable(key: str, value: object, target: Tensor, problems: list[str]) -> Tensor | None:
    """A stored tensor or array as a tensor, or None if it does not fit `target`."""
    if not hasattr(value, "shape"):
        problems.append(f"{key!r} is a {type(value).__name__}, not a tensor")
    elif tuple(value.shape) != target.shape:
        problems.append(f"{key!r} has shape {tuple(value.shape)}, but the module's is {target.shape}")
    else:
        return value if isinstance(value := adopted(value), Tensor) else tensor(value)
    return None


def adopted(value: Any) -> object:
    """A copy of a PyTorch tensor as one of ours. Any other value is returned as it is."""
    is_theirs = hasattr(value, "detach") and not isinstance(value, Tensor)
    return from_dlpack(value.detach().cpu()).clone() if is_theirs else value


def load(root: Any, base: type, stored: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    """`Module.load_state_dict`."""
    state, keys = dict(stored), IncompatibleKeys([], [])
    problems: list[str] = []
    writes: list[Callable[[], object]] = []
    # A module sees only its own part of what its parent left, since an override or a hook may edit all that it sees.
    parts = {"": state}
    for path, module in root.named_modules(remove_duplicate=False):
        if prefix := path and f"{path}.":
            parts[path] = {k: x for k, x in parts.get(path.rpartition(".")[0], state).items() if k.startswith(prefix)}
        notes: Settings = {"assign_to_params_buffers": assign}
        if not overrides(module, base, "_load_from_state_dict"):  # one that does expects the values to be there
            notes["postpone"] = writes.append
        module._load_from_state_dict(parts[path], prefix, notes, True, *keys, problems)
    if overrides(root, base, "state_dict"):
        # Its own `state_dict` loads again, also if that leaves out, renames or adds tensors that it holds.
        shown, again = root.state_dict(), root.state_dict()
        state = {key: x for part in parts.values() for key, x in part.items()}
        keys.missing_keys[:] = [key for key in shown if key not in stored and key not in state]
        for key in [key for key in keys.unexpected_keys if isinstance(shown.get(key), Tensor)]:
            if shown[key]._memory is again[key]._memory:
                keys.unexpected_keys.remove(key)
                if (value := loadable(key, state[key], shown[key], problems)) is not None:
                    writes.append(functools.partial(shown[key].copy_, value))
    if strict:
        problems[:0] = [
            f"{kind} key {key!r}" for kind, listed in zip(("missing", "unexpected"), keys) for key in listed
        ]
    if problems:
        raise RuntimeError(f"cannot load the state of {type(root).__name__}:\n  " + "\n  ".join(problems))
    for write in writes:
        write()
    return keys
