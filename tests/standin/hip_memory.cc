// Device memory that the host cannot touch, pinned memory, and copies.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdio>

#include "hip_state.h"

namespace standin {
namespace {

constexpr size_t kAlignment = 256;
constexpr size_t kGuardBytes = 64 << 10;
constexpr size_t kPoisonBytes = 4 << 20;
constexpr int kPinned = -1;

// The pages lie between two guards, and the data ends as near the second as its alignment allows.
struct Block {
  char* pages;
  size_t page_bytes;
  char* data;
  size_t bytes;
  int device;
  bool exposed = false;
  int file = -1;  // behind memory that other processes can open
  bool borrowed = false;
};

auto& blocks = immortal<std::map<const char*, Block>>();  // by the start of the first guard
auto& exposed = immortal<std::vector<Block*>>();
auto& used_bytes = immortal<std::map<int, size_t>>();
bool all_exposed = false;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

size_t capacity() { return setting("STANDIN_MEMORY", 2L << 30); }

void insist(bool succeeded, const char* call) {
  if (succeeded) return;
  std::perror(call);
  std::abort();
}

// Private mappings of one file of 0xFF, so that a large cache costs only the pages that are used.
void map_poison(char* pages, size_t bytes, int protection) {
  static const int file = [] {
    const int created = memfd_create("poison", MFD_CLOEXEC);
    const std::vector<char> poison(kPoisonBytes, '\xff');
    insist(write(created, poison.data(), kPoisonBytes) == kPoisonBytes, "write");
    return created;
  }();
  for (size_t done = 0; done < bytes; done += kPoisonBytes) {
    insist(mmap(pages + done, std::min(kPoisonBytes, bytes - done), protection,
                MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file, 0) != MAP_FAILED,
           "mmap");
  }
}

void map_file(char* pages, size_t bytes, int file, bool borrowed) {
  insist(borrowed || ftruncate(file, bytes) == 0, "ftruncate");
  insist(mmap(pages, bytes, PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED, "mmap");
  if (!borrowed) std::memset(pages, 0xff, std::min(bytes, kPoisonBytes));
  insist(mprotect(pages, bytes, PROT_NONE) == 0, "mprotect");
}

// The pages are those of `file`, which the block then owns, or else private.
Error allocate(void** address, size_t bytes, int device, int file = -1, bool borrowed = false) {
  if (const Error error = refuse_unsafe_call()) return error;
  *address = nullptr;
  if (bytes == 0) return kSuccess;
  if (device != kPinned && !borrowed && bytes > capacity() - used_bytes[device])
    return kOutOfMemory;
  const size_t page_bytes = round_up(bytes, getpagesize());
  void* region = mmap(nullptr, page_bytes + 2 * kGuardBytes, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (region == MAP_FAILED) return kOutOfMemory;
  char* pages = static_cast<char*>(region) + kGuardBytes;
  if (file < 0)
    map_poison(pages, page_bytes, device == kPinned ? PROT_READ | PROT_WRITE : PROT_NONE);
  else
    map_file(pages, page_bytes, file, borrowed);
  char* data = pages + page_bytes - round_up(bytes, kAlignment);
  blocks[pages - kGuardBytes] = {pages, page_bytes, data, bytes, device, false, file, borrowed};
  if (!borrowed) used_bytes[device] += bytes;
  *address = data;
  return kSuccess;
}

// The block whose pages or guards hold `address`; null for the host's ordinary memory.
Block* find_block(const void* address) {
  const char* byte = static_cast<const char*>(address);
  const auto after = blocks.upper_bound(byte);
  if (after == blocks.begin()) return nullptr;
  Block& block = std::prev(after)->second;
  return byte < block.pages + block.page_bytes + kGuardBytes ? &block : nullptr;
}

Error release(void* address, bool pinned, bool borrowed = false) {
  if (const Error error = refuse_unsafe_call()) return error;
  if (!address) return kSuccess;
  const Block* block = find_block(address);
  if (!block || block->data != address || (block->device == kPinned) != pinned ||
      block->borrowed != borrowed)
    return kInvalidValue;
  wait_for_device(pinned ? current_device() : block->device);
  if (!borrowed) used_bytes[block->device] -= block->bytes;
  if (block->file >= 0) close(block->file);
  char* region = block->pages - kGuardBytes;
  munmap(region, block->page_bytes + 2 * kGuardBytes);
  blocks.erase(region);
  return kSuccess;
}

void expose(Block* block) {
  if (!block || block->exposed || block->device == kPinned) return;
  insist(mprotect(block->pages, block->page_bytes, PROT_READ | PROT_WRITE) == 0, "mprotect");
  block->exposed = true;
  exposed.push_back(block);
}

// Whether the range lies on the side that the call names, and within one allocation.
bool is_range(const void* address, size_t bytes, bool on_device) {
  const Block* block = find_block(address);
  if (!block) return address && !on_device;
  const size_t offset = static_cast<const char*>(address) - block->data;
  return (block->device != kPinned) == on_device && offset <= block->bytes &&
         bytes <= block->bytes - offset;
}

Error copy_rows(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                size_t height, CopyKind kind, Stream stream) {
  const Queue* queue = find_queue(stream);
  if (!queue) return kInvalidHandle;
  if (width == 0 || height == 0) return kSuccess;
  const size_t from_bytes = (height - 1) * from_pitch + width;
  if (kind < kHostToDevice || kind > kDeviceToDevice ||
      !is_range(to, (height - 1) * to_pitch + width, kind != kDeviceToHost) ||
      !is_range(from, from_bytes, kind != kHostToDevice))
    return kInvalidValue;

  // With pageable memory HIP may block, and may as well return once it has staged the source. A
  // caller can count on neither, so this counts as a wait and yet leaves the stream's work undone.
  std::shared_ptr<std::vector<char>> staged;
  if (!queue->capture && !find_block(from)) {
    const char* source = static_cast<const char*>(from);
    try {
      staged = std::make_shared<std::vector<char>>(source, source + from_bytes);
    } catch (const std::bad_alloc&) {
      return kOutOfMemory;
    }
    count_wait();
  }
  const Error error = submit(stream, [=] {
    const char* source = staged ? staged->data() : static_cast<const char*>(from);
    expose(find_block(to));
    expose(find_block(source));
    for (size_t row = 0; row < height; ++row)
      std::memmove(static_cast<char*>(to) + row * to_pitch, source + row * from_pitch, width);
  });
  return error || queue->capture || find_block(to) ? error : wait_for_stream(stream);
}

}  // namespace

Error map_shared(void** address, SharedFile shared, bool borrowed) {
  const Error error = allocate(address, shared.bytes, current_device(), shared.file, borrowed);
  if (error || !*address) close(shared.file);
  return error;
}

Error unmap_borrowed(void* address) { return release(address, false, true); }

SharedFile file_behind(const void* base) {
  const Block* block = find_block(base);
  if (!block || block->data != base || block->borrowed) return {-1, 0};
  return {block->file, block->bytes};
}

void expose_all_memory() {
  if (all_exposed) return;
  for (auto& [start, block] : blocks) expose(&block);
  all_exposed = true;
}

void conceal_memory() {
  for (Block* block : exposed) {
    insist(mprotect(block->pages, block->page_bytes, PROT_NONE) == 0, "mprotect");
    block->exposed = false;
  }
  exposed.clear();
  all_exposed = false;
}

}  // namespace standin

using namespace standin;

Error hipMalloc(void** address, size_t bytes) {
  const Call call(__func__);
  return call(allocate(address, bytes, current_device()));
}

Error hipHostMalloc(void** address, size_t bytes, unsigned) {
  const Call call(__func__);
  return call(allocate(address, bytes, kPinned));
}

Error hipFree(void* address) {
  const Call call(__func__);
  return call(release(address, false));
}

Error hipHostFree(void* address) {
  const Call call(__func__);
  return call(release(address, true));
}

Error hipMemGetInfo(size_t* free, size_t* total) {
  const Call call(__func__);
  *total = capacity();
  *free = capacity() - used_bytes[current_device()];
  return kSuccess;
}

Error hipMemcpyAsync(void* to, const void* from, size_t bytes, CopyKind kind, Stream stream) {
  const Call call(__func__);
  return call(copy_rows(to, bytes, from, bytes, bytes, 1, kind, stream));
}

Error hipMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                       size_t height, CopyKind kind, Stream stream) {
  const Call call(__func__);
  if (width > std::min(to_pitch, from_pitch) || std::max(to_pitch, from_pitch) >= INT_MAX)
    return call(kInvalidPitch);
  return call(copy_rows(to, to_pitch, from, from_pitch, width, height, kind, stream));
}

Error hipMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device, size_t bytes,
                         Stream stream) {
  const Call call(__func__);
  const Block *target = find_block(to), *source = find_block(from);
  if (!target || !source) return call(kInvalidValue);
  if (target->device != to_device || source->device != from_device) return call(kInvalidDevice);
  return call(copy_rows(to, bytes, from, bytes, bytes, 1, kDeviceToDevice, stream));
}

Error hipMemsetAsync(void* address, int value, size_t bytes, Stream stream) {
  const Call call(__func__);
  if (bytes == 0) return kSuccess;
  if (!is_range(address, bytes, true)) return call(kInvalidValue);
  return call(submit(stream, [=] {
    expose(find_block(address));
    std::memset(address, value, bytes);
  }));
}
