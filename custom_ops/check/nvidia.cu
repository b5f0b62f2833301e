// Checks and times the GPU kernels on an NVIDIA card. The Makefile beside this file builds it.
//   check  compares every kernel with the CPU's
//   bare   the same on small shapes and without guard bytes, for compute-sanitizer
//   time   prints speeds, beside cuBLAS if it loads. It may be followed by some of: linear,
//          experts, coded, latent, attention, small
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <numeric>

#include "common/coding.h"
#include "common/latent.h"
#include "trial.h"

namespace fd::check {
namespace {

void ok(cudaError_t error) { expect(error == cudaSuccess, cudaGetErrorString(error)); }

void* allocate(size_t bytes) {
  void* memory;
  ok(cudaMalloc(&memory, bytes));
  return memory;
}

// Roughly normal, since arithmetic on zeros draws less power and runs faster.
__global__ void fill(Bf16* values, int64_t count) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    uint64_t bits = i * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 31) * 0xbf58476d1ce4e5b9 >> 32;
    const int sum = (bits & 255) + (bits >> 8 & 255) + (bits >> 16 & 255) + (bits >> 24);
    values[i] = __float_as_uint((sum - 510) / 1480.0f) >> 16;
  }
}

class Bench : Trial {
 public:
  explicit Bench(const Device& on) : Trial(on) {
    ok(cudaStreamCreate(&stream_));
    queue.stream = stream_;
    queue.scratch = [this](size_t bytes) {
      expect((used_ += round_up(bytes, 256)) <= kBuffer, "too much scratch");
      return scratch_ + used_ - round_up(bytes, 256);
    };
    fill<<<4096, 256>>>(weights_, kWeights / 2);
    fill<<<4096, 256>>>(x_, kBuffer / 2);
    ok(cudaDeviceSynchronize());
    for (const char* name : {"libcublas.so", "libcublas.so.13", "libcublas.so.12"}) {
      void* library = dlopen(name, RTLD_NOW);
      if (!library || gemm_) continue;
      reinterpret_cast<int (*)(void**)>(dlsym(library, "cublasCreate_v2"))(&blas_);
      reinterpret_cast<int (*)(void*, void*)>(dlsym(library, "cublasSetStream_v2"))(blas_, stream_);
      reinterpret_cast<int (*)(void*, void*, size_t)>(dlsym(library, "cublasSetWorkspace_v2"))(
          blas_, allocate(32 << 20), 32 << 20);
      gemm_ = reinterpret_cast<decltype(gemm_)>(dlsym(library, "cublasGemmEx"));
    }
    for (int streams : {2, 4, 8}) {
      const double us =
          time(1 << 30, [&](Bf16* data) { run(&Kernels::read_memory, {data, 1 << 30, streams}); });
      bandwidth_ = std::max(bandwidth_, (1 << 30) / us);
    }
    double operations;
    const double us = time(1, [&](Bf16*) { run(&Kernels::spin_arithmetic, {2000, &operations}); });
    std::printf("read %.0f GB/s, matrix instruction %.0f TFLOP/s\n", bandwidth_ / 1e3,
                operations / us / 1e6);
    std::printf("%-34s%9s%7s%6s%8s%9s%7s\n", "", "us", "GB/s", "share", "TFLOP/s", "cuBLAS",
                "ratio");
  }

  // The limit for a weight of this size: a launch takes time to reach the bandwidth.
  void read(int megabytes) {
    const int64_t bytes = int64_t{megabytes} << 20;
    report(label("read MiB", megabytes), bytes, 0,
           time(bytes, [&](Bf16* data) { run(&Kernels::read_memory, {data, bytes, 4}); }));
  }

  void linear(int m, int n, int k, bool plain = false) {
    const double bytes = 2.0 * n * k;
    report(label(plain ? "plain" : "linear", m, n, k), bytes, m * bytes,
           time(bytes,
                [&](Bf16* w) {
                  run(&Kernels::linear,
                      {x_, w, nullptr, out_, m, n, k, k, plain ? k : -1, 1, false, false});
                }),
           gemm_ ? time(bytes, [&](Bf16* w) { blas(w, x_, m, n, k); }) : 0);
  }

  // cuBLAS multiplies the same shape in bf16.
  void coded(const char* name, Coding coding, int m, int n, int k) {
    const double bytes = matrix_bytes(coding, n, k);
    report(label(name, m, n, k), bytes, 2.0 * m * n * k,
           time(bytes,
                [&](Bf16* w) {
                  run(&Kernels::linear,
                      {x_, w, nullptr, out_, m, n, k, k, -1, 1, false, false, coding});
                }),
           gemm_ ? time(2.0 * n * k, [&](Bf16* w) { blas(w, x_, m, n, k); }) : 0);
  }

