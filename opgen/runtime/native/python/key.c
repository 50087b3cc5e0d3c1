// Reads a call's arguments into operands and a key. The key holds all that a route may depend on:
// not the arrays' data or streams, nor the numbers that a plan takes as arguments. Each argument
// starts with a word that gives its kind and length, so no two calls read alike.

enum { MAX_KEY_WORDS = 256 };

// `Buffer.ALIGNMENT` in plan/terms.py. A plan for a GPU depends on which addresses are multiples.
enum { DEVICE_ALIGNMENT = 16 };

enum {
  KIND_NONE, KIND_BOOL, KIND_INT, KIND_TEXT, KIND_TUPLE, KIND_LIST, KIND_ARRAY, KIND_VIEW,
  KIND_ANY_INT, KIND_ANY_FLOAT, KIND_OUT, KIND_OVERLAP, KIND_TENSOR, KIND_SITUATION, KIND_TRACKED,
};

// Which numbers may change between calls, at one position: `Varying` in fast_path.py.
enum { VARYING_FLOATS, VARYING_NUMBERS, VARYING_SCALARS };

// The arguments that end every call.
enum { OUT_FROM_END = 3, BACKEND_FROM_END = 2, SEED_FROM_END = 1 };

// The fields of `View` in views.py.
enum {
  VIEW_ARRAY, VIEW_LIBRARY, VIEW_POINTER, VIEW_SHAPE, VIEW_STRIDES, VIEW_DTYPE, VIEW_WRITABLE,
  VIEW_DEVICE, VIEW_STREAM,
};

// What Python has lent to the extension, from fast_path.py.
static struct {
  PyObject* seed_states;
  PyObject* seeds_type;
  PyObject* suspensions;
  PyObject* view_type;
  PyObject* readers;
  PyObject* environment;
  PyObject* backend_setting;
  PyObject *get_tool, *profiler_id;  // of `sys.monitoring`, which Python has from 3.12 on
} shared;

// An argument, or an entry of `out=`.
typedef struct {
  int kind;
  Word value;  // a number, or an array's address
  // For an array only:
  PyObject* array;
  PyObject* view;  // of a device array; the reading owns it
  bool writable;
  void* stream;    // on a GPU; NULL if it is ready on all
  int device;      // of a tensor; -1 is the CPU
  int ndim;
  int64_t item_bytes;
  const uint64_t* axes;  // in the key: a size and a stride for each
} Operand;

typedef struct {
  size_t length;
  uint64_t words[MAX_KEY_WORDS];
  int count, view_count;
  int first_target;             // the operand of the first entry of `out=`
  const Operand* last_tensor;   // or NULL
  bool has_tensor_numbers;      // whether a tensor stands for an attribute
  void* context;  // that the driver named for any of the device arrays
  Operand operands[MAX_KEY_WORDS];
} Reading;

// Appends a heading, and returns room for `count` words after it, or NULL if the key is full.
static inline uint64_t* add_field(Reading* call, int kind, uint64_t detail, size_t count) {
  if (count >= MAX_KEY_WORDS - call->length) return NULL;
  uint64_t* heading = call->words + call->length;
  *heading = detail << 8 | kind;
  call->length += 1 + count;
  return heading + 1;
}

// Equal dtypes need not be one object, but for numbers the type and the byte order say it all.
static inline uint64_t* add_axes(Reading* call, Operand* operand, PyArray_Descr* dtype,
                                 bool aligned, size_t more) {
  uint64_t type = dtype->type_num;
  if (!PyTypeNum_ISNUMBER(type) && !PyTypeNum_ISUSERDEF(type)) return NULL;
  uint64_t detail = type << 32 | operand->ndim << 2 | PyArray_ISNBO(dtype->byteorder) << 1 | aligned;
  uint64_t* words = add_field(call, operand->kind, detail, 2 * operand->ndim + more);
  operand->item_bytes = PyDataType_ELSIZE(dtype);
  operand->axes = words;
  return words;
}

static inline bool add_array(Reading* call, Operand* operand, PyArrayObject* array) {
  operand->kind = KIND_ARRAY;
  operand->array = (PyObject*)array;
  operand->value.bits = (uintptr_t)PyArray_DATA(array);
  operand->writable = PyArray_ISWRITEABLE(array);
  operand->ndim = PyArray_NDIM(array);
  uint64_t* words = add_axes(call, operand, PyArray_DESCR(array), PyArray_ISALIGNED(array), 0);
  for (int axis = 0; words && axis < operand->ndim; axis++) {
    words[2 * axis] = PyArray_DIM(array, axis);
    words[2 * axis + 1] = PyArray_STRIDE(array, axis);
  }
  return words;
}

