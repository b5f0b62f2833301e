#include "buffers.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <new>

#include "kernels.h"

namespace fd {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kSlab = 8 * kHugePage;
constexpr size_t kSharedPoolBytes = size_t{256} << 20;

Buffer map_pages(size_t bytes) {
  const size_t length = bytes + kHugePage;
  void* base = mmap(nullptr, length, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  void* aligned = reinterpret_cast<void*>(round_up(reinterpret_cast<intptr_t>(base), kHugePage));
  madvise(aligned, bytes, MADV_HUGEPAGE);  // only advice: small pages work too
  return Buffer(aligned, [base, length](void*) { munmap(base, length); });
}

Buffer allocate_uninitialised(size_t bytes) {
  if (bytes >= kHugePage) return map_pages(bytes);
  void* data = std::aligned_alloc(kAlignment, bytes);
  if (!data) throw std::bad_alloc();
  return Buffer(data, std::free);
}

}  // namespace

Buffer allocate_zeros(size_t bytes) {
  if (bytes >= kHugePage) return map_pages(bytes);
  // Small weights share a slab, so that they too sit in huge pages.
  static std::mutex mutex;
  static std::weak_ptr<void> open_slab;
  static size_t used = 0;
  std::lock_guard<std::mutex> lock(mutex);
  Buffer slab = open_slab.lock();
  if (!slab || used + bytes > kSlab) {
    open_slab = slab = map_pages(kSlab);
    used = 0;
  }
  Buffer part(slab, static_cast<char*>(slab.get()) + used);
  used += round_up(bytes, kAlignment);
  return part;
}

Buffer BufferPool::allocate(size_t bytes) {
  size_t size = kAlignment;
  while (size < bytes) size *= 2;
  Buffer buffer;
  {
    std::lock_guard<std::mutex> lock(mutex_);
    std::vector<Buffer>& idle = idle_[size];
    if (!idle.empty()) {
      buffer = std::move(idle.back());
      idle.pop_back();
      idle_bytes_ -= size;
    }
  }
  if (!buffer) buffer = allocate_uninitialised(size);
  return Buffer(buffer.get(),
                [pool = shared_from_this(), buffer, size](void*) { pool->recycle(buffer, size); });
}

void BufferPool::recycle(Buffer buffer, size_t size) {
  std::lock_guard<std::mutex> lock(mutex_);
  if (size > keep_bytes_ - idle_bytes_) return;
  idle_[size].push_back(std::move(buffer));
  idle_bytes_ += size;
}

BufferPool& shared_pool() {
  static const auto* pool = new std::shared_ptr<BufferPool>(new BufferPool(kSharedPoolBytes));
  return **pool;
}

}  // namespace fd
