// Reads and makes PyTorch's tensors, with no header and no link to PyTorch: the functions of its
// stable ABI are found at run time. What that ABI lacks, bridges/pytorch/native.py has looked up,
// and has checked against a real tensor.

#define TORCH_FUNCTIONS(X)                                                                     \
  X(aoti_torch_, get_dim, void*, int64_t*)                                                     \
  X(aoti_torch_, get_sizes, void*, int64_t**)                                                  \
  X(aoti_torch_, get_strides, void*, int64_t**)                                                \
  X(aoti_torch_, get_dtype, void*, int32_t*)                                                   \
  X(aoti_torch_, get_device_index, void*, int32_t*)                                            \
  X(aoti_torch_, get_storage_offset, void*, int64_t*)                                          \
  X(aoti_torch_, get_storage_size, void*, int64_t*)                                            \
  X(torch_, get_const_data_ptr, void*, void**)                                                 \
  X(torch_, get_mutable_data_ptr, void*, void**)                                               \
  X(aoti_torch_, empty_strided, int64_t, const npy_intp*, const int64_t*, int32_t, int32_t,    \
    int32_t, void**)                                                                           \
  X(aoti_torch_, delete_tensor_object, void*)                                                  \
  X(aoti_torch_, device_type_cpu, void)                                                        \
  X(aoti_torch_, device_type_cuda, void)

enum { TENSOR_DTYPES = 64, PLAIN_KEY_SETS = 4 };

// `c10::DataPtr`: a storage's memory, and how to free it.
typedef struct {
  void* data;
  void (*release)(void*);
  void* context;
} DataPtr;

static struct {
  // As native.py packs them.
  struct {
    uint64_t plain[PLAIN_KEY_SETS];  // the dispatch keys of tensors whose memory holds their values
    uint64_t inference_key;          // the one that a thread may toggle, and still run kernels
    uint64_t keys_at;                // this and the next count words into a `c10::TensorImpl`
    uint64_t storage_at;             // 0 if its memory cannot be replaced
    uint64_t data_at;                // words into a `c10::StorageImpl`
  } facts;
  PyTypeObject *tensor_type, *parameter_type;  // NULL until it is connected
  PyArray_Descr* dtypes[TENSOR_DTYPES];        // by PyTorch's number; NULL if kernels lack it
  PyObject *forward_level, *profiling, *current_stream, *increment_version, *frame_callback;
  PyObject* requires_grad;
  const OpgenThreads* threads;
  void* library;
  const char* thread_keys;
  PyObject* (*wrap)(void*);
  bool (*grad_mode)(void);
#define DECLARE_TORCH(prefix, name, ...) int32_t (*name)(__VA_ARGS__);
  TORCH_FUNCTIONS(DECLARE_TORCH)
} torch;

static PyObject* module_connect_torch(PyObject* module, PyObject* args) {
  PyObject *facts, *dtypes;
  PyTypeObject *tensor_type, *parameter_type;
  const char *path, *wrap;
  if (!PyArg_ParseTuple(args, "sssSKO!O!O!OOOOO", &path, &wrap, &torch.thread_keys, &facts,
                        &torch.threads, &PyDict_Type, &dtypes, &PyType_Type, &tensor_type,
                        &PyType_Type, &parameter_type, &torch.forward_level, &torch.profiling,
                        &torch.current_stream, &torch.increment_version, &torch.frame_callback) ||
      !(torch.requires_grad = PyUnicode_InternFromString("requires_grad"))) {
    return NULL;
  }
  Py_INCREF(args);  // for the life of the process
  memcpy(&torch.facts, PyBytes_AS_STRING(facts), sizeof torch.facts);
  void* library = torch.library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  bool found = library && dlsym(library, torch.thread_keys) &&
               (torch.wrap = dlsym(library, wrap)) &&
               (torch.grad_mode = dlsym(library, "aoti_torch_grad_mode_is_enabled"));
#define BIND_TORCH(prefix, name, ...) found = found && (torch.name = dlsym(library, #prefix #name));
  TORCH_FUNCTIONS(BIND_TORCH)
  PyObject *getter, *dtype;
  for (Py_ssize_t at = 0; found && PyDict_Next(dtypes, &at, &getter, &dtype);) {
    int32_t (*number)(void) = dlsym(library, PyUnicode_AsUTF8(getter));
    if (number && number() < TENSOR_DTYPES) torch.dtypes[number()] = (PyArray_Descr*)dtype;
  }
  if (found) torch.tensor_type = tensor_type, torch.parameter_type = parameter_type;
  return PyBool_FromLong(found);
}

// A tensor's object begins with an `at::Tensor`, whose address the stable ABI calls a handle.
static inline void* handle_of(PyObject* tensor) { return tensor + 1; }

static inline const uint64_t* words_of(void* handle) { return *(uint64_t**)handle; }

