"""A stand-in for cuBLAS and cuBLASLt: C functions with the prototypes of cublas_api.h and cublasLt.h."""

import ctypes
from ctypes import POINTER, c_int, c_int64, c_longlong, c_size_t, c_uint64, c_void_p
from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np

COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77
MATRIX = c_void_p, c_int, c_int  # address, type, leading dimension
HEAD = c_void_p, *[c_int] * 5, c_void_p  # handle, two forms, m, n, k, alpha
NOT_SUPPORTED = 15
#: cuBLASLt's descriptors: the bytes that each takes, and for each attribute's number its name, bytes and default.
DESCRIPTORS = {
    "MatrixLayout": (64, {}),
    "MatmulDesc": (256, {3: ("form_a", 4, 0), 4: ("form_b", 4, 0), 7: ("epilogue", 4, 1), 8: ("bias", 8, 0)}),
    "MatmulPreference": (
        64,
        {1: ("workspace", 8, 0), 3: ("reductions", 4, 7)} | {5 + i: (x, 4, 256) for i, x in enumerate("abcd")},
    ),
}


def at(address, dtype, shape=(), steps=()):
    size = (1 + sum((length - 1) * step for length, step in zip(shape, steps))) * dtype.itemsize
    memory = (ctypes.c_char * size).from_address(address)
    return np.ndarray(shape, dtype, memory, strides=[step * dtype.itemsize for step in steps])


