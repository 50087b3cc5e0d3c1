// Runs a plan's launches, on any kind of device. loader.py joins the executor's files into one
// unit, in which only together.c follows this one.

#include <string.h>

enum { CACHE_LINE = 64 };

typedef const char* (*Simulate)(void* kernel, long long grid, long long width, long long height,
                                const void* words, size_t bytes);

// The simulator's state and each of its kernels' shared memory are static.
static pthread_mutex_t simulating = PTHREAD_MUTEX_INITIALIZER;

static void unlock_simulator(void) { pthread_mutex_init(&simulating, NULL); }

__attribute__((constructor)) static void init_simulator(void) {
  pthread_atfork(NULL, NULL, unlock_simulator);
}

static int launch_on(const OpgenDevice* device, void* kernel, const OpgenLaunch* launch,
                     uint64_t* words, void* stream) {
  if (device->kind == OPGEN_CPU) {
    Job job = {(Kernel)kernel, (const int64_t*)words, launch->tasks, launch->scratch_bytes};
    return run_job(&job, launch->parallel) ? OPGEN_OK : fail(OPGEN_NO_MEMORY, "out of memory");
  }
  if (device->kind == OPGEN_CUDA) return launch_on_gpu(kernel, launch, words, stream);
  pthread_mutex_lock(&simulating);
  const char* cause = ((Simulate)device->handle)(kernel, launch->tasks, launch->block[0],
                                                 launch->block[1], words, 8 * launch->word_count);
  const char* name = *(const char**)kernel;  // the first member of the simulator's `Kernel`
  int status = cause ? fail(OPGEN_FAILED, "cuda-sim: kernel %s: %s", name, cause) : OPGEN_OK;
  pthread_mutex_unlock(&simulating);
  return status;
}

static inline const OpgenLaunch* first_launch(const OpgenPlan* plan) {
  return (const OpgenLaunch*)(steps_of(plan) + plan->step_count);
}

static inline const OpgenLaunch* next_launch(const OpgenLaunch* launch) {
  return (const OpgenLaunch*)(launch->data + launch->word_count + 2 * launch->patch_count);
}

static inline void fill_words(const OpgenLaunch* launch, const uint64_t* slots, uint64_t* words) {
  memcpy(words, launch->data, launch->word_count * sizeof(int64_t));
  const int64_t* patch = launch->data + launch->word_count;
  for (int64_t left = launch->patch_count; left > 0; left--, patch += 2) {
    words[patch[0]] += slots[patch[1]];
  }
}

static int launch_all(const OpgenPlan* plan, const OpgenDevice* device, const uint64_t* slots,
                      void* stream) {
  const OpgenLaunch* launch = first_launch(plan);
  for (int64_t index = 0; index < plan->launch_count; index++, launch = next_launch(launch)) {
    uint64_t words[launch->word_count + 1];
    fill_words(launch, slots, words);
    int status = launch_on(device, device->kernels[index], launch, words, stream);
    if (status) return status;
  }
  return OPGEN_OK;
}

// Fills each temporary's slot that is 0, and appends its address to the `count` that are `owned`.
static inline int allocate_temporaries(const OpgenPlan* plan, const OpgenDevice* device,
                                       uint64_t* slots, void* stream, uint64_t* owned,
                                       int64_t* count) {
  for (int64_t at = plan->buffer_count - plan->temporary_count; at < plan->buffer_count; at++) {
    if (slots[at] || !plan->data[at]) continue;
    if (device->kind == OPGEN_CUDA) {
      int status = allocate_on_gpu(device, stream, plan->data[at], slots + at);
      if (status) return status;
      owned[(*count)++] = slots[at];
    } else {
      // A vector that straddles two cache lines is slow to store, and aligned_alloc is slow too.
      uintptr_t block = (uintptr_t)malloc(plan->data[at] + (size_t)CACHE_LINE);
      if (!block) return fail(OPGEN_NO_MEMORY, "out of memory");
      owned[(*count)++] = block;
      slots[at] = (block + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
    }
  }
  return OPGEN_OK;
}

static inline void free_temporaries(const OpgenDevice* device, void* stream, const uint64_t* owned,
                                    int64_t count) {
  bool on_gpu = device->kind == OPGEN_CUDA;
  while (count-- > 0) {
    on_gpu ? free_on_gpu(device, stream, owned[count]) : free((void*)(uintptr_t)owned[count]);
  }
}

static int launch_with_temporaries(const OpgenPlan* plan, const OpgenDevice* device,
                                   uint64_t* slots, void* stream) {
  uint64_t owned[plan->temporary_count + 1];
  int64_t count = 0;
  int status = allocate_temporaries(plan, device, slots, stream, owned, &count);
  if (!status) status = launch_all(plan, device, slots, stream);
  free_temporaries(device, stream, owned, count);
  return status;
}

// Neither the default stream nor the host can join a capture. They are for the replay to order.
static inline bool joins(void* stream, bool capturing) {
  return stream != (capturing ? LEGACY_STREAM : NULL);
}

static int before_kernels(const OpgenStreams* given, bool capturing, bool draws) {
  if (capturing && draws) {
    return fail(OPGEN_FAILED, "it draws random numbers, and a CUDA graph would replay one mask for "
                              "ever; call it outside the capture");
  }
  int status = OPGEN_OK;
  for (int64_t at = 1; at < given->count && !status; at++) {
    if (!joins(given->streams[at], capturing)) continue;
    status = order_streams(given->streams[at], given->streams[0]);
  }
  return status;
}

// What the arrays' owners do next, be it to read, overwrite or free, follows the kernels, even if
// `status` says that only some were launched.
static int after_kernels(const OpgenStreams* given, bool capturing, int status) {
  for (int64_t at = 1; at < given->count; at++) {
    if (!joins(given->streams[at], capturing)) continue;
    int ordered = order_streams(given->streams[0], given->streams[at]);
    if (ordered) status = ordered;
  }
  if (status || capturing || !given->waits) return status;
  return checked(driver.cuStreamSynchronize(given->streams[0]), "finish");
}

static int run_on_gpu(const OpgenPlan* plan, const OpgenDevice* gpu, uint64_t* slots,
                      const OpgenStreams* given) {
  void* own = given->streams[0];
  int capturing = 0, status = OPGEN_OK;
  if (own != LEGACY_STREAM && (plan->draws || given->waits || given->count > 1)) {
    status = checked(driver.cuStreamIsCapturing(own, &capturing), "query a stream");
  }
  if (status || (status = before_kernels(given, capturing, plan->draws))) return status;
  return after_kernels(given, capturing, launch_with_temporaries(plan, gpu, slots, own));
}

int opgen_run(const OpgenPlan* plan, const OpgenDevice* device, uint64_t* slots,
              const OpgenStreams* streams) {
  if (device->kind != OPGEN_CUDA) return launch_with_temporaries(plan, device, slots, NULL);
  int status = enter_context(device->handle);
  if (status) return status;
  status = run_on_gpu(plan, device, slots, streams);
  leave_context();
  return status;
}
