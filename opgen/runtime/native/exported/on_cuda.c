// What an exported library does differently for CUDA. Each row of KERNELS has a kernel's name, and
// then its images, the best first. Arrays and streams belong to their device's primary context.

enum { MOST_DEVICES = 64, MEMORY_POOLS_SUPPORTED = 115, VECTOR_BYTES = 16 };
enum { PLAIN_MACHINE = 1 };  // Its arrays are aligned.

typedef struct {
  void* context;
  int has_memory_pools;
  void* kernels[sizeof KERNELS / sizeof *KERNELS];
} Gpu;

static Gpu* gpus[MOST_DEVICES];
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

static void start_target(void) {}

static inline void set_threads(int count) {}

FOLDED int check_device(const Request* request, int at) {
  DLDevice own = request->arrays[at]->device, first = request->arrays[0]->device;
  if (own.device_type != kDLCUDA && own.device_type != kDLCUDAManaged) {
    return REFUSE(request, at, "must be on a CUDA device, not on one of type %d", own.device_type);
  }
  if (own.device_id < 0 || own.device_id >= MOST_DEVICES) {
    return REFUSE(request, at, "is on device %d, which cannot be", own.device_id);
  }
  if (own.device_id == first.device_id) return OPGEN_OK;
  return REFUSE(request, at, "is on device %d, but `%s` is on device %d", own.device_id,
                request->function->arrays[0].name, first.device_id);
}

// Fills in the key's fact about the machine, and returns its word for the device.
FOLDED uint64_t describe_machine(const Request* request, uint64_t* fact) {
  uintptr_t addresses = 0;
  for (int at = 0; at < request->function->array_count; at++) {
    addresses |= (uintptr_t)address_of(request->arrays[at]);
  }
  *fact = addresses % VECTOR_BYTES == 0;
  return (uint32_t)request->arrays[0]->device.device_id;
}

static int open_gpu(const Request* request, int ordinal) {
  int device, status = open_driver();
  if (status || (status = checked(driver.cuInit(0), "start"))) return status;
  if (driver.cuDeviceGet(&device, ordinal)) {
    return fail(OPGEN_FAILED, "`%s` is on device %d, which this machine does not have",
                request->function->arrays[0].name, ordinal);
  }
  Gpu* gpu = calloc(1, sizeof(Gpu));
  if (!gpu) return fail(OPGEN_NO_MEMORY, "out of memory");
  driver.cuDeviceGetAttribute(&gpu->has_memory_pools, MEMORY_POOLS_SUPPORTED, device);
  status = checked(driver.cuDevicePrimaryCtxRetain(&gpu->context, device), "open a GPU");
  status ? free(gpu) : (void)(gpus[ordinal] = gpu);
  return status;
}

// The driver refuses a cubin that is for another architecture, and compiles PTX for any later one.
static int load_kernel(Gpu* gpu, int number) {
  void* module;
  int result = 0, status = enter_context(gpu->context);
  if (status) return status;
  for (const char* const* image = KERNELS[number] + 1; *image; image++) {
    result = driver.cuModuleLoadData(&module, *image);
    if (result == 0 || result == DRIVER_OUT_OF_MEMORY) break;
  }
  if (!result) result = driver.cuModuleGetFunction(gpu->kernels + number, module, KERNELS[number][0]);
  leave_context();
  return checked(result, "load a kernel that was exported for " ARCHITECTURES);
}

RARE int load_kernels(const Request* request, Choice* choice) {
  int ordinal = request->arrays[0]->device.device_id, status = open_driver();
  if (status) return status;  // A forked child must not wait for the lock.
  pthread_mutex_lock(&loading);
  if (!gpus[ordinal]) status = open_gpu(request, ordinal);
  Gpu* gpu = gpus[ordinal];
  for (int at = 0; at < choice->plan->launch_count && !status; at++) {
    int number = choice->candidate->kernels[at];
    if (!gpu->kernels[number]) status = load_kernel(gpu, number);
    choice->device->kernels[at] = gpu->kernels[number];
  }
  if (!status) *choice->device = (OpgenDevice){OPGEN_CUDA, gpu->context, gpu->has_memory_pools};
  pthread_mutex_unlock(&loading);
  return status;
}

static int copy_array(const OpgenDevice* gpu, void* stream, uint64_t* address, int64_t bytes) {
  uint64_t copy;
  int status = allocate_on_gpu(gpu, stream, bytes, &copy);
  if (status) return status;
  status = checked(driver.cuMemcpyDtoDAsync_v2(copy, *address, bytes, stream), "copy an array");
  status ? free_on_gpu(gpu, stream, copy) : (void)(*address = copy);
  return status;
}

static inline int enter_device(const OpgenDevice* gpu) { return enter_context(gpu->handle); }

static inline void leave_device(void) { leave_context(); }