class Library:
    def __init__(self, machine):
        self.machine, self.handles, self.callbacks = machine, [None], []
        names = {"16F": np.float16, "16BF": ml_dtypes.bfloat16, "32F": np.float32, "64F": np.float64}
        self.dtypes = {machine.installed.find(f"cuda.runtime.CUDA_R_{k}"): np.dtype(x) for k, x in names.items()}
        stacked = *MATRIX, c_longlong
        self.export("cublasCreate_v2", self.create, POINTER(c_void_p))
        self.export("cublasSetMathMode", lambda h, mode: vars(self.handles[h]).update(mode=mode), c_void_p, c_int)
        self.export("cublasSetStream_v2", self.set_stream, c_void_p, c_void_p)
        self.export("cublasSetWorkspace_v2", self.set_workspace, c_void_p, c_void_p, c_size_t)
        self.export("cublasGemmStridedBatchedEx", self.gemm, *HEAD, *stacked * 2, c_void_p, *stacked, *[c_int] * 3)
        self.export("cublasGemmEx", self.single, *HEAD, *MATRIX * 2, c_void_p, *MATRIX, c_int, c_int)
        #: "search" if cuBLASLt is to find no algorithm, and "launch" if it is to refuse the one that it found.
        self.refuses, self.described = None, []
        fields = {"type": c_int, "rows": c_uint64, "columns": c_uint64, "leading": c_int64}
        for kind, own in zip(DESCRIPTORS, (fields, {"precision": c_int, "scale": c_int}, {})):
            self.export(
                f"cublasLt{kind}Init_internal", partial(self.init, kind, own), c_void_p, c_size_t, *own.values()
            )
            self.export(f"cublasLt{kind}SetAttribute", partial(self.set, kind), c_void_p, c_int, c_void_p, c_size_t)
        self.export("cublasLtMatmulAlgoGetHeuristic", self.search, *[c_void_p] * 7, c_int, c_void_p, POINTER(c_int))
        self.export("cublasLtMatmul", self.matmul, *[c_void_p] * 14, c_size_t, c_void_p)

    def export(self, name, function, *types):
        """As a function of a loaded library, it knows nothing of its arguments' types. Errors pass through it."""
        errors = []

        def guarded(*args):
            try:
                return function(*args) or 0
            except BaseException as error:
                errors.append(error)
                return 0

        def reraise(status, _, args):
            assert len(args) == len(types), f"{name} takes {len(types)} arguments"
            if errors:
                raise errors.pop()
            return status

        self.callbacks.append(ctypes.CFUNCTYPE(c_int, *types)(guarded))
        setattr(self, name, ctypes.cast(self.callbacks[-1], ctypes.CFUNCTYPE(c_int)))
        getattr(self, name).errcheck = reraise

    def create(self, place):
        place[0] = len(self.handles)
        self.handles.append(SimpleNamespace(device_id=self.machine.current, stream=0, workspace=None, mode=0))

    def set_stream(self, handle, stream):
        vars(self.handles[handle]).update(stream=stream or 0, workspace=None)

    def set_workspace(self, handle, address, size):
        assert address % 256 == 0
        self.handles[handle].workspace = address

    def single(self, *x):
        self.gemm(*x[:10], 0, *x[10:13], 0, *x[13:17], 0, 1, *x[17:])

    def gemm(self, number, form_a, form_b, m, n, k, alpha, *rest):
        """As the manual defines it: column-major, with C = alpha·op(A)·op(B) + beta·C."""
        a, b, beta, c, (count, precision, algorithm) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        assert algorithm == -1
        self.multiply(self.handles[number], form_a, form_b, m, n, k, alpha, a, b, beta, c, count, precision)

    def store(self, address, kind, **fields):
        """An opaque structure holds the number of what it describes."""
        self.described.append(SimpleNamespace(kind=kind, **fields))
        c_int64.from_address(address).value = len(self.described)

    def load(self, address, kind):
        number = c_int64.from_address(address).value
        assert number > 0 and self.described[number - 1].kind == kind
        return self.described[number - 1]

    def init(self, kind, names, address, size, *values):
        least, attributes = DESCRIPTORS[kind]
        assert size >= least and address % 8 == 0
        self.store(address, kind, **dict(zip(names, values)), **{name: x for name, _, x in attributes.values()})

    def set(self, kind, address, attribute, value, size):
        name, expected, _ = DESCRIPTORS[kind][1][attribute]
        assert size == expected
        setattr(self.load(address, kind), name, int.from_bytes(ctypes.string_at(value, size), "little"))

    def problem(self, number, operation, *layouts):
        """All that an algorithm is chosen for, which must be what PyTorch would ask of cuBLASLt."""
        op, (a, b, c, d) = self.load(operation, "MatmulDesc"), (self.load(x, "MatrixLayout") for x in layouts)
        (m, k), (depth, n) = ((x.rows, x.columns)[:: -1 if form else 1] for x, form in [(a, op.form_a), (b, op.form_b)])
        assert self.handles[number].device_id == self.machine.current and op.epilogue == 4 and op.bias
        assert c == d and (d.rows, d.columns, depth) == (m, n, k) and a.type == b.type == d.type
        assert min(m, k) > 1 and max(m, n, k) < 65535 * 32 and all(x.leading == x.rows for x in (a, b, d))
        assert self.dtypes[op.scale] == (np.float64 if self.dtypes[a.type] == np.float64 else np.float32)
        return op.form_a, op.form_b, m, n, k, a, b, d, op.precision

    def search(self, number, operation, a, b, c, d, preference, wanted, results, found):
        problem, limits = self.problem(number, operation, a, b, c, d), self.load(preference, "MatmulPreference")
        assert wanted == 1 and self.machine.stream.captured is None
        found[0] = self.refuses != "search"
        if found[0]:
            bias = self.load(operation, "MatmulDesc").bias
            ctypes.memset(results, 0, 96)
            self.store(results, "algorithm", problem=problem, limits=limits, bias=max(bias & -bias, 16))

    def matmul(self, number, operation, alpha, a, a_is, b, b_is, beta, c, c_is, d, d_is, algorithm, *rest):
        """D = alpha·op(A)·op(B) + beta·C, plus one bias for each row. Its algorithm uses all that it was promised."""
        (workspace, size, stream), chosen = rest, self.load(algorithm, "algorithm")
        problem, bias = self.problem(number, operation, a_is, b_is, c_is, d_is), self.load(operation, "MatmulDesc").bias
        assert problem == chosen.problem and c == d and size >= chosen.limits.workspace
        alignments = *(getattr(chosen.limits, name) for name in "abcd"), chosen.bias, 256
        assert not any(x % each for x, each in zip((a, b, c, d, bias, workspace), alignments)), "misaligned address"
        if self.refuses == "launch":
            return NOT_SUPPORTED
        a, b, d = ((address, x.type, x.leading, 0) for address, x in zip((a, b, d), problem[5:8]))
        mode = 16 * (chosen.limits.reductions in (0, 2))
        handle = SimpleNamespace(device_id=self.machine.current, stream=stream or 0, workspace=workspace, mode=mode)
        return self.multiply(handle, *problem[:5], alpha, a, b, beta, d, 1, problem[8], bias, size)

    def multiply(self, handle, form_a, form_b, m, n, k, alpha, a, b, beta, c, count, precision, bias=0, scratch=0):
        machine, dtype, result = self.machine, self.dtypes[a[1]], self.dtypes[c[1]]
        assert (handle.device_id, handle.stream) == (machine.current, machine.stream.ptr)
        assert handle.workspace or machine.stream.captured is None, "in a graph cuBLAS would allocate its workspace"
        assert a[1] == b[1] and (result == dtype or (dtype.itemsize == 2 and result == np.float32))
        assert result.itemsize > 2 or handle.mode & 16, "cuBLAS may add up in halves"
        wide = np.dtype(np.float64 if dtype == np.float64 else np.float32)
        tf32 = [COMPUTE_32F_FAST_TF32] * (dtype == np.float32)
        assert precision in ([COMPUTE_64F] if wide == np.float64 else [COMPUTE_32F, *tf32]) and min(m, n, k, count) > 0
        alpha, beta = at(alpha, wide).item(), at(beta, wide).item()

        def stack(address, kind, leading, stride, form, rows, columns):
            if form == 1:
                return stack(address, kind, leading, stride, 0, columns, rows).swapaxes(1, 2)
            assert form == 0 and rows <= leading and stride >= 0
            return at(address, self.dtypes[kind], (count, rows, columns), (stride, 1, leading))

        def factor(*described):
            x = stack(*described).astype(wide)
            return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(wide) if precision in tf32 else x

        def run():
            blocks = machine.pool.reached([a[0], b[0], c[0], bias, handle.workspace or 0], handle.device_id)
            out = stack(*c, 0, m, n)
            if scratch:
                ctypes.memset(handle.workspace, 0xFF, scratch)
            with np.errstate(all="ignore"):
                total = alpha * (factor(*a, form_a, m, k) @ factor(*b, form_b, k, n))
                if bias:
                    total += at(bias, result, (m, 1), (1, 0)).astype(wide)
                out[...] = total + beta * out.astype(wide) if beta else total
            for block in blocks:
                block.check_guards()

        described = {"dtype": dtype, "result": result, "count": count, "precision": precision, "bias": bias}
        machine.products.append(SimpleNamespace(a=a[0], b=b[0], c=c[0], **described))
        machine.queue("product", run)
