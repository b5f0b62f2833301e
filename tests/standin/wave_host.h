// The wave primitives on the host. Define the macros of one AMD architecture to emulate it: the
// kernels then run through matrix_amd.h itself, on the instructions below.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstring>

#include "fibers.h"

#define FD_DEVICE inline
#define FD_UNROLL
#define FD_ROLLED
#define FD_UNROLL_BY(count)

extern "C" int standin_launch(void* stream, void (*run)(const void*), const void* payload,
                              size_t bytes);

namespace fd::gpu {

using Bf16x8 = short __attribute__((vector_size(16)));

inline int thread_index() { return fibers::current.index; }
inline int block_threads() { return fibers::current.threads; }
inline int block_index() { return fibers::current.block; }
inline int grid_blocks() { return fibers::current.blocks; }
inline void barrier() { fibers::barrier(); }
inline void keep_order() {}
template <class Word>
void wait_for(Word&) {}
inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline uint32_t low_halves(uint32_t a, uint32_t b) { return (a & 0xffff) | b << 16; }
inline uint32_t high_halves(uint32_t a, uint32_t b) { return a >> 16 | (b & 0xffff0000); }
inline uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t set) {
  return (word & mask) | set;
}
inline Vector load_once(const Vector* at) { return *at; }

// Of finite values.
inline float half_at(uint32_t word, int i) {
  const uint32_t half = word >> 16 * i;
  return __builtin_bit_cast(float, (half & 0x8000) << 16 | (half & 0x7fff) << 13) * 0x1p112f;
}

inline uint32_t load_acquire(const uint32_t* at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }
inline void store_release(uint32_t* at, uint32_t value) {
  __atomic_store_n(at, value, __ATOMIC_RELEASE);
}
constexpr int kPausesPerSecond = 5000;
inline void pause() { usleep(200); }
inline int64_t steady_ticks() {
  return std::chrono::steady_clock::now().time_since_epoch().count();
}
inline void fail() { throw std::runtime_error("a kernel trapped"); }

template <class T>
T atomic_add(T* at, T value) {
  return (*at += value) - value;
}

inline void atomic_max(int* at, int value) { *at = value > *at ? value : *at; }

inline uint32_t round_pair(float low, float high) {
  const auto round = [](float value) -> uint32_t {
    const auto bits = __builtin_bit_cast(uint32_t, value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

#if defined(__GFX11__) || defined(__GFX12__)
constexpr int kLanes = 32;
#else
constexpr int kLanes = 64;
#endif

template <class T>
T from_lane(T value, int lane) {
  struct Offer {
    T value, received;
    int lane;
  } own{value, value, lane};
  fibers::meet(&own, [](void* const* lanes) {
    for (int i = 0; i < kLanes; ++i) {
      Offer& offer = *static_cast<Offer*>(lanes[i]);
      offer.received = static_cast<Offer*>(lanes[offer.lane & (kLanes - 1)])->value;
    }
  });
  return own.received;
}

inline uint32_t shuffle_word(uint32_t word, int lane) { return from_lane(word, lane); }
inline int same_in_wave(int value) { return value; }
inline Vector other_half(Vector vector) { return from_lane(vector, thread_index() % kLanes ^ 16); }

// D = A B + C. A's row, and B's and D's column, are lane % 16. Layout gives the k of an operand's
// element and the row of a result, as AMD's matrix instruction calculator does.
template <class Layout, class Operand, class Results>
Results matrix_instruction(const Operand& a, const Operand& b, const Results& c) {
  struct Offer {
    Operand a, b;
    Results c;
  } own{a, b, c};
  fibers::meet(&own, [](void* const* lanes) {
    using Row = float __attribute__((vector_size(64)));
    constexpr int kElements = sizeof(Operand) / 2, kResults = sizeof(Results) / 4;
    const auto widen = [](short bits) {
      return __builtin_bit_cast(float, uint32_t{static_cast<Bf16>(bits)} << 16);
    };
    float left[16][Layout::kDepth];
    Row right[Layout::kDepth], sums[16];
    for (int lane = 0; lane < kLanes; ++lane) {
      const Offer& offer = *static_cast<Offer*>(lanes[lane]);
      if (kElements == Layout::kDepth && std::memcmp(&offer, lanes[lane % 16], 2 * sizeof(Operand)))
        throw std::logic_error("lanes 16 to 31 do not repeat the operands of lanes 0 to 15");
      for (int e = 0; e < kElements; ++e) {
        left[lane % 16][Layout::k(lane, e)] = widen(offer.a[e]);
        right[Layout::k(lane, e)][lane % 16] = widen(offer.b[e]);
      }
      for (int r = 0; r < kResults; ++r) sums[Layout::row(lane, r)][lane % 16] = offer.c[r];
    }
    for (int row = 0; row < 16; ++row) {
      for (int k = 0; k < Layout::kDepth; ++k) sums[row] += left[row][k] * right[k];
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int r = 0; r < kResults; ++r)
        static_cast<Offer*>(lanes[lane])->c[r] = sums[Layout::row(lane, r)][lane % 16];
    }
  });
  return own.c;
}

template <int kK>
struct Mfma {
  static constexpr int kDepth = kK;
  static constexpr int k(int lane, int e) { return kK / 4 * (lane / 16) + e; }
  static constexpr int row(int lane, int r) { return 4 * (lane / 16) + r; }
};

struct Wmma11 {
  static constexpr int kDepth = 16;
  static constexpr int k(int, int e) { return e; }
  static constexpr int row(int lane, int r) { return 2 * r + lane / 16; }
};

struct Wmma12 {
  static constexpr int kDepth = 16;
  static constexpr int k(int lane, int e) { return 8 * (e / 4) + 4 * (lane / 16) + e % 4; }
  static constexpr int row(int lane, int r) { return 8 * (lane / 16) + r; }
};

#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...) \
  matrix_instruction<Mfma<16>>(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf16(a, b, c, ...) matrix_instruction<Mfma<32>>(a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 matrix_instruction<Wmma11>
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 matrix_instruction<Wmma12>

template <class K>
const char* enqueue(K kernel, int blocks, int threads, void* stream) {
  if (threads > K::kThreads) return "more threads than the kernel was compiled for";
  struct Launch {
    K kernel;
    int blocks, threads;
  } launch{kernel, blocks, threads};
  const auto run = [](const void* payload) {
    const Launch& launch = *static_cast<const Launch*>(payload);
    const auto body = [](const void* kernel, void* shared) {
      (*static_cast<const K*>(kernel))(*static_cast<typename K::Shared*>(shared));
    };
    fibers::run_grid(launch.blocks, launch.threads, kLanes, sizeof(typename K::Shared), body,
                     &launch.kernel);
  };
  return standin_launch(stream, run, &launch, sizeof launch) ? "the runtime refused it" : nullptr;
}

}  // namespace fd::gpu

#include "gpu/matrix_amd.h"
