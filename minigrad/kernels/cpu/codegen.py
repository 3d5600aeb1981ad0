"""The loop nest of a CPU kernel, as LLVM IR.

A kernel is a pool job that covers a block of rows and a range of columns. Along each row it makes
one sweep for each group of reductions and a last one for the outputs. A value that is the same for
the whole call, or the whole row, is computed once, outside the loops that do not change it.

The lanes of a vector hold neighbours within a row. Where it is the rows that are neighbours in memory, as for a
reduction over the first axis, each lane takes a row of its own instead. So it does for running totals.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...runtime import jit
from ...runtime.dtypes import DType, float64
from ..loops import PARTIAL, STRIDED, UNIFORM, Access
from ..program import BITS, BOOL, REDUCTIONS, SCANS, WHOLE, Instruction, Program
from .vectors import ATTRIBUTES, Vectors, element_of, storage_type, type_of

#: The first words of a plan. The outer sizes follow, then each array's strides.
PLAN_HEAD = ("rows", "columns", "block_rows", "block_columns", "column_blocks")
#: Rows up to this length keep their costly values on the stack between sweeps.
SCRATCH_COLUMNS = 4096
_CALL, _ROW, _ELEMENT = range(3)
_IDENTITIES = {"sum": 0, "prod": 1, "max": -math.inf}
#: Takes the column, whether the vector is masked, the values by their lines, and what the loop carries.
_Consumer = Callable[[str, bool, dict[int, str], list[str]], None]


class Variant(NamedTuple):
    """All that the generated code depends on."""

    program: Program
    dtype: DType
    accesses: tuple[Access, ...]
    outer_loops: int
    lanes: int
    short_rows: bool
    flush_denormals: bool
    #: Whether another job calls it, with the bounds of a tile in the place of a chunk: see `tiles.py`.
    on_tiles: bool = False
    #: The positions of the numbers that come as the bits of an int64.
    words: tuple[int, ...] = ()
    #: The slots of the strided arrays whose elements follow each other backwards.
    backwards: tuple[int, ...] = ()
    #: If each lane takes a row: how the arrays are visited from lane to lane.
    across: tuple[Access, ...] = ()


class _Writer(Vectors):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant.dtype, variant.lanes)
        self.variant, self.program, self.accesses = variant, variant.program, variant.across or variant.accesses
        self.slot = {access.position: slot for slot, access in enumerate(variant.accesses)}
        self.outputs = list(enumerate(self.program.outputs, len(self.program.arrays)))
        self.values: dict[int, str] = {}  # the lines that do not change along a row
        self.scratch: dict[int, str] = {}  # the lines that an earlier sweep has stored
        self.numbers: dict[int, str] = {}
        self.row_starts: list[str] = []
        self.allocas: list[str] = []
        self.level: list[int] = []
        for op, args, value, _ in self.program.steps:
            if op == "load":
                self.level.append(_ROW if variant.accesses[self.slot[value]].walk == UNIFORM else _ELEMENT)
            elif op in REDUCTIONS or op in SCANS or op in ("column", "position"):
                self.level.append(_ROW if op in REDUCTIONS else _ELEMENT)
            else:
                self.level.append(max((self.level[arg] for arg in args), default=_CALL))

    def stack(self, ir_type: str) -> str:
        name = self.fresh()
        self.allocas.append(f"  {name} = alloca {ir_type}, align 64")
        return f"ptr {name}"

    def write(self, name: str) -> str:
        self.read_arguments()
        restore = self.flush_denormals() if self.variant.flush_denormals else ""
        self.evaluate([line for line, level in enumerate(self.level) if level == _CALL], self.values)
        if self.variant.on_tiles:
            bounds = first_row, last_row, self.first, self.last = [f"i64 {self.fresh()}" for _ in range(4)]
        else:
            bounds, self.row_block = ["i64 %chunk"], self.binary("udiv", "i64 %chunk", "i64 %column_blocks")
            self.clear_partial_sums()
            first_row, last_row = self.span(self.row_block, "rows")
            self.first, self.last = self.span(self.binary("urem", "i64 %chunk", "i64 %column_blocks"), "columns")
        leftover = self.binary("and", self.binary("sub", self.last, self.first), self.lanes - 1)
        self.leftover, self.whole = leftover, self.binary("sub", self.last, leftover)
        self.mask = self.binary("icmp slt", self.ramp("i32"), self.splat(self.convert("trunc", leftover, "i32")))
        indices, rest = list[str](), first_row
        for axis in reversed(range(self.variant.outer_loops)):
            indices.insert(0, self.binary("urem", rest, f"i64 %size{axis}"))
            rest = self.binary("udiv", rest, f"i64 %size{axis}")
        with self.loop(first_row, last_row, 1, indices) as self.row:
            self.locate_row(indices)
            self.write_row()
        header = f"define void @{name}(ptr %plan, ptr %args, {', '.join(bounds)}) #0 {{\nstart:"
        return "\n".join(
            [*sorted(self.declarations), header, *self.allocas, *self.lines, restore, "  ret void\n}", ATTRIBUTES]
        )

    def read_arguments(self) -> None:
        outer, slots = self.variant.outer_loops, range(len(self.variant.accesses))
        words = [*PLAN_HEAD, *(f"size{axis}" for axis in range(outer))]
        words += [f"stride{slot}.{axis}" for slot in slots for axis in range(outer + 1)]
        words += ["depth", *(f"step{slot}" for slot in slots)] if self.variant.across else []
        self.lines += [jit.read_word(f"%{word}", position) for position, word in enumerate(words)]
        self.lines += [jit.read_argument(f"%data{slot}", self.variant.accesses[slot].position) for slot in slots]
        for position in {step.value for step in self.program.steps if step.op in ("number", "word")}:
            self.numbers[position] = f"{'i64' if position in self.variant.words else 'double'} %number{position}"
            self.lines.append(jit.read_argument(f"%number{position}", position, type_of(self.numbers[position])))

    def flush_denormals(self) -> str:
        """Round denormal results to zero, and return the instruction that ends it."""
        self.declarations |= {f"declare void @llvm.x86.sse.{op}mxcsr(ptr)" for op in ("st", "ld")}
        saved, changed = self.stack("i32"), self.stack("i32")
        self.lines.append(f"  call void @llvm.x86.sse.stmxcsr({saved})")
        flags = self.binary("or", self.emit("i32", f"load i32, {saved}"), 0x8000)
        self.lines += [f"  store {flags}, {changed}", f"  call void @llvm.x86.sse.ldmxcsr({changed})"]
        return f"  call void @llvm.x86.sse.ldmxcsr({saved})"

    def partial_sums(self, slot: int) -> str:
        return self.offset(f"ptr %data{slot}", self.binary("mul", self.row_block, "i64 %columns"), self.real)

    def clear_partial_sums(self) -> None:
        for slot, access in enumerate(self.variant.accesses):
            if access.walk == PARTIAL:
                self.declarations.add("declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)")
                start, size = self.partial_sums(slot), self.binary("mul", "i64 %columns", access.dtype.itemsize)
                self.lines.append(f"  call void @llvm.memset.p0.i64({start}, i8 0, {size}, i1 false)")

    def span(self, block: str, what: str) -> tuple[str, str]:
        first = self.binary("mul", block, f"i64 %block_{what}")
        last, total = self.binary("add", first, f"i64 %block_{what}"), f"i64 %{what}"
        return first, self.select(self.binary("icmp slt", last, total), last, total)

    def write_row(self) -> None:
        passes = self.program.passes
        for index, reductions in enumerate(passes):
            later = [line for group in passes[index + 1 :] for line in group] + list(self.program.outputs)
            self.reduce(reductions, later)
        scans = self.program.ops & SCANS  # need a sweep, even along a row of one element
        wide = [(slot, line) for slot, line in self.outputs if scans or self.variant.accesses[slot].walk != UNIFORM]

        def store(column: str, masked: bool, values: dict[int, str], _: list[str]) -> None:
            for slot, line in wide:
                self.store(slot, values[line], column, masked)

        if wide:
            self.sweep([line for _, line in wide], [], store)
        # Every value is read before any is stored: an output may be an input too.
        narrow = [output for output in self.outputs if output not in wide]
        self.evaluate(self.program.needed_for([line for _, line in narrow], self.values), self.values, "i64 0")
        for slot, line in narrow:
            self.store_for_row(slot, self.values[line])

    def store_for_row(self, slot: int, value: str) -> None:
        dtype = self.accesses[slot].dtype
        lane = self.emit(storage_type(dtype), f"extractelement {self.encode(value, dtype)}, i32 0")
        self.lines.append(f"  store {lane}, {self.row_starts[slot]}, align 1")

    def locate_row(self, indices: list[str]) -> None:
        """Find the row with these indices, and count them on to the next. That is quicker than a division."""
        for slot, access in enumerate(self.variant.accesses):
            pointer = self.partial_sums(slot) if access.walk == PARTIAL else f"ptr %data{slot}"
            for axis, index in enumerate(indices):
                pointer = self.offset(pointer, self.binary("mul", index, f"i64 %stride{slot}.{axis}"))
            self.row_starts.append(pointer)
        carry = "i1 true"
        for axis in reversed(range(len(indices))):
            index = self.binary("add", indices[axis], self.convert("zext", carry, "i64"))
            carry = self.binary("icmp eq", index, f"i64 %size{axis}")
            indices[axis] = self.select(carry, "i64 0", index) if axis else index

    def reduce(self, reductions: list[int], later: list[int]) -> None:
        steps = [self.program.steps[line] for line in reductions]
        terms = [step.args[0] for step in steps]
        identities = list(map(self.identity, steps))
        known = [*self.values, *self.scratch]
        again = set(self.program.needed_for(terms, known)) & set(self.program.needed_for(later, known + reductions))
        kept = {
            line: self.stack(f"[{SCRATCH_COLUMNS} x {self.real}]")
            for line in sorted(again)
            if self.variant.short_rows and self.program.steps[line].op == "costly" and self.level[line] == _ELEMENT
        }

        def accumulate(column: str, masked: bool, values: dict[int, str], totals: list[str]) -> None:
            for line, buffer in kept.items():
                self.lines.append(f"  store {values[line]}, {self.within(buffer, column)}, align 1")
            for index, step in enumerate(steps):
                term = self.resize(values[terms[index]], element_of(identities[index]))
                term = self.select(self.mask, term, identities[index]) if masked else term
                totals[index] = self.combine(step.op, totals[index], term)

        totals = list(identities)
        self.sweep(terms, totals, accumulate)
        self.scratch |= kept
        for line, step, total in zip(reductions, steps, totals):
            self.values[line] = self.resize(self.across_lanes(step.op, total), self.element(step))

    def within(self, buffer: str, column: str) -> str:
        return self.offset(buffer, self.binary("sub", column, self.first), self.real)

    def element(self, step: Instruction) -> str:
        return "i64" if step.kind == WHOLE else self.real

    def identity(self, step: Instruction) -> str:
        # Sums run in float64, so that long rows lose nothing.
        is_wide = step.op == "sum" and self.element(step) != "i64"
        return self.constant(_IDENTITIES[step.op.removeprefix("cum")], step.kind, float64 if is_wide else None)

    def combine(self, op: str, total: str, term: str) -> str:
        is_integer = element_of(total) == "i64"
        if op != "max":
            return self.binary(("" if is_integer else "f") + ("add" if op == "sum" else "mul"), total, term)
        if is_integer:
            return self.select(self.binary("icmp sgt", term, total), term, total)
        larger = self.select(self.binary("fcmp ogt", term, total), term, total)  # keeps a NaN total
        return self.select(self.binary("fcmp uno", term, term), term, larger)

    def across_lanes(self, op: str, total: str) -> str:
        width = self.lanes
        while width > 1:
            width //= 2
            halves = [self.shuffle(total, total, range(start, start + width)) for start in (0, width)]
            total = self.combine(op, *halves)
        return self.splat(self.emit(element_of(total), f"extractelement {total}, i32 0"))

    def stretches(self) -> list[tuple[str, str, bool]]:
        return [(self.first, self.whole, False), (self.whole, self.last, True)][: self.lanes]

    def sweep(self, lines: list[int], carried: list[str], consume: _Consumer) -> None:
        """Go along the row, whole vectors first and then a masked one, and hand `lines` to `consume`."""
        needed = self.program.needed_for(lines, [*self.values, *self.scratch])
        self.evaluate([line for line in needed if self.level[line] < _ELEMENT], self.values)
        for start, stop, masked in self.stretches():
            with self.loop(start, stop, self.lanes, carried) as column:
                values = dict(self.values)
                for line, buffer in self.scratch.items():
                    vector, address = self.vector(self.real), self.within(buffer, column)
                    values[line] = self.emit(vector, f"load {vector}, {address}, align 1")
                self.evaluate([line for line in needed if line not in values], values, column, masked)
                consume(column, masked, values, carried)

    def evaluate(self, lines: Sequence[int], values: dict[int, str], column: str = "", masked: bool = False) -> None:
        for line in lines:
            step = self.program.steps[line]
            match step.op:
                case "load" if step.kind == BITS:
                    value = self.convert("trunc", self.load(self.slot[step.value], column, masked), "i32")
                case "load":
                    slot = self.slot[step.value]
                    value = self.decode(self.load(slot, column, masked), self.accesses[slot].dtype, step.kind)
                case "const":
                    value = self.constant(step.value, step.kind)
                case "number" if step.kind == BOOL:
                    value = self.binary(
                        "fcmp une", self.splat(self.numbers[step.value]), self.constant(0, real=float64)
                    )
                case "number":
                    value = self.splat(self.resize(self.numbers[step.value], self.element(step)))
                case "word":
                    value = self.splat(self.convert("trunc", self.resize(self.numbers[step.value], "i64"), "i32"))
                case "columns":
                    value = self.splat(self.resize("i64 %depth" if self.variant.across else "i64 %columns", self.real))
                case "column" if self.variant.across:
                    value = self.splat(self.resize(column, self.real))
                case "column":
                    value = self.resize(self.count_from(column, "i64" if self.real == "i64" else "i32"), self.real)
                case "position":
                    value = self.count_from(self.binary("add", self.binary("mul", self.row, "i64 %columns"), column))
                case _:
                    value = self.primitive(step, [values[arg] for arg in step.args])
            values[line] = value

    def count_from(self, start: str, element: str = "i32") -> str:
        return self.binary("add", self.splat(self.convert("trunc", start, element)), self.ramp(element))

    def address(self, slot: int, column: str) -> str:
        """The address of a vector's first element, or of each of them if they lie apart."""
        access = self.accesses[slot]
        if access.walk != STRIDED:
            return self.offset(self.row_starts[slot], column, storage_type(access.dtype))
        stride = f"i64 %stride{slot}.{self.variant.outer_loops}"
        first = self.offset(self.row_starts[slot], self.binary("mul", column, stride))
        return self.offset(first, self.binary("mul", self.splat(stride), self.ramp("i64")))

    def copy_leftover(self, source: str, destination: str, dtype: DType) -> str:
        """Few processors can mask narrow elements, and LLVM is slow to compile its substitute."""
        self.declarations.add("declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)")
        size = self.binary("mul", self.leftover, dtype.itemsize)
        self.lines.append(f"  call void @llvm.memcpy.p0.p0.i64({destination}, {source}, {size}, i1 false)")
        return destination

    def load(self, slot: int, column: str, masked: bool) -> str:
        _, dtype, walk = self.accesses[slot]
        element = storage_type(dtype)
        vector = self.vector(element)
        if walk == UNIFORM:
            return self.splat(self.emit(element, f"load {element}, {self.row_starts[slot]}, align 1"))
        if slot in self.variant.backwards and not masked:
            last = self.offset(self.row_starts[slot], self.binary("sub", f"i64 {1 - self.lanes}", column), element)
            x = self.emit(vector, f"load {vector}, {last}, align 1")
            return self.shuffle(x, x, range(self.lanes)[::-1])
        address = self.address(slot, column)
        if walk != STRIDED and (not masked or dtype.itemsize < 4):
            if masked:
                address = self.copy_leftover(address, self.stack(vector), dtype)
            return self.emit(vector, f"load {vector}, {address}, align 1")
        mask = self.mask if masked else self.constant(1, BOOL)
        function = "masked.gather" if walk == STRIDED else "masked.load"
        return self.intrinsic(function, vector, address, "i32 1", mask, f"{vector} zeroinitializer")

    def store(self, slot: int, value: str, column: str, masked: bool) -> None:
        _, dtype, walk = self.accesses[slot]
        if walk == PARTIAL:
            value = self.binary("fadd", self.load(slot, column, masked), value)
        value, address = self.encode(value, dtype), self.address(slot, column)
        if walk != STRIDED and (not masked or dtype.itemsize < 4):
            place = self.stack(type_of(value)) if masked else address
            self.lines.append(f"  store {value}, {place}, align 1")
            if masked:
                self.copy_leftover(place, address, dtype)
            return
        mask = self.mask if masked else self.constant(1, BOOL)
        function = "masked.scatter" if walk == STRIDED else "masked.store"
        self.intrinsic(function, "void", value, address, "i32 1", mask, overload=value)


