"""The examples in the docstrings, and the signatures that `help` shows."""

import builtins
import collections.abc
import doctest
import importlib
import inspect
import re
import typing
from pathlib import Path

import pytest

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F

MODULES = re.findall(r"(?m)^## `(.+)`$", (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8"))
#: Classes whose objects a user gets or passes, but has no need to import.
UNEXPORTED = {
    "Cache", "Config", "DecoderConfig", "Eigh", "Failure", "Handle", "IncompatibleKeys", "KernelText", "Lstsq",
    "MemoryFormat", "Node", "QR", "Rows", "SVD", "Selected", "Slogdet", "WorkerInfo",
}  # fmt: skip
#: Python's and NumPy's names, and PyTorch's for the samples of a dataset.
FOREIGN = {*vars(builtins), *typing.__all__, *collections.abc.__all__} - {"Unpack"}
FOREIGN |= {"class", "InitVar", "PathLike", "SimpleNamespace", "ndarray", "T_co"}


def public():
    """Each public function, class, method and property of ours, once, by the first name that it has."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name, value in ((name, getattr(module, name)) for name in module.__all__):
            if callable(value) and getattr(value, "__module__", "").startswith("minigrad"):
                found.setdefault(value, f"{module.__name__}.{name}")
    for cls, path in list(found.items()):
        for name in dir(cls) if inspect.isclass(cls) else ():
            member = inspect.getattr_static(cls, name)
            member = getattr(member, "fget", getattr(member, "__func__", member))
            if inspect.isfunction(member) and (name.endswith("__") or name[0] != "_") and name != "__init__":
                found.setdefault(member, f"{path}.{name}")
    return {path: x for x, path in found.items() if (x.__module__ or "").startswith("minigrad")}


PUBLIC = public()
EXAMPLES = {inspect.cleandoc(x.__doc__): path for path, x in reversed(PUBLIC.items()) if ">>>" in (x.__doc__ or "")}


def test_there_are_examples_for_at_least_60_names():
    assert len(EXAMPLES) >= 60


@pytest.mark.parametrize("text", EXAMPLES, ids=EXAMPLES.get)
def test_an_example_prints_what_it_shows(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"mg": mg, "nn": nn, "F": F, "__name__": "__main__"}
    example, report = doctest.DocTestParser().get_doctest(text, names, EXAMPLES[text], None, 0), []
    results = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example, out=report.append)
    assert results.attempted and not results.failed, "".join(report)


def signatures():
    return {path: inspect.signature(x) for path, x in PUBLIC.items() if not is_exception(x)}


def is_exception(x):
    return inspect.isclass(x) and issubclass(x, Exception)


def test_signatures_name_no_private_types():
    known = FOREIGN | UNEXPORTED | {name for module in MODULES for name in importlib.import_module(module).__all__}
    private = {}
    for path, signature in signatures().items():
        hints = [*(each.annotation for each in signature.parameters.values()), signature.return_annotation]
        text = " ".join(inspect.formatannotation(hint) for hint in hints if hint is not signature.empty)
        if names := {name.rpartition(".")[2] for name in re.findall(r"[\w.]*\w", text)} - known:
            private[path] = names
    assert private == {}


def test_documented_arguments_exist():
    for path, signature in signatures().items():
        section = inspect.cleandoc(PUBLIC[path].__doc__ or "").partition("\nArgs:\n")[2].partition("\n\n")[0]
        assert {*re.findall(r"(?m)^    \**(\w+):", section)} <= signature.parameters.keys(), path


@pytest.mark.parametrize("name", ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Muon", "RMSprop"])
def test_an_optimizer_has_the_defaults_that_it_shows(name):
    kind = getattr(mg.optim, name)
    shown = {name: each.default for name, each in inspect.signature(kind).parameters.items() if name != "params"}
    real = kind([nn.Parameter(mg.ones(2, 2))]).defaults
    assert {name: shown[name] for name in real} == real
    assert kind([nn.Parameter(mg.ones(2, 2))], **shown).defaults == real


def test_shared_keywords_are_spelled_out():
    shown = {name: each.default for name, each in inspect.signature(mg.zeros).parameters.items() if name != "shape"}
    assert shown == dict.fromkeys(["size", "dtype", "device", "memory_format"]) | {
        "requires_grad": False,
        "pin_memory": False,
    }
    assert repr(mg.zeros(2, **shown)) == repr(mg.zeros(2))
    assert list(inspect.signature(nn.ReLU).parameters) == ["inplace"]
