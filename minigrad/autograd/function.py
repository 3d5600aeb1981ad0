"""`Function`: a layer whose forward and backward are ordinary Python."""

from __future__ import annotations

import enum
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from .._types import UserFunction
from ..engine.guards.rules import is_plain
from ..engine.mode import as_step, mode
from ..engine.node import OUT, Edge, Node
from ..engine.op import save
from ..engine.trees import Tree, leaves, matched, rebuilt, with_children
from ..ops.batching.batched import enter, leave, levels_of
from ..ops.inplace import check_editable, overlap, rewrite_history
from ..runtime.arrays import Layout
from ..runtime.checks import InplaceError, ShapeError
from ..runtime.dtypes import FLOATS
from ..runtime.interrupts import block
from ..tensors.grad_mode import no_grad
from ..tensors.tensor import Tensor
from .call import Call, FunctionCtx, or_looped
from .dependence import INPUTS, Dependence

_F = TypeVar("_F", bound=UserFunction)
_CONSTANTS = (type, enum.Enum, slice, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


class Function:
    """The base class of an operation with a hand-written backward. Define static methods, and call `apply`.

    `forward(ctx, *args)` computes the outputs. It can store tensors with `ctx.save_for_backward`, and anything else as
    an attribute of `ctx`. Alternatively `forward(*args)` takes no ctx, and `setup_context(ctx, inputs, output)` fills
    it.

    `backward(ctx, *grads)` gets a gradient for each output. It returns one for each argument, in that argument's shape,
    or None; a wrong count or shape is an error that names the class. `ctx.saved_tensors` holds the saved tensors, where
    a saved input is that very tensor. `ctx.needs_input_grad` says which arguments need a gradient.

    Forward mode and `vmap` work without more code. To replace their derived rules, define `jvp(ctx, *tangents)` or
    `vmap(info, in_dims, *args)`. For elementwise maths, a `minigrad.ops.Functor` is shorter and runs as one kernel.

    Example:
        >>> class Square(mg.autograd.Function):
        ...     @staticmethod
        ...     def forward(ctx, x):
        ...         ctx.save_for_backward(x)
        ...         return x * x
        ...     @staticmethod
        ...     def backward(ctx, grad):
        ...         (x,) = ctx.saved_tensors
        ...         return 2 * x * grad
        >>> x = mg.tensor(3.0, requires_grad=True)
        >>> Square.apply(x).backward()
        >>> x.grad.item()
        6.0
    """

    forward: UserFunction
    backward: UserFunction
    setup_context: Callable[..., None]
    jvp: UserFunction
    vmap: UserFunction
    #: Whether `backward` takes its gradients as one list.
    boxed_grads_call = False
    _guarded_by_name = True

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        if unused := sorted(vars(cls).keys() & {"use_x", "use_out", "use_x_and_out", "dx", "dy"}):
            raise TypeError(f"{cls.__name__} defines {unused[0]}, which only a Functor uses; define backward")
        if "vjp" in vars(cls):
            if "backward" in vars(cls):
                raise TypeError(f"{cls.__name__} defines both backward and vjp, which are two names for one method")
            cls.backward = vars(cls)["vjp"]

    def __call__(self, *args: object, **kwargs: object) -> Any:
        raise TypeError(f"a Function is not instantiated; call {type(self).__name__}.apply(...)")

    @classmethod
    def apply(cls, *args: object, **kwargs: object) -> Any:
        """Run `forward` with gradient recording off, and add the call to the autograd graph as one node."""
        if kwargs or hasattr(cls, "setup_context"):
            args = _by_position(cls, args, kwargs)
        return as_step(or_looped, cls)(cls._apply, args)

    @classmethod
    def _apply(cls, *args: Any) -> Any:
        edges = [_edge_of(cls, arg) for arg in args]
        ctx = FunctionCtx(tuple(edge is not None for edge in edges))
        versions = [(i, x, x._memory.version) for i, x in enumerate(args) if edges[i]]
        dependence = Dependence((x, INPUTS) for _, x, _ in versions)
        with _unrecorded(dependence if versions else None):
            if hasattr(cls, "vmap") and any(map(levels_of, args)):
                output = _by_vmap_rule(cls, args)
            else:
                output = cls.forward(*args) if hasattr(cls, "setup_context") else cls.forward(ctx, *args)
            if hasattr(cls, "setup_context"):
                cls.setup_context(ctx, args, output)
        for position, x, version in versions:
            if x._memory.version != version and _position(x, ctx._dirty) is None:
                raise InplaceError(
                    f"{cls.__name__}.forward edited input {position} in place; "
                    "edit a .clone(), or call ctx.mark_dirty on it and return it"
                )
        outputs = output if isinstance(output, tuple) else (output,)
        if versions and any(map(_holds_floats, outputs)):
            raise TypeError(f"{cls.__name__}.forward: tensors in a container would get no gradient; return one tuple")
        ctx._hides = bool(versions) and _hides(ctx, args, outputs, dependence)
        results = _record(cls, ctx, args, edges, outputs)
        result = with_children(output, dict(enumerate(results))) if isinstance(output, tuple) else results[0]
        # The results are new objects, and one of the old that is still kept elsewhere has no place on the tape.
        old = [weakref.ref(y) for y in outputs if isinstance(y, Tensor) and versions and _position(y, args) is None]
        del output, outputs
        ctx._hides |= any((y := each()) is not None and dependence.missed(y) for each in old)
        return result


def _by_position(function: type[Function], args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[object, ...]:
    """All of `forward`'s arguments, with the defaults."""
    ctx = () if hasattr(function, "setup_context") else (None,)
    bound = _signature(function.forward).bind(*ctx, *args, **kwargs)
    bound.apply_defaults()
    if passed := bound.kwargs.keys() & kwargs.keys():
        raise TypeError(f"{function.__name__}.apply: backward could not name the keyword-only argument {min(passed)}")
    return bound.args[len(ctx) :]


_signature = functools.lru_cache(maxsize=128)(inspect.signature)


@block
def _unrecorded(dependence: Dependence | None) -> Iterator[None]:
    before = mode.recording, mode.observers
    try:
        mode.recording = False
        mode.observers = (*[each for each in before[1] if each.enters_functions], *filter(None, [dependence]))
        yield
    finally:
        mode.recording, mode.observers = before


class VmapInfo(NamedTuple):
    """What a `Function`'s `vmap` rule is told about the batch."""

    batch_size: int
    randomness: str


def _by_vmap_rule(function: type[Function], args: Sequence[Tree]) -> Tree:
    """`forward` for all the examples of the latest `vmap` at once."""
    if not hasattr(function, "setup_context"):
        raise TypeError(f"{function.__name__}.vmap takes no ctx, so the class must define setup_context too")
    levels = [*map(levels_of, args)]
    level, before = max(each for found in levels for each in found), mode.levels
    whole = [leave(x, level) if level in found else x for x, found in zip(args, levels)]
    try:
        mode.levels = tuple(each for each in before if each != level)
        returned = function.vmap(
            VmapInfo(level.size, level.randomness), tuple(0 if level in found else None for found in levels), *whole
        )
    finally:
        mode.levels = before
    if not (isinstance(returned, tuple) and len(returned) == 2):
        raise TypeError(f"{function.__name__}.vmap must return the pair (output, out_dims)")
    output, dims = returned[0], matched(f"{function.__name__}.vmap: out_dims", returned[1], returned[0])
    for y, dim in zip(leaves(output), dims):
        if dim is not None and y.size(dim) != level.size:
            raise ShapeError(f"{function.__name__}.vmap: dim {dim} of shape {y.shape} is not a batch of {level.size}")
    return rebuilt(
        output, [y if dim is None else enter(y.movedim(dim, 0), level) for y, dim in zip(leaves(output), dims)]
    )


def _hides(ctx: FunctionCtx, args: Sequence[Tree], outputs: Sequence[Tree], dependence: Dependence) -> bool:
    """Whether ctx may hold something that varies with the inputs, and that the tape does not know to."""
    outputs = [y for y in outputs if isinstance(y, Tensor) and _position(y, ctx._constant) is None]
    if dependence.has_left({y._memory for y in (*outputs, *ctx._constant)}):
        return True
    saved = [x for x in (*ctx._to_save, *ctx._for_forward) if _position(x, outputs) is None]
    held = [x for x in (*saved, *ctx._attributes()) if x is not None and _position(x, args) is None]
    if not held:
        return False
    given = set(map(id, leaves(args)))
    for x in (each for each in leaves(held) if id(each) not in given):
        if isinstance(x, Tensor):
            is_suspect = bool(dependence.missed(x))
        elif is_plain(x) or isinstance(x, np.ndarray):
            is_suspect = (isinstance(x, float) or getattr(x, "dtype", None) in FLOATS) and dependence.has_read()
        else:  # any other object could hold an intermediate
            is_suspect = not isinstance(x, _CONSTANTS) or bool(getattr(x, "__closure__", None))
        if is_suspect:
            return True
    return False


def _holds_floats(output: Tree) -> bool:
    found = () if isinstance(output, Tensor) else leaves(output)
    return any(isinstance(x, Tensor) and x.is_floating_point() for x in found)


def once_differentiable(backward: _F) -> _F:
    """Mark a `backward` that autograd cannot differentiate, so that a second derivative through it is an error."""

    @functools.wraps(backward)
    def call(*args: object) -> Any:
        with no_grad():
            return backward(*args)

    vars(call)["_once"] = True
    return cast(_F, call)


def _record(
    function: type[Function], ctx: FunctionCtx, args: Sequence[Any], edges: list[Edge | None], outputs: Sequence[Any]
) -> list[Any]:
    """The outputs as results of a new node."""
    if any(_position(x, args) is None or _position(x, outputs) is None for x in ctx._dirty):
        raise InplaceError(f"{function.__name__}: a tensor given to mark_dirty must be both an input and an output")
    # Saved inputs and outputs are kept under their own positions, anything else as a further, constant input.
    slots: list[int | None] = []
    to_save = (*ctx._to_save, *ctx._for_forward)
    for index, x in enumerate(to_save):
        result, position = _position(x, outputs), _position(x, args)
        if result is not None and (position is None or _position(x, ctx._dirty) is not None):
            position = OUT - result
        slots.append(None if x is None else len(args) + index if position is None else position)
    # An intermediate with a graph of its own, which backward may walk, has nobody else to keep it.
    originals = {
        slot: weakref.ref(x) if slot < len(args) else x
        for slot, x in zip(slots, to_save)
        if slot is not None and slot >= 0 and x is not None and (slot < len(args) or x._edge)
    }
    taken, made, count = tuple(map(_layout, args)), tuple(map(_layout, outputs)), len(ctx._to_save)
    op = Call(function, ctx, tuple(edges), taken, made, tuple(slots[:count]), tuple(slots[count:]), originals)
    batched = [x._array for x in (*args, *outputs) if isinstance(x, Tensor) and x._layout.batched]
    node = (
        Node.of(batched[0].on_tape(op, args, outputs) if batched else op, (), edges + [None] * len(slots))
        if any(edges)
        else None
    )
    results: list[Any] = []
    for index, x in enumerate(outputs):
        if isinstance(x, Tensor):
            tracked = x.is_floating_point() and _position(x, ctx._constant) is None
            x = _result(op, x, (node, index) if node and tracked else None, [*args, *results])
        results.append(x)
    if node is not None:
        node.results = len(outputs)
        node.saved = save([slot for slot in dict.fromkeys(slots) if slot is not None], [*args, *to_save], results)
    ctx._to_save = ctx._for_forward = ctx._constant = ctx._dirty = ()
    for observer in mode.observers:
        observer.applied(op, args, results, node)
    return results


def _result(op: Call, x: Tensor, edge: Edge | None, others: Sequence[object]) -> Tensor:
    if _position(x, op.ctx._dirty) is not None:
        x._memory.version += 1  # the edit may have been made through NumPy
        if edge is not None:
            check_editable(op.name, x)
            rewrite_history(x, edge)
        return x
    # The tape could not carry an edit of a shared buffer from one tensor's history to the other's.
    if any(isinstance(other, Tensor) and overlap(x, other) for other in others):
        with no_grad():
            x = x.clone()
    return x._alias(edge)


def _edge_of(function: type[Function], arg: object) -> Edge | None:
    if isinstance(arg, Tensor):
        arg._refuse_in_formula(
            f"the Function {function.__name__}", "call it outside the formula, or write it as a Functor"
        )
    if not mode.recording:
        return None
    if isinstance(arg, Tensor):
        return arg._current_edge()
    if any(isinstance(x, Tensor) and x.requires_grad for x in leaves(arg)):
        raise TypeError(
            f"{function.__name__}.apply: tensors in a {type(arg).__name__} would get no gradient; pass them one by one"
        )
    return None


def _position(x: object, among: Sequence[object]) -> int | None:
    for index, other in enumerate(among):
        if other is x:
            return index
    return None


def _layout(x: object) -> Layout | None:
    return x._layout if isinstance(x, Tensor) else None
