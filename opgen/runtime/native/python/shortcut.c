// Calls of an op's public function that skip its frame. That function only passes its arguments on
// to the dispatcher in order, so this does the same. Python 3.11 runs the frame all the same where
// the caller is a Python function, which costs little there.

// The fields of `Shortcut` in fast_path.py.
enum {
  SHORTCUT_DISPATCHER, SHORTCUT_NAMES, SHORTCUT_DEFAULTS, SHORTCUT_POSITIONAL, SHORTCUT_MARKER,
  SHORTCUT_CODE, SHORTCUT_GIVEN_DEFAULTS, SHORTCUT_GIVEN_KEYWORD_DEFAULTS, SHORTCUT_FIELDS,
};

static PyObject* shortcut_attribute;
static vectorcallfunc run_frame;

// NULL if the function has been altered since.
static inline PyObject* const* shortcut_of(PyFunctionObject* function) {
  PyObject* found = PyDict_GetItemWithError(function->func_dict, shortcut_attribute);
  if (!found || !PyTuple_Check(found) || PyTuple_GET_SIZE(found) != SHORTCUT_FIELDS) return NULL;
  PyObject* const* fields = ((PyTupleObject*)found)->ob_item;
  bool same = fields[SHORTCUT_CODE] == function->func_code &&
              fields[SHORTCUT_GIVEN_DEFAULTS] == (function->func_defaults ?: Py_None) &&
              fields[SHORTCUT_GIVEN_KEYWORD_DEFAULTS] == function->func_kwdefaults;
  return same ? fields : NULL;
}

// The place of a keyword among the names from `first` on, or -1. Most are interned, as those are.
static inline Py_ssize_t place_of(PyObject* keyword, PyObject* names, Py_ssize_t first) {
  bool interned = PyUnicode_CheckExact(keyword) && PyUnicode_CHECK_INTERNED(keyword);
  for (Py_ssize_t at = first; at < PyTuple_GET_SIZE(names); at++) {
    PyObject* name = PyTuple_GET_ITEM(names, at);
    if (name == keyword) return at;
    if (interned || name == Py_None || !PyUnicode_CheckExact(keyword)) continue;
    if (PyUnicode_GET_LENGTH(name) != PyUnicode_GET_LENGTH(keyword)) continue;
    if (PyUnicode_Compare(name, keyword) == 0) return at;
  }
  return -1;
}

// Returns false if only the frame can bind these arguments, or say what is wrong with them.
static inline bool bind_arguments(PyObject* const* shortcut, PyObject* const* args, Py_ssize_t given,
                                  PyObject* keywords, PyObject** bound) {
  PyObject* defaults = shortcut[SHORTCUT_DEFAULTS];
  Py_ssize_t count = PyTuple_GET_SIZE(defaults);
  if (given > PyTuple_GET_SIZE(shortcut[SHORTCUT_POSITIONAL])) return false;
  for (Py_ssize_t at = 0; at < count; at++) {
    bound[at] = at < given ? args[at] : PyTuple_GET_ITEM(defaults, at);
  }
  for (Py_ssize_t index = 0; keywords && index < PyTuple_GET_SIZE(keywords); index++) {
    Py_ssize_t at = place_of(PyTuple_GET_ITEM(keywords, index), shortcut[SHORTCUT_NAMES], given);
    if (at < 0) return false;
    bound[at] = args[given + index];
  }
  for (Py_ssize_t at = 0; at < count; at++) {
    if ((PyObject*)Py_TYPE(bound[at]) == shortcut[SHORTCUT_MARKER]) return false;
  }
  return true;
}

// By a trace, by torch.compile, or by a profiler, which must go on showing the op.
static inline bool frames_are_watched(void) {
  PyThreadState* thread = PyThreadState_Get();
  if (PyList_GET_SIZE(shared.suspensions) > 0 || frames_are_hooked(thread)) return true;
#if PY_VERSION_HEX >= 0x030C0000
  PyObject* name = PyObject_CallOneArg(shared.get_tool, shared.profiler_id);
  Py_XDECREF(name);
  if (name != Py_None) return true;
#endif
  return thread->c_profilefunc;
}

static PyObject* shortcut_call(PyObject* function, PyObject* const* args, size_t flagged_count,
                               PyObject* keywords) {
  PyObject* const* shortcut = frames_are_watched() ? NULL : shortcut_of((PyFunctionObject*)function);
  if (shortcut) {
    Py_ssize_t count = PyTuple_GET_SIZE(shortcut[SHORTCUT_NAMES]);
    PyObject* bound[count];
    if (bind_arguments(shortcut, args, PyVectorcall_NARGS(flagged_count), keywords, bound)) {
      return dispatcher_call(shortcut[SHORTCUT_DISPATCHER], bound, count, NULL);
    }
  }
  return PyErr_Occurred() ? NULL : run_frame(function, args, flagged_count, keywords);
}

// Takes a function and its `Shortcut`. It leaves alone one that something else has taken over.
static PyObject* module_take_over(PyObject* module, PyObject* args) {
  PyFunctionObject* function;
  PyObject* shortcut;
  if (!PyArg_ParseTuple(args, "O!O!", &PyFunction_Type, &function, &PyTuple_Type, &shortcut) ||
      (!shortcut_attribute && !(shortcut_attribute = PyUnicode_InternFromString("_shortcut")))) {
    return NULL;
  }
  if (function->vectorcall == shortcut_call) Py_RETURN_NONE;
  if (!run_frame) run_frame = function->vectorcall;
  if (function->vectorcall != run_frame) Py_RETURN_NONE;
  if (PyObject_SetAttr((PyObject*)function, shortcut_attribute, shortcut)) return NULL;
#if PY_VERSION_HEX >= 0x030C0000
  PyFunction_SetVectorcall(function, shortcut_call);
#else
  function->vectorcall = shortcut_call;
#endif
  Py_RETURN_NONE;
}
