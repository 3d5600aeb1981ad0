"""`Module` and `Parameter`."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, Protocol, Self, TypeVar

from ..backend import dtypes, naming
from ..core.grad_mode import no_grad
from ..core.tensor import Tensor
from ..tape import Handle
from .hooks import call_with_hooks

_hook_ids = itertools.count()
_P = ParamSpec("_P")
_R = TypeVar("_R", covariant=True)


class _Callable(Protocol[_P, _R]):
    """Through this, calling a module has the type of its `forward`."""

    _hooks: dict[int, tuple[str, Callable[..., Any]]]

    def forward(self, *args: _P.args, **kwargs: _P.kwargs) -> _R: ...


class Parameter(Tensor):
    """A tensor that a module lists among its parameters. It shares the memory of `data`."""

    __slots__ = ()

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        if not isinstance(data, Tensor):
            raise TypeError(f"Parameter: expected a tensor, got {type(data).__name__}; use minigrad.tensor")
        self._share(data)
        self._edge = self._grad = self._origin = None
        self.requires_grad = requires_grad

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class IncompatibleKeys(NamedTuple):
    """What a lenient `load_state_dict` passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """A layer or a model. Parameters and modules assigned as attributes are found; define `forward`."""

    training: bool
    if TYPE_CHECKING:
        forward: Callable[..., Any]

    def __init__(self) -> None:
        self._buffers: dict[str, bool] = {}  # name: whether it is in the state dict
        self._hooks: dict[int, tuple[str, Callable[..., Any]]] = {}
        self.training = True

    def __call__(self: _Callable[_P, _R], *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return call_with_hooks(self, args, kwargs) if self._hooks else self.forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("_buffers", "_hooks", "training"):
            raise AttributeError(f"{type(self).__name__}.__init__ must call super().__init__()")
        if name == "forward":
            raise AttributeError(f"{type(self).__name__} does not define forward")
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(f"{name} is a Parameter; assign a Parameter, or copy_ into it under no_grad")
        object.__setattr__(self, name, value)

    # Members

    def _register(self, name: str, value: Any, kind: type) -> None:
        if not name or "." in name:
            raise KeyError(f"{name!r} cannot name a member: it must not be empty or contain a dot")
        if hasattr(type(self), name):
            raise KeyError(f"{name!r} cannot name a member: {type(self).__name__} already has it")
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name}: expected a {kind.__name__} or None, got {type(value).__name__}")
        setattr(self, name, value)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that moves with the module but is not trained. If `persistent`, it is saved too."""
        self._register(name, tensor, Tensor)
        self._buffers[name] = persistent

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter under a computed name."""
        self._register(name, param, Parameter)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a child under a computed name."""
        self._register(name, module, Module)

    def _members(self, kind: type) -> list[tuple[str, Any]]:
        """The direct children, parameters or (for `Tensor`) buffers, in order and with repeats."""
        found = [(name, value) for name, value in vars(self).items() if isinstance(value, kind)]
        return [(name, value) for name, value in found if kind is not Tensor or name in self._buffers]

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The direct children with their names."""
        return _unique(iter(self._members(Module)))

    def named_modules(self, *, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        """This module and all below it, with their dotted names. A shared module comes once."""
        seen: set[int] = set()

        def walk(name: str, module: Module) -> Iterator[tuple[str, Module]]:
            if id(module) not in seen:
                seen.add(id(module))
                yield name, module
                for key, child in module._members(Module):
                    yield from walk(_join(name, key), child)
                if not remove_duplicate:
                    seen.remove(id(module))

        return walk(prefix, self)

    def _tensors(self, kind: type, prefix: str, recurse: bool, remove_duplicate: bool) -> Iterator[tuple[str, Any]]:
        modules = self.named_modules(prefix=prefix, remove_duplicate=remove_duplicate) if recurse else [(prefix, self)]
        found = ((_join(path, name), x) for path, module in modules for name, x in module._members(kind))
        return _unique(found) if remove_duplicate else found

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters with their dotted names. A tied weight comes once."""
        return self._tensors(Parameter, prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers with their dotted names."""
        return self._tensors(Tensor, prefix, recurse, remove_duplicate)

    def children(self) -> Iterator[Module]:
        """The direct children."""
        return (module for _, module in self.named_children())

    def modules(self) -> Iterator[Module]:
        """This module and all below it."""
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters, each once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers, each once."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        """The module with a dotted name."""
        modules = dict(self.named_modules(remove_duplicate=False))
        if target not in modules:
            raise AttributeError(f"{type(self).__name__} has no module named {target!r}")
        return modules[target]

    # Changing the whole tree

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Switch dropout and the like on, or with False off."""
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze all parameters."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients of all parameters."""
        for parameter in self.parameters():
            clear_grad(parameter, set_to_none)

    @no_grad()
    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move parameters and buffers to a device, and cast the floating-point ones. Ties and optimizers hold."""
        like = Tensor(0.0).to(*args, **kwargs)
        if not like.is_floating_point():
            raise TypeError(f"Module.to: expected a floating-point dtype, got {like.dtype}")

        def converted(x: Tensor) -> Tensor:
            moved = x.detach().to(*args, **kwargs)
            return moved if x.is_floating_point() else x.to(moved.device)

        tensors = [*self.parameters(), *self.buffers()]
        # All copies are made first, so that running out of memory leaves the module as it was.
        copies = [(converted(x), None if x.grad is None else converted(x.grad)) for x in tensors]
        for tensor, (data, grad) in zip(tensors, copies):
            tensor.data = data
            tensor.grad = grad
        return self

    def cpu(self) -> Self:
        """`to("cpu")`."""
        return self.to("cpu")

    def cuda(self, device: int | None = None) -> Self:
        """`to("cuda")`."""
        return self.to(naming.device("cuda", device))

    # State

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Tensor]:
        """Parameters and persistent buffers by name, tied ones under each name. They share the module's memory."""
        state = {}
        for path, module in self.named_modules(remove_duplicate=False):
            buffers = [(name, x) for name, x in module._members(Tensor) if module._buffers[name]]
            for name, x in module._members(Parameter) + buffers:
                state[prefix + _join(path, name)] = x if keep_vars else x.detach()
        return state

    @no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy tensors or arrays into the module. If anything does not fit, all of it is listed and nothing changes."""
        own = self.state_dict()
        keys = IncompatibleKeys(
            [key for key in own if key not in state_dict], [key for key in state_dict if key not in own]
        )
        problems = [f"{kind} key {key!r}" for kind, listed in zip(("missing", "unexpected"), keys) for key in listed]
        problems, values = problems if strict else [], {}
        for key in (key for key in own if key in state_dict):
            value = state_dict[key]
            if not hasattr(value, "shape"):
                problems.append(f"{key!r} is a {type(value).__name__}, not a tensor")
            elif tuple(value.shape) != own[key].shape:
                problems.append(f"{key!r} has shape {tuple(value.shape)}, but the module's is {own[key].shape}")
            else:
                values[key] = value if isinstance(value, Tensor) else Tensor(value)
        if problems:
            raise RuntimeError(f"cannot load the state of {type(self).__name__}:\n  " + "\n  ".join(problems))
        for key, value in values.items():
            own[key].copy_(value)
        return keys

    # Hooks

    def _add_hook(self, kind: str, hook: Callable[..., Any]) -> Handle:
        key = next(_hook_ids)
        self._hooks[key] = kind, hook
        return Handle(lambda: self._hooks.pop(key, None))

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> Handle:
        """Call `hook(module, args)` before `forward`. It may return other arguments."""
        return self._add_hook("pre", hook)

    def register_forward_hook(self, hook: Callable[..., Any]) -> Handle:
        """Call `hook(module, args, output)` after `forward`. It may return another output."""
        return self._add_hook("forward", hook)

    def register_full_backward_hook(self, hook: Callable[..., Any]) -> Handle:
        """Call `hook(module, grad_input, grad_output)` in backward. It may return another `grad_input`."""
        return self._add_hook("backward", hook)

    def extra_repr(self) -> str:
        """The settings to show in the module's repr."""
        return ""

    def __repr__(self) -> str:
        children = [f"({name}): {child!r}" for name, child in self._members(Module)]
        if not children:
            return f"{type(self).__name__}({self.extra_repr()})"
        lines = "\n".join([*self.extra_repr().splitlines(), *children])
        return f"{type(self).__name__}(\n{textwrap.indent(lines, '  ')}\n)"

    def float(self) -> Self:
        """`to(float32)`."""
        return self.to(dtypes.float32)

    def double(self) -> Self:
        """`to(float64)`."""
        return self.to(dtypes.float64)

    def half(self) -> Self:
        """`to(float16)`."""
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        """`to(bfloat16)`."""
        return self.to(dtypes.bfloat16)


def clear_grad(parameter: Tensor, set_to_none: bool) -> None:
    """Drop a gradient, or fill it with zeros."""
    parameter.grad = None if set_to_none or parameter.grad is None else parameter.grad.detach().zero_()


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _unique(named: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, member in named:
        if id(member) not in seen:
            seen.add(id(member))
            yield name, member
