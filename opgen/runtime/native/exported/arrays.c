// Checks a call's arrays against the function's parameters.

#include <inttypes.h>

#define MOST_ELEMENTS (INT64_C(1) << 60)
#define UNSET UINT64_MAX

#define REFUSE(request, at, format, ...)                                     \
  fail(OPGEN_FAILED, "%s: `%s` " format, (request)->function->name,          \
       (request)->function->arrays[at].name, ##__VA_ARGS__)

static inline bool has_type(const DLTensor* array, const ElementType* type) {
  return array->dtype.code == type->code && array->dtype.bits == type->bits &&
         array->dtype.lanes == 1;
}

RARE int refuse_type(const Request* request, int at, const char* wanted, const char* reason) {
  DLDataType given = request->arrays[at]->dtype;
  for (size_t known = 0; known < sizeof TYPES / sizeof *TYPES; known++) {
    if (!has_type(request->arrays[at], TYPES + known)) continue;
    return REFUSE(request, at, "must have dtype %s%s, not %s", wanted, reason, TYPES[known].name);
  }
  return REFUSE(request, at, "must have dtype %s%s, not one of code %d with %d bits and %d lanes",
                wanted, reason, given.code, given.bits, given.lanes);
}

// How many of the inputs, from the first on, have the overload's types.
FOLDED int count_matches(const Request* request, const Overload* overload) {
  int at = 0;
  while (at < request->function->input_count && has_type(request->arrays[at], overload->types[at])) {
    at++;
  }
  return at;
}

// It names the input at which the closest overloads fail, and the types that those would take.
RARE int refuse_overloads(const Request* request) {
  const Overload* all = request->function->overloads;
  int count = request->function->overload_count, at = 0;
  for (int each = 0; each < count; each++) at = LARGER(at, count_matches(request, all + each));
  unsigned now = 0, ever = 0;  // A bit stands for each of TYPES.
  for (int each = 0; each < count; each++) {
    unsigned bit = 1u << (all[each].types[at] - TYPES);
    ever |= bit;
    if (count_matches(request, all + each) == at) now |= bit;
  }
  char wanted[128] = "";
  for (int type = 0; now >> type; type++) {
    if (now >> type & 1) strcat(strcat(wanted, *wanted ? " or " : ""), TYPES[type].name);
  }
  return refuse_type(request, at, wanted, now == ever ? "" : " in this call");
}

FOLDED int find_overload(Request* request) {
  const Function* function = request->function;
  for (int at = 0; at < function->overload_count; at++) {
    request->overload = function->overloads + at;
    if (count_matches(request, request->overload) == function->input_count) return OPGEN_OK;
  }
  return refuse_overloads(request);
}

FOLDED int check_type_and_rank(const Request* request, int at) {
  const DLTensor* array = request->arrays[at];
  const ElementType* type = request->overload->types[at];
  int rank = request->function->arrays[at].rank;
  if (!has_type(array, type)) return refuse_type(request, at, type->name, "");
  if (array->ndim != rank) {
    return REFUSE(request, at, "must have %d %s, not %d", rank, rank == 1 ? "axis" : "axes", array->ndim);
  }
  return rank && !array->shape ? REFUSE(request, at, "has no shape: it is NULL") : OPGEN_OK;
}

RARE int refuse_size(const Request* request, int at, int axis, int64_t wanted) {
  int64_t given = request->arrays[at]->shape[axis], kind = request->function->arrays[at].axes[axis];
  for (int other = 0; kind < AXIS_DERIVED && other <= at; other++) {
    const Parameter* earlier = request->function->arrays + other;
    for (int its = 0; its < earlier->rank; its++) {
      if (earlier->axes[its] != kind) continue;
      return REFUSE(request, at, "has size %" PRId64 " on axis %d, but %s is %" PRId64 " in `%s`",
                    given, axis, request->function->size_names[AXIS_NAMED(kind)], wanted,
                    earlier->name);
    }
  }
  return REFUSE(request, at, "must have size %" PRId64 " on axis %d, not %" PRId64, wanted, axis, given);
}

// Checks the inputs as far as no plan is needed, and puts the named sizes in the key.
FOLDED int read_inputs(Request* request) {
  const Function* function = request->function;
  for (int at = 0; at < function->array_count; at++) {
    if (!request->arrays[at]) return REFUSE(request, at, "is NULL");
  }
  int status = find_overload(request);
  if (status) return status;
  uint64_t* sizes = request->key + function->attribute_count;
  for (int at = 0; at < function->size_count; at++) sizes[at] = UNSET;
  for (int at = 0; at < function->input_count; at++) {
    if ((status = check_type_and_rank(request, at))) return status;
    const Parameter* parameter = function->arrays + at;
    for (int axis = 0; axis < parameter->rank; axis++) {
      int64_t given = request->arrays[at]->shape[axis], wanted = parameter->axes[axis];
      if (given < 0 || given >= MOST_ELEMENTS) {
        return REFUSE(request, at, "cannot have size %" PRId64 " on axis %d", given, axis);
      }
      if (wanted == AXIS_DERIVED) continue;
      if (wanted < 0) {
        uint64_t* size = sizes + AXIS_NAMED(wanted);
        wanted = *size = *size == UNSET ? (uint64_t)given : *size;
      }
      if (given != wanted) return refuse_size(request, at, axis, wanted);
    }
  }
  return OPGEN_OK;
}

// Checks the derived axes of the first `count` arrays. Those of any others are filled in.
FOLDED int settle_shapes(const Request* request, int count, const int32_t* derived,
                                const uint64_t* slots) {
  const Function* function = request->function;
  for (int at = 0; at < function->array_count; at++) {
    const Parameter* parameter = function->arrays + at;
    int status = at >= function->input_count && at < count ? check_type_and_rank(request, at) : 0;
    if (status) return status;
    for (int axis = 0; axis < parameter->rank && parameter->axes[axis] == AXIS_DERIVED; axis++) {
      int64_t wanted = slots[*derived++];
      if (at >= count) request->arrays[at]->shape[axis] = wanted;
      if (request->arrays[at]->shape[axis] != wanted) return refuse_size(request, at, axis, wanted);
    }
  }
  return OPGEN_OK;
}

// Of an array that has elements. The stride of an axis of size 1 may be anything.
FOLDED int check_memory(const Request* request, int at) {
  const DLTensor* array = request->arrays[at];
  if (!array->data) return REFUSE(request, at, "has no data: it is NULL");
  if ((uintptr_t)address_of(array) & (array->dtype.bits / 8 - 1)) {
    return REFUSE(request, at, "must be aligned to its elements' %d bytes", array->dtype.bits / 8);
  }
  int64_t dense = 1;
  for (int axis = array->ndim - 1; array->strides && axis >= 0; dense *= array->shape[axis--]) {
    if (array->shape[axis] == 1 || array->strides[axis] == dense) continue;
    return REFUSE(request, at, "must be C-contiguous, but its stride on axis %d is %" PRId64
                  " and not %" PRId64, axis, array->strides[axis], dense);
  }
  return OPGEN_OK;
}
