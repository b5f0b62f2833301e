// The KV cache, the rotary embedding and paged attention.
#include "attention.h"

namespace fd {
namespace {

void require_head_dim(int64_t head_dim) {
  require(head_dim > 0 && head_dim % 2 == 0 && head_dim <= kMaxHeadDim,
          "head_dim must be even and at most 256");
}

KvCache checked_cache(const Op& op, const Tensor& cache, int64_t heads, int64_t head_dim) {
  require_head_dim(head_dim);
  const int64_t groups = size(cache, 0), kv_heads = size(cache, 1);
  require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0,
          "the query heads must be a multiple of the KV heads");
  return {op.data<Bf16>(cache, "cache",
                        {groups, kv_heads, 2, kPanel * cached_head_size(head_dim, op.gpu())}),
          groups, kv_heads, head_dim};
}

Tensors new_kv_cache(const Tensor& like, int64_t slots, int64_t kv_heads, int64_t head_dim) {
  const Op op(like);
  require_head_dim(head_dim);
  return {op.zeros(DataType::BFLOAT16, {ceil_div(slots, kPanel), kv_heads, 2,
                                        kPanel * cached_head_size(head_dim, op.gpu())})};
}

Tensors rotary_table(const Tensor& positions, const Tensor& frequencies, float scale) {
  const Op op(positions);
  const int64_t tokens = size(positions, 0), half = size(frequencies, 0);
  const auto table = op.output<float>({tokens, 2 * half});
  op.launch(&Kernels::rotary_table,
            {op.data<int32_t>(positions, "positions", {tokens}),
             op.data<float>(frequencies, "frequencies", {half}), table.data, tokens, half, scale});
  return {table.tensor};
}

void rotary_cache(const Tensor& qkv, const Tensor& table, const Tensor& slots, Tensor& cache,
                  const OptionalTensor& norms, int64_t heads, float epsilon, Tensor* queries,
                  Tensor* /*cache_out*/) {
  const Op op(qkv);
  const int64_t tokens = size(qkv, 0), head_dim = size(table, 1);
  const KvCache kv = checked_cache(op, cache, heads, head_dim);
  const auto out = op.output<Bf16>({tokens, heads, head_dim});
  op.launch(&Kernels::rotary_cache,
            {op.data<float>(qkv, "qkv", {tokens, (heads + 2 * kv.kv_heads) * head_dim}),
             op.data<float>(table, "table", {tokens, head_dim}),
             op.data<int32_t>(slots, "slots", {tokens}), out.data, kv, tokens, heads,
             op.data<float>(norms, "norms", {2 * head_dim}), epsilon});
  queries->set_impl(out.tensor.impl());
}

Tensors attention(const Tensor& queries, const Tensor& cache, const Tensor& positions,
                  const Tensor& query_starts, const Tensor& table_starts, const Tensor& block_ids,
                  int64_t block_size, float scale) {
  const Op op(queries);
  const int64_t tokens = size(queries, 0), heads = size(queries, 1), head_dim = size(queries, 2);
  const KvCache kv = checked_cache(op, cache, heads, head_dim);
  const auto out = op.output<Bf16>({tokens, heads * head_dim});
  op.launch(&Kernels::attention,
            attention_args(op, queries, kv, positions, query_starts, table_starts, block_ids,
                           block_size, scale, out.data));
  return {out.tensor};
}

}  // namespace
}  // namespace fd

PD_BUILD_OP(fd_new_kv_cache)
    .Inputs({"like"})
    .Attrs({"slots: int64_t", "kv_heads: int64_t", "head_dim: int64_t"})
    .Outputs({"cache"})
    .SetKernelFn(PD_KERNEL(fd::new_kv_cache));

PD_BUILD_OP(fd_rotary_table)
    .Inputs({"positions", "frequencies"})
    .Attrs({"scale: float"})
    .Outputs({"table"})
    .SetKernelFn(PD_KERNEL(fd::rotary_table));

PD_BUILD_OP(fd_rotary_cache)
    .Inputs({"qkv", "table", "slots", "cache", paddle::Optional("norms")})
    .Attrs({"heads: int64_t", "epsilon: float"})
    .Outputs({"queries", "cache_out"})
    .SetInplaceMap({{"cache", "cache_out"}})
    .SetKernelFn(PD_KERNEL(fd::rotary_cache));

PD_BUILD_OP(fd_attention)
    .Inputs({"queries", "cache", "positions", "query_starts", "table_starts", "block_ids"})
    .Attrs({"block_size: int64_t", "scale: float"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::attention));
