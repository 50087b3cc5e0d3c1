// The extension's table of contents. It comes last: loader.py joins the files into one unit.

static PyObject* module_set_threads(PyObject* module, PyObject* args) {
  int count;
  if (!PyArg_ParseTuple(args, "i", &count)) return NULL;
  opgen_set_threads(count);
  Py_RETURN_NONE;
}

static PyObject* module_set_pool_limit(PyObject* module, PyObject* argument) {
  size_t bytes = PyLong_AsSize_t(argument);
  if (PyErr_Occurred()) return NULL;
  spares.limit = bytes;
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
    {"set_threads", module_set_threads, METH_VARARGS},
    {"set_pool_limit", module_set_pool_limit, METH_O},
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
  if (_import_array() < 0 || !init_allocator()) return NULL;
  PyObject* module = PyModule_Create(&module_definition);
  if (module && (PyModule_AddType(module, &RunnerType) < 0 ||
                 PyModule_AddType(module, &DispatcherType) < 0)) {
    Py_CLEAR(module);
  }
  return module;
}
