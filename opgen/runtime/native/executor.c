// Runs a plan's launches, on any kind of device. loader.py joins the executor's files into one
// unit, in which this one comes last.

#include <string.h>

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

static int launch_all(const OpgenPlan* plan, const OpgenDevice* device, const uint64_t* slots,
                      void* stream) {
  const OpgenLaunch* launch = (const OpgenLaunch*)(steps_of(plan) + plan->step_count);
  for (int64_t index = 0; index < plan->launch_count; index++) {
    uint64_t words[launch->word_count + 1];
    memcpy(words, launch->data, launch->word_count * sizeof(int64_t));
    const int64_t* patch = launch->data + launch->word_count;
    for (int64_t left = launch->patch_count; left > 0; left--, patch += 2) {
      words[patch[0]] += slots[patch[1]];
    }
    int status = launch_on(device, device->kernels[index], launch, words, stream);
    if (status) return status;
    launch = (const OpgenLaunch*)patch;
  }
  return OPGEN_OK;
}

static int launch_with_temporaries(const OpgenPlan* plan, const OpgenDevice* device,
                                   uint64_t* slots, void* stream) {
  bool on_gpu = device->kind == OPGEN_CUDA;
  uint64_t owned[plan->temporary_count + 1];
  int count = 0, status = OPGEN_OK;
  for (int64_t at = plan->buffer_count - plan->temporary_count; at < plan->buffer_count; at++) {
    if (slots[at] || !plan->data[at]) continue;
    if (on_gpu) {
      status = allocate_on_gpu(device, stream, plan->data[at], slots + at);
    } else if (!(slots[at] = (uintptr_t)malloc(plan->data[at]))) {
      status = fail(OPGEN_NO_MEMORY, "out of memory");
    }
    if (status) break;
    owned[count++] = slots[at];
  }
  if (!status) status = launch_all(plan, device, slots, stream);
  while (count-- > 0) {
    on_gpu ? free_on_gpu(device, stream, owned[count]) : free((void*)(uintptr_t)owned[count]);
  }
  return status;
}

static int run_on_gpu(const OpgenPlan* plan, const OpgenDevice* gpu, uint64_t* slots,
                      const OpgenStreams* given) {
  void* own = given->streams[0];
  int capturing = 0, status = OPGEN_OK;
  if (own != LEGACY_STREAM && (plan->draws || given->waits || given->count > 1)) {
    status = checked(driver.cuStreamIsCapturing(own, &capturing), "query a stream");
  }
  if (capturing && plan->draws) {
    return fail(OPGEN_FAILED, "it draws random numbers, and a CUDA graph would replay one mask for "
                              "ever; call it outside the capture");
  }
  // Neither the default stream nor the host can join a capture. They are for the replay to order.
  void* left_out = capturing ? LEGACY_STREAM : NULL;
  for (int64_t at = 1; at < given->count && !status; at++) {
    if (given->streams[at] != left_out) status = order_streams(given->streams[at], own);
  }
  if (status) return status;
  status = launch_with_temporaries(plan, gpu, slots, own);
  // What the arrays' owners do next, be it to read, overwrite or free, follows the kernels, even
  // if only some were launched.
  for (int64_t at = 1; at < given->count; at++) {
    if (given->streams[at] == left_out) continue;
    int ordered = order_streams(own, given->streams[at]);
    if (ordered) status = ordered;
  }
  if (status || capturing || !given->waits) return status;
  return checked(driver.cuStreamSynchronize(own), "finish");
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
