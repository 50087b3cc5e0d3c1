// Stacks that the scheduler switches between, within one thread of the host.
#pragma once

#if defined(__x86_64__) && defined(__ELF__) && !defined(OPGEN_SIM_UCONTEXT)

// swapcontext makes a system call for the signal mask, which takes many times longer than this.
extern "C" __attribute__((visibility("hidden"))) void opgen_sim_switch(void** from, void* to);
asm(R"(
  .pushsection .text
  .globl opgen_sim_switch
  .hidden opgen_sim_switch
  .type opgen_sim_switch, @function
opgen_sim_switch:
  pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
  ret
  .popsection
)");

struct Fiber {
  void* stack_pointer;

  // `entry` never returns. The end of the stack is 16-byte aligned.
  void prepare(void (*entry)(), char* stack, unsigned long size) {
    void** frame = reinterpret_cast<void**>(stack + size) - 8;  // 6 registers, entry, its caller
    for (int slot = 0; slot < 8; ++slot) frame[slot] = nullptr;
    frame[6] = reinterpret_cast<void*>(entry);
    stack_pointer = frame;
  }
  void switch_to(Fiber& next) { opgen_sim_switch(&stack_pointer, next.stack_pointer); }
};

#else

#include <ucontext.h>

struct Fiber {
  ucontext_t context;

  void prepare(void (*entry)(), char* stack, unsigned long size) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = size;
    context.uc_link = nullptr;
    makecontext(&context, entry, 0);
  }
  void switch_to(Fiber& next) { swapcontext(&context, &next.context); }
};

#endif
