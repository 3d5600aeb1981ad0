"""LLVM IR for the primitives, loads and stores, on vectors of a fixed number of lanes."""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ...runtime.dtypes import FLOATS, INTEGERS, DType, bfloat16, bool_, float16, float32, float64, int64
from ..program import BITS, BOOL, NUMBER, WHOLE, Instruction

_REALS = {float16: "half", float32: "float", float64: "double"}
_INSTRUCTIONS = {
    NUMBER: {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"},
    WHOLE: {"add": "add", "sub": "sub", "mul": "mul", "and": "and", "or": "or", "xor": "xor"},
    BITS: {"add": "add", "mul": "mul", "xor": "xor", "shr": "lshr"},
    BOOL: {"and": "and", "or": "or", "xor": "xor"},
}
_COMPARISONS = {
    "lt": ("olt", "slt"),
    "le": ("ole", "sle"),
    "eq": ("oeq", "eq"),
    "ne": ("une", "ne"),
}  # floats, integers
_FROM_INTEGER = ("uitofp", "sitofp"), ("zext", "sext")  # to a float or to i64; unsigned or signed
_INTRINSICS = {"abs": "fabs", "muladd": "fmuladd"}  # the others have LLVM's names
#: Without this LLVM would split 512-bit vectors in two on some processors.
ATTRIBUTES = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'


class Vectors:
    """Writes instructions. A value is the pair that LLVM spells out everywhere: `"<type> <name>"`."""

    def __init__(self, dtype: DType, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.real = storage_type(dtype)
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
        """A cast from a float or a signed integer to a float or i64."""
        widths, own = list(_REALS.values()), element_of(x)
        if own not in widths:
            return self.convert("sitofp", x, element)
        if element == "i64":  # out of range the result is the processor's, and LLVM must not reason from it
            x = self.convert("fptosi", x, element)
            return self.emit(type_of(x), f"freeze {x}")
        return self.convert("fpext" if widths.index(element) > widths.index(own) else "fptrunc", x, element)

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

    def any(self, mask: str) -> str:
        """Whether some lane is true."""
        return self.intrinsic("vector.reduce.or", "i1", mask, overload=mask)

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
        real = self.dtype if real is None else real
        if kind != NUMBER or real == int64:
            element = {BOOL: "i1", BITS: "i32"}.get(kind, "i64")
            return f"{self.vector(element)} splat ({element} {-(1 << 63) if value == -math.inf else int(value)})"
        with np.errstate(over="ignore"):
            bits = struct.pack(">d", real.type(value)).hex()
        return f"{self.vector(_REALS[real])} splat ({_REALS[real]} 0x{bits})"

    def primitive(self, step: Instruction, args: list[str]) -> str:
        """The value of an elementwise step."""
        op, x = step.op, args[0]
        kind = WHOLE if element_of(x) == "i64" else step.kind
        if op in _COMPARISONS:
            return self.binary(f"{'icmp' if kind == WHOLE else 'fcmp'} {_COMPARISONS[op][kind == WHOLE]}", x, args[1])
        if op in _INSTRUCTIONS[kind]:
            return self.binary(_INSTRUCTIONS[kind][op], x, args[1])
        match op:
            case "costly":
                return x
            case "narrow":
                return self.decode(self.encode(x, step.value), step.value, step.kind)
            case "where":
                return self.select(*args)
            case "not":
                return self.binary("xor", x, -1)
            case "real" | "whole":
                return self.resize(x, self.real if op == "real" else "i64")
        return self.on_integers(op, *args) if kind == WHOLE else self.on_floats(step, *args)

    def on_integers(self, op: str, x: str, y: str = "") -> str:
        """They wrap, round and shift as NumPy's do. A check has refused a zero divisor or a negative exponent."""
        negative = self.binary("sub", self.constant(0, WHOLE), x)
        if op in ("neg", "abs"):
            return negative if op == "neg" else self.select(self.binary("icmp slt", x, 0), negative, x)
        if op == "right_shift":
            return self.binary("ashr", x, self.select(self.binary("icmp ult", y, 63), y, self.constant(63, WHOLE)))
        if op == "pow":
            highest = self.intrinsic("vector.reduce.or", "i64", y, overload=y)
            self.declarations.add("declare i64 @llvm.ctlz.i64(i64, i1)")
            carried = [self.constant(1, WHOLE), x, y]
            with self.loop(self.emit("i64", f"call i64 @llvm.ctlz.i64({highest}, i1 false)"), "i64 64", 1, carried):
                power, square, bits = carried
                power = self.select(self.convert("trunc", bits, "i1"), self.binary("mul", power, square), power)
                carried[:] = power, self.binary("mul", square, square), self.binary("lshr", bits, 1)
            return carried[0]
        # The processor would trap at 0, which the lanes past a row's end hold, and at -1 for the least integer.
        traps = self.binary("icmp ule", self.binary("add", y, 1), 1)
        safe = self.select(traps, self.constant(1, WHOLE), y)
        rest = self.binary("srem", x, safe)
        differ = self.binary("icmp slt", self.binary("xor", rest, y), 0)
        too_high = self.convert("sext", self.binary("and", differ, self.binary("icmp ne", rest, 0)), "i64")
        if op == "floor_divide":
            return self.select(traps, negative, self.binary("add", self.binary("sdiv", x, safe), too_high))
        return rest if op == "fmod" else self.binary("add", rest, self.binary("and", y, too_high))

    def on_floats(self, step: Instruction, *args: str) -> str:
        """The steps on floats that are not one instruction of `_INSTRUCTIONS`."""
        op, x, info, integer = step.op, args[0], np.finfo(self.dtype), f"i{8 * self.dtype.itemsize}"
        bias = info.maxexp - 1
        match op:
            case "neg":
                return self.emit(type_of(x), f"fneg {x}")
            case "fmod":
                return self.binary("frem", x, args[1])
            case "patched":
                value, wrong, *operands = args
                result = [value]
                with self.loop("i64 0", self.convert("zext", self.any(wrong), "i64"), 1, result):
                    result[0] = self.select(wrong, self.on_floats(step._replace(op=step.value), *operands), value)
                return result[0]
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

    def decode(self, x: str, dtype: DType, kind: str = NUMBER) -> str:
        """Stored elements as values of a kind."""
        if dtype == bool_:
            x = self.binary("icmp ne", x, 0)
        if dtype == bool_ and kind == BOOL:
            return x
        if dtype not in FLOATS:
            element = "i64" if kind == WHOLE else self.real
            return self.convert(_FROM_INTEGER[element == "i64"][dtype.kind == "i"], x, element)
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
            return self.convert("trunc", self.resize(x, "i64"), storage_type(dtype))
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
