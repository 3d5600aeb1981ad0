"""Launch a small CPU kernel without running any Python.

On a few elements, comparing strides, allocating the results and going through ctypes take ten times as
long as the arithmetic. One native function, made a Python built-in, does all three from a table.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from ..backend import jit
from .spec import Output

_TYPE = -1  # in a check, in the place of an axis
_WORD = tuple.__itemsize__

# `%self` is (table, plan, objects that the table points at). The table has the job and three counts; then
# (argument, axis, expected word) for each check; then (function, operand) for each item of the job's tuple,
# which is made by calling the function on the argument in that place, or else on the operand.
_IR = """
define ptr @shortcut(ptr %self, ptr %given) {{
start:
  %args = getelementptr i8, ptr %self, i64 0
  {read_self}
  {read_head}
  %given.items = getelementptr i8, ptr %given, i64 {items}
  br label %check
check:
  %checked = phi i64 [0, %start], [%checked.next, %compare]
  %row = phi ptr [%first.row, %start], [%row.next, %compare]
  %all.checked = icmp eq i64 %checked, %checks
  br i1 %all.checked, label %allocate, label %look
look:
  %check.words = load <3 x i64>, ptr %row, align 8
  %position = extractelement <3 x i64> %check.words, i32 0
  %axis = extractelement <3 x i64> %check.words, i32 1
  %expected = extractelement <3 x i64> %check.words, i32 2
  %object.at = getelementptr ptr, ptr %given.items, i64 %position
  %object = load ptr, ptr %object.at
  %type.at = getelementptr i8, ptr %object, i64 {type}
  %of.type = icmp eq i64 %axis, {of_type}
  br i1 %of.type, label %compare, label %stride
stride:
  %strides.at = getelementptr i8, ptr %object, i64 {strides}
  %strides = load ptr, ptr %strides.at
  %stride.at = getelementptr i64, ptr %strides, i64 %axis
  br label %compare
compare:
  %actual.at = phi ptr [%type.at, %look], [%stride.at, %stride]
  %actual = load i64, ptr %actual.at
  %same = icmp eq i64 %actual, %expected
  %checked.next = add i64 %checked, 1
  %row.next = getelementptr i64, ptr %row, i64 3
  br i1 %same, label %check, label %decline
decline:
  %none = call ptr {Py_NewRef}(ptr {none})
  ret ptr %none
allocate:
  %tuple = call ptr {PyTuple_New}(i64 %total)
  %tuple.items = getelementptr i8, ptr %tuple, i64 {items}
  %no.tuple = icmp eq ptr %tuple, null
  br i1 %no.tuple, label %fail, label %fill
fill:
  %index = phi i64 [0, %allocate], [%index.next, %store]
  %function.at = getelementptr [2 x ptr], ptr %row, i64 %index, i64 0
  %operand.at = getelementptr [2 x ptr], ptr %row, i64 %index, i64 1
  %argument.at = getelementptr ptr, ptr %given.items, i64 %index
  %is.argument = icmp slt i64 %index, %arguments
  %source.at = select i1 %is.argument, ptr %argument.at, ptr %operand.at
  %source = load ptr, ptr %source.at
  %function = load ptr, ptr %function.at
  %item = call ptr %function(ptr %source)
  %no.item = icmp eq ptr %item, null
  br i1 %no.item, label %fail, label %store
store:
  %item.at = getelementptr ptr, ptr %tuple.items, i64 %index
  store ptr %item, ptr %item.at
  %index.next = add i64 %index, 1
  %full = icmp eq i64 %index.next, %total
  br i1 %full, label %run, label %fill
run:
  %kernel = inttoptr i64 %job to ptr
  call void %kernel(ptr %kernel.plan, ptr %tuple, i64 0)
  %results = call ptr {PyTuple_GetSlice}(ptr %tuple, i64 %arguments, i64 %total)
  call void {Py_DecRef}(ptr %tuple)
  ret ptr %results
fail:
  call void {Py_DecRef}(ptr %tuple)
  ret ptr null
}}
"""


def _api(name: str) -> int:
    """The address of a function of CPython's stable interface."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


@cache
def _built_in() -> Callable[[tuple[Any, ...]], Any]:
    """A function that binds the native code to a `%self`."""
    pointers = {name: _api(name) for name in ("Py_NewRef", "Py_DecRef", "PyTuple_New", "PyTuple_GetSlice")}
    head = [jit.read_word(f"%{name}", place) for place, name in enumerate(("job", "checks", "arguments", "total"))]
    source = _IR.format(
        read_self=jit.read_argument("%plan", 0) + jit.read_argument("%kernel.plan", 1),
        read_head="".join(head) + f"\n  %first.row = getelementptr i64, ptr %plan, i64 {len(head)}",
        items=tuple.__basicsize__,
        type=object.__basicsize__ - _WORD,
        strides=object.__basicsize__ + 3 * _WORD,  # after an array's data, rank and shape
        of_type=_TYPE,
        **{name: f"inttoptr (i64 {at} to ptr)" for name, at in (pointers | {"none": id(None)}).items()},
    )
    # A PyMethodDef (name, code, METH_O, doc). Built-ins point at it until the process ends, so it is never freed.
    name = ctypes.create_string_buffer(b"launch")
    definition = (ctypes.c_void_p * 4)(ctypes.addressof(name), jit.compile_ir(source, "shortcut")[0], 8, None)
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(_api("Py_IncRef"))((name, definition))
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return lambda bound: new(_api("PyCFunction_NewEx"))(definition, bound, None)


def shortcut(job: int, plan: np.ndarray, args: Sequence[Any], outputs: Sequence[Output]) -> Callable[..., Any]:
    """A function from a tuple of arguments to the results, or to None unless they are laid out like `args`.

    It must be given as many arguments as `args`, with the same shapes and dtypes.
    """
    checks, items = [], []
    for position, arg in enumerate(args):
        is_array = isinstance(arg, np.ndarray)
        checks.append((position, _TYPE, id(type(arg))))
        checks += [(position, *stride) for stride in enumerate(arg.strides if is_array else ())]
        items.append((_api("Py_NewRef" if is_array else "PyNumber_Float"), 0))
    makers = [partial(np.empty, output.shape, output.dtype) for output in outputs]
    items += [(_api("PyObject_CallNoArgs"), id(maker)) for maker in makers]
    table = np.array([job, len(checks), len(args), len(items), *(word for row in checks + items for word in row)])
    return _built_in()((table, plan, makers, [type(arg) for arg in args]))
