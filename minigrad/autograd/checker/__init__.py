"""`gradcheck` and `gradgradcheck`: compare backward with finite differences, and explain any difference."""

import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from ...core.tensor import Tensor
from ...ops.functor import Functor
from ...ops.op import observing
from ..walks import Tensors, as_tuple
from .probe import Settings
from .report import Failure, GradcheckError, KinkWarning
from .subject import Subject
from .verdict import Outcome, first_order, second_order


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float | None = None,
    atol: float = 0.0,
    rtol: float | None = None,
    raise_exception: bool = True,
    fast_mode: bool | None = None,
) -> Literal[True] | Failure:
    """Check the gradients of `func(*inputs)` by the inputs that require grad, in float64 and with dropout fixed.

    A functor is checked in each of its gradient forms, and a module by its parameters too. The first step `eps`
    and the tolerance `rtol` are chosen for you, and so is `fast_mode`: random directions, not every element.
    Returns True, or raises `GradcheckError`; with `raise_exception=False` it returns the report, which is false.
    """
    settings = _settings(eps, atol, rtol, fast_mode)
    return _check("gradcheck", func, inputs, lambda subject: first_order(subject, settings), raise_exception)


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Tensors | None = None,
    *,
    eps: float | None = None,
    atol: float = 0.0,
    rtol: float | None = None,
    raise_exception: bool = True,
    fast_mode: bool | None = None,
) -> Literal[True] | Failure:
    """`gradcheck` for first and second derivatives. `grad_outputs` are random unless given."""
    settings, upstream = _settings(eps, atol, rtol, fast_mode), None if grad_outputs is None else as_tuple(grad_outputs)
    return _check("gradgradcheck", func, inputs, lambda each: second_order(each, settings, upstream), raise_exception)


def _settings(eps: float | None, atol: float, rtol: float | None, fast_mode: bool | None) -> Settings:
    if not ((eps is None or eps > 0) and atol >= 0 and (rtol is None or rtol >= 0)):
        raise ValueError(f"eps must be positive, and atol and rtol not negative; got {eps=}, {atol=}, {rtol=}")
    return Settings(eps, atol, rtol, fast_mode)


def _check(
    tool: str, func: Callable[..., Any], inputs: Any, check: Callable[[Subject], Outcome], raise_exception: bool
) -> Literal[True] | Failure:
    if not callable(func) or isinstance(func, type):
        raise TypeError(
            f"{tool}: expected a function, a Function's .apply, or a functor or module instance; got {func!r}"
        )
    if not isinstance(inputs, Tensor | tuple | list):
        raise TypeError(f"{tool}: inputs must be a tensor or a tuple of arguments, not {type(inputs).__name__}")
    outcomes = {}
    with observing(instead=True), np.errstate(all="ignore"):
        for name, variant in _variants(func):
            subject = Subject.of(variant, as_tuple(inputs))
            if not subject.variables:
                raise ValueError(f"{tool}: nothing to check; give at least one input requires_grad=True")
            outcomes[name] = check(subject)
    failed = {name: outcome.paragraphs for name, outcome in outcomes.items() if not outcome.passed}
    if not failed:
        for name, outcome in [pair for pair in outcomes.items() if pair[1].paragraphs][:1]:
            title = (
                f"{tool} of {name} met a kink or jump. No derivative exists there, so these elements are not checked."
            )
            warnings.warn("\n\n".join([title, *outcome.paragraphs]), KinkWarning, stacklevel=3)
        return True
    paragraphs = [text for name, texts in failed.items() for text in (f"{tool} failed for {name}", *texts)]
    paragraphs += [f"{tool} passed for {name}" for name in outcomes if name not in failed]
    if raise_exception:
        raise GradcheckError("\n\n".join(paragraphs))
    return Failure("\n\n".join(paragraphs))


def _variants(func: Callable[..., Any]) -> Iterator[tuple[str, Callable[..., Any]]]:
    """The function with its name; for a functor, a copy for each gradient form."""
    if isinstance(func, Functor) and func.forms():
        for form in func.forms():
            variant = copy.copy(func)
            variant.saves = form
            yield f"{type(func).__name__}.use_{form}", variant
    else:
        owner = getattr(func, "__self__", None)
        name = getattr(owner if isinstance(owner, type) else func, "__name__", type(func).__name__)
        yield "the function" if name == "<lambda>" else name, func


__all__ = ["GradcheckError", "KinkWarning", "gradcheck", "gradgradcheck"]
