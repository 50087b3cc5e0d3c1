// Runs many calls together, in rounds. A round has the next launch of every plan that has one left.
// On the CPU it is one job for the pool, and on a GPU one launch for each kernel.

enum {
  // Of arrays, from which the pool is worth waking even for the cheapest op.
  PARALLEL_BYTES = 512 << 10,
  TABLE_WORDS = 1 << 17,
  // The driver queues a copy of up to 64 KiB from pageable memory without waiting for the stream.
  COPY_WORDS = 1 << 13,
};

// One call's launch in a round.
typedef struct {
  const OpgenCall* call;
  const OpgenLaunch* launch;
  void* kernel;
  int64_t first_task;  // among those of the CPU's job
} Part;

typedef struct {
  const Part* parts;
  int64_t count;
} Round;

// The `Kernel` of a round's job.
static void run_parts(const int64_t* argument, int64_t begin, int64_t end, char* scratch) {
  const Round* round = (const Round*)argument;
  const Part* part = round->parts;
  for (int64_t left = round->count; left > 1; left -= left / 2) {
    if (part[left / 2].first_task <= begin) part += left / 2;
  }
  for (; begin < end; part++) {
    int64_t last = part->first_task + part->launch->tasks, stop = last < end ? last : end;
    uint64_t words[part->launch->word_count + 1];
    fill_words(part->launch, part->call->slots, words);
    ((Kernel)part->kernel)((int64_t*)words, begin - part->first_task, stop - part->first_task,
                           scratch);
    begin = stop;
  }
}

static int round_on_cpu(Part* parts, int64_t count) {
  OpgenLaunch all = {0};
  int64_t bytes = 0;
  for (Part* part = parts; part < parts + count; part++) {
    const OpgenPlan* plan = part->call->plan;
    part->first_task = all.tasks;
    all.tasks += part->launch->tasks;
    all.parallel |= part->launch->parallel;
    if (part->launch->scratch_bytes > all.scratch_bytes) {
      all.scratch_bytes = part->launch->scratch_bytes;
    }
    for (int64_t at = 0; at < plan->buffer_count; at++) bytes += plan->data[at];
  }
  all.parallel |= bytes >= PARALLEL_BYTES;
  Round round = {parts, count};
  return launch_on(parts->call->device, run_parts, &all, (uint64_t*)&round, NULL);
}

// Where a listed kernel finds its calls: `Listed` in templates/cuda/listed.cuh. A kernel's own
// parameter would hold fewer than ten. Each context keeps one table for good, since the driver's
// pool gives its memory back at each synchronisation, and is then slow to allocate.
typedef struct Table {
  struct Table* next;
  void* context;
  uint64_t address;
  void* last_use;  // an event
  uint64_t words[TABLE_WORDS];
} Table;

static Table* tables;
static pthread_mutex_t using_tables = PTHREAD_MUTEX_INITIALIZER;

// Finds the context's table, and has the stream wait for the kernels that still read it.
static int take_table(const OpgenDevice* gpu, void* stream, Table** found) {
  for (*found = tables; *found; *found = (*found)->next) {
    if ((*found)->context != gpu->handle) continue;
    return checked(driver.cuStreamWaitEvent(stream, (*found)->last_use, 0), "order two streams");
  }
  Table* table = malloc(sizeof(Table));
  if (!table) return fail(OPGEN_NO_MEMORY, "out of memory");
  int status = allocate_on_gpu(gpu, stream, sizeof table->words, &table->address);
  if (!status) {
    status = checked(driver.cuEventCreate(&table->last_use, EVENT_DISABLE_TIMING), "make an event");
    if (status) free_on_gpu(gpu, stream, table->address);
  }
  if (status) return free(table), status;
  table->context = gpu->handle;
  table->next = tables;
  *found = tables = table;
  return OPGEN_OK;
}

static int launch_listed(const Part* parts, int64_t count, void* kernel, void* stream) {
  pthread_mutex_lock(&using_tables);
  Table* table;
  int status = take_table(parts->call->device, stream, &table);
  if (status) return pthread_mutex_unlock(&using_tables), status;
  OpgenLaunch all = *parts->launch;
  all.tasks = 0;
  for (int64_t at = 0; at < count; all.tasks += parts[at++].launch->tasks) {
    table->words[at] = all.tasks;
    fill_words(parts[at].launch, parts[at].call->slots, table->words + count + at * all.word_count);
  }
  int64_t used = count * (1 + all.word_count);
  for (int64_t at = 0; at < used && !status; at += COPY_WORDS) {
    size_t bytes = 8 * (used - at < COPY_WORDS ? used - at : COPY_WORDS);
    status = checked(
        driver.cuMemcpyHtoDAsync_v2(table->address + 8 * at, table->words + at, bytes, stream),
        "copy a table of calls");
  }
  uint64_t listed[] = {table->address, table->address + 8 * count, count};
  if (!status) status = launch_on_gpu(kernel, &all, listed, stream);
  int recorded = checked(driver.cuEventRecord(table->last_use, stream), "record an event");
  pthread_mutex_unlock(&using_tables);
  return recorded ? recorded : status;
}

