"""Native functions written as Python: integer arithmetic, loops and calls that come out as LLVM IR.

Every parameter of a routine is a 64-bit word, be it a size, a stride in bytes or an address. So a routine with three
of them is a job for the thread pool.
"""

from __future__ import annotations

import ctypes
import platform
import struct
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from ...runtime import jit
from ...runtime.arrays import Layout, Shape
from ...runtime.dtypes import float32
from ..loops import broadcast_strides, merged_axes
from .vectors import ATTRIBUTES, Vectors, name_of, type_of

_BFDOT = "aarch64.neon.bfdot.v4f32.v8bf16"


class Processor(NamedTuple):
    """What the routines' code depends on."""

    lanes: int  # of float32 in a register
    registers: int
    #: LLVM's name for the instruction that adds the dot products of pairs of bfloat16 to float32, if there is one.
    pair_dot: str | None

    @classmethod
    def this(cls) -> Processor:
        features = jit.cpu_features()
        if "avx512f" in features:
            return cls(16, 32, "x86.avx512bf16.dpbf16ps.512" if "avx512bf16" in features else None)
        if "sse" in features:
            return cls(8 if "avx" in features else 4, 16, None)
        return cls(4, 32, _BFDOT if "bf16" in features or _linux_on_arm_has_bf16() else None)


@cache
def _linux_on_arm_has_bf16() -> bool:
    """LLVM does not list this feature there. It is the bit HWCAP2_BF16 of AT_HWCAP2."""
    return (sys.platform, platform.machine()) == ("linux", "aarch64") and bool(
        ctypes.CDLL(None).getauxval(26) >> 14 & 1
    )


def _operator(instruction: str) -> Callable[[Word, Word | int], Word]:
    return lambda a, b: Word(a.ir, a.ir.binary(instruction, a.value, spelled(b)))


class Word:
    """An integer of the code that is being written. A comparison gives a truth value of that code."""

    def __init__(self, ir: Routine, value: str) -> None:
        self.ir, self.value = ir, value

    __add__, __sub__, __mul__, __floordiv__, __mod__ = map(_operator, ("add", "sub", "mul", "udiv", "urem"))
    __lt__, __gt__, __and__, __or__ = map(_operator, ("icmp slt", "icmp sgt", "and", "or"))

    def at_most(self, limit: Word | int) -> Word:
        """The smaller of the two."""
        return self.ir.choose(self < limit, self, limit)

    def at_least(self, limit: Word | int) -> Word:
        """The larger of the two."""
        return self.ir.choose(self > limit, self, limit)


def spelled(x: Word | int) -> str:
    """A word or a constant as a value of `Vectors`."""
    return x.value if isinstance(x, Word) else f"i64 {int(x)}"


