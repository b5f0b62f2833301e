// A thread's share of the tiled GEMM's copies from memory to LDS.
//
// No load is under a test, so that the compiler can count those in flight. What lies past the end
// of k is loaded from before it, and then overwritten with zeros.
#pragma once

#include "coded.h"

namespace fd::gpu {

template <int kRowTiles, int kPanels>
struct TiledStage {
  Vector left[kRowTiles][kTileVectors], right[kPanels][kTileVectors];
};

// Tiles on their way wait in LDS if copies go there directly, or else in kSlots sets of registers.
// Codes always wait in registers.
template <int kRowTiles, int kPanels, class Coded, int kThreads, int kStages, int kSlots>
class TiledLoader {
 public:
  using Stage = TiledStage<kRowTiles, kPanels>;

  // Starts the first of the tiles [first, end).
  FD_DEVICE TiledLoader(const Product& p, const Band& band, int panel, int first, int end,
                        Stage (&stages)[kStages])
      : p_(p),
        stages_(stages),
        last_(end - 1),
        first_own_(same_in_wave(thread_index() / kTileVectors)) {
    FD_UNROLL
    for (int i = 0; i < kLeft; ++i)
      left_[i] = p.input(band, {own_tile(i) * kTileRows + left_at().row, left_at().group});
    FD_UNROLL
    for (int i = 0; i < kRight; ++i) {
      if constexpr (kIsCoded<Coded>) {
        right_[i] = Coded(p.weights, band.matrix, panel + own_tile(i), right_at());
      } else {
        right_[i] = p.weights.at(band.matrix, panel + own_tile(i), right_at());
      }
    }
    FD_UNROLL
    for (int n = 0; n < most(kAhead, kSlots); ++n) {
      if (n < kSlots) start_codes(first + n, n);
      if (n < kAhead) start_copies(first + n, n % kSlots, stages[n % kStages]);
    }
  }

  // Makes `tile` readable in `stage`, and starts a later one. Both `stage` and `slot` go round.
  FD_DEVICE void open(int tile, int stage, int slot) {
    finish(tile, slot, stages_[stage]);
    barrier();
    start_codes(tile + kSlots, slot);
    start_copies(tile + kAhead, slot, stages_[(stage == 0 ? kStages : stage) - 1]);
  }

 private:
  static constexpr int kLeft = kRowTiles * kTileVectors / kThreads,
                       kRight = kPanels * kTileVectors / kThreads;
  static constexpr int kAhead = kCopiesDirectly ? kStages - 1 : kSlots;

  static FD_DEVICE Place left_at() {
    return {thread_index() % kTileVectors / 4, thread_index() % 4};
  }
  static FD_DEVICE Place right_at() { return packed_place(thread_index() % kTileVectors); }
  FD_DEVICE int own_tile(int i) const { return first_own_ + i * (kThreads / kTileVectors); }
  FD_DEVICE Vector* left_in(Stage& stage, int i) const {
    return &stage.left[own_tile(i)][shared_index(left_at())];
  }
  FD_DEVICE Vector* right_in(Stage& stage, int i) const {
    return &stage.right[own_tile(i)][shared_index(right_at())];
  }

  // How far a row's last vector is from this one in the first tile.
  FD_DEVICE int reach(Place place) const { return p_.k - kGroup - place.group * kGroup; }

  FD_DEVICE void start_copies(int tile, int slot, Stage& stage) {
    tile = least(tile, last_);
    const int along = least(tile * kTileDepth, reach(left_at()));
    FD_UNROLL
    for (int i = 0; i < kLeft; ++i) copies_[slot][i].start(left_in(stage, i), left_[i] + along);
    if constexpr (!kIsCoded<Coded>) {
      const int offset = p_.weights.row_stride < 0 ? tile * kTileVectors * kGroup
                                                   : least(tile * kTileDepth, reach(right_at()));
      FD_UNROLL
      for (int i = 0; i < kRight; ++i)
        copies_[slot][kLeft + i].start(right_in(stage, i), right_[i] + offset);
    }
    Copy::end_batch();
  }

  FD_DEVICE void start_codes(int tile, int slot) {
    if constexpr (kIsCoded<Coded>) {
      tile = least(tile, last_);
      FD_UNROLL
      for (int i = 0; i < kRight; ++i)
        codes_[slot][i] = {right_[i].codes(tile), right_[i].scale(p_.weights, tile)};
    }
  }

  FD_DEVICE void finish(int tile, int slot, Stage& stage) {
    FD_UNROLL
    for (int i = 0; i < kRight; ++i) {
      if constexpr (kIsCoded<Coded>) {
        *right_in(stage, i) = Coded::decode(codes_[slot][i].codes, codes_[slot][i].scale);
      } else {
        copies_[slot][kLeft + i].finish(right_in(stage, i));
      }
    }
    FD_UNROLL
    for (int i = 0; i < kLeft; ++i) copies_[slot][i].finish(left_in(stage, i));
    Copy::await_batches<kAhead - 1>();

    if ((tile + 1) * kTileDepth <= p_.k) return;
    FD_UNROLL
    for (int i = 0; i < most(kLeft, kRight); ++i) {
      if (i < kLeft && tile * kTileDepth > reach(left_at())) *left_in(stage, i) = Vector{};
      if (i < kRight && tile * kTileDepth > reach(right_at())) *right_in(stage, i) = Vector{};
    }
  }

  const Product& p_;
  Stage (&stages_)[kStages];
  int last_, first_own_;
  const Bf16* left_[kLeft];
  std::conditional_t<kIsCoded<Coded>, Coded, const Bf16*> right_[kRight];
  Copy copies_[kSlots][kLeft + (kIsCoded<Coded> ? 0 : kRight)];
  typename Coded::Loaded codes_[kSlots][kRight];
};

}  // namespace fd::gpu
