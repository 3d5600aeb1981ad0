"""What lets the pickles of earlier releases load: where the names that they store are today, and what they lack."""

import importlib
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TypeVar

from .runtime.imports import after_import

_Class = TypeVar("_Class", bound=type)

#: A stored package, module or name within minigrad, and today's. The longest match counts.
MOVED = {
    "autograd.fusion": "autograd.fuse",
    "autograd.mapping": "autograd.vmap",
    "autograd.pulling": "autograd.vjp",
    "autograd.walks": "autograd.grad",
    "backend": "runtime",
    "backend.random": "engine.random",
    "core": "tensors",
    "core.differentiable.Differentiable": "tensors.tensor.Tensor",
    "core.functions.repeat_interleave": "tensors.combining.repeat_interleave",
    "core.tensor.Selected": "tensors.sorting.Selected",
    "core.tracked.Tracked": "tensors.tensor.Tensor",
    "nn.functional.layers.normalize": "nn.functional.normalize",
    "nn.functional.layers.scaled_dot_product_attention": "nn.functional.scaled_dot_product_attention",
    "ops.activations": "ops.functors.activations",
    "ops.arithmetic": "ops.functors.arithmetic",
    "ops.arithmetic.where": "formula.value.where",
    "ops.functor": "ops.functors.functor",
    "ops.matmul.autocast": "ops.autocast.autocast",
    "ops.operand": "engine.operand",
    "ops.piecewise": "ops.functors.piecewise",
    "ops.piecewise.ReluFunctor": "ops.functors.activations.ReluFunctor",
    "ops.value": "formula.value",
    "ops.value.Value": "tensors.tensor.Tensor",
    "transforms": "compiler",
    "transforms.compiling": "compiler.compile",
    "transforms.compiling._Options": "compiler.capture.cache.Options",
}
#: For each class, the attributes that its objects in older pickles lack, with the values that they stand for.
ADDED: dict[str, dict[str, object]] = {
    "DataLoader": {"_sampler": None, "_batch_sampler": None, "_idle": None, "num_workers": 0, "_epochs": 0}
    | {"_position": None, "_continues": False},
    "Embedding": {"max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False, "sparse": False},
    "LRScheduler": {"_step_count": 1, "_last_lr": None},
}


def completed(cls: _Class) -> _Class:
    """Give a class its entries of `ADDED` as defaults."""
    for name, value in ADDED[cls.__name__].items():
        setattr(cls, name, value)
    return cls


def _today(stored: str) -> str | None:
    path = f"{stored}."
    old = max((old for old in MOVED if path.startswith(f"minigrad.{old}.")), key=len, default=None)
    return old and stored.replace(f"minigrad.{old}", f"minigrad.{MOVED[old]}", 1)


def _lookup(module: str, name: str) -> object:
    path = None if name.startswith("__") else _today(f"{module}.{name}")
    if path is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, name = path.rpartition(".")
    return getattr(importlib.import_module(home), name)


def _forward(module: str) -> None:
    vars(sys.modules[module])["__getattr__"] = partial(_lookup, module)


class _Importer:
    """`pickle` imports the module that it finds in a file, so one that is gone must still be importable."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if _today(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _forward(module.__name__)


sys.meta_path.append(_Importer())
for _module in {f"minigrad.{old.rpartition('.')[0]}" for old in MOVED if old.count(".") > 1}:
    if not _today(_module):  # it still exists, but has lost a name
        after_import(_module, partial(_forward, _module))
