"""The base class of formulas that compile to kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from types import CodeType
from typing import ClassVar, NamedTuple

from ...engine.guards.coverage import Coverage
from ...engine.guards.guard import Guard
from ...engine.guards.reach import Reach
from ...engine.guards.reads import changes
from ...engine.guards.rules import Unreplayable, is_plain, spelled
from ...engine.mode import mode, observing
from ...engine.node import Arg
from ...engine.op import apply, as_operands, layout_of_arg
from ...engine.operand import Operand
from ...engine.random import default_generator
from ...formula.formula import Kind
from ...formula.symbol import Symbol
from ...formula.value import V
from ...runtime.arrays import Layout
from ...runtime.checks import InplaceError
from ...runtime.dtypes import HALVES, OF_NUMBER
from ..autocast import autocast_state
from ..inplace import edit
from ..shape import reshape
from .tracing import Binding, Trace

_FORMS = {"x": "use_x", "out": "use_out", "x_and_out": "use_x_and_out"}
_PARTIALS = ("dx", "dy")
_NEVER_CALLED = ("backward", "vjp", "jvp", "vmap", "setup_context", "dz")
_SCALARS = {type(None), bool, int, float, str}
_MOST_KEYS, _MOST_VARIANTS = 4096, 8


class _Variant(NamedTuple):
    """The trace for each signature, which holds for as long as the guard passes."""

    guard: Guard
    has_users_code: bool
    has_numbers: bool
    bindings: dict[tuple[object, ...], Binding]


@dataclass(slots=True)
class _Traces:
    """The traces of one functor."""

    #: None if every call must be traced.
    coverage: Coverage | None = field(default_factory=lambda: Coverage(["forward", *_FORMS.values(), *_PARTIALS]))
    variants: list[_Variant] = field(default_factory=list)
    #: False once the code has failed with stand-ins for the functor's own tensors.
    takes_stand_ins: bool = True


_traces: dict[tuple[object, ...], _Traces] = {}


class Functor:
    """The base class of a formula with its derivative. Calling one runs one kernel forward and one backward.

    Define `forward`. It may use elementwise maths, other functors, broadcasting, reductions along the last dimension,
    and `size`, `isinstance` and `is_tensor`. It may take views of its inputs, which happens before the kernel runs. It
    cannot branch on a tensor's values; use `where`. For a formula with parameters, subclass `minigrad.nn.Functor`.

    The gradient is derived from `forward`, unless you write it. For one input, define any of `use_x(x)`, `use_out(out)`
    and `use_x_and_out(x, out)`, the three gradient forms. For two inputs, define `dx(x, y)` or `dy(x, y)`, and a
    missing one is derived. Each returns the derivative, not yet multiplied by the upstream gradient. A method that
    would never run is an error: `backward`, for example, or `dx` without exactly two inputs.

    Example:
        >>> class Cube(mg.ops.Functor):
        ...     def forward(self, x):
        ...         return x * x * x
        ...     def use_x(self, x):
        ...         return 3 * x * x
        >>> x = mg.tensor([1.0, 2.0], requires_grad=True)
        >>> Cube()(x).sum().backward()
        >>> x.grad
        tensor([ 3., 12.])
        >>> mg.autograd.gradcheck(Cube())
        True
    """

    #: The formula. It takes as many inputs as the subclass likes.
    forward: Callable[..., Arg]
    #: What the tape keeps, and so which form runs: "x", "out" or "x_and_out". None chooses for you.
    saves: str | None = None
    _label: ClassVar[str] = "Functor"

    def __init_subclass__(cls, name: str = "", **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        cls._label = name or cls.__name__
        if unused := [method for method in _NEVER_CALLED if callable(getattr(cls, method, None))]:
            raise TypeError(
                f"{cls.__name__} defines {unused[0]}, which a functor would never call. Define use_x or use_out, "
                "dx and dy, or only forward; for a backward of your own, subclass autograd.Function"
            )
        # A derivative that was written for another `forward` is not this one's.
        for method in (*_FORMS.values(), *_PARTIALS):
            writer = next(each for each in cls.__mro__ if method in vars(each))
            if writer is not cls and getattr(writer, "forward", None) not in (None, getattr(cls, "forward", None)):
                setattr(cls, method, vars(Functor)[method])

    def use_x(self, x: Arg) -> Arg:
        """dy/dx from the input."""
        return self.use_out(self.forward(x)) if "out" in self.forms() else _Slope(self, "x")(x)

    def use_out(self, out: Arg) -> Arg:
        """dy/dx from the output."""
        raise NotImplementedError(f"{self._name} has no use_out: {self._why_no_use_out()}")

    def use_x_and_out(self, x: Arg, out: Arg) -> Arg:
        """dy/dx from the input and the output."""
        return self.use_x(x)

    def dx(self, x: Arg, y: Arg) -> Arg:
        """The derivative with respect to the first of two inputs."""
        return _Slope(self, "x")(x, y)

    def dy(self, x: Arg, y: Arg) -> Arg:
        """The derivative with respect to the second of two inputs."""
        return _Slope(self, "y")(x, y)

    def forms(self) -> tuple[str, ...]:
        """The gradient forms that this functor defines, from "x", "out" and "x_and_out"."""
        forms = [form for form, method in _FORMS.items() if method in self._written()]
        return tuple(form for form in forms if form != "out" or self._ambiguity() is None)

    def __call__(self, x: V, *others: Arg, inplace: bool = False) -> V:
        """Apply the formula. With `inplace=True` the result overwrites `x`, which needs `use_out`."""
        args: Sequence[Arg] = (x, *others)
        if inplace:
            if others or "out" not in self.forms():
                reason = "it has several inputs" if others else self._why_no_use_out()
                raise InplaceError(f"{self._name} cannot run with inplace=True: {reason}")
            if not isinstance(x, Operand):
                raise TypeError(f"{self._name}: inplace=True needs a tensor, not {type(x).__name__}")
        checking = mode.checking
        if checking and checking.holds and not (inplace or self._written()):  # the check must see each `detach`
            return self.forward(*args)
        signature: list[object] = [inplace, mode.recording, mode.compiling, checking, *autocast_state.dtypes.items()]
        for arg in args:
            signature.append(type(arg))
            if isinstance(arg, Operand):
                signature.append(arg._layout)
            elif type(arg) not in OF_NUMBER:
                return self._on_arrays(args, inplace)
        binding = self._bind(args, inplace, signature)
        op, extra, dropped = binding.taken_from(args, vars(self)) if binding.extra else binding
        if inplace:
            return edit(x, op, *extra)  # type: ignore[type-var]
        results = apply(op, (*args, *extra) if extra else args)
        if not dropped:
            return results
        if not isinstance(results, tuple):
            return reshape(results, results.shape[:-1])
        return tuple(reshape(y, y.shape[:-1]) if i in dropped else y for i, y in enumerate(results))  # type: ignore[return-value]

    def _on_arrays(self, args: Sequence[Arg], inplace: bool) -> Arg:
        """Arrays count as tensors beside tensors, and alone they give an array."""
        result = self(*as_operands(self._name, args), inplace=inplace)
        return (
            result._array if isinstance(result, Operand) and not any(isinstance(x, Operand) for x in args) else result
        )

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"

    # Which gradient runs

    @property
    def _name(self) -> str:
        return self._label

    @property
    def _origin(self) -> type | CodeType:
        return type(self)

    def _written(self) -> set[str]:
        """The gradient methods of this object or else of the nearest class that has any, which overrules its bases."""
        methods = {*_FORMS.values(), *_PARTIALS}
        nearest = next(vars(each) for each in (self, *type(self).__mro__) if vars(each).keys() & methods)
        return {method for method in nearest.keys() & methods if nearest[method] is not vars(Functor)[method]}

    def _ambiguity(self) -> str | None:
        """Why, with these settings, the output is known not to determine the gradient."""
        return None

    def _why_no_use_out(self) -> str:
        return self._ambiguity() or "its gradient needs the input; define use_out if the output determines it"

    def _form(self, rounded: bool) -> str | None:
        """The form that runs, or None to derive the gradient. A `rounded` output tells the slope less well."""
        if self.saves is not None and self.saves not in _FORMS:
            raise ValueError(f"{self._name}.saves is {self.saves!r}; it must be 'x', 'out' or 'x_and_out'")
        forms = self.forms()
        # An inherited preference lapses where a setting or a subclass has taken that form away.
        chosen = "saves" in vars(self) or ("saves" in vars(type(self)) and self._ambiguity() is None)
        if self.saves in forms or (chosen and self.saves is not None and (forms or self.saves != "x")):
            return self.saves
        ranked = ("x", "out", "x_and_out") if rounded else ("out", "x", "x_and_out")
        return next((form for form in ranked if form in forms), None)

    def _slopes(self, args: Sequence[Operand], out: Operand, form: str | None) -> Sequence[Arg]:
        if form is None:
            slopes = [self.dx(*args), self.dy(*args)]
        elif len(args) != 1:
            raise TypeError(f"{self._name} defines {_FORMS[form]}, so it takes one input, not {len(args)}")
        else:
            slopes = [getattr(self, _FORMS[form])(*{"x": args, "out": [out], "x_and_out": [*args, out]}[form])]
        if any(slope is None for slope in slopes):
            raise TypeError(f"the gradient forms of {self._name} do not give a derivative for each of its inputs")
        return slopes

    # Tracing

    def _bind(self, args: Sequence[Arg], inplace: bool, signature: Sequence[object]) -> Binding:
        """The op for these arguments. The formula is traced again only if something that it can read has changed."""
        key, signature = (type(self), *map(_outline, vars(self).values())), tuple(signature)
        traces = _traces.get(key)
        if traces is None:
            if len(_traces) >= _MOST_KEYS:
                _traces.clear()
            traces = _traces[key] = _Traces()
        if traces.coverage is None or (traces.coverage.size and _reads_attributes(traces.coverage, args)):
            return self._trace_always(traces, args, inplace)
        for variant in traces.variants:
            if variant.guard.check([self]):
                return variant.bindings.get(signature) or self._trace_and_keep(
                    traces, variant, signature, args, inplace
                )
        return self._trace_and_keep(traces, None, signature, args, inplace)

    def _settled(self, args: Sequence[Arg]) -> Binding:
        """The op that calls with such arguments come to use, after the first."""
        signature = [mode.checking, *[(type(x), layout_of_arg(x)) for x in args]]
        self._bind(args, False, signature)
        return self._bind(args, False, signature)

    def _reach(self, traces: _Traces) -> Reach | None:
        try:
            return None if traces.coverage is None else Reach(traces.coverage, {"self": self})
        except Unreplayable:
            traces.coverage = None
            return None

    def _trace_and_keep(
        self, traces: _Traces, known: _Variant | None, signature: tuple[object, ...], args: Sequence[Arg], inplace: bool
    ) -> Binding:
        """A user's code is traced twice: first to learn what it reads, and then with that under watch."""
        kinds = tuple((Kind.of(x.shape, x.dtype), x.backend, x.traced) if type(x) is Layout else x for x in signature)
        if known and kinds in known.bindings and len(known.bindings) < _MOST_KEYS:
            return known.bindings.setdefault(signature, known.bindings[kinds])
        trace, coverage, roots, variant = Trace(self._name, args), traces.coverage, [self], known
        assert coverage is not None
        if variant is None or variant.guard.size != coverage.size:
            if (reach := self._reach(traces)) is None:
                return self._trace_always(traces, args, inplace)
            variant = _Variant(Guard(reach), reach.has_users_code(), bool(reach.numbers()), {})
        found = variant.guard.check(roots)
        reads = variant.guard.reads(roots, found) if found and variant.has_users_code else []
        is_watched = bool(coverage.size) or not variant.has_users_code

        def has_numbers() -> bool:
            if coverage.size == variant.guard.size:
                return variant.has_numbers
            return (now := self._reach(traces)) is None or bool(now.numbers())

        trace.has_numbers = has_numbers
        with coverage.taking() if variant.has_users_code else nullcontext():
            binding = self._trace_copy(traces, trace, args, inplace)
        if binding is None or coverage.fault or (is_watched and (not trace.repeatable or any(changes(reads)))):
            traces.coverage = None
        elif is_watched and coverage.size == variant.guard.size:
            if variant is not known:
                traces.variants = [variant, *traces.variants[: _MOST_VARIANTS - 1]]
            if len(variant.bindings) >= _MOST_KEYS:
                variant.bindings.clear()
            variant.bindings[signature] = binding
            if not variant.has_users_code and self._written() and _SCALARS.issuperset(map(type, vars(self).values())):
                variant.bindings[kinds] = binding  # a built-in activation never asks for a size
        return binding or self._trace_always(traces, args, inplace)

    def _trace_always(self, traces: _Traces, args: Sequence[Arg], inplace: bool) -> Binding:
        """A trace that is not kept. It gives the same ops as one that is, as `checkpoint` demands."""
        binding = self._trace_copy(traces, Trace(self._name, args), args, inplace)
        return binding or self._trace(Trace(self._name, args), args, inplace)

    def _trace_copy(self, traces: _Traces, trace: Trace, args: Sequence[Arg], inplace: bool) -> Binding | None:
        """Trace a copy whose own tensors are stand-ins too. None if that fails, as for `self.weight.item()`."""
        attributes = vars(self) if traces.takes_stand_ins else {}
        own = {name: trace.input(x, name) for name, x in attributes.items() if isinstance(x, Operand)}
        if not own:
            return self._trace(trace, args, inplace)
        functor, random_state = object.__new__(type(self)), dict(vars(default_generator))
        vars(functor).update(before := vars(self) | own)
        with suppress(Exception):
            binding = functor._trace(trace, args, inplace)
            with observing(instead=True):
                extra = binding.taken_from(args, vars(self)).extra
            binding.op.infer(*map(layout_of_arg, (*args, *extra)))
            if [*map(id, vars(functor).values())] == [*map(id, before.values())]:  # a change is lost with the copy
                return binding
        vars(default_generator).update(random_state)
        traces.takes_stand_ins = False
        return None

    def _trace(self, trace: Trace, args: Sequence[Arg], inplace: bool) -> Binding:
        if not hasattr(self, "forward"):
            raise TypeError(f"{self._name} must define forward")
        first, written = layout_of_arg(args[0]), None
        binary = not self._written().isdisjoint(_PARTIALS)
        if binary and len(args) != 2:
            raise TypeError(f"{self._name} defines dx or dy, so it takes two inputs, not {len(args)}")
        form = None if binary else "out" if inplace else self._form(first.dtype in HALVES and not first.traced)
        with trace.running():
            xs = [trace.input(arg) for arg in args]
            returned = trace.results(self.forward(*xs), xs)
            if binary or form:
                if isinstance(returned, tuple):
                    raise TypeError(
                        f"{self._name} has several results, so its gradient can only be derived from forward"
                    )
                out = trace.stand_in(Symbol(returned.shape, returned.dtype))
                written = trace.symbol(out), [trace.symbol(slope) for slope in self._slopes(xs, out, form)]
        return trace.bind(returned, written, form in ("out", "x_and_out"), self._origin)


