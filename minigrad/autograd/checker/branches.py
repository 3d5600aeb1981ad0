"""The branches of a formula: which of them some inputs take, and inputs that take each one."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import ops
from ...engine.mode import Observer, mode, observing
from ...engine.node import Arg, Differentiable, Node
from ...engine.op import layout_of_arg
from ...formula.formula import Formula, Kind, evaluate
from ...formula.primitives import ALONG_ROWS, PRIMITIVES
from ...formula.symbol import Symbol, constant
from ...formula.value import where
from ...kernels.program import in_order
from ...ops.functors.tracing import Part
from ...ops.fused import Fused, fused
from ...runtime.callers import call_site
from ...runtime.checks import ShapeError
from ...runtime.dtypes import float64
from ...tensors.grad_mode import no_grad
from ...tensors.tensor import Tensor
from ..call import Call
from ..grad import as_tuple
from .report import labelled
from .subject import example, host
from .trace import in_function

#: Their comparisons only guard against overflow and rounding, so to a formula that calls them they have no branches.
_SMOOTH = {"gelu", "silu", "mish", "softplus", "logaddexp", "remainder", "floor_divide"}
_BUILT_IN = {getattr(ops, name)._label for name in ops.__all__}
#: Always checked. None is a round number, where kinks like to lie.
_SIZES = np.array([1.3e-6, 1.1e-3, 0.0437, 0.2713, 0.6871, 1.1709, 1.9319, 3.371, 7.193, 13.37, 41.73, 113.3, 1031.7])
_USUAL = np.concatenate([-_SIZES, [0], _SIZES, [-170003.3, 170003.3]])
_GRID = np.concatenate([np.outer([-1, 1], np.geomspace(1e-9, 1e6, 200)).ravel(), _USUAL])
_LARGEST = 1e100  # of an input or a result, so that its square is finite
_MOST_LINES = 48


class Piece(NamedTuple):
    """A stretch of one argument, from the point `low` to `high`, along which the same branches are taken."""

    taken: frozenset[int]
    low: np.ndarray
    high: np.ndarray

    def inside(self) -> np.ndarray:
        """Three points: near each end, and between. On a long stretch they are spread by magnitude."""
        low, high = np.arcsinh([self.low, self.high])
        return np.where(self.low == self.high, self.low, np.sinh(low + np.outer([0.029, 0.47, 0.97], high - low)))


class Branches:
    """An op's formula and its written gradients. Each outcome of each comparison in them is a numbered branch."""

    def __init__(self, op: Fused, args: Sequence[Arg], free: Sequence[int]) -> None:
        """Only the arguments at the positions `free` are varied, and other tensors stand for their first element."""
        self.name, self.args, self.free, self._closed = op.name, args, free, _SMOOTH - {op.name}
        kinds = [Kind(x.shape, x.dtype, x.backend is None) for x in map(layout_of_arg, args)]
        inputs, outputs = evaluate(op.function, kinds)
        forward = in_order(outputs, self._parts)
        pullbacks = [(x, x.primitive.name, x.primitive.pullback) for x in forward if x.primitive]
        written: list[tuple[Symbol, str, Any]] = [each for each in pullbacks if isinstance(each[2], Formula)]
        self.is_users = any(name not in _BUILT_IN for _, name, _ in written)
        self.is_elementwise = not any(x.primitive in ALONG_ROWS for x in forward)
        slopes = [pullback(constant(1.0), x, *x.args) for x, name, pullback in written if name not in self._closed]
        roots = [*outputs, *itertools.chain(*slopes)]
        nodes = in_order(roots, self._parts)
        numbers = [x for x in (*args, *(y.number for y in nodes)) if isinstance(x, int | float)]
        self.numbers = [x for x in numbers if abs(x) < _LARGEST]
        flags = self._conditions(roots, nodes)
        for y in outputs:
            flags[0] &= y._real().abs() < _LARGEST
        used = [x for x in in_order(outputs, lambda x: x.args) if x.primitive is None]  # not one that is only viewed
        everywhere = sum((x.zeros().to(float64) for x in (*used, *outputs)), constant(0.0))
        self.count = len(flags) - 1
        self.op = fused(Formula.between(inputs, tuple(where(x, 1.0, everywhere) for x in flags)), "branches")

    def _parts(self, x: Symbol) -> Sequence[Symbol]:
        return [x.body] if x.body is not None and x.primitive and x.primitive.name not in self._closed else x.args

    def _conditions(self, roots: Sequence[Symbol], nodes: Sequence[Symbol]) -> list[Symbol]:
        """Where a check is possible, then where each branch is taken. A step counts only if no `where` discards it."""
        flags, counts = [constant(True)], dict.fromkeys(map(id, roots), constant(True))
        for x in reversed(nodes):
            here, name = counts[id(x)], x.primitive and x.primitive.name
            masks = [here, here & x.args[0], here & ~x.args[0]] if name == "where" else itertools.repeat(here)
            for part, mask in zip(self._parts(x), masks):
                counts[id(part)] = counts[id(part)] | mask if id(part) in counts else mask
            if name in ("lt", "le", "eq", "ne", "abs"):
                condition = x.args[0] < 0 if name == "abs" else x
                flags += here & condition, here & ~condition
            elif name in ("floor", "rint"):  # far out, the stairs are too fine to be told from a slope
                flags[0] &= (x.args[0].abs() < 1e6) | (~here & (name == "floor"))  # `sign` holds an idle floor
        return flags

    def taken(self, args: Sequence[Arg]) -> set[int]:
        """The branches that any element takes."""
        return {branch for branch, flag in enumerate(self.op(*args)[1:]) if host(flag).any()}

    def pieces(self) -> Iterator[Piece]:
        """The stretches within the domain, along lines through two ordinary points and through each new find."""
        count, seen = len(self.free), set[frozenset[int]]()
        starts = [sign * (0.6871 + 0.2713 * np.arange(count)) for sign in (1, -1)[:count]]
        for start, axis in itertools.islice(((x, axis) for x in starts for axis in range(count)), _MOST_LINES):
            for piece in self._along(start, axis):
                if piece.taken not in seen and count > 1 and (piece.low != piece.high).any():
                    seen.add(piece.taken)
                    starts.append(piece.inside()[0])
                yield piece

    def _along(self, start: np.ndarray, axis: int) -> Iterator[Piece]:
        """Scan one argument. Between neighbours that differ the scan is refined, which also finds narrow pieces."""
        values = np.union1d(_GRID, np.outer([*self.numbers, *start], [-4, -1, 1, 4]))
        values = np.union1d(values, (values[1:] + values[:-1]) / 2)
        for _ in range(8):
            points = np.where(np.arange(len(start)) == axis, values[:, None], start)
            flags = self.flags(points)
            ends = np.flatnonzero((flags[1:] != flags[:-1]).any(1))
            values = np.union1d(values, np.linspace(values[ends[:64]], values[ends[:64] + 1], 17))
        for first, last in zip([0, *(ends + 1)], [*ends, len(points) - 1]):
            if flags[first, 0]:
                yield Piece(frozenset(np.flatnonzero(flags[first, 1:]).tolist()), points[first], points[last])

    def flags(self, points: np.ndarray) -> np.ndarray:
        """For each point, whether it lies in the domain, and then whether it takes each branch."""
        args = [x.flatten()[:1] if isinstance(x, Tensor) else x for x in self.args]
        for position, column in zip(self.free, points.T):
            args[position] = Tensor(column, dtype=float64, device=args[position].device)
        return np.stack([host(flag) != 0 for flag in self.op(*args)], 1)


