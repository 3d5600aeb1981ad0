"""Turn LLVM IR into machine code for this processor."""

import importlib.util
import itertools
import threading
from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter
from typing import Any

from .interrupts import uninterrupted
from .locks import fork_safe

AVAILABLE = importlib.util.find_spec("llvmlite") is not None

_lock = fork_safe(threading.RLock())
_serial = itertools.count()
_unused: list[object] = []  # modules that are to be unloaded


@cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@cache
@uninterrupted()
def cpu_features() -> frozenset[str]:
    """The instruction set extensions of this processor, by LLVM's names."""
    return frozenset(name for name, present in _llvm().get_host_cpu_features().items() if present)


@cache
def _compiler() -> tuple[Any, Any]:
    """What makes object code, and what loads it."""
    llvm = _llvm()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=1, jit=True
    )
    loader = llvm.create_lljit_compiler(machine)
    # A worker thread may still be inside the code while Python shuts down.
    loader.close = lambda: None
    return machine, loader


class Code(int):
    """The address of a compiled function. Its module is unloaded some time after the last of these has gone."""

    release: Callable[[], None]
    # This runs in any thread at any moment, so it calls neither LLVM nor Python, which would swallow a Ctrl-C.
    __del__ = property(attrgetter("release"))


@uninterrupted()  # llvmlite's lock and finalizers are written in Python
def compile_ir(source: str, *names: str) -> list[Code]:
    """Compile a module and return its functions `names`."""
    with _lock:
        llvm, (machine, loader) = _llvm(), _compiler()
        _unused.clear()
        # A context keeps every constant that it has seen, so each module has its own.
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            builder = llvm.JITLibraryBuilder().add_object_img(machine.emit_object(module)).add_current_process()
        for name in names:
            builder.export_symbol(name)
        library = builder.link(loader, f"module{next(_serial)}")
        functions = [Code(library[name]) for name in names]
        for function in functions:
            function.release = partial(_unused.append, library)
        return functions


def read_argument(result: str, position: int, ir_type: str = "ptr") -> str:
    """IR that loads a job's argument from `%args`: where an array starts, or a number as a double."""
    return f"""
  {result}.at = getelementptr i64, ptr %args, i64 {position}
  {result} = load {ir_type}, ptr {result}.at"""


def read_word(result: str, position: int | str) -> str:
    """IR that loads one 64-bit word of the table `%plan`."""
    return f"""
  {result}.at = getelementptr i64, ptr %plan, i64 {position}
  {result} = load i64, ptr {result}.at"""
