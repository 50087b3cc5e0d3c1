// A route answers one kind of call: it takes the operands to a plan's slots, allocates the
// results, and has the executor run the plan. `FastPath.learn` in fast_path.py describes them.
// A detour is a route with no plan, which hands the call to a function of a bridge.

typedef struct {
  int64_t seed_count;
  int64_t fresh_seeds;   // whether a call that gives none draws them
  int64_t releases_gil;
  int64_t leader;        // on a GPU, the operand whose stream and allocator serve
  int64_t waits;         // as in OpgenStreams
  int64_t bare_result;   // whether the call returns one array, and not a tuple
  int64_t result_count;
  int64_t number_count;
  // Each buffer's operand or -1; each result's buffer or -1; and for each number that may change,
  // its slot, its operand, and whether the slot holds a float.
  int64_t data[];
} Wiring;

typedef struct Route {
  struct Route* next;  // in its bucket
  Py_ssize_t holders;
  bool recently_used;
  PyObject* parts;     // the arguments of `remember`, which own what the next seven point to
  PyObject* detour;    // NULL unless it is one
  PyObject* name;
  PyObject* layouts;   // for each buffer, None or what to allocate
  PyObject* empty;     // None on the host; else `ArrayLibrary.empty`, with its GPU given
  const OpgenPlan* plan;
  const OpgenDevice* device;
  const Wiring* wiring;
  Allocation* allocations;  // `layouts`, as read
  uint64_t* slots;          // as the last call left them: the same numbers need no evaluation
  uint64_t hash;
  size_t key_length;
  uint64_t key[];           // followed by `slots`
} Route;

static void release_route(Route* route) {
  if (--route->holders > 0) return;
  Py_DECREF(route->parts);
  PyMem_Free(route->allocations);
  PyMem_Free(route);
}

// `parts` is a detour's function, or else name, plan, device, wiring, slots, layouts and empty.
static Route* new_route(const Reading* call, PyObject* parts) {
  PyObject *name, *plan, *device, *wiring, *slots = NULL, *layouts, *empty;
  if (PyTuple_Check(parts) && !PyArg_ParseTuple(parts, "USSSSO!O", &name, &plan, &device, &wiring,
                                                &slots, &PyTuple_Type, &layouts, &empty)) {
    return NULL;
  }
  size_t key_bytes = call->length * sizeof(uint64_t);
  Route* route = PyMem_Malloc(sizeof(Route) + key_bytes + (slots ? PyBytes_GET_SIZE(slots) : 0));
  if (!route) return (Route*)PyErr_NoMemory();
  *route = (Route){.holders = 1, .parts = Py_NewRef(parts), .detour = slots ? NULL : parts,
                   .slots = route->key + call->length, .hash = hash_of(call),
                   .key_length = call->length};
  memcpy(route->key, call->words, key_bytes);
  if (route->detour) return route;
  route->name = name, route->layouts = layouts, route->empty = empty;
  route->plan = (void*)PyBytes_AS_STRING(plan);
  route->device = (void*)PyBytes_AS_STRING(device);
  route->wiring = (void*)PyBytes_AS_STRING(wiring);
  memcpy(route->slots, PyBytes_AS_STRING(slots), PyBytes_GET_SIZE(slots));
  route->allocations = PyMem_Calloc(PyTuple_GET_SIZE(layouts) + 1, sizeof(Allocation));
  bool valid = route->allocations || PyErr_NoMemory();
  for (Py_ssize_t index = 0; valid && index < PyTuple_GET_SIZE(layouts); index++) {
    PyObject* layout = PyTuple_GET_ITEM(layouts, index);
    valid = layout == Py_None || read_layout(layout, route->allocations + index);
  }
  return valid ? route : (release_route(route), NULL);
}

// Whether a new route's device arrays, whose addresses are in its slots, were aligned as those of
// its key are. A library may lend other memory each time that an array is read.
static bool planned_for(const Route* route, const Reading* call) {
  if (route->detour || route->empty == Py_None) return true;
  for (int64_t index = 0; index < route->plan->buffer_count; index++) {
    int64_t source = route->wiring->data[index];
    if (source >= 0 && !(route->slots[index] % DEVICE_ALIGNMENT) !=
                           !(call->operands[source].value.bits % DEVICE_ALIGNMENT)) {
      return false;
    }
  }
  return true;
}