  // cuBLAS is given each expert's rows already gathered, and no activation to compute.
  void experts(int tokens, int count, int top_k, int hidden, int width,
               const char* name = "experts", Coding coding = {}) {
    std::vector<int64_t> ids, all(count);
    std::iota(all.begin(), all.end(), 0);
    std::map<int64_t, int> loads;
    for (int token = 0; token < tokens; ++token) {
      std::shuffle(all.begin(), all.end(), random);
      for (int pick = 0; pick < top_k; ++pick) ids.push_back(all[pick]), ++loads[all[pick]];
    }
    const int64_t *picks = put(ids), matrix = int64_t{hidden} * width;
    int64_t* read = put<int64_t>({0});
    const int64_t gate_up = matrix_bytes(coding, 2 * width, hidden),
                  expert_bytes = gate_up + matrix_bytes(coding, hidden, width);
    const auto ours = [&](Bf16* w) {
      run(&Kernels::expert_ffn, {x_, picks, w, w + count * gate_up / 2, out_, read, tokens, top_k,
                                 count, hidden, width, 0, coding, coding});
    };
    const auto theirs = [&](Bf16* w) {
      int64_t first = 0;
      for (const auto [expert, rows] : loads) {
        blas(w + 3 * expert * matrix, x_ + first * hidden, rows, 2 * width, hidden);
        blas(w + (3 * expert + 2) * matrix, x_ + first * width, rows, hidden, width);
        first += rows;
      }
    };
    report(label(name, tokens, count, hidden, width), 1.0 * expert_bytes * loads.size(),
           6.0 * matrix * ids.size(), time(expert_bytes * count, ours),
           gemm_ ? time(6 * matrix * count, theirs) : 0);
  }

  // Llama-3-8B's heads.
  void attention(int sequences, int queries, int context, int block_size) {
    AttentionArgs a = paged(sequences, queries, context, block_size, 32, 8, 128);
    const double bytes = 4096.0 * sequences * context;
    report(label("attention", sequences, queries, context, block_size), bytes,
           4.0 * 4096 * sequences * queries * (context - queries / 2),
           time(bytes, [&](Bf16* cache) { a.cache.data = cache, run(&Kernels::attention, a); }));
  }

  void latent(int sequences, int queries, int context, int heads) {
    LatentAttentionArgs a{paged(sequences, queries, context, 64, heads, 1, kMaxLatent), x_,
                          kMaxRope};
    const double bytes = 2.0 * a.row_size() * sequences * context;
    report(
        label("latent", sequences, queries, context, heads), bytes,
        2.0 * (a.row_size() + kMaxLatent) * heads * sequences * queries * (context - queries / 2),
        time(bytes,
             [&](Bf16* cache) { a.cache.data = cache, run(&Kernels::latent_attention, a); }));
  }

  // DeepSeek-V3's sizes.
  void small_ops(int tokens) {
    constexpr int kHidden = 7168, kExperts = 256, kVocab = 129280;
    float *x = reinterpret_cast<float*>(x_), *out = reinterpret_cast<float*>(out_),
          *more = reinterpret_cast<float*>(scratch_);
    int64_t* ids = put(uniform<int64_t>(tokens * 8, 0, kExperts));
    const auto one = [&](const char* name, double bytes, const auto& call) {
      report(label(name, tokens), bytes, 0,
             time(1 << 28, [&](Bf16* w) { call(reinterpret_cast<float*>(w)); }));
    };
    one("norm", 12.0 * tokens * kHidden, [&](float* w) {
      run(&Kernels::add_rms_norm, {w, x_, x, more, out_, nullptr, tokens, kHidden, 1, 1e-6f});
    });
    one("router", 4.0 * (tokens + kExperts) * kHidden,
        [&](float* w) { run(&Kernels::router, {x, w, out, tokens, kHidden, kExperts}); });
    one("topk", 4.0 * tokens * kExperts, [&](float*) {
      run(&Kernels::topk_select, {x, nullptr, ids, out, tokens, kExperts, 8, true});
    });
    one("noaux_tc", 4.0 * tokens * kExperts, [&](float*) {
      run(&Kernels::topk_select,
          {x, x, ids, out, tokens, kExperts, 8, true, 2.5f, Scoring::kSigmoid, 8, 4});
    });
    one("absorb", 2.0 * 128 * (kMaxLatent * 128 + tokens * (kMaxLatent + 128)), [&](float* w) {
      run(&Kernels::head_linear,
          {x_, reinterpret_cast<Bf16*>(w), out_, tokens, 128, kMaxLatent, 128});
    });
    one("combine", 18.0 * tokens * kHidden,
        [&](float*) { run(&Kernels::combine, {x_, ids, x, out_, tokens, 8, kHidden}); });
    if (tokens > 64) return;
    const float* logits = put(normal<float>(tokens * kVocab, 3));
    int32_t *chosen = put(std::vector<int32_t>(tokens)), *best = blank<int32_t>(tokens * 7);
    const auto draw = [&](const char* name, float top_p, int top_k) {
      const SampleArgs a{logits,
                         put(std::vector<SampleReals>(tokens, {1, top_p, 0, 1})),
                         put(std::vector<SampleIntegers>(tokens, {1, 1, top_k})),
                         nullptr,
                         chosen,
                         tokens,
                         kVocab,
                         0};
      one(name, 4.0 * tokens * kVocab, [&](float*) { run(&Kernels::sample, a); });
    };
    draw("greedy", 1, 1), draw("top_p", 0.9f, 0), draw("top_k", 1, 50);
    one("logprobs", 4.0 * tokens * kVocab, [&](float*) {
      run(&Kernels::logprobs, {logits, chosen, best, out, best + 6 * tokens, tokens, kVocab, 5});
    });
  }

