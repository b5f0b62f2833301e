// Packs weights, and chooses the kernel and the grid for a product.
#pragma once

#include "skinny_gemm.h"
#include "tiled_gemm.h"

namespace fd::gpu {

// A thread packs one vector.
struct Pack : PackArgs {
  static constexpr int kThreads = 256;
  using Shared = NoShared;

  constexpr int64_t panel_vectors() const { return ceil_div(k, kTileDepth) * kTileVectors; }

  FD_DEVICE void operator()(Shared&) const {
    const int panel = grid_thread() / panel_vectors(), index = grid_thread() % panel_vectors();
    if (panel * kPanel >= rows) return;
    const Place place = packed_place(index % kTileVectors);
    const int row = panel * kPanel + place.row;
    const int first = index / kTileVectors * kTileDepth + place.group * kGroup;
    const Weights layout = Weights::packed(packed, n, k);
    Bf16* to = packed + matrix * layout.matrix_stride +
               (first_panel + panel * panel_step) * layout.panel_stride;
    reinterpret_cast<Vector*>(to)[index] =
        load_vector(source + row * stride + first, row < rows ? k - first : 0);
  }
};

inline void pack(const PackArgs& a, const Queue& queue) {
  const auto run = [&](const auto& kernel) {
    launch_each(kernel, ceil_div(a.rows, kPanel) * kernel.panel_vectors(), queue);
  };
  a.coding.coded() ? run(PackCodes{a}) : run(Pack{a});
}

// The most waves that one matrix is split among: enough loads in flight for the largest GPU, and
// few enough to run all at once. It is part of the same-bits rule, and so must not follow the
// device or the batch.
constexpr int kWavesPerMatrix = 2048, kMaxSegments = 32;

inline void split_k(Product& p) {
  const int tiles = ceil_div(p.k, kTileDepth);
  int wanted = least(kMaxSegments, most(1, kWavesPerMatrix / p.panels));
  // A wave takes two panels of codes, and others must load while it decodes. The added segments
  // stay long enough for the tiled GEMM, and few enough to meet in LDS.
  if (p.weights.coding.coded())
    wanted = most(wanted, least(least(8, tiles / 32), 4 * kWavesPerMatrix / p.panels));
  p.segment_tiles = round_up(ceil_div(tiles, wanted), kSkinnyTiles);
  p.segments = ceil_div(tiles, p.segment_tiles);
}

inline bool has_whole_vectors(const Bf16* data, int64_t stride, int k) {
  return reinterpret_cast<uintptr_t>(data) % sizeof(Vector) == 0 && stride % kGroup == 0 &&
         k % kGroup == 0;
}

inline bool is_aligned(const Product& p) {
  return has_whole_vectors(p.x, p.x_stride, p.k) &&
         has_whole_vectors(p.weights.data, most<int64_t>(0, p.weights.row_stride), p.k);
}

// The height of the bands for a matrix that meets about `rows` rows.
inline int band_height(int64_t rows, bool aligned) {
  return rows <= kTileRows || !aligned ? kTileRows
         : rows <= 4 * kTileRows       ? 4 * kTileRows
                                       : 8 * kTileRows;
}

inline void spread_segments(Product& p, const Queue& queue) {
  if (p.segments > 1)
    p.partials = scratch<float>(int64_t{p.segments} * p.rows * p.columns(), queue);
}

template <int kPanels, class Coded>
void launch_skinny(Product& p, const Queue& queue) {
  const int64_t blocks = p.band_count * ceil_div(p.panels, kPanels);
  const int threads = p.segments * queue.wave;
  if (p.segments > 1 && threads <= kSkinnyThreads && blocks >= queue.compute_units)
    return launch(SkinnyGemm<kPanels, true, Coded>{p}, blocks, threads, queue);
  spread_segments(p, queue);
  launch(SkinnyGemm<kPanels, false, Coded>{p}, blocks * p.segments, queue.wave, queue);
}

template <int kRowTiles, class Coded>
void launch_tiled(Product& p, const Queue& queue) {
  // Wider workgroups read a quarter less from the L2 cache, but only many of them fill the GPU
  // evenly.
  if constexpr (kRowTiles == 8) {
    const TiledGemm<kRowTiles, 2 * kTiledPanels, Coded> wide{p};
    if (p.panels > kTiledPanels && wide.blocks() >= 3 * queue.compute_units)
      return launch(wide, wide.blocks(), 2 * kTiledThreads, queue);
  }
  using Kernel = TiledGemm<kRowTiles, kTiledPanels, Coded>;
  if (Kernel{p}.blocks() < queue.compute_units) spread_segments(p, queue);
  launch(Kernel{p}, Kernel{p}.blocks(), kTiledThreads, queue);
}

// `height` is from band_height, and is that of p.bands if there are any.
inline void launch_product(Product p, int height, const Queue& queue) {
  if (p.rows == 0) return;
  if (!p.bands) p.band_count = p.heads * ceil_div(p.rows / p.heads, height);
  p.aligned = is_aligned(p);
  split_k(p);
  const int64_t waves = int64_t{p.band_count} * p.panels * p.segments,
                resident = 16 * queue.compute_units;
  with_format(p.weights.coding.format, [&](auto format) {
    using Coded = decltype(format);
    if (height == 8 * kTileRows) return launch_tiled<8, Coded>(p, queue);
    if (height == 4 * kTileRows) return launch_tiled<4, Coded>(p, queue);
    // Two panels spare a second, thinly filled round of waves. Codes always take two, as they are
    // fewer bytes than the activations that they meet.
    if constexpr (!kIsCoded<Coded>) {
      if (!p.result.gated && (waves <= resident || waves > 2 * resident))
        return launch_skinny<1, Coded>(p, queue);
    }
    launch_skinny<2, Coded>(p, queue);
  });
  const SumSegments sum{p};
  if (p.partials) launch_each(sum, int64_t{p.rows} * sum.threads_per_row(), queue);
}

// Indices within a row of x or a panel of weights have 32 bits.
inline int dimension(int64_t size) {
  if (size > 1 << 26) throw std::invalid_argument("a matrix has more than 2^26 rows or columns");
  return size;
}

inline void linear(const LinearArgs& a, const Queue& queue) {
  const Product product{a.x,
                        a.x_stride,
                        dimension(a.m),
                        dimension(ceil_div(a.n, kPanel)),
                        dimension(a.k),
                        a.weight_stride < 0 ? Weights::packed(a.weight, a.n, a.k, a.coding)
                                            : Weights::plain(a.weight, a.n, a.weight_stride),
                        {a.out, a.bias, dimension(a.n), a.scale, a.fp32_bias, a.fp32_out, false}};
  launch_product(product, band_height(a.m, is_aligned(product)), queue);
}

}  // namespace fd::gpu
