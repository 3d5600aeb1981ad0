"""Turn LLVM IR into machine code for this processor, and let that code read Python's arrays."""

import importlib.util
import threading
from functools import cache
from typing import Any

from .locks import fork_safe

AVAILABLE = importlib.util.find_spec("llvmlite") is not None

_lock = fork_safe(threading.RLock())


@cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@cache
def cpu_features() -> frozenset[str]:
    """The instruction set extensions of this processor, by LLVM's names."""
    return frozenset(name for name, present in _llvm().get_host_cpu_features().items() if present)


@cache
def _engine() -> Any:
    llvm = _llvm()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=1, jit=True
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    # Never unload the code: a worker thread may still be inside it while Python shuts down.
    engine.close = lambda: None
    return engine


def compile_ir(source: str, *names: str) -> list[int]:
    """Compile a module and return the addresses of its functions `names`, which must be new names."""
    with _lock:
        engine, module = _engine(), _llvm().parse_assembly(source)
        module.verify()
        engine.add_module(module)
        engine.finalize_object()
        return [engine.get_function_address(name) for name in names]


def read_argument(result: str, position: int, ir_type: str = "ptr") -> str:
    """IR that loads an array's data pointer, or a float's value, from the Python tuple `%args`.

    Both are the first field after the object header, where C extensions read them too. Asking for
    the pointer from Python would cost more than a whole small kernel.
    """
    return f"""
  {result}.slot = getelementptr i8, ptr %args, i64 {tuple.__basicsize__ + position * tuple.__itemsize__}
  {result}.object = load ptr, ptr {result}.slot
  {result}.field = getelementptr i8, ptr {result}.object, i64 {object.__basicsize__}
  {result} = load {ir_type}, ptr {result}.field"""


def read_word(result: str, position: int | str) -> str:
    """IR that loads one 64-bit word of the table `%plan`."""
    return f"""
  {result}.at = getelementptr i64, ptr %plan, i64 {position}
  {result} = load i64, ptr {result}.at"""
