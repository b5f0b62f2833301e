// Device memory that other processes open, through the owner's descriptor of its file.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <string>

#include "hip_state.h"

using namespace standin;

namespace {

struct Export {
  pid_t owner;
  SharedFile shared;
  ino_t inode;  // tells the file from a later one under the same descriptor
};
static_assert(sizeof(Export) <= sizeof(IpcHandle));

}  // namespace

Error hipExtMallocWithFlags(void** address, size_t bytes, unsigned flags) {
  const Call call(__func__);
  const bool uncached = flags == kMallocUncached && !setting("STANDIN_NO_UNCACHED", 0);
  if (!uncached && flags != kMallocFineGrained) return call(kInvalidValue);
  const int file = memfd_create("device", MFD_CLOEXEC);
  return call(file < 0 ? kOutOfMemory : map_shared(address, {file, bytes}, false));
}

// HIP exports hipMalloc's memory too, but a running kernel need not see what a peer writes there.
Error hipIpcGetMemHandle(IpcHandle* handle, void* base) {
  const Call call(__func__);
  const SharedFile shared = file_behind(base);
  struct stat status;
  if (setting("STANDIN_NO_IPC", 0) || fstat(shared.file, &status) != 0) return call(kInvalidValue);
  const Export exported{getpid(), shared, status.st_ino};
  *handle = {};
  std::memcpy(handle, &exported, sizeof exported);
  return kSuccess;
}

Error hipIpcOpenMemHandle(void** address, IpcHandle handle, unsigned flags) {
  const Call call(__func__);
  Export exported;
  std::memcpy(&exported, &handle, sizeof exported);
  if (flags != kIpcLazyPeerAccess) return call(kInvalidValue);
  if (exported.owner == getpid()) return call(kInvalidContext);
  const std::string path =
      "/proc/" + std::to_string(exported.owner) + "/fd/" + std::to_string(exported.shared.file);
  struct stat status;
  if (stat(path.c_str(), &status) != 0 || status.st_ino != exported.inode)
    return call(kInvalidValue);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  return call(file < 0 ? kInvalidValue : map_shared(address, {file, exported.shared.bytes}, true));
}

Error hipIpcCloseMemHandle(void* address) {
  const Call call(__func__);
  return call(address ? unmap_borrowed(address) : kInvalidValue);
}
