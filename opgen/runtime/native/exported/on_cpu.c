// What an exported library does differently for the CPU. KERNELS has a row for each instruction set.

#ifdef __x86_64__
#include <cpuid.h>
#endif

enum { PLAIN_MACHINE = 4 };  // the fewest tasks that a plan counts on

static const Kernel* usable_kernels;
static uint64_t processors;
static int default_threads;

static int number_in(const char* variable) {
  const char* setting = getenv(variable);
  long count = setting ? strtol(setting, NULL, 10) : 0;
  return count < 1 ? 0 : count < MAX_THREADS ? (int)count : MAX_THREADS;
}

// The CPUs that this process may use, within its container's quota.
static int allowed_processors(void) {
  long count = sysconf(_SC_NPROCESSORS_ONLN), quota, period;
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) count = CPU_COUNT(&allowed);
#endif
  FILE* limit = fopen("/sys/fs/cgroup/cpu.max", "re");
  if (limit && fscanf(limit, "%ld %ld", &quota, &period) == 2 && quota > 0 && period > 0) {
    count = LESSER(count, (quota - 1) / period + 1);
  }
  if (limit) fclose(limit);
  return (int)LARGER(count, 1);
}

// 0 for the baseline, 1 for AVX2 and 2 for AVX-512, with what the build's flags add to each. The
// processor is asked directly, as zig's `__builtin_cpu_supports` gives wrong answers.
static int best_instruction_set(void) {
#ifdef __x86_64__
#define HAS(word, bits) (((word) & (bits)) == (bits))
  enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 };  // The system saves those registers.
  unsigned older = 0, newer = 0, saved, unused;
  __get_cpuid(1, &unused, &unused, &older, &unused);
  __get_cpuid_count(7, 0, &unused, &newer, &unused, &unused);
  if (!HAS(older, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return 0;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  if (!HAS(saved, YMM_STATE) || !HAS(newer, bit_AVX2 | bit_BMI | bit_BMI2)) return 0;
  unsigned wide = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  return HAS(saved, ZMM_STATE) && HAS(newer, wide) ? 2 : 1;
#else
  return 0;
#endif
}

static void start_target(void) {
  for (int set = best_instruction_set(); set >= 0 && !usable_kernels; set--) {
    usable_kernels = KERNELS[set];
  }
  processors = LESSER(LARGER(sysconf(_SC_NPROCESSORS_ONLN), PLAIN_MACHINE), 1 << 20);
  default_threads = number_in("OPGEN_NUM_THREADS");
  if (!default_threads) default_threads = number_in("OMP_NUM_THREADS");
  if (!default_threads) default_threads = allowed_processors();
  opgen_set_threads(default_threads, true);
}

static inline void set_threads(int count) {
  opgen_set_threads(count < 1 ? default_threads : count, true);
}

FOLDED int check_device(const Request* request, int at) {
  int type = request->arrays[at]->device.device_type;
  if (type == kDLCPU || type == kDLCUDAHost) return OPGEN_OK;
  return REFUSE(request, at, "must be on the CPU, not on a device of type %d", type);
}

// Fills in the key's fact about the machine, and returns its word for the device.
FOLDED uint64_t describe_machine(const Request* request, uint64_t* fact) {
  *fact = processors;
  return 0;
}

RARE int load_kernels(const Request* request, Choice* choice) {
  if (!usable_kernels) {
    return fail(OPGEN_FAILED, "%s: this processor has none of the instruction sets that the "
                "library was built for", request->function->name);
  }
  choice->device->kind = OPGEN_CPU;
  for (int at = 0; at < choice->plan->launch_count; at++) {
    choice->device->kernels[at] = (void*)usable_kernels[choice->candidate->kernels[at]];
  }
  return OPGEN_OK;
}

static int copy_array(const OpgenDevice* device, void* stream, uint64_t* address, int64_t bytes) {
  void* copy = malloc(bytes);
  if (!copy) return fail(OPGEN_NO_MEMORY, "out of memory");
  *address = (uintptr_t)memcpy(copy, (void*)(uintptr_t)*address, bytes);
  return OPGEN_OK;
}

static inline int enter_device(const OpgenDevice* device) { return OPGEN_OK; }

static inline void leave_device(void) {}