@no_grad()
def chosen_inputs(functors: Sequence[ops.Functor]) -> list[Tensor]:
    """Inputs for the forms of one functor: small and large values and some from each branch, all within its domain."""
    first = functors[0]
    parameters = inspect.signature(first.forward).parameters.values() if hasattr(first, "forward") else ()
    count = sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
    if not count:
        raise TypeError(f"{first._name}.forward does not name its inputs, so pass some to check it")
    device = next((x.device for x in vars(first).values() if isinstance(x, Tensor)), None)
    try:  # with 0-d inputs, the result has the shape that the functor's own tensors are broadcast to
        shape = as_tuple(first.forward(*[Tensor(0.5, dtype=float64, device=device)] * count))[0].shape
    except (IndexError, ShapeError) as error:
        raise TypeError(f"{first._name} needs inputs of some shape, so pass some to check it") from error

    def tensors(points: np.ndarray) -> list[Tensor]:
        return [Tensor(np.multiply.outer(x, np.ones(shape)), dtype=float64, device=device) for x in points.T]

    rng = np.random.default_rng(0)
    found = [np.stack([rng.permutation(_USUAL) for _ in range(count)], 1) for _ in range(count)]
    seen: set[tuple[Fused, frozenset[int]]] = set()
    for functor in functors:
        args = tensors(found[0])
        binding = functor._settled(args)
        op, extra, _ = binding.taken_from(args, vars(functor))
        branches = Branches(op, [*args, *extra], range(count))
        if not branches.is_elementwise or any(type(x) is Part and x.is_of_an_argument for x in binding.extra):
            raise TypeError(
                f"{first._name} takes a view or reduces along a row, so pass inputs of a shape that suits it"
            )
        for piece in itertools.islice(branches.pieces(), 500):
            if (op, piece.taken) not in seen or (count == 1 and len(found) < 32):
                seen.add((op, piece.taken))
                found.append(piece.inside())
    points = np.unique(np.concatenate(found), axis=0)
    points = points[branches.flags(points)[:, 0]]
    # Finite differences need room around a point: -2 to the power 3 has none.
    for shift in (0, *np.eye(count), *-np.eye(count)):
        results = first(*tensors(points + shift * 1e-9 * np.where(points == 0, 1, points)))
        finite = [np.abs(host(y)) < _LARGEST for y in as_tuple(results)]
        points = points[np.all([each.all(tuple(range(1, each.ndim))) for each in finite], 0)]
    if not len(points):
        raise ValueError(f"found no inputs at which {first._name} is finite; pass some to check it")
    return [x.requires_grad_() for x in tensors(points)]


