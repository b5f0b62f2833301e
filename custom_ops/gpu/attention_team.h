// Attention for many queries. A workgroup's waves take 16 each, and share the work on every 32
// keys: finding and reading them, and transposing their values. Both wait in LDS as the matrix unit
// wants them. A wave's arithmetic is that of AttentionUnit::attend, and so are its bits.
#pragma once

#include "attention_unit.h"

namespace fd::gpu {

template <int kDims, int kThreads>
class AttentionTeam {
  using Unit = AttentionUnit<kDims>;
  static constexpr int kPieces = Unit::kPieces, kDepth = kDims / kTileDepth;

 public:
  struct Stage {
    Vector keys[2][kDepth][kTileVectors], values[kPieces][4][kTileVectors];
  };

  // `seen` is the context of this wave's rows, or 0 if it has none and only copies.
  FD_DEVICE AttentionTeam(const Unit& unit, int seen, Stage& stage)
      : unit_(unit), seen_(seen), stage_(stage) {}

  // Merges the partitions of the keys [begin, end). Keys are staged while values are read, and the
  // reverse. Each is in flight for a whole step.
  FD_DEVICE void attend(int begin, int end, Attended<kPieces>& merged) const {
    static_assert(kPieces * kPiece == kDims, "the output must fit the registers at once");
    if (begin >= end) return;
    BlockTable::Slot slot = unit_.find(begin, end);
    Rows rows;
    Copied keys;
    const auto start_keys = [&](int first) {
      const uint32_t row = unit_.row_at(slot);
      slot = unit_.find(first + kTileDepth, end);
      FD_UNROLL
      for (int i = 0; i < kKeys; ++i) rows.at[i] = shuffle(row, first_key() + i);
      keys = fetch(rows, 0);
    };
    start_keys(begin);
    Copied values = fetch(rows, kPanel);
    stage_keys(keys);
    start_keys(begin + kTileDepth);
    barrier();

    FD_ROLLED
    while (begin < end) {
      auto state = Attended<kPieces>::nothing();
      FD_ROLLED
      for (const int stop = least(end, begin + kPartition); begin < stop; begin += kTileDepth) {
        stage_values(values);
        values = fetch(rows, kPanel);
        Sums scores[2] = {};
        if (begin < seen_) score(scores);
        barrier();
        stage_keys(keys);
        start_keys(begin + 2 * kTileDepth);
        if (begin < seen_) add_values(scores, begin, state);
        barrier();
      }
      FD_UNROLL
      for (float& total : state.total) total = reduce_lanes<kRowLanes>(total, Add());
      merged.merge(state);
    }
  }

 private:
  // A thread copies four dimensions of kKeys keys and of their values.
  static constexpr int kKeyThreads = kDims / 4, kKeys = kTileDepth * kKeyThreads / kThreads;

  struct Rows {
    uint32_t at[kKeys];
  };

  struct Copied {
    FourValues at[kKeys];
  };

  static FD_DEVICE int first_key() { return thread_index() / kKeyThreads * kKeys; }
  static FD_DEVICE int first_dim() { return thread_index() % kKeyThreads * 4; }

  FD_DEVICE Copied fetch(const Rows& rows, int further) const {
    Copied copied;
    FD_UNROLL
    for (int i = 0; i < kKeys; ++i)
      copied.at[i] = unit_.template read<FourValues>(rows.at[i], first_dim(), further * kDims);
    keep_order();
    return copied;
  }

  // Odd tiles of a key swap neighbouring rows, so that writes along it share no bank.
  static FD_DEVICE int index_in(int tile, Place place) { return shared_index(place) ^ tile % 2; }

  FD_DEVICE void stage_keys(const Copied& copied) const {
    const int t = first_dim() / kTileDepth, group = first_dim() % kTileDepth / kGroup;
    FD_UNROLL
    for (int i = 0; i < kKeys; ++i) {
      const int column = score_column_of(first_key() + i);
      Vector& to = stage_.keys[column / kTileRows][t][index_in(t, {column % kTileRows, group})];
      reinterpret_cast<FourValues*>(&to)[first_dim() / 4 % 2] = copied.at[i];
    }
  }

  FD_DEVICE void stage_values(const Copied& copied) const {
    using Words = Run<uint32_t, kKeys / 2>;
    const int index = shared_index({first_dim() % kPiece / 4, first_key() / kGroup});
    FD_UNROLL
    for (int e = 0; e < 4; ++e) {
      Words words;
      FD_UNROLL
      for (int i = 0; i < kKeys / 2; ++i) {
        const uint32_t even = copied.at[2 * i].at[e / 2], odd = copied.at[2 * i + 1].at[e / 2];
        words.at[i] = e % 2 ? high_halves(even, odd) : low_halves(even, odd);
      }
      Vector& to = stage_.values[first_dim() / kPiece][e][index];
      reinterpret_cast<Words*>(&to)[first_key() % kGroup / kKeys] = words;
    }
  }

  static FD_DEVICE Fragment read(const Vector (&vectors)[kTileVectors], int tile) {
    Fragment fragment;
    FD_UNROLL
    for (int v = 0; v < kVectors; ++v)
      fragment.at[v] = vectors[index_in(tile, right_place(lane_index(), v))];
    return fragment;
  }

  // Where the registers allow, all reads start first. Else the compiler waits for each in turn.
  FD_DEVICE void score(Sums (&scores)[2]) const {
    typename Unit::Keys keys[2];
    FD_UNROLL
    for (int n = 0; n < 2 * kDepth; ++n)
      keys[n % 2].at[n / 2] = read(stage_.keys[n % 2][n / 2], n / 2);
    if (kWave == 64) keep_order();
    scores[0] = unit_.score(keys[0]), scores[1] = unit_.score(keys[1]);
  }

  FD_DEVICE void add_values(const Sums (&scores)[2], int begin, Attended<kPieces>& state) const {
    Fragment columns[4 * kPieces];
    const auto read_columns = [&] {
      FD_UNROLL
      for (int n = 0; n < 4 * kPieces; ++n) columns[n] = read(stage_.values[n / 4][n % 4], 0);
    };
    if (kWave == 64) read_columns(), keep_order();
    const Fragment weights = unit_.weigh(scores, begin, state);
    if (kWave == 32) read_columns();
    FD_UNROLL
    for (int n = 0; n < 4 * kPieces; ++n) multiply(state.values[n / 4][n % 4], weights, columns[n]);
  }

  const Unit& unit_;
  int seen_;
  Stage& stage_;
};

}  // namespace fd::gpu
