"""A strict stand-in for CuPy with two GPUs.

It has only the names listed here, and checks each name and call against the installed CuPy. Its arrays
do not mix with NumPy's or across GPUs, it counts every wait, and it runs kernels through the shim.
"""

import ctypes
import math
import operator
import struct
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from .shim import parameter_types

GUARD = 512  # bytes on both sides of an allocation, and its alignment
CAPACITY = 1 << 30
POISON = 0xFF  # NaN in every float dtype
UFUNCS = """abs add bitwise_and bitwise_or bitwise_xor copysign cos divide equal exp expm1 floor floor_divide invert
    ldexp less less_equal log log1p multiply negative not_equal power remainder right_shift rint sign sin sqrt
    subtract tanh""".split()  # noqa: SIM905
OPERATORS = ["add", "sub", "mul", "lt", "gt", "eq"]


class Memory:
    def __init__(self, size, device_id):
        self.raw, self.device_id = np.full(size + 3 * GUARD, POISON, np.uint8), device_id
        self.start = GUARD + -self.raw.ctypes.data % GUARD
        self.stop = self.start + size

    def check_guards(self):
        guards = self.raw[: self.start].tobytes() + self.raw[self.stop :].tobytes()
        assert guards.count(POISON) == len(guards), "a kernel wrote outside an array"


class Array:
    """`Machine` adds the methods."""

    __slots__ = ("_memory", "_values", "base")
    __array_ufunc__ = None

    def __init__(self, values, memory, base=None):
        self._values, self._memory, self.base = values, memory, base

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    @property
    def data(self):
        return SimpleNamespace(ptr=self._values.ctypes.data, device_id=self._memory.device_id)

    @property
    def device(self):
        return f"<double {self._memory.device_id}>"

    @property
    def flags(self):
        return SimpleNamespace(c_contiguous=self._values.flags.c_contiguous)

    @property
    def T(self):
        return self.transpose()


