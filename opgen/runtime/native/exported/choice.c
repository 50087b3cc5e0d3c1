// Chooses a call's plan. Each thread remembers the last few that it chose for each function.

enum { REMEMBERED = 8 };

// A candidate, made whole for one key.
typedef struct {
  const Candidate* candidate;
  OpgenPlan* plan;
  OpgenDevice* device;  // Its kernels are loaded at the first run.
  bool is_loaded;
  uint64_t* slots;
  uint64_t key[];
} Choice;

typedef struct {
  Choice* recent[REMEMBERED];  // the latest first
} Choices;

static pthread_key_t choices_key;
static _Thread_local Choices* choices;

static void forget_choices(void* all) {
  for (Choices* each = all; each < (Choices*)all + FUNCTION_COUNT; each++) {
    for (int at = 0; at < REMEMBERED; at++) free(each->recent[at]);
  }
  free(all);
  choices = NULL;
}

static bool passes(const Request* request, const Candidate* candidate, uint64_t* slots) {
  const OpgenPlan* plan = (const OpgenPlan*)candidate->words;
  int seeds = request->function->seed_count;
  memcpy(slots + plan->buffer_count + seeds, request->key, (plan->argument_count - seeds) * 8);
  return evaluate_first(plan, candidate->testing_steps, slots, NULL);
}

RARE int refuse_as(const Candidate* candidate, uint64_t* slots) {
  char message[sizeof last_error + 32] = "";
  const int32_t* quoted = candidate->derived;
  bool known = opgen_evaluate((const OpgenPlan*)candidate->words, slots, NULL);
  char* end = message;
  for (const char* at = candidate->refusal; *at && end < message + sizeof last_error; at++) {
    if (*at != '\1' && *at != '\2') {
      *end++ = *at;
      continue;
    }
    Word value = {slots[*quoted++]};
    end += !known ? sprintf(end, "?")
           : *at == '\1' ? sprintf(end, "%" PRId64, value.integer)
                         : sprintf(end, "%.15g", value.real);
  }
  return fail(OPGEN_FAILED, "%.*s", (int)(end - message), message);
}

RARE int refuse_sizes(const Request* request) {
  const Function* function = request->function;
  char sizes[sizeof last_error] = "";
  for (int at = 0; at < function->size_count; at++) {
    snprintf(sizes + strlen(sizes), sizeof sizes - strlen(sizes), ", %s = %" PRIu64,
             function->size_names[at], request->key[function->attribute_count + at]);
  }
  return fail(OPGEN_FAILED, "%s: the sizes and attributes do not fit together, or are too large (in "
              "`%s` and the other arguments%s)", function->name, function->arrays[0].name, sizes);
}

// Finds the first of the candidates that cost the call least.
static int find_candidate(const Request* request, uint64_t* slots, const Candidate** best) {
  const Candidate* each = request->overload->candidates;
  uint64_t least = UINT64_MAX;
  for (int left = request->overload->candidate_count; left > 0 && least; left--, each++) {
    if (each->refusal && least < UINT64_MAX) break;
    if (!passes(request, each, slots)) continue;
    if (each->refusal) return refuse_as(each, slots);
    if (slots[each->cost] < least) least = slots[each->cost], *best = each;
  }
  return least < UINT64_MAX ? OPGEN_OK : refuse_sizes(request);
}

static int make_choice(const Request* request, const Candidate* candidate, Choice** made) {
  const OpgenPlan* plan = (const OpgenPlan*)candidate->words;
  size_t words = request->key_words + slot_count(plan) + candidate->word_count;
  Choice* choice = calloc(1, sizeof(Choice) + sizeof(OpgenDevice) + 8 * (words + plan->launch_count));
  if (!choice) return fail(OPGEN_NO_MEMORY, "%s: out of memory", request->function->name);
  choice->candidate = candidate;
  choice->slots = choice->key + request->key_words;
  choice->plan = (OpgenPlan*)(choice->slots + slot_count(plan));
  choice->device = (OpgenDevice*)(choice->key + words);
  memcpy(choice->key, request->key, 8 * request->key_words);
  if (!passes(request, candidate, choice->slots) || !opgen_evaluate(plan, choice->slots, NULL)) {
    free(choice);
    return refuse_sizes(request);
  }
  uint64_t* whole = memcpy(choice->plan, plan, 8 * candidate->word_count);
  for (const int32_t* fill = candidate->fills; *fill != END; fill += 2) {
    whole[fill[0]] = choice->slots[fill[1]];
  }
  *made = choice;
  return OPGEN_OK;
}

RARE int choose_anew(const Request* request, Choice** made) {
  const Candidate* candidate = NULL;
  uint64_t* slots = calloc(request->function->most_slots, 8);
  if (!slots) return fail(OPGEN_NO_MEMORY, "%s: out of memory", request->function->name);
  int status = find_candidate(request, slots, &candidate);
  free(slots);
  return status ? status : make_choice(request, candidate, made);
}

FOLDED bool has_key(const Choice* choice, const Request* request) {
  uint64_t differences = 0;
  for (int at = 0; at < request->key_words; at++) differences |= choice->key[at] ^ request->key[at];
  return !differences;
}

FOLDED int choose(const Request* request, Choice** found) {
  if (!choices) {
    Choices* all = calloc(FUNCTION_COUNT, sizeof(Choices));
    if (!all || pthread_setspecific(choices_key, all)) {
      free(all);
      return fail(OPGEN_NO_MEMORY, "%s: out of memory", request->function->name);
    }
    choices = all;
  }
  Choice** recent = choices[request->function->number].recent;
  for (int at = 0; at < REMEMBERED && recent[at]; at++) {
    if (has_key(recent[at], request)) return *found = recent[at], OPGEN_OK;
  }
  int status = choose_anew(request, found);
  if (status) return status;
  free(recent[REMEMBERED - 1]);
  memmove(recent + 1, recent, (REMEMBERED - 1) * sizeof *recent);
  recent[0] = *found;
  return OPGEN_OK;
}