 private:
  static constexpr int64_t kWeights = int64_t{12} << 30, kBuffer = 1 << 30;

  template <class... Sizes>
  static std::string label(std::string name, Sizes... sizes) {
    return (name + ... + (" " + std::to_string(sizes)));
  }

  static int64_t matrix_bytes(Coding coding, int64_t n, int64_t k) {
    return coding.coded() ? n / kPanel * CodedLayout(coding, k).panel_bytes(true) : 2 * n * k;
  }

  // Each sequence has `queries` at the end of its context, and its blocks lie anywhere.
  AttentionArgs paged(int sequences, int queries, int context, int block_size, int heads,
                      int kv_heads, int head_dim) {
    std::vector<int32_t> positions, starts{0}, table_starts{0},
        table(sequences * context / block_size);
    std::iota(table.begin(), table.end(), 0);
    std::shuffle(table.begin(), table.end(), random);
    for (int s = 1; s <= sequences; ++s) {
      for (int p = context - queries; p < context; ++p) positions.push_back(p);
      starts.push_back(s * queries), table_starts.push_back(s * context / block_size);
    }
    return {x_,
            put(positions),
            put(starts),
            put(table_starts),
            put(table),
            out_,
            {nullptr, sequences * context / kPanel, kv_heads, head_dim},
            sequences * queries,
            heads,
            sequences,
            static_cast<int64_t>(table.size()),
            block_size,
            0.09f};
  }

  void blas(const Bf16* weight, const Bf16* x, int m, int n, int k) {
    constexpr int kBf16 = 14, kCompute32 = 68;
    const float one = 1, zero = 0;
    expect(!gemm_(blas_, 1, 0, n, m, k, &one, weight, kBf16, k, x, kBf16, k, &zero, out_, kBf16, n,
                  kCompute32, -1),
           "cuBLAS failed");
  }

  // The median microseconds of a call in a graph of them, each on `bytes` that no cache holds.
  template <class Call>
  double time(int64_t bytes, const Call& call) {
    const int64_t step = round_up(bytes, 1 << 20),
                  calls = std::clamp<int64_t>((2 << 20) / (step >> 10), 2, 64);
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaEvent_t start, stop;
    used_ = 0, call(weights_);
    ok(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed));
    for (int i = 0; i < calls; ++i) used_ = 0, call(weights_ + i % (kWeights / step) * step / 2);
    ok(cudaStreamEndCapture(stream_, &graph));
    ok(cudaGraphInstantiate(&executable, graph));
    ok(cudaEventCreate(&start)), ok(cudaEventCreate(&stop));
    std::vector<float> times(7);
    for (float& milliseconds : times) {
      ok(cudaEventRecord(start, stream_)), ok(cudaGraphLaunch(executable, stream_)),
          ok(cudaEventRecord(stop, stream_));
      ok(cudaEventSynchronize(stop)), ok(cudaEventElapsedTime(&milliseconds, start, stop));
    }
    cudaGraphExecDestroy(executable), cudaGraphDestroy(graph), cudaEventDestroy(start),
        cudaEventDestroy(stop);
    std::sort(times.begin(), times.end());
    return 1e3 * times[times.size() / 2] / calls;
  }

  void report(const std::string& name, double bytes, double flops, double us, double blas_us = 0) {
    std::printf("%-34s%9.1f%7.0f%5.0f%%%8.0f", name.c_str(), us, bytes / us / 1e3,
                100 * bytes / us / bandwidth_, flops / us / 1e6);
    blas_us ? std::printf("%9.1f%7.2f\n", blas_us, blas_us / us) : std::puts("");
  }

  Bf16* weights_ = static_cast<Bf16*>(allocate(kWeights));
  Bf16 *x_ = static_cast<Bf16*>(allocate(kBuffer)), *out_ = static_cast<Bf16*>(allocate(kBuffer));
  char* scratch_ = static_cast<char*>(allocate(kBuffer));
  int64_t used_ = 0;
  double bandwidth_ = 0;
  cudaStream_t stream_;
  void* blas_ = nullptr;
  int (*gemm_)(void*, int, int, int, int, int, const void*, const void*, int, int, const void*, int,
               int, const void*, void*, int, int, int, int) = nullptr;
};

