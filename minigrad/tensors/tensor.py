"""The tensor. Here are its gradients and Python's protocols; its other methods are in the files beside this, by job.

`Value` has the arithmetic, which symbols share; `Operand` the array and its place in the graph; and `Tensor` the rest.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from .. import tape
from .._types import UserFunction
from ..engine import trees
from ..engine.mode import mode
from ..engine.operand import Operand
from ..engine.trees import Tree
from ..runtime import dlpack, dtypes
from ..runtime.callers import frames, package_of
from ..runtime.devices import Device
from ..runtime.dtypes import DType
from .edits import Edited
from .settings import print_options
from .storage import from_sizes_or_data

_READ_NO_VALUES = (np.shape, np.ndim, np.size, np.empty_like, np.zeros_like, np.ones_like, np.result_type)
#: Packages that take tensors as arrays only to show, compare or copy them.
_READERS = ("matplotlib", "mpl_toolkits", "numpy.testing", "_pytest", "minigrad")


def _only_reads() -> bool:
    """Whether the code that asks for an array can lose no gradient by it."""
    modules = (str(frame.f_globals.get("__name__")) for frame in frames())
    callers = (name for name in modules if name not in (__name__, trees.__name__))
    caller = next((name for name in callers if package_of(name) != "numpy" or name.startswith(_READERS)), "")
    return f"{caller}.".startswith(tuple(f"{name}." for name in _READERS)) or any(
        each.follows_reads for each in mode.observers
    )


class Tensor(Edited):
    """A multidimensional array on a device, with automatic differentiation.

    Make one with `minigrad.tensor`, which infers the dtype, or with a function such as `zeros` or `randn`. As in
    PyTorch, `Tensor(2, 3)` takes sizes and leaves the elements uninitialised, and `Tensor([1, 2])` makes float32 data.

    Args:
        data: The elements, or the size of the first dimension.
        *more: The sizes of the other dimensions.
        dtype: By default float32, or the dtype of `data` if that is a tensor.
        device: Such as "cpu" or "cuda".
        requires_grad: Whether autograd records operations on this tensor.

    Example:
        >>> x = mg.tensor([[1.0, 2.0], [3.0, 4.0]])
        >>> (x @ x.T + 1)[0]
        tensor([ 6., 12.])
        >>> x.sum().item()
        10.0
    """

    __slots__ = ()

    def __init__(
        self,
        data: object = (),
        *more: int,
        dtype: DType | None = None,
        device: Device = None,
        requires_grad: bool = False,
    ) -> None:
        if dtype is None:
            dtype = data.dtype if isinstance(data, Tensor) else dtypes.float32
        self._share(from_sizes_or_data((data, *more), dtype, device))
        self._edge = self._grad = self._origin = None
        if requires_grad:
            self.requires_grad = True

    @property
    def data(self) -> Tensor:
        """The same as `detach()`. Assigning a tensor to it replaces the contents, unseen by autograd."""
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, Tensor):
            raise TypeError(f"assigning .data: expected a tensor, got {type(other).__name__}")
        for x in (self, other):
            x._refuse_in_formula("assigning .data")
        for observer in mode.observers:
            observer.assigning(self, "data")
        if (other.shape, other.dtype, other.device) != (self.shape, self.dtype, self.device):
            # Graphs recorded so far would deliver gradients that no longer fit.
            wanted, self._edge, self._grad, self._origin = self.requires_grad, None, None, None
            self._share(other)
            self.requires_grad = wanted and other.is_floating_point()
        self._share(other)
        self._origin = None

    # Gradients

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward` has accumulated, or None."""
        if self._grad is None:
            self._refuse_in_formula(".grad")
        return self._grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None:
            tape.check_gradient("assigning .grad", grad, self._layout)
        self._grad = grad

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad` and return this tensor."""
        self.requires_grad = requires_grad
        return self

    def detach_(self) -> Self:
        """Make this tensor a leaf that requires no gradient."""
        self._refuse_in_formula("detach_")
        self._edge = self._origin = None
        return self

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Sequence[Tensor] | Tensor | None = None,
    ) -> None:
        """Compute this tensor's gradient with respect to the leaves that it depends on, and add it to their `.grad`.

        Args:
            gradient: The upstream gradient, in this tensor's shape. A tensor with one element needs none.
            retain_graph: Keep the saved tensors, so that backward can run again. By default the same as `create_graph`.
            create_graph: Record the backward pass too, for higher derivatives.
            inputs: If given, only these tensors get a gradient.

        Example:
            >>> x = mg.tensor([1.0, 2.0], requires_grad=True)
            >>> (x * x).sum().backward()
            >>> x.grad
            tensor([2., 4.])
        """
        tape.accumulate(
            [self], [gradient], retain_graph, create_graph, [inputs] if isinstance(inputs, Tensor) else inputs
        )

    def retain_grad(self) -> None:
        """Make `backward` fill `.grad` even though this tensor is not a leaf."""
        tape.retain_grad(self)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> tape.Handle:
        """Call a function whenever backward has computed this tensor's gradient.

        Args:
            hook: Called as `hook(grad)`. If it returns a tensor, that replaces the gradient.

        Returns:
            A handle whose `remove()` takes the hook off again.

        Example:
            >>> x = mg.ones(2, requires_grad=True)
            >>> handle = x.register_hook(lambda grad: 10 * grad)
            >>> x.sum().backward()
            >>> x.grad
            tensor([10., 10.])
        """
        return tape.add_hook(self, hook)

    # Leaving minigrad

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if mode.recording and not self._layout.traced and self.requires_grad and not _only_reads():
            raise RuntimeError(
                "NumPy was given a tensor that requires grad, and no gradient could flow through its result. To train, "
                "use the tensor's own ops or an autograd.Function; to read the values, pass tensor.detach()"
            )
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __array_function__(self, function: UserFunction, types: object, args: Tree, kwargs: Tree) -> Tree:
        # Otherwise np.sum and the like would call our methods, whose arguments and results are PyTorch's.
        def converted(x: Tree) -> Tree:
            if not isinstance(x, Tensor):
                return x
            return np.broadcast_to(x.dtype.type(0), x.shape) if function in _READ_NO_VALUES else np.asarray(x)

        args, kwargs = trees.map_leaves(converted, (args, kwargs))
        return getattr(function, "_implementation", function)(*args, **kwargs)

    def __dlpack__(self, **kwargs: object) -> Any:
        self._refuse_in_formula("DLPack")
        return dlpack.export(self._exported(), **kwargs)

    def __dlpack_device__(self) -> Any:
        self._refuse_in_formula("DLPack")
        return self._array.__dlpack_device__()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if not self._layout.traced and (self.is_floating_point() or self.numel() != 1):
            raise TypeError(f"only one integer can be an index, not {self.dtype} of shape {self.shape}")
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.ndim else repr(self)

    def __repr__(self) -> str:
        if self._layout.traced or self._layout.batched:
            return f"tensor(<{'traced' if self._layout.traced else 'batched'}>, shape={self.shape}, dtype={self.dtype})"
        array = self._on_host().astype(dtypes.compute_dtype(self.dtype), copy=False)
        parts = [np.array2string(array, separator=", ", prefix="tensor(", **print_options)]
        parts += [f"shape={self.shape}"] * (array.size == 0 or "..." in parts[0])
        parts += [f"dtype={self.dtype}"] * (self.dtype not in dtypes.OF_NUMBER.values())
        parts += [f"device='{self.device}'"] * self.is_cuda
        if self._edge is not None:
            parts.append("requires_grad=True" if self._edge[0].op is None else f"grad_fn={self._edge[0]}")
        return f"tensor({', '.join(parts)})"

    def __getstate__(self) -> dict[str, Any]:
        return {
            "array": self._on_host(),
            "device": str(self.device),
            "requires_grad": self.requires_grad,
            "grad": None if self._grad is None else self._grad.detach(),
            "attributes": self.__dict__,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        array = state["array"]
        Tensor.__init__(self, array, dtype=array.dtype, device=state["device"], requires_grad=state["requires_grad"])
        self._grad = copy.deepcopy(state["grad"])
        self.__dict__.update(state["attributes"])


Operand._result_class = Tensor


class _Legacy(type):
    """`FloatTensor` and similar classes. Each makes and recognises tensors of its dtype, and stands for that dtype."""

    dtype: DType

    def __call__(cls, *args: object, device: Device = None) -> Tensor:
        return from_sizes_or_data(args, cls.dtype, device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.dtype == cls.dtype and not instance.is_cuda


def legacy_class(name: str, dtype: DType) -> Any:
    """One of PyTorch's old classes for a dtype."""
    return _Legacy(name, (), {"dtype": dtype, "__doc__": f"Makes a {dtype} tensor from data or sizes."})
