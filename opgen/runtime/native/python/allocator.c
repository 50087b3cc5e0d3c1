// Allocates results. Large ones get the blocks of spares.c, through a NumPy memory handler (NEP 49).

enum { RECYCLED_FROM_BYTES = 256 << 10 };

static Block* block_of(void* data) {
  return (Block*)((uintptr_t)data / ALIAS_PERIOD * ALIAS_PERIOD);
}

// A kernel stalls if its result lies a little after an input, modulo ALIAS_PERIOD. So all results
// start at one place, a little before the start of a page, which is where malloc puts large inputs.
enum { DATA_OFFSET = ALIAS_PERIOD - 384 };

static void* recycling_malloc(void* context, size_t bytes) {
  if (bytes > SIZE_MAX / 2) return NULL;
  Block* block = take_block(bytes + ALIAS_PERIOD);
  if (!block) return NULL;
  block->data_bytes = bytes;
  return (char*)block + DATA_OFFSET;
}

static void recycling_free(void* context, void* data, size_t bytes) {
  if (data) give_block(block_of(data));
}

static void* recycling_calloc(void* context, size_t count, size_t size) {
  size_t bytes;
  if (__builtin_mul_overflow(count, size, &bytes)) return NULL;
  void* data = recycling_malloc(context, bytes);
  return data ? memset(data, 0, bytes) : NULL;
}

static void* recycling_realloc(void* context, void* data, size_t bytes) {
  void* moved = recycling_malloc(context, bytes);
  if (moved && data) {
    size_t old_bytes = block_of(data)->data_bytes;
    memcpy(moved, data, old_bytes < bytes ? old_bytes : bytes);
    recycling_free(context, data, old_bytes);
  }
  return moved;
}

static PyDataMem_Handler recycling_handler = {
    "opgen", 1, {NULL, recycling_malloc, recycling_calloc, recycling_realloc, recycling_free}};

static PyObject* recycling_capsule;

static bool init_allocator(void) {
  if (recycling_capsule) return true;
  recycling_capsule = PyCapsule_New(&recycling_handler, "mem_handler", NULL);
  if (!recycling_capsule) return false;
  pthread_atfork(lock_spares, unlock_spares, drop_spares_in_child);
  return true;
}

// A `Layout` of views.py, which lends its dtype.
typedef struct {
  PyArray_Descr* dtype;
  int ndim;
  bool recycled;
  bool in_order;  // as NumPy lays out an array by default, which it makes faster if told no strides
  npy_intp shape[NPY_MAXDIMS];
  npy_intp strides[NPY_MAXDIMS];
} Allocation;

static bool read_layout(PyObject* layout, Allocation* allocation) {
  PyObject *shape, *strides;
  double bytes;
  if (!PyArg_ParseTuple(layout, "OO!Od", &shape, &PyArrayDescr_Type, &allocation->dtype, &strides,
                        &bytes)) {
    return false;
  }
  allocation->recycled = bytes >= RECYCLED_FROM_BYTES;
  allocation->ndim = PyArray_IntpFromSequence(shape, allocation->shape, NPY_MAXDIMS);
  if (allocation->ndim < 0 ||
      PyArray_IntpFromSequence(strides, allocation->strides, NPY_MAXDIMS) < 0) {
    return false;
  }
  size_t step = PyDataType_ELSIZE(allocation->dtype);
  allocation->in_order = bytes > 0;
  for (int axis = allocation->ndim - 1; axis >= 0; step *= allocation->shape[axis--]) {
    allocation->in_order &= (size_t)allocation->strides[axis] == step;
  }
  return true;
}

static PyObject* new_array(const Allocation* allocation) {
  Py_INCREF(allocation->dtype);
  return PyArray_NewFromDescr(&PyArray_Type, allocation->dtype, allocation->ndim, allocation->shape,
                              allocation->in_order ? NULL : allocation->strides, NULL, 0, NULL);
}

// Returns an uninitialised array that owns its data. The handler is ours for this one array.
static PyObject* allocate(const Allocation* allocation) {
  if (!allocation->recycled) return new_array(allocation);
  PyObject* usual = PyDataMem_SetHandler(recycling_capsule);
  if (!usual) return NULL;
  PyObject* array = new_array(allocation);

  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyObject* ours = PyDataMem_SetHandler(usual);
  Py_DECREF(usual);
  if (ours) {
    Py_DECREF(ours);
  } else {
    Py_CLEAR(array);
  }
  if (type) PyErr_Restore(type, error, traceback);
  return array;
}