void time_linear(Bench& bench) {
  // [n, k] of DeepSeek-V3, then of Llama-3-8B.
  const int shapes[][2] = {{2112, 7168},  {24576, 1536},  {7168, 16384}, {36864, 7168},
                           {7168, 18432}, {129280, 7168}, {6144, 4096},  {4096, 4096},
                           {28672, 4096}, {4096, 14336}};
  for (int megabytes : {32, 48, 72, 112, 224}) bench.read(megabytes);
  for (int m : {1, 8, 16, 64, 4096}) {
    for (const auto [n, k] : shapes) {
      if (m < 4096 || n < 100000) bench.linear(m, n, k);
    }
  }
  for (int m : {1, 16}) bench.linear(m, 7168, 16384, true), bench.linear(m, 28672, 4096, true);
}

void time_experts(Bench& bench) {
  for (int tokens : {1, 16, 128, 1024, 4096}) bench.experts(tokens, 32, 8, 7168, 2048);
  for (int tokens : {1, 16, 4096}) bench.experts(tokens, 128, 8, 2048, 768);
}

void time_coded(Bench& bench) {
  const std::pair<const char*, Coding> formats[] = {{"int8", {Format::kInt8, 64}},
                                                    {"int4", {Format::kInt4, kInt4Group}},
                                                    {"fp8", {Format::kFp8, 128}}};
  for (const auto [name, coding] : formats) {
    for (int m : {1, 16, 64, 4096})
      bench.coded(name, coding, m, 7168, 16384), bench.coded(name, coding, m, 36864, 7168);
    for (int tokens : {1, 16, 4096}) bench.experts(tokens, 32, 8, 7168, 2048, name, coding);
  }
}

void time_latent(Bench& bench) {
  for (int heads : {16, 128}) {
    for (int sequences : {1, 16, 64}) bench.latent(sequences, 1, 4096, heads);
    bench.latent(1, 2048, 2048, heads);
  }
}

void time_attention(Bench& bench) {
  for (int sequences : {1, 16, 64}) bench.attention(sequences, 1, 4096, 64);
  bench.attention(64, 1, 4096, 1), bench.attention(1, 1, 65536, 64),
      bench.attention(1, 4096, 4096, 64), bench.attention(1, 512, 8192, 64);
}

void time_small(Bench& bench) {
  for (int tokens : {16, 4096}) bench.small_ops(tokens);
}

// All groups if none is named.
void time_kernels(const Device& device, const std::vector<std::string>& names) {
  const std::map<std::string, void (*)(Bench&)> groups = {
      {"linear", time_linear}, {"experts", time_experts},     {"coded", time_coded},
      {"latent", time_latent}, {"attention", time_attention}, {"small", time_small}};
  for (const std::string& name : names) expect(groups.count(name), "no timings are named " + name);
  Bench bench(device);
  for (const auto& [name, run] : groups) {
    if (names.empty() || std::count(names.begin(), names.end(), name)) run(bench);
  }
}

}  // namespace
}  // namespace fd::check

int main(int count, char** arguments) try {
  using namespace fd::check;
  const std::string mode = count >= 2 ? arguments[1] : "";
  expect(mode == "time" || (count == 2 && (mode == "check" || mode == "bare")),
         "expected check, bare, or time and any of its groups");
  cudaDeviceProp gpu;
  ok(cudaGetDeviceProperties(&gpu, 0));
  std::printf("%s, %d multiprocessors\n", gpu.name, gpu.multiProcessorCount);
  Device device{fd_gpu_kernels(),
                fd::kGpuDepth,
                gpu.warpSize,
                gpu.multiProcessorCount,
                allocate,
                [](void* memory) { cudaFree(memory); },
                [](void* to, const void* from, size_t bytes) {
                  ok(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
                }};
  if (mode == "bare") device.guard = 0;
  if (mode != "time") return check_kernels(device, mode == "check") > 0;
  time_kernels(device, {arguments + 2, arguments + count});
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
