// The stand-in driver's contexts, lazy streams, memory and graph capture.

#include <stdlib.h>
#include <unistd.h>

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "scheduler.cpp"

namespace {

#define ERRORS(X)                                              \
  X(invalid_value, 1, "INVALID_VALUE")                         \
  X(out_of_memory, 2, "OUT_OF_MEMORY")                         \
  X(not_initialized, 3, "NOT_INITIALIZED")                     \
  X(no_device, 100, "NO_DEVICE")                               \
  X(invalid_device, 101, "INVALID_DEVICE")                     \
  X(invalid_image, 200, "INVALID_IMAGE")                       \
  X(invalid_context, 201, "INVALID_CONTEXT")                   \
  X(invalid_handle, 400, "INVALID_HANDLE")                     \
  X(illegal_state, 401, "ILLEGAL_STATE")                       \
  X(not_found, 500, "NOT_FOUND")                               \
  X(not_ready, 600, "NOT_READY")                               \
  X(launch_failed, 719, "LAUNCH_FAILED")                       \
  X(not_supported, 801, "NOT_SUPPORTED")                       \
  X(capture_unsupported, 900, "STREAM_CAPTURE_UNSUPPORTED")    \
  X(capture_invalidated, 901, "STREAM_CAPTURE_INVALIDATED")    \
  X(capture_merge, 902, "STREAM_CAPTURE_MERGE")                \
  X(capture_unmatched, 903, "STREAM_CAPTURE_UNMATCHED")        \
  X(capture_unjoined, 904, "STREAM_CAPTURE_UNJOINED")          \
  X(capture_isolation, 905, "STREAM_CAPTURE_ISOLATION")        \
  X(capture_implicit, 906, "STREAM_CAPTURE_IMPLICIT")          \
  X(captured_event, 907, "CAPTURED_EVENT")                     \
  X(capture_wrong_thread, 908, "STREAM_CAPTURE_WRONG_THREAD")

#define ENUMERATOR(name, code, text) name = code,
enum Status { success = 0, ERRORS(ENUMERATOR) };

enum CaptureMode { global_mode, thread_local_mode, relaxed_mode };

constexpr int device_count = 2;

struct Context;
struct Stream;

// A capture, the graph that it gives, and each executable graph made from that.
struct Graph {
  Stream* origin;
  CaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  bool invalidated = false;
  std::vector<std::function<void()>> nodes;  // They run in the order of their capture.
  std::set<char*> results;                   // allocated by a node, and freed by none
  std::set<char*> unfreed;                   // the last launch's results, until they are freed
};

struct Executable {
  Graph* graph;
  bool frees_on_launch;
};

// The moment at which a stream has finished its first `count` tasks, or a capture these `nodes`.
struct Event {
  Stream* stream;
  size_t count;
  Graph* graph = nullptr;
  std::set<size_t> nodes;
};

struct Task {
  std::vector<Event> after;
  std::function<void()> work;
};

struct Stream {
  Context* context;
  bool blocking;
  Graph* capture = nullptr;
  std::set<size_t> nodes;  // those of the capture that the stream's next node comes after
  size_t done = 0;
  std::deque<Task> tasks;

