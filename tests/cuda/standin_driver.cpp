// A libcuda.so.1 for machines without a GPU, under which the real PyCUDA runs.
//
// Its cubins are the simulator's host libraries. It is as unhelpful as CUDA may be: no work runs
// until something waits for it, and fresh or freed memory holds NaN. standin.py builds it, and
// adds a failing stub for each other function that PyCUDA imports.

#include <dlfcn.h>
#include <elf.h>
#include <stdlib.h>
#include <unistd.h>

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "scheduler.cpp"

namespace {

enum Status {
  success = 0,
  invalid_value = 1,
  out_of_memory = 2,
  not_initialized = 3,
  no_device = 100,
  invalid_device = 101,
  invalid_image = 200,
  invalid_context = 201,
  invalid_handle = 400,
  not_found = 500,
  launch_failed = 719,
};

constexpr int device_count = 2;

struct Context;
struct Stream;

// The moment at which a stream has finished its first `count` tasks.
struct Event {
  Stream* stream;
  size_t count;
};

struct Task {
  std::vector<Event> after;
  std::function<void()> work;
};

struct Stream {
  Context* context;
  bool blocking;
  bool capturing = false;
  size_t done = 0;
  std::deque<Task> tasks;

  Event now() { return {this, done + tasks.size()}; }
};

struct Context {
  int device;
  bool failed = false;
  std::vector<Stream*> streams;  // The first is the default stream.

  explicit Context(int device) : device(device), streams{new Stream{this, true}} {}
};

struct Function {
  Context* context;
  opgen_sim::Kernel* kernel;
};

struct Block {
  size_t size;
  Context* context;
  bool pooled;
};

// Nothing here is destroyed, because Python may still call in while the process exits.
auto& lock = *new std::mutex;
auto& blocks = *new std::map<char*, Block>;
auto& functions = *new std::set<Function*>;
auto& counters = *new std::map<std::string, long>;
Context* const primary[device_count] = {new Context(0), new Context(1)};
pid_t owner;
thread_local Context* context_stack[64];
thread_local int depth;

Context* current() { return depth ? context_stack[depth - 1] : nullptr; }

Stream* resolve(Stream* stream) {
  return reinterpret_cast<size_t>(stream) <= 1 ? current()->streams[0] : stream;
}

void run_until(Event event) {
  while (event.stream->done < event.count) {
    const Task task = std::move(event.stream->tasks.front());
    for (Event earlier : task.after) run_until(earlier);
    if (task.work) task.work();
    event.stream->tasks.pop_front();
    ++event.stream->done;
  }
}

// The default stream and the blocking streams wait for each other.
int enqueue(Stream* stream, std::function<void()> work, std::vector<Event> after = {}) {
  stream = resolve(stream);
  if (stream->context != current()) return invalid_handle;
  if (stream->capturing) return success;
  Stream* const default_stream = current()->streams[0];
  for (Stream* other : current()->streams) {
    const bool with_default = stream == default_stream || other == default_stream;
    if (other != stream && with_default && stream->blocking && other->blocking) {
      after.push_back(other->now());
    }
  }
  stream->tasks.push_back({std::move(after), std::move(work)});
  return success;
}

int synchronize(const std::vector<Stream*>& streams) {
  ++counters["syncs"];
  for (Stream* stream : streams) run_until(stream->now());
  return current()->failed ? launch_failed : success;
}

bool holds(const void* pointer, size_t size, Block* found = nullptr) {
  char* const address = static_cast<char*>(const_cast<void*>(pointer));
  auto block = blocks.upper_bound(address);
  if (block == blocks.begin()) return false;
  --block;
  if (found) *found = block->second;
  return address + size <= block->first + block->second.size;
}

int copy(void* to, const void* from, size_t size, const void* on_device) {
  if (!holds(on_device, size)) return invalid_value;
  ++counters["copies"];
  counters["copied_bytes"] += size;
  enqueue(nullptr, [=] { memcpy(to, from, size); });
  return synchronize({resolve(nullptr)});
}

int allocate(char** pointer, size_t size, bool pooled) {
  if (size == 0) return invalid_value;
  void* memory;
  if (size > size_t(1) << 36 || posix_memalign(&memory, 256, size)) return out_of_memory;
  *pointer = static_cast<char*>(memset(memory, 0xff, size));
  blocks[*pointer] = {size, current(), pooled};
  ++counters["allocations"];
  return success;
}

void release(char* pointer) {
  memset(pointer, 0xff, blocks.at(pointer).size);
  asm volatile("" : : "r"(pointer) : "memory");  // or the stores before a free would be dropped
  blocks.erase(pointer);
  free(pointer);
  ++counters["frees"];
}

template <typename T>
int fill(T* pointer, T value, size_t count, Stream* stream) {
  if (!holds(pointer, count * sizeof(T))) return invalid_value;
  return enqueue(stream, [=] {
    for (size_t i = 0; i < count; ++i) pointer[i] = value;
  });
}

int push(Context* context) {
  if (!context) return invalid_context;
  context_stack[depth++] = context;
  return success;
}

template <typename T, typename Value>
int answer(T* place, Value value) {
  *place = value;
  return success;
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))
#define STARTED                                 \
  if (owner != getpid()) return not_initialized; \
  std::lock_guard<std::mutex> guard(lock)
