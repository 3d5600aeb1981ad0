"""The job that finishes a kernel's partial sums, as LLVM IR."""

from ...runtime import jit
from ...runtime.dtypes import DType, float64
from .vectors import Vectors, storage_type

_LANES = 16


def middle_sum(parts: DType, total: DType) -> str:
    """A job that sums a contiguous array over the middle one of its three axes, whose sizes are the plan."""
    ir, element = Vectors(float64, _LANES), storage_type(parts)
    ir.lines += [jit.read_word(f"%{name}", index) for index, name in enumerate(("before", "summed", "after"))]
    ir.lines += [jit.read_argument("%parts", 0), jit.read_argument("%total", 1)]
    whole = ir.binary("and", "i64 %after", -_LANES)
    with ir.loop("i64 0", "i64 %before", 1, []) as outer:
        first = ir.binary("mul", outer, "i64 %after")
        source = ir.offset("ptr %parts", ir.binary("mul", first, "i64 %summed"), element)
        for ir.lanes, start, stop in ((_LANES, "i64 0", whole), (1, whole, "i64 %after")):
            with ir.loop(start, stop, ir.lanes, []) as column:
                sums, vector = [ir.constant(0)], ir.vector(element)
                with ir.loop("i64 0", "i64 %summed", 1, sums) as row:
                    address = ir.offset(source, ir.binary("add", ir.binary("mul", row, "i64 %after"), column), element)
                    term = ir.decode(ir.emit(vector, f"load {vector}, {address}, align 1"), parts)
                    sums[0] = ir.binary("fadd", sums[0], term)
                address = ir.offset("ptr %total", ir.binary("add", first, column), storage_type(total))
                ir.lines.append(f"  store {ir.encode(sums[0], total)}, {address}, align 1")
    return "\n".join(
        ["define void @middle_sum(ptr %plan, ptr %args, i64 %chunk) {\nstart:", *ir.lines, "  ret void\n}"]
    )
