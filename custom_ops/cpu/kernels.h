// The CPU kernels' arguments, and the table through which one instruction set's kernels are called.
// Nothing under cpu/ knows Paddle. Arrays are dense and row-major unless a stride is given.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

namespace fd {

using Bf16 = uint16_t;

// Weights are packed into panels, [k / 2][kPanel][2]: each cache line holds the weights of 16
// outputs for k and k + 1. The KV cache groups its slots by the same number.
constexpr int kPanel = 16, kLine = 2 * kPanel;
// Outputs are zero-padded to whole blocks, the unit of a thread's work. A core gets the most
// bandwidth from a few long streams, so a matrix is stored as [kStreams][blocks] panels: a block's
// panels are read side by side, and each runs straight on into the next block's.
constexpr int kStreams = 4, kBlock = kStreams * kPanel;
constexpr int kMaxHeadDim = 256;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Source rows [16 i, 16 i + 16) become panel `first_panel + i * panel_step` of one matrix.
struct PackArgs {
  const Bf16* source;
  Bf16* packed;  // [matrices, n, k]
  int64_t rows, k, stride, n, matrix, first_panel, panel_step;
};

struct LinearArgs {
  const Bf16* x;       // [m, k]
  const Bf16* weight;  // packed if weight_stride < 0, else n rows that far apart
  const float* bias;   // [n] or null
  void* out;           // [m, n], fp32 or bf16
  int64_t m, n, k, weight_stride;
  float scale;
  bool fp32_out;
};

struct EmbeddingArgs {
  const int32_t* ids;  // [tokens]
  const Bf16* packed;  // [vocab, hidden], packed so that a tied head shares it
  float* out;          // [tokens, hidden]
  int64_t tokens, vocab, hidden;
  float scale;
};

struct NormArgs {
  const float* residual;  // [tokens, hidden], as are the other arrays but `weight`
  const Bf16* delta;      // or null
  const float* weight;
  float* residual_out;
  Bf16* out;
  float* out_fp32;  // or null
  int64_t tokens, hidden;
  float delta_scale, epsilon;
};

struct TakeRowsArgs {
  const char* source;
  const int32_t* rows;
  char* out;
  int64_t source_rows, count, row_bytes;
};

struct RouterArgs {
  const float* x;       // [tokens, hidden]
  const float* weight;  // [experts, hidden]
  float* logits;        // [tokens, experts]
  int64_t tokens, hidden, experts;
};

struct TopkSelectArgs {
  const float* logits;  // [tokens, experts]
  const float* bias;    // [experts] or null
  int64_t* ids;         // [tokens, top_k]
  float* weights;       // [tokens, top_k]
  int64_t tokens, experts, top_k;
  bool normalize;
};

struct ExpertFfnArgs {
  const Bf16* x;        // [tokens, hidden]
  const int64_t* ids;   // [tokens, top_k]; -1 is no expert; null sends each token to expert 0
  const Bf16* gate_up;  // per expert, packed, gate and up panels alternating
  const Bf16* down;     // per expert, packed
  Bf16* out;            // [tokens, top_k, hidden]
  int64_t tokens, top_k, experts, hidden, width;
};

struct CombineArgs {
  const Bf16* rows;      // [tokens, top_k, hidden]
  const int64_t* ids;    // [tokens, top_k]
  const float* weights;  // [tokens, top_k]
  Bf16* out;             // [tokens, hidden]
  int64_t tokens, top_k, hidden;
};

struct RotaryTableArgs {
  const int32_t* positions;  // [tokens]
  const float* frequencies;  // [half]
  float* table;              // [tokens, 2, half]: cosines, then sines
  int64_t tokens, half;
};

// One layer's cache is [groups][kv_heads][keys, values][16 slots * padded head size]. Slot s lies
// in group s / 16 whatever the block size. Both halves are laid out as the tile routine reads them:
// keys as [dim / 2][slot][2], values as [dim / 16][slot / 2][16][2].
struct KvCache {
  Bf16* data;
  int64_t groups, kv_heads, head_dim;
};

struct RotaryCacheArgs {
  const float* qkv;      // [tokens, heads + 2 kv_heads, head_dim]
  const float* table;    // [tokens, head_dim]
  const int32_t* slots;  // [tokens]
  Bf16* queries;         // [tokens, heads, head_dim]
  KvCache cache;
  int64_t tokens, heads;
};

struct AttentionArgs {
  const Bf16* queries;          // [tokens, heads, head_dim]
  const int32_t* positions;     // [tokens]
  const int32_t* query_starts;  // [sequences + 1], into tokens
  const int32_t* table_starts;  // [sequences + 1], into block_ids
  const int32_t* block_ids;     // [table_size]
  Bf16* out;                    // [tokens, heads, head_dim]
  KvCache cache;
  int64_t tokens, heads, sequences, table_size, block_size;
  float scale;
};

struct SampleReals {
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
};

// The last four are offsets into SampleArgs::lists and bound a row's three id lists.
struct SampleIntegers {
  int64_t seed, position, top_k, prompt, output, banned, end;
};

struct SampleArgs {
  const float* logits;  // [rows, vocab]
  const SampleReals* reals;
  const SampleIntegers* integers;
  const int32_t* lists;
  int32_t* ids;  // [rows]; -1 where the logits are not finite or every id is banned
  int64_t rows, vocab, lists_size;
};

struct LogprobsArgs {
  const float* logits;    // [rows, vocab]
  const int32_t* chosen;  // [rows]
  int32_t* ids;           // [rows, 1 + top]: the chosen id, then the best ones
  float* logprobs;        // [rows, 1 + top]
  int32_t* ranks;         // [rows], of the chosen id, from 1
  int64_t rows, vocab, top;
};

// Kernels throw std::invalid_argument for an index that is out of range.
struct Kernels {
  const char* isa;
  void (*pack)(const PackArgs&);
  void (*linear)(const LinearArgs&);
  void (*embedding)(const EmbeddingArgs&);
  void (*add_rms_norm)(const NormArgs&);
  void (*take_rows)(const TakeRowsArgs&);
  void (*router)(const RouterArgs&);
  void (*topk_select)(const TopkSelectArgs&);
  void (*expert_ffn)(const ExpertFfnArgs&);
  void (*combine)(const CombineArgs&);
  void (*rotary_table)(const RotaryTableArgs&);
  void (*rotary_cache)(const RotaryCacheArgs&);
  void (*attention)(const AttentionArgs&);
  void (*sample)(const SampleArgs&);
  void (*logprobs)(const LogprobsArgs&);
  // Probes of the machine's limits. The first returns the floating-point operations it made.
  double (*spin_arithmetic)(int64_t rounds);
  void (*read_memory)(const void* data, int64_t bytes, int streams);
};

// How often an expert_ffn call has needed a routed expert's weights. Benchmarks report it.
extern std::atomic<int64_t> experts_read;

// The instruction sets that this CPU runs, best first.
const std::vector<const Kernels*>& supported_kernels();
const Kernels& kernels();
bool select_kernels(const std::string& isa);

}  // namespace fd
