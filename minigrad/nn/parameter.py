"""The tensors that a module takes as its members."""

import copy
from typing import Self

from ..tensors.tensor import Tensor


class Parameter(Tensor):
    """A tensor that becomes a trainable parameter of the module that it is assigned to.

    Args:
        data: The initial values. The parameter shares their memory.
        requires_grad: False freezes the parameter.

    Example:
        >>> module = nn.Module()
        >>> module.scale = nn.Parameter(mg.ones(3))
        >>> [(name, p.requires_grad) for name, p in module.named_parameters()]
        [('scale', True)]
    """

    __slots__ = ()

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        data = Tensor([]) if data is None else data
        if not isinstance(data, Tensor):
            raise TypeError(f"Parameter: expected a tensor, got {type(data).__name__}; use minigrad.tensor")
        self._share(data)
        self._edge = self._grad = self._origin = None
        self.requires_grad = requires_grad

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """As in PyTorch, a copy starts without a gradient."""
        twin = memo[id(self)] = object.__new__(type(self))
        Parameter.__init__(twin, self.detach().clone(), self.requires_grad)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """A tensor that becomes a buffer of the module that it is assigned to. It shares the memory of `data`."""

    def __init__(self, data: Tensor, *, persistent: bool = True) -> None:
        self._share(data)
        self._edge = self._grad = self._origin = None
        self.persistent = persistent
