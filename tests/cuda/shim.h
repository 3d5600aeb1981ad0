// What generated kernels use of CUDA C++, for g++. shim.cpp runs the threads.
#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(threads)

struct Index { unsigned x, y; };
extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
long long shuffle(unsigned mask, long long bits, int gap);
float from_half(unsigned short bits);
unsigned short to_half(float value);
#define UNARY(name) double name(double); float name##f(float);
#define BINARY(name) double name(double, double); float name##f(float, float);
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(tanh) UNARY(erf) UNARY(erfc)
UNARY(fabs) UNARY(sqrt) UNARY(floor) UNARY(rint) UNARY(sin) UNARY(cos)
BINARY(fmod) BINARY(copysign) BINARY(pow)
double fma(double, double, double);
float fmaf(float, float, float);
unsigned long long atomicCAS(unsigned long long* place, unsigned long long expected, unsigned long long value);
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int gap) {
  union { T value; long long bits; } both = {value};
  both.bits = shuffle(mask, both.bits, gap);
  return both.value;
}
// The types that CUDA has it for. Threads take turns, so it need not be atomic.
inline void atomicAdd(float* place, float term) { *place += term; }
inline void atomicAdd(double* place, double term) { *place += term; }
inline void atomicAdd(unsigned long long* place, unsigned long long term) { *place += term; }
#define __cvta_global_to_generic(x) (void*)(x)
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))

// The only PTX in a kernel converts `from` into `to`, between float16 and float32.
inline void convert(float& to, unsigned short from) { to = from_half(from); }
inline void convert(unsigned short& to, float from) { to = to_half(from); }
#define asm(...) convert(to, from)
