// A libcuda.so.1 for machines without a GPU, under which the real cuda.bindings and PyCUDA run.
//
// Its cubins are the simulator's host libraries. It is as unhelpful as CUDA may be: no work runs
// until something waits for it, and fresh or freed memory holds NaN. standin.py builds it, and
// adds a failing stub for each other function that PyCUDA imports.

#include <dlfcn.h>
#include <elf.h>

#include "standin_model.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define STARTED                                 \
  if (owner != getpid()) return not_initialized; \
  std::lock_guard<std::mutex> guard(lock)
#define IN_CONTEXT \
  STARTED;         \
  if (!current()) return invalid_context

EXPORT long standin_counter(const char* name) { STARTED; return counters[name]; }
EXPORT int standin_context_depth() { return depth; }

EXPORT int cuInit(unsigned) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible && !*visible) return no_device;
  if (!owner) owner = getpid();
  return owner == getpid() ? success : not_initialized;
}
EXPORT int cuGetErrorString(int status, const char** text) {
  return answer(text, status == not_initialized ? "initialization error" : "stand-in driver error");
}
EXPORT int cuGetErrorName(int status, const char** name) {
#define NAME(name_, code, text) case code: return answer(name, "CUDA_ERROR_" text);
  switch (status) {
    case success: return answer(name, "CUDA_SUCCESS");
    ERRORS(NAME)
    default: *name = nullptr; return invalid_value;
  }
}
EXPORT int cuDriverGetVersion(int* version) { return answer(version, 13000); }
// NVRTC asks for this, for its cache.
EXPORT int cuGetExportTable(const void**, const void*) { return not_supported; }

// Each function is here in one version, which is the answer whichever is asked for.
EXPORT int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t, int* absent) {
  static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = nullptr;
  for (const char* suffix : {"_v4", "_v2", ""}) {
    if (!*function) *function = dlsym(self, (std::string(name) + suffix).c_str());
  }
  if (!strcmp(name, "cuCtxCreate") && version < 12050) *function = nullptr;  // other parameters
  return absent ? answer(absent, !*function) : success;
}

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
    case 75: case 76: return answer(value, 9);  // the compute capability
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
EXPORT int cuCtxGetCurrent(Context** context) { STARTED; return answer(context, current()); }
EXPORT int cuCtxGetDevice(int* device) { IN_CONTEXT; return answer(device, current()->device); }
EXPORT int cuCtxSynchronize() {
  IN_CONTEXT;
  for (Stream* stream : current()->streams) {
    if (stream->capture) return invalidate(stream->capture, capture_unsupported);
  }
  return synchronize(current()->streams);
}

EXPORT int cuStreamCreate(Stream** stream, unsigned flags) {
  IN_CONTEXT;
  current()->streams.push_back(*stream = new Stream{current(), !(flags & 1)});
  return success;
}
EXPORT int cuStreamDestroy_v2(Stream*) { IN_CONTEXT; return success; }
EXPORT int cuStreamSynchronize(Stream* stream) {
  IN_CONTEXT;
  if (int status = refuse_if_captured(resolve(stream))) return status;
  if (int status = refuse_if_unsafe()) return status;
  return synchronize({resolve(stream)});
}
EXPORT int cuStreamQuery(Stream* stream) {
  IN_CONTEXT;
  if (int status = refuse_if_captured(resolve(stream))) return status;
  return pending(resolve(stream)->now()) ? not_ready : success;
}
EXPORT int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  IN_CONTEXT;
  return event->stream ? wait_for(resolve(stream), *event) : success;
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
  if (int status = refuse_if_captured(event)) return status;
  if (int status = refuse_if_unsafe()) return status;
  if (event->stream) run_until(*event);
  return synchronize({});
}
EXPORT int cuEventQuery(Event* event) {
  STARTED;
  if (int status = refuse_if_captured(event)) return status;
  if (int status = refuse_if_unsafe()) return status;
  return event->stream && pending(*event) ? not_ready : success;
}
EXPORT int cuEventDestroy_v2(Event* event) { IN_CONTEXT; delete event; return success; }