#define IN_CONTEXT \
  STARTED;         \
  if (!current()) return invalid_context

EXPORT long standin_counter(const char* name) { STARTED; return counters[name]; }
EXPORT int standin_context_depth() { return depth; }
EXPORT void standin_set_capturing(Stream* stream, int on) { stream->capturing = on; }

EXPORT int cuInit(unsigned) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible && !*visible) return no_device;
  if (!owner) owner = getpid();
  return owner == getpid() ? success : not_initialized;
}
EXPORT int cuGetErrorString(int status, const char** text) {
  return answer(text, status == not_initialized ? "initialization error" : "stand-in driver error");
}
EXPORT int cuDriverGetVersion(int* version) { return answer(version, 13000); }

EXPORT int cuDeviceGetCount(int* count) { STARTED; return answer(count, device_count); }
EXPORT int cuDeviceGet(int* device, int ordinal) {
  STARTED;
  return ordinal >= 0 && ordinal < device_count ? answer(device, ordinal) : invalid_device;
}
EXPORT int cuDeviceGetName(char* name, int size, int device) {
  snprintf(name, size, "Stand-in GPU %d", device);
  return success;
}
// No GPU is sm_99, so the stand-in nvcc can tell its own jobs from the real one's.
EXPORT int cuDeviceComputeCapability(int* major, int* minor, int) { return answer(major, *minor = 9); }
EXPORT int cuDeviceGetAttribute(int* value, int attribute, int device) {
  switch (attribute) {
    case 1: return answer(value, 1024);         // threads in a block
    case 8: return answer(value, 48 << 10);     // shared memory in a block
    case 10: return answer(value, 32);          // threads in a warp
    case 12: return answer(value, 64 << 10);    // registers in a block
    case 16: return answer(value, 4);           // multiprocessors
    case 115: return answer(value, device == 0);  // memory pools, which some real GPUs lack too
    default: return invalid_value;
  }
}

EXPORT int cuDevicePrimaryCtxRetain(Context** context, int device) {
  STARTED;
  return answer(context, primary[device]);
}
EXPORT int cuDevicePrimaryCtxRelease_v2(int) { STARTED; return success; }
EXPORT int cuCtxCreate_v4(Context** context, void*, unsigned, int device) {
  STARTED;
  return push(*context = new Context(device));
}
EXPORT int cuCtxDetach(Context*) { IN_CONTEXT; --depth; return success; }
EXPORT int cuCtxPushCurrent_v2(Context* context) { STARTED; return push(context); }
EXPORT int cuCtxPopCurrent_v2(Context** context) {
  IN_CONTEXT;
  return answer(context, context_stack[--depth]);
}
EXPORT int cuCtxSetCurrent(Context* context) {
  STARTED;
  if (depth) --depth;
  return context ? push(context) : success;
}
EXPORT int cuCtxGetDevice(int* device) { IN_CONTEXT; return answer(device, current()->device); }
EXPORT int cuCtxSynchronize() { IN_CONTEXT; return synchronize(current()->streams); }

EXPORT int cuStreamCreate(Stream** stream, unsigned flags) {
  IN_CONTEXT;
  current()->streams.push_back(*stream = new Stream{current(), !(flags & 1)});
  return success;
}
EXPORT int cuStreamDestroy_v2(Stream*) { IN_CONTEXT; return success; }
EXPORT int cuStreamSynchronize(Stream* stream) { IN_CONTEXT; return synchronize({resolve(stream)}); }
EXPORT int cuStreamIsCapturing(Stream* stream, int* state) {
  IN_CONTEXT;
  return answer(state, resolve(stream)->capturing);
}
EXPORT int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  IN_CONTEXT;
  return event->stream ? enqueue(stream, nullptr, {*event}) : success;
}
EXPORT int cuEventCreate(Event** event, unsigned) {
  IN_CONTEXT;
  ++counters["events"];
  return answer(event, new Event{});
}
EXPORT int cuEventRecord(Event* event, Stream* stream) {
  IN_CONTEXT;
  if (int status = enqueue(stream, nullptr)) return status;
  return answer(event, resolve(stream)->now());
}
EXPORT int cuEventSynchronize(Event* event) {
  IN_CONTEXT;
  if (event->stream) run_until(*event);
  return synchronize({});
}
EXPORT int cuEventDestroy_v2(Event* event) { IN_CONTEXT; delete event; return success; }

