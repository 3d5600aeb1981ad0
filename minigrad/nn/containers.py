"""Modules that hold other modules, or parameters."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from ..tensors.tensor import Tensor
from .module import Module, Parameter

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class _Container(Module):
    _holds: ClassVar[type] = Module

    def _entries(self) -> list[tuple[str, Any]]:
        return list(filter(self._is_member, vars(self).items()))

    def _is_member(self, entry: tuple[str, object]) -> bool:
        return isinstance(entry[1], self._holds) or (entry[1] is None and entry[0].isdigit())

    def _put(self, name: str, member: object) -> None:
        if self._holds is Parameter and isinstance(member, Tensor) and not isinstance(member, Parameter):
            member = Parameter(member)
        self._register(name, member, self._holds)

    def _side_by_side(self) -> range | None:
        """Where the members lie among the attributes, if the last one's number shows that nothing is between them."""
        entries = vars(self).items()
        first = next((at for at, entry in enumerate(entries) if self._is_member(entry)), 0)
        for back, entry in enumerate(reversed(entries)):
            if self._is_member(entry):
                places = range(first, len(entries) - back)
                return places if entry[0] == str(len(places) - 1) else None
        return None

    def __len__(self) -> int:
        return len(self._side_by_side() or self._entries())


class _List(_Container):
    def __iter__(self) -> Iterator[Any]:
        return (member for _, member in self._entries())

    def __getitem__(self, index: int | slice) -> Any:
        return self._like(dict(self._entries()[index])) if isinstance(index, slice) else vars(self)[self._name(index)]

    def __setitem__(self, index: int, member: Any) -> None:
        self._put(self._name(index), member)

    def __delitem__(self, index: int | slice) -> None:
        members = list(self)
        del members[index]
        self._renumber(members)

    def __add__(self, other: Iterable[object]) -> Any:
        return self._like({str(index): member for index, member in enumerate([*self, *other])})

    def _name(self, index: int) -> str:
        name = str(index if index >= 0 else index + len(self))
        return name if name in vars(self) else self._entries()[index][0]

    def _like(self, members: dict[str, Any]) -> Any:
        return (ModuleList if self._holds is Module else ParameterList)(members.values())

    def _renumber(self, members: list[Any]) -> None:
        for name, _ in self._entries():
            delattr(self, name)
        self.extend(members)

    def append(self, member: object) -> Self:
        """Add a member at the end."""
        return self.extend([member])

    def extend(self, members: Iterable[object]) -> Self:
        """Add members at the end."""
        free = (name for name in map(str, itertools.count(len(self))) if name not in vars(self))
        for member, name in zip(members, free):
            self._put(name, member)
        return self

    __iadd__ = extend

    def insert(self, index: int, member: object) -> Self:
        """Add a member before the one at `index`."""
        *members, member = self.append(member)
        members.insert(index, member)
        self._renumber(members)
        return self


class ModuleList(_List):
    """A list of submodules. Unlike those in a Python list, their parameters are trained and saved.

    Args:
        modules: The first members.

    Example:
        >>> layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        >>> len(layers), len(list(layers.parameters()))
        (3, 6)
    """

    def __init__(self, modules: Iterable[Module | None] | None = None) -> None:
        super().__init__()
        self.extend(modules or ())


class ParameterList(_List):
    """A list of parameters. Unlike those in a Python list, they are trained and saved."""

    _holds = Parameter

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)


class Sequential(_List):
    """Apply modules one after another, each to the output of the one before.

    Args:
        *modules: The modules in order, or one dict that names them.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> model(mg.ones(5, 4)).shape
        (5, 2)
        >>> model[1]
        ReLU()
    """

    def __init__(self, *modules: object) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def _name(self, index: int) -> str:
        # As in PyTorch, the order counts here and not the name.
        places = self._side_by_side()
        return next(itertools.islice(vars(self), places[index], None)) if places else self._entries()[index][0]

    def _like(self, members: dict[str, Any]) -> Any:
        return Sequential(members)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = input if module is None else module(input)
        return input


class _Dict(_Container):
    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return vars(self)[key]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key in vars(self) and self._is_member((key, vars(self)[key]))

    def __setitem__(self, key: str, member: Any) -> None:
        self._put(key, member)

    def __delitem__(self, key: str) -> None:
        del vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def items(self) -> list[tuple[str, Any]]:
        """The (name, member) pairs."""
        return self._entries()

    def keys(self) -> list[str]:
        """The names."""
        return [name for name, _ in self.items()]

    def values(self) -> list[Any]:
        """The members."""
        return [member for _, member in self.items()]

    def update(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Add or replace members."""
        for name, member in dict(modules).items():
            self._put(name, member)


class ModuleDict(_Dict):
    """A dict of submodules, whose parameters are trained and saved. They can be read as attributes too."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        super().__init__()
        self.update(modules or ())


class ParameterDict(_Dict):
    """A dict of parameters. Entries that come from a plain dict are added in the order of their keys."""

    _holds = Parameter

    def __init__(self, parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None = None) -> None:
        super().__init__()
        self.update(sorted(parameters.items()) if type(parameters) is dict else parameters or ())
