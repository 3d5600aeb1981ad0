"""Run a brief job as a Python built-in. On a few elements, a call through ctypes takes ten times the arithmetic."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache

from . import jit
from .arrays import Launch

# `%self` is a bytes object: the job's address, the number of its chunks, and its plan.
_IR = """
define ptr @shortcut(ptr %self, ptr %args) {{
start:
  %head = getelementptr i8, ptr %self, i64 {contents}
  %job = load ptr, ptr %head
  %chunks.at = getelementptr i64, ptr %head, i64 1
  %chunks = load i64, ptr %chunks.at
  %plan = getelementptr i64, ptr %head, i64 2
  br label %work
work:
  %chunk = phi i64 [0, %start], [%next, %work]
  call void %job(ptr %plan, ptr %args, i64 %chunk)
  %next = add i64 %chunk, 1
  %more = icmp slt i64 %next, %chunks
  br i1 %more, label %work, label %done
done:
  %none = call ptr inttoptr (i64 {new_reference} to ptr)(ptr inttoptr (i64 {none} to ptr))
  ret ptr %none
}}
"""


def _api(name: str) -> int:
    """The address of a function of CPython's stable interface."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


@cache
def _built_in() -> Callable[[bytes], Launch]:
    """A function that binds the native code to a `%self`."""
    source = _IR.format(contents=bytes.__basicsize__ - 1, new_reference=_api("Py_NewRef"), none=id(None))
    # A PyMethodDef (name, code, METH_O, doc). Built-ins point at it until the process ends, so it is never freed.
    name = ctypes.create_string_buffer(b"launch")
    definition = (ctypes.c_void_p * 4)(ctypes.addressof(name), jit.compile_ir(source, "shortcut")[0], 8, None)
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(_api("Py_IncRef"))((name, definition))
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return lambda bound: new(_api("PyCFunction_NewEx"))(definition, bound, None)


def shortcut(job: int, plan: bytes, chunks: int) -> Launch:
    """Runs the chunks of a job one after another, without letting other Python threads in."""
    return _built_in()(struct.pack("Qq", job, chunks) + plan)