// Fills in the slots of the numbers and of the steps. Returns whether the plan's guards hold.
static inline bool take_numbers(Route* route, const Reading* call, uint64_t* slots) {
  const Wiring* wiring = route->wiring;
  const int64_t* number = wiring->data + route->plan->buffer_count + wiring->result_count;
  int64_t count = slot_count(route->plan);
  for (int64_t at = route->plan->buffer_count; at < count; at++) slots[at] = route->slots[at];
  bool changed = false;
  for (int64_t left = wiring->number_count; left > 0; left--, number += 3) {
    const Operand* operand = call->operands + number[1];
    Word value = operand->value;
    if (number[2] && operand->kind == KIND_ANY_INT) value.real = (double)value.integer;
    changed |= slots[number[0]] != value.bits;
    slots[number[0]] = value.bits;
  }
  if (!changed) return true;
  if (!opgen_evaluate(route->plan, slots, numpy_library)) return false;
  for (int64_t at = route->plan->buffer_count; at < count; at++) route->slots[at] = slots[at];
  return true;
}

// The same as `next_seed` in seeds.py.
static bool draw_seed(uint64_t* seed) {
  PyObject* state = PyList_GET_ITEM(shared.seed_states, 0);
  uint64_t bits = PyLong_AsUnsignedLongLongMask(PyTuple_GET_ITEM(state, 0));
  PyObject* step = PyIter_Next(PyTuple_GET_ITEM(state, 1));
  if (!step) return false;
  bits += PyLong_AsUnsignedLongLongMask(step) * 0x9E3779B97F4A7C15;
  Py_DECREF(step);
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  *seed = bits ^ bits >> 31;
  return true;
}

static bool read_seed(PyObject* number, uint64_t* seed) {
  if (!PyLong_CheckExact(number)) return false;
  *seed = PyLong_AsUnsignedLongLong(number);
  if (*seed != UINT64_MAX || !PyErr_Occurred()) return true;
  PyErr_Clear();
  return false;
}

// Returns whether the route can run with this `seed=`, and fills in the seeds that it gives.
// The fallback reports a bad one.
static inline bool take_seeds(const Wiring* wiring, PyObject* given, uint64_t* seeds) {
  if (given == Py_None) return wiring->fresh_seeds || wiring->seed_count == 0;
  bool several = (PyObject*)Py_TYPE(given) == shared.seeds_type;
  uint64_t unused;
  if (several ? PyTuple_GET_SIZE(given) < wiring->seed_count : !read_seed(given, &unused)) {
    return false;
  }
  for (int64_t index = 0; index < wiring->seed_count; index++) {
    if (!read_seed(several ? PyTuple_GET_ITEM(given, index) : given, seeds + index)) return false;
  }
  return true;
}

static void add_stream(OpgenStreams* all, void* stream) {
  if (!stream && all->count == 0) stream = LEGACY_STREAM;
  for (int64_t index = 0; index < all->count; index++) {
    if (all->streams[index] == stream) return;
  }
  if (stream) all->streams[all->count++] = stream;
}

static PyObject* allocate_like_leader(const Route* route, const Reading* call, int64_t index,
                                      uint64_t* slot, OpgenStreams* streams) {
  const Operand* leader = call->operands + route->wiring->leader;
  if (!leader->view) return new_tensor(route->allocations + index, leader->device, slot);
  PyObject* given[] = {leader->view, PyTuple_GET_ITEM(route->layouts, index)};
  PyObject *made = PyObject_Vectorcall(route->empty, given, 2, NULL), *array, *stream;
  if (!made) return NULL;
  if (PyArg_ParseTuple(made, "OKO", &array, slot, &stream)) {
    Py_INCREF(array);
    add_stream(streams, stream == Py_None ? NULL : PyLong_AsVoidPtr(stream));
  } else {
    array = NULL;
  }
  Py_DECREF(made);
  return array;
}

// Fills in the slots of the buffers, and `arrays` with a new reference or NULL for each.
// It fails with no error set where `new_tensor` does.
static inline bool take_buffers(const Route* route, const Reading* call, uint64_t* slots,
                                PyObject** arrays, OpgenStreams* streams) {
  for (int64_t index = 0; index < route->plan->buffer_count; index++) {
    int64_t source = route->wiring->data[index];
    PyObject* layout = PyTuple_GET_ITEM(route->layouts, index);
    slots[index] = 0;
    if (source >= 0) {
      const Operand* operand = call->operands + source;
      arrays[index] = Py_NewRef(operand->array);
      slots[index] = operand->value.bits;
      if (streams) add_stream(streams, operand->stream);
    } else if (layout == Py_None) {
      continue;
    } else if (streams) {
      arrays[index] = allocate_like_leader(route, call, index, slots + index, streams);
      if (!arrays[index]) return false;
      if (slots[index] % DEVICE_ALIGNMENT) {
        PyErr_Format(PyExc_RuntimeError,
                     "%U: the arrays' allocator must give memory that is aligned to %d bytes",
                     route->name, DEVICE_ALIGNMENT);
        return false;
      }
    } else if (call->last_tensor) {
      arrays[index] = new_tensor(route->allocations + index, -1, slots + index);
      if (!arrays[index]) return false;
    } else {
      if (!(arrays[index] = allocate(route->allocations + index))) return false;
      slots[index] = (uintptr_t)PyArray_DATA((PyArrayObject*)arrays[index]);
    }
  }
  return !streams || !PyErr_Occurred();
}