static int by_kernel(const void* one, const void* other) {
  const Part *a = one, *b = other;
  if (a->kernel != b->kernel) return (uintptr_t)a->kernel < (uintptr_t)b->kernel ? -1 : 1;
  return (a->call > b->call) - (a->call < b->call);
}

// How many parts, from the first, have one kernel, and fit in the table and in a grid.
static int64_t count_alike(const Part* parts, int64_t left) {
  int64_t count = 1, blocks = parts->launch->tasks;
  while (count < left && count < TABLE_WORDS / (1 + parts->launch->word_count) &&
         parts[count].kernel == parts->kernel &&
         (blocks += parts[count].launch->tasks) <= INT32_MAX) {
    count++;
  }
  return count;
}

// A captured graph cannot read the table, which later calls overwrite. So there each call is
// launched `alone`.
static int round_on_gpu(Part* parts, int64_t count, int64_t round, void* stream, bool alone) {
  qsort(parts, count, sizeof(Part), by_kernel);
  int status = OPGEN_OK;
  for (int64_t alike; count > 0 && !status; parts += alike, count -= alike) {
    const OpgenCall* call = parts->call;
    if ((alike = alone ? 1 : count_alike(parts, count)) > 1) {
      void* listed = call->device->kernels[call->plan->launch_count + round];
      status = launch_listed(parts, alike, listed, stream);
    } else {
      uint64_t words[parts->launch->word_count + 1];
      fill_words(parts->launch, call->slots, words);
      status = launch_on(call->device, parts->kernel, parts->launch, words, stream);
    }
  }
  return status;
}

static int run_rounds(Part* parts, int64_t count, void* stream, bool capturing) {
  const OpgenDevice* device = parts->call->device;
  int64_t temporaries = 0, owned_count = 0;
  for (int64_t at = 0; at < count; at++) temporaries += parts[at].call->plan->temporary_count;
  uint64_t* owned = malloc((temporaries + 1) * sizeof(uint64_t));
  int status = owned ? OPGEN_OK : fail(OPGEN_NO_MEMORY, "out of memory");
  for (const Part* part = parts; part < parts + count && !status; part++) {
    const OpgenCall* call = part->call;
    status = allocate_temporaries(call->plan, device, call->slots, stream, owned, &owned_count);
  }
  for (int64_t round = 0; !status; round++) {
    int64_t left = 0;
    for (const Part* part = parts; part < parts + count; part++) {
      const OpgenCall* call = part->call;
      if (round == call->plan->launch_count) continue;
      const OpgenLaunch* launch = round ? next_launch(part->launch) : first_launch(call->plan);
      parts[left++] = (Part){call, launch, call->device->kernels[round]};
    }
    if (!(count = left)) break;
    status = device->kind == OPGEN_CPU ? round_on_cpu(parts, count)
                                       : round_on_gpu(parts, count, round, stream, capturing);
  }
  free_temporaries(device, stream, owned, owned_count);
  return status;
}

static int run_in_one_place(Part* parts, int64_t count) {
  const OpgenCall* first = parts->call;
  if (first->device->kind != OPGEN_CUDA) return run_rounds(parts, count, NULL, false);
  int capturing = 0, status = enter_context(first->device->handle);
  if (status) return status;
  bool draws = false;
  for (int64_t at = 0; at < count; at++) draws |= parts[at].call->plan->draws;
  void* own = first->streams->streams[0];
  if (own != LEGACY_STREAM) {
    status = checked(driver.cuStreamIsCapturing(own, &capturing), "query a stream");
  }
  if (!status && !(status = before_kernels(first->streams, capturing, draws))) {
    status = after_kernels(first->streams, capturing, run_rounds(parts, count, own, capturing));
  }
  leave_context();
  return status;
}

// Whether they run on one device, and there with the same streams.
static bool in_one_place(const OpgenCall* a, const OpgenCall* b) {
  if (a->device->kind != b->device->kind || a->device->handle != b->device->handle) return false;
  if (a->device->kind != OPGEN_CUDA) return true;
  return a->streams->count == b->streams->count &&
         !memcmp(a->streams, b->streams, sizeof(OpgenStreams) + a->streams->count * sizeof(void*));
}

int opgen_run_each(const OpgenCall* calls, int64_t count) {
  Part* parts = malloc((count + 1) * sizeof(Part));
  if (!parts) return fail(OPGEN_NO_MEMORY, "out of memory");
  for (int64_t at = 0; at < count; at++) parts[at].call = calls + at;
  int status = OPGEN_OK;
  for (int64_t first = 0, end = 0; first < count && !status; first = end) {
    for (int64_t at = first; at < count; at++) {
      const OpgenCall* call = parts[at].call;
      if (!in_one_place(parts[first].call, call)) continue;
      parts[at].call = parts[end].call;
      parts[end++].call = call;
    }
    status = run_in_one_place(parts + first, end - first);
  }
  free(parts);
  return status;
}
