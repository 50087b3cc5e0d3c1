// The adapter between XLA and the executor: one FFI handler, for every op, on the CPU and on CUDA.
// bridges/jax/handler.py compiles it after executor.h and XLA's c_api.h, as a library of its own.
//
// A custom call holds no address and no plan. Its attribute `call` is a text that describes it in
// full, and starts with a digest of the rest. The handler keeps a table of bindings by that digest.
// Where it has none that serves, as in a new process, on another GPU or after a failed guard, it
// asks Python to make one from the text. The last `numbers` operands are not arrays of the plan,
// but the values of traced attributes and seeds.

#include <dlfcn.h>
#include <fenv.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { DIGEST_BYTES = 24, BUCKETS = 4096, MESSAGE_BYTES = 2048, ON_CPU = -1 };
enum { GPU_ALIGNMENT = 16, SCRATCH_ALIGNMENT = 256 };

// A plan, loaded on one device. `bind` in bridges/jax/plans.py writes it.
typedef struct Binding {
  const struct Binding* next;
  char digest[DIGEST_BYTES];
  int64_t ordinal;                // of the GPU, or ON_CPU
  int64_t evaluates;              // whether the steps depend on the call's numbers
  int64_t operand_count;
  int64_t result_count;           // a further result is room for the temporaries
  int64_t plan, device, slots;    // where each starts, in bytes from the binding
  struct {
    int64_t slot;
    int64_t elements;
  } wires[];                      // for each operand, and then for each result
} Binding;

// Gives a binding that has been evaluated for these numbers, or else writes a message. With
// neither, it has run the call itself, on `buffers`: the operands, and then the results.
typedef const Binding* (*Resolve)(const char* text, size_t length, int64_t ordinal,
                                  const uint64_t* numbers, void* const* buffers, char* message,
                                  size_t room);

// The process's one executor, which has the pool of threads.
static struct {
  __typeof__(opgen_evaluate)* evaluate;
  __typeof__(opgen_run)* run;
  __typeof__(opgen_error)* error;
  OpgenMath math;
} executor;

static Resolve resolver;
static pthread_mutex_t resolving = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(const Binding*) table[BUCKETS];  // It only grows, so reads need no lock.

EXPORT void opgen_xla_connect(void* evaluate, void* run, void* error, void* math) {
  executor.evaluate = evaluate, executor.run = run, executor.error = error, executor.math = math;
}

// It waits for a call of the previous one, so that after NULL no thread is left in Python.
EXPORT void opgen_xla_set_resolver(Resolve resolve) {
  pthread_mutex_lock(&resolving);
  resolver = resolve;
  pthread_mutex_unlock(&resolving);
}

static _Atomic(const Binding*)* bucket_of(const char* digest) {
  uint64_t word;
  memcpy(&word, digest, sizeof word);
  return &table[(word * UINT64_C(0x9E3779B97F4A7C15) >> 32) % BUCKETS];
}

// Puts a copy in the table, and returns it.
EXPORT const Binding* opgen_xla_add(const Binding* given, size_t bytes) {
  Binding* binding = malloc(bytes);
  if (!binding) return NULL;
  memcpy(binding, given, bytes);
  _Atomic(const Binding*)* bucket = bucket_of(binding->digest);
  binding->next = atomic_load(bucket);
  while (!atomic_compare_exchange_weak(bucket, &binding->next, binding)) continue;
  return binding;
}

static XLA_FFI_Error* failure(const XLA_FFI_CallFrame* frame, XLA_FFI_Error_Code code,
                              const char* message) {
  XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, message, code};
  return frame->api->XLA_FFI_Error_Create(&args);
}

static XLA_FFI_Error* malformed(const XLA_FFI_CallFrame* frame) {
  return failure(frame, XLA_FFI_Error_Code_INVALID_ARGUMENT,
                 "opgen: this custom call does not have the operands that it was lowered with");
}

// The operands are counted first, and then the results.
static const XLA_FFI_Buffer* buffer_at(const XLA_FFI_CallFrame* frame, int64_t at) {
  return at < frame->args.size ? frame->args.args[at] : frame->rets.rets[at - frame->args.size];
}

static int64_t element_count(const XLA_FFI_Buffer* buffer) {
  int64_t count = 1;
  for (int64_t axis = 0; axis < buffer->rank; axis++) count *= buffer->dims[axis];
  return count;
}

// 0 for a buffer that holds no number. Two uint32s are the high and the low half of a word.
static size_t number_bytes(const XLA_FFI_Buffer* buffer) {
  int64_t count = element_count(buffer);
  switch (buffer->dtype) {
    case XLA_FFI_DataType_PRED: return count == 1;
    case XLA_FFI_DataType_U32: return count <= 2 ? 4 * count : 0;
    case XLA_FFI_DataType_S32: case XLA_FFI_DataType_F32: return count == 1 ? 4 : 0;
    case XLA_FFI_DataType_S64: case XLA_FFI_DataType_U64: case XLA_FFI_DataType_F64:
      return count == 1 ? 8 : 0;
    default: return 0;
  }
}

