// The thread pool. It is built on pthreads because OpenMP hangs in a forked child.
//
// One job runs at a time. Its caller opens a gate, invites workers and starts on the tasks
// itself. When none are left it shuts the gate and waits only for the workers that got in, so a
// worker that is slow to wake delays nobody.
//
// A caller may borrow another library's threads, which then take the seats of the workers.

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum {
  MAX_THREADS = 512,
  // Long enough to bridge the Python code between two calls.
  SPIN_NANOSECONDS = 75000,
  // Invitations spread down a tree, so that no thread pays for many wake-ups.
  INVITATIONS_PER_THREAD = 4,
  WORKER_STACK_BYTES = 8 << 20,
};

// The gate's bits. The rest of the word counts the workers inside.
enum { GATE_OPEN = 1, GATE_CALLER_ASLEEP = 2, GATE_WORKER = 4 };

enum { WORKER_IDLE, WORKER_INVITED, WORKER_ASLEEP };

typedef void (*Kernel)(const int64_t* words, int64_t begin, int64_t end, char* scratch);

typedef struct {
  Kernel kernel;
  const int64_t* words;
  int64_t tasks;
  int64_t scratch_bytes;
} Job;

typedef struct {
  pthread_mutex_t mutex;
  pthread_cond_t condition;
} Bell;

// One thread's place in the pool. Seat 0 is the caller's.
typedef struct {
  _Alignas(128) _Atomic int64_t next_task;
  int64_t first_task, end_task;
  _Alignas(128) atomic_int state;
  Bell bell;
} Seat;

static struct {
  atomic_int thread_limit, borrowing_limit;
  atomic_bool busy;
  atomic_int caller_cpu;
  // The holder of `busy` writes these, and only while the gate is shut and empty.
  int workers;
  int threads;
  int64_t shortest_run;
  // Jobs take their shares from either end in turn. So each starts where the last one ended, on
  // data that is still in the core's own cache if it works on the same arrays or on their results.
  bool from_the_end;
  Job job;
  fenv_t float_environment;
  _Alignas(128) atomic_int gate;
  Seat seats[MAX_THREADS];
} pool;

typedef struct {
  int64_t capacity;
  _Alignas(64) char bytes[];
} Scratch;

static pthread_key_t scratch_key;
static _Thread_local const OpgenThreads* borrowed;

// Returns this thread's scratch, which it keeps until it ends, or NULL when memory runs out.
static char* thread_scratch(int64_t bytes) {
  Scratch* scratch = pthread_getspecific(scratch_key);
  if (!scratch || scratch->capacity < bytes) {
    void* larger;
    if (posix_memalign(&larger, 64, sizeof(Scratch) + bytes) != 0) return NULL;
    if (pthread_setspecific(scratch_key, larger) != 0) {
      free(larger);
      return NULL;
    }
    free(scratch);
    scratch = larger;
    scratch->capacity = bytes;
  }
  return scratch->bytes;
}

static void init_bell(Bell* bell) {
  pthread_mutex_init(&bell->mutex, NULL);
  pthread_cond_init(&bell->condition, NULL);
}

static void ring(Bell* bell) {
  // Passing through the mutex proves that the sleeper is not between its test and its wait.
  pthread_mutex_lock(&bell->mutex);
  pthread_mutex_unlock(&bell->mutex);
  pthread_cond_signal(&bell->condition);
}

