// AMD's matrix instructions and their layouts. The host emulation compiles this file too.
//
// The compiler's host pass names no architecture, so launchers must not use these constants.
#pragma once

namespace fd::gpu {

#if defined(__GFX11__) || defined(__GFX12__)
constexpr int kWave = 32;
#else
constexpr int kWave = 64;
#endif
constexpr bool kIsRadeon = kWave == 32;

// Consecutive workgroups go to the dies in turn, and each die has an L2 cache of its own.
#if defined(__gfx942__) || defined(__gfx950__)
constexpr int kDies = 8;
#else
constexpr int kDies = 1;
#endif

constexpr int kVectors = kTileVectors / kWave, kLaneRows = 1, kLaneColumns = 256 / kWave;
constexpr int kRowLanes = kWave - 16;  // the bits in which the lanes of one row of sums differ
constexpr int kTiledThreads = 256;     // the same on every architecture

// Whether round_pair is one instruction.
#ifdef __gfx950__
constexpr bool kRoundsPairs = true;
#else
constexpr bool kRoundsPairs = false;
#endif

struct Fragment {
  Vector at[kVectors];
};

struct alignas(16) Sums {
  float at[kLaneRows][kLaneColumns];
};

constexpr Place left_place(int lane, int v) { return {lane % 16, lane / 16 + 2 * v}; }
constexpr int first_column(int lane) { return lane / 16 * kLaneColumns; }

constexpr Place right_place(int lane, int v) {
#ifdef __GFX11__
  // The two half-waves get the even and the odd results.
  return {lane % 2 * 8 + lane % 16 / 2, lane / 16 + 2 * v};
#else
  return left_place(lane, v);
#endif
}

// A vector's index in a packed tile, which a wave reads in one sweep, and the inverse.
constexpr int packed_index(Place place) { return place.group * 16 + place.row; }
constexpr Place packed_place(int index) { return {index % 16, index / 16}; }

// The same in LDS, where neither writes along a row nor reads down a group share a bank.
constexpr int shared_index(Place place) {
  return place.group * 16 + (place.row ^ 2 * place.group ^ place.row / 8 * 4);
}

// The instruction's rows are our columns: that gives a lane consecutive outputs of one token.
FD_DEVICE void multiply(Sums& sums, const Fragment& left, const Fragment& right) {
  using Floats = float __attribute__((vector_size(sizeof(Sums))));
  Floats c = __builtin_bit_cast(Floats, sums);
#if defined(__gfx950__)
  c = __builtin_amdgcn_mfma_f32_16x16x32_bf16(__builtin_bit_cast(Bf16x8, right),
                                              __builtin_bit_cast(Bf16x8, left), c, 0, 0, 0);
#elif defined(__gfx90a__) || defined(__gfx942__)
  struct Halves {
    short __attribute__((vector_size(8))) at[2];
  };
  const auto a = __builtin_bit_cast(Halves, right), b = __builtin_bit_cast(Halves, left);
  FD_UNROLL
  for (int i = 0; i < 2; ++i)
    c = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a.at[i], b.at[i], c, 0, 0, 0);
#elif defined(__GFX12__)
  using Shorts = short __attribute__((vector_size(16)));
  FD_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    c = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(
        __builtin_bit_cast(Shorts, right.at[v]), __builtin_bit_cast(Shorts, left.at[v]), c);
  }
#elif defined(__GFX11__)
  // Both half-waves must hold all 16 values of k. Trading them here halves loads and registers.
  using Shorts = short __attribute__((vector_size(32)));
  const auto whole = [first = thread_index() % kWave < 16](Vector own) {
    const Vector other = other_half(own);
    Fragment both;
    FD_UNROLL
    for (int i = 0; i < 4; ++i) {
      both.at[0].words[i] = first ? own.words[i] : other.words[i];
      both.at[1].words[i] = first ? other.words[i] : own.words[i];
    }
    return both;
  };
  FD_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    c = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(__builtin_bit_cast(Shorts, whole(right.at[v])),
                                                    __builtin_bit_cast(Shorts, whole(left.at[v])),
                                                    c);
  }
#elif defined(__HIP_DEVICE_COMPILE__)
#error "this architecture has no matrix instruction that the kernels know"
#endif
  sums = __builtin_bit_cast(Sums, c);
}

// A copy of a vector from memory to LDS, which overlaps arithmetic. Here it waits in registers.
constexpr bool kCopiesDirectly = false;

class Copy {
 public:
  FD_DEVICE void start(Vector*, const Bf16* from) {
    held_ = __builtin_bit_cast(Words, *reinterpret_cast<const Vector*>(from));
  }

  static FD_DEVICE void end_batch() { keep_order(); }

  // A copy is complete after both of these. The second leaves the last kLeft batches in flight.
  FD_DEVICE void finish(Vector* to) const { *to = __builtin_bit_cast(Vector, held_); }

  template <int kLeft>
  static FD_DEVICE void await_batches() {}

 private:
  using Words = uint32_t __attribute__((vector_size(16)));
  Words held_;
};

}  // namespace fd::gpu