// Takes over the reference to `view`.
static bool add_view(Reading* call, Operand* operand, PyObject* view) {
  PyObject* const* fields = PySequence_Fast_ITEMS(view);
  PyObject *shape = fields[VIEW_SHAPE], *strides = fields[VIEW_STRIDES];
  call->view_count++;
  *operand = (Operand){KIND_VIEW, {PyLong_AsUnsignedLongLongMask(fields[VIEW_POINTER])},
                       fields[VIEW_ARRAY], view, fields[VIEW_WRITABLE] == Py_True};
  if (fields[VIEW_STREAM] != Py_None) operand->stream = PyLong_AsVoidPtr(fields[VIEW_STREAM]);
  if (!PyTuple_Check(shape) || !PyTuple_Check(strides) || !PyArray_DescrCheck(fields[VIEW_DTYPE]) ||
      PyTuple_GET_SIZE(shape) != PyTuple_GET_SIZE(strides)) {
    return false;
  }
  int ndim = operand->ndim = (int)PyTuple_GET_SIZE(shape), ordinal = -1;
  bool aligned = operand->value.bits % DEVICE_ALIGNMENT == 0;
  uint64_t* words = add_axes(call, operand, (PyArray_Descr*)fields[VIEW_DTYPE], aligned, 2);
  if (!words) return false;
  bool empty = false;
  for (int axis = 0; axis < ndim; axis++) {
    empty |= !(words[2 * axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape, axis)));
    words[2 * axis + 1] = PyLong_AsLongLong(PyTuple_GET_ITEM(strides, axis));
  }
  if (fields[VIEW_DEVICE] != Py_None) {
    ordinal = (int)PyLong_AsLong(fields[VIEW_DEVICE]);
  } else if (!empty) {
    void* context = NULL;
    if (!locate(operand->value.bits, &ordinal, &context)) return false;
    if (context && call->context && context != call->context) return false;
    if (context) call->context = context;
  }
  words[2 * ndim] = ordinal;
  words[2 * ndim + 1] = (uintptr_t)fields[VIEW_LIBRARY];  // which lasts as long as the process
  return !PyErr_Occurred();
}

// Whole words are stored, since a load of several smaller stores has to wait for them.
static inline bool add_text(Reading* call, const char* text, size_t size) {
  uint64_t *words = add_field(call, KIND_TEXT, size, size / 8 + 1), rest = 0;
  if (!words) return false;
  for (; size >= 8; size -= 8, text += 8) memcpy(words++, text, 8);
  while (size > 0) rest = rest << 8 | (uint8_t)text[--size];
  *words = rest;
  return true;
}

static inline bool read_int(PyObject* value, uint64_t* word) {
  int overflow = 1;
  if (PyLong_CheckExact(value)) *word = PyLong_AsLongLongAndOverflow(value, &overflow);
  return !overflow;
}

static bool add_ints(Reading* call, int kind, PyObject* const* items, size_t count) {
  uint64_t* words = add_field(call, kind, count, count);
  for (size_t index = 0; words && index < count; index++) {
    if (!read_int(items[index], words + index)) return false;
  }
  return words;
}

static inline bool add_number(Reading* call, Operand* operand, int kind, Word value) {
  operand->kind = kind;
  operand->value = value;
  return add_field(call, kind, 0, 0);
}

// A 0-d CPU tensor in an attribute's place has the key of the number that it holds.
static bool add_tensor_number(Reading* call, Operand* operand, PyObject* value, const Tensor* it) {
  if (it->ndim || it->device >= 0 || requires_grad(value)) return false;
  call->has_tensor_numbers = true;
  union { float single; int32_t narrow; Word word; } item;
  memcpy(&item, it->data, it->item_bytes);
  int type = torch.dtypes[it->dtype]->type_num;
  if (type == NPY_FLOAT32) item.word.real = item.single;
  if (type == NPY_INT32) item.word.integer = item.narrow;
  bool real = type == NPY_FLOAT32 || type == NPY_FLOAT64;
  return (real || type == NPY_INT32 || type == NPY_INT64) &&
         add_number(call, operand, real ? KIND_ANY_FLOAT : KIND_ANY_INT, item.word);
}

static bool find_stream(Operand* tensor, const Operand* earlier) {
  if (earlier && earlier->device == tensor->device) {
    tensor->stream = earlier->stream;
    return true;
  }
  PyObject* stream = PyObject_CallFunction(torch.current_stream, "i", tensor->device);
  if (!stream) return false;
  if (!(tensor->stream = PyLong_AsVoidPtr(stream))) tensor->stream = LEGACY_STREAM;
  Py_DECREF(stream);
  return !PyErr_Occurred();
}

