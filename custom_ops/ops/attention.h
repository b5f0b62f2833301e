// What the two kinds of attention share.
#pragma once

#include "op.h"

namespace fd {

// For queries [tokens, heads, cache.head_dim], and an output of that size.
inline AttentionArgs attention_args(const Op& op, const Tensor& queries, const KvCache& cache,
                                    const Tensor& positions, const Tensor& query_starts,
                                    const Tensor& table_starts, const Tensor& block_ids,
                                    int64_t block_size, float scale, Bf16* out) {
  const int64_t tokens = size(queries, 0), heads = size(queries, 1);
  const int64_t bounds = size(query_starts, 0), table_size = size(block_ids, 0);
  require(bounds > 0 && block_size > 0 && scale > 0,
          "attention needs sequence starts, a block size and a positive scale");
  return {op.data<Bf16>(queries, "queries", {tokens, heads, cache.head_dim}),
          op.data<int32_t>(positions, "positions", {tokens}),
          op.data<int32_t>(query_starts, "query_starts", {bounds}),
          op.data<int32_t>(table_starts, "table_starts", {bounds}),
          op.data<int32_t>(block_ids, "block_ids", {table_size}),
          out,
          cache,
          tokens,
          heads,
          bounds - 1,
          table_size,
          block_size,
          scale};
}

}  // namespace fd
