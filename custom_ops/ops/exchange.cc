// Rows between ranks. These ops write into tensors that they are given, which exist before the
// rows arrive.
#include "common/exchange.h"

#include "op.h"

namespace fd {
namespace {

int64_t row_bytes(const Tensor& rows) {
  int64_t bytes = phi::SizeOf(rows.dtype());
  for (int axis = 1; axis < rows.dims().size(); ++axis) bytes *= rows.dims()[axis];
  return bytes;
}

char* bytes_of(const Op& op, const Tensor& tensor) {
  return static_cast<char*>(op.address(tensor));
}

char* const* window_table(const Op& op, const Tensor& windows, int64_t own) {
  require(own >= 0 && own < size(windows, 0), "the rank is not among its peers");
  return reinterpret_cast<char* const*>(op.data<int64_t>(windows, "windows", {kAny}));
}

// The outbox has the size of a window, also where it is never used, and so bounds every plane.
class Post {
 public:
  Post(const Op& op, const Tensor& windows, const Tensor& outbox, int64_t own, int64_t capacity)
      : targets{window_table(op, windows, own), bytes_of(op, outbox), size(windows, 0), own,
                capacity},
        size_(outbox.numel() * phi::SizeOf(outbox.dtype())) {}

  int64_t plane(int64_t offset, int64_t bytes) const {
    require(offset >= 0 && offset % 16 == 0 && targets.capacity >= 0 &&
                offset + targets.peers * targets.capacity * bytes <= size_,
            "the rows do not fit the window");
    return offset;
  }

  const Targets targets;

 private:
  int64_t size_;
};

void post_tokens(Tensor& outbox, const Tensor& windows, const Tensor& ids, const Tensor& rows,
                 const OptionalTensor& scales, const OptionalTensor& sent, int64_t own,
                 int64_t capacity, const Shape& offsets, int64_t first_slot, int64_t slots) {
  const Op op(outbox);
  const Post post(op, windows, outbox, own, capacity);
  const int64_t tokens = size(ids, 0), top_k = size(ids, 1);
  // Paddle passes an optional tensor without rows as absent.
  require(tokens <= capacity && offsets.size() >= 2u + !!scales,
          "the tokens do not fit the window");
  PostTokensArgs args{post.targets,
                      op.data<int64_t>(ids, "topk_idx", {tokens, top_k}),
                      post.plane(offsets[0], 8 * top_k),
                      tokens,
                      top_k,
                      {first_slot, slots},
                      {},
                      op.data<bool>(sent, "sent", {tokens, post.targets.peers})};
  for (int p = 0; p < 1 + !!scales; ++p) {
    const Tensor& plane = p ? *scales : rows;
    require(size(plane, 0) == tokens, "x and topk_idx differ in their number of tokens");
    args.planes[p] = {bytes_of(op, plane), post.plane(offsets[1 + p], row_bytes(plane)),
                      row_bytes(plane)};
  }
  op.launch(&Kernels::post_tokens, args);
}

void post_picks(Tensor& outbox, const Tensor& windows, const Tensor& rows, const Tensor& marks,
                int64_t own, int64_t offset, bool marks_are_rows) {
  const Op op(outbox);
  const Post post(op, windows, outbox, own, marks.numel() / size(windows, 0));
  op.launch(&Kernels::post_picks,
            {post.targets, bytes_of(op, rows), op.data<int64_t>(marks, "marks", {kAny, kAny}),
             post.plane(offset, row_bytes(rows)), size(rows, 0), row_bytes(rows), marks_are_rows});
}

// Waits if `seconds` is positive.
void flags(Tensor& windows, const OptionalTensor& clock, int64_t own, int64_t offset,
           float seconds) {
  const Op op(windows);
  op.launch(seconds > 0 ? &Kernels::await_flags : &Kernels::raise_flags,
            {window_table(op, windows, own), size(windows, 0), own, offset, seconds,
             op.data<int64_t>(clock, "clock", {2})});
}

void collect(Tensor& local_ids, const Tensor& ids, const OptionalTensor& places,
             const OptionalTensor& rows, const OptionalTensor& rows_out,
             const OptionalTensor& scales, const OptionalTensor& scales_out, int64_t first_slot,
             int64_t slots, int64_t hosts, int64_t capacity) {
  const Op op(local_ids);
  const int64_t arrived = size(ids, 0), tokens = size(local_ids, 0), top_k = size(ids, 1);
  const int64_t out_rows = rows_out ? size(*rows_out, 0) : 0;
  require(
      arrived <= tokens && (places || !rows_out || out_rows == tokens) && hosts >= 1 &&
          (hosts == 1 || (arrived == tokens && capacity > 0 && tokens % (hosts * capacity) == 0)),
      "the tokens that arrived do not fit");
  CollectArgs args{op.data<int64_t>(ids, "ids", {arrived, top_k}),
                   op.data<int64_t>(local_ids, "local_ids", {tokens, top_k}),
                   op.data<int64_t>(places, "places", {tokens, top_k}),
                   arrived,
                   tokens,
                   top_k,
                   out_rows,
                   {first_slot, slots},
                   hosts,
                   capacity,
                   {}};
  for (int p = 0; p < kPlanes; ++p) {
    const OptionalTensor &from = p ? scales : rows, &to = p ? scales_out : rows_out;
    if (!from) continue;
    require(to && size(*from, 0) == arrived && size(*to, 0) == out_rows &&
                row_bytes(*from) == row_bytes(*to),
            "the rows that arrived do not fit");
    args.planes[p] = {bytes_of(op, *from), bytes_of(op, *to), row_bytes(*to)};
  }
  op.launch(&Kernels::collect, args);
}

Tensors place_picks(const Tensor& ids, const Tensor& counts, int64_t capacity) {
  const Op op(ids);
  const auto places = op.output<int64_t>(ids.shape());
  op.launch(&Kernels::place_picks,
            {op.data<int64_t>(ids, "ids", {kAny, kAny}), places.data,
             op.data<int32_t>(counts, "counts", {kAny}), ids.numel(), counts.numel(), capacity});
  return {places.tensor};
}

Tensors sum_parts(const Tensor& parts, const OptionalTensor& last, int64_t count) {
  const Op op(parts);
  require(count >= 1 && size(parts, 0) % count == 0, "the rows are not that many equal parts");
  const int64_t rows = size(parts, 0) / count, hidden = size(parts, 1);
  const Tensor out = op.empty(parts.dtype(), {rows, hidden});
  const auto launch = [&](auto type) {
    using T = decltype(type);
    op.launch(&Kernels::sum_parts,
              {op.data<T>(parts, "parts", {kAny, hidden}), op.data<T>(last, "last", {rows, hidden}),
               op.address(out), count, rows * hidden, std::is_same_v<T, float>});
  };
  parts.dtype() == DataType::FLOAT32 ? launch(float{}) : launch(Bf16{});
  return {out};
}

Tensors join_columns(const Tensor& parts, int64_t count, int64_t columns) {
  const Op op(parts);
  const int64_t width = size(parts, 1);
  require(count >= 1 && size(parts, 0) % count == 0 && columns >= 1 && columns <= count * width,
          "the parts do not make up that many columns");
  const int64_t rows = size(parts, 0) / count;
  const auto out = op.output<float>({rows, columns});
  op.launch(&Kernels::join_columns,
            {op.data<float>(parts, "parts", {kAny, width}), out.data, rows, width, columns});
  return {out.tensor};
}

// With the dtype and the kind of rows of `like`. Unless zeros, it comes from a recording's pool.
Tensors new_rows(const Tensor& like, int64_t rows, bool zeros) {
  Shape shape = like.shape();
  require(!shape.empty(), "a scalar has no rows");
  shape[0] = rows;
  const Op op(like);
  return {zeros ? op.zeros(like.dtype(), shape) : op.empty(like.dtype(), shape)};
}

}  // namespace
}  // namespace fd