class _Slope(Functor):
    """The derivative of another functor by its input "x" or "y", derived from its `forward`."""

    def __init__(self, functor: Functor, by: str) -> None:
        self.functor, self.by = functor, by

    @property
    def _name(self) -> str:
        return f"the slope of {self.functor._name}"

    def forward(self, *args: Operand) -> Operand:
        return args[0]._array.trace.slope(self.functor.forward, args, "xy".index(self.by))


def _outline(value: object) -> object:
    """Enough of an attribute to keep the traces of different functors apart. It is the guards that make them safe."""
    if type(value) in _SCALARS:
        return type(value), value
    if isinstance(value, Operand):
        return value._layout
    if isinstance(value, Functor):
        return type(value), *(x if type(x) in _SCALARS else type(x) for x in vars(value).values())
    return tuple(map(_outline, value)) if type(value) is tuple else spelled(value) if is_plain(value) else id(value)


def _reads_attributes(coverage: Coverage, args: Sequence[Arg]) -> bool:
    """Whether a formula may read an attribute that was set on one of its arguments, which no guard compares."""
    names = [name for x in args if isinstance(x, Operand) for name in vars(x)]
    return bool(names) and (coverage.reflects or any(coverage.reads(None, name, True) for name in names))


def forget_traces() -> None:
    """Have the code of each user's formula run again when it is next called."""
    for traces in list(_traces.values()):
        for variant in traces.variants if traces.coverage and traces.coverage.size else ():
            variant.bindings.clear()


def setting(name: str, value: Arg) -> float:
    """A built-in's fixed number."""
    if isinstance(value, Operand) and (value._layout.traced or value.requires_grad):
        raise TypeError(f"{name} is a fixed number and would get no gradient; to learn it, use prelu or mg.fuse")
    return float(value)
