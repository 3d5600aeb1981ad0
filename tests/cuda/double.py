"""A strict stand-in for CuPy with two GPUs.

It has only the names listed here, and checks each name and call against the installed CuPy. Its arrays do not mix with
NumPy's or across GPUs, it lists every call to the device, and it runs kernels through the shim. It has CuPy's habits:
no read-only arrays, denormals flushed by its own kernels, and graphs that keep their arguments but no memory alive.
"""

import ctypes
import itertools
import math
import operator
import sys
import weakref
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from .blas import Library, at
from .memory import Pool
from .shim import row_length, word_count

CAPACITY = 1 << 30
UFUNCS = """abs add bitwise_and bitwise_or bitwise_xor copysign cos divide equal exp expm1 floor floor_divide fmod
    invert ldexp less less_equal log log1p log2 log10 multiply negative not_equal power remainder right_shift rint sign
    maximum sin sqrt subtract tanh""".split()  # noqa: SIM905
OPERATORS = ["add", "sub", "mul", "floordiv", "lt", "gt", "eq"]
MILLISECONDS = 0.25  # what every call takes on the device


def flushed(x):
    if not isinstance(x, np.ndarray) or x.dtype not in (np.float32, ml_dtypes.bfloat16):
        return x
    return np.where(np.abs(x.astype(np.float32)) < np.finfo(np.float32).tiny, np.zeros_like(x), x)


class Pointer:
    def __init__(self, ptr, memory):
        self.ptr, self.mem, self.device_id = ptr, memory, memory.device_id

    def __add__(self, offset):
        assert self.mem.block.size or not offset, "CuPy refuses an offset from the null pointer of an empty array"
        return Pointer(self.ptr + offset, self.mem)


class Pinned(bytearray):
    """Page-locked host memory."""

    @property
    def ptr(self):
        return np.frombuffer(self, np.uint8).ctypes.data


class Array:
    """`Machine` adds the methods."""

    __slots__ = ("__weakref__", "_memory", "_values", "base")
    __array_ufunc__ = None

    @staticmethod
    def of(values, memory, base=None):
        array = object.__new__(Array)
        array._values, array._memory, array.base = values, memory, base
        return array

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    @property
    def data(self):
        return Pointer(self._values.ctypes.data, self._memory)

    @property
    def device(self):
        return f"<double {self._memory.device_id}>"

    @property
    def flags(self):
        return SimpleNamespace(c_contiguous=self._values.flags.c_contiguous)

    @property
    def T(self):
        return self.transpose()

    def __dlpack_device__(self):
        return 2, self._memory.device_id


