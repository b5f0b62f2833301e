// The part of RCCL that we use, as its nccl.h.in declares it.
#pragma once

#include <cstddef>

#include "device/hip.h"

namespace fd::rccl {

enum Result : int {
  kSuccess = 0,
  kHipFailure,
  kSystemError,
  kInternalError,
  kInvalidArgument,
  kInvalidUsage
};
enum Type : int {
  kInt8 = 0,
  kUint8,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBfloat16
};
enum Reduction : int { kSum = 0, kProduct, kMax, kMin, kAverage };

using Comm = void*;
using hip::Stream;

struct UniqueId {
  char bytes[128];
};

// X(result, name, parameters)
// clang-format off
#define FD_RCCL_FUNCTIONS(X)                                                                     \
  X(const char*, ncclGetErrorString, (Result))                                                   \
  X(Result, ncclGetUniqueId, (UniqueId*))                                                        \
  X(Result, ncclCommInitRank, (Comm*, int ranks, UniqueId, int rank))                            \
  X(Result, ncclCommDestroy, (Comm))                                                             \
  X(Result, ncclAllReduce, (const void* from, void* to, size_t, Type, Reduction, Comm, Stream))  \
  X(Result, ncclReduce, (const void* from, void* to, size_t, Type, Reduction, int root, Comm,    \
                         Stream))                                                                \
  X(Result, ncclReduceScatter, (const void* from, void* to, size_t received, Type, Reduction,    \
                                Comm, Stream))                                                   \
  X(Result, ncclBroadcast, (const void* from, void* to, size_t, Type, int root, Comm, Stream))   \
  X(Result, ncclAllGather, (const void* from, void* to, size_t sent, Type, Comm, Stream))        \
  X(Result, ncclSend, (const void*, size_t, Type, int peer, Comm, Stream))                       \
  X(Result, ncclRecv, (void*, size_t, Type, int peer, Comm, Stream))                             \
  X(Result, ncclGroupStart, ())                                                                  \
  X(Result, ncclGroupEnd, ())
// clang-format on

struct Api {
#define FD_RCCL_MEMBER(result, name, parameters) result(*name) parameters;
  FD_RCCL_FUNCTIONS(FD_RCCL_MEMBER)
#undef FD_RCCL_MEMBER
};

}  // namespace fd::rccl
