"""Choose the target for a kernel."""

import os
import warnings
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from ..runtime import jit
from ..runtime.arrays import Backend, Launch, Layout
from ..runtime.dtypes import DType, float16
from ..runtime.host import HOST
from ..runtime.jobs import Jobs
from . import numpy_target
from .cpu import target as llvm_target
from .cuda import target as cuda_target
from .program import SCANS
from .spec import Spec

_CPU_TARGETS = {"llvm": llvm_target, "numpy": numpy_target}
#: Where callers keep what they have prepared, so that it is forgotten when the target changes.
prepared: dict[Hashable, Any] = {}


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
    prepared.clear()
    try:
        yield
    finally:
        _cpu_target = before
        prepared.clear()


def _target(spec: Spec, backend: Backend) -> ModuleType:
    if 0 in spec.shape:
        return numpy_target
    if backend is HOST:
        return _CPU_TARGETS[_cpu_target]
    return numpy_target if spec.program.ops & SCANS else cuda_target


def compiles_for(backend: Backend, dtypes: Collection[DType]) -> bool:
    """Whether LLVM makes this device's code, and can convert these dtypes."""
    if backend is not HOST or _cpu_target != "llvm":
        return False
    return float16 not in dtypes or "f16c" in jit.cpu_features() or "sse" not in jit.cpu_features()


def prepare(spec: Spec, backend: Backend, args: Sequence[Layout], outs: Sequence[Layout]) -> Launch:
    """The launch of a kernel for arguments and outputs of these layouts."""
    if backend is not HOST and not any(y.size for y in outs):
        return Jobs([])
    return _target(spec, backend).prepare(spec, backend, args, outs)


def source(spec: Spec, backend: Backend, args: Sequence[Layout], outs: Sequence[Layout]) -> str:
    """The code that this launch runs."""
    return _target(spec, backend).source(spec, backend, args, outs)
