// Streams that put off their work, and events.
#include <algorithm>
#include <cstddef>
#include <set>

#include "hip_state.h"

namespace standin {
namespace {

// A query says "not yet" this often before the work runs, so that a polling loop ends.
constexpr int kPolls = 16;

struct Marker {
  int device;
  Queue* queue = nullptr;
  uint64_t position = 0;
  std::shared_ptr<Capture> capture;
  Clock clock;
};

auto& queues = immortal<std::deque<Queue>>();
auto& handles = immortal<std::set<Stream>>();
auto& null_queues = immortal<std::map<int, Queue*>>();
auto& markers = immortal<std::map<Event, std::unique_ptr<Marker>>>();

Queue* new_queue() { return &queues.emplace_back(Queue{current_device()}); }

Marker* find_marker(Event event) {
  const auto found = markers.find(event);
  return found == markers.end() ? nullptr : found->second.get();
}

void run_until(Queue* queue, uint64_t position) {
  while (queue->finished < position) {
    const Work work = std::move(queue->pending.front());
    queue->pending.pop_front();
    ++queue->finished;
    queue->polls = 0;
    if (!fault()) work();
  }
}

Error finish(Queue* queue, uint64_t position) {
  run_until(queue, position);
  conceal_memory();
  return fault();
}

Error poll(Queue* queue, uint64_t position) {
  if (queue->finished < position && ++queue->polls <= kPolls) return kNotReady;
  return finish(queue, position);
}

Error check_waitable(Queue* queue) {
  if (!queue) return kInvalidHandle;
  if (!queue->capture) return refuse_unsafe_call();
  queue->capture->broken = true;
  return kCaptureUnsupported;
}

Error check_waitable(Marker* marker) {
  if (!marker) return kInvalidHandle;
  // HIP looks at the event's stream, so an event from before the capture is refused as well.
  const auto& capture =
      marker->capture || !marker->queue ? marker->capture : marker->queue->capture;
  if (!capture) return refuse_unsafe_call();
  capture->broken = true;
  return kCapturedEvent;
}

// Waiting for a captured event draws a stream into the capture.
Error join_capture(Queue* queue, const Marker& marker) {
  if (marker.capture->ended) return kCapturedEvent;
  if (!queue->capture) {
    queue->capture = marker.capture;
    queue->capture->queues.push_back(queue);
  }
  if (queue->capture != marker.capture) return kCaptureIsolation;
  for (const auto& [other, nodes] : marker.clock)
    queue->clock[other] = std::max(queue->clock[other], nodes);
  return kSuccess;
}

}  // namespace

Queue* find_queue(Stream stream) {
  if (stream) return handles.count(stream) ? static_cast<Queue*>(stream) : nullptr;
  Queue*& queue = null_queues[current_device()];
  return queue ? queue : queue = new_queue();
}

Error submit(Stream stream, Work work) {
  Queue* queue = find_queue(stream);
  if (!queue) return kInvalidHandle;
  if (!queue->capture) {
    queue->pending.push_back(std::move(work));
    return kSuccess;
  }
  if (queue->capture->broken) return kCaptureInvalidated;
  queue->capture->nodes.push_back(std::move(work));
  ++queue->clock[queue];
  return kSuccess;
}

Error wait_for_stream(Stream stream) {
  Queue* queue = find_queue(stream);
  if (const Error error = check_waitable(queue)) return error;
  count_wait();
  return finish(queue, queue->end());
}

Error wait_for_device(int device) {
  count_wait();
  // Newest first: a side stream that forgot to wait for the main one then runs too early.
  for (auto queue = queues.rbegin(); queue != queues.rend(); ++queue)
    if (queue->device == device) run_until(&*queue, queue->end());
  conceal_memory();
  return fault();
}

}  // namespace standin

using namespace standin;

int standin_launch(void* stream, void (*run)(const void*), const void* payload, size_t bytes) {
  const Call call(__func__);
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> copy(bytes / sizeof(Line) + 1);
  if (bytes) std::memcpy(copy.data(), payload, bytes);
  return call(submit(stream, [run, copy = std::move(copy)] {
    expose_all_memory();
    run(copy.data());
  }));
}

Error hipLaunchHostFunc(Stream stream, HostFunction function, void* argument) {
  const Call call(__func__);
  return call(submit(stream, [=] {
    conceal_memory();
    function(argument);
  }));
}

Error hipDeviceSynchronize() {
  const Call call(__func__);
  if (const Error error = refuse_during_any_capture()) return call(error);
  return call(wait_for_device(current_device()));
}

// Streams that wait for the null stream are not modelled, and so are refused.
Error hipStreamCreateWithFlags(Stream* stream, unsigned flags) {
  const Call call(__func__);
  if (flags != kStreamNonBlocking) return call(kInvalidValue);
  handles.insert(*stream = new_queue());
  return kSuccess;
}

Error hipStreamDestroy(Stream stream) {
  const Call call(__func__);
  return call(handles.erase(stream) ? kSuccess : kInvalidHandle);
}

Error hipStreamQuery(Stream stream) {
  const Call call(__func__);
  Queue* queue = find_queue(stream);
  if (const Error error = check_waitable(queue)) return call(error);
  return call(poll(queue, queue->end()));
}

Error hipStreamSynchronize(Stream stream) {
  const Call call(__func__);
  return call(wait_for_stream(stream));
}

Error hipStreamWaitEvent(Stream stream, Event event, unsigned flags) {
  const Call call(__func__);
  Queue* queue = find_queue(stream);
  const Marker* marker = find_marker(event);
  if (!queue || !marker) return call(kInvalidHandle);
  if (flags) return call(kInvalidValue);
  if (marker->capture) return call(join_capture(queue, *marker));
  if (!marker->queue) return kSuccess;
  if (queue->capture) return call(kCaptureIsolation);
  return call(submit(stream, [other = marker->queue, position = marker->position] {
    run_until(other, position);
  }));
}

Error hipEventCreateWithFlags(Event* event, unsigned) {
  const Call call(__func__);
  auto marker = std::make_unique<Marker>(Marker{current_device()});
  *event = marker.get();
  markers[*event] = std::move(marker);
  return kSuccess;
}

Error hipEventDestroy(Event event) {
  const Call call(__func__);
  return call(markers.erase(event) ? kSuccess : kInvalidHandle);
}

Error hipEventRecord(Event event, Stream stream) {
  const Call call(__func__);
  Queue* queue = find_queue(stream);
  Marker* marker = find_marker(event);
  if (!queue || !marker || queue->device != marker->device) return call(kInvalidHandle);
  *marker = {marker->device, queue, queue->end(), queue->capture, queue->clock};
  return kSuccess;
}

Error hipEventQuery(Event event) {
  const Call call(__func__);
  Marker* marker = find_marker(event);
  if (const Error error = check_waitable(marker)) return call(error);
  return call(marker->queue ? poll(marker->queue, marker->position) : kSuccess);
}

Error hipEventSynchronize(Event event) {
  const Call call(__func__);
  Marker* marker = find_marker(event);
  if (const Error error = check_waitable(marker)) return call(error);
  count_wait();
  return call(marker->queue ? finish(marker->queue, marker->position) : kSuccess);
}