static inline bool add_tensor(Reading* call, Operand* operand, PyObject* value, int varying) {
  Tensor it;
  if (!read_tensor(value, call->count > call->first_target, &it)) return false;
  if (varying == VARYING_SCALARS) return add_tensor_number(call, operand, value, &it);
  *operand = (Operand){KIND_TENSOR, {(uintptr_t)it.data}, value, NULL, true, NULL, it.device,
                       it.ndim, it.item_bytes};
  bool aligned = !(operand->value.bits & ((it.device < 0 ? it.item_bytes : DEVICE_ALIGNMENT) - 1));
  uint64_t detail = (uint64_t)(it.device + 1) << 32 | it.dtype << 24 | it.ndim << 2 |
                    (Py_TYPE(value) == torch.tensor_type) << 1 | aligned;
  uint64_t* words = add_field(call, KIND_TENSOR, detail, 2 * it.ndim + 1);
  if (!words || (it.device >= 0 && !find_stream(operand, call->last_tensor))) return false;
  for (int axis = 0; axis < it.ndim; axis++) {
    words[2 * axis] = it.sizes[axis];
    words[2 * axis + 1] = it.strides[axis] * it.item_bytes;
  }
  words[2 * it.ndim] = it.keys;
  operand->axes = words;
  call->last_tensor = operand;
  return true;
}

static bool add_unusual(Reading* call, Operand* operand, PyObject* value, int varying) {
  PyTypeObject* type = Py_TYPE(value);
  if (type == torch.tensor_type || type == torch.parameter_type) {
    return add_tensor(call, operand, value, varying);
  }
  if (type == &PyUnicode_Type) {
    Py_ssize_t size;
    const char* text = PyUnicode_AsUTF8AndSize(value, &size);
    return text && add_text(call, text, size);
  }
  if (type == &PyTuple_Type || type == &PyList_Type) {
    int kind = type == &PyTuple_Type ? KIND_TUPLE : KIND_LIST;
    return add_ints(call, kind, PySequence_Fast_ITEMS(value), PySequence_Fast_GET_SIZE(value));
  }
  if (varying == VARYING_SCALARS) {
    if (type == &PyDoubleArrType_Type || type == &PyFloatArrType_Type) {
      return add_number(call, operand, KIND_ANY_FLOAT, (Word){.real = PyFloat_AsDouble(value)});
    }
    if (type == &PyLongArrType_Type) {
      return add_number(call, operand, KIND_ANY_INT, (Word){PyArrayScalar_VAL(value, Long)});
    }
  }
  if ((PyObject*)type == shared.view_type) return add_view(call, operand, Py_NewRef(value));
  PyObject* reader = PyDict_GetItemWithError(shared.readers, (PyObject*)type);
  PyObject* view = reader ? PyObject_CallOneArg(reader, value) : NULL;
  if (view && (PyObject*)Py_TYPE(view) == shared.view_type) return add_view(call, operand, view);
  Py_DecRef(view);
  return false;
}

static inline bool add_operand(Reading* call, PyObject* value, int varying) {
  if (call->count == MAX_KEY_WORDS) return false;
  Operand* operand = call->operands + call->count++;
  PyTypeObject* type = Py_TYPE(value);
  if (type == &PyArray_Type) return add_array(call, operand, (PyArrayObject*)value);
  operand->kind = KIND_NONE;
  if (value == Py_None) return add_field(call, KIND_NONE, 0, 0);
  if (type == &PyFloat_Type) {
    return add_number(call, operand, KIND_ANY_FLOAT, (Word){.real = PyFloat_AS_DOUBLE(value)});
  }
  if (type == &PyBool_Type) return add_field(call, KIND_BOOL, value == Py_True, 0);
  if (type != &PyLong_Type) return add_unusual(call, operand, value, varying);
  if (varying == VARYING_FLOATS) return add_ints(call, KIND_INT, &value, 1);
  Word number;
  return read_int(value, &number.bits) && add_number(call, operand, KIND_ANY_INT, number);
}

static inline bool is_array(const Operand* operand) {
  return operand->kind == KIND_ARRAY || operand->kind == KIND_VIEW || operand->kind == KIND_TENSOR;
}

typedef struct {
  uint64_t first, end;
} Extent;

static Extent extent_of(const Operand* array) {
  Extent extent = {array->value.bits, array->value.bits + array->item_bytes};
  for (int axis = 0; axis < array->ndim; axis++) {
    if (array->axes[2 * axis] == 0) return (Extent){0, 0};
    int64_t reach = (array->axes[2 * axis] - 1) * array->axes[2 * axis + 1];
    *(reach < 0 ? &extent.first : &extent.end) += reach;
  }
  return extent;
}