class _RowInEachLane(_Writer):
    """The plan's columns are those of the lanes here. A row has `depth` elements, which lie a `step` apart."""

    def write_row(self) -> None:
        known = self.values
        for start, stop, masked in self.stretches():
            with self.loop(start, stop, self.lanes, []) as column:
                self.values, self.column, self.masked = dict(known), column, masked
                super().write_row()

    def sweep(self, lines: list[int], carried: list[str], consume: _Consumer) -> None:
        needed, steps, starts = self.program.needed_for(lines, self.values), self.program.steps, self.row_starts
        self.evaluate([line for line in needed if self.level[line] < _ELEMENT], self.values)
        count, scans = len(carried), [line for line in needed if steps[line].op in SCANS]
        carried += [self.identity(steps[line]) for line in scans]
        with self.loop("i64 0", "i64 %depth", 1, carried) as depth:
            self.row_starts = [self.offset(x, self.binary("mul", depth, f"i64 %step{i}")) for i, x in enumerate(starts)]
            values = dict(self.values)
            for line in needed:
                if line in scans:
                    at, (op, (term,), *_) = count + scans.index(line), steps[line]
                    values[line] = carried[at] = self.combine(op.removeprefix("cum"), carried[at], values[term])
                elif line not in values:
                    self.evaluate([line], values, depth)
            consume(depth, False, values, carried)
        self.row_starts = starts

    def across_lanes(self, op: str, total: str) -> str:
        return total

    def load(self, slot: int, column: str, masked: bool) -> str:
        return super().load(slot, self.column, self.masked)

    def store(self, slot: int, value: str, column: str = "", masked: bool = False) -> None:
        super().store(slot, value, self.column, self.masked)

    store_for_row = store


def generate(variant: Variant, name: str) -> str:
    """The IR of a module that defines the job `name`."""
    return (_RowInEachLane if variant.across else _Writer)(variant).write(name)
