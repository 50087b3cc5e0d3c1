// Dispatcher: a table of routes by key, in front of the Python path that makes them. Routes with
// one key differ in their plans' guards. The GIL guards the table.

enum { MAX_ROUTES = 512, BUCKET_BITS = 10 };

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject* fallback;
  PyObject* varying;
  int clock_hand;
  Route* routes[MAX_ROUTES];
  Route* buckets[1 << BUCKET_BITS];
} Dispatcher;

static inline Route** bucket_of(Dispatcher* dispatcher, uint64_t hash) {
  return &dispatcher->buckets[hash >> (64 - BUCKET_BITS)];
}

static inline bool has_key(const Route* route, const Reading* call) {
  return route->hash == call->hash && route->key_length == call->length &&
         memcmp(route->key, call->words, call->length * sizeof(uint64_t)) == 0;
}

// Finds the route that already has this call's key and guards. Otherwise it chooses by the clock
// algorithm, so that a stream of one-off calls leaves the hot routes alone.
static Route** choose_place(Dispatcher* dispatcher, const Reading* call) {
  for (Route* route = *bucket_of(dispatcher, call->hash); route; route = route->next) {
    uint64_t slots[slot_count(route->plan) + 1];
    if (!has_key(route, call) || !take_numbers(route, call, slots)) continue;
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

// Not inlined, so that the reading is off the stack while the fallback runs.
__attribute__((noinline)) static bool answer(Dispatcher* dispatcher, PyObject* const* args,
                                             Py_ssize_t count, PyObject** results) {
  Reading call;
  bool answered = false;
  if (read_call(&call, args, count, dispatcher->varying)) {
    for (Route* route = *bucket_of(dispatcher, call.hash); route; route = route->next) {
      answered = has_key(route, &call) &&
                 try_route(route, &call, args[count - SEED_FROM_END], results);
      if (answered) break;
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
  if (!keywords && PyList_GET_SIZE(shared.suspensions) == 0 &&
      answer(dispatcher, args, PyVectorcall_NARGS(flagged_count), &results)) {
    return results;
  }
  return PyObject_Vectorcall(dispatcher->fallback, args, flagged_count, keywords);
}

// Takes the parts of `new_route`. Nothing is remembered of a call that has no key.
static PyObject* dispatcher_remember(PyObject* self, PyObject* parts) {
  Dispatcher* dispatcher = (Dispatcher*)self;
  PyObject* args = PyTuple_GetItem(parts, 0);
  Py_ssize_t count = args ? PyTuple_Size(args) : -1;
  if (count < 0) return NULL;
  Reading call;
  bool failed;
  if (read_call(&call, PySequence_Fast_ITEMS(args), count, dispatcher->varying)) {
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
  PyObject *fallback, *varying;
  if (!PyArg_ParseTuple(args, "OS", &fallback, &varying)) return NULL;
  Dispatcher* dispatcher = (Dispatcher*)type->tp_alloc(type, 0);
  if (!dispatcher) return NULL;
  dispatcher->vectorcall = dispatcher_call;
  dispatcher->fallback = Py_NewRef(fallback);
  dispatcher->varying = Py_NewRef(varying);
  return (PyObject*)dispatcher;
}

// A route holds nothing of its function, so no cycle passes through one.
static int dispatcher_traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(((Dispatcher*)self)->fallback);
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
  Py_TYPE(self)->tp_free(self);
}

static PyMethodDef dispatcher_methods[] = {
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
