// Runs a GPU grid on the host: a fiber for each thread, one workgroup at a time.
#pragma once

#include <cstddef>

namespace fibers {

struct Thread {
  int index, threads, block, blocks;
};

extern Thread current;

// Calls body(argument, shared) for each thread. The shared memory starts full of NaN.
void run_grid(int blocks, int threads, int wave, size_t shared_bytes,
              void (*body)(const void*, void*), const void* argument);

void barrier();

// Waits for the whole wave, after which `exchange` is called once with every lane's `own`.
// The process aborts if a lane is elsewhere.
void meet(void* own, void (*exchange)(void* const* lanes));

}  // namespace fibers
