// Runs a grid on one core. Each thread of a block is a fiber, and a warp runs as far ahead of the
// next one as its barriers let it, so that a missing barrier gives a wrong result.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

struct Index { unsigned x, y; };
struct Barrier { int arrived, generation; };
struct Fiber { jmp_buf place; bool started, finished; int shuffles; long long offered[2]; char stack[1 << 16]; };
enum { FINE, DEADLOCK, MISALIGNED, PARTIAL_WARP };

static Fiber fibers[1024];
static Barrier of_block, of_warp[32];
static jmp_buf scheduler;
static int current, threads, fault;
static bool moved;
static void (*body)(void*);
static void* arguments;

static void yield() {
  if (!_setjmp(fibers[current].place)) _longjmp(scheduler, 1);
}

static void wait(Barrier& barrier, int count) {
  const int generation = barrier.generation;
  moved = true;
  if (++barrier.arrived == count) barrier = {0, generation + 1};
  while (barrier.generation == generation) yield();
}

static void serve() {
  for (;;) {
    body(arguments);
    fibers[current].finished = moved = true;
    yield();
  }
}

static void resume(Fiber& fiber) {
  if (_setjmp(scheduler)) return;
  if (fiber.started) _longjmp(fiber.place, 1);
  // Contexts cost a system call, so they serve only to get onto the fiber's stack.
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = fiber.stack;
  start.uc_stack.ss_size = sizeof fiber.stack;
  makecontext(&start, serve, 0);
  fiber.started = true;
  setcontext(&start);
}

extern "C" {
Index threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads() { wait(of_block, threads); }

long long shuffle(unsigned mask, long long value, int gap) {
  if (mask != 0xFFFFFFFFu || threads % 32) return fault = PARTIAL_WARP;
  const int turn = fibers[current].shuffles++ % 2;
  fibers[current].offered[turn] = value;
  wait(of_warp[current / 32], 32);
  return fibers[current ^ gap].offered[turn];
}

unsigned long long atomicCAS(unsigned long long* place, unsigned long long expected, unsigned long long value) {
  return __sync_val_compare_and_swap(place, expected, value);
}

float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
unsigned short to_half(float value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }
void __ubsan_handle_type_mismatch_v1(void*, void*) { fault = MISALIGNED; }

static void run_block(bool cooperates) {
  of_block = {};
  memset(of_warp, 0, sizeof of_warp);
  for (current = 0; current < threads; ++current) {
    threadIdx = {current % blockDim.x, current / blockDim.x};
    if (!cooperates) body(arguments);
    else fibers[current].finished = fibers[current].shuffles = 0;
  }
  for (bool any = cooperates; any;) {
    any = false;
    for (int warp = 0; warp < threads; warp += 32)
      do {
        moved = false;
        for (current = warp; current < warp + 32 && current < threads; ++current) {
          threadIdx = {current % blockDim.x, current / blockDim.x};
          if (!fibers[current].finished) resume(fibers[current]);
        }
        any |= moved;
      } while (moved);
  }
  for (int thread = 0; cooperates && thread < threads; ++thread)
    if (!fibers[thread].finished) fault = DEADLOCK, fibers[thread].started = false;
}

int launch(void (*kernel)(void*), void* words, unsigned* shape, int cooperates) {
  gridDim = {shape[0], shape[1]}, blockDim = {shape[2], shape[3]};
  body = kernel, arguments = words, threads = blockDim.x * blockDim.y, fault = FINE;
  // Backwards, so that jobs which share a launch but depend on each other give a wrong result.
  for (blockIdx.y = gridDim.y; blockIdx.y--;)
    for (blockIdx.x = gridDim.x; blockIdx.x-- && !fault;) run_block(cooperates);
  return fault;
}
}
