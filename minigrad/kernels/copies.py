"""The launches that fill, copy and convert arrays."""

from collections.abc import Callable, Collection, Sequence

from ..runtime.arrays import Backend, Launch, Layout
from ..runtime.dtypes import FLOATS, DType, bool_, float32, float64, int64
from ..runtime.host import HOST
from ..runtime.jobs import sequence
from . import kernel
from .program import BOOL, NUMBER, WHOLE, Expr, Program, converted
from .spec import Output, Spec


def storing(program: Program, precision: DType, backend: Backend, args: Sequence[Layout], out: Layout) -> Launch:
    """The launch that stores a program's one value in each element of `out`."""
    spec = Spec(program, out.shape, precision, (Output(out.shape, out.dtype, wide=True),))
    return kernel.prepare(spec, backend, args, [out])


def copier(backend: Backend, source: Layout, out: Layout) -> Launch:
    """The launch that stores an array or a number in `out`, broadcast and converted."""
    is_number, dtypes = source.backend is None, (source.dtype, out.dtype)
    among_floats = out.dtype in FLOATS and (source.dtype in FLOATS or is_number)
    own, stored = (NUMBER if among_floats or x in FLOATS else BOOL if x == bool_ else WHOLE for x in dtypes)
    is_wide = float64 in dtypes or (is_number and source.dtype in FLOATS and not among_floats)
    precision = float64 if is_wide else int64 if FLOATS.isdisjoint(dtypes) else float32
    value = converted(Expr("number" if is_number else "load", value=0, kind=own), stored)
    return storing(Program([value]), precision, backend, [source], out)


def clearer(backend: Backend, out: Layout) -> Launch:
    """The launch that fills an array with zeros."""
    zero = Expr("const", value=0, kind=BOOL if out.dtype == bool_ else NUMBER)
    return storing(Program([zero]), float32, backend, [], out)


def through_copies(
    backend: Backend,
    launch: Launch,
    given: Sequence[Layout],
    taken: Sequence[Layout],
    read: Collection[int],
    written: Collection[int],
) -> Launch:
    """A launch for the layouts `given`, from one for those `taken`, which reads and writes these positions."""
    differ = [position for position, x in enumerate(given) if x is not taken[position]]
    places = [~differ.index(position) if position in differ else position for position in range(len(given))]
    moved = [position for position in differ if given[position].size]
    before = [(copier(backend, given[i], taken[i]), (i, places[i])) for i in moved if i in read]
    after = [(copier(backend, taken[i], given[i]), (places[i], i)) for i in moved if i in written]
    return sequence([*before, (launch, places), *after], [taken[i] for i in differ]) if differ else launch


def counter(backend: Backend, out: Layout) -> Launch:
    """The launch that stores 0, 1, 2, ... in a contiguous array."""
    return storing(Program([Expr("column")]), int64, backend, [], out.like((out.size,)))


def through_float64(backend: Backend, prepare: Callable[..., Launch], *layouts: Layout) -> Launch:
    """A launch of the array library's, with one output. CuPy gets float64, since it flushes narrower denormals."""
    wide = [x.like(dtype=float64) if backend is not HOST and x.dtype in FLOATS - {float64} else x for x in layouts]
    return through_copies(backend, prepare(*wide), layouts, wide, range(len(wide) - 1), [len(wide) - 1])
