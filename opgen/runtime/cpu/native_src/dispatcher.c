// Dispatcher: a table of plans by key, in front of the Python path that makes them.
// The GIL guards the table. A running call holds its plan, so the plan may be evicted meanwhile.

enum { MAX_PLANS = 512, BUCKET_BITS = 10 };

typedef struct Plan {
  struct Plan* next;  // in its bucket
  Py_ssize_t holders;
  bool recently_used;
  bool fresh_seeds;
  bool bare_result;
  Runner* runner;
  uint64_t hash;
  size_t key_length;
  Py_ssize_t seed_count;
  Py_ssize_t result_count;
  uint64_t* values;
  int64_t* sources;
  int64_t* seeds;
  int64_t* results;
  uint64_t key[];  // followed by the four arrays above
} Plan;

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject* fallback;
  PyObject* seed_states;  // `states` of seeds.py
  PyObject* seeds_type;   // `Seeds` of seeds.py
  PyObject* suspensions;  // `suspensions` of native.py
  int clock_hand;
  Plan* plans[MAX_PLANS];
  Plan* buckets[1 << BUCKET_BITS];
} Dispatcher;

static void release_plan(Plan* plan) {
  if (--plan->holders > 0) return;
  Py_DECREF(plan->runner);
  PyMem_Free(plan);
}

static Plan** bucket_of(Dispatcher* dispatcher, uint64_t hash) {
  return &dispatcher->buckets[hash >> (64 - BUCKET_BITS)];
}

static Plan* find_plan(Dispatcher* dispatcher, const Key* key) {
  for (Plan* plan = *bucket_of(dispatcher, key->hash); plan; plan = plan->next) {
    if (plan->hash == key->hash && plan->key_length == key->length &&
        memcmp(plan->key, key->words, key->length * sizeof(uint64_t)) == 0) {
      return plan;
    }
  }
  return NULL;
}

// Chooses by the clock algorithm, so that a stream of one-off calls leaves the hot plans alone.
static Plan** choose_place(Dispatcher* dispatcher) {
  for (;;) {
    Plan** place = &dispatcher->plans[dispatcher->clock_hand];
    dispatcher->clock_hand = (dispatcher->clock_hand + 1) % MAX_PLANS;
    if (!*place || !(*place)->recently_used) return place;
    (*place)->recently_used = false;
  }
}

static void insert_plan(Dispatcher* dispatcher, const Key* key, Plan* plan) {
  Plan* same = find_plan(dispatcher, key);
  Plan** place = same ? dispatcher->plans : choose_place(dispatcher);
  while (same && *place != same) place++;

  Plan* evicted = *place;
  *place = plan;
  plan->next = *bucket_of(dispatcher, plan->hash);
  *bucket_of(dispatcher, plan->hash) = plan;
  if (evicted) {
    Plan** link = bucket_of(dispatcher, evicted->hash);
    while (*link != evicted) link = &(*link)->next;
    *link = evicted->next;
    release_plan(evicted);
  }
}

