"""`Module` and `Parameter`."""

from __future__ import annotations

import itertools
import operator
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, Protocol, Self, TypeVar

from .._types import Settings, StateDict, UserFunction
from ..engine.mode import USES_GRADIENTS, mode, python_step
from ..engine.trees import leaves
from ..ops.functors.functor import Functor
from ..runtime import dtypes, naming
from ..tape import Handle
from ..tensors.grad_mode import no_grad
from ..tensors.tensor import Tensor
from . import state
from .hooks import WITH_KWARGS, call_with_hooks
from .parameter import Buffer, Parameter
from .state import IncompatibleKeys

__all__ = ["Buffer", "Module", "Parameter"]

_hook_ids = itertools.count()
_P = ParamSpec("_P")
_R = TypeVar("_R", covariant=True)


class _Callable(Protocol[_P, _R]):
    """Through this, calling a module has the type of its `forward`."""

    _hooks: dict[int, tuple[str, UserFunction]]

    def forward(self, *args: _P.args, **kwargs: _P.kwargs) -> _R: ...


class _Members(MutableMapping[str, Any]):
    """A module's children, parameters or buffers as a dict, through which they can be changed."""

    def __init__(self, module: Module, kind: type) -> None:
        self._module, self._kind = module, kind

    def __getitem__(self, name: str) -> Any:
        return dict(self._module._members(self._kind))[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if self._kind is Tensor:
            self._module._persistent.setdefault(name, True)
        vars(self._module)[name] = value

    def __delitem__(self, name: str) -> None:
        delattr(self._module, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._module._members(self._kind))

    def __len__(self) -> int:
        return len(self._module._members(self._kind))


class Module:
    """The base class of layers and models.

    Call `super().__init__()`, assign parameters and submodules as attributes, and define `forward`. Calling the module
    runs `forward` with any hooks.

    Example:
        >>> class Net(nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.hidden, self.out = nn.Linear(4, 8), nn.Linear(8, 2)
        ...     def forward(self, x):
        ...         return self.out(F.relu(self.hidden(x)))
        >>> net = Net()
        >>> net(mg.ones(5, 4)).shape
        (5, 2)
        >>> [name for name, _ in net.named_parameters()]
        ['hidden.weight', 'hidden.bias', 'out.weight', 'out.bias']
    """

    training: bool
    #: Of a user's own subclass, minigrad reads only the attributes of these classes, and those that its code names.
    _member_classes: ClassVar[tuple[type, ...]]
    if TYPE_CHECKING:
        forward: UserFunction

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if issubclass(cls, Functor) and not any(base.__module__ == f"{__package__}.functor" for base in cls.__mro__):
            raise TypeError(f"{cls.__name__} is both a Module and a Functor; subclass nn.Functor instead")

    def __init__(self) -> None:
        vars(self)["_buffers"] = {}
        self._hooks: dict[int, tuple[str, UserFunction]] = {}
        self.training = True

    def __call__(self: _Callable[_P, _R], *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return call_with_hooks(self, self.forward, args, kwargs) if self._hooks else self.forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("_modules", "_parameters"):
            return _Members(self, Module if name == "_modules" else Parameter)
        if name in ("_persistent", "_hooks", "training"):
            raise AttributeError(f"{type(self).__name__}.__init__ must call super().__init__()")
        if name == "forward":
            raise AttributeError(f"{type(self).__name__} does not define forward")
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(f"{name} is a Parameter; assign a Parameter, or copy_ into it under no_grad")
        if isinstance(value, Buffer):
            self._persistent.setdefault(name, value.persistent)
        for observer in mode.observers:
            observer.assigning(self, name)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        self._persistent.pop(name, None)

    # Members

    @property
    def _persistent(self) -> dict[str, bool]:
        """For each buffer's name, whether it is in the state dict. Pickles hold this as `_buffers`."""
        if "_buffers" not in vars(self):
            raise AttributeError  # `__getattr__` says why
        return vars(self)["_buffers"]

    @property
    def _buffers(self) -> _Members:
        return _Members(self, Tensor)

    def _register(self, name: str, value: object, kind: type) -> None:
        if not name or "." in name:
            raise KeyError(f"{name!r} is not a valid name: it must not be empty or contain a dot")
        if hasattr(type(self), name) or name == "training":
            raise KeyError(f"{name!r} cannot name a member: {type(self).__name__} already has it")
        if value is not None and not isinstance(value, kind):
            got = type(value).__name__
            if isinstance(value, type):
                got = f"the class {value.__name__}; make an instance of it: {value.__name__}()"
            elif isinstance(value, list | tuple | Iterator) and kind is Module:
                got += "; unpack it with *"
            raise TypeError(f"member {name} of {type(self).__name__}: expected a {kind.__name__} or None, got {got}")
        setattr(self, name, value)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that moves with the module but is not trained. If `persistent`, it is saved too."""
        self._register(name, tensor, Tensor)
        self._persistent[name] = persistent

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter under `name`, as assigning it to that attribute does."""
        self._register(name, param, Parameter)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a submodule under `name`, as assigning it to that attribute does."""
        self._register(name, module, Module)

    register_module = add_module

    def _members(self, kind: type | tuple[type, ...]) -> list[tuple[str, Any]]:
        """The direct children, parameters or (for `Tensor`) buffers, in order and with repeats."""
        found = [(name, value) for name, value in vars(self).items() if isinstance(value, kind)]
        return [(name, value) for name, value in found if kind is not Tensor or name in self._persistent]

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The direct children with their names."""
        return _unique(iter(self._members(Module)))

    def named_modules(self, *, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        """This module and all its descendants, with their dotted names. A shared module is listed once."""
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

        def found() -> Iterator[tuple[str, Any]]:
            for path, module in modules:
                for name, x in module._members(kind if kind is Tensor or not recurse else (kind, Functor)):
                    if isinstance(x, kind):
                        yield _join(path, name), x
                    elif not isinstance(x, Module):
                        module._refuse_unlisted(name, x, self)

        return _unique(found()) if remove_duplicate else found()

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters with their dotted names. A tied weight is listed once."""
        return self._tensors(Parameter, prefix, recurse, remove_duplicate)

    def _refuse_unlisted(self, name: str, functor: Functor, root: Module) -> None:
        """A plain functor's parameters are no members, so that nothing would train, move or save them."""
        held = leaves(vars(functor))
        for x in held:
            if isinstance(x, Module | Functor):
                held += [y for y in leaves(vars(x)) if not any(y is other for other in held)]
            elif isinstance(x, Parameter) and not any(x is y for m in root.modules() for y in vars(m).values()):
                raise TypeError(
                    f"{type(self).__name__}.{name} holds a Parameter that would be neither trained nor saved, since "
                    f"{type(functor).__name__} is not a module; make it a subclass of nn.Functor"
                )

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers with their dotted names."""
        return self._tensors(Tensor, prefix, recurse, remove_duplicate)

    def children(self) -> Iterator[Module]:
        """The direct children."""
        return (module for _, module in self.named_children())

    def modules(self) -> Iterator[Module]:
        """This module and all its descendants."""
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters of this module and its descendants. A tied weight is listed once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers of this module and its descendants. A shared one is listed once."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        """The module with a dotted name."""
        modules = dict(self.named_modules(remove_duplicate=False))
        if target not in modules:
            raise AttributeError(f"{type(self).__name__} has no module named {target!r}")
        return modules[target]

    def get_parameter(self, target: str) -> Parameter:
        """The parameter with a dotted name."""
        parameters = dict(self.named_parameters(remove_duplicate=False))
        if target not in parameters:
            raise AttributeError(f"{type(self).__name__} has no parameter named {target!r}")
        return parameters[target]

    # Changing the whole tree

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Put this module and its submodules in training mode, or with False in evaluation mode."""
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Switch to evaluation mode, in which dropout is off and batch norm uses its running statistics."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze all parameters."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    @python_step(USES_GRADIENTS)
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set the gradients of all parameters to None, or with `set_to_none=False` to zero."""
        for parameter in self.parameters():
            clear_grad(parameter, set_to_none)

    @no_grad()
    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move the parameters and buffers to a device, or cast the floating-point ones to a dtype, in place.

        Tied weights stay tied, and existing optimizers keep working. It returns the module.
        """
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

    def state_dict(self, destination: StateDict | None = None, prefix: str = "", keep_vars: bool = False) -> StateDict:
        """Collect the parameters and persistent buffers, for saving.

        Args:
            destination: A dict to add them to.
            prefix: Text to put before each name.
            keep_vars: Return the parameters themselves, instead of detached tensors.

        Returns:
            A dict of tensors by dotted name, which share the module's memory. A tied weight is listed under each name.

        Example:
            >>> list(nn.Sequential(nn.Linear(2, 2), nn.ReLU()).state_dict())
            ['0.weight', '0.bias']
        """
        destination = {} if destination is None else destination
        state.collect(self, Module, destination, prefix, keep_vars, set())
        return destination

    @no_grad()
    def load_state_dict(
        self, state_dict: Mapping[str, object], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy saved tensors into the module. If any do not fit, the error lists them all and nothing changes.

        Args:
            state_dict: Tensors or NumPy arrays by dotted name. They may be PyTorch's tensors.
            strict: Whether missing and unexpected names are an error.
            assign: Use the given tensors' memory, dtype and device instead of copying. PyTorch's are always copied.

        Returns:
            A named tuple of `missing_keys` and `unexpected_keys`.

        Example:
            >>> layer = nn.Linear(2, 1)
            >>> layer.load_state_dict({"weight": mg.ones(1, 2)}, strict=False).missing_keys
            ['bias']
        """
        return state.load(self, Module, state_dict, strict, assign)

    def get_extra_state(self) -> Any:
        """Define this and `set_extra_state` to keep something besides tensors in the state dict."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_extra_state")

    def set_extra_state(self, state: Any) -> None:
        """Restore what `get_extra_state` returned."""
        raise NotImplementedError(f"{type(self).__name__} does not define set_extra_state")

    def _stored(self) -> dict[str, Tensor]:
        return dict(self._members(Parameter) + [each for each in self._members(Tensor) if self._persistent[each[0]]])

    def _save_to_state_dict(self, destination: StateDict, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: x if keep_vars else x.detach() for name, x in self._stored().items()})
        if state.overrides(self, Module, "get_extra_state"):
            destination[prefix + state.EXTRA] = self.get_extra_state()

    def _load_from_state_dict(
        self,
        state_dict: StateDict,
        prefix: str,
        local_metadata: Settings,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load this module's own entries. Programs override it to read their older checkpoints."""
        arguments = state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        for kind, hook in list(self._hooks.values()):
            if kind.startswith("load"):
                hook(*arguments) if kind == "load" else hook(self, *arguments)
        do, own = local_metadata.get("postpone", operator.call), self._stored()
        for name, x in own.items():
            if (key := prefix + name) not in state_dict:
                missing_keys.append(key)
            elif (value := state.loadable(key, state_dict[key], x, error_msgs)) is not None:
                assign = local_metadata.get("assign_to_params_buffers")
                do(partial(setattr, x, "data", value) if assign else partial(x.detach().copy_, value))
        names = set(own)
        if state.overrides(self, Module, "set_extra_state"):
            names.add(state.EXTRA)
            if prefix + state.EXTRA in state_dict:
                do(partial(self.set_extra_state, state_dict[prefix + state.EXTRA]))
            else:
                missing_keys.append(prefix + state.EXTRA)
        below = tuple(f"{prefix}{name}." for name, _ in self._members(Module))
        here = [key for key in state_dict if key.startswith(prefix) and not key.startswith(below)]
        unexpected_keys += [key for key in here if key[len(prefix) :] not in names]

    # Hooks

    def _add_hook(self, kind: str, hook: UserFunction, prepend: bool, with_kwargs: bool = False) -> Handle:
        key, later = next(_hook_ids), list(self._hooks) if prepend else []
        while key in self._hooks:  # a pickle from another process
            key = next(_hook_ids)
        self._hooks[key] = kind + WITH_KWARGS * with_kwargs, hook
        for other in later:
            self._hooks[other] = self._hooks.pop(other)
        return Handle(lambda: self._hooks.pop(key, None))

    def register_forward_pre_hook(
        self, hook: UserFunction, *, prepend: bool = False, with_kwargs: bool = False
    ) -> Handle:
        """Call `hook(module, args)` before `forward`. If it returns a value, that replaces the arguments.

        With `with_kwargs` it is called as `hook(module, args, kwargs)`, and may return a new `(args, kwargs)`.
        """
        return self._add_hook("pre", hook, prepend, with_kwargs)

    def register_forward_hook(self, hook: UserFunction, *, prepend: bool = False, with_kwargs: bool = False) -> Handle:
        """Call a function after each `forward`.

        Args:
            hook: Called as `hook(module, args, output)`. If it returns a value, that replaces the output.
            prepend: Run it before the hooks that are already registered.
            with_kwargs: Call it as `hook(module, args, kwargs, output)`.

        Returns:
            A handle whose `remove()` takes the hook off again.

        Example:
            >>> layer = nn.Linear(4, 2)
            >>> handle = layer.register_forward_hook(lambda module, args, output: print(output.shape))
            >>> y = layer(mg.ones(3, 4))
            (3, 2)
        """
        return self._add_hook("forward", hook, prepend, with_kwargs)

    def register_full_backward_hook(self, hook: UserFunction, prepend: bool = False) -> Handle:
        """Call `hook(module, grad_input, grad_output)` in backward. A value that it returns replaces `grad_input`."""
        return self._add_hook("backward", hook, prepend)

    def register_load_state_dict_pre_hook(self, hook: UserFunction) -> Handle:
        """Call `hook(module, state_dict, prefix, ...)` with the arguments of `_load_from_state_dict`, before it."""
        return self._register_load_state_dict_pre_hook(hook, with_module=True)

    def _register_load_state_dict_pre_hook(self, hook: UserFunction, with_module: bool = False) -> Handle:
        return self._add_hook("load with module" if with_module else "load", hook, prepend=False)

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


Module._member_classes = Module, Tensor


def listed_parameters(params: Any) -> list[Any]:
    """An iterable of parameters as a list. A model, or its uncalled method, is refused."""
    items = list(params) if isinstance(params, Iterable) or not callable(params) else [params]
    if any(map(callable, items)):
        raise TypeError(f"params: expected tensors, got a {type(params).__name__}; pass model.parameters()")
    return items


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