// Appends an entry of `out=`, and which of the arrays before it start where it does. With shapes
// and strides, that tells all about how they overlap. An overlap of any other kind has no key.
static bool add_target(Reading* call, PyObject* value) {
  if (!add_operand(call, value, VARYING_FLOATS)) return false;
  if (value == Py_None) return true;
  const Operand* target = call->operands + call->count - 1;
  if (!is_array(target) || !target->writable) return false;
  Extent written = extent_of(target);
  for (const Operand* other = call->operands; other < target; other++) {
    if (!is_array(other)) continue;
    Extent extent = extent_of(other);
    if (extent.end <= written.first || written.end <= extent.first) continue;
    if (other->value.bits != target->value.bits) return false;
    if (!add_field(call, KIND_OVERLAP, other - call->operands, 0)) return false;
  }
  return true;
}

// The multiplier is odd and dense, so the top bits depend on all the words.
static uint64_t hash_of(const Reading* call) {
  uint64_t hash = 0;
  for (size_t index = 0; index < call->length; index++) {
    hash = ((hash << 5 | hash >> 59) ^ call->words[index]) * 0x517CC1B727220A95;
  }
  return hash;
}

// Returns whether the call has a key. If not, a reader of arrays may have raised an error.
// The operands are the arguments before `out=`, and then its entries. `varying` has a byte for
// each of the first arguments. Whatever the outcome, the caller must `release_reading`.
static bool read_call(Reading* call, PyObject* const* args, Py_ssize_t count, PyObject* varying) {
  call->length = call->count = call->view_count = 0;
  call->context = NULL;
  call->last_tensor = NULL;
  call->has_tensor_numbers = false;
  Py_ssize_t out_at = call->first_target = count - OUT_FROM_END;
  Py_ssize_t described = PyBytes_GET_SIZE(varying);
  if (out_at < 0) return false;
  for (Py_ssize_t index = 0; index < out_at; index++) {
    int role = index < described ? PyBytes_AS_STRING(varying)[index] : VARYING_FLOATS;
    if (!add_operand(call, args[index], role)) return false;
  }
  PyObject *out = args[out_at], *backend = args[count - BACKEND_FROM_END];
  if (out != Py_None) {
    bool several = PyTuple_CheckExact(out);
    Py_ssize_t targets = several ? PyTuple_GET_SIZE(out) : 1;
    if (!add_field(call, KIND_OUT, targets << 1 | several, 0)) return false;
    for (Py_ssize_t index = 0; index < targets; index++) {
      if (!add_target(call, several ? PyTuple_GET_ITEM(out, index) : out)) return false;
    }
  }
  if (!add_operand(call, backend, VARYING_FLOATS)) return false;
  PyObject* setting = NULL;
  if (backend == Py_None) {
    setting = PyDict_GetItemWithError(shared.environment, shared.backend_setting);
  }
  return !setting || add_text(call, PyBytes_AS_STRING(setting), PyBytes_GET_SIZE(setting));
}

// Adds all else that decides what the bridge does with a call on tensors, or returns false if
// something must see the call. `settings` is None, or returns more that the route depends on.
static bool add_situation(Reading* call, PyObject* seed, PyObject* settings) {
  if (!call->last_tensor && !call->has_tensor_numbers) return true;
  const uint64_t* keys = thread_keys();
  if (keys[0] & ~torch.facts.inference_key || ask(torch.forward_level) >= 0) return false;
  bool records = torch.grad_mode();
  int flags = ask(torch.profiling) << 3 | (seed == Py_None) << 2 | records << 1 | (keys[0] != 0);
  uint64_t* words = add_field(call, KIND_SITUATION, flags, 2);
  if (!words || PyErr_Occurred()) return false;
  PyObject* more = settings == Py_None ? NULL : PyObject_CallNoArgs(settings);
  words[0] = keys[1];
  words[1] = more ? PyObject_Hash(more) : 0;
  Py_XDECREF(more);
  for (int at = 0; records && at < call->count && !PyErr_Occurred(); at++) {
    const Operand* operand = call->operands + at;
    if (operand->kind != KIND_TENSOR || !requires_grad(operand->array)) continue;
    if (!add_field(call, KIND_TRACKED, at, 0)) return false;
  }
  return !PyErr_Occurred();
}

static inline void release_reading(Reading* call) {
  for (int index = 0; call->view_count && index < call->count; index++) {
    if (call->operands[index].kind == KIND_VIEW) Py_DECREF(call->operands[index].view);
  }
}