PD_BUILD_OP(fd_post_tokens)
    .Inputs({"outbox", "windows", "ids", "rows", paddle::Optional("scales"),
             paddle::Optional("sent")})
    .Attrs({"own: int64_t", "capacity: int64_t", "offsets: std::vector<int64_t>",
            "first_slot: int64_t", "slots: int64_t"})
    .Outputs({"outbox_out"})
    .SetInplaceMap({{"outbox", "outbox_out"}})
    .SetKernelFn(PD_KERNEL(fd::post_tokens));

PD_BUILD_OP(fd_post_picks)
    .Inputs({"outbox", "windows", "rows", "marks"})
    .Attrs({"own: int64_t", "offset: int64_t", "marks_are_rows: bool"})
    .Outputs({"outbox_out"})
    .SetInplaceMap({{"outbox", "outbox_out"}})
    .SetKernelFn(PD_KERNEL(fd::post_picks));

PD_BUILD_OP(fd_flags)
    .Inputs({"windows", paddle::Optional("clock")})
    .Attrs({"own: int64_t", "offset: int64_t", "seconds: float"})
    .Outputs({"windows_out"})
    .SetInplaceMap({{"windows", "windows_out"}})
    .SetKernelFn(PD_KERNEL(fd::flags));

PD_BUILD_OP(fd_collect)
    .Inputs({"local_ids", "ids", paddle::Optional("places"), paddle::Optional("rows"),
             paddle::Optional("rows_out"), paddle::Optional("scales"),
             paddle::Optional("scales_out")})
    .Attrs({"first_slot: int64_t", "slots: int64_t", "hosts: int64_t", "capacity: int64_t"})
    .Outputs({"local_ids_out"})
    .SetInplaceMap({{"local_ids", "local_ids_out"}})
    .SetKernelFn(PD_KERNEL(fd::collect));

PD_BUILD_OP(fd_place_picks)
    .Inputs({"ids", "counts"})
    .Attrs({"capacity: int64_t"})
    .Outputs({"places"})
    .SetKernelFn(PD_KERNEL(fd::place_picks));

PD_BUILD_OP(fd_sum_parts)
    .Inputs({"parts", paddle::Optional("last")})
    .Attrs({"count: int64_t"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::sum_parts));

PD_BUILD_OP(fd_join_columns)
    .Inputs({"parts"})
    .Attrs({"count: int64_t", "columns: int64_t"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::join_columns));

PD_BUILD_OP(fd_new_rows)
    .Inputs({"like"})
    .Attrs({"rows: int64_t", "zeros: bool"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::new_rows));
