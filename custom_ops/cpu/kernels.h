// What the CPU kernels share, and the choice of their instruction set.
#pragma once

#include <string>
#include <vector>

#include "common/kernels.h"

namespace fd {

// A panel is [k / 2][kPanel][2]: each cache line holds the weights of 16 outputs for k and k + 1.
constexpr int kLine = kCpuDepth * kPanel;
// A block is the unit of a thread's work. A core gets the most bandwidth from a few long streams,
// so a matrix is stored as [kStreams][blocks] panels: a block's panels are read side by side, and
// each runs straight on into the next block's.
constexpr int kStreams = kBlock / kPanel;

// The instruction sets that this CPU runs, best first.
const std::vector<const Kernels*>& supported_kernels();
const Kernels& kernels();
bool select_kernels(const std::string& isa);

}  // namespace fd
