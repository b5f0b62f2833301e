// The shapes that are checked, and the comparison with the CPU's portable kernels.
#include <cstdio>
#include <cstdlib>

#include "balance.h"
#include "coded_cases.h"
#include "exchange_cases.h"
#include "latent.h"

namespace fd::check {
namespace {

const Device kCpu{&portable::table,
                  kCpuDepth,
                  0,
                  0,
                  std::malloc,
                  std::free,
                  [](void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }};

void compare(const Trial::Output& found, const Trial::Output& wanted, bool exactly) {
  for (size_t i = 0; i < found.values.size(); ++i) {
    const double a = found.values[i], b = wanted.values[i];
    if (a == b || (!exactly && std::abs(a - b) <= wanted.relative * std::abs(b) + wanted.absolute))
      continue;
    throw std::runtime_error(found.name + "[" + std::to_string(i) + "] is " + std::to_string(a) +
                             ", but " + std::to_string(b) +
                             (exactly ? " with one compute unit" : " on the CPU"));
  }
}

struct Checker {
  const Device& device;
  int cases = 0, failures = 0;

  // The launchers choose other kernels and grids for a larger GPU, and the bits must not change.
  template <class... Sizes>
  void operator()(const char* name, void (*run)(Trial&, Sizes...), Sizes... sizes) {
    ++cases;
    try {
      Trial cpu(kCpu), small(device), large(device);
      small.queue.compute_units = 1;
      for (Trial* trial : {&cpu, &small, &large}) {
        run(*trial, sizes...);
        trial->check_guards();
      }
      for (size_t i = 0; i < cpu.outputs.size(); ++i) {
        compare(small.outputs[i], cpu.outputs[i], false);
        compare(large.outputs[i], small.outputs[i], true);
      }
    } catch (const std::exception& fault) {
      ++failures;
      std::printf("FAILED %s%s: %s\n", name, (... + (" " + std::to_string(sizes))).c_str(),
                  fault.what());
    }
  }
};

}  // namespace

int check_kernels(const Device& device, bool with_large) {
  Checker check{device};
  for (int m : {1, 2, 3, 4, 5}) {
    for (int n : {1, 7, 8, 257}) {
      for (int k : {7, 8, 200, 1032}) {
        for (int biased : {0, 1}) check("linear", linear, m, n, k, 0, biased);
      }
    }
  }
  for (int k : {4096, 5120, 7168, 8192}) check("linear", linear, 1, 8, k, 0, 0);
  for (int margin : {0, 5, 8}) {
    check("linear", linear, 16, 75, 808, margin, 1);
    check("linear", linear, 49, 131, 552, margin, 0);
  }
  check("linear", linear, 300, 150, 776, 0, 1);
  check("linear", linear, 35, 20, 77, 0, 1);
  check("linear", linear, 1100, 17, 8, 0, 0);

  check("experts", experts, 1, 5, 3, 520, 264);
  check("experts", experts, 16, 3, 4, 37, 20);
  check("experts", experts, 40, 700, 2, 8, 1);
  check("experts", experts, 45, 4, 3, 264, 51);
  check("experts", experts, 300, 3, 2, 72, 270);
  for (int tokens : {2, 17, 130}) check("experts", experts, tokens, 0, 1, 296, 40);

  for (int format : {1, 2, 3}) {
    check("coded linear", coded_linear, format, 3, 7, 5, 0);
    check("coded linear", coded_linear, format, 18, 21, 301, 32);
    check("coded linear", coded_linear, format, 66, 70, 616, 96);
    check("coded linear", coded_linear, format, 258, 130, 72, 0);
    check("coded experts", coded_experts, format, 30, 3, 264, 51);
  }

  for (int hidden : {1, 77, 1024, 8203}) {
    for (int adds : {0, 1}) check("rows", rows, 3, hidden, adds);
  }
  check("routing", routing, 1, 7, 1, 1);
  check("routing", routing, 17, 64, 130, 8);
  check("routing", routing, 11, 1100, 19, 4);
  check("routing", routing, 6, 77, 260, 71);
  for (int width : {0, 3}) {
    check("grouped routing", grouped_routing, 21, 256, 8, 4, 8, width);
    check("grouped routing", grouped_routing, 10, 160, 1, 1, 8, width);
    check("grouped routing", grouped_routing, 13, 35, 5, 2, 14, width);
    check("grouped routing", grouped_routing, 9, 32, 32, 31, 3, width);
    check("grouped routing", grouped_routing, 8, 1023, 3, 2, 70, width);
  }

  check("attention", attention, 1, 1, 1, 2, 16);
  check("attention", attention, 70, 2, 3, 12, 1);
  check("attention", attention, 50, 1, 7, 80, 24);
  check("attention", attention, 530, 2, 1, 64, 3);
  check("attention", attention, 300, 1, 2, 128, 64);
  check("attention", attention, 1100, 1, 1, 256, 16);

  check("exchange", exchange, 1, 2, 1, 3);
  check("exchange", exchange, 9, 3, 5, 72);
  check("exchange", exchange, 21, 4, 2, 520);
  check("parts", parts, 1, 1, 1);
  check("parts", parts, 5, 7, 301);
  check("fp8 rows", fp8_rows, 3, 72, 128);
  check("fp8 rows", fp8_rows, 2, 700, 128);

  check("latent", latent, 1, 1, 8, 8, 16);
  check("latent", latent, 40, 3, 136, 40, 1);
  check("latent", latent, 3, 37, 72, 16, 24);
  check("latent", latent, 1060, 1, 512, 64, 7);
  check("heads", heads, 3, 5, 20, 512);
  check("heads", heads, 70, 3, 130, 24);

  check("sampling", sampling, 4, 1, 1);
  check("sampling", sampling, 24, 261, 0);
  check("sampling", sampling, 24, 5003, 20);
  check("sampling", sampling, 2, 300, 300);

  check("balance", balance, 0, 1, 1, 1, 1);
  check("balance", balance, 7, 3, 8, 3, 5);
  check("balance", balance, 2501, 2, 20, 6, 4);
  check("balance", balance, 40, 4, 256, 32, 9);

  if (with_large) {
    for (int format : {1, 2, 3}) check("coded experts", coded_experts, format, 300, 8, 1024, 512);
    check("linear", linear, 300, 2112, 7168, 0, 1);
    check("linear", linear, 2000, 7168, 1024, 0, 0);
    check("experts", experts, 700, 32, 8, 1024, 512);
    check("routing", routing, 500, 7168, 256, 8);
    check("grouped routing", grouped_routing, 4097, 256, 8, 4, 8, 4);
    check("attention", attention, 3000, 8, 4, 128, 64);
    check("latent", latent, 3000, 16, 512, 64, 64);
    check("latent", latent, 600, 128, 512, 64, 16);
    check("heads", heads, 300, 128, 512, 128);
    check("sampling", sampling, 32, 129280, 20);
  }
  std::printf("%d of %d cases agree with the CPU\n", check.cases - check.failures, check.cases);
  return check.failures;
}

}  // namespace fd::check
