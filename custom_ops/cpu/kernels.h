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

// A compact panel is records of plain lines, each with a line of header. k is whole quads of lines.
constexpr int kRecordLines = 256, kQuadLines = 4;
constexpr int64_t compact_lines(int64_t k) { return k / 2 + ceil_div(k / 2, kRecordLines); }

// The instruction sets that this CPU runs, best first.
const std::vector<const Kernels*>& supported_kernels();
const Kernels& kernels();
bool select_kernels(const std::string& isa);

}  // namespace fd