class Machine:
    """`cupy` is the module. `waits`, `uploads`, `launches` and `products` say what has been asked of it."""

    def __init__(self, installed, shim):
        self.installed, self.shim = installed, shim
        self.current, self.allocator = 0, self.allocate
        self.waits, self.uploads, self.launches, self.products = 0, 0, [], []
        self.rehearsed, self.known_sources = None, {}
        self.cupy = SimpleNamespace(ndarray=Array)
        self.add_array_methods()
        self.add_functions()
        self.add_cuda()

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

    # Arrays

    def allocate(self, size):
        if size > CAPACITY:
            raise self.installed.find("cuda.memory.OutOfMemoryError")(size, 0)
        return Memory(size, self.current)

    def empty(self, shape, dtype):
        memory = self.allocator(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        return Array(np.ndarray(shape, dtype, memory.raw, memory.start), memory)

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

    def computed(self, function):
        def call(*args, **kwargs):
            with np.errstate(all="ignore"):
                result = function(*map(self.operand, args), **kwargs)
            return tuple(map(self.new, result)) if isinstance(result, tuple) else self.new(result)

        return call

    def viewed(self, function):
        def call(x, *args):
            values = function(x._values, *args)
            if values.size and not np.may_share_memory(values, x._values):
                self.operand(x)
                return self.new(values)
            return Array(values, x._memory, x if x.base is None else x.base)

        return call

    def waiting(self, function):
        def call(x):
            self.waits += 1
            return function(x)

        return call

    def wrapped_key(self, x, key):
        """CuPy wraps index arrays into their axes, without a word."""
        key = self.operand(key)
        assert not any(isinstance(k, np.ndarray) and k.dtype == bool for k in key), "a mask would wait"
        return tuple(k % max(x.shape[axis], 1) if isinstance(k, np.ndarray) else k for axis, k in enumerate(key))

    def get_item(self, x, key):
        key = key if isinstance(key, tuple) else (key,)
        if any(isinstance(k, Array | np.ndarray | list) for k in key):
            return self.new(self.operand(x)[self.wrapped_key(x, key)])
        return self.viewed(operator.getitem)(x, key if any(k is ... for k in key) else (*key, ...))

    def set_item(self, x, key, value):
        key = key if isinstance(key, tuple) else (key,)
        indexed = any(isinstance(k, Array) for k in key)
        with np.errstate(all="ignore"):
            self.operand(x)[self.wrapped_key(x, key) if indexed else self.operand(key)] = self.operand(value)

    def astype(self, x, dtype, order="K", copy=True):
        if not copy and dtype == x.dtype and (order == "K" or x.flags.c_contiguous):
            return x
        return self.computed(np.ndarray.astype)(x, dtype, order=order)

    def add_array_methods(self):
        for name in ("shape", "dtype", "strides", "ndim", "size", "itemsize"):
            setattr(Array, name, property(operator.attrgetter(f"_values.{name}")))
        methods = {name: self.viewed(getattr(np.ndarray, name)) for name in ("reshape", "transpose", "swapaxes")}
        methods |= {name: self.computed(getattr(np.ndarray, name)) for name in ("copy", "max", "argmax", "argmin")}
        methods |= {
            "astype": self.astype,
            "fill": lambda x, value: self.operand(x).fill(value),
            "get": self.waiting(lambda x: self.operand(x).copy()),
            "nonzero": self.waiting(self.computed(np.nonzero)),
            "any": self.computed(np.any),
        }
        for name, method in methods.items():
            setattr(Array, name, self.checked(f"ndarray.{name}", method))
        for name in OPERATORS:
            setattr(Array, f"__{name}__", self.computed(getattr(operator, name)))
        Array.__rsub__ = self.computed(lambda x, y: y - x)
        Array.__getitem__ = lambda x, key: self.get_item(x, key)
        Array.__setitem__ = lambda x, key, value: self.set_item(x, key, value)
        Array.__bool__ = self.waiting(lambda x: bool(x._values))
        Array.__int__ = self.waiting(lambda x: int(x._values))
        for name in vars(Array):
            if not name.startswith("_"):
                self.installed.find(f"ndarray.{name}")

    # Functions

    def asarray(self, array):
        if isinstance(array, Array):
            self.operand(array)
            return array
        assert isinstance(array, np.ndarray)
        self.uploads += 1
        return self.new(array)

    def add_at(self, out, key, values):
        if out.dtype not in (np.int32, np.int64, np.float16, np.float32, np.float64):
            raise TypeError(f"cupy.add.at does not support {out.dtype}")
        with np.errstate(all="ignore"):
            np.add.at(self.operand(out), self.wrapped_key(out, key), self.operand(values))

    def add_functions(self):
        def integer_matmul(a, b):
            assert a.dtype.kind in "iub", "products of floats are cuBLAS's"
            return a @ b

        def argsort(x, axis, kind):
            assert x.dtype != ml_dtypes.bfloat16 and kind == "stable"
            return np.argsort(x, axis, kind)

        def fmod(a, b):
            return np.fmod(a.astype(np.float64), b).astype(np.result_type(a, b))  # integers too

        for name in (*UFUNCS, "where", "sum", "cumsum", "arange", "ones_like", "argmax", "argmin"):
            self.expose(name, self.computed(getattr(np, name)))
        for name, function in {"matmul": integer_matmul, "argsort": argsort, "fmod": fmod}.items():
            self.expose(name, self.computed(function))
        for name in ("zeros", "ones", "full"):
            self.expose(name, lambda *args, name=name: self.new(getattr(np, name)(*args)))
        self.expose("empty", self.empty)
        self.expose("asarray", self.asarray)
        self.expose("flip", self.viewed(np.flip))
        self.expose("broadcast_to", self.viewed(_writable_broadcast))
        self.expose("lib.stride_tricks.as_strided", self.viewed(np.lib.stride_tricks.as_strided))
        self.expose("may_share_memory", lambda a, b: np.may_share_memory(a._values, b._values))
        self.expose("add.at", self.add_at)

    # The driver, NVRTC and cuBLAS

    def device(self, index):
        def synchronize():
            self.waits += 1

        self.installed.find("cuda.Device.compute_capability")
        methods = {"use": lambda _: setattr(self, "current", index), "synchronize": lambda _: synchronize()}
        bound = {name: partial(self.checked(f"cuda.Device.{name}", each), None) for name, each in methods.items()}
        return SimpleNamespace(compute_capability="90", **bound)

    def module(self):
        loaded = []

        def get_function(_, name):
            assert f" {name}(" in loaded[0]
            return partial(self.launch, self.current, loaded[0])

        methods = {"load": lambda _, code: loaded.append(code.decode()), "get_function": get_function}
        return SimpleNamespace(**{k: partial(self.checked(f"cuda.Module.{k}", x), None) for k, x in methods.items()})

    def launch(self, device_id, source, grid, block, args):
        assert device_id == self.current, "a module belongs to the GPU that loaded it"
        grid, block = (*grid, 1)[:2], (*block, 1)[:2]
        assert 0 < grid[0] < 2**31 and 0 < grid[1] < 2**16 and 0 < math.prod(block) <= 512
        words = b""
        for kind, arg in zip(parameter_types(source), args, strict=True):
            assert type(arg) is {"double": float, "long long": np.int64}.get(kind, Array), (kind, type(arg))
            word = self.operand(arg).ctypes.data if isinstance(arg, Array) else arg
            words += struct.pack("d" if kind == "double" else "q", word)
        self.launches.append(SimpleNamespace(source=source, grid=grid, block=block))
        if self.rehearsed is not None:
            self.rehearsed[source] = None
            return
        self.shim.launch(source, grid, block, words)
        for arg in args:
            if isinstance(arg, Array):
                arg._memory.check_guards()

    def gemm(self, handle, form_a, form_b, m, n, k, alpha, *rest):
        """cublasGemmStridedBatchedEx, as its manual defines it: column-major, with C = alpha·op(A)·op(B) + beta·C."""
        a, b, beta, c, (count, precision, algorithm) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        cublas, runtime = self.cupy.cuda.cublas, self.cupy.cuda.runtime
        assert handle == self.current + 1 and algorithm == cublas.CUBLAS_GEMM_DEFAULT and a[1] == b[1] == c[1]
        names = {"16F": np.float16, "16BF": ml_dtypes.bfloat16, "32F": np.float32, "64F": np.float64}
        dtype = np.dtype({getattr(runtime, f"CUDA_R_{name}"): each for name, each in names.items()}[c[1]])
        wide = np.dtype(np.float64 if precision == cublas.CUBLAS_COMPUTE_64F else np.float32)
        assert (wide == np.float64) == (dtype == np.float64) and min(m, n, k, count) > 0
        assert precision != cublas.CUBLAS_COMPUTE_32F_FAST_TF32 or dtype == np.float32

        def at(address, dtype, shape=(), steps=()):
            size = (1 + sum((length - 1) * step for length, step in zip(shape, steps))) * dtype.itemsize
            memory = (ctypes.c_char * size).from_address(address)
            return np.ndarray(shape, dtype, memory, strides=[step * dtype.itemsize for step in steps])

        def stack(address, _, leading, stride, form, rows, columns):
            if form == cublas.CUBLAS_OP_T:
                return stack(address, _, leading, stride, cublas.CUBLAS_OP_N, columns, rows).swapaxes(1, 2)
            assert form == cublas.CUBLAS_OP_N and rows <= leading < 2**31 and stride >= 0
            return at(address, dtype, (count, rows, columns), (stride, 1, leading))

        self.products.append(SimpleNamespace(a=a[0], b=b[0], c=c[0], dtype=dtype, count=count, precision=precision))
        result = stack(*c, cublas.CUBLAS_OP_N, m, n)
        with np.errstate(all="ignore"):
            total = at(alpha, wide) * (stack(*a, form_a, m, k).astype(wide) @ stack(*b, form_b, k, n).astype(wide))
            result[...] = total + at(beta, wide) * result.astype(wide) if at(beta, wide) else total

    def add_cuda(self):
        self.share(
            "cuda.memory.OutOfMemoryError",
            "cuda.runtime.CUDARuntimeError",
            "cuda.nvrtc.NVRTCError",
            *(f"cuda.runtime.CUDA_R_{name}" for name in ("16F", "16BF", "32F", "64F")),
            *(f"cuda.cublas.CUBLAS_{name}" for name in ("OP_N", "OP_T", "GEMM_DEFAULT")),
            *(f"cuda.cublas.CUBLAS_COMPUTE_{name}" for name in ("32F", "64F", "32F_FAST_TF32")),
        )
        for name, function in {"Device": self.device, "Module": self.module}.items():
            self.installed.find(f"cuda.{name}")
            self.place(f"cuda.{name}", function)
        functions = {
            "runtime.getDeviceCount": lambda: 2,
            "get_allocator": lambda: self.allocator,
            "set_allocator": partial(setattr, self, "allocator"),
            "get_cublas_handle": lambda: self.current + 1,
            "cublas.gemmStridedBatchedEx": self.gemm,
            "cublas.gemmEx": lambda *x: self.gemm(*x[:10], 0, *x[10:13], 0, *x[13:17], 0, 1, *x[17:]),
            # The real NVRTC has tests of its own. Here the source stands for the machine code.
            "nvrtc.getSupportedArchs": lambda: (90,),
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
