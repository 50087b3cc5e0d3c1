// Drives pool.c alone, and exits with 0 if it kept its promises. The argument names the scenario.
// Jobs pass their data through plain memory, so that ThreadSanitizer checks the pool's ordering.
#include "executor.h"
#include "pool.c"

#include <stdio.h>
#include <string.h>

#define CHECK(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(1)))

enum { THREADS = 7, MOST_TASKS = 200 };  // The workers invite one another from the sixth thread on.

static void add(const int64_t* words, int64_t begin, int64_t end, char* scratch) {
  int64_t* totals = (int64_t*)words[0];
  CHECK((uintptr_t)scratch % 64 == 0);
  for (int64_t task = begin; task < end; task++) {
    memset(scratch, (int)task, words[2]);
    if (task % 16 == 0) sched_yield();
    CHECK(((volatile unsigned char*)scratch)[words[2] - 1] == task);
    totals[task] += words[1];
  }
}

// Jobs of every size, some after a pause in which the workers fall asleep.
static void* many_jobs(void* count) {
  int64_t totals[MOST_TASKS] = {0}, expected[MOST_TASKS] = {0};
  for (int64_t number = 1; number <= (intptr_t)count; number++) {
    const int64_t words[] = {(int64_t)totals, number, 1 + number * 13 % 5000};
    const Job job = {add, words, number * 37 % MOST_TASKS, words[2]};
    if (number % 50 == 0) usleep(500);
    CHECK(run_job(&job, true));
    for (int64_t task = 0; task < job.tasks; task++) expected[task] += number;
    CHECK(memcmp(totals, expected, sizeof totals) == 0);
  }
  return NULL;
}

// No task ends until all have begun, so each has a thread of its own.
static void meet(const int64_t* words, int64_t begin, int64_t end, char* scratch) {
  atomic_int* present = (atomic_int*)words[0];
  volatile float one = 1, tiny = 1e-20f;
  atomic_fetch_add(present, 1);
  while (atomic_load(present) < THREADS) usleep(100);
  ((float*)words[1])[begin] = one + tiny;
}

static void all_threads_round_as_the_caller(void) {
  for (int upward = 1; upward >= 0; upward--) {
    atomic_int present = 0;
    float sums[THREADS] = {0};
    const int64_t words[] = {(int64_t)&present, (int64_t)sums};
    fesetround(upward ? FE_UPWARD : FE_TONEAREST);
    CHECK(run_job(&(Job){meet, words, THREADS, 0}, true));
    for (int task = 0; task < THREADS; task++) CHECK(sums[task] == (upward ? 1 + 0x1p-23f : 1));
  }
}

static void several_callers(void) {
  pthread_t callers[4];
  for (int i = 0; i < 4; i++) CHECK(!pthread_create(&callers[i], NULL, many_jobs, (void*)300));
  for (int i = 0; i < 4; i++) pthread_join(callers[i], NULL);
}

int main(int argc, char** argv) {
  alarm(120);
  opgen_set_threads(THREADS, true);
  CHECK(argc == 2);
  if (!strcmp(argv[1], "jobs")) many_jobs((void*)1000);
  else if (!strcmp(argv[1], "callers")) several_callers();
  else if (!strcmp(argv[1], "rounding")) all_threads_round_as_the_caller();
  else return 2;
  return 0;
}
