// The library's controls, which involve no tensors and are called through ctypes.
#include <exception>
#include <string>

#include "cpu/kernels.h"
#include "cpu/thread_pool.h"
#include "gpu.h"
#include "graph.h"
#include "paddle/phi/core/distributed/comm_context_manager.h"

#define FD_EXPORT extern "C" __attribute__((visibility("default")))

// Returns null, or the message of the exception that the call threw.
template <class Call>
static const char* error_of(const Call& call) {
  thread_local std::string message;
  try {
    call();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

// Null past the last one.
FD_EXPORT const char* fd_supported_isa(size_t index) {
  return index < fd::supported_kernels().size() ? fd::supported_kernels()[index]->isa : nullptr;
}

FD_EXPORT const char* fd_isa() { return fd::kernels().isa; }
FD_EXPORT bool fd_set_isa(const char* isa) { return fd::select_kernels(isa); }
FD_EXPORT int fd_num_threads() { return fd::num_threads(); }

FD_EXPORT const char* fd_set_num_threads(int count) {
  return error_of([&] { fd::set_num_threads(count); });
}

FD_EXPORT fd::GraphSet* fd_graphs_create() { return new fd::GraphSet; }
FD_EXPORT void fd_graphs_destroy(fd::GraphSet* set) { delete set; }

FD_EXPORT size_t fd_graphs_begin(fd::GraphSet* set, bool defers) {
  set->defers = defers;
  set->graphs.emplace_back();
  fd::recording = set;
  return set->graphs.size() - 1;
}

FD_EXPORT void fd_graphs_end() { fd::recording = nullptr; }

FD_EXPORT void fd_graphs_drop_last(fd::GraphSet* set) { set->graphs.pop_back(); }

FD_EXPORT const char* fd_graphs_replay(const fd::GraphSet* set, size_t index) {
  return error_of([&] {
    for (const auto& call : set->graphs.at(index)) call({});
  });
}

FD_EXPORT void fd_set_gpu_library(const char* path) { fd::set_gpu_library(path); }

// Null if there is a HIP runtime.
FD_EXPORT const char* fd_hip_fault() { return fd::hip::api() ? nullptr : fd::hip::load_error(); }

// The runtime's own count, which does not depend on Paddle having loaded the plugin.
FD_EXPORT int fd_hip_device_count() {
  const fd::hip::Api* api = fd::hip::api();
  int count = 0;
  if (!api || api->hipGetDeviceCount(&count) == fd::hip::kSuccess) return count;
  api->hipGetLastError();  // or a later call would report it again
  return 0;
}

struct GpuFacts {
  const char *name, *arch;
  int64_t wave, compute_units;
  size_t free_bytes, total_bytes;
};

FD_EXPORT const char* fd_gpu_facts(int device, GpuFacts* facts) {
  return error_of([&] {
    const fd::Gpu& gpu = fd::use_gpu(device);
    *facts = {gpu.name.c_str(), gpu.arch.c_str(), gpu.wave, gpu.compute_units, 0, 0};
    fd::check(fd::hip::api()->hipMemGetInfo(&facts->free_bytes, &facts->total_bytes));
  });
}

// Paddle's own instance: the inline GetInstance() would give this library another.
[[gnu::visibility("default")]] extern phi::distributed::CommContextManager paddle_communicators asm(
    "_ZZN3phi11distributed18CommContextManager11GetInstanceEvE8instance");

// Paddle holds on to the store that made its latest communicator, which keeps a port open.
FD_EXPORT void fd_release_store() { paddle_communicators.SetStore(nullptr); }
