// A call's key: everything about its arguments, but their data, that a plan may depend on.
// Each argument starts with a word that gives its kind and length, so no two calls read alike.

enum { MAX_KEY_WORDS = 256 };

enum {
  KIND_NONE, KIND_BOOL, KIND_INT, KIND_FLOAT, KIND_TEXT, KIND_TUPLE, KIND_LIST, KIND_ARRAY,
  KIND_OUT, KIND_OVERLAP,
};

// The arguments that end every call.
enum { OUT_FROM_END = 3, BACKEND_FROM_END = 2, SEED_FROM_END = 1 };

typedef struct {
  size_t length;
  uint64_t hash;
  uint64_t words[MAX_KEY_WORDS];
} Key;

// Appends a heading, and returns room for `count` words after it, or NULL if the key is full.
static inline uint64_t* add_field(Key* key, int kind, uint64_t detail, size_t count) {
  if (count >= MAX_KEY_WORDS - key->length) return NULL;
  uint64_t* heading = key->words + key->length;
  *heading = detail << 8 | kind;
  key->length += 1 + count;
  return heading + 1;
}

static inline bool add_array(Key* key, PyArrayObject* array) {
  // Equal dtypes need not be one object, but for numbers the type and the byte order say it all.
  uint64_t type = PyArray_TYPE(array);
  if (!PyTypeNum_ISNUMBER(type) && !PyTypeNum_ISUSERDEF(type)) return false;
  int ndim = PyArray_NDIM(array);
  uint64_t detail =
      type << 16 | ndim << 2 | PyArray_ISNOTSWAPPED(array) << 1 | PyArray_ISALIGNED(array);
  uint64_t* words = add_field(key, KIND_ARRAY, detail, 2 * ndim);
  if (!words) return false;
  for (int axis = 0; axis < ndim; axis++) {
    words[2 * axis] = PyArray_DIM(array, axis);
    words[2 * axis + 1] = PyArray_STRIDE(array, axis);
  }
  return true;
}

static bool add_bytes(Key* key, int kind, const void* bytes, size_t size) {
  size_t count = (size + 7) / 8;
  uint64_t* words = add_field(key, kind, size, count);
  if (!words) return false;
  if (count) words[count - 1] = 0;
  memcpy(words, bytes, size);
  return true;
}

static bool add_ints(Key* key, int kind, PyObject* const* items, size_t count) {
  uint64_t* words = add_field(key, kind, count, count);
  if (!words) return false;
  for (size_t index = 0; index < count; index++) {
    if (!PyLong_CheckExact(items[index])) return false;
    int overflow;
    words[index] = PyLong_AsLongLongAndOverflow(items[index], &overflow);
    if (overflow) return false;
  }
  return true;
}

static inline bool add_argument(Key* key, PyObject* value) {
  PyTypeObject* type = Py_TYPE(value);
  if (type == &PyArray_Type) return add_array(key, (PyArrayObject*)value);
  if (value == Py_None) return add_field(key, KIND_NONE, 0, 0);
  if (type == &PyBool_Type) return add_field(key, KIND_BOOL, value == Py_True, 0);
  if (type == &PyLong_Type) return add_ints(key, KIND_INT, &value, 1);
  if (type == &PyFloat_Type) {
    // By its bits, so that -0.0 differs from 0.0 and a NaN equals itself.
    double number = PyFloat_AS_DOUBLE(value);
    return add_bytes(key, KIND_FLOAT, &number, sizeof number);
  }
  if (type == &PyUnicode_Type) {
    Py_ssize_t size;
    const char* text = PyUnicode_AsUTF8AndSize(value, &size);
    if (!text) PyErr_Clear();
    return text && add_bytes(key, KIND_TEXT, text, size);
  }
  if (type == &PyTuple_Type || type == &PyList_Type) {
    int kind = type == &PyTuple_Type ? KIND_TUPLE : KIND_LIST;
    return add_ints(key, kind, PySequence_Fast_ITEMS(value), PySequence_Fast_GET_SIZE(value));
  }
  return false;
}

// The entries of `out=`, which is a tuple or a single one.
static inline PyObject* const* targets_of(PyObject* const* out, Py_ssize_t* count) {
  *count = PyTuple_CheckExact(*out) ? PyTuple_GET_SIZE(*out) : 1;
  return PyTuple_CheckExact(*out) ? PySequence_Fast_ITEMS(*out) : out;
}

typedef struct {
  uintptr_t first, end;
} Extent;

static Extent extent_of(PyArrayObject* array) {
  uintptr_t data = (uintptr_t)PyArray_DATA(array);
  Extent extent = {data, data + PyArray_ITEMSIZE(array)};
  for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
    if (PyArray_DIM(array, axis) == 0) return (Extent){0, 0};
    npy_intp reach = (PyArray_DIM(array, axis) - 1) * PyArray_STRIDE(array, axis);
    *(reach < 0 ? &extent.first : &extent.end) += reach;
  }
  return extent;
}

// Appends which of `others` start where `target` does. With shapes and strides, that tells all
// about how they overlap. An overlap of any other kind has no key.
static bool add_overlaps(Key* key, PyArrayObject* target, PyObject* const* others,
                         Py_ssize_t count) {
  Extent written = extent_of(target);
  for (Py_ssize_t index = 0; index < count; index++) {
    if (!PyArray_CheckExact(others[index])) continue;
    PyArrayObject* other = (PyArrayObject*)others[index];
    Extent extent = extent_of(other);
    if (extent.end <= written.first || written.end <= extent.first) continue;
    if (PyArray_DATA(other) != PyArray_DATA(target)) return false;
    if (!add_field(key, KIND_OVERLAP, index, 0)) return false;
  }
  return add_field(key, KIND_NONE, 0, 0);
}

static bool add_targets(Key* key, PyObject* const* args, Py_ssize_t out_at) {
  Py_ssize_t count;
  PyObject* const* targets = targets_of(args + out_at, &count);
  if (!add_field(key, KIND_OUT, count << 1 | PyTuple_CheckExact(args[out_at]), 0)) return false;
  for (Py_ssize_t index = 0; index < count; index++) {
    if (!add_argument(key, targets[index])) return false;
    if (targets[index] == Py_None) continue;
    PyArrayObject* target = (PyArrayObject*)targets[index];
    if (!PyArray_CheckExact(targets[index]) || !PyArray_ISWRITEABLE(target) ||
        !add_overlaps(key, target, args, out_at) || !add_overlaps(key, target, targets, index)) {
      return false;
    }
  }
  return true;
}

// Returns whether the call has a key. It raises nothing and runs no Python code.
static bool make_key(Key* key, PyObject* const* args, Py_ssize_t count) {
  Py_ssize_t out_at = count - OUT_FROM_END;
  if (out_at < 0) return false;
  key->length = 0;
  for (Py_ssize_t index = 0; index < out_at; index++) {
    if (!add_argument(key, args[index])) return false;
  }
  if (args[out_at] != Py_None && !add_targets(key, args, out_at)) return false;
  PyObject* backend = args[count - BACKEND_FROM_END];
  if (!add_argument(key, backend)) return false;
  const char* setting = backend == Py_None ? getenv("OPGEN_BACKEND") : NULL;
  if (setting && !add_bytes(key, KIND_TEXT, setting, strlen(setting))) return false;

  // The multiplier is odd and dense, so the top bits depend on every word.
  uint64_t hash = count;
  for (size_t index = 0; index < key->length; index++) {
    hash = ((hash << 5 | hash >> 59) ^ key->words[index]) * 0x517CC1B727220A95;
  }
  key->hash = hash;
  return true;
}
