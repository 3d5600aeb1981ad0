"""LLVM IR for the primitives, loads and stores, on vectors of a fixed number of lanes."""

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ...runtime.dtypes import INTEGERS, DType, bfloat16, bool_, float16, float32, float64
from ..program import BITS, BOOL, NUMBER, Instruction

_REALS = {float16: "half", float32: "float", float64: "double"}
_INSTRUCTIONS = {
    NUMBER: {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "fmod": "frem"},
    BITS: {"add": "add", "mul": "mul", "xor": "xor", "shr": "lshr"},
    BOOL: {"and": "and", "or": "or", "xor": "xor"},
}
_COMPARISONS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_INTRINSICS = {"abs": "fabs", "muladd": "fmuladd"}  # the others have LLVM's names
#: Without this LLVM would split 512-bit vectors in two on some processors.
ATTRIBUTES = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'


class Vectors:
    """Writes instructions. A value is the pair that LLVM spells out everywhere: `"<type> <name>"`."""

    def __init__(self, dtype: DType, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.real = _REALS[dtype]
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self.block = "%start"
        self._names = itertools.count()

    def fresh(self, prefix: str = "%v") -> str:
        """A name not used before."""
        return f"{prefix}{next(self._names)}"

    def emit(self, result_type: str, instruction: str) -> str:
        """Append an instruction and return its value."""
        name = self.fresh()
        self.lines.append(f"  {name} = {instruction}")
        return f"{result_type} {name}"

    def enter(self, label: str, jump: str) -> None:
        """End the block with a branch, and begin the block `label`."""
        self.lines += [f"  br {jump}", f"{label[1:]}:"]
        self.block = label

    def offset(self, pointer: str, count: str, element: str = "i8") -> str:
        """The address `count` elements further on, or a vector of them."""
        result = self.vector("ptr") if count.startswith("<") else "ptr"
        return self.emit(result, f"getelementptr {element}, {pointer}, {count}")

    @contextmanager
    def loop(self, start: str, stop: str, step: int | str, carried: list[str]) -> Iterator[str]:
        """`for index in range(start, stop, step)`. The body updates `carried`, which outlives the loop."""
        before, head, body, done = self.block, self.fresh("%head"), self.fresh("%body"), self.fresh("%done")
        self.enter(head, f"label {head}")
        phis_at, initial = len(self.lines), [start, *carried]
        current = [f"{type_of(value)} {self.fresh()}" for value in initial]
        self.enter(body, f"{self.binary('icmp slt', current[0], stop)}, label {body}, label {done}")
        carried[:] = current[1:]
        yield current[0]
        following = [self.binary("add", current[0], step), *carried]
        self.lines[phis_at:phis_at] = [
            f"  {name_of(now)} = phi {type_of(now)} [{name_of(first)}, {before}], [{name_of(then)}, {self.block}]"
            for now, first, then in zip(current, initial, following)
        ]
        self.enter(done, f"label {head}")
        carried[:] = current[1:]

    def vector(self, element: str) -> str:
        """The vector type of `element`."""
        return f"<{self.lanes} x {element}>"

    def binary(self, instruction: str, a: str, b: str | int) -> str:
        """`a <instruction> b`, where an integer `b` stands for a constant of `a`'s type."""
        if isinstance(b, int):
            operand = f"splat ({element_of(a)} {b})" if a.startswith("<") else str(b)
        else:
            operand = name_of(b)
        result = type_of(a)
        if "cmp" in instruction:
            result = result.replace(element_of(a), "i1")
        return self.emit(result, f"{instruction} {a}, {operand}")

    def convert(self, instruction: str, x: str, element: str) -> str:
        """A cast of every lane to the type `element`."""
        result = self.vector(element) if x.startswith("<") else element
        return x if result == type_of(x) else self.emit(result, f"{instruction} {x} to {result}")

    def resize(self, x: str, element: str) -> str:
        """A cast from one float type to another."""
        widths = list(_REALS.values())
        return self.convert("fpext" if widths.index(element) > widths.index(element_of(x)) else "fptrunc", x, element)

    def select(self, condition: str, yes: str, no: str) -> str:
        """`yes` where the condition holds, else `no`."""
        return self.emit(type_of(yes), f"select {condition}, {yes}, {no}")

    def intrinsic(self, name: str, result: str, *args: str, overload: str | None = None) -> str:
        """A call of `llvm.<name>`, which LLVM tells apart by the vector type `overload`."""
        element = element_of(overload or result)
        suffix = {"half": "f16", "float": "f32", "double": "f64"}.get(element, element)
        pointer = {"load": ".p0", "store": ".p0", "gather": f".v{self.lanes}p0", "scatter": f".v{self.lanes}p0"}
        function = f"@llvm.{name}.v{self.lanes}{suffix}{pointer.get(name.removeprefix('masked.'), '')}"
        self.declarations.add(f"declare {result} {function}({', '.join(map(type_of, args))})")
        text = f"call {result} {function}({', '.join(args)})"
        if result != "void":
            return self.emit(result, text)
        self.lines.append(f"  {text}")
        return result

    def splat(self, scalar: str) -> str:
        """A vector with `scalar` in every lane."""
        result = self.vector(type_of(scalar))
        first = self.emit(result, f"insertelement {result} poison, {scalar}, i32 0")
        return self.emit(result, f"shufflevector {first}, {result} poison, {self.vector('i32')} zeroinitializer")

    def shuffle(self, a: str, b: str, lanes: Sequence[int]) -> str:
        """A vector of these lanes, where those of `b` are numbered after those of `a`."""
        indices = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.emit(f"<{len(lanes)} x {element_of(a)}>", f"shufflevector {a}, {b}, {indices}")

    def ramp(self, element: str) -> str:
        """The constant 0, 1, 2, ..."""
        return f"{self.vector(element)} <{', '.join(f'{element} {lane}' for lane in range(self.lanes))}>"

    def constant(self, value: float, kind: str = NUMBER, real: DType | None = None) -> str:
        """A literal in every lane."""
        if kind != NUMBER:
            element = "i1" if kind == BOOL else "i32"
            return f"{self.vector(element)} splat ({element} {int(value)})"
        real = self.dtype if real is None else real
        with np.errstate(over="ignore"):
            bits = struct.pack(">d", real.type(value)).hex()
        return f"{self.vector(_REALS[real])} splat ({_REALS[real]} 0x{bits})"

    def primitive(self, step: Instruction, args: list[str]) -> str:
        """The value of an elementwise step."""
        op, x = step.op, args[0]
        if op in _COMPARISONS:
            return self.binary(f"fcmp {_COMPARISONS[op]}", x, args[1])
        if op in _INSTRUCTIONS[step.kind]:
            return self.binary(_INSTRUCTIONS[step.kind][op], x, args[1])
        info, integer = np.finfo(self.dtype), f"i{8 * self.dtype.itemsize}"
        bias = info.maxexp - 1
        match op:
            case "costly":
                return x
            case "narrow":
                return self.decode(self.encode(x, step.value), step.value)
            case "where":
                return self.select(*args)
            case "not":
                return self.binary("xor", x, 1)
            case "neg":
                return self.emit(type_of(x), f"fneg {x}")
            case "real":
                return self.convert("sitofp", x, self.real)
            case "pow2":
                # Adding 2 ** nmant leaves the biased exponent in the low bits, and NaN is harmless.
                biased = self.binary("fadd", x, self.constant(2.0**info.nmant + bias))
                bits = self.binary("shl", self.convert("bitcast", biased, integer), info.nmant)
                return self.convert("bitcast", bits, self.real)
            case "exponent":
                bits = self.binary("lshr", self.convert("bitcast", x, integer), info.nmant)
                return self.convert("sitofp", self.binary("sub", self.convert("trunc", bits, "i32"), bias), self.real)
            case "mantissa":
                bits = self.binary("and", self.convert("bitcast", x, integer), (1 << info.nmant) - 1)
                return self.convert("bitcast", self.binary("or", bits, bias << info.nmant), self.real)
        return self.intrinsic(_INTRINSICS.get(op, op), type_of(x), *args)

    def decode(self, x: str, dtype: DType) -> str:
        """Stored elements as the kernel's numbers, or truth values."""
        if dtype == bool_:
            return self.binary("icmp ne", x, 0)
        if dtype in INTEGERS:
            return self.convert("uitofp" if dtype.kind == "u" else "sitofp", x, self.real)
        if dtype == float16:
            x = self.convert("bitcast", x, "half")
        if dtype == bfloat16:
            x = self.convert("bitcast", self.binary("shl", self.convert("zext", x, "i32"), 16), "float")
        return self.resize(x, self.real)

    def encode(self, x: str, dtype: DType) -> str:
        """The kernel's numbers, or truth values, as elements to store."""
        if dtype == bool_:
            return self.convert("zext", x, "i8")
        if dtype in INTEGERS:
            return self.convert("trunc", self.convert("fptosi", x, "i64"), storage_type(dtype))
        if dtype == float64:
            return self.resize(x, "double")
        x = self.resize(x, "float")
        if dtype == float16:
            return self.convert("bitcast", self.resize(x, "half"), "i16")
        if dtype == bfloat16:
            bits = self.convert("bitcast", x, "i32")
            to_even = self.binary("add", self.binary("and", self.binary("lshr", bits, 16), 1), 0x7FFF)
            rounded = self.binary("lshr", self.binary("add", bits, to_even), 16)
            rounded = self.select(self.binary("fcmp uno", x, x), self.constant(0x7FC0, BITS), rounded)
            return self.convert("trunc", rounded, "i16")
        return x


def storage_type(dtype: DType) -> str:
    """The LLVM type in which elements of `dtype` are moved."""
    return _REALS[dtype] if dtype in (float32, float64) else f"i{8 * dtype.itemsize}"


def type_of(value: str) -> str:
    """The type part of a value."""
    return value[: value.index(">") + 1] if value.startswith("<") else value.partition(" ")[0]


def name_of(value: str) -> str:
    """The name or literal part of a value."""
    return value[len(type_of(value)) + 1 :]


def element_of(value: str) -> str:
    """The type of one lane of a value, or of a type."""
    return type_of(value).rpartition(" ")[2].rstrip(">")
