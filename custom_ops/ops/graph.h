// Records a sequence of CPU kernel calls, so that a decode step can be repeated without its Python.
#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <vector>

#include "common/kernels.h"
#include "cpu/buffers.h"

namespace fd {

// Graphs that never run at the same time, and therefore share the memory for their activations.
// That memory stays at its address for as long as the set lives. The caller keeps every other
// tensor that a graph uses alive, and changes a graph's inputs by writing into them.
struct GraphSet {
  std::shared_ptr<BufferPool> pool =
      std::make_shared<BufferPool>(std::numeric_limits<size_t>::max());
  std::vector<std::vector<std::function<void(const Queue&)>>> graphs;
  bool defers = false;  // the calls that are being recorded run only in a replay
};

// The set whose last graph this thread is recording, if any.
inline thread_local GraphSet* recording = nullptr;

}  // namespace fd
