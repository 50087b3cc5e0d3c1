// Runner: allocates a call's buffers and runs its program. `make_runner` in native.py has checked
// what the constructor is given.

typedef struct {
  PyObject_HEAD
  Py_ssize_t buffer_count;
  Py_ssize_t value_count;  // how many of a call's values the program reads
  Allocation* allocations;
  PyObject* program;
  int releases_gil;
} Runner;

static void release_arrays(PyObject** arrays, Py_ssize_t count) {
  for (Py_ssize_t index = 0; index < count; index++) Py_DecRef(arrays[index]);
}

// `arrays` holds an owned reference or NULL for each buffer, before and after, even on failure.
// `slots` has room for the buffers' addresses, followed by the values.
static bool execute(const Runner* runner, PyObject** arrays, uint64_t* slots) {
  for (Py_ssize_t index = 0; index < runner->buffer_count; index++) {
    const Allocation* allocation = &runner->allocations[index];
    if (!arrays[index] && allocation->dtype && !(arrays[index] = allocate(allocation))) {
      return false;
    }
    slots[index] = arrays[index] ? (uintptr_t)PyArray_DATA((PyArrayObject*)arrays[index]) : 0;
  }
  const char* program = PyBytes_AS_STRING(runner->program);
  Py_ssize_t bytes = PyBytes_GET_SIZE(runner->program);
  PyThreadState* thread = runner->releases_gil ? PyEval_SaveThread() : NULL;
  int status = opgen_run(program, bytes, slots);
  if (thread) PyEval_RestoreThread(thread);
  if (status != 0) PyErr_NoMemory();
  return status == 0;
}

// Reads the first `count` ints of a sequence, modulo 2^64.
static bool read_words(PyObject* sequence, Py_ssize_t count, uint64_t* words) {
  for (Py_ssize_t index = 0; index < count; index++) {
    PyObject* item = PySequence_GetItem(sequence, index);
    if (!item) return false;
    words[index] = PyLong_AsUnsignedLongLongMask(item);
    Py_DecRef(item);
    if (words[index] == UINT64_MAX && PyErr_Occurred()) return false;
  }
  return true;
}

static bool check_counts(const Runner* runner, PyObject* buffers, PyObject* values) {
  Py_ssize_t buffer_count = PySequence_Size(buffers);
  Py_ssize_t value_count = buffer_count < 0 ? -1 : PySequence_Size(values);
  if (value_count < 0) return false;
  if (buffer_count == runner->buffer_count && value_count >= runner->value_count) return true;
  PyErr_Format(PyExc_ValueError, "expected %zd buffers and at least %zd values",
               runner->buffer_count, runner->value_count);
  return false;
}

static PyObject* runner_call(PyObject* self, PyObject* args, PyObject* keywords) {
  static char* names[] = {"arrays", "values", NULL};
  const Runner* runner = (Runner*)self;
  Py_ssize_t count = runner->buffer_count;
  PyObject *given, *values;
  uint64_t slots[count + runner->value_count + 1];
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "OO", names, &given, &values) ||
      !check_counts(runner, given, values) ||
      !read_words(values, runner->value_count, slots + count)) {
    return NULL;
  }

  PyObject* result = NULL;
  PyObject* arrays[count + 1];
  memset(arrays, 0, sizeof arrays);
  for (Py_ssize_t index = 0; index < count; index++) {
    if (!(arrays[index] = PySequence_GetItem(given, index))) goto done;
    if (arrays[index] == Py_None) {
      Py_CLEAR(arrays[index]);
    } else if (!PyArray_Check(arrays[index])) {
      PyErr_SetString(PyExc_TypeError, "a buffer must be a NumPy array or None");
      goto done;
    }
  }
  if (execute(runner, arrays, slots) && (result = PyList_New(count))) {
    for (Py_ssize_t index = 0; index < count; index++) {
      PyList_SET_ITEM(result, index, Py_NewRef(arrays[index] ? arrays[index] : Py_None));
    }
  }
done:
  release_arrays(arrays, count);
  return result;
}

// Reads (shape, dtype, strides, bytes).
static bool read_allocation(PyObject* description, Allocation* allocation) {
  PyObject *shape, *dtype, *strides;
  double bytes;
  if (!PyArg_ParseTuple(description, "OO!Od", &shape, &PyArrayDescr_Type, &dtype, &strides,
                        &bytes)) {
    return false;
  }
  allocation->ndim = PyArray_IntpFromSequence(shape, allocation->shape, NPY_MAXDIMS);
  if (allocation->ndim < 0) return false;
  if (PyArray_IntpFromSequence(strides, allocation->strides, NPY_MAXDIMS) < 0) return false;
  allocation->recycled = bytes >= RECYCLED_FROM_BYTES;
  allocation->dtype = (PyArray_Descr*)Py_NewRef(dtype);
  return true;
}

static PyObject* runner_new(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  PyObject *descriptions, *program;
  Py_ssize_t value_count;
  int releases_gil;
  if (!PyArg_ParseTuple(args, "O!Snp", &PyTuple_Type, &descriptions, &program, &value_count,
                        &releases_gil)) {
    return NULL;
  }
  Runner* runner = (Runner*)type->tp_alloc(type, 0);
  if (!runner) return NULL;
  runner->program = Py_NewRef(program);
  runner->value_count = value_count;
  runner->releases_gil = releases_gil;
  runner->allocations = PyMem_Calloc(PyTuple_GET_SIZE(descriptions), sizeof(Allocation));
  if (!runner->allocations) {
    Py_DECREF(runner);
    return PyErr_NoMemory();
  }
  runner->buffer_count = PyTuple_GET_SIZE(descriptions);
  for (Py_ssize_t index = 0; index < runner->buffer_count; index++) {
    PyObject* description = PyTuple_GET_ITEM(descriptions, index);
    if (description != Py_None && !read_allocation(description, &runner->allocations[index])) {
      Py_DECREF(runner);
      return NULL;
    }
  }
  return (PyObject*)runner;
}

static void runner_dealloc(PyObject* self) {
  Runner* runner = (Runner*)self;
  for (Py_ssize_t index = 0; index < runner->buffer_count; index++) {
    Py_DecRef((PyObject*)runner->allocations[index].dtype);
  }
  PyMem_Free(runner->allocations);
  Py_DecRef(runner->program);
  Py_TYPE(self)->tp_free(self);
}

static PyTypeObject RunnerType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "opgen.Runner",
    .tp_basicsize = sizeof(Runner),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = runner_new,
    .tp_dealloc = runner_dealloc,
    .tp_call = runner_call,
};
