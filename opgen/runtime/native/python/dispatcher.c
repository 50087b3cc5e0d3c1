// Dispatcher: a table of routes by key, in front of the Python path that makes them. Routes with
// one key differ in their plans' guards. The GIL guards the table.

enum { MAX_ROUTES = 512, BUCKET_BITS = 10 };

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject* fallback;
  PyObject* varying;
  PyObject* settings;  // as in `add_situation`
  int clock_hand;
  Route* latest;  // that `first_route` gave, or NULL
  Route* routes[MAX_ROUTES];
  Route* buckets[1 << BUCKET_BITS];
} Dispatcher;

static inline Route** bucket_of(Dispatcher* dispatcher, uint64_t hash) {
  return &dispatcher->buckets[hash >> (64 - BUCKET_BITS)];
}

static inline bool has_key(const Route* route, const Reading* call) {
  return route->key_length == call->length &&
         memcmp(route->key, call->words, call->length * sizeof(uint64_t)) == 0;
}

// The first route of the chain from `route` on that has the call's key, or NULL.
static inline Route* with_key(Route* route, const Reading* call) {
  while (route && !has_key(route, call)) route = route->next;
  return route;
}

// The first of the call's routes. Most calls have the key of the one before, and need no hash.
static inline Route* first_route(Dispatcher* dispatcher, const Reading* call) {
  if (dispatcher->latest && has_key(dispatcher->latest, call)) return dispatcher->latest;
  return dispatcher->latest = with_key(*bucket_of(dispatcher, hash_of(call)), call);
}

// Finds the route that already has this call's key and guards. Otherwise it chooses by the clock
// algorithm, so that a stream of one-off calls leaves the hot routes alone.
static Route** choose_place(Dispatcher* dispatcher, const Reading* call) {
  for (Route* route = first_route(dispatcher, call); route; route = with_key(route->next, call)) {
    uint64_t slots[route->detour ? 1 : slot_count(route->plan) + 1];
    if (!route->detour && !take_numbers(route, call, slots)) continue;
    Route** place = dispatcher->routes;
    while (*place != route) place++;
    return place;
  }
  for (;;) {
    Route** place = &dispatcher->routes[dispatcher->clock_hand];
    dispatcher->clock_hand = (dispatcher->clock_hand + 1) % MAX_ROUTES;
    if (!*place || !(*place)->recently_used) return place;
    (*place)->recently_used = false;
  }
}

static void insert_route(Dispatcher* dispatcher, const Reading* call, Route* route) {
  Route **place = choose_place(dispatcher, call), *evicted = *place;
  *place = route;
  dispatcher->latest = NULL;
  route->next = *bucket_of(dispatcher, route->hash);
  *bucket_of(dispatcher, route->hash) = route;
  if (evicted) {
    Route** link = bucket_of(dispatcher, evicted->hash);
    while (*link != evicted) link = &(*link)->next;
    *link = evicted->next;
    release_route(evicted);
  }
}

// An array that cannot be read is left for the fallback to report. An interruption is not.
static bool interrupted(void) {
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return true;
  PyErr_Clear();
  return false;
}

// A call is `direct` if a bridge has seen to all but its kernels.
static inline bool read_for(Dispatcher* dispatcher, Reading* call, PyObject* const* args,
                            Py_ssize_t count, bool direct) {
  return read_call(call, args, count, dispatcher->varying) &&
         (direct || add_situation(call, args[count - SEED_FROM_END], dispatcher->settings));
}

static inline bool frames_are_hooked(PyThreadState* thread) {
  return _PyInterpreterState_GetEvalFrameFunc(thread->interp) != _PyEval_EvalFrameDefault;
}

// A detour's function may keep the numbers that it is given. Nor must it be compiled, as it would
// be while torch.compile evaluates this thread's frames. Its hook outlives a failed compilation.
static inline bool may_detour(const Reading* call) {
  if (call->has_tensor_numbers) return false;
  if (!frames_are_hooked(PyThreadState_Get())) return true;
  PyObject* callback = torch.frame_callback ? PyObject_CallNoArgs(torch.frame_callback) : NULL;
  if (!callback) PyErr_Clear();
  Py_XDECREF(callback);
  return callback == Py_None;
}