// The same as `next_seed` in seeds.py.
static bool draw_seed(Dispatcher* dispatcher, uint64_t* seed) {
  PyObject* counter = PyList_GetItem(dispatcher->seed_states, 0);
  PyObject* state = counter ? PyIter_Next(counter) : NULL;
  if (!state) return false;
  uint64_t bits = PyLong_AsUnsignedLongLongMask(state);
  Py_DECREF(state);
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

// Returns whether the plan can run with this `seed=`, and fills in the seeds that it gives.
// The fallback reports a bad one.
static bool accept_seed(const Dispatcher* dispatcher, const Plan* plan, PyObject* argument,
                        uint64_t* seeds) {
  if (argument == Py_None) return plan->fresh_seeds || plan->seed_count == 0;
  if ((PyObject*)Py_TYPE(argument) == dispatcher->seeds_type) {
    if (PyTuple_GET_SIZE(argument) < plan->seed_count) return false;
    for (Py_ssize_t index = 0; index < plan->seed_count; index++) {
      if (!read_seed(PyTuple_GET_ITEM(argument, index), seeds + index)) return false;
    }
    return true;
  }
  if (!read_seed(argument, seeds)) return false;
  for (Py_ssize_t index = 1; index < plan->seed_count; index++) seeds[index] = seeds[0];
  return true;
}

// The entries of `out=` are numbered on from the arguments before it.
static inline PyObject* source_at(PyObject* const* args, Py_ssize_t out_at, int64_t source) {
  Py_ssize_t count;
  return source < out_at ? args[source] : targets_of(args + out_at, &count)[source - out_at];
}

static inline PyObject* result_at(const Plan* plan, PyObject** arrays, Py_ssize_t index) {
  int64_t buffer = plan->results[index];
  return Py_NewRef(buffer >= 0 && arrays[buffer] ? arrays[buffer] : Py_None);
}

static PyObject* run_plan(Dispatcher* dispatcher, const Plan* plan, PyObject* const* args,
                          Py_ssize_t out_at, bool draws, uint64_t* seeds) {
  const Runner* runner = plan->runner;
  Py_ssize_t count = runner->buffer_count;
  uint64_t slots[count + runner->value_count + 1];
  uint64_t* values = slots + count;
  for (Py_ssize_t index = 0; index < runner->value_count; index++) {
    values[index] = plan->values[index];
  }
  for (Py_ssize_t index = 0; index < plan->seed_count; index++) {
    // A seed that no launch reads is still drawn, to keep the sequence in step.
    if (draws && !draw_seed(dispatcher, seeds + index)) return NULL;
    if (plan->seeds[index] < runner->value_count) values[plan->seeds[index]] = seeds[index];
  }
  PyObject* arrays[count + 1];
  for (Py_ssize_t index = 0; index < count; index++) {
    int64_t source = plan->sources[index];
    arrays[index] = source < 0 ? NULL : Py_NewRef(source_at(args, out_at, source));
  }

  PyObject* result = NULL;
  if (execute(runner, arrays, slots)) {
    if (plan->bare_result) {
      result = result_at(plan, arrays, 0);
    } else if ((result = PyTuple_New(plan->result_count))) {
      for (Py_ssize_t index = 0; index < plan->result_count; index++) {
        PyTuple_SET_ITEM(result, index, result_at(plan, arrays, index));
      }
    }
  }
  release_arrays(arrays, count);
  return result;
}

static PyObject* dispatcher_call(PyObject* self, PyObject* const* args, size_t flagged_count,
                                 PyObject* keywords) {
  Dispatcher* dispatcher = (Dispatcher*)self;
  Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
  Key key;
  bool eligible = !keywords && PyList_GET_SIZE(dispatcher->suspensions) == 0;
  Plan* plan = eligible && make_key(&key, args, count) ? find_plan(dispatcher, &key) : NULL;
  uint64_t seeds[plan ? plan->seed_count + 1 : 1];
  if (!plan || !accept_seed(dispatcher, plan, args[count - SEED_FROM_END], seeds)) {
    return PyObject_Vectorcall(dispatcher->fallback, args, flagged_count, keywords);
  }
  plan->recently_used = true;
  plan->holders++;
  bool draws = args[count - SEED_FROM_END] == Py_None;
  PyObject* result = run_plan(dispatcher, plan, args, count - OUT_FROM_END, draws, seeds);
  release_plan(plan);
  return result;
}

// Reads the first `count` ints of a sequence, each of which must lie in [low, high).
static bool read_indices(PyObject* sequence, Py_ssize_t count, int64_t low, int64_t high,
                         const char* name, int64_t* indices) {
  if (!read_words(sequence, count, (uint64_t*)indices)) return false;
  for (Py_ssize_t index = 0; index < count; index++) {
    if (indices[index] < low || indices[index] >= high) {
      PyErr_Format(PyExc_ValueError, "%s holds an index that is out of range", name);
      return false;
    }
  }
  return true;
}

static Plan* new_plan(const Key* key, Runner* runner, Py_ssize_t seed_count,
                      Py_ssize_t result_count) {
  size_t words =
      key->length + runner->value_count + runner->buffer_count + seed_count + result_count;
  Plan* plan = PyMem_Calloc(1, sizeof(Plan) + words * sizeof(uint64_t));
  if (!plan) return (Plan*)PyErr_NoMemory();
  plan->holders = 1;
  plan->runner = (Runner*)Py_NewRef(runner);
  plan->hash = key->hash;
  plan->key_length = key->length;
  plan->seed_count = seed_count;
  plan->result_count = result_count;
  memcpy(plan->key, key->words, key->length * sizeof(uint64_t));
  plan->values = plan->key + key->length;
  plan->sources = (int64_t*)plan->values + runner->value_count;
  plan->seeds = plan->sources + runner->buffer_count;
  plan->results = plan->seeds + seed_count;
  return plan;
}

// Returns false if a source is a scalar or a list, which only the fallback can make an array of.
static bool resolve_sources(Plan* plan, PyObject* const* args, Py_ssize_t out_at) {
  for (Py_ssize_t index = 0; index < plan->runner->buffer_count; index++) {
    if (plan->sources[index] < 0) continue;
    PyObject* source = source_at(args, out_at, plan->sources[index]);
    if (source == Py_None) {
      plan->sources[index] = -1;
    } else if (!PyArray_CheckExact(source)) {
      return false;
    }
  }
  return true;
}

static PyObject* dispatcher_remember(PyObject* self, PyObject* given, PyObject* keywords) {
  static char* names[] = {"args",  "runner",      "sources", "values",
                          "seeds", "fresh_seeds", "results", NULL};
  PyObject *args, *sources, *values, *seeds, *results;
  Runner* runner;
  int fresh_seeds;
  if (!PyArg_ParseTupleAndKeywords(given, keywords, "O!O!OOOpO", names, &PyTuple_Type, &args,
                                   &RunnerType, &runner, &sources, &values, &seeds, &fresh_seeds,
                                   &results)) {
    return NULL;
  }
  Key key;
  Py_ssize_t count = PyTuple_GET_SIZE(args), buffers = runner->buffer_count;
  PyObject* const* items = PySequence_Fast_ITEMS(args);
  if (!make_key(&key, items, count)) Py_RETURN_NONE;
  Py_ssize_t out_at = count - OUT_FROM_END, target_count;
  targets_of(items + out_at, &target_count);
  Py_ssize_t seed_count = PySequence_Size(seeds);
  if (seed_count < 0 || !check_counts(runner, sources, values)) return NULL;

  bool bare_result = !PyTuple_Check(results);
  results = bare_result ? PyTuple_Pack(1, results) : Py_NewRef(results);
  Plan* plan = results ? new_plan(&key, runner, seed_count, PyTuple_GET_SIZE(results)) : NULL;
  bool valid = plan && read_words(values, runner->value_count, plan->values) &&
               read_indices(sources, buffers, -1, out_at + target_count, "sources", plan->sources) &&
               read_indices(seeds, seed_count, 0, PySequence_Size(values), "seeds", plan->seeds) &&
               read_indices(results, plan->result_count, -1, buffers, "results", plan->results);
  Py_DecRef(results);
  if (valid && resolve_sources(plan, items, out_at)) {
    plan->fresh_seeds = fresh_seeds;
    plan->bare_result = bare_result;
    insert_plan((Dispatcher*)self, &key, plan);
  } else if (plan) {
    release_plan(plan);
  }
  return valid ? Py_NewRef(Py_None) : NULL;
}

static PyObject* dispatcher_new(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  PyObject *fallback, *seed_states, *seeds_type, *suspensions;
  if (!PyArg_ParseTuple(args, "OO!O!O!", &fallback, &PyList_Type, &seed_states, &PyType_Type,
                        &seeds_type, &PyList_Type, &suspensions))
    return NULL;
  Dispatcher* dispatcher = (Dispatcher*)type->tp_alloc(type, 0);
  if (!dispatcher) return NULL;
  dispatcher->vectorcall = dispatcher_call;
  dispatcher->fallback = Py_NewRef(fallback);
  dispatcher->seed_states = Py_NewRef(seed_states);
  dispatcher->seeds_type = Py_NewRef(seeds_type);
  dispatcher->suspensions = Py_NewRef(suspensions);
  return (PyObject*)dispatcher;
}

// Runners hold only dtypes and bytes, so no cycle passes through a plan.
static int dispatcher_traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(((Dispatcher*)self)->fallback);
  Py_VISIT(((Dispatcher*)self)->seed_states);
  Py_VISIT(((Dispatcher*)self)->seeds_type);
  Py_VISIT(((Dispatcher*)self)->suspensions);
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
  for (int index = 0; index < MAX_PLANS; index++) {
    if (dispatcher->plans[index]) release_plan(dispatcher->plans[index]);
  }
  Py_DecRef(dispatcher->fallback);
  Py_DecRef(dispatcher->seed_states);
  Py_DecRef(dispatcher->seeds_type);
  Py_DecRef(dispatcher->suspensions);
  Py_TYPE(self)->tp_free(self);
}

static PyMethodDef dispatcher_methods[] = {
    {"remember", (PyCFunction)(void (*)(void))dispatcher_remember, METH_VARARGS | METH_KEYWORDS},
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
