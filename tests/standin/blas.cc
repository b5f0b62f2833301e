// hipBLAS's bf16 GEMM with the first operand transposed, queued on the stand-in runtime.
#include "check/trial.h"

extern "C" int standin_launch(void* stream, void (*run)(const void*), const void*, size_t);

namespace {

struct Gemm {
  int m, n, k, lda, ldb, ldc;
  const fd::Bf16 *a, *b;
  fd::Bf16* c;
};

void multiply(const void* payload) {
  using namespace fd::check;
  const Gemm& g = *static_cast<const Gemm*>(payload);
  for (int column = 0; column < g.n; ++column) {
    for (int row = 0; row < g.m; ++row) {
      float sum = 0;
      for (int i = 0; i < g.k; ++i)
        sum += to_float(g.a[row * g.lda + i]) * to_float(g.b[column * g.ldb + i]);
      g.c[column * g.ldc + row] = to_bf16(sum);
    }
  }
}

}  // namespace

extern "C" int hipblasCreate(void*** handle) { return *handle = new void*, 0; }
extern "C" int hipblasSetStream(void** handle, void* stream) { return *handle = stream, 0; }

extern "C" int hipblasGemmEx(void** handle, int op_a, int op_b, int m, int n, int k,
                             const float* alpha, const fd::Bf16* a, int a_type, int lda,
                             const fd::Bf16* b, int b_type, int ldb, const float* beta, fd::Bf16* c,
                             int c_type, int ldc, int compute, int algorithm) {
  constexpr int kNotSupported = 7;
  if (op_a != 112 || op_b != 111 || *alpha != 1 || *beta != 0 || a_type != 14 || b_type != 14 ||
      c_type != 14 || compute != 2 || algorithm != 160)
    return kNotSupported;
  const Gemm gemm{m, n, k, lda, ldb, ldc, a, b, c};
  return standin_launch(*handle, multiply, &gemm, sizeof gemm);
}