// A slot holds an int64 or a float64.
static uint64_t widened(const XLA_FFI_Buffer* buffer, uint64_t bytes) {
  union { uint64_t word; double real; float narrow; int32_t integer; } number = {bytes};
  if (buffer->dtype == XLA_FFI_DataType_F32) number.real = number.narrow;
  if (buffer->dtype == XLA_FFI_DataType_S32) number.word = (int64_t)number.integer;
  bool halves = buffer->dtype == XLA_FFI_DataType_U32 && buffer->rank;
  return halves ? bytes << 32 | bytes >> 32 : number.word;
}

static struct {
  int (*copy_to_host)(void* target, void* source, size_t bytes, void* stream);
  int (*synchronize)(void* stream);
} gpu;

static void find_driver(void) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return;
  *(void**)&gpu.copy_to_host = dlsym(library, "cuMemcpyDtoHAsync_v2");
  *(void**)&gpu.synchronize = dlsym(library, "cuStreamSynchronize");
}

// Kernels take numbers by value, so on a GPU this waits for the stream.
static XLA_FFI_Error* read_numbers(const XLA_FFI_CallFrame* frame, int64_t count, bool on_gpu,
                                   void* stream, uint64_t* numbers) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  XLA_FFI_Buffer** buffers = (XLA_FFI_Buffer**)frame->args.args + frame->args.size - count;
  for (int64_t at = 0; at < count; at++) {
    if (!number_bytes(buffers[at])) return malformed(frame);
    numbers[at] = 0;
    if (!on_gpu) memcpy(numbers + at, buffers[at]->data, number_bytes(buffers[at]));
  }
  if (on_gpu) {
    pthread_once(&once, find_driver);
    bool failed = !gpu.copy_to_host || !gpu.synchronize;
    for (int64_t at = 0; at < count && !failed; at++) {
      failed = gpu.copy_to_host(numbers + at, buffers[at]->data, number_bytes(buffers[at]), stream);
    }
    if (failed || gpu.synchronize(stream)) {
      return failure(frame, XLA_FFI_Error_Code_INTERNAL,
                     "opgen: CUDA could not read a traced attribute or seed");
    }
  }
  for (int64_t at = 0; at < count; at++) numbers[at] = widened(buffers[at], numbers[at]);
  return NULL;
}

// Gives the temporaries parts of XLA's buffer. The executor allocates those that do not fit.
static void share_scratch(const OpgenPlan* plan, const XLA_FFI_Buffer* scratch, uint64_t* slots) {
  int64_t used = 0, room = element_count(scratch);
  for (int64_t at = plan->buffer_count - plan->temporary_count; at < plan->buffer_count; at++) {
    if (used + plan->data[at] > room) return;
    slots[at] = (uintptr_t)scratch->data + used;
    used += (plan->data[at] + SCRATCH_ALIGNMENT - 1) & -SCRATCH_ALIGNMENT;
  }
}

// A large result is fresh from the system, and faulting its small pages in would take several times
// as long as the kernel. NumPy gives the same advice for its own arrays.
static void ask_for_huge_pages(const OpgenPlan* plan, const uint64_t* slots, int64_t slot) {
#ifdef MADV_HUGEPAGE
  const uintptr_t page = 2 << 20, fresh = 32 << 20;  // malloc may reuse a smaller block
  uintptr_t start = (slots[slot] + page - 1) & -page;
  uintptr_t end = (slots[slot] + plan->data[slot]) & -page;
  if (plan->data[slot] >= fresh) madvise((void*)start, end - start, MADV_HUGEPAGE);
#endif
}

// Returns false, with nothing done, if a guard refuses the numbers.
static bool run_binding(const XLA_FFI_CallFrame* frame, const Binding* binding, bool evaluates,
                        const uint64_t* numbers, void* stream, XLA_FFI_Error** error) {
  const char* base = (const char*)binding;
  const OpgenPlan* plan = (const OpgenPlan*)(base + binding->plan);
  int64_t operands = binding->operand_count, results = binding->result_count;
  if (frame->args.size != operands || frame->rets.size < results) {
    return (*error = malformed(frame));
  }

  uint64_t slots[slot_count(plan) + 1];
  memcpy(slots, base + binding->slots, slot_count(plan) * sizeof *slots);
  for (int64_t at = 0; at < operands + results; at++) {
    const XLA_FFI_Buffer* buffer = buffer_at(frame, at);
    int64_t slot = binding->wires[at].slot, elements = binding->wires[at].elements;
    if (element_count(buffer) != elements) return (*error = malformed(frame));
    slots[slot] = slot < plan->buffer_count ? (uintptr_t)buffer->data : *numbers++;
    if (binding->ordinal == ON_CPU && at >= operands) ask_for_huge_pages(plan, slots, slot);
    if (binding->ordinal != ON_CPU && slot < plan->buffer_count && elements &&
        slots[slot] % GPU_ALIGNMENT) {
      return (*error = failure(frame, XLA_FFI_Error_Code_INVALID_ARGUMENT,
                               "opgen: an array on the GPU is not aligned to 16 bytes; copy it"));
    }
  }
  if (evaluates && !executor.evaluate(plan, slots, executor.math)) return false;
  if (frame->rets.size > results) share_scratch(plan, frame->rets.rets[results], slots);

  union {
    OpgenStreams streams;
    char room[sizeof(OpgenStreams) + sizeof(void*)];
  } one = {{.waits = false, .count = 1}};
  one.streams.streams[0] = stream;
  const OpgenDevice* device = (const OpgenDevice*)(base + binding->device);
  int status = executor.run(plan, device, slots, &one.streams);
  if (status) {
    char message[MESSAGE_BYTES];
    snprintf(message, sizeof message, "opgen: %s", executor.error());
    *error = failure(frame, status == OPGEN_NO_MEMORY ? XLA_FFI_Error_Code_RESOURCE_EXHAUSTED
                                                      : XLA_FFI_Error_Code_INTERNAL, message);
  }
  return true;
}

