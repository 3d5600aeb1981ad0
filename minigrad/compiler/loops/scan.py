"""`scan`: check its arguments, record its step, and otherwise run the Python loop."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...engine.guards.coverage import Coverage
from ...engine.guards.guard import Guard
from ...engine.guards.reach import Reach
from ...engine.guards.reads import changes
from ...engine.guards.rules import Unreplayable
from ...engine.mode import Observer, mode, observing
from ...engine.op import described
from ...engine.trees import Tree, leaves_with_paths, map_leaves
from ...ops.autocast import autocast_state
from ...ops.functors.functor import forget_traces
from ...runtime.callers import call_site
from ...runtime.checks import ShapeError, axis_of
from ...tensors.functions import cat, stack
from ...tensors.tensor import Tensor
from .body import Body
from .graph import Tracer, Value, dry_run
from .op import Stack, run_loop

Step = Callable[[Tree, Tree], tuple[Tree, Tree]]
#: The first iteration shows which code runs, and the carry may take another to settle in its dtype.
_MOST_TRIES = 4
_MOST_KEYS, _MOST_VARIANTS = 256, 64


class _Recorded(NamedTuple):
    """One iteration. Its inputs are the carry, the entries of xs, the tensors that the guard finds, and constants."""

    guard: Guard
    body: Body
    xs: list[Value]
    captured: list[Value]
    constants: dict[Value, Tensor]
    #: The containers of the step's results.
    outline: Tree


@dataclass
class _Recordings:
    """Those of one function, for one kind of carry and entries."""

    coverage: Coverage = field(default_factory=Coverage)
    variants: list[_Recorded] = field(default_factory=list)
    #: Set if the step returns another kind of carry, so that only a later iteration is worth recording.
    unsettled: Unreplayable | None = None


_recordings: dict[tuple[object, ...], _Recordings] = {}


def scan(step: Step, carry: Tree, xs: Tree, dim: int = 0, reverse: bool = False) -> tuple[Tree, Tree]:
    """Call `step(carry, x)`, which returns `(carry, y)`, on each slice `x` of `xs` along `dim`.

    The step is recorded once, and the loop and its gradient run as native code. A step that cannot be recorded runs as
    a Python loop, with a warning.

    Args:
        step: It may use any ops and modules. Tensors that it captures get their gradients.
        carry: The first state: a tensor, or tuples, lists and dicts of tensors. Each must keep its shape.
        xs: A tensor, or containers of tensors that are equally long in `dim`.
        dim: The axis to loop over, and along which the outputs are stacked.
        reverse: Whether to start from the last slice. Output `t` still belongs to slice `t`.

    Returns:
        The last carry, and the stacked outputs in the containers that `y` has.

    Example:
        >>> total, sums = mg.scan(lambda h, x: (h + x, h + x), mg.zeros(()), mg.ones(3))
        >>> sums.tolist()
        [1.0, 2.0, 3.0]
    """
    inputs, _ = _tensors("xs", xs), _tensors("carry", carry)
    lengths = {path: x.shape[axis_of(f"scan: {path}", dim, x.ndim)] for path, x in inputs.items() if x.ndim}
    if len(lengths) != len(inputs) or len({*lengths.values()}) != 1:
        shapes = ", ".join(f"{path} has shape {x.shape}" for path, x in inputs.items()) or "it has none"
        raise ShapeError(f"scan: xs must hold tensors that are equally long in dim {dim}, but {shapes}")
    length = next(iter(lengths.values()))
    if not length:  # only a call of the step can tell the shapes of its outputs
        with dry_run(Observer(), recording=False):
            _, y = _called(step, carry, _mapped(lambda x: x.sum(dim, dtype=x.dtype), xs))
        nothing = sum(x.sum() for x in inputs.values() if x.requires_grad)  # which gives xs their gradients
        return carry, _mapped(lambda y: _no_entries(y.unsqueeze(dim).narrow(dim, 0, 0), nothing), y)

    # Whatever must see each op, as the gradient checker and `checkpoint` do, gets the loop. `compile` does not.
    tries = 0 if mode.levels or any(each.needs_ops and not each.stays for each in mode.observers) else _MOST_TRIES
    ys, rest, fault, slices = list[Tree](), None, None, None
    for done in range(length):
        index = length - 1 - done if reverse else done
        if done < tries:
            x = _mapped(lambda x: x.select(dim, index), xs)  # noqa: B023
            outcome, fault = _attempted(step, carry, x)
            if callable(outcome):
                part = [x.narrow(dim, 0 if reverse else done, length - done) if done else x for x in inputs.values()]
                carry, rest = outcome(part, dim, reverse)
                break
        else:
            slices = slices or [x.unbind(dim) for x in inputs.values()]
            outcome = _called(step, carry, _filled(xs, [each[index] for each in slices]))
        carry, y = outcome
        ys.append(y)
    if fault and rest is None:
        warnings.warn(
            f"scan: at {fault.line}, {fault.cause}, so the step runs as a Python loop; {fault.remedy}", stacklevel=2
        )
    if not ys:
        return carry, rest
    outputs = [_tensors("y", y) for y in (ys[::-1] if reverse else ys)]
    if any(each.keys() != outputs[0].keys() for each in outputs):
        raise ValueError("scan: the step must return y in the same containers every time")
    stacks = [stack([each[path] for each in outputs], dim) for path in outputs[0]]
    if rest is not None:
        stacks = [cat([b, a] if reverse else [a, b], dim) for a, b in zip(stacks, _tensors("y", rest).values())]
    return carry, _filled(ys[0], stacks)


def _no_entries(like: Tensor, source: Tensor | int) -> Tensor:
    empty = like.new_empty(like.shape)
    return empty + source.to(empty) if isinstance(source, Tensor) and empty.is_floating_point() else empty


def _tensors(name: str, tree: Tree) -> dict[str, Tensor]:
    """The tensors by their paths. None stands for nothing."""
    found = {path: x for path, x in leaves_with_paths(tree, name) if x is not None}
    for path, x in found.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"scan: {path} must be a tensor, not {described(x)}")
    return found


def _mapped(function: Callable[[Tree], Tree], tree: Tree) -> Tree:
    return map_leaves(lambda x: None if x is None else function(x), tree)


def _filled(tree: Tree, values: Sequence[Tree]) -> Tree:
    remaining = iter(values)
    return _mapped(lambda _: next(remaining), tree)


def _called(step: Step, carry: Tree, x: Tree) -> tuple[Tree, Tree]:
    before, result = {path: x.shape for path, x in _tensors("carry", carry).items()}, step(carry, x)
    return _checked(before, result)


def _checked(shapes: dict[str, tuple[int, ...]], result: Tree) -> tuple[Tree, Tree]:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"scan: the step must return the pair (carry, y), not {described(result).partition(';')[0]}")
    new = _tensors("carry", result[0])
    if list(new) != list(shapes):
        raise ValueError(
            f"scan: the step takes {', '.join(shapes) or 'no carry'}, but returns {', '.join(new) or 'none'}"
        )
    for path, x in new.items():
        if x.shape != shapes[path]:
            raise ShapeError(f"scan: the step changes the shape of {path} from {shapes[path]} to {x.shape}")
    return result[0], result[1]


def _kinds(tensors: Sequence[Tensor]) -> list[object]:
    return [x._layout.like() for x in tensors]


def _attempted(step: Step, carry: Tree, x: Tree) -> tuple[Tree, Unreplayable | None]:
    """A function that runs this iteration and all later ones. Or else this one's results, and any reason."""
    first, entries = [*_tensors("carry", carry).values()], [*_tensors("x", x).values()]
    modes = mode.recording, mode.compiling, *autocast_state.dtypes.items()
    key = (
        getattr(step, "__code__", type(step)),
        *modes,
        *_kinds(first + entries),
        *(y.requires_grad for y in first + entries),
    )
    if key not in _recordings and len(_recordings) >= _MOST_KEYS:
        _recordings.clear()
    known, roots = _recordings.setdefault(key, _Recordings()), [step, _mapped(lambda _: 0, (carry, x))]
    recorded = next((each for each in known.variants if each.guard.check(roots)), None)
    if recorded is None and known.unsettled:
        return _called(step, carry, x), known.unsettled
    if recorded is None:
        recorded, result, fault = _record(known, roots, carry, x)
        if recorded is None:
            return result, fault
        if len(known.variants) == _MOST_VARIANTS and (name := known.variants[0].guard.difference(roots)):
            warnings.warn(
                f"scan: the step is recorded again and again, since {name} changes; keep it in a tensor", stacklevel=3
            )
        known.variants = [recorded, *known.variants[: _MOST_VARIANTS - 1]]
    elif any(each.needs_ops for each in mode.observers):
        _called(step, carry, x)  # so that `compile` sees what the code reads. The result is not used
    found = recorded.guard.check(roots)
    assert found is not None

    def run(xs: Sequence[Tensor], dim: int, reverse: bool) -> Tree:
        stacks = {value: Stack(x, dim % x.ndim) for value, x in zip(recorded.xs, xs)}
        given = {**stacks, **dict(zip(recorded.captured, found[0])), **recorded.constants}
        axes = [axis_of("scan: stacking y", dim, y.layout.ndim + 1) for y in recorded.body.ys]
        return _filled(recorded.outline, run_loop(recorded.body, first, given, xs[0].shape[dim], reverse, axes))

    return run, None


