// What a kernel compiled for the host and the scheduler that runs it know of each other.
#pragma once

namespace opgen_sim {

struct Index {
  unsigned x, y, z;
};

// Why a thread hands control back.
enum Stop { exited, barrier, shuffle };

// Each kernel library exports one of these as `opgen_sim_kernel`.
struct Kernel {
  const char* name;
  void (*run_thread)(const void* params);
  unsigned long params_size;
  unsigned max_threads;
  unsigned max_shared_size;
  char* shared_begin;
  char* shared_end;

  // The scheduler sets the rest.
  Index thread, block, block_size, grid_size;
  bool (*sync_block)(bool vote, int line);  // Returns whether any thread voted.
  const unsigned long long* (*exchange)(unsigned long long bits, int line);  // Returns each lane's.
  void (*fail)(const char* cause, int line);
};

}  // namespace opgen_sim
