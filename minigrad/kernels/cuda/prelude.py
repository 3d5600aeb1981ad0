"""The CUDA C++ that every kernel starts from: its helpers, its types, and the names of its words."""

from collections.abc import Mapping, Sequence

from ...runtime import dtypes
from ...runtime.cuda_jobs import INTEGER

PRELUDE = """\
#define EACH _Pragma("unroll") for (int i = 0; i < W; ++i)

template <class T, int W, bool ALIGNED>
struct alignas(!ALIGNED ? sizeof(T) : sizeof(T) * W < 16 ? sizeof(T) * W : 16) Pack { T at[W]; };

struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };
__device__ inline float widen(f16 x) {
  unsigned short from = x.bits; float to;
  asm("cvt.f32.f16 %0, %1;" : "=f"(to) : "h"(from));
  return to;
}
__device__ inline f16 to_f16(float from) {
  unsigned short to;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to) : "f"(from));
  return {to};
}
__device__ inline float widen(bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }
__device__ inline bf16 to_bf16(float x) {
#if __CUDA_ARCH__ >= 800
  unsigned short to;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to) : "f"(x));
  return {to};
#else
  const unsigned bits = __float_as_uint(x), to_even = 0x7FFF + (bits >> 16 & 1);
  return {(unsigned short)(x != x ? 0x7FC0 : (bits + to_even) >> 16)};
#endif
}

// Integers wrap, and round and shift as NumPy's do. `faults` is the report's address, and the numbers of two checks.
__device__ inline i64 divisor(i64 b, const i64* faults) {
  if (b == 0) report(faults[0], faults[1], 0);
  return b == 0 ? 1 : b;
}
__device__ inline i64 whole_fmod(i64 a, i64 b) { return b == -1 ? 0 : a % b; }
__device__ inline i64 whole_remainder(i64 a, i64 b) {
  const i64 rest = whole_fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
__device__ inline i64 whole_floor_divide(i64 a, i64 b) {
  return b == -1 ? (i64)-(u64)a : a / b - (a % b != 0 && (a < 0) != (b < 0));
}
__device__ inline i64 whole_pow(u64 a, i64 b, const i64* faults) {
  if (b < 0) report(faults[0], faults[2], 0);
  u64 result = 1;
  for (; b > 0; b /= 2, a *= a) result *= b % 2 ? a : 1;
  return result;
}

struct Sum { template <class T> __device__ static T of(T a, T b) { return a + b; } };
struct Prod { template <class T> __device__ static T of(T a, T b) { return a * b; } };
struct Max { template <class T> __device__ static T of(T a, T b) { return a > b || a != a ? a : b; } };

// Every thread of the block must call this. blockDim.x is a power of two, or a multiple of 32.
template <class Op, class T> __device__ T across_row(T x) {
  for (int gap = (blockDim.x < 32 ? blockDim.x : 32) / 2; gap > 0; gap /= 2)
    x = Op::of(x, __shfl_xor_sync(0xFFFFFFFFu, x, gap));
  if (blockDim.x <= 32) return x;
  __shared__ T of_warp[32];
  const int warps = blockDim.x / 32, first = threadIdx.y * warps;
  __syncthreads();  // the last call's values have been read
  if (threadIdx.x % 32 == 0) of_warp[first + threadIdx.x / 32] = x;
  __syncthreads();
  x = of_warp[first];
  for (int warp = 1; warp < warps; ++warp) x = Op::of(x, of_warp[first + warp]);
  return x;
}
"""

BODY = "template <bool ALIGNED> __device__ __forceinline__ void body(const i64* word, const Grid grid)"
STORED = {
    dtypes.float16: "f16",
    dtypes.bfloat16: "bf16",
    dtypes.float32: "float",
    dtypes.float64: "double",
    dtypes.uint8: "unsigned char",
    dtypes.uint16: "unsigned short",
    dtypes.int8: "signed char",
    dtypes.int16: "short",
    dtypes.int32: "int",
    dtypes.int64: "i64",
    dtypes.bool_: "unsigned char",
}


def declared(arrays: int, numbers: Mapping[int, str], integers: Sequence[str]) -> list[str]:
    """The statements that give a job's words their names."""
    forms = [f"char* const data{slot} = array_at({{}});" for slot in range(arrays)]
    for position, kind in numbers.items():
        value = "i64 number{} = {{}};" if kind == INTEGER else "double number{} = __longlong_as_double({{}});"
        forms.append(f"const {value.format(position)}")
    forms += [f"const i64 {name} = {{}};" for name in integers]
    return [form.format(f"word[{index}]") for index, form in enumerate(forms)]
