// One run of a case on one device: its inputs, its guarded buffers and what it computed.
#pragma once

#include <cmath>
#include <cstring>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/kernels.h"

extern "C" const fd::Kernels* fd_gpu_kernels();

namespace fd::check {

struct Device {
  const Kernels* kernels;
  int depth, wave, compute_units;
  void* (*allocate)(size_t bytes);
  void (*release)(void* memory);
  void (*copy)(void* to, const void* from, size_t bytes);  // after all queued kernels
  size_t guard = 256;  // bytes on each side of a buffer; none if a memory checker is watching
};

// Runs every case on the CPU and on the device, and returns how many failed.
int check_kernels(const Device& device, bool with_large);

inline float to_float(Bf16 value) {
  const uint32_t bits = uint32_t{value} << 16;
  float wide;
  std::memcpy(&wide, &bits, sizeof wide);
  return wide;
}

inline Bf16 to_bf16(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits >> 16;
}

inline void expect(bool condition, const std::string& fault) {
  if (!condition) throw std::runtime_error(fault);
}

class Trial {
 public:
  // Values may differ from the CPU's by `relative` times their size, plus `absolute`.
  struct Output {
    std::string name;
    std::vector<double> values;
    double relative, absolute;
  };

  explicit Trial(const Device& on) : device(on) {
    queue = {nullptr, on.wave, on.compute_units,
             [this](size_t bytes) { return blank<char>(bytes); }};
  }

  ~Trial() {
    for (const Buffer& buffer : buffers_) device.release(buffer.base);
  }

  template <class Args>
  void run(Kernel<Args> Kernels::* kernel, const Args& args) {
    (device.kernels->*kernel)(args, queue);
  }

  // The same numbers in every trial of a case.
  template <class T>
  std::vector<T> normal(int64_t count, float scale = 1) {
    std::normal_distribution<float> distribution(0, scale);
    std::vector<T> values(count);
    for (T& value : values)
      value = std::is_same_v<T, Bf16> ? to_bf16(distribution(random)) : distribution(random);
    return values;
  }

  template <class T>
  std::vector<T> uniform(int64_t count, int low, int high) {
    std::vector<T> values(count);
    for (T& value : values) value = low + static_cast<int>(random() % (high - low));
    return values;
  }

  // Guards, and the contents of a blank buffer, are NaN.
  template <class T>
  T* put(const std::vector<T>& values) {
    const size_t bytes = values.size() * sizeof(T);
    std::vector<char> whole(bytes + 2 * device.guard, -1);
    std::copy_n(reinterpret_cast<const char*>(values.data()), bytes, whole.data() + device.guard);
    char* base = static_cast<char*>(device.allocate(whole.size()));
    buffers_.push_back({base, bytes});
    device.copy(base, whole.data(), whole.size());
    return reinterpret_cast<T*>(base + device.guard);
  }

  template <class T>
  T* blank(int64_t count) {
    return reinterpret_cast<T*>(put(std::vector<char>(count * sizeof(T), -1)));
  }

  template <class T>
  std::vector<T> get(const T* from, int64_t count) const {
    std::vector<T> values(count);
    device.copy(values.data(), from, count * sizeof(T));
    return values;
  }

  template <class T>
  void output(const char* name, const T* from, int64_t count, double relative = 0,
              double absolute = 0) {
    outputs.push_back({name, {}, relative, absolute});
    for (T value : get(from, count))
      outputs.back().values.push_back(std::is_same_v<T, Bf16> ? to_float(value) : value);
  }

  template <class T>
  void same_bits(const std::string& what, const T* a, const T* b, int64_t count) const {
    expect(!std::memcmp(get(a, count).data(), get(b, count).data(), count * sizeof(T)),
           "other bits " + what);
  }

  void check_guards() const {
    const std::vector<char> intact(device.guard, -1);
    for (const Buffer& buffer : buffers_) {
      for (const char* guard : {buffer.base, buffer.base + device.guard + buffer.bytes})
        expect(get(guard, device.guard) == intact, "a write outside a buffer");
    }
  }

  const Device device;
  Queue queue;
  std::mt19937 random;
  std::vector<Output> outputs;

 private:
  struct Buffer {
    char* base;
    size_t bytes;
  };
  std::vector<Buffer> buffers_;
};

}  // namespace fd::check
