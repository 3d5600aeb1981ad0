"""Turn CUDA C++ into code for a GPU.

`cupy.RawKernel` would do this too, but it always flushes denormals to zero.
"""

from types import ModuleType

# Formulas that recover a rounding error break if the compiler fuses their products, so only `muladd` does.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false")


def compile_source(cupy: ModuleType, source: str, capability: int) -> bytes:
    """Machine code for a compute capability such as 90, or PTX for a GPU that is newer than NVRTC."""
    nvrtc = cupy.cuda.nvrtc
    known = nvrtc.getSupportedArchs()
    older = [each for each in known if each <= capability]
    if not older:
        raise RuntimeError(
            f"this CUDA version no longer supports compute capability {capability / 10}; "
            'replace CuPy by the one of pip install ".[cuda12]"'
        )
    target = f"sm_{capability}" if capability in known else f"compute_{max(older)}"
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*_OPTIONS, f"-arch={target}"))
        return nvrtc.getCUBIN(program) if capability in known else nvrtc.getPTX(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC could not compile a kernel for {target}:\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)
