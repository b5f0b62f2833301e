// paddle.distributed over RCCL.
#include <cstdio>
#include <cstring>

#include "device/hooks.h"
#include "device/rccl.h"

namespace fd::device {
namespace {

struct Rccl {
  RocmLibrary library{{"librccl.so.1", "librccl.so"}, RTLD_NOW | RTLD_LOCAL};
  rccl::Api api{};

  Rccl() {
#define FD_RCCL_FIND(result, name, parameters) library.find(#name, &api.name);
    FD_RCCL_FUNCTIONS(FD_RCCL_FIND)
#undef FD_RCCL_FIND
  }
};

// Loaded at the first collective: it is large, and one GPU does without it.
const rccl::Api& rccl_api() {
  static const Rccl* loaded = new Rccl;
  if (!loaded->library.error().empty()) fail("collectives need RCCL: " + loaded->library.error());
  return loaded->api;
}

std::string describe(const char* call, rccl::Result result) {
  return std::string(call) + " failed: " + rccl_api().ncclGetErrorString(result) + " (RCCL error " +
         std::to_string(result) + ")";
}

C_Status check_rccl(const char* call, rccl::Result result) {
  if (result != rccl::kSuccess) fail(describe(call, result));
  return C_SUCCESS;
}

#define FD_RCCL(call, ...) check_rccl(#call, rccl_api().call(__VA_ARGS__))

// Whatever is only moved goes as bytes, which serves the types that RCCL lacks as well.
size_t bytes_of(size_t count, C_DataType type) {
  switch (type) {
    case BOOL:
    case UINT8:
    case INT8:
      return count;
    case UINT16:
    case INT16:
    case FLOAT16:
    case BFLOAT16:
      return count * 2;
    case UINT32:
    case INT32:
    case FLOAT32:
      return count * 4;
    case UINT64:
    case INT64:
    case FLOAT64:
    case COMPLEX64:
      return count * 8;
    case COMPLEX128:
      return count * 16;
    default:
      fail("a collective was given a tensor without a type");
  }
}

rccl::Type reduced_type(C_DataType type) {
  switch (type) {
    case BOOL:
    case UINT8:
      return rccl::kUint8;
    case INT8:
      return rccl::kInt8;
    case INT32:
      return rccl::kInt32;
    case UINT32:
      return rccl::kUint32;
    case INT64:
      return rccl::kInt64;
    case UINT64:
      return rccl::kUint64;
    case FLOAT16:
      return rccl::kFloat16;
    case BFLOAT16:
      return rccl::kBfloat16;
    case FLOAT32:
      return rccl::kFloat32;
    case FLOAT64:
      return rccl::kFloat64;
    default:
      fail("RCCL cannot reduce 16-bit integers or complex numbers");
  }
}

rccl::Reduction reduction(C_CCLReduceOp op, C_DataType type) {
  switch (op) {
    // A sum of bytes would leave a bool that is neither 0 nor 1.
    case SUM:
      return type == BOOL ? rccl::kMax : rccl::kSum;
    case AVG:
      return rccl::kAverage;
    case MAX:
      return rccl::kMax;
    case MIN:
      return rccl::kMin;
    case PRODUCT:
      return rccl::kProduct;
  }
  fail("unknown reduction");
}

C_Status unique_id_size(size_t* bytes) {
  *bytes = sizeof(rccl::UniqueId);
  return C_SUCCESS;
}

C_Status get_unique_id(C_CCLRootId* id) {
  return FD_RCCL(ncclGetUniqueId, static_cast<rccl::UniqueId*>(id->data));
}

// The communicator belongs to the thread's current device, which Paddle has set.
C_Status create_comm(size_t ranks, C_CCLRootId* id, size_t rank, C_CCLComm* comm) {
  rccl::UniqueId unique;
  if (id->sz != sizeof unique) fail("the communicator's id does not come from RCCL");
  std::memcpy(&unique, id->data, sizeof unique);
  rccl::Comm created = nullptr;
  FD_RCCL(ncclCommInitRank, &created, ranks, unique, rank);
  *comm = static_cast<C_CCLComm>(created);
  return C_SUCCESS;
}

// Called from a destructor, so it must not throw.
C_Status destroy_comm(C_CCLComm comm) {
  const rccl::Result result = rccl_api().ncclCommDestroy(comm);
  if (result != rccl::kSuccess)
    std::fprintf(stderr, "fastdeploy_rocm: %s\n", describe("ncclCommDestroy", result).c_str());
  return C_SUCCESS;
}

C_Status all_reduce(void* from, void* to, size_t count, C_DataType type, C_CCLReduceOp op,
                    C_CCLComm comm, C_Stream stream) {
  return FD_RCCL(ncclAllReduce, from, to, count, reduced_type(type), reduction(op, type), comm,
                 stream);
}

C_Status reduce(void* from, void* to, size_t count, C_DataType type, C_CCLReduceOp op, size_t root,
                C_CCLComm comm, C_Stream stream) {
  return FD_RCCL(ncclReduce, from, to, count, reduced_type(type), reduction(op, type), root, comm,
                 stream);
}

C_Status reduce_scatter(void* from, void* to, size_t received, C_DataType type, C_CCLReduceOp op,
                        C_CCLComm comm, C_Stream stream) {
  return FD_RCCL(ncclReduceScatter, from, to, received, reduced_type(type), reduction(op, type),
                 comm, stream);
}

C_Status broadcast(void* data, size_t count, C_DataType type, size_t root, C_CCLComm comm,
                   C_Stream stream) {
  return FD_RCCL(ncclBroadcast, data, data, bytes_of(count, type), rccl::kUint8, root, comm,
                 stream);
}

C_Status all_gather(void* from, void* to, size_t sent, C_DataType type, C_CCLComm comm,
                    C_Stream stream) {
  return FD_RCCL(ncclAllGather, from, to, bytes_of(sent, type), rccl::kUint8, comm, stream);
}

C_Status send(void* from, size_t count, C_DataType type, size_t peer, C_CCLComm comm,
              C_Stream stream) {
  return FD_RCCL(ncclSend, from, bytes_of(count, type), rccl::kUint8, peer, comm, stream);
}

C_Status receive(void* to, size_t count, C_DataType type, size_t peer, C_CCLComm comm,
                 C_Stream stream) {
  return FD_RCCL(ncclRecv, to, bytes_of(count, type), rccl::kUint8, peer, comm, stream);
}

C_Status group_start() { return FD_RCCL(ncclGroupStart); }

C_Status group_end() { return FD_RCCL(ncclGroupEnd); }

// One group, because a send holds the GPU until its receive runs. RCCL's own all-to-all does not
// fit: it takes one buffer, and Paddle gives one for each peer.
C_Status all_to_all(const void** from, const size_t* sent, const C_DataType* sent_type, void** to,
                    const size_t* received, const C_DataType* received_type, size_t, size_t ranks,
                    C_CCLComm comm, C_Stream stream) {
  group_start();
  try {
    for (size_t peer = 0; peer < ranks; ++peer) {
      if (sent[peer])
        send(const_cast<void*>(from[peer]), sent[peer], sent_type[peer], peer, comm, stream);
      if (received[peer])
        receive(to[peer], received[peer], received_type[peer], peer, comm, stream);
    }
  } catch (...) {
    // An open group would swallow this thread's later calls.
    rccl_api().ncclGroupEnd();
    throw;
  }
  return group_end();
}

}  // namespace

void add_collective_hooks(C_DeviceInterface* hooks) {
  hooks->xccl_get_unique_id_size = unique_id_size;
  hooks->xccl_get_unique_id = get_unique_id;
  hooks->xccl_comm_init_rank = create_comm;
  hooks->xccl_destroy_comm = destroy_comm;
  hooks->xccl_all_reduce = all_reduce;
  hooks->xccl_reduce = reduce;
  hooks->xccl_reduce_scatter = reduce_scatter;
  hooks->xccl_broadcast = broadcast;
  hooks->xccl_all_gather = all_gather;
  hooks->xccl_send = send;
  hooks->xccl_recv = receive;
  hooks->xccl_group_start = group_start;
  hooks->xccl_group_end = group_end;
  hooks->xccl_all_to_all = all_to_all;
}

}  // namespace fd::device
