// Runs a program: launches laid end to end as int64 words, by `_encode` in native.py.
// Follows pool.c. Neither needs Python, so the two also serve as a library for ctypes.

#include <string.h>

typedef struct {
  int64_t function;
  int64_t tasks;
  int64_t parallel;
  int64_t scratch_bytes;
  int64_t word_count;
  int64_t patch_count;
  int64_t data[];  // the words, then a (word index, slot) pair for each patch
} Launch;

// Returns 0, or -1 when memory runs out.
EXPORT int opgen_run(const char* program, int64_t bytes, const uint64_t* slots) {
  for (const char* cursor = program; cursor < program + bytes;) {
    const Launch* launch = (const Launch*)cursor;
    uint64_t words[launch->word_count + 1];
    memcpy(words, launch->data, launch->word_count * sizeof(int64_t));
    const int64_t* patch = launch->data + launch->word_count;
    for (int64_t index = 0; index < launch->patch_count; index++, patch += 2) {
      words[patch[0]] += slots[patch[1]];
    }
    Job job = {(Kernel)(intptr_t)launch->function, (const int64_t*)words, launch->tasks,
               launch->scratch_bytes};
    if (!run_job(&job, launch->parallel)) return -1;
    cursor = (const char*)patch;
  }
  return 0;
}
