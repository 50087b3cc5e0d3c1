// Calls the functions of a library for another process, which cannot load it: vector_harness.py.
//
// A request is a name of 64 bytes, a count, and that many arguments. The answer is the bytes of each
// array, as the call has left them.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_ARGUMENTS = 8 };

// A number, or an address in an array. The array's bytes follow, and `start` is where they were.
typedef struct {
  uint64_t value, is_address, start, size;
} Argument;

typedef void Function(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);

static void receive(void* to, size_t bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) exit(0);
}

int main(int argc, char** argv) {
  void* library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
  const uint64_t page = sysconf(_SC_PAGESIZE);
  for (;;) {
    char name[64], *mappings[MOST_ARGUMENTS], *copies[MOST_ARGUMENTS];
    uint64_t count, lengths[MOST_ARGUMENTS], w[MOST_ARGUMENTS] = {0};
    Argument arguments[MOST_ARGUMENTS];
    receive(name, sizeof name);
    receive(&count, sizeof count);
    Function* function = library ? dlsym(library, name) : NULL;
    if (!function || count > MOST_ARGUMENTS) return 1;

    for (uint64_t i = 0; i < count; i++) {
      Argument* given = &arguments[i];
      receive(given, sizeof *given);
      w[i] = given->value;
      if (!given->is_address) continue;
      // The copy keeps its place in a page, between two pages that cannot be touched.
      const uint64_t offset = given->start % page;
      lengths[i] = (offset + given->size + page - 1) / page * page + 2 * page;
      mappings[i] = mmap(NULL, lengths[i], PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      mprotect(mappings[i] + page, lengths[i] - 2 * page, PROT_READ | PROT_WRITE);
      copies[i] = mappings[i] + page + offset;
      receive(copies[i], given->size);
      w[i] += (uint64_t)copies[i] - given->start;
    }
    function(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7]);
    for (uint64_t i = 0; i < count; i++) {
      if (!arguments[i].is_address) continue;
      fwrite(copies[i], 1, arguments[i].size, stdout);
      munmap(mappings[i], lengths[i]);
    }
    fflush(stdout);
  }
}
