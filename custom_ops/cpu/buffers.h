// Host memory for weights, caches and activations, in huge pages where the system grants them.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace fd {

// Aligned to a cache line and released with its last copy. Allocation throws std::bad_alloc.
using Buffer = std::shared_ptr<void>;

// For long-lived data. It reads as zeros and takes physical memory only as it is written.
Buffer allocate_zeros(size_t bytes);

// Recycles short-lived buffers, last freed first, so that they are mapped and likely in cache.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  // Idle buffers beyond `keep_bytes` go back to the system.
  explicit BufferPool(size_t keep_bytes) : keep_bytes_(keep_bytes) {}
  Buffer allocate(size_t bytes);

 private:
  void recycle(Buffer buffer, size_t size);

  std::mutex mutex_;
  std::unordered_map<size_t, std::vector<Buffer>> idle_;
  size_t idle_bytes_ = 0;
  const size_t keep_bytes_;
};

BufferPool& shared_pool();

// Uninitialised working memory for the length of a kernel call.
template <class T>
class Scratch {
 public:
  explicit Scratch(size_t count) : buffer_(shared_pool().allocate(count * sizeof(T))) {}
  T* data() const { return static_cast<T*>(buffer_.get()); }
  T& operator[](size_t i) const { return data()[i]; }

 private:
  Buffer buffer_;
};

}  // namespace fd