class Routine(Vectors):
    """Writes one function, on vectors of float32 that fill a register."""

    def __init__(self, processor: Processor) -> None:
        super().__init__(float32, processor.lanes)
        self.processor = processor
        self.signature: list[str] = []

    def parameters(self, count: int) -> list[Word]:
        """Declare the function's parameters."""
        self.signature = [f"i64 {self.fresh()}" for _ in range(count)]
        return [Word(self, value) for value in self.signature]

    @contextmanager
    def range(
        self, start: Word | int, stop: Word | int, step: Word | int = 1, carried: list[str] | None = None
    ) -> Iterator[Word]:
        """`Vectors.loop` on words."""
        with self.loop(spelled(start), spelled(stop), spelled(step), carried or []) as index:
            yield Word(self, index)

    @contextmanager
    def when(self, condition: Word, carried: list[str] | None = None) -> Iterator[None]:
        """`if condition`. The body may update `carried`."""
        before, body, done, skipped = self.block, self.fresh("%then"), self.fresh("%done"), list(carried or ())
        self.enter(body, f"{condition.value}, label {body}, label {done}")
        yield
        last = self.block
        self.enter(done, f"label {done}")
        if carried:
            carried[:] = [
                self.emit(type_of(old), f"phi {type_of(old)} [{name_of(old)}, {before}], [{name_of(new)}, {last}]")
                for old, new in zip(skipped, carried)
            ]

    def choose(self, condition: Word, yes: Word | int, no: Word | int) -> Word:
        """`yes if condition else no`."""
        return Word(self, self.select(condition.value, spelled(yes), spelled(no)))

    def call(self, code: Word, *args: Word | int) -> None:
        """Call the routine at an address."""
        self.lines.append(f"  call void {name_of(self.pointer(code))}({', '.join(map(spelled, args))})")

    def pointer(self, address: Word) -> str:
        """An address as LLVM's loads and stores take it."""
        return self.convert("inttoptr", address.value, "ptr")

    def stack(self, size: Word | int) -> Word:
        """The address of `size` bytes that last until the function returns."""
        return Word(self, self.convert("ptrtoint", self.emit("ptr", f"alloca i8, {spelled(size)}, align 64"), "i64"))

    def get(self, address: Word, ir_type: str) -> str:
        """The value at an address."""
        return self.emit(ir_type, f"load {ir_type}, {self.pointer(address)}, align 1")

    def put(self, address: Word, value: str) -> None:
        """Store a value."""
        self.lines.append(f"  store {value}, {self.pointer(address)}, align 1")

    def prefetch(self, address: Word) -> None:
        """Ask for a line of memory in the cache. The address need not be valid."""
        self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.lines.append(f"  call void @llvm.prefetch.p0({self.pointer(address)}, i32 0, i32 3, i32 1)")

    def words(self, address: Word, count: int) -> list[Word]:
        """The words from an address on."""
        return [Word(self, self.get(address + 8 * index, "i64")) for index in range(count)]

    def fields(self, address: Word, kind: type[Any]) -> SimpleNamespace:
        """The words of a named tuple of this kind, by their names."""
        return SimpleNamespace(**dict(zip(kind._fields, self.words(address, len(kind._fields)))))

    def locate(self, index: Word, axes: Word, starts: Sequence[Word]) -> list[Word]:
        """Where the matrix `index` of each batch is, given where the batches start and their `batch_axes`."""
        (rank,), carried = self.words(axes, 1), [x.value for x in (index, *starts)]
        with self.range(0, rank, 1, carried) as axis:
            size, *strides = self.words(axes + 8 + axis * (8 * len(carried)), len(carried))
            rest, *places = (Word(self, value) for value in carried)
            carried[:] = [x.value for x in (rest // size, *(at + rest % size * by for at, by in zip(places, strides)))]
        return [Word(self, value) for value in carried[1:]]

    def _first(self, count: Word) -> str:
        limit = self.convert("trunc", count.at_most(self.lanes).value, "i32")
        return self.binary("icmp slt", self.ramp("i32"), self.splat(limit))

    def load(self, address: Word, element: str, count: Word | None = None, stride: Word | None = None) -> str:
        """A vector. With a `count`, lanes from there on are zero and not read, and the others may be `stride` apart."""
        vector = self.vector(element)
        if count is None:
            return self.get(address, vector)
        function, pointer = "masked.load", self.pointer(address)
        if stride is not None:
            function = "masked.gather"
            pointer = self.offset(pointer, self.binary("mul", self.splat(stride.value), self.ramp("i64")))
        return self.intrinsic(function, vector, pointer, "i32 1", self._first(count), f"{vector} zeroinitializer")

    def store(self, address: Word, value: str, count: Word | None = None) -> None:
        """Store a vector, or its first `count` lanes."""
        if count is None:
            self.put(address, value)
        else:
            pointer, mask = self.pointer(address), self._first(count)
            self.intrinsic("masked.store", "void", value, pointer, "i32 1", mask, overload=value)

    def external(self, name: str, result: str, *args: str, flags: str = "") -> str:
        """A call of the intrinsic with this full name."""
        self.declarations.add(f"declare {result} @llvm.{name}({', '.join(map(type_of, args))})")
        return self.emit(result, f"call {flags} {result} @llvm.{name}({', '.join(args)})")

    def source(self) -> str:
        """The module that defines `routine`."""
        # Buffers are larger than the page that guards a stack's end, so it is probed. Windows always does that.
        probes = "" if sys.platform == "win32" else '"probe-stack"="inline-asm"'
        features = '"target-features"="+neon,+bf16"' if self.processor.pair_dot == _BFDOT else ""
        header = f"define void @routine({', '.join(self.signature)}) #0 {probes} {features} {{\nstart:"
        return "\n".join([*sorted(self.declarations), header, *self.lines, "  ret void\n}", ATTRIBUTES])


@cache
def compiled(write: Callable[..., None], processor: Processor, *variant: Hashable) -> jit.Code:
    """The routine that `write(ir, *variant)` writes. There are few, so they are kept for ever."""
    ir = Routine(processor)
    write(ir, *variant)
    return jit.compile_ir(ir.source(), "routine")[0]


class _Plan(bytes):
    fields: Sequence[Any]  # code is freed when nothing holds it


def as_plan(fields: Sequence[object]) -> bytes:
    """A job's plan. A field that is a tuple of words is put at the end, and stands for its offset in the plan."""
    head, tail = [], list[int]()
    for field in fields:
        head.append(8 * (len(fields) + len(tail)) if isinstance(field, tuple) else field)
        tail += field if isinstance(field, tuple) else ()
    plan = _Plan(struct.pack(f"{len(head) + len(tail)}q", *head, *tail))
    plan.fields = fields
    return plan


def batch_axes(shape: Shape, arrays: Sequence[Layout]) -> Shape:
    """The words from which `Routine.locate` finds the matrices of arrays that are broadcast to a batch of `shape`."""
    axes = merged_axes(shape, [broadcast_strides(x.shape[:-2], x.strides, shape) for x in arrays], range(len(shape)))
    return len(axes), *(word for size, steps in reversed(axes) for word in (size, *steps))
