"""`compile`: run a function plainly, record it twice, and from then on replay it.

`census.py` learns which names its code mentions, and `watch.py` follows them to the state that it can read.
`recording.py` and `replay.py` note its ops and what it leaves behind. If two calls from the same state agree,
`passes.py`, `fusing.py`, `gathering.py`, `placing.py` and `schedule.py` turn the ops into native jobs, which
`graphs.py` can capture.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import operator
import sys
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, TypeVar, overload

import numpy as np

from ..engine.mode import mode as thread
from ..engine.mode import observing
from ..engine.op import Op
from ..nn.module import Module
from ..ops.autocast import autocast_state
from ..ops.functors.functor import forget_traces
from ..optim.optimizer import Optimizer
from ..runtime.callers import call_site
from ..tensors.tensor import Tensor
from .capture.census import Census, Unreplayable
from .capture.reach import PLAIN
from .capture.watch import Watch, spelled
from .plan.replay import Recording, Replay

_P = ParamSpec("_P")
_Q = ParamSpec("_Q")
_R = TypeVar("_R")
_M = TypeVar("_M", bound=Module)
_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
#: How many kinds of arguments are remembered, and for each how many states of all else.
_MOST_SIGNATURES, _MOST_STATES = 64, 8
_MOST_NEW_IN_A_ROW, _MOST_WASTED = 16, 4
_FIRST_REST = 32


class _Options(NamedTuple):
    strict: bool
    graphs: bool


class _Arguments:
    """A call's tensors, its other objects, and a key that tells all about it but those objects' state."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []
        self.containers: list[object] = []
        self._parts: list[object] = [thread.recording, *autocast_state.dtypes.items()]
        for name, value in (*enumerate(args), *kwargs.items()):
            self._parts.append(name)
            self._add(value)
        self.key = tuple(self._parts)

    def differing(self, key: Sequence[object]) -> str:
        """The first argument that makes this call's key another."""
        alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(self.key, key))
        names = [part for part, _ in alike if type(part) in (int, str)]
        return f"argument {names[-1]!r}" if names else "grad mode or autocast"

    def have_changed(self) -> bool:
        """Whether the containers among them now hold something else."""
        now = _Arguments(self.args, self.kwargs)
        return now.key != self.key or not all(map(operator.is_, now.tensors, self.tensors))

    def _add(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            self._parts.append(value._layout)
        elif isinstance(value, PLAIN):
            self._parts.append(spelled(value))
        elif isinstance(value, np.ndarray):
            self._parts.append(np.ndarray)
            self.objects.append(value)
        elif (fields := _fields(value)) is not None:
            self._parts.append((type(value), len(fields)))
            self.containers += [] if isinstance(value, tuple) else [value]
            self.objects += [] if type(value) in (tuple, list, dict) else [type(value)]
            for field in fields:
                self._add(field)
        else:
            self.objects.append(value)
            self._parts.append((id(value),))


def _fields(value: Any) -> Sequence[Any] | None:
    """The contents of something that a caller may make anew for each call, such as a batch."""
    if type(value) in (tuple, list):
        return value
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if callable(value) or isinstance(value, Optimizer | types.ModuleType):
        return None
    own = vars(value) if type(value).__dictoffset__ else {}
    if dataclasses.is_dataclass(value):
        own = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)} | own
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values(), *own, *own.values()]
    if isinstance(value, tuple | list):
        return [*value, *own, *own.values()]
    is_data = all(isinstance(x, (Tensor, tuple, list, dict, *PLAIN)) for x in own.values())
    return [*own, *own.values()] if is_data and any(isinstance(x, Tensor) for x in own.values()) else None


@dataclasses.dataclass
class _State:
    """One state of what the function can read: at first with a recording, and then with the replay."""

    watch: Watch
    first: Recording | None = None
    replay: Replay | None = None


@dataclasses.dataclass
class _Signature:
    """All that is known for one key of arguments."""

    objects: list[Any]  # so that their identities stay theirs
    states: list[_State] = dataclasses.field(default_factory=list)
    #: Since the last success: the recordings that could not be replayed, and those whose state never came again.
    failures: int = 0
    wasted: int = 0
    #: How many calls are to run plainly before the next try.
    rest: int = 0


class _Replayed(Op):
    """What observers are shown for a replay."""

    label: str

    @property
    def name(self) -> str:
        return self.label