static inline PyObject* results_of(const Route* route, PyObject** arrays) {
  const Wiring* wiring = route->wiring;
  const int64_t* buffers = wiring->data + route->plan->buffer_count;
  if (wiring->bare_result) return Py_NewRef(buffers[0] < 0 ? Py_None : arrays[buffers[0]]);
  PyObject* results = PyTuple_New(wiring->result_count);
  for (int64_t index = 0; results && index < wiring->result_count; index++) {
    PyObject* result = buffers[index] < 0 ? Py_None : arrays[buffers[index]];
    PyTuple_SET_ITEM(results, index, Py_NewRef(result));
  }
  return results;
}

// Appends the tensors of `out=` to a list, which it makes if there is none yet.
static inline bool list_written(const Reading* call, PyObject** list) {
  for (int at = call->first_target; at < call->count; at++) {
    if (call->operands[at].kind != KIND_TENSOR) continue;
    if (!*list && !(*list = PyList_New(0))) return false;
    if (PyList_Append(*list, call->operands[at].array)) return false;
  }
  return true;
}

// Tells autograd that those tensors change.
static inline bool mark_written(PyObject* list) {
  PyObject* done = list ? PyObject_CallOneArg(torch.increment_version, list) : NULL;
  Py_XDECREF(done);
  return done || !list;
}

// A seed that no launch reads is still drawn, to keep the sequence in step.
static inline bool draw_seeds(const Route* route, uint64_t* slots) {
  for (int64_t index = 0; index < route->wiring->seed_count; index++) {
    if (!draw_seed(slots + route->plan->buffer_count + index)) return false;
  }
  return true;
}

// NULL on the host. `room` has three more words than the plan has buffers.
static inline OpgenStreams* start_streams(const Route* route, const Reading* call, void* room) {
  if (route->empty == Py_None) return NULL;
  OpgenStreams* streams = room;
  *streams = (OpgenStreams){route->wiring->waits, 0};
  add_stream(streams, call->operands[route->wiring->leader].stream);
  return streams;
}

static PyObject* raise_failure(const Route* route, int status) {
  return PyErr_Format(status == OPGEN_NO_MEMORY ? PyExc_MemoryError : PyExc_RuntimeError, "%U: %s",
                      route->name, opgen_error());
}

// On a GPU, the device's context is current: libraries allocate from the one that is.
static PyObject* follow(const Route* route, const Reading* call, uint64_t* slots, bool draws) {
  const Wiring* wiring = route->wiring;
  int64_t count = route->plan->buffer_count;
  if (draws && !draw_seeds(route, slots)) return NULL;
  int64_t room[count + 3];
  OpgenStreams* streams = start_streams(route, call, room);
  PyObject *arrays[count + 1], *results = NULL, *written = NULL;
  for (int64_t index = 0; index < count; index++) arrays[index] = NULL;
  if (take_buffers(route, call, slots, arrays, streams) && list_written(call, &written) &&
      mark_written(written)) {
    PyThreadState* thread = wiring->releases_gil ? PyEval_SaveThread() : NULL;
    if (thread && call->last_tensor) borrowed = torch.threads;
    int status = opgen_run(route->plan, route->device, slots, streams);
    if (thread) borrowed = NULL;
    if (thread) PyEval_RestoreThread(thread);
    results = status ? raise_failure(route, status) : results_of(route, arrays);
  }
  Py_XDECREF(written);
  for (int64_t index = 0; index < count; index++) Py_XDECREF(arrays[index]);
  return results;
}

// Returns whether the route serves this call. If so, the caller holds the route until it releases
// it, and on a GPU is in its context until it leaves that.
static inline bool take_route(Route* route, const Reading* call, PyObject* seed, uint64_t* slots) {
  void* context = route->empty == Py_None ? NULL : route->device->handle;
  if (!take_numbers(route, call, slots) ||
      !take_seeds(route->wiring, seed, slots + route->plan->buffer_count) ||
      (context && ((call->context && call->context != context) || enter_context(context)))) {
    return false;
  }
  route->recently_used = true;
  route->holders++;  // Another thread may evict it meanwhile.
  return true;
}

// Returns false, having done nothing, if the route does not serve this call. Otherwise `results`
// is what the call returns, or NULL: for an error, or with none set, for the fallback to try again.
static bool try_route(Route* route, const Reading* call, PyObject* seed, PyObject** results) {
  uint64_t slots[slot_count(route->plan) + 1];
  if (!take_route(route, call, seed, slots)) return false;
  *results = follow(route, call, slots, seed == Py_None);
  if (route->empty != Py_None) leave_context();
  release_route(route);
  return true;
}
