"""Modules that hold other modules."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from .module import Module, Parameter


class _List(Module):
    _holds: ClassVar[type] = Module

    def __len__(self) -> int:
        return len(self._members(self._holds))

    def __iter__(self) -> Iterator[Any]:
        return (member for _, member in self._members(self._holds))

    def __getitem__(self, index: int | slice) -> Any:
        members = list(self)[index]
        return self._like(members) if isinstance(index, slice) else members

    def __setitem__(self, index: int, member: Any) -> None:
        self._register(self._members(self._holds)[index][0], member, self._holds)

    def _like(self, members: Iterable[Any]) -> Any:
        return (ModuleList if self._holds is Module else ParameterList)(members)

    def append(self, member: Any) -> Self:
        """Add a member at the end."""
        return self.extend([member])

    def extend(self, members: Iterable[Any]) -> Self:
        """Add members at the end."""
        for index, member in enumerate(members, len(self)):
            self._register(str(index), member, self._holds)
        return self


class ModuleList(_List):
    """A list whose modules count as children."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        super().__init__()
        self.extend(modules)


class ParameterList(_List):
    """A list whose parameters count as the module's."""

    _holds = Parameter

    def __init__(self, values: Iterable[Parameter] = ()) -> None:
        super().__init__()
        self.extend(values)


class Sequential(_List):
    """Modules applied one after another. Give them in order, or as one dict to name them."""

    def __init__(self, *modules: Any) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def _like(self, members: Iterable[Any]) -> Any:
        return Sequential(*members)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleDict(Module):
    """A dict whose modules count as children. They can be read as attributes too."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] = ()) -> None:
        super().__init__()
        self.update(modules)

    def __getitem__(self, key: str) -> Module:
        return dict(self.items())[key]

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, module)

    def __delitem__(self, key: str) -> None:
        del vars(self)[key]

    def __len__(self) -> int:
        return len(self.items())

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def items(self) -> list[tuple[str, Module]]:
        """The (name, module) pairs."""
        return self._members(Module)

    def keys(self) -> list[str]:
        """The names."""
        return [name for name, _ in self.items()]

    def values(self) -> list[Module]:
        """The modules."""
        return [module for _, module in self.items()]

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        """Add or replace modules."""
        for name, module in dict(modules).items():
            self.add_module(name, module)
