// Multi-head latent attention: its cache, the attention, and the products for each head.
#include "common/latent.h"

#include "attention.h"
#include "packed.h"

namespace fd {
namespace {

constexpr bool fits(int64_t size, int64_t most) {
  return size > 0 && size <= most && size % kLatentStep == 0;
}

void require_sizes(int64_t latent_dim, int64_t rope_dim) {
  require(fits(latent_dim, kMaxLatent) && fits(rope_dim, kMaxRope),
          "the latent and the rotary key must be multiples of 8, up to 512 and 64");
}

KvCache checked_cache(const Op& op, const Tensor& cache, int64_t latent_dim, int64_t rope_dim) {
  require_sizes(latent_dim, rope_dim);
  const int64_t groups = size(cache, 0);
  return {op.data<Bf16>(cache, "cache", {groups, kPanel, latent_dim + rope_dim}), groups, 1,
          latent_dim};
}

Tensors new_latent_cache(const Tensor& like, int64_t slots, int64_t latent_dim, int64_t rope_dim) {
  require_sizes(latent_dim, rope_dim);
  return {
      Op(like).zeros(DataType::BFLOAT16, {ceil_div(slots, kPanel), kPanel, latent_dim + rope_dim})};
}

void latent_cache(const Tensor& queries, const Tensor& compressed, const Tensor& weight,
                  const Tensor& table, const Tensor& slots, Tensor& cache, int64_t heads,
                  float epsilon, Tensor* plain_out, Tensor* turned_out, Tensor* /*cache_out*/) {
  const Op op(queries);
  const int64_t tokens = size(queries, 0), latent_dim = size(weight, 0), rope_dim = size(table, 1);
  const KvCache kv = checked_cache(op, cache, latent_dim, rope_dim);
  const int64_t plain_dim = heads > 0 ? size(queries, 1) / heads - rope_dim : 0;
  require(fits(plain_dim, kMaxLatent),
          "a head's columns that do not turn must be a multiple of 8, up to 512");
  const auto plain = op.output<Bf16>({tokens, heads, plain_dim}),
             turned = op.output<Bf16>({tokens, heads, rope_dim});
  op.launch(&Kernels::latent_cache,
            {op.data<float>(queries, "queries", {tokens, heads * (plain_dim + rope_dim)}),
             op.data<float>(compressed, "compressed", {tokens, latent_dim + rope_dim}),
             op.data<float>(weight, "weight", {latent_dim}),
             op.data<float>(table, "table", {tokens, rope_dim}),
             op.data<int32_t>(slots, "slots", {tokens}), plain.data, turned.data, kv.data, tokens,
             heads, plain_dim, latent_dim, rope_dim, kv.groups * kPanel, epsilon});
  plain_out->set_impl(plain.tensor.impl());
  turned_out->set_impl(turned.tensor.impl());
}

Tensors latent_attention(const Tensor& queries, const Tensor& turned, const Tensor& cache,
                         const Tensor& positions, const Tensor& query_starts,
                         const Tensor& table_starts, const Tensor& block_ids, int64_t block_size,
                         float scale) {
  const Op op(queries);
  const int64_t tokens = size(queries, 0), heads = size(queries, 1), rope_dim = size(turned, 2);
  require(heads > 0, "attention needs at least one head");
  const KvCache kv = checked_cache(op, cache, size(queries, 2), rope_dim);
  const auto out = op.output<Bf16>({tokens, heads, kv.head_dim});
  op.launch(&Kernels::latent_attention,
            {attention_args(op, queries, kv, positions, query_starts, table_starts, block_ids,
                            block_size, scale, out.data),
             op.data<Bf16>(turned, "turned", {tokens, heads, rope_dim}), rope_dim});
  return {out.tensor};
}

Tensors head_linear(const Tensor& x, const Tensor& weight, int64_t n, bool joined) {
  const Op op(x);
  const int64_t tokens = size(x, 0), heads = size(x, 1), k = size(x, 2);
  require(heads > 0 && fits(k, kMaxLatent), "a head's inputs must be a multiple of 8, up to 512");
  const Bf16* packed = packed_data(op, weight, "weight", heads, n, k);
  const auto out = op.output<Bf16>(joined ? Shape{tokens, heads * n} : Shape{tokens, heads, n});
  op.launch(&Kernels::head_linear,
            {op.data<Bf16>(x, "x", {tokens, heads, k}), packed, out.data, tokens, heads, n, k});
  return {out.tensor};
}

}  // namespace
}  // namespace fd

PD_BUILD_OP(fd_new_latent_cache)
    .Inputs({"like"})
    .Attrs({"slots: int64_t", "latent_dim: int64_t", "rope_dim: int64_t"})
    .Outputs({"cache"})
    .SetKernelFn(PD_KERNEL(fd::new_latent_cache));

PD_BUILD_OP(fd_latent_cache)
    .Inputs({"queries", "compressed", "weight", "table", "slots", "cache"})
    .Attrs({"heads: int64_t", "epsilon: float"})
    .Outputs({"plain", "turned", "cache_out"})
    .SetInplaceMap({{"cache", "cache_out"}})
    .SetKernelFn(PD_KERNEL(fd::latent_cache));

PD_BUILD_OP(fd_latent_attention)
    .Inputs({"queries", "turned", "cache", "positions", "query_starts", "table_starts",
             "block_ids"})
    .Attrs({"block_size: int64_t", "scale: float"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::latent_attention));

PD_BUILD_OP(fd_head_linear)
    .Inputs({"x", "weight"})
    .Attrs({"n: int64_t", "joined: bool"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::head_linear));
