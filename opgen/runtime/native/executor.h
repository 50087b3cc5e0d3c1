// The executor runs a plan on the CPU or on a GPU. It needs libc, libm and pthreads, and finds the
// CUDA driver at run time. Whoever calls it does three things:
//
//   1. fills in the slots of the plan's arguments, and calls `opgen_evaluate`;
//   2. fills in the slots of the inputs and outputs with their addresses;
//   3. calls `opgen_run`.
//
// A slot is a 64-bit word. A call has one for each buffer, then for each argument, then for each
// step of the plan. The executor trusts a plan: plan/encoding.py writes them.

#ifndef _GNU_SOURCE
#define _GNU_SOURCE 1
#endif

#include <stdbool.h>
#include <stdint.h>

// An exported library keeps its executor to itself.
#ifndef EXPORT
#define EXPORT __attribute__((visibility("default")))
#endif

// A plan holds no address, so it is the same in every process.
typedef struct {
  int64_t buffer_count;     // the inputs, the outputs and then the temporaries
  int64_t temporary_count;
  int64_t argument_count;   // the seeds, and then each number that the call gives
  int64_t step_count;
  int64_t launch_count;
  int64_t draws;            // whether a kernel reads a seed
  int64_t data[];           // each buffer's size in bytes, the steps, and then the launches
} OpgenPlan;

// One instruction of evaluate.c on up to three earlier slots. Its result fills the step's own.
typedef struct {
  int64_t instruction;
  int64_t operands[3];
} OpgenStep;

typedef struct {
  int64_t tasks;            // on a GPU, blocks
  int64_t block[2];         // threads, on a GPU
  int64_t parallel;         // whether the work is worth waking the CPU's pool
  int64_t scratch_bytes;    // that each of the CPU's threads needs
  int64_t word_count;       // of the kernel's one argument
  int64_t patch_count;
  int64_t data[];           // the words, then pairs (word, slot): a call adds the slot to the word
} OpgenLaunch;

enum { OPGEN_CPU, OPGEN_CUDA, OPGEN_SIMULATOR };

// Where a plan runs, and its kernels as they were loaded there.
typedef struct {
  int64_t kind;
  void* handle;             // the CUDA context, or the simulator's `opgen_sim_launch`
  int64_t has_memory_pools;
  void* kernels[];          // one for each launch; then NULL, or for `opgen_run_each` on a GPU
                            // their listed variants, which take a table of many calls' words
} OpgenDevice;

// The CUDA streams of one call. The kernels run on the first, after the work that the others hold
// now and before any that they get later.
typedef struct {
  int64_t waits;            // whether the call returns only when its kernels are done
  int64_t count;
  void* streams[];
} OpgenStreams;

// Another library's threads. The functions are those of PyTorch's stable ABI.
typedef struct {
  int32_t (*count)(uint32_t* threads);
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain,
                          void (*body)(int64_t begin, int64_t end, void* context), void* context);
  int64_t process;          // in any other, such as a forked child, only their count is taken
} OpgenThreads;

// The arguments of one `opgen_run`.
typedef struct {
  const OpgenPlan* plan;
  const OpgenDevice* device;
  uint64_t* slots;
  const OpgenStreams* streams;
} OpgenCall;

// Computes one of evaluate.c's library functions. NULL stands for the C library's.
typedef double (*OpgenMath)(int instruction, double x, double y);

enum { OPGEN_OK, OPGEN_FAILED, OPGEN_NO_MEMORY };

// Fills in the slots of the steps. Returns false if a guard fails: then a `require` does not hold,
// or the numbers choose a branch that the plan was not made for.
EXPORT bool opgen_evaluate(const OpgenPlan* plan, uint64_t* slots, OpgenMath math);

// Runs the launches. It allocates and frees each temporary whose slot is 0. `streams` is read
// only on a GPU. After a failure, `opgen_error` has this thread's message.
EXPORT int opgen_run(const OpgenPlan* plan, const OpgenDevice* device, uint64_t* slots,
                     const OpgenStreams* streams);

// Runs many calls on the CPU or on GPUs, in no order: none may write what another reads or writes.
EXPORT int opgen_run_each(const OpgenCall* calls, int64_t count);

EXPORT const char* opgen_error(void);

// Sets the size of the executor's own pool. If the user has `chosen` it, it limits borrowed ones.
EXPORT void opgen_set_threads(int count, bool chosen);

// Makes this thread's later runs on the CPU use these threads, or with NULL the executor's own.
EXPORT void opgen_borrow_threads(const OpgenThreads* threads);

static inline int64_t slot_count(const OpgenPlan* plan) {
  return plan->buffer_count + plan->argument_count + plan->step_count;
}

static inline const OpgenStep* steps_of(const OpgenPlan* plan) {
  return (const OpgenStep*)(plan->data + plan->buffer_count);
}