// Returns whether it has run the call. If not, `results` is a detour's function or NULL.
// Not inlined, so that the reading is off the stack while that function or the fallback runs.
__attribute__((noinline)) static bool answer(Dispatcher* dispatcher, PyObject* const* args,
                                             Py_ssize_t count, bool direct, PyObject** results) {
  if (PyList_GET_SIZE(shared.suspensions) > 0) return false;
  Reading call;
  bool answered = false;
  if (read_for(dispatcher, &call, args, count, direct)) {
    Route* route = first_route(dispatcher, &call);
    for (; route; route = with_key(route->next, &call)) {
      if (route->detour) {
        route->recently_used = true;
        if (may_detour(&call)) *results = Py_NewRef(route->detour);
        break;
      }
      if (!try_route(route, &call, args[count - SEED_FROM_END], results)) continue;
      answered = *results || PyErr_Occurred();
      break;
    }
  } else {
    answered = interrupted();
  }
  release_reading(&call);
  return answered;
}

static PyObject* dispatcher_call(PyObject* self, PyObject* const* args, size_t flagged_count,
                                 PyObject* keywords) {
  Dispatcher* dispatcher = (Dispatcher*)self;
  PyObject* results = NULL;
  if (!keywords && answer(dispatcher, args, PyVectorcall_NARGS(flagged_count), false, &results)) {
    return results;
  }
  PyObject* function = results ? results : Py_NewRef(dispatcher->fallback);
  results = PyObject_Vectorcall(function, args, flagged_count, keywords);
  Py_DECREF(function);
  return results;
}

static PyObject* dispatcher_direct(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  PyObject* results = NULL;
  if (answer((Dispatcher*)self, args, count, true, &results)) return results;
  Py_XDECREF(results);
  Py_RETURN_NOTIMPLEMENTED;
}

// Takes a call's arguments, whether it is direct, and the parts of `new_route`. Nothing is
// remembered of a call that has no key.
static PyObject* dispatcher_remember(PyObject* self, PyObject* given) {
  Dispatcher* dispatcher = (Dispatcher*)self;
  PyObject *args, *parts;
  int direct;
  if (!PyArg_ParseTuple(given, "O!pO", &PyTuple_Type, &args, &direct, &parts)) return NULL;
  Reading call;
  bool failed;
  if (read_for(dispatcher, &call, PySequence_Fast_ITEMS(args), PyTuple_GET_SIZE(args), direct)) {
    Route* route = new_route(&call, parts);
    failed = !route;
    if (route) {
      planned_for(route, &call) ? insert_route(dispatcher, &call, route) : release_route(route);
    }
  } else {
    failed = interrupted();
  }
  release_reading(&call);
  return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject* dispatcher_new(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  PyObject *fallback, *varying, *settings;
  if (!PyArg_ParseTuple(args, "OSO", &fallback, &varying, &settings)) return NULL;
  Dispatcher* dispatcher = (Dispatcher*)type->tp_alloc(type, 0);
  if (!dispatcher) return NULL;
  dispatcher->vectorcall = dispatcher_call;
  dispatcher->fallback = Py_NewRef(fallback);
  dispatcher->varying = Py_NewRef(varying);
  dispatcher->settings = Py_NewRef(settings);
  return (PyObject*)dispatcher;
}

// Of a route's parts, only a detour's function can lead back here.
static int dispatcher_traverse(PyObject* self, visitproc visit, void* arg) {
  Dispatcher* dispatcher = (Dispatcher*)self;
  Py_VISIT(dispatcher->fallback);
  for (int index = 0; index < MAX_ROUTES; index++) {
    if (dispatcher->routes[index]) Py_VISIT(dispatcher->routes[index]->detour);
  }
  return 0;
}

static int dispatcher_clear(PyObject* self) {
  // None in place of NULL turns a late call into a TypeError.
  Py_XSETREF(((Dispatcher*)self)->fallback, Py_NewRef(Py_None));
  return 0;
}

static void dispatcher_dealloc(PyObject* self) {
  Dispatcher* dispatcher = (Dispatcher*)self;
  PyObject_GC_UnTrack(self);
  for (int index = 0; index < MAX_ROUTES; index++) {
    if (dispatcher->routes[index]) release_route(dispatcher->routes[index]);
  }
  Py_DecRef(dispatcher->fallback);
  Py_DecRef(dispatcher->varying);
  Py_DecRef(dispatcher->settings);
  Py_TYPE(self)->tp_free(self);
}

static PyMethodDef dispatcher_methods[] = {
    {"direct", (PyCFunction)dispatcher_direct, METH_FASTCALL},
    {"remember", dispatcher_remember, METH_VARARGS},
    {NULL},
};

static PyTypeObject DispatcherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "opgen.Dispatcher",
    .tp_basicsize = sizeof(Dispatcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = dispatcher_new,
    .tp_dealloc = dispatcher_dealloc,
    .tp_traverse = dispatcher_traverse,
    .tp_clear = dispatcher_clear,
    .tp_vectorcall_offset = offsetof(Dispatcher, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_methods = dispatcher_methods,
};
