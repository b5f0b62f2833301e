// The kernels' arguments, and the table through which a CPU's or a GPU's kernels are called.
// No kernel knows Paddle. Arrays are dense and row-major unless a stride is given.
#pragma once

#include <cstdint>
#include <functional>

namespace fd {

using Bf16 = uint16_t;

// Weights are packed in panels of kPanel outputs, zero-padded to whole blocks, and the KV cache
// groups its slots by the same number. The order within them is each device's own.
constexpr int kPanel = 16, kBlock = 4 * kPanel;
// The multiple to which a packed weight's k is zero-padded.
constexpr int kCpuDepth = 2, kGpuDepth = 32;
constexpr int kMaxHeadDim = 256;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// A head's length in the KV cache, where it is padded with zeros.
constexpr int cached_head_size(int64_t head_dim, bool on_gpu) {
  return !on_gpu ? round_up(head_dim, kPanel) : head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : 256;
}

// kCompact is bf16 in fewer bytes, on the CPU alone (cpu/compact.h).
enum class Format { kBf16, kInt8, kInt4, kFp8, kCompact };

// How a packed weight is held. In the coded formats (coding.h) an output has a scale for each
// `group` values of k, a power of two. The first group is `phase` values short, as in a slice that
// starts within a checkpoint's block. Pointers to packed weights are Bf16* in every format.
struct Coding {
  Format format = Format::kBf16;
  int group = 0, phase = 0;

  constexpr bool coded() const { return format != Format::kBf16 && !compact(); }
  constexpr bool compact() const { return format == Format::kCompact; }
  constexpr int group_of(int k) const { return (k + phase) >> __builtin_ctz(group); }
};

// Source rows [16 i, 16 i + 16) become panel `first_panel + i * panel_step` of one matrix.
struct PackArgs {
  const Bf16* source;
  Bf16* packed;  // [matrices, n, k]
  int64_t rows, k, stride, n, matrix, first_panel, panel_step;
  // The CPU rounds bf16 rows to integers, and takes FP8 as dense bytes with their `scales`. A GPU's
  // source for a coded format is the [rows, k] matrix that the CPU packed.
  Coding coding = {};
  const float* scales = nullptr;  // [rows, groups]
};

struct LinearArgs {
  const Bf16* x;       // m rows of k, x_stride apart
  const Bf16* weight;  // packed if weight_stride < 0, else n rows that far apart
  const void* bias;    // [n], fp32 or bf16; or null
  void* out;           // [m, n], fp32 or bf16
  int64_t m, n, k, x_stride, weight_stride;
  float scale;
  bool fp32_bias, fp32_out;
  Coding coding = {};
};

struct EmbeddingArgs {
  const int32_t* ids;  // [tokens]
  const Bf16* packed;  // [vocab, hidden], packed so that a tied head shares it
  float* out;          // [tokens, hidden]
  int64_t tokens, vocab, hidden;
  float scale;
  // If not negative, the table is the part from this id on, and other ids give zeros.
  int64_t first_id = -1;
  Coding coding = {};

  constexpr int64_t row_of(int64_t token) const {
    return ids[token] - (first_id < 0 ? 0 : first_id);
  }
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

// How logits become scores. After a softmax a group ranks by its best biased score, and otherwise
// by the sum of its best two.
enum class Scoring { kSoftmax, kSigmoid, kGiven };

constexpr int kMaxExpertGroups = 32;

// Where redundant experts lie. Without `slots`, ids are the experts themselves.
struct Replicas {
  const int32_t* slots;   // [experts, width], padded with -1
  const int32_t* counts;  // [experts]: the slots in each row
  int32_t* picks;         // [experts]: grows by one for each pick
  int64_t width;
};

struct TopkSelectArgs {
  const float* logits;  // [tokens, experts]
  const float* bias;    // [experts] or null; with kGiven, the biased scores [tokens, experts]
  int64_t* ids;         // [tokens, top_k]
  float* weights;       // [tokens, top_k]
  int64_t tokens, experts, top_k;
  bool normalize;
  float scale = 1;
  Scoring scoring = Scoring::kSoftmax;
  int64_t groups = 1, kept_groups = 1;
  const int32_t* live = nullptr;  // [tokens]: negative for a padding row
  float* spread = nullptr;        // [tokens, experts]: weights at picks, else 0; may be `logits`
  Replicas replicas = {};
};

struct ExpertFfnArgs {
  const Bf16* x;          // [tokens, hidden]
  const int64_t* ids;     // [tokens, top_k]; -1 is no expert; null sends each token to expert 0
  const Bf16* gate_up;    // per expert, packed, gate and up panels alternating
  const Bf16* down;       // per expert, packed
  Bf16* out;              // [tokens, top_k, hidden]
  int64_t* experts_read;  // grows by the number of routed experts whose weights were needed
  int64_t tokens, top_k, experts, hidden, width;
  // If positive, about one pick in this many has an expert here, and the others' rows stay
  // unwritten.
  int64_t sparsity = 0;
  Coding gate_up_coding = {}, down_coding = {};
};

struct CombineArgs {
  const Bf16* rows;      // [row_count, hidden]
  const int64_t* ids;    // [tokens, top_k]
  const float* weights;  // [tokens, top_k]
  Bf16* out;             // [tokens, hidden]
  int64_t tokens, top_k, hidden;
  // Rows come in parts of part_rows, one for each run of part_ids ids. Within a part a pick's row
  // is its index, unless parts have one row.
  int part_ids = INT32_MAX, part_rows = INT32_MAX, row_count = INT32_MAX;

