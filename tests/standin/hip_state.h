// A HIP runtime on the host that is as unhelpful as HIP's rules allow: work runs only when
// something waits for it, and device memory cannot be touched at any other time.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "device/hip.h"

using namespace fd::hip;

#pragma GCC visibility push(default)
extern "C" {
#define STANDIN_DECLARE(result, name, parameters) result name parameters;
FD_HIP_FUNCTIONS(STANDIN_DECLARE)
#undef STANDIN_DECLARE

// Queues, or captures, run(a copy of the payload). Runs never overlap.
int standin_launch(void* stream, void (*run)(const void*), const void* payload, size_t bytes);
// For a run that has failed: prints the reason, and makes every later wait fail.
void standin_fault(const char* reason);
// Calls so far of a HIP function or of "standin_launch"; for "waits", those that block the host;
// for "device N", the uses of that device, any of which would open a context on it.
long standin_count(const char* function);
}
#pragma GCC visibility pop

namespace standin {

// hip_device.cc

// Opens every entry point: takes the one lock and counts the call.
class Call {
 public:
  explicit Call(const char* function);
  // Keeps a failure for hipGetLastError.
  Error operator()(Error error) const;

 private:
  std::lock_guard<std::recursive_mutex> lock_;
};

long setting(const char* variable, long otherwise);
bool is_device(int device);
int current_device();
void count_wait();
Error fault();

// hip_memory.cc

void expose_all_memory();
void conceal_memory();

struct SharedFile {
  int file;
  size_t bytes;
};

// Device memory in a file, which it takes over. Borrowed memory is another process's.
Error map_shared(void** address, SharedFile shared, bool borrowed);
Error unmap_borrowed(void* address);
// The file is negative unless `base` starts a shared allocation of this process.
SharedFile file_behind(const void* base);

// hip_stream.cc

using Work = std::function<void()>;
struct Capture;

// How many of each stream's captured nodes come before some point.
using Clock = std::map<const struct Queue*, size_t>;

// A stream. Never freed, so events may point to it.
struct Queue {
  int device;
  std::deque<Work> pending;
  uint64_t finished = 0;
  int polls = 0;
  std::shared_ptr<Capture> capture;
  Clock clock;

  uint64_t end() const { return finished + pending.size(); }
};

// Null is the current device's null stream; a bad handle gives null.
Queue* find_queue(Stream stream);
Error submit(Stream stream, Work work);
Error wait_for_stream(Stream stream);
Error wait_for_device(int device);

// hip_graph.cc

struct Capture {
  unsigned long long id;
  CaptureMode mode;
  std::thread::id thread;
  std::vector<Queue*> queues;  // the first began it
  std::vector<Work> nodes;
  bool broken = false;
  bool ended = false;
};

// Fails, and breaks the capture, if this thread may not make an unsafe call such as hipMalloc.
Error refuse_unsafe_call();
// The same for a call that no capture allows, in any mode or thread.
Error refuse_during_any_capture();

// Paddle frees device memory from its static destructors, so our state has to outlive them.
template <class T>
T& immortal() {
  return *new T;
}

}  // namespace standin
