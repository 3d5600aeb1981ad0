"""The base of modules that are a function with fixed settings."""

from collections.abc import Callable
from typing import Any, ClassVar

from ..tensors.tensor import Tensor
from .module import Module


def refuse_input(module: Module, setting: str, value: object) -> None:
    """Refuse a tensor that was given to a module's class, but meant for an instance."""
    if isinstance(value, Tensor):
        name = type(module).__name__
        raise TypeError(f"{name}: {setting} is a setting, not the input; make the module, then call it: {name}(...)(x)")


class Stateless(Module):
    """Calls its `function` with the settings as keywords. Each is an attribute, and may be changed."""

    _function: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls, function: Callable[..., Tensor] | None = None) -> None:
        if function is not None:
            cls._function = function

    def __init__(self, **_settings: object) -> None:
        super().__init__()
        self._settings = tuple(_settings)
        for name, value in _settings.items():
            if isinstance(value, Tensor):
                if name == "inplace" or (value.ndim and not name.endswith("weight")):
                    refuse_input(self, name, value)
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        return type(self)._function(*inputs, **named, **{name: getattr(self, name) for name in self._settings})

    def extra_repr(self) -> str:
        shown = {name: getattr(self, name) for name in self._settings}
        return ", ".join(
            f"{name}={x!r}" for name, x in shown.items() if isinstance(x, str | int | float) and x is not False
        )
