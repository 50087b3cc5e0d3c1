// NumPy's own exp, pow and so on, for a plan's steps. On some processors they differ from the C
// library's in the last bit, and an attribute must have one value on every back end.

static struct {
  PyUFuncGenericFunction loop;
  void* data;
} ufuncs[CALL_pow + 1];

static bool init_ufuncs(void) {
#define SPELLING(function) #function,
  static const char* const names[] = {UNARY_LIBRARY(SPELLING) BINARY_LIBRARY(SPELLING)};
  static const char doubles[] = {NPY_DOUBLE, NPY_DOUBLE, NPY_DOUBLE};
  PyObject* numpy = PyImport_ImportModule("numpy");
  if (!numpy) return false;
  for (int instruction = 0; instruction <= CALL_pow; instruction++) {
    if (instruction == CALL_erf || instruction == CALL_erfc) continue;  // NumPy has neither.
    PyUFuncObject* ufunc = (PyUFuncObject*)PyObject_GetAttrString(numpy, names[instruction]);
    if (!ufunc) break;
    bool genuine = strcmp(Py_TYPE(ufunc)->tp_name, "numpy.ufunc") == 0;
    // NumPy takes the first loop that fits.
    for (int at = genuine ? ufunc->ntypes - 1 : -1; at >= 0; at--) {
      if (memcmp(ufunc->types + at * ufunc->nargs, doubles, ufunc->nargs)) continue;
      ufuncs[instruction].loop = ufunc->functions[at];
      ufuncs[instruction].data = ufunc->data ? ufunc->data[at] : NULL;
    }
    Py_DECREF(ufunc);
  }
  Py_DECREF(numpy);
  return !PyErr_Occurred();
}

static double numpy_library(int instruction, double x, double y) {
  if (!ufuncs[instruction].loop) return c_library(instruction, x, y);
  // A loop turns to the C library if its result lies within a vector's length of an operand.
  double values[32];
  values[0] = x, values[1] = y;
  bool binary = instruction >= CALL_atan2;
  char* operands[] = {(char*)values, (char*)(values + (binary ? 1 : 31)), (char*)(values + 31)};
  npy_intp count = 1, strides[] = {0, binary ? 0 : sizeof(double), sizeof(double)};
  ufuncs[instruction].loop(operands, &count, strides, ufuncs[instruction].data);
  return values[31];
}

// For the adapters that are libraries of their own. It needs no GIL.
EXPORT double opgen_numpy_math(int instruction, double x, double y) {
  return numpy_library(instruction, x, y);
}
