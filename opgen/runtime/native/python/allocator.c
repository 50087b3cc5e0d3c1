// A NumPy memory handler (NEP 49) that keeps freed blocks for the next output.
// Page faults on a fresh block cost more than most kernels do.

#include <sys/mman.h>
#include <unistd.h>

enum {
  RECYCLED_FROM_BYTES = 256 << 10,
  HUGE_PAGE_BYTES = 2 << 20,
  // A load waits for an earlier store whose address is equal modulo this.
  ALIAS_PERIOD = 4096,
};

// The start of a mapping. Its data begin less than ALIAS_PERIOD bytes further on.
typedef struct Block {
  size_t length;
  size_t data_bytes;
  struct Block* newer;
  struct Block* older;
} Block;

static struct {
  pthread_mutex_t mutex;
  Block ring;  // `ring.older` is the newest block, and `ring.newer` the oldest
  size_t bytes;
  size_t limit;
} spares = {PTHREAD_MUTEX_INITIALIZER, {0, 0, &spares.ring, &spares.ring}, 0, 0};

static void lock_spares(void) { pthread_mutex_lock(&spares.mutex); }

static void unlock_spares(void) { pthread_mutex_unlock(&spares.mutex); }

static void unlink_spare(Block* block) {
  block->newer->older = block->older;
  block->older->newer = block->newer;
  spares.bytes -= block->length;
}

// Unmaps the oldest spares until at most `bytes` remain. The caller holds the lock.
static void trim_spares(size_t bytes) {
  while (spares.bytes > bytes) {
    Block* oldest = spares.ring.newer;
    unlink_spare(oldest);
    munmap(oldest, oldest->length);
  }
}

static void release_spares(void) {
  lock_spares();
  trim_spares(0);
  unlock_spares();
}

// Takes the newest spare that wastes little: it is the likeliest to be in the CPU's cache.
static Block* take_spare(size_t length) {
  Block* found = NULL;
  lock_spares();
  for (Block* block = spares.ring.older; block != &spares.ring; block = block->older) {
    if (block->length >= length && block->length - length <= length / 4) {
      unlink_spare(found = block);
      break;
    }
  }
  unlock_spares();
  return found;
}

static Block* map_block(size_t length) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE);
  length = (length + page - 1) / page * page;
  // Huge pages need an aligned start, so map more than enough and cut both ends off.
  size_t slack = length >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 0;
  char* start = mmap(NULL, length + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (start == MAP_FAILED) return NULL;
  if (slack) {
    size_t head = -(uintptr_t)start % HUGE_PAGE_BYTES;
    if (head) munmap(start, head);
    start += head;
    munmap(start + length, slack - head);
#ifdef MADV_HUGEPAGE
    madvise(start, length, MADV_HUGEPAGE);
#endif
  }
  Block* block = (Block*)start;
  block->length = length;
  return block;
}

static Block* block_of(void* data) {
  return (Block*)((uintptr_t)data / ALIAS_PERIOD * ALIAS_PERIOD);
}

// Successive blocks start at eight different multiples of 64, all well clear of the start of the
// page, which is where malloc puts large inputs.
static size_t next_offset(void) {
  static atomic_uint turn;
  return 1024 + 384 * (atomic_fetch_add(&turn, 3) % 8);
}

static void* recycling_malloc(void* context, size_t bytes) {
  if (bytes > SIZE_MAX / 2) return NULL;
  size_t length = bytes + ALIAS_PERIOD;
  Block* block = take_spare(length);
  if (!block) block = map_block(length);
  if (!block) {
    release_spares();
    block = map_block(length);
  }
  if (!block) return NULL;
  block->data_bytes = bytes;
  return (char*)block + next_offset();
}

static void recycling_free(void* context, void* data, size_t bytes) {
  if (!data) return;
  Block* block = block_of(data);
  if (block->length > spares.limit) {
    munmap(block, block->length);
    return;
  }
  lock_spares();
  block->newer = &spares.ring;
  block->older = spares.ring.older;
  block->older->newer = block;
  spares.ring.older = block;
  spares.bytes += block->length;
  trim_spares(spares.limit);
  unlock_spares();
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

// A child that kept the spares would make both processes copy them on the next write.
static void drop_spares_in_child(void) {
  trim_spares(0);
  unlock_spares();
}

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
