// The library's controls, which involve no tensors and are called through ctypes.
#include <exception>
#include <string>

#include "cpu/kernels.h"
#include "cpu/thread_pool.h"
#include "graph.h"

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

FD_EXPORT size_t fd_graphs_begin(fd::GraphSet* set) {
  set->graphs.emplace_back();
  fd::recording = set;
  return set->graphs.size() - 1;
}

FD_EXPORT void fd_graphs_end() { fd::recording = nullptr; }

FD_EXPORT const char* fd_graphs_replay(const fd::GraphSet* set, size_t index) {
  return error_of([&] {
    for (const auto& call : set->graphs.at(index)) call();
  });
}

FD_EXPORT int64_t fd_experts_read() { return fd::experts_read; }

FD_EXPORT const char* fd_spin_arithmetic(int64_t rounds, double* operations) {
  return error_of([&] { *operations = fd::kernels().spin_arithmetic(rounds); });
}

FD_EXPORT const char* fd_read_memory(const void* data, int64_t bytes, int streams) {
  return error_of([&] { fd::kernels().read_memory(data, bytes, streams); });
}