static XLA_FFI_Error* execute(const XLA_FFI_CallFrame* frame, int64_t ordinal, void* stream) {
  const XLA_FFI_Attrs* attrs = &frame->attrs;  // in the order of their names
  if (attrs->size != 2 || attrs->types[0] != XLA_FFI_AttrType_STRING ||
      attrs->types[1] != XLA_FFI_AttrType_SCALAR) {
    return malformed(frame);
  }
  const XLA_FFI_ByteSpan* text = attrs->attrs[0];
  int64_t count = *(const int64_t*)((const XLA_FFI_Scalar*)attrs->attrs[1])->value;
  if (text->len < DIGEST_BYTES || count < 0 || count > frame->args.size) return malformed(frame);

  uint64_t numbers[count + 1];
  XLA_FFI_Error* error =
      count ? read_numbers(frame, count, ordinal != ON_CPU, stream, numbers) : NULL;
  if (error) return error;
  for (const Binding* each = atomic_load(bucket_of(text->ptr)); each; each = each->next) {
    if (each->ordinal != ordinal || memcmp(each->digest, text->ptr, DIGEST_BYTES)) continue;
    if (run_binding(frame, each, each->evaluates, numbers, stream, &error)) return error;
  }

  int64_t buffer_count = frame->args.size + frame->rets.size;
  void* buffers[buffer_count + 1];
  for (int64_t at = 0; at < buffer_count; at++) buffers[at] = buffer_at(frame, at)->data;
  char message[MESSAGE_BYTES] = "";
  const Binding* made = NULL;
  pthread_mutex_lock(&resolving);
  if (resolver) {
    made = resolver(text->ptr, text->len, ordinal, numbers, buffers, message, sizeof message);
  } else {
    strcpy(message, "opgen: Python is exiting");
  }
  pthread_mutex_unlock(&resolving);
  if (!made) return *message ? failure(frame, XLA_FFI_Error_Code_INVALID_ARGUMENT, message) : NULL;
  run_binding(frame, made, false, numbers, stream, &error);
  return error;
}

// XLA's threads flush subnormal numbers to zero, but an op gives the same bits whoever calls it.
static XLA_FFI_Error* execute_exactly(const XLA_FFI_CallFrame* frame, int64_t ordinal,
                                      void* stream) {
#ifdef __x86_64__  // The whole environment takes twenty times as long to swap.
  enum { FLUSHING = 0x8040 };
  unsigned theirs = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(theirs & ~FLUSHING);
  XLA_FFI_Error* error = execute(frame, ordinal, stream);
  __builtin_ia32_ldmxcsr(theirs);
#else
  fenv_t theirs;
  fegetenv(&theirs);
  fesetenv(FE_DFL_ENV);
  XLA_FFI_Error* error = execute(frame, ordinal, stream);
  fesetenv(&theirs);
#endif
  return error;
}

// XLA calls a handler once to learn which version of the interface it was compiled for.
static bool answers_query(const XLA_FFI_CallFrame* frame) {
  const XLA_FFI_Extension_Base* extension = frame->extension_start;
  if (!extension || extension->type != XLA_FFI_Extension_Metadata) return false;
  XLA_FFI_Metadata* metadata = ((const XLA_FFI_Metadata_Extension*)extension)->metadata;
  metadata->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL,
                                                XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
  metadata->traits = 0;  // A CUDA graph must not hold a call, which may wait or load a kernel.
  return true;
}

// A frame does not say which platform it is for, so each has its own way in.
EXPORT XLA_FFI_Error* opgen_xla_cpu(XLA_FFI_CallFrame* frame) {
  return answers_query(frame) ? NULL : execute_exactly(frame, ON_CPU, NULL);
}

EXPORT XLA_FFI_Error* opgen_xla_cuda(XLA_FFI_CallFrame* frame) {
  if (answers_query(frame)) return NULL;
  XLA_FFI_Stream_Get_Args stream = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, NULL, frame->ctx};
  XLA_FFI_DeviceOrdinal_Get_Args device = {XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, NULL,
                                           frame->ctx};
  XLA_FFI_Error* error = frame->api->XLA_FFI_Stream_Get(&stream);
  if (error || (error = frame->api->XLA_FFI_DeviceOrdinal_Get(&device))) return error;
  return execute_exactly(frame, device.device_ordinal, stream.stream);
}
