// Many calls of a dispatcher, which are all matched with routes before any runs. See each.py.

// An array of one item, and the memory that it spans.
typedef struct {
  Extent extent;
  Py_ssize_t item;
  bool written;
} Span;

// What an item owns until the launches are done.
typedef struct {
  Route* route;
  bool draws;
  PyObject** arrays;  // for each buffer; one block holds these, the slots and the streams
} Item;

typedef struct {
  Py_ssize_t count;
  Item* items;
  OpgenCall* calls;
  PyObject* views;    // a list, which keeps their loans
  PyObject* written;  // NULL, or a list of tensors
  bool has_tensors;
  Span* spans;
  size_t span_count, span_room;
} Batch;

static bool add_spans(Batch* batch, const Reading* call) {
  if (batch->span_count + call->count > batch->span_room) {
    batch->span_room = 2 * batch->span_room + MAX_KEY_WORDS;
    Span* larger = PyMem_Realloc(batch->spans, batch->span_room * sizeof(Span));
    if (!larger) return PyErr_NoMemory();
    batch->spans = larger;
  }
  Span* own = batch->spans + batch->span_count;
  for (int at = call->count - 1; at >= 0; at--) {
    if (!is_array(call->operands + at)) continue;
    Span span = {extent_of(call->operands + at), batch->count, at >= call->first_target};
    Span *end = batch->spans + batch->span_count, *same = own;
    while (same < end && memcmp(&same->extent, &span.extent, sizeof(Extent))) same++;
    if (same == end && span.extent.end) batch->spans[batch->span_count++] = span;
  }
  return true;
}

static int by_address(const void* one, const void* other) {
  uint64_t a = ((const Span*)one)->extent.first, b = ((const Span*)other)->extent.first;
  return (a > b) - (a < b);
}

// Whether an item may write what another reads or writes. Python then looks more closely.
static bool may_collide(Batch* batch) {
  qsort(batch->spans, batch->span_count, sizeof(Span), by_address);
  const Span* end = batch->spans + batch->span_count;
  uint64_t reach = 0;  // of the arrays so far
  Py_ssize_t owner = -1;  // of the present run of overlapping arrays, if one item has them all
  bool written = false;
  for (const Span* span = batch->spans; span < end; span++) {
    if (span->extent.first >= reach) owner = span->item, written = false;
    if (span->item != owner) owner = -1;
    if ((written |= span->written) && owner < 0) return true;
    if (span->extent.end > reach) reach = span->extent.end;
  }
  return false;
}

static void release_item(const Item* item) {
  for (int64_t at = 0; at < item->route->plan->buffer_count; at++) Py_XDECREF(item->arrays[at]);
  PyMem_Free(item->arrays);
  release_route(item->route);
}

// Notes what the batch needs of a call, beside its slots.
static bool note_arrays(Batch* batch, const Reading* call) {
  for (int at = 0; call->view_count && at < call->count; at++) {
    const Operand* operand = call->operands + at;
    if (operand->kind == KIND_VIEW && PyList_Append(batch->views, operand->view)) return false;
  }
  batch->has_tensors |= call->last_tensor != NULL;
  bool writes = call->count > call->first_target + 1;  // The last operand is the back end.
  return !writes || (list_written(call, &batch->written) && add_spans(batch, call));
}

// Adds the call to the batch if the route serves it. It allocates the results, and runs nothing.
static bool try_item(Batch* batch, Route* route, const Reading* call, PyObject* seed) {
  const OpgenPlan* plan = route->plan;
  bool on_gpu = route->empty != Py_None;
  // Only a rehearsal compiles the listed variants.
  if (on_gpu && plan->launch_count && !route->device->kernels[plan->launch_count]) return false;
  size_t words = 2 * plan->buffer_count + slot_count(plan) + 3;
  Item item = {route, seed == Py_None, PyMem_Calloc(words, sizeof(uint64_t))};
  if (!item.arrays) return PyErr_NoMemory();
  uint64_t* slots = (uint64_t*)item.arrays + plan->buffer_count;
  if (!take_route(route, call, seed, slots)) return PyMem_Free(item.arrays), false;
  OpgenStreams* streams = start_streams(route, call, slots + slot_count(plan));
  bool taken = take_buffers(route, call, slots, item.arrays, streams) && note_arrays(batch, call);
  if (on_gpu) leave_context();
  if (!taken) return release_item(&item), false;
  batch->items[batch->count] = item;
  batch->calls[batch->count++] = (OpgenCall){plan, route->device, slots, streams};
  return true;
}

