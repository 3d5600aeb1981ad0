"""The base class of formulas that compile to kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from ..backend.dtypes import FLOATS, HALVES, OF_NUMBER, DType, float32
from .op import Applicable, InplaceError, Op, Operand

if TYPE_CHECKING:
    from .value import Value

_T = TypeVar("_T")
_FORMS = {"x": "use_x", "out": "use_out", "x_and_out": "use_x_and_out"}
_MOST_BINDINGS = 4096
_bindings: dict[tuple[Any, ...], tuple[Op, Sequence[Any]]] = {}


class Functor(Applicable):
    """A formula with its derivative. Calling it runs one kernel forward and one backward.

    Define `forward`, with a tensor's own operators and methods. For one input, add any of `use_x`,
    `use_out` and `use_x_and_out`; for two, `dx` and `dy`. Each returns the derivative, not yet multiplied
    by the upstream gradient. Without them the gradient is derived from `forward`.
    """

    #: The formula. It takes as many inputs as the subclass likes.
    forward: Callable[..., Any]
    #: What the tape keeps, and so which form runs: "x", "out" or "x_and_out". None chooses for you.
    saves: str | None = None

    # Facts about a built-in that let it be traced as one node, without running its `forward`.
    _built_in: ClassVar[bool] = False
    _primitive: ClassVar[str | None] = None  # its name in the kernel language
    _takes_integers: ClassVar[bool] = False  # whether integers give integers, not float32
    _reduces: ClassVar[bool] = False  # whether it gives one value for each row
    _several: ClassVar[bool] = False  # whether `forward` returns a tuple
    _random: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls._built_in = cls.__module__.startswith("minigrad.")

    def use_x(self, x: Value) -> Any:
        """dy/dx from the input."""
        if self._defines("use_out"):
            return self.use_out(self.forward(x))
        from .tracing import derived_slope

        return derived_slope(self, x)

    def use_out(self, out: Value) -> Any:
        """dy/dx from the output."""
        raise NotImplementedError(f"{self._name} has no use_out: {self._why_no_use_out()}")

    def use_x_and_out(self, x: Value, out: Value) -> Any:
        """dy/dx from the input and the output."""
        return self.use_x(x)

    def forms(self) -> tuple[str, ...]:
        """The gradient forms that this functor defines, named as in `saves`."""
        forms = [form for form, method in _FORMS.items() if self._defines(method)]
        return tuple(form for form in forms if form != "out" or self._why_no_use_out() is None)

    def __call__(self, x: _T, *others: Any, inplace: bool = False) -> _T:  # type: ignore[override]
        """Apply the formula. With `inplace=True` the result overwrites `x`, which needs `use_out`."""
        if inplace:
            if others or "out" not in self.forms():
                reason = "it has several inputs" if others else self._why_no_use_out()
                raise InplaceError(f"{self._name} cannot run with inplace=True: {reason}")
            if not isinstance(x, Operand):
                raise TypeError(f"{self._name}: inplace=True needs a tensor, not {type(x).__name__}")
            return x._edit(self)
        args = (x, *others)
        return x._apply(self, args) if isinstance(x, Operand) else Applicable.__call__(self, *args)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"

    def _why_no_use_out(self) -> str | None:
        """Why the output does not give the gradient, or None if it does."""
        if self._defines("use_out"):
            return None
        return "its gradient needs the input; define use_out if the output determines it"

    def _defines(self, method: str) -> bool:
        """Whether a subclass wrote `method`. Replacing any of a built-in's formulas drops its gradients."""
        replaced = False
        for cls in type(self).__mro__:
            if cls is Functor or (replaced and getattr(cls, "_built_in", False) and "forward" in vars(cls)):
                break
            if method in vars(cls):
                return True
            replaced |= not getattr(cls, "_built_in", False) and bool(vars(cls).keys() & {"forward", *_FORMS.values()})
        return False

    def _form(self, dtype: DType) -> str | None:
        """The form that runs for inputs of `dtype`, or None to derive the gradient."""
        if self.saves is not None and self.saves not in _FORMS:
            raise ValueError(f"{self._name}.saves is {self.saves!r}; it must be 'x', 'out' or 'x_and_out'")
        forms = self.forms()
        # A built-in's preference lapses where a setting or a subclass has taken that form away.
        chosen = "saves" in vars(self) or (not self._built_in and self._defines("saves"))
        if self.saves in forms or (forms and self.saves is not None and chosen):
            return self.saves
        # An output rounded to a half no longer tells the slope to the last place.
        ranked = ("x", "out", "x_and_out") if dtype in HALVES else ("out", "x", "x_and_out")
        return next((form for form in ranked if form in forms), None)

    def _slopes(self, args: Sequence[Any], out: Any, form: str | None) -> Sequence[Any] | None:
        """The derivative by each argument, or None to derive them from `forward`."""
        if len(args) == 2 and (self._defines("dx") or self._defines("dy")):
            if not (self._defines("dx") and self._defines("dy")):
                raise TypeError(f"{self._name} must define both dx and dy, or neither")
            return [getattr(self, method)(*args) for method in ("dx", "dy")]
        if form is None:
            return None
        if len(args) != 1:
            raise TypeError(f"{self._name} defines {_FORMS[form]}, so it takes one input, not {len(args)}")
        return [getattr(self, _FORMS[form])(*{"x": args, "out": [out], "x_and_out": [*args, out]}[form])]

    def _pullback(self, grad: Any, args: Sequence[Any], out: Any) -> Sequence[Any] | None:
        """For a built-in whose gradient is no product with a slope: the gradient of each argument."""
        return None

    def _result_dtype(self, promoted: DType, args: Sequence[Any]) -> DType:
        return promoted if self._takes_integers or promoted in FLOATS else float32

    def _identity(self) -> tuple[Any, ...] | None:
        """What decides the code of a built-in whose attributes are only switches; else None."""
        settings = tuple(vars(self).values())
        if self._built_in and all(type(setting) in (str, bool) for setting in settings):
            return type(self), *settings
        return None

    def _bind(self, arrays: Sequence[Any], writes: int = 0) -> tuple[Op, Sequence[Any]]:
        key: tuple[Any, ...] | None = None
        # A user's formula may read anything, a global say, so it is traced at every call.
        if self._built_in:
            key = (type(self), writes, *self.__dict__.values()) if self.__dict__ else (type(self), writes)
            for array in arrays:
                key += (type(array),) if type(array) in OF_NUMBER else (array.shape, array.dtype)
            binding = _bindings.get(key)
            if binding is not None:
                return binding
        # Imported here because tracing is itself written with functors.
        from .tracing import bind

        binding = bind(self, arrays, writes)
        if key is not None:
            if len(_bindings) >= _MOST_BINDINGS:
                _bindings.clear()
            _bindings[key] = binding
        return binding

    def _update(self, count: int, *arrays: Any) -> None:
        """Run on arrays, storing the results in the first `count` of them."""
        op, extra = self._bind(arrays, count)
        op.overwrite(*arrays, *extra)


def setting(name: str, value: Any) -> float:
    """A built-in's fixed number."""
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{name} is a fixed number and would get no gradient; to learn it, use prelu or mg.fuse")
    return float(value)
