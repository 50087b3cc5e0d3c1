// Blocks of memory for results, and the pool of freed ones, which are its spares. Page faults on a
// fresh block cost more than most kernels do.
//
// An elastic pool may pass its limit for a loop that would otherwise fault the same pages in on
// each turn. The system may take those pages back at any time. The pool gives them back itself
// before it asks for fresh ones, and once they have lain unused for a moment.

#include <sys/mman.h>
#include <unistd.h>

enum {
  HUGE_PAGE_BYTES = 2 << 20,
  // A load waits for an earlier store whose address is equal modulo this.
  ALIAS_PERIOD = 4096,
  MOMENT_NANOSECONDS = 1000000000,
};

// The start of a mapping. Its data begin less than ALIAS_PERIOD bytes further on.
typedef struct Block {
  size_t length;
  size_t held;  // The pages after this many bytes are not in memory.
  size_t data_bytes;
  int64_t freed_at;
  bool offered;  // to the system, since it was freed
  struct Block* newer;
  struct Block* older;
} Block;

static struct {
  pthread_mutex_t mutex;
  Block ring;  // `ring.older` is the newest block, and `ring.newer` the oldest
  size_t bytes;
  size_t limit;
  bool elastic;
  int64_t moment_end;  // a moment after a freed block last passed the limit
  bool looping;        // whether the last block was taken in such a moment
  bool has_timer;
} spares = {PTHREAD_MUTEX_INITIALIZER, {.newer = &spares.ring, .older = &spares.ring}};

static void lock_spares(void) { pthread_mutex_lock(&spares.mutex); }

static void unlock_spares(void) { pthread_mutex_unlock(&spares.mutex); }

static void unlink_spare(Block* block) {
  block->newer->older = block->older;
  block->older->newer = block->newer;
  spares.bytes -= block->held;
}

// Gives back a spare's pages after the first `kept` bytes. Only Linux does so for this advice.
static bool shorten_spare(Block* block, size_t kept) {
#ifdef __linux__
  if (kept && madvise((char*)block + kept, block->length - kept, MADV_DONTNEED) == 0) {
    spares.bytes -= block->held - kept;
    block->held = kept;
    return true;
  }
#endif
  return false;
}

// Gives back as much of the oldest spare as passes `bytes`. The caller holds the lock.
static void trim_oldest(size_t bytes) {
  Block* oldest = spares.ring.newer;
  size_t others = spares.bytes - oldest->held, room = others < bytes ? bytes - others : 0;
  if (shorten_spare(oldest, room / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES)) return;
  unlink_spare(oldest);
  munmap(oldest, oldest->length);
}

static void trim_spares(size_t bytes) {
  while (spares.bytes > bytes) trim_oldest(bytes);
}

static void release_spares(void) {
  lock_spares();
  trim_spares(0);
  spares.moment_end = 0;
  spares.looping = false;
  unlock_spares();
}

static void* trim_unused(void* unused) {
  lock_spares();
  while (spares.bytes > spares.limit) {
    int64_t left = spares.ring.newer->freed_at + MOMENT_NANOSECONDS - nanoseconds();
    if (left <= 0) {
      trim_oldest(spares.limit);
      continue;
    }
    unlock_spares();
    nanosleep(&(struct timespec){left / 1000000000, left % 1000000000}, NULL);
    lock_spares();
  }
  spares.has_timer = false;
  unlock_spares();
  return NULL;
}

// The thread takes no signals.
static bool start_timer(void) {
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  pthread_t thread;
  bool started = pthread_create(&thread, NULL, trim_unused, NULL) == 0;
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  if (started) pthread_detach(thread);
  return started;
}

// Lets the system take a spare's pages if it needs them. Writing the first one withdraws it.
static bool offer_pages(Block* block) {
#ifdef MADV_FREE
  Block head = *block;
  head.offered = madvise(block, block->length, MADV_FREE) == 0;
  *block = head;
#endif
  return block->offered;
}

// The newest spares that fit are not offered, since small pages are slow to offer and to withdraw.
static bool offer_excess(void) {
  size_t room = spares.limit;
  for (Block* block = spares.ring.older; block != &spares.ring; block = block->older) {
    if (block->offered) continue;
    if (block->held <= room) room -= block->held;
    else if (!offer_pages(block)) return false;
  }
  return true;
}

// The caller holds the lock, and `block` has taken the pool past its limit.
static bool may_stay_past_limit(Block* block) {
  spares.moment_end = block->freed_at + MOMENT_NANOSECONDS;
  if (!spares.elastic || !spares.looping) return false;
  return (spares.has_timer || (spares.has_timer = start_timer())) && offer_excess();
}

static void give_block(Block* block) {
  lock_spares();
  block->newer = &spares.ring;
  block->older = spares.ring.older;
  block->older->newer = block;
  spares.ring.older = block;
  block->freed_at = nanoseconds();
  block->offered = false;
  spares.bytes += block->held = block->length;
  if (spares.bytes > spares.limit && !may_stay_past_limit(block)) trim_spares(spares.limit);
  unlock_spares();
}

// Takes the newest spare that wastes little: it is the likeliest to be in the CPU's cache.
static Block* take_spare(size_t length) {
  Block* found = NULL;
  lock_spares();
  for (Block* block = spares.ring.older; block != &spares.ring; block = block->older) {
    if (block->length >= length && block->length - length <= length / 4) {
      unlink_spare(found = block);
      break;
    }
  }
  spares.looping = nanoseconds() < spares.moment_end;
  if (!found || found->held < length) trim_spares(spares.limit);
  unlock_spares();
  return found;
}

static Block* map_block(size_t length) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE);
  length = (length + page - 1) / page * page;
  // Huge pages need an aligned start, so map more than enough and cut both ends off.
  size_t slack = length >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 0;
  char* start = mmap(NULL, length + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (start == MAP_FAILED) return NULL;
  if (slack) {
    size_t head = -(uintptr_t)start % HUGE_PAGE_BYTES;
    if (head) munmap(start, head);
    start += head;
    munmap(start + length, slack - head);
#ifdef MADV_HUGEPAGE
    madvise(start, length, MADV_HUGEPAGE);
#endif
  }
  Block* block = (Block*)start;
  block->length = length;
  return block;
}

// A block of at least this length, or NULL.
static Block* take_block(size_t length) {
  Block* block = take_spare(length);
  if (block || (block = map_block(length))) return block;
  release_spares();
  return map_block(length);
}

// A child that kept the spares would make both processes copy them on the next write.
static void drop_spares_in_child(void) {
  trim_spares(0);
  spares.has_timer = spares.looping = false;
  unlock_spares();
}
