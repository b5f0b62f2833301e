// RCCL between processes on this host. A call is stream work of the stand-in HIP runtime, so a
// rank takes part in it only once that rank waits for the stream.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <random>

#include "device/rccl.h"
#include "hip_state.h"
#include "rccl_links.h"

namespace rccl = fd::rccl;
using rccl::Comm, rccl::Reduction, rccl::Result, rccl::Type, rccl::UniqueId;
using standin::Links;

#pragma GCC visibility push(default)
extern "C" {
#define STANDIN_DECLARE(result, name, parameters) result name parameters;
FD_RCCL_FUNCTIONS(STANDIN_DECLARE)
#undef STANDIN_DECLARE
}
#pragma GCC visibility pop

namespace {

enum Kind { kLast, kSend, kReceive, kAllReduce, kReduce, kReduceScatter, kBroadcast, kAllGather };

struct Operation {
  Kind kind;
  const void* from;
  void* to;
  size_t count;
  Type type;
  Comm comm;
  Stream stream;
  int rank = 0;  // the peer or the root
  Reduction reduction = rccl::kSum;

  Links* links() const { return static_cast<Links*>(comm); }
  size_t bytes() const {
    constexpr size_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    return count * kSizes[type];
  }
};

thread_local int group_depth = 0;
thread_local std::vector<Operation> group;

class Bfloat16 {
 public:
  Bfloat16(float value = 0) {
    uint32_t wide;
    std::memcpy(&wide, &value, sizeof wide);
    bits_ = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const {
    const uint32_t wide = uint32_t{bits_} << 16;
    float value;
    std::memcpy(&value, &wide, sizeof value);
    return value;
  }

 private:
  uint16_t bits_;
};

template <class T>
T combine(Reduction reduction, T a, T b) {
  if (reduction == rccl::kProduct) return a * b;
  if (reduction == rccl::kMax) return std::max(a, b);
  if (reduction == rccl::kMin) return std::min(a, b);
  return a + b;
}

template <class T>
void reduce_as(const Operation& op, const void* parts) {
  const int ranks = op.links()->ranks;
  const T* values = static_cast<const T*>(parts);
  for (size_t i = 0; i < op.count; ++i) {
    T total = values[i];
    for (int rank = 1; rank < ranks; ++rank)
      total = combine(op.reduction, total, values[rank * op.count + i]);
    static_cast<T*>(op.to)[i] = op.reduction == rccl::kAverage ? T(total / ranks) : total;
  }
}

// By type. Nothing here computes in float16.
constexpr void (*kReducers[])(const Operation&, const void*) = {reduce_as<int8_t>,
                                                                reduce_as<uint8_t>,
                                                                reduce_as<int32_t>,
                                                                reduce_as<uint32_t>,
                                                                reduce_as<int64_t>,
                                                                reduce_as<uint64_t>,
                                                                nullptr,
                                                                reduce_as<float>,
                                                                reduce_as<double>,
                                                                reduce_as<Bfloat16>};

// Every rank collects a part from every rank, and takes from those what the call asks for.
void run_collective(const Operation& op) {
  Links* links = op.links();
  const size_t bytes = op.bytes();
  const uint64_t purpose = op.kind | op.type << 8 | op.reduction << 16 | uint64_t(op.rank) << 32;
  char* from = static_cast<char*>(const_cast<void*>(op.from));
  std::vector<char> parts(links->ranks * bytes);
  std::vector<Links::Transfer> transfers;
  for (int peer = 0; peer < links->ranks; ++peer) {
    char* part = from + (op.kind == kReduceScatter ? peer * bytes : 0);
    if (op.kind != kBroadcast || links->rank == op.rank)
      transfers.push_back({links, true, peer, part, bytes, purpose});
    if (op.kind != kBroadcast || peer == op.rank)
      transfers.push_back({links, false, peer, parts.data() + peer * bytes, bytes, purpose});
  }
  Links::run(transfers);
  if (op.kind == kAllGather) {
    std::copy(parts.begin(), parts.end(), static_cast<char*>(op.to));
  } else if (op.kind == kBroadcast) {
    std::copy_n(parts.begin() + op.rank * bytes, bytes, static_cast<char*>(op.to));
  } else if (op.kind != kReduce || links->rank == op.rank) {
    kReducers[op.type](op, parts.data());
  }
}

void run_group(const void* payload) try {
  std::vector<Links::Transfer> transfers;
  for (auto* op = static_cast<const Operation*>(payload); op->kind != kLast; ++op) {
    if (op->kind == kSend || op->kind == kReceive) {
      const bool sends = op->kind == kSend;
      void* data = sends ? const_cast<void*>(op->from) : op->to;
      transfers.push_back(
          {op->links(), sends, op->rank, data, op->bytes(), uint64_t(op->type) << 8});
    } else {
      run_collective(*op);
    }
  }
  Links::run(transfers);
} catch (const std::exception& error) {
  standin_fault(error.what());
}

Result launch_group() {
  std::map<Stream, std::vector<Operation>> by_stream;
  for (const Operation& op : group) by_stream[op.stream].push_back(op);
  group.clear();
  for (auto& [stream, ops] : by_stream) {
    ops.push_back({kLast});
    if (standin_launch(stream, run_group, ops.data(), ops.size() * sizeof(Operation)))
      return rccl::kHipFailure;
  }
  return rccl::kSuccess;
}

Result add(const Operation& op) {
  const bool reduces = op.kind == kAllReduce || op.kind == kReduce || op.kind == kReduceScatter;
  if (!op.comm || op.rank < 0 || op.rank >= op.links()->ranks || (reduces && !kReducers[op.type]))
    return rccl::kInvalidArgument;
  group.push_back(op);
  return group_depth ? rccl::kSuccess : launch_group();
}

}  // namespace

const char* ncclGetErrorString(Result result) {
  constexpr const char* kTexts[] = {
      "no error",       "unhandled HIP error", "unhandled system error",
      "internal error", "invalid argument",    "invalid usage"};
  return kTexts[result];
}

Result ncclGetUniqueId(UniqueId* id) {
  *id = {};
  std::snprintf(id->bytes, sizeof id->bytes, "standin-rccl-%d-%x", getpid(),
                std::random_device()());
  return rccl::kSuccess;
}

Result ncclCommInitRank(Comm* comm, int ranks, UniqueId id, int rank) try {
  if (rank < 0 || rank >= ranks) return rccl::kInvalidArgument;
  size_t free, total;
  hipMemGetInfo(&free, &total);  // RCCL puts its buffers on the current device.
  *comm = new Links(id.bytes, ranks, rank);
  return rccl::kSuccess;
} catch (const std::exception& error) {
  std::fprintf(stderr, "stand-in RCCL: %s\n", error.what());
  return rccl::kSystemError;
}

Result ncclCommDestroy(Comm comm) {
  const Error error = hipDeviceSynchronize();
  delete static_cast<Links*>(comm);
  return error ? rccl::kHipFailure : rccl::kSuccess;
}

Result ncclGroupStart() {
  ++group_depth;
  return rccl::kSuccess;
}

Result ncclGroupEnd() {
  if (group_depth == 0) return rccl::kInvalidUsage;
  return --group_depth ? rccl::kSuccess : launch_group();
}

Result ncclSend(const void* from, size_t count, Type type, int peer, Comm comm, Stream stream) {
  return add({kSend, from, nullptr, count, type, comm, stream, peer});
}

Result ncclRecv(void* to, size_t count, Type type, int peer, Comm comm, Stream stream) {
  return add({kReceive, nullptr, to, count, type, comm, stream, peer});
}

Result ncclAllReduce(const void* from, void* to, size_t count, Type type, Reduction reduction,
                     Comm comm, Stream stream) {
  return add({kAllReduce, from, to, count, type, comm, stream, 0, reduction});
}

Result ncclReduce(const void* from, void* to, size_t count, Type type, Reduction reduction,
                  int root, Comm comm, Stream stream) {
  return add({kReduce, from, to, count, type, comm, stream, root, reduction});
}

Result ncclReduceScatter(const void* from, void* to, size_t received, Type type,
                         Reduction reduction, Comm comm, Stream stream) {
  return add({kReduceScatter, from, to, received, type, comm, stream, 0, reduction});
}

Result ncclBroadcast(const void* from, void* to, size_t count, Type type, int root, Comm comm,
                     Stream stream) {
  return add({kBroadcast, from, to, count, type, comm, stream, root});
}

Result ncclAllGather(const void* from, void* to, size_t sent, Type type, Comm comm, Stream stream) {
  return add({kAllGather, from, to, sent, type, comm, stream});
}