class _Engine:
    """Decides for each call whether to replay it, to record it or just to make it."""

    def __init__(self, function: Callable[..., Any], roots: Sequence[Any] = (), *, options: _Options) -> None:
        self.function, self.roots, self.options = function, list(roots), options
        self.census = Census()
        self.signatures: dict[tuple[object, ...], _Signature] = {}
        self.new_in_a_row = 0
        self.warned: set[str] = set()

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], numbers: Sequence[Any] = ()) -> Any:
        """`function(*args, *numbers, **kwargs)`, where the numbers may change without a new recording."""
        observers = thread.observers  # such as anomaly mode, or the recorder of an enclosing function
        if thread.levels or (observers and any(observer.needs_ops for observer in observers)):
            return self.function(*args, *numbers, **kwargs)
        arguments = _Arguments(args, kwargs)
        signature = self.signatures.pop(arguments.key, None) or self._new_signature(arguments)
        self.signatures[arguments.key] = signature
        found = None
        for state in signature.states:
            tensors = state.watch.inputs(arguments.tensors)
            if tensors is not None:
                if state is not signature.states[0]:
                    signature.states = [state, *(other for other in signature.states if other is not state)]
                if state.replay is not None and state.replay.accepts(tensors):
                    self.new_in_a_row = 0
                    replay = functools.partial(self._observed, state.replay) if observers else state.replay
                    return replay(tensors, numbers, arguments.containers)
                found = state
                del tensors
                break
        if signature.rest > 0 or (found and found.replay):
            signature.rest -= 1
            return self.function(*args, *numbers, **kwargs)
        return self._record(signature, found, arguments, numbers)

    def _observed(self, replay: Replay, tensors: list[Tensor], *rest: Sequence[Any]) -> Any:
        op = _Replayed(f"compiled {getattr(self.function, '__name__', 'function')}")
        for observer in thread.observers:
            observer.launching(op)
        result = replay(tensors, *rest)
        for observer in thread.observers:
            observer.applied(op, (), tensors[replay.inputs :], result.grad_fn if isinstance(result, Tensor) else None)
        return result

    def _new_signature(self, arguments: _Arguments) -> _Signature:
        self.new_in_a_row += 1
        is_full = len(self.signatures) >= _MOST_SIGNATURES
        oldest = self.signatures.pop(next(iter(self.signatures))).states if is_full else []
        if self.new_in_a_row >= _MOST_NEW_IN_A_ROW or (is_full and not any(state.replay for state in oldest)):
            what = f"the shapes, Python values or objects of {arguments.differing(next(reversed(self.signatures)))}"
            self._thrashes(what, "pad to a few shapes, pass numbers as tensors, and leave out what is not read")
        # Arguments that never come again should cost nothing.
        return _Signature(arguments.objects, rest=int(self.census.size > 0))

    def _record(
        self, signature: _Signature, state: _State | None, arguments: _Arguments, numbers: Sequence[Any]
    ) -> Any:
        """Make the call. If `state` has a recording that this one agrees with, the next call is a replay."""
        self.new_in_a_row, known = 0, self.census.size
        plain = functools.partial(self.function, *arguments.args, *numbers, **arguments.kwargs)
        try:
            watch = state.watch if state else self._watch(arguments)
        except Unreplayable as fault:
            self._fail(signature, fault)
            return plain()
        call = Recording(watch, watch.inputs(arguments.tensors) or [], numbers, self.options.strict)
        forget_traces()  # so that the code of functors runs, and is seen
        with observing(call.recorder), self.census.taking():
            result = plain()
        signature.states = [other for other in signature.states if other is not state]
        if self.census.size > known:  # code has run that the watch did not allow for
            return result
        try:
            if arguments.have_changed():
                call.recorder.refuse(
                    "the call changes grad mode, or the shape or the items of an argument",
                    "use a with block, or return a new one",
                )
            call.finish(result, self.census, arguments.containers)
            if state is None:
                self._remember(signature, _State(watch, first=call))
            elif state.first is not None:
                state.first.compare(call)
                signature.failures = signature.wasted = 0
                self._remember(signature, _State(watch, replay=self._planned(call)))
        except Unreplayable as fault:
            # A tensor from a cache, say. If it is the same one each time, the next recording will do.
            strangers = [] if signature.failures else call.recorder.strangers
            self.roots += strangers
            self._fail(signature, fault, tolerated=bool(strangers) or (state is None and not signature.failures))
        return result

    def _planned(self, call: Recording) -> Replay:
        op = _Replayed("plan")
        for observer in thread.observers:
            observer.preparing(op)
        replay = Replay(call, functools.partial(_Engine, options=self.options), self.options.graphs)
        for observer in thread.observers:
            observer.applied(op, (), (), None)
        return replay

    def _watch(self, arguments: _Arguments) -> Watch:
        if any(isinstance(x, np.ndarray) for x in arguments.objects):
            raise Unreplayable(call_site(), "an argument is a NumPy array", "pass minigrad.from_numpy(array)")
        return Watch(self.census, [self.function, tuple(self.roots), *arguments.objects], arguments.tensors)

    def _remember(self, signature: _Signature, state: _State) -> None:
        signature.states = [state, *signature.states]
        if len(signature.states) > _MOST_STATES:
            signature.wasted += signature.states.pop().replay is None
        if signature.wasted >= _MOST_WASTED:
            name = (
                signature.states[1].watch.difference()
                or "the kinds of its tensors, or the distance between views of one"
            )
            self._thrashes(name, "keep it in a tensor, or read it outside the function")
            signature.states, signature.wasted = [each for each in signature.states if each.replay], 0
            self._rest(signature)

    def _fail(self, signature: _Signature, fault: Unreplayable, tolerated: bool = False) -> None:
        """One call that cannot be replayed may have been a first of its kind, such as one that fills a cache."""
        if tolerated:
            signature.failures += 1
            return
        if self.options.strict:
            raise fault
        self._rest(signature)
        self._warn("cannot be replayed", f"{fault}. The function runs uncompiled.")

    def _rest(self, signature: _Signature) -> None:
        signature.rest = _FIRST_REST << min(signature.failures, 8)
        signature.failures += 1

    def _thrashes(self, what: str, remedy: str) -> None:
        line = call_site()
        self._warn(
            "thrashes",
            f"compile: the function called at {line} is seldom replayed, because of changes to {what}; {remedy}",
        )

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self.warned:
            self.warned.add(kind)
            warnings.warn(message, stacklevel=2)


