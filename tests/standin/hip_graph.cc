// Capture and replay. A graph keeps its nodes in the order of their capture, which is one of the
// orders that its edges allow.
#include <algorithm>
#include <set>
#include <utility>

#include "hip_state.h"

namespace standin {
namespace {

using Nodes = std::shared_ptr<std::vector<Work>>;
using Table = std::map<void*, Nodes>;

auto& captures = immortal<std::set<Capture*>>();
auto& graphs = immortal<Table>();
auto& executables = immortal<Table>();
unsigned long long last_id = 0;
thread_local CaptureMode thread_mode = kCaptureGlobal;

void* add(Table& table, std::vector<Work> nodes) {
  const auto kept = std::make_shared<std::vector<Work>>(std::move(nodes));
  table[kept.get()] = kept;
  return kept.get();
}

template <class Forbids>
Error break_captures(const Forbids& forbids) {
  Error error = kSuccess;
  for (Capture* capture : captures) {
    if (!forbids(*capture)) continue;
    capture->broken = true;
    error = kCaptureUnsupported;
  }
  return error;
}

}  // namespace

Error refuse_unsafe_call() {
  return break_captures([](const Capture& capture) {
    if (thread_mode == kCaptureRelaxed || capture.mode == kCaptureRelaxed) return false;
    return capture.thread == std::this_thread::get_id() ||
           (capture.mode == kCaptureGlobal && thread_mode == kCaptureGlobal);
  });
}

Error refuse_during_any_capture() {
  return break_captures([](const Capture&) { return true; });
}

}  // namespace standin

using namespace standin;

Error hipThreadExchangeStreamCaptureMode(CaptureMode* mode) {
  const Call call(__func__);
  if (*mode < kCaptureGlobal || *mode > kCaptureRelaxed) return call(kInvalidValue);
  std::swap(*mode, thread_mode);
  return kSuccess;
}

Error hipStreamBeginCapture(Stream stream, CaptureMode mode) {
  const Call call(__func__);
  if (!stream) return call(kCaptureUnsupported);
  Queue* queue = find_queue(stream);
  if (!queue) return call(kInvalidHandle);
  if (queue->capture) return call(kIllegalState);
  queue->capture =
      std::make_shared<Capture>(Capture{++last_id, mode, std::this_thread::get_id(), {queue}});
  captures.insert(queue->capture.get());
  return kSuccess;
}

Error hipStreamEndCapture(Stream stream, Graph* graph) {
  const Call call(__func__);
  Queue* queue = find_queue(stream);
  if (!queue) return call(kInvalidHandle);
  const std::shared_ptr<Capture> capture = queue->capture;
  if (!capture) return call(kIllegalState);
  if (capture->queues.front() != queue) return call(kCaptureUnmatched);
  if (capture->mode != kCaptureRelaxed && capture->thread != std::this_thread::get_id())
    return call(kCaptureWrongThread);

  const bool joined = std::all_of(capture->queues.begin(), capture->queues.end(), [&](Queue* side) {
    return queue->clock[side] == side->clock[side];
  });
  for (Queue* member : capture->queues) {
    member->capture.reset();
    member->clock.clear();
  }
  capture->ended = true;
  captures.erase(capture.get());
  *graph = nullptr;
  if (capture->broken) return call(kCaptureInvalidated);
  if (!joined) return call(kCaptureUnjoined);
  *graph = add(graphs, std::move(capture->nodes));
  return kSuccess;
}

Error hipStreamGetCaptureInfo(Stream stream, CaptureStatus* status, unsigned long long* id) {
  const Call call(__func__);
  const Queue* queue = find_queue(stream);
  if (!queue) return call(kInvalidHandle);
  *status = !queue->capture ? kNotCapturing : queue->capture->broken ? kCaptureBroken : kCapturing;
  if (id && *status == kCapturing) *id = queue->capture->id;
  return kSuccess;
}

Error hipGraphGetNodes(Graph graph, GraphNode* nodes, size_t* count) {
  const Call call(__func__);
  if (!graphs.count(graph)) return call(kInvalidValue);
  std::vector<Work>& all = *graphs[graph];
  for (size_t i = 0; nodes && i < *count; ++i) nodes[i] = i < all.size() ? &all[i] : nullptr;
  *count = nodes ? std::min(*count, all.size()) : all.size();
  return kSuccess;
}

Error hipGraphInstantiate(GraphExec* exec, Graph graph, GraphNode*, char*, size_t) {
  const Call call(__func__);
  if (!graphs.count(graph)) return call(kInvalidValue);
  *exec = add(executables, *graphs[graph]);
  return kSuccess;
}

Error hipGraphLaunch(GraphExec exec, Stream stream) {
  const Call call(__func__);
  if (!executables.count(exec)) return call(kInvalidValue);
  return call(submit(stream, [nodes = executables[exec]] {
    for (const Work& node : *nodes)
      if (!fault()) node();
  }));
}

Error hipGraphDestroy(Graph graph) {
  const Call call(__func__);
  return call(graphs.erase(graph) ? kSuccess : kInvalidValue);
}

Error hipGraphExecDestroy(GraphExec exec) {
  const Call call(__func__);
  return call(executables.erase(exec) ? kSuccess : kInvalidValue);
}
