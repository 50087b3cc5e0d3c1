// The extension's table of contents. It comes last: loader.py joins the files into one unit.

static PyObject* module_connect(PyObject* module, PyObject* args) {
  if (!PyArg_ParseTuple(args, "O!O!O!O!O!O!SOO", &PyList_Type, &shared.seed_states, &PyType_Type,
                        &shared.seeds_type, &PyList_Type, &shared.suspensions, &PyType_Type,
                        &shared.view_type, &PyDict_Type, &shared.readers, &PyDict_Type,
                        &shared.environment, &shared.backend_setting, &shared.get_tool,
                        &shared.profiler_id)) {
    return NULL;
  }
  Py_INCREF(args);  // for the life of the process
  Py_RETURN_NONE;
}

// `opgen_evaluate`, on a plan's bytes and a buffer of its slots.
static PyObject* module_evaluate(PyObject* module, PyObject* args) {
  PyObject* plan;
  Py_buffer slots;
  if (!PyArg_ParseTuple(args, "Sw*", &plan, &slots)) return NULL;
  bool holds = opgen_evaluate((OpgenPlan*)PyBytes_AS_STRING(plan), slots.buf, numpy_library);
  PyBuffer_Release(&slots);
  return PyBool_FromLong(holds);
}

static PyObject* module_empty(PyObject* module, PyObject* layout) {
  Allocation allocation;
  return read_layout(layout, &allocation) ? allocate(&allocation) : NULL;
}

static PyObject* module_address(PyObject* module, PyObject* array) {
  if (array == Py_None) return PyLong_FromLong(0);
  if (!PyArray_Check(array)) return PyErr_Format(PyExc_TypeError, "expected a NumPy array");
  return PyLong_FromVoidPtr(PyArray_DATA((PyArrayObject*)array));
}

static PyObject* module_set_pool_limit(PyObject* module, PyObject* args) {
  Py_ssize_t bytes;
  int elastic;
  if (!PyArg_ParseTuple(args, "np", &bytes, &elastic)) return NULL;
  spares.limit = bytes, spares.elastic = elastic;
  Py_RETURN_NONE;
}

static PyObject* module_release_memory(PyObject* module, PyObject* unused) {
  release_spares();
  Py_RETURN_NONE;
}

static PyObject* module_pooled_bytes(PyObject* module, PyObject* unused) {
  lock_spares();
  size_t bytes = spares.bytes;
  unlock_spares();
  return PyLong_FromSize_t(bytes);
}

static PyMethodDef module_functions[] = {
    {"connect", module_connect, METH_VARARGS},
    {"connect_torch", module_connect_torch, METH_VARARGS},
    {"take_over", module_take_over, METH_VARARGS},
    {"evaluate", module_evaluate, METH_VARARGS},
    {"each", module_each, METH_VARARGS},
    {"empty", module_empty, METH_O},
    {"address", module_address, METH_O},
    {"set_pool_limit", module_set_pool_limit, METH_VARARGS},
    {"release_memory", module_release_memory, METH_NOARGS},
    {"pooled_bytes", module_pooled_bytes, METH_NOARGS},
    {NULL},
};

static PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_opgen_native",
    .m_size = -1,
    .m_methods = module_functions,
};

PyMODINIT_FUNC PyInit__opgen_native(void) {
  if (_import_array() < 0 || !init_allocator() || !init_ufuncs()) return NULL;
  PyObject* module = PyModule_Create(&module_definition);
  if (module && PyModule_AddType(module, &DispatcherType) < 0) Py_CLEAR(module);
  return module;
}
