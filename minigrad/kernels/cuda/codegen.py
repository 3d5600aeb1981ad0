"""A kernel as CUDA C++ that needs no header: the `body` of a job, to which `runtime/cuda_jobs.py` adds the entry.

Threads lie along a row in x and across rows in y, and stride over the grid in both. A thread moves a
pack of neighbouring elements at a time. As on the CPU, a row gets one sweep for each group of
reductions and a last one for the outputs.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...runtime import dtypes
from ...runtime.cuda_jobs import FLOAT, INTEGER
from ...runtime.dtypes import DType
from ..loops import CONTIGUOUS, PARTIAL, STRIDED, UNIFORM, Access
from ..program import BITS, BOOL, NUMBER, REDUCTIONS, WHOLE, Instruction, Program
from .prelude import BODY, PRELUDE, STORED, declared

#: The composites that we take from CUDA's maths library. Its `normcdf` takes more instructions than our Φ.
NATIVE = ("exp", "expm1", "log", "log1p", "log2", "log10", "tanh", "erf", "erfc", "exp2", "sin", "cos", "fmod")

_KINDS = {NUMBER: "real", BOOL: "bool", BITS: "unsigned", WHOLE: "i64"}
_OPERATORS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}"},
    **{"lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "ne": "{} != {}", "where": "{} ? {} : {}"},
    **{"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "not": "!{}", "shr": "{} >> {}"},
    **{"real": "(real){}", "costly": "{}", "columns": "(real)columns", "column": "(real)(column + i)"},
    **{"position": "(unsigned)(row * columns + column + i)", "whole": "(i64){}"},
}
_ON_INTEGERS = {
    **{name: f"(i64)((u64){{}} {sign} (u64){{}})" for name, sign in zip(("add", "sub", "mul"), "+-*")},
    **{name: f"whole_{name}({{}}, divisor({{}}, faults))" for name in ("fmod", "remainder", "floor_divide")},
    **{"neg": "(i64)-(u64){}", "abs": "{0} < 0 ? (i64)-(u64){0} : {0}", "not": "~{}"},
    **{"pow": "whole_pow({}, {}, faults)", "right_shift": "{0} >> ((u64){1} < 63 ? {1} : 63)"},
}
_FUNCTIONS = {"abs": "fabs", "muladd": "fma"}  # the others have C's names


class Variant(NamedTuple):
    """All that the generated code depends on."""

    program: Program
    dtype: DType
    accesses: tuple[Access, ...]
    outer_loops: int
    width: int  # elements in a pack; it divides the length of a row
    one_pack: bool  # a thread has at most one pack of a row, so values stay in registers between sweeps


def number_kinds(program: Program, dtype: DType) -> dict[int, str]:
    """The positions of the arguments that a kernel takes as numbers, and how it takes each."""
    steps = [step for step in program.steps if step.op in ("number", "word")]
    return {step.value: INTEGER if step.is_integer(dtype) else FLOAT for step in steps}


def may_fail(program: Program, dtype: DType) -> bool:
    """Whether a kernel takes `faults`."""
    return any(step.is_integer(dtype) and "faults" in _ON_INTEGERS.get(step.op, "") for step in program.steps)


class _Writer:
    def __init__(self, variant: Variant) -> None:
        self.variant, self.program = variant, variant.program
        self.slot = {access.position: slot for slot, access in enumerate(variant.accesses)}
        self.lines: list[str] = []
        self.depth = 0
        self.known: set[int] = set()
        self.varies: list[bool] = []  # for each line, whether it changes along a row
        for op, args, value, _ in self.program.steps:
            source = op in ("column", "position") or (op == "load" and self.walk(self.slot[value]) != UNIFORM)
            self.varies.append(source or (op not in REDUCTIONS and any(self.varies[arg] for arg in args)))

    def walk(self, slot: int) -> str:
        return self.variant.accesses[slot].walk

    def stored(self, slot: int) -> str:
        return STORED[self.variant.accesses[slot].dtype]

    def name(self, line: int) -> str:
        return f"v{line}[i]" if self.varies[line] else f"v{line}"

    def emit(self, *lines: str) -> None:
        self.lines += ["  " * self.depth + line for line in lines]

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.emit(head + " {")
        self.depth += 1
        yield
        self.depth -= 1
        self.emit("}")

    def write(self) -> str:
        variant, slots = self.variant, range(len(self.variant.accesses))
        sizes = ["rows", "columns", *(f"size{axis}" for axis in range(1, variant.outer_loops))]
        sizes += [f"stride{slot}_{axis}" for slot in slots for axis in range(variant.outer_loops + 1)]
        words = declared(len(slots), number_kinds(self.program, variant.dtype), sizes)
        if may_fail(self.program, variant.dtype):
            words.append(f"const i64* const faults = word + {len(words)};")
        partials = [slot for slot in slots if self.walk(slot) == PARTIAL and variant.one_pack]
        with self.block(BODY):
            self.emit(
                f"typedef {STORED[variant.dtype]} real;",
                f"constexpr int W = {variant.width};",
                *words,
                "const i64 first = ((i64)grid.x * blockDim.x + threadIdx.x) * W;",
                "const i64 first_top = (i64)grid.y * blockDim.y, first_row = first_top + threadIdx.y;",
                *(f"Pack<real, W, ALIGNED> p{slot} = {{}};" for slot in partials),
            )
            # Threads past the last row go along with an empty one, because reductions need the whole block.
            with self.block("for (i64 top = first_top; top < rows; top += (i64)grid.across * blockDim.y)"):
                self.emit("const bool live = top + threadIdx.y < rows;")
                self.emit("const i64 row = live ? top + threadIdx.y : top, end = live ? columns : 0;")
                self.locate_row()
                self.write_row()
            for slot in partials:
                place = f"(real*)data{slot} + first_row * columns + first"
                self.emit(f"if (first_row < rows && first < columns) *(Pack<real, W, ALIGNED>*)({place}) = p{slot};")
        return "\n".join(self.lines)

    def locate_row(self) -> None:
        rest = "row"
        for axis in reversed(range(self.variant.outer_loops)):
            self.emit(f"const i64 index{axis} = {rest}{f' % size{axis}' if axis else ''};")
            rest += f" / size{axis}"
        for slot in range(len(self.variant.accesses)):
            offsets = [f" + index{axis} * stride{slot}_{axis}" for axis in range(self.variant.outer_loops)]
            if self.walk(slot) == PARTIAL:
                offsets = [" + first_row * columns * sizeof(real)"]
            self.emit(f"char* const row{slot} = data{slot}{''.join(offsets)};")

    def write_row(self) -> None:
        arrays = [line for line, varies in enumerate(self.varies) if varies]
        self.emit(*(f"{_KINDS[self.program.steps[line].kind]} v{line}[W];" for line in arrays))
        for reductions in self.program.passes:
            self.reduce(reductions)
        outputs = list(enumerate(self.program.outputs, len(self.program.arrays)))
        wide = [(slot, line) for slot, line in outputs if self.walk(slot) != UNIFORM or self.varies[line]]
        narrow = [output for output in outputs if output not in wide]
        # Every value is read before any is stored: an output may be an input too.
        self.evaluate_uniform(self.program.outputs)
        if wide:
            with self.sweep([line for _, line in wide]):
                for slot, line in wide:
                    self.store(slot, self.encode(slot, line))
        if wide and narrow:
            self.emit("__syncthreads();")
        for slot, line in narrow:
            # Where several blocks share a row, each has a column of results to itself.
            place = f"(({self.stored(slot)}*)row{slot})[grid.x * rows]"
            self.emit(f"if (live && threadIdx.x == 0) {place} = {self.encode(slot, line)};")

    def reduce(self, reductions: list[int]) -> None:
        steps = {line: self.program.steps[line] for line in reductions}
        for line, step in steps.items():
            # The packs of a long row are added up in float64, so that it loses nothing.
            widens = step.op == "sum" and not self.variant.one_pack and not step.is_integer(self.variant.dtype)
            self.emit(f"{'double' if widens else _KINDS[step.kind]} total{line} = {self.identity(step)};")
        with self.sweep([step.args[0] for step in steps.values()]):
            for line, step in steps.items():
                combine = f"{step.op.title()}::of"
                self.emit(
                    f"{_KINDS[step.kind]} part{line} = {self.identity(step)};",
                    f"EACH part{line} = {combine}<decltype(part{line})>(part{line}, {self.name(step.args[0])});",
                    f"total{line} = {combine}<decltype(total{line})>(total{line}, part{line});",
                )
        for line, step in steps.items():
            kind = _KINDS[step.kind]
            self.emit(f"const {kind} v{line} = across_row<{step.op.title()}>(({kind})total{line});")
        self.known.update(reductions)

    def identity(self, reduction: Instruction) -> str:
        if reduction.op != "max":
            return "0" if reduction.op == "sum" else "1"
        return "(i64)(1ULL << 63)" if reduction.is_integer(self.variant.dtype) else self.constant(-math.inf)

    def evaluate_uniform(self, lines: Sequence[int]) -> None:
        """Compute what `lines` need that is the same for the whole row."""
        for line in self.program.needed_for(lines, self.known):
            if not self.varies[line]:
                step = self.program.steps[line]
                self.emit(f"const {_KINDS[step.kind]} v{line} = {self.expression(step)};")
                self.known.add(line)

    @contextmanager
    def sweep(self, lines: Sequence[int]) -> Iterator[None]:
        """Go along the row, with `lines` computed for each pack."""
        self.evaluate_uniform(lines)
        needed = {line: self.program.steps[line] for line in self.program.needed_for(lines, self.known)}
        head = "for (i64 column = first; column < end; column += (i64)grid.along * blockDim.x * W)"
        if self.variant.one_pack:
            head = "if (const i64 column = first; column < end)"
            self.known.update(needed)
        with self.block(head):
            for slot in (self.slot[step.value] for step in needed.values() if step.op == "load"):
                if self.walk(slot) == CONTIGUOUS:
                    self.emit(f"const auto p{slot} = {self.pack(slot)};")
            with self.block("EACH"):
                self.emit(*(f"{self.name(line)} = {self.expression(step)};" for line, step in needed.items()))
            yield

    def pack(self, slot: int) -> str:
        return f"*(Pack<{self.stored(slot)}, W, ALIGNED>*)(({self.stored(slot)}*)row{slot} + column)"

    def element(self, slot: int) -> str:
        along = f" + (column + i) * stride{slot}_{self.variant.outer_loops}" if self.walk(slot) == STRIDED else ""
        return f"p{slot}.at[i]" if self.walk(slot) == CONTIGUOUS else f"*({self.stored(slot)}*)(row{slot}{along})"

    def store(self, slot: int, value: str) -> None:
        if self.walk(slot) == PARTIAL:
            add = f"EACH p{slot}.at[i] += {value};"
            start = f"Pack<real, W, ALIGNED> p{slot} = {{}};", f"if (top > first_top) p{slot} = {self.pack(slot)};"
            in_memory = *start, add, f"{self.pack(slot)} = p{slot};"
            self.emit(*([add] if self.variant.one_pack else in_memory))
        elif self.walk(slot) == CONTIGUOUS:
            self.emit(f"Pack<{self.stored(slot)}, W, ALIGNED> p{slot};", f"EACH {self.element(slot)} = {value};")
            self.emit(f"{self.pack(slot)} = p{slot};")
        else:
            self.emit(f"EACH {self.element(slot)} = {value};")

    def encode(self, slot: int, line: int) -> str:
        dtype, stored = self.variant.accesses[slot].dtype, self.stored(slot)
        if dtype in dtypes.HALVES:
            return f"to_{stored}((float){self.name(line)})"
        return f"({stored}){'(i64)' if dtype in dtypes.INTEGERS else ''}{self.name(line)}"

    def constant(self, value: float) -> str:
        with np.errstate(over="ignore"):
            rounded = np.float64(self.variant.dtype.type(value))
        if np.isfinite(rounded):
            return f"(real){float(rounded)!r}"
        return f"(real)__longlong_as_double({rounded.view(np.int64)}LL)"

    def expression(self, step: Instruction) -> str:
        args, kind = [self.name(arg) for arg in step.args], _KINDS[step.kind]
        is_integer = step.is_integer(self.variant.dtype)
        match step.op:
            case "load":
                slot = self.slot[step.value]
                is_half = self.variant.accesses[slot].dtype in dtypes.HALVES
                return f"widen({self.element(slot)})" if is_half else f"({kind}){self.element(slot)}"
            case "const" if is_integer:
                return f"(i64){int(step.value) % (1 << 64)}ULL"
            case "narrow" if is_integer:
                return f"({STORED[step.value]}){args[0]}"
            case op if is_integer and op in _ON_INTEGERS:
                return _ON_INTEGERS[op].format(*args)
            case "const":
                return self.constant(step.value) if step.kind == NUMBER else f"{int(step.value)}u"
            case "number" | "word":
                return f"({kind})number{step.value}"
            case "narrow":
                single = f"(float){args[0]}"
                return f"widen(to_{STORED[step.value]}({single}))" if step.value in dtypes.HALVES else single
            case op if op in _OPERATORS:
                return _OPERATORS[op].format(*args)
        suffix = "f" if self.variant.dtype == dtypes.float32 else ""
        return f"{_FUNCTIONS.get(step.op, step.op)}{suffix}({', '.join(args)})"


@lru_cache(maxsize=1024)
def generate(variant: Variant) -> str:
    """The code of a job whose words are the arrays, the numbers, the sizes, the strides and any `faults`."""
    return f"{PRELUDE}\n{_Writer(variant).write()}"
