"""`Op`, and `apply`: the one place where work on tensors is allocated, run, recorded and observed.

Only `tensor(data)` and similar functions, which bring values in from Python, are not ops.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import FrozenInstanceError, dataclass, fields
from operator import attrgetter
from typing import Any, ClassVar, NoReturn, dataclass_transform

import numpy as np

from ..kernels.kernel import prepared
from ..runtime.arrays import NUMBER_LAYOUTS, Array, Backend, Launch, Layout, make_layout
from ..runtime.checks import DTypeError, InplaceError, ShapeError
from ..runtime.devices import common_backend
from ..runtime.dtypes import FLOATS, bool_
from ..runtime.jobs import Jobs
from .exposure import stamp
from .mode import mode
from .node import Arg, Edge, Kept, Memory, Needs, Saved, new_node
from .operand import MOST_VIEW_STEPS, Operand, Origin, wrap

Inputs = tuple[Layout, ...]
_MOST_PLANS = 1 << 14
_new, _new_tuple = object.__new__, tuple.__new__  # twice as quick as calling a class


@dataclass_transform(frozen_default=True)
class Op:
    """Each subclass is a frozen dataclass of its settings. It allocates no result and remembers nothing of a call.

    It takes tensors and numbers. Pass a number that changes from step to step as an argument, not as a setting.
    """

    #: Whether the results share the memory of the one argument. Such an op defines `view` in the place of `run`.
    is_view = False
    #: Whether it has a result for each argument, which depends on that one alone.
    is_separable = False

    _settings: ClassVar[tuple[str, ...]] = ()  # their names
    _key: ClassVar[attrgetter[object]]
    _name: ClassVar[str]

    def __init_subclass__(cls, eq: bool = True) -> None:
        # Having `dataclass` write these methods for each op would take a quarter of the time of importing minigrad.
        dataclass(init=False, repr=False, eq=False)(cls)
        cls._settings = tuple(field.name for field in fields(cls))  # type: ignore[arg-type]
        cls._key = attrgetter("__class__", *cls._settings)
        cls._name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__.lstrip("_")).lower()
        cls.__eq__, cls.__hash__ = (Op.__eq__, Op.__hash__) if eq else (object.__eq__, object.__hash__)  # type: ignore[method-assign]

    def __init__(self, *values: object, **named: object) -> None:
        self.__dict__.update(zip(self._settings, values), **named)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._key(self) == self._key(other)

    def __hash__(self) -> int:
        return hash(self._key(self))

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise FrozenInstanceError(f"cannot set {name}: an op is immutable")

    def __repr__(self) -> str:
        return f"{type(self).__name__}{tuple(getattr(self, name) for name in self._settings)}"

    @property
    def name(self) -> str:
        """What errors and drawings call it."""
        return self._name

    def infer(self, *inputs: Any) -> Layout | tuple[Layout, ...]:
        """Check the arguments' layouts, and give the result's, or a tuple. It is asked once for equal layouts."""
        raise NotImplementedError

    def run(self, backend: Backend, out: Array, *arrays: Array) -> None:
        """Fill the array `out`, or the tuple of them unless there is just one."""
        raise NotImplementedError

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        """`run` for arrays of these layouts. An op defines this instead if it can do some of its work beforehand."""
        count = len(inputs)
        out = count if len(outputs) == 1 else slice(count, None)
        return backend.selecting(lambda arrays: self.run(backend, arrays[out], *arrays[:count]))

    def can_raise(self, inputs: Inputs) -> bool:
        """Whether it raises for some values, such as an index out of range. A compiled step is then ready to undo."""
        return False

    def view(self, backend: Backend, x: Array) -> Array:
        """The array over the memory of `x`, or a tuple of them."""
        raise NotImplementedError

    def depends(self, result: int, inputs: Inputs) -> Collection[int]:
        """The positions of the arguments that a floating-point result passes its gradient to."""
        return range(len(inputs))

    def keeps(self, needs: Needs, inputs: Inputs) -> Sequence[int]:
        """The positions of the arguments, or `OUT`, that the gradients of the `needs` arguments read."""
        return ()

    def vjp(self, grad: Arg, kept: Kept, needs: Needs, inputs: Inputs) -> Sequence[Arg]:
        """A gradient or None for each argument, made by applying ops, so that it can be differentiated in turn.

        With several results `grad` is a tuple, in which None stands for zeros. `grad` must not be edited.
        """
        raise NotImplementedError

    def __call__(self, *args: Arg) -> Arg:
        return apply(self, args)


class View(Op, eq=False):
    """An op that needs no `infer`, since its results tell their layouts."""

    is_view = True


@dataclass(slots=True)
class Plan:
    """All that an op does for one list of layouts and needs."""

    inputs: Inputs
    needs: Needs
    #: For each result: its number, its layout, how to allocate it (None takes it from `out`), whether it gets an edge.
    results: Sequence[tuple[int, Layout, Callable[[], Array] | None, bool]]
    several: bool
    launch: Launch
    #: What the node keeps; None if no result gets an edge, so that there is no node.
    keeps: Sequence[int] | None


def apply(op: Op, args: Sequence[Arg], out: Sequence[Operand] = ()) -> Arg:
    """Run an op on tensors and numbers. The results are new tensors, over the memory of `out` if that is given.

    On small tensors this function is most of the cost, and every line of it shows.
    """
    if op.is_view:
        return _apply_view(op, args[0])
    recording = mode.recording
    key: list[object] = [op]
    arrays: list[Array] = []
    edges: list[Edge | None] = []
    for arg in args:
        edge = None
        if isinstance(arg, Operand):
            arrays.append(arg._array)
            key.append(arg._layout)
            if recording:
                edge = arg._edge if arg._origin is None else arg._current_edge()
                if edge is not None:
                    key.append(True)
        elif type(arg) in NUMBER_LAYOUTS:
            arrays.append(arg)
            key.append(type(arg))
        else:
            return apply(op, as_operands(op.name, args), out)
        edges.append(edge)
    if out:
        key.append(tuple([x._layout for x in out]))
    plan = prepared.get(tuple(key))
    if plan is None:
        inputs = tuple(map(layout_of_arg, args))
        if True in [x.traced for x in inputs]:
            return mode.tracer(op, args, out)
        for x in (*args, *out):
            if isinstance(x, Operand) and x._layout.batched:
                return x._array.apply(op, args, out)
        for observer in mode.observers:
            observer.preparing(op)
        plan = _plan(op, inputs, tuple([edge is not None for edge in edges]), tuple([x._layout for x in out]))
        if len(prepared) >= _MOST_PLANS:
            prepared.clear()
        prepared[tuple(key)] = plan

    node = None if plan.keeps is None else new_node(op, plan.inputs, plan.needs, edges)
    results = []
    for index, layout, allocate, tracked in plan.results:
        y = _new(Operand._result_class)  # `wrap`, written out
        if allocate is None:
            y._array, y._memory = out[index]._array, out[index]._memory
            y._memory.version += 1
        else:
            y._array = allocate()
            y._memory = Memory()
        y._layout = layout
        y._edge = (node, index) if tracked else None
        y._grad = y._origin = None
        arrays.append(y._array)
        results.append(y)
    launch, observers = plan.launch, mode.observers
    if observers:
        for observer in observers:
            launch = observer.launching(op) or launch
    launch(tuple(arrays))
    if node is not None:
        if plan.several:
            node.results = len(results)
        if plan.keeps:
            node.saved = save(plan.keeps, args, results)
    if observers:
        for observer in observers:
            observer.applied(op, args, results, node)
    return tuple(results) if plan.several else y


def save(positions: Sequence[int], args: Sequence[Arg], results: Sequence[Arg]) -> list[Saved]:
    """What a node keeps of these arguments and results."""
    saved: list[Saved] = []
    for position in positions:
        x = args[position] if position >= 0 else results[~position]
        if isinstance(x, Operand):
            memory = x._memory
            version = stamp(memory, x._array) if memory.exposed else memory.version
            saved.append((position, x._array, x._layout, memory, version))
        else:
            saved.append((position, x, NUMBER_LAYOUTS[type(x)], None, 0))
    return saved


def _apply_view(op: Op, x: Operand) -> Arg:
    source, memory, origin = x._layout, x._memory, x._origin
    if source.traced:
        return mode.tracer(op, (x,), ())
    recording, backend = mode.recording, source.backend or x._backend
    edge = None if not recording else x._edge if origin is None else x._current_edge()
    node = None if edge is None else new_node(op, (source,), (True,), (edge,))
    whole = x._array.first if source.batched else x._array
    viewed = op.view(backend, whole)
    several = type(viewed) is tuple
    # A view knows its base and the steps from there, but not the views in between. A leaf is a base of its own.
    base, steps = (x, ()) if origin is None or (edge and edge[0].op is None) else origin[:2]
    count = steps[3] + 1 if steps else 1
    is_lost = steps is None or several or not recording or (count > MOST_VIEW_STEPS and edge is None)
    steps = None if is_lost else (steps, op, source, count)
    origin, results = _new_tuple(Origin, (base, steps, memory.history)), []
    for index, array in enumerate(viewed if several else (viewed,)):
        writeable = source.writeable and array.size <= whole.size  # more elements must share addresses
        layout = make_layout(array.shape, source.dtype, array.strides, backend, writeable)
        if source.batched:
            array, layout = x._array.around(array, layout)
        results.append(y := wrap(array, layout, memory, None if node is None else (node, index)))
        y._origin = origin
    if node and several:
        node.results = len(results)
    for observer in mode.observers:
        observer.applied(op, (x,), results, node)
    return tuple(results) if several else y


def checked(op: Op, inputs: Inputs, out: Inputs) -> tuple[Inputs, bool]:
    """The layouts of an op's results, which must fit any that are given as `out`, and whether they are a tuple."""
    inferred = op.infer(*inputs)
    outputs = inferred if isinstance(inferred, tuple) else (inferred,)
    for result, destination in zip(outputs, out):
        check_fit(op.name, result, destination)
    return outputs, outputs is inferred


