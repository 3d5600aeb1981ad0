"""A stand-in for the cuBLAS library: C functions with the prototypes of cublas_api.h."""

import ctypes
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from types import SimpleNamespace

import ml_dtypes
import numpy as np

COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77
MATRIX = c_void_p, c_int, c_int  # address, type, leading dimension
HEAD = c_void_p, *[c_int] * 5, c_void_p  # handle, two forms, m, n, k, alpha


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
        self.export("cublasCreate_v2", self.create, ctypes.POINTER(c_void_p))
        self.export("cublasSetMathMode", lambda h, mode: vars(self.handles[h]).update(mode=mode), c_void_p, c_int)
        self.export("cublasSetStream_v2", self.set_stream, c_void_p, c_void_p)
        self.export("cublasSetWorkspace_v2", self.set_workspace, c_void_p, c_void_p, c_size_t)
        self.export("cublasGemmStridedBatchedEx", self.gemm, *HEAD, *stacked * 2, c_void_p, *stacked, *[c_int] * 3)
        self.export("cublasGemmEx", self.single, *HEAD, *MATRIX * 2, c_void_p, *MATRIX, c_int, c_int)

    def export(self, name, function, *types):
        """As a function of a loaded library, it knows nothing of its arguments' types. Errors pass through it."""
        errors = []

        def guarded(*args):
            try:
                function(*args)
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
        machine, handle, dtype, result = self.machine, self.handles[number], self.dtypes[a[1]], self.dtypes[c[1]]
        assert (handle.device_id, handle.stream, algorithm) == (machine.current, machine.stream.ptr, -1)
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
            blocks = machine.pool.reached([a[0], b[0], c[0], handle.workspace or 0], handle.device_id)
            out = stack(*c, 0, m, n)
            with np.errstate(all="ignore"):
                total = alpha * (factor(*a, form_a, m, k) @ factor(*b, form_b, k, n))
                out[...] = total + beta * out.astype(wide) if beta else total
            for block in blocks:
                block.check_guards()

        described = {"dtype": dtype, "result": result, "count": count, "precision": precision}
        machine.products.append(SimpleNamespace(a=a[0], b=b[0], c=c[0], **described))
        machine.queue("product", run)