typedef struct {
  uint64_t keys;
  void* data;
  int32_t dtype, device;  // -1 is the CPU
  int64_t ndim, item_bytes, *sizes, *strides;
} Tensor;

// False for one that is not plain, has a dtype that kernels lack, or has lost some of its storage.
static inline bool read_tensor(PyObject* object, bool written, Tensor* tensor) {
  void* handle = handle_of(object);
  tensor->keys = words_of(handle)[torch.facts.keys_at];
  bool plain = false;
  for (int at = 0; at < PLAIN_KEY_SETS; at++) plain |= tensor->keys == torch.facts.plain[at];
  int64_t last, bytes;
  if (!plain || torch.get_dtype(handle, &tensor->dtype) || tensor->dtype >= TENSOR_DTYPES ||
      !torch.dtypes[tensor->dtype] || torch.get_dim(handle, &tensor->ndim) ||
      torch.get_sizes(handle, &tensor->sizes) || torch.get_strides(handle, &tensor->strides) ||
      torch.get_device_index(handle, &tensor->device) || torch.get_storage_offset(handle, &last) ||
      torch.get_storage_size(handle, &bytes)) {
    return false;
  }
  tensor->item_bytes = PyDataType_ELSIZE(torch.dtypes[tensor->dtype]);
  bool empty = false;
  for (int axis = 0; axis < tensor->ndim; axis++) {
    empty |= !tensor->sizes[axis];
    last += (tensor->sizes[axis] - 1) * tensor->strides[axis];
  }
  if (!empty && (last + 1) * tensor->item_bytes > bytes) return false;
  // A storage that is shared until it is written, as after a lazy clone, is copied only then.
  return !(written ? torch.get_mutable_data_ptr : torch.get_const_data_ptr)(handle, &tensor->data);
}

// 1 or 0, or -1 for an error.
static inline int requires_grad(PyObject* tensor) {
  PyObject* answer = PyObject_GetAttr(tensor, torch.requires_grad);
  Py_XDECREF(answer);
  return answer ? answer == Py_True : -1;
}

// What `function` returns, which is a bool or a small int. An error is left set.
static inline long ask(PyObject* function) {
  PyObject* answer = PyObject_CallNoArgs(function);
  long number = answer ? PyLong_AsLong(answer) : 0;
  Py_XDECREF(answer);
  return number;
}

// The dispatch keys that this thread has included, and those excluded, as changes from the default.
// Dispatch modes, `torch.func` and tracers include some. Autocast is on where it is not excluded.
static inline const uint64_t* thread_keys(void) {
  static _Thread_local const uint64_t* keys;
  return keys ? keys : (keys = dlsym(torch.library, torch.thread_keys));
}

static void release_to_spares(void* data) { recycling_free(NULL, data, 0); }

// Gives a new storage one of our spare blocks, in place of memory that has not been touched yet.
// The storage keeps PyTorch's allocator, from which a resize takes the next block.
static void recycle_into(void* handle, void** data) {
  int64_t bytes;
  if (!torch.facts.storage_at || torch.get_storage_size(handle, &bytes)) return;
  uint64_t* storage = (uint64_t*)words_of(handle)[torch.facts.storage_at];
  DataPtr* owner = (DataPtr*)(storage + torch.facts.data_at);
  void* block = owner->data == *data && owner->context == *data ? recycling_malloc(0, bytes) : NULL;
  if (!block) return;
  owner->release(owner->context);
  *owner = (DataPtr){*data = block, release_to_spares, block};
}

// An uninitialised tensor, from PyTorch's own allocator. If that fails, no error is set: the same
// call in Python raises PyTorch's own, such as `torch.OutOfMemoryError`.
static PyObject* new_tensor(const Allocation* layout, int32_t device, uint64_t* address) {
  int32_t dtype = 0;
  while (!torch.dtypes[dtype] || torch.dtypes[dtype]->type_num != layout->dtype->type_num) {
    if (++dtype == TENSOR_DTYPES) return NULL;
  }
  int64_t strides[NPY_MAXDIMS];
  int shift = __builtin_ctz(PyDataType_ELSIZE(layout->dtype));
  for (int axis = 0; axis < layout->ndim; axis++) strides[axis] = layout->strides[axis] >> shift;
  int32_t kind = device < 0 ? torch.device_type_cpu() : torch.device_type_cuda();
  void *handle, *data;
  if (torch.empty_strided(layout->ndim, layout->shape, strides, dtype, kind, device, &handle)) {
    return NULL;
  }
  torch.get_mutable_data_ptr(handle, &data);
  // The profiler counts only the memory of PyTorch's allocator.
  if (device < 0 && layout->recycled && !ask(torch.profiling)) recycle_into(handle, &data);
  *address = (uintptr_t)data;
  PyObject* tensor = torch.wrap(handle);
  torch.delete_tensor_object(handle);
  return tensor;
}
