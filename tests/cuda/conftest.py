"""Tests that take `gpu` run twice: on the stand-in for CuPy, and on a real GPU if there is one."""

import gc
import importlib
import shutil
import sys

import pytest

import minigrad.cuda
from minigrad.runtime import cublas, cuda

from . import blas, double, installed, memory, shim

for module in (blas, double, installed, memory, shim):
    for value in vars(module).values():
        if isinstance(value, type) and value.__module__ == module.__name__:
            value.__module__ = "cupy"
    module.__name__ = "cupy"  # so that `compile` takes their code for CuPy's, and not for a user's


@pytest.fixture(scope="session")
def cupy():
    """The real one."""
    pytest.importorskip("cupy", reason="needs the 'test-cuda' extra")
    importlib.import_module("cupyx")  # which cannot be imported once the stand-in is in CuPy's place
    return sys.modules["cupy"]


def new_machine(cupy, folder):
    return double.Machine(installed.Installed(cupy), shim.Shim(folder))


@pytest.fixture(scope="session")
def session_machine(cupy, tmp_path_factory):
    if shutil.which("g++") is None or sys.platform != "linux":
        pytest.skip("needs g++ on Linux")
    # Kernels remember their backend, so the backends live as long as the machine.
    return new_machine(cupy, tmp_path_factory.mktemp("cuda")), {}


@pytest.fixture
def machine(session_machine, monkeypatch):
    """The stand-in, in CuPy's place."""
    machine, backends = session_machine
    monkeypatch.setitem(sys.modules, "cupy", machine.cupy)
    monkeypatch.setattr(cuda, "_backends", backends)
    monkeypatch.setattr(cublas, "library", lambda name="cublas": machine.cublas)
    machine.forget()
    yield machine
    assert machine.current == 0, "another GPU was left current"
    assert not machine.unguarded, "pinned memory was given back while a copy could still be reading it"
    for backend in backends.values():
        backend.synchronize()  # so that a fault that was never read fails its own test


@pytest.fixture(autouse=True)
def tf32_restored(monkeypatch):
    monkeypatch.setattr(cublas, "allow_tf32", False)


@pytest.fixture
def no_garbage():
    """For tests that count bytes. With the collector off, only what the test itself drops is freed between counts."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


class Gpu:
    """`name` is the device. `machine` is None on a real one."""

    def __init__(self, name, machine=None):
        self.name, self.machine = name, machine

    def prepare(self, workloads, dtype):
        """Build the kernels of all of `workloads` in one go, which is several times quicker than one by one."""
        if self.machine is not None:
            self.machine.shim.build(self.machine.sources(workloads, dtype))


@pytest.fixture(params=["double", "real_gpu"])
def gpu(request):
    if request.param == "double":
        return Gpu("cuda:0", request.getfixturevalue("machine"))
    request.getfixturevalue("cupy")
    if not minigrad.cuda.is_available():
        pytest.skip("needs a GPU, and CuPy finds none")
    return Gpu("cuda:0")