EXPORT int cuMemAlloc_v2(char** pointer, size_t size) {
  IN_CONTEXT;
  return allocate(pointer, size, false);
}
EXPORT int cuMemAllocAsync(char** pointer, size_t size, Stream*) {
  IN_CONTEXT;
  return current()->device == 0 ? allocate(pointer, size, true) : invalid_value;
}
EXPORT int cuMemFree_v2(char* pointer) {
  IN_CONTEXT;
  if (!blocks.count(pointer)) return invalid_value;
  const int status = synchronize(current()->streams);
  release(pointer);
  return status;
}
EXPORT int cuMemFreeAsync(char* pointer, Stream* stream) {
  IN_CONTEXT;
  return blocks.count(pointer) ? enqueue(stream, [=] { release(pointer); }) : invalid_value;
}
EXPORT int cuPointerGetAttributes(unsigned count, int* attributes, void** places, char* pointer) {
  STARTED;
  Block block;
  const bool known = holds(pointer, 1, &block);
  for (unsigned i = 0; i < count; ++i) {
    if (attributes[i] == 1) {
      answer(static_cast<Context**>(places[i]), known && !block.pooled ? block.context : nullptr);
    } else if (attributes[i] == 2) {
      answer(static_cast<int*>(places[i]), known ? 2 : 0);
    } else if (attributes[i] == 9) {
      answer(static_cast<int*>(places[i]), known ? block.context->device : -2);
    } else {
      return invalid_value;
    }
  }
  return success;
}
EXPORT int cuMemcpyHtoD_v2(void* to, const void* from, size_t size) {
  IN_CONTEXT;
  return copy(to, from, size, to);
}
EXPORT int cuMemcpyDtoH_v2(void* to, const void* from, size_t size) {
  IN_CONTEXT;
  return copy(to, from, size, from);
}
EXPORT int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  IN_CONTEXT;
  if (!holds(to, size) || !holds(from, size)) return invalid_value;
  ++counters["copies"];
  return enqueue(stream, [=] { memcpy(to, from, size); });
}
#define MEMSET(name, T) \
  EXPORT int name(T* to, T value, size_t count, Stream* stream) { IN_CONTEXT; return fill(to, value, count, stream); }
MEMSET(cuMemsetD8Async, uint8_t)
MEMSET(cuMemsetD16Async, uint16_t)
MEMSET(cuMemsetD32Async, uint32_t)

// A module holds one kernel, so one object serves as both.
EXPORT int cuModuleLoadDataEx(Function** module, const char* image, unsigned count, int* options,
                              void** values) {
  IN_CONTEXT;
  for (unsigned i = 0; i < count; ++i) {
    if (options[i] == 4 || options[i] == 6) values[i] = nullptr;  // the lengths of the two logs
  }
  if (memcmp(image, ELFMAG, SELFMAG)) return invalid_image;
  const auto* header = reinterpret_cast<const Elf64_Ehdr*>(image);
  const ssize_t size = header->e_shoff + header->e_shnum * header->e_shentsize;
  std::string path = P_tmpdir "/standin-" + std::to_string(++counters["modules"]) + "-XXXXXX";
  const int file = mkstemp(path.data());
  void* library = write(file, image, size) == size ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
  close(file);
  unlink(path.c_str());
  if (!library) return invalid_image;
  *module = new Function{current(), static_cast<Kernel*>(dlsym(library, "opgen_sim_kernel"))};
  functions.insert(*module);
  return success;
}
EXPORT int cuModuleGetFunction(Function** function, Function* module, const char* name) {
  IN_CONTEXT;
  return strcmp(name, module->kernel->name) ? not_found : answer(function, module);
}
EXPORT int cuModuleUnload(Function* module) { IN_CONTEXT; functions.erase(module); return success; }
EXPORT int cuFuncSetBlockShape(Function*, int, int, int) { IN_CONTEXT; return success; }

EXPORT int cuLaunchKernel(Function* function, unsigned grid, unsigned grid_y, unsigned grid_z,
                          unsigned width, unsigned height, unsigned block_z, unsigned shared,
                          Stream* stream, void** arguments, void** extra) {
  IN_CONTEXT;
  if (!functions.count(function) || function->context != current()) return invalid_handle;
  if (grid_y != 1 || grid_z != 1 || block_z != 1 || shared || !arguments == !extra) {
    return invalid_value;
  }
  Kernel* const launched = function->kernel;
  const std::string bytes(static_cast<char*>(extra ? extra[1] : arguments[0]),
                          extra ? *static_cast<size_t*>(extra[3]) : launched->params_size);
  if (opgen_sim_check(launched, grid, width, height, bytes.size())) return invalid_value;
  ++counters["launches"];
  return enqueue(stream, [=, context = current()] {
    if (auto* cause = opgen_sim_launch(launched, grid, width, height, bytes.data(), bytes.size())) {
      fprintf(stderr, "stand-in driver: kernel %s: %s\n", launched->name, cause);
      context->failed = true;
    }
  });
}
