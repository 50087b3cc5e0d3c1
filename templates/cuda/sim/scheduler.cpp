// Runs a kernel's grid on the host, one block at a time. The caller serialises launches.
//
// The lanes of a warp take turns, each up to its next stop: a shuffle, a barrier or its end. The
// warp keeps going through its shuffles, and only a barrier or its end lets the next warp run.
// Odd blocks take their threads in reverse, and shared memory starts as NaN. This is the most
// lopsided order that CUDA allows, so a missing barrier gives a wrong result every time.
//
// A thread gets a stack of its own only when the one before it is suspended, so a kernel without
// barriers or shuffles runs as a plain loop.

#ifdef __APPLE__
#define _XOPEN_SOURCE 700  // for ucontext
#define _DARWIN_C_SOURCE
#endif

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "fiber.h"
#include "kernel.h"

#ifdef __ELF__
extern "C" __attribute__((weak)) void __asan_unpoison_memory_region(const volatile void*, size_t);
#endif

namespace {

using namespace opgen_sim;

constexpr int warp_size = 32;
constexpr int max_threads = 1024;
constexpr int block_finished = -1;
constexpr size_t max_params_size = 4096;
constexpr size_t stack_size = 256 << 10;
constexpr size_t guard_size = 64 << 10;

struct Place {
  Stop stop;
  int line;
  bool operator!=(Place other) const { return stop != other.stop || line != other.line; }
};

Kernel* kernel;
alignas(16) char params[max_params_size];
char error[400];

Fiber host, fibers[max_threads];
char* stacks;
int stacks_used;

// Threads are numbered by their turn, which counts from the last thread in a reversed block.
Index thread_at[2][max_threads];
int threads, turn, started, reversed;
Place warp_place, block_place;

// Two rounds of values, since a lane posts its next one before later lanes have read its last.
unsigned long long posted[2][warp_size];
int shuffle_round;
bool voted[2];  // Likewise at barriers.
int barrier_round;

void leave_block() {
  Fiber abandoned;
  abandoned.switch_to(host);
}

void fail(const char* cause, int line) {
  snprintf(error, sizeof error, "%s, at line %d, in thread (%u, %u) of block %u", cause, line,
           kernel->thread.x, kernel->thread.y, kernel->block.x);
  leave_block();
}

void fail_divergent(Place here, Place others) {
  const char* const states[] = {"has exited", "is at the barrier", "is at the shuffle"};
  char descriptions[2][64];
  const Place places[] = {here, others};
  for (int i = 0; i < 2; ++i) {
    snprintf(descriptions[i], sizeof descriptions[i],
             places[i].stop == exited ? "%s" : "%s on line %d", states[places[i].stop],
             places[i].line);
  }
  snprintf(error, sizeof error, "divergent %s in block %u: thread (%u, %u) %s, while another %s",
           here.stop == shuffle || others.stop == shuffle ? "shuffle" : "barrier", kernel->block.x,
           kernel->thread.x, kernel->thread.y, descriptions[0], descriptions[1]);
  leave_block();
}

// Records where the running thread has stopped, and returns the turn that follows.
inline int next_turn(Place place) {
  const int lane = turn % warp_size;
  if (lane == 0) warp_place = place;
  if (place != warp_place) fail_divergent(place, warp_place);
  if (lane < warp_size - 1) return turn + 1;
  if (place.stop == shuffle) {
    shuffle_round ^= 1;
    return turn - lane;
  }
  if (turn < warp_size) block_place = place;
  if (place != block_place) fail_divergent(place, block_place);
  if (turn + 1 < threads) return turn + 1;
  voted[barrier_round ^= 1] = false;
  return place.stop == barrier ? 0 : block_finished;
}

inline void take_turn(int next) {
  turn = next;
  kernel->thread = thread_at[reversed][next];
}

void run_threads();

inline void resume(Fiber& from, int next) {
  if (next == started) {
    // The stagger keeps the tops of the stacks out of each other's cache sets.
    const int stack = stacks_used++;
    fibers[next].prepare(run_threads, stacks + stack * stack_size + guard_size,
                         stack_size - guard_size - stack % 128 * 320);
  }
  take_turn(next);
  from.switch_to(fibers[next]);
}

void run_threads() {
  for (;;) {
    ++started;
    kernel->run_thread(params);
    const int next = next_turn({exited, 0});
    if (next == block_finished) leave_block();
    if (next != started) resume(fibers[turn], next);  // nothing resumes a thread that has exited
    take_turn(next);
  }
}

bool sync_block(bool vote, int line) {
  Fiber& self = fibers[turn];
  bool& any = voted[barrier_round];
  any |= vote;
  resume(self, next_turn({barrier, line}));
  return any;
}

const unsigned long long* exchange(unsigned long long bits, int line) {
  Fiber& self = fibers[turn];
  unsigned long long* const values = posted[shuffle_round];
  values[(reversed ? threads - 1 - turn : turn) % warp_size] = bits;
  resume(self, next_turn({shuffle, line}));
  return values;
}

bool map_stacks() {
  void* const memory = mmap(nullptr, max_threads * stack_size, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return false;
  stacks = static_cast<char*>(memory);
  for (int i = 0; i < max_threads; ++i) mprotect(stacks + i * stack_size, guard_size, PROT_NONE);
  return true;
}

// Not memset: ASan intercepts that, and the range holds its redzones.
void poison_shared() {
  volatile char* byte = kernel->shared_begin;
  for (; byte < kernel->shared_end && reinterpret_cast<size_t>(byte) % 8; ++byte) *byte = -1;
  for (; byte + 8 <= kernel->shared_end; byte += 8) *reinterpret_cast<volatile long long*>(byte) = -1;
  for (; byte < kernel->shared_end; ++byte) *byte = -1;
}

}  // namespace

// Both entry points return null, or what is wrong.
extern "C" __attribute__((visibility("default"))) const char* opgen_sim_check(
    const Kernel* launched, long long grid, long long width, long long height, size_t size) {
  const long long count = width * height;
  const size_t shared_size = launched->shared_end - launched->shared_begin;
  error[0] = 0;
  if (grid < 1 || grid > 0x7fffffff) {
    snprintf(error, sizeof error, "a grid holds 1 to 2^31 - 1 blocks, not %lld", grid);
  } else if (width < 1 || height < 1 || count > max_threads || count % warp_size) {
    snprintf(error, sizeof error, "a block holds whole warps, up to %d threads, not %lld x %lld",
             max_threads, width, height);
  } else if (count > launched->max_threads) {
    snprintf(error, sizeof error, "%lld threads exceed the launch bound of %u", count,
             launched->max_threads);
  } else if (size != launched->params_size || size > max_params_size) {
    snprintf(error, sizeof error, "got %zu bytes of parameters for a struct of %lu (at most %zu)",
             size, launched->params_size, max_params_size);
  } else if (shared_size > launched->max_shared_size) {
    snprintf(error, sizeof error, "%zu bytes of static shared memory exceed 48 KiB", shared_size);
  }
  return error[0] ? error : nullptr;
}

extern "C" __attribute__((visibility("default"))) const char* opgen_sim_launch(
    Kernel* launched, long long grid, long long width, long long height, const void* bytes,
    size_t size) {
  if (opgen_sim_check(launched, grid, width, height, size)) return error;
  if (!stacks && !map_stacks()) return "no memory for the threads' stacks";

  kernel = launched;
  kernel->block_size = {unsigned(width), unsigned(height), 1};
  kernel->grid_size = {unsigned(grid), 1, 1};
  kernel->sync_block = sync_block;
  kernel->exchange = exchange;
  kernel->fail = fail;
  memcpy(params, bytes, size);
  threads = width * height;
  for (int i = 0; i < threads; ++i) {
    thread_at[0][i] = thread_at[1][threads - 1 - i] = {unsigned(i % width), unsigned(i / width), 0};
  }

  for (unsigned block = 0; block < grid && !error[0]; ++block) {
    kernel->block = {block, 0, 0};
    reversed = block % 2;
    started = stacks_used = 0;
    voted[barrier_round] = false;
    poison_shared();
    resume(host, 0);
  }
  if (!error[0]) return nullptr;
#ifdef __ELF__
  // The abandoned threads never unwound, so their redzones would trip the next launch.
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(stacks, stacks_used * stack_size);
#endif
  return error;
}