static void sleep_until(Bell* bell, atomic_int* word, int wanted) {
  pthread_mutex_lock(&bell->mutex);
  while (atomic_load(word) != wanted) pthread_cond_wait(&bell->condition, &bell->mutex);
  pthread_mutex_unlock(&bell->mutex);
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

// Returns whether the word took the wanted value within the time allowed for spinning.
static bool spin_until(atomic_int* word, int wanted) {
  if (atomic_load(word) == wanted) return true;
  int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
  do {
    for (int spin = 0; spin < 32; spin++) {
      if (atomic_load(word) == wanted) return true;
#if defined(__x86_64__) || defined(__i386__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      __asm__ volatile("isb");
#endif
    }
  } while (nanoseconds() < deadline);
  return false;
}

static void invite_helpers(int seat) {
  int first = seat * INVITATIONS_PER_THREAD + 1;
  for (int index = first; index < first + INVITATIONS_PER_THREAD && index < pool.threads; index++) {
    Seat* helper = &pool.seats[index];
    if (atomic_exchange(&helper->state, WORKER_INVITED) == WORKER_ASLEEP) ring(&helper->bell);
  }
}

// Runs the seat's own share of the tasks, then what is left of the others'.
static void take_part(int seat, char* scratch) {
  for (int step = 0; step < pool.threads; step++) {
    Seat* share = &pool.seats[(seat + step) % pool.threads];
    int64_t begin = atomic_load(&share->next_task);
    while (begin < share->end_task) {
      // Long runs first, for the prefetcher; short ones last, so that threads finish together.
      int64_t left = share->end_task - begin;
      int64_t length = left / 4 > pool.shortest_run ? left / 4 : pool.shortest_run;
      int64_t end = length < left ? begin + length : share->end_task;
      if (atomic_compare_exchange_weak(&share->next_task, &begin, end)) {
        int64_t first = pool.from_the_end ? share->first_task + share->end_task - end : begin;
        pool.job.kernel(pool.job.words, first, first + (end - begin), scratch);
        begin = end;
      }
    }
  }
}

static bool enter_gate(void) {
  int gate = atomic_load(&pool.gate);
  while (gate & GATE_OPEN) {
    if (atomic_compare_exchange_weak(&pool.gate, &gate, gate + GATE_WORKER)) return true;
  }
  return false;
}

static void leave_gate(void) {
  if (atomic_fetch_sub(&pool.gate, GATE_WORKER) == (GATE_WORKER | GATE_CALLER_ASLEEP)) {
    ring(&pool.seats[0].bell);
  }
}

static void shut_gate_and_wait(void) {
  atomic_fetch_and(&pool.gate, ~GATE_OPEN);
  if (spin_until(&pool.gate, 0)) return;
  atomic_fetch_or(&pool.gate, GATE_CALLER_ASLEEP);
  sleep_until(&pool.seats[0].bell, &pool.gate, GATE_CALLER_ASLEEP);
}

// Linux, in a virtual machine above all, may wake a worker on the caller's own CPU and leave it
// there for a second while another idles. Barring that CPU for a moment moves it at once.
static void leave_callers_cpu(void) {
#ifdef __linux__
  int cpu = sched_getcpu();
  cpu_set_t allowed, others;
  if (cpu < 0 || cpu != atomic_load(&pool.caller_cpu)) return;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  others = allowed;
  CPU_CLR(cpu, &others);
  if (CPU_COUNT(&others) > 0 && sched_setaffinity(0, sizeof others, &others) == 0) {
    sched_setaffinity(0, sizeof allowed, &allowed);
  }
#endif
}

static void* worker_main(void* argument) {
  Seat* self = argument;
  int seat = (int)(self - pool.seats);
  for (;;) {
    int idle = WORKER_IDLE;
    if (!spin_until(&self->state, WORKER_INVITED) &&
        atomic_compare_exchange_strong(&self->state, &idle, WORKER_ASLEEP)) {
      sleep_until(&self->bell, &self->state, WORKER_INVITED);
    }
    atomic_store(&self->state, WORKER_IDLE);
    leave_callers_cpu();
    if (!enter_gate()) continue;
    // The invitation may date from an earlier job, which had more seats than this one.
    char* scratch = seat < pool.threads ? thread_scratch(pool.job.scratch_bytes) : NULL;
    if (scratch) {
      // If the caller flushes denormals, all must, or results would depend on who ran a task.
      fesetenv(&pool.float_environment);
      invite_helpers(seat);
      take_part(seat, scratch);
    }
    leave_gate();
  }
  return NULL;
}

// Starts workers until there are `wanted`, or the system allows no more.
static void hire_workers(int wanted) {
  // Workers inherit this mask. Faults stay unblocked, so that a crash still reaches its handler.
  sigset_t blocked, previous;
  sigfillset(&blocked);
  sigdelset(&blocked, SIGSEGV);
  sigdelset(&blocked, SIGBUS);
  sigdelset(&blocked, SIGILL);
  sigdelset(&blocked, SIGFPE);
  pthread_sigmask(SIG_SETMASK, &blocked, &previous);

  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_attr_setstacksize(&attributes, WORKER_STACK_BYTES);
  while (pool.workers < wanted) {
    Seat* seat = &pool.seats[pool.workers + 1];
    atomic_store(&seat->state, WORKER_IDLE);
    init_bell(&seat->bell);
    pthread_t thread;
    if (pthread_create(&thread, &attributes, worker_main, seat) != 0) break;
    pool.workers++;
  }
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static void share_out(const Job* job, int threads) {
  int64_t share = job->tasks / threads, extra = job->tasks % threads, begin = 0;
  for (int seat = 0; seat < threads; seat++) {
    atomic_store_explicit(&pool.seats[seat].next_task, begin, memory_order_relaxed);
    pool.seats[seat].first_task = begin;
    begin += share + (seat < extra);
    pool.seats[seat].end_task = begin;
  }
  pool.job = *job;
  pool.threads = threads;
  pool.from_the_end = !pool.from_the_end;
  pool.shortest_run = share / 32 + 1;
  fegetenv(&pool.float_environment);
}

static void run_on_pool(const Job* job, int threads, char* scratch) {
#ifdef __linux__
  atomic_store_explicit(&pool.caller_cpu, sched_getcpu(), memory_order_relaxed);
#endif
  if (pool.workers < threads - 1) hire_workers(threads - 1);
  share_out(job, pool.workers < threads - 1 ? pool.workers + 1 : threads);
  atomic_store(&pool.gate, GATE_OPEN);
  invite_helpers(0);
  take_part(0, scratch);
  shut_gate_and_wait();
}

// One seat is enough for a borrowed thread that is given several, since it helps all the others.
static void take_seat(int64_t seat, int64_t end, void* unused) {
  char* scratch = thread_scratch(pool.job.scratch_bytes);
  fenv_t own;
  fegetenv(&own);
  fesetenv(&pool.float_environment);
  if (scratch) take_part((int)seat, scratch);
  fesetenv(&own);
}

static void run_on_borrowed(const Job* job, int threads, char* scratch) {
  share_out(job, threads);
  borrowed->parallel_for(0, threads, 1, take_seat, NULL);
  take_part(0, scratch);  // Nothing is left, unless that has failed.
}

static int thread_limit(void) {
  uint32_t count, most = atomic_load(&pool.borrowing_limit);
  if (!borrowed || borrowed->count(&count)) return atomic_load(&pool.thread_limit);
  return count < most ? count : most;
}

// Runs every task of the job once. Returns false, having run none, when memory runs out.
static bool run_job(const Job* job, bool parallel) {
  if (job->tasks == 0) return true;
  char* scratch = NULL;
  if (job->scratch_bytes > 0 && !(scratch = thread_scratch(job->scratch_bytes))) return false;

  int threads = parallel ? thread_limit() : 1;
  if (threads > job->tasks) threads = (int)job->tasks;
  // A caller that finds the pool busy works alone: the cores are taken anyway.
  if (parallel && !atomic_exchange(&pool.busy, true)) {
    bool lent = threads > 1 && borrowed && borrowed->process == getpid();
    (lent ? run_on_borrowed : run_on_pool)(job, threads, scratch);
    atomic_store(&pool.busy, false);
  } else {
    job->kernel(job->words, 0, job->tasks, scratch);
  }
  return true;
}

void opgen_set_threads(int count, bool chosen) {
  if (count > MAX_THREADS) count = MAX_THREADS;
  atomic_store(&pool.thread_limit, count);
  atomic_store(&pool.borrowing_limit, chosen ? count : MAX_THREADS);
}

void opgen_borrow_threads(const OpgenThreads* threads) { borrowed = threads; }

// A forked child has no workers, and no job, whatever its parent was doing.
static void reset_pool(void) {
  pool.workers = 0;
  atomic_store(&pool.busy, false);
  atomic_store(&pool.gate, 0);
  init_bell(&pool.seats[0].bell);
}

// It comes before the constructors of a program that is linked with it, which may call an op.
__attribute__((constructor(101))) static void init_pool(void) {
  reset_pool();
  pthread_key_create(&scratch_key, free);
  pthread_atfork(NULL, NULL, reset_pool);
}