class Coverage(Observer):
    """Notes the branches taken wherever a user wrote the gradient: in a functor, or inside a `Function`."""

    def __init__(self) -> None:
        self.seen: dict[object, tuple[str, Branches, set[int]]] = {}

    def applied(self, op: Differentiable, args: Sequence[Arg], results: Sequence[Arg], node: Node | None) -> None:
        if not isinstance(op, Fused) or not (op.origin or op.name in PRIMITIVES) or op.name in _SMOOTH:
            return
        inside = in_function() or isinstance(getattr(mode.differentiating, "op", None), Call)
        tensors = {position: x for position, x in enumerate(args) if isinstance(x, Tensor)}
        free = [position for position, x in tensors.items() if x.is_floating_point()]
        # An op in place has overwritten what it was given.
        lost = any(x._memory is results[0]._memory or not x.numel() for x in tensors.values())
        if not (inside or (node and op.origin)) or not free or lost:
            return
        site = call_site()
        key = op, inside and site, *(x for x in args if not isinstance(x, Tensor))
        with observing(instead=True), no_grad():
            branches = Branches(op, [example(x).clone() if isinstance(x, Tensor) else x for x in args], free)
            if branches.is_elementwise and branches.count and (inside or branches.is_users):
                self.seen.setdefault(key, (site.quoted(), branches, set()))[2].update(branches.taken(args))

    @no_grad()
    def gaps(self) -> Iterator[str]:
        """A paragraph for each op with a range of arguments that takes a branch which the inputs did not."""
        for site, branches, taken in self.seen.values():
            ranges = []
            for piece in branches.pieces() if len(taken) < branches.count else ():
                if piece.taken - taken and (piece.low != piece.high).any():
                    taken |= piece.taken
                    ranges.append(f"from {_spelled(piece.low)} to {_spelled(piece.high)}")
            if ranges:
                text = f"the branch of {branches.name} for arguments {', and '.join(ranges)}"
                yield f"{labelled('Not taken', text)}\n{labelled('Called from', site)}"


def _spelled(point: np.ndarray) -> str:
    text = ", ".join(f"{0 if abs(x) < 1e-16 else x * np.inf if abs(x) == 1e6 else x:.5g}" for x in point)
    return text if len(point) == 1 else f"({text})"