  // Negative for no expert.
  constexpr int64_t row_of(int64_t pick) const {
    const int id = ids[pick];
    const int64_t row = int64_t{id / part_ids} * part_rows + (part_rows > 1 ? pick : 0);
    return id >= 0 && row < row_count ? row : -1;
  }
};

struct RotaryTableArgs {
  const int32_t* positions;  // [tokens]
  const float* frequencies;  // [half]
  float* table;              // [tokens, 2, half]: cosines, then sines
  int64_t tokens, half;
  float scale = 1;  // of the pairs that turn, which are those with a frequency
};

// One layer's cache is [groups][kv_heads][keys, values][16 slots * cached_head_size]. Slot s lies
// in group s / 16 whatever the block size.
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
  const float* norms;  // [2, head_dim] or null: weights of each query's, then each key's RMS norm
  float epsilon;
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

struct AdjustArgs {
  const float* logits;     // [rows, vocab]
  const int32_t* allowed;  // [rows, words]: bit i of a row is set if id i may be sampled
  const int32_t* starts;   // [rows + 1], into the next two
  const int32_t* ids;      // [biased], distinct within a row
  const float* biases;     // [biased]
  float* out;              // [rows, vocab]: with the biases, and -inf where not allowed
  int64_t rows, vocab, biased;

  constexpr int64_t words() const { return ceil_div(vocab, 32); }
};

struct LogprobsArgs {
  const float* logits;    // [rows, vocab]
  const int32_t* chosen;  // [rows]
  int32_t* ids;           // [rows, 1 + top]: the chosen id, then the best ones
  float* logprobs;        // [rows, 1 + top]
  int32_t* ranks;         // [rows], of the chosen id, from 1
  int64_t rows, vocab, top;
};

struct CountPicksArgs {
  const int64_t* ids;  // [picks]; -1 is no expert
  int32_t* counts;     // [experts]
  int picks, experts;
};

struct ChooseReplicasArgs {
  static constexpr int kMaxRanks = 1024, kMaxSlots = 4096;
  static constexpr int kMaxCopies = 1024;  // of the experts that have several

  const int64_t* ids;              // [picks], which row `row` counts; -1 is no expert
  const int32_t* counts;           // [rows, experts]
  const int32_t* expert_to_slots;  // [experts, width]
  const int32_t* replica_counts;   // [experts]
  int64_t* out;                    // [picks]
  int32_t* load;                   // [slots], which grows by all rows' picks; or null
  int picks, rows, row, experts, width, ranks, slots_per_rank;
  bool decode;

  constexpr int slots() const { return ranks * slots_per_rank; }
};

// Probes of the machine's limits.
struct SpinArgs {
  int64_t rounds;
  double* operations;  // on the host: receives the number of floating-point operations
};

struct ReadArgs {
  const void* data;
  int64_t bytes;  // a multiple of 1 MiB
  int streams;    // read side by side: 1, 2, 4 or 8
};

// In exchange.h and fp8.h.
struct PostTokensArgs;
struct PostPicksArgs;
struct FlagArgs;
struct CollectArgs;
struct PlacePicksArgs;
struct SumPartsArgs;
struct JoinColumnsArgs;
struct QuantizeArgs;
struct DequantizeArgs;

// In latent.h.
struct LatentCacheArgs;
struct LatentAttentionArgs;
struct HeadLinearArgs;

// Where GPU kernels are queued. CPU kernels ignore it, and have finished when they return.
struct Queue {
  void* stream = nullptr;
  int wave = 0, compute_units = 0;
  // Uninitialised device memory for the kernels that the current call queues.
  std::function<void*(size_t bytes)> scratch;
};

template <class Args>
using Kernel = void (*)(const Args&, const Queue&);

// X(arguments, name). Each device has a function of that name.
// clang-format off
#define FD_KERNELS(X) \
  X(PackArgs, pack) \
  X(LinearArgs, linear) \
  X(EmbeddingArgs, embedding) \
  X(NormArgs, add_rms_norm) \
  X(TakeRowsArgs, take_rows) \
  X(RouterArgs, router) \
  X(TopkSelectArgs, topk_select) \
  X(ExpertFfnArgs, expert_ffn) \
  X(CombineArgs, combine) \
  X(RotaryTableArgs, rotary_table) \
  X(RotaryCacheArgs, rotary_cache) \
  X(AttentionArgs, attention) \
  X(LatentCacheArgs, latent_cache) \
  X(LatentAttentionArgs, latent_attention) \
  X(HeadLinearArgs, head_linear) \
  X(SampleArgs, sample) \
  X(AdjustArgs, adjust) \
  X(LogprobsArgs, logprobs) \
  X(SpinArgs, spin_arithmetic) \
  X(ReadArgs, read_memory) \
  X(PostTokensArgs, post_tokens) \
  X(PostPicksArgs, post_picks) \
  X(FlagArgs, raise_flags) \
  X(FlagArgs, await_flags) \
  X(CollectArgs, collect) \
  X(PlacePicksArgs, place_picks) \
  X(SumPartsArgs, sum_parts) \
  X(JoinColumnsArgs, join_columns) \
  X(QuantizeArgs, quantize) \
  X(DequantizeArgs, dequantize) \
  X(CountPicksArgs, count_picks) \
  X(ChooseReplicasArgs, choose_replicas)
// clang-format on

// An index that is out of range never reaches memory. CPU kernels throw std::invalid_argument for
// it. GPU kernels cannot without waiting for the device, and skip it.
struct Kernels {
  const char* isa;  // a CPU's instruction set, or the GPU architectures compiled in
#define FD_MEMBER(Args, name) Kernel<Args> name;
  FD_KERNELS(FD_MEMBER)
#undef FD_MEMBER
};

}  // namespace fd