class Machine:
    """`cupy` is the module. `calls` names all that it was asked to do; `launches`, `products`, `uploads` say more."""

    def __init__(self, installed, shim):
        self.installed, self.shim, self.pool = installed, shim, Pool()
        self.current, self.allocator, self.clock, self.stream_numbers = 0, None, 0.0, itertools.count()
        self.calls, self.launches, self.products, self.uploads = [], [], [], []
        self.rehearsed, self.known_sources = None, {}
        # Pinned memory by its address, and the addresses that a copy reads while nothing keeps them from being reused.
        self.pinned, self.unguarded = weakref.WeakValueDictionary(), set()
        self.cupy = SimpleNamespace(ndarray=Array)
        self.add_array_methods()
        self.add_functions()
        self.add_cuda()
        self.stream, self.cublas = self.new_stream(), Library(self)

    def forget(self):
        for each in (self.calls, self.launches, self.products, self.uploads):
            each.clear()

    @contextmanager
    def rehearsal(self):
        """Skip the launches in the block, and collect their sources."""
        self.rehearsed = sources = {}
        try:
            yield sources
        finally:
            self.rehearsed = None

    def sources(self, workloads, dtype):
        """The kernels that a table of workloads launches."""
        key = dtype, *workloads
        if key not in self.known_sources:
            with self.rehearsal() as self.known_sources[key]:
                for workload in workloads.values():
                    with suppress(Exception):  # the workload's own test reports it
                        workload(dtype, "cuda:0")
        return self.known_sources[key]

    def note(self, call):
        assert self.stream.captured is None, f"{call} in a graph"
        self.calls.append(call)
        self.clock += MILLISECONDS

    def queue(self, call, run):
        """Work that a graph can capture."""
        if self.stream.captured is not None:
            self.stream.captured.append(run)
        else:
            self.note(call)
            if self.rehearsed is None:
                run()

    # Exposing names

    def checked(self, path, function):
        self.installed.find(path)

        def call(*args, **kwargs):
            self.installed.check_call(path, args, kwargs)
            return function(*args, **kwargs)

        return call

    def place(self, path, value):
        *parents, name = path.split(".")
        owner = self.cupy
        for parent in parents:
            owner = vars(owner).setdefault(parent, SimpleNamespace())
        setattr(owner, name, value)

    def expose(self, path, function):
        self.place(path, self.checked(path, function))

    def share(self, *paths):
        for path in paths:
            self.place(path, self.installed.find(path))

    def instance(self, path, methods, **attributes):
        """An object of the class at `path`, which must have such methods."""
        found = type(path, (), {name: self.checked(f"{path}.{name}", each) for name, each in methods.items()})()
        vars(found).update(attributes)
        return found

    # Arrays

    def allocate(self, size):
        assert self.stream.captured is None, "the pool knows nothing of graphs"
        if size > CAPACITY:
            raise self.installed.find("cuda.memory.OutOfMemoryError")(size, 0)
        return self.pool.allocate(size, self.current)

    def empty(self, shape, dtype):
        memory = (self.allocator or self.allocate)(math.prod(shape) * np.dtype(dtype).itemsize)
        return Array.of(np.ndarray(shape, dtype, memory.block.raw, memory.block.start), memory)

    def construct(self, shape, dtype, memptr=None, strides=None):
        if memptr is None:
            return self.empty(shape, dtype)
        first = at(memptr.ptr, np.dtype(np.uint8), (1,), (1,))
        bytewise = np.lib.stride_tricks.as_strided(first, (*shape, dtype.itemsize), (*strides, 1))
        return Array.of(bytewise.view(dtype)[..., 0], memptr.mem)

    def new(self, values):
        """A new array on the current GPU, laid out like `values`. Never a scalar."""
        values = np.asarray(values)
        order = np.argsort([-abs(stride) for stride in values.strides], kind="stable")
        array = self.empty(values.transpose(order).shape, values.dtype)
        array._values = array._values.transpose(np.argsort(order))
        array._values[...] = values
        return array

    def operand(self, x):
        if isinstance(x, Array):
            assert x._memory.device_id == self.current, f"an array on {x.device} while {self.current} is current"
            return x._values
        if isinstance(x, np.ndarray | list):
            raise TypeError(f"Unsupported type {type(x)}")
        return tuple(map(self.operand, x)) if isinstance(x, tuple) else x

    def computed(self, function, exact=False):
        def call(*args, **kwargs):
            self.note(f"cupy.{function.__name__}")
            with np.errstate(all="ignore"):
                result = function(*(x if exact else flushed(x) for x in map(self.operand, args)), **kwargs)
                results = [
                    self.new(x if exact else flushed(x)) for x in (result if type(result) is tuple else [result])
                ]
            return tuple(results) if type(result) is tuple else results[0]

        return call

    def viewed(self, function):
        def call(x, *args):
            values = function(x._values, *args)
            if values.size and not np.may_share_memory(values, x._values):
                return self.computed(np.copy, exact=True)(Array.of(values, x._memory))
            return Array.of(values, x._memory, x if x.base is None else x.base)

        return call

    def waiting(self, function):
        def call(x):
            self.note("wait")
            return function(x)

        return call

    def basic(self, key):
        key = key if isinstance(key, tuple) else (key,)
        assert not any(isinstance(k, Array | np.ndarray | list) for k in key), "CuPy would wrap a bad index silently"
        return key if any(k is ... for k in key) else (*key, ...)

    def set_item(self, x, key, value):
        self.note("copy")
        value = self.operand(value)
        with np.errstate(all="ignore"):
            converts = getattr(value, "dtype", None) != x.dtype
            self.operand(x)[self.basic(key)] = (
                flushed(np.asarray(flushed(value)).astype(x.dtype)) if converts else value
            )

    def copy_from_host(self, to, address, size):
        self.note("upload")
        assert size <= len(self.pinned.get(address, ())), "a copy from pageable memory may wait"
        (block,) = self.pool.reached([to.ptr], self.current)
        ctypes.memmove(to.ptr, address, size)
        block.check_guards()
        self.unguarded.add(address)
        self.uploads.append(SimpleNamespace(address=to.ptr, size=size, is_table=False))

    def pin(self, size):
        memory = Pinned(size)
        self.pinned[memory.ptr] = memory
        return memory

    def astype(self, x, dtype, copy=True):
        return x if not copy and dtype == x.dtype else self.computed(np.ndarray.astype)(x, dtype)

    def fill(self, x, value):
        self.set_item(x, ..., value or 0)  # -0.0 too is a reason to clear the memory

    def add_array_methods(self):
        for name in ("shape", "dtype", "strides", "ndim", "size", "itemsize"):
            setattr(Array, name, property(lambda x, name=name: getattr(x._values, name)))
        views = "reshape", "transpose", "swapaxes", "view"
        methods = {name: self.viewed(getattr(np.ndarray, name)) for name in views}
        methods |= {
            "max": self.computed(np.ndarray.max),
            "copy": self.computed(np.ndarray.copy, exact=True),
            "astype": self.astype,
            "fill": self.fill,
            "get": self.waiting(lambda x: self.operand(x).copy()),
            "nonzero": self.waiting(self.computed(np.nonzero)),
        }
        for name, method in methods.items():
            setattr(Array, name, self.checked(f"ndarray.{name}", method))
        for name in OPERATORS:
            setattr(Array, f"__{name}__", self.computed(getattr(operator, name)))
        Pointer.copy_from_host_async = self.checked("cuda.MemoryPointer.copy_from_host_async", self.copy_from_host)
        Array.__dlpack__ = lambda x, **_: Array.of(self.operand(x), x._memory)  # it orders the current GPU's stream
        Array.__new__ = lambda _, *args: self.construct(*args)
        Array.__rsub__ = self.computed(lambda x, y: y - x)
        Array.__getitem__ = lambda x, key: self.viewed(operator.getitem)(x, self.basic(key))
        Array.__setitem__ = lambda x, key, value: self.set_item(x, key, value)
        Array.__bool__ = self.waiting(lambda x: bool(x._values))
        Array.__int__ = self.waiting(lambda x: int(x._values))
        for name in vars(Array).keys() - {"of"}:
            if not name.startswith("_"):
                self.installed.find(f"ndarray.{name}")

    # Functions

    def upload(self, array):
        assert isinstance(array, np.ndarray)
        if not array.ndim:
            self.fill(made := self.empty((), array.dtype), array.item())
            return made
        self.note("upload")
        made = self.new(array)
        self.uploads.append(SimpleNamespace(address=made.data.ptr, size=array.nbytes, is_table=False))
        return made

    def solver(self, function):
        """CuPy returns plain tuples, and ignores a failure unless `cupyx.errstate` says otherwise."""

        def solver(a, *others):
            assert a.dtype == np.float64 and sys.modules["cupyx"].geterr()["linalg"] == "raise"
            if self.rehearsed is not None:  # no kernel has filled it
                a = np.broadcast_to(np.eye(*a.shape[-2:]), a.shape)
            results = function(a, *others)
            return tuple(results) if isinstance(results, tuple) else results

        return solver

    def add_functions(self):
        def matmul(a, b):
            assert a.dtype.kind in "iub", "products of floats are cuBLAS's"
            return a @ b

        def argsort(x, axis, kind):
            assert x.dtype != ml_dtypes.bfloat16 and kind == "stable"
            return np.argsort(x, axis, kind)

        def as_strided(x, shape, strides):  # its result has no base
            return self.construct(shape, x.dtype, x.data, strides)

        others = "where", "sum", "prod", "cumsum", "cumprod", "arange", "ones_like", "searchsorted", "zeros", "full"
        for function in (*(getattr(np, name) for name in others), matmul, argsort):
            self.expose(function.__name__, self.computed(function))
        for name in UFUNCS:
            self.expose(name, self.computed(getattr(np, name)))
        for name in ("solve", "cholesky", "slogdet", "qr", "eigh", "svd", "pinv"):
            self.expose(f"linalg.{name}", self.computed(self.solver(getattr(np.linalg, name))))
        self.expose("asarray", lambda x: x if isinstance(x, Array) else self.upload(x))
        self.expose("flip", self.viewed(np.flip))
        self.expose("broadcast_to", self.viewed(_writable_broadcast))
        self.expose("lib.stride_tricks.as_strided", as_strided)
        self.expose("from_dlpack", lambda x: x.__dlpack__())

    # The driver and NVRTC

    def device(self, index):
        before = []

        def enter(_):
            before.append(self.current)
            self.current = index

        methods = {"use": lambda _: setattr(self, "current", index), "synchronize": lambda _: self.note("wait")}
        self.installed.find("cuda.Device.compute_capability")
        device = self.instance("cuda.Device", methods, compute_capability="90")
        type(device).__enter__, type(device).__exit__ = enter, lambda *_: setattr(self, "current", before.pop())
        return device

    def module(self):
        loaded = []

        def get_function(_, name):
            assert f" {name}(" in loaded[0]
            return partial(self.launch, self.current, loaded[0], word_count(loaded[0]), row_length(loaded[0]))

        return self.instance(
            "cuda.Module", {"load": lambda _, x: loaded.append(x.decode()), "get_function": get_function}
        )

    def launch(self, device_id, source, count, row, grid, block, args):
        assert device_id == self.current, "a module belongs to the GPU that loaded it"
        assert 0 < grid[0] < 2**31 and 0 < grid[1] < 2**16 and 0 < math.prod(block) <= 512 and count * 8 <= 4096
        (pointer,) = args
        data = ctypes.string_at(pointer.address, 8 * count)

        def run():
            words = np.frombuffer(data, np.int64).tolist()
            self.pool.reached(words, device_id)
            words += at(words[0], np.dtype(np.int64), (words[1] * row,), (1,)).tolist() if row else []
            blocks = self.pool.reached(words, device_id)
            self.shim.launch(source, grid, block, data)
            for each in blocks:
                each.check_guards()

        if row and self.uploads:  # a table is uploaded just before the launches that read it
            last = self.uploads[-1]
            last.is_table |= 0 <= int.from_bytes(data[:8], "little") - last.address < last.size
        self.launches.append(SimpleNamespace(source=source, grid=grid, block=block))
        if self.rehearsed is not None:
            self.rehearsed[source] = None
        self.queue("kernel", run)

    def event(self, *_):
        def record(event, stream=None):
            event.time = self.clock

        def synchronize(event):
            self.note("wait")

        return self.instance("cuda.Event", {"record": record, "synchronize": synchronize})

    def new_stream(self, non_blocking=False):
        before = []

        def begin_capture(stream):
            assert stream.ptr, "cannot capture on the default stream"
            stream.captured = []

        def end_capture(stream):
            runs, stream.captured = stream.captured, None
            return self.instance("cuda.Graph", {"launch": lambda _: self.queue("graph", lambda: [x() for x in runs])})

        def enter(stream):
            before.append(self.stream)
            self.stream = stream

        methods = {"begin_capture": begin_capture, "end_capture": end_capture, "record": self.event}
        methods["wait_event"] = lambda _, event: self.note("wait on the device")
        stream = self.instance("cuda.Stream", methods, ptr=next(self.stream_numbers) << 40, captured=None)
        type(stream).__enter__, type(stream).__exit__ = enter, lambda *_: setattr(self, "stream", before.pop())
        return stream

    @contextmanager
    def using_allocator(self, allocator):
        before, self.allocator = self.allocator, allocator
        try:
            yield
        finally:
            self.allocator = before

    def add_cuda(self):
        self.share("cuda.memory.OutOfMemoryError", "cuda.runtime.CUDARuntimeError", "cuda.nvrtc.NVRTCError")
        classes = {"Device": self.device, "Module": self.module, "Stream": self.new_stream, "Event": self.event}
        for name, make in (classes | {"function.CPointer": lambda address: SimpleNamespace(address=address)}).items():
            self.installed.find(f"cuda.{name}")
            self.place(f"cuda.{name}", make)
        methods = {
            "used_bytes": lambda _: self.pool.used[self.current],
            "total_bytes": lambda _: self.pool.total[self.current],
            "free_all_blocks": lambda _: self.pool.release(self.current),
        }
        self.expose("get_default_memory_pool", lambda: self.instance("cuda.MemoryPool", methods))
        pinned_methods = {"free_all_blocks": lambda _: self.note("free pinned memory")}
        self.expose("get_default_pinned_memory_pool", lambda: self.instance("cuda.PinnedMemoryPool", pinned_methods))
        functions = {
            "runtime.getDeviceCount": lambda: 2,
            "runtime.getDeviceProperties": lambda index: {"name": b"Stand-in %d" % index},
            "runtime.getDevice": lambda: self.current,
            "alloc_pinned_memory": self.pin,
            "pinned_memory._add_to_watch_list": lambda event, memory: self.unguarded.remove(memory.ptr),
            "using_allocator": self.using_allocator,
            "get_current_stream": lambda: self.stream,
            "get_elapsed_time": lambda start, stop: stop.time - start.time,
            # The real NVRTC has tests of its own. Here the source stands for the machine code.
            "nvrtc.getSupportedArchs": lambda: (75, 80, 90),
            "nvrtc.createProgram": lambda source, *_: source,
            "nvrtc.compileProgram": lambda *_: None,
            "nvrtc.getCUBIN": str.encode,
            "nvrtc.destroyProgram": lambda _: None,
        }
        for name, function in functions.items():
            self.expose(f"cuda.{name}", function)


def _writable_broadcast(x, shape):
    """CuPy has no read-only arrays."""
    return np.lib.stride_tricks.as_strided(x, shape, np.broadcast_to(x, shape).strides)
