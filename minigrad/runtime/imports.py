"""Hooks into imports: wait for another package, offer PyTorch's module paths, and explain a missing name."""

import copy
import importlib.util
import re
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

#: Patterns for the names of PyTorch that are left out on purpose, with what they belong to and what to use instead.
_LEFT_OUT = {
    r"complex\d*|c(half|float|double)|view_as_(complex|real)|polar|real|imag|angle|conj|eig|eigvals": (
        "complex numbers; keep the real and imaginary parts in two tensors, and use linalg.eigh for eigenvalues"
    ),
    r"fft|i?stft": "the FFT; use numpy.fft, inside an autograd.Function if it needs a gradient",
    r"(to_)?sparse(_\w+)?": "sparse tensors; use dense ones, with index_add_ or gather for the stored entries",
    r"onnx": "ONNX export; save the state_dict, load it into the same model in PyTorch, and export that",
    r"script|trace": "TorchScript; use minigrad.compile",
}


class _Watcher:
    """A finder that leaves the finding to the others, and adds the action to what their loader does."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name, self.action, self.searching = name, action, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = loader = copy.copy(spec.loader)  # other modules may share the original
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self.action()

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def after_import(name: str, action: Callable[[], object]) -> None:
    """Call `action` now if the package is loaded, or else when it has been."""
    if sys.modules.get(name) is not None:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


def add_module(path: str, contents: Mapping[str, object]) -> ModuleType:
    """Make a module with these contents importable as `path`, and an attribute of its parent."""
    parent, _, name = path.rpartition(".")
    sys.modules[path] = vars(sys.modules[parent])[name] = module = ModuleType(path)
    vars(module).update(contents)
    return module


def missing(owner: str, name: str) -> NoReturn:
    """Raise the error for an attribute that a module or class lacks, with the reason if that is on purpose."""
    reasons = [f": minigrad leaves out {why}" for pattern, why in _LEFT_OUT.items() if re.fullmatch(pattern, name)]
    raise AttributeError(f"{owner} has no attribute {name!r}{''.join(reasons)}")
