// A block of 32 threads on the host: each is a fibre, which runs until its next vote or barrier.
//
// The last thread goes first, so code that lacks a barrier reads what is not written yet. Threads
// that meet at different places are an error, as they would hang a GPU.

#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.

#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>

namespace {

constexpr int kThreads = 32;
constexpr size_t kStackBytes = 8 << 20;

struct Fibre {
  ucontext_t start;
  jmp_buf resume;  // Unlike swapcontext, this makes no system call.
  const void* waits_at;
  bool has_started;
  char* stack = static_cast<char*>(malloc(kStackBytes));
} fibres[kThreads];

jmp_buf scheduler;
void (*kernel)(const void*);
const void* argument;
int block, thread;
bool votes, outcome;

void wait_at(const void* place) {
  fibres[thread].waits_at = place;
  if (!_setjmp(fibres[thread].resume)) _longjmp(scheduler, 1);
}

void run_thread() {
  kernel(argument);
  wait_at(nullptr);
}

void resume(Fibre& fibre) {
  if (_setjmp(scheduler)) return;
  if (fibre.has_started) _longjmp(fibre.resume, 1);
  fibre.has_started = true;
  getcontext(&fibre.start);
  fibre.start.uc_stack = {fibre.stack, 0, kStackBytes};
  makecontext(&fibre.start, run_thread, 0);
  setcontext(&fibre.start);
}

}  // namespace

extern "C" {

int strict_read_ptx_sreg_tid_x() { return thread; }
int strict_read_ptx_sreg_ctaid_x() { return block; }
void strict_bar_warp_sync(int) { wait_at(__builtin_return_address(0)); }

bool strict_vote_any_sync(int, uint8_t flag) {
  votes |= flag & 1;
  wait_at(__builtin_return_address(0));
  return outcome;
}

// Return whether the threads stayed together.
bool strict_run_block(void (*function)(const void*), const void* parameter, int number) {
  kernel = function, argument = parameter, block = number;
  for (auto& fibre : fibres) fibre.has_started = false;
  do {
    outcome = votes, votes = false;
    for (thread = kThreads - 1; thread >= 0; --thread) resume(fibres[thread]);
    for (const auto& fibre : fibres) {
      if (fibre.waits_at != fibres[0].waits_at) return false;
    }
  } while (fibres[0].waits_at);
  return true;
}
}
