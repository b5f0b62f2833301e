// A wave runs as far as it can before the next one starts, in alternating order, so that a missing
// barrier gives wrong results.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include "fibers.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

namespace fibers {

Thread current;

namespace {

constexpr int kMaxThreads = 1024, kMaxShared = 64 << 10;
constexpr size_t kStack =
    (64 << 10) + 192;  // the excess keeps stacks out of each other's cache sets

enum class Stop { kMeeting, kBarrier, kEnd };

struct Fiber {
  jmp_buf context;
  char* stack;
  Stop stop;
  void (*exchange)(void* const*);
};

Fiber all[kMaxThreads];
void* offered[kMaxThreads];
jmp_buf scheduler;
int wave_size;
void (*grid_body)(const void*, void*);
const void* grid_argument;
alignas(64) char shared[kMaxShared];

[[noreturn]] void fail(const char* fault) {
  std::fprintf(stderr, "emulated kernel: %s in workgroup %d\n", fault, current.block);
  std::abort();
}

// Hands over to the next lane, or after the last to the scheduler.
void pause(Stop stop) {
  Fiber& fiber = all[current.index];
  fiber.stop = stop;
  if (_setjmp(fiber.context)) return;
  _longjmp(++current.index % wave_size ? all[current.index].context : scheduler, 1);
}

void live() {
  if (!_setjmp(all[current.index].context)) _longjmp(scheduler, 1);
  for (;;) {
    grid_body(grid_argument, shared);
    pause(Stop::kEnd);
  }
}

[[gnu::noinline]] void create(int index) {
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = all[index].stack = static_cast<char*>(std::malloc(kStack));
  start.uc_stack.ss_size = kStack;
  makecontext(&start, live, 0);
  current.index = index;
  if (!_setjmp(scheduler)) setcontext(&start);
}

[[gnu::noinline]] void resume(int first) {
  current.index = first;
  if (!_setjmp(scheduler)) _longjmp(all[first].context, 1);
}

Stop advance_wave(int first) {
  for (const Fiber& lead = all[first];; lead.exchange(offered + first)) {
    resume(first);
    for (int i = first; i < first + wave_size; ++i) {
      if (all[i].stop != lead.stop ||
          (lead.stop == Stop::kMeeting && all[i].exchange != lead.exchange))
        fail("the lanes of a wave parted at a barrier, a shuffle or a matrix instruction");
    }
    if (lead.stop != Stop::kMeeting) return lead.stop;
  }
}

}  // namespace

void run_grid(int blocks, int threads, int wave, size_t shared_bytes,
              void (*body)(const void*, void*), const void* argument) {
  if (threads % wave || threads > kMaxThreads || shared_bytes > kMaxShared)
    fail("a launch that no GPU takes");
  wave_size = wave, grid_body = body, grid_argument = argument;
  for (int i = 0; i < threads; ++i) {
    if (!all[i].stack) create(i);
  }
  static bool backwards = false;
  for (int block = blocks - 1; block >= 0; --block) {
    current = {0, threads, block, blocks};
    std::memset(shared, 0xff, shared_bytes);
    backwards = !backwards;
    for (int ended = 0; ended < threads;) {
      for (int first = 0; first < threads; first += wave)
        ended += wave * (advance_wave(backwards ? threads - wave - first : first) == Stop::kEnd);
      if (ended > 0 && ended < threads) fail("a wave ended while others wait at a barrier");
    }
  }
}

void barrier() { pause(Stop::kBarrier); }

void meet(void* own, void (*exchange)(void* const*)) {
  offered[current.index] = own;
  all[current.index].exchange = exchange;
  pause(Stop::kMeeting);
}

}  // namespace fibers