class Compiled(Generic[_P, _R]):
    """What `compile` makes of a function."""

    def __init__(self, function: Callable[_P, _R], options: _Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._replays = _Engine(function, options=options)

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return self._replays(args, kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Compiled[Concatenate[Any, _Q], _R], instance: object, owner: type | None = None
    ) -> Callable[_Q, _R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        # As a decorator it has taken the function's name, so it must be pickled by that name itself.
        name = getattr(self, "__qualname__", "")
        is_named = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_named else (Compiled, (self._replays.function, self._replays.options))

    def _explain(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """The plan for these arguments, or without any the one that was used last."""
        signatures = self._replays.signatures
        chosen = [signatures.get(_Arguments(args, kwargs).key)] if args or kwargs else [*signatures.values()][::-1]
        for replay in (state.replay for signature in chosen if signature for state in signature.states):
            if replay is not None:
                return replay.schedule.describe()
        raise RuntimeError("explain: the function has no plan for such arguments yet; call it three times first")


def _compiled_module(module: _M, options: _Options) -> _M:
    """An object of the module's class that shares all its attributes, and whose `forward` is compiled."""
    kind = type(module)

    def reduce(self: Module, protocol: int) -> Any:
        return _compiled_module, (module, options)

    def forward(*args: Any, **kwargs: Any) -> Any:
        return module.forward(*args, **kwargs)

    def replace(self: Module, other: Callable[..., Any]) -> None:
        type(self).forward = staticmethod(other)

    compiled = Compiled(forward, options)
    members = {
        "forward": property(lambda self: compiled, replace),  # so that a `forward` among the attributes cannot hide it
        "__new__": lambda cls, *args, **kwargs: kind(*args, **kwargs),  # as in `type(model)(config)`
        "_orig_mod": property(lambda self: module),
        "__reduce_ex__": reduce,
        "__deepcopy__": lambda self, memo: _compiled_module(copy.deepcopy(module, memo), options),
        "__module__": kind.__module__,
    }
    twin = object.__new__(type(kind)(kind.__name__, (kind,), members))  # type: ignore[misc]
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


@overload
def compile(
    model: _M, *, fullgraph: bool = ..., dynamic: bool | None = ..., mode: str | None = ..., disable: bool = ...
) -> _M: ...
@overload
def compile(
    model: Callable[_P, _R],
    *,
    fullgraph: bool = ...,
    dynamic: bool | None = ...,
    mode: str | None = ...,
    disable: bool = ...,
) -> Callable[_P, _R]: ...
@overload
def compile(
    model: None = None,
    *,
    fullgraph: bool = ...,
    dynamic: bool | None = ...,
    mode: str | None = ...,
    disable: bool = ...,
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...
def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    mode: str | None = None,
    disable: bool = False,
) -> Any:
    """A function or module that gives what `model` gives, and from its fourth call on does so without Python.

    What cannot be replayed runs plainly with a warning, or raises if `fullgraph` is set. Each shape gets a plan of its
    own whatever `dynamic` says, and the only `mode` that differs is "reduce-overhead": on a GPU it makes a CUDA graph.
    """
    if mode not in _MODES:
        raise ValueError(f"compile: mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}")
    if model is None:
        return functools.partial(compile, fullgraph=fullgraph, dynamic=dynamic, mode=mode, disable=disable)
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"compile: expected a function or a module, got {model!r}")
    if disable:
        return model
    options = _Options(strict=fullgraph, graphs=mode == "reduce-overhead")
    return _compiled_module(model, options) if isinstance(model, Module) else Compiled(model, options)
