"""Calling a module that has hooks."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from .._types import UserFunction
from ..autograd.function import Function, FunctionCtx
from ..engine.mode import mode
from ..engine.trees import leaves, rebuilt
from ..tape import check_gradient
from ..tensors.tensor import Tensor

#: Ends the kind of a hook that is given the keyword arguments too.
WITH_KWARGS = " with kwargs"


class _Tap(Function):
    """Passes copies of tensors on, and shows all their gradients to `watch` at once."""

    @staticmethod
    def forward(ctx: FunctionCtx, watch: Callable[[list[Any]], Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        vars(ctx)["watch"] = watch
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: Tensor | None) -> Sequence[Tensor | None]:
        replaced = vars(ctx)["watch"]([None if grad is None else grad.clone() for grad in grads])
        for old, new in zip(grads, replaced or ()):
            if old is not None and new is not None:
                check_gradient("a backward hook's result", new, old._layout)
        return [None, *(replaced or grads)]

    @staticmethod
    def jvp(ctx: FunctionCtx, watch: None, *tangents: Tensor | None) -> Sequence[Tensor | None]:
        return tangents


def _tapped(values: tuple[object, ...], watch: Callable[[tuple[Any, ...]], Any]) -> tuple[Any, ...]:
    """`values`, with `watch` to be called on their gradients: None for those that have none."""
    tracked = [index for index, x in enumerate(values) if isinstance(x, Tensor) and x.requires_grad]
    count = len(values)

    def spread(grads: list[Any]) -> list[Any] | None:
        replaced = watch(tuple(map(dict(zip(tracked, grads)).get, range(count))))
        if replaced is not None and len(replaced) != count:
            raise ValueError(f"a backward hook returned {len(replaced)} gradients for {count} inputs")
        return replaced and [replaced[index] for index in tracked]

    tapped = dict(zip(tracked, _Tap.apply(spread, *(values[index] for index in tracked))))
    return tuple(tapped.get(index, x) for index, x in enumerate(values))


def call_with_hooks(module: Any, forward: UserFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`forward` between the module's hooks."""
    hooks = list(module._hooks.values())
    backward = [hook for kind, hook in hooks if kind == "backward"]
    for kind, hook in hooks:
        if kind == "pre" and (replaced := hook(module, args)) is not None:
            args = replaced if isinstance(replaced, tuple) else (replaced,)
        elif kind == "pre" + WITH_KWARGS and (replaced := hook(module, args, kwargs)) is not None:
            if not (isinstance(replaced, tuple) and len(replaced) == 2 and isinstance(replaced[1], dict)):
                raise TypeError("a pre-hook with_kwargs must return None or (args, kwargs)")
            args, kwargs = replaced
    tapping, count = bool(backward) and mode.recording, len(args)
    inputs_tracked = any(isinstance(x, Tensor) and x.requires_grad for x in args)
    seen: list[tuple[Any, ...]] = []

    def at_inputs(grads: tuple[object, ...]) -> tuple[Any, ...]:
        if not seen:  # a second derivative comes here without having passed the outputs
            return grads
        grad_output = seen.pop()
        for hook in backward:
            grads = hook(module, grads, grad_output) or grads
        return grads

    def at_outputs(grads: tuple[object, ...]) -> None:
        seen[:] = [grads]
        if not inputs_tracked:
            at_inputs((None,) * count)

    args = _tapped(args, at_inputs) if tapping else args
    output = forward(*args, **kwargs)
    for kind, hook in hooks:
        if kind.startswith("forward"):
            replaced = hook(module, args, output) if kind == "forward" else hook(module, args, kwargs, output)
            output = output if replaced is None else replaced
    if not tapping:
        return output
    held = tuple(leaves(output))
    if not any(isinstance(x, Tensor) for x in held):
        warnings.warn(f"{type(module).__name__}'s backward hooks cannot run: no tensor in its output", stacklevel=3)
    return rebuilt(output, _tapped(held, at_outputs))