static bool add_item(Dispatcher* dispatcher, Batch* batch, PyObject* arguments, bool direct) {
  PyObject* const* args = PySequence_Fast_ITEMS(arguments);
  Py_ssize_t count = PyTuple_GET_SIZE(arguments);
  Reading call;
  bool added = false;
  if (read_for(dispatcher, &call, args, count, direct)) {
    Route* route = first_route(dispatcher, &call);
    for (; route; route = with_key(route->next, &call)) {
      if (route->detour) continue;
      added = try_item(batch, route, &call, args[count - SEED_FROM_END]);
      if (added || PyErr_Occurred()) break;
    }
  } else {
    interrupted();
  }
  release_reading(&call);
  return added;
}

static PyObject* run_batch(Batch* batch) {
  for (Py_ssize_t at = 0; at < batch->count; at++) {
    const Item* item = batch->items + at;
    if (item->draws && !draw_seeds(item->route, batch->calls[at].slots)) return NULL;
  }
  if (!mark_written(batch->written)) return NULL;
  PyThreadState* thread = PyEval_SaveThread();
  borrowed = batch->has_tensors ? torch.threads : NULL;
  int status = opgen_run_each(batch->calls, batch->count);
  borrowed = NULL;
  PyEval_RestoreThread(thread);
  if (status) return raise_failure(batch->items->route, status);
  PyObject* all = PyList_New(batch->count);
  for (Py_ssize_t at = 0; all && at < batch->count; at++) {
    PyObject* results = results_of(batch->items[at].route, batch->items[at].arrays);
    PyList_SET_ITEM(all, at, results);
    if (!results) Py_CLEAR(all);
  }
  return all;
}

// Takes a dispatcher, a list of each call's arguments, whether they are direct, and False or what
// to call with the index and the arguments of one that has no route. Returns a list of their
// results, or None if it has run none.
static PyObject* module_each(PyObject* module, PyObject* args) {
  Dispatcher* dispatcher;
  PyObject *calls, *rehearse, *results = NULL;
  int direct;
  if (!PyArg_ParseTuple(args, "O!O!pO", &DispatcherType, &dispatcher, &PyList_Type, &calls, &direct,
                        &rehearse)) {
    return NULL;
  }
  Py_ssize_t count = PyList_GET_SIZE(calls);
  Batch batch = {0, PyMem_New(Item, count), PyMem_New(OpgenCall, count), PyList_New(0)};
  bool complete = (batch.items && batch.calls && batch.views) || PyErr_NoMemory();
  for (Py_ssize_t at = 0; complete && at < count; at++) {
    PyObject* call = PyList_GET_ITEM(calls, at);
    complete = add_item(dispatcher, &batch, call, direct);
    if (complete || PyErr_Occurred() || rehearse == Py_False) continue;
    Py_DecRef(PyObject_CallFunction(rehearse, "nO", at, call));
    complete = !PyErr_Occurred() && add_item(dispatcher, &batch, call, direct);
  }
  if (!PyErr_Occurred()) {
    results = complete && !may_collide(&batch) ? run_batch(&batch) : Py_NewRef(Py_None);
  }
  for (Py_ssize_t at = 0; at < batch.count; at++) release_item(batch.items + at);
  Py_DecRef(batch.views);
  Py_DecRef(batch.written);
  PyMem_Free(batch.items);
  PyMem_Free(batch.calls);
  PyMem_Free(batch.spans);
  return results;
}
