"""The `_foreach_*` functions: a method of `Tensor`, applied to each tensor of a list."""

from collections.abc import Sequence
from functools import partial

from . import functions
from .edits import overwrite
from .tensor import Tensor


def foreach(name: str, /, *args: object, **kwargs: object) -> tuple[Tensor, ...]:
    """The method `name` for each tensor of the first list. Any other list gives each call its own entry."""
    if name.startswith("addc") and len(args) == 4:  # the factor is a keyword of `addcmul` and `addcdiv`
        args, kwargs = args[:-1], {"value": args[-1].tolist() if isinstance(args[-1], Tensor) else args[-1]}
    keys, given = [{"ord": "p", "scalars": "value"}.get(key, key) for key in kwargs], (*args, *kwargs.values())
    lengths = {len(each) for each in given if isinstance(each, Sequence)}
    if len(lengths) != 1:
        raise ValueError(f"_foreach_{name}: expected lists of one length, got lengths {sorted(lengths)}")
    calls = zip(*(each if isinstance(each, Sequence) else [each] * max(lengths) for each in given))
    method = getattr(functions, name, None) or getattr(Tensor, name, None)  # a function can take a number first
    method = method or partial(overwrite, name, getattr(Tensor, name.removesuffix("_")))
    return tuple(method(*call[: len(args)], **dict(zip(keys, call[len(args) :]))) for call in calls)