def _plan(op: Op, inputs: Inputs, needs: Needs, out: Inputs) -> Plan:
    outputs, several = checked(op, inputs, out)
    backend, outputs = backend_of_call(op, inputs, outputs), out or outputs
    tracked, keeps = tape_plan(op, inputs, needs, outputs)
    results = [(index, y, None if out else y.allocator(), tracked[index]) for index, y in enumerate(outputs)]
    launch = launch_of(op, backend, inputs, outputs)
    launch = launch.launch if isinstance(launch, Jobs) else launch
    return Plan(inputs, needs, results, several, launch, keeps)


def launch_of(op: Op, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
    """`op.prepare`, shared by plans that differ only in what needs a gradient, and by `compile`."""
    key = op, inputs, outputs
    return prepared.get(key) or prepared.setdefault(key, op.prepare(backend, inputs, outputs))


def results_of(op: Op, inputs: Inputs) -> Inputs:
    """The layouts of an op's results, even if there is just one."""
    return checked(op, inputs, ())[0]


def backend_of_call(op: Op, inputs: Inputs, outputs: Inputs) -> Backend:
    """Where an op runs: with its tensors, or if it takes none with its results."""
    return common_backend(op.name, inputs if any(x.backend for x in inputs) else outputs)


def tape_plan(op: Op, inputs: Inputs, needs: Needs, outputs: Inputs) -> tuple[list[bool], Sequence[int] | None]:
    """Which results get an edge, and what the node keeps, or None if there is none."""
    tracked = [
        any(needs) and y.dtype in FLOATS and any(needs[position] for position in op.depends(index, inputs))
        for index, y in enumerate(outputs)
    ]
    return tracked, op.keeps(needs, inputs) if any(tracked) else None


def per_example(number: Arg) -> Arg:
    """A random key or seed as the running `vmap` calls take it."""
    for level in mode.levels:
        number = level.drawn(number)
    return number


def check_fit(name: str, result: Layout, destination: Layout) -> None:
    """Refuse to overwrite `destination` with a result that it cannot hold."""
    if not destination.writeable:
        raise InplaceError(f"in-place {name}: the tensor is expanded or read-only; edit a .clone()")
    if result.shape != destination.shape:
        raise ShapeError(f"in-place {name}: a result of shape {result.shape} does not fit {destination.shape}")
    if (result.dtype in FLOATS and destination.dtype not in FLOATS) or (destination.dtype == bool_ != result.dtype):
        raise DTypeError(f"in-place {name}: a {result.dtype} result cannot be stored in a {destination.dtype} tensor")


def layout_of_arg(arg: Operand | float) -> Layout:
    """The layout of a tensor or a number."""
    return arg._layout if isinstance(arg, Operand) else NUMBER_LAYOUTS[type(arg)]


def as_operands(name: str, args: Sequence[Arg]) -> list[Arg]:
    """`args` as tensors and Python numbers."""
    operands = []
    for arg in args:
        if isinstance(arg, np.generic):
            arg = arg.item()
        elif hasattr(arg, "strides"):
            # Nothing would tell us of later edits to a bare array, so backward gets a copy.
            arg = Operand._wrap(arg.copy() if mode.recording else arg)
        if not isinstance(arg, Operand) and type(arg) not in NUMBER_LAYOUTS:
            raise TypeError(f"{name}: expected tensors or numbers, got {described(arg)}")
        operands.append(arg)
    return operands


def described(value: object) -> str:
    """The type of something that should have been a tensor, with the remedy."""
    kind = type(value)
    name = kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"
    if isinstance(value, list | tuple | np.ndarray):
        return f"{name}; convert it with minigrad.tensor"
    return f"{name}; convert it with minigrad.from_dlpack" if hasattr(value, "__dlpack__") else name
