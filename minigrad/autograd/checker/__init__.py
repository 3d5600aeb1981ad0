"""`gradcheck` and `gradgradcheck`: compare backward with finite differences, and explain any difference."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from ...tensors.tensor import Tensor
from ...ops.functors.functor import Functor
from ...engine.mode import Checking, Observer, observing
from ...engine.trees import Tree
from ..grad import Tensors
from .report import CoverageWarning, Failure, GradcheckError, KinkWarning
from ..._types import UserFunction

_KINK = "met a kink or jump. No derivative exists there, so these elements are not checked."
_GAP = "passed, but left something out. For a functor, leave out the inputs to have every branch checked."


def gradcheck(
    func: UserFunction,
    inputs: object = None,
    *,
    eps: float | None = None,
    atol: float = 0.0,
    rtol: float | None = None,
    raise_exception: bool = True,
    fast_mode: bool | None = None,
    hold_detached: bool = False,
) -> Literal[True] | Failure:
    """Check a function's gradients against finite differences, and explain any mismatch.

    It checks the gradients with respect to the inputs and parameters that require grad. The check runs in float64,
    whatever their dtype, and with dropout masks held fixed. A functor is checked in each of its gradient forms. An
    element near a kink gets a smaller step, and one on a kink is skipped with a `KinkWarning`.

    The report of a failure names the op at fault and the likely cause, or the first backward that gave NaN. It calls a
    tensor that the function captures by a name such as `captured layer.bias`.

    Args:
        func: A function, module, functor or `Function.apply`. It may also be a function or module of PyTorch, or a
            function of JAX, with inputs of that library.
        inputs: A tensor or a tuple of arguments. Those that are not floating-point tensors are passed on unchanged. For
            a functor, leave it out to have inputs chosen that take every branch.
        eps: The first step of the finite differences. By default it is chosen for you.
        atol: The absolute tolerance.
        rtol: The relative tolerance. By default it is chosen for you.
        raise_exception: If False, a failed check returns its report.
        fast_mode: Check along random directions instead of element by element. By default it is chosen for you.
        hold_detached: Treat detached values as constants, as straight-through estimators need.

    Returns:
        True if the check passes. Otherwise, with `raise_exception=False`, a report that is false and can be printed.

    Raises:
        GradcheckError: A gradient is wrong.

    Example:
        >>> mg.autograd.gradcheck(nn.Linear(3, 2), mg.randn(4, 3, requires_grad=True))
        True
        >>> class Square(mg.ops.Functor):
        ...     def forward(self, x):
        ...         return x * x
        ...     def use_x(self, x):
        ...         return x  # should be 2 * x
        >>> print(mg.autograd.gradcheck(Square(), raise_exception=False))
        gradcheck failed for Square...
        Likely cause: a constant factor. The gradient is 1/2 times the true one...
    """
    return _check(1, func, inputs, None, (eps, atol, rtol, fast_mode), hold_detached, raise_exception)


def gradgradcheck(
    func: UserFunction,
    inputs: object = None,
    grad_outputs: Tensors | None = None,
    *,
    eps: float | None = None,
    atol: float = 0.0,
    rtol: float | None = None,
    raise_exception: bool = True,
    fast_mode: bool | None = None,
    hold_detached: bool = False,
) -> Literal[True] | Failure:
    """Check first and second derivatives. The other arguments are those of `gradcheck`.

    Args:
        grad_outputs: The upstream gradients at which to check, in the shapes of the outputs. By default random.

    Returns:
        True, or the report, as `gradcheck` does.

    Example:
        >>> mg.autograd.gradgradcheck(mg.tanh, mg.randn(3, requires_grad=True))
        True
    """
    upstream = None if grad_outputs is None else _listed(grad_outputs)
    return _check(2, func, inputs, upstream, (eps, atol, rtol, fast_mode), hold_detached, raise_exception)


def _check(
    order: int,
    func: UserFunction,
    inputs: object,
    upstream: tuple[Tensor, ...] | None,
    settings: tuple[float | None, float, float | None, bool | None],
    holds: bool,
    raise_exception: bool,
) -> Literal[True] | Failure:
    # Most programs never check a gradient, and should not wait for these.
    from .branches import chosen_inputs
    from .probe import Settings
    from .subject import Subject
    from .verdict import Outcome, check

    tool, (eps, atol, rtol, _) = "grad" * order + "check", settings
    if not ((eps is None or eps > 0) and atol >= 0 and (rtol is None or rtol >= 0)):
        raise ValueError(f"eps must be positive, and atol and rtol not negative; got {eps=}, {atol=}, {rtol=}")
    if not callable(func) or isinstance(func, type):
        raise TypeError(
            f"{tool}: expected a function, a Function's .apply, or a functor or module instance; got {func!r}"
        )
    if inputs is None and not isinstance(func, Functor):
        raise TypeError(f"{tool}: pass inputs; it can only choose them for a functor")
    if not (isinstance(inputs, tuple | list | None) or hasattr(inputs, "__dlpack__")) or isinstance(inputs, np.ndarray):
        raise TypeError(f"{tool}: inputs must be a tensor or a tuple of arguments, not {type(inputs).__name__}")
    variants, outcomes = dict(_variants(func)), {}

    def checked(variant: Any, lifts: bool) -> Outcome:
        subject = Subject.of(variant, args, Checking(lifts, holds))
        if holds and subject.conditions.framework:
            raise ValueError(f"{tool}: hold_detached works only for minigrad's own tensors")
        subject = subject if subject.variables else subject.captured()
        if not subject.variables:
            raise ValueError(f"{tool}: nothing to check; give at least one input requires_grad=True")
        return check(subject, Settings(*settings, variant.saves if variant is not func else None), order, upstream)

    # Under an observer, a compiled function runs eagerly.
    with observing(Observer(), instead=True), np.errstate(all="ignore"):
        args = chosen_inputs([*variants.values()]) if inputs is None else _listed(inputs)
        for name, variant in variants.items():
            with suppress(Exception):  # the function may insist on its own dtypes; any other error comes again
                outcomes[name] = checked(variant, lifts=True)
            if name not in outcomes:
                outcomes[name] = checked(variant, lifts=False)
    if failed := [name for name, outcome in outcomes.items() if not outcome.passed]:
        paragraphs = [text for name in failed for text in (f"{tool} failed for {name}", *outcomes[name].paragraphs)]
        paragraphs[0] += "".join(f"\n{tool} passed for {name}" for name in outcomes if name not in failed)
        if raise_exception:
            raise GradcheckError("\n\n".join(paragraphs))
        return Failure("\n\n".join(paragraphs))
    # Chosen inputs lie on kinks on purpose, to see that the gradient is no NaN there.
    kinks = {name: outcome.paragraphs for name, outcome in outcomes.items() if inputs is not None}
    gaps = {name: outcome.gaps for name, outcome in outcomes.items()}
    for category, title, texts in (KinkWarning, _KINK, kinks), (CoverageWarning, _GAP, gaps):
        if name := next(filter(texts.get, texts), ""):
            warnings.warn("\n\n".join([f"{tool} of {name} {title}", *texts[name]]), category, stacklevel=3)
    return True


def _listed(given: Tree) -> tuple[Tree, ...]:
    return tuple(given) if isinstance(given, tuple | list) else (given,)


def _variants(func: UserFunction) -> Iterator[tuple[str, Any]]:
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


__all__ = ["CoverageWarning", "GradcheckError", "KinkWarning", "gradcheck", "gradgradcheck"]