  Event now() { return {this, done + tasks.size(), capture, nodes}; }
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
  Graph* graph = nullptr;  // A graph keeps its addresses for all its launches.
};

// Nothing here is destroyed, because Python may still call in while the process exits.
auto& lock = *new std::mutex;
auto& blocks = *new std::map<char*, Block>;
auto& functions = *new std::set<Function*>;
auto& captures = *new std::set<Graph*>;
auto& counters = *new std::map<std::string, long>;
Context* const primary[device_count] = {new Context(0), new Context(1)};
pid_t owner;
thread_local Context* context_stack[64];
thread_local int depth;
thread_local CaptureMode thread_mode = global_mode;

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

int invalidate(Graph* graph, Status status) {
  graph->invalidated = true;
  return status;
}

// Refuse a call that CUDA counts as unsafe beside a capture, on whichever stream that is.
int refuse_if_unsafe() {
  if (thread_mode == relaxed_mode) return success;
  for (Graph* graph : captures) {
    const bool own = graph->thread == std::this_thread::get_id();
    if (own ? graph->mode != relaxed_mode : graph->mode == global_mode && thread_mode == global_mode) {
      return invalidate(graph, capture_unsupported);
    }
  }
  return success;
}

// Return the capture that `stream`, if it is the default stream, would have to wait for.
Graph* implicit_capture(Stream* stream) {
  if (stream != stream->context->streams[0]) return nullptr;
  for (Stream* other : stream->context->streams) {
    if (other != stream && other->blocking && other->capture) return other->capture;
  }
  return nullptr;
}

// The host may neither wait for captured work nor ask about it.
int refuse_if_captured(Stream* stream) {
  if (stream->capture) return invalidate(stream->capture, capture_unsupported);
  if (Graph* graph = implicit_capture(stream)) return invalidate(graph, capture_implicit);
  return success;
}

int refuse_if_captured(Event* event) {
  if (!event->graph) return success;
  return captures.count(event->graph) ? invalidate(event->graph, captured_event) : invalid_value;
}

void end_capture(Graph* graph) {
  captures.erase(graph);
  for (Stream* stream : graph->origin->context->streams) {
    if (stream->capture == graph) {
      stream->capture = nullptr;
      stream->nodes.clear();
    }
  }
}

// Whether a task up to `event` has yet to run. Those that only mark a moment take no time.
bool pending(const Event& event) {
  for (size_t i = event.stream->done; i < event.count; ++i) {
    const Task& task = event.stream->tasks[i - event.stream->done];
    if (task.work) return true;
    for (const Event& earlier : task.after) {
      if (pending(earlier)) return true;
    }
  }
  return false;
}

// The default stream and the blocking streams wait for each other.
int enqueue(Stream* stream, std::function<void()> work, std::vector<Event> after = {}) {
  stream = resolve(stream);
  if (stream->context != current()) return invalid_handle;
  if (Graph* graph = implicit_capture(stream)) return invalidate(graph, capture_implicit);
  if (Graph* graph = stream->capture) {
    if (graph->invalidated) return capture_invalidated;
    if (work) {
      stream->nodes.insert(graph->nodes.size());
      graph->nodes.push_back(std::move(work));
    }
    return success;
  }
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

// A stream that waits for a captured event joins that capture.
int wait_for(Stream* stream, const Event& event) {
  if (!event.graph) {
    if (stream->capture) return invalidate(stream->capture, capture_isolation);
    return enqueue(stream, nullptr, {event});
  }
  if (!captures.count(event.graph)) return invalid_value;
  if (stream == stream->context->streams[0]) return invalidate(event.graph, capture_implicit);
  if (stream->capture && stream->capture != event.graph) {
    invalidate(stream->capture, capture_merge);
    return invalidate(event.graph, capture_merge);
  }
  stream->capture = event.graph;
  stream->nodes.insert(event.nodes.begin(), event.nodes.end());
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

// CUDA stages pageable memory before it returns, but a graph reads it anew at each launch.
int copy(void* to, const void* from, size_t size, const void* on_device, Stream* stream) {
  if (!holds(on_device, size)) return invalid_value;
  ++counters["copies"];
  counters["copied_bytes"] += size;
  if (on_device == from || resolve(stream)->capture) {
    return enqueue(stream, [=] { memcpy(to, from, size); });
  }
  const std::string staged(static_cast<const char*>(from), size);
  return enqueue(stream, [=] { memcpy(to, staged.data(), size); });
}

int copy_and_wait(void* to, const void* from, size_t size, const void* on_device) {
  if (int status = copy(to, from, size, on_device, nullptr)) return status;
  return synchronize({resolve(nullptr)});
}

int allocate(char** pointer, size_t size, bool pooled, Graph* graph = nullptr) {
  if (size == 0) return invalid_value;
  void* memory;
  if (size > size_t(1) << 36 || posix_memalign(&memory, 256, size)) return out_of_memory;
  *pointer = static_cast<char*>(memset(memory, 0xff, size));
  blocks[*pointer] = {size, current(), pooled, graph};
  if (!graph) ++counters["allocations"];
  return success;
}

void release(char* pointer) {
  memset(pointer, 0xff, blocks.at(pointer).size);
  asm volatile("" : : "r"(pointer) : "memory");  // or the stores before a free would be dropped
  ++counters["frees"];
  if (blocks.at(pointer).graph) return;
  blocks.erase(pointer);
  free(pointer);
}

int allocate_in_order(char** pointer, size_t size, Stream* stream) {
  Graph* const graph = stream->capture;
  if (int status = allocate(pointer, size, true, graph)) return status;
  if (!graph) return success;
  graph->results.insert(*pointer);
  return enqueue(stream, [=, address = *pointer] {
    memset(address, 0xff, size);
    ++counters["allocations"];
  });
}

// Whether `pointer` may be freed, within `capture` if there is one. A graph frees only its own.
bool claim(char* pointer, Graph* capture) {
  if (!blocks.count(pointer)) return false;
  if (capture) return capture->results.erase(pointer);
  Graph* const graph = blocks.at(pointer).graph;
  return !graph || graph->unfreed.erase(pointer);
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
