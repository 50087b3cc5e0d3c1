// The executor's use of the CUDA driver, which it finds at run time and declares for itself, so
// that neither building nor loading it needs CUDA. Each function returns an OPGEN_ status.

#include <dlfcn.h>

#define LEGACY_STREAM ((void*)1)

enum { DRIVER_OUT_OF_MEMORY = 2, EVENT_DISABLE_TIMING = 2 };

#define DRIVER_FUNCTIONS(X)                                                                   \
  X(cuGetErrorString, int, const char**)                                                      \
  X(cuInit, unsigned)                                                                         \
  X(cuDeviceGet, int*, int)                                                                   \
  X(cuDeviceGetAttribute, int*, int, int)                                                     \
  X(cuDevicePrimaryCtxRetain, void**, int)                                                    \
  X(cuModuleLoadData, void**, const void*)                                                    \
  X(cuModuleGetFunction, void**, void*, const char*)                                          \
  X(cuMemcpyDtoDAsync_v2, uint64_t, uint64_t, size_t, void*)                                  \
  X(cuCtxPushCurrent_v2, void*)                                                               \
  X(cuCtxPopCurrent_v2, void**)                                                               \
  X(cuPointerGetAttributes, unsigned, const int*, void**, uint64_t)                           \
  X(cuStreamIsCapturing, void*, int*)                                                         \
  X(cuStreamWaitEvent, void*, void*, unsigned)                                                \
  X(cuStreamSynchronize, void*)                                                               \
  X(cuEventCreate, void**, unsigned)                                                          \
  X(cuEventRecord, void*, void*)                                                              \
  X(cuEventDestroy_v2, void*)                                                                 \
  X(cuMemAlloc_v2, uint64_t*, size_t)                                                         \
  X(cuMemFree_v2, uint64_t)                                                                   \
  X(cuMemAllocAsync, uint64_t*, size_t, void*)                                                \
  X(cuMemFreeAsync, uint64_t, void*)                                                          \
  X(cuMemcpyHtoDAsync_v2, uint64_t, const void*, size_t, void*)                               \
  X(cuLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    void*, void**, void**)

static struct {
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
  DRIVER_FUNCTIONS(DECLARE)
  const char* problem;  // why it cannot be used
} driver;

static void forbid_driver(void) {
  driver.problem = "CUDA does not work in a child forked after CUDA started";
}

static void bind_driver(void) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
#define BIND(name, ...)                                             \
  if (!library || !(*(void**)&driver.name = dlsym(library, #name))) \
    driver.problem = "an NVIDIA driver for CUDA 11.2 or later is needed";
  DRIVER_FUNCTIONS(BIND)
  pthread_atfork(NULL, NULL, forbid_driver);
}

static int open_driver(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, bind_driver);
  return driver.problem ? fail(OPGEN_FAILED, "%s", driver.problem) : OPGEN_OK;
}

static int checked(int result, const char* action) {
  if (result == 0) return OPGEN_OK;
  const char* text = NULL;
  driver.cuGetErrorString(result, &text);
  return fail(result == DRIVER_OUT_OF_MEMORY ? OPGEN_NO_MEMORY : OPGEN_FAILED,
              "CUDA could not %s: %s (error %d)", action, text ? text : "", result);
}

static int enter_context(void* context) {
  int status = open_driver();
  return status ? status : checked(driver.cuCtxPushCurrent_v2(context), "make a context current");
}

static void leave_context(void) {
  void* context;
  driver.cuCtxPopCurrent_v2(&context);
}

// Finds the device that holds an address, and its context, which is NULL for pooled memory.
static inline bool locate(uint64_t address, int* ordinal, void** context) {
  static const int attributes[] = {1, 2, 9};  // CUpointer_attribute: context, type and ordinal
  unsigned type = 0;
  void* places[] = {context, &type, ordinal};
  return !open_driver() && !driver.cuPointerGetAttributes(3, attributes, places, address) && type;
}

// Makes later work on the stream `then` wait for what `first` holds now.
static int order_streams(void* first, void* then) {
  void* event;
  int result = driver.cuEventCreate(&event, EVENT_DISABLE_TIMING);
  if (result == 0) {
    if (!(result = driver.cuEventRecord(event, first))) {
      result = driver.cuStreamWaitEvent(then, event, 0);
    }
    driver.cuEventDestroy_v2(event);  // The driver keeps it until the wait is over.
  }
  return checked(result, "order two streams");
}

static int allocate_on_gpu(const OpgenDevice* gpu, void* stream, size_t bytes, uint64_t* address) {
  return checked(gpu->has_memory_pools ? driver.cuMemAllocAsync(address, bytes, stream)
                                       : driver.cuMemAlloc_v2(address, bytes),
                 "allocate a temporary");
}

static void free_on_gpu(const OpgenDevice* gpu, void* stream, uint64_t address) {
  gpu->has_memory_pools ? driver.cuMemFreeAsync(address, stream) : driver.cuMemFree_v2(address);
}

static int launch_on_gpu(void* kernel, const OpgenLaunch* launch, void* words, void* stream) {
  if (launch->tasks > INT32_MAX) return fail(OPGEN_FAILED, "a grid holds at most 2^31 - 1 blocks");
  return checked(driver.cuLaunchKernel(kernel, launch->tasks, 1, 1, launch->block[0],
                                       launch->block[1], 1, 0, stream, &words, NULL),
                 "launch a kernel");
}
