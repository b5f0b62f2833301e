// From logits to token ids and log-probabilities.
#include "op.h"

namespace fd {
namespace {

Tensors sample(const Tensor& logits, const Tensor& reals, const Tensor& integers,
               const Tensor& lists) {
  const Op op(logits);
  const int64_t rows = size(logits, 0), vocab = size(logits, 1), lists_size = size(lists, 0);
  require(vocab > 0, "the vocabulary is empty");
  const auto ids = op.output<int32_t>({rows});
  op.launch(&Kernels::sample,
            {op.data<float>(logits, "logits", {rows, vocab}),
             reinterpret_cast<SampleReals*>(
                 op.data<float>(reals, "reals", {rows, sizeof(SampleReals) / sizeof(float)})),
             reinterpret_cast<SampleIntegers*>(op.data<int64_t>(
                 integers, "integers", {rows, sizeof(SampleIntegers) / sizeof(int64_t)})),
             op.data<int32_t>(lists, "lists", {lists_size}), ids.data, rows, vocab, lists_size});
  return {ids.tensor};
}

Tensors adjust(const Tensor& logits, const Tensor& allowed, const Tensor& starts, const Tensor& ids,
               const Tensor& biases) {
  const Op op(logits);
  const int64_t rows = size(logits, 0), vocab = size(logits, 1), biased = size(ids, 0);
  const auto out = op.output<float>({rows, vocab});
  op.launch(&Kernels::adjust,
            {op.data<float>(logits, "logits", {rows, vocab}),
             op.data<int32_t>(allowed, "allowed", {rows, ceil_div(vocab, 32)}),
             op.data<int32_t>(starts, "starts", {rows + 1}), op.data<int32_t>(ids, "ids", {biased}),
             op.data<float>(biases, "biases", {biased}), out.data, rows, vocab, biased});
  return {out.tensor};
}

Tensors logprobs(const Tensor& logits, const Tensor& chosen, int64_t top) {
  const Op op(logits);
  const int64_t rows = size(logits, 0), vocab = size(logits, 1);
  require(top >= 0 && top <= vocab, "the number of top log-probabilities exceeds the vocabulary");
  const auto ids = op.output<int32_t>({rows, 1 + top}), ranks = op.output<int32_t>({rows});
  const auto values = op.output<float>({rows, 1 + top});
  op.launch(&Kernels::logprobs, {op.data<float>(logits, "logits", {rows, vocab}),
                                 op.data<int32_t>(chosen, "chosen", {rows}), ids.data, values.data,
                                 ranks.data, rows, vocab, top});
  return {ids.tensor, values.tensor, ranks.tensor};
}

}  // namespace
}  // namespace fd

PD_BUILD_OP(fd_sample)
    .Inputs({"logits", "reals", "integers", "lists"})
    .Outputs({"ids"})
    .SetKernelFn(PD_KERNEL(fd::sample));

PD_BUILD_OP(fd_adjust)
    .Inputs({"logits", "allowed", "starts", "ids", "biases"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::adjust));

PD_BUILD_OP(fd_logprobs)
    .Inputs({"logits", "chosen"})
    .Attrs({"top: int64_t"})
    .Outputs({"ids", "logprobs", "ranks"})
    .SetKernelFn(PD_KERNEL(fd::logprobs));