def _record(
    known: _Recordings, roots: list[Tree], carry: Tree, x: Tree
) -> tuple[_Recorded | None, Tree, Unreplayable | None]:
    """Run one iteration. If it can be recorded it has changed nothing, so that the loop can run it again."""
    step, coverage, tracer = roots[0], known.coverage, Tracer(mode.recording)
    try:
        guard = Guard(Reach(coverage, {"": step, "carry": roots[1]}))
        if (found := guard.check(roots)) is None:
            raise Unreplayable(call_site(), f"{guard.difference(roots)} changes while it is read", "read it outside")
    except Unreplayable as fault:
        known.coverage = Coverage()
        return None, _called(step, carry, x), fault
    reads, captured = guard.reads(roots, found), list(map(tracer.bind, found[0]))
    carry = _mapped(tracer.distinct, carry)
    shapes, entries = _tensors("carry", carry), [*_tensors("x", x).values()]
    old, xs = tuple(map(tracer.value_of, shapes.values())), tuple(map(tracer.bind, entries))
    tracer.fresh.update(x._edge for x in entries)
    tracer.carried.update(x._edge for x in shapes.values())
    forget_traces()  # so that the code of functors runs, and is seen
    with observing(tracer), coverage.taking():
        result = step(carry, x)
    result = _checked({path: x.shape for path, x in shapes.items()}, result)
    first, outputs = [*shapes.values()], [*_tensors("y", result).values()]
    # Code that asks which tensors require grad must get the same answers in each iteration.
    is_curious = tracer.differentiates or coverage.reads(None, "requires_grad")
    is_settled = not is_curious or all(a.requires_grad == b.requires_grad for a, b in zip(first, outputs))
    try:
        if coverage.fault:
            raise coverage.fault
        if coverage.size > guard.size:
            return None, result, None
        if not is_settled or _kinds(first) != _kinds(outputs[: len(first)]):
            known.unsettled = Unreplayable(call_site(), "the carry keeps changing its dtype or device", "convert it")
            return None, result, known.unsettled
        for path, *_ in changes(reads):
            raise Unreplayable(coverage.site_of(path), f"the step changes {path}", "keep that in the carry")
        values = tuple(map(tracer.value_of, outputs))
        tracer.finish([*first, *entries])
    except Unreplayable as fault:
        known.coverage = Coverage() if coverage.fault else coverage
        return None, result, fault
    body = Body.of(old, xs, (), values[: len(old)], values[len(old) :], tuple(tracer.checks))
    return _Recorded(guard, body, [*xs], captured, tracer.constants, _mapped(lambda _: 0, result)), result, None
