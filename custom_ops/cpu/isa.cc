// Chooses the instruction set at run time.
#include <atomic>

#include "kernels.h"

namespace fd {

namespace portable {
extern const Kernels table;
}
namespace avx2 {
extern const Kernels table;
}
namespace avx512 {
extern const Kernels table;
}
namespace avx512_bf16 {
extern const Kernels table;
}

const std::vector<const Kernels*>& supported_kernels() {
  static const std::vector<const Kernels*> supported = [] {
    std::vector<const Kernels*> found;
#ifdef __x86_64__
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool has_avx512 =
        has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (has_avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni"))
      found.push_back(&avx512_bf16::table);
    if (has_avx512) found.push_back(&avx512::table);
    if (has_avx2) found.push_back(&avx2::table);
#endif
    found.push_back(&portable::table);
    return found;
  }();
  return supported;
}

static std::atomic<const Kernels*> selected{nullptr};

const Kernels& kernels() {
  const Kernels* chosen = selected.load();
  return *(chosen ? chosen : supported_kernels().front());
}

bool select_kernels(const std::string& isa) {
  for (const Kernels* candidate : supported_kernels()) {
    if (isa == candidate->isa) {
      selected = candidate;
      return true;
    }
  }
  return false;
}

}  // namespace fd
