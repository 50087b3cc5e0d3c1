// A call of an exported function. Nothing is written until every check has passed.

static atomic_bool started;

static void start_once(void) {
  pthread_key_create(&choices_key, forget_choices);
  start_target();
  atomic_store(&started, true);
}

static inline void start(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (!atomic_load_explicit(&started, memory_order_acquire)) pthread_once(&once, start_once);
}

FOLDED int key_words(const Function* function) {
  int count = function->attribute_count + function->size_count + 2;
  for (const int32_t* base = function->bases; *base != END; base++) count++;
  return count;
}

// Counted from 1, the output that is the very same array as an input, or else 0.
FOLDED uint64_t alias_of(const Request* request, int input) {
  const DLTensor* own = request->arrays[input];
  for (int at = request->function->input_count; at < request->function->array_count; at++) {
    const DLTensor* output = request->arrays[at];
    if (address_of(output) == address_of(own) && output->ndim == own->ndim && output->shape &&
        own->shape && !memcmp(output->shape, own->shape, own->ndim * sizeof(int64_t))) {
      return at - request->function->input_count + 1;
    }
  }
  return 0;
}

// Without `has_data`, only the inputs' types are read.
FOLDED int find_choice(Request* request, const uint64_t* attributes, bool has_data,
                              Choice** choice) {
  const Function* function = request->function;
  start();
  int status = read_inputs(request);
  for (int at = 0; has_data && at < function->array_count && !status; at++) {
    status = check_device(request, at);
  }
  if (status) return status;
  uint64_t *word = request->key, device = 0;
  for (int at = 0; at < function->attribute_count; at++) *word++ = attributes[at];
  word += function->size_count;
  *word = PLAIN_MACHINE;
  if (has_data) device = describe_machine(request, word);
  for (const int32_t* base = function->bases; *base != END; base++) {
    *++word = has_data ? alias_of(request, *base) : 0;
  }
  *++word = device << 32 | (request->overload - function->overloads);
  return choose(request, choice);
}

FOLDED bool overlap(const Choice* choice, int first, int second) {
  const uint64_t* starts = choice->slots;
  const int64_t* bytes = choice->plan->data;
  return starts[first] < starts[second] + bytes[second] &&
         starts[second] < starts[first] + bytes[first] && bytes[first] && bytes[second];
}

// Whether the plan would overwrite some of an input before it has read it.
FOLDED bool is_endangered(const Request* request, const Choice* choice, int input) {
  for (int at = request->function->input_count; at < request->function->array_count; at++) {
    if (!overlap(choice, input, at)) continue;
    const int32_t* pair = choice->candidate->in_place;
    while (*pair != END && (pair[0] != input || pair[1] != at)) pair += 2;
    if (*pair == END || choice->slots[input] != choice->slots[at] ||
        request->arrays[input]->dtype.bits != request->arrays[at]->dtype.bits) {
      return true;
    }
  }
  return false;
}

static inline int run_choice(const Choice* choice, void* stream) {
  union { OpgenStreams streams; int64_t room[3]; } given = {{.count = 1}};
  given.streams.streams[0] = stream;
  return opgen_run(choice->plan, choice->device, choice->slots, &given.streams);
}

RARE int run_on_copies(const Request* request, const Choice* choice, void* stream) {
  uint64_t copies[request->function->input_count];
  int count = 0, status = enter_device(choice->device);
  if (status) return status;
  for (int at = 0; at < request->function->input_count && !status; at++) {
    if (!is_endangered(request, choice, at)) continue;
    status = copy_array(choice->device, stream, choice->slots + at, choice->plan->data[at]);
    if (!status) copies[count++] = choice->slots[at];
  }
  if (!status) status = run_choice(choice, stream);
  free_temporaries(choice->device, stream, copies, count);
  leave_device();
  return status;
}

// The executor's own messages do not name the function.
RARE int name_failure(const Function* function, int status) {
  char message[sizeof last_error];
  strcpy(message, last_error);
  if (strncmp(message, function->name, strlen(function->name)) == 0) return status;
  return fail(status, "%s: %s", function->name, message);
}

FOLDED int call(const Function* function, const DLTensor* const* arrays, const uint64_t* attributes,
                uint64_t seed, void* stream) {
  uint64_t key[key_words(function)];
  Request request = {function, arrays, NULL, key, key_words(function)};
  Choice* choice;
  int status = find_choice(&request, attributes, true, &choice);
  if (status) return status;
  uint64_t* slots = choice->slots;
  const OpgenPlan* plan = choice->plan;
  status = settle_shapes(&request, function->array_count, choice->candidate->derived, slots);
  for (int at = 0; at < function->array_count && !status; at++) {
    if (plan->data[at]) status = check_memory(&request, at);
    slots[at] = (uintptr_t)address_of(arrays[at]);
    for (int other = function->input_count; other < at && !status; other++) {
      if (!overlap(choice, other, at)) continue;
      status = REFUSE(&request, at, "overlaps `%s`, another output", function->arrays[other].name);
    }
  }
  if (status || !plan->launch_count) return status;
  if (!choice->is_loaded && (status = load_kernels(&request, choice))) {
    return name_failure(function, status);
  }
  choice->is_loaded = true;
  for (int at = function->array_count; at < plan->buffer_count; at++) slots[at] = 0;
  if (function->seed_count) slots[plan->buffer_count] = seed;
  bool copies = false;
  for (int at = 0; at < function->input_count; at++) copies |= is_endangered(&request, choice, at);
  stream = stream ? stream : LEGACY_STREAM;
  status = copies ? run_on_copies(&request, choice, stream) : run_choice(choice, stream);
  return status ? name_failure(function, status) : OPGEN_OK;
}

static int fill_shapes(const Function* function, const DLTensor* const* arrays,
                       const uint64_t* attributes) {
  uint64_t key[key_words(function)];
  Request request = {function, arrays, NULL, key, key_words(function)};
  Choice* choice;
  int status = find_choice(&request, attributes, false, &choice);
  for (int at = function->input_count; at < function->array_count && !status; at++) {
    if (function->arrays[at].rank && !arrays[at]->shape) {
      status = REFUSE(&request, at, "needs a shape with room for %d sizes", function->arrays[at].rank);
    }
  }
  if (status) return status;
  status = settle_shapes(&request, function->input_count, choice->candidate->derived, choice->slots);
  for (int at = function->input_count; at < function->array_count && !status; at++) {
    const ElementType* type = request.overload->types[at];
    DLTensor* output = (DLTensor*)arrays[at];
    output->device = arrays[0]->device;
    output->ndim = function->arrays[at].rank;
    output->dtype = (DLDataType){type->code, type->bits, 1};
  }
  return status;
}
