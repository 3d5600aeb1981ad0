"""Choose a target for a kernel, and remember its launch for each layout of the arguments."""

import importlib
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..backend import jit
from ..backend.arrays import Array, Backend
from ..backend.devices import common_backend
from ..backend.dtypes import FLOATS, OF_NUMBER
from ..backend.host import HOST
from . import llvm_target, numpy_target
from .spec import Launch, Spec

_CPU_TARGETS = {"llvm": llvm_target, "numpy": numpy_target}


def _initial_target() -> str:
    name = os.environ.get("MINIGRAD_KERNELS") or "llvm"
    if name not in _CPU_TARGETS:
        raise ValueError(f"MINIGRAD_KERNELS is {name!r}; it must be 'llvm' or 'numpy'")
    if name == "llvm" and not jit.AVAILABLE:
        warnings.warn("llvmlite is not installed, so minigrad runs on its slow NumPy target", stacklevel=1)
        return "numpy"
    return name


_cpu_target = _initial_target()


@contextmanager
def cpu_target(name: str) -> Iterator[None]:
    """Run CPU kernels on another target for a while, in all threads. For tests and benchmarks."""
    global _cpu_target
    before, _cpu_target = _cpu_target, name
    try:
        yield
    finally:
        _cpu_target = before


class Kernel:
    """A `Spec`, ready to run on arguments of the shapes and dtypes that it was made for."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._launches: dict[tuple[Any, ...], Launch] = {}
        self._shortcut: Any = None  # that of the latest launch

    def run(self, args: Sequence[Any], out: Sequence[Array] | None = None) -> tuple[Array, ...]:
        """The results, which are written into `out` if that is given."""
        if self._shortcut is not None and out is None and _cpu_target == "llvm":
            results = self._shortcut(tuple(args))
            if results is not None:
                return results
        key: list[Any] = [_cpu_target]
        for arg in args if out is None else (*args, *out):
            kind = type(arg)
            key.append(kind if kind in OF_NUMBER else (arg.strides, str(arg.device)))
        launch = self._launches.get(tuple(key))
        if launch is None:
            backend = self._backend([*args, *(out or ())])
            launch = self._launches[tuple(key)] = self._target(backend).prepare(self.spec, backend, args, out)
        self._shortcut = getattr(launch, "shortcut", self._shortcut)
        return tuple(launch(args, out))

    def source(self, args: Sequence[Any]) -> str:
        """The code that runs for these arguments."""
        backend = self._backend(args)
        return self._target(backend).source(self.spec, backend, args)

    def _backend(self, args: Sequence[Any]) -> Backend:
        return common_backend(self.spec.name, *(arg for arg in args if type(arg) not in OF_NUMBER))

    def _target(self, backend: Backend) -> Any:
        if self.spec.dtype not in FLOATS:
            return numpy_target
        if backend is HOST:
            return _CPU_TARGETS[_cpu_target]
        return importlib.import_module(".cuda_target", __package__)