EXPORT int cuThreadExchangeStreamCaptureMode(CaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return success;
}
EXPORT int cuStreamBeginCapture_v2(Stream* stream, CaptureMode mode) {
  IN_CONTEXT;
  stream = resolve(stream);
  if (stream == current()->streams[0]) return capture_unsupported;
  if (stream->capture) return illegal_state;
  captures.insert(stream->capture = new Graph{stream, mode});
  return success;
}
EXPORT int cuStreamIsCapturing(Stream* stream, int* state) {
  IN_CONTEXT;
  if (implicit_capture(resolve(stream))) return capture_implicit;
  const Graph* graph = resolve(stream)->capture;
  return answer(state, graph ? 1 + graph->invalidated : 0);
}
EXPORT int cuStreamEndCapture(Stream* stream, Graph** result) {
  IN_CONTEXT;
  stream = resolve(stream);
  Graph* const graph = stream->capture;
  *result = nullptr;
  if (!graph) return illegal_state;
  if (graph->origin != stream) return invalidate(graph, capture_unmatched);
  if (graph->mode != relaxed_mode && graph->thread != std::this_thread::get_id()) {
    return invalidate(graph, capture_wrong_thread);
  }
  const bool joined = stream->nodes.size() == graph->nodes.size();
  end_capture(graph);
  if (graph->invalidated) return capture_invalidated;
  return joined ? answer(result, graph) : capture_unjoined;
}
EXPORT int cuGraphInstantiateWithFlags(Executable** result, Graph* graph, unsigned long long flags) {
  IN_CONTEXT;
  return graph ? answer(result, new Executable{graph, bool(flags & 1)}) : invalid_value;
}
EXPORT int cuGraphInstantiate_v2(Executable** result, Graph* graph, void*, char*, size_t) {
  return cuGraphInstantiateWithFlags(result, graph, 0);
}
EXPORT int cuGraphLaunch(Executable* executable, Stream* stream) {
  IN_CONTEXT;
  Graph* const graph = executable->graph;
  if (!graph->unfreed.empty() && !executable->frees_on_launch) return invalid_value;
  const std::set<char*> stale = std::exchange(graph->unfreed, graph->results);
  return enqueue(stream, [=] {
    for (char* pointer : stale) release(pointer);
    for (const auto& node : graph->nodes) node();
  });
}
// The graph stays, for its executables, its pending launches and its memory.
EXPORT int cuGraphDestroy(Graph* graph) { STARTED; return graph ? success : invalid_value; }
EXPORT int cuGraphExecDestroy(Executable* executable) { STARTED; delete executable; return success; }

EXPORT int cuMemAlloc_v2(char** pointer, size_t size) {
  IN_CONTEXT;
  if (int status = refuse_if_unsafe()) return status;
  return allocate(pointer, size, false);
}
EXPORT int cuMemAllocAsync(char** pointer, size_t size, Stream* stream) {
  IN_CONTEXT;
  return current()->device == 0 ? allocate_in_order(pointer, size, resolve(stream)) : invalid_value;
}
EXPORT int cuMemFree_v2(char* pointer) {
  IN_CONTEXT;
  if (int status = refuse_if_unsafe()) return status;
  if (!claim(pointer, nullptr)) return invalid_value;
  const int status = synchronize(current()->streams);
  release(pointer);
  return status;
}
EXPORT int cuMemFreeAsync(char* pointer, Stream* stream) {
  IN_CONTEXT;
  if (!claim(pointer, resolve(stream)->capture)) return invalid_value;
  return enqueue(stream, [=] { release(pointer); });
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
  return copy_and_wait(to, from, size, to);
}
EXPORT int cuMemcpyDtoH_v2(void* to, const void* from, size_t size) {
  IN_CONTEXT;
  return copy_and_wait(to, from, size, from);
}
EXPORT int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  IN_CONTEXT;
  return copy(to, from, size, to, stream);
}
EXPORT int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  IN_CONTEXT;
  return copy(to, from, size, from, stream);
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
EXPORT int cuModuleLoadData(Function** module, const char* image) {
  return cuModuleLoadDataEx(module, image, 0, nullptr, nullptr);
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
