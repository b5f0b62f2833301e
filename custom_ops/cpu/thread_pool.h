// The thread pool. Threads spin within a step and sleep between requests.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels.h"

namespace fd {

void set_num_threads(int count);
int num_threads();

using Task = void (*)(const void* context, int64_t index);
void run_tasks(int64_t count, Task task, const void* context);

// Calls body(i) for each i below count, and rethrows the first exception. A thread takes a run of
// consecutive indices, in order, so neighbouring tasks should read neighbouring memory. Calls do
// not nest.
template <class Body>
void parallel_for(int64_t count, const Body& body) {
  const Task task = [](const void* context, int64_t i) { (*static_cast<const Body*>(context))(i); };
  run_tasks(count, task, &body);
}

// The same for work too small to hand out one index at a time.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  parallel_for(ceil_div(count, grain), [&](int64_t task) {
    for (int64_t i = task * grain; i < std::min(count, (task + 1) * grain); ++i) body(i);
  });
}

}  // namespace fd
