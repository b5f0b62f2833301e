// Streams, events and callbacks. Paddle's handles are HIP's own, so ops launch on x.stream().
#include <memory>

#include "device/hooks.h"

namespace fd::device {
namespace {

// Paddle reads any status but success as "not yet".
C_Status not_yet() {
  forget_error();
  return C_FAILED;
}

// Non-blocking, so that a copy on the null stream neither waits for a collective that is waiting
// for a peer nor breaks another thread's capture.
C_Status create_stream(C_Device device, C_Stream* stream) {
  const OnDevice on(device->id);
  hip::Stream created = nullptr;
  FD_HIP(hipStreamCreateWithFlags, &created, hip::kStreamNonBlocking);
  *stream = static_cast<C_Stream>(created);
  return C_SUCCESS;
}

C_Status destroy_stream(C_Device, C_Stream stream) {
  return FD_HIP_OR_WARN(hipStreamDestroy, stream);
}

C_Status query_stream(C_Device device, C_Stream stream) {
  const OnDevice on(device->id);
  const hip::Error error = runtime().hipStreamQuery(stream);
  return error == hip::kNotReady ? not_yet() : check("hipStreamQuery", error);
}

C_Status synchronize_stream(C_Device device, C_Stream stream) {
  const OnDevice on(device->id);
  return FD_HIP(hipStreamSynchronize, stream);
}

C_Status wait_for_event(C_Device device, C_Stream stream, C_Event event) {
  const OnDevice on(device->id);
  return FD_HIP(hipStreamWaitEvent, stream, event, 0);
}

struct Callback {
  C_Device_st device;
  C_Stream stream;
  C_Callback function;
  void* argument;
};

void run_callback(void* data) {
  const std::unique_ptr<Callback> callback(static_cast<Callback*>(data));
  C_Status status = C_SUCCESS;
  callback->function(&callback->device, callback->stream, callback->argument, &status);
}

C_Status add_callback(C_Device device, C_Stream stream, C_Callback function, void* argument) {
  const OnDevice on(device->id);
  hip::CaptureStatus capture = hip::kNotCapturing;
  FD_HIP(hipStreamGetCaptureInfo, stream, &capture, nullptr);
  // Paddle's callbacks free themselves when they run, and a graph would run them on every replay.
  if (capture != hip::kNotCapturing) fail("a stream callback cannot be captured in a graph");
  std::unique_ptr<Callback> callback(new Callback{*device, stream, function, argument});
  FD_HIP(hipLaunchHostFunc, stream, run_callback, callback.get());
  callback.release();
  return C_SUCCESS;
}

C_Status create_event(C_Device device, C_Event* event) {
  const OnDevice on(device->id);
  hip::Event created = nullptr;
  FD_HIP(hipEventCreateWithFlags, &created, hip::kEventDisableTiming);
  *event = static_cast<C_Event>(created);
  return C_SUCCESS;
}

C_Status destroy_event(C_Device, C_Event event) { return FD_HIP_OR_WARN(hipEventDestroy, event); }

C_Status record_event(C_Device device, C_Stream stream, C_Event event) {
  const OnDevice on(device->id);
  return FD_HIP(hipEventRecord, event, stream);
}

// Paddle's pool polls events during capture, and from a tensor's destructor. A device that has
// failed will run nothing more, so its events count as done, and the next wait raises.
C_Status query_event(C_Device, C_Event event) {
  const RelaxedCapture relaxed;
  const hip::Error error = runtime().hipEventQuery(event);
  return error == hip::kNotReady ? not_yet() : warn("hipEventQuery", error);
}

C_Status synchronize_event(C_Device, C_Event event) { return FD_HIP(hipEventSynchronize, event); }

}  // namespace

void add_stream_hooks(C_DeviceInterface* hooks) {
  hooks->create_stream = create_stream;
  hooks->destroy_stream = destroy_stream;
  hooks->query_stream = query_stream;
  hooks->synchronize_stream = synchronize_stream;
  hooks->stream_wait_event = wait_for_event;
  hooks->stream_add_callback = add_callback;
  hooks->create_event = create_event;
  hooks->destroy_event = destroy_event;
  hooks->record_event = record_event;
  hooks->query_event = query_event;
  hooks->synchronize_event = synchronize_event;
}

}  // namespace fd::device
